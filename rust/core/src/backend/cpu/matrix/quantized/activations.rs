//! A product's input, rounded to 8 bits.

use bytemuck::{Pod, Zeroable};

use super::GROUP;
use super::formats::Format;
use crate::Result;
use crate::backend::cpu::pool::Disjoint;
use crate::backend::cpu::{Cpu, vector};
use crate::backend::{Backend, Rows};

/// 32 inputs of one row. Each is `scale · value`, with a value from −127 to 127.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Group {
    pub values: [i8; GROUP],
    pub scale: f32,
    /// The sum of the inputs, negated. The weights' minimum multiplies it.
    pub negated_sum: f32,
    /// For each run of the weights' format, `−ZERO · Σ values`. Adding it makes up for codes that are unsigned.
    pub offsets: [i32; 2],
}

impl Group {
    /// An input that is not finite makes the scale so, and with it every output of its row.
    #[inline(always)]
    fn quantize<F: Format>(inputs: &[f32; GROUP]) -> Self {
        /// Adding 1.5·2²³ rounds to an integer, which is left in the low bits.
        const ROUNDER: f32 = 12_582_912.0;
        // The bits of floats without their signs are ordered as the magnitudes are, with NaN above all.
        let peak = f32::from_bits(inputs.iter().fold(0, |peak, x| peak.max(x.abs().to_bits())));
        // The reciprocal of a smaller peak could overflow.
        let (scale, reciprocal) = (peak / 127.0, if peak > 1e-30 { 127.0 / peak } else { 0.0 });
        let mut rounded = [0; GROUP];
        for (to, x) in rounded.iter_mut().zip(inputs) {
            *to = (x * reciprocal + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits()) as i32;
        }
        let mut group = Self { scale, ..Self::zeroed() };
        for (to, &value) in group.values.iter_mut().zip(&rounded) {
            *to = value as i8;
        }
        for (offset, run) in group.offsets.iter_mut().zip(rounded.chunks_exact(GROUP / F::RUNS)) {
            let sum = run.iter().fold(0i32, |sum, &value| sum.wrapping_add(value));
            *offset = sum.wrapping_mul(-i32::from(F::ZERO));
            group.negated_sum -= scale * sum as f32;
        }
        group
    }
}

/// Consecutive rows that a kernel takes together.
#[derive(Clone, Copy)]
pub(super) struct Tile<'a> {
    pub first_row: usize,
    pub rows: usize,
    /// Every row's first group, then every row's second, and so on, which is the order in which a kernel reads them.
    pub groups: &'a [Group],
}

/// The rows of a product, divided evenly into tiles.
pub(super) struct Activations {
    groups: Vec<Group>,
    rows: usize,
    groups_per_row: usize,
    tile_count: usize,
}

impl Activations {
    /// Rounds rows of f32 for weights of the format `F`.
    pub fn quantize<F: Format>(cpu: &Cpu, x: Rows<Cpu>, most_rows: usize) -> Result<Self> {
        let (rows, groups_per_row) = (x.rows(), x.cols() / GROUP);
        let mut groups = Vec::new();
        cpu.resize(&mut groups, rows * groups_per_row)?;
        let tiling = Self { groups: Vec::new(), rows, groups_per_row, tile_count: rows.div_ceil(most_rows) };
        // A task takes some groups of every row of a tile, so that what it writes is contiguous.
        let shares = (rows.min(most_rows) * x.cols() / 8192).clamp(1, cpu.pool.threads().min(groups_per_row));
        let places = Disjoint::new(&mut groups);
        cpu.pool.run(tiling.tile_count * shares, &|task| {
            let (rows, share) = (tiling.rows_of(task / shares), task % shares);
            let (first, end) = (groups_per_row * share / shares, groups_per_row * (share + 1) / shares);
            let start = rows.start * groups_per_row + first * rows.len();
            // SAFETY: no other task has these groups of this tile.
            let to = unsafe { places.slice(start, (end - first) * rows.len()) };
            vector::vectorized(
                cpu.level,
                #[inline(always)]
                || {
                    for (place, row) in rows.clone().enumerate() {
                        let inputs: &[[f32; GROUP]] = bytemuck::cast_slice(x.bytes(row));
                        for (index, inputs) in inputs[first..end].iter().enumerate() {
                            to[index * rows.len() + place] = Group::quantize::<F>(inputs);
                        }
                    }
                },
            );
        });
        Ok(Self { groups, ..tiling })
    }

    pub fn tile_count(&self) -> usize {
        self.tile_count
    }

    pub fn tile(&self, index: usize) -> Tile<'_> {
        let rows = self.rows_of(index);
        let groups = &self.groups[rows.start * self.groups_per_row..rows.end * self.groups_per_row];
        Tile { first_row: rows.start, rows: rows.len(), groups }
    }

    fn rows_of(&self, tile: usize) -> std::ops::Range<usize> {
        self.rows * tile / self.tile_count..self.rows * (tile + 1) / self.tile_count
    }
}
