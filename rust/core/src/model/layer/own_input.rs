//! A third branch, by which a layer of Gemma 4 takes in its own part of [`crate::model::Pass`]'s `layer_inputs`.

use std::ops::Range;

use super::residual::Residual;
use crate::Result;
use crate::backend::{Activation, Backend, GateFunction};
use crate::checkpoint::ModelSpec;
use crate::model::{Loader, Pass};

pub(super) struct OwnInput<B: Backend> {
    columns: Range<usize>,
    gate: B::Matrix,
    out: B::Matrix,
    pub residual: Residual<B>,
}

impl<B: Backend> OwnInput<B> {
    /// Loads the branch of the layer with this name and number.
    pub fn load(
        loader: &mut Loader<B>,
        (layer, index): (&str, usize),
        model: &ModelSpec,
        width: usize,
    ) -> Result<Self> {
        let mut linear = |part, shape| loader.linear(&format!("{layer}.{part}"), shape, false, Activation::Plain);
        Ok(Self {
            columns: index * width..(index + 1) * width,
            gate: linear("per_layer_input_gate", [width, model.hidden])?,
            out: linear("per_layer_projection", [model.hidden, width])?,
            residual: Residual::load(loader, layer, model, [None, Some("post_per_layer_input_norm")])?,
        })
    }

    pub fn forward(&self, pass: &mut Pass<B>) -> Result<()> {
        self.residual.enter(pass)?;
        pass.backend.linear(pass.normed.view(), &self.gate, &mut pass.projected)?;
        let input = pass.layer_inputs.view().columns(self.columns.clone());
        pass.backend.gate(GateFunction::Gelu, pass.projected.view(), input, &mut pass.inner)?;
        self.residual.add(pass, &self.out)
    }
}
