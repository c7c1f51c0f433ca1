//! The inner loop of matrix products and attention.
//!
//! Weights, keys and values are stored in panels two vectors wide, one line for each input. A tile holds
//! the sums for a few rows in registers, and adds the inputs strictly in order. A result therefore depends
//! neither on the other rows nor on the tile's shape, which is what makes the backend batch-invariant.

use bytemuck::Pod;
use half::{bf16, f16};

use super::simd::{Isa, prefetch};

/// What a line of a panel holds for each column.
pub(super) trait Operand: Pod + Send + Sync {
    /// # Safety
    /// `line` points to two vectors' worth of readable operands.
    #[inline(always)]
    unsafe fn load<S: Isa>(_: S, line: *const Self) -> [S::f32s; 2] {
        const { assert!(size_of::<Self>() == size_of::<f32>()) };
        // SAFETY: the caller vouches for the line.
        unsafe { line.cast::<[S::f32s; 2]>().read_unaligned() }
    }

    /// Computes `sum + x · weights`.
    ///
    /// # Safety
    /// For a [`Pair`], as [`Isa::dot`].
    #[inline(always)]
    unsafe fn madd<S: Isa>(s: S, x: S::f32s, weights: S::f32s, sum: S::f32s) -> S::f32s {
        s.madd(x, weights, sum)
    }
}

/// An operand that is one number.
pub(super) trait Element: Operand {
    fn narrow(value: f32) -> Self;

    /// Returns where `column` stands in a line of two vectors of `lanes`.
    #[inline(always)]
    fn offset(column: usize, _lanes: usize) -> usize {
        column
    }
}

impl Operand for f32 {}

impl Element for f32 {
    fn narrow(value: f32) -> Self {
        value
    }
}

impl Operand for f16 {
    #[inline(always)]
    unsafe fn load<S: Isa>(s: S, line: *const Self) -> [S::f32s; 2] {
        // SAFETY: the caller vouches for the line.
        unsafe { [s.load_f16(line), s.load_f16(line.add(S::F32_LANES))] }
    }
}

impl Element for f16 {
    fn narrow(value: f32) -> Self {
        Self::from_f32(value)
    }
}

impl Operand for bf16 {
    #[inline(always)]
    unsafe fn load<S: Isa>(s: S, line: *const Self) -> [S::f32s; 2] {
        // SAFETY: the caller vouches for the line.
        s.widen_pairs(unsafe { line.cast::<S::u32s>().read_unaligned() })
    }
}

impl Element for bf16 {
    fn narrow(value: f32) -> Self {
        Self::from_f32(value)
    }

    /// The two vectors are interleaved, so that a shift widens one and a mask the other.
    #[inline(always)]
    fn offset(column: usize, lanes: usize) -> usize {
        if column < lanes { 2 * column } else { 2 * (column - lanes) + 1 }
    }
}

/// The weights for two consecutive inputs. The rows that they multiply are pairs too, each in the place of an f32.
pub(super) type Pair = [bf16; 2];

impl Operand for Pair {
    #[inline(always)]
    unsafe fn madd<S: Isa>(s: S, x: S::f32s, weights: S::f32s, sum: S::f32s) -> S::f32s {
        // SAFETY: the caller vouches for the instruction.
        unsafe { s.dot(x, weights, sum) }
    }
}

/// Evaluates `body` with the type `E` that stores `dtype`.
macro_rules! with_element {
    ($dtype:expr, |$E:ident| $body:expr) => {
        match $dtype {
            $crate::backend::Dtype::F32 => {
                type $E = f32;
                $body
            }
            $crate::backend::Dtype::F16 => {
                type $E = half::f16;
                $body
            }
            $crate::backend::Dtype::Bf16 => {
                type $E = half::bf16;
                $body
            }
        }
    };
}
pub(super) use with_element;

/// Evaluates `body` with the constant `ROWS` equal to `rows`, which is at most `S::TILE_ROWS`.
macro_rules! with_rows {
    ($rows:expr, $S:ty, |$ROWS:ident| $body:expr) => {
        with_rows!(@arms $rows, $S, $ROWS, $body, 1 2 3 4 5 6 7 8)
    };
    (@arms $rows:expr, $S:ty, $ROWS:ident, $body:expr, $($n:literal)*) => {
        match $rows {
            $($n if const { $n <= <$S>::TILE_ROWS } => {
                const $ROWS: usize = $n;
                $body
            })*
            _ => unreachable!("a tile has at most TILE_ROWS rows"),
        }
    };
}
pub(super) use with_rows;

/// Rows of f32 that lie `stride` apart.
#[derive(Clone, Copy)]
pub(super) struct Inputs {
    pub start: *const f32,
    pub stride: usize,
}

/// Memory to fetch in the background: `step` bytes for every two inputs. With several panels there is a stream for
/// each, and they lie a panel apart.
#[derive(Clone, Copy)]
pub(super) struct Prefetch {
    pub start: *const u8,
    pub step: usize,
}

pub(super) type Sums<S, const ROWS: usize, const PANELS: usize> = [[[<S as pulp::Simd>::f32s; 2]; PANELS]; ROWS];

/// Adds `x · panels` to `sums`, for `PANELS` adjacent panels of `line_count` lines each.
///
/// # Safety
/// `x` has `ROWS` readable rows of `line_count` values, and `panels` points to `PANELS · line_count` readable lines.
/// What [`Operand::madd`] requires holds.
#[inline(always)]
pub(super) unsafe fn accumulate<S: Isa, E: Operand, const ROWS: usize, const PANELS: usize>(
    s: S,
    mut sums: Sums<S, ROWS, PANELS>,
    x: Inputs,
    panels: *const E,
    line_count: usize,
    ahead: Prefetch,
) -> Sums<S, ROWS, PANELS> {
    let line = 2 * S::F32_LANES;
    // This is a macro, because a closure would not inherit the caller's target features.
    macro_rules! add_input {
        ($input:expr) => {
            for panel in 0..PANELS {
                // SAFETY: the line is within the panels, as the caller promises.
                let weights = unsafe { E::load(s, panels.add((panel * line_count + $input) * line)) };
                for row in 0..ROWS {
                    // SAFETY: the value is within `x`, as the caller promises.
                    let value = s.splat_f32s(unsafe { x.start.add(row * x.stride + $input).read() });
                    for half in 0..2 {
                        // SAFETY: the caller vouches for the instruction.
                        sums[row][panel][half] = unsafe { E::madd(s, value, weights[half], sums[row][panel][half]) };
                    }
                }
            }
        };
    }
    let line_bytes = line * size_of::<E>();
    let mut wanted = ahead.start;
    for pair in 0..line_count / 2 {
        for panel in 0..PANELS {
            for fetch in 0..(2 * line_bytes).div_ceil(64) {
                prefetch(wanted.wrapping_add(panel * line_count * line_bytes + 64 * fetch));
            }
        }
        wanted = wanted.wrapping_add(ahead.step);
        add_input!(2 * pair);
        add_input!(2 * pair + 1);
    }
    if line_count % 2 == 1 {
        add_input!(line_count - 1);
    }
    sums
}

/// Splits `0..count` into the fewest runs of at most `most`, as evenly as can be: (start, length).
#[inline(always)]
pub(super) fn even_runs(count: usize, most: usize) -> impl ExactSizeIterator<Item = (usize, usize)> {
    let runs = count.div_ceil(most);
    let (short, longer) = (count / runs.max(1), count % runs.max(1));
    (0..runs).map(move |run| (run * short + run.min(longer), short + usize::from(run < longer)))
}
