//! Verifies drafts on the CPU. Rows well past a request's first rejection are never read.

use std::cell::RefCell;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI32, AtomicUsize};

use super::{Cpu, Level, vector};
use crate::backend::sampling::{self, Distribution, Purpose, Rule, Sampling};
use crate::backend::{DraftCheck, DraftToken, Drafts, NO_TOKEN, Rows, Vocabulary};

/// Rows narrower than this are not worth sharing out.
const WIDE: usize = 4096;

thread_local!(static SCRATCH: RefCell<[Vec<f32>; 4]> = RefCell::default());

/// The distribution that a draft was drawn from.
enum Q<'a> {
    Certain,
    Logits(&'a [f32], &'a Vocabulary<Cpu>),
    /// Weights by token id, and their sum.
    Weights(&'a [f32], f64),
}

/// The outcome at one depth does not depend on the others, so threads that would idle take a request's depths in turn.
pub(super) fn verify(cpu: &Cpu, drafts: &Drafts<Cpu>, checks: &[DraftCheck], logits: Rows<Cpu>, out: &mut [i32]) {
    let (stride, is_wide) = (drafts.width + 2, logits.cols() >= WIDE);
    let ways = if is_wide { (cpu.threads() / checks.len().max(1)).clamp(1, drafts.width + 1) } else { 1 };
    // Each entry says how many of a request's depths count. A rejection lowers it.
    let ends: Vec<_> =
        checks.iter().map(|check| AtomicUsize::new((check.depths[1] - check.depths[0]) as usize)).collect();
    let tokens: Vec<_> = out.iter().map(|_| AtomicI32::new(-1)).collect();
    cpu.pool.rows(&mut vec![(); checks.len() * ways], 1, checks.len() * logits.cols() * ways * ways, |task, _| {
        let (request, check) = (task / ways, &checks[task / ways]);
        for index in (task % ways..).step_by(ways).take_while(|&index| index < ends[request].load(Relaxed)) {
            let token =
                emitted_token(cpu.level, drafts, check, logits, index, index + ways).map_or(-1, |token| token as i32);
            tokens[request * stride + index].store(token, Relaxed);
            if !is_draft(drafts, check, index, token) {
                ends[request].fetch_min(index + 1, Relaxed);
            }
        }
    });
    for (request, (out, check)) in out.chunks_exact_mut(stride).zip(checks).enumerate() {
        let end = ends[request].load(Relaxed);
        out.fill(-1);
        out[1..=end].iter_mut().zip(&tokens[request * stride..]).for_each(|(to, token)| *to = token.load(Relaxed));
        if out[end] >= 0 {
            out[0] = end as i32 - i32::from(!is_draft(drafts, check, end - 1, out[end]));
        }
    }
}

/// Returns the draft that stands `index` after the check's first depth, if it is to be verified.
fn draft_at(drafts: &Drafts<Cpu>, check: &DraftCheck, index: usize) -> Option<DraftToken> {
    let depth = check.depths[0] as usize + index;
    let draft =
        (depth < check.length as usize).then(|| drafts.draft_tokens[check.block as usize * drafts.width + depth]);
    draft.filter(|draft| draft.token != NO_TOKEN)
}

fn is_draft(drafts: &Drafts<Cpu>, check: &DraftCheck, index: usize, token: i32) -> bool {
    draft_at(drafts, check, index).is_some_and(|draft| draft.token == token as u32)
}

