//! Verification on a GPU for a serving stack, with no copy to the host.

use super::DraftSource;
use crate::Result;
use crate::backend::cuda::{Buffer, Cuda, DrawnRecords, RequestEncoder, Requests, SubmittedDrafts, Values};
use crate::backend::{Backend, DraftCheck, DraftToken, Drafts, Rows, Vocabulary};

/// The drafts that a stack submits, on the device.
pub struct ResidentDrafts<'a> {
    pub source: DraftSource<'a, Cuda>,
    /// [requests, width].
    pub tokens: Values,
    pub width: usize,
    /// How many of each request's drafts are verified: [requests].
    pub lengths: Values,
    /// Where each request's first draft would stand: [requests], or none.
    pub positions: Values,
}

/// The i64 tensors that a verdict is written to.
pub struct ResidentVerdict {
    /// [requests].
    pub accepted: Values,
    /// [requests, width + 1].
    pub tokens: Values,
}

/// The device-resident form of [`super::StackVerifier`]. Bad input fails its own request, since a kernel cannot raise.
pub struct ResidentVerifier {
    encoder: RequestEncoder,
    external_drafts: Buffer<DraftToken>,
    checks: Buffer<DraftCheck>,
    results: Buffer<i32>,
}

impl ResidentVerifier {
    /// `first_round` comes from [`crate::backend::sampling::first_round`].
    pub fn new(first_round: u64) -> Self {
        let (external_drafts, checks, results) = Default::default();
        Self { encoder: RequestEncoder::new(first_round), external_drafts, checks, results }
    }

    /// Queues the kernels that judge the drafts and write `out`.
    pub fn verify(
        &mut self,
        cuda: &Cuda,
        requests: &Requests,
        drafts: &ResidentDrafts,
        logits: Rows<Cuda>,
        out: ResidentVerdict,
    ) -> Result<()> {
        let ResidentDrafts { ref source, tokens, width, lengths, positions } = *drafts;
        let drawn = match source {
            DraftSource::Internal(own) => Some(DrawnRecords {
                draft_tokens: own.draft.view().draft_tokens,
                sampling: &own.draft.sampling,
                knows_positions: own.knows_positions,
            }),
            DraftSource::External { .. } => None,
        };
        let submitted =
            SubmittedDrafts { lengths, positions, tokens, width, drawn, logits: [logits.rows(), logits.cols()] };
        self.encoder.make_checks(cuda, requests, &submitted, &mut self.external_drafts, &mut self.checks)?;
        let vocabulary = &Vocabulary { columns: 0, tokens: None, live: 0 };
        let drafts = match *source {
            DraftSource::Internal(own) => own.draft.view(),
            DraftSource::External { probabilities } => {
                Drafts { width, draft_tokens: &self.external_drafts, logits: &[], vocabulary, probabilities }
            }
        };
        cuda.verify(&drafts, &self.checks, requests.filters(), logits, &mut self.results)?;
        cuda.show_verdict(&self.results, width, out.accepted, out.tokens)
    }
}
