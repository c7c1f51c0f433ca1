//! One caller's side of a shared engine.

use std::sync::{Arc, Condvar, MutexGuard};
use std::time::{Duration, Instant};

use super::state::{Queue, State, Waiting};
use super::{Interrupt, Scope, Shared};
use crate::backend::Backend;
use crate::engine::{CallerId, Delta, Options};
use crate::{Error, Result};

/// When a caller's requests are run. They also advance in the rounds that other callers ask for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pace {
    /// The engine's thread runs them from the moment that they are added.
    Ahead,
    /// The engine's thread runs them while the caller waits, so that the model is at rest while the caller is not.
    OnDemand,
    /// As `OnDemand`, but while nobody else has requests, [`Caller::step`] runs its round on the caller's own thread.
    /// A failure of that round is then the call's error, and no request has moved.
    Inline,
}

/// A queue of deltas, for the requests that were added through it. Dropping it aborts those that are unfinished.
pub struct Caller<B: Backend> {
    shared: Arc<Shared<B>>,
    id: CallerId,
    changed: Arc<Condvar>,
}

impl<B: Backend> Caller<B> {
    pub(super) fn open(shared: Arc<Shared<B>>, pace: Pace) -> Result<Self> {
        let changed = Arc::new(Condvar::new());
        let mut state = shared.lock_for_use()?;
        state.last_caller.0 += 1;
        let (id, waiting) = (state.last_caller, Waiting::No);
        let queue = Queue { pace, scope: None, deltas: Vec::new(), unfinished: 0, waiting, changed: changed.clone() };
        state.queues.insert(id, queue);
        drop(state);
        Ok(Self { shared, id, changed })
    }

    pub fn id(&self) -> CallerId {
        self.id
    }

    /// Sets the state that the engine's thread runs this caller's rounds in.
    pub fn set_scope(&self, scope: Arc<dyn Scope>) -> Result<()> {
        let old = self.queue(&mut *self.shared.lock_for_use()?)?.scope.replace(scope);
        // It is dropped outside the mutex, since that may run the caller's code.
        drop(old);
        Ok(())
    }

    /// Queues all the prompts and returns their requests' ids, or fails and queues none.
    pub fn add(&self, prompts: Vec<(Vec<u32>, Options)>) -> Result<Vec<u64>> {
        // The factory has a lock of its own, which a forked child must not touch.
        drop(self.shared.lock_for_use()?);
        let count = prompts.len();
        let requests = prompts.into_iter().zip(1..).map(|((prompt, options), number)| {
            self.shared.factory.request(self.id, prompt, options).map_err(|error| match count {
                1 => error,
                _ => Error::Invalid(format!("prompt {number} of {count}: {error}")),
            })
        });
        let requests = requests.collect::<Result<Vec<_>>>()?;
        let ids = requests.iter().map(|request| request.id).collect();

        let mut state = self.shared.lock_for_use()?;
        if self.queue(&mut state)?.pace == Pace::Ahead {
            self.shared.wake_thread(&mut state)?;
        }
        self.queue(&mut state)?.unfinished += count;
        state.inbox.new_requests.extend(requests);
        Ok(ids)
    }

    /// Returns whether there are deltas to take, or still to come.
    pub fn has_unfinished(&self) -> Result<bool> {
        let mut state = self.shared.lock_for_use()?;
        self.queue(&mut state).map(|queue| queue.unfinished > 0 || !queue.deltas.is_empty())
    }

    /// Returns the deltas that are there, without waiting.
    pub fn take(&self) -> Result<Vec<Delta>> {
        Ok(std::mem::take(&mut self.queue(&mut *self.shared.lock_for_use()?)?.deltas))
    }

    /// Waits until there are deltas to take, or no request is unfinished. For as long as its `patience` lasts they
    /// only gather, unless one ends a request.
    pub fn wait_for_deltas(&self, patience: Duration, interrupt: Interrupt) -> Result<()> {
        while self.begin_waiting(Waiting::ForDeltas(Instant::now() + patience))? {
            self.wait(interrupt)?;
        }
        Ok(())
    }

