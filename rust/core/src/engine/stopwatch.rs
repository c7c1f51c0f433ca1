//! Timing the parts of a round.

use super::Clock;

pub(super) struct Stopwatch {
    clock: Clock,
    lap_start: f64,
    /// How long the current round's forward pass took.
    pub target_seconds: f64,
}

impl Stopwatch {
    pub fn new(clock: Clock) -> Self {
        Self { clock, lap_start: 0.0, target_seconds: 0.0 }
    }

    pub fn now(&self) -> f64 {
        (self.clock)()
    }

    /// Returns the seconds since the last lap ended, and starts the next.
    pub fn lap(&mut self) -> f64 {
        let now = self.now();
        now - std::mem::replace(&mut self.lap_start, now)
    }
}
