//! Scheduling over time: whether to draft at all, and learning from each round.

use super::forecast::Forecast;
use super::{Candidates, CostLearner, CostTable, Load, Policy, RoundCost, Scheduler, Terms};
use crate::Result;
use crate::backend::sampling::Rule;
use crate::backend::{DraftToken, NO_TOKEN};
use crate::survival::{Calibration, Estimator};

/// While drafting is paused, probes may take this share of the time.
const PROBE_SHARE: f64 = 0.0075;

/// What a round does about drafting. It depends on past rounds only.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Skip,
    Draft,
    /// Draft for just this request, and verify it at full length, to see whether drafting pays again.
    Probe(usize),
}

/// A round's drafts, and its load without them.
pub struct Round<'a> {
    /// [requests, width].
    pub picks: &'a [DraftToken],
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
    forecast: Forecast,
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
            forecast: Forecast::new(calibration.temperatures().len()),
            estimator: Estimator::new(calibration),
            cost: Cost::Fixed(cost.unwrap_or_else(flat)),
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

    /// `base` is the step without drafts, and `drafted` the requests that could draft. While `prompts_queue` for
    /// rows, rounds are needed for them anyway: a draft then saves no round, and only delays them.
    pub fn mode(&mut self, base: Load, drafted: Load, prompts_queue: bool) -> Mode {
        match self.policy() {
            _ if drafted.requests == 0 => return Mode::Skip,
            Policy::Fixed(0) => return Mode::Skip,
            Policy::Auto if prompts_queue || !self.would_pay(base, drafted) => {}
            _ => return Mode::Draft,
        }
        let table = self.cost();
        let one = Load { requests: 1, context: drafted.context / drafted.requests, ..Load::default() };
        let probe = table.draft_seconds(one) + added_seconds(table, base, drafted, self.width as f64);
        self.credit += PROBE_SHARE * decoding_seconds(table, base, drafted);
        if self.credit < probe {
            return Mode::Skip;
        }
        (self.credit, self.probes) = (0.0, self.probes + 1);
        self.estimator.doubt();
        self.forecast.fade(0.6);
        Mode::Probe(self.probes % drafted.requests)
    }

    /// Whether drafts like the recent ones would make this round faster for each token.
    fn would_pay(&self, base: Load, drafted: Load) -> bool {
        let (table, requests) = (self.cost(), drafted.requests as f64);
        let token_seconds = decoding_seconds(table, base, drafted) / base.requests as f64;
        self.forecast.choices().any(|[verified, accepted]| {
            let cost = table.draft_seconds(drafted) + added_seconds(table, base, drafted, requests * verified);
            requests * accepted * token_seconds > cost
        })
    }

    /// Returns the chance that each draft, and all before it, will be accepted. `picks` is [requests, width].
    pub fn estimate_survival(&mut self, picks: &[DraftToken], rules: &[Rule]) -> Vec<f32> {
        self.estimator.age();
        let mut survival = Vec::with_capacity(picks.len());
        for (picks, &rule) in picks.chunks(self.width).zip(rules) {
            let mut product = 1.0;
            for (slot, pick) in picks.iter().enumerate() {
                product *= self.estimator.confidence(rule, slot, pick);
                survival.push(product);
            }
        }
        survival.chunks(self.width).for_each(|block| self.forecast.learn(block));
        survival
    }

    /// Returns how many of each request's drafts to verify.
    pub fn choose_lengths(&mut self, mode: Mode, round: &Round, survival: &[f32]) -> Result<Vec<usize>> {
        let drafted = |picks: &[DraftToken]| picks.iter().take_while(|pick| pick.token != NO_TOKEN).count();
        let blocks = round.picks.chunks(self.width).zip(round.limits);
        let limits: Vec<_> = blocks.map(|(picks, &limit)| limit.min(drafted(picks))).collect();
        let table = match &self.cost {
            Cost::Fixed(table) => table,
            Cost::Learned(learner) => learner.table(),
        };
        let prompts = table.step_seconds(round.base) - decoding_seconds(table, round.base, round.drafted);
        let spent = table.draft_seconds(round.drafted) - prompts;
        let cost = RoundCost { table, base: round.base, spent, contexts: round.contexts };
        let may_search = !round.rules.contains(&Rule::Rejection);
        let candidates = Candidates { survival, width: self.width, limits: &limits, others: round.others, may_search };
        match mode {
            Mode::Probe(_) => Ok(limits),
            _ => self.scheduler.plan(candidates, &cost),
        }
    }

    /// Learns from one request's verified drafts.
    pub fn learn(&mut self, rule: Rule, verified: &[DraftToken], accepted: usize) {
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

/// The step's time if it read no prompts. Those must be read anyway, so they do not make a draft worth more.
fn decoding_seconds(table: &CostTable, base: Load, drafted: Load) -> f64 {
    table.step_seconds(if base.rows == base.requests {
        base
    } else {
        Load { requests: base.requests, rows: base.requests, ..drafted }
    })
}

/// What that many drafts add to the step, at the mean context length.
fn added_seconds(table: &CostTable, base: Load, drafted: Load, drafts: f64) -> f64 {
    let [below, above] = [0, 1].map(|more| table.row_seconds(base.rows + drafts as usize + more));
    let attention = table.terms.per_row_and_context_token * drafted.context as f64 / drafted.requests as f64;
    below + (above - below) * drafts.fract() - table.row_seconds(base.rows) + drafts * attention
}
