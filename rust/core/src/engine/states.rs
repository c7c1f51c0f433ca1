//! The memory for a target's recurrent states and sliding windows, and the snapshots of them that let prefixes be
//! reused.
//!
//! Such a target can skip a cached prefix only as far as a **snapshot** of its state. Snapshots are taken at the ends
//! of pages, and in three places: shortly before the end of a prompt, where a prompt leaves a prefix that another has
//! had, and at the last page that an answer has filled. They take the memory that running requests leave.

use std::collections::HashMap;

use super::budget::PREFIX_CACHE_BYTES;
use super::{Engine, Request};
use crate::backend::{Backend, PAGE};
use crate::checkpoint::MAX_BLOCK;
use crate::draft::LONGEST_COPY;
use crate::model::{Snapshot, StateSize};

/// A request that is decoding has at most this many rows in a pass.
const MOST_DECODING_ROWS: usize = 1 + if MAX_BLOCK > LONGEST_COPY { MAX_BLOCK } else { LONGEST_COPY };
/// A chat template may end a prompt with up to this many tokens, such as `<think>`, that the next turn's leaves out.
const PROMPT_TAIL: usize = 8;
/// However large snapshots are, this many are kept if the budget allows. However small, no more than the most are.
const LEAST_SNAPSHOTS: usize = 4;
const MOST_SNAPSHOTS: usize = 1024;

struct Saved {
    bytes: usize,
    last_used: u64,
    /// The request whose next snapshot replaces it. It is `None` for one that is to last.
    replaced_by: Option<u64>,
}

pub(super) struct StateCache {
    size: StateSize,
    /// The bytes for running requests and snapshots together.
    capacity: usize,
    prefill_rows: usize,
    takes_snapshots: bool,
    /// The snapshots, by the name that the page pool gives their prefix.
    saved: HashMap<u64, Saved>,
    clock: u64,
}

impl StateCache {
    pub fn new(size: StateSize, capacity: usize, prefill_rows: usize, shares_prefixes: bool) -> Self {
        let takes_snapshots = shares_prefixes && !size.is_zero();
        Self { size, capacity, prefill_rows, takes_snapshots, saved: HashMap::new(), clock: 0 }
    }

    /// Returns the most that the state of a request of that many tokens takes, if it has up to `rows` in a pass.
    pub fn most_bytes(size: StateSize, tokens: usize, rows: usize) -> usize {
        size.running_bytes + size.window_bytes(tokens, rows.max(MOST_DECODING_ROWS))
    }

    /// Returns the most that snapshots may take while that many requests run.
    pub fn snapshot_room(size: StateSize, running: usize) -> usize {
        let largest = size.snapshot_bytes + size.window_bytes(usize::MAX, 0);
        (MOST_SNAPSHOTS * largest)
            .min(PREFIX_CACHE_BYTES.max(LEAST_SNAPSHOTS * largest) + running.min(MOST_SNAPSHOTS) * largest)
    }

    /// Returns the most that a request's state will take from now on.
    pub fn reserved_for(&self, request: &Request) -> usize {
        Self::most_bytes(self.size, request.max_len, request.uncached().min(self.prefill_rows))
    }

    /// Says whether the states of these requests fit side by side.
    pub fn has_room_for<'a>(&self, requests: impl Iterator<Item = &'a Request>) -> bool {
        requests.map(|request| self.reserved_for(request)).sum::<usize>() <= self.capacity
    }

    /// Returns the memory that is set aside for these requests' states, and that the snapshots take.
    pub fn bytes_in_use(&self, running: &[Request]) -> usize {
        running.iter().map(|request| self.reserved_for(request)).sum::<usize>() + self.saved_bytes()
    }

    fn saved_bytes(&self) -> usize {
        self.saved.values().map(|saved| saved.bytes).sum()
    }

    /// Says whether a request can start after the prefix of that name.
    pub fn can_start_after(&self, prefix: u64) -> bool {
        self.size.is_zero() || self.saved.contains_key(&prefix)
    }

    /// Returns how many tokens a request may run before a snapshot is due. A pass can save no state before its drafts.
    pub fn rows_before_snapshot(&self, request: &Request) -> usize {
        let due = request
            .lasting_snapshots()
            .into_iter()
            .filter(|&position| self.takes_snapshots && position > request.cached);
        due.min().map_or(usize::MAX, |position| position - request.cached)
    }
}

