//! A drafter that somebody else wrote, such as a Python object. It knows nothing of pages, and is not trusted.

mod checks;
mod history;

use std::collections::HashSet;

use self::checks::Checker;
use self::history::History;
use super::{Context, Draft, Drafter, DrafterInfo, Extension};
use crate::Result;
use crate::backend::sampling::Rule;
use crate::backend::{Backend, DraftToken, PAGE, Rows, Tensor};
use crate::checkpoint::check_num_drafts;
use crate::model::TargetInfo;

/// The calls that such a drafter answers.
pub trait Proposer<B: Backend>: Send {
    fn extend(&mut self, rows: NewRows) -> Result<()>;

    /// Returns a block for each context, and leaves in `out` any distributions that they were drawn from.
    fn propose(&mut self, contexts: &[Context], out: &mut Draft<B>) -> Result<Proposed>;

    fn release(&mut self, request: u64);
}

/// The rows that join some requests' contexts, on the host. Each request's rows follow those of the one before.
#[derive(Default)]
pub struct NewRows {
    pub requests: Vec<u64>,
    /// Where each request's first row stands in its text.
    pub positions: Vec<usize>,
    pub counts: Vec<usize>,
    pub tokens: Vec<u32>,
    pub features: Vec<f32>,
}

/// Drafts as a [`Proposer`] gave them.
pub struct Proposed {
    /// The number of blocks, and of drafts in each.
    pub shape: [usize; 2],
    pub tokens: Vec<DraftToken>,
    /// This is given if one of our stages drew the blocks, and their distributions are needed.
    pub drawn: Option<HowDrawn>,
}

pub struct HowDrawn {
    /// The rule that each block was drawn for.
    pub rules: Vec<Rule>,
    /// Whether the stage drew these in this proposal, and drew no others for the drafter to choose from.
    pub is_only_draw: bool,
}

/// What a foreign drafter says of itself.
pub struct ForeignNeeds {
    pub layer_ids: Vec<i32>,
    pub num_drafts: usize,
    /// The memory that it takes for each token of context.
    pub token_bytes: usize,
}

pub struct ForeignDrafter<B: Backend> {
    backend: B,
    proposer: Box<dyn Proposer<B>>,
    info: DrafterInfo,
    feature_width: usize,
    /// It is kept only if requests may start from a cached prefix.
    history: Option<History>,
    /// The requests that the proposer has a context for.
    known: HashSet<u64>,
    checker: Checker,
    row_ids: B::Buffer<u32>,
    kept_rows: Tensor<B>,
}

impl<B: Backend> ForeignDrafter<B> {
    /// `real_tokens` is the size of the tokenizer's vocabulary, beyond which the target's may be padded.
    pub fn new(
        backend: &B,
        proposer: Box<dyn Proposer<B>>,
        ForeignNeeds { layer_ids, num_drafts, token_bytes }: ForeignNeeds,
        target: TargetInfo,
        real_tokens: usize,
        prefix_cache: bool,
    ) -> Result<Self> {
        check_num_drafts(num_drafts as i64)?;
        let feature_width = layer_ids.len() * target.hidden;
        let history = (prefix_cache && target.paged).then(|| History::new(feature_width));
        let page_bytes = token_bytes * PAGE + history.as_ref().map_or(0, History::page_bytes);
        Ok(Self {
            backend: backend.clone(),
            proposer,
            info: DrafterInfo {
                layer_ids,
                num_drafts,
                is_stepwise: false,
                needs_real_context: true,
                block_size: 0,
                max_positions: usize::MAX,
                page_bytes,
            },
            feature_width,
            history,
            known: HashSet::new(),
            checker: Checker::new(num_drafts, target.vocab, real_tokens),
            row_ids: Default::default(),
            kept_rows: Tensor::default(),
        })
    }

    /// Adds a request to `new`, for `count` rows from `cell` on. If the proposer does not know the request yet, the
    /// cached prefix that it started from comes first.
    fn begin_rows(&mut self, request: u64, pages: &[u32], cell: usize, count: usize, new: &mut NewRows) {
        let position = if self.known.insert(request) { 0 } else { cell };
        self.history.iter().for_each(|history| history.replay(pages, position..cell, new));
        new.requests.push(request);
        new.positions.push(position);
        new.counts.push(cell - position + count);
    }

    /// Copies the extensions' features to the host.
    fn read_features(&mut self, features: Rows<B>, extensions: &[Extension]) -> Result<Vec<f32>> {
        if self.feature_width == 0 {
            return Ok(Vec::new());
        }
        let rows: Vec<_> = extensions.iter().flat_map(|each| each.rows.clone()).map(|row| row as u32).collect();
        self.backend.gather_rows(features, &rows, &mut self.row_ids, &mut self.kept_rows)?;
        self.backend.download(self.kept_rows.data())
    }
}

impl<B: Backend> Drafter<B> for ForeignDrafter<B> {
    fn info(&self) -> DrafterInfo {
        self.info.clone()
    }

    fn extend(&mut self, features: Rows<B>, extensions: &[Extension]) -> Result<()> {
        let kept = self.read_features(features, extensions)?;
        let (mut unread, mut new) = (&kept[..], NewRows::default());
        for &Extension { request, pages, tokens, cell, .. } in extensions {
            let tokens = tokens.expect("the engine gives every extension its tokens");
            let own = unread.split_off(..tokens.len() * self.feature_width).expect("a row was read for each token");
            self.history.iter_mut().for_each(|history| history.record(pages, cell, tokens, own));
            self.begin_rows(request, pages, cell, tokens.len(), &mut new);
            new.tokens.extend(tokens);
            new.features.extend(own);
        }
        self.proposer.extend(new)
    }

    fn propose(&mut self, contexts: &[Context], out: &mut Draft<B>) -> Result<()> {
        // A preempted request may find all of its context in the cache, and so draft before any extension.
        let mut new = NewRows::default();
        for context in contexts {
            if !self.known.contains(&context.request) {
                self.begin_rows(context.request, context.pages, context.cells, 0, &mut new);
            }
        }
        if !new.tokens.is_empty() {
            let requests = new.requests.clone();
            // After a failure they are unknown again, so that their next rows come with the whole context.
            self.proposer
                .extend(new)
                .inspect_err(|_| requests.into_iter().for_each(|request| self.release(request)))?;
        }
        let proposed = self.proposer.propose(contexts, out)?;
        self.checker.admit(&self.backend, contexts, proposed, out)
    }

    fn release(&mut self, request: u64) {
        if self.known.remove(&request) {
            self.proposer.release(request);
        }
    }
}
