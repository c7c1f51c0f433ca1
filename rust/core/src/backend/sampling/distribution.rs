//! A distribution over one row of logits, on the host, and the two ways to draw from it.

use std::cell::RefCell;

use super::filter::{nucleus_floor, top};
use super::{Gumbel, Sampling};
use crate::backend::Logprobs;
use crate::backend::cpu::Level;
use crate::backend::cpu::vector::{self, BLOCK};

/// Unnormalised probabilities.
#[derive(Default)]
pub struct Distribution {
    weights: Vec<f32>,
    /// The sum of each block of weights.
    sums: Vec<f32>,
    pub total: f64,
    /// The largest logit, whose weight is 1.
    pub peak: f32,
    /// Logits below this were filtered out.
    pub floor: f32,
    /// Two rows that will be read soon, for the next `fill` to fetch meanwhile.
    pub upcoming: Option<[*const u8; 2]>,
}

thread_local!(static SCRATCH: RefCell<Distribution> = RefCell::default());

/// Returns the index of the first largest logit, or `None` for a row with NaN or +∞, or with nothing above −∞.
pub fn argmax(level: Level, logits: &[f32]) -> Option<usize> {
    let peak = vector::peak(level, logits);
    vector::next_at_least(level, logits, 0, peak).filter(|_| peak.is_finite())
}

/// Returns `ln Σ exp(logit)`, given the largest logit.
pub fn log_total(level: Level, logits: &[f32], peak: f32) -> f32 {
    Distribution::with(|scratch| {
        scratch.weigh(level, logits, [peak, 1.0, f32::NEG_INFINITY]);
        peak + scratch.total.ln() as f32
    })
}

/// Returns the log-probability of `token`, and then those of the `count` likeliest, without it.
pub fn logprobs(level: Level, logits: &[f32], token: u32, count: usize) -> Logprobs {
    let log_total = log_total(level, logits, vector::peak(level, logits));
    let others = top(level, logits, count.min(logits.len())).into_iter().filter(|&(_, other)| other != token);
    [(logits[token as usize], token)].into_iter().chain(others).map(|(logit, id)| (id, logit - log_total)).collect()
}

impl Distribution {
    /// Lends this thread's distribution, so that its memory is reused.
    pub fn with<T>(work: impl FnOnce(&mut Self) -> T) -> T {
        SCRATCH.with_borrow_mut(work)
    }

    /// Applies temperature, min-p, top-k and top-p, in that order. Fails on the rows that [`argmax`] does.
    pub fn fill(&mut self, level: Level, logits: &[f32], sampling: &Sampling) -> Option<()> {
        let peak = Some(vector::peak(level, logits)).filter(|peak| peak.is_finite())?;
        let mut floor = peak + sampling.temperature * sampling.min_p.ln();
        let k = sampling.top_k as usize;
        if (1..logits.len()).contains(&k) {
            floor = floor.max(top(level, logits, k)[k - 1].0);
        }
        self.weigh(level, logits, [peak, sampling.scale(), floor]);
        if sampling.top_p < 1.0 {
            floor = nucleus_floor(logits, &self.weights, self.total, sampling.top_p);
            self.reweigh(level, |weights| {
                weights
                    .iter_mut()
                    .zip(logits)
                    .for_each(|(weight, &logit)| *weight = if logit < floor { 0.0 } else { *weight });
            });
        }
        (self.peak, self.floor) = (peak, floor);
        Some(())
    }

    fn weigh(&mut self, level: Level, logits: &[f32], shape: [f32; 3]) {
        let upcoming = self.upcoming.take().unwrap_or([logits.as_ptr().cast(); 2]);
        vector::weigh_fetching(level, logits, shape, (&mut self.weights, &mut self.sums), upcoming);
        self.total = self.sums.iter().copied().map(f64::from).sum();
    }

    /// Changes the weights in place.
    pub fn reweigh(&mut self, level: Level, change: impl FnOnce(&mut [f32])) {
        change(&mut self.weights);
        vector::block_sums(level, &self.weights, &mut self.sums);
        self.total = self.sums.iter().copied().map(f64::from).sum();
    }

    /// Returns an entry's probability, which is 0 for an index beyond the row.
    pub fn probability(&self, index: usize) -> f64 {
        self.weights.get(index).map_or(0.0, |&weight| f64::from(weight) / self.total)
    }

    /// Returns the index at which the cumulative distribution passes `uniform`. Its weight is never 0.
    pub fn invert(&self, uniform: f64) -> usize {
        let mut left = uniform * self.total;
        let mut walk = |weights: &[f32]| {
            let mut last = 0;
            for (index, &weight) in weights.iter().enumerate().filter(|&(_, &weight)| weight > 0.0) {
                if left < f64::from(weight) {
                    return index;
                }
                (left, last) = (left - f64::from(weight), index);
            }
            last
        };
        let start = BLOCK * walk(&self.sums);
        start + walk(&self.weights[start..self.weights.len().min(start + BLOCK)])
    }

    /// Returns `argmax(ln weight + Gumbel)`, with the noise of each index taken from its `token`.
    ///
    /// That is the largest `weight / E`. Since `E > bits / 2³²`, a comparison rules out nearly every entry
    /// without a logarithm, and never the winner.
    pub fn gumbel_max(&self, level: Level, noise: Gumbel, token: impl Fn(usize) -> u32) -> usize {
        const SPAN: f64 = 4_294_967_296.0;
        let (mut winner, mut best) = (0, 0.0);
        let mut bits = [0; BLOCK];
        for (block, (weights, &sum)) in self.weights.chunks(BLOCK).zip(&self.sums).enumerate() {
            if f64::from(sum) * 4.0 * SPAN <= best {
                continue;
            }
            let bits = &mut bits[..weights.len()];
            let (first, last) = (token(block * BLOCK), token(block * BLOCK + weights.len() - 1));
            let consecutive =
                (block + 1) * BLOCK < self.weights.len() && last.wrapping_sub(first) as usize == BLOCK - 1;
            if !consecutive {
                bits.iter_mut().enumerate().for_each(|(index, to)| *to = token(block * BLOCK + index));
            }
            let bar = (0.999 * 256.0 * best / SPAN) as f32;
            let contends = |weight: f32, bits: u32| weight > bar * (bits >> 8) as i32 as f32;
            let any = vector::vectorized(
                level,
                #[inline(always)]
                || {
                    let mut any = false;
                    for (index, (to, &weight)) in bits.iter_mut().zip(weights).enumerate() {
                        *to = noise.bits(if consecutive { first.wrapping_add(index as u32) } else { *to });
                        any |= contends(weight, *to);
                    }
                    any
                },
            );
            for (index, (&weight, &bits)) in weights.iter().zip(&*bits).enumerate().take_while(|_| any) {
                if contends(weight, bits) && f64::from(weight) * SPAN > best * f64::from(bits) {
                    let score = f64::from(weight) / Gumbel::exponential(bits);
                    if score > best {
                        (winner, best) = (block * BLOCK + index, score);
                    }
                }
            }
        }
        winner
    }
}