    /// Returns true if the caller must wait for deltas. [`super::SharedEngine::wait_for_subscribers`] then names it
    /// when it has some, with the same `patience`.
    pub fn subscribe(&self, patience: Duration) -> Result<bool> {
        self.begin_waiting(Waiting::Subscribed(Instant::now() + patience))
    }

    /// Has one round run, and waits for it.
    pub fn step(&self, interrupt: Interrupt) -> Result<()> {
        if !self.step_inline(interrupt)? && self.begin_waiting(Waiting::ForNextRound)? {
            self.wait(interrupt)?;
        }
        Ok(())
    }

    /// Aborts the unfinished requests without waiting. A round that has begun may still call their callbacks.
    /// Returns whether there were any.
    pub fn leave(&self) -> bool {
        if !self.shared.is_in_own_process() {
            return false;
        }
        let mut state = self.shared.lock();
        let Some(mut queue) = state.queues.remove(&self.id) else { return false };
        queue.stop_waiting();
        if queue.unfinished > 0 {
            state.inbox.departed.push(self.id);
            // If the thread cannot start, the next turn that anyone takes frees these requests.
            drop(self.shared.wake_thread(&mut state));
        }
        // The queue is dropped outside the mutex, since that may run the caller's code.
        drop(state);
        queue.unfinished > 0
    }

    /// Aborts the unfinished requests, and waits until the engine has let go of them.
    pub fn close(&self, interrupt: Interrupt) -> Result<()> {
        if !self.leave() {
            return Ok(());
        }
        match self.shared.with_engine(interrupt, |_| ()) {
            Err(Error::Closed) => Ok(()),
            result => result,
        }
    }

    fn queue<'a>(&self, state: &'a mut State<B>) -> Result<&'a mut Queue> {
        state.queues.get_mut(&self.id).ok_or(Error::Closed)
    }

    /// Asks the thread for what is wanted. Returns false if there is nothing to wait for.
    fn begin_waiting(&self, wanted: Waiting) -> Result<bool> {
        let mut state = self.shared.lock_for_use()?;
        let queue = self.queue(&mut state)?;
        if queue.unfinished == 0 || (wanted != Waiting::ForNextRound && !queue.deltas.is_empty()) {
            return Ok(false);
        }
        self.shared.wake_thread(&mut state)?;
        self.queue(&mut state)?.waiting = wanted;
        Ok(true)
    }

    fn wait(&self, interrupt: Interrupt) -> Result<()> {
        let is_over = |state: &State<B>| state.queues.get(&self.id).is_none_or(|queue| queue.waiting == Waiting::No);
        self.shared.wait(&self.changed, interrupt, is_over).map(drop).inspect_err(|_| {
            if let Ok(queue) = self.queue(&mut self.shared.lock()) {
                queue.stop_waiting();
            }
        })
    }

    /// Runs a round on this thread if the pace allows it and nobody else has requests. Returns whether it did.
    fn step_inline(&self, interrupt: Interrupt) -> Result<bool> {
        let may_run_inline = |state: &MutexGuard<State<B>>| {
            let is_own = |id: &CallerId, queue: &Queue| *id == self.id && queue.pace == Pace::Inline;
            state.queues.iter().all(|(id, queue)| queue.unfinished == 0 || is_own(id, queue))
        };
        if !may_run_inline(&self.shared.lock_for_use()?) {
            return Ok(false);
        }
        let mut turn = self.shared.take_turn(interrupt)?;
        let inbox = match self.shared.lock() {
            mut state if may_run_inline(&state) => std::mem::take(&mut state.inbox),
            _ => return Ok(false),
        };
        let engine = turn.engine_after(inbox);
        let deltas = engine.step().map_err(|failure| Arc::into_inner(failure.error).expect("no request holds it"))?;
        self.shared.deliver(deltas);
        engine.check_releases().map(|()| true)
    }
}

impl<B: Backend> Drop for Caller<B> {
    fn drop(&mut self) {
        self.leave();
    }
}
