//! Counter-based randomness: every draw is a pure function of what it is for.

use std::sync::atomic::{AtomicU64, Ordering};

use super::Sampling;

/// How many stage objects this process has made.
static STAGES: AtomicU64 = AtomicU64::new(0);

/// Where a new stage object starts to count its calls. The rejection rule needs fresh noise in every round, even under
/// one seed and with a new object for each round. The count is not random, so that a seeded program repeats itself.
pub fn first_round() -> u64 {
    mix(STAGES.fetch_add(1, Ordering::Relaxed), 0)
}

/// Makes the next stage objects draw the noise that the process's first ones drew, so that copies of one agree.
pub fn restart_noise() {
    STAGES.store(0, Ordering::Relaxed);
}

/// What a uniform is used for. Sharing one between purposes would bias the output.
#[derive(Clone, Copy)]
pub enum Purpose {
    Draft = 1,
    Accept = 2,
    Resample = 3,
}

/// Folds `counter` into `key`, through the SplitMix64 finaliser.
pub fn mix(key: u64, counter: u64) -> u64 {
    let scramble = |mut z: u64| {
        z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        z ^ (z >> 31)
    };
    const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;
    scramble(scramble(key.wrapping_add(GOLDEN)).wrapping_add(counter.wrapping_mul(GOLDEN)))
}

/// The coupled rule's noise at one position. Changing this function changes what every seed writes.
#[derive(Clone, Copy)]
pub struct Gumbel([u32; 2]);

impl Gumbel {
    /// Returns a token's random bits, in 32-bit arithmetic so that a row vectorises.
    #[inline(always)]
    pub fn bits(self, token: u32) -> u32 {
        let scramble = |mut z: u32| {
            z = (z ^ (z >> 16)).wrapping_mul(0x85eb_ca6b);
            z = (z ^ (z >> 13)).wrapping_mul(0xc2b2_ae35);
            z ^ (z >> 16)
        };
        scramble(scramble(token ^ self.0[0]).wrapping_add(self.0[1]))
    }

    /// Returns the exponential variate `E` of those bits, whose Gumbel is `−ln E`. It exceeds `bits / 2³²`.
    pub fn exponential(bits: u32) -> f64 {
        -(-(f64::from(bits) + 0.5) / 4_294_967_296.0).ln_1p()
    }
}

impl Sampling {
    /// Returns a uniform in [0, 1) that is fresh in each round.
    pub fn uniform(&self, depth: usize, purpose: Purpose) -> f64 {
        let bits = mix(mix(self.key, self.round), (depth as u64) << 2 | purpose as u64);
        (bits >> 11) as f64 / (1u64 << 53) as f64
    }

    /// Returns noise that depends only on the key and on the position in the text of the draft at `depth`.
    pub fn gumbel(&self, depth: usize) -> Gumbel {
        let bits = mix(mix(self.key, u64::from(self.position) + depth as u64), 0);
        Gumbel([bits as u32, (bits >> 32) as u32])
    }
}
