//! The planner schedules over time, and learns from each round.
//!
//! `pausing.rs` decides whether a round drafts at all, and `stopping.rs` when a stepwise drafter stops. This file
//! estimates survival and chooses lengths.

mod forecast;
mod pausing;
mod recent;
mod stopping;

use self::forecast::Forecast;
use self::pausing::Trials;
pub use self::pausing::{Backlog, Demand, Mode};
use self::recent::Recent;
use self::stopping::{Reach, Sharing};
pub use self::stopping::{Step, StopRule};
use super::{Candidates, CostLearner, CostTable, Load, Policy, RoundCost, Scheduler, Timing};
use crate::Result;
use crate::backend::sampling::Rule;
use crate::backend::{DraftToken, NO_TOKEN};
use crate::survival::{Calibration, Estimator};

/// From this many requests on, a round is taken to be bound by arithmetic.
const CROWD: usize = 4;
/// A block is not continued by drafts whose survival is below this.
const LEAST_FREE_SURVIVAL: f32 = 0.1;

/// A round's drafts, and its load without them.
pub struct RoundDrafts<'a> {
    /// The drafts of the requests that drafted, [requests, width]. The next three have an entry for each of those.
    pub drafts: &'a [DraftToken],
    pub rules: &'a [Rule],
    /// The most drafts that each request may verify.
    pub limits: &'a [usize],
    /// The length of each request's context.
    pub contexts: &'a [usize],
    /// How many requests emit a token but have no drafts.
    pub others: usize,
    /// The load of the target's pass without drafts.
    pub base: Load,
    /// The load of a drafting pass for all the requests that drafted.
    pub drafted: Load,
    /// The passes that the drafter made.
    pub passes: &'a [Load],
}

enum Cost {
    Fixed(CostTable),
    Learned(Box<CostLearner>),
}

impl Cost {
    fn table(&self) -> &CostTable {
        match self {
            Self::Fixed(table) => table,
            Self::Learned(learner) => learner.table(),
        }
    }
}

/// The survival and scheduling stages, with what they have learned.
pub struct Planner {
    scheduler: Scheduler,
    estimator: Estimator,
    /// The number of drafts in the drafter's own block.
    width: usize,
    is_stepwise: bool,
    cost: Cost,
    /// What one pass of the drafter adds: a block, or a step's drafts.
    forecast: Forecast,
    recent: Recent,
    sharing: Sharing,
    reach: Reach,
    trials: Trials,
}

impl Planner {
    /// Without a `cost`, call [`Planner::learn_cost`] before planning with a policy that uses one.
    pub fn new(policy: Policy, calibration: Calibration, cost: Option<CostTable>) -> Self {
        let (width, flat) = (calibration.temperatures().len(), || CostTable::from_curve(vec![1], vec![1.0]));
        Self {
            scheduler: Scheduler::new(policy),
            estimator: Estimator::new(calibration),
            width,
            is_stepwise: false,
            cost: Cost::Fixed(cost.unwrap_or_else(flat)),
            forecast: Forecast::new(width),
            recent: Recent::default(),
            sharing: Sharing::new(width),
            reach: Reach::new(width),
            trials: Trials::default(),
        }
    }

    /// Prepares for a stepwise drafter. The cost's drafting terms are then those of one step.
    pub fn expect_steps(&mut self) {
        (self.is_stepwise, self.forecast) = (true, Forecast::new(1));
    }

    /// Replaces the cost by one that goes on learning from [`Planner::learn_times`].
    pub fn learn_cost(&mut self, learner: CostLearner) {
        self.cost = Cost::Learned(Box::new(learner));
    }

    pub fn policy(&self) -> &Policy {
        &self.scheduler.policy
    }

    pub fn cost(&self) -> &CostTable {
        self.cost.table()
    }

    /// Returns those of the `free` drafts, which are copied or forced, that are worth appending to a block.
    pub fn likely_drafts(
        &self,
        rule: Rule,
        drafts: &[DraftToken],
        free: impl Iterator<Item = DraftToken>,
    ) -> Vec<DraftToken> {
        let least = if matches!(self.policy(), Policy::Fixed(_)) { 0.0 } else { LEAST_FREE_SURVIVAL };
        let mut survival = self.survival(rule, 0, drafts).last().unwrap_or(1.0);
        let likely = (drafts.len()..).zip(free).take_while(|(depth, draft)| {
            survival *= self.estimator.confidence(rule, *depth, draft);
            survival >= least
        });
        likely.map(|(_, draft)| draft).collect()
    }

