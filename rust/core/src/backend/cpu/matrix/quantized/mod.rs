//! Products with quantised weights, in integers.
//!
//! Each row of the input is rounded to 8 bits, with a scale for each **group** of 32 inputs (`activations.rs`). For one
//! group, the kernel unpacks a panel's weights into bytes (`formats.rs`), takes their dot products with each row in turn
//! (`dots.rs`), and adds those, times both scales, to the row's sums (`product.rs`).
//!
//! The dot products are exact, and the groups are added in order. This one arithmetic serves every number of rows, so a
//! row's result does not depend on the batch.
//!
//! A panel holds the same bytes as the file does. For each block, the columns' f16 scales come first, side by side, and
//! then their 32-bit words, side by side. So each lane of a vector decodes one column, and no sum crosses lanes.

mod activations;
mod dots;
mod formats;
mod product;

use rayon::prelude::*;

use self::activations::Activations;
use self::dots::{Dots, dispatch_dots};
use self::formats::{Format, with_format};
use self::product::{MOST_ROWS, Product};
use super::Columns;
use super::epilogue::{Epilogue, Output};
use crate::Result;
use crate::backend::cpu::memory::Block;
use crate::backend::cpu::{Cpu, Level};
use crate::backend::{HostMatrix, Quantization, Rows};

/// The number of inputs that share an activation's scale.
const GROUP: usize = 32;
/// A lane holds the bytes of four consecutive inputs, which are a quad. A group has this many.
const QUADS: usize = GROUP / 4;

/// Says whether the CPU multiplies by weights of this type as they are. It expands those of any other type to f16.
pub fn has_kernel(quantization: Quantization) -> bool {
    formats::WITH_KERNELS.contains(&quantization)
}

/// Returns the number of lanes in the vectors of this level's integer kernels.
pub(super) fn lanes(level: Level) -> usize {
    fn of<D: Dots>(_: D) -> usize {
        <D::Isa as pulp::Simd>::F32_LANES
    }
    dispatch_dots!(level, |d| of(d))
}

/// Quantised weights in panels, the last of which is padded with zeros.
pub(super) struct QuantizedPanels {
    panels: Block,
    quantization: Quantization,
    /// The number of columns in a panel.
    width: usize,
    inputs: usize,
}

impl QuantizedPanels {
    pub fn pack(cpu: &Cpu, quantization: Quantization, columns: Columns) -> Result<Self> {
        let width = 2 * columns.epilogue.lanes;
        let panel_bytes = width * columns.matrices[0].row_bytes();
        let mut panels = cpu.allocate(columns.epilogue.panels() * panel_bytes)?;
        panels.as_mut_slice::<u8>().par_chunks_exact_mut(panel_bytes).enumerate().for_each(|(index, panel)| {
            let weights: Vec<_> = (index * width..(index + 1) * width).map(|column| columns.weights(column)).collect();
            with_format!(quantization, |F| interleave::<F>(&weights, panel));
        });
        Ok(Self { panels, quantization, width, inputs: columns.inputs() })
    }

    pub fn select(&self, columns: &[u32]) -> HostMatrix {
        let mut chosen = HostMatrix::zeros(self.quantization, columns.len(), self.inputs);
        let (row_bytes, width) = (chosen.row_bytes(), self.width);
        for (row, &column) in chosen.bytes_mut().chunks_exact_mut(row_bytes).zip(columns) {
            let panel = &self.panels.as_slice()[column as usize / width * width * row_bytes..][..width * row_bytes];
            with_format!(self.quantization, |F| extract::<F>(panel, width, column as usize % width, row));
        }
        chosen
    }

    pub fn multiply(&self, cpu: &Cpu, x: Rows<Cpu>, epilogue: &Epilogue, output: Output) -> Result<()> {
        assert!(x.cols() == self.inputs && self.width == 2 * lanes(cpu.level));
        with_format!(self.quantization, |F| {
            let activations = Activations::quantize::<F>(cpu, x, MOST_ROWS)?;
            let product = Product { panels: self.panels.as_slice(), epilogue, output };
            let panels = epilogue.panels();
            let shares = panels.min(32 * cpu.pool.threads());
            cpu.pool.run(activations.tile_count() * shares, &|task| {
                let (tile, share) = (activations.tile(task / shares), task % shares);
                let panels = panels * share / shares..panels * (share + 1) / shares;
                dispatch_dots!(cpu.level, |d| product.run::<_, F>(d, tile, panels));
            });
        });
        Ok(())
    }
}

/// Fills a panel with the columns' blocks. A column that is `None` stays zero.
fn interleave<F: Format>(columns: &[Option<&[u8]>], panel: &mut [u8]) {
    let width = columns.len();
    for (index, packed) in panel.chunks_exact_mut(width * F::BYTES).enumerate() {
        let (scales, words) = packed.split_at_mut(width * 2 * F::SCALES);
        let (scales, words) = (scales.as_chunks_mut::<2>().0, words.as_chunks_mut::<4>().0);
        for (column, weights) in columns.iter().enumerate() {
            let Some(weights) = weights else { continue };
            let block = &weights[index * F::BYTES..][..F::BYTES];
            for (scale, bytes) in block[F::SCALES_AT..].as_chunks().0[..F::SCALES].iter().enumerate() {
                scales[scale * width + column] = *bytes;
            }
            for (word, bytes) in block[F::WORDS_AT..].as_chunks().0[..F::WORDS].iter().enumerate() {
                words[word * width + column] = F::pack_word(word, u32::from_le_bytes(*bytes)).to_le_bytes();
            }
        }
    }
}

/// Undoes [`interleave`] for one column.
fn extract<F: Format>(panel: &[u8], width: usize, column: usize, row: &mut [u8]) {
    for (packed, block) in panel.chunks_exact(width * F::BYTES).zip(row.chunks_exact_mut(F::BYTES)) {
        let (scales, words) = packed.split_at(width * 2 * F::SCALES);
        let (scales, words) = (scales.as_chunks::<2>().0, words.as_chunks::<4>().0);
        for (scale, bytes) in block[F::SCALES_AT..].as_chunks_mut().0[..F::SCALES].iter_mut().enumerate() {
            *bytes = scales[scale * width + column];
        }
        for (word, bytes) in block[F::WORDS_AT..].as_chunks_mut().0[..F::WORDS].iter_mut().enumerate() {
            *bytes = F::restore_word(word, u32::from_le_bytes(words[word * width + column])).to_le_bytes();
        }
    }
}
