//! Reads configs and weights, and translates each format's conventions, once, into explicit types.
//!
//! A target's config becomes a [`TargetConfig`], and a drafter's a [`DrafterConfig`]. Each holds a [`ModelSpec`], which
//! says what every layer computes, so that no module above this one knows a model's family. [`Weights`] hands out a
//! checkpoint's tensors by name.
//!
//! - A new model family needs a reader in `families/` that builds its spec, and a translation in `gguf/`.
//! - A new layer type is a variant of [`MixerSpec`] or [`FeedForwardSpec`] in `spec.rs`, which `model/layer/` runs.
//! - A new file format is a reader beside `safetensors.rs` and `gguf/` that gives the same specs and named tensors. A
//!   new encoding of the numbers also needs a kernel in `backend/`.
//! - A new format of a drafter's config goes in `drafter/format.rs`, or for Eagle3 in `chain/eagle.rs`.

mod chain;
mod decoder;
mod drafter;
mod families;
mod gguf;
mod json;
mod names;
mod pickle;
mod rope;
mod safetensors;
mod spec;
mod weights;

pub use chain::{ChainConfig, ChainKind, StoredChain};
pub use drafter::{ConfidenceConfig, DrafterConfig, HeadConfig, MAX_BLOCK, MarkovConfig, MarkovKind, check_num_drafts};
pub use families::TargetConfig;
pub use gguf::Gguf;
pub use json::{Json, check_replaceable, check_version, write_json};
pub use names::separate_experts;
pub use rope::Rope;
pub use spec::{
    AttentionSpec, EmbeddingInput, ExpertsSpec, FeedForwardSpec, GatedMlpSpec, KvCacheSpec, LayerSpec, MixerSpec,
    ModelSpec, NormSpec,
};
pub use weights::{Conversion, Weights};
