//! The configs of the models that the native runtime runs. Each file translates those of one family into a spec.
//!
//! A reader first fills in the values that transformers assumes where a config is silent, as many published ones are.

mod gemma;
mod lfm2;
mod llama;
mod qwen;

use std::path::Path;

use super::chain::find_mtp_head;
use super::decoder::DecoderConfig;
use super::names::Conventions;
use super::{ExpertsSpec, GatedMlpSpec, Gguf, Json, ModelSpec, StoredChain, Weights};
use crate::backend::{RoutingRule, Scoring};
use crate::{Error, Result, ensure};

pub(super) const MAX_EXPERTS: usize = 4096;

type Reader = fn(Json) -> Result<TargetConfig>;

/// The language models, by their `model_type`.
const READERS: [(&str, Reader); 14] = [
    ("llama", llama::read_llama),
    ("mistral", llama::read_mistral),
    ("ministral", llama::read_mistral),
    ("ministral3", llama::read_ministral3),
    ("qwen2", qwen::read_qwen2),
    ("qwen3", qwen::read_qwen3),
    ("qwen3_moe", qwen::read_qwen3_moe),
    ("qwen3_5_text", qwen::read_qwen3_5),
    ("qwen3_5_moe_text", qwen::read_qwen3_5_moe),
    ("gemma3_text", gemma::read_gemma3),
    ("gemma4_text", gemma::read_gemma4),
    ("gemma4_unified_text", gemma::read_gemma4_unified),
    ("lfm2", lfm2::read_lfm2),
    ("lfm2_moe", lfm2::read_lfm2_moe),
];

/// The multimodal models, each with the type that its `text_config` has by default, and whether it ties its head then.
const MULTIMODAL: [(&str, &str, bool); 7] = [
    ("mistral3", "mistral", true),
    ("qwen3_5", "qwen3_5_text", false),
    ("qwen3_5_moe", "qwen3_5_moe_text", false),
    ("gemma3", "gemma3_text", true),
    ("gemma4", "gemma4_text", true),
    ("gemma4_unified", "gemma4_unified_text", true),
    ("lfm2_vl", "lfm2", true),
];

/// A model that the native runtime can run.
pub struct TargetConfig {
    pub spec: ModelSpec,
    /// Whether the embedding also serves as the head.
    pub tied: bool,
    /// The factor on the embeddings.
    pub embedding_scale: f32,
    /// The bound that the logits approach, if they have one.
    pub softcap: Option<f32>,
    /// The model's own head for multi-token prediction, if its files hold one.
    pub mtp_head: Option<StoredChain>,
    pub(super) conventions: Conventions,
}

impl TargetConfig {
    /// Reads the config of a folder or of a GGUF file, and opens the tensors that go with it.
    pub fn open(path: &Path) -> Result<(Self, Weights)> {
        if !path.is_dir() {
            return Gguf::open(path)?.into_target();
        }
        let mut config = Self::from_json(Json::read(&path.join("config.json"))?)?;
        let mut weights = Weights::open(path)?;
        config.mtp_head = find_mtp_head(&config.spec, config.conventions.take_mtp_head(&mut weights));
        config.conventions.apply(&mut weights)?;
        Ok((config, weights))
    }

    pub(super) fn from_json(config: Json) -> Result<Self> {
        let kind: String = config.required("model_type")?;
        let Some(&(_, text_kind, ties)) = MULTIMODAL.iter().find(|(name, ..)| *name == kind) else {
            return Self::read_text(config, &kind);
        };
        refuse_unimplemented_keys(&config)?;
        let mut text = config.child("text_config")?;
        if kind == "gemma3" {
            // transformers' multimodal class does not apply this.
            text.remove("final_logit_softcapping");
        }
        let text_kind: String = text.or("model_type", text_kind.into())?;
        let mut target = Self::read_text(text, &text_kind)?;
        target.tied |= config.or("tie_word_embeddings", ties)?;
        target.conventions.is_multimodal = true;
        Ok(target)
    }

    fn read_text(config: Json, kind: &str) -> Result<Self> {
        let Some((_, read)) = READERS.iter().find(|(name, _)| *name == kind) else {
            return Err(Error::Unsupported(format!(
                "{}: the native runtime runs Llama, Mistral, Gemma 3 and 4, Qwen2, 3 and 3.5, and LFM2 models, not {kind:?}",
                config.source
            )));
        };
        refuse_unimplemented_keys(&config)?;
        let mut target = read(config)?;
        arrange_caches(&mut target.spec);
        Ok(target)
    }