    /// Returns the chance that each draft, and all before it, will be accepted. `drafts` is [requests, width].
    pub fn estimate_survival(&mut self, drafts: &[DraftToken], rules: &[Rule]) -> Vec<f32> {
        self.estimator.decay_rates();
        let width = width_of(drafts, rules);
        let blocks = drafts.chunks(width).zip(rules);
        let survival: Vec<_> = blocks.flat_map(|(block, &rule)| self.survival(rule, 0, block)).collect();
        if !self.is_stepwise {
            survival.chunks(width).for_each(|block| self.forecast.learn(block));
        }
        survival
    }

    /// Yields the running product of the confidences of `drafts`, the first of which is at `depth`.
    fn survival(&self, rule: Rule, depth: usize, drafts: &[DraftToken]) -> impl Iterator<Item = f32> {
        (depth..).zip(drafts).scan(1.0, move |product, (depth, draft)| {
            *product *= self.estimator.confidence(rule, depth, draft);
            Some(*product)
        })
    }

    /// Returns how many of each request's drafts to verify.
    pub fn choose_lengths(&mut self, mode: Mode, round: &RoundDrafts, survival: &[f32]) -> Result<Vec<usize>> {
        let width = width_of(round.drafts, round.rules);
        let drafted = |block: &[DraftToken]| block.iter().take_while(|draft| draft.token != NO_TOKEN).count();
        let blocks = round.drafts.chunks(width).zip(round.limits);
        let limits: Vec<_> = blocks.map(|(block, &limit)| limit.min(drafted(block))).collect();
        if let Mode::Probe(_) = mode {
            return Ok(limits);
        }
        let table = self.cost.table();
        let decoding = table.step_seconds(decoding_load(round.base, round.drafted));
        let prompts = table.step_seconds(round.base) - decoding;
        self.recent = self.recent.at(round.base.requests);
        // `auto` plans the round as if it were one with the recent ones, and so aims at their common throughput.
        let earlier_tokens = if matches!(self.policy(), Policy::Auto) { self.recent.tokens as usize } else { 0 };
        let earlier_seconds = earlier_tokens as f64 * self.recent.token_seconds(decoding / round.base.requests as f64);
        // How many steps were taken depends on the drafts, so the choice may not read it.
        let spent = table.draft_seconds(round.drafted) - prompts + earlier_seconds;
        let cost = RoundCost { table, base: round.base, spent, contexts: round.contexts };
        let may_search = !round.rules.contains(&Rule::Rejection);
        let others = round.others + earlier_tokens;
        let lengths =
            self.scheduler.plan(Candidates { survival, width, limits: &limits, others, may_search }, &cost)?;

        let accepted: f32 = survival.chunks(width).zip(&lengths).flat_map(|(block, &length)| &block[..length]).sum();
        let drafting: f64 = round.passes.iter().map(|&load| table.draft_seconds(load)).sum();
        let seconds = RoundCost { spent: drafting - prompts, ..cost }.seconds(&lengths);
        self.recent.add((lengths.len() + round.others) as f64 + f64::from(accepted), seconds, lengths.iter().sum());
        self.reach.learn(&lengths);
        Ok(lengths)
    }

    /// Corrects later confidences by how many of one request's verified drafts were accepted.
    pub fn learn_acceptance(&mut self, rule: Rule, verified: &[DraftToken], accepted: usize) {
        self.estimator.learn(rule, verified, accepted);
    }

    /// Corrects the cost, unless it is fixed, by the times of a round's step and of its drafting passes.
    pub fn learn_times(&mut self, step: Timing, passes: &[Timing], has_prefill: bool) {
        if let Cost::Learned(learner) = &mut self.cost {
            learner.observe_step(step.load, step.seconds, has_prefill);
            passes.iter().for_each(|pass| learner.observe_draft(pass.load, pass.seconds));
        }
    }
}

fn width_of(drafts: &[DraftToken], rules: &[Rule]) -> usize {
    drafts.len().checked_div(rules.len()).unwrap_or(1)
}

/// Returns the step's load if it read no prompts. Those must be read anyway, so they do not make a draft worth more.
fn decoding_load(base: Load, drafted: Load) -> Load {
    if base.rows == base.requests { base } else { Load { requests: base.requests, rows: base.requests, ..drafted } }
}
