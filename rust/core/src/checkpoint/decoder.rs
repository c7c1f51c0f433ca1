//! The config keys that describe a decoder's layers, which targets and drafters share.

use super::{
    AttentionSpec, FeedForwardSpec, GatedMlpSpec, Json, KvCacheSpec, LayerSpec, MixerSpec, ModelSpec, NormSpec, Rope,
};
use crate::backend::Activation;
use crate::{Result, ensure};

const MAX_LAYERS: usize = 1024;
const MAX_VOCAB: usize = 1 << 22;
const MAX_HEAD_DIM: usize = 4096;

/// A decoder as a config describes it: one kind of layer, repeated, in which only the window varies.
///
/// A caller applies its own family's or format's exceptions, and then calls [`Self::into_spec`].
pub(super) struct DecoderConfig {
    pub vocab: usize,
    pub hidden: usize,
    pub max_positions: usize,
    pub norm_eps: f32,
    pub cache: KvCacheSpec,
    /// Its `window` is not read: `sliding` and `window` below give each layer's.
    pub attention: AttentionSpec,
    pub mlp: GatedMlpSpec,
    pub norms: NormSpec,
    pub has_output_scale: bool,
    /// This says for each layer whether `window` applies to it.
    pub sliding: Vec<bool>,
    pub window: Option<usize>,
}

impl DecoderConfig {
    /// Reads Qwen3's layers. Llama's and Qwen2's differ from them only in their biases and in having no QK norm.
    pub fn read_qwen3(config: &Json) -> Result<Self> {
        check_activation(config, "hidden_act", "silu")?;
        let kv_heads = config.size_or("num_key_value_heads", config.size("num_attention_heads")?)?;
        Self::read_common(config, "head_dim", kv_heads)
    }

    /// Reads layers that are all like one kind of Gemma 3's.
    pub fn read_gemma3(config: &Json) -> Result<Self> {
        let mut decoder = Self::read_gemma(config, "head_dim", config.size("num_key_value_heads")?)?;
        decoder.attention.scale = config.or("query_pre_attn_scalar", 256.0f32)?.sqrt().recip();
        Ok(decoder)
    }

    /// Reads layers that are all like one kind of Gemma 4's.
    pub fn read_gemma4(config: &Json, head_dim_key: &str, kv_heads: usize, keys_are_values: bool) -> Result<Self> {
        let gemma = Self::read_gemma(config, head_dim_key, kv_heads)?;
        let attention = AttentionSpec { value_norm: true, keys_are_values, scale: 1.0, ..gemma.attention };
        Ok(Self { attention, has_output_scale: true, ..gemma })
    }

    fn read_gemma(config: &Json, head_dim_key: &str, kv_heads: usize) -> Result<Self> {
        check_activation(config, "hidden_activation", "gelu_pytorch_tanh")?;
        let common = Self::read_common(config, head_dim_key, kv_heads)?;
        let mlp = GatedMlpSpec { activation: Activation::GatedGelu, bias: false, ..common.mlp };
        Ok(Self { mlp, norms: NormSpec::Sandwich, ..common })
    }

