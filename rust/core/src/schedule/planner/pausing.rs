//! Whether a round drafts at all. That depends on past rounds only.
//!
//! Only the choice that is made gets timed, so a wrong belief about the other would last for ever. Where the two are
//! close, a round now and then takes the other. While drafting is paused, probes also watch the drafter.

use std::cmp::{self, Ordering};
use std::collections::HashMap;
use std::ops::AddAssign;

use super::forecast::Expectation;
use super::{CROWD, Cost, Planner, decoding_load};
use crate::schedule::{CostTable, Load, Policy};

/// Probes, and rounds that take the choice which seems worse, may cost this share of the time. In a crowd they get half
/// of it, since a round then learns from many requests at once.
const TRIAL_SHARE: f64 = 0.0075;
/// The two choices are close if drafting saves less than this share of a plain step,
const CLOSE: f64 = 0.5;
/// and gains at least this share of its cost.
const NEARLY_PAYS: f64 = 0.75;
/// However close they are, trying the other is taken to cost this share of a step.
const CHEAPEST_TRIAL: f64 = 0.05;
/// At a new load, this many plain steps are timed at once, between rounds that draft.
const FIRST_RESTS: u8 = 3;
/// A stepwise drafter's probe has this many drafts.
const PROBE_STEPS: usize = 2;
/// Drafts are taken to save at most this share of a request's time, out of which its backlog must be paid for.
const MOST_SAVED: f64 = 0.25;

/// What a round does about drafting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Skip,
    Draft,
    /// Drafting is paused, but this one request verifies all its drafts, to see whether drafting pays again.
    Probe(usize),
}

/// A round, before any drafting.
#[derive(Clone, Copy)]
pub struct Demand {
    /// The target's pass without drafts.
    pub base: Load,
    /// The requests that could draft.
    pub drafted: Load,
    /// The sum of their backlogs.
    pub backlog: Backlog,
    /// While prompts are waiting for rows, rounds are needed for them anyway. A draft then saves no round, and only
    /// delays them.
    pub prompts_waiting: bool,
}

/// Tokens that the drafter must read before it can draft.
#[derive(Clone, Copy, Default)]
pub struct Backlog {
    pub rows: f64,
    /// The same, spread over the tokens that the request is still expected to emit.
    pub rows_per_token: f64,
}

impl AddAssign for Backlog {
    fn add_assign(&mut self, other: Self) {
        self.rows += other.rows;
        self.rows_per_token += other.rows_per_token;
    }
}

/// What a round's drafts are expected to gain and to cost, in seconds.
struct Outlook {
    gain: f64,
    cost: f64,
}

impl Outlook {
    fn saving(&self) -> f64 {
        self.gain - self.cost
    }

    fn by_saving(&self, other: &Self) -> Ordering {
        self.saving().total_cmp(&other.saving())
    }
}

/// The budget for finding things out.
#[derive(Default)]
pub(super) struct Trials {
    /// The seconds that have been saved up.
    credit: f64,
    probes: usize,
    /// For each band of loads, how many plain steps were taken there although drafting seemed to pay.
    rests: HashMap<u32, u8>,
    has_just_rested: bool,
}

impl Trials {
    fn spend(&mut self, price: f64) -> bool {
        let can_pay = self.credit >= price;
        if can_pay {
            self.credit = 0.0;
        }
        can_pay
    }

    /// Returns whether a plain step at this load is due, because too few have been timed.
    fn is_new(&self, requests: usize) -> bool {
        !self.has_just_rested && self.rests.get(&band(requests)).is_none_or(|&count| count < FIRST_RESTS)
    }

    fn note(&mut self, requests: usize, rests: bool) {
        self.has_just_rested = rests;
        let count = self.rests.entry(band(requests)).or_default();
        *count = count.saturating_add(rests.into());
    }
}

/// Numbers the bands of loads, of which there are two for each doubling of the requests.
fn band(requests: usize) -> u32 {
    (requests * requests).ilog2()
}

impl Demand {
    /// Returns the time that a token takes without drafts.
    pub(super) fn token_seconds(&self, table: &CostTable) -> f64 {
        table.step_seconds(decoding_load(self.base, self.drafted)) / self.base.requests as f64
    }

    /// Returns what that many drafts add to the step, at the mean context length.
    pub(super) fn added_seconds(&self, table: &CostTable, drafts: f64) -> f64 {
        let Self { base, drafted, .. } = self;
        let [below, above] = [0, 1].map(|more| table.row_seconds(base.rows + drafts as usize + more));
        let attention = table.terms.per_row_and_context_token * drafted.context as f64 / drafted.requests as f64;
        below + (above - below) * drafts.fract() - table.row_seconds(base.rows) + drafts * attention
    }
}

