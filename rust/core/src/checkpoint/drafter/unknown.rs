//! Refuses a drafter whose config asks for arithmetic that is not implemented.
//!
//! Such a drafter would still give exact output, so nothing would show the mistake but a lost speed-up.

use serde_json::Value;

use crate::checkpoint::Json;
use crate::{Error, Result};

/// The keys that the loader reads.
const READ: &str = "architectures speculators_model_type speculators_config transformer_layer_config dflash_config \
    dspark projector_type block_size sample_from_anchor mask_token_id target_layer_ids aux_hidden_state_layer_ids \
    num_target_layers target_hidden_size draft_vocab_size markov_rank markov_head_type enable_confidence_head \
    confidence_head_alpha confidence_head_with_markov final_logit_softcapping input_embedding_scale output_multiplier \
    is_causal causal use_swa swa_window_size use_sliding_window sliding_window sliding_window_non_causal \
    max_window_layers layer_types vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads \
    num_key_value_heads num_global_key_value_heads head_dim global_head_dim hidden_act hidden_activation \
    attention_bias attention_k_eq_v mlp_bias rms_norm_eps enable_moe_block max_position_embeddings \
    original_max_position_embeddings rope_parameters rope_scaling rope_theta partial_rotary_factor";

/// Keys that do not change a draft: they serve training or transformers, or describe the target.
const HARMLESS: &str = "num_anchors max_anchors use_cache tie_word_embeddings pretraining_tp return_dict max_length \
    num_beams num_beam_groups num_return_sequences top_k top_p temperature do_sample attn_implementation \
    flex_attention_backend use_bidirectional_attention vocab_size_per_layer_input target_num_hidden_layers";

/// A key with one of these words in its name is a record of training or of the file.
const BOOKKEEPING: &str =
    "version step steps epoch epochs seed loss lr learning train training decay dropout initializer id path dtype";

/// A key with one of these words in its name is about the arithmetic, whatever the type of its value.
const ARITHMETIC: &str = "act activation attention attn conv embed embedding expert experts head layer layernorm layers \
    logit mask moe norm proj quantization rope rotary scale scaling window";

/// Features that are on unless a config switches them off.
const ON_BY_DEFAULT: &str = "is_neox_style rope_is_neox_style use_aux_hidden_state use_qk_norm qk_norm use_rope";

/// Fails at the first key that is unknown and may change the arithmetic. `shifts_labels` is the value that
/// SpecForge's `shift_label` may have, which is only a record of the block's layout.
pub(super) fn refuse_unknown_keys(config: &Json, shifts_labels: bool, is_dflash2: bool) -> Result<()> {
    let (dflash, layers) =
        (config.optional_child("dflash_config")?, config.optional_child("transformer_layer_config")?);
    // All of `dflash_config` is about the drafter.
    for (object, is_about_drafter) in [(dflash.as_ref(), true), (layers.as_ref(), false), (Some(config), false)] {
        let Some(object) = object else { continue };
        for key in object.keys() {
            let value: Value = object.required(key)?;
            let is_refused = match key {
                "attention_mode" => value != "gqa" && value != "mha",
                "shift_label" => value == true && !shifts_labels,
                "conv_kernel_size" | "conv_group_size" | "selector_rank" | "selector_top_k" if is_dflash2 => false,
                "rope_is_neox_style" | "is_neox_style" if std::ptr::eq(object, config) => false,
                _ => may_matter(key, &value, is_about_drafter),
            };
            if is_refused {
                return Err(refusal(object, key));
            }
        }
    }
    Ok(())
}

/// Does the same for an Eagle3 drafter. Unless it `is_strict`, only keys that are known to matter are refused.
pub(in crate::checkpoint) fn refuse_unknown_eagle_keys(config: &Json, is_strict: bool) -> Result<()> {
    const READ_FOR_EAGLE: &str = "eagle_config eagle_aux_hidden_state_layer_ids norm_before_residual norm_before_fc \
        fc_norm norm_output ttt_length draft_num_hidden_layers embed_requires_grad num_aux_hidden_states";
    for object in [Some(config), config.optional_child("transformer_layer_config")?.as_ref()].into_iter().flatten() {
        for (key, value) in object.fields().iter().filter(|(_, value)| !value.is_null()) {
            let is_refused = match key.as_str() {
                "use_aux_hidden_state" | "logit_scale" | "parallel_drafting" => may_matter(key, value, true),
                _ => is_strict && !lists(READ_FOR_EAGLE, key) && may_matter(key, value, false),
            };
            if is_refused {
                return Err(refusal(object, key));
            }
        }
    }
    Ok(())
}

fn refusal(object: &Json, key: &str) -> Error {
    Error::Unsupported(format!(
        "{}: dspark does not implement {key:?}: {}, which may change the drafter's arithmetic. Use another drafter; or \
         if it changes nothing, delete the key",
        object.source,
        object.fields()[key]
    ))
}

fn lists(list: &str, word: &str) -> bool {
    list.split(' ').any(|listed| listed == word)
}

fn may_matter(key: &str, value: &Value, is_drafter_setting: bool) -> bool {
    let mentions = |list| key.split('_').any(|word| lists(list, word));
    if lists(READ, key) || lists(HARMLESS, key) || key.starts_with('_') || mentions(BOOKKEEPING) {
        return false;
    }
    match value {
        Value::Bool(is_on) => *is_on != lists(ON_BY_DEFAULT, key),
        // A count of 0 and a factor of 1 leave everything as it is.
        Value::Number(number) => number.as_f64() != Some(0.0) && !(number.is_f64() && value == 1.0),
        Value::Array(items) if items.is_empty() => false,
        Value::Object(fields) if fields.is_empty() => false,
        _ => is_drafter_setting || mentions(ARITHMETIC),
    }
}
