//! The norms around a layer's two branches, and how each branch joins the residual stream.

use crate::Result;
use crate::backend::Backend;
use crate::checkpoint::{ModelSpec, NormSpec};
use crate::model::{Loader, Pass};

/// A layer's two residual connections.
pub(super) struct Residuals<B: Backend> {
    pub mixer: Residual<B>,
    pub feed_forward: Residual<B>,
}

/// The residual connection around one branch.
pub(super) struct Residual<B: Backend> {
    norm_eps: f32,
    pre_norm: B::Buffer<f32>,
    post_norm: Option<PostNorm<B>>,
}

/// A norm on a branch's output.
struct PostNorm<B: Backend> {
    weight: B::Buffer<f32>,
    /// The factor on the residual stream once the branch has been added to it.
    scale: f32,
}

impl<B: Backend> Residuals<B> {
    /// Loads the norms of the layer called `layer`.
    pub fn load(loader: &mut Loader<B>, layer: &str, model: &ModelSpec, spec: NormSpec) -> Result<Self> {
        let norm = |loader: &mut Loader<B>, name: &str| loader.norm(&format!("{layer}.{name}"), model.hidden);
        let residual = |pre_norm, post_norm| Residual { norm_eps: model.norm_eps, pre_norm, post_norm };
        let input_norm = norm(loader, "input_layernorm")?;
        // Checkpoints use this one name for the norm before the feed-forward, or for the one after the mixer.
        let post_attention_norm = norm(loader, "post_attention_layernorm")?;
        Ok(match spec {
            NormSpec::Pre => {
                Self { mixer: residual(input_norm, None), feed_forward: residual(post_attention_norm, None) }
            }
            NormSpec::Sandwich => {
                let pre_feed_forward_norm = norm(loader, "pre_feedforward_layernorm")?;
                let weight = norm(loader, "post_feedforward_layernorm")?;
                let scale = loader.weights.vector(&format!("{layer}.layer_scalar"), 1)?[0];
                Self {
                    mixer: residual(input_norm, Some(PostNorm { weight: post_attention_norm, scale: 1.0 })),
                    feed_forward: residual(pre_feed_forward_norm, Some(PostNorm { weight, scale })),
                }
            }
        })
    }
}

impl<B: Backend> Residual<B> {
    /// Writes the branch's input to `pass.normed`.
    pub fn normalize(&self, pass: &mut Pass<B>) -> Result<()> {
        pass.backend.norm(&pass.x, &self.pre_norm, self.norm_eps, &mut pass.normed)
    }

    /// Multiplies `pass.inner` by the branch's output projection, and adds the result to the residual stream.
    /// Without a post-norm the two are one operation.
    pub fn add(&self, pass: &mut Pass<B>, projection: &B::Matrix) -> Result<()> {
        let backend = &pass.backend;
        let Some(PostNorm { weight, scale }) = &self.post_norm else {
            return backend.linear_add(pass.inner.view(), projection, &mut pass.x);
        };
        backend.linear(pass.inner.view(), projection, &mut pass.projected)?;
        backend.norm(&pass.projected, weight, self.norm_eps, &mut pass.normed)?;
        backend.add_scaled(&mut pass.x, &pass.normed, *scale)
    }
}
