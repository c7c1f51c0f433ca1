//! The target's forward pass, and the verification of drafts against its logits. [`crate::verify`] states the rules.

use std::sync::Arc;

use super::plan::{Part, Plan};
use crate::backend::Backend;
use crate::engine::recovery::catch_panic;
use crate::engine::{Culprit, Engine, Failure, Request};
use crate::model::{Segment, TargetOutput};
use crate::verify::{Outcome, Verdict};

/// The verifier's verdict on the parts of a plan.
pub(super) struct PlanVerdict {
    verdict: Verdict,
    /// The parts that it covers, in increasing order.
    parts: Vec<usize>,
}

impl PlanVerdict {
    /// Returns `None` for a part that emits nothing, or whose logits must be processed before they are judged.
    pub fn outcome(&self, part: usize) -> Option<Outcome<'_>> {
        self.parts.binary_search(&part).ok().map(|place| self.verdict.outcome(place))
    }
}

impl<B: Backend> Engine<B> {
    pub(super) fn run_target(&mut self, plan: &Plan) -> Result<Arc<dyn TargetOutput<B>>, Failure> {
        let segments: Vec<_> = plan.parts.iter().map(|part| self.running[part.member.index].segment(part)).collect();
        let output = catch_panic(|| self.target.forward(&segments, &self.layer_ids));
        self.stopwatch.target_seconds = self.stopwatch.lap();
        self.usage.target_seconds += self.stopwatch.target_seconds;
        output.map_err(|error| Culprit::Target.failed_with(error))
    }

    /// Judges, in one call, every request whose logits can be used as they are.
    pub(super) fn verify(&mut self, plan: &Plan, output: &dyn TargetOutput<B>) -> Result<PlanVerdict, Failure> {
        let is_ready = |part: &Part| part.member.emits && !self.running[part.member.index].processes_logits();
        let ready = plan.parts.iter().enumerate().filter(|(_, part)| is_ready(part));
        let (parts, checks): (Vec<_>, Vec<_>) = ready.map(|(number, part)| (number, part.check)).unzip();
        let verdict = catch_panic(|| self.verifier.verify(&self.draft.view(), &checks, output.logits()));
        Ok(PlanVerdict { verdict: verdict.map_err(|error| Culprit::Target.failed_with(error))?, parts })
    }
}

impl Request {
    fn segment(&self, part: &Part) -> Segment<'_> {
        let known = self.tokens[self.cached..][..part.member.known].iter().copied();
        Segment {
            request: self.id,
            pages: &self.pages,
            start: self.cached,
            tokens: known.chain(part.drafts[..part.length].iter().map(|draft| draft.token)).collect(),
            drafts: part.length,
            logit_rows: part.scoring_logits.len() + part.emitting_logits.len(),
        }
    }
}
