//! Continuous batching: which requests run in a round.
//!
//! Room goes first to the caller that has the fewest requests running. A caller that has none does not wait behind a
//! caller that has several: one of those is preempted, and later starts again from its cached prefix.

use std::collections::{HashMap, HashSet};

use super::paging::NoRoom;
use super::{CallerId, Culprit, Delta, Engine, Request};
use crate::backend::{Backend, PAGE};

/// In one round, at most this many requests that do not fit are passed over in search of one that does.
const MOST_OVERTAKEN: usize = 4;

/// The requests of one round.
pub(super) struct Batch {
    pub members: Vec<Member>,
    pub may_draft: bool,
    /// Whether requests wait only because the round's rows for prompts are all taken.
    pub prompts_are_waiting: bool,
}

/// A running request that takes part in a round.
#[derive(Clone, Copy)]
pub(super) struct Member {
    /// Its index among the running requests.
    pub index: usize,
    /// How many of its uncached tokens are run: the anchor alone, or a chunk of its prompt.
    pub known: usize,
    /// Whether that is all of its uncached tokens, so that it emits at least one new token.
    pub emits: bool,
}

/// What came of trying to start a request.
enum Attempt {
    Started,
    /// Another request was preempted, so it is worth trying again.
    MadeRoom,
    NoRoom,
    /// It does not fit even alone, and has ended.
    Failed,
}

/// The running request that would be preempted next.
struct Victim {
    index: usize,
    /// Whether its caller has other requests running.
    has_siblings: bool,
}

impl<B: Backend> Engine<B> {
    /// Finds pages for the running requests, lets waiting ones start, and returns a batch of the chosen callers'.
    pub(super) fn admit(&mut self, is_chosen: &dyn Fn(CallerId) -> bool) -> Batch {
        self.pool.allow_growth();
        self.make_room_for_running();
        self.start_waiting(is_chosen);
        let members = self.members(is_chosen);
        let prompts_are_waiting =
            !self.waiting.is_empty() && self.running.len() < self.max_batch && !self.has_spare_prefill_rows(is_chosen);
        Batch { members, may_draft: true, prompts_are_waiting }
    }

    /// Collects the deltas, and lets go of the requests that have finished or were evicted.
    pub(super) fn retire(&mut self) -> Vec<Delta> {
        let deltas = self.running.iter_mut().filter_map(|request| request.take_delta()).collect();
        for index in (0..self.running.len()).rev() {
            if self.running[index].finish.is_some() {
                self.stop_running(index);
            } else if self.running[index].pages.is_empty() {
                self.preempt(index);
            }
        }
        deltas
    }

    /// Shares out the rows for prompts among the running requests, oldest first.
    fn members(&self, is_chosen: &dyn Fn(CallerId) -> bool) -> Vec<Member> {
        let (mut members, mut spare_rows) = (Vec::new(), self.prefill_rows);
        for (index, request) in self.running.iter().enumerate() {
            if request.finish.is_some() || !is_chosen(request.caller) {
                continue;
            }
            let known = if request.is_decoding() {
                1
            } else {
                request.uncached().min(spare_rows).min(self.states.rows_before_snapshot(request))
            };
            if !request.is_decoding() {
                spare_rows -= known;
            }
            if known > 0 {
                members.push(Member { index, known, emits: known == request.uncached() });
            }
        }
        members
    }

    fn has_spare_prefill_rows(&self, is_chosen: &dyn Fn(CallerId) -> bool) -> bool {
        let prompts = self.running.iter().filter(|request| !request.is_decoding() && is_chosen(request.caller));
        prompts.map(|request| request.uncached()).sum::<usize>() < self.prefill_rows
    }

    /// Gives each running request pages for its anchor. The oldest is never preempted, so the engine always moves on.
    fn make_room_for_running(&mut self) {
        let mut index = 0;
        while let Some(request) = self.running.get(index) {
            match self.reserve_pages(index, request.tokens.len()) {
                Ok(()) => index += 1,
                Err(no_room) if self.running.len() == 1 => return self.fail_for_room(index, no_room),
                Err(_) => {
                    let victim = self.victim().expect("requests are running").index;
                    self.preempt(victim);
                    index -= usize::from(victim < index);
                }
            }
        }
    }

