//! Products with weights that are floats.

use half::bf16;
use rayon::prelude::*;

use super::Columns;
use super::epilogue::{Epilogue, Output};
use crate::Result;
use crate::backend::cpu::memory::Block;
use crate::backend::cpu::simd::{Isa, dispatch};
use crate::backend::cpu::tile::{
    Element, Inputs, Operand, Pair, Prefetch, accumulate, even_runs, with_element, with_rows,
};
use crate::backend::cpu::{Cpu, vector};
use crate::backend::{Dtype, HostMatrix, Rows, Tensor};

/// Activations that a task reads over and over should stay in the second-level cache.
const ROW_BLOCK_BYTES: usize = 256 << 10;
/// How far ahead weights that are read once are fetched. A large model's next panels would not fit in that cache.
const FETCH_AHEAD_BYTES: usize = 4 << 10;

/// Weights in the panels of [`crate::backend::cpu::tile`], padded with zeros to an even number of panels.
pub(super) struct FloatPanels {
    panels: Block,
    dtype: Dtype,
    layout: PanelLayout,
}

/// Where weights stand in a panel.
#[derive(Clone, Copy)]
struct PanelLayout {
    lanes: usize,
    inputs: usize,
    /// Whether its operands are [`Pair`]s, the last padded with a zero.
    paired: bool,
}

impl PanelLayout {
    /// Returns the number of lines in a panel.
    #[inline(always)]
    fn line_count(self) -> usize {
        if self.paired { self.inputs.div_ceil(2) } else { self.inputs }
    }

    fn panel_len(self) -> usize {
        (2 * self.lanes * self.line_count()) << usize::from(self.paired)
    }

    /// Returns the offsets of a column's weights, input by input.
    fn offsets<E: Element>(self, column: usize) -> impl Iterator<Item = usize> {
        let (first, odd) = if self.paired { (2 * column, 1) } else { (E::offset(column, self.lanes), 0) };
        (0..self.inputs).map(move |input| first + (input & !odd) * 2 * self.lanes + (input & odd))
    }
}

impl FloatPanels {
    pub fn pack(cpu: &Cpu, dtype: Dtype, columns: Columns) -> Result<Self> {
        let lanes = columns.epilogue.lanes;
        let layout = PanelLayout { lanes, inputs: columns.inputs(), paired: cpu.dots && dtype == Dtype::Bf16 };
        let count = columns.epilogue.panels().next_multiple_of(2);
        let mut panels = cpu.allocate(count * layout.panel_len() * dtype.size())?;
        with_element!(dtype, |E| {
            panels.as_mut_slice::<E>().par_chunks_exact_mut(layout.panel_len()).enumerate().for_each(
                |(index, panel)| {
                    for column in 0..2 * lanes {
                        let Some(weights) = columns.weights(index * 2 * lanes + column) else { continue };
                        for (place, value) in layout.offsets::<E>(column).zip(bytemuck::cast_slice(weights)) {
                            panel[place] = *value;
                        }
                    }
                },
            );
        });
        Ok(Self { panels, dtype, layout })
    }

    pub fn select(&self, columns: &[u32]) -> HostMatrix {
        let (layout, line, len) = (self.layout, 2 * self.layout.lanes, self.layout.panel_len());
        let mut chosen = HostMatrix::zeros(self.dtype, columns.len(), layout.inputs);
        with_element!(self.dtype, |E| {
            let rows = bytemuck::cast_slice_mut::<_, E>(chosen.bytes_mut()).chunks_exact_mut(layout.inputs);
            for (row, column) in rows.zip(columns.iter().map(|&column| column as usize)) {
                let panel = &self.panels.as_slice::<E>()[column / line * len..][..len];
                row.iter_mut().zip(layout.offsets::<E>(column % line)).for_each(|(to, place)| *to = panel[place]);
            }
        });
        chosen
    }

