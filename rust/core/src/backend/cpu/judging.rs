//! Verification of one request's drafts. Rows after the first rejection are never read.

use std::cell::RefCell;

use super::{Cpu, Level, vector};
use crate::backend::{Check, Drafts, NO_TOKEN, Pick, Rows, Vocabulary};
use crate::sampling::{self, Distribution, Purpose, Rule, Sampling};

#[derive(Default)]
struct Scratch {
    widened: Vec<f32>,
    q: Vec<f32>,
    q_sums: Vec<f32>,
}

thread_local!(static SCRATCH: RefCell<Scratch> = RefCell::default());

/// A draft with the distribution that it was drawn from.
struct Proposal<'a> {
    pick: Pick,
    /// `None` if the pick was certain.
    logits: Option<&'a [f32]>,
    vocabulary: &'a Vocabulary<Cpu>,
}

pub(super) fn judge(level: Level, drafts: &Drafts<Cpu>, check: &Check, logits: Rows<Cpu>, out: &mut [i32]) {
    out.fill(-1);
    let (block, sampling) = (check.block as usize, &check.sampling);
    let mut accepted = 0;
    SCRATCH.with_borrow_mut(|Scratch { widened, q, q_sums }| {
        for (index, slot) in (check.slots[0] as usize..check.slots[1] as usize).enumerate() {
            let row = logits.row(check.row as usize + index, widened);
            let pick = (slot < check.length as usize).then(|| drafts.picks[block * drafts.width + slot]);
            let proposal = pick.filter(|pick| pick.token != NO_TOKEN).map(|pick| {
                let width = drafts.vocabulary.columns + 1;
                let logits = (pick.total > 0.0).then(|| &drafts.logits[slot].data[block * width..][..width]);
                Proposal { pick, logits, vocabulary: drafts.vocabulary }
            });
            let token = match sampling.rule() {
                Rule::Greedy => sampling::argmax(level, row),
                rule => Distribution::with(|p| {
                    p.fill(level, row, sampling)?;
                    Some(match (rule, &proposal) {
                        (Rule::Coupled, _) => p.race(level, sampling.gumbel(slot), |column| column as u32),
                        (_, Some(proposal)) => {
                            proposal.accept_or_resample(level, p, (sampling, slot), q, q_sums)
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
            if proposal.is_none_or(|proposal| proposal.pick.token as usize != token) {
                return;
            }
            accepted += 1;
        }
    });
    out[0] = accepted;
}

impl Proposal<'_> {
    /// The rejection rule. A rejected draft has no mass left in the residual, so it is never drawn again.
    fn accept_or_resample(
        &self,
        level: Level,
        p: &mut Distribution,
        (sampling, slot): (&Sampling, usize),
        q: &mut Vec<f32>,
        q_sums: &mut Vec<f32>,
    ) -> usize {
        let Self { pick, vocabulary, .. } = *self;
        let draft = pick.token as usize;
        let shape = [pick.peak, pick.scale, f32::NEG_INFINITY];
        let q_draft = self.logits.map_or(1.0, |logits| {
            let column = vocabulary.column(pick.token).unwrap_or(vocabulary.columns);
            vector::weigh(level, &logits[column..=column], shape, q, q_sums);
            f64::from(q[0]) / f64::from(pick.total)
        });
        if accepts(sampling.uniform(slot, Purpose::Accept), p.probability(draft), q_draft) {
            return draft;
        }
        let uniform = sampling.uniform(slot, Purpose::Resample);
        // Where rounding leaves no residual, p and q are equal, and p is the right law.
        let fallback = p.invert(uniform);
        let ratio = (p.total / f64::from(pick.total)) as f32;
        p.reweigh(level, |weights| {
            if let Some(logits) = self.logits {
                vector::weigh(level, logits, shape, q, q_sums);
                let subtract = |p: &mut f32, q: f32| *p = (*p - ratio * q).max(0.0);
                let mapped = match vocabulary.tokens {
                    Some(_) => 0,
                    None => vocabulary.columns,
                };
                weights.iter_mut().zip(&q[..mapped]).for_each(|(p, &q)| subtract(p, q));
                for (column, &q) in q.iter().enumerate().skip(mapped) {
                    if let Some(p) = weights.get_mut(vocabulary.token(column, pick.extra) as usize) {
                        subtract(p, q);
                    }
                }
            }
            if let Some(weight) = weights.get_mut(draft) {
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
