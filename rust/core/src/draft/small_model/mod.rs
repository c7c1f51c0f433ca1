//! A draft model: a smaller language model with the target's tokenizer, which drafts token by token.
//!
//! It reads only tokens, so it need not keep up with the target. It does nothing in a round that does not draft, or
//! during a prefill, and catches up when it is next asked for drafts.

mod contents;
mod guesser;

use std::sync::Arc;

use self::contents::{Contents, Prefix};
use self::guesser::Guesser;
use super::sampler::Sampler;
use super::{Context, Draft, Drafter, DrafterInfo, Extension, Network, SHORT_BACKLOG, check_fit};
use crate::Result;
use crate::backend::{Backend, DraftToken, Dtype, Rows, Vocabulary};
use crate::model::{Model, NativeTarget, Segment, Target, TargetOutput};

/// The most drafts that a draft model makes for a request in a round.
pub const MODEL_DRAFTS: usize = 7;

pub struct ModelDrafter<B: Backend> {
    model: NativeTarget<B>,
    guesser: Option<Guesser<B>>,
    contents: Contents,
    sampler: Sampler<B>,
}

impl<B: Backend> ModelDrafter<B> {
    /// `guesser` is a drafter that was trained for `model`. Ids from `real_tokens` up are never proposed.
    pub fn new(
        backend: &B,
        model: Arc<Model<B>>,
        guesser: Option<Arc<Network<B>>>,
        real_tokens: usize,
        kv_dtype: Dtype,
    ) -> Result<Self> {
        let info = model.info(kv_dtype);
        assert!(info.state.is_zero(), "the model was loaded for drafting");
        if let Some(network) = &guesser {
            check_fit(&network.config, info, network.real_tokens)?;
        }
        let vocabulary = Vocabulary { columns: info.vocab, tokens: None, live: real_tokens.min(info.vocab) };
        Ok(Self {
            model: NativeTarget::new(backend, model, kv_dtype)?,
            guesser: guesser.map(|network| Guesser::new(backend, network, kv_dtype)).transpose()?,
            contents: Contents::default(),
            sampler: Sampler::new(backend, Arc::new(vocabulary)),
        })
    }

    /// Returns how much of a context is cached, and its tokens after that, up to the anchor.
    fn uncached<'a>(&mut self, context: &Context<'a>) -> (Prefix, &'a [u32]) {
        let tokens = context.text.expect("the engine gives every context its text").tokens;
        let filled = self.contents.filled(context.request, context.pages, tokens);
        (filled, &tokens[filled.cells..])
    }

    /// Returns the segment that writes `tokens` after `prefix`. Its cells count as filled at once, so that no other
    /// request in the pass writes them too.
    fn segment<'a>(&mut self, context: &Context<'a>, prefix: Prefix, tokens: &[u32], logit_rows: usize) -> Segment<'a> {
        self.contents.record(context.pages, prefix, tokens);
        // The target's vocabulary may be padded further than this one.
        let vocab = self.model.info().vocab as u32;
        let tokens = tokens.iter().map(|&token| if token < vocab { token } else { 0 }).collect();
        Segment { request: context.request, pages: context.pages, start: prefix.cells, tokens, drafts: 0, logit_rows }
    }

    fn run(&mut self, segments: &[Segment]) -> Result<Arc<dyn TargetOutput<B>>> {
        // If the pass fails, nothing is known of what the cells hold.
        let contents = std::mem::take(&mut self.contents);
        let layer_ids = self.guesser.as_ref().map_or_else(Vec::new, |guesser| guesser.drafter.info().layer_ids);
        let output = self.model.forward(segments, &layer_ids)?;
        if let Some(guesser) = &mut self.guesser {
            guesser.extend(segments, output.features())?;
        }
        self.contents = contents;
        Ok(output)
    }

    /// Returns the prefix of a request's text that its next pass follows, and the tokens that the pass must run.
    fn pending(&mut self, context: &Context, drafts: &[DraftToken]) -> (Prefix, Vec<u32>) {
        let (filled, uncached) = self.uncached(context);
        let drafted = drafts.iter().map(|draft| draft.token);
        let mut tokens: Vec<_> = uncached.iter().copied().chain([context.anchor]).chain(drafted).collect();
        let already_run = if drafts.is_empty() { 0 } else { tokens.len() - 1 };
        (tokens.drain(..already_run).fold(filled, Prefix::then), tokens)
    }

    /// Guesses the drafts that follow `drafts`, so that one pass can draw several. `last` is the token before them.
    fn guess(&mut self, context: &Context, drafts: &[DraftToken], last: u32) -> Result<Vec<u32>> {
        let forced = context.grammar.into_iter().flat_map(|grammar| grammar.forced_after(drafts));
        let forced: Vec<_> = forced.take(context.max_drafts - drafts.len() - 1).map(|draft| draft.token).collect();
        match &mut self.guesser {
            Some(guesser) if forced.is_empty() && (last as usize) < self.model.info().vocab => {
                guesser.guess(context, self.sampler.sampling[0], drafts.len(), last)
            }
            _ => Ok(forced),
        }
    }
}

