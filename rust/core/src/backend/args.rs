//! The arguments of backend operations. The `repr(C)` records live in device buffers.

use bytemuck::{Pod, Zeroable};

use super::{Backend, Dtype, PAGE, Rows, Tensor};
use crate::backend::sampling::{Filters, Sampling};

/// What a linear layer does to its sums.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    Plain,
    Silu,
    /// `c · tanh(x / c)`.
    Softcap(f32),
    /// The weights are `[gate; up]`, and the result is `silu(gate) ⊙ up`.
    GatedSilu,
    /// The same with the tanh approximation of GELU.
    GatedGelu,
}

impl Activation {
    pub fn is_gated(self) -> bool {
        matches!(self, Self::GatedSilu | Self::GatedGelu)
    }
}

/// The dimensions of a KV store.
#[derive(Clone, Copy, Debug)]
pub struct KvShape {
    pub layers: usize,
    pub heads: usize,
    pub head_dim: usize,
    pub dtype: Dtype,
}

impl KvShape {
    pub fn page_bytes(&self) -> usize {
        2 * self.layers * self.heads * self.head_dim * PAGE * self.dtype.size()
    }
}

/// Where one packed row stands. A cell is an index into the row's own sequence of cached tokens.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct RowPlacement {
    /// Where the sequence's page numbers start in [`BatchLayout::pages`].
    pub page_table: u32,
    pub position: u32,
    /// The cell that takes this row's key and value.
    pub cell: u32,
    /// How many rows of its sequence come before it in the pass.
    pub row_in_sequence: u32,
    /// The cells that the row sees, as `[from, to)`: in a full layer, then in a sliding one.
    pub visible: [[u32; 2]; 2],
}

/// The places of a pass's rows. A sequence's rows are adjacent.
pub struct BatchLayout<B: Backend> {
    pub places: B::Buffer<RowPlacement>,
    pub pages: B::Buffer<u32>,
}

/// One layer's attention in one pass.
pub struct AttentionArgs<'a, B: Backend> {
    pub layout: &'a BatchLayout<B>,
    /// From [`Backend::rotary`].
    pub rotary: &'a Tensor<B>,
    pub layer: usize,
    /// 0 for rows that only add keys and values.
    pub query_heads: usize,
    pub sliding: bool,
    pub scale: f32,
    /// Weights of the per-head norms of queries and of keys.
    pub norms: Option<&'a [B::Buffer<f32>; 2]>,
    /// Whether values get a per-head norm without weights.
    pub normalize_values: bool,
    pub eps: f32,
}

/// Draft `index` of a block of `width`.
#[derive(Clone, Copy, Debug)]
pub struct Depth {
    pub index: usize,
    pub width: usize,
}

/// Which token each column of a draft's logits stands for. One more column follows these, for a copy
/// candidate that is not among them.
pub struct Vocabulary<B: Backend> {
    pub columns: usize,
    /// Increasing token ids; `None` where a column is its own id.
    pub tokens: Option<B::Buffer<u32>>,
    /// The columns from here on are ids that the target lacks.
    pub live: usize,
}

/// Stands for "no token" in device records.
pub const NO_TOKEN: u32 = u32::MAX;

/// A drafted token, with what is needed to recover the `q` that it was drawn from.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct DraftToken {
    /// [`NO_TOKEN`] if there was nothing to draw.
    pub token: u32,
    /// The token of the extra column, or [`NO_TOKEN`].
    pub extra: u32,
    /// The length of the copy match.
    pub matched: u32,
    /// NaN without a confidence head.
    pub confidence: f32,
    /// `q = exp((logit − peak) · scale) / total`. A total of 0 means that the token was certain.
    pub peak: f32,
    pub scale: f32,
    pub total: f32,
}

impl DraftToken {
    /// A token that was not sampled.
    pub fn certain(token: u32) -> Self {
        Self { token, extra: NO_TOKEN, confidence: f32::NAN, ..Self::zeroed() }
    }
}

