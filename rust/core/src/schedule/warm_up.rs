//! The warm-up of a serving stack's planner: a few rounds at forced lengths, which show what rows and drafts cost.
//!
//! The engine times its own target before it serves. A stack's target is out of reach, so the measurement has to be
//! made on real rounds. It is made again whenever the batch has a size unlike any that was measured. Ordinary
//! rounds cannot be left to correct the cost there: rows that are wrongly thought dear are never tried.

use super::{CostLearner, Timing};

/// How many different lengths are forced.
const LENGTHS: usize = 3;
/// Each length is run this often and its fastest round is kept, since a first run may compile or allocate.
const REPEATS: usize = 2;
/// A warm-up speaks for batches up to this many times larger or smaller than its own.
const REACH: f64 = 1.5;

pub(super) struct WarmUp {
    lengths: [usize; LENGTHS],
    /// The steps and the drafting passes of the warm-up that is under way.
    new_steps: Vec<Timing>,
    new_drafts: Vec<Timing>,
    /// The fastest of those from every finished warm-up, oldest first.
    steps: Vec<Timing>,
    drafts: Vec<Timing>,
    /// The number of requests in each finished warm-up.
    batch_sizes: Vec<usize>,
}

impl WarmUp {
    /// `width` is the number of drafts in a block.
    pub fn new(width: usize) -> Self {
        Self {
            lengths: [width, 0, width.div_ceil(3)],
            new_steps: Vec::new(),
            new_drafts: Vec::new(),
            steps: Vec::new(),
            drafts: Vec::new(),
            batch_sizes: Vec::new(),
        }
    }

    /// Returns the length that a round of this many requests must verify, or `None` if its cost is known.
    pub fn forced_length(&self, requests: usize) -> Option<usize> {
        let is_near = |&size: &usize| size.max(requests) as f64 <= REACH * size.min(requests) as f64;
        let is_measured = self.batch_sizes.iter().any(is_near);
        (!is_measured).then(|| self.lengths[self.new_steps.len() % LENGTHS])
    }

    /// Records a forced round. If it was the last of a warm-up, returns a learner that starts from all of them so far.
    pub fn record(&mut self, step: Timing, draft: Option<Timing>) -> Option<CostLearner> {
        self.new_steps.push(step);
        self.new_drafts.extend(draft);
        if self.new_steps.len() < LENGTHS * REPEATS {
            return None;
        }
        let (mut steps, drafts) = (std::mem::take(&mut self.new_steps), std::mem::take(&mut self.new_drafts));
        self.steps.extend((0..LENGTHS).filter_map(|first| fastest(steps[first..].iter().step_by(LENGTHS))));
        self.drafts.extend(fastest(drafts.iter()));
        steps.sort_by_key(|step| step.load.requests);
        self.batch_sizes.push(steps[steps.len() / 2].load.requests);
        Some(CostLearner::from_rounds(&self.steps, &self.drafts))
    }
}

fn fastest<'a>(timings: impl Iterator<Item = &'a Timing>) -> Option<Timing> {
    timings.min_by(|a, b| a.seconds.total_cmp(&b.seconds)).copied()
}