    /// Reads the keys that the families have in common, and wires the layers as Qwen3 does.
    fn read_common(config: &Json, head_dim_key: &str, kv_heads: usize) -> Result<Self> {
        let source = &config.source;
        let (hidden, query_heads) = (config.size("hidden_size")?, config.size("num_attention_heads")?);
        let layers = count_layers(config)?;
        let head_dim = config.size_or(head_dim_key, hidden / query_heads)?;
        ensure!(
            (2..=MAX_HEAD_DIM).contains(&head_dim) && head_dim % 2 == 0,
            Checkpoint,
            "{source}: {head_dim_key} must be even and at most {MAX_HEAD_DIM}, got {head_dim}"
        );
        ensure!(
            query_heads % kv_heads == 0,
            Checkpoint,
            "{source}: {query_heads} attention heads cannot share {kv_heads} key-value heads"
        );
        let sliding = read_layer_types(config, "sliding_attention")?.unwrap_or_else(|| vec![false; layers]);
        let (bias, vocab) = (config.or("attention_bias", false)?, config.size("vocab_size")?);
        ensure!(vocab <= MAX_VOCAB, Checkpoint, "{source}: vocab_size is {vocab}; the limit is {MAX_VOCAB}");
        let (rope, max_positions) = Rope::read(config, head_dim)?;
        Ok(Self {
            vocab,
            hidden,
            max_positions,
            norm_eps: config.or("rms_norm_eps", 1e-6)?,
            cache: KvCacheSpec { kv_heads, head_dim, rope },
            attention: AttentionSpec {
                cache: 0,
                reuses_kv: false,
                has_output_gate: false,
                query_growth: None,
                query_heads,
                qkv_bias: bias,
                out_bias: bias,
                qk_norm: true,
                value_norm: false,
                keys_are_values: false,
                scale: (head_dim as f32).sqrt().recip(),
                window: None,
            },
            mlp: GatedMlpSpec {
                intermediate: config.size("intermediate_size")?,
                activation: Activation::GatedSilu,
                bias: config.or("mlp_bias", false)?,
            },
            norms: NormSpec::Pre,
            has_output_scale: false,
            sliding,
            window: config.optional("sliding_window")?.filter(|&window| window > 0),
        })
    }

    pub fn num_layers(&self) -> usize {
        self.sliding.len()
    }

    /// Makes the layers from `max_window_layers` on slide, as a Qwen config without `layer_types` means.
    pub fn slide_upper_layers(&mut self, config: &Json) -> Result<()> {
        let first = config.or("max_window_layers", 28)?;
        self.sliding = (0..self.num_layers()).map(|layer| layer >= first).collect();
        Ok(())
    }

    pub fn into_spec(self) -> ModelSpec {
        let layer = |&slides: &bool| LayerSpec {
            mixer: MixerSpec::Attention(AttentionSpec { window: self.window.filter(|_| slides), ..self.attention }),
            feed_forward: FeedForwardSpec::GatedMlp(self.mlp),
            norms: self.norms,
            has_output_scale: self.has_output_scale,
            block_convolution: None,
            embedding_input: None,
        };
        ModelSpec {
            vocab: self.vocab,
            hidden: self.hidden,
            max_positions: self.max_positions,
            norm_eps: self.norm_eps,
            layers: self.sliding.iter().map(layer).collect(),
            caches: vec![self.cache],
            layer_input_width: None,
        }
    }
}

fn check_activation(config: &Json, key: &str, expected: &str) -> Result<()> {
    let (source, activation) = (&config.source, config.or(key, expected.to_owned())?);
    ensure!(activation == expected, Unsupported, "{source}: {key} {activation:?} is not supported, only {expected:?}");
    Ok(())
}

pub(super) fn count_layers(config: &Json) -> Result<usize> {
    let (source, layers) = (&config.source, config.size("num_hidden_layers")?);
    ensure!(layers <= MAX_LAYERS, Checkpoint, "{source}: num_hidden_layers is {layers}; the limit is {MAX_LAYERS}");
    Ok(layers)
}

/// Returns for each layer whether `layer_types` calls it `other`. The rest must be full attention.
pub(super) fn read_layer_types(config: &Json, other: &str) -> Result<Option<Vec<bool>>> {
    let (source, layers) = (&config.source, count_layers(config)?);
    let Some(types) = config.optional::<Vec<String>>("layer_types")? else { return Ok(None) };
    ensure!(types.len() == layers, Checkpoint, "{source}: layer_types has {} entries for {layers} layers", types.len());
    for kind in &types {
        ensure!(
            kind == "full_attention" || kind == other,
            Unsupported,
            "{source}: layer type {kind:?} is not supported"
        );
    }
    Ok(Some(types.iter().map(|kind| kind == other).collect()))
}
