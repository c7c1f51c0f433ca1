//! A drafter for a serving stack. It keeps each request's context in a numbered slot.

use std::ops::Range;
use std::sync::Arc;

use super::{Context, Draft, Drafter, Extension, Network, NetworkDrafter};
use crate::backend::sampling::{Sampling, first_round, mix};
use crate::backend::{Backend, CopyIndex, CopyText, Dtype, PAGE, Rows};
use crate::checkpoint::DrafterConfig;
use crate::model::PagePool;
use crate::{Result, ensure};

const MAX_SLOTS: usize = 1 << 20;

/// The rows of features that join one slot's context. The caller has checked that they exist.
pub struct Append<'a> {
    pub slot: usize,
    pub rows: Range<usize>,
    /// Where the first row stands, if not right after the context.
    pub position: Option<usize>,
    /// The token id of each row.
    pub tokens: Option<&'a [u32]>,
}

/// `positions` has an entry for each filled cell. So has `text`, unless some rows came without tokens.
#[derive(Default)]
struct Sequence {
    pages: Vec<u32>,
    positions: Vec<u32>,
    text: Vec<u32>,
    copy_index: CopyIndex,
    /// The position of the next anchor.
    next: usize,
}

/// Where an [`Append`] goes in its slot's context.
struct Destination {
    /// The cell and the position of its first row.
    cell: usize,
    position: usize,
    /// The cells that the slot needs afterwards, including room for a block of drafts.
    cells_needed: usize,
}

/// Every call checks all its arguments before it changes anything.
pub struct SlotDrafter<B: Backend> {
    drafter: NetworkDrafter<B>,
    pool: PagePool,
    sequences: Vec<Sequence>,
    rounds: u64,
}

impl<B: Backend> SlotDrafter<B> {
    pub fn new(
        backend: &B,
        network: Arc<Network<B>>,
        kv_dtype: Dtype,
        slots: usize,
        kv_bytes: Option<usize>,
    ) -> Result<Self> {
        check_slot_count(slots)?;
        let drafter = NetworkDrafter::new(backend, network, kv_dtype)?;
        let pool = PagePool::new(kv_bytes.unwrap_or(usize::MAX) / drafter.info().page_bytes, 0);
        let sequences = std::iter::repeat_with(Sequence::default).take(slots).collect();
        Ok(Self { drafter, pool, sequences, rounds: first_round() })
    }

    pub fn extend(&mut self, features: Rows<B>, appends: &[Append]) -> Result<()> {
        check_slots(appends.iter().map(|append| append.slot), self.sequences.len())?;
        let config = &self.drafter.network.config;
        check_features(config, features.cols())?;
        let (mut destinations, mut missing_pages) = (Vec::new(), 0);
        for Append { slot, rows, position, tokens } in appends {
            assert!(rows.end <= features.rows());
            self.check_tokens("tokens", tokens.unwrap_or_default())?;
            let sequence = &self.sequences[*slot];
            let position = position.unwrap_or(sequence.next);
            let (end, limit) = (position.saturating_add(rows.len()), config.spec.max_positions);
            ensure!(
                end <= limit,
                Invalid,
                "slot {slot} would reach {end} positions, and this drafter has {limit}; release it and decode plainly"
            );
            let cell = sequence.positions.partition_point(|&earlier| (earlier as usize) < position);
            let cells_needed = cell + rows.len() + config.block_size;
            missing_pages += cells_needed.div_ceil(PAGE).saturating_sub(sequence.pages.len());
            destinations.push(Destination { cell, position, cells_needed });
        }
        ensure!(
            missing_pages <= self.pool.available(),
            Device,
            "the drafter's KV cache is full; release finished slots, or raise kv_cache_bytes"
        );

        for (append, destination) in appends.iter().zip(&destinations) {
            self.pool.reserve(&mut self.sequences[append.slot].pages, destination.cells_needed);
        }
        let extensions =
            appends.iter().zip(&destinations).map(|(append, &Destination { cell, position, .. })| Extension {
                request: append.slot as u64,
                tokens: append.tokens,
                pages: &self.sequences[append.slot].pages,
                rows: append.rows.clone(),
                cell,
                position,
            });
        self.drafter.extend(features, &extensions.collect::<Vec<_>>())?;
        for (append, Destination { cell, position, .. }) in appends.iter().zip(destinations) {
            let sequence = &mut self.sequences[append.slot];
            sequence.next = position + append.rows.len();
            sequence.positions.truncate(cell);
            sequence.positions.extend(position as u32..sequence.next as u32);
            sequence.text.truncate(cell);
            sequence.copy_index.truncate(cell);
            if sequence.text.len() == cell {
                sequence.text.extend(append.tokens.unwrap_or_default());
            }
        }
        Ok(())
    }

    /// Drafts for `slots`. The position and the noise counter in `sampling` are replaced by each slot's own.
    pub fn propose(
        &mut self,
        slots: &[usize],
        anchors: &[u32],
        sampling: &[Sampling],
        out: &mut Draft<B>,
    ) -> Result<()> {
        check_slots(slots.iter().copied(), self.sequences.len())?;
        self.check_tokens("anchors", anchors)?;
        for &slot in slots {
            ensure!(!self.sequences[slot].pages.is_empty(), Invalid, "slot {slot} has no context; call extend first");
        }
        self.rounds = self.rounds.wrapping_add(1);
        let mut contexts = Vec::new();
        for ((&slot, &anchor), sampling) in slots.iter().zip(anchors).zip(sampling) {
            let Sequence { pages, positions, text, copy_index, next } = &self.sequences[slot];
            let sampling = Sampling { position: *next as u32 + 1, round: mix(self.rounds, slot as u64), ..*sampling };
            let text = (text.len() == positions.len()).then_some(CopyText { tokens: text, anchor, index: copy_index });
            contexts.push(Context {
                request: slot as u64,
                max_drafts: self.drafter.network.config.num_drafts(),
                pages,
                cells: positions.len(),
                positions: Some(positions),
                text,
                grammar: None,
                anchor,
                sampling,
            });
        }
        self.drafter.propose(&contexts, out)
    }

    pub fn release(&mut self, slots: &[usize]) -> Result<()> {
        check_slots(slots.iter().copied(), self.sequences.len())?;
        for &slot in slots {
            self.pool.release(&mut std::mem::take(&mut self.sequences[slot]).pages);
        }
        Ok(())
    }

    fn check_tokens(&self, name: &str, tokens: &[u32]) -> Result<()> {
        crate::model::check_tokens(name, tokens, self.drafter.network.config.spec.vocab)
    }
}

pub(super) fn check_slot_count(slots: usize) -> Result<()> {
    ensure!((1..=MAX_SLOTS).contains(&slots), Invalid, "max_requests must be from 1 to {MAX_SLOTS}, got {slots}");
    Ok(())
}

pub(super) fn check_features(config: &DrafterConfig, found: usize) -> Result<()> {
    let (width, layers) = (config.feature_width(), &config.layer_ids);
    ensure!(
        found == width,
        Invalid,
        "features must have {width} columns, from layers {layers:?} side by side; got {found}"
    );
    Ok(())
}

/// Fails unless the slots are distinct and below `limit`.
pub fn check_slots(slots: impl Iterator<Item = usize>, limit: usize) -> Result<()> {
    let mut seen = std::collections::BTreeSet::new();
    for slot in slots {
        ensure!(slot < limit, Invalid, "slots must be below max_requests ({limit}), got {slot}");
        ensure!(seen.insert(slot), Invalid, "slots holds {slot} twice; give each request its own slot");
    }
    Ok(())
}
