//! Llama and Mistral.

use super::{TargetConfig, read_uniform_decoder, refuse, refuse_window, require_window};
use crate::Result;
use crate::backend::QueryGrowth;
use crate::checkpoint::decoder::DecoderConfig;
use crate::checkpoint::{Json, Rope};

pub(super) fn read_llama(mut config: Json) -> Result<TargetConfig> {
    config.set_defaults(&[("max_position_embeddings", 2048)]);
    let mut decoder = read_uniform_decoder(&config)?;
    refuse_window(&config, &mut decoder)?;
    decoder.attention.qk_norm = false;
    TargetConfig::new(decoder.into_spec(), &config, false)
}

/// Reads Ministral 8B too, which differs only in that it has `layer_types`.
pub(super) fn read_mistral(mut config: Json) -> Result<TargetConfig> {
    config.set_defaults(&[("max_position_embeddings", 131_072), ("sliding_window", 4096)]);
    TargetConfig::new(read_mistral_decoder(&mut config)?.into_spec(), &config, false)
}

pub(super) fn read_ministral3(mut config: Json) -> Result<TargetConfig> {
    config.set_defaults(&[("max_position_embeddings", 262_144), ("head_dim", 128)]);
    config.set_defaults(&[("rms_norm_eps", 1e-5)]);
    refuse(&config, &[("layer_types", config.has("layer_types"))])?;
    let rope = Rope::settings(&config)?;
    refuse(&config, &[("rope_parameters without llama_4_scaling_beta", !rope.has("llama_4_scaling_beta"))])?;
    let mut decoder = read_mistral_decoder(&mut config)?;
    decoder.attention.query_growth = Some(QueryGrowth {
        rate: rope.required("llama_4_scaling_beta")?,
        period: rope.size("original_max_position_embeddings")? as u32,
    });
    TargetConfig::new(decoder.into_spec(), &config, false)
}

fn read_mistral_decoder(config: &mut Json) -> Result<DecoderConfig> {
    config.set_defaults(&[("num_key_value_heads", 8)]);
    let mut decoder = read_uniform_decoder(config)?;
    if !config.has("layer_types") {
        decoder.sliding.fill(config.has("sliding_window"));
    }
    require_window(config, &decoder.sliding)?;
    let attention = &mut decoder.attention;
    (attention.qk_norm, attention.qkv_bias, attention.out_bias, decoder.mlp.bias) = (false, false, false, false);
    Ok(decoder)
}
