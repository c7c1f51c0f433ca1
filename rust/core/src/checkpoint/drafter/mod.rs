//! The `config.json` of a drafter, in the DeepSpec, speculators, SpecForge and z-lab formats.

mod format;
mod head;
mod unknown;

use std::path::Path;

use self::format::{Algorithm, Format, Keys};
pub use self::head::{ConfidenceConfig, HeadConfig, MarkovConfig, MarkovKind};
pub(super) use self::unknown::refuse_unknown_eagle_keys;
use super::chain::describes_eagle;
use super::decoder::DecoderConfig;
use super::{FeedForwardSpec, Json, ModelSpec, Rope, check_version};
use crate::backend::BlockConvolutionShape;
use crate::{Error, Result, ensure};

/// The newest version of our additions to the DeepSpec format.
const FORMAT_VERSION: u32 = 2;
/// The most rows in a drafter's block.
pub const MAX_BLOCK: usize = 64;

/// Checks a number of drafts that a caller gives.
pub fn check_num_drafts(count: i64) -> Result<()> {
    ensure!((1..=MAX_BLOCK as i64).contains(&count), Invalid, "num_drafts must be from 1 to {MAX_BLOCK}, got {count}");
    Ok(())
}

/// A drafter, with every format's conventions made explicit.
#[derive(Clone, Debug)]
pub struct DrafterConfig {
    format: Format,
    /// The backbone.
    pub spec: ModelSpec,
    /// The target's layers that it reads. As in DeepSpec, i is what leaves layer i, and −1 is the embedding.
    pub layer_ids: Vec<i32>,
    pub target_layers: Option<usize>,
    /// The width of each of those layers. A drafter that has its own embedding and head may differ from it.
    pub target_hidden: usize,
    /// The number of rows in a block, including the anchor's.
    pub block_size: usize,
    /// The row of the block that proposes the draft at depth 0. It is 0, or 1 if the anchor's row proposes nothing.
    pub first_draft_row: usize,
    pub mask_token: u32,
    pub draft_vocab: usize,
    pub markov: Option<MarkovConfig>,
    pub confidence: Option<ConfidenceConfig>,
    /// The factors on the block's embeddings, and on the backbone's logits before their soft cap.
    pub embedding_scale: f32,
    pub output_multiplier: f32,
    pub softcap: Option<f32>,
    /// Whether, in full layers too, a row attends to no later row of its block.
    pub is_causal: bool,
    /// Whether, in sliding layers, a row attends to the later rows of its block.
    pub attends_ahead: bool,
    /// Whether the window moves with each row, instead of staying where it is for the anchor.
    pub window_moves: bool,
    pub always_greedy: bool,
    /// Whether the two columns of each rotary pair are neighbours in the checkpoint, and not half a head apart.
    pub rope_is_interleaved: bool,
    /// Whether `markov_w1` is stored as a projection of the embedding, plus rows for the draft vocabulary.
    pub compact_markov: bool,
    /// The copy head's width.
    pub copy_head: Option<usize>,
    /// The target that it was trained for, and a few of that target's weights.
    pub target_name: Option<String>,
    pub target_sample: Option<Vec<f32>>,
    /// How far those weights may be from the 16-bit model's, if the target was quantised.
    pub target_sample_tolerance: f32,
}

