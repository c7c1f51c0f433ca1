//! Packed weights, and products with them.

use half::bf16;

use super::memory::Block;
use super::pool::Disjoint;
use super::simd::{Isa, dispatch, lanes};
use super::tile::{Element, Inputs, Operand, Pair, Prefetch, accumulate, even_runs, with_element, with_rows};
use super::{Cpu, vector};
use crate::Result;
use crate::backend::{Activation, Dtype, HostMatrix, Rows, Tensor};

/// Activations that a task reads over and over should stay in the second-level cache.
const ROW_BLOCK_BYTES: usize = 256 << 10;
/// How far ahead weights that are read once are fetched. A large model's next panels would not fit in that cache.
const FETCH_AHEAD_BYTES: usize = 4 << 10;

/// Weights in panels (see [`super::tile`]), padded with zeros to an even number of panels. In a gated
/// matrix a panel's first vector is the gate and its second the value, for the same outputs.
pub struct Matrix {
    panels: Block,
    /// The biases, in the order of the panels' columns.
    bias: Option<Vec<f32>>,
    dtype: Dtype,
    activation: Activation,
    layout: PanelLayout,
    pub(super) outputs: usize,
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

impl Matrix {
    pub(super) fn pack(cpu: &Cpu, weights: &HostMatrix, bias: Option<&[f32]>, activation: Activation) -> Result<Self> {
        let (lanes, inputs) = (cpu.level.shape().0, weights.cols);
        let layout = PanelLayout { lanes, inputs, paired: cpu.dots && weights.dtype == Dtype::Bf16 };
        let line = 2 * lanes;
        let outputs = if activation.is_gated() { weights.rows / 2 } else { weights.rows };
        let columns = (if activation.is_gated() { 2 * outputs } else { outputs }).next_multiple_of(2 * line);
        let source = |column: usize| {
            let (output, half) = match activation.is_gated() {
                true => (column / line * lanes + column % lanes, column % line / lanes),
                false => (column, 0),
            };
            (output < outputs).then_some(half * outputs + output)
        };
        let mut panels = cpu.allocate(columns / line * layout.panel_len() * weights.dtype.size())?;
        with_element!(weights.dtype, |E| {
            let values: &[E] = bytemuck::cast_slice(weights.bytes());
            cpu.pool.rows(panels.as_mut_slice::<E>(), layout.panel_len(), values.len(), |index, panel| {
                for column in 0..line {
                    let Some(row) = source(index * line + column) else { continue };
                    for (place, value) in layout.offsets::<E>(column).zip(&values[row * inputs..]) {
                        panel[place] = *value;
                    }
                }
            });
        });
        let bias = bias.map(|bias| (0..columns).map(|column| source(column).map_or(0.0, |row| bias[row])).collect());
        Ok(Self { panels, bias, dtype: weights.dtype, activation, layout, outputs })
    }

    pub(super) fn inputs(&self) -> usize {
        self.layout.inputs
    }

    fn row<E: Element>(&self, row: u32) -> impl Iterator<Item = E> {
        let (row, line, len) = (row as usize, 2 * self.layout.lanes, self.layout.panel_len());
        assert!(row < self.outputs && !self.activation.is_gated());
        let panel = &self.panels.as_slice::<E>()[row / line * len..][..len];
        self.layout.offsets::<E>(row % line).map(|place| panel[place])
    }

    pub(super) fn read_row(&self, row: u32, scale: f32, out: &mut [f32]) {
        with_element!(self.dtype, |E| {
            out.iter_mut().zip(self.row::<E>(row)).for_each(|(to, value)| *to = scale * value.widen());
        });
    }

    pub(super) fn select(&self, rows: &[u32]) -> HostMatrix {
        let mut chosen = HostMatrix::zeros(self.dtype, rows.len(), self.inputs());
        with_element!(self.dtype, |E| {
            for (to, &row) in bytemuck::cast_slice_mut::<_, E>(chosen.bytes_mut()).chunks_mut(self.inputs()).zip(rows) {
                to.iter_mut().zip(self.row::<E>(row)).for_each(|(to, value)| *to = value);
            }
        });
        chosen
    }

