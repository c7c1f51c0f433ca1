//! The arguments of the operations that carry a state from one row of a sequence to the next.
//!
//! A store holds a number of **slots**, each with room for one sequence's state in every layer. An operation reads each
//! sequence's state from one slot and writes it to another, so the rows of a pass that fails change nothing.

use bytemuck::{Pod, Zeroable};

use super::Backend;

/// Stands for the state before a text's first token, which is all zeros.
pub const NO_STATE: u32 = u32::MAX;

/// One sequence's rows, and the slots that its state moves between.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct StateSequence {
    pub first_row: u32,
    pub rows: u32,
    /// The state is written as it is after this many rows. The rest get outputs, and leave no trace.
    pub settled_rows: u32,
    /// The slot to read, or [`NO_STATE`].
    pub from: u32,
    /// The slot to write. It may be `from`, and no other sequence may read or write it.
    pub to: u32,
}

/// Where an operation finds its states.
pub struct StateArgs<'a, B: Backend> {
    pub sequences: &'a B::Buffer<StateSequence>,
    /// Where its own state starts within a slot, in floats.
    pub offset: usize,
}

/// What stands around a convolution.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ConvolutionKind {
    /// Each row is `[input gate; output gate; x]`, and the result is `output gate ⊙ convolution(input gate ⊙ x)`.
    Gated,
    /// The result is `silu(convolution(x))`.
    Silu,
}

/// A causal convolution along the text, of each channel by itself. Its state is its last `taps − 1` inputs.
#[derive(Clone, Copy, Debug)]
pub struct ConvolutionShape {
    pub kind: ConvolutionKind,
    pub channels: usize,
    pub taps: usize,
}

impl ConvolutionShape {
    /// Returns the number of floats in its state.
    pub fn state_len(&self) -> usize {
        (self.taps - 1) * self.channels
    }
}

/// A convolution's weights.
pub struct Convolution<B: Backend> {
    pub shape: ConvolutionShape,
    /// They are [taps, channels], with the oldest input's first.
    pub weights: B::Buffer<f32>,
    pub bias: B::Buffer<f32>,
}

/// The heads of a gated delta rule. Each value head has a state `S` of [key_dim, value_dim], and for each row computes
///
/// ```text
/// S ← decay · S
/// S ← S + k ⊗ (v − kᵀS) · σ(b)
/// output = norm(qᵀS / √key_dim) ⊙ silu(z)
/// ```
///
/// where `q` and `k` are scaled to length 1, and `decay = exp(rate · softplus(a + bias))`.
#[derive(Clone, Copy, Debug)]
pub struct DeltaShape {
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    /// Whether the value heads take the key heads in turn. Otherwise neighbouring value heads share a key head.
    pub is_tiled: bool,
}

impl DeltaShape {
    /// A state's rows are padded to a multiple of this, so that they are whole vectors on any processor.
    pub(super) const STATE_COLUMNS: usize = 64;
    /// This is added to the squared lengths of queries and keys.
    pub(super) const LENGTH_EPS: f32 = 1e-6;

    /// Returns the width of a row of `[queries; keys; values]`.
    pub fn qkv_width(&self) -> usize {
        2 * self.key_heads * self.key_dim + self.value_width()
    }

    pub fn value_width(&self) -> usize {
        self.value_heads * self.value_dim
    }

    /// Returns the number of floats in its state.
    pub fn state_len(&self) -> usize {
        self.value_heads * self.head_state_len()
    }

    pub(super) fn head_state_len(&self) -> usize {
        self.key_dim * self.value_dim.next_multiple_of(Self::STATE_COLUMNS)
    }
}

/// A gated delta rule's weights.
pub struct DeltaRule<B: Backend> {
    pub shape: DeltaShape,
    /// Each value head's `rate`, which is negative, and its `bias`.
    pub decay_rates: B::Buffer<f32>,
    pub decay_biases: B::Buffer<f32>,
    /// The weights of the RMS norm on each head's output.
    pub norm: B::Buffer<f32>,
    pub eps: f32,
}
