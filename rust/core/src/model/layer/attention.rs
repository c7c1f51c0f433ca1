//! The attention mixer, over the paged KV store.

use super::ContextSource;
use super::residual::Residual;
use crate::backend::{Activation, AttentionArgs, Backend, BatchLayout, Tensor};
use crate::checkpoint::{AttentionSpec, ModelSpec};
use crate::model::loader::Projection;
use crate::model::{Loader, Pass};
use crate::{Result, ensure};

pub(super) struct Attention<B: Backend> {
    spec: AttentionSpec,
    /// Which layer of the KV store holds its keys and values.
    kv_layer: usize,
    norm_eps: f32,
    qkv: B::Matrix,
    /// The weights of the queries' norm, and then of the keys'.
    qk_norms: Option<[B::Buffer<f32>; 2]>,
    out: B::Matrix,
}

impl<B: Backend> Attention<B> {
    /// Loads the attention of the layer called `layer`. If the context comes from features, this also returns the
    /// key and value projections, for the caller to fuse after the rest of the layer.
    pub fn load(
        loader: &mut Loader<B>,
        layer: &str,
        model: &ModelSpec,
        spec: AttentionSpec,
        kv_layer: usize,
        context: ContextSource,
    ) -> Result<(Self, Option<[Projection; 2]>)> {
        // A pass works out only one sliding range for each row.
        ensure!(
            spec.window.is_none() || spec.window == model.window(),
            Unsupported,
            "{layer} has a sliding window of another size than the layers before it, which is not supported"
        );
        let name = |part: &str| format!("{layer}.self_attn.{part}");
        let (hidden, head_dim) = (model.hidden, model.attention.head_dim);
        let (query_width, kv_width) = (spec.query_heads * head_dim, model.attention.kv_heads * head_dim);

        let mut project = |part, width| loader.projection(&name(part), [width, hidden], spec.qkv_bias);
        let (q, k) = (project("q_proj", query_width)?, project("k_proj", kv_width)?);
        let v = if spec.keys_are_values { k.clone() } else { project("v_proj", kv_width)? };
        let qk_norms = match spec.qk_norm {
            true => Some([loader.norm(&name("q_norm"), head_dim)?, loader.norm(&name("k_norm"), head_dim)?]),
            false => None,
        };
        let qkv = Projection::fuse(loader.backend, &[&q, &k, &v], Activation::Plain)?;
        let out = loader.linear(&name("o_proj"), [hidden, query_width], spec.out_bias, Activation::Plain)?;
        let context_kv = (context == ContextSource::Features).then_some([k, v]);
        Ok((Self { spec, kv_layer, norm_eps: model.norm_eps, qkv, qk_norms, out }, context_kv))
    }

    /// Caches the keys and values of the rows in `pass.normed`, attends, and adds the result to the residual stream.
    pub fn forward(&self, pass: &mut Pass<B>, residual: &Residual<B>) -> Result<()> {
        let (backend, args) = (&pass.backend, self.args(&pass.layout, &pass.rotary));
        backend.linear(pass.normed.view(), &self.qkv, &mut pass.projected)?;
        backend.store_kv(&mut pass.projected, &args, &mut pass.store)?;
        backend.attend(&pass.projected, &args, &pass.store, &mut pass.inner)?;
        residual.add(pass, &self.out)
    }

    /// Caches the keys and values that `context_kv` makes of the rows in `pass.normed`, and does not attend.
    pub fn store_context(&self, pass: &mut Pass<B>, context_kv: &B::Matrix) -> Result<()> {
        let args = AttentionArgs { query_heads: 0, ..self.args(&pass.layout, &pass.rotary) };
        pass.backend.linear(pass.normed.view(), context_kv, &mut pass.projected)?;
        pass.backend.store_kv(&mut pass.projected, &args, &mut pass.store)
    }

    fn args<'a>(&'a self, layout: &'a BatchLayout<B>, rotary: &'a Tensor<B>) -> AttentionArgs<'a, B> {
        AttentionArgs {
            layout,
            rotary,
            layer: self.kv_layer,
            query_heads: self.spec.query_heads,
            sliding: self.spec.window.is_some(),
            scale: self.spec.scale,
            norms: self.qk_norms.as_ref(),
            normalize_values: self.spec.value_norm,
            eps: self.norm_eps,
        }
    }
}
