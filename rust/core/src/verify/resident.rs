//! Verification on a GPU for someone else's engine, with no copy to the host.

use crate::Result;
use crate::backend::cuda::{Buffer, Cuda, Intake, Requests, Submitted, Values};
use crate::backend::{Backend, Check, DraftToken, Drafts, Rows, Vocabulary};
use crate::draft::Draft;

/// Where drafts came from.
pub enum Source<'a> {
    /// With whether the draft knows its positions.
    Ours(&'a Draft<Cuda>, bool),
    /// With the probabilities that they were drawn from, if they were sampled.
    Elsewhere(Option<Rows<'a, Cuda>>),
}

/// The counterpart of [`super::Verifier`].
pub struct ResidentVerifier {
    intake: Intake,
    picks: Buffer<DraftToken>,
    checks: Buffer<Check>,
    results: Buffer<i32>,
}

impl ResidentVerifier {
    /// `first_round` comes from [`crate::backend::sampling::first_round`].
    pub fn new(first_round: u64) -> Self {
        let (picks, checks, results) = Default::default();
        Self { intake: Intake::new(first_round), picks, checks, results }
    }

    /// `tokens` is [requests, width]; `lengths` and, if given, `positions` are [requests].
    pub fn verify(
        &mut self,
        cuda: &Cuda,
        requests: &Requests,
        (source, width, [tokens, lengths, positions]): (Source, usize, [Values; 3]),
        logits: Rows<Cuda>,
        [accepted, emitted]: [Values; 2],
    ) -> Result<()> {
        let drawn = match source {
            Source::Ours(draft, knows_positions) => Some((draft.view().picks, &draft.sampling, knows_positions)),
            Source::Elsewhere(_) => None,
        };
        let submitted = Submitted { lengths, positions, tokens, width, drawn, logits: [logits.rows(), logits.cols()] };
        self.intake.make_checks(cuda, requests, &submitted, &mut self.picks, &mut self.checks)?;
        let vocabulary = &Vocabulary { columns: 0, tokens: None, live: 0 };
        let drafts = match source {
            Source::Ours(draft, _) => draft.view(),
            Source::Elsewhere(probabilities) => {
                Drafts { width, picks: &self.picks, logits: &[], vocabulary, probabilities }
            }
        };
        cuda.verify(&drafts, (&self.checks, requests.filters()), logits, &mut self.results)?;
        cuda.show_verdict(&self.results, width, accepted, emitted)
    }
}
