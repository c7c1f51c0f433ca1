//! Gemma 4's per-layer embeddings: a small input for each layer, made from the token and from its main embedding.

use super::loader::Projection;
use super::{Loader, Pass};
use crate::Result;
use crate::backend::{Activation, Backend};
use crate::checkpoint::ModelSpec;

pub(super) struct LayerInputs<B: Backend> {
    width: usize,
    table: B::Matrix,
    projection: B::Matrix,
    norm: B::Buffer<f32>,
    norm_eps: f32,
}

impl<B: Backend> LayerInputs<B> {
    pub fn load(loader: &mut Loader<B>, model: &ModelSpec, width: usize) -> Result<Self> {
        let (backend, all_widths) = (loader.backend, model.layers.len() * width);
        let table = backend.pack(
            &[&loader.table("model.embed_tokens_per_layer", [model.vocab, all_widths])?],
            None,
            Activation::Plain,
        )?;
        let projection = loader.projection("model.per_layer_model_projection", [all_widths, model.hidden], false)?;
        Ok(Self {
            width,
            table,
            projection: Projection::fuse(backend, &[&projection], Activation::Plain)?,
            norm: loader.norm("model.per_layer_projection_norm", width)?,
            // The model divides the projection by √hidden before the norm, which only the epsilon notices.
            norm_eps: model.norm_eps * model.hidden as f32,
        })
    }

    /// Fills `pass.layer_inputs` for the `tokens`, whose embeddings are in `pass.x`.
    pub fn compute(&self, pass: &mut Pass<B>, tokens: &B::Buffer<u32>) -> Result<()> {
        let backend = &pass.backend;
        backend.linear(pass.x.view(), &self.projection, &mut pass.projected)?;
        let all_widths = pass.projected.cols();
        pass.projected.regroup(self.width);
        backend.norm(&pass.projected, &self.norm, self.norm_eps, &mut pass.layer_inputs)?;
        pass.layer_inputs.regroup(all_widths);
        backend.lookup(&self.table, tokens, (self.width as f32).sqrt(), &mut pass.projected)?;
        backend.add_scaled(&mut pass.layer_inputs, &pass.projected, std::f32::consts::FRAC_1_SQRT_2)
    }
}
