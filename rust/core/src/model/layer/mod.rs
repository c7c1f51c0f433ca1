//! One decoder layer, built from its [`LayerSpec`]: a mixer and then a feed-forward, each in a residual branch.
//!
//! A new mixer is a file beside `attention.rs` and a variant of `Mixer` here. A new feed-forward is a variant of
//! `FeedForward`, in `feed_forward.rs`. Either one reads `pass.normed`, leaves its activations in `pass.inner`, and
//! hands its output projection to `Residual::add`, which takes care of the norms and the residual stream.

mod attention;
mod experts;
mod feed_forward;
mod own_input;
mod recurrent;
mod residual;

use self::attention::Attention;
use self::feed_forward::FeedForward;
use self::own_input::OwnInput;
use self::recurrent::Recurrent;
use self::residual::Residual;
use super::loader::Projection;
use super::{Loader, Pass};
use crate::Result;
use crate::backend::{Activation, Backend};
use crate::checkpoint::{MixerSpec, ModelSpec};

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
    Recurrent(Recurrent<B>),
}

/// A layer's weights on a device.
pub struct Layer<B: Backend> {
    mixer: Mixer<B>,
    feed_forward: FeedForward<B>,
    /// The connections around the mixer and around the feed-forward.
    residuals: [Residual<B>; 2],
    own_input: Option<OwnInput<B>>,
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
        let (spec, layer) = (&model.layers[index], (name, index));
        let (mixer, context_kv) = match spec.mixer {
            MixerSpec::Attention(spec) => {
                let (attention, context_kv) = Attention::load(loader, layer, model, spec, context)?;
                (Mixer::Attention(attention), context_kv)
            }
            MixerSpec::ShortConvolution { shape, bias } => {
                (Mixer::Recurrent(Recurrent::load_convolution(loader, layer, model, shape, bias)?), None)
            }
            MixerSpec::DeltaNet { convolution, rule } => {
                (Mixer::Recurrent(Recurrent::load_delta_net(loader, layer, model, convolution, rule)?), None)
            }
        };
        let feed_forward = FeedForward::load(loader, name, model, spec.feed_forward)?;
        let mut residuals = Residual::load_pair(loader, name, model, spec)?;
        let mut own_input =
            model.layer_input_width.map(|width| OwnInput::load(loader, layer, model, width)).transpose()?;
        if spec.has_output_scale {
            let last = own_input.as_mut().map_or(&mut residuals[1], |branch| &mut branch.residual);
            last.scale = loader.weights.vector(&format!("{name}.layer_scalar"), 1)?[0];
        }
        let context_kv = context_kv.map(|[k, v]| Projection::fuse(loader.backend, &[&k, &v], Activation::Plain));
        Ok(Self { mixer, feed_forward, residuals, own_input, context_kv: context_kv.transpose()? })
    }

    /// Advances the residual stream, and caches what the mixer must remember of the rows.
    pub fn forward(&self, pass: &mut Pass<B>) -> Result<()> {
        let [around_mixer, around_feed_forward] = &self.residuals;
        around_mixer.enter(pass)?;
        match &self.mixer {
            Mixer::Attention(attention) => attention.forward(pass, around_mixer)?,
            Mixer::Recurrent(recurrent) => recurrent.forward(pass, around_mixer)?,
        }
        around_feed_forward.enter(pass)?;
        self.feed_forward.forward(pass, around_feed_forward)?;
        self.own_input.as_ref().map_or(Ok(()), |branch| branch.forward(pass))
    }

    /// Caches the keys and values that [`Layer::forward`] would, for rows whose output nobody reads.
    pub fn store_rows(&self, pass: &mut Pass<B>) -> Result<()> {
        let Mixer::Attention(attention) = &self.mixer else { panic!("only attention has keys and values") };
        self.residuals[0].enter(pass)?;
        attention.store_rows(pass)
    }

    /// Advances a recurrent mixer's states by drafts of the last pass. Attention has cached those already.
    pub(super) fn replay(&self, pass: &mut Pass<B>) -> Result<()> {
        match &self.mixer {
            Mixer::Attention(_) => Ok(()),
            Mixer::Recurrent(recurrent) => recurrent.replay(pass),
        }
    }

    /// Caches the keys and values of the context rows in `pass.normed`.
    pub fn store_context(&self, pass: &mut Pass<B>) -> Result<()> {
        let (Mixer::Attention(attention), Some(context_kv)) = (&self.mixer, &self.context_kv) else {
            panic!("only attention takes its context from features")
        };
        attention.store_context(pass, context_kv)
    }
}
