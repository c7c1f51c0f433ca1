//! What a model's layers compute, stated without reference to any config format or model family.

use super::Rope;
use crate::backend::{
    Activation, BlockConvolutionShape, ConvolutionShape, DeltaShape, Dtype, KvShape, QueryGrowth, RoutingRule,
};

/// The architecture of a decoder: a target, or a drafter's backbone.
#[derive(Clone, Debug)]
pub struct ModelSpec {
    pub vocab: usize,
    pub hidden: usize,
    /// The longest context. Rotary scaling may stretch it beyond the config's `max_position_embeddings`.
    pub max_positions: usize,
    /// The epsilon of every RMS norm.
    pub norm_eps: f32,
    /// A drafter has one cache. A target has one for its full layers, and one for its sliding layers.
    pub caches: Vec<KvCacheSpec>,
    pub layers: Vec<LayerSpec>,
    /// The width of the input that each layer gets from an embedding of its own, as in the small Gemma 4 models.
    pub layer_input_width: Option<usize>,
}

/// What the attention layers that keep their keys and values in one store have in common.
#[derive(Clone, Debug)]
pub struct KvCacheSpec {
    pub kv_heads: usize,
    pub head_dim: usize,
    /// It may cover only the leading columns of a head.
    pub rope: Rope,
}

/// One layer. It adds the output of its mixer, and then that of its feed-forward, to the residual stream.
#[derive(Clone, Copy, Debug)]
pub struct LayerSpec {
    pub mixer: MixerSpec,
    pub feed_forward: FeedForwardSpec,
    pub norms: NormSpec,
    /// Whether a stored scalar multiplies the layer's output.
    pub has_output_scale: bool,
    /// DFlash2 convolves the input and the output of each branch, along the rows of a block.
    pub block_convolution: Option<BlockConvolutionShape>,
    pub embedding_input: Option<EmbeddingInput>,
}

/// Eagle3's attention reads a token's embedding and then the residual stream, side by side, each after its own norm.
#[derive(Clone, Copy, Debug)]
pub struct EmbeddingInput {
    /// Whether the residual stream goes on from its norm's output.
    pub normalizes_residual: bool,
}

/// The part of a layer that carries information from one position to another.
#[derive(Clone, Copy, Debug)]
pub enum MixerSpec {
    Attention(AttentionSpec),
    /// LFM2's gated short convolution.
    ShortConvolution {
        shape: ConvolutionShape,
        bias: bool,
    },
    /// A convolution and then a gated delta rule, which Qwen3.5 calls linear attention.
    DeltaNet {
        convolution: ConvolutionShape,
        rule: DeltaShape,
    },
}

/// Grouped-query attention with rotary positions.
#[derive(Clone, Copy, Debug)]
pub struct AttentionSpec {
    /// Its index among the model's caches.
    pub cache: usize,
    /// Whether it has no keys and values of its own, and attends to those of the last layer that wrote to its cache.
    pub reuses_kv: bool,
    pub query_heads: usize,
    pub qkv_bias: bool,
    pub out_bias: bool,
    /// Whether each head's queries and keys pass through an RMS norm with weights.
    pub qk_norm: bool,
    /// Whether each head's values pass through an RMS norm without weights.
    pub value_norm: bool,
    /// Whether the key projection also gives the values, so that there is no value projection.
    pub keys_are_values: bool,
    /// Whether the query projection also gives a sigmoid gate on the attention's output.
    pub has_output_gate: bool,
    /// The factor on the scores before the softmax.
    pub scale: f32,
    pub query_growth: Option<QueryGrowth>,
    /// The size of the sliding window, or `None` for full attention. All of a model's windows have one size.
    pub window: Option<usize>,
}

