//! The copy lookup on the host: what followed the longest suffix of a text where it occurred earlier.
//!
//! A lookup costs the same however long the text is, because each request keeps a trie of its text's contexts. The
//! context of a position is the tokens up to it, read backwards, to a length of [`MAX_MATCH`].

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytemuck::Zeroable;

use super::{MAX_MATCH, Match};

/// One request's index. Clones share it, so that a backend can hold it while it drafts a block.
#[derive(Clone, Default)]
pub struct CopyIndex(Arc<Mutex<Trie>>);

impl CopyIndex {
    /// Indexes what is new in `text`, which must begin with all that is indexed already.
    pub fn extend_to(&self, text: &[u32]) {
        let mut trie = self.trie();
        for &token in &text[trie.tokens.len()..] {
            trie.push(token);
        }
    }

    /// Prepares for a text that keeps only its first `len` tokens.
    pub fn truncate(&self, len: usize) {
        let mut trie = self.trie();
        if len < trie.tokens.len() {
            *trie = Trie::default();
        }
    }

    /// Looks up the indexed text followed by a few more tokens, which are the anchor and the drafts so far.
    pub fn find(&self, tail: &[u32]) -> Match {
        self.trie().find(tail)
    }

    fn trie(&self) -> MutexGuard<'_, Trie> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The parent of the contexts of one token.
const ROOT: u32 = u32::MAX;

/// The positions that share a context. A context that has occurred once has no children or followers stored, since
/// the text itself gives them.
#[derive(Clone, Copy)]
struct Node {
    occurrences: u32,
    latest: u32,
}

/// Holds every position whose next token is known.
#[derive(Default)]
struct Trie {
    tokens: Vec<u32>,
    nodes: Vec<Node>,
    /// This maps a node and the token before its context to the node of that longer context.
    children: HashMap<(u32, u32), u32>,
    /// This maps a node and a token to how often that token followed the node's context.
    followers: HashMap<(u32, u32), u32>,
}

impl Trie {
    fn push(&mut self, follower: u32) {
        self.tokens.push(follower);
        let Some(position) = self.tokens.len().checked_sub(2) else { return };
        let mut parent = ROOT;
        for depth in 1..=MAX_MATCH.min(position + 1) {
            let token = self.tokens[position + 1 - depth];
            let Some(&node) = self.children.get(&(parent, token)) else {
                return self.add_leaf(parent, token, position);
            };
            let Node { occurrences, latest } = self.nodes[node as usize];
            if occurrences == 1 {
                let first = latest as usize;
                self.followers.insert((node, self.tokens[first + 1]), 1);
                if depth < MAX_MATCH && depth <= first {
                    self.add_leaf(node, self.tokens[first - depth], first);
                }
            }
            self.nodes[node as usize] = Node { occurrences: occurrences + 1, latest: position as u32 };
            *self.followers.entry((node, follower)).or_default() += 1;
            parent = node;
        }
    }

    fn add_leaf(&mut self, parent: u32, token: u32, position: usize) {
        self.children.insert((parent, token), self.nodes.len() as u32);
        self.nodes.push(Node { occurrences: 1, latest: position as u32 });
    }

    fn find(&self, tail: &[u32]) -> Match {
        // The last indexed token and the tail are not in the trie, and are searched directly.
        let known = &self.tokens[self.tokens.len().saturating_sub(MAX_MATCH)..];
        let recent = [known, tail].concat();
        let mut best = Match::zeroed();
        for position in (known.len().saturating_sub(1)..recent.len().saturating_sub(1)).rev() {
            let (length, token) = (common_suffix(&recent[..=position], &recent), recent[position + 1]);
            if length > best.length {
                best = Match { token, length, distance: (recent.len() - 1 - position) as u32, ..Match::zeroed() };
            }
            if length == best.length && length > 0 {
                best.occurrences += 1;
                best.votes += u32::from(token == best.token);
            }
        }

        let Some(node) = self.deepest(&recent) else { return best };
        let Node { occurrences, latest } = self.nodes[node as usize];
        let (before, after) = self.tokens.split_at(latest as usize + 1);
        let length = common_suffix(before, &recent);
        if length > best.length {
            best = Match { token: after[0], length, distance: (after.len() + tail.len()) as u32, ..Match::zeroed() };
        }
        if length == best.length {
            best.occurrences += occurrences;
            best.votes += match occurrences {
                1 => u32::from(after[0] == best.token),
                _ => self.followers.get(&(node, best.token)).copied().unwrap_or(0),
            };
        }
        best
    }

