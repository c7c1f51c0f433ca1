//! Long copies, which continue any drafter's block where the text repeats an earlier passage.
//!
//! A copied draft is certain, so its `q` is 1 and it needs no logits. That is why a block can grow on the host, after
//! the drafter has finished.

use crate::backend::{CopyText, DraftToken};

/// Copies continue a block up to this many drafts in all.
pub const LONGEST_COPY: usize = 32;
/// A copy's match is measured up to this length. The longer it is, the likelier the copy goes on.
const LONGEST_MATCH: usize = 64;
/// A shorter match is mostly chance.
const SHORTEST_MATCH: usize = 3;

/// Yields, without end, the tokens that followed where the text and then `drafts` occurred earlier. It yields nothing
/// if they did not.
pub fn copies_after<'a>(text: CopyText<'a>, drafts: &[DraftToken]) -> impl Iterator<Item = DraftToken> + use<'a> {
    let mut tail: Vec<u32> = std::iter::once(text.anchor).chain(drafts.iter().map(|draft| draft.token)).collect();
    text.index.extend_to(text.tokens);
    let found = text.index.find(&tail);
    let distance = found.distance as usize;
    // Counts back from the end of the text, where 1 is its last token.
    let token_back = move |tail: &[u32], back: usize| match back.checked_sub(tail.len() + 1) {
        None => Some(tail[tail.len() - back]),
        Some(further) => text.tokens.iter().rev().nth(further).copied(),
    };
    let matches = |&back: &usize| token_back(&tail, back + distance) == token_back(&tail, back);
    let mut matched = if found.length == 0 { 0 } else { (1..=LONGEST_MATCH).take_while(matches).count() };
    std::iter::from_fn(move || {
        let token = (matched >= SHORTEST_MATCH).then(|| token_back(&tail, distance))??;
        let draft = DraftToken { matched: matched as u32, ..DraftToken::certain(token) };
        tail.push(token);
        matched = LONGEST_MATCH.min(matched + 1);
        Some(draft)
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::CopyIndex;

    /// Returns the first `count` copies after a text whose last `drafted` tokens are drafts, each with its match.
    fn copies(text: &[u32], drafted: usize, count: usize) -> Vec<(u32, u32)> {
        let (known, drafts) = text.split_at(text.len() - drafted);
        let (&anchor, tokens) = known.split_last().unwrap();
        let drafts: Vec<_> = drafts.iter().copied().map(DraftToken::certain).collect();
        let index = CopyIndex::default();
        let found = copies_after(CopyText { tokens, anchor, index: &index }, &drafts);
        found.take(count).map(|draft| (draft.token, draft.matched)).collect()
    }

    #[test]
    fn a_copy_follows_its_source_and_then_repeats_itself() {
        for drafted in 0..4 {
            assert_eq!(copies(&[9, 1, 2, 3, 4, 1, 2, 3], drafted, 6), [(4, 3), (1, 4), (2, 5), (3, 6), (4, 7), (1, 8)]);
        }
    }

    #[test]
    fn a_match_is_measured_beyond_what_the_index_holds() {
        let passage = |length| (0..100).chain(0..length).collect::<Vec<u32>>();
        assert_eq!(copies(&passage(40), 7, 1), [(40, 40)]);
        assert_eq!(copies(&passage(90), 7, 2), [(90, 64), (91, 64)]);
    }

    #[test]
    fn a_short_match_gives_nothing() {
        assert_eq!(copies(&[1, 2, 3, 7, 2, 3], 0, 5), []);
        assert_eq!(copies(&[1], 0, 5), []);
    }
}
