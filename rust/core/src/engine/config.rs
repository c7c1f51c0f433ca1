//! An engine's settings, and the figures that it reports about itself.

use std::sync::Arc;

use super::Pieces;
use super::request::ContextLimit;
use crate::backend::{Backend, PAGE};
use crate::draft::DrafterInfo;
use crate::model::{PagePool, Target};
use crate::schedule::{CostTable, Policy};
use crate::survival::Calibration;
use crate::{Result, ensure};

/// Finished requests' pages are kept for their prefixes up to this many bytes, and this many pages.
const PREFIX_CACHE_BYTES: usize = 512 << 20;
const PREFIX_CACHE_PAGES: usize = 1 << 14;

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

    /// Returns the pool of pages that `kv_cache_bytes` pays for, and the longest request that is then allowed.
    pub(super) fn size_cache<B: Backend>(
        &self,
        target: &dyn Target<B>,
        drafter: Option<&DrafterInfo>,
    ) -> Result<(PagePool, ContextLimit)> {
        let (info, model_reason) = (target.info(), target.context_limit_reason());
        let max_context = self.max_context.unwrap_or(info.max_positions);
        ensure!(
            (2..=info.max_positions).contains(&max_context),
            Invalid,
            "max_context must be from 2 to the model's {} positions, got {max_context}{}",
            info.max_positions,
            model_reason.map_or(String::new(), |reason| format!("; {reason}"))
        );
        let bytes = self.kv_cache_bytes;
        let page_bytes = (info.page_bytes + drafter.map_or(0, |info| info.page_bytes)).max(1);
        let pages = bytes / page_bytes;
        ensure!(
            pages > 0,
            Invalid,
            "kv_cache_bytes must be at least {page_bytes}, one page of {PAGE} tokens; got {bytes}"
        );
        let context = match pages.saturating_mul(PAGE) {
            tokens if tokens < max_context => {
                let reason = format!("the KV cache's {bytes} bytes of memory hold no more; raise kv_cache_bytes");
                ContextLimit { tokens, reason: Some(reason.into()) }
            }
            _ => ContextLimit {
                tokens: max_context,
                reason: model_reason.filter(|_| self.max_context.is_none()).map(Arc::from),
            },
        };
        let prefix_pages = match self.prefix_cache && info.paged {
            true => (PREFIX_CACHE_BYTES / page_bytes).clamp(1, PREFIX_CACHE_PAGES),
            false => 0,
        };
        Ok((PagePool::new(pages, prefix_pages), context))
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
