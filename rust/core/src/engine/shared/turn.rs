//! Taking turns with the engine. Turns go in the order asked, so a busy thread starves nobody.

use std::collections::BTreeSet;

use super::state::{Inbox, State};
use super::{Interrupt, Shared};
use crate::backend::Backend;
use crate::engine::Engine;
use crate::{Error, Result};

/// A thread's place in line, and then its hold on the engine. Dropping it passes the engine on, even in a panic.
pub(super) struct Turn<'a, B: Backend> {
    shared: &'a Shared<B>,
    engine: Option<Box<Engine<B>>>,
}

impl<B: Backend> Shared<B> {
    /// Waits for this thread's turn.
    pub(super) fn take_turn(&self, interrupt: Interrupt) -> Result<Turn<'_, B>> {
        let this_thread = std::thread::current().id();
        self.lock_for_use()?.turns.push_back(this_thread);
        let mut turn = Turn { shared: self, engine: None };
        let is_ready = |state: &State<B>| state.is_closed || state.turns.front() == Some(&this_thread);
        let mut state = self.wait(&self.turn_ended, interrupt, is_ready)?;
        turn.engine = Some(state.engine.take().ok_or(Error::Closed)?);
        state.holder = Some(this_thread);
        Ok(turn)
    }

    /// Runs `work` in a turn of this thread's, once the engine has been told what is in the inbox.
    pub(super) fn with_engine<T>(&self, interrupt: Interrupt, work: impl FnOnce(&mut Engine<B>) -> T) -> Result<T> {
        let mut turn = self.take_turn(interrupt)?;
        let inbox = std::mem::take(&mut self.lock().inbox);
        let engine = turn.engine_after(inbox);
        let result = work(engine);
        engine.check_releases().map(|()| result)
    }
}

impl<B: Backend> Turn<'_, B> {
    /// Applies an inbox to the engine, and returns the engine.
    pub fn engine_after(&mut self, Inbox { new_requests, departed }: Inbox) -> &mut Engine<B> {
        let engine = self.engine.as_mut().expect("the turn has begun");
        new_requests.into_iter().for_each(|request| engine.add(request));
        if !departed.is_empty() {
            let departed = BTreeSet::from_iter(departed);
            engine.drop_callers(|caller| departed.contains(&caller));
        }
        engine
    }
}

impl<B: Backend> Drop for Turn<'_, B> {
    fn drop(&mut self) {
        let mut state = self.shared.lock();
        match self.engine.take() {
            Some(engine) if state.is_closed => {
                drop(state);
                dispose(*engine);
                state = self.shared.lock();
            }
            Some(engine) => state.engine = Some(engine),
            None => {}
        }
        let this_thread = std::thread::current().id();
        state.holder.take_if(|holder| *holder == this_thread);
        // A signal's handler can take a turn while its own thread waits for one, so a thread may be in line twice.
        if let Some(place) = state.turns.iter().position(|&thread| thread == this_thread) {
            state.turns.remove(place);
        }
        self.shared.turn_ended.notify_all();
    }
}

/// Frees an engine. Its target may outlive it, so the target first releases every request.
pub(super) fn dispose<B: Backend>(mut engine: Engine<B>) {
    engine.drop_callers(|_| true);
}
