//! The `config.json` of a Llama, Qwen2 or Qwen3 model, and the keys that drafters share with it.

use std::path::Path;

use super::{Json, Rope};
use crate::model::{Family, Shape};
use crate::{Error, Result, ensure};

const MAX_LAYERS: usize = 1024;
const MAX_VOCAB: usize = 1 << 22;
const MAX_HEAD_DIM: usize = 4096;

/// A model that the native runtime can run.
pub struct TargetConfig {
    pub shape: Shape,
    pub tied: bool,
}

impl TargetConfig {
    pub fn read(folder: &Path) -> Result<Self> {
        let mut config = Json::read(&folder.join("config.json"))?;
        let (place, kind) = (config.place.clone(), config.required::<String>("model_type")?);
        ensure!(
            ["llama", "qwen2", "qwen3"].contains(&kind.as_str()),
            Unsupported,
            "{place}: the native runtime runs llama, qwen2 and qwen3 models, not {kind:?}"
        );
        ensure!(
            !config.has("quantization_config"),
            Unsupported,
            "{place}: the native runtime does not read quantised weights"
        );
        // What transformers assumes where a config is silent, as those of older releases can be.
        config.set_defaults(match kind.as_str() {
            "llama" => &[("max_position_embeddings", 2048)],
            "qwen2" => &[("max_position_embeddings", 32_768), ("sliding_window", 4096), ("num_key_value_heads", 32)],
            _ => &[
                ("max_position_embeddings", 32_768),
                ("sliding_window", 4096),
                ("num_key_value_heads", 32),
                ("head_dim", 128),
            ],
        });
        let mut shape = read_shape(&config, Family::Llama)?;
        if let Some(key) = key_left_to_transformers(&config, &kind, &shape)? {
            return Err(Error::Unsupported(format!("{place}: the native runtime does not implement {key} for {kind}")));
        }
        shape.head_norms = kind == "qwen3";
        shape.mlp_bias &= kind == "llama";
        if kind == "qwen2" {
            (shape.qkv_bias, shape.out_bias) = (true, false);
        }
        if kind == "llama" || !config.or("use_sliding_window", false)? {
            shape.window = None;
        } else if !config.has("layer_types") {
            shape.sliding = read_qwen_sliding_layers(&config, shape.layers())?;
        }
        Ok(Self { shape, tied: config.or("tie_word_embeddings", false)? })
    }
}

/// Which layers have a sliding window in a Qwen config with no `layer_types`: those from `max_window_layers` on.
pub(super) fn read_qwen_sliding_layers(config: &Json, layers: usize) -> Result<Vec<bool>> {
    let first = config.or("max_window_layers", 28)?;
    Ok((0..layers).map(|layer| layer >= first).collect())
}

/// transformers builds masks, caches and rotations for all models with shared code, which honours keys that a model's
/// own class does not list. Returns the first such key that would change this model's output.
fn key_left_to_transformers(config: &Json, kind: &str, shape: &Shape) -> Result<Option<&'static str>> {
    let has_layer_overrides = config.optional_child("per_layer_config")?.is_some_and(|layers| !layers.is_empty());
    let has_rotary_by_layer = config.optional_child("rope_parameters")?.is_some_and(|rope| rope.has("full_attention"));
    let keys = [
        ("is_causal: false", !config.or("is_causal", true)?),
        ("sliding_window", kind == "llama" && shape.window.is_some_and(|window| window < shape.max_positions)),
        ("attention_chunk_size", config.has("attention_chunk_size")),
        ("kv_sharing_modes", config.has("kv_sharing_modes")),
        ("num_kv_shared_layers", config.or("num_kv_shared_layers", 0)? > 0),
        ("per_layer_config", has_layer_overrides),
        ("rope_parameters by layer type", has_rotary_by_layer),
        ("transformers_weights", config.has("transformers_weights")),
    ];
    Ok(keys.into_iter().find_map(|(key, matters)| matters.then_some(key)))
}

/// Reads the keys that describe a stack of layers.
pub(super) fn read_shape(config: &Json, family: Family) -> Result<Shape> {
    let place = &config.place;
    let (hidden, heads) = (config.size("hidden_size")?, config.size("num_attention_heads")?);
    let layers = config.size("num_hidden_layers")?;
    ensure!(layers <= MAX_LAYERS, Checkpoint, "{place}: num_hidden_layers is {layers}; the limit is {MAX_LAYERS}");
    let (dim_key, activation_key, expected) = match family {
        Family::Llama => ("head_dim", "hidden_act", "silu"),
        Family::Gemma { .. } => ("global_head_dim", "hidden_activation", "gelu_pytorch_tanh"),
    };
    let activation = config.or(activation_key, expected.to_owned())?;
    ensure!(
        activation == expected,
        Unsupported,
        "{place}: {activation_key} {activation:?} is not supported, only {expected:?}"
    );
    let head_dim = config.size_or(dim_key, hidden / heads)?;
    ensure!(
        (2..=MAX_HEAD_DIM).contains(&head_dim) && head_dim % 2 == 0,
        Checkpoint,
        "{place}: {dim_key} must be even and at most {MAX_HEAD_DIM}, got {head_dim}"
    );
    let kv_heads = match family {
        Family::Gemma { keys_are_values: true } => config.size("num_global_key_value_heads")?,
        _ => config.size_or("num_key_value_heads", heads)?,
    };
    ensure!(
        heads % kv_heads == 0,
        Checkpoint,
        "{place}: {heads} attention heads cannot share {kv_heads} key-value heads"
    );

    let types: Vec<String> = config.or("layer_types", vec!["full_attention".into(); layers])?;
    ensure!(types.len() == layers, Checkpoint, "{place}: layer_types has {} entries for {layers} layers", types.len());
    for kind in &types {
        ensure!(
            ["full_attention", "sliding_attention"].contains(&kind.as_str()),
            Unsupported,
            "{place}: layer type {kind:?} is not supported"
        );
    }
    let (bias, vocab) = (config.or("attention_bias", false)?, config.size("vocab_size")?);
    ensure!(vocab <= MAX_VOCAB, Checkpoint, "{place}: vocab_size is {vocab}; the limit is {MAX_VOCAB}");
    let rope = Rope::read(config, head_dim)?;
    Ok(Shape {
        family,
        vocab,
        hidden,
        intermediate: config.size("intermediate_size")?,
        heads,
        kv_heads,
        head_dim,
        eps: config.or("rms_norm_eps", 1e-6)?,
        head_norms: true,
        qkv_bias: bias,
        out_bias: bias,
        mlp_bias: config.or("mlp_bias", false)?,
        sliding: types.iter().map(|kind| kind == "sliding_attention").collect(),
        window: config.optional("sliding_window")?.filter(|&window| window > 0),
        max_positions: rope.max_positions,
        rope,
    })
}
