//! A chain drafter, which drafts token by token from the target's features: Eagle3, or a head for multi-token
//! prediction.
//!
//! Its input at position t is the state at t and the token at t + 1. Were that cached in cell t, the last cell of a
//! page would depend on a token beyond the page, and requests could not share it. So it is cached in cell t + 1, and
//! cell 0 is never attended. Each page then also keeps the state of its last token, which the next cell needs.

#[cfg(test)]
mod tests;
mod weights;

use std::ops::Range;
use std::sync::Arc;

pub use self::weights::Chain;
use self::weights::Spare;
use super::sampler::Sampler;
use super::{Context, Draft, Drafter, DrafterInfo, Extension};
use crate::Result;
use crate::backend::{Backend, DraftToken, Dtype, PAGE, Rows, Tensor};
use crate::model::{LayoutBuilder, Pass};

pub struct ChainDrafter<B: Backend> {
    chain: Arc<Chain<B>>,
    kv_dtype: Dtype,
    pass: Pass<B>,
    sampler: Sampler<B>,
    /// The state of each page's last token, [pages, hidden].
    last_states: Vec<f32>,
    /// Those of them that a pass starts from.
    first_states: Tensor<B>,
    /// The states that the last pass made. After a step, `step_rows` gives each request's row.
    states: Tensor<B>,
    step_rows: Vec<u32>,
    logits: Tensor<B>,
    ids: B::Buffer<u32>,
    spare: Spare<B>,
}

impl<B: Backend> ChainDrafter<B> {
    pub fn new(backend: &B, chain: Arc<Chain<B>>, kv_dtype: Dtype) -> Result<Self> {
        Ok(Self {
            pass: Pass::new(backend, &chain.config.spec, kv_dtype)?,
            sampler: Sampler::new(backend, chain.vocabulary.clone()),
            chain,
            kv_dtype,
            last_states: Vec::new(),
            first_states: Tensor::default(),
            states: Tensor::default(),
            step_rows: Vec::new(),
            logits: Tensor::default(),
            ids: Default::default(),
            spare: Default::default(),
        })
    }

    /// Returns where in `last_states` the state of a request's cell is kept, for as long as no later one is in its
    /// page.
    fn place_of_state(&self, pages: &[u32], cell: usize) -> Range<usize> {
        let (page, hidden) = (pages[cell / PAGE] as usize, self.chain.config.spec.hidden);
        page * hidden..(page + 1) * hidden
    }

    /// Uploads to `first_states` the state that comes before each of these cells. Before cell 0, any will do.
    fn load_first_states<'a>(&mut self, cells: impl Iterator<Item = (&'a [u32], usize)>) -> Result<()> {
        let before = |(pages, cell): (&[u32], usize)| &self.last_states[self.place_of_state(pages, cell.max(1) - 1)];
        let states: Vec<_> = cells.flat_map(before).copied().collect();
        self.first_states.upload(&self.pass.backend, &states, self.chain.config.spec.hidden)
    }

    fn lay_out(&self, layout: &mut LayoutBuilder, pages: &[u32], cells: Range<usize>) {
        let window = self.chain.config.spec.window().unwrap_or(usize::MAX);
        layout.start_sequence(pages, cells.end);
        for cell in cells {
            let (first, end) = (cell.min(1), cell + 1);
            layout.add_row(cell - first, cell, first..end, first.max(end.saturating_sub(window))..end);
        }
    }

    /// Begins a pass over the states in `pass.x`, and the tokens that follow them.
    fn begin_pass(&mut self, layout: &LayoutBuilder, tokens: &[u32]) -> Result<()> {
        self.pass.caches[0].set_layout(&self.pass.backend, layout)?;
        self.pass.begin()?;
        self.pass.backend.upload(tokens, &mut self.ids)?;
        self.chain.embed(&mut self.pass, &self.ids, &mut self.spare)
    }

    /// Sets `pass.x` to the state before each row of the extensions, given the rows' own in `states`.
    fn shift_states(&mut self, extensions: &[Extension]) -> Result<()> {
        self.load_first_states(extensions.iter().map(|extension| (extension.pages, extension.cell)))?;
        let (mut owners, mut sources) = (Vec::new(), Vec::new());
        for (number, extension) in (0..).zip(extensions) {
            for offset in 0..extension.rows.len() {
                let row = owners.len() as u32;
                sources.push(if offset == 0 { 2 * row + 1 } else { 2 * (row - 1) });
                owners.push(number);
            }
        }
        // A gather has one source, so the two are interleaved. Row 2r is row r of `states`, and row 2r + 1 is the
        // state before the first row of the extension that holds row r.
        let (backend, both, hidden) = (&self.pass.backend, &mut self.spare[0], self.states.cols());
        both.reshape(backend, owners.len(), 2 * hidden)?;
        backend.gather(self.states.view(), None, both, 0)?;
        backend.upload(&owners, &mut self.ids)?;
        backend.gather(self.first_states.view(), Some(&self.ids), both, hidden)?;
        both.regroup(hidden);
        backend.gather_rows(both.view(), &sources, &mut self.ids, &mut self.pass.x)
    }

    /// Keeps, of the extensions' `states`, the last in each page.
    fn keep_last_states(&mut self, extensions: &[Extension]) -> Result<()> {
        let (mut places, mut rows, mut row) = (Vec::new(), Vec::new(), 0);
        for extension in extensions {
            let end = extension.cell + extension.rows.len();
            for cell in extension.cell..end {
                if cell + 1 == end || (cell + 1) % PAGE == 0 {
                    places.push(self.place_of_state(extension.pages, cell));
                    rows.push(row);
                }
                row += 1;
            }
        }
        let (backend, chosen) = (&self.pass.backend, &mut self.spare[0]);
        backend.gather_rows(self.states.view(), &rows, &mut self.ids, chosen)?;
        for (place, state) in places.into_iter().zip(backend.download(chosen.data())?.chunks(chosen.cols())) {
            self.last_states[place].copy_from_slice(state);
        }
        Ok(())
    }
}

