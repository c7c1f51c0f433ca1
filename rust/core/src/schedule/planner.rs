//! Scheduling over time: whether to draft at all, and learning from each round.

use super::{Candidates, CostLearner, CostTable, Load, Policy, RoundCost, Scheduler, Terms};
use crate::Result;
use crate::backend::{NO_TOKEN, Pick};
use crate::sampling::Rule;
use crate::survival::{Calibration, Estimator};

/// While drafting is paused, probes may take this share of the time.
const PROBE_SHARE: f64 = 0.015;
/// The weight of one request's round in the running gain.
const GAIN_RATE: f64 = 0.04;

/// What a round does about drafting. It depends on past rounds only.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Skip,
    Draft,
    /// Draft, and verify one request at full length, to see whether drafting pays again.
    Probe,
}

/// A round's drafts, and its load without them.
pub struct Round<'a> {
    /// [requests, width].
    pub picks: &'a [Pick],
    pub rules: &'a [Rule],
    pub limits: &'a [usize],
    pub contexts: &'a [usize],
    /// Requests that emit a token but have no drafts.
    pub others: usize,
    pub base: Load,
    /// The load of the drafting pass.
    pub drafted: Load,
}

enum Cost {
    Fixed(CostTable),
    Learned(Box<CostLearner>),
}

/// The survival and scheduling stages, with what they have learned.
pub struct Planner {
    scheduler: Scheduler,
    estimator: Estimator,
    width: usize,
    cost: Cost,
    /// The running ratio of expected speed with drafting to speed without.
    gain: f64,
    /// How many requests drafted when the gain was last updated.
    gain_requests: usize,
    /// Seconds saved up for the next probe.
    credit: f64,
    probes: usize,
}

impl Planner {
    /// Without a `cost`, call [`Planner::learn_cost`] before planning with a policy that uses one.
    pub fn new(policy: Policy, calibration: Calibration, cost: Option<CostTable>) -> Self {
        let flat = || CostTable { rows: vec![1], seconds: vec![1.0], terms: Terms::default(), by_requests: Vec::new() };
        Self {
            scheduler: Scheduler::new(policy),
            width: calibration.temperatures().len(),
            estimator: Estimator::new(calibration),
            cost: Cost::Fixed(cost.unwrap_or_else(flat)),
            gain: 1.25,
            gain_requests: 0,
            credit: 0.0,
            probes: 0,
        }
    }

    pub fn learn_cost(&mut self, learner: CostLearner) {
        self.cost = Cost::Learned(Box::new(learner));
    }

    pub fn policy(&self) -> &Policy {
        &self.scheduler.policy
    }

    pub fn cost(&self) -> &CostTable {
        match &self.cost {
            Cost::Fixed(table) => table,
            Cost::Learned(learner) => learner.table(),
        }
    }

    /// `base` is the step without drafts, and `drafted` the requests that could draft.
    pub fn mode(&mut self, base: Load, drafted: Load) -> Mode {
        match self.policy() {
            _ if drafted.requests == 0 => return Mode::Skip,
            Policy::Fixed(0) => return Mode::Skip,
            Policy::Auto if self.gain < 1.0 => {}
            _ => return Mode::Draft,
        }
        let table = self.cost();
        let plain = table.step_seconds(base);
        let probe =
            table.draft_seconds(drafted) + table.step_seconds(Load { rows: base.rows + self.width, ..base }) - plain;
        self.credit += PROBE_SHARE * plain;
        // A lighter load may have made drafting worthwhile, so do not wait for the credit.
        if self.credit < probe && 3 * drafted.requests > 2 * self.gain_requests {
            return Mode::Skip;
        }
        self.credit = 0.0;
        self.estimator.doubt();
        Mode::Probe
    }

    /// The length of each request, and the survival that it was chosen by.
    pub fn plan(&mut self, mode: Mode, round: &Round) -> Result<(Vec<usize>, Vec<f32>)> {
        self.estimator.age();
        let (mut survival, mut limits) = (Vec::with_capacity(round.picks.len()), Vec::new());
        for ((picks, &rule), &limit) in round.picks.chunks(self.width).zip(round.rules).zip(round.limits) {
            let mut product = 1.0;
            for (slot, pick) in picks.iter().enumerate() {
                product *= self.estimator.confidence(rule, slot, pick);
                survival.push(product);
            }
            limits.push(limit.min(picks.iter().take_while(|pick| pick.token != NO_TOKEN).count()));
        }
        let table = match &self.cost {
            Cost::Fixed(table) => table,
            Cost::Learned(learner) => learner.table(),
        };
        let cost =
            RoundCost { table, base: round.base, spent: table.draft_seconds(round.drafted), contexts: round.contexts };
        let may_search = !round.rules.contains(&Rule::Rejection);
        let candidates =
            Candidates { survival: &survival, width: self.width, limits: &limits, others: round.others, may_search };
        let mut lengths = self.scheduler.plan(candidates, &cost)?;

        // Rounds that also read a prompt are not typical of those to come.
        if round.base.rows == round.base.requests {
            let emitting = (limits.len() + round.others) as f64;
            let accepted: f32 =
                survival.chunks(self.width).zip(&lengths).flat_map(|(row, &length)| &row[..length]).sum();
            let gain = (1.0 + f64::from(accepted) / emitting) * table.step_seconds(round.base) / cost.seconds(&lengths);
            let rate = if mode == Mode::Probe { 0.5 } else { (GAIN_RATE * limits.len() as f64).min(0.25) };
            self.gain += rate * (gain.min(2.0) - self.gain);
        }
        self.gain_requests = limits.len();
        if mode == Mode::Probe {
            self.probes += 1;
            let chosen = self.probes % limits.len();
            lengths[chosen] = limits[chosen];
        }
        Ok((lengths, survival))
    }

    /// Learns from one request's verified drafts.
    pub fn learn(&mut self, rule: Rule, verified: &[Pick], accepted: usize) {
        self.estimator.learn(rule, verified, accepted);
    }

    /// Learns from the clock.
    pub fn observe(&mut self, step: (Load, f64), draft: Option<(Load, f64)>, has_prefill: bool) {
        if let Cost::Learned(learner) = &mut self.cost {
            learner.observe_step(step.0, step.1, has_prefill);
            if let Some((load, seconds)) = draft {
                learner.observe_draft(load, seconds);
            }
        }
    }
}
