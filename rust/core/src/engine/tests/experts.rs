//! Scheduling for a target whose rows cost more when they wake more experts.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::toys::{Faults, answer, greedy, parts};
use crate::Result;
use crate::backend::cpu::Cpu;
use crate::engine::{CallerId, Config, Engine};
use crate::model::{KeptRows, Segment, Target, TargetInfo, TargetOutput};

/// A pass takes a tick, and `ticks_per_expert` more for each expert that it wakes. Each token has an expert of its own.
struct TimedTarget {
    toy: Box<dyn Target<Cpu>>,
    ticks: Arc<AtomicUsize>,
    ticks_per_expert: usize,
}

impl Target<Cpu> for TimedTarget {
    fn info(&self) -> TargetInfo {
        self.toy.info()
    }

    fn allocate_pages(&mut self, pages: usize) -> Result<()> {
        self.toy.allocate_pages(pages)
    }

    fn forward(&mut self, segments: &[Segment], layer_ids: &[i32]) -> Result<Arc<dyn TargetOutput<Cpu>>> {
        let experts: HashSet<_> = segments.iter().flat_map(|segment| &segment.tokens).collect();
        self.ticks.fetch_add(1 + self.ticks_per_expert * experts.len(), Ordering::Relaxed);
        self.toy.forward(segments, layer_ids)
    }

    fn keep(&mut self, kept: &[KeptRows]) -> Result<()> {
        self.toy.keep(kept)
    }
}

/// Returns what four rows cost against one after the warm-up, and the drafts that a round then verifies on average.
fn run(ticks_per_expert: usize, requests: u32) -> (f64, f64) {
    let (ticks, (cpu, toy, drafter)) = (Arc::new(AtomicUsize::new(0)), parts(Faults::default()));
    let target = TimedTarget { toy, ticks: ticks.clone(), ticks_per_expert };
    let config = Config { clock: Box::new(move || ticks.load(Ordering::Relaxed) as f64 * 1e-3), ..Config::default() };
    let mut engine = Engine::new(&cpu, Box::new(target), Some(drafter), config).unwrap();
    let cost = engine.cost().unwrap();
    let four_rows = cost.row_seconds(4) / cost.row_seconds(1);

    for first in 0..requests {
        engine.add(engine.factory().request(CallerId(0), vec![first], greedy(600)).unwrap());
    }
    let mut deltas = Vec::new();
    while !engine.is_idle() {
        deltas.extend(engine.step().unwrap());
    }
    let first: Vec<_> = deltas.iter().filter(|delta| delta.request == deltas[0].request).collect();
    assert_eq!(Vec::from_iter(first.iter().flat_map(|delta| delta.tokens.clone())), answer(&[0], 600));
    let stats = first[first.len() - 1].stats;
    (four_rows, stats.verified as f64 / stats.rounds as f64)
}

#[test]
fn drafts_are_verified_where_they_wake_no_more_experts() {
    let (dense, alone, crowded) = (run(0, 1), run(2, 1), run(2, 14));
    assert!(dense.0 < 1.1 && alone.0 > 2.5, "after the warm-up: {dense:?}, {alone:?}");
    // With many requests, most experts are awake before the first draft.
    assert!(dense.1 > 3.0 && alone.1 < 1.5 && crowded.1 > 3.0, "{dense:?}, {alone:?}, {crowded:?}");
}
