//! What a serving stack needs beside a drafter: drafts that remember how they were drawn, and ways to draw them.

use std::sync::Arc;

use super::sampler::Sampler;
use super::{Context, Draft, HeadScratch, SequentialHead};
use crate::backend::cpu::Cpu;
use crate::backend::sampling::{RequestSampling, Rule, Sampling, first_round, mix};
use crate::backend::{Backend, DraftToken, NO_TOKEN, Rows, Vocabulary};
use crate::survival::check_confidence;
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
        "the coupled rule, which a seed selects, needs positions=: where each first draft would stand. In a \
         drafter, pass on the params that it was given, which carry them"
    );
    Ok(())
}

/// The sequential head alone, on the host, for a stack that runs its own backbone.
pub struct StackHead {
    cpu: Cpu,
    head: Arc<SequentialHead<Cpu>>,
    scratch: HeadScratch<Cpu>,
    /// The count of calls, which keeps the rejection rule's noise fresh.
    calls: u64,
}

impl StackHead {
    pub fn new(cpu: &Cpu, head: Arc<SequentialHead<Cpu>>) -> Self {
        Self { cpu: cpu.clone(), head, scratch: HeadScratch::new(cpu), calls: first_round() }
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
        let contexts = bare_contexts(requests, anchors, positions, self.calls);
        self.head.begin(&self.cpu, &contexts, &mut self.scratch, out)?;
        self.cpu.concat(&[hidden], &mut out.hidden)?;
        self.head.sample_blocks(&self.cpu, &contexts, base_logits, &mut self.scratch, out)
    }
}

/// Draws blocks on the host, depth by depth, from logits that a stack computes.
pub struct StackSampler {
    cpu: Cpu,
    sampler: Sampler<Cpu>,
    draft: Draft<Cpu>,
    blocks: Vec<Vec<DraftToken>>,
}

impl StackSampler {
    /// Begins a block of `width` drafts after each anchor, over a vocabulary of `vocab` tokens.
    pub fn new(
        cpu: &Cpu,
        requests: &[RequestSampling],
        anchors: &[u32],
        positions: Option<&[u32]>,
        [width, vocab]: [usize; 2],
    ) -> Result<Self> {
        let mut sampler = Sampler::new(cpu, Arc::new(Vocabulary { columns: vocab, tokens: None, live: vocab }));
        let mut draft = Draft::default();
        sampler.begin(&bare_contexts(requests, anchors, positions, first_round()), width, false, &mut draft)?;
        Ok(Self { cpu: cpu.clone(), sampler, draft, blocks: vec![Vec::new(); anchors.len()] })
    }

    /// Draws the drafts at `depth` from a row of logits for each request, and returns them as a stack sees them.
    pub fn draw(&mut self, depth: usize, logits: Rows<Cpu>, confidence: Option<&[f32]>) -> Result<Vec<u32>> {
        confidence.map_or(Ok(()), check_confidence)?;
        let rows = Vec::from_iter(0..self.blocks.len() as u32);
        let drafts = self.sampler.draw(logits, &rows, depth, None, &mut self.draft)?;
        for (request, (block, &draft)) in self.blocks.iter_mut().zip(&drafts).enumerate() {
            // A row that is all −∞ only says that there is nothing to propose.
            let is_broken = || (0..logits.cols()).any(|column| logits.at(request, column) != f32::NEG_INFINITY);
            ensure!(
                draft.token != NO_TOKEN || !is_broken(),
                Invalid,
                "the logits at depth {depth} hold NaN or infinity; check the drafter's weights and inputs"
            );
            let confidence = confidence.map_or(draft.confidence, |given| given[request]);
            block.push(if draft.token == NO_TOKEN {
                DraftToken::missing()
            } else {
                DraftToken { confidence, ..draft }
            });
        }
        Ok(drafts.iter().map(visible_token).collect())
    }

    /// Returns the drafts, once every depth has been drawn.
    pub fn finish(mut self) -> Result<Draft<Cpu>> {
        self.draft.set_tokens(&self.cpu, &self.blocks.concat(), self.draft.width)?;
        Ok(self.draft)
    }
}

/// Returns contexts that hold only what a draw needs. `call` must differ each time, to keep the noise fresh.
fn bare_contexts(
    requests: &[RequestSampling],
    anchors: &[u32],
    positions: Option<&[u32]>,
    call: u64,
) -> Vec<Context<'static>> {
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
            round: mix(call, index as u64),
            ..request.sampling
        },
    };
    requests.iter().enumerate().map(context).collect()
}