impl<B: Backend> Drafter<B> for ModelDrafter<B> {
    fn info(&self) -> DrafterInfo {
        let own = self.model.info();
        let guesser = self.guesser.as_ref().map(|guesser| guesser.drafter.info());
        DrafterInfo {
            layer_ids: Vec::new(),
            num_drafts: MODEL_DRAFTS,
            is_stepwise: true,
            needs_real_context: false,
            block_size: MODEL_DRAFTS + guesser.as_ref().map_or(0, |info| info.block_size),
            max_positions: own.max_positions.min(guesser.as_ref().map_or(usize::MAX, |info| info.max_positions)),
            page_bytes: own.page_bytes + guesser.as_ref().map_or(0, |info| info.page_bytes),
        }
    }

    fn allocate_pages(&mut self, pages: usize) -> Result<()> {
        self.model.allocate_pages(pages)?;
        self.guesser.as_mut().map_or(Ok(()), |guesser| guesser.drafter.allocate_pages(pages))
    }

    fn extend(&mut self, _: Rows<B>, _: &[Extension]) -> Result<()> {
        Ok(())
    }

    fn backlog(&mut self, context: &Context) -> usize {
        self.uncached(context).1.len()
    }

    fn catch_up(&mut self, context: &Context, rows: usize) -> Result<()> {
        let (filled, uncached) = self.uncached(context);
        let segment = self.segment(context, filled, &uncached[..rows], 0);
        self.run(&[segment]).map(drop)
    }

    fn propose(&mut self, contexts: &[Context], out: &mut Draft<B>) -> Result<()> {
        self.sampler.begin(contexts, MODEL_DRAFTS, contexts.len() == 1 && self.guesser.is_some(), out)
    }

    fn step(
        &mut self,
        contexts: &[Context],
        chosen: &[usize],
        blocks: &mut [Vec<DraftToken>],
        out: &mut Draft<B>,
    ) -> Result<()> {
        let (mut segments, mut guesses) = (Vec::new(), Vec::new());
        // A request that has stopped draws from any row, and its draft is dropped.
        let mut rows = vec![0; contexts.len()];
        for (row, &number) in chosen.iter().enumerate() {
            let context = &contexts[number];
            let (prefix, mut tokens) = self.pending(context, &blocks[number]);
            // With less than a page to write, no two requests of a pass can write the same shared cell.
            debug_assert!(tokens.len() <= SHORT_BACKLOG + 1);
            // In a batch, some request's guess would fail at nearly every depth, so guesses would save no pass.
            if let ([_], &[last]) = (contexts, &tokens[..]) {
                guesses = self.guess(context, &blocks[number], last)?;
                tokens.extend(&guesses);
            }
            segments.push(self.segment(context, prefix, &tokens, 1 + guesses.len()));
            rows[number] = row as u32;
        }
        let output = self.run(&segments)?;

        for ahead in 0..=guesses.len() {
            let drafts = self.sampler.append(output.logits(), &rows, contexts, chosen, blocks, out)?;
            if guesses.get(ahead) != Some(&drafts[0].token) {
                break;
            }
            rows[0] += 1;
        }
        Ok(())
    }

    fn release(&mut self, request: u64) {
        self.contents.release(request);
    }
}
