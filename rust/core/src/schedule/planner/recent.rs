//! What the last few rounds were expected to give, and to cost.
//!
//! Throughput is all rounds' tokens over all rounds' time. A draft therefore pays if it beats the rate of a typical
//! round. Against its own round's rate, a poor round would verify drafts that waste time, and a good one would refuse
//! drafts that save it.

/// The weight that a round keeps each time that another follows it.
const FADE: f64 = 0.9;

/// Fading sums over the rounds that drafted at about one number of requests.
#[derive(Clone, Copy, Default)]
pub(super) struct Recent {
    requests: usize,
    rounds: f64,
    pub tokens: f64,
    pub seconds: f64,
    verified: f64,
}

impl Recent {
    /// Returns these sums, or empty ones if they are from another load.
    pub fn at(self, requests: usize) -> Self {
        if self.requests.abs_diff(requests) <= requests / 8 { self } else { Self { requests, ..Self::default() } }
    }

    pub fn add(&mut self, tokens: f64, seconds: f64, verified: usize) {
        self.rounds = FADE * self.rounds + 1.0;
        self.tokens = FADE * self.tokens + tokens;
        self.seconds = FADE * self.seconds + seconds;
        self.verified = FADE * self.verified + verified as f64;
    }

    /// Returns the time that a token takes. It is never more than `plain`, which is to be had without drafts.
    pub fn token_seconds(&self, plain: f64) -> f64 {
        if self.tokens > 0.0 { plain.min(self.seconds / self.tokens) } else { plain }
    }

    /// Returns how many drafts a round verifies.
    pub fn verified(&self) -> f64 {
        self.verified / self.rounds.max(1.0)
    }
}
