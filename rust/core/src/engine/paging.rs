//! Giving requests pages of the KV cache, and taking them back.
//!
//! Memory is allocated when the pool first hands out a page. If that fails, the pool counts as full for the rest of
//! the round, and requests wait or are preempted as they would be at `kv_cache_bytes`.

use super::recovery::catch_panic;
use super::{Engine, Request};
use crate::backend::Backend;
use crate::{Error, Result};

/// There are too few pages. If an allocation has just failed, this holds its error.
#[derive(Default)]
pub(super) struct NoRoom(Option<Error>);

impl From<NoRoom> for Error {
    fn from(NoRoom(error): NoRoom) -> Self {
        error.unwrap_or_else(|| Self::OutOfMemory("there is no memory for the KV cache; shorten the request".into()))
    }
}

impl<B: Backend> Engine<B> {
    /// Extends `pages` to hold that many tokens, or changes nothing.
    pub(super) fn reserve(&mut self, pages: &mut Vec<u32>, tokens: usize) -> Result<(), NoRoom> {
        let error = self.pool.growth_for(pages, tokens).and_then(|total| self.allocate_pages(total).err());
        if error.is_some() {
            self.pool.stop_growth();
        }
        self.pool.reserve(pages, tokens).then_some(()).ok_or(NoRoom(error))
    }

    /// Extends the pages of a running request to hold that many tokens, or changes nothing.
    pub(super) fn reserve_pages(&mut self, index: usize, tokens: usize) -> Result<(), NoRoom> {
        let mut pages = std::mem::take(&mut self.running[index].pages);
        let reserved = self.reserve(&mut pages, tokens);
        self.running[index].pages = pages;
        reserved
    }

    fn allocate_pages(&mut self, total: usize) -> Result<()> {
        self.target.allocate_pages(total)?;
        self.drafter.as_mut().map_or(Ok(()), |(drafter, _)| drafter.allocate_pages(total))
    }

    /// Takes back all that a running request holds.
    pub(super) fn evict(&mut self, index: usize) {
        let request = &mut self.running[index];
        self.pool.release(&mut request.pages);
        (request.cached, request.drafter_is_behind) = (0, false);
        let released = catch_panic(|| {
            if let Some((drafter, _)) = &mut self.drafter {
                drafter.release(request.id);
            }
            self.target.release(request.id)
        });
        if let Err(error) = released {
            self.release_error = Some(error);
        }
    }
}

impl Request {
    /// Returns the tokens whose keys and values may come from the prefix cache. The last token is always run, for its
    /// logits, and so is any token whose features or score are still wanted.
    pub(super) fn reusable_prefix(&self) -> &[u32] {
        let reports_rows = self.options.keep_features || self.options.scored_prompt_tokens > 0;
        &self.tokens[..if reports_rows { self.rows_reported } else { self.tokens.len() - 1 }]
    }
}