/// The part of a layer that transforms each position by itself.
#[derive(Clone, Copy, Debug)]
pub enum FeedForwardSpec {
    GatedMlp(GatedMlpSpec),
    /// A mixture of experts. A shared expert serves every row, behind a sigmoid gate of its own.
    Experts {
        experts: ExpertsSpec,
        shared: Option<GatedMlpSpec>,
    },
    /// Gemma 4's sum of an MLP and a mixture of experts, each between norms of its own.
    MlpBesideExperts {
        mlp: GatedMlpSpec,
        experts: ExpertsSpec,
    },
}

/// An MLP that computes `down(activation(gate(x)) ⊙ up(x))`.
#[derive(Clone, Copy, Debug)]
pub struct GatedMlpSpec {
    pub intermediate: usize,
    /// This must be one of the gated activations.
    pub activation: Activation,
    pub bias: bool,
}

/// MLPs of which each row chooses a few.
#[derive(Clone, Copy, Debug)]
pub struct ExpertsSpec {
    pub count: usize,
    /// Experts have no biases.
    pub mlp: GatedMlpSpec,
    pub routing: RoutingRule,
    /// Whether stored biases take part in the choice.
    pub has_selection_bias: bool,
    /// The factor on every chosen expert's weight.
    pub scale: f32,
}

/// Where a layer's RMS norms stand.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NormSpec {
    /// A norm comes before the mixer, and another before the feed-forward.
    Pre,
    /// A norm also follows each of them, as in Gemma.
    Sandwich,
}

impl ModelSpec {
    /// Returns the size of the sliding layers' window, or `None` if no layer slides.
    pub fn window(&self) -> Option<usize> {
        self.layers.iter().find_map(LayerSpec::window)
    }

    /// Returns the cache that only sliding layers use, if there is one.
    pub fn sliding_cache(&self) -> Option<usize> {
        let attentions = || self.layers.iter().filter_map(LayerSpec::attention);
        let cache = attentions().find(|attention| attention.window.is_some())?.cache;
        attentions().all(|attention| attention.cache != cache || attention.window.is_some()).then_some(cache)
    }

    /// Returns how many of the layers before `layer` write to a cache.
    pub fn writers_before(&self, cache: usize, layer: usize) -> usize {
        let attentions = self.layers[..layer].iter().filter_map(LayerSpec::attention);
        attentions.filter(|attention| attention.cache == cache && !attention.reuses_kv).count()
    }

    /// Returns the dimensions of a cache's store.
    pub fn kv_shape(&self, cache: usize, dtype: Dtype) -> KvShape {
        let KvCacheSpec { kv_heads, head_dim, .. } = self.caches[cache];
        KvShape { layers: self.writers_before(cache, self.layers.len()), heads: kv_heads, head_dim, dtype }
    }

    /// Returns the number of floats of recurrent state in the layers before `layer`.
    pub fn state_before(&self, layer: usize) -> usize {
        let state_len = |layer: &LayerSpec| match layer.mixer {
            MixerSpec::Attention(_) => 0,
            MixerSpec::ShortConvolution { shape, .. } => shape.state_len(),
            MixerSpec::DeltaNet { convolution, rule } => convolution.state_len() + rule.state_len(),
        };
        self.layers[..layer].iter().map(state_len).sum()
    }

    pub fn is_recurrent(&self) -> bool {
        self.layers.iter().any(|layer| layer.attention().is_none())
    }

    pub(super) fn attentions_mut(&mut self) -> impl Iterator<Item = &mut AttentionSpec> {
        self.layers.iter_mut().filter_map(|layer| match &mut layer.mixer {
            MixerSpec::Attention(attention) => Some(attention),
            _ => None,
        })
    }
}

impl LayerSpec {
    pub fn attention(&self) -> Option<&AttentionSpec> {
        match &self.mixer {
            MixerSpec::Attention(attention) => Some(attention),
            _ => None,
        }
    }

    /// Returns the size of this layer's sliding window, if it has one.
    pub fn window(&self) -> Option<usize> {
        self.attention()?.window
    }
}
