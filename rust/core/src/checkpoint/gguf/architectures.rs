//! The settings that are particular to each of GGUF's architectures, as keys of transformers' configs.
//!
//! Where a file leaves something unsaid, such as whether the experts' weights are normalised, llama.cpp's choice holds.

use serde_json::{Map, Value, json};

use super::settings::Settings;
use crate::Result;
use crate::checkpoint::Json;

const KV_HEADS: &str = "attention.head_count_kv";
const INTERMEDIATE: &str = "feed_forward_length";
const EXPERT_INTERMEDIATE: &str = "expert_feed_forward_length";

#[derive(Clone, Copy)]
pub(super) struct Architecture {
    pub name: &'static str,
    pub model_type: &'static str,
    pub class: &'static str,
    pub translate: fn(&mut Translation) -> Result<()>,
}

const fn architecture(
    [name, model_type, class]: [&'static str; 3],
    translate: fn(&mut Translation) -> Result<()>,
) -> Architecture {
    Architecture { name, model_type, class, translate }
}

/// Mistral 7B, Nemo and Ministral 8B have Llama's architecture.
pub(super) const ARCHITECTURES: [Architecture; 11] = [
    architecture(["llama", "llama", "LlamaForCausalLM"], dense),
    architecture(["mistral3", "mistral", "MistralForCausalLM"], mistral3),
    architecture(["qwen2", "qwen2", "Qwen2ForCausalLM"], dense),
    architecture(["qwen3", "qwen3", "Qwen3ForCausalLM"], dense),
    architecture(["qwen3moe", "qwen3_moe", "Qwen3MoeForCausalLM"], qwen3_moe),
    architecture(["qwen35", "qwen3_5_text", "Qwen3_5ForCausalLM"], qwen3_5),
    architecture(["qwen35moe", "qwen3_5_moe_text", "Qwen3_5MoeForCausalLM"], qwen3_5_moe),
    architecture(["gemma3", "gemma3_text", "Gemma3ForCausalLM"], gemma3),
    architecture(["gemma4", "gemma4_text", "Gemma4ForCausalLM"], gemma4),
    architecture(["lfm2", "lfm2", "Lfm2ForCausalLM"], lfm2),
    architecture(["lfm2moe", "lfm2_moe", "Lfm2MoeForCausalLM"], lfm2_moe),
];

/// A file's settings, and the config that has been made of them so far.
pub(super) struct Translation<'a> {
    pub settings: Settings<'a>,
    pub config: Json,
    pub layers: usize,
    pub head_dim: usize,
    pub has_tensor: &'a dyn Fn(&str) -> bool,
}

impl Translation<'_> {
    fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.config.set(key, value.into());
    }

    /// Copies sizes, each from the end of a setting's key to a key of the config.
    fn copy(&mut self, sizes: &[(&str, &str)]) -> Result<()> {
        sizes.iter().try_for_each(|&(end, key)| self.settings.size(end).map(|size| self.set(key, size)))
    }

    /// Sets `layer_types`, in which the layers that are not full attention are of the type `other`.
    fn set_layer_types(&mut self, other: &str, is_other: impl Iterator<Item = bool>) {
        self.set(
            "layer_types",
            Value::from_iter(is_other.map(|is_other| if is_other { other } else { "full_attention" })),
        );
    }

    fn copy_kv_heads(&mut self) -> Result<()> {
        let heads = self.settings.size_or(KV_HEADS, self.config.size("num_attention_heads")?)?;
        self.set("num_key_value_heads", heads);
        Ok(())
    }

    fn copy_experts(&mut self, top_k_key: &str) -> Result<()> {
        self.copy(&[("expert_count", "num_experts"), ("expert_used_count", top_k_key)])?;
        self.set("norm_topk_prob", true);
        self.copy(&[(EXPERT_INTERMEDIATE, "moe_intermediate_size")])
    }
}

fn dense(model: &mut Translation) -> Result<()> {
    model.copy(&[(INTERMEDIATE, "intermediate_size")])?;
    model.copy_kv_heads()
}

