//! What the callers and the thread share behind the mutex.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Condvar};
use std::thread::{JoinHandle, ThreadId};
use std::time::Instant;

use super::{Pace, Scope};
use crate::backend::Backend;
use crate::engine::{CallerId, Delta, Engine, Request};
use crate::{Result, ensure};

pub(super) struct State<B: Backend> {
    /// It is `None` while a thread has its turn, and after closing.
    pub engine: Option<Box<Engine<B>>>,
    /// The threads that want the engine, in order. The first has it, or may take it.
    pub turns: VecDeque<ThreadId>,
    /// The thread that has taken the engine.
    pub holder: Option<ThreadId>,
    pub inbox: Inbox,
    pub queues: BTreeMap<CallerId, Queue>,
    pub last_caller: CallerId,
    /// The subscribed callers that have got deltas, and have not been told yet.
    pub ready_subscribers: Vec<CallerId>,
    pub thread: Option<JoinHandle<()>>,
    pub is_closed: bool,
}

/// What the engine must be told at the start of the next turn.
#[derive(Default)]
pub(super) struct Inbox {
    pub new_requests: Vec<Request>,
    /// Callers that went away with requests unfinished.
    pub departed: Vec<CallerId>,
}

/// One caller's queue.
pub(super) struct Queue {
    pub pace: Pace,
    pub scope: Option<Arc<dyn Scope>>,
    pub deltas: Vec<Delta>,
    /// How many of its requests have not posted their last delta.
    pub unfinished: usize,
    pub waiting: Waiting,
    /// A thread that blocks on this queue waits on this.
    pub changed: Arc<Condvar>,
}

/// What a caller is waiting for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Waiting {
    No,
    /// It is woken by the first delta from this moment on, or by an earlier one that ends a request.
    ForDeltas(Instant),
    /// It wants the same, and has no thread here. It will be named in `ready_subscribers`.
    Subscribed(Instant),
    /// It wants one round, which has not begun.
    ForNextRound,
    /// That round is running.
    ForThisRound,
}

impl Queue {
    pub fn wants_a_round(&self) -> bool {
        self.unfinished > 0 && (self.pace == Pace::Ahead || self.waiting != Waiting::No)
    }

    pub fn stop_waiting(&mut self) {
        self.waiting = Waiting::No;
        self.changed.notify_all();
    }
}

impl<B: Backend> State<B> {
    pub fn new(engine: Engine<B>) -> Self {
        Self {
            engine: Some(Box::new(engine)),
            turns: VecDeque::new(),
            holder: None,
            inbox: Inbox::default(),
            queues: BTreeMap::new(),
            last_caller: CallerId::default(),
            ready_subscribers: Vec::new(),
            thread: None,
            is_closed: false,
        }
    }

    /// A callback runs during its thread's turn, so it would wait for itself for ever.
    pub fn check_not_in_callback(&self) -> Result<()> {
        ensure!(
            self.holder != Some(std::thread::current().id()),
            Invalid,
            "a logits processor or a schedule cannot call the engine that is running it; use another LLM"
        );
        Ok(())
    }

    pub fn has_work(&self) -> bool {
        !self.inbox.departed.is_empty() || self.queues.values().any(Queue::wants_a_round)
    }

    /// Adds a delta to its caller's queue, unless the caller has gone.
    pub fn post(&mut self, delta: Delta) {
        let Some(queue) = self.queues.get_mut(&delta.caller) else { return };
        if let Waiting::ForDeltas(due) | Waiting::Subscribed(due) = queue.waiting
            && delta.finish.is_none()
            && Instant::now() < due
        {
            return queue.deltas.push(delta);
        }
        if let Waiting::Subscribed(_) = queue.waiting {
            self.ready_subscribers.push(delta.caller);
        }
        queue.unfinished -= usize::from(delta.finish.is_some());
        queue.deltas.push(delta);
        if queue.unfinished == 0 || queue.waiting != Waiting::ForNextRound {
            queue.stop_waiting();
        }
    }

    /// Returns what the callers left behind. It holds their callbacks, so it must be dropped outside the mutex.
    #[must_use]
    pub fn close(&mut self) -> (Inbox, BTreeMap<CallerId, Queue>) {
        self.is_closed = true;
        self.ready_subscribers.clear();
        self.queues.values_mut().for_each(Queue::stop_waiting);
        (std::mem::take(&mut self.inbox), std::mem::take(&mut self.queues))
    }
}
