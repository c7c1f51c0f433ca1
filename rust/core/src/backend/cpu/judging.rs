//! Verification of one request's drafts. Rows after the first rejection are never read.

use std::cell::RefCell;

use super::{Cpu, Level, vector};
use crate::backend::{Check, Drafts, NO_TOKEN, Pick, Rows, Vocabulary};
use crate::sampling::{self, Distribution, Purpose, Rule, Sampling};

thread_local!(static SCRATCH: RefCell<[Vec<f32>; 4]> = RefCell::default());

/// The distribution that a draft was drawn from.
enum Q<'a> {
    Certain,
    Logits(&'a [f32], &'a Vocabulary<Cpu>),
    /// Weights by token id, and their sum.
    Weights(&'a [f32], f64),
}

pub(super) fn judge(level: Level, drafts: &Drafts<Cpu>, check: &Check, logits: Rows<Cpu>, out: &mut [i32]) {
    out.fill(-1);
    let (block, sampling) = (check.block as usize, &check.sampling);
    let mut accepted = 0;
    SCRATCH.with_borrow_mut(|[widened, widened_q, spare, sums]| {
        for (index, slot) in (check.slots[0] as usize..check.slots[1] as usize).enumerate() {
            let row = logits.row(check.row as usize + index, widened);
            let pick = (slot < check.length as usize).then(|| drafts.picks[block * drafts.width + slot]);
            let pick = pick.filter(|pick| pick.token != NO_TOKEN);
            let token = match sampling.rule() {
                Rule::Greedy => sampling::argmax(level, row),
                rule => Distribution::with(|p| {
                    p.fill(level, row, sampling)?;
                    Some(match (rule, pick) {
                        (Rule::Coupled, _) => p.race(level, sampling.gumbel(slot), |column| column as u32),
                        (_, Some(pick)) => {
                            let q = Q::of(level, drafts, (block, slot), widened_q, sums);
                            Trial { level, sampling, slot, pick, q }.run(p, spare, sums)
                        }
                        (_, None) => p.invert(sampling.uniform(slot, Purpose::Resample)),
                    })
                }),
            };
            let Some(token) = token else {
                accepted = -1;
                return;
            };
            out[1 + index] = token as i32;
            if pick.is_none_or(|pick| pick.token as usize != token) {
                return;
            }
            accepted += 1;
        }
    });
    out[0] = accepted;
}

impl<'a> Q<'a> {
    /// A row that is no distribution gives `Certain`: the draft then counts only if a draw from `p` lands on it.
    fn of(
        level: Level,
        drafts: &'a Drafts<Cpu>,
        (block, slot): (usize, usize),
        spare: &'a mut Vec<f32>,
        sums: &mut Vec<f32>,
    ) -> Self {
        let (index, width) = (block * drafts.width + slot, drafts.vocabulary.columns + 1);
        let pick = drafts.picks[index];
        match drafts.probabilities {
            Some(rows) => {
                let row = rows.row(index, spare);
                sums.resize(row.len().div_ceil(vector::BLOCK), 0.0);
                vector::block_sums(level, row, sums);
                let total: f64 = sums.iter().copied().map(f64::from).sum();
                let negative = vector::vectorized(
                    level,
                    #[inline(always)]
                    || row.iter().fold(false, |any, &q| any | (q < 0.0)),
                );
                let drawable = row.get(pick.token as usize).is_some_and(|&q| q > 0.0);
                if total.is_finite() && drawable && !negative { Self::Weights(row, total) } else { Self::Certain }
            }
            None if pick.total > 0.0 => {
                Self::Logits(&drafts.logits[slot].data[block * width..][..width], drafts.vocabulary)
            }
            None => Self::Certain,
        }
    }
}

/// One draft under the rejection rule.
struct Trial<'a> {
    level: Level,
    sampling: &'a Sampling,
    slot: usize,
    pick: Pick,
    q: Q<'a>,
}

impl Trial<'_> {
    /// The token to emit. A rejected draft has no mass left in the residual, so it is never drawn again.
    fn run(&self, p: &mut Distribution, weights: &mut Vec<f32>, sums: &mut Vec<f32>) -> usize {
        let Self { level, sampling, slot, pick, .. } = *self;
        let (draft, shape) = (pick.token as usize, [pick.peak, pick.scale, f32::NEG_INFINITY]);
        let (own, total) = match self.q {
            Q::Certain => (1.0, 1.0),
            Q::Weights(row, total) => (row[draft], total),
            Q::Logits(logits, vocabulary) => {
                let column = vocabulary.column(pick.token).unwrap_or(vocabulary.columns);
                vector::weigh(level, &logits[column..=column], shape, weights, sums);
                (weights[0], f64::from(pick.total))
            }
        };
        if accepts(sampling.uniform(slot, Purpose::Accept), p.probability(draft), f64::from(own) / total) {
            return draft;
        }

        let uniform = sampling.uniform(slot, Purpose::Resample);
        // Where rounding leaves no residual, p and q are equal, and p is the right law.
        let fallback = p.invert(uniform);
        let ratio = (p.total / total) as f32;
        let subtract = |(p, q): (&mut f32, &f32)| *p = (*p - ratio * q).max(0.0);
        p.reweigh(level, |residual| {
            match self.q {
                Q::Certain => {}
                Q::Weights(row, _) => residual.iter_mut().zip(row).for_each(subtract),
                Q::Logits(logits, vocabulary) => {
                    vector::weigh(level, logits, shape, weights, sums);
                    let aligned = if vocabulary.tokens.is_some() { 0 } else { vocabulary.columns };
                    residual.iter_mut().zip(&weights[..aligned]).for_each(subtract);
                    for (column, q) in weights.iter().enumerate().skip(aligned) {
                        if let Some(p) = residual.get_mut(vocabulary.token(column, pick.extra) as usize) {
                            subtract((p, q));
                        }
                    }
                }
            }
            if let Some(weight) = residual.get_mut(draft) {
                *weight = 0.0;
            }
        });
        if p.total > 0.0 { p.invert(uniform) } else { fallback }
    }
}

/// Strict, so that a draft with `p = 0` is rejected even by a uniform of exactly 0.
pub(super) fn accepts(uniform: f64, p: f64, q: f64) -> bool {
    uniform * q < p
}
