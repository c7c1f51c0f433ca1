//! Moves a checkpoint's tensors to a device, and quantises them on the way if asked to.

use crate::Result;
use crate::backend::{Activation, Backend, Encoding, HostMatrix, Quantization};
use crate::checkpoint::Weights;

/// A checkpoint's tensors, and the device that they go to. The names that it takes leave out `.weight` and `.bias`.
pub struct Loader<'a, B: Backend> {
    pub backend: &'a B,
    pub weights: Weights,
    /// Matrices of floats are rounded to this type as they are read, if their rows are whole blocks of it.
    pub quantization: Option<Quantization>,
    /// How many weights have been read in each encoding.
    pub(super) counts: Vec<WeightCount>,
}

/// The number of a model's weights that have one encoding. Only the large matrices count.
#[derive(Clone, Copy)]
pub struct WeightCount {
    pub encoding: Encoding,
    pub count: usize,
}

/// A linear layer that is still on the host.
#[derive(Clone)]
pub(super) struct Projection {
    weight: HostMatrix,
    bias: Option<Vec<f32>>,
}

impl Projection {
    /// Returns a projection of `rows` outputs, whose output `index` is this one's output `source(index)`.
    pub fn select_rows(&self, rows: usize, source: impl Fn(usize) -> usize) -> Self {
        let bias = self.bias.as_ref().map(|bias| (0..rows).map(|row| bias[source(row)]).collect());
        Self { weight: self.weight.select_rows(rows, source), bias }
    }

    /// Packs several projections of the same input as one, whose output is theirs side by side.
    pub fn fuse<B: Backend>(backend: &B, parts: &[&Self], activation: Activation) -> Result<B::Matrix> {
        let weights: Vec<_> = parts.iter().map(|part| &part.weight).collect();
        let biases: Option<Vec<_>> = parts.iter().map(|part| part.bias.as_deref()).collect();
        backend.pack(&weights, biases.map(|biases| biases.concat()).as_deref(), activation)
    }
}

impl<'a, B: Backend> Loader<'a, B> {
    pub fn new(backend: &'a B, weights: Weights, quantization: Option<Quantization>) -> Self {
        Self { backend, weights, quantization, counts: Vec::new() }
    }

    /// Loads the weights of an RMS norm.
    pub fn norm(&mut self, name: &str, len: usize) -> Result<B::Buffer<f32>> {
        self.backend.buffer(&self.weights.vector(&format!("{name}.weight"), len)?)
    }

    /// Loads a linear layer whose weights have the shape [outputs, inputs].
    pub fn linear(&mut self, name: &str, shape: [usize; 2], bias: bool, activation: Activation) -> Result<B::Matrix> {
        Projection::fuse(self.backend, &[&self.projection(name, shape, bias)?], activation)
    }

    /// Reads a linear layer, and leaves it on the host so that it can be fused with others.
    pub(super) fn projection(&mut self, name: &str, shape: [usize; 2], bias: bool) -> Result<Projection> {
        Ok(Projection {
            weight: self.matrix(name, shape, self.quantization)?,
            bias: bias.then(|| self.weights.vector(&format!("{name}.bias"), shape[0])).transpose()?,
        })
    }

    /// Reads a small projection whose errors would weigh heavily, such as a router, and so does not round it.
    pub(super) fn exact_projection(&mut self, name: &str, [rows, cols]: [usize; 2]) -> Result<Projection> {
        Ok(Projection { weight: self.weights.matrix(&format!("{name}.weight"), rows, cols)?, bias: None })
    }

    /// Reads an embedding or a head. Errors in a head go straight into the logits, so neither has fewer than 8 bits.
    pub(super) fn table(&mut self, name: &str, shape: [usize; 2]) -> Result<HostMatrix> {
        self.matrix(name, shape, self.quantization.map(|_| Quantization::Q8_0))
    }

    /// Reads a matrix, and rounds it to `quantization` where that can be done.
    fn matrix(
        &mut self,
        name: &str,
        [rows, cols]: [usize; 2],
        quantization: Option<Quantization>,
    ) -> Result<HostMatrix> {
        let matrix = self.weights.matrix(&format!("{name}.weight"), rows, cols)?.quantize(quantization);
        match self.counts.iter_mut().find(|counted| counted.encoding == matrix.encoding) {
            Some(counted) => counted.count += rows * cols,
            None => self.counts.push(WeightCount { encoding: matrix.encoding, count: rows * cols }),
        }
        Ok(matrix)
    }
}
