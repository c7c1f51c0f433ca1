//! What stands around a layer's branches, and how each branch joins the residual stream.

use crate::Result;
use crate::backend::{Activation, Backend, BlockConvolutionShape};
use crate::checkpoint::{EmbeddingInput, LayerSpec, ModelSpec, NormSpec};
use crate::model::{Loader, Pass};

/// The residual connection around one branch.
pub(super) struct Residual<B: Backend> {
    norm_eps: f32,
    pre_norm: Option<B::Buffer<f32>>,
    /// If the branch reads embeddings too, `pre_norm` is for those, and this norm is for the residual stream.
    embedding_input: Option<(EmbeddingInput, B::Buffer<f32>)>,
    convolutions: Option<BlockConvolutions<B>>,
    post_norm: Option<B::Buffer<f32>>,
    /// The factor on the residual stream once the branch has been added to it.
    pub scale: f32,
}

/// DFlash2's convolutions of a branch's input and of its output.
struct BlockConvolutions<B: Backend> {
    shape: BlockConvolutionShape,
    bases: [B::Buffer<f32>; 2],
    /// It makes the offsets of both from the branch's input.
    offsets: B::Matrix,
}

impl<B: Backend> Residual<B> {
    /// Loads the connections around the mixer and the feed-forward of the layer called `layer`.
    pub fn load_pair(loader: &mut Loader<B>, layer: &str, model: &ModelSpec, spec: &LayerSpec) -> Result<[Self; 2]> {
        // Checkpoints use one name for the norm before the feed-forward, or for the one after the mixer.
        let [mixer, feed_forward] = match spec.norms {
            NormSpec::Pre => [[Some("input_layernorm"), None], [Some("post_attention_layernorm"), None]],
            NormSpec::Sandwich => [
                [Some("input_layernorm"), Some("post_attention_layernorm")],
                [Some("pre_feedforward_layernorm"), Some("post_feedforward_layernorm")],
            ],
        };
        let mut load = |norms, convolution: &str| -> Result<Self> {
            let name = format!("{layer}.{convolution}");
            let convolutions =
                spec.block_convolution.map(|shape| BlockConvolutions::load(loader, &name, model.hidden, shape));
            Ok(Self { convolutions: convolutions.transpose()?, ..Self::load(loader, layer, model, norms)? })
        };
        let mut pair = [load(mixer, "attention_conv")?, load(feed_forward, "mlp_conv")?];
        if let Some(input) = spec.embedding_input {
            pair[0].embedding_input = Some((input, loader.norm(&format!("{layer}.hidden_norm"), model.hidden)?));
        }
        Ok(pair)
    }

    /// Loads a connection that has the named norms before and after its branch.
    pub fn load(loader: &mut Loader<B>, layer: &str, model: &ModelSpec, norms: [Option<&str>; 2]) -> Result<Self> {
        let [pre_norm, post_norm] =
            norms.map(|name| name.map(|name| loader.norm(&format!("{layer}.{name}"), model.hidden)).transpose());
        Ok(Self {
            norm_eps: model.norm_eps,
            pre_norm: pre_norm?,
            embedding_input: None,
            convolutions: None,
            post_norm: post_norm?,
            scale: 1.0,
        })
    }

    /// Writes the branch's input to `pass.normed`.
    pub fn enter(&self, pass: &mut Pass<B>) -> Result<()> {
        let backend = &pass.backend;
        if let (Some((input, hidden_norm)), Some(embedding_norm)) = (&self.embedding_input, &self.pre_norm) {
            backend.norm(&pass.embedded, embedding_norm, self.norm_eps, &mut pass.projected)?;
            backend.norm(&pass.x, hidden_norm, self.norm_eps, &mut pass.spare)?;
            backend.concat(&[pass.projected.view(), pass.spare.view()], &mut pass.normed)?;
            if input.normalizes_residual {
                std::mem::swap(&mut pass.x, &mut pass.spare);
            }
            return Ok(());
        }
        let normed = if self.convolutions.is_some() { &mut pass.spare_operand } else { &mut pass.normed };
        match &self.pre_norm {
            Some(weight) => backend.norm(&pass.x, weight, self.norm_eps, normed)?,
            None => backend.concat(&[pass.x.view()], normed)?,
        }
        let Some(BlockConvolutions { shape, bases, offsets }) = &self.convolutions else { return Ok(()) };
        backend.linear(pass.spare_operand.view(), offsets, &mut pass.convolution_offsets)?;
        let offsets = pass.convolution_offsets.view().columns(0..pass.convolution_offsets.cols() / 2);
        backend.convolve_blocks(pass.spare_operand.view(), *shape, &bases[0], offsets, &mut pass.normed)
    }

    /// Multiplies `pass.inner` by the branch's output projection, and adds the result to the residual stream. If
    /// nothing stands between the two, they are one operation.
    pub fn add(&self, pass: &mut Pass<B>, projection: &B::Matrix) -> Result<()> {
        if self.post_norm.is_none() && self.convolutions.is_none() && self.scale == 1.0 {
            return pass.backend.linear_add(pass.inner.view(), projection, &mut pass.x);
        }
        pass.backend.linear(pass.inner.view(), projection, &mut pass.projected)?;
        self.add_projected(pass)
    }

    /// Adds the branch's output, which is in `pass.projected`, to the residual stream.
    pub fn add_projected(&self, pass: &mut Pass<B>) -> Result<()> {
        let backend = &pass.backend;
        if let Some(BlockConvolutions { shape, bases, .. }) = &self.convolutions {
            let width = pass.convolution_offsets.cols();
            let offsets = pass.convolution_offsets.view().columns(width / 2..width);
            backend.convolve_blocks(pass.projected.view(), *shape, &bases[1], offsets, &mut pass.spare)?;
            std::mem::swap(&mut pass.spare, &mut pass.projected);
        }
        if let Some(weight) = &self.post_norm {
            backend.norm(&pass.projected, weight, self.norm_eps, &mut pass.spare)?;
            std::mem::swap(&mut pass.spare, &mut pass.projected);
        }
        backend.add_scaled(&mut pass.x, &pass.projected, self.scale)
    }
}

impl<B: Backend> BlockConvolutions<B> {
    fn load(loader: &mut Loader<B>, name: &str, hidden: usize, shape: BlockConvolutionShape) -> Result<Self> {
        let both = loader.weights.floats(&format!("{name}.base_kernel"), &[2, shape.taps, hidden])?;
        let (first, second) = both.split_at(both.len() / 2);
        let offsets_shape = [both.len() / shape.group_size, hidden];
        Ok(Self {
            shape,
            bases: [loader.backend.buffer(first)?, loader.backend.buffer(second)?],
            offsets: loader.linear(&format!("{name}.kernel_projection"), offsets_shape, false, Activation::Plain)?,
        })
    }
}
