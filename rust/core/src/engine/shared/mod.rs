//! An engine that many callers share: it steps on a thread of its own, and sorts its deltas into a queue for each.
//!
//! One mutex guards the queues and an inbox of commands, and nobody holds it during a round. Adding requests and taking
//! deltas therefore never wait for a round. Whatever needs the [`Engine`] itself takes a turn with it (`turn.rs`). The
//! thread (`thread.rs`) takes one turn for each round, and sleeps while no caller wants one.

mod caller;
mod state;
mod thread;
mod turn;

pub use caller::{Caller, Pace};
pub use thread::{Host, Scope};

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::{CallerId, Engine, RequestFactory};
use crate::backend::Backend;
use crate::{Error, Result, ensure};
use state::State;

/// A thread that waits checks this often whether it has been interrupted.
const INTERRUPT_PERIOD: Duration = Duration::from_millis(50);

/// A check that fails if the calling thread should stop waiting, as after Ctrl-C. It is called with no lock held.
pub type Interrupt<'a> = Option<&'a dyn Fn() -> Result<()>>;

/// The owner's handle. Dropping it shuts the engine down.
pub struct SharedEngine<B: Backend>(Arc<Shared<B>>);

struct Shared<B: Backend> {
    state: Mutex<State<B>>,
    factory: Arc<RequestFactory>,
    host: Host,
    /// The thread waits on this until there is work.
    work_arrived: Condvar,
    /// Threads wait on this for their turn with the engine.
    turn_ended: Condvar,
    /// [`SharedEngine::wait_for_subscribers`] waits on this.
    subscriber_is_ready: Condvar,
    /// A forked child has no thread, and may have inherited locks that nobody will release.
    process: u32,
}

impl<B: Backend> SharedEngine<B> {
    /// The thread starts when it is first needed.
    pub fn new(engine: Engine<B>) -> Self {
        Self::with_host(engine, |work| work())
    }

    pub fn with_host(engine: Engine<B>, host: Host) -> Self {
        Self(Arc::new(Shared {
            host,
            factory: engine.factory().clone(),
            state: Mutex::new(State::new(engine)),
            work_arrived: Condvar::new(),
            turn_ended: Condvar::new(),
            subscriber_is_ready: Condvar::new(),
            process: std::process::id(),
        }))
    }

    pub fn factory(&self) -> &RequestFactory {
        &self.0.factory
    }

    /// Opens a queue for a new caller.
    pub fn caller(&self, pace: Pace) -> Result<Caller<B>> {
        Caller::open(self.0.clone(), pace)
    }

    /// Waits for the round to end, and lets `work` look at the engine.
    pub fn inspect<T>(&self, interrupt: Interrupt, work: impl FnOnce(&Engine<B>) -> T) -> Result<T> {
        self.0.with_engine(interrupt, |engine| work(engine))
    }

    /// Ends a request, whoever added it. Its caller gets a last delta.
    pub fn abort(&self, request: u64, interrupt: Interrupt) -> Result<()> {
        self.0.with_engine(interrupt, |engine| {
            let delta = engine.abort(request);
            self.0.deliver(delta);
        })
    }

    /// Blocks until some callers that have [subscribed](Caller::subscribe) have deltas, and returns them. One thread
    /// in this call serves any number of asynchronous callers. It returns none once the engine is closed.
    pub fn wait_for_subscribers(&self) -> Vec<CallerId> {
        let is_quiet = |state: &mut State<B>| !state.is_closed && state.ready_subscribers.is_empty();
        let state = self.0.subscriber_is_ready.wait_while(self.0.lock(), is_quiet);
        std::mem::take(&mut state.unwrap_or_else(PoisonError::into_inner).ready_subscribers)
    }

    /// Ends all requests without waiting. Returns whether a round is still running; the engine is freed when it ends.
    pub fn shut_down(&self) -> bool {
        self.0.is_in_own_process() && self.0.shut_down()
    }

    /// Shuts down, and waits until the engine's memory is freed and its thread has ended.
    pub fn close(&self, interrupt: Interrupt) -> Result<()> {
        if !self.0.is_in_own_process() {
            return Ok(());
        }
        self.0.lock().check_not_in_callback()?;
        self.shut_down();
        let thread = self.0.wait(&self.0.turn_ended, interrupt, |state| state.holder.is_none())?.thread.take();
        // The thread catches its panics, so it has no result to report.
        drop(thread.map(std::thread::JoinHandle::join));
        Ok(())
    }
}

impl<B: Backend> Drop for SharedEngine<B> {
    fn drop(&mut self) {
        self.shut_down();
    }
}

impl<B: Backend> Shared<B> {
    fn is_in_own_process(&self) -> bool {
        self.process == std::process::id()
    }

    fn lock(&self) -> MutexGuard<'_, State<B>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Locks the state, and fails if this thread may not use the engine.
    fn lock_for_use(&self) -> Result<MutexGuard<'_, State<B>>> {
        ensure!(
            self.is_in_own_process(),
            Invalid,
            "these requests began before the process was forked, and stay with the parent; send them again"
        );
        let state = self.lock();
        state.check_not_in_callback()?;
        if state.is_closed { Err(Error::Closed) } else { Ok(state) }
    }

    fn shut_down(&self) -> bool {
        let mut state = self.lock();
        let abandoned = state.close();
        let (idle_engine, is_busy) = (state.engine.take(), state.holder.is_some());
        drop(state);
        drop(abandoned);
        for condition in [&self.work_arrived, &self.turn_ended, &self.subscriber_is_ready] {
            condition.notify_all();
        }
        if let Some(engine) = idle_engine {
            turn::dispose(*engine);
        }
        is_busy
    }

    /// Waits on `condition` until `is_ready`, and returns with the state locked.
    fn wait(
        &self,
        condition: &Condvar,
        interrupt: Interrupt,
        is_ready: impl Fn(&State<B>) -> bool,
    ) -> Result<MutexGuard<'_, State<B>>> {
        let Some(interrupt) = interrupt else {
            return Ok(condition
                .wait_while(self.lock(), |state| !is_ready(state))
                .unwrap_or_else(PoisonError::into_inner));
        };
        loop {
            let waited = condition.wait_timeout_while(self.lock(), INTERRUPT_PERIOD, |state| !is_ready(state));
            let (state, timeout) = waited.unwrap_or_else(PoisonError::into_inner);
            if !timeout.timed_out() {
                return Ok(state);
            }
            drop(state);
            interrupt()?;
        }
    }

    /// Puts deltas in their callers' queues, and wakes those callers.
    fn deliver(&self, deltas: impl IntoIterator<Item = super::Delta>) {
        let mut state = self.lock();
        deltas.into_iter().for_each(|delta| state.post(delta));
        if !state.ready_subscribers.is_empty() {
            self.subscriber_is_ready.notify_all();
        }
    }
}
