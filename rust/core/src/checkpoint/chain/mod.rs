//! Drafters that draft as a chain: Eagle3, and a target's own head for multi-token prediction (MTP).
//!
//! Each step reads a state beside the embedding of the token that follows it, and gives the next token's logits and
//! the next state. In the context, the state comes from the target's features.

mod eagle;
mod mtp;

pub(super) use self::eagle::describes_eagle;
pub(super) use self::mtp::find_mtp_head;
use super::{ModelSpec, Weights};

/// The most drafts in a round, unless a config says how many it was trained for.
const NUM_DRAFTS: usize = 7;

/// A chain drafter whose weights have not been read yet. They have the names of speculators' Eagle3 layout.
#[derive(Clone)]
pub struct StoredChain {
    pub config: ChainConfig,
    pub weights: Weights,
}

/// A chain drafter, with every layout's conventions made explicit.
#[derive(Clone, Debug)]
pub struct ChainConfig {
    pub kind: ChainKind,
    pub spec: ModelSpec,
    /// The target's layers that it reads, numbered as a [`super::DrafterConfig`]'s are.
    pub layer_ids: Vec<i32>,
    pub target_layers: Option<usize>,
    pub target_hidden: usize,
    pub target_name: Option<String>,
    pub draft_vocab: usize,
    pub num_drafts: usize,
    /// Whether the next step reads the output after the final norm, and not before it.
    pub normalizes_state: bool,
    pub embedding_scale: f32,
    pub softcap: Option<f32>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ChainKind {
    /// `fc` makes a state of the features, and attention reads the embedding beside it. Before `fc`, a norm may cover
    /// all the features, and then one may cover each layer's.
    Eagle3 { normalizes_features: bool, normalizes_each_layer: bool },
    /// The features are the state. In every step, `fc` joins the embedding and the state, each after a norm.
    Mtp,
}
