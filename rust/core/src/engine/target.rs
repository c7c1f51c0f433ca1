//! The engine's view of the model whose output the user wants.

use crate::backend::{Backend, Rows};
use crate::checkpoint::DrafterConfig;
use crate::{Result, ensure};

#[derive(Clone, Copy, Debug)]
pub struct TargetInfo {
    pub vocab: usize,
    pub hidden: usize,
    pub layers: usize,
    pub max_positions: usize,
    /// The memory that a page of tokens takes in its KV cache.
    pub page_bytes: usize,
    /// Whether it keeps its cache in the engine's pages, so that requests can share a prefix.
    pub paged: bool,
}

/// One request's rows in a pass.
pub struct Segment<'a> {
    pub request: u64,
    pub pages: &'a [u32],
    /// The position of the first token. Whatever is cached from there on is to be forgotten.
    pub start: usize,
    pub tokens: Vec<u32>,
    /// How many of the last rows need logits.
    pub logits: usize,
}

pub struct Output<'a, B> {
    /// The rows that were asked for, segment after segment.
    pub logits: Rows<'a, B>,
    /// For every row, the chosen layers' hidden states side by side.
    pub features: Rows<'a, B>,
}

pub trait Target<B: Backend>: Send {
    fn info(&self) -> TargetInfo;
    /// Runs packed rows. `layer_ids` are in DeepSpec's numbering.
    fn forward(&mut self, segments: &[Segment], layer_ids: &[i32]) -> Result<Output<'_, B>>;
    /// Says why `max_positions` is lower than the model's own limit, if it is.
    fn context_limit_reason(&self) -> Option<&str> {
        None
    }
    /// Drops what is kept for a request outside the engine's pages.
    fn release(&mut self, _request: u64) {}
}

pub fn check_tokens(name: &str, tokens: &[u32], vocab: usize) -> Result<()> {
    let largest = tokens.iter().max().map_or(0, |&token| token as usize);
    ensure!(
        largest < vocab,
        Invalid,
        "{name} holds token id {largest}, but the vocabulary has ids below {vocab}; check the tokenizer"
    );
    Ok(())
}

pub(super) fn check_layers(layer_ids: &[i32], layers: usize) -> Result<()> {
    ensure!(
        layer_ids.iter().all(|&id| (-1..layers as i32 - 1).contains(&id)) && layer_ids.is_sorted_by(|a, b| a < b),
        Invalid,
        "the drafter reads layers {layer_ids:?}, but a model of {layers} layers offers -1 to {}, in increasing order; use a drafter trained for this model",
        layers as i64 - 2
    );
    Ok(())
}

/// Checks that a drafter suits a target whose tokenizer has `real_tokens`. Where the target's vocabulary is
/// padded beyond those, the drafter's may be padded further.
pub fn check_fit(drafter: &DrafterConfig, target: TargetInfo, real_tokens: usize) -> Result<()> {
    const REMEDY: &str = "use a drafter trained for this model, or make one with `dspark train`";
    const MAX_PADDING: usize = 1024;
    let (hidden, vocab) = (drafter.shape.hidden, drafter.shape.vocab);
    ensure!(
        hidden == target.hidden,
        Invalid,
        "the drafter's hidden_size is {hidden}, and the model's is {}; {REMEDY}",
        target.hidden
    );
    let padded = real_tokens < target.vocab && (target.vocab..target.vocab + MAX_PADDING).contains(&vocab);
    ensure!(
        vocab == target.vocab || padded,
        Invalid,
        "the drafter's vocab_size is {vocab}, and the model's is {}; {REMEDY}",
        target.vocab
    );
    let layers = drafter.target_layers.unwrap_or(target.layers);
    ensure!(
        layers == target.layers,
        Invalid,
        "the drafter's num_target_layers is {layers}, and the model has {}; {REMEDY}",
        target.layers
    );
    check_layers(&drafter.layer_ids, target.layers)
}
