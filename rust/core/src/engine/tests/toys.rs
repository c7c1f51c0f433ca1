//! A recurrent target and a token-by-token drafter, small enough that the right text is known, with injected faults.

use std::collections::HashMap;
use std::sync::Arc;

use crate::backend::cpu::Cpu;
use crate::backend::sampling::{Sampling, mix};
use crate::backend::{DraftToken, Rows};
use crate::draft::{Context, Draft, Drafter, DrafterInfo, Extension};
use crate::engine::{Config, Engine, Options};
use crate::model::{KeptRows, OutputTensors, Segment, StateSize, Target, TargetInfo, TargetOutput};
use crate::schedule::Policy;
use crate::{Error, Result};

const VOCAB: usize = 16;
const NUM_DRAFTS: usize = 4;
/// The target fails on this token, and panics on the next. It never writes either.
pub const POISON: u32 = 14;
pub const PANIC: u32 = 15;

/// The model's whole state is a hash of its text, so a single row that is wrongly kept changes all that follows.
fn advance(state: u64, token: u32) -> u64 {
    mix(state, token.into())
}

fn next_token(state: u64) -> u32 {
    (state % u64::from(POISON)) as u32
}

/// Returns the answer that a prompt gets alone.
pub fn answer(prompt: &[u32], count: usize) -> Vec<u32> {
    let first = prompt.iter().copied().fold(0, advance);
    let states = std::iter::successors(Some(first), |&state| Some(advance(state, next_token(state))));
    states.map(next_token).take(count).collect()
}

pub fn greedy(max_tokens: usize) -> Options {
    Options { sampling: Sampling { temperature: 0.0, ..Sampling::default() }, max_tokens, ..Options::default() }
}

/// Each period says that one call in so many fails. With 0, none does.
#[derive(Clone, Copy, Default)]
pub struct Faults {
    pub forward_period: usize,
    pub keep_period: usize,
    pub propose_period: usize,
    pub extend_period: usize,
    /// Allocating more pages than this fails.
    pub most_pages: Option<usize>,
    /// With this many snapshots it has no memory for another, nor for a pass that starts a request.
    pub most_snapshots: Option<usize>,
    /// Whether prefixes are reused. The drafter then loses its place, and its drafts are wrong.
    pub reuses_prefixes: bool,
}

/// Counts a call, and fails if it is due to: with an error or, every other time, with a panic.
fn inject(calls: &mut usize, period: usize) -> Result<()> {
    *calls += 1;
    if calls.is_multiple_of(2 * period) {
        std::panic::resume_unwind(Box::new("an injected panic"));
    }
    if calls.is_multiple_of(period) { Err(Error::Device("an injected fault".into())) } else { Ok(()) }
}

pub fn engine(faults: Faults, config: Config) -> Engine<Cpu> {
    let (cpu, target, drafter) = parts(faults);
    Engine::new(&cpu, target, Some(drafter), Config { policy: Policy::Fixed(NUM_DRAFTS), ..config }).unwrap()
}

pub fn parts(faults: Faults) -> (Cpu, Box<dyn Target<Cpu>>, Box<dyn Drafter<Cpu>>) {
    let cpu = Cpu::new(Some(1)).unwrap();
    let target = RecurrentTarget {
        cpu: cpu.clone(),
        faults,
        passes: 0,
        keeps: 0,
        pages: 0,
        states: HashMap::new(),
        provisional: HashMap::new(),
        snapshots: HashMap::new(),
        output: Arc::default(),
    };
    let drafter = ToyDrafter { cpu: cpu.clone(), faults, proposals: 0, extensions: 0, states: HashMap::new() };
    (cpu, Box::new(target), Box::new(drafter))
}

struct RecurrentTarget {
    cpu: Cpu,
    faults: Faults,
    passes: usize,
    keeps: usize,
    pages: usize,
    states: HashMap<u64, u64>,
    /// The state after each row of the last pass.
    provisional: HashMap<u64, Vec<u64>>,
    snapshots: HashMap<u64, u64>,
    output: Arc<OutputTensors<Cpu>>,
}

impl Target<Cpu> for RecurrentTarget {
    fn info(&self) -> TargetInfo {
        let (paged, bytes) = (self.faults.reuses_prefixes, usize::from(self.faults.reuses_prefixes));
        let state = StateSize { running_bytes: 2 * bytes, snapshot_bytes: bytes, ..StateSize::default() };
        TargetInfo { vocab: VOCAB, hidden: 1, layers: 1, max_positions: 1 << 16, page_bytes: 1, state, paged }
    }

