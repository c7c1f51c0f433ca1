//! Gemma 3 and Gemma 4, whose sliding and full layers differ in their rotations, and in Gemma 4 in their heads.

use serde_json::{Map, Value, json};

use super::{TargetConfig, read_experts, refuse, require_window};
use crate::checkpoint::decoder::{DecoderConfig, count_layers, read_layer_types};
use crate::checkpoint::{AttentionSpec, FeedForwardSpec, Json, MixerSpec, ModelSpec};
use crate::{Result, ensure};

const FULL: &str = "full_attention";
const SLIDING: &str = "sliding_attention";
const DEFAULTS: [(&str, usize); 8] = [
    ("hidden_size", 2304),
    ("intermediate_size", 9216),
    ("num_attention_heads", 8),
    ("num_key_value_heads", 4),
    ("head_dim", 256),
    ("max_position_embeddings", 131_072),
    ("vocab_size", 262_144),
    ("num_hidden_layers", 30),
];
/// The keys in which Gemma 4's `per_layer_config` lets layers differ.
const HEAD_KEYS: [&str; 2] = ["head_dim", "num_key_value_heads"];

pub(super) fn read_gemma3(mut config: Json) -> Result<TargetConfig> {
    config.set_defaults(&[("vocab_size", 262_208), ("num_hidden_layers", 26), ("sliding_window", 4096)]);
    config.set_defaults(&DEFAULTS);
    let has_layer_overrides = config.optional_child("per_layer_config")?.is_some_and(|layers| !layers.is_empty());
    let settings = [
        ("use_bidirectional_attention", config.or("use_bidirectional_attention", false)?),
        ("attn_logit_softcapping", config.has("attn_logit_softcapping")),
        ("per_layer_config", has_layer_overrides),
    ];
    refuse(&config, &settings)?;
    let slides = read_sliding_layers(&config, config.size_or("sliding_window_pattern", 6)?)?;

    // Older configs give the full layers' scaling, and each kind's theta, at the top.
    let (mut full_rope, mut sliding_rope) = (rope_of(&config, FULL)?, rope_of(&config, SLIDING)?);
    full_rope.extend(config.or("rope_scaling", Map::new())?);
    full_rope.entry("rope_theta").or_insert(config.or("rope_theta", 1e6)?.into());
    sliding_rope.entry("rope_theta").or_insert(config.or("rope_local_base_freq", 1e4)?.into());
    let read = |rope| DecoderConfig::read_gemma3(&with_rope(&config, rope));
    let mut target = finish(join(read(full_rope)?, read(sliding_rope)?, slides), &config)?;
    target.conventions.norms_lack_one = true;
    Ok(target)
}

/// The 12B model has a class of its own, without experts or per-layer embeddings.
pub(super) fn read_gemma4_unified(mut config: Json) -> Result<TargetConfig> {
    config.set_defaults(&[("max_position_embeddings", 262_144), ("sliding_window", 1024)]);
    config.set("hidden_size_per_layer_input", 0.into());
    config.remove("enable_moe_block");
    read_gemma4(config)
}

