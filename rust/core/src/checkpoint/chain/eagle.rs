//! Eagle3's `config.json`, in the layouts of speculators, of DeepSpec and of its authors.

use std::path::Path;

use super::{ChainConfig, ChainKind, NUM_DRAFTS, StoredChain};
use crate::checkpoint::decoder::DecoderConfig;
use crate::checkpoint::drafter::{keep_sliding_rope, read_gemma4_decoder, refuse_unknown_eagle_keys};
use crate::checkpoint::json::MAX_SIZE;
use crate::checkpoint::{EmbeddingInput, Json, MAX_BLOCK, Weights};
use crate::{Error, Result, ensure};

const LAYER_IDS: &str = "eagle_aux_hidden_state_layer_ids";

#[derive(Clone, Copy, PartialEq)]
enum Layout {
    Speculators,
    DeepSpecQwen3,
    DeepSpecGemma4,
    /// SpecForge writes this one too. Its layer is Llama's, unless the class says that it is Qwen3's.
    Original {
        is_qwen3: bool,
    },
}

impl Layout {
    fn detect(config: &Json) -> Result<Option<Self>> {
        let class = config.or::<Vec<String>>("architectures", Vec::new())?.into_iter().next().unwrap_or_default();
        Ok(match (config.optional::<String>("speculators_model_type")?.as_deref(), class.as_str()) {
            (Some("eagle3"), _) => Some(Self::Speculators),
            (Some(_), _) => None,
            (_, "Qwen3Eagle3Model") => Some(Self::DeepSpecQwen3),
            (_, "Gemma4Eagle3Model") => Some(Self::DeepSpecGemma4),
            (_, "Eagle3Qwen3ForCausalLM") => Some(Self::Original { is_qwen3: true }),
            (_, "LlamaForCausalLMEagle3" | "Eagle3LlamaForCausalLM") => Some(Self::Original { is_qwen3: false }),
            (_, "LlamaForCausalLM") if config.has("draft_vocab_size") => Some(Self::Original { is_qwen3: false }),
            _ => None,
        })
    }

    fn is_deepspec(self) -> bool {
        matches!(self, Self::DeepSpecQwen3 | Self::DeepSpecGemma4)
    }
}

pub(in crate::checkpoint) fn describes_eagle(config: &Json) -> Result<bool> {
    Ok(Layout::detect(config)?.is_some())
}

impl StoredChain {
    /// Opens an Eagle3 drafter for a target of that many layers.
    pub fn open_eagle(folder: &Path, target_layers: usize) -> Result<Self> {
        let config = ChainConfig::read_eagle(folder, target_layers)?;
        let mut weights = Weights::open_with_pickle(folder)?;
        let layer = if weights.has("midlayer.hidden_norm.weight") { "midlayer." } else { "layers.0." };
        weights.rename(|stored| Some(stored.replace(layer, "layers.0.")), move |ours| ours.replace("layers.0.", layer));
        for unused in ["rotary_emb.inv_freq", "verifier_norm.weight", "verifier_lm_head.weight"] {
            weights.ignore(unused);
        }
        if config.draft_vocab == config.spec.vocab {
            weights.ignore("d2t");
        }
        Ok(Self { config, weights })
    }
}

impl ChainConfig {
    /// Says whether a folder's config describes an Eagle3 drafter.
    pub fn is_eagle(folder: &Path) -> Result<bool> {
        describes_eagle(&Json::read(&folder.join("config.json"))?)
    }

    /// Returns the name of the target that an Eagle3 drafter was trained for, if its config gives one.
    pub fn read_eagle_target(folder: &Path) -> Result<Option<String>> {
        read_target_name(&Json::read(&folder.join("config.json"))?)
    }

