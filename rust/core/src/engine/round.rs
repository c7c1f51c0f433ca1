//! One round: draft, choose lengths, verify, commit.

use super::admit::Part;
use super::commit::Committer;
use super::request::{Delta, FinishReason, Request, RoundTrace};
use super::{Engine, Segment};
use crate::Result;
use crate::backend::{Backend, Check, CopyText, DraftToken, NO_TOKEN};
use crate::draft::{Context, Extension};
use crate::schedule::{Load, Mode, Round, Timing};

/// A round's drafts on the host, [blocks, width], with the survival that the scheduler saw.
#[derive(Default)]
struct Proposal {
    picks: Vec<DraftToken>,
    survival: Vec<f32>,
    /// The drafting pass and its time, if there was one.
    timing: Option<Timing>,
}

impl<B: Backend> Engine<B> {
    /// Runs one round, and returns what is new. If the target or the schedule fails, no request has moved.
    pub fn step(&mut self) -> Result<Vec<Delta>> {
        let mut parts = self.admit();
        if parts.is_empty() {
            return Ok(Vec::new());
        }
        let has_prefill = parts.iter().any(|part| part.known > 1 || !part.emits);
        let start = (self.clock)();
        let proposal = self.draft_and_schedule(&mut parts)?;
        let planned = (self.clock)();
        let load = self.load(&parts);
        self.verify_and_commit(&parts, &proposal)?;
        self.usage.draft_seconds += planned - start;
        self.planner.learn_times(Timing { load, seconds: (self.clock)() - planned }, proposal.timing, has_prefill);
        Ok(self.retire())
    }

    fn load<'a>(&self, parts: impl IntoIterator<Item = &'a Part>) -> Load {
        let mut load = Load::default();
        parts.into_iter().for_each(|part| load.add(part.known + part.length, self.running[part.index].cached));
        load
    }

    /// Sets each part's block and length.
    fn draft_and_schedule(&mut self, parts: &mut [Part]) -> Result<Proposal> {
        let base = self.load(&*parts);
        let emitting = parts.iter().filter(|part| part.emits).count();
        let prompts_queue = self.prompts_queue(parts);
        let Some((_, info)) = &self.drafter else { return Ok(Proposal::default()) };
        let (mut drafting, mut limits) = (Vec::new(), Vec::new());
        for part in parts {
            let request = &mut self.running[part.index];
            let limit = info.num_drafts.min(request.max_len - request.tokens.len() - 1);
            let fits = request.cached + info.block_size <= info.max_positions.min(self.context.tokens);
            let cells = request.cached + info.block_size.max(1 + limit);
            if request.is_decoding() && limit > 0 && fits && self.pool.reserve(&mut request.pages, cells) {
                drafting.push(part);
                limits.push(limit);
            }
        }
        let mode = self.planner.mode(base, self.load(drafting.iter().map(|part| &**part)), prompts_queue);
        if let Mode::Probe(chosen) = mode {
            (drafting, limits) = (vec![drafting.swap_remove(chosen)], vec![limits[chosen]]);
        }
        let drafted = self.load(drafting.iter().map(|part| &**part));
        let Some((drafter, _)) = self.drafter.as_mut().filter(|_| mode != Mode::Skip) else {
            return Ok(Proposal::default());
        };

        let start = (self.clock)();
        let contexts: Vec<_> = drafting.iter().map(|part| self.running[part.index].context()).collect();
        drafter.propose(&contexts, &mut self.draft)?;
        let picks = self.draft.picks(&self.backend)?;
        let timing = Some(Timing { load: drafted, seconds: (self.clock)() - start });

        let round = Round {
            drafts: &picks,
            rules: &contexts.iter().map(|context| context.sampling.rule()).collect::<Vec<_>>(),
            limits: &limits,
            contexts: &contexts.iter().map(|context| context.cells).collect::<Vec<_>>(),
            others: emitting - drafting.len(),
            base,
            drafted,
        };
        let survival = self.planner.estimate_survival(&picks, round.rules);
        let lengths = self.planner.choose_lengths(mode, &round, &survival)?;
        for (block, (part, length)) in drafting.into_iter().zip(lengths).enumerate() {
            (part.block, part.length) = (Some(block), length);
        }
        Ok(Proposal { picks, survival, timing })
    }

    fn verify_and_commit(&mut self, parts: &[Part], proposal: &Proposal) -> Result<()> {
        let width = self.draft.width;
        let slots = |part: &Part| part.block.map_or(0..0, |block| block * width..(block + 1) * width);
        let start = (self.clock)();
        let segments: Vec<_> =
            parts.iter().map(|part| self.running[part.index].segment(part, &proposal.picks[slots(part)])).collect();
        let output = self.target.forward(&segments, &self.layer_ids)?;
        let ran = (self.clock)();

        // For each part that emits: its check, and its place among those that are judged together.
        let (mut checks, mut together, mut row) = (Vec::new(), Vec::new(), 0);
        for part in parts {
            let request = &self.running[part.index];
            row += request.scoring_rows(part.known).len();
            let check = Check::new(request.sampling(), part.block.unwrap_or(0), part.length, row);
            let joins = part.emits && !request.is_steered();
            checks.push((check, joins.then_some(together.len())));
            together.extend(joins.then_some(check));
            row += if part.emits { 1 + part.length } else { 0 };
        }
        let verdict = self.verifier.verify(&self.draft.view(), &together, output.logits())?;

        let mut committer = Committer {
            backend: &self.backend,
            pieces: &self.pieces,
            draft: &self.draft,
            logits: output.logits(),
            verifier: &mut self.verifier,
            steered_row: &mut self.steered_row,
            asked: Vec::new(),
        };
        let (mut kept, mut questions, mut row) = (Vec::new(), Vec::new(), 0);
        for (part, (check, place)) in parts.iter().zip(checks) {
            let request = &mut self.running[part.index];
            let (is_round, before) = (request.is_decoding(), request.tokens.len());
            let asked_before = committer.asked.len();
            committer.score(request, part.known, check.row as usize);
            let committed = match part.emits {
                true => committer.commit(request, check, place.map(|place| verdict.outcome(place))),
                false => Ok(0),
            };
            questions.push(committer.asked.len() - asked_before);
            let accepted = committed.unwrap_or_else(|error| {
                request.finish = Some(FinishReason::Error(error.to_string()));
                0
            });
            let (picks, emitted) = (&proposal.picks[slots(part)], request.tokens.len() - before);
            if is_round {
                self.planner.learn_acceptance(check.sampling.rule(), &picks[..part.length.min(emitted)], accepted);
                request.count_round(picks, &proposal.survival[slots(part)], [part.length, accepted, emitted]);
            }
            // A draft that ended the request is its last token, which is never cached.
            kept.push(row..row + (part.known + accepted).min(request.uncached() - usize::from(part.emits)));
            row += part.known + part.length;
        }

        let extended = self.drafter.as_mut().map_or(Ok(()), |(drafter, info)| {
            let extensions = parts.iter().zip(&kept).map(|(part, rows)| {
                let Request { id, pages, cached, .. } = &self.running[part.index];
                let room = info.max_positions.saturating_sub(*cached);
                Extension {
                    request: *id,
                    tokens: None,
                    pages,
                    rows: rows.start..rows.start + rows.len().min(room),
                    cell: *cached,
                    position: *cached,
                }
            });
            drafter.extend(output.features(), &extensions.collect::<Vec<_>>())
        });
        let keeps_features = parts.iter().any(|part| self.running[part.index].options.keep_features);
        let mut read = extended.and_then(|()| {
            let features = if keeps_features { self.backend.read(output.features())? } else { Vec::new() };
            Ok((features, self.backend.logprobs(output.logits(), &committer.asked)?.into_iter()))
        });
        for ((part, rows), questions) in parts.iter().zip(kept).zip(questions) {
            let request = &mut self.running[part.index];
            let (features, logprobs) = match &mut read {
                Ok(read) => read,
                Err(error) => {
                    request.finish = Some(FinishReason::Error(error.to_string()));
                    continue;
                }
            };
            request.pending.logprobs.extend(logprobs.take(questions));
            if request.options.keep_features && request.cached + rows.len() > request.features_kept {
                let (fresh, width) = (rows.start + request.features_kept - request.cached, output.features().cols());
                request.features_kept += rows.end - fresh;
                request.pending.features.extend(&features[fresh * width..rows.end * width]);
            }
            request.cached += rows.len();
            debug_assert!(request.cached < request.tokens.len());
            self.pool.publish(&request.pages, &request.tokens[..request.cached]);
        }
        self.usage.target_seconds += ran - start;
        self.usage.commit_seconds += (self.clock)() - ran;
        Ok(())
    }

    /// Collects the deltas, and lets finished requests go.
    fn retire(&mut self) -> Vec<Delta> {
        let deltas = self.running.iter_mut().filter_map(Request::take_delta).collect();
        let finished: Vec<_> = self.running.extract_if(.., |request| request.finish.is_some()).collect();
        finished.into_iter().for_each(|mut request| self.evict(&mut request));
        deltas
    }
}