    /// Describes a model that treats its embeddings and its logits plainly. `ties` is the family's default.
    fn new(spec: ModelSpec, config: &Json, ties: bool) -> Result<Self> {
        let tied = config.or("tie_word_embeddings", ties)?;
        Ok(Self {
            spec,
            tied,
            embedding_scale: 1.0,
            softcap: None,
            mtp_head: None,
            conventions: Conventions::default(),
        })
    }
}

/// Gives the sliding layers a cache of their own, whose old pages can be given back, and drops any unused cache.
fn arrange_caches(spec: &mut ModelSpec) {
    let (described, max_positions) = (std::mem::take(&mut spec.caches), spec.max_positions);
    let mut kinds = Vec::new();
    for attention in spec.attentions_mut() {
        attention.window = attention.window.filter(|&window| window < max_positions);
        let kind = (attention.cache, attention.window.is_some());
        attention.cache = kinds.iter().position(|&known| known == kind).unwrap_or(kinds.len());
        kinds.extend((attention.cache == kinds.len()).then_some(kind));
    }
    spec.caches = kinds.iter().map(|&(cache, _)| described[cache].clone()).collect();
}

/// Fails with the first of these settings that the config has, unless none has.
fn refuse(config: &Json, settings: &[(&str, bool)]) -> Result<()> {
    let Some((setting, _)) = settings.iter().find(|(_, is_set)| *is_set) else { return Ok(()) };
    Err(Error::Unsupported(format!(
        "{}: the native runtime does not implement {setting} for this model",
        config.source
    )))
}

/// transformers loads and masks all models with shared code, which honours keys that a model's own class does not list.
fn refuse_unimplemented_keys(config: &Json) -> Result<()> {
    ensure!(
        !config.has("quantization_config"),
        Unsupported,
        "{}: the native runtime reads quantised weights only from GGUF files",
        config.source
    );
    let settings = [
        ("is_causal: false", !config.or("is_causal", true)?),
        ("attention_chunk_size", config.has("attention_chunk_size")),
        ("kv_sharing_modes", config.has("kv_sharing_modes")),
        ("transformers_weights", config.has("transformers_weights")),
    ];
    refuse(config, &settings)
}

/// Reads a decoder whose attention layers are all alike but for their windows, and refuses the keys by which
/// transformers would make them differ.
fn read_uniform_decoder(config: &Json) -> Result<DecoderConfig> {
    let has_layer_overrides = config.optional_child("per_layer_config")?.is_some_and(|layers| !layers.is_empty());
    let has_rotary_by_layer = config.optional_child("rope_parameters")?.is_some_and(|rope| rope.has("full_attention"));
    let settings = [
        ("num_kv_shared_layers", config.or("num_kv_shared_layers", 0)? > 0),
        ("per_layer_config", has_layer_overrides),
        ("rope_parameters by layer type", has_rotary_by_layer),
    ];
    refuse(config, &settings)?;
    DecoderConfig::read_qwen3(config)
}

/// Refuses a window in a model whose layers have none, since transformers' cache would then slide all the same.
fn refuse_window(config: &Json, decoder: &mut DecoderConfig) -> Result<()> {
    let window = decoder.window.take();
    refuse(config, &[("sliding_window", window.is_some_and(|window| window < decoder.max_positions))])
}

/// Fails if layers slide, and the config gives them no window.
fn require_window(config: &Json, slides: &[bool]) -> Result<()> {
    if slides.contains(&true) { config.size("sliding_window").map(drop) } else { Ok(()) }
}

/// Reads a mixture whose experts are like `mlp` but for their size, and whose rows take their best by a softmax.
fn read_experts(config: &Json, top_k_key: &str, mlp: GatedMlpSpec, normalizes: bool) -> Result<ExpertsSpec> {
    let (count, top_k) = (config.size("num_experts")?, config.size(top_k_key)?);
    ensure!(
        top_k <= count && count <= MAX_EXPERTS,
        Checkpoint,
        "{}: num_experts must be from {top_k_key}, which is {top_k}, to {MAX_EXPERTS}; got {count}",
        config.source
    );
    Ok(ExpertsSpec {
        count,
        mlp: GatedMlpSpec { intermediate: config.size("moe_intermediate_size")?, bias: false, ..mlp },
        routing: RoutingRule { top_k, scoring: Scoring::Softmax, normalization_eps: normalizes.then_some(0.0) },
        has_selection_bias: false,
        scale: 1.0,
    })
}