impl<B: Backend> Drafter<B> for ChainDrafter<B> {
    fn info(&self) -> DrafterInfo {
        let config = &self.chain.config;
        DrafterInfo {
            layer_ids: config.layer_ids.clone(),
            num_drafts: config.num_drafts,
            is_stepwise: true,
            needs_real_context: false,
            block_size: config.num_drafts,
            max_positions: config.spec.max_positions,
            page_bytes: config.spec.kv_shape(0, self.kv_dtype).page_bytes() + config.spec.hidden * size_of::<f32>(),
        }
    }

    fn allocate_pages(&mut self, pages: usize) -> Result<()> {
        self.last_states.resize(self.last_states.len().max(pages * self.chain.config.spec.hidden), 0.0);
        self.pass.caches[0].grow(&self.pass.backend, pages)
    }

    fn extend(&mut self, features: Rows<B>, extensions: &[Extension]) -> Result<()> {
        let (mut layout, mut rows, mut tokens) = (LayoutBuilder::default(), Vec::new(), Vec::new());
        for extension in extensions {
            self.lay_out(&mut layout, extension.pages, extension.cell..extension.cell + extension.rows.len());
            rows.extend(extension.rows.clone().map(|row| row as u32));
            tokens.extend(extension.tokens.expect("the engine gives every extension its tokens"));
        }
        self.pass.backend.gather_rows(features, &rows, &mut self.ids, &mut self.states)?;
        self.chain.make_states(&self.pass.backend, &mut self.states, &mut self.spare)?;
        self.shift_states(extensions)?;
        self.keep_last_states(extensions)?;
        self.begin_pass(&layout, &tokens)?;
        let (last, earlier) = self.chain.layers.split_last().expect("a decoder has layers");
        earlier.iter().try_for_each(|layer| layer.forward(&mut self.pass))?;
        last.store_rows(&mut self.pass)
    }

    fn propose(&mut self, contexts: &[Context], out: &mut Draft<B>) -> Result<()> {
        self.load_first_states(contexts.iter().map(|context| (context.pages, context.cells)))?;
        std::mem::swap(&mut self.first_states, &mut self.states);
        self.step_rows = (0..contexts.len() as u32).collect();
        self.sampler.begin(contexts, self.chain.config.num_drafts, false, out)
    }

    /// The drafts' keys and values go in the cells after the context, where the next extension overwrites them.
    fn step(
        &mut self,
        contexts: &[Context],
        chosen: &[usize],
        blocks: &mut [Vec<DraftToken>],
        out: &mut Draft<B>,
    ) -> Result<()> {
        let depth = blocks[chosen[0]].len();
        let (mut layout, mut tokens, mut sources) = (LayoutBuilder::default(), Vec::new(), Vec::new());
        // A request that has stopped draws from any row, and its draft is dropped.
        let mut rows = vec![0; contexts.len()];
        for (row, &number) in (0..).zip(chosen) {
            let Context { pages, cells, anchor, .. } = contexts[number];
            self.lay_out(&mut layout, pages, cells + depth..cells + depth + 1);
            tokens.push(blocks[number].last().map_or(anchor, |draft| draft.token));
            sources.push(self.step_rows[number]);
            rows[number] = row;
        }
        self.step_rows = rows;
        self.pass.backend.gather_rows(self.states.view(), &sources, &mut self.ids, &mut self.pass.x)?;
        self.begin_pass(&layout, &tokens)?;

        let (chain, pass) = (&*self.chain, &mut self.pass);
        chain.layers.iter().try_for_each(|layer| layer.forward(pass))?;
        pass.backend.norm(&pass.x, &chain.norm, chain.config.spec.norm_eps, &mut self.states)?;
        pass.backend.linear(self.states.view(), &chain.tables.head, &mut self.logits)?;
        if !chain.config.normalizes_state {
            std::mem::swap(&mut pass.x, &mut self.states);
        }

        self.sampler.append(self.logits.view(), &self.step_rows, contexts, chosen, blocks, out).map(drop)
    }
}
