//! GGUF's names for tensors, beside those that the layers ask for, which are transformers'.
//!
//! An entry names a module, whose `.weight` and `.bias` keep their endings, or a whole tensor.

type Table = &'static [[&'static str; 2]];

/// What comes before a layer's number.
const LAYER_PREFIX: [&str; 2] = ["blk.", "model.layers."];

const MODEL_PARTS: Table = &[
    ["token_embd", "model.embed_tokens"],
    ["output_norm", "model.norm"],
    ["token_embd_norm", "model.norm"],
    ["output", "lm_head"],
    ["per_layer_token_embd", "model.embed_tokens_per_layer"],
    ["per_layer_model_proj", "model.per_layer_model_projection"],
    ["per_layer_proj_norm", "model.per_layer_projection_norm"],
];

const LAYER_PARTS: Table = &[
    ["attn_norm", "input_layernorm"],
    ["attn_q", "self_attn.q_proj"],
    ["attn_k", "self_attn.k_proj"],
    ["attn_v", "self_attn.v_proj"],
    ["attn_q_norm", "self_attn.q_norm"],
    ["attn_k_norm", "self_attn.k_norm"],
    ["attn_output", "self_attn.o_proj"],
    ["ffn_norm", "post_attention_layernorm"],
    ["ffn_gate", "mlp.gate_proj"],
    ["ffn_up", "mlp.up_proj"],
    ["ffn_down", "mlp.down_proj"],
    // These are fused projections, which `target.rs` separates.
    ["attn_qkv", "qkv"],
    ["attn_qkv_gate", "qkv_gate"],
    ["ssm_beta_alpha", "beta_alpha"],
    // These belong to mixtures of experts.
    ["ffn_gate_inp", "mlp.gate"],
    ["exp_probs_b.bias", "mlp.expert_bias"],
    ["ffn_gate_exps.weight", "mlp.experts.gate_proj"],
    ["ffn_up_exps.weight", "mlp.experts.up_proj"],
    ["ffn_gate_up_exps.weight", "mlp.experts.gate_up_proj"],
    ["ffn_down_exps.weight", "mlp.experts.down_proj"],
    ["ffn_gate_inp_shexp", "mlp.shared_expert_gate"],
    ["ffn_gate_shexp", "mlp.shared_expert.gate_proj"],
    ["ffn_up_shexp", "mlp.shared_expert.up_proj"],
    ["ffn_down_shexp", "mlp.shared_expert.down_proj"],
    // These belong to recurrent mixers. `ssm_a` holds what `A_log` is converted to.
    ["shortconv.in_proj", "conv.in_proj"],
    ["shortconv.conv", "conv.conv"],
    ["shortconv.out_proj", "conv.out_proj"],
    ["attn_gate", "linear_attn.in_proj_z"],
    ["ssm_beta", "linear_attn.in_proj_b"],
    ["ssm_alpha", "linear_attn.in_proj_a"],
    ["ssm_conv1d", "linear_attn.conv1d"],
    ["ssm_a", "linear_attn.A_log"],
    ["ssm_dt.bias", "linear_attn.dt_bias"],
    ["ssm_norm", "linear_attn.norm"],
    ["ssm_out", "linear_attn.out_proj"],
];

const QWEN35_LAYER_PARTS: Table = &[["post_attention_norm", "post_attention_layernorm"]];

const GEMMA_LAYER_PARTS: Table = &[
    ["post_attention_norm", "post_attention_layernorm"],
    ["ffn_norm", "pre_feedforward_layernorm"],
    ["post_ffw_norm", "post_feedforward_layernorm"],
    ["layer_output_scale.weight", "layer_scalar"],
    ["inp_gate", "per_layer_input_gate"],
    ["proj", "per_layer_projection"],
    ["post_norm", "post_per_layer_input_norm"],
    ["pre_ffw_norm_2", "pre_feedforward_layernorm_2"],
    ["post_ffw_norm_1", "post_feedforward_layernorm_1"],
    ["post_ffw_norm_2", "post_feedforward_layernorm_2"],
    ["ffn_gate_inp.scale", "router.scale"],
    ["ffn_gate_inp", "router.proj"],
    ["ffn_down_exps.scale", "router.per_expert_scale"],
    ["ffn_gate_exps.weight", "experts.gate_proj"],
    ["ffn_up_exps.weight", "experts.up_proj"],
    ["ffn_gate_up_exps.weight", "experts.gate_up_proj"],
    ["ffn_down_exps.weight", "experts.down_proj"],
];

/// The names in the files of one architecture.
#[derive(Clone, Copy)]
pub(super) struct Names {
    /// Its entries win over those of [`LAYER_PARTS`].
    own_layer_parts: Table,
}

impl Names {
    pub fn of(architecture: &str) -> Self {
        let own_layer_parts = match architecture {
            "gemma3" | "gemma4" => GEMMA_LAYER_PARTS,
            "qwen35" | "qwen35moe" => QWEN35_LAYER_PARTS,
            _ => &[],
        };
        Self { own_layer_parts }
    }

    /// Translates a name such as `blk.3.attn_q.weight`. One that the tables lack stays as it is.
    pub fn ours(self, stored: &str) -> String {
        self.translate(stored, 0, 1)
    }

    pub fn stored(self, ours: &str) -> String {
        self.translate(ours, 1, 0)
    }

    /// `from` and `to` are columns of the tables.
    fn translate(self, name: &str, from: usize, to: usize) -> String {
        let (prefix, part, tables) = match name.strip_prefix(LAYER_PREFIX[from]).and_then(|rest| rest.split_once('.')) {
            Some((layer, part)) => (format!("{}{layer}.", LAYER_PREFIX[to]), part, [self.own_layer_parts, LAYER_PARTS]),
            None => (String::new(), name, [MODEL_PARTS, &[]]),
        };
        let translated = tables.into_iter().flatten().find_map(|names| {
            let ending = part.strip_prefix(names[from]).filter(|ending| ["", ".weight", ".bias"].contains(ending))?;
            Some(format!("{prefix}{}{ending}", names[to]))
        });
        translated.unwrap_or_else(|| name.to_owned())
    }
}
