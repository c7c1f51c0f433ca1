//! Drafts that cost no pass of the drafter: the tokens that a grammar forces, and long copies.

use super::draft::Block;
use crate::backend::{Backend, DraftToken, NO_TOKEN};
use crate::draft::copies_after;
use crate::engine::{Engine, Request};

impl<B: Backend> Engine<B> {
    /// Continues a block with the free drafts that stand a chance, and returns whether there were any.
    pub(super) fn continue_block(&self, block: &Block, drafts: &mut Vec<DraftToken>) -> bool {
        let own = drafts.iter().take_while(|draft| draft.token != NO_TOKEN).count();
        let request = &self.running[block.index];
        // Where a drafter found nothing to draw, only a grammar can know more.
        if !block.may_continue || block.limit <= own || (own < drafts.len() && request.options.grammar.is_none()) {
            return false;
        }
        let free = request.free_drafts(&drafts[..own]).take(block.limit - own);
        let likely = self.planner.likely_drafts(block.rule, &drafts[..own], free);
        let has_any = !likely.is_empty();
        if has_any {
            drafts.splice(own.., likely);
        }
        has_any
    }

    /// Returns the drafts that a request's grammar forces next. They are rows that it must run sooner or later, so they
    /// are worth verifying even while drafting is paused.
    pub(super) fn forced_drafts(&self, block: &Block) -> Vec<DraftToken> {
        let grammar = self.running[block.index].options.grammar.as_ref();
        grammar.into_iter().flat_map(|grammar| grammar.forced_after(&[])).take(block.limit).collect()
    }
}

impl Request {
    /// Yields the drafts that follow `drafts` for free.
    fn free_drafts(&self, drafts: &[DraftToken]) -> Box<dyn Iterator<Item = DraftToken> + '_> {
        let text = self.copy_text();
        let Some(grammar) = &self.options.grammar else { return Box::new(copies_after(text, drafts)) };
        let mut drafts = drafts.to_vec();
        Box::new(std::iter::from_fn(move || {
            let mask = grammar.mask_after(&drafts)?;
            let copy = || copies_after(text, &drafts).next().filter(|copy| mask.allows(copy.token));
            drafts.push(mask.forced.map(DraftToken::forced).or_else(copy)?);
            drafts.last().copied()
        }))
    }
}
