//! The `config.json` of a drafter, in the DeepSpec, speculators and z-lab formats.

use std::path::Path;

use super::target::read_shape;
use super::{Json, check_version};
use crate::model::{Family, Shape};
use crate::{Error, Result, ensure};

/// The newest version of our additions to the DeepSpec format.
const FORMAT_VERSION: u32 = 1;
const MAX_BLOCK: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MarkovKind {
    Vanilla,
    Gated,
    Rnn,
}

/// A drafter, with every format's conventions made explicit.
#[derive(Clone, Debug)]
pub struct DrafterConfig {
    pub shape: Shape,
    /// In DeepSpec's numbering: i is what leaves target layer i, and −1 the embedding.
    pub layer_ids: Vec<i32>,
    pub target_layers: Option<usize>,
    /// Slots in the block, the anchor's included.
    pub block_size: usize,
    /// The first slot that proposes a token: 0, or 1 where the anchor's slot proposes nothing.
    pub first_slot: usize,
    pub mask_token: u32,
    pub draft_vocab: usize,
    /// The sequential head and its rank.
    pub markov: Option<(MarkovKind, usize)>,
    /// Whether there is a confidence head and, if so, whether it reads the Markov embedding.
    pub confidence: Option<bool>,
    pub softcap: Option<f32>,
    /// In sliding layers: whether a slot sees later slots, and whether the window moves with the slot.
    pub sees_later_slots: bool,
    pub window_moves: bool,
    pub always_greedy: bool,
    /// Whether `markov_w1` is stored as a projection of the embedding, plus rows for the draft vocabulary.
    pub compact_markov: bool,
    /// The copy head's width.
    pub copy_head: Option<usize>,
    /// The target that it was trained for, and a few of that target's weights.
    pub target_name: Option<String>,
    pub target_sample: Option<Vec<f32>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Format {
    Qwen3,
    Gemma4,
    Speculators,
    ZLab,
}

impl Format {
    fn detect(config: &Json) -> Result<Self> {
        let class = config.or::<Vec<String>>("architectures", Vec::new())?.into_iter().next().unwrap_or_default();
        let algorithm = config.optional::<String>("speculators_model_type")?;
        let what = match (algorithm.as_deref(), class.as_str()) {
            (Some("dspark"), _) => return Ok(Self::Speculators),
            (None, "Qwen3DSparkModel") => return Ok(Self::Qwen3),
            (None, "Gemma4DSparkModel") => return Ok(Self::Gemma4),
            (None, "DFlashDraftModel") => return Ok(Self::ZLab),
            (Some(algorithm), _) => format!("a speculators {algorithm:?} drafter ({class})"),
            (None, "DeepseekV4ForCausalLM") => {
                "DeepSeek-V4, whose drafter is a mixture of experts inside the target".into()
            }
            (None, "") => "a config without \"architectures\"".into(),
            (None, class) => format!("a {class}"),
        };
        Err(Error::Unsupported(format!(
            "{} describes {what}, which dspark cannot draft with. Use a DSpark drafter (DeepSpec or speculators format) \
             or a z-lab DFlashDraftModel, or make one with `dspark train`",
            config.place
        )))
    }
}

impl DrafterConfig {
    pub fn read(folder: &Path) -> Result<Self> {
        let config = Json::read(&folder.join("config.json"))?;
        let ours = config.optional_child("dspark")?;
        ours.as_ref().map(|ours| check_version(ours, FORMAT_VERSION)).transpose()?;
        let format = Format::detect(&config)?;
        let shape = read_layers(&config, format)?;
        let block = if format == Format::ZLab { config.child("dflash_config")? } else { config.clone() };
        let mut drafter = Self {
            layer_ids: match format {
                Format::Speculators => config
                    .required::<Vec<i32>>("aux_hidden_state_layer_ids")?
                    .iter()
                    .map(|id| id.saturating_sub(1))
                    .collect(),
                _ => block.required("target_layer_ids")?,
            },
            target_layers: config.optional("num_target_layers")?,
            block_size: if config.has("block_size") { config.size("block_size")? } else { block.size("block_size")? },
            first_slot: usize::from(format == Format::ZLab || !config.or("sample_from_anchor", true)?),
            mask_token: block.required("mask_token_id")?,
            draft_vocab: config.size_or("draft_vocab_size", shape.vocab)?,
            markov: read_markov(&config)?,
            confidence: match config.or("enable_confidence_head", false)? {
                true => Some(config.or("confidence_head_with_markov", true)? && config.or("markov_rank", 0)? > 0),
                false => None,
            },
            softcap: config.optional("final_logit_softcapping")?,
            sees_later_slots: format == Format::ZLab || config.or("sliding_window_non_causal", false)?,
            window_moves: format == Format::ZLab,
            always_greedy: format == Format::ZLab,
            compact_markov: false,
            copy_head: None,
            target_name: None,
            target_sample: None,
            shape,
        };
        if let Some(ours) = ours {
            drafter.compact_markov = ours.or("compact_markov", false)?;
            drafter.copy_head = ours.has("copy_head_size").then(|| ours.size("copy_head_size")).transpose()?;
            if ours.has("context_window") {
                drafter.shape.window = Some(ours.size("context_window")?);
                drafter.shape.sliding.fill(true);
                drafter.sees_later_slots = true;
            }
            (drafter.target_name, drafter.target_sample) = (ours.optional("target")?, ours.optional("target_sample")?);
        }
        drafter.validate(&config.place)?;
        Ok(drafter)
    }

