//! What a draft model's KV cache holds.
//!
//! The engine shares and reuses pages by what the target has written in them, and a draft model writes its own cells
//! later, or never. So each cell records a digest of the text up to its token. A request then finds how far its pages
//! are filled, whoever filled them. If two digests collided, drafts would suffer, and the output would not.

use std::collections::HashMap;

use crate::backend::PAGE;
use crate::backend::sampling::mix;

/// The beginning of a text.
#[derive(Clone, Copy, Default)]
pub(super) struct Prefix {
    pub cells: usize,
    digest: u64,
}

impl Prefix {
    pub fn then(self, token: u32) -> Self {
        Self { cells: self.cells + 1, digest: mix(self.digest, u64::from(token) + 1) }
    }
}

#[derive(Default)]
pub(super) struct Contents {
    /// A digest for each cell of each page.
    digests: Vec<[u64; PAGE]>,
    /// How much of each request's text is known to be in its pages.
    filled: HashMap<u64, Prefix>,
}

impl Contents {
    /// Returns how much of `tokens` is in the request's pages. The tokens must begin with those of the last call.
    pub fn filled(&mut self, request: u64, pages: &[u32], tokens: &[u32]) -> Prefix {
        let filled = self.filled.entry(request).or_default();
        for &token in &tokens[filled.cells..] {
            let (page, next) = (self.digests.get(pages[filled.cells / PAGE] as usize), filled.then(token));
            if page.is_none_or(|page| page[filled.cells % PAGE] != next.digest) {
                break;
            }
            *filled = next;
        }
        *filled
    }

    /// Notes that the cells after `prefix` now hold `tokens`.
    pub fn record(&mut self, pages: &[u32], mut prefix: Prefix, tokens: &[u32]) {
        for &token in tokens {
            let (page, cell) = (pages[prefix.cells / PAGE] as usize, prefix.cells % PAGE);
            self.digests.resize(self.digests.len().max(page + 1), [0; PAGE]);
            prefix = prefix.then(token);
            self.digests[page][cell] = prefix.digest;
        }
    }

    pub fn release(&mut self, request: u64) {
        self.filled.remove(&request);
    }
}