impl DrafterConfig {
    pub fn read(folder: &Path) -> Result<Self> {
        let mut config = Json::read(&folder.join("config.json"))?;
        ensure!(
            !describes_eagle(&config)?,
            Unsupported,
            "{} is an Eagle3 drafter, which runs only inside dspark's engine, as in LLM(drafter=...). Here, use a \
             DSpark or DFlash drafter",
            folder.display()
        );
        let ours = config.optional_child("dspark")?;
        ours.as_ref().map(|ours| check_version(ours, FORMAT_VERSION)).transpose()?;
        let is_version_1 = ours.as_ref().map(|ours| ours.or("format_version", 1)).transpose()? == Some(1);
        if is_version_1 {
            format::migrate_version_1(&mut config)?;
        }
        let format = Format::detect(&config)?;
        match format {
            Format::DFlash | Format::DFlash2 => config.set_defaults(&[("block_size", 16), ("sliding_window", 4096)]),
            Format::SpecForge | Format::Lfm2 => config.set_defaults(&[("sliding_window", 4096)]),
            Format::Speculators(Algorithm::DFlash) => config.set_defaults(&[("block_size", 8)]),
            Format::Speculators(Algorithm::DFlash2) => {
                config.set_defaults(&[("block_size", 8), ("conv_kernel_size", 2), ("conv_group_size", 16)]);
                config.set_defaults(&[("selector_rank", 256), ("selector_top_k", 16)]);
                config.set_defaults(&[("sliding_window_non_causal", true)]);
            }
            _ => {}
        }
        let keys = Keys::of(&config)?;
        let mut decoder = read_decoder(&config, format)?;
        let is_causal = keys.optional("is_causal")?.or(keys.optional("causal")?);
        let mut attends_ahead = if format.has_dflash_backbone() {
            let is_causal_by_default = set_dflash_window(&config, &keys, &mut decoder)?;
            !is_causal.unwrap_or(is_causal_by_default)
        } else {
            is_causal != Some(true) && config.or("sliding_window_non_causal", false)?
        };
        if let Some(ours) = ours.as_ref().filter(|ours| ours.has("context_window")) {
            decoder.window = Some(ours.size("context_window")?);
            decoder.sliding.fill(true);
            attends_ahead = true;
        }
        let block_size = keys.size("block_size")?;
        let is_dflash2 = format.algorithm() == Algorithm::DFlash2;
        let markov = if is_dflash2 { Some(read_selector(&keys)?) } else { read_markov(&keys)? };
        let block_convolution = is_dflash2.then(|| read_convolution(&keys, block_size, decoder.hidden)).transpose()?;
        let has_confidence = keys.or("enable_confidence_head", keys.or("confidence_head_alpha", 0.0)? > 0.0)?;
        let confidence_reads_markov = keys.or("confidence_head_with_markov", format != Format::SpecForge)?;
        let family_scale = if format == Format::Gemma4 { (decoder.hidden as f32).sqrt() } else { 1.0 };
        let mut drafter = Self {
            format,
            layer_ids: read_layer_ids(&keys, format, decoder.num_layers())?,
            target_layers: keys.optional("num_target_layers")?,
            target_hidden: config.size_or("target_hidden_size", decoder.hidden)?,
            block_size,
            first_draft_row: usize::from(!samples_from_anchor(&keys, format, block_size)?),
            mask_token: keys.required("mask_token_id")?,
            draft_vocab: keys.holding("draft_vocab_size").size_or("draft_vocab_size", decoder.vocab)?,
            markov,
            confidence: has_confidence.then_some(ConfidenceConfig {
                reads_markov: confidence_reads_markov && markov.is_some(),
                has_bias: true,
            }),
            embedding_scale: family_scale * keys.or("input_embedding_scale", 1.0)?,
            output_multiplier: keys.or("output_multiplier", 1.0)?,
            softcap: keys
                .optional("final_logit_softcapping")?
                .filter(|&cap| cap > 0.0 || format.algorithm() == Algorithm::DSpark),
            is_causal: is_causal == Some(true),
            attends_ahead,
            window_moves: format.has_dflash_backbone(),
            always_greedy: format.algorithm() == Algorithm::DFlash,
            rope_is_interleaved: !config.or("rope_is_neox_style", config.or("is_neox_style", true)?)?,
            compact_markov: false,
            copy_head: None,
            target_name: None,
            target_sample: None,
            target_sample_tolerance: 0.0,
            spec: decoder.into_spec(),
        };
        drafter.spec.layers.iter_mut().for_each(|layer| layer.block_convolution = block_convolution);
        if !is_version_1 {
            unknown::refuse_unknown_keys(&config, drafter.first_draft_row == 0, is_dflash2)?;
            ensure!(
                !folder.join("mask_embedding.pt").exists(),
                Unsupported,
                "{} has a mask_embedding.pt, which dspark does not read; use another drafter",
                folder.display()
            );
        }
        if let Some(ours) = ours {
            drafter.compact_markov = ours.or("compact_markov", false)?;
            drafter.copy_head = ours.has("copy_head_size").then(|| ours.size("copy_head_size")).transpose()?;
            (drafter.target_name, drafter.target_sample) = (ours.optional("target")?, ours.optional("target_sample")?);
            drafter.target_sample_tolerance = ours.or("target_sample_tolerance", 0.0)?;
        }
        drafter.validate(&config.source)?;
        Ok(drafter)
    }