/// Returns the token to emit `index` after the check's first depth, or `None` if that row of logits is unusable.
/// `next` is the index that this thread would take after it.
fn emitted_token(
    level: Level,
    drafts: &Drafts<Cpu>,
    check: &DraftCheck,
    logits: Rows<Cpu>,
    index: usize,
    next: usize,
) -> Option<usize> {
    let (depth, sampling) = (check.depths[0] as usize + index, &check.sampling);
    SCRATCH.with_borrow_mut(|[widened, widened_q, spare, sums]| {
        let row = logits.row(check.row as usize + index, widened);
        match sampling.rule() {
            Rule::Greedy => sampling::argmax(level, row),
            rule => Distribution::with(|p| {
                let (draft, own) = (draft_at(drafts, check, index), row.as_ptr().cast());
                let q = draft.and(drafts.probabilities).filter(|_| rule == Rule::Rejection);
                let has_next = next < (check.depths[1] - check.depths[0]) as usize;
                p.upcoming = Some([
                    q.map_or(own, |rows| rows.address(check.block as usize * drafts.width + depth)),
                    if has_next { logits.address(check.row as usize + next) } else { own },
                ]);
                p.fill(level, row, sampling)?;
                Some(match (rule, draft) {
                    (Rule::Coupled, _) => p.gumbel_max(level, sampling.gumbel(depth), |column| column as u32),
                    (_, Some(draft)) => {
                        let q = Q::of(level, drafts, check.block as usize, depth, widened_q);
                        RejectionTest { level, sampling, depth, draft, q }.run(p, spare, sums)
                    }
                    (_, None) => p.invert(sampling.uniform(depth, Purpose::Resample)),
                })
            }),
        }
    })
}

impl<'a> Q<'a> {
    /// A row that is no distribution gives `Certain`: the draft then counts only if a draw from `p` lands on it.
    fn of(level: Level, drafts: &'a Drafts<Cpu>, block: usize, depth: usize, spare: &'a mut Vec<f32>) -> Self {
        let (index, width) = (block * drafts.width + depth, drafts.vocabulary.columns + 1);
        let draft = drafts.draft_tokens[index];
        match drafts.probabilities {
            Some(rows) => {
                let row = rows.row(index, spare);
                let total = vector::mass(level, row);
                let drawable = row.get(draft.token as usize).is_some_and(|&q| q > 0.0);
                if total.is_finite() && drawable { Self::Weights(row, total) } else { Self::Certain }
            }
            None if draft.total > 0.0 => {
                Self::Logits(&drafts.logits[depth].data[block * width..][..width], drafts.vocabulary)
            }
            None => Self::Certain,
        }
    }
}

/// One draft under the rejection rule.
struct RejectionTest<'a> {
    level: Level,
    sampling: &'a Sampling,
    depth: usize,
    draft: DraftToken,
    q: Q<'a>,
}

impl RejectionTest<'_> {
    /// Returns the token to emit. A rejected draft has no mass left in the residual, so it is never drawn again.
    fn run(&self, p: &mut Distribution, weights: &mut Vec<f32>, sums: &mut Vec<f32>) -> usize {
        let Self { level, sampling, depth, draft, .. } = *self;
        let (token, shape) = (draft.token as usize, [draft.peak, draft.scale, f32::NEG_INFINITY]);
        let (own, total) = match self.q {
            Q::Certain => (1.0, 1.0),
            Q::Weights(row, total) => (row[token], total),
            Q::Logits(logits, vocabulary) => {
                let column = vocabulary.column(draft.token).unwrap_or(vocabulary.columns);
                vector::weigh(level, &logits[column..=column], shape, weights, sums);
                (weights[0], f64::from(draft.total))
            }
        };
        if accepts(sampling.uniform(depth, Purpose::Accept), p.probability(token), f64::from(own) / total) {
            return token;
        }

        let uniform = sampling.uniform(depth, Purpose::Resample);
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
                        if let Some(p) = residual.get_mut(vocabulary.token(column, draft.extra) as usize) {
                            subtract((p, q));
                        }
                    }
                }
            }
            if let Some(weight) = residual.get_mut(token) {
                *weight = 0.0;
            }
        });
        if p.total > 0.0 { p.invert(uniform) } else { fallback }
    }
}

/// The comparison is strict, so that a draft with `p = 0` is rejected even by a uniform of exactly 0.
pub(super) fn accepts(uniform: f64, p: f64, q: f64) -> bool {
    uniform * q < p
}
