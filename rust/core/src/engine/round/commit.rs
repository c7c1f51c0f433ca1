//! Committing a round's tokens. Every one goes through [`Request::emit`], so plain and speculative decoding agree.

use std::ops::Range;

use super::plan::{Part, Plan};
use super::target::PlanVerdict;
use crate::backend::{Backend, LogprobRequest, NO_TOKEN, Rows};
use crate::engine::{Culprit, Engine, FinishReason, Pieces, Request, RoundTrace};
use crate::model::TargetOutput;
use crate::verify::Outcome;
use crate::{Error, Result};

/// The rows of a request's part that stay in the caches: its known tokens, and the drafts that were accepted.
pub(super) struct Kept {
    /// The request's index among the running ones.
    pub index: usize,
    pub rows: Range<usize>,
    /// How many of its rows in the pass were no drafts.
    pub known: usize,
}

/// The token that a row of logits gave.
struct Judged {
    token: u32,
    is_accepted_draft: bool,
}

impl<B: Backend> Engine<B> {
    /// Appends each request's new tokens. A request whose callback fails, or whose logits are unusable, ends here.
    pub(super) fn commit(&mut self, plan: &Plan, verdict: &PlanVerdict, output: &dyn TargetOutput<B>) -> Vec<Kept> {
        let (mut kept, mut logprobs) = (Vec::new(), Vec::new());
        for (number, part) in plan.parts.iter().enumerate() {
            let index = part.member.index;
            let (was_decoding, length_before) = (self.running[index].is_decoding(), self.running[index].tokens.len());
            let accepted = self.emit_tokens(part, verdict.outcome(number), output.logits());

            let request = &mut self.running[index];
            let emitted = request.tokens.len() - length_before;
            if was_decoding {
                self.planner.learn_acceptance(
                    request.options.sampling.rule(),
                    &part.drafts[..part.length.min(emitted)],
                    accepted,
                );
                request.record_round(part, accepted, emitted);
            }
            logprobs.extend(request.logprob_requests(part, emitted).into_iter().map(|wanted| (index, wanted)));
            // A draft that ended the request is its last token, which is never cached.
            let rows = (part.member.known + accepted).min(request.uncached() - usize::from(part.member.emits));
            kept.push(Kept { index, rows: part.first_row..part.first_row + rows, known: part.member.known });
        }
        self.hand_out_logprobs(&logprobs, output.logits());
        self.hand_out_features(&kept, output.features());
        kept
    }

    /// Emits a request's tokens until one is the target's own or ends the request. Returns how many were drafts.
    fn emit_tokens(&mut self, part: &Part, outcome: Option<Outcome>, logits: Rows<B>) -> usize {
        let (index, mut accepted) = (part.member.index, 0);
        while part.member.emits && self.running[index].finish.is_none() {
            let judged = match &outcome {
                Some(outcome) => Ok(judged_at(outcome, accepted)),
                None => self.process_and_judge(part, accepted, logits),
            };
            let request = &mut self.running[index];
            let emitted = judged.and_then(|judged| {
                let judged = judged.ok_or_else(|| unusable_logits(request.tokens.len()))?;
                request.emit(judged.token, &self.pieces).map(|()| judged)
            });
            match emitted {
                Ok(Judged { is_accepted_draft: true, .. }) => accepted += 1,
                Ok(_) => break,
                Err(error) => request.fail(Culprit::Request.failed_with(error)),
            }
        }
        accepted
    }

    /// Applies penalties and processors to the row at `depth`, and judges it. They depend on the tokens before the
    /// row, so this cannot be done until those have been emitted.
    fn process_and_judge(&mut self, part: &Part, depth: usize, logits: Rows<B>) -> Result<Option<Judged>> {
        let row = part.emitting_logits.start + depth;
        let mut values = self.backend.read(logits.slice(row..row + 1))?;
        self.running[part.member.index].process_logits(&mut values)?;
        self.processed_row.upload(&self.backend, &values, values.len())?;
        let verdict = self.verifier.verify(&self.draft.view(), &[part.check.only(depth)], self.processed_row.view())?;
        Ok(judged_at(&verdict.outcome(0), 0))
    }