    /// Returns the node of the longest context that `text` ends with.
    fn deepest(&self, text: &[u32]) -> Option<u32> {
        let descend =
            |node: &mut u32, &token| self.children.get(&(*node, token)).copied().inspect(|&child| *node = child);
        text.iter().rev().scan(ROOT, descend).last()
    }
}

fn common_suffix(a: &[u32], b: &[u32]) -> u32 {
    a.iter().rev().zip(b.iter().rev()).take(MAX_MATCH).take_while(|(a, b)| a == b).count() as u32
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Does the lookup as `docs/formats.md` defines it, by reading the whole text.
    fn by_scanning(text: &[u32]) -> Match {
        let ends = || (0..text.len() - 1).map(|end| (common_suffix(&text[..=end], text), end));
        let Some((length, latest)) = ends().max().filter(|&(length, _)| length > 0) else { return Match::zeroed() };
        let followers: Vec<_> = ends().filter(|&(other, _)| other == length).map(|(_, end)| text[end + 1]).collect();
        let token = text[latest + 1];
        Match {
            token,
            length,
            distance: (text.len() - 1 - latest) as u32,
            occurrences: followers.len() as u32,
            votes: followers.iter().filter(|&&follower| follower == token).count() as u32,
            log_total: 0.0,
        }
    }

    #[test]
    fn copying_takes_the_latest_of_the_longest_matches() {
        let index = CopyIndex::default();
        index.extend_to(&[1, 2, 7, 1, 2, 8, 1, 2, 8, 5, 2, 9, 1]);
        let found = index.find(&[2]);
        assert_eq!((found.token, found.length, found.distance, found.occurrences, found.votes), (8, 2, 6, 3, 2));
    }

    #[test]
    fn a_match_is_at_most_max_match_long_and_needs_an_earlier_occurrence() {
        let length = |text: &[u32]| {
            let index = CopyIndex::default();
            let (indexed, last) = text.split_at(text.len().saturating_sub(1));
            index.extend_to(indexed);
            index.find(last).length
        };
        assert_eq!(length(&[4; 40]) as usize, MAX_MATCH);
        assert_eq!([length(&[]), length(&[1, 2, 3])], [0, 0]);
    }

    #[test]
    fn the_index_agrees_with_a_scan_as_the_text_grows_and_is_cut_back() {
        let mut rng = fastrand::Rng::with_seed(0);
        for (vocab, period) in [(1, 1), (2, 300), (3, 5), (6, 17), (40, 300)] {
            let (index, mut text) = (CopyIndex::default(), Vec::new());
            for _ in 0..300 {
                let known = text.len();
                for _ in 0..rng.usize(1..20) {
                    let repeated = text.len().checked_sub(period).filter(|_| rng.u32(..30) > 0);
                    text.push(repeated.map_or_else(|| rng.u32(..vocab), |position| text[position]));
                }
                index.extend_to(&text[..known]);
                assert_eq!(index.find(&text[known..]), by_scanning(&text));
                text.truncate(if rng.u32(..50) == 0 { known / 2 } else { known + rng.usize(..3) });
                index.truncate(text.len());
            }
        }
    }

    #[test]
    fn a_looping_text_does_not_grow_the_trie() {
        let index = CopyIndex::default();
        index.extend_to(&Vec::from_iter((0..100_000).map(|position| position % 3)));
        assert_eq!(index.trie().nodes.len(), 3 * MAX_MATCH);
    }
}
