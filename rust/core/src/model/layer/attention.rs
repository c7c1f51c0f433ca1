//! The attention mixer, over the paged KV store.

use super::ContextSource;
use super::residual::Residual;
use crate::Result;
use crate::backend::{Activation, AttentionArgs, Backend, BatchLayout, GateFunction, Tensor};
use crate::checkpoint::{AttentionSpec, KvCacheSpec, ModelSpec};
use crate::model::loader::Projection;
use crate::model::{Loader, Pass};

pub(super) struct Attention<B: Backend> {
    spec: AttentionSpec,
    /// Which layer of its cache's store holds its keys and values.
    kv_layer: usize,
    norm_eps: f32,
    /// It gives the queries, then any keys and values, and then any gates.
    input: B::Matrix,
    query_norm: Option<B::Buffer<f32>>,
    key_norm: Option<B::Buffer<f32>>,
    out: B::Matrix,
}

impl<B: Backend> Attention<B> {
    /// Loads the attention of the layer with this name and number. If the context comes from features, this also
    /// returns the key and value projections, for the caller to fuse after the rest of the layer.
    pub fn load(
        loader: &mut Loader<B>,
        (layer, index): (&str, usize),
        model: &ModelSpec,
        spec: AttentionSpec,
        context: ContextSource,
    ) -> Result<(Self, Option<[Projection; 2]>)> {
        let name = |part: &str| format!("{layer}.self_attn.{part}");
        let (hidden, KvCacheSpec { kv_heads, head_dim, .. }) = (model.hidden, &model.caches[spec.cache]);
        let (query_width, kv_width) = (spec.query_heads * head_dim, kv_heads * head_dim);

        let inputs = if model.layers[index].embedding_input.is_some() { 2 * hidden } else { hidden };
        let mut project = |part, width| loader.projection(&name(part), [width, inputs], spec.qkv_bias);
        let (queries, gates) = if spec.has_output_gate {
            // Each head's queries are followed by its gates.
            let both = project("q_proj", 2 * query_width)?;
            let half = |which| both.select_rows(query_width, |row| row + (row / head_dim + which) * head_dim);
            (half(0), Some(half(1)))
        } else {
            (project("q_proj", query_width)?, None)
        };
        let keys_and_values = if spec.reuses_kv {
            // Some checkpoints hold these all the same.
            for part in ["k_proj.weight", "k_proj.bias", "v_proj.weight", "v_proj.bias", "k_norm.weight"] {
                loader.weights.ignore(&name(part));
            }
            None
        } else {
            let keys = project("k_proj", kv_width)?;
            let values = if spec.keys_are_values { keys.clone() } else { project("v_proj", kv_width)? };
            Some([keys, values])
        };
        let parts: Vec<_> = [&queries].into_iter().chain(keys_and_values.iter().flatten()).chain(&gates).collect();
        let mut norm = |part, is_there: bool| is_there.then(|| loader.norm(&name(part), *head_dim)).transpose();
        let attention = Self {
            spec,
            kv_layer: model.writers_before(spec.cache, index) - usize::from(spec.reuses_kv),
            norm_eps: model.norm_eps,
            query_norm: norm("q_norm", spec.qk_norm)?,
            key_norm: norm("k_norm", spec.qk_norm && !spec.reuses_kv)?,
            input: Projection::fuse(loader.backend, &parts, Activation::Plain)?,
            out: loader.linear(&name("o_proj"), [hidden, query_width], spec.out_bias, Activation::Plain)?,
        };
        Ok((attention, keys_and_values.filter(|_| context == ContextSource::Features)))
    }

    /// Projects the rows in `pass.normed`, and caches their keys and values.
    pub fn store_rows(&self, pass: &mut Pass<B>) -> Result<()> {
        let (backend, cache) = (&pass.backend, &mut pass.caches[self.spec.cache]);
        backend.linear(pass.normed.view(), &self.input, &mut pass.projected)?;
        backend.store_kv(&mut pass.projected, &self.args(&cache.layout, &cache.rotary), &mut cache.store)
    }

    /// Does that, attends, and adds the result to the residual stream.
    pub fn forward(&self, pass: &mut Pass<B>, residual: &Residual<B>) -> Result<()> {
        self.store_rows(pass)?;
        let (backend, cache) = (&pass.backend, &pass.caches[self.spec.cache]);
        let args = self.args(&cache.layout, &cache.rotary);
        if self.spec.has_output_gate {
            backend.attend(&pass.projected, &args, &cache.store, &mut pass.spare)?;
            let gates = pass.projected.view().columns(pass.projected.cols() - pass.spare.cols()..pass.projected.cols());
            backend.gate(GateFunction::Sigmoid, gates, pass.spare.view(), &mut pass.inner)?;
        } else {
            backend.attend(&pass.projected, &args, &cache.store, &mut pass.inner)?;
        }
        residual.add(pass, &self.out)
    }

    /// Caches the keys and values that `context_kv` makes of the rows in `pass.normed`, and does not attend.
    pub fn store_context(&self, pass: &mut Pass<B>, context_kv: &B::Matrix) -> Result<()> {
        let cache = &mut pass.caches[self.spec.cache];
        let args = AttentionArgs { query_heads: 0, ..self.args(&cache.layout, &cache.rotary) };
        pass.backend.linear(pass.normed.view(), context_kv, &mut pass.projected)?;
        pass.backend.store_kv(&mut pass.projected, &args, &mut cache.store)
    }

    fn args<'a>(&'a self, layout: &'a BatchLayout<B>, rotary: &'a Tensor<B>) -> AttentionArgs<'a, B> {
        AttentionArgs {
            layout,
            rotary,
            layer: self.kv_layer,
            query_heads: self.spec.query_heads,
            has_kv: !self.spec.reuses_kv,
            sliding: self.spec.window.is_some(),
            scale: self.spec.scale,
            query_growth: self.spec.query_growth,
            query_norm: self.query_norm.as_ref(),
            key_norm: self.key_norm.as_ref(),
            normalize_values: self.spec.value_norm,
            eps: self.norm_eps,
        }
    }
}