    pub fn num_drafts(&self) -> usize {
        self.block_size - self.first_draft_row
    }

    pub fn head(&self) -> HeadConfig {
        let Self { block_size, first_draft_row, draft_vocab, markov, confidence, .. } = *self;
        HeadConfig {
            vocab: self.spec.vocab,
            draft_vocab,
            hidden: Some(self.spec.hidden),
            block_size,
            first_draft_row,
            markov,
            confidence,
            copy_head: self.copy_head,
            always_greedy: self.always_greedy,
        }
    }

    /// Returns its conventions by name, for code outside this crate that trains, rewrites or wraps a checkpoint.
    pub fn describe(&self) -> serde_json::Value {
        let spec = &self.spec;
        // A drafter's layers differ only in their windows.
        let (Some(attention), FeedForwardSpec::GatedMlp(mlp)) =
            (spec.layers[0].attention(), spec.layers[0].feed_forward)
        else {
            unreachable!("a drafter's layers are attention and an MLP")
        };
        let head = self.markov.map(|markov| match markov.kind {
            MarkovKind::Vanilla => "vanilla",
            MarkovKind::Gated => "gated",
            MarkovKind::Rnn => "rnn",
            MarkovKind::Selector { .. } => "selector",
        });
        let sliding: Vec<_> = spec.layers.iter().map(|layer| layer.window().is_some()).collect();
        serde_json::json!({
            "is_dflash2": self.format.algorithm() == Algorithm::DFlash2,
            "rope_is_interleaved": self.rope_is_interleaved,
            "is_gemma": self.format == Format::Gemma4,
            "keys_are_values": attention.keys_are_values,
            "vocab": spec.vocab,
            "draft_vocab": self.draft_vocab,
            "hidden": spec.hidden,
            "target_hidden": self.target_hidden,
            "target_layers": self.target_layers,
            "intermediate": mlp.intermediate,
            "heads": attention.query_heads,
            "kv_heads": spec.caches[0].kv_heads,
            "head_dim": spec.caches[0].head_dim,
            "eps": spec.norm_eps,
            "attention_bias": attention.qkv_bias,
            "mlp_bias": mlp.bias,
            "rope_frequencies": spec.caches[0].rope.frequencies,
            "rope_scale": spec.caches[0].rope.scale,
            "embedding_scale": self.embedding_scale,
            "output_multiplier": self.output_multiplier,
            "softcap": self.softcap,
            "is_causal": self.is_causal,
            "rank": self.markov.map_or(0, |markov| markov.rank),
            "compact_markov": self.compact_markov,
            "copy_head": self.copy_head,
            "layer_ids": self.layer_ids,
            "target_name": self.target_name,
            "block_size": self.block_size,
            "num_drafts": self.num_drafts(),
            "mask_token": self.mask_token,
            "head": head,
            "confidence_reads_markov": self.confidence.map(|confidence| confidence.reads_markov),
            "window": spec.window(),
            "sliding": sliding,
            "window_moves": self.window_moves,
            "attends_ahead": self.attends_ahead,
            "always_greedy": self.always_greedy,
        })
    }

    /// Returns the width of a position's features.
    pub fn feature_width(&self) -> usize {
        self.layer_ids.len() * self.target_hidden
    }

