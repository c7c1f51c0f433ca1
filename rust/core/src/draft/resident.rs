//! Drafting on a GPU for a serving stack. The host reads no per-request input, so each call can be captured
//! in a graph, and bad input fails its own request at verification.

use std::sync::Arc;

use super::slots::{check_features, check_slot_count};
use super::{Draft, Drafter, HeadScratch, Network, NetworkDrafter, SequentialHead};
use crate::backend::cuda::{Appends, BlockInputs, Contexts, Cuda, HeadInputs, RequestEncoder, Requests, Values};
use crate::backend::sampling::first_round;
use crate::backend::{Backend, Rows};
use crate::{Result, ensure};

/// The device-resident form of [`super::SlotDrafter`].
pub struct ResidentDrafter {
    drafter: NetworkDrafter<Cuda>,
    contexts: Contexts,
}

impl ResidentDrafter {
    /// The device hands out the pages, so all are allocated now: by default, in a tenth of the free memory.
    pub fn new(cuda: &Cuda, network: Arc<Network<Cuda>>, slots: usize, kv_bytes: Option<usize>) -> Result<Self> {
        check_slot_count(slots)?;
        let mut drafter = NetworkDrafter::new(cuda, network.clone(), cuda.operand_dtype())?;
        let (bytes, page_bytes) = (kv_bytes.unwrap_or(cuda.free_bytes()? / 10), drafter.info().page_bytes);
        ensure!(bytes >= page_bytes, Invalid, "kv_cache_bytes must be at least {page_bytes}, one page; got {bytes}");
        let spec = network.block_spec();
        let pages = (bytes / page_bytes).min(slots * spec.max_pages());
        let contexts = Contexts::new(cuda, spec, slots, pages, &mut drafter.pass.caches[0].layout)?;
        drafter.allocate_pages(pages)?;
        Ok(Self { drafter, contexts })
    }

    pub fn extend(&mut self, features: Rows<Cuda>, appends: &Appends) -> Result<()> {
        let NetworkDrafter { network, pass, ids, .. } = &mut self.drafter;
        check_features(&network.config, features.cols())?;
        if appends.requests == 0 {
            return Ok(());
        }
        let rows = self.contexts.extend(&pass.backend, appends, features.rows(), &mut pass.caches[0].layout, ids)?;
        self.drafter.store_context(features, rows)
    }

    /// Drafts a block for each slot. `slots` and `anchors` are [requests].
    pub fn propose(
        &mut self,
        requests: &Requests,
        slots: Values,
        anchors: Values,
        out: &mut Draft<Cuda>,
    ) -> Result<()> {
        let NetworkDrafter { network, pass, ids, scratch, .. } = &mut self.drafter;
        let (config, HeadScratch { previous, texts, filters, .. }) = (&network.config, scratch);
        *filters = requests.filters();
        let (vocab, always_greedy) = (config.spec.vocab, config.always_greedy);
        let begin = HeadInputs { anchors, vocab, always_greedy, sampling: &mut out.sampling, previous };
        let inputs = BlockInputs { layout: &mut pass.caches[0].layout, ids, texts };
        self.contexts.open_blocks(&pass.backend, requests, slots, begin, inputs)?;
        self.drafter.draft_blocks(&[], out)
    }

    /// Forgets the contexts in `slots`, which is [requests].
    pub fn release(&mut self, slots: Values, requests: usize) -> Result<()> {
        self.contexts.release(&self.drafter.pass.backend, slots, requests)
    }
}

/// The device-resident form of [`super::StackHead`].
pub struct ResidentHead {
    cuda: Cuda,
    head: Arc<SequentialHead<Cuda>>,
    scratch: HeadScratch<Cuda>,
    encoder: RequestEncoder,
}

impl ResidentHead {
    pub fn new(cuda: &Cuda, head: Arc<SequentialHead<Cuda>>) -> Self {
        Self { cuda: cuda.clone(), head, scratch: HeadScratch::new(cuda), encoder: RequestEncoder::new(first_round()) }
    }

    /// Draws a block after each anchor. `hidden` and `base_logits` have a row for every depth of every block.
    /// `anchors` is [requests], and so is `positions` if given.
    pub fn sample(
        &mut self,
        hidden: Rows<Cuda>,
        base_logits: Rows<Cuda>,
        requests: &Requests,
        anchors: Values,
        positions: Values,
        out: &mut Draft<Cuda>,
    ) -> Result<()> {
        let Self { cuda, head, scratch, encoder } = self;
        let (vocab, always_greedy) = (head.config.vocab, head.config.always_greedy);
        let begin =
            HeadInputs { anchors, vocab, always_greedy, sampling: &mut out.sampling, previous: &mut scratch.previous };
        encoder.start_head(cuda, requests, begin, positions)?;
        scratch.filters = requests.filters();
        if head.config.copy_head.is_some() {
            cuda.set_texts(&vec![None; requests.count], &mut scratch.texts)?;
        }
        cuda.concat(&[hidden], &mut out.hidden)?;
        head.sample_blocks(cuda, &[], base_logits, scratch, out)
    }
}
