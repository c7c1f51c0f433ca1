//! From a GGUF file's metadata to the config that transformers has for the same model.
//!
//! This file translates what every architecture has, and `architectures.rs` the rest.

use serde_json::{Map, Value, json};

use super::Gguf;
use super::architectures::{ARCHITECTURES, Translation};
use super::settings::{REMEDY, Settings};
use crate::checkpoint::Json;
use crate::checkpoint::decoder::count_layers;
use crate::{Error, Result, ensure};

/// The sizes that every file has, by the end of GGUF's key and by transformers' key.
const SIZES: [(&str, &str); 4] = [
    ("context_length", "max_position_embeddings"),
    ("embedding_length", "hidden_size"),
    ("block_count", "num_hidden_layers"),
    ("attention.head_count", "num_attention_heads"),
];
/// The same for the optional settings of the rotary embedding.
const ROTARY: [(&str, &str); 10] = [
    ("rope.freq_base", "rope_theta"),
    ("rope.scale_linear", "factor"),
    ("rope.scaling.factor", "factor"),
    ("rope.scaling.type", "rope_type"),
    ("rope.scaling.original_context_length", "original_max_position_embeddings"),
    ("rope.scaling.yarn_attn_factor", "attention_factor"),
    ("rope.scaling.yarn_beta_fast", "beta_fast"),
    ("rope.scaling.yarn_beta_slow", "beta_slow"),
    ("rope.scaling.yarn_truncate", "truncate"),
    ("rope.scaling.finetuned", "finetuned"),
];

impl Gguf {
    /// Returns the `config.json` that describes this model, but for what only its tensors show: its biases, and the
    /// divisors of its rotary frequencies.
    pub fn config(&self) -> Result<Json> {
        let (metadata, architecture) = (&self.metadata, self.architecture()?);
        let Some(known) = ARCHITECTURES.iter().find(|known| known.name == architecture) else {
            return Err(Error::Unsupported(format!(
                "{} has the architecture {architecture:?}, and of GGUF files dspark runs {}; {REMEDY}",
                metadata.source,
                ARCHITECTURES.map(|known| known.name).join(", ")
            )));
        };
        let mut settings = Settings::new(metadata, &architecture);
        let mut config = Json::new(Map::new(), metadata.source.clone());
        for (end, name) in SIZES {
            config.set(name, settings.size(end)?.into());
        }
        let head_dim = config.size("hidden_size")? / config.size("num_attention_heads")?;
        let head_dim = settings.size_or("attention.key_length", head_dim)?;
        let Some(&[vocab, _]) = self.tensors.get("token_embd.weight").map(|tensor| &tensor.shape[..]) else {
            return Err(Error::Checkpoint(format!(
                "{} lacks the matrix token_embd.weight, so it holds no model; pass the file that has the weights",
                metadata.source
            )));
        };
        for (name, value) in [
            ("architectures", json!([known.class])),
            ("model_type", json!(known.model_type)),
            ("vocab_size", json!(vocab)),
            ("head_dim", json!(head_dim)),
            ("rms_norm_eps", json!(settings.required::<f64>("attention.layer_norm_rms_epsilon")?)),
            ("rope_parameters", read_rotary(&mut settings)?.into()),
            ("tie_word_embeddings", json!(!self.tensors.contains_key("output.weight"))),
        ] {
            config.set(name, value);
        }

        let (layers, has_tensor) = (count_layers(&config)?, &|name: &str| self.tensors.contains_key(name));
        let mut translation = Translation { settings, config, layers, head_dim, has_tensor };
        (known.translate)(&mut translation)?;
        let Translation { mut settings, config, .. } = translation;
        settings.allow("attention.value_length", head_dim)?;
        settings.allow("attention.causal", true)?;
        settings.allow("pooling_type", 0)?;
        settings.allow("rope.scaling.attn_factor", 1.0)?;
        settings.allow("rope.scaling.yarn_ext_factor", 1.0)?;
        if !config.has("partial_rotary_factor") {
            settings.allow("rope.dimension_count", head_dim)?;
        }
        if !config.has("num_experts") {
            settings.allow("expert_count", 0)?;
            settings.allow("expert_used_count", 0)?;
        }
        settings.ignore("vocab_size");
        settings.ignore("tensor_data_layout");
        settings.finish().map(|()| config)
    }

    pub(super) fn architecture(&self) -> Result<String> {
        let (source, kind) = (&self.metadata.source, self.metadata.or("general.type", "model".to_owned())?);
        ensure!(
            kind == "model",
            Unsupported,
            "{source} is a GGUF file of type {kind:?}, and not a model; pass the file of the language model itself"
        );
        self.metadata.required("general.architecture")
    }
}

fn read_rotary(settings: &mut Settings) -> Result<Map<String, Value>> {
    let mut rotary = Map::new();
    for (end, name) in ROTARY {
        rotary.extend(settings.optional::<Value>(end)?.map(|value| (name.to_owned(), value)));
    }
    // As in llama.cpp, a factor of 0 means none, and a factor without a type is linear.
    let is_scaled = rotary.get("factor").is_some_and(|factor| factor.as_f64() != Some(0.0));
    let kind = rotary.entry("rope_type").or_insert(json!("linear"));
    if kind == "none" || (!is_scaled && (kind == "linear" || kind == "yarn")) {
        *kind = json!("default");
    }
    Ok(rotary)
}
