//! One transformer layer.

use super::{Family, Pass, Shape};
use crate::Result;
use crate::backend::{Activation, AttentionArgs, Backend, HostMatrix, Layout, Tensor};
use crate::checkpoint::Weights;

/// Moves a checkpoint's tensors to a device. Names leave out `.weight` and `.bias`.
pub struct Loader<'a, B: Backend> {
    pub backend: &'a B,
    pub weights: Weights,
}

/// A linear layer on the host.
struct Projection {
    weight: HostMatrix,
    bias: Option<Vec<f32>>,
}

impl<B: Backend> Loader<'_, B> {
    pub fn norm(&mut self, name: &str, len: usize) -> Result<B::Buffer<f32>> {
        self.backend.buffer(&self.weights.vector(&format!("{name}.weight"), len)?)
    }

    pub fn linear(&mut self, name: &str, shape: [usize; 2], bias: bool, finish: Activation) -> Result<B::Matrix> {
        let projection = self.projection(name, shape, bias)?;
        self.backend.pack(&projection.weight, projection.bias.as_deref(), finish)
    }

    fn projection(&mut self, name: &str, [outputs, inputs]: [usize; 2], bias: bool) -> Result<Projection> {
        Ok(Projection {
            weight: self.weights.matrix(&format!("{name}.weight"), outputs, inputs)?,
            bias: bias.then(|| self.weights.vector(&format!("{name}.bias"), outputs)).transpose()?,
        })
    }

    /// One matrix that computes several projections of the same input.
    fn fuse(&self, parts: &[&Projection], finish: Activation) -> Result<B::Matrix> {
        let weight = HostMatrix::stack(&parts.iter().map(|part| &part.weight).collect::<Vec<_>>());
        let biases: Option<Vec<_>> = parts.iter().map(|part| part.bias.as_deref()).collect();
        self.backend.pack(&weight, biases.map(|biases| biases.concat()).as_deref(), finish)
    }
}

pub struct Layer<B: Backend> {
    index: usize,
    attention_norm: B::Buffer<f32>,
    qkv: B::Matrix,
    head_norms: Option<[B::Buffer<f32>; 2]>,
    out: B::Matrix,
    mlp_norm: B::Buffer<f32>,
    gate_up: B::Matrix,
    down: B::Matrix,
    /// Gemma's norms after attention and after the MLP, and its factor on the layer's output.
    sandwich: Option<([B::Buffer<f32>; 2], f32)>,
    /// Keys and values alone, for a drafter's context rows.
    kv: Option<B::Matrix>,
}

impl<B: Backend> Layer<B> {
    pub fn load(
        loader: &mut Loader<B>,
        prefix: &str,
        index: usize,
        shape: &Shape,
        reads_context: bool,
    ) -> Result<Self> {
        let name = |part: &str| format!("{prefix}layers.{index}.{part}");
        let Shape { hidden, intermediate, head_dim, .. } = *shape;
        let (query_width, kv_width) = (shape.heads * head_dim, shape.kv_heads * head_dim);
        let gemma = shape.family != Family::Llama;

        let q = loader.projection(&name("self_attn.q_proj"), [query_width, hidden], shape.qkv_bias)?;
        let k = loader.projection(&name("self_attn.k_proj"), [kv_width, hidden], shape.qkv_bias)?;
        let v = match shape.family {
            Family::Gemma { keys_are_values: true } => None,
            _ => Some(loader.projection(&name("self_attn.v_proj"), [kv_width, hidden], shape.qkv_bias)?),
        };
        let v = v.as_ref().unwrap_or(&k);
        let gate = loader.projection(&name("mlp.gate_proj"), [intermediate, hidden], shape.mlp_bias)?;
        let up = loader.projection(&name("mlp.up_proj"), [intermediate, hidden], shape.mlp_bias)?;
        let mut norms = |parts: [&str; 2], len| -> Result<_> {
            Ok([loader.norm(&name(parts[0]), len)?, loader.norm(&name(parts[1]), len)?])
        };
        let head_norms =
            shape.head_norms.then(|| norms(["self_attn.q_norm", "self_attn.k_norm"], head_dim)).transpose()?;
        let before_mlp = if gemma { "pre_feedforward_layernorm" } else { "post_attention_layernorm" };
        let [attention_norm, mlp_norm] = norms(["input_layernorm", before_mlp], hidden)?;
        let sandwich = match gemma {
            true => Some((
                norms(["post_attention_layernorm", "post_feedforward_layernorm"], hidden)?,
                loader.weights.vector(&name("layer_scalar"), 1)?[0],
            )),
            false => None,
        };
        // Matrices are packed in the order that a pass reads them, so prefetching runs on into the next.
        Ok(Self {
            qkv: loader.fuse(&[&q, &k, v], Activation::Plain)?,
            out: loader.linear(&name("self_attn.o_proj"), [hidden, query_width], shape.out_bias, Activation::Plain)?,
            gate_up: loader.fuse(&[&gate, &up], if gemma { Activation::GatedGelu } else { Activation::GatedSilu })?,
            down: loader.linear(&name("mlp.down_proj"), [hidden, intermediate], shape.mlp_bias, Activation::Plain)?,
            kv: reads_context.then(|| loader.fuse(&[&k, v], Activation::Plain)).transpose()?,
            index,
            attention_norm,
            head_norms,
            mlp_norm,
            sandwich,
        })
    }

