//! Vectorised passes over one row of floats.

use super::Level;
use super::simd::{Isa, dispatch, lanes, lanes_mut, prefetch};
use crate::backend::GateFunction;

/// Values in each partial sum of [`weigh`].
pub const BLOCK: usize = 256;

/// Applies RMS normalisation in place.
pub(super) fn normalize(level: Level, x: &mut [f32], weight: Option<&[f32]>, eps: f32) {
    dispatch!(level, |s| normalize_with(s, x, weight, eps));
}

/// This is [`normalize`] for use within a kernel.
#[inline(always)]
pub(super) fn normalize_with<S: Isa>(s: S, x: &mut [f32], weight: Option<&[f32]>, eps: f32) {
    let scale = (sum_of_squares(s, x) / x.len() as f32 + eps).sqrt().recip();
    match weight {
        Some(weight) => x.iter_mut().zip(weight).for_each(|(x, weight)| *x = *x * scale * weight),
        None => x.iter_mut().for_each(|x| *x *= scale),
    }
}

#[inline(always)]
pub(super) fn sum_of_squares<S: Isa>(s: S, x: &[f32]) -> f32 {
    let (whole, rest) = S::as_simd_f32s(x);
    let mut squares = s.splat_f32s(0.0);
    for value in whole {
        squares = s.madd(*value, *value, squares);
    }
    s.reduce_sum_f32s(squares) + rest.iter().map(|x| x * x).sum::<f32>()
}

/// Multiplies each value by the function of its gate.
#[inline(always)]
pub(super) fn multiply_by_gates<S: Isa>(s: S, function: GateFunction, gates: &[f32], values: &mut [f32]) {
    #[inline(always)]
    fn one<S: Isa>(s: S, function: GateFunction, gate: S::f32s, value: S::f32s) -> S::f32s {
        match function {
            GateFunction::Identity => s.mul_f32s(value, gate),
            GateFunction::Sigmoid => s.times_sigmoid(value, gate),
            GateFunction::Silu => s.times_sigmoid(s.mul_f32s(value, gate), gate),
            GateFunction::Gelu => s.mul_f32s(value, s.gelu(gate)),
        }
    }
    let ((gates, last_gates), (values, last_values)) = (S::as_simd_f32s(gates), S::as_mut_simd_f32s(values));
    for (gate, value) in gates.iter().zip(values) {
        *value = one(s, function, *gate, *value);
    }
    if !last_values.is_empty() {
        let last = one(s, function, s.partial_load_f32s(last_gates), s.partial_load_f32s(last_values));
        last_values.copy_from_slice(&lanes::<S>(&last)[..last_values.len()]);
    }
}

/// Asks for the memory one page on, where the processor's own prefetching stops.
#[inline(always)]
fn read_ahead<T>(values: &T) {
    let start = std::ptr::from_ref(values).cast::<u8>();
    (0..size_of::<T>()).step_by(64).for_each(|offset| prefetch(start.wrapping_add(4096 + offset)));
}

/// Returns the sum of the weights, or NaN if one is negative.
pub(super) fn mass(level: Level, weights: &[f32]) -> f64 {
    #[inline(always)]
    fn kernel<S: Isa>(s: S, weights: &[f32]) -> f64 {
        let (eights, _) = S::as_simd_f32s(weights).0.as_chunks::<8>();
        let rest = &weights[eights.len() * 8 * S::F32_LANES..];
        let (mut total, mut least) = (rest.iter().copied().map(f64::from).sum::<f64>(), s.splat_f32s(0.0));
        for run in eights.chunks(8) {
            let mut sums = [s.splat_f32s(0.0); 2];
            for eight in run {
                read_ahead(eight);
                for &[a, b] in eight.as_chunks().0 {
                    (sums, least) =
                        ([s.add_f32s(sums[0], a), s.add_f32s(sums[1], b)], s.min_f32s(least, s.min_f32s(a, b)));
                }
            }
            total += f64::from(s.reduce_sum_f32s(s.add_f32s(sums[0], sums[1])));
        }
        if lanes::<S>(&least).iter().chain(rest).any(|&weight| weight < 0.0) { f64::NAN } else { total }
    }
    dispatch!(level, |s| kernel(s, weights))
}

/// Returns the largest value, or NaN if there is one.
pub fn peak(level: Level, x: &[f32]) -> f32 {
    #[inline(always)]
    fn kernel<S: Isa>(s: S, x: &[f32]) -> f32 {
        let (whole, rest) = S::as_simd_f32s(x);
        let (fours, _) = whole.as_chunks::<4>();
        let mut peaks = [s.splat_f32s(f32::NEG_INFINITY); 4];
        let mut nans = [s.splat_f32s(0.0); 4];
        for four in fours {
            read_ahead(four);
            for i in 0..4 {
                peaks[i] = s.max_f32s(peaks[i], four[i]);
                nans[i] = s.select_f32s(s.equal_f32s(four[i], four[i]), nans[i], four[i]);
            }
        }
        let rest = &x[x.len() - rest.len() - (whole.len() % 4) * S::F32_LANES..];
        if bytemuck::cast_slice::<_, f32>(&nans).iter().chain(rest).any(|x| x.is_nan()) {
            return f32::NAN;
        }
        bytemuck::cast_slice::<_, f32>(&peaks).iter().chain(rest).fold(f32::NEG_INFINITY, |a, &b| a.max(b))
    }
    dispatch!(level, |s| kernel(s, x))
}

