//! What a request hands back.

use std::sync::Arc;

use super::CallerId;
use crate::Error;
use crate::backend::Logprobs;

/// What a request has produced since its last delta.
#[derive(Clone, Debug, Default)]
pub struct Delta {
    pub request: u64,
    pub caller: CallerId,
    pub prompt_tokens: usize,
    pub tokens: Vec<u32>,
    pub text: String,
    pub logprobs: Vec<Logprobs>,
    pub trace: Vec<RoundTrace>,
    pub features: Vec<f32>,
    /// Why the request went without drafts, if the drafter failed.
    pub drafter_error: Option<Arc<Error>>,
    pub finish: Option<FinishReason>,
    /// The request's totals so far.
    pub stats: Stats,
}

#[derive(Clone, Debug)]
pub enum FinishReason {
    Stop,
    Length,
    /// The answer was cut short by a limit that the user may not know of, which this explains.
    Cut(String),
    Abort,
    Error(Failure),
}

/// An error, and where it arose.
#[derive(Clone, Debug)]
pub struct Failure {
    pub culprit: Culprit,
    pub error: Arc<Error>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Culprit {
    /// The request's own callbacks or logits.
    Request,
    /// The target, or the device that it runs on.
    Target,
    /// The user's schedule function.
    Schedule,
}

impl Culprit {
    pub(super) fn failed_with(self, error: Error) -> Failure {
        Failure { culprit: self, error: Arc::new(error) }
    }
}

/// Counts over a request's rounds. The token that the prompt's last row gives belongs to no round.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize)]
pub struct Stats {
    pub rounds: usize,
    pub drafted: usize,
    pub verified: usize,
    /// The drafts that were emitted, which leaves out any that a stop cut off.
    pub accepted: usize,
    pub emitted: usize,
}

/// One drafted round of one request. The lists have an entry for each depth.
#[derive(Clone, Debug, serde::Serialize)]
pub struct RoundTrace {
    pub drafts: Vec<u32>,
    /// The confidence head's own output, or NaN if there is no such head.
    pub confidence: Vec<f32>,
    /// The length of the copy match.
    pub matched: Vec<u32>,
    /// The survival that the scheduler saw.
    pub survival: Vec<f32>,
    pub verified: usize,
    pub accepted: usize,
    pub emitted: usize,
}