    fn validate(&self, source: &str) -> Result<()> {
        let Self { layer_ids: ids, block_size, mask_token, draft_vocab, .. } = self;
        let vocab = self.spec.vocab;
        ensure!(
            ids.first().is_some_and(|&first| first >= -1) && ids.is_sorted_by(|a, b| a < b),
            Checkpoint,
            "{source}: the target layer ids must be increasing, from -1 (the embedding) up; got {ids:?}"
        );
        ensure!(
            self.softcap.is_none_or(|cap| cap > 0.0 && cap.is_normal()),
            Checkpoint,
            "{source}: final_logit_softcapping must be positive, or null"
        );
        ensure!(
            self.embedding_scale.is_normal() && self.output_multiplier.is_normal(),
            Checkpoint,
            "{source}: input_embedding_scale and output_multiplier must be finite, and not 0"
        );
        let least = self.first_draft_row + 1;
        ensure!(
            (least..=MAX_BLOCK).contains(block_size),
            Checkpoint,
            "{source}: block_size must be from {least} to {MAX_BLOCK}, got {block_size}"
        );
        ensure!(
            (*mask_token as usize) < vocab,
            Checkpoint,
            "{source}: mask_token_id {mask_token} is beyond vocab_size {vocab}"
        );
        ensure!(
            *draft_vocab <= vocab,
            Checkpoint,
            "{source}: draft_vocab_size {draft_vocab} is above vocab_size {vocab}"
        );
        if let Some(MarkovConfig { kind: MarkovKind::Selector { candidates }, .. }) = self.markov {
            ensure!(
                candidates <= *draft_vocab,
                Checkpoint,
                "{source}: selector_top_k {candidates} is above the vocabulary's {draft_vocab} tokens"
            );
        }
        ensure!(
            self.copy_head.is_none() || self.markov.is_some(),
            Checkpoint,
            "{source}: a copy head needs a markov_rank above 0"
        );
        Ok(())
    }
}

fn read_decoder(config: &Json, format: Format) -> Result<DecoderConfig> {
    let mut layers = if format.is_speculators() { config.child("transformer_layer_config")? } else { config.clone() };
    let source = layers.source.clone();
    ensure!(!layers.or("enable_moe_block", false)?, Unsupported, "{source}: enable_moe_block is not supported");
    let mut decoder = match format {
        Format::Gemma4 => read_gemma4_decoder(&layers)?,
        _ => {
            if format.is_speculators() {
                keep_sliding_rope(&mut layers)?;
            }
            layers.set_defaults(&[("max_position_embeddings", 32_768)]);
            DecoderConfig::read_qwen3(&layers)?
        }
    };
    // DeepSpec's code has no windows, whatever its config inherits from the target's.
    if matches!(format, Format::Qwen3 | Format::Gemma4) {
        decoder.window = None;
    }
    Ok(decoder)
}

/// Of rotary settings by layer type, which come from a Gemma target, speculators takes the sliding ones for all layers.
pub(super) fn keep_sliding_rope(config: &mut Json) -> Result<()> {
    if let Some(sliding) = Rope::settings(config)?.optional("sliding_attention")? {
        config.set("rope_parameters", sliding);
    }
    Ok(())
}

/// Reads the layers of a DeepSpec drafter for Gemma 4, which are like the target's full ones.
pub(super) fn read_gemma4_decoder(config: &Json) -> Result<DecoderConfig> {
    let keys_are_values = config.or("attention_k_eq_v", false)?;
    let kv_heads = match keys_are_values {
        true => config.size("num_global_key_value_heads")?,
        false => config.size_or("num_key_value_heads", config.size("num_attention_heads")?)?,
    };
    DecoderConfig::read_gemma4(config, "global_head_dim", kv_heads, keys_are_values)
}

