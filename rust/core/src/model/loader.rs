//! Moves a checkpoint's tensors to a device.

use crate::Result;
use crate::backend::{Activation, Backend, HostMatrix};
use crate::checkpoint::Weights;

/// A checkpoint's tensors, and the device that they go to. The names that it takes leave out `.weight` and `.bias`.
pub struct Loader<'a, B: Backend> {
    pub backend: &'a B,
    pub weights: Weights,
}

/// A linear layer that is still on the host.
pub(super) struct Projection {
    weight: HostMatrix,
    bias: Option<Vec<f32>>,
}

impl Projection {
    /// Joins several projections of the same input into one, whose output is theirs side by side.
    pub fn fuse(parts: &[&Self]) -> Self {
        let weight = HostMatrix::stack(&parts.iter().map(|part| &part.weight).collect::<Vec<_>>());
        let biases: Option<Vec<_>> = parts.iter().map(|part| part.bias.as_deref()).collect();
        Self { weight, bias: biases.map(|biases| biases.concat()) }
    }

    pub fn pack<B: Backend>(self, backend: &B, activation: Activation) -> Result<B::Matrix> {
        backend.pack(&self.weight, self.bias.as_deref(), activation)
    }
}

impl<B: Backend> Loader<'_, B> {
    /// Loads the weights of an RMS norm.
    pub fn norm(&mut self, name: &str, len: usize) -> Result<B::Buffer<f32>> {
        self.backend.buffer(&self.weights.vector(&format!("{name}.weight"), len)?)
    }

    /// Loads a linear layer whose weights have the shape [outputs, inputs].
    pub fn linear(&mut self, name: &str, shape: [usize; 2], bias: bool, activation: Activation) -> Result<B::Matrix> {
        self.projection(name, shape, bias)?.pack(self.backend, activation)
    }

    /// Reads a linear layer, and leaves it on the host so that it can be fused with others.
    pub(super) fn projection(&mut self, name: &str, [outputs, inputs]: [usize; 2], bias: bool) -> Result<Projection> {
        Ok(Projection {
            weight: self.weights.matrix(&format!("{name}.weight"), outputs, inputs)?,
            bias: bias.then(|| self.weights.vector(&format!("{name}.bias"), outputs)).transpose()?,
        })
    }
}
