//! How deep to draft: when a stepwise drafter stops, and how much of a block is drawn.
//!
//! Under the rejection rule, whether a draft is verified must not depend on that draft or on later ones. Requests
//! compete for rows, so one request's drafts must not decide whether another's exist either. A [`StopRule`] is
//! therefore made from past rounds alone, before the first step, and each request applies it to its own drafts.

use super::forecast::Expectation;
use super::{CROWD, Demand, Mode, Planner};
use crate::backend::DraftToken;
use crate::backend::sampling::Rule;
use crate::schedule::Policy;

/// A copy that is at least this likely to be accepted is as good as a step, and costs nothing.
const SURE_COPY: f32 = 0.93;
/// The weight of the newest step in the running mean of how many requests share a step.
const SHARING_RATE: f64 = 0.1;
/// A depth is worth drawing if this share of blocks verify it.
const LEAST_REACH: f64 = 0.05;
/// The weight of the newest block in the running mean of that share.
const REACH_RATE: f64 = 0.02;

/// Says whether a request takes another step.
pub enum StopRule {
    /// It goes on until its block is full.
    Never,
    /// It stops after a draft whose confidence is below this.
    Confidence(f32),
    /// It stops if its survival is below the entry for the number of drafts that it has, or if copying is as good.
    Survival(Vec<f32>),
}

/// A step that was taken.
pub struct Step {
    /// How many drafts its requests had before it.
    pub depth: usize,
    /// The rule of each of its requests, and the drafts that the request got.
    pub added: Vec<(Rule, Vec<DraftToken>)>,
}

/// For each depth, the share of the other requests that have lately taken a step there when one did.
pub(super) struct Sharing(Vec<f64>);

impl Sharing {
    pub fn new(width: usize) -> Self {
        Self((0..width).map(|depth| 0.7f64.powi(depth as i32)).collect())
    }
}

/// For each depth, the share of recent blocks in which its draft was verified.
pub(super) struct Reach(Vec<f64>);

impl Reach {
    pub fn new(width: usize) -> Self {
        Self(vec![1.0; width])
    }

    pub fn learn(&mut self, lengths: &[usize]) {
        for (depth, share) in self.0.iter_mut().enumerate() {
            lengths.iter().for_each(|&length| *share += REACH_RATE * (f64::from(length > depth) - *share));
        }
    }
}

impl Planner {
    /// Returns how many drafts of each block to draw. For a few requests a drafting pass is bound by memory, and shorter
    /// blocks would save little.
    pub fn deepest_draft(&self, requests: usize) -> usize {
        match self.policy() {
            _ if self.is_stepwise || requests < CROWD => self.width,
            Policy::Fixed(count) => *count,
            // This is one more than are verified with any frequency, so that it can grow again.
            Policy::Auto => 1 + self.reach.0.iter().take_while(|&&share| share >= LEAST_REACH).count(),
            _ => self.width,
        }
    }

    /// Returns the rule for this round.
    pub fn stop_rule(&self, mode: Mode, demand: &Demand) -> StopRule {
        match self.policy() {
            _ if mode != Mode::Draft => StopRule::Never,
            Policy::Fixed(_) | Policy::Block | Policy::User(_) => StopRule::Never,
            Policy::Threshold(least) => StopRule::Confidence(*least),
            Policy::Auto | Policy::EarlyStop | Policy::Lagged => {
                // That the round drafts at all has decided on the first step.
                let later = (1..self.width).map(|depth| self.least_survival(demand, depth));
                StopRule::Survival(std::iter::once(0.0).chain(later).collect())
            }
        }
    }

    /// Returns whether a request that has these drafts takes another step. `copy` is what copying would give instead.
    pub fn goes_on(&self, stop: &StopRule, rule: Rule, drafts: &[DraftToken], copy: Option<DraftToken>) -> bool {
        let depth = drafts.len();
        match stop {
            StopRule::Never => true,
            StopRule::Confidence(least) => {
                drafts.last().is_none_or(|last| self.estimator.confidence(rule, depth - 1, last) >= *least)
            }
            StopRule::Survival(least) => {
                self.survival(rule, 0, drafts).last().unwrap_or(1.0) >= least[depth]
                    && copy.is_none_or(|copy| self.estimator.confidence(rule, depth, &copy) < SURE_COPY)
            }
        }
    }

    /// Learns from all of a round's steps, in which `requests` could have taken part.
    pub fn learn_steps(&mut self, steps: &[Step], requests: usize) {
        for Step { depth, added } in steps {
            for (rule, drafts) in added {
                let survival: Vec<_> = self.survival(*rule, *depth, drafts).collect();
                self.forecast.learn(&survival);
            }
            if requests > 1 {
                let share = &mut self.sharing.0[*depth];
                *share += SHARING_RATE * ((added.len() - 1) as f64 / (requests - 1) as f64 - *share);
            }
        }
    }

    /// Returns the least survival of a request's first `depth` drafts at which a step like the recent ones pays.
    fn least_survival(&self, demand: &Demand, depth: usize) -> f32 {
        let (table, requests) = (self.cost(), demand.drafted.requests as f64);
        let recent = self.recent.at(demand.base.requests);
        let token_seconds = recent.token_seconds(demand.token_seconds(table));
        let sharers = 1.0 + self.sharing.0[depth] * (requests - 1.0);
        let fixed = table.terms.draft;
        let drafting = fixed / sharers + (table.draft_seconds(demand.drafted) - fixed) / requests;
        // The step's rows come on top of this request's earlier drafts, and of the others' usual ones.
        let before = depth as f64 + recent.verified() * (requests - 1.0) / requests;
        // A jump in the cost may be repaid by the cheaper rows after it.
        let mean =
            |rows: f64| (demand.added_seconds(table, before + rows) - demand.added_seconds(table, before)) / rows;
        let row = mean(1.0).min(mean(3.0));
        let each = |Expectation { verified, accepted }| (drafting + row * verified) / (accepted * token_seconds);
        self.forecast.choices().map(each).fold(f64::INFINITY, f64::min) as f32
    }
}
