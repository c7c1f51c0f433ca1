//! One decoder layer, built from its [`LayerSpec`]: a mixer and then a feed-forward, each in a residual branch.
//!
//! A new mixer is a file beside `attention.rs` and a variant of `Mixer` here. A new feed-forward is a variant of
//! `FeedForward`, in `feed_forward.rs`. Either one reads `pass.normed`, leaves its activations in `pass.inner`, and
//! hands its output projection to `Residual::add`, which takes care of the norms and the residual stream.

mod attention;
mod feed_forward;
mod residual;

use self::attention::Attention;
use self::feed_forward::FeedForward;
use self::residual::Residuals;
use super::loader::Projection;
use super::{Loader, Pass};
use crate::Result;
use crate::backend::{Activation, Backend};
use crate::checkpoint::{LayerSpec, MixerSpec, ModelSpec};

/// Where a layer's keys and values of the context come from.
#[derive(Clone, Copy, PartialEq)]
pub enum ContextSource {
    /// They are those of the rows that the layer itself ran earlier, as in a target.
    OwnRows,
    /// They are projected from a target's features by [`Layer::store_context`], as in a block drafter.
    Features,
}

enum Mixer<B: Backend> {
    Attention(Attention<B>),
}

/// A layer's weights on a device.
pub struct Layer<B: Backend> {
    mixer: Mixer<B>,
    feed_forward: FeedForward<B>,
    residuals: Residuals<B>,
    /// The key and value projections without the queries'. Only [`ContextSource::Features`] needs them.
    context_kv: Option<B::Matrix>,
}

impl<B: Backend> Layer<B> {
    /// Loads every layer of `model`. The names of their tensors start with `prefix`, and then `layers.0.` and so on.
    pub fn load_all(
        loader: &mut Loader<B>,
        prefix: &str,
        model: &ModelSpec,
        context: ContextSource,
    ) -> Result<Vec<Self>> {
        let load = |index| Self::load(loader, &format!("{prefix}layers.{index}"), model, index, context);
        (0..model.layers.len()).map(load).collect()
    }

    /// Packs the matrices in the order in which a pass reads them, so that prefetching runs on from one to the next.
    fn load(
        loader: &mut Loader<B>,
        name: &str,
        model: &ModelSpec,
        index: usize,
        context: ContextSource,
    ) -> Result<Self> {
        let LayerSpec { mixer, feed_forward, norms } = model.layers[index];
        let (mixer, context_kv) = match mixer {
            MixerSpec::Attention(spec) => {
                let (attention, context_kv) = Attention::load(loader, name, model, spec, index, context)?;
                (Mixer::Attention(attention), context_kv)
            }
        };
        Ok(Self {
            mixer,
            feed_forward: FeedForward::load(loader, name, model, feed_forward)?,
            residuals: Residuals::load(loader, name, model, norms)?,
            context_kv: context_kv
                .map(|[k, v]| Projection::fuse(loader.backend, &[&k, &v], Activation::Plain))
                .transpose()?,
        })
    }

    /// Advances the residual stream, and caches the rows' keys and values.
    pub fn forward(&self, pass: &mut Pass<B>) -> Result<()> {
        let residuals = &self.residuals;
        residuals.mixer.normalize(pass)?;
        match &self.mixer {
            Mixer::Attention(attention) => attention.forward(pass, &residuals.mixer)?,
        }
        residuals.feed_forward.normalize(pass)?;
        self.feed_forward.forward(pass, &residuals.feed_forward)
    }

    /// Caches the keys and values of the context rows in `pass.normed`.
    pub fn store_context(&self, pass: &mut Pass<B>) -> Result<()> {
        let context_kv = self.context_kv.as_ref().expect("a layer whose context comes from features");
        match &self.mixer {
            Mixer::Attention(attention) => attention.store_context(pass, context_kv),
        }
    }
}