/// The longest suffix that a copy lookup matches.
pub const MAX_MATCH: usize = 12;
/// The copy gate's scalar inputs: the match length, one-hot, and ten more (`docs/formats.md`).
pub const COPY_FEATURES: usize = MAX_MATCH + 10;
/// The log-probability that the gate sees for a candidate that the network rules out.
pub const LOG_FLOOR: f32 = -20.0;

/// The result of a copy lookup. A length of 0 means no candidate.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
pub struct Match {
    pub token: u32,
    pub length: u32,
    /// How far back the candidate stands.
    pub distance: u32,
    /// Earlier occurrences of the suffix, and how many of them the candidate followed.
    pub occurrences: u32,
    pub votes: u32,
    /// `ln Σ exp(logit)` of the network's row.
    pub log_total: f32,
}

/// One request's text so far, for the copy lookup.
#[derive(Clone, Copy)]
pub struct CopyText<'a> {
    /// The tokens before the anchor.
    pub tokens: &'a [u32],
    pub anchor: u32,
    /// Lasts as long as the request, so that the CPU indexes each token once.
    pub index: &'a super::CopyIndex,
}

/// One depth's copy lookups.
pub struct Copies<B: Backend> {
    pub matches: B::Buffer<Match>,
    /// The candidates again, 0 where there is none, for embedding lookups.
    pub tokens: B::Buffer<u32>,
}

/// One depth's logits, as the backbone's plus the product that is the Markov bias.
pub struct Scores<'a, B: Backend> {
    pub base: Rows<'a, B>,
    pub bias: Option<(Rows<'a, B>, &'a B::Matrix)>,
}

/// What shapes one depth's draw.
pub struct DrawArgs<'a, B: Backend> {
    pub depth: Depth,
    /// What to fill the logits from, unless they are filled already.
    pub scores: Option<&'a Scores<'a, B>>,
    pub sampling: &'a B::Buffer<Sampling>,
    pub filters: Filters,
    pub vocabulary: &'a Vocabulary<B>,
    /// The confidence head's logits, [R, 1].
    pub confidence: Option<&'a Tensor<B>>,
    pub copies: Option<&'a Copies<B>>,
    /// The copy head's output, [R, 3]: the gate's logit, and what to add to the confidence logit for greedy
    /// and for sampled requests. With `copies` but no gate, the candidate is the draft.
    pub gate: Option<&'a Tensor<B>>,
}

/// Blocks of drafts, as verification reads them.
pub struct Drafts<'a, B: Backend> {
    pub width: usize,
    /// [R, width].
    pub picks: &'a B::Buffer<DraftToken>,
    /// For each depth, [R, columns + 1]. Not read where a draft is certain.
    pub logits: &'a [Tensor<B>],
    pub vocabulary: &'a Vocabulary<B>,
    /// For drafts sampled elsewhere, in place of all that: `q` by token id, [R · width, V], not necessarily
    /// normalised. A draft whose row is no distribution is dropped.
    pub probabilities: Option<Rows<'a, B>>,
}

/// One request's part in a verification.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Check {
    pub sampling: Sampling,
    /// Which block of the drafts is this request's.
    pub block: u32,
    /// How many of its drafts are verified.
    pub length: u32,
    /// The depths to judge in this call, as `[from, to)`. Depth `length` is the target's own token.
    pub slots: [u32; 2],
    /// The row of logits for the first of those depths.
    pub row: u64,
}

/// A token in a row of logits, and how many of that row's likeliest are wanted with it.
#[derive(Clone, Copy)]
pub struct LogprobRequest {
    pub row: usize,
    pub token: u32,
    pub count: usize,
}

/// (token, log-probability) under the target's raw logits: the asked token, then the likeliest.
pub type Logprobs = Vec<(u32, f32)>;

impl<B: Backend> Default for BatchLayout<B> {
    fn default() -> Self {
        Self { places: Default::default(), pages: Default::default() }
    }
}

impl<B: Backend> Default for Copies<B> {
    fn default() -> Self {
        Self { matches: Default::default(), tokens: Default::default() }
    }
}