    /// Reads an Eagle3 drafter's config. Most leave the layers that they read to follow from `target_layers`.
    pub fn read_eagle(folder: &Path, target_layers: usize) -> Result<Self> {
        let mut config = Json::read(&folder.join("config.json"))?;
        let source = config.source.clone();
        let layout = Layout::detect(&config)?.ok_or(Error::Invalid(format!("{source} describes no Eagle3 drafter")))?;
        let layer_ids = read_layer_ids(&config, layout, target_layers)?;
        if let Some(nested) = config.optional_child("eagle_config")? {
            nested.keys().for_each(|key| config.set(key, nested.fields()[key].clone()));
        }
        // A config of the original layout is a copy of the target's, most of whose keys mean nothing for the drafter.
        refuse_unknown_eagle_keys(&config, !matches!(layout, Layout::Original { .. }))?;

        let mut spec = read_decoder(&config, layout)?.into_spec();
        // A drafter that is used beyond its positions is only right less often, and the references set no limit.
        spec.max_positions = MAX_SIZE;
        let input = EmbeddingInput { normalizes_residual: config.or("norm_before_residual", false)? };
        let reading_layers = if layout.is_deepspec() { spec.layers.len() } else { 1 };
        spec.layers[..reading_layers].iter_mut().for_each(|layer| layer.embedding_input = Some(input));

        let is_gemma = layout == Layout::DeepSpecGemma4;
        let chain = Self {
            kind: ChainKind::Eagle3 {
                normalizes_features: config.or("norm_before_fc", false)?,
                normalizes_each_layer: config.or("fc_norm", false)?,
            },
            layer_ids,
            target_layers: config.optional("num_target_layers")?,
            target_hidden: config.size_or("target_hidden_size", spec.hidden)?,
            target_name: read_target_name(&config)?,
            draft_vocab: config.size_or("draft_vocab_size", spec.vocab)?,
            num_drafts: config.size_or("ttt_length", NUM_DRAFTS)?.min(MAX_BLOCK),
            normalizes_state: config.or("norm_output", false)?,
            embedding_scale: if is_gemma { (spec.hidden as f32).sqrt() } else { 1.0 },
            softcap: if is_gemma { config.optional("final_logit_softcapping")? } else { None },
            spec,
        };
        let Self { draft_vocab, softcap, .. } = chain;
        let vocab = chain.spec.vocab;
        ensure!(
            draft_vocab <= vocab,
            Checkpoint,
            "{source}: draft_vocab_size {draft_vocab} is above vocab_size {vocab}"
        );
        ensure!(
            softcap.is_none_or(|cap| cap > 0.0 && cap.is_normal()),
            Checkpoint,
            "{source}: final_logit_softcapping must be positive, or null"
        );
        Ok(chain)
    }
}

fn read_decoder(config: &Json, layout: Layout) -> Result<DecoderConfig> {
    let mut layers =
        if layout == Layout::Speculators { config.child("transformer_layer_config")? } else { config.clone() };
    layers.set_defaults(&[("max_position_embeddings", 2048)]);
    if layout == Layout::DeepSpecGemma4 {
        return read_gemma4_decoder(&layers).map(|decoder| DecoderConfig { window: None, ..decoder });
    }
    let is_qwen3 = match layout {
        Layout::Original { is_qwen3 } => {
            layers.set("num_hidden_layers", 1.into());
            layers.remove("layer_types");
            is_qwen3
        }
        Layout::Speculators => {
            keep_sliding_rope(&mut layers)?;
            let (source, kind) = (&layers.source, layers.or("model_type", "qwen3".to_owned())?);
            ensure!(
                kind == "llama" || kind == "qwen3",
                Unsupported,
                "{source}: model_type {kind:?} is not supported, only \"llama\" and \"qwen3\""
            );
            kind == "qwen3"
        }
        _ => true,
    };
    let mut decoder = DecoderConfig::read_qwen3(&layers)?;
    decoder.attention.qk_norm = is_qwen3;
    // Only speculators has windows. The others inherit the keys from their targets.
    if layout != Layout::Speculators || (is_qwen3 && !layers.or("use_sliding_window", false)?) {
        decoder.window = None;
    }
    Ok(decoder)
}

fn read_layer_ids(config: &Json, layout: Layout, target_layers: usize) -> Result<Vec<i32>> {
    if layout.is_deepspec() {
        return config.required("target_layer_ids");
    }
    // SpecForge numbers layers as we do. At the top of a config, the embedding is number 0.
    let nested = config.optional_child("eagle_config")?.map(|nested| nested.optional(LAYER_IDS)).transpose()?.flatten();
    let top: Option<Vec<i32>> = config.optional(LAYER_IDS)?;
    let (top, layers) = (top.map(|ids| ids.iter().map(|id| id.saturating_sub(1)).collect()), target_layers as i32);
    let ids: Vec<i32> = nested.or(top).unwrap_or_else(|| vec![1, layers / 2 - 1, layers - 4]);
    ensure!(!ids.is_empty(), Checkpoint, "{}: {LAYER_IDS} is empty; list the layers, or leave it out", config.source);
    Ok(ids)
}

fn read_target_name(config: &Json) -> Result<Option<String>> {
    let speculators = config.optional::<serde_json::Value>("speculators_config")?.unwrap_or_default();
    let verifier = speculators["verifier"]["name_or_path"].as_str().map(String::from);
    Ok(verifier.or(config.optional("target_model_name_or_path")?))
}
