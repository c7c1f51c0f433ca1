//! What happens when a round fails: only the requests at fault end, and the others get the text that they get alone.
//!
//! A round that fails has moved no request, so it can be run again. The batch is halved until each half either works or
//! is one request. Retries have no drafts, because a draft's rows may be what failed.

use std::panic::{AssertUnwindSafe, catch_unwind};

use super::admit::{Batch, Member};
use super::{CallerId, Culprit, Delta, Engine, Failure};
use crate::backend::Backend;
use crate::{Error, Result};

/// Runs `work`, and turns a panic into an error.
pub(super) fn catch_panic<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(Error::Panic(message.unwrap_or("no message").into()))
    })
}

impl<B: Backend> Engine<B> {
    /// Runs one round for the chosen callers, and returns what is new. A request that fails gets a last delta.
    pub fn step_and_recover(&mut self, is_chosen: &dyn Fn(CallerId) -> bool) -> Vec<Delta> {
        let batch = self.admit(is_chosen);
        match self.run_round(&batch) {
            Ok(()) => {}
            // A broken schedule is no request's fault, but going on without it would hide the user's bug.
            Err(failure) if failure.culprit == Culprit::Schedule => {
                batch.members.iter().for_each(|member| self.running[member.index].fail(failure.clone()));
            }
            Err(failure) => {
                if matches!(*failure.error, Error::OutOfMemory(_)) {
                    self.drop_all_snapshots();
                }
                // An exception keeps the failed pass's tensors alive, and the retry may need their memory.
                drop(failure);
                self.retry(&batch.members);
            }
        }
        self.retire()
    }

    /// Ends the chosen callers' running requests, or if they have none their waiting ones, after a failure that cannot
    /// be traced to a request.
    pub(super) fn fail_callers(&mut self, is_chosen: &dyn Fn(CallerId) -> bool, error: Error) -> Vec<Delta> {
        if !self.running.iter().any(|request| is_chosen(request.caller)) {
            self.running.extend(self.waiting.remove_callers(is_chosen));
        }
        let failure = Culprit::Target.failed_with(error);
        for request in self.running.iter_mut().filter(|request| is_chosen(request.caller)) {
            request.fail(failure.clone());
        }
        self.retire()
    }

    /// Runs again the members of a batch that failed. The younger go first, so that they are the ones to give up
    /// memory.
    fn retry(&mut self, members: &[Member]) {
        let (older, younger) = members.split_at(members.len() / 2);
        for half in [younger, older] {
            let batch = Batch { members: half.to_vec(), may_draft: false, prompts_are_waiting: false };
            if self.run_round(&batch).is_ok() {
                continue;
            }
            let [member] = half else {
                self.retry(half);
                continue;
            };
            // It gets a second try, in case a passing fault happened to strike while it ran alone.
            if let Err(failure) = self.run_round(&batch) {
                self.blame(member.index, failure);
            }
        }
    }

    /// Deals with a request that has failed twice in a pass of its own.
    fn blame(&mut self, index: usize, failure: Failure) {
        let others_hold_memory = self.running.len() > 1;
        if matches!(*failure.error, Error::OutOfMemory(_)) && others_hold_memory {
            self.running[index].must_run_alone = true;
        } else {
            self.running[index].fail(failure);
        }
        self.evict(index);
    }
}
