//! A first measurement of what steps cost, for the cost table to start learning from.

use super::{Engine, Segment};
use crate::Result;
use crate::backend::sampling::Sampling;
use crate::backend::{Backend, CopyIndex, CopyText, PAGE};
use crate::draft::Context;
use crate::schedule::{CostLearner, DraftTime, StepTime};

/// No further step is begun that would take the probe past this many seconds.
const BUDGET: f64 = 0.6;
/// Drafting is timed for one request, and for this many.
const BATCH: usize = 4;
/// No request has this id.
const PROBE_ID: u64 = 0;

impl<B: Backend> Engine<B> {
    pub(super) fn probe(&mut self) -> Result<CostLearner> {
        let mut pages = Vec::new();
        self.pool.reserve(&mut pages, self.context.tokens.min(2 * PAGE));
        let learner = self.measure(&pages);
        self.pool.release(&mut pages);
        self.target.release(PROBE_ID)?;
        learner
    }

    fn measure(&mut self, pages: &[u32]) -> Result<CostLearner> {
        let (clock, room) = (&self.clock, self.context.tokens.min(pages.len() * PAGE));
        let deadline = clock() + BUDGET;
        let mut steps: Vec<(usize, f64)> = Vec::new();
        // The most telling row counts come first. A repeat keeps the faster time, which discards warm-up.
        for rows in [1, 8, 1, 4, 8, 16, 2, 4, 6, 32].map(|rows: usize| rows.min(room)) {
            let expected = steps.iter().map(|&(known, seconds)| seconds * (rows as f64 / known as f64).max(1.0).sqrt());
            if steps.len() >= 2 && clock() + expected.fold(f64::INFINITY, f64::min) > deadline {
                break;
            }
            let start = clock();
            let segment = Segment { request: PROBE_ID, pages, start: 0, tokens: vec![0; rows], logit_rows: rows };
            let output = self.target.forward(&[segment], &self.layer_ids)?;
            self.backend.read(output.logits().slice(0..1))?;
            steps.push((rows, clock() - start));
        }
        steps.sort_by(|a, b| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1)));
        steps.dedup_by_key(|&mut (rows, _)| rows);

        let mut drafts = [f64::INFINITY; 2];
        if let Some((drafter, _)) =
            self.drafter.as_mut().filter(|(_, info)| info.block_size <= room.min(info.max_positions))
        {
            let sampling = Sampling { position: 1, ..Sampling::default() };
            let index = CopyIndex::default();
            let text = Some(CopyText { tokens: &[], anchor: 0, index: &index });
            let context = || Context {
                request: PROBE_ID,
                max_drafts: usize::MAX,
                pages,
                cells: 0,
                positions: None,
                text,
                anchor: 0,
                sampling,
            };
            for which in [1, 0, 1, 0] {
                let (contexts, start): (Vec<_>, _) =
                    (std::iter::repeat_with(context).take([1, BATCH][which]).collect(), clock());
                drafter.propose(&contexts, &mut self.draft)?;
                self.draft.picks(&self.backend)?;
                drafts[which] = drafts[which].min(clock() - start);
            }
        }
        let [one, batch] = drafts.map(|seconds| if seconds.is_finite() { seconds } else { 0.0 });
        let steps: Vec<_> = steps.into_iter().map(|(rows, seconds)| StepTime { rows, seconds }).collect();
        let draft = DraftTime { one_request: one, each_further_request: (batch - one) / (BATCH - 1) as f64 };
        Ok(CostLearner::new(&steps, draft))
    }
}
