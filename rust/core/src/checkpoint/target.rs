//! The config of a Llama, Qwen2 or Qwen3 model.

use std::path::Path;

use super::decoder::DecoderConfig;
use super::{Gguf, Json, ModelSpec, Weights};
use crate::{Error, Result, ensure};

/// A model that the native runtime can run.
pub struct TargetConfig {
    pub spec: ModelSpec,
    /// Whether the embedding also serves as the head.
    pub tied: bool,
}

impl TargetConfig {
    /// Reads the config of a folder or of a GGUF file, and opens the tensors that go with it.
    pub fn open(path: &Path) -> Result<(Self, Weights)> {
        if !path.is_dir() {
            return Gguf::open(path)?.into_target();
        }
        Ok((Self::from_json(Json::read(&path.join("config.json"))?)?, Weights::open(path)?))
    }

    pub(super) fn from_json(mut config: Json) -> Result<Self> {
        let (source, kind) = (config.source.clone(), config.required::<String>("model_type")?);
        ensure!(
            ["llama", "qwen2", "qwen3"].contains(&kind.as_str()),
            Unsupported,
            "{source}: the native runtime runs llama, qwen2 and qwen3 models, not {kind:?}"
        );
        ensure!(
            !config.has("quantization_config"),
            Unsupported,
            "{source}: the native runtime reads quantised weights only from GGUF files"
        );
        // These are the values that transformers assumes where a config is silent, as those of older releases can be.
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
        let mut decoder = DecoderConfig::read_qwen3(&config)?;
        if let Some(key) = key_left_to_transformers(&config, &kind, &decoder)? {
            return Err(Error::Unsupported(format!(
                "{source}: the native runtime does not implement {key} for {kind}"
            )));
        }
        decoder.attention.qk_norm = kind == "qwen3";
        decoder.mlp.bias &= kind == "llama";
        if kind == "qwen2" {
            (decoder.attention.qkv_bias, decoder.attention.out_bias) = (true, false);
        }
        if kind == "llama" || !config.or("use_sliding_window", false)? {
            decoder.window = None;
        } else if !config.has("layer_types") {
            decoder.slide_upper_layers(&config)?;
        }
        Ok(Self { spec: decoder.into_spec(), tied: config.or("tie_word_embeddings", false)? })
    }
}

/// transformers builds masks, caches and rotations for all models with shared code, which honours keys that a model's
/// own class does not list. Returns the first such key that would change this model's output.
fn key_left_to_transformers(config: &Json, kind: &str, decoder: &DecoderConfig) -> Result<Option<&'static str>> {
    let has_layer_overrides = config.optional_child("per_layer_config")?.is_some_and(|layers| !layers.is_empty());
    let has_rotary_by_layer = config.optional_child("rope_parameters")?.is_some_and(|rope| rope.has("full_attention"));
    let keys = [
        ("is_causal: false", !config.or("is_causal", true)?),
        ("sliding_window", kind == "llama" && decoder.window.is_some_and(|window| window < decoder.max_positions)),
        ("attention_chunk_size", config.has("attention_chunk_size")),
        ("kv_sharing_modes", config.has("kv_sharing_modes")),
        ("num_kv_shared_layers", config.or("num_kv_shared_layers", 0)? > 0),
        ("per_layer_config", has_layer_overrides),
        ("rope_parameters by layer type", has_rotary_by_layer),
        ("transformers_weights", config.has("transformers_weights")),
    ];
    Ok(keys.into_iter().find_map(|(key, matters)| matters.then_some(key)))
}
