//! Stage 3: choose how many of each request's drafts are worth verifying. Numbers in, numbers out.

mod cost;
mod files;
mod forecast;
mod learn;
mod planner;
mod policy;
mod scheduler;
#[cfg(test)]
mod tests;

pub use cost::{CostTable, Load, RoundCost, Terms};
pub use learn::CostLearner;
pub use planner::{Mode, Planner, Round};
pub use policy::{Policy, UserSchedule};
pub use scheduler::{Candidates, Scheduler};