impl Request {
    /// Returns the positions at which it leaves snapshots that its later ones do not replace.
    fn lasting_snapshots(&self) -> [usize; 2] {
        [self.shared_pages as usize * PAGE, self.prompt_len.saturating_sub(PROMPT_TAIL) / PAGE * PAGE]
    }
}

impl<B: Backend> Engine<B> {
    /// Gives the request that has just started the state after its cached prefix, and makes room for that.
    pub(super) fn start_state(&mut self) {
        let request = self.running.last().expect("a request has started");
        let prefix = request.cached.checked_sub(PAGE).map(|start| self.pool.prefix(request.pages[start / PAGE]));
        if let Some((prefix, saved)) = prefix.and_then(|prefix| Some((prefix, self.states.saved.get_mut(&prefix)?))) {
            self.states.clock += 1;
            saved.last_used = self.states.clock;
            // A snapshot that has served another request than its own is made to last.
            saved.replaced_by = saved.replaced_by.filter(|&owner| owner == request.id);
            self.target.restore(request.id, prefix);
        }
        self.make_room_for_snapshot(0);
    }

    /// Returns the snapshot that is due in a request's last pass, which began at `start` and had `known` certain rows.
    /// Its pages must have been published.
    pub(super) fn take_snapshot(&mut self, index: usize, start: usize, known: usize) -> Option<Snapshot> {
        let request = &self.running[index];
        let position = request.cached / PAGE * PAGE;
        if !self.states.takes_snapshots || position < start + known {
            return None;
        }
        let (id, owner) = (self.pool.prefix(request.pages[position / PAGE - 1]), request.id);
        let replaced_by = (!request.lasting_snapshots().contains(&position)).then_some(owner);
        if let Some(saved) = self.states.saved.get_mut(&id) {
            // Two requests have come to the same text, so more may.
            saved.replaced_by = None;
            return None;
        }
        let replaced = self.states.saved.extract_if(|_, saved| saved.replaced_by == Some(owner));
        replaced.for_each(|(id, _)| self.target.drop_snapshot(id));
        let bytes = self.states.size.snapshot_bytes + self.states.size.window_bytes(position, 0);
        (self.make_room_for_snapshot(bytes) && self.target.allocate_snapshot(id).is_ok()).then(|| {
            self.states.clock += 1;
            self.states.saved.insert(id, Saved { bytes, last_used: self.states.clock, replaced_by });
            Snapshot { id, rows: position - start }
        })
    }

    /// Gives all the snapshots' memory to the requests, since the device has less than the budget.
    pub(super) fn drop_all_snapshots(&mut self) {
        self.states.saved.drain().for_each(|(id, _)| self.target.drop_snapshot(id));
    }

    pub(super) fn drop_snapshot(&mut self, id: u64) {
        self.states.saved.remove(&id);
        self.target.drop_snapshot(id);
    }

    /// Drops the least recently used snapshots until one of that size fits. Returns false if it cannot.
    fn make_room_for_snapshot(&mut self, bytes: usize) -> bool {
        let states = &self.states;
        let reserved: usize = self.running.iter().map(|request| states.reserved_for(request)).sum();
        let room =
            states.capacity.saturating_sub(reserved).min(StateCache::snapshot_room(states.size, self.running.len()));
        let Some(room) = room.checked_sub(bytes) else { return false };
        while self.states.saved_bytes() > room || self.states.saved.len() >= MOST_SNAPSHOTS {
            let oldest = self.states.saved.iter().min_by_key(|(_, saved)| saved.last_used).expect("some are saved");
            self.drop_snapshot(*oldest.0);
        }
        true
    }
}
