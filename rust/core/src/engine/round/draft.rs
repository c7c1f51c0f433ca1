//! Drafting for a batch, and estimating how far the drafts will survive.

use std::ops::Range;

use crate::Error;
use crate::backend::sampling::Rule;
use crate::backend::{Backend, CopyText, DraftToken};
use crate::draft::{Context, Draft};
use crate::engine::admit::Batch;
use crate::engine::recovery::catch_panic;
use crate::engine::{Engine, Request};
use crate::schedule::{Load, Mode};

/// A round's drafts, on the host.
pub(super) struct Drafts {
    pub mode: Mode,
    /// The requests that have drafts, in the batch's order.
    pub blocks: Vec<Block>,
    /// The drafts of all blocks, [blocks, width].
    pub tokens: Vec<DraftToken>,
    /// The work in the drafting pass.
    pub load: Load,
    pub seconds: f64,
}

/// A request that gets a block of drafts.
#[derive(Clone, Copy)]
pub(super) struct Block {
    /// Its index among the running requests.
    pub index: usize,
    pub rule: Rule,
    /// The most drafts that fit before the request reaches its length.
    pub limit: usize,
    /// How many tokens it has cached.
    pub context: usize,
}

impl Drafts {
    fn none() -> Self {
        Self { mode: Mode::Skip, blocks: Vec::new(), tokens: Vec::new(), load: Load::default(), seconds: 0.0 }
    }

    /// Returns where a block's entries are in `tokens`, and in the survival.
    pub fn range(&self, block: usize) -> Range<usize> {
        let width = self.tokens.len() / self.blocks.len();
        block * width..(block + 1) * width
    }

    pub fn rules(&self) -> Vec<Rule> {
        self.blocks.iter().map(|block| block.rule).collect()
    }
}

impl<B: Backend> Engine<B> {
    /// Drafts for the requests that can take drafts, if the planner expects that to pay. It cannot fail: if the
    /// drafter does, the round has no drafts.
    pub(super) fn draft(&mut self, batch: &Batch) -> Drafts {
        self.stopwatch.lap();
        if !batch.may_draft || self.drafter.is_none() {
            return Drafts::none();
        }
        let mut blocks: Vec<_> = batch.members.iter().filter_map(|member| self.reserve_block(member.index)).collect();
        let mode = self.planner.mode(self.load_without_drafts(batch), load_of(&blocks), batch.prompts_are_waiting);
        match mode {
            Mode::Skip => return Drafts::none(),
            Mode::Probe(chosen) => blocks = vec![blocks[chosen]],
            Mode::Draft => {}
        }
        let start = self.stopwatch.now();
        match catch_panic(|| self.propose(&blocks)) {
            Ok(tokens) => {
                Drafts { mode, load: load_of(&blocks), blocks, tokens, seconds: self.stopwatch.now() - start }
            }
            Err(error) => {
                self.draft = Draft::default();
                self.report_drafter_failure(blocks.iter().map(|block| block.index), &error);
                Drafts::none()
            }
        }
    }

    /// Returns the chance that each draft, and all before it in its block, will be accepted.
    pub(super) fn estimate_survival(&mut self, drafts: &Drafts) -> Vec<f32> {
        match drafts.mode {
            Mode::Skip => Vec::new(),
            _ => self.planner.estimate_survival(&drafts.tokens, &drafts.rules()),
        }
    }

    pub(super) fn load_without_drafts(&self, batch: &Batch) -> Load {
        let mut load = Load::default();
        batch.members.iter().for_each(|member| load.add(member.known, self.running[member.index].cached));
        load
    }

    pub(super) fn report_drafter_failure(&mut self, indices: impl Iterator<Item = usize>, error: &Error) {
        self.usage.drafter_failures += 1;
        indices.for_each(|index| self.running[index].pending.drafter_error = Some(error.to_string()));
    }

    /// Reserves the pages that a block of drafts needs. Returns `None` if the request cannot take one in this round.
    fn reserve_block(&mut self, index: usize) -> Option<Block> {
        let (request, (_, info)) = (&self.running[index], self.drafter.as_ref()?);
        let limit = info.num_drafts.min(request.max_len - request.tokens.len() - 1);
        let fits = request.cached + info.block_size <= info.max_positions.min(self.factory.max_context());
        if !request.is_decoding() || request.drafter_is_behind || limit == 0 || !fits {
            return None;
        }
        let block = Block { index, rule: request.options.sampling.rule(), limit, context: request.cached };
        self.reserve_pages(index, block.context + info.block_size.max(1 + limit)).ok().map(|()| block)
    }

    fn propose(&mut self, blocks: &[Block]) -> crate::Result<Vec<DraftToken>> {
        let (drafter, _) = self.drafter.as_mut().expect("blocks are reserved only if there is a drafter");
        let contexts: Vec<_> = blocks.iter().map(|block| self.running[block.index].context(block.limit)).collect();
        drafter.propose(&contexts, &mut self.draft)?;
        self.draft.download_tokens(&self.backend)
    }
}

fn load_of(blocks: &[Block]) -> Load {
    let mut load = Load::default();
    blocks.iter().for_each(|block| load.add(1, block.context));
    load
}

impl Request {
    fn context(&self, max_drafts: usize) -> Context<'_> {
        let anchor = self.tokens[self.cached];
        Context {
            request: self.id,
            pages: &self.pages,
            cells: self.cached,
            positions: None,
            text: Some(CopyText { tokens: &self.tokens[..self.cached], anchor, index: &self.copy_index }),
            anchor,
            max_drafts,
            sampling: self.sampling(),
        }
    }
}