impl Request {
    fn context(&self) -> Context<'_> {
        let anchor = self.tokens[self.cached];
        Context {
            request: self.id,
            max_drafts: usize::MAX,
            pages: &self.pages,
            cells: self.cached,
            positions: None,
            text: Some(CopyText { tokens: &self.tokens[..self.cached], anchor, index: &self.copy_index }),
            anchor,
            sampling: self.sampling(),
        }
    }

    fn segment(&self, part: &Part, picks: &[DraftToken]) -> Segment<'_> {
        let known = self.tokens[self.cached..][..part.known].iter().copied();
        Segment {
            request: self.id,
            pages: &self.pages,
            start: self.cached,
            tokens: known.chain(picks[..part.length].iter().map(|pick| pick.token)).collect(),
            logit_rows: self.scoring_rows(part.known).len() + if part.emits { 1 + part.length } else { 0 },
        }
    }

    fn count_round(&mut self, picks: &[DraftToken], survival: &[f32], [verified, accepted, emitted]: [usize; 3]) {
        let drafts = || picks.iter().map(|pick| pick.token).take_while(|&token| token != NO_TOKEN);
        self.stats.rounds += 1;
        self.stats.drafted += drafts().count();
        self.stats.verified += verified;
        self.stats.accepted += accepted;
        self.stats.emitted += emitted;
        if self.options.trace && !picks.is_empty() {
            let confidence = picks.iter().map(|pick| pick.confidence).collect();
            let matched = picks.iter().map(|pick| pick.matched).collect();
            let (drafts, survival) = (drafts().collect(), survival.to_vec());
            self.pending.trace.push(RoundTrace { drafts, confidence, matched, survival, verified, accepted, emitted });
        }
    }
}
