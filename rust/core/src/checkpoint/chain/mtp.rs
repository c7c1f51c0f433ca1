//! Qwen3.5's head for multi-token prediction, which is stored with the target.

use super::{ChainConfig, ChainKind, NUM_DRAFTS, StoredChain};
use crate::checkpoint::{LayerSpec, MixerSpec, ModelSpec, Weights};

/// Describes the head whose tensors are `weights`, if the target is of a family whose head is known.
///
/// Only tensors show that there is one, since a fine-tune usually loses them and keeps the config's key.
pub(in crate::checkpoint) fn find_mtp_head(target: &ModelSpec, weights: Weights) -> Option<StoredChain> {
    let is_qwen3_5 = target.layers.iter().any(|layer| matches!(layer.mixer, MixerSpec::DeltaNet { .. }));
    let layer: &LayerSpec = target.layers.iter().find(|layer| layer.attention().is_some())?;
    let config = ChainConfig {
        kind: ChainKind::Mtp,
        spec: ModelSpec { layers: vec![*layer], ..target.clone() },
        layer_ids: vec![target.layers.len() as i32 - 1],
        target_layers: Some(target.layers.len()),
        target_hidden: target.hidden,
        target_name: None,
        draft_vocab: target.vocab,
        num_drafts: NUM_DRAFTS,
        normalizes_state: true,
        embedding_scale: 1.0,
        softcap: None,
    };
    (is_qwen3_5 && weights.has("fc.weight")).then_some(StoredChain { config, weights })
}