    /// Writes or adds the product to the leading columns of `out`, whose rows are `stride` long.
    pub(super) fn multiply(&self, cpu: &Cpu, x: Rows<Cpu>, out: &mut [f32], stride: usize, add: bool) -> Result<()> {
        let (lanes, tile_rows) = cpu.level.shape();
        assert!(x.dtype() == Dtype::F32 && x.cols() == self.inputs() && lanes == self.layout.lanes);
        assert!(!self.layout.paired || cpu.level.has_dots());
        assert!(self.outputs <= stride && out.len() == x.rows() * stride);
        let rounded = self.layout.paired.then(|| round_to_pairs(cpu, x)).transpose()?;
        let x = rounded.as_ref().map_or(x, Tensor::view);
        // Tiles of one or two rows take panels in pairs. Single panels divide more evenly between threads.
        let unit = if x.rows() <= 2 { 2 } else { 1 };
        let units = self.outputs.div_ceil(unit * self.panel_outputs());
        let block_rows = (ROW_BLOCK_BYTES / (4 * x.cols() * tile_rows)).max(4) * tile_rows;
        let blocks = x.rows().div_ceil(block_rows);
        let groups = units.min(32 * cpu.pool.threads());
        let product = Product { matrix: self, x, out: Disjoint::new(out), stride, add };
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

    #[inline(always)]
    fn panel_outputs(&self) -> usize {
        if self.activation.is_gated() { self.layout.lanes } else { 2 * self.layout.lanes }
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
    matrix: &'a Matrix,
    x: Rows<'a, Cpu>,
    out: Disjoint<'a, f32>,
    stride: usize,
    add: bool,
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
        let (line_count, line) = (self.matrix.layout.line_count(), 2 * S::F32_LANES);
        let panels = &self.matrix.panels.as_slice::<E>()[panel * line_count * line..][..PANELS * line_count * line];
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
        self.apply_epilogue(s, sums.as_flattened(), row, panel, PANELS);
    }

    #[inline(always)]
    fn apply_epilogue<S: Isa>(&self, s: S, sums: &[[S::f32s; 2]], row: usize, first_panel: usize, panels: usize) {
        let Matrix { bias, activation, .. } = self.matrix;
        for (index, &[mut a, mut b]) in sums.iter().enumerate() {
            let (row, panel) = (row + index / panels, first_panel + index % panels);
            if let Some(bias) = bias {
                let bias = S::as_simd_f32s(bias).0;
                (a, b) = (s.add_f32s(a, bias[2 * panel]), s.add_f32s(b, bias[2 * panel + 1]));
            }
            let column = panel * self.matrix.panel_outputs();
            if activation.is_gated() {
                self.emit(s, row, column, s.mul_f32s(activate(s, *activation, a), b));
            } else {
                self.emit(s, row, column, activate(s, *activation, a));
                self.emit(s, row, column + S::F32_LANES, activate(s, *activation, b));
            }
        }
    }

    #[inline(always)]
    fn emit<S: Isa>(&self, s: S, row: usize, column: usize, value: S::f32s) {
        let len = self.matrix.outputs.saturating_sub(column).min(S::F32_LANES);
        if len == 0 {
            return;
        }
        // SAFETY: no other task has this row and panel.
        let out = unsafe { self.out.slice(row * self.stride + column, len) };
        match S::as_mut_simd_f32s(out) {
            ([whole], _) => *whole = if self.add { s.add_f32s(*whole, value) } else { value },
            (_, part) => {
                for (to, &value) in part.iter_mut().zip(lanes::<S>(&value)) {
                    *to = if self.add { *to + value } else { value };
                }
            }
        }
    }
}

#[inline(always)]
fn activate<S: Isa>(s: S, activation: Activation, x: S::f32s) -> S::f32s {
    match activation {
        Activation::Plain => x,
        Activation::Silu | Activation::GatedSilu => s.times_sigmoid(x, x),
        // Both of these use tanh(y) = 2σ(2y) − 1.
        Activation::GatedGelu => {
            let cubic = s.madd(s.mul_f32s(x, x), s.mul_f32s(x, s.splat_f32s(0.044_715)), x);
            s.times_sigmoid(x, s.mul_f32s(cubic, s.splat_f32s(2.0 * (2.0 / std::f32::consts::PI).sqrt())))
        }
        Activation::Softcap(cap) => {
            let raised = s.times_sigmoid(s.splat_f32s(2.0 * cap), s.mul_f32s(x, s.splat_f32s(2.0 / cap)));
            s.sub_f32s(raised, s.splat_f32s(cap))
        }
    }
}