    pub fn multiply(&self, cpu: &Cpu, x: Rows<Cpu>, epilogue: &Epilogue, output: Output) -> Result<()> {
        let (lanes, tile_rows) = cpu.level.shape();
        assert!(x.cols() == self.layout.inputs && lanes == self.layout.lanes);
        assert!(!self.layout.paired || cpu.level.has_dots());
        let rounded = self.layout.paired.then(|| round_to_pairs(cpu, x)).transpose()?;
        let x = rounded.as_ref().map_or(x, Tensor::view);
        // Tiles of one or two rows take panels in pairs. Single panels divide more evenly between threads.
        let unit = if x.rows() <= 2 { 2 } else { 1 };
        let units = epilogue.panels().div_ceil(unit);
        let block_rows = (ROW_BLOCK_BYTES / (4 * x.cols() * tile_rows)).max(4) * tile_rows;
        let blocks = x.rows().div_ceil(block_rows);
        let groups = units.min(32 * cpu.pool.threads());
        let product = Product { weights: self, x, epilogue, output };
        cpu.pool.run(blocks * groups, &|task| {
            let (block, group) = (task / groups, task % groups);
            let rows = even_runs(x.rows(), block_rows).nth(block).expect("a block for each task");
            let panels = units * group / groups * unit..units * (group + 1) / groups * unit;
            if self.layout.paired {
                dispatch!(cpu.level, |s| product.run::<_, Pair>(s, rows, panels));
            } else {
                with_element!(self.dtype, |E| dispatch!(cpu.level, |s| product.run::<_, E>(s, rows, panels)));
            }
        });
        Ok(())
    }
}

/// Converts rows of f32 to [`Pair`]s.
fn round_to_pairs(cpu: &Cpu, x: Rows<Cpu>) -> Result<Tensor<Cpu>> {
    let (mut pairs, width) = (Tensor::default(), x.cols().div_ceil(2));
    pairs.reshape(cpu, x.rows(), width)?;
    cpu.pool.rows(&mut pairs.data, width, x.rows() * width, |row, to| {
        let (to, from): (&mut [bf16], &[f32]) = (bytemuck::cast_slice_mut(to), bytemuck::cast_slice(x.bytes(row)));
        vector::vectorized(
            cpu.level,
            #[inline(always)]
            || to.iter_mut().zip(from).for_each(|(to, &value)| *to = bf16::from_f32(value)),
        );
    });
    Ok(pairs)
}

/// A product whose shapes `multiply` has checked. Tasks cover distinct rows or distinct panels.
struct Product<'a> {
    weights: &'a FloatPanels,
    x: Rows<'a, Cpu>,
    epilogue: &'a Epilogue,
    output: Output<'a>,
}

impl Product<'_> {
    #[inline(always)]
    fn run<S: Isa, E: Operand>(&self, s: S, (first, rows): (usize, usize), panels: std::ops::Range<usize>) {
        // One or two rows need a second panel to keep the multipliers busy.
        match self.x.rows() {
            1 => {
                for panel in panels.step_by(2) {
                    self.tile::<S, E, 1, 2>(s, first, panel, (0, 1));
                }
            }
            2 => {
                for panel in panels.step_by(2) {
                    self.tile::<S, E, 2, 2>(s, first, panel, (0, 1));
                }
            }
            _ => {
                let tiles = even_runs(rows, S::TILE_ROWS).len();
                for panel in panels {
                    for (pass, (start, len)) in even_runs(rows, S::TILE_ROWS).enumerate() {
                        with_rows!(len, S, |ROWS| self.tile::<S, E, ROWS, 1>(s, first + start, panel, (pass, tiles)));
                    }
                }
            }
        }
    }

    /// Runs one of `passes` over the same panels. Where there are several, each fetches its share of the panel that
    /// comes next, so that memory is busy throughout.
    #[inline(always)]
    fn tile<S: Isa, E: Operand, const ROWS: usize, const PANELS: usize>(
        &self,
        s: S,
        row: usize,
        panel: usize,
        (pass, passes): (usize, usize),
    ) {
        let (line_count, line) = (self.weights.layout.line_count(), 2 * S::F32_LANES);
        let panels = &self.weights.panels.as_slice::<E>()[panel * line_count * line..][..PANELS * line_count * line];
        let step = (2 * line * size_of::<E>()).div_ceil(passes);
        let distance = match passes {
            1 => FETCH_AHEAD_BYTES / PANELS,
            _ => size_of_val(panels) + pass * step * (line_count / 2),
        };
        let start = panels.as_ptr().cast::<u8>().wrapping_add(distance);
        let x = self.x.slice(row..row + ROWS);
        let x = Inputs { start: x.address(0).cast(), stride: x.stride() };
        let zeros = [[[s.splat_f32s(0.0); 2]; PANELS]; ROWS];
        // SAFETY: both operands were just sliced to the tile's extent, and `multiply` has checked for dot products.
        let sums = unsafe {
            accumulate::<S, E, ROWS, PANELS>(s, zeros, x, panels.as_ptr(), line_count, Prefetch { start, step })
        };
        for (index, &sums) in sums.as_flattened().iter().enumerate() {
            // SAFETY: no other task has this row and panel.
            unsafe { self.epilogue.apply(s, sums, row + index / PANELS, panel + index % PANELS, self.output) };
        }
    }
}
