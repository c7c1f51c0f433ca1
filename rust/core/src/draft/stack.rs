//! What a serving stack needs beside a drafter: drafts that remember how they were drawn, and the head on its own.

use std::sync::Arc;

use super::{Context, Draft, HeadScratch, Network};
use crate::backend::cpu::Cpu;
use crate::backend::sampling::{RequestSampling, Rule, Sampling, first_round, mix};
use crate::backend::{Backend, DraftToken, NO_TOKEN, Rows};
use crate::{Result, ensure};

/// Drafts that are handed to a serving stack, with what the later stages must know when the stack hands them back.
pub struct StackDraft<B: Backend> {
    pub draft: Draft<B>,
    /// Whether the drafter was told where each first draft would stand.
    pub knows_positions: bool,
    /// The rule that each request was drawn under. It is empty if only the device knows.
    pub rules: Vec<Rule>,
}

impl<B: Backend> Default for StackDraft<B> {
    fn default() -> Self {
        Self { draft: Draft::default(), knows_positions: false, rules: Vec::new() }
    }
}

impl<B: Backend> StackDraft<B> {
    /// Fails if drafts that were drawn for the rejection rule would be planned under another. That would allow a full
    /// search, which biases the output.
    pub fn check_planned_as(&self, rules: &[Rule]) -> Result<()> {
        ensure!(
            self.rules.iter().zip(rules).all(|(&drawn, &rule)| drawn != Rule::Rejection || rule == Rule::Rejection),
            Invalid,
            "drafts drawn under the rejection rule cannot be planned under another; pass the same params to both calls"
        );
        Ok(())
    }
}

/// Returns the token that a stack sees. A draft that could not be drawn shows as 0, so that it can be fed to a model.
pub fn visible_token(draft: &DraftToken) -> u32 {
    if draft.token == NO_TOKEN { 0 } else { draft.token }
}

/// Fails if a request is under the coupled rule, whose noise depends on positions, and those are not known.
pub fn check_positions(requests: &[RequestSampling], has_positions: bool) -> Result<()> {
    ensure!(
        has_positions || requests.iter().all(|request| request.sampling.rule() != Rule::Coupled),
        Invalid,
        "the coupled rule, which a seed selects, needs positions=: where each first draft would stand"
    );
    Ok(())
}

/// The sequential head alone, on the host, for a stack that runs its own backbone.
pub struct StackHead {
    cpu: Cpu,
    network: Arc<Network<Cpu>>,
    scratch: HeadScratch<Cpu>,
    /// The count of calls, which keeps the rejection rule's noise fresh.
    calls: u64,
}

impl StackHead {
    pub fn new(cpu: &Cpu, network: Arc<Network<Cpu>>) -> Self {
        Self { cpu: cpu.clone(), network, scratch: HeadScratch::new(cpu), calls: first_round() }
    }

    /// Draws a block after each anchor. `hidden` and `base_logits` have a row for every depth of every block.
    pub fn sample(
        &mut self,
        hidden: Rows<Cpu>,
        base_logits: Rows<Cpu>,
        requests: &[RequestSampling],
        anchors: &[u32],
        positions: Option<&[u32]>,
        out: &mut Draft<Cpu>,
    ) -> Result<()> {
        self.calls = self.calls.wrapping_add(1);
        let context = |(index, request): (usize, &RequestSampling)| Context {
            request: index as u64,
            max_drafts: usize::MAX,
            pages: &[],
            cells: 0,
            positions: None,
            text: None,
            grammar: None,
            anchor: anchors[index],
            sampling: Sampling {
                position: positions.map_or(0, |positions| positions[index]),
                round: mix(self.calls, index as u64),
                ..request.sampling
            },
        };
        let contexts: Vec<_> = requests.iter().enumerate().map(context).collect();
        self.network.head.begin(&self.cpu, &contexts, &mut self.scratch, out)?;
        self.cpu.concat(&[hidden], &mut out.hidden)?;
        self.network.head.sample_blocks(&self.cpu, &contexts, base_logits, &mut self.scratch, out)
    }
}
