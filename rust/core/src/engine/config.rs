//! An engine's settings, and the figures that it reports about itself.

use super::Pieces;
use crate::schedule::{CostTable, Policy};
use crate::survival::Calibration;

/// Returns the seconds since any fixed moment.
pub type Clock = Box<dyn Fn() -> f64 + Send>;

pub struct Config {
    /// The most requests that run at once.
    pub max_batch: usize,
    /// The most tokens in a request, its prompt included. By default it is the model's limit.
    pub max_context: Option<usize>,
    pub kv_cache_bytes: usize,
    /// The most prompt tokens in one round.
    pub prefill_rows: usize,
    pub prefix_cache: bool,
    pub policy: Policy,
    /// Whether copies may continue the drafter's blocks.
    pub long_copies: bool,
    /// A fixed cost. Without one, the cost is measured in a warm-up and then learned from each round.
    pub cost: Option<CostTable>,
    pub calibration: Option<Calibration>,
    /// The layers whose features requests may ask to keep, if there is no drafter to name them.
    pub layer_ids: Vec<i32>,
    pub pieces: Pieces,
    pub end_tokens: Vec<u32>,
    pub clock: Clock,
}

impl Default for Config {
    fn default() -> Self {
        let start = std::time::Instant::now();
        Self {
            max_batch: 64,
            max_context: None,
            kv_cache_bytes: usize::MAX,
            prefill_rows: 256,
            prefix_cache: true,
            policy: Policy::Auto,
            long_copies: true,
            cost: None,
            calibration: None,
            layer_ids: Vec::new(),
            pieces: Pieces::default(),
            end_tokens: Vec::new(),
            clock: Box::new(move || start.elapsed().as_secs_f64()),
        }
    }
}

impl Config {
    /// The defaults for a GPU, which would be mostly idle with as few prompt tokens in a round as a CPU takes.
    pub fn for_gpu() -> Self {
        Self { prefill_rows: 2048, ..Self::default() }
    }
}

/// What the engine holds at a moment, and totals since it began.
#[derive(Clone, Copy, Debug, Default, serde::Serialize)]
pub struct Usage {
    pub running: usize,
    pub waiting: usize,
    pub pages_in_use: usize,
    /// How many pages `kv_cache_bytes` pays for.
    pub max_pages: usize,
    /// The memory for recurrent states and sliding windows: what is set aside for running requests, and the snapshots.
    pub state_bytes: usize,
    pub preemptions: usize,
    /// Prompt tokens that were found in the prefix cache.
    pub reused_tokens: usize,
    /// Calls of the drafter that failed. Their requests went on without drafts.
    pub drafter_failures: usize,
    /// The time spent drafting and scheduling.
    pub draft_seconds: f64,
    /// The time spent in the target's forward pass.
    pub target_seconds: f64,
    /// The time spent verifying, committing and updating the caches.
    pub commit_seconds: f64,
}