fn mistral3(model: &mut Translation) -> Result<()> {
    model.set("sliding_window", Value::Null);
    let mut rope: Map<String, Value> = model.config.required("rope_parameters")?;
    if let Some(multiplier) = model.settings.optional::<f64>("rope.scaling.yarn_log_multiplier")? {
        rope.extend([("mscale".into(), 1.0.into()), ("mscale_all_dim".into(), multiplier.into())]);
    }
    if let Some(rate) = model.settings.optional::<f64>("attention.temperature_scale")?.filter(|&rate| rate != 0.0) {
        rope.insert("llama_4_scaling_beta".into(), rate.into());
        model.set("model_type", "ministral3");
        model.set("architectures", json!(["Ministral3ForCausalLM"]));
    }
    model.set("rope_parameters", rope);
    dense(model)
}

fn qwen3_moe(model: &mut Translation) -> Result<()> {
    model.settings.allow("expert_shared_feed_forward_length", 0)?;
    model.copy_experts("num_experts_per_tok")?;
    dense(model)
}

fn qwen3_5(model: &mut Translation) -> Result<()> {
    dense(model)?;
    linear_attention(model)
}

fn qwen3_5_moe(model: &mut Translation) -> Result<()> {
    model.settings.ignore(INTERMEDIATE);
    model.copy(&[("expert_shared_feed_forward_length", "shared_expert_intermediate_size")])?;
    model.copy_experts("num_experts_per_tok")?;
    model.copy_kv_heads()?;
    linear_attention(model)
}

fn linear_attention(model: &mut Translation) -> Result<()> {
    let layers = model.layers.saturating_sub(model.settings.optional("nextn_predict_layers")?.unwrap_or(0));
    model.set("num_hidden_layers", layers);
    let interval = model.settings.size_or("full_attention_interval", 4)?;
    model.set("full_attention_interval", interval);
    if let Some(is_linear) = model.settings.optional::<Vec<bool>>("attention.recurrent_layers")? {
        model.set_layer_types("linear_attention", is_linear.into_iter().take(layers));
    }
    model.copy(&[
        ("ssm.conv_kernel", "linear_conv_kernel_dim"),
        ("ssm.state_size", "linear_key_head_dim"),
        ("ssm.group_count", "linear_num_key_heads"),
        ("ssm.time_step_rank", "linear_num_value_heads"),
    ])?;
    let value_dim = model.settings.size("ssm.inner_size")? / model.config.size("linear_num_value_heads")?;
    model.set("linear_value_head_dim", value_dim);
    // The sections give pairs to the axes of an image. In text, every axis has the same position.
    model.settings.ignore("rope.dimension_sections");
    let rotated = model.settings.size_or("rope.dimension_count", model.head_dim)?;
    model.set("partial_rotary_factor", rotated as f64 / model.head_dim as f64);
    Ok(())
}

fn lfm2(model: &mut Translation) -> Result<()> {
    model.copy(&[(INTERMEDIATE, "intermediate_size"), ("shortconv.l_cache", "conv_L_cache")])?;
    model.set("block_auto_adjust_ff_dim", false);
    model.set("norm_eps", model.config.required::<f64>("rms_norm_eps")?);
    let kv_heads = model.settings.by_layer(KV_HEADS, model.layers)?;
    model.set_layer_types("conv", kv_heads.iter().map(|&heads| heads == 0));
    let heads = model.settings.same_in_all(KV_HEADS, kv_heads.into_iter().filter(|&heads| heads > 0))?;
    model.set("num_key_value_heads", heads);
    Ok(())
}

fn lfm2_moe(model: &mut Translation) -> Result<()> {
    const SIGMOID: u32 = 2;
    model.settings.allow("expert_gating_func", SIGMOID)?;
    model.copy_experts("num_experts_per_tok")?;
    let dense_layers: usize = model.settings.optional("leading_dense_block_count")?.unwrap_or(0);
    model.set("num_dense_layers", dense_layers);
    model.set("use_expert_bias", (model.has_tensor)(&format!("blk.{dense_layers}.exp_probs_b.bias")));
    lfm2(model)
}