impl Planner {
    /// Decides whether this round drafts.
    pub fn mode(&mut self, demand: Demand) -> Mode {
        let context = demand.drafted.context / demand.drafted.requests.max(1);
        self.choose_mode(&demand, Load { requests: 1, context, ..Load::default() })
    }

    /// Decides as [`Planner::mode`] does, for a caller whose probes must draft for every request.
    pub(in crate::schedule) fn mode_for_whole_batch(&mut self, demand: Demand) -> Mode {
        self.choose_mode(&demand, demand.drafted)
    }

    /// Returns how many drafts a probe has.
    pub fn probe_length(&self) -> usize {
        if self.is_stepwise { PROBE_STEPS } else { self.width }
    }

    /// Returns whether drafts for one request could make up for the time that it takes to read its backlog.
    pub fn can_repay(&self, backlog: Backlog, demand: &Demand) -> bool {
        let table = self.cost();
        let price = backlog.rows_per_token * table.terms.draft_per_request;
        price == 0.0 || !matches!(self.policy(), Policy::Auto) || price < MOST_SAVED * demand.token_seconds(table)
    }

    /// `probed` is the load of a probe's drafting pass.
    fn choose_mode(&mut self, demand: &Demand, probed: Load) -> Mode {
        match self.policy() {
            _ if demand.drafted.requests == 0 => return Mode::Skip,
            Policy::Fixed(0) => return Mode::Skip,
            Policy::Auto => {}
            _ => return Mode::Draft,
        }
        // The cost of many rows is learned mostly from prompts, which need no logits. So drafts look cheaper beside a
        // prompt than they are, and must pay without it too.
        let decoding = Demand { base: decoding_load(demand.base, demand.drafted), ..*demand };
        let outlook = cmp::min_by(self.outlook(demand), self.outlook(&decoding), Outlook::by_saving);
        let (saving, step) = (outlook.saving(), self.cost().step_seconds(decoding.base));
        self.trials.credit += step * if demand.base.requests < CROWD { TRIAL_SHARE } else { TRIAL_SHARE / 2.0 };
        // A round with prompts in it says little about the cost of decoding.
        let may_try = matches!(self.cost, Cost::Learned(_)) && demand.base.rows == demand.base.requests;
        let is_close = may_try && saving < CLOSE * step && outlook.gain > NEARLY_PAYS * outlook.cost;
        let trial_price = saving.abs().max(CHEAPEST_TRIAL * step);
        if saving > 0.0 && !demand.prompts_waiting {
            let rests = is_close && (self.trials.is_new(demand.base.requests) || self.trials.spend(trial_price));
            self.trials.note(demand.base.requests, rests);
            return if rests { Mode::Skip } else { Mode::Draft };
        }
        let (table, requests) = (self.cost(), demand.drafted.requests);
        let catching_up = demand.backlog.rows * table.terms.draft_per_request;
        let passes = if self.is_stepwise { PROBE_STEPS } else { 1 };
        let probe_price = passes as f64 * table.draft_seconds(probed)
            + catching_up / requests as f64
            + demand.added_seconds(table, self.probe_length() as f64);
        let whole_price = trial_price + catching_up;
        let tries_whole_batch = is_close && !demand.prompts_waiting && whole_price < probe_price;
        if !self.trials.spend(if tries_whole_batch { whole_price } else { probe_price }) {
            return Mode::Skip;
        }
        self.trials.probes += 1;
        self.estimator.discount_history();
        self.forecast.fade(0.6);
        if tries_whole_batch { Mode::Draft } else { Mode::Probe(self.trials.probes % requests) }
    }

    /// Returns the best use that this round could make of one pass of drafts like the recent ones.
    fn outlook(&self, demand: &Demand) -> Outlook {
        let (table, requests) = (self.cost(), demand.drafted.requests as f64);
        let (token_seconds, drafting) = (demand.token_seconds(table), table.draft_seconds(demand.drafted));
        let catching_up = demand.backlog.rows_per_token * table.terms.draft_per_request;
        let each = |Expectation { verified, accepted }| Outlook {
            gain: requests * accepted * token_seconds,
            cost: drafting + (1.0 + accepted) * catching_up + demand.added_seconds(table, requests * verified),
        };
        self.forecast.choices().map(each).max_by(Outlook::by_saving).expect("a forecast has bins")
    }
}
