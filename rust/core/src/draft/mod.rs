//! Stage 1: propose a block of tokens for each request.

mod block;
mod copy;
mod head;
mod network;
mod resident;
mod slots;

pub use block::Draft;
pub use copy::CopyDrafter;
pub use head::{HeadScratch, SequentialHead, Without};
pub use network::{Network, NetworkDrafter};
pub use resident::{ResidentDrafter, ResidentHead};
pub use slots::{Append, SlotDrafter, check_slots};

use std::ops::Range;

use crate::Result;
use crate::backend::{Backend, CopyText, Rows};
use crate::sampling::Sampling;

/// What the engine needs to know of a drafter.
#[derive(Clone, Debug)]
pub struct DrafterInfo {
    /// The target layers that it reads, in DeepSpec's numbering.
    pub layer_ids: Vec<i32>,
    pub num_drafts: usize,
    /// The cells and positions that a proposal uses beyond the context.
    pub block_size: usize,
    pub max_positions: usize,
    pub page_bytes: usize,
}

/// Rows of features that join one request's context.
pub struct Extension<'a> {
    pub pages: &'a [u32],
    pub rows: Range<usize>,
    /// The cell and the position of the first of them.
    pub cell: usize,
    pub position: usize,
}

/// One request, as a drafter sees it.
pub struct Context<'a> {
    pub pages: &'a [u32],
    /// How many cells are filled.
    pub cells: usize,
    /// Each cell's position, where there may be gaps. Otherwise a cell is its own position.
    pub positions: Option<&'a [u32]>,
    /// What drafts may be copied from. `None` turns copying off.
    pub text: Option<CopyText<'a>>,
    pub anchor: u32,
    /// Its `position` is one past the anchor's.
    pub sampling: Sampling,
}

/// A source of drafts. Its caller owns the pages, so that target and drafter can share one pool.
pub trait Drafter<B: Backend>: Send {
    fn info(&self) -> DrafterInfo;
    fn extend(&mut self, features: Rows<B>, extensions: &[Extension]) -> Result<()>;
    /// Changes no context.
    fn propose(&mut self, contexts: &[Context], out: &mut Draft<B>) -> Result<()>;
}

fn set_texts<B: Backend>(backend: &B, contexts: &[Context], texts: &mut B::Texts) -> Result<()> {
    let each: Vec<_> = contexts.iter().map(|context| context.text).collect();
    backend.set_texts(&each, texts)
}