pub(super) fn read_gemma4(mut config: Json) -> Result<TargetConfig> {
    config.set_defaults(&[("sliding_window", 512), ("hidden_size_per_layer_input", 256), ("global_head_dim", 512)]);
    config.set_defaults(&DEFAULTS);
    let is_bidirectional = config.optional::<String>("use_bidirectional_attention")?.is_some_and(|what| what == "all");
    refuse(&config, &[("use_bidirectional_attention: \"all\"", is_bidirectional)])?;
    if !config.has("rope_parameters") {
        let full = json!({"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6});
        config.set("rope_parameters", json!({FULL: full, SLIDING: {"rope_theta": 1e4}}));
    }
    let mut slides = read_sliding_layers(&config, 6)?;
    // transformers makes the last layer full, whatever the config says.
    *slides.last_mut().expect("a model has layers") = false;

    let read = |is_sliding: bool| -> Result<_> {
        let mut own = with_rope(&config, rope_of(&config, if is_sliding { SLIDING } else { FULL })?);
        for (key, value) in read_heads(&config, &slides, is_sliding)? {
            own.set(key, value.into());
        }
        let keys_are_values = !is_sliding && config.or("attention_k_eq_v", false)?;
        DecoderConfig::read_gemma4(&own, "head_dim", own.size("num_key_value_heads")?, keys_are_values)
    };
    let mut spec = join(read(false)?, read(true)?, slides);
    share_keys_and_values(&mut spec, &config)?;
    if config.or("enable_moe_block", false)? {
        for layer in &mut spec.layers {
            let FeedForwardSpec::GatedMlp(mlp) = layer.feed_forward else {
                unreachable!("the layers are dense so far")
            };
            let experts = read_experts(&config, "top_k_experts", mlp, true)?;
            layer.feed_forward = FeedForwardSpec::MlpBesideExperts { mlp, experts };
        }
    }
    if config.or("hidden_size_per_layer_input", 0)? > 0 {
        let differs = config.size_or("vocab_size_per_layer_input", 262_144)? != spec.vocab;
        refuse(&config, &[("a vocab_size_per_layer_input other than vocab_size", differs)])?;
        spec.layer_input_width = Some(config.size("hidden_size_per_layer_input")?);
    }
    finish(spec, &config)
}

/// Returns whether each layer slides. Without `layer_types`, all do but the last of every `period`.
fn read_sliding_layers(config: &Json, period: usize) -> Result<Vec<bool>> {
    let by_period = (1..=count_layers(config)?).map(|number| !number.is_multiple_of(period));
    let slides = read_layer_types(config, SLIDING)?.unwrap_or_else(|| by_period.collect());
    require_window(config, &slides).map(|()| slides)
}

fn rope_of(config: &Json, layer_type: &str) -> Result<Map<String, Value>> {
    config.optional_child("rope_parameters")?.map_or(Ok(Map::new()), |all| all.or(layer_type, Map::new()))
}

/// Returns the config as it would be if all layers had these rotary settings.
fn with_rope(config: &Json, rope: Map<String, Value>) -> Json {
    let mut own = config.clone();
    own.remove("rope_scaling");
    own.set("rope_parameters", rope.into());
    own
}

/// Returns the [`HEAD_KEYS`] of Gemma 4's sliding layers or of its full ones, with their values.
fn read_heads(config: &Json, slides: &[bool], is_sliding: bool) -> Result<Vec<(&'static str, usize)>> {
    let Some(by_layer) = config.optional_child("per_layer_config")? else {
        let has_own_heads = config.or("attention_k_eq_v", false)? && config.has("num_global_key_value_heads");
        let keys = ["global_head_dim", if has_own_heads { "num_global_key_value_heads" } else { HEAD_KEYS[1] }];
        let sources = HEAD_KEYS.into_iter().zip(if is_sliding { HEAD_KEYS } else { keys });
        return sources.map(|(key, source)| Ok((key, config.size(source)?))).collect();
    };
    let mut found = Vec::new();
    for index in (0..slides.len()).filter(|&index| slides[index] == is_sliding) {
        // The keys are layers' numbers, which may have leading zeros.
        let own = by_layer.keys().find(|key| key.parse() == Ok(index)).map(|key| by_layer.child(key)).transpose()?;
        let other_key = own.iter().flat_map(Json::keys).find(|key| !HEAD_KEYS.contains(key));
        refuse(config, &[(&format!("{:?} in per_layer_config", other_key.unwrap_or_default()), other_key.is_some())])?;
        let read = |key| Ok((key, own.as_ref().filter(|own| own.has(key)).unwrap_or(config).size(key)?));
        let heads = HEAD_KEYS.into_iter().map(read).collect::<Result<Vec<_>>>()?;
        refuse(
            config,
            &[("a per_layer_config in which layers of one type differ", !found.is_empty() && found != heads)],
        )?;
        found = heads;
    }
    Ok(found)
}

/// Makes the spec whose layers are those of `sliding` where `slides` says so, and otherwise those of `full`.
fn join(mut full: DecoderConfig, sliding: DecoderConfig, slides: Vec<bool>) -> ModelSpec {
    full.sliding.fill(false);
    let mut spec = full.into_spec();
    let attention = AttentionSpec { cache: spec.caches.len(), window: sliding.window, ..sliding.attention };
    for (layer, _) in spec.layers.iter_mut().zip(slides).filter(|(_, slides)| *slides) {
        layer.mixer = MixerSpec::Attention(attention);
    }
    spec.caches.push(sliding.cache);
    // Gemma states its context with the full layers' scaling included.
    spec.max_positions = spec.max_positions.min(sliding.max_positions);
    spec
}

/// Lets Gemma 4's last layers attend to the keys and values of earlier ones.
fn share_keys_and_values(spec: &mut ModelSpec, config: &Json) -> Result<()> {
    let first = spec.layers.len().saturating_sub(config.or("num_kv_shared_layers", 0)?);
    let has_source = |attention: &AttentionSpec| spec.writers_before(attention.cache, first) > 0;
    ensure!(
        spec.layers[first..].iter().filter_map(|layer| layer.attention()).all(has_source),
        Checkpoint,
        "{}: num_kv_shared_layers leaves no layer of some type to compute the keys and values",
        config.source
    );
    let widening = if config.or("use_double_wide_mlp", false)? { 2 } else { 1 };
    for layer in &mut spec.layers[first..] {
        if let (MixerSpec::Attention(attention), FeedForwardSpec::GatedMlp(mlp)) =
            (&mut layer.mixer, &mut layer.feed_forward)
        {
            attention.reuses_kv = true;
            mlp.intermediate *= widening;
        }
    }
    Ok(())
}

fn finish(spec: ModelSpec, config: &Json) -> Result<TargetConfig> {
    let softcap: Option<f32> = config.optional("final_logit_softcapping")?;
    ensure!(
        softcap.is_none_or(|cap| cap > 0.0 && cap.is_normal()),
        Checkpoint,
        "{}: final_logit_softcapping must be positive, or null",
        config.source
    );
    let embedding_scale = (spec.hidden as f32).sqrt();
    Ok(TargetConfig { embedding_scale, softcap, ..TargetConfig::new(spec, config, true)? })
}
