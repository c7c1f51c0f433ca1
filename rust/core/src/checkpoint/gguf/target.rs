//! A GGUF file as a target: what its tensors add to its config, and where their layout differs from transformers'.

use super::Gguf;
use super::names::Names;
use crate::checkpoint::chain::find_mtp_head;
use crate::checkpoint::names::separate_experts;
use crate::checkpoint::weights::Conversion;
use crate::checkpoint::{FeedForwardSpec, MixerSpec, ModelSpec, TargetConfig, Weights};
use crate::{Result, ensure};

/// Llama 3's rotary scaling, and the share of Gemma 4's pairs that turn, are stored as this tensor. It holds a divisor
/// for each frequency of the full layers.
const FREQUENCY_DIVISORS: &str = "rope_freqs.weight";

impl Gguf {
    /// Returns the model's spec and its tensors.
    pub(in crate::checkpoint) fn into_target(self) -> Result<(TargetConfig, Weights)> {
        let mut target = TargetConfig::from_json(self.config()?)?;
        let (spec, source, architecture) = (&mut target.spec, self.metadata.source.clone(), self.architecture()?);
        let blocks = self.metadata.size(&format!("{architecture}.block_count"))?;
        let mut weights = self.into_weights();
        // The blocks after the model's own layers predict further tokens.
        let is_beyond =
            |name: &str| layer_number(name).is_some_and(|layer| (spec.layers.len()..blocks).contains(&layer));
        let beyond = weights.split_off(is_beyond);
        separate_experts(&mut weights)?;
        for index in 0..spec.layers.len() {
            adapt_layer(spec, index, &mut weights)?;
        }
        if architecture == "llama" || architecture == "mistral3" {
            let is_rotated = |name: &str| name.contains(".q_proj.") || name.contains(".k_proj.");
            weights.convert(is_rotated, Conversion::SeparatePairs { head_dim: spec.caches[0].head_dim });
        }
        if let Some(last) =
            spec.layers.last().and_then(|layer| layer.attention()).filter(|_| weights.has(FREQUENCY_DIVISORS))
        {
            let frequencies = &mut spec.caches[last.cache].rope.frequencies;
            let divisors = weights.vector(FREQUENCY_DIVISORS, frequencies.len())?;
            frequencies.iter_mut().zip(divisors).for_each(|(frequency, divisor)| *frequency /= divisor);
            ensure!(
                frequencies.iter().all(|frequency| frequency.is_finite()),
                Checkpoint,
                "{source}: {FREQUENCY_DIVISORS} must be positive; download or copy the file again"
            );
        }
        target.mtp_head = find_mtp_head(spec, name_mtp_head(beyond, spec.layers.len(), Names::of(&architecture)));
        Ok((target, weights))
    }
}

/// Gives the tensors of a head for multi-token prediction, which is block number `block`, a chain drafter's names.
fn name_mtp_head(mut weights: Weights, block: usize, names: Names) -> Weights {
    let own_parts = [
        ("eh_proj", "fc"),
        ("enorm", "pre_fc_norm_embedding"),
        ("hnorm", "pre_fc_norm_hidden"),
        ("shared_head_norm", "norm"),
        ("embed_tokens", "embed_tokens"),
        ("shared_head_head", "lm_head"),
    ];
    let own_parts = own_parts.map(|(stored, ours)| [format!("blk.{block}.nextn.{stored}."), format!("{ours}.")]);
    let prefixes = [&own_parts[..], &[[format!("model.layers.{block}."), "layers.0.".into()]]].concat();
    let translate = move |name: &str, from: usize, to: usize| {
        let translated =
            prefixes.iter().find_map(|pair| Some(format!("{}{}", pair[to], name.strip_prefix(&pair[from])?)));
        translated.unwrap_or_else(|| name.to_owned())
    };
    let back = translate.clone();
    weights.rename(|stored| Some(translate(stored, 0, 1)), move |ours| names.stored(&back(ours, 1, 0)));
    weights
}

fn layer_number(name: &str) -> Option<usize> {
    name.strip_prefix("model.layers.").or(name.strip_prefix("blk."))?.split_once('.')?.0.parse().ok()
}

/// Separates a layer's fused projections, and notes which biases it has.
fn adapt_layer(spec: &mut ModelSpec, index: usize, weights: &mut Weights) -> Result<()> {
    let (name, layer) = (|part: &str| format!("model.layers.{index}.{part}"), &mut spec.layers[index]);
    let split = |weights: &mut Weights, whole: &str, parts: &[(&str, usize)]| {
        ["weight", "bias"].into_iter().try_for_each(|parameter| {
            let parts = parts.iter().map(|(part, rows)| (name(&format!("{part}.{parameter}")), *rows));
            weights.split(&name(&format!("{whole}.{parameter}")), parts.collect())
        })
    };
    match &mut layer.mixer {
        MixerSpec::Attention(attention) => {
            let cache = &spec.caches[attention.cache];
            let queries = (attention.query_heads * cache.head_dim) << usize::from(attention.has_output_gate);
            let keys = cache.kv_heads * cache.head_dim;
            let parts = [("self_attn.q_proj", queries), ("self_attn.k_proj", keys), ("self_attn.v_proj", keys)];
            split(weights, "qkv", &parts)?;
            attention.qkv_bias = weights.has(&name("self_attn.q_proj.bias"));
            attention.out_bias = weights.has(&name("self_attn.o_proj.bias"));
        }
        MixerSpec::ShortConvolution { bias, .. } => *bias = weights.has(&name("conv.conv.bias")),
        MixerSpec::DeltaNet { rule, .. } => {
            // The converter reorders everything that belongs to a value head.
            rule.is_tiled = true;
            let (qkv, heads) = (("linear_attn.in_proj_qkv", rule.qkv_width()), rule.value_heads);
            split(weights, "qkv", &[qkv])?;
            split(weights, "qkv_gate", &[qkv, ("linear_attn.in_proj_z", rule.value_width())])?;
            split(weights, "beta_alpha", &[("linear_attn.in_proj_b", heads), ("linear_attn.in_proj_a", heads)])?;
        }
    }
    if let FeedForwardSpec::GatedMlp(mlp) = &mut layer.feed_forward {
        mlp.bias = weights.has(&name("mlp.up_proj.bias"));
    }
    Ok(())
}
