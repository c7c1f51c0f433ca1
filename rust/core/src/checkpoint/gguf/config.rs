//! From a GGUF file's metadata to the config that transformers has for the same model, and so to its spec.

use serde_json::{Map, Value, json};

use super::Gguf;
use crate::checkpoint::{FeedForwardSpec, Json, MixerSpec, TargetConfig, Weights};
use crate::{Error, Result, ensure};

const ARCHITECTURES: [&str; 3] = ["llama", "qwen2", "qwen3"];
/// Llama 3's rotary scaling is stored as this tensor, which holds a divisor for each frequency.
const FREQUENCY_DIVISORS: &str = "rope_freqs.weight";

/// The sizes that every file has, by the end of GGUF's key and by transformers' key.
const SIZES: [(&str, &str); 5] = [
    ("context_length", "max_position_embeddings"),
    ("embedding_length", "hidden_size"),
    ("feed_forward_length", "intermediate_size"),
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
/// The other keys that are read below, and two that change nothing.
const OTHER_KEYS: [&str; 5] = [
    "attention.head_count_kv",
    "attention.key_length",
    "attention.layer_norm_rms_epsilon",
    "vocab_size",
    "tensor_data_layout",
];

impl Gguf {
    /// Returns the `config.json` that describes this model, but for what only its tensors show: its biases, and
    /// Llama 3's rotary scaling.
    pub fn config(&self) -> Result<Json> {
        let (metadata, architecture) = (&self.metadata, self.architecture()?);
        let key = |end: &str| format!("{architecture}.{end}");
        let mut config = Json::new(Map::new(), metadata.source.clone());
        for (end, name) in SIZES {
            config.set(name, metadata.size(&key(end))?.into());
        }
        let heads = config.size("num_attention_heads")?;
        let head_dim = metadata.size_or(&key("attention.key_length"), config.size("hidden_size")? / heads)?;
        self.check_keys(&architecture, head_dim)?;

        let mut rotary = Map::new();
        for (end, name) in ROTARY {
            rotary.extend(metadata.optional::<Value>(&key(end))?.map(|value| (name.to_owned(), value)));
        }
        // As in llama.cpp, a factor of 0 means none, and a factor without a type is linear.
        let is_scaled = rotary.get("factor").is_some_and(|factor| factor.as_f64() != Some(0.0));
        let kind = rotary.entry("rope_type").or_insert(json!("linear"));
        if kind == "none" || (!is_scaled && (kind == "linear" || kind == "yarn")) {
            *kind = json!("default");
        }
        let Some(&[vocab, _]) = self.tensors.get("token_embd.weight").map(|tensor| &tensor.shape[..]) else {
            return Err(Error::Checkpoint(format!(
                "{} lacks the matrix token_embd.weight, so it holds no model; pass the file that has the weights",
                metadata.source
            )));
        };
        for (name, value) in [
            (
                "architectures",
                json!([format!("{}{}ForCausalLM", architecture[..1].to_uppercase(), &architecture[1..])]),
            ),
            ("model_type", json!(architecture)),
            ("vocab_size", json!(vocab)),
            ("head_dim", json!(head_dim)),
            ("num_key_value_heads", json!(metadata.size_or(&key("attention.head_count_kv"), heads)?)),
            ("rms_norm_eps", json!(metadata.required::<f64>(&key("attention.layer_norm_rms_epsilon"))?)),
            ("rope_parameters", rotary.into()),
            ("tie_word_embeddings", json!(!self.tensors.contains_key("output.weight"))),
        ] {
            config.set(name, value);
        }
        Ok(config)
    }

    /// Returns the model's spec and its tensors.
    pub(in crate::checkpoint) fn into_target(self) -> Result<(TargetConfig, Weights)> {
        let mut target = TargetConfig::from_json(self.config()?)?;
        let (spec, source) = (&mut target.spec, self.metadata.source.clone());
        for (index, layer) in spec.layers.iter_mut().enumerate() {
            let has_bias = |part| self.tensors.contains_key(&format!("blk.{index}.{part}.bias"));
            let (MixerSpec::Attention(attention), FeedForwardSpec::GatedMlp(mlp)) =
                (&mut layer.mixer, &mut layer.feed_forward);
            attention.qkv_bias = has_bias("attn_q");
            attention.out_bias = has_bias("attn_output");
            mlp.bias = has_bias("ffn_up");
        }
        let interleaved_head = (self.architecture()? == "llama").then_some(spec.attention.head_dim);
        let mut weights = self.into_weights(interleaved_head);
        if weights.has(FREQUENCY_DIVISORS) {
            let frequencies = &mut spec.attention.rope.frequencies;
            let divisors = weights.vector(FREQUENCY_DIVISORS, frequencies.len())?;
            frequencies.iter_mut().zip(divisors).for_each(|(frequency, divisor)| *frequency /= divisor);
            ensure!(
                frequencies.iter().all(|frequency| frequency.is_finite()),
                Checkpoint,
                "{source}: {FREQUENCY_DIVISORS} must be positive; download or copy the file again"
            );
        }
        Ok((target, weights))
    }

    fn architecture(&self) -> Result<String> {
        let (source, kind) = (&self.metadata.source, self.metadata.or("general.type", "model".to_owned())?);
        ensure!(
            kind == "model",
            Unsupported,
            "{source} is a GGUF file of type {kind:?}, and not a model; pass the file of the language model itself"
        );
        let architecture: String = self.metadata.required("general.architecture")?;
        ensure!(
            ARCHITECTURES.contains(&architecture.as_str()),
            Unsupported,
            "{source} has the architecture {architecture:?}, and of GGUF files dspark runs {}; \
             pass the model's safetensors folder or id, which the torch runtime can run",
            ARCHITECTURES.join(", ")
        );
        Ok(architecture)
    }

    /// Refuses any setting of the model that is not applied, unless it has the value at which it does nothing.
    fn check_keys(&self, architecture: &str, head_dim: usize) -> Result<()> {
        let neutral = [
            ("attention.value_length", json!(head_dim)),
            ("rope.dimension_count", json!(head_dim)),
            ("attention.causal", json!(true)),
            ("expert_count", json!(0)),
            ("expert_used_count", json!(0)),
            ("pooling_type", json!(0)),
            ("rope.scaling.attn_factor", json!(1.0)),
            ("rope.scaling.yarn_ext_factor", json!(1.0)),
        ];
        let is_read = |end| SIZES.iter().chain(&ROTARY).any(|&(known, _)| known == end) || OTHER_KEYS.contains(&end);
        for key in self.metadata.keys() {
            let value = match key.split_once('.') {
                Some((group, end)) if group == architecture && !is_read(end) => {
                    let value: Value = self.metadata.required(key)?;
                    if neutral.contains(&(end, value.clone())) {
                        continue;
                    }
                    value
                }
                // These say that the weights are stored rotated, in a model of any architecture.
                Some(("prism", _)) => self.metadata.required(key)?,
                _ => continue,
            };
            return Err(Error::Unsupported(format!(
                "{} sets {key:?} to {:.60}, which the native runtime does not implement; \
                 pass the model's safetensors folder or id, which the torch runtime can run",
                self.metadata.source,
                value.to_string()
            )));
        }
        Ok(())
    }
}
