//! What a model's layers compute, stated without reference to any config format or model family.

use super::Rope;
use crate::backend::{Activation, Dtype, KvShape};

/// The architecture of a decoder: a target, or a drafter's backbone.
#[derive(Clone, Debug)]
pub struct ModelSpec {
    pub vocab: usize,
    pub hidden: usize,
    /// The longest context. Rotary scaling may stretch it beyond the config's `max_position_embeddings`.
    pub max_positions: usize,
    /// The epsilon of every RMS norm.
    pub norm_eps: f32,
    pub attention: SharedAttentionSpec,
    pub layers: Vec<LayerSpec>,
}

/// The settings that all attention layers share, because a model has one KV store and one rotary table.
#[derive(Clone, Debug)]
pub struct SharedAttentionSpec {
    pub kv_heads: usize,
    pub head_dim: usize,
    pub rope: Rope,
}

/// One layer. It adds the output of its mixer, and then that of its feed-forward, to the residual stream.
#[derive(Clone, Copy, Debug)]
pub struct LayerSpec {
    pub mixer: MixerSpec,
    pub feed_forward: FeedForwardSpec,
    pub norms: NormSpec,
}

/// The part of a layer that carries information from one position to another.
#[derive(Clone, Copy, Debug)]
pub enum MixerSpec {
    Attention(AttentionSpec),
}

/// Grouped-query attention with rotary positions. See also [`SharedAttentionSpec`].
#[derive(Clone, Copy, Debug)]
pub struct AttentionSpec {
    pub query_heads: usize,
    pub qkv_bias: bool,
    pub out_bias: bool,
    /// Whether each head's queries and keys pass through an RMS norm with weights.
    pub qk_norm: bool,
    /// Whether each head's values pass through an RMS norm without weights.
    pub value_norm: bool,
    /// Whether the key projection also gives the values, so that there is no value projection.
    pub keys_are_values: bool,
    /// The factor on the scores before the softmax.
    pub scale: f32,
    /// The size of the sliding window, or `None` for full attention. A model whose layers have windows of different
    /// sizes is refused when its layers are built.
    pub window: Option<usize>,
}

/// The part of a layer that transforms each position by itself.
#[derive(Clone, Copy, Debug)]
pub enum FeedForwardSpec {
    GatedMlp(GatedMlpSpec),
}

/// An MLP that computes `down(activation(gate(x)) ⊙ up(x))`.
#[derive(Clone, Copy, Debug)]
pub struct GatedMlpSpec {
    pub intermediate: usize,
    /// This must be one of the gated activations.
    pub activation: Activation,
    pub bias: bool,
}

/// Where a layer's RMS norms stand.
#[derive(Clone, Copy, Debug)]
pub enum NormSpec {
    /// A norm comes before the mixer, and another before the feed-forward.
    Pre,
    /// A norm also follows each of them, and a stored scalar multiplies the layer's output, as in Gemma 4.
    Sandwich,
}

impl ModelSpec {
    /// Returns the size of the sliding layers' window, or `None` if no layer slides.
    pub fn window(&self) -> Option<usize> {
        self.layers.iter().find_map(LayerSpec::window)
    }

    /// Returns the dimensions of the model's KV store, in which every layer has a part.
    pub fn kv_shape(&self, dtype: Dtype) -> KvShape {
        KvShape { layers: self.layers.len(), heads: self.attention.kv_heads, head_dim: self.attention.head_dim, dtype }
    }
}

impl LayerSpec {
    /// Returns the size of this layer's sliding window, if it has one.
    pub fn window(&self) -> Option<usize> {
        match self.mixer {
            MixerSpec::Attention(attention) => attention.window,
        }
    }
}