    pub fn num_drafts(&self) -> usize {
        self.block_size - self.first_slot
    }

    /// Its conventions by name, for code outside this crate that trains, rewrites or wraps a checkpoint.
    pub fn describe(&self) -> serde_json::Value {
        let shape = &self.shape;
        serde_json::json!({
            "is_gemma": shape.family != Family::Llama,
            "keys_are_values": shape.family == Family::Gemma { keys_are_values: true },
            "vocab": shape.vocab,
            "draft_vocab": self.draft_vocab,
            "hidden": shape.hidden,
            "intermediate": shape.intermediate,
            "heads": shape.heads,
            "kv_heads": shape.kv_heads,
            "head_dim": shape.head_dim,
            "eps": shape.eps,
            "attention_bias": shape.qkv_bias,
            "mlp_bias": shape.mlp_bias,
            "rope_frequencies": shape.rope.frequencies,
            "rope_scale": shape.rope.scale,
            "softcap": self.softcap,
            "rank": self.markov.map_or(0, |(_, rank)| rank),
            "compact_markov": self.compact_markov,
            "copy_head": self.copy_head,
            "layer_ids": self.layer_ids,
            "target_name": self.target_name,
            "block_size": self.block_size,
            "num_drafts": self.num_drafts(),
            "mask_token": self.mask_token,
            "head": self.markov.map(|(kind, _)| format!("{kind:?}").to_lowercase()),
            "confidence_reads_markov": self.confidence,
            "window": shape.window.filter(|_| shape.sliding.contains(&true)),
            "sliding": shape.sliding,
            "window_moves": self.window_moves,
            "sees_later_slots": self.sees_later_slots,
            "always_greedy": self.always_greedy,
        })
    }

    /// The width of a position's features.
    pub fn feature_width(&self) -> usize {
        self.layer_ids.len() * self.shape.hidden
    }

    fn validate(&self, place: &str) -> Result<()> {
        let Self { layer_ids: ids, block_size, mask_token, draft_vocab, .. } = self;
        let vocab = self.shape.vocab;
        ensure!(
            ids.first().is_some_and(|&first| first >= -1) && ids.is_sorted_by(|a, b| a < b),
            Checkpoint,
            "{place}: the target layer ids must be increasing, from -1 (the embedding) up; got {ids:?}"
        );
        ensure!(
            self.softcap.is_none_or(|cap| cap > 0.0 && cap.is_normal()),
            Checkpoint,
            "{place}: final_logit_softcapping must be positive, or null"
        );
        let least = self.first_slot + 1;
        ensure!(
            (least..=MAX_BLOCK).contains(block_size),
            Checkpoint,
            "{place}: block_size must be from {least} to {MAX_BLOCK}, got {block_size}"
        );
        ensure!(
            (*mask_token as usize) < vocab,
            Checkpoint,
            "{place}: mask_token_id {mask_token} is beyond vocab_size {vocab}"
        );
        ensure!(
            *draft_vocab <= vocab,
            Checkpoint,
            "{place}: draft_vocab_size {draft_vocab} is above vocab_size {vocab}"
        );
        ensure!(
            self.copy_head.is_none() || self.markov.is_some(),
            Checkpoint,
            "{place}: a copy head needs a markov_rank above 0"
        );
        Ok(())
    }
}

fn read_layers(config: &Json, format: Format) -> Result<Shape> {
    let layers = if format == Format::Speculators { config.child("transformer_layer_config")? } else { config.clone() };
    let place = &layers.place;
    ensure!(!layers.or("enable_moe_block", false)?, Unsupported, "{place}: enable_moe_block is not supported");
    let family = match format {
        Format::Gemma4 => Family::Gemma { keys_are_values: layers.or("attention_k_eq_v", false)? },
        _ => Family::Llama,
    };
    let mut shape = read_shape(&layers, family)?;
    let slides = match format {
        Format::Speculators => true,
        Format::ZLab => layers.or("use_sliding_window", false)?,
        Format::Qwen3 | Format::Gemma4 => false,
    };
    shape.window = shape.window.filter(|_| slides);
    let target_width = config.size_or("target_hidden_size", shape.hidden)?;
    ensure!(
        target_width == shape.hidden,
        Unsupported,
        "{place}: a target_hidden_size other than hidden_size is not supported"
    );
    Ok(shape)
}

fn read_markov(config: &Json) -> Result<Option<(MarkovKind, usize)>> {
    if config.or::<usize>("markov_rank", 0)? == 0 {
        return Ok(None);
    }
    let kind = match config.or("markov_head_type", "vanilla".to_owned())?.as_str() {
        "vanilla" => MarkovKind::Vanilla,
        "gated" => MarkovKind::Gated,
        "rnn" => MarkovKind::Rnn,
        other => {
            let place = &config.place;
            return Err(Error::Unsupported(format!(
                "{place}: markov_head_type {other:?} is not one of vanilla, gated and rnn"
            )));
        }
    };
    Ok(Some((kind, config.size("markov_rank")?)))
}