    /// Computes all requests' log-probabilities in one call. `wanted` pairs each with its request's index.
    fn hand_out_logprobs(&mut self, wanted: &[(usize, LogprobRequest)], logits: Rows<B>) {
        let (indices, requests): (Vec<_>, Vec<_>) = wanted.iter().copied().unzip();
        match self.backend.logprobs(logits, &requests) {
            Ok(found) => {
                for (index, logprobs) in indices.into_iter().zip(found) {
                    self.running[index].pending.logprobs.push(logprobs);
                }
            }
            // One request may have asked for more than there is memory for, so each is tried alone.
            Err(_) if indices.first() != indices.last() => {
                wanted.chunk_by(|a, b| a.0 == b.0).for_each(|own| self.hand_out_logprobs(own, logits));
            }
            Err(error) => self.fail_all(indices, error),
        }
    }

    /// Copies the kept rows' features to the requests that asked for them. Rows run again after a preemption have
    /// been handed out already.
    fn hand_out_features(&mut self, kept: &[Kept], features: Rows<B>) {
        let wanted: Vec<_> = kept.iter().filter(|kept| self.running[kept.index].options.keep_features).collect();
        if wanted.is_empty() {
            return;
        }
        let values = match self.backend.read(features) {
            Ok(values) => values,
            Err(error) => return self.fail_all(wanted.iter().map(|kept| kept.index), error),
        };
        for Kept { index, rows, .. } in wanted {
            let request = &mut self.running[*index];
            let first_new = (rows.start + request.rows_reported - request.cached).min(rows.end);
            request.pending.features.extend(&values[first_new * features.cols()..rows.end * features.cols()]);
        }
    }

    pub(super) fn fail_all(&mut self, indices: impl IntoIterator<Item = usize>, error: Error) {
        let failure = Culprit::Target.failed_with(error);
        indices.into_iter().for_each(|index| self.running[index].fail(failure.clone()));
    }
}

/// Returns the outcome's token at `depth`, or `None` if that row of logits was unusable.
fn judged_at(outcome: &Outcome, depth: usize) -> Option<Judged> {
    let is_accepted_draft = outcome.accepted.is_none_or(|accepted| depth < accepted);
    outcome.tokens.get(depth).map(|&token| Judged { token: token as u32, is_accepted_draft })
}

fn unusable_logits(position: usize) -> Error {
    Error::Invalid(format!(
        "the logits for position {position} hold NaN or +inf, or allow no token; check the model's weights and dtype, and any logit_bias or logits_processors"
    ))
}

impl Request {
    /// Appends one token, and applies the stops and limits.
    fn emit(&mut self, token: u32, pieces: &Pieces) -> Result<()> {
        self.tokens.push(token);
        self.pending.tokens.push(token);
        self.must_run_alone = false;
        if self.is_penalized() {
            *self.counts.entry(token).or_default() += 1;
        }
        let may_stop = self.generated() > self.options.min_tokens;
        let options = &mut self.options;
        let stops = if may_stop { &options.lists.stop[..] } else { &[] };
        let skips_special = options.skip_special_tokens && !options.shown_tokens.contains(&token);
        let mut stopped = options.lists.stop_tokens.contains(&token)
            || (!options.ignore_eos && self.end_tokens.contains(&token))
            || self.text.push(pieces.get(token, skips_special), stops, options.include_stop);
        if let Some(grammar) = &mut options.grammar {
            grammar.advance(token)?;
            stopped |= grammar.mask().is_none();
        }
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

    /// Returns the log-probabilities that the round owes: those of scored prompt tokens, then of the emitted ones.
    fn logprob_requests(&self, part: &Part, emitted: usize) -> Vec<LogprobRequest> {
        let Some(count) = self.options.logprobs else { return Vec::new() };
        let scored = self.scoring_positions(part.member.known).map(|position| &self.tokens[position + 1]);
        let tokens = scored.chain(&self.tokens[self.tokens.len() - emitted..]);
        (part.scoring_logits.start..).zip(tokens).map(|(row, &token)| LogprobRequest { row, token, count }).collect()
    }

    fn record_round(&mut self, part: &Part, accepted: usize, emitted: usize) {
        let drafts = || part.drafts.iter().map(|draft| draft.token).take_while(|&token| token != NO_TOKEN);
        self.stats.rounds += 1;
        self.stats.drafted += drafts().count();
        self.stats.verified += part.length;
        self.stats.accepted += accepted;
        self.stats.emitted += emitted;
        if self.options.trace && !part.drafts.is_empty() {
            self.pending.trace.push(RoundTrace {
                drafts: drafts().collect(),
                confidence: part.drafts.iter().map(|draft| draft.confidence).collect(),
                matched: part.drafts.iter().map(|draft| draft.matched).collect(),
                survival: part.survival.to_vec(),
                verified: part.length,
                accepted,
                emitted,
            });
        }
    }
}
