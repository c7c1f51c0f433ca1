//! Qwen2, Qwen3 and Qwen3.5, dense and with experts.

use super::{TargetConfig, read_experts, read_uniform_decoder, refuse_window};
use crate::backend::{ConvolutionKind, ConvolutionShape, DeltaShape};
use crate::checkpoint::decoder::{DecoderConfig, count_layers, read_layer_types};
use crate::checkpoint::{FeedForwardSpec, GatedMlpSpec, Json, MixerSpec, Rope};
use crate::{Result, ensure};

pub(super) fn read_qwen2(mut config: Json) -> Result<TargetConfig> {
    let mut decoder = read_decoder(&mut config)?;
    let attention = &mut decoder.attention;
    (attention.qk_norm, attention.qkv_bias, attention.out_bias) = (false, true, false);
    TargetConfig::new(decoder.into_spec(), &config, false)
}

pub(super) fn read_qwen3(mut config: Json) -> Result<TargetConfig> {
    config.set_defaults(&[("head_dim", 128)]);
    TargetConfig::new(read_decoder(&mut config)?.into_spec(), &config, false)
}

pub(super) fn read_qwen3_moe(mut config: Json) -> Result<TargetConfig> {
    if let Some(count) = config.optional::<usize>("num_local_experts")? {
        config.set("num_experts", count.into());
    }
    config.set_defaults(&[("num_key_value_heads", 4), ("intermediate_size", 6144), ("moe_intermediate_size", 768)]);
    config.set_defaults(&[("num_experts", 128), ("num_experts_per_tok", 8)]);
    let mut decoder = read_decoder(&mut config)?;
    decoder.sliding.fill(true);
    let experts = read_experts(&config, "num_experts_per_tok", decoder.mlp, config.or("norm_topk_prob", false)?)?;
    let dense_layers: Vec<usize> = config.or("mlp_only_layers", Vec::new())?;
    let step = config.size_or("decoder_sparse_step", 1)?;
    let mut spec = decoder.into_spec();
    for (index, layer) in spec.layers.iter_mut().enumerate() {
        if (index + 1).is_multiple_of(step) && !dense_layers.contains(&index) {
            layer.feed_forward = FeedForwardSpec::Experts { experts, shared: None };
        }
    }
    TargetConfig::new(spec, &config, false)
}

fn read_decoder(config: &mut Json) -> Result<DecoderConfig> {
    config.set_defaults(&[("max_position_embeddings", 32_768), ("sliding_window", 4096), ("num_key_value_heads", 32)]);
    let mut decoder = read_uniform_decoder(config)?;
    decoder.mlp.bias = false;
    if !config.or("use_sliding_window", false)? {
        decoder.window = None;
    } else if !config.has("layer_types") {
        decoder.slide_upper_layers(config)?;
    }
    Ok(decoder)
}

pub(super) fn read_qwen3_5(mut config: Json) -> Result<TargetConfig> {
    config.set_defaults(&[("num_key_value_heads", 4)]);
    read_hybrid(config, |_, mlp| Ok(FeedForwardSpec::GatedMlp(mlp)))
}

pub(super) fn read_qwen3_5_moe(mut config: Json) -> Result<TargetConfig> {
    config.set_defaults(&[("num_key_value_heads", 2), ("num_experts", 256), ("num_experts_per_tok", 8)]);
    config.set_defaults(&[("moe_intermediate_size", 512), ("shared_expert_intermediate_size", 512)]);
    config.set("intermediate_size", config.size("shared_expert_intermediate_size")?.into());
    read_hybrid(config, |config, mlp| {
        Ok(FeedForwardSpec::Experts {
            experts: read_experts(config, "num_experts_per_tok", mlp, true)?,
            shared: Some(mlp),
        })
    })
}

/// Reads Qwen3.5's layers, in which gated attention and linear attention take turns.
fn read_hybrid(
    mut config: Json,
    read_feed_forward: fn(&Json, GatedMlpSpec) -> Result<FeedForwardSpec>,
) -> Result<TargetConfig> {
    config.set_defaults(&[("max_position_embeddings", 32_768), ("head_dim", 256)]);
    let is_linear = match read_layer_types(&config, "linear_attention")? {
        Some(is_linear) => is_linear,
        None => {
            let interval = config.size_or("full_attention_interval", 4)?;
            (1..=count_layers(&config)?).map(|number| !number.is_multiple_of(interval)).collect()
        }
    };
    config.remove("layer_types");
    let rotated_share = Rope::take_partial_factor(&mut config, 0.25)?;
    let mut decoder = read_uniform_decoder(&config)?;
    refuse_window(&config, &mut decoder)?;
    let rotated = (decoder.cache.head_dim as f64 * rotated_share) as usize;
    ensure!(
        (2..=decoder.cache.head_dim).contains(&rotated) && rotated.is_multiple_of(2),
        Checkpoint,
        "{}: partial_rotary_factor {rotated_share} must leave an even part of head_dim",
        config.source
    );
    (decoder.cache.rope, _) = Rope::read(&config, rotated)?;
    (decoder.attention.has_output_gate, decoder.mlp.bias) = (true, false);

    let (delta_net, feed_forward) = (read_delta_net(&config)?, read_feed_forward(&config, decoder.mlp)?);
    let mut spec = decoder.into_spec();
    for (layer, is_linear) in spec.layers.iter_mut().zip(is_linear) {
        layer.feed_forward = feed_forward;
        if is_linear {
            layer.mixer = delta_net;
        }
    }
    let mut target = TargetConfig::new(spec, &config, false)?;
    target.conventions.norms_lack_one = true;
    Ok(target)
}

fn read_delta_net(config: &Json) -> Result<MixerSpec> {
    let rule = DeltaShape {
        key_heads: config.size_or("linear_num_key_heads", 16)?,
        value_heads: config.size_or("linear_num_value_heads", 32)?,
        key_dim: config.size_or("linear_key_head_dim", 128)?,
        value_dim: config.size_or("linear_value_head_dim", 128)?,
        is_tiled: false,
    };
    ensure!(
        rule.value_heads.is_multiple_of(rule.key_heads),
        Checkpoint,
        "{}: {} linear value heads cannot share {} key heads",
        config.source,
        rule.value_heads,
        rule.key_heads
    );
    let taps = config.size_or("linear_conv_kernel_dim", 4)?;
    let convolution = ConvolutionShape { kind: ConvolutionKind::Silu, channels: rule.qkv_width(), taps };
    Ok(MixerSpec::DeltaNet { convolution, rule })
}