    /// Advances the residual stream, and caches the rows' keys and values.
    pub fn forward(&self, shape: &Shape, pass: &mut Pass<B>) -> Result<()> {
        let backend = &pass.backend;
        let args = self.attention(shape, &pass.layout, &pass.rotary, shape.heads);
        backend.norm(&pass.x, &self.attention_norm, shape.eps, &mut pass.normed)?;
        backend.linear(pass.normed.view(), &self.qkv, &mut pass.qkv)?;
        backend.store_kv(&mut pass.qkv, &args, &mut pass.store)?;
        backend.attend(&pass.qkv, &args, &pass.store, &mut pass.inner)?;
        add_branch(shape, pass, &self.out, self.sandwich.as_ref().map(|(norms, _)| (&norms[0], 1.0)))?;

        pass.backend.norm(&pass.x, &self.mlp_norm, shape.eps, &mut pass.normed)?;
        pass.backend.linear(pass.normed.view(), &self.gate_up, &mut pass.inner)?;
        add_branch(shape, pass, &self.down, self.sandwich.as_ref().map(|(norms, scale)| (&norms[1], *scale)))
    }

    /// Caches the keys and values of the context rows in `pass.normed`.
    pub fn store_context(&self, shape: &Shape, pass: &mut Pass<B>) -> Result<()> {
        let kv = self.kv.as_ref().expect("a layer loaded to read context");
        pass.backend.linear(pass.normed.view(), kv, &mut pass.qkv)?;
        pass.backend.store_kv(&mut pass.qkv, &self.attention(shape, &pass.layout, &pass.rotary, 0), &mut pass.store)
    }

    fn attention<'a>(
        &'a self,
        shape: &Shape,
        layout: &'a Layout<B>,
        rotary: &'a Tensor<B>,
        query_heads: usize,
    ) -> AttentionArgs<'a, B> {
        let gemma = shape.family != Family::Llama;
        AttentionArgs {
            layout,
            rotary,
            layer: self.index,
            query_heads,
            sliding: shape.sliding[self.index] && shape.window.is_some(),
            scale: if gemma { 1.0 } else { (shape.head_dim as f32).sqrt().recip() },
            norms: self.head_norms.as_ref(),
            normalize_values: gemma,
            eps: shape.eps,
        }
    }
}

/// Projects `pass.inner` and adds it to the residual stream, through Gemma's norm and factor if given.
fn add_branch<B: Backend>(
    shape: &Shape,
    pass: &mut Pass<B>,
    matrix: &B::Matrix,
    after: Option<(&B::Buffer<f32>, f32)>,
) -> Result<()> {
    let backend = &pass.backend;
    let Some((norm, scale)) = after else {
        return backend.linear_add(pass.inner.view(), matrix, &mut pass.x);
    };
    backend.linear(pass.inner.view(), matrix, &mut pass.qkv)?;
    backend.norm(&pass.qkv, norm, shape.eps, &mut pass.normed)?;
    backend.add_scaled(&mut pass.x, &pass.normed, scale)
}