/// Returns the index of the first value that is at least `floor`, from `start` on.
pub fn next_at_least(level: Level, x: &[f32], start: usize, floor: f32) -> Option<usize> {
    #[inline(always)]
    fn kernel(x: &[f32], floor: f32) -> Option<usize> {
        let mut skipped = 0;
        for chunk in x.as_chunks::<32>().0 {
            if chunk.iter().fold(false, |found, &value| found | (value >= floor)) {
                break;
            }
            skipped += 32;
        }
        Some(skipped + x[skipped..].iter().position(|&value| value >= floor)?)
    }
    Some(start + dispatch!(level, |_s| kernel(&x[start..], floor))?)
}

/// Sets `weights` to `exp((x − peak) · scale)`, or 0 where `x < floor`, and `sums` to the sum of each block.
pub fn weigh(level: Level, x: &[f32], shape: [f32; 3], weights: &mut Vec<f32>, sums: &mut Vec<f32>) {
    weigh_fetching(level, x, shape, (weights, sums), [x.as_ptr().cast(); 2]);
}

/// The exponentials leave memory idle, so this [`weigh`] also fetches two other rows as long as `x`.
pub fn weigh_fetching(
    level: Level,
    x: &[f32],
    shape: [f32; 3],
    (weights, sums): (&mut Vec<f32>, &mut Vec<f32>),
    upcoming: [*const u8; 2],
) {
    #[inline(always)]
    fn one<S: Isa>(s: S, x: S::f32s, [peak, scale, floor]: [f32; 3]) -> S::f32s {
        let weight = s.exp(s.mul_f32s(s.sub_f32s(x, s.splat_f32s(peak)), s.splat_f32s(scale)));
        s.select_f32s(s.less_than_f32s(x, s.splat_f32s(floor)), s.splat_f32s(0.0), weight)
    }
    #[inline(always)]
    fn kernel<S: Isa>(
        s: S,
        x: &[f32],
        shape: [f32; 3],
        weights: &mut [f32],
        sums: &mut [f32],
        mut upcoming: [*const u8; 2],
    ) {
        for ((x, weights), sum) in x.chunks(BLOCK).zip(weights.chunks_mut(BLOCK)).zip(sums) {
            let ((whole, rest), (to_whole, to_rest)) = (S::as_simd_f32s(x), S::as_mut_simd_f32s(weights));
            let mut total = s.splat_f32s(0.0);
            for (x, to) in whole.iter().zip(to_whole) {
                for address in &mut upcoming {
                    prefetch(*address);
                    *address = address.wrapping_add(size_of::<S::f32s>());
                }
                *to = one(s, *x, shape);
                total = s.add_f32s(total, *to);
            }
            if !rest.is_empty() {
                let mut padded = s.splat_f32s(f32::NEG_INFINITY);
                lanes_mut::<S>(&mut padded)[..rest.len()].copy_from_slice(rest);
                let last = one(s, padded, shape);
                to_rest.copy_from_slice(&lanes::<S>(&last)[..rest.len()]);
                total = s.add_f32s(total, last);
            }
            *sum = s.reduce_sum_f32s(total);
        }
    }
    weights.resize(x.len(), 0.0);
    sums.resize(x.len().div_ceil(BLOCK), 0.0);
    dispatch!(level, |s| kernel(s, x, shape, weights, sums, upcoming));
}

/// Sets `sums` to the sum of each block of `weights`.
pub fn block_sums(level: Level, weights: &[f32], sums: &mut [f32]) {
    #[inline(always)]
    fn kernel<S: Isa>(s: S, weights: &[f32], sums: &mut [f32]) {
        for (block, sum) in weights.chunks(BLOCK).zip(sums) {
            let (whole, rest) = S::as_simd_f32s(block);
            let mut total = s.splat_f32s(0.0);
            for weight in whole {
                total = s.add_f32s(total, *weight);
            }
            *sum = s.reduce_sum_f32s(total) + rest.iter().sum::<f32>();
        }
    }
    dispatch!(level, |s| kernel(s, weights, sums));
}

/// Runs plain loops compiled for the level's instructions. Mark `work` as `#[inline(always)]`.
#[inline(always)]
pub fn vectorized<T>(level: Level, work: impl FnOnce() -> T) -> T {
    dispatch!(level, |_s| work())
}