/// Sets which layers slide and how far, as DFlash does.
///
/// Returns whether those layers are causal by default. They are, unless only `use_swa` made them slide.
fn set_dflash_window(config: &Json, keys: &Keys, decoder: &mut DecoderConfig) -> Result<bool> {
    let (uses_window, uses_swa) = (config.or("use_sliding_window", false)?, keys.or("use_swa", false)?);
    if uses_window && !config.has("layer_types") {
        decoder.slide_upper_layers(config)?;
    }
    let has_sliding_layers = decoder.sliding.contains(&true);
    if uses_swa && !has_sliding_layers {
        decoder.sliding.fill(true);
    }
    let size =
        keys.optional("swa_window_size")?.or(decoder.window).filter(|&size| size > 0 && (uses_window || uses_swa));
    // With the window switched off, a sliding layer is still causal.
    decoder.window = Some(size.unwrap_or(usize::MAX).min(decoder.max_positions + MAX_BLOCK));
    Ok(has_sliding_layers)
}

fn read_layer_ids(keys: &Keys, format: Format, layers: usize) -> Result<Vec<i32>> {
    if format.is_speculators() {
        let ids: Vec<i32> = keys.required("aux_hidden_state_layer_ids")?;
        return Ok(ids.iter().map(|id| id.saturating_sub(1)).collect());
    }
    if !format.has_dflash_backbone() || keys.holding("target_layer_ids").has("target_layer_ids") {
        return keys.required("target_layer_ids");
    }
    // By default DFlash reads one layer for each of its own, spread evenly.
    let target_layers = keys.size("num_target_layers")? as f64;
    let spread = |index| 1.0 + index as f64 * (target_layers - 4.0) / (layers - 1) as f64;
    let id = |index| if layers == 1 { (target_layers / 2.0).floor() } else { spread(index).round_ties_even() };
    Ok((0..layers).map(|index| id(index) as i32).collect())
}

/// Returns whether the anchor's row proposes a token.
fn samples_from_anchor(keys: &Keys, format: Format, block_size: usize) -> Result<bool> {
    if let Some(stated) = keys.optional("sample_from_anchor")? {
        return Ok(stated);
    }
    // speculators wrote both layouts before it had a key for them. The number of drafts tells them apart.
    let speculators = keys.optional::<serde_json::Value>("speculators_config")?.unwrap_or_default();
    let drafts = speculators["proposal_methods"][0]["speculative_tokens"].as_u64();
    Ok(format.algorithm() == Algorithm::DSpark && drafts != Some(block_size as u64 - 1))
}

fn read_selector(keys: &Keys) -> Result<MarkovConfig> {
    let source = &keys.holding("markov_rank").source;
    ensure!(
        keys.or("markov_rank", 0)? == 0,
        Unsupported,
        "{source}: a DFlash2 drafter with a markov_rank is not supported"
    );
    let kind = MarkovKind::Selector { candidates: keys.size("selector_top_k")? };
    Ok(MarkovConfig { kind, rank: keys.size("selector_rank")? })
}

fn read_convolution(keys: &Keys, block_size: usize, hidden: usize) -> Result<BlockConvolutionShape> {
    let (taps, group_size) = (keys.size("conv_kernel_size")?, keys.size("conv_group_size")?);
    ensure!(
        hidden.is_multiple_of(group_size),
        Checkpoint,
        "{}: conv_group_size {group_size} does not divide hidden_size {hidden}",
        keys.holding("conv_group_size").source
    );
    Ok(BlockConvolutionShape { block_size, taps, group_size })
}

fn read_markov(keys: &Keys) -> Result<Option<MarkovConfig>> {
    if keys.or::<usize>("markov_rank", 0)? == 0 {
        return Ok(None);
    }
    let kind = match keys.or("markov_head_type", "vanilla".to_owned())?.to_lowercase().as_str() {
        "vanilla" => MarkovKind::Vanilla,
        "gated" => MarkovKind::Gated,
        "rnn" => MarkovKind::Rnn,
        other => {
            let source = &keys.holding("markov_head_type").source;
            return Err(Error::Unsupported(format!(
                "{source}: markov_head_type {other:?} is not one of vanilla, gated and rnn"
            )));
        }
    };
    Ok(Some(MarkovConfig { kind, rank: keys.size("markov_rank")? }))
}
