//! Speculative decoding of the draft model itself, by a DSpark drafter of its own.
//!
//! A guess only lets a pass compute the logits of later depths in advance. Each draft is still drawn from the draft
//! model's logits, so guesses change no draft's distribution.

use std::sync::Arc;

use crate::Result;
use crate::backend::sampling::Sampling;
use crate::backend::{Backend, Dtype, NO_TOKEN, Rows};
use crate::draft::{Context, Draft, Drafter, Extension, Network, NetworkDrafter};
use crate::model::Segment;

/// A guess that is less likely than this to be reached and right is not worth its row.
const LEAST_SURVIVAL: f32 = 0.2;

pub(super) struct Guesser<B: Backend> {
    backend: B,
    pub drafter: NetworkDrafter<B>,
    block: Draft<B>,
}

impl<B: Backend> Guesser<B> {
    pub fn new(backend: &B, network: Arc<Network<B>>, kv_dtype: Dtype) -> Result<Self> {
        let drafter = NetworkDrafter::new(backend, network, kv_dtype)?;
        Ok(Self { backend: backend.clone(), drafter, block: Draft::default() })
    }

    /// Guesses the drafts from `depth` on, which follow the token `last`. It leaves out the last that the block allows,
    /// since nothing is drawn after that one.
    pub fn guess(&mut self, context: &Context, sampling: Sampling, depth: usize, last: u32) -> Result<Vec<u32>> {
        let most = context.max_drafts - depth - 1;
        if most == 0 {
            return Ok(Vec::new());
        }
        let ahead = Context {
            cells: context.cells + depth,
            // The request's copy index and its grammar stand after the tokens that are settled.
            text: context.text.filter(|_| depth == 0),
            grammar: context.grammar.filter(|_| depth == 0),
            anchor: last,
            sampling: Sampling { position: sampling.position + depth as u32, ..sampling },
            ..*context
        };
        self.drafter.propose(&[ahead], &mut self.block)?;
        let mut survival = 1.0;
        let likely = self.block.download_tokens(&self.backend)?.into_iter().take(most).take_while(|guess| {
            survival *= guess.confidence;
            guess.token != NO_TOKEN && survival >= LEAST_SURVIVAL
        });
        Ok(likely.map(|guess| guess.token).collect())
    }

    /// Takes in the draft model's features for every row of a pass. Rows that prove wrong are overwritten later.
    pub fn extend(&mut self, segments: &[Segment], features: Rows<B>) -> Result<()> {
        let mut end = 0;
        let extensions = segments.iter().map(|segment| {
            let first = end;
            end += segment.tokens.len();
            Extension {
                request: segment.request,
                pages: segment.pages,
                rows: first..end,
                tokens: None,
                cell: segment.start,
                position: segment.start,
            }
        });
        self.drafter.extend(features, &extensions.collect::<Vec<_>>())
    }
}
