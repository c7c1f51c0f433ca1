//! Top-k and top-p, each reduced to the lowest logit that it keeps. Ties at that logit all stay.

use crate::backend::cpu::Level;
use crate::backend::cpu::vector::next_at_least;

/// Returns the `k` largest logits as (logit, index), largest first, earlier first among equals.
pub fn top(level: Level, logits: &[f32], k: usize) -> Vec<(f32, u32)> {
    let order = |a: &(f32, u32), b: &(f32, u32)| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1));
    let (mut kept, mut floor, mut start) = (Vec::new(), f32::NEG_INFINITY, 0);
    while k > 0
        && let Some(index) = next_at_least(level, logits, start, floor)
    {
        kept.push((logits[index], index as u32));
        start = index + 1;
        if kept.len() >= 2 * k + 32 {
            floor = kept.select_nth_unstable_by(k - 1, order).1.0.next_up();
            kept.truncate(k);
        }
    }
    kept.sort_unstable_by(order);
    kept.truncate(k);
    kept
}

/// Returns the lowest logit in the smallest set of likeliest tokens that holds `share` of the weights' `total`.
pub(super) fn nucleus_floor(logits: &[f32], weights: &[f32], total: f64, share: f32) -> f32 {
    let mut needed = f64::from(share) * total;
    // Tokens lighter than this cannot add up to what the nucleus leaves out, so none of them is in it.
    let least = (((total - needed) / weights.len() as f64) as f32).clamp(f32::MIN_POSITIVE, 1.0);
    let mut candidates: Vec<(f32, f32)> =
        logits.iter().copied().zip(weights.iter().copied()).filter(|&(_, weight)| weight >= least).collect();
    let mut range = &mut candidates[..];
    while range.len() > 1 {
        let half = range.len() / 2;
        range.select_nth_unstable_by(half, |a, b| b.0.total_cmp(&a.0));
        let (upper, lower) = range.split_at_mut(half);
        let mass: f64 = upper.iter().map(|&(_, weight)| f64::from(weight)).sum();
        range = if mass >= needed {
            upper
        } else {
            needed -= mass;
            lower
        };
    }
    range[0].0
}
