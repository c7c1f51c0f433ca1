//! Continuous batching: which requests run in a round, and with which pages.

use super::Engine;
use super::request::Request;
use crate::backend::{Backend, PAGE};

/// One running request's part in a round.
pub(super) struct Part {
    /// Its index among the running requests.
    pub index: usize,
    /// How many of its uncached tokens are run.
    pub known: usize,
    /// Whether that is all of them, so that it emits.
    pub emits: bool,
    /// Its block in the round's draft, if it has one.
    pub block: Option<usize>,
    /// How many of its drafts are verified.
    pub length: usize,
}

impl<B: Backend> Engine<B> {
    /// Finds pages for the running requests, lets waiting ones join, and shares out the rows for prompts.
    pub(super) fn admit(&mut self) -> Vec<Part> {
        // The oldest request is never preempted, and it fits alone, so the engine always moves on.
        let mut index = 0;
        while let Some(request) = self.running.get_mut(index) {
            if self.pool.reserve(&mut request.pages, request.tokens.len()) {
                index += 1;
            } else if let Some(mut youngest) = self.running.pop() {
                self.evict(&mut youngest);
                self.waiting.insert(youngest.id, youngest);
                self.usage.preemptions += 1;
            }
        }

        let (mut parts, mut budget) = (Vec::new(), self.prefill_rows);
        for index in 0..self.max_batch {
            if index == self.running.len() && (budget == 0 || !self.start_next()) {
                break;
            }
            let request = &self.running[index];
            let known = if request.is_decoding() { 1 } else { request.uncached().min(budget) };
            budget -= if request.is_decoding() { 0 } else { known };
            if known > 0 {
                parts.push(Part { index, known, emits: known == request.uncached(), block: None, length: 0 });
            }
        }
        parts
    }

    /// Whether requests wait only because the round's rows for prompts are all taken.
    pub(super) fn prompts_queue(&self, parts: &[Part]) -> bool {
        let prompts = parts.iter().filter(|part| !self.running[part.index].is_decoding());
        let is_full = prompts.map(|part| part.known).sum::<usize>() == self.prefill_rows;
        is_full && !self.waiting.is_empty() && self.running.len() < self.max_batch
    }

    /// Starts the first waiting request, if its tokens fit with a page to spare for each running one.
    fn start_next(&mut self) -> bool {
        let Some(request) = self.waiting.values_mut().next() else { return false };
        // The last token is always run, for its logits; so is any whose features are wanted.
        let reusable = if request.options.keep_features { request.features_kept } else { request.tokens.len() - 1 };
        request.pages = self.pool.adopt(&request.tokens[..reusable]);
        let reused = request.pages.len() * PAGE;
        let missing = request.tokens.len().div_ceil(PAGE) - request.pages.len();
        if missing + self.running.len() > self.pool.available() {
            self.pool.release(&mut request.pages);
            return false;
        }
        self.pool.reserve(&mut request.pages, request.tokens.len());
        request.cached = reused;
        self.usage.reused_tokens += reused;
        self.running.extend(self.waiting.pop_first().map(|(_, request)| request));
        true
    }

    /// Takes back all that a request holds.
    pub(super) fn evict(&mut self, request: &mut Request) {
        self.pool.release(&mut request.pages);
        drop(self.target.release(request.id));
        request.cached = 0;
    }
}
