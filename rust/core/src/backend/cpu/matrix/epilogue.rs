//! What happens to a product's sums: the bias, the activation, and the write to the output.

use crate::backend::Activation;
use crate::backend::cpu::pool::Disjoint;
use crate::backend::cpu::simd::{Isa, lanes};

/// Where a product goes.
#[derive(Clone, Copy)]
pub(super) struct Output<'a> {
    pub values: &'a Disjoint<'a, f32>,
    /// The length of a row of `values`.
    pub stride: usize,
    pub first_column: usize,
    /// Whether to add to what is there.
    pub add: bool,
}

/// Says which weights each column of a matrix's panels holds, and turns the columns' sums into outputs.
///
/// With a gated activation, a panel's first vector is the gate and its second the value, for the same outputs.
pub(super) struct Epilogue {
    /// The number of columns in a vector, which is half of a panel.
    pub lanes: usize,
    pub outputs: usize,
    pub activation: Activation,
    /// The biases, in the order of the columns.
    bias: Option<Vec<f32>>,
}

impl Epilogue {
    /// Describes weights of `rows` rows. With a gated activation, the first half of them are the gates.
    pub fn new(lanes: usize, rows: usize, bias: Option<&[f32]>, activation: Activation) -> Self {
        let outputs = if activation.is_gated() { rows / 2 } else { rows };
        let bare = Self { lanes, outputs, activation, bias: None };
        // A kernel may take panels in pairs.
        let columns = 0..bare.panels().next_multiple_of(2) * 2 * lanes;
        let bias =
            bias.map(|bias| columns.map(|column| bare.weight_row(column).map_or(0.0, |row| bias[row])).collect());
        Self { bias, ..bare }
    }

    /// Returns the number of panels that hold any weights.
    pub fn panels(&self) -> usize {
        self.outputs.div_ceil(self.panel_outputs())
    }

    /// Returns the row of the weights that a column holds, or `None` if the column is only padding.
    pub fn weight_row(&self, column: usize) -> Option<usize> {
        let (panel, half, lane) = (column / (2 * self.lanes), column / self.lanes % 2, column % self.lanes);
        let (output, first_row) = match self.activation.is_gated() {
            true => (panel * self.lanes + lane, half * self.outputs),
            false => (column, 0),
        };
        (output < self.outputs).then_some(first_row + output)
    }

    /// Writes the outputs that one panel's sums give for one row.
    ///
    /// # Safety
    /// No other task has this row and panel.
    #[inline(always)]
    pub unsafe fn apply<S: Isa>(&self, s: S, sums: [S::f32s; 2], row: usize, panel: usize, output: Output) {
        let ([mut a, mut b], activation) = (sums, self.activation);
        if let Some(bias) = &self.bias {
            let bias = S::as_simd_f32s(bias).0;
            (a, b) = (s.add_f32s(a, bias[2 * panel]), s.add_f32s(b, bias[2 * panel + 1]));
        }
        let column = panel * self.panel_outputs();
        // SAFETY: these columns are the panel's, for which the caller vouches.
        unsafe {
            if activation.is_gated() {
                self.write(s, s.mul_f32s(activate(s, activation, a), b), row, column, output);
            } else {
                self.write(s, activate(s, activation, a), row, column, output);
                self.write(s, activate(s, activation, b), row, column + S::F32_LANES, output);
            }
        }
    }

    #[inline(always)]
    fn panel_outputs(&self) -> usize {
        if self.activation.is_gated() { self.lanes } else { 2 * self.lanes }
    }

    /// # Safety
    /// No other task writes the vector that starts at this row and column.
    #[inline(always)]
    unsafe fn write<S: Isa>(&self, s: S, value: S::f32s, row: usize, column: usize, output: Output) {
        let len = self.outputs.saturating_sub(column).min(S::F32_LANES);
        if len == 0 {
            return;
        }
        // SAFETY: the caller vouches for the place.
        let out = unsafe { output.values.slice(row * output.stride + output.first_column + column, len) };
        match S::as_mut_simd_f32s(out) {
            ([whole], _) => *whole = if output.add { s.add_f32s(*whole, value) } else { value },
            (_, part) => {
                for (to, &value) in part.iter_mut().zip(lanes::<S>(&value)) {
                    *to = if output.add { *to + value } else { value };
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
        Activation::GatedGelu => s.gelu(x),
        // This uses tanh(y) = 2σ(2y) − 1.
        Activation::Softcap(cap) => {
            let raised = s.times_sigmoid(s.splat_f32s(2.0 * cap), s.mul_f32s(x, s.splat_f32s(2.0 / cap)));
            s.sub_f32s(raised, s.splat_f32s(cap))
        }
    }
}
