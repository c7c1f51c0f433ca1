//! Packed weights, and products with them.
//!
//! A matrix is stored in panels, each of which holds two vectors' worth of columns: a column is one row of the weights,
//! and so one of the sums that a product computes. `float.rs` and `quantized/` pack the panels and compute the sums.
//! `epilogue.rs` turns sums into outputs for both.

mod epilogue;
mod float;
mod quantized;

use self::epilogue::{Epilogue, Output};
use self::float::FloatPanels;
use self::quantized::QuantizedPanels;
pub use self::quantized::has_kernel;
use super::Cpu;
use super::pool::Disjoint;
use super::simd::{Isa, dispatch};
use crate::Result;
use crate::backend::{Activation, Dtype, Encoding, HostMatrix, Rows, Tensor};

/// A linear layer's weights. Fused projections that differ in their encodings are kept as separate parts.
pub struct Matrix {
    parts: Vec<Part>,
    /// A gated activation whose gate and value are in different parts. It is applied once all the parts have run.
    late_gate: Option<Epilogue>,
    pub(super) inputs: usize,
    pub(super) outputs: usize,
}

/// Weights of one encoding.
struct Part {
    panels: Panels,
    epilogue: Epilogue,
}

enum Panels {
    Float(FloatPanels),
    Quantized(QuantizedPanels),
}

/// Matrices of one encoding that lie one above the other, as the columns of panels.
#[derive(Clone, Copy)]
struct Columns<'a> {
    matrices: &'a [&'a HostMatrix],
    epilogue: &'a Epilogue,
}

impl<'a> Columns<'a> {
    fn inputs(self) -> usize {
        self.matrices[0].cols
    }

    /// Returns a column's weights, or `None` if the column is only padding.
    fn weights(self, column: usize) -> Option<&'a [u8]> {
        let mut row = self.epilogue.weight_row(column)?;
        for matrix in self.matrices {
            if row < matrix.rows {
                return Some(matrix.row(row));
            }
            row -= matrix.rows;
        }
        unreachable!("the epilogue was made for these rows")
    }
}

impl Matrix {
    pub(super) fn pack(
        cpu: &Cpu,
        matrices: &[&HostMatrix],
        mut bias: Option<&[f32]>,
        activation: Activation,
    ) -> Result<Self> {
        let runs: Vec<_> = matrices.chunk_by(|a, b| a.encoding == b.encoding).collect();
        let late_gate = (activation.is_gated() && runs.len() > 1)
            .then(|| Epilogue::new(cpu.level.shape().0, count_rows(matrices), None, activation));
        let activation = if late_gate.is_some() { Activation::Plain } else { activation };
        let mut parts = Vec::new();
        for run in runs {
            let own_bias = bias.as_mut().and_then(|rest| rest.split_off(..count_rows(run)));
            parts.push(Part::pack(cpu, run, own_bias, activation)?);
        }
        let sums = parts.iter().map(|part| part.epilogue.outputs).sum();
        let outputs = late_gate.as_ref().map_or(sums, |gate| gate.outputs);
        Ok(Self { parts, late_gate, inputs: matrices[0].cols, outputs })
    }

    /// Copies rows out of a matrix that was packed from one part with no gate, such as an embedding.
    pub(super) fn select(&self, rows: &[u32]) -> HostMatrix {
        let [Part { panels, epilogue }] = &self.parts[..] else { panic!("a table has one part") };
        assert!(!epilogue.activation.is_gated() && rows.iter().all(|&row| (row as usize) < self.outputs));
        match panels {
            Panels::Float(panels) => panels.select(rows),
            Panels::Quantized(panels) => panels.select(rows),
        }
    }

    /// Writes one such row as f32, times `scale`.
    pub(super) fn read_row(&self, row: u32, scale: f32, out: &mut [f32]) {
        let stored = self.select(&[row]);
        stored.encoding.decode(stored.bytes(), out);
        out.iter_mut().for_each(|value| *value *= scale);
    }

    /// Writes or adds the product to the leading columns of `out`, whose rows are `stride` long.
    pub(super) fn multiply(&self, cpu: &Cpu, x: Rows<Cpu>, out: &mut [f32], stride: usize, add: bool) -> Result<()> {
        assert!(x.dtype() == Dtype::F32 && x.cols() == self.inputs);
        assert!(self.outputs <= stride && out.len() == x.rows() * stride);
        let output = Output { values: &Disjoint::new(out), stride, first_column: 0, add };
        let Some(gate) = &self.late_gate else { return self.multiply_parts(cpu, x, output) };
        let (mut sums, width) = (Tensor::default(), 2 * self.outputs);
        sums.reshape(cpu, x.rows(), width)?;
        let values = &Disjoint::new(&mut sums.data);
        self.multiply_parts(cpu, x, Output { values, stride: width, first_column: 0, add: false })?;
        cpu.pool.run(x.rows(), &|row| {
            dispatch!(cpu.level, |s| apply_gate(s, gate, &sums.data[row * width..][..width], row, output));
        });
        Ok(())
    }

    fn multiply_parts(&self, cpu: &Cpu, x: Rows<Cpu>, mut output: Output) -> Result<()> {
        for Part { panels, epilogue } in &self.parts {
            match panels {
                Panels::Float(panels) => panels.multiply(cpu, x, epilogue, output)?,
                Panels::Quantized(panels) => panels.multiply(cpu, x, epilogue, output)?,
            }
            output.first_column += epilogue.outputs;
        }
        Ok(())
    }
}

impl Part {
    fn pack(cpu: &Cpu, matrices: &[&HostMatrix], bias: Option<&[f32]>, activation: Activation) -> Result<Self> {
        let new_epilogue = |lanes| Epilogue::new(lanes, count_rows(matrices), bias, activation);
        match matrices[0].encoding {
            Encoding::Float(dtype) => {
                let epilogue = new_epilogue(cpu.level.shape().0);
                let panels = FloatPanels::pack(cpu, dtype, Columns { matrices, epilogue: &epilogue })?;
                Ok(Self { panels: Panels::Float(panels), epilogue })
            }
            Encoding::Quantized(quantization) if has_kernel(quantization) => {
                let epilogue = new_epilogue(quantized::lanes(cpu.level));
                let panels = QuantizedPanels::pack(cpu, quantization, Columns { matrices, epilogue: &epilogue })?;
                Ok(Self { panels: Panels::Quantized(panels), epilogue })
            }
            // The scales of every quantised type are f16, so f16 has the range of its weights.
            Encoding::Quantized(_) => Self::pack(cpu, &[&HostMatrix::stack(matrices, Dtype::F16)], bias, activation),
        }
    }
}

fn count_rows(matrices: &[&HostMatrix]) -> usize {
    matrices.iter().map(|matrix| matrix.rows).sum()
}

/// Applies a gated activation to one row of sums, which holds the gates and then the values.
#[inline(always)]
fn apply_gate<S: Isa>(s: S, gate: &Epilogue, sums: &[f32], row: usize, output: Output) {
    let (gates, values) = sums.split_at(gate.outputs);
    for (panel, (gates, values)) in gates.chunks(S::F32_LANES).zip(values.chunks(S::F32_LANES)).enumerate() {
        // SAFETY: each row belongs to one task.
        unsafe { gate.apply(s, [s.partial_load_f32s(gates), s.partial_load_f32s(values)], row, panel, output) };
    }
}