fn gemma3(model: &mut Translation) -> Result<()> {
    // The file has no scale for the scores. Only the 27B model, which has this many layers, departs from the usual one.
    const LAYERS_OF_27B: usize = 62;
    let width_per_head = model.config.size("hidden_size")? / model.config.size("num_attention_heads")?;
    model.set("query_pre_attn_scalar", if model.layers == LAYERS_OF_27B { width_per_head } else { model.head_dim });
    gemma(model)?;
    dense(model)
}

fn gemma4(model: &mut Translation) -> Result<()> {
    let slides: Vec<bool> = model.settings.required("attention.sliding_window_pattern")?;
    gemma(model)?;
    let sliding_dim = model.settings.size("attention.key_length_swa")?;
    model.settings.allow("attention.value_length_swa", sliding_dim)?;
    model.settings.allow("rope.dimension_count_swa", sliding_dim)?;
    let kv_heads = model.settings.by_layer(KV_HEADS, model.layers)?;
    let heads = |(layer, (&slides, kv_heads)): (usize, (&bool, usize))| {
        let head_dim = if slides { sliding_dim } else { model.head_dim };
        (layer.to_string(), json!({"head_dim": head_dim, "num_key_value_heads": kv_heads}))
    };
    model.set("per_layer_config", Map::from_iter(slides.iter().zip(kv_heads.clone()).enumerate().map(heads)));
    model.set("head_dim", sliding_dim);
    model.set("num_key_value_heads", kv_heads[0]);
    let has_values =
        |layer| ["attn_v", "attn_qkv"].iter().any(|part| (model.has_tensor)(&format!("blk.{layer}.{part}.weight")));
    model.set("attention_k_eq_v", slides.iter().position(|slides| !slides).is_some_and(|layer| !has_values(layer)));

    let shared_layers: usize = model.settings.optional("attention.shared_kv_layers")?.unwrap_or(0);
    model.set("num_kv_shared_layers", shared_layers);
    let widths = model.settings.by_layer(INTERMEDIATE, model.layers)?;
    model.set("intermediate_size", widths[0]);
    model.set("use_double_wide_mlp", widths[model.layers - 1] != widths[0]);
    let input_width: usize = model.settings.optional("embedding_length_per_layer_input")?.unwrap_or(0);
    model.set("hidden_size_per_layer_input", input_width);
    model.set("vocab_size_per_layer_input", model.config.size("vocab_size")?);
    if model.settings.optional::<usize>("expert_count")?.is_some_and(|count| count > 0) {
        model.set("enable_moe_block", true);
        return model.copy_experts("top_k_experts");
    }
    model.settings.ignore(EXPERT_INTERMEDIATE);
    Ok(())
}

/// Translates the windows, the rotations and the soft cap of either Gemma.
fn gemma(model: &mut Translation) -> Result<()> {
    let window = model.settings.optional::<usize>("attention.sliding_window")?.filter(|&window| window > 0);
    model.set("sliding_window", window);
    match model.settings.optional::<Value>("attention.sliding_window_pattern")? {
        _ if window.is_none() => model.set("sliding_window_pattern", 1),
        Some(Value::Array(_)) => {
            let slides: Vec<bool> = model.settings.required("attention.sliding_window_pattern")?;
            model.set_layer_types("sliding_attention", slides.into_iter());
        }
        period => model.set("sliding_window_pattern", period),
    }
    let (full, sliding_theta): (Value, Option<f64>) =
        (model.config.required("rope_parameters")?, model.settings.optional("rope.freq_base_swa")?);
    let sliding = json!({"rope_type": "default", "rope_theta": sliding_theta.unwrap_or(1e4)});
    model.set("rope_parameters", json!({"full_attention": full, "sliding_attention": sliding}));
    let softcap = model.settings.optional::<f64>("final_logit_softcapping")?.filter(|&cap| cap != 0.0);
    model.set("final_logit_softcapping", softcap);
    Ok(())
}
