//! What one pass over packed rows works with besides the weights.

use std::ops::Range;

use crate::Result;
use crate::backend::{Backend, BatchLayout, Dtype, PAGE, RowPlacement, Tensor};
use crate::checkpoint::ModelSpec;

/// Builds a [`BatchLayout`] on the host, sequence by sequence.
#[derive(Default)]
pub struct LayoutBuilder {
    places: Vec<RowPlacement>,
    pages: Vec<u32>,
    page_table: u32,
}

impl LayoutBuilder {
    /// Starts the rows of a sequence that will then fill `cells` of its `pages`.
    pub fn start_sequence(&mut self, pages: &[u32], cells: usize) {
        self.page_table = self.pages.len() as u32;
        self.pages.extend(&pages[..cells.div_ceil(PAGE)]);
    }

    /// Adds a row, with the cells that it attends to in full layers and in sliding ones.
    pub fn add_row(&mut self, position: usize, cell: usize, full: Range<usize>, sliding: Range<usize>) {
        let visible = [full, sliding].map(|cells| [cells.start as u32, cells.end as u32]);
        let row_in_sequence = self
            .places
            .last()
            .filter(|last| last.page_table == self.page_table)
            .map_or(0, |last| last.row_in_sequence + 1);
        self.places.push(RowPlacement {
            page_table: self.page_table,
            position: position as u32,
            cell: cell as u32,
            row_in_sequence,
            visible,
        });
    }
}

/// One model's KV store, and activations whose memory is kept from pass to pass.
pub struct Pass<B: Backend> {
    pub backend: B,
    /// The residual stream.
    pub x: Tensor<B>,
    /// The input of the current branch.
    pub normed: Tensor<B>,
    /// The f32 result of a product: queries, keys and values, or a branch's output before its post-norm.
    pub(super) projected: Tensor<B>,
    /// The input of the current branch's output projection.
    pub(super) inner: Tensor<B>,
    pub layout: BatchLayout<B>,
    pub(super) rotary: Tensor<B>,
    pub(super) store: B::KvStore,
    frequencies: B::Buffer<f32>,
    rope_scale: f32,
}

impl<B: Backend> Pass<B> {
    pub fn new(backend: &B, spec: &ModelSpec, kv_dtype: Dtype) -> Result<Self> {
        Ok(Self {
            backend: backend.clone(),
            x: Tensor::default(),
            normed: Tensor::operand(backend),
            projected: Tensor::default(),
            inner: Tensor::operand(backend),
            layout: BatchLayout::default(),
            rotary: Tensor::default(),
            store: backend.kv_store(spec.kv_shape(kv_dtype)),
            frequencies: backend.buffer(&spec.attention.rope.frequencies)?,
            rope_scale: spec.attention.rope.scale,
        })
    }

    /// Sends the layout to the device, and makes sure that its pages exist.
    pub fn set_layout(&mut self, builder: &LayoutBuilder) -> Result<()> {
        self.grow(builder.pages.iter().max().map_or(0, |&last| last as usize + 1))?;
        self.backend.upload(&builder.places, &mut self.layout.places)?;
        self.backend.upload(&builder.pages, &mut self.layout.pages)
    }

    pub fn grow(&mut self, pages: usize) -> Result<()> {
        self.backend.grow(&mut self.store, pages)
    }

    /// Starts a pass over the rows in `layout`.
    pub fn begin(&mut self) -> Result<()> {
        self.backend.rotary(&self.layout, &self.frequencies, self.rope_scale, &mut self.rotary)
    }
}
