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
use crate::backend::cpu::simd::{Isa, prefetch};

/// The most rows in a tile. Their inputs are read once for each panel, and should stay in the second-level cache.
pub(super) const MOST_ROWS: usize = 32;
/// How far ahead of their use the weights are fetched.
const FETCH_AHEAD_BYTES: usize = 4 << 10;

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
        let mut sums = [[s.splat_f32s(0.0); 2]; MOST_ROWS];
        let sums = &mut sums[..tile.rows];
        for panel in panels {
            let mut inputs = tile.groups;
            for block in vectors[panel * panel_len..][..panel_len].chunks_exact(block_len) {
                let ahead = block.as_ptr().cast::<u8>().wrapping_add(FETCH_AHEAD_BYTES);
                let [low, high] = Block::halves::<F>(d, block[F::SCALES..].as_chunks().0, block);
                for group in 0..F::GROUPS {
                    for line in 0..group_bytes.div_ceil(64) {
                        prefetch(ahead.wrapping_add(group * group_bytes + 64 * line));
                    }
                    let weights = [F::unpack(low, group), F::unpack(high, group)];
                    let rows;
                    (rows, inputs) = inputs.split_at(sums.len());
                    for (sums, row) in sums.iter_mut().zip(rows) {
                        sums[0] = add_group::<D, F>(d, sums[0], &weights[0], row);
                        sums[1] = add_group::<D, F>(d, sums[1], &weights[1], row);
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
