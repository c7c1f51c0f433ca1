//! The planner schedules over time: it decides whether to draft at all, and it learns from each round.

use super::forecast::{Expectation, Forecast};
use super::{Candidates, CostLearner, CostTable, Load, Policy, RoundCost, Scheduler, Timing};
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
    /// Drafting is paused, but this one request verifies a whole block, to see whether drafting pays again.
    Probe(usize),
}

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
    /// The load of the drafting pass.
    pub drafted: Load,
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
        let flat = || CostTable::from_curve(vec![1], vec![1.0]);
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

    /// Decides whether this round drafts. `base` is the step without drafts, and `drafted` the requests that could
    /// draft. While prompts are waiting for rows, rounds are needed for them anyway: a draft then saves no round, and
    /// only delays them.
    pub fn mode(&mut self, base: Load, drafted: Load, prompts_waiting: bool) -> Mode {
        let one = Load { requests: 1, context: drafted.context / drafted.requests.max(1), ..Load::default() };
        self.choose_mode(base, drafted, one, prompts_waiting)
    }

    /// Decides as [`Planner::mode`] does, for a caller whose probes must draft for every request.
    pub(super) fn mode_for_whole_batch(&mut self, base: Load, drafted: Load, prompts_waiting: bool) -> Mode {
        self.choose_mode(base, drafted, drafted, prompts_waiting)
    }

    /// `probed` is the load of a probe's drafting pass.
    fn choose_mode(&mut self, base: Load, drafted: Load, probed: Load, prompts_waiting: bool) -> Mode {
        match self.policy() {
            _ if drafted.requests == 0 => return Mode::Skip,
            Policy::Fixed(0) => return Mode::Skip,
            Policy::Auto if prompts_waiting || !self.would_pay(base, drafted) => {}
            _ => return Mode::Draft,
        }
        let table = self.cost();
        let probe = table.draft_seconds(probed) + added_seconds(table, base, drafted, self.width as f64);
        self.credit += PROBE_SHARE * decoding_seconds(table, base, drafted);
        if self.credit < probe {
            return Mode::Skip;
        }
        (self.credit, self.probes) = (0.0, self.probes + 1);
        self.estimator.discount_history();
        self.forecast.fade(0.6);
        Mode::Probe(self.probes % drafted.requests)
    }

    /// Returns whether drafts like the recent ones would make this round faster for each token.
    fn would_pay(&self, base: Load, drafted: Load) -> bool {
        let (table, requests) = (self.cost(), drafted.requests as f64);
        let token_seconds = decoding_seconds(table, base, drafted) / base.requests as f64;
        self.forecast.choices().any(|Expectation { verified, accepted }| {
            let cost = table.draft_seconds(drafted) + added_seconds(table, base, drafted, requests * verified);
            requests * accepted * token_seconds > cost
        })
    }

    /// Returns the chance that each draft, and all before it, will be accepted. `drafts` is [requests, width].
    pub fn estimate_survival(&mut self, drafts: &[DraftToken], rules: &[Rule]) -> Vec<f32> {
        self.estimator.decay_rates();
        let mut survival = Vec::with_capacity(drafts.len());
        for (block, &rule) in drafts.chunks(self.width).zip(rules) {
            let mut product = 1.0;
            for (depth, draft) in block.iter().enumerate() {
                product *= self.estimator.confidence(rule, depth, draft);
                survival.push(product);
            }
        }
        survival.chunks(self.width).for_each(|block| self.forecast.learn(block));
        survival
    }

    /// Returns how many of each request's drafts to verify.
    pub fn choose_lengths(&mut self, mode: Mode, round: &RoundDrafts, survival: &[f32]) -> Result<Vec<usize>> {
        let drafted = |block: &[DraftToken]| block.iter().take_while(|draft| draft.token != NO_TOKEN).count();
        let blocks = round.drafts.chunks(self.width).zip(round.limits);
        let limits: Vec<_> = blocks.map(|(block, &limit)| limit.min(drafted(block))).collect();
        let table = self.cost.table();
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

    /// Corrects later confidences by how many of one request's verified drafts were accepted.
    pub fn learn_acceptance(&mut self, rule: Rule, verified: &[DraftToken], accepted: usize) {
        self.estimator.learn(rule, verified, accepted);
    }

    /// Corrects the cost, unless it is fixed, by the times of a round's step and of its drafting pass.
    pub fn learn_times(&mut self, step: Timing, draft: Option<Timing>, has_prefill: bool) {
        if let Cost::Learned(learner) = &mut self.cost {
            learner.observe_step(step.load, step.seconds, has_prefill);
            if let Some(draft) = draft {
                learner.observe_draft(draft.load, draft.seconds);
            }
        }
    }
}

/// Returns the step's time if it read no prompts. Those must be read anyway, so they do not make a draft worth more.
fn decoding_seconds(table: &CostTable, base: Load, drafted: Load) -> f64 {
    table.step_seconds(if base.rows == base.requests {
        base
    } else {
        Load { requests: base.requests, rows: base.requests, ..drafted }
    })
}

/// Returns what that many drafts add to the step, at the mean context length.
fn added_seconds(table: &CostTable, base: Load, drafted: Load, drafts: f64) -> f64 {
    let [below, above] = [0, 1].map(|more| table.row_seconds(base.rows + drafts as usize + more));
    let attention = table.terms.per_row_and_context_token * drafted.context as f64 / drafted.requests as f64;
    below + (above - below) * drafts.fract() - table.row_seconds(base.rows) + drafts * attention
}
