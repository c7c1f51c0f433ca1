//! LFM2 and LFM2.5, dense and with experts.

use super::{TargetConfig, read_experts, read_uniform_decoder, refuse_window};
use crate::Result;
use crate::backend::{ConvolutionKind, ConvolutionShape, RoutingRule, Scoring};
use crate::checkpoint::decoder::{count_layers, read_layer_types};
use crate::checkpoint::{ExpertsSpec, FeedForwardSpec, Json, MixerSpec};

/// These parts of its tensors' names, and then what other families call them.
const NAMES: &[[&str; 2]] = &[
    ["model.embedding_norm.", "model.norm."],
    [".operator_norm.", ".input_layernorm."],
    [".ffn_norm.", ".post_attention_layernorm."],
    [".self_attn.out_proj.", ".self_attn.o_proj."],
    [".q_layernorm.", ".q_norm."],
    [".k_layernorm.", ".k_norm."],
    [".feed_forward.", ".mlp."],
    [".w1.", ".gate_proj."],
    [".w3.", ".up_proj."],
    [".w2.", ".down_proj."],
];

pub(super) fn read_lfm2(mut config: Json) -> Result<TargetConfig> {
    config.set_defaults(&[("block_ffn_dim_multiplier", 1.0)]);
    let mut intermediate = config.size_or("block_ff_dim", config.size_or("intermediate_size", 12_288)?)?;
    if config.or("block_auto_adjust_ff_dim", true)? {
        intermediate = 2 * intermediate / 3;
        if let Some(factor) = config.optional::<f64>("block_ffn_dim_multiplier")? {
            let multiple = config.size_or("block_multiple_of", 256)?;
            intermediate = ((factor * intermediate as f64) as u32 as usize).next_multiple_of(multiple);
        }
    }
    config.set("intermediate_size", intermediate.into());
    read_layers(config)
}

pub(super) fn read_lfm2_moe(mut config: Json) -> Result<TargetConfig> {
    config.set_defaults(&[("intermediate_size", 7168), ("moe_intermediate_size", 1792)]);
    config.set_defaults(&[("num_experts", 32), ("num_experts_per_tok", 4)]);
    let mut target = read_layers(config.clone())?;
    for layer in target.spec.layers.iter_mut().skip(config.or("num_dense_layers", 2)?) {
        let FeedForwardSpec::GatedMlp(mlp) = layer.feed_forward else { unreachable!("the layers are dense so far") };
        let plain = read_experts(&config, "num_experts_per_tok", mlp, false)?;
        let normalization_eps = config.or("norm_topk_prob", true)?.then_some(1e-6);
        let experts = ExpertsSpec {
            routing: RoutingRule { scoring: Scoring::Sigmoid, normalization_eps, ..plain.routing },
            has_selection_bias: config.or("use_expert_bias", true)?,
            scale: config.or("routed_scaling_factor", 1.0)?,
            ..plain
        };
        layer.feed_forward = FeedForwardSpec::Experts { experts, shared: None };
    }
    Ok(target)
}

fn read_layers(mut config: Json) -> Result<TargetConfig> {
    config.set_defaults(&[("max_position_embeddings", 128_000), ("num_key_value_heads", 8), ("rope_theta", 1_000_000)]);
    config.set("rms_norm_eps", config.or("norm_eps", 1e-5)?.into());
    let is_convolution = match read_layer_types(&config, "conv")? {
        Some(is_convolution) => is_convolution,
        None => {
            let attending: Option<Vec<usize>> = config.optional("full_attn_idxs")?;
            (0..count_layers(&config)?)
                .map(|index| attending.as_ref().is_some_and(|all| !all.contains(&index)))
                .collect()
        }
    };
    config.remove("layer_types");
    let mut decoder = read_uniform_decoder(&config)?;
    refuse_window(&config, &mut decoder)?;
    (decoder.attention.qkv_bias, decoder.attention.out_bias, decoder.mlp.bias) = (false, false, false);

    let taps = config.size_or("conv_L_cache", 3)?;
    let shape = ConvolutionShape { kind: ConvolutionKind::Gated, channels: decoder.hidden, taps };
    let convolution = MixerSpec::ShortConvolution { shape, bias: config.or("conv_bias", false)? };
    let mut spec = decoder.into_spec();
    for (layer, _) in spec.layers.iter_mut().zip(is_convolution).filter(|(_, is_convolution)| *is_convolution) {
        layer.mixer = convolution;
    }
    let mut target = TargetConfig::new(spec, &config, true)?;
    target.tied = config.or("tie_embedding", target.tied)?;
    target.conventions.names = NAMES;
    Ok(target)
}
