//! From logits to tokens: the one routine for temperature and filters that makes both `p` and `q`, and
//! counter-based noise.

mod distribution;
mod filter;
mod noise;

use bytemuck::{Pod, Zeroable};

pub use distribution::{Distribution, argmax, log_total, logprobs};
pub use noise::{Gumbel, Purpose, first_round, mix, restart_noise};

use crate::{Result, ensure};

/// Below this temperature a request is greedy.
pub(crate) const GREEDY_BELOW: f32 = 1e-5;

/// Turns a logit into a probability.
pub fn sigmoid(x: f32) -> f32 {
    (1.0 + (-x).exp()).recip()
}

/// Sets to −∞ the logit of each token `t` for which bit `t % 32` of `bits[t / 32]` is clear or missing.
pub fn mask_row(bits: &[u32], logits: &mut [f32]) {
    for (logits, &word) in logits.chunks_mut(32).zip(bits.iter().chain(std::iter::repeat(&0))) {
        for (bit, logit) in logits.iter_mut().enumerate().filter(|_| word != u32::MAX) {
            *logit = if word >> bit & 1 == 1 { *logit } else { f32::NEG_INFINITY };
        }
    }
}

/// The rule by which drafts are accepted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    /// A draft is accepted if it is the target's likeliest token.
    Greedy,
    /// Drafter and target draw with the same noise, and a draft is accepted if they agree.
    Coupled,
    /// A draft is accepted with probability `min(1, p/q)`.
    Rejection,
}

/// One request's sampling options and noise counters in one round.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
pub struct Sampling {
    /// The request's stream of noise: its seed, or a random number.
    pub key: u64,
    /// This is never the same in two rounds of a request. Only the rejection rule reads it.
    pub round: u64,
    /// Where the first draft would stand. Only the coupled rule reads it.
    pub position: u32,
    /// This is nonzero for the coupled rule.
    pub coupled: u32,
    pub temperature: f32,
    /// A value of 0 keeps every token.
    pub top_k: u32,
    pub top_p: f32,
    pub min_p: f32,
}

/// One request's sampling options in a serving stack's call to a stage.
#[derive(Clone, Copy)]
pub struct RequestSampling {
    pub sampling: Sampling,
    /// Whether the key is the caller's seed.
    pub is_seeded: bool,
}

impl RequestSampling {
    /// A request without a seed gets a stream of noise of its own, from the call's random key and its `index` there.
    pub fn new(sampling: Sampling, is_seeded: bool, call_key: u64, index: usize) -> Self {
        let key = if is_seeded { sampling.key } else { mix(call_key, index as u64) };
        Self { sampling: Sampling { key, ..sampling }, is_seeded }
    }
}

/// Which filters any request of a batch may have. A backend can skip the work for the others.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Filters {
    pub top_k: bool,
    pub top_p: bool,
    pub min_p: bool,
}

impl Filters {
    pub fn of<'a>(batch: impl IntoIterator<Item = &'a Sampling>) -> Self {
        batch.into_iter().fold(Self::default(), Self::with)
    }

    pub fn with(self, sampling: &Sampling) -> Self {
        Self {
            top_k: self.top_k || sampling.top_k > 0,
            top_p: self.top_p || sampling.top_p < 1.0,
            min_p: self.min_p || sampling.min_p > 0.0,
        }
    }
}

impl Default for Sampling {
    fn default() -> Self {
        Self { temperature: 1.0, top_p: 1.0, ..Self::zeroed() }
    }
}

impl Sampling {
    pub fn validate(&self) -> Result<()> {
        let Self { temperature, top_p, min_p, .. } = *self;
        ensure!(
            temperature >= 0.0 && temperature.is_finite(),
            Invalid,
            "temperature must be 0 or more, got {temperature}"
        );
        ensure!(top_p > 0.0 && top_p <= 1.0, Invalid, "top_p must be above 0 and at most 1, got {top_p}");
        ensure!((0.0..=1.0).contains(&min_p), Invalid, "min_p must be from 0 to 1, got {min_p}");
        Ok(())
    }

    pub fn rule(&self) -> Rule {
        match self.coupled {
            _ if self.temperature < GREEDY_BELOW => Rule::Greedy,
            0 => Rule::Rejection,
            _ => Rule::Coupled,
        }
    }

    /// Returns a key that is the request's own, and differs in each round.
    pub fn round_key(&self) -> u64 {
        mix(mix(self.key, self.round), 0)
    }

    /// Returns options under which drafts are drawn by the Gumbel-max trick, with noise from `key` alone. That is
    /// another way to draw from `q`, which serves the rejection rule too if the key is fresh in each round.
    pub fn with_gumbel_noise(self, key: u64) -> Self {
        Self { key, coupled: 1, ..self }
    }

    /// Returns the inverse temperature.
    pub fn scale(&self) -> f32 {
        self.temperature.recip()
    }
}
