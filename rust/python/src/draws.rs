//! A record of the drafts that our stages draw while a drafter that is written in Python proposes.
//!
//! A drawn draft is a sample of its `q` only if it is new, and was not chosen from among several.

use std::cell::RefCell;
use std::sync::atomic::{AtomicU64, Ordering};

/// What drew a draft.
#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    Drafter,
    Head,
    Sample,
}

/// It tells one draw from every other.
#[derive(Clone, Copy, PartialEq)]
pub struct Stamp {
    stage: Stage,
    serial: u64,
}

static SERIAL: AtomicU64 = AtomicU64::new(0);
thread_local!(static WATCHED: RefCell<Option<Vec<Stamp>>> = const { RefCell::new(None) });

impl Stamp {
    pub fn new(stage: Stage) -> Self {
        let stamp = Self { stage, serial: SERIAL.fetch_add(1, Ordering::Relaxed) };
        WATCHED.with_borrow_mut(|draws| draws.iter_mut().for_each(|draws| draws.push(stamp)));
        stamp
    }

    /// Says whether this is among `draws`, and the only one there from its stage. A drafter may well run our backbone,
    /// which draws, and then draw again with a head of its own.
    pub fn is_alone_in(self, draws: &[Self]) -> bool {
        draws.iter().filter(|draw| draw.stage == self.stage).eq([&self])
    }
}

/// Runs `propose`, and returns the draws that it made on this thread too.
pub fn watching<T>(propose: impl FnOnce() -> T) -> (T, Vec<Stamp>) {
    let outer = WATCHED.replace(Some(Vec::new()));
    let result = propose();
    (result, WATCHED.replace(outer).unwrap_or_default())
}

/// Returns how many draws the proposal that is being watched has made.
pub fn count() -> usize {
    WATCHED.with_borrow(|draws| draws.as_ref().map_or(0, Vec::len))
}
