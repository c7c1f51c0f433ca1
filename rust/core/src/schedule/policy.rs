//! The schedules, by name.

use std::str::FromStr;

use super::CostTable;
use crate::{Error, Result};

/// `fn(survival, width, cost) -> lengths`, where `cost` gives the whole round's time by its rows.
pub type UserSchedule = Box<dyn FnMut(&[f32], usize, CostTable) -> Result<Vec<usize>> + Send + Sync>;

pub enum Policy {
    /// A full search where that is safe; otherwise early stopping that looks past steps in the cost.
    Auto,
    /// The paper's Algorithm 1.
    EarlyStop,
    /// The best number of drafts for the survival of two rounds ago, given to the best current candidates.
    Lagged,
    /// That many drafts for each request. Beyond the drafter's block they are copies, where there are any.
    Fixed(usize),
    /// The drafter's whole block, and no copy beyond it.
    Block,
    /// Each request stops at its first confidence below this.
    Threshold(f32),
    /// It sees every confidence, so it is safe only for greedy and coupled requests.
    User(UserSchedule),
}

impl Policy {
    pub fn uses_cost(&self) -> bool {
        !matches!(self, Self::Fixed(_) | Self::Block | Self::Threshold(_))
    }

    /// Returns the most drafts that it may verify for a request, if the drafter's block has `block` of them and copies
    /// can make that `longest`.
    pub fn most_drafts(&self, block: usize, longest: usize) -> usize {
        match self {
            Self::Fixed(count) => longest.min(*count),
            Self::Block | Self::User(_) => block,
            Self::Auto | Self::EarlyStop | Self::Lagged | Self::Threshold(_) => longest,
        }
    }
}

impl FromStr for Policy {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let policy = match (name, name.split_once(':')) {
            ("auto", _) => Some(Self::Auto),
            ("early-stop", _) => Some(Self::EarlyStop),
            ("lagged", _) => Some(Self::Lagged),
            ("block", _) => Some(Self::Block),
            (_, Some(("fixed", count))) => count.parse().ok().map(Self::Fixed),
            (_, Some(("threshold", least))) => {
                least.parse().ok().filter(|x| (0.0..=1.0).contains(x)).map(Self::Threshold)
            }
            _ => None,
        };
        policy.ok_or_else(|| {
            Error::Invalid(format!(
                "unknown schedule {name:?}; use auto, early-stop, lagged, block, fixed:N (N drafts) or threshold:X (X from 0 to 1)"
            ))
        })
    }
}