    fn allocate_pages(&mut self, pages: usize) -> Result<()> {
        if self.faults.most_pages.is_some_and(|most| pages > most) {
            return Err(Error::OutOfMemory("the toy is out of memory".into()));
        }
        self.pages = pages;
        Ok(())
    }

    fn forward(&mut self, segments: &[Segment], _: &[i32]) -> Result<Arc<dyn TargetOutput<Cpu>>> {
        inject(&mut self.passes, self.faults.forward_period)?;
        let (mut logits, mut rows) = (Vec::new(), 0);
        for segment in segments {
            assert!(segment.pages.iter().all(|&page| (page as usize) < self.pages), "a page was never allocated");
            if segment.tokens.contains(&PANIC) {
                std::panic::resume_unwind(Box::new("the panic token"));
            }
            crate::ensure!(!segment.tokens.contains(&POISON), Device, "the poison token");
            if segment.start == 0 && self.allocate_snapshot(0).is_err() {
                return Err(Error::OutOfMemory("the toy has no room for a state".into()));
            }
            let first = self.states.get(&segment.request).copied().unwrap_or(0);
            let states = segment.tokens.iter().scan(first, |state, &token| {
                *state = advance(*state, token);
                Some(*state)
            });
            let states: Vec<_> = states.collect();
            for &state in &states[states.len() - segment.logit_rows..] {
                logits.extend((0..VOCAB as u32).map(|token| f32::from(token == next_token(state))));
            }
            rows += states.len();
            self.provisional.insert(segment.request, states);
        }
        let output = OutputTensors::recycle(&mut self.output);
        output.logits.upload(&self.cpu, &logits, VOCAB)?;
        output.features.reshape(&self.cpu, rows, 0)?;
        Ok(self.output.clone())
    }

    fn keep(&mut self, kept: &[KeptRows]) -> Result<()> {
        inject(&mut self.keeps, self.faults.keep_period)?;
        for KeptRows { request, rows, snapshot } in kept {
            self.states.insert(*request, self.provisional[request][rows - 1]);
            self.snapshots.extend(snapshot.map(|snapshot| (snapshot.id, self.provisional[request][snapshot.rows - 1])));
        }
        self.provisional.clear();
        Ok(())
    }

    fn allocate_snapshot(&mut self, _: u64) -> Result<()> {
        let has_room = self.faults.most_snapshots.is_none_or(|most| self.snapshots.len() < most);
        if has_room { Ok(()) } else { Err(Error::OutOfMemory("the toy has no room for a snapshot".into())) }
    }

    fn restore(&mut self, request: u64, snapshot: u64) {
        self.states.insert(request, self.snapshots[&snapshot]);
    }

    fn drop_snapshot(&mut self, snapshot: u64) {
        self.snapshots.remove(&snapshot);
    }

    fn release(&mut self, request: u64) -> Result<()> {
        self.states.remove(&request);
        Ok(())
    }
}

/// It knows the text only from its extensions, and gets about one draft in four wrong.
struct ToyDrafter {
    cpu: Cpu,
    faults: Faults,
    proposals: usize,
    extensions: usize,
    states: HashMap<u64, u64>,
}

impl Drafter<Cpu> for ToyDrafter {
    fn info(&self) -> DrafterInfo {
        let (layer_ids, num_drafts) = (Vec::new(), NUM_DRAFTS);
        DrafterInfo {
            layer_ids,
            needs_real_context: false,
            num_drafts,
            is_stepwise: false,
            block_size: 0,
            max_positions: usize::MAX,
            page_bytes: 0,
        }
    }

    fn extend(&mut self, _: Rows<Cpu>, extensions: &[Extension]) -> Result<()> {
        inject(&mut self.extensions, self.faults.extend_period)?;
        for extension in extensions {
            let state = self.states.entry(extension.request).or_default();
            *state = extension.tokens.unwrap().iter().copied().fold(*state, advance);
        }
        Ok(())
    }

    fn propose(&mut self, contexts: &[Context], out: &mut Draft<Cpu>) -> Result<()> {
        inject(&mut self.proposals, self.faults.propose_period)?;
        let mut drafts = Vec::new();
        for context in contexts {
            let mut state = advance(self.states.get(&context.request).copied().unwrap_or(0), context.anchor);
            for _ in 0..NUM_DRAFTS {
                let token = next_token(state + u64::from(state >> 62 == 0));
                drafts.push(DraftToken::certain(token));
                state = advance(state, token);
            }
        }
        *out = Draft::from_tokens(&self.cpu, &drafts, [contexts.len(), NUM_DRAFTS])?;
        Ok(())
    }

    fn release(&mut self, request: u64) {
        self.states.remove(&request);
    }
}
