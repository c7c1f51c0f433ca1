//! The engine's own thread.

use std::collections::BTreeSet;
use std::panic::AssertUnwindSafe;
use std::sync::{Arc, PoisonError};

use super::Shared;
use super::state::{Queue, State, Waiting};
use crate::backend::Backend;
use crate::engine::recovery::catch_panic;
use crate::engine::{CallerId, Delta, Engine};
use crate::{Error, Result};

/// A model written in Python can nest its calls deeply, so the thread gets as much stack as a main thread has.
const STACK_BYTES: usize = 8 << 20;

/// Runs all the work of the engine's thread, for an owner that must first prepare that thread.
pub type Host = fn(&mut (dyn FnMut() + Send));

/// The state of a caller's thread that its rounds depend on, such as a CUDA stream or PyTorch's autocast.
pub trait Scope: Send + Sync {
    /// Callers share a round only if their keys are equal.
    fn key(&self) -> u64;
    /// Runs `round` on the current thread, in the caller's state.
    fn enter(&self, round: &mut (dyn FnMut() + Send)) -> Result<()>;
}

/// The callers that share the next round.
struct Cohort {
    key: u64,
    callers: BTreeSet<CallerId>,
    scope: Option<Arc<dyn Scope>>,
}

impl<B: Backend> Shared<B> {
    /// Wakes the thread, or starts it.
    pub(super) fn wake_thread(self: &Arc<Self>, state: &mut State<B>) -> Result<()> {
        if state.thread.is_none() {
            let (shared, builder) = (self.clone(), std::thread::Builder::new());
            let thread =
                builder.name("dspark-engine".into()).stack_size(STACK_BYTES).spawn(move || shared.run_thread());
            let explain = |e| Error::Device(format!("cannot start the engine's thread ({e}); run fewer threads"));
            state.thread = Some(thread.map_err(explain)?);
        }
        self.work_arrived.notify_one();
        Ok(())
    }

    fn run_thread(&self) {
        // If even the clean-up after a panic panics, the engine is beyond repair. Closing it releases its callers.
        if std::panic::catch_unwind(AssertUnwindSafe(|| (self.host)(&mut || self.serve()))).is_err() {
            self.shut_down();
        }
    }

    fn serve(&self) {
        let mut last_key = 0;
        loop {
            let waited = self.work_arrived.wait_while(self.lock(), |state| !state.is_closed && !state.has_work());
            drop(waited.unwrap_or_else(PoisonError::into_inner));
            // A turn is refused only once the engine is closed.
            let Ok(mut turn) = self.take_turn(None) else { return };
            let (inbox, cohort) = {
                let mut state = self.lock();
                (std::mem::take(&mut state.inbox), state.begin_round(last_key))
            };
            let engine = turn.engine_after(inbox);
            if let Some(cohort) = cohort {
                last_key = cohort.key;
                self.deliver(cohort.run_round(engine));
                self.lock().end_round();
            }
            // No caller is at fault if a release failed, and the target tries it again with the next one.
            drop(engine.check_releases());
        }
    }
}

impl<B: Backend> State<B> {
    /// Chooses the callers of the next round, if anyone wants one.
    ///
    /// Keys take turns. Callers that are not waiting are served too, since their requests hold room that others need.
    fn begin_round(&mut self, last_key: u64) -> Option<Cohort> {
        if !self.queues.values().any(Queue::wants_a_round) {
            return None;
        }
        let key_of = |queue: &Queue| queue.scope.as_ref().map_or(0, |scope| scope.key());
        let keys = self.queues.values().filter(|queue| queue.unfinished > 0).map(key_of);
        let key = keys.min_by_key(|&key| (key <= last_key, key))?;
        let mut cohort = Cohort { key, callers: BTreeSet::new(), scope: None };
        for (&caller, queue) in self.queues.iter_mut().filter(|(_, queue)| queue.unfinished > 0) {
            if key_of(queue) != key {
                continue;
            }
            cohort.callers.insert(caller);
            if cohort.scope.is_none() || queue.wants_a_round() {
                cohort.scope = queue.scope.clone();
            }
            if queue.waiting == Waiting::ForNextRound {
                queue.waiting = Waiting::ForThisRound;
            }
        }
        Some(cohort)
    }

    fn end_round(&mut self) {
        self.queues.values_mut().filter(|queue| queue.waiting == Waiting::ForThisRound).for_each(Queue::stop_waiting);
    }
}

impl Cohort {
    fn run_round<B: Backend>(&self, engine: &mut Engine<B>) -> Vec<Delta> {
        let is_chosen = |caller| self.callers.contains(&caller);
        let mut deltas = Vec::new();
        let mut result = Ok(());
        let mut round = || result = catch_panic(|| Ok(engine.step_and_recover(&is_chosen))).map(|new| deltas = new);
        let entered = match &self.scope {
            Some(scope) => catch_panic(|| scope.enter(&mut round)),
            None => {
                round();
                Ok(())
            }
        };
        if let Err(error) = entered.and(result) {
            deltas.extend(engine.fail_callers(&is_chosen, error));
        }
        deltas
    }
}
