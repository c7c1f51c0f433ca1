//! The inner loop of a product with quantised weights.
//!
//! The weights of one group stay in registers while the rows pass by, and the rows' sums stay in the first-level cache.
//! So unpacking is shared by all the rows of a tile, however many there are, and there is no code for any one row count.

use std::ops::Range;

use pulp::Simd;

use super::activations::{Group, Tile};
use super::dots::{Dots, Floats, Words};
use super::formats::{Block, Format, Weights};
use crate::backend::cpu::matrix::epilogue::{Epilogue, Output};
use crate::backend::cpu::simd::{Isa, prefetch, prefetch_near};

/// The most rows in a tile. Their inputs are read once for each panel, and should stay in the second-level cache.
pub(super) const MOST_ROWS: usize = 32;
/// Weights are fetched twice: into the second-level cache this far ahead of their use, to keep memory busy.
const FAR_AHEAD_BYTES: usize = 12 << 10;
/// And into the first-level cache this far beyond the current block, whose words are not read in order.
const NEAR_AHEAD_BYTES: usize = 2 << 10;

/// pulp's vectors are aligned only as their lanes are, and a store that crosses cache lines is slow to read back.
#[repr(align(64))]
struct Aligned<T>(T);

/// A product whose shapes have been checked. Tasks cover distinct tiles or distinct panels.
pub(super) struct Product<'a> {
    pub panels: &'a [u8],
    pub epilogue: &'a Epilogue,
    pub output: Output<'a>,
}

impl Product<'_> {
    #[inline(always)]
    pub fn run<D: Dots, F: Format>(&self, d: D, tile: Tile, panels: Range<usize>) {
        let (s, vectors): (_, &[Words<D>]) = (d.isa(), bytemuck::cast_slice(self.panels));
        // The f16 scales of both halves of a panel fill one vector.
        let block_len = F::SCALES + 2 * F::WORDS;
        let panel_len = tile.groups.len() / (tile.rows * F::GROUPS) * block_len;
        let group_bytes = (block_len * size_of::<Words<D>>()).div_ceil(F::GROUPS);
        let mut sums = Aligned([[s.splat_f32s(0.0); 2]; MOST_ROWS]);
        let sums = &mut sums.0[..tile.rows];
        for panel in panels {
            let mut inputs = tile.groups;
            for block in vectors[panel * panel_len..][..panel_len].chunks_exact(block_len) {
                let start = block.as_ptr().cast::<u8>();
                let halves = Block::halves::<F>(d, block[F::SCALES..].as_chunks().0, block);
                for group in 0..F::GROUPS {
                    for line in 0..group_bytes.div_ceil(64) {
                        let place = start.wrapping_add(group * group_bytes + 64 * line);
                        prefetch(place.wrapping_add(FAR_AHEAD_BYTES));
                        prefetch_near(place.wrapping_add(size_of_val(block) + NEAR_AHEAD_BYTES));
                    }
                    let rows;
                    (rows, inputs) = inputs.split_at(sums.len());
                    if D::TAKES_WHOLE_PANELS {
                        add_panel::<D, F>(d, sums, &[F::unpack(halves[0], group), F::unpack(halves[1], group)], rows);
                    } else {
                        add_half::<D, F, 0>(d, sums, &F::unpack(halves[0], group), rows);
                        add_half::<D, F, 1>(d, sums, &F::unpack(halves[1], group), rows);
                    }
                }
            }
            for (row, sums) in (tile.first_row..).zip(&mut *sums) {
                let sums = std::mem::replace(sums, [s.splat_f32s(0.0); 2]);
                // SAFETY: no other task has this tile and panel.
                unsafe { self.epilogue.apply(s, sums, row, panel, self.output) };
            }
        }
    }
}

/// Adds one group to each row's sums. It takes two rows at a time, so that four chains of dot products overlap.
#[inline(always)]
fn add_panel<D: Dots, F: Format>(d: D, sums: &mut [[Floats<D>; 2]], weights: &[Weights<D>; 2], rows: &[Group]) {
    // This is a macro, because a closure would not inherit the caller's target features.
    macro_rules! add_row {
        ($sums:expr, $row:expr) => {
            [add_group::<D, F>(d, $sums[0], &weights[0], $row), add_group::<D, F>(d, $sums[1], &weights[1], $row)]
        };
    }
    let ((sum_pairs, last_sums), (row_pairs, last_row)) = (sums.as_chunks_mut::<2>(), rows.as_chunks::<2>());
    for (sums, rows) in sum_pairs.iter_mut().zip(row_pairs) {
        *sums = [add_row!(sums[0], &rows[0]), add_row!(sums[1], &rows[1])];
    }
    if let ([sums], [row]) = (last_sums, last_row) {
        *sums = add_row!(sums, row);
    }
}

/// Adds one group to each row's sums for one of the panel's two vectors.
#[inline(always)]
fn add_half<D: Dots, F: Format, const HALF: usize>(
    d: D,
    sums: &mut [[Floats<D>; 2]],
    weights: &Weights<D>,
    rows: &[Group],
) {
    for (sums, row) in sums.iter_mut().zip(rows) {
        sums[HALF] = add_group::<D, F>(d, sums[HALF], weights, row);
    }
}

/// Returns `sum` plus the product of one group of weights and one of inputs.
#[inline(always)]
fn add_group<D: Dots, F: Format>(d: D, sum: Floats<D>, weights: &Weights<D>, inputs: &Group) -> Floats<D> {
    let s = d.isa();
    let mut product = s.mul_f32s(d.to_floats(d.dot::<F>(&weights.codes, inputs, 0)), weights.scales[0]);
    if F::RUNS == 2 {
        product = s.madd(d.to_floats(d.dot::<F>(&weights.codes, inputs, 1)), weights.scales[1], product);
    }
    let sum = s.madd(product, s.splat_f32s(inputs.scale), sum);
    if F::HAS_MINIMUM { s.madd(weights.minimum, s.splat_f32s(inputs.negated_sum), sum) } else { sum }
}
