//! The real engine and scheduler on recorded drafts, with a cost table in place of the hardware.
//!
//! A request replays trace i if its prompt is token i + 1, repeated. The stand-in target goes on repeating
//! that token, and the stand-in drafter proposes it for as many drafts as the recorded drafts were right.

use std::sync::{Arc, Mutex, PoisonError};

use super::{Config, Engine};
use crate::backend::{Backend, DraftToken, NO_TOKEN, Rows};
use crate::draft::{Context, Draft, Drafter, DrafterInfo, Extension};
use crate::model::{OutputTensors, Segment, Target, TargetInfo, TargetOutput};
use crate::schedule::{CostTable, Load};
use crate::{Result, ensure};

/// The block that was drafted at one position.
#[derive(Clone, serde::Deserialize)]
pub struct Recorded {
    /// The anchor's position.
    pub position: usize,
    /// For each depth: the head's confidence (NaN without one), and the copy match's length.
    pub confidence: Vec<f32>,
    pub matched: Vec<u32>,
    /// How many drafts there were, and how many of those were right.
    pub drafted: usize,
    pub accepted: usize,
}

struct Machine<B> {
    backend: B,
    cost: CostTable,
    now: Mutex<f64>,
    /// For each trace, a block at every position of its answer.
    traces: Vec<Vec<Recorded>>,
}

impl<B> Machine<B> {
    /// Moves the clock on, and reads it.
    fn spend(&self, seconds: f64) -> f64 {
        let mut now = self.now.lock().unwrap_or_else(PoisonError::into_inner);
        *now += seconds;
        *now
    }
}

struct ReplayTarget<B: Backend> {
    machine: Arc<Machine<B>>,
    output: Arc<OutputTensors<B>>,
}

struct ReplayDrafter<B> {
    machine: Arc<Machine<B>>,
    is_stepwise: bool,
}

/// How the recorded drafts are proposed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Replay {
    /// They are not, so decoding is plain.
    Never,
    AtOnce,
    /// They come one by one, and the cost table's drafting terms are those of a step.
    InSteps,
}

impl<B: Backend> Engine<B> {
    /// An engine for greedy requests, whose clock moves as `cost` says. Unless `config` fixes the scheduler's
    /// own table, it has to learn that cost as on real hardware.
    pub fn simulated(
        backend: &B,
        cost: CostTable,
        traces: Vec<Vec<Recorded>>,
        replay: Replay,
        config: Config,
    ) -> Result<Self> {
        let width = traces.iter().flatten().next().map_or(0, |block| block.confidence.len());
        let fits = |block: &Recorded| block.confidence.len() == width && block.matched.len() == width;
        ensure!(
            width > 0 && traces.iter().all(|trace| !trace.is_empty() && trace.iter().all(fits)),
            Invalid,
            "every trace needs drafted rounds; use a drafter, and more tokens"
        );
        let machine = Arc::new(Machine { backend: backend.clone(), cost, now: Mutex::new(0.0), traces });
        let target = ReplayTarget { machine: machine.clone(), output: Arc::default() };
        let drafter = ReplayDrafter { machine: machine.clone(), is_stepwise: replay == Replay::InSteps };
        // The stand-in text is one token repeated, so every copy of it would be right.
        let config = Config { clock: Box::new(move || machine.spend(0.0)), long_copies: false, ..config };
        Self::new(backend, Box::new(target), (replay != Replay::Never).then(|| Box::new(drafter) as _), config)
    }
}

impl<B: Backend> Target<B> for ReplayTarget<B> {
    fn info(&self) -> TargetInfo {
        TargetInfo {
            vocab: self.machine.traces.len() + 1,
            hidden: 1,
            layers: 1,
            max_positions: 1 << 24,
            page_bytes: 1,
            state: Default::default(),
            paged: false,
        }
    }

    fn forward(&mut self, segments: &[Segment], _: &[i32]) -> Result<Arc<dyn TargetOutput<B>>> {
        let (vocab, mut load, mut logits) = (self.info().vocab, Load::default(), Vec::new());
        for segment in segments {
            load.add(segment.tokens.len(), segment.start);
            for _ in 0..segment.logit_rows {
                logits.extend((0..vocab as u32).map(|token| f32::from(token == segment.tokens[0])));
            }
        }
        self.machine.spend(self.machine.cost.step_seconds(load));
        let output = OutputTensors::recycle(&mut self.output);
        output.logits.upload(&self.machine.backend, &logits, vocab)?;
        output.features.reshape(&self.machine.backend, load.rows, 0)?;
        Ok(self.output.clone())
    }
}

impl<B: Backend> ReplayDrafter<B> {
    fn draft(&self, context: &Context, depth: usize) -> DraftToken {
        let trace = &self.machine.traces[context.anchor.saturating_sub(1) as usize];
        let block = &trace[context.cells.saturating_sub(trace[0].position) % trace.len()];
        let token = match depth {
            _ if depth >= block.drafted => NO_TOKEN,
            _ if depth < block.accepted => context.anchor,
            _ => 0,
        };
        DraftToken { confidence: block.confidence[depth], matched: block.matched[depth], ..DraftToken::certain(token) }
    }

    fn spend_on<'a>(&self, contexts: impl Iterator<Item = &'a Context<'a>>) {
        let mut load = Load::default();
        contexts.for_each(|context| load.add(1, context.cells));
        self.machine.spend(self.machine.cost.draft_seconds(load));
    }
}

impl<B: Backend> Drafter<B> for ReplayDrafter<B> {
    fn info(&self) -> DrafterInfo {
        DrafterInfo {
            layer_ids: Vec::new(),
            needs_real_context: false,
            num_drafts: self.machine.traces[0][0].confidence.len(),
            is_stepwise: self.is_stepwise,
            block_size: 0,
            max_positions: usize::MAX,
            page_bytes: 0,
        }
    }

    fn extend(&mut self, _: Rows<B>, _: &[Extension]) -> Result<()> {
        Ok(())
    }

    fn propose(&mut self, contexts: &[Context], out: &mut Draft<B>) -> Result<()> {
        let width = self.info().num_drafts;
        let cells = contexts.iter().flat_map(|context| (0..width).map(move |depth| (context, depth)));
        let draft_tokens: Vec<_> = cells.map(|(context, depth)| self.draft(context, depth)).collect();
        if !self.is_stepwise {
            self.spend_on(contexts.iter());
        }
        *out = Draft::from_tokens(&self.machine.backend, &draft_tokens, [contexts.len(), width])?;
        Ok(())
    }

    fn step(
        &mut self,
        contexts: &[Context],
        chosen: &[usize],
        blocks: &mut [Vec<DraftToken>],
        _: &mut Draft<B>,
    ) -> Result<()> {
        self.spend_on(chosen.iter().map(|&number| &contexts[number]));
        for &number in chosen {
            let draft = self.draft(&contexts[number], blocks[number].len());
            blocks[number].extend((draft.token != NO_TOKEN).then_some(draft));
        }
        Ok(())
    }
}