    /// Starts waiting requests in their turn, while the round has rows for their prompts.
    ///
    /// If the next request does not fit, callers that have nothing running may overtake it. They may do so only for a
    /// batch's worth of requests, and then it holds everyone back until there is room for it.
    fn start_waiting(&mut self, is_chosen: &dyn Fn(CallerId) -> bool) {
        let mut overtaken: HashMap<CallerId, u64> = HashMap::new();
        while !self.waiting.is_empty() && overtaken.len() <= MOST_OVERTAKEN && self.has_spare_prefill_rows(is_chosen) {
            let counts = self.running_counts();
            let running = |caller| (!overtaken.contains_key(&caller)).then(|| *counts.get(&caller).unwrap_or(&0));
            let Some(&Request { id, caller, times_overtaken, .. }) = self.waiting.next(running) else { return };
            let caller_has_none = !counts.contains_key(&caller);
            if !caller_has_none && !overtaken.is_empty() {
                return;
            }
            match self.try_start(id, caller_has_none) {
                Attempt::Started => overtaken.values().for_each(|&id| self.waiting.get_mut(id).times_overtaken += 1),
                Attempt::MadeRoom => {}
                Attempt::NoRoom if times_overtaken < self.max_batch => drop(overtaken.insert(caller, id)),
                Attempt::NoRoom | Attempt::Failed => return,
            }
        }
    }

    fn try_start(&mut self, id: u64, may_preempt: bool) -> Attempt {
        let request = self.waiting.get(id);
        if !self.running.is_empty() && (request.must_run_alone || self.running.iter().any(|other| other.must_run_alone))
        {
            return Attempt::NoRoom;
        }
        let mut pages = self.pool.adopt(request.options.cache_salt, request.reusable_prefix());
        let (tokens, shared_pages) = (request.tokens.len(), pages.len() as u32);
        let usable = pages.iter().rposition(|&page| self.states.can_start_after(self.pool.prefix(page)));
        self.pool.release(&mut pages.split_off(usable.map_or(0, |last| last + 1)));
        let (cached, missing) = (pages.len() * PAGE, tokens.div_ceil(PAGE) - pages.len());
        // A page is left for each running request, or the newcomer would soon be preempted again.
        let has_room = self.running.len() < self.max_batch
            && missing + self.running.len() <= self.pool.available()
            && self.states.has_room_for(self.running.iter().chain([request]));
        let reserved = if has_room { self.reserve(&mut pages, tokens) } else { Err(NoRoom::default()) };
        // With nothing running there is nobody to wait for, so the request must start or fail.
        if reserved.is_ok() || self.running.is_empty() {
            let request = self.waiting.start(id);
            self.running.push(Request { pages, shared_pages, cached, times_overtaken: 0, ..request });
            self.start_state();
            self.usage.reused_tokens += cached;
            let Err(no_room) = reserved else { return Attempt::Started };
            self.fail_for_room(0, no_room);
            return Attempt::Failed;
        }
        let could_fit = || self.could_fit(self.waiting.get(id), &pages, missing);
        let victim = self.victim().filter(|victim| may_preempt && victim.has_siblings && could_fit());
        self.pool.release(&mut pages);
        let Some(victim) = victim else { return Attempt::NoRoom };
        self.preempt(victim.index);
        Attempt::MadeRoom
    }

    /// Returns whether a request that has these pages and lacks `missing` more would fit, if each caller kept only its
    /// oldest request. Otherwise preempting would throw work away for nothing.
    fn could_fit(&self, request: &Request, pages: &[u32], missing: usize) -> bool {
        let mut callers = HashSet::new();
        let oldest: Vec<_> = self.running.iter().filter(|request| callers.insert(request.caller)).collect();
        let held: HashSet<_> = oldest.iter().flat_map(|request| &request.pages).chain(pages).collect();
        held.len() + missing + callers.len() <= self.pool.in_use() + self.pool.available()
            && self.states.has_room_for(oldest.into_iter().chain([request]))
    }

    fn running_counts(&self) -> HashMap<CallerId, usize> {
        let mut counts = HashMap::new();
        for request in &self.running {
            *counts.entry(request.caller).or_default() += 1;
        }
        counts
    }

    /// Returns the youngest request of the caller that has the most running.
    fn victim(&self) -> Option<Victim> {
        let counts = self.running_counts();
        let requests = self.running.iter().enumerate().map(|(index, request)| (index, counts[&request.caller]));
        let (index, count) = requests.max_by_key(|&(index, count)| (count, index))?;
        Some(Victim { index, has_siblings: count > 1 })
    }

    /// Takes a request out of the running ones, and frees all that it holds.
    pub(super) fn stop_running(&mut self, index: usize) -> Request {
        self.evict(index);
        self.running.remove(index)
    }

    /// Sends a running request back to wait. It keeps its answer so far.
    fn preempt(&mut self, index: usize) {
        let request = self.stop_running(index);
        self.waiting.push(request);
        self.usage.preemptions += 1;
    }

    /// Ends a request that has no room even though it runs alone.
    fn fail_for_room(&mut self, index: usize, no_room: NoRoom) {
        self.running[index].fail(Culprit::Target.failed_with(no_room.into()));
    }
}
