//! Commit: every emitted token goes through [`Request::emit`], so plain and speculative decoding agree.

use super::request::{FinishReason, Request};
use super::text::Pieces;
use crate::Result;
use crate::backend::{Backend, Check, LogprobRequest, Rows, Tensor};
use crate::draft::Draft;
use crate::verify::{Outcome, Verifier};

/// What committing a round's tokens works with.
pub(super) struct Committer<'a, B: Backend> {
    pub backend: &'a B,
    pub pieces: &'a Pieces,
    pub draft: &'a Draft<B>,
    pub logits: Rows<'a, B>,
    pub verifier: &'a mut Verifier<B>,
    pub steered_row: &'a mut Tensor<B>,
    /// The logprobs to find, all at once, when every request is committed.
    pub asked: Vec<LogprobRequest>,
}

impl<B: Backend> Committer<'_, B> {
    /// Asks for the logprobs of scored prompt tokens, whose rows of logits stand just before `end`.
    pub fn score(&mut self, request: &Request, known: usize, end: usize) {
        let (positions, count) = (request.scoring_rows(known), request.options.logprobs.unwrap_or(0));
        for (row, position) in (end - positions.len()..).zip(positions) {
            self.asked.push(LogprobRequest { row, token: request.tokens[position + 1], count });
        }
    }

    /// Emits a request's tokens until one ends it, and returns how many of them were drafts. A steered
    /// request comes with no `outcome`: each of its rows is judged here, once the token before it is known.
    pub fn commit(&mut self, request: &mut Request, check: Check, outcome: Option<Outcome>) -> Result<usize> {
        let mut accepted = 0;
        while request.finish.is_none() {
            let row = check.row as usize + accepted;
            let (token, was_drafted) = match &outcome {
                Some(outcome) => {
                    (outcome.tokens.get(accepted).copied(), outcome.accepted.is_none_or(|count| accepted < count))
                }
                None => {
                    let mut logits = self.backend.read(self.logits.slice(row..row + 1))?;
                    request.steer(&mut logits)?;
                    self.steered_row.upload(self.backend, &logits, logits.len())?;
                    let verdict =
                        self.verifier.verify(&self.draft.view(), &[check.only(accepted)], self.steered_row.view())?;
                    let outcome = verdict.outcome(0);
                    (outcome.tokens.first().copied(), outcome.accepted == Some(1))
                }
            };
            let Some(token) = token else {
                let position = request.tokens.len();
                request.finish = Some(FinishReason::Error(format!(
                    "the logits for position {position} hold NaN or +inf, or allow no token; check the model's weights and dtype, and any logit_bias or logits_processors"
                )));
                break;
            };
            self.asked.extend(request.options.logprobs.map(|count| LogprobRequest { row, token: token as u32, count }));
            request.emit(token as u32, self.pieces)?;
            if !was_drafted {
                break;
            }
            accepted += 1;
        }
        Ok(accepted)
    }
}

impl Request {
    /// Appends one token, and applies the stops and limits.
    fn emit(&mut self, token: u32, pieces: &Pieces) -> Result<()> {
        self.tokens.push(token);
        self.pending.tokens.push(token);
        if self.is_penalized() {
            *self.counts.entry(token).or_default() += 1;
        }
        let may_stop = self.generated() > self.options.min_tokens;
        let options = &mut self.options;
        let stops = if may_stop { &options.lists.stop[..] } else { &[] };
        let mut stopped = options.lists.stop_tokens.contains(&token)
            || (!options.ignore_eos && self.end_tokens.contains(&token))
            || self.text.push(pieces.get(token, options.skip_special_tokens), stops);
        if let Some(stop_when) = &mut options.stop_when {
            stopped |= stop_when(&self.tokens)?;
        }
        if stopped {
            self.finish = Some(FinishReason::Stop);
        } else if self.tokens.len() == self.max_len {
            let explain = |reason| {
                FinishReason::Cut(format!("the answer was cut at {} tokens of context: {reason}", self.max_len))
            };
            self.finish = Some(self.cut_reason.as_deref().map_or(FinishReason::Length, explain));
        }
        Ok(())
    }
}
