//! The formats that drafters are published in, and where each keeps its keys.

use serde::de::DeserializeOwned;

use crate::checkpoint::Json;
use crate::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Format {
    /// DeepSpec's `Qwen3DSparkModel`.
    Qwen3,
    /// DeepSpec's `Gemma4DSparkModel`.
    Gemma4,
    /// The speculators library's packaging of any of the three algorithms.
    Speculators(Algorithm),
    /// z-lab's `DFlashDraftModel`.
    DFlash,
    /// z-lab's `DFlash2DraftModel`.
    DFlash2,
    /// DFlash's backbone with DSpark's heads.
    SpecForge,
    /// Liquid AI's `Lfm2DSparkDraftModel`, which is SpecForge's with other defaults.
    Lfm2,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Algorithm {
    DSpark,
    /// It has no heads, and always drafts greedily.
    DFlash,
    /// It adds convolutions to DFlash's layers, and a head that selects among the likeliest tokens.
    DFlash2,
}

impl Format {
    pub fn detect(config: &Json) -> Result<Self> {
        let class = config.or::<Vec<String>>("architectures", Vec::new())?.into_iter().next().unwrap_or_default();
        let algorithm = config.optional::<String>("speculators_model_type")?;
        let projector = Keys::of(config)?.optional::<String>("projector_type")?;
        let what = match (algorithm.as_deref(), class.as_str(), projector.as_deref()) {
            (Some("dspark"), ..) => return Ok(Self::Speculators(Algorithm::DSpark)),
            (Some("dflash"), ..) => return Ok(Self::Speculators(Algorithm::DFlash)),
            (Some("dflash2"), ..) => return Ok(Self::Speculators(Algorithm::DFlash2)),
            (Some(algorithm), ..) => format!("a speculators {algorithm:?} drafter ({class})"),
            (_, _, Some(projector)) if projector != "dspark" => format!("a {class} with projector_type {projector:?}"),
            (_, "Gemma4DSparkModel", _) => return Ok(Self::Gemma4),
            (_, "Qwen3DSparkModel", _) if !config.has("dflash_config") => return Ok(Self::Qwen3),
            (_, "DFlashDraftModel", None) => return Ok(Self::DFlash),
            (_, "DFlash2DraftModel", None) => return Ok(Self::DFlash2),
            (_, "Lfm2DSparkDraftModel", _) => return Ok(Self::Lfm2),
            (_, "DSparkDraftModel" | "Qwen3DSparkModel" | "DFlashDraftModel", _) => return Ok(Self::SpecForge),
            (_, "DeepseekV4ForCausalLM", _) => {
                return Err(Error::Unsupported(format!(
                    "{} describes DeepSeek-V4, whose drafter is stored inside it; load it as the model, with the \
                     drafter \"auto\"",
                    config.source
                )));
            }
            (_, "", _) => "a config without \"architectures\"".into(),
            (_, class, _) => format!("a {class}"),
        };
        Err(Error::Unsupported(format!(
            "{} describes {what}, which is no trained drafter that dspark reads. Use a DSpark, DFlash, DFlash2 or \
             Eagle3 drafter (in the DeepSpec, speculators, SpecForge or z-lab format), or make one with `dspark train`",
            config.source
        )))
    }

    pub fn has_dflash_backbone(self) -> bool {
        matches!(self, Self::DFlash | Self::DFlash2 | Self::SpecForge | Self::Lfm2)
    }

    pub fn is_speculators(self) -> bool {
        matches!(self, Self::Speculators(_))
    }

    pub fn algorithm(self) -> Algorithm {
        match self {
            Self::Speculators(algorithm) => algorithm,
            Self::DFlash => Algorithm::DFlash,
            Self::DFlash2 => Algorithm::DFlash2,
            Self::Qwen3 | Self::Gemma4 | Self::SpecForge | Self::Lfm2 => Algorithm::DSpark,
        }
    }
}

/// A drafter's own keys, which stand under `dflash_config` or at the top. The former win, as in the reference code.
pub(super) struct Keys<'a> {
    top: &'a Json,
    nested: Option<Json>,
}

impl<'a> Keys<'a> {
    pub fn of(config: &'a Json) -> Result<Self> {
        Ok(Self { top: config, nested: config.optional_child("dflash_config")? })
    }

    /// Returns the object to read `key` from.
    pub fn holding(&self, key: &str) -> &Json {
        self.nested.as_ref().filter(|nested| nested.has(key)).unwrap_or(self.top)
    }

    pub fn optional<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        self.holding(key).optional(key)
    }

    pub fn required<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.holding(key).required(key)
    }

    pub fn or<T: DeserializeOwned>(&self, key: &str, default: T) -> Result<T> {
        self.holding(key).or(key, default)
    }

    pub fn size(&self, key: &str) -> Result<usize> {
        self.holding(key).size(key)
    }
}

/// Spells out how a drafter of our format version 1 was trained. One that began from a published drafter kept that
/// one's config, of which version 1 read fewer keys, with other defaults.
pub(super) fn migrate_version_1(config: &mut Json) -> Result<()> {
    let is_dflash = config.optional::<Vec<String>>("architectures")?.is_some_and(|names| names == ["DFlashDraftModel"]);
    if let Some(nested) = config.optional_child("dflash_config")?.filter(|_| is_dflash) {
        for key in ["mask_token_id", "target_layer_ids", "block_size"] {
            if let Some(value) = nested.optional(key)?.filter(|_| key != "block_size" || !config.has(key)) {
                config.set(key, value);
            }
        }
    }
    for key in [
        "dflash_config",
        "projector_type",
        "use_swa",
        "input_embedding_scale",
        "output_multiplier",
        "rope_is_neox_style",
        "is_neox_style",
    ] {
        config.set(key, serde_json::Value::Null);
    }
    config.set("is_causal", false.into());
    config.set("sample_from_anchor", (!is_dflash && config.or("sample_from_anchor", true)?).into());
    Ok(())
}
