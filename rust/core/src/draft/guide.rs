//! Keeping drafts within their requests' grammars, one depth at a time.

use bytemuck::Zeroable;

use super::Context;
use crate::Result;
use crate::backend::{Backend, Copies, Depth, DraftToken, Match, NO_TOKEN, Tensor, Vocabulary};
use crate::grammar::Mask;

/// What one request may draft.
enum Choice {
    Anything,
    Among(Mask),
    /// Its grammar is complete, or its block has ended.
    Nothing,
}

/// What each request of a batch may draft at one depth.
pub(super) struct Guide(Vec<Choice>);

impl Guide {
    /// Takes each request's earlier drafts, or `None` if its draft will be dropped. Returns `None` if no grammar applies.
    pub fn after<'a>(contexts: &[Context], blocks: impl Iterator<Item = Option<&'a [DraftToken]>>) -> Option<Self> {
        let choices = contexts.iter().zip(blocks).map(|(context, drafts)| match context.grammar.zip(drafts) {
            Some((grammar, drafts)) => grammar.mask_after(drafts).map_or(Choice::Nothing, Choice::Among),
            None => Choice::Anything,
        });
        let choices: Vec<_> = choices.collect();
        choices.iter().any(|choice| !matches!(choice, Choice::Anything)).then_some(Self(choices))
    }

    /// As [`Guide::after`], for blocks that are being drawn on the device. It waits for them only if there is a grammar.
    pub fn at<B: Backend>(
        backend: &B,
        contexts: &[Context],
        draft_tokens: &B::Buffer<DraftToken>,
        depth: Depth,
    ) -> Result<Option<Self>> {
        if contexts.iter().all(|context| context.grammar.is_none()) {
            return Ok(None);
        }
        let blocks = backend.download(draft_tokens)?;
        Ok(Self::after(contexts, blocks.chunks(depth.width).map(|block| Some(&block[..depth.index]))))
    }

    /// Masks a row of logits for each request. Where there is no choice the row stays usable, and its draw is replaced.
    pub fn mask<B: Backend>(&self, backend: &B, vocabulary: &Vocabulary<B>, logits: &mut Tensor<B>) -> Result<()> {
        let masks = self.0.iter().enumerate().filter_map(|(row, choice)| match choice {
            Choice::Among(mask) if mask.forced.is_none() => Some((row as u32, mask.bits())),
            _ => None,
        });
        let (rows, bits): (Vec<_>, Vec<_>) = masks.unzip();
        if rows.is_empty() {
            return Ok(());
        }
        backend.mask(&backend.buffer(&rows)?, &backend.buffer(&bits.concat())?, vocabulary, logits)
    }

    /// Withdraws the copy candidates that a grammar refuses.
    pub fn filter_copies<B: Backend>(&self, backend: &B, copies: &mut Copies<B>) -> Result<()> {
        let mut matches = backend.download(&copies.matches)?;
        for (found, choice) in matches.iter_mut().zip(&self.0) {
            if matches!(choice, Choice::Among(mask) if !mask.allows(found.token)) {
                *found = Match::zeroed();
            }
        }
        backend.upload(&matches.iter().map(|found| found.token).collect::<Vec<_>>(), &mut copies.tokens)?;
        backend.upload(&matches, &mut copies.matches)
    }

    /// Returns a request's draft: the one that was drawn, unless the grammar left no choice.
    pub fn settle(&self, request: usize, drawn: DraftToken) -> DraftToken {
        match &self.0[request] {
            Choice::Anything => drawn,
            Choice::Among(mask) => mask.forced.map_or(drawn, DraftToken::forced),
            Choice::Nothing => DraftToken::missing(),
        }
    }

    /// Settles the drafts that [`Backend::draw`] has just written.
    pub fn settle_all<B: Backend>(
        &self,
        backend: &B,
        depth: Depth,
        draft_tokens: &mut B::Buffer<DraftToken>,
        drawn: &mut B::Buffer<u32>,
    ) -> Result<()> {
        let (mut blocks, mut tokens) = (backend.download(draft_tokens)?, Vec::new());
        for (request, block) in blocks.chunks_mut(depth.width).enumerate() {
            let draft = self.settle(request, block[depth.index]);
            block[depth.index] = draft;
            tokens.push(if draft.token == NO_TOKEN { 0 } else { draft.token });
        }
        backend.upload(&tokens, drawn)?;
        backend.upload(&blocks, draft_tokens)
    }
}
