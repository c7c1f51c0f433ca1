//! One round of speculative decoding. `admit` and `retire` are in `admit.rs`, and the other calls are in `round/`.

mod caches;
mod commit;
mod continuation;
mod draft;
mod logits_processing;
mod plan;
mod steps;
mod target;

use super::admit::Batch;
use super::{Delta, Engine, Failure};
use crate::backend::Backend;

impl<B: Backend> Engine<B> {
    /// Runs one round, and returns what is new. If the target or the schedule fails, no request has moved.
    ///
    /// [`Engine::step_and_recover`] is the same round for callers who must not suffer each other's failures.
    pub fn step(&mut self) -> Result<Vec<Delta>, Failure> {
        let batch = self.admit(&|_| true);
        self.run_round(&batch)?;
        Ok(self.retire())
    }

    pub(super) fn run_round(&mut self, batch: &Batch) -> Result<(), Failure> {
        if batch.members.is_empty() {
            return Ok(());
        }
        let drafts = self.draft(batch);
        let survival = self.estimate_survival(&drafts);
        let plan = self.schedule(batch, &drafts, &survival)?;
        let output = self.run_target(&plan)?;
        let verdict = self.verify(&plan, &*output)?;
        let kept = self.commit(&plan, &verdict, &*output);
        self.update_caches(&kept, &*output);
        self.learn_cost(&plan, &drafts);
        Ok(())
    }
}
