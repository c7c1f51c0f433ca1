//! The one decoding loop. Plain decoding is this loop with no drafter.

mod admit;
mod commit;
mod logits_processing;
mod request;
mod round;
mod simulate;
#[cfg(test)]
mod tests;
mod text;
mod warm_up;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

pub use request::{Delta, FinishReason, Lists, Options, Processor, RoundTrace, Stats};
pub use simulate::Recorded;
pub use text::Pieces;

use crate::backend::sampling::Rule;
use crate::backend::{Backend, PAGE, Tensor};
use crate::draft::{Draft, Drafter, DrafterInfo};
use crate::model::{PagePool, Segment, Target, check_layers, check_tokens};
use crate::schedule::{CostTable, Planner, Policy};
use crate::survival::Calibration;
use crate::verify::Verifier;
use crate::{Result, ensure};
use request::{ContextLimit, Request};

/// Finished requests' pages are kept for their prefixes up to this many bytes.
const PREFIX_CACHE_BYTES: usize = 512 << 20;

/// Seconds since any fixed moment.
pub type Clock = Box<dyn Fn() -> f64 + Send>;

pub struct Config {
    pub max_batch: usize,
    pub max_context: Option<usize>,
    pub kv_cache_bytes: usize,
    /// The most prompt tokens in one round.
    pub prefill_rows: usize,
    pub prefix_cache: bool,
    pub policy: Policy,
    /// Fixes the cost; otherwise it is probed and then learned.
    pub cost: Option<CostTable>,
    pub calibration: Option<Calibration>,
    /// Without a drafter: the layers whose features requests may ask to keep.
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
            cost: None,
            calibration: None,
            layer_ids: Vec::new(),
            pieces: Pieces::default(),
            end_tokens: Vec::new(),
            clock: Box::new(move || start.elapsed().as_secs_f64()),
        }
    }
}

/// What the engine holds at a moment, and totals since it began.
#[derive(Clone, Copy, Debug, Default, serde::Serialize)]
pub struct Usage {
    pub running: usize,
    pub waiting: usize,
    pub pages_in_use: usize,
    pub preemptions: usize,
    pub reused_tokens: usize,
    /// Time in the drafter and the scheduler, in the target, and in verifying and committing.
    pub draft_seconds: f64,
    pub target_seconds: f64,
    pub commit_seconds: f64,
}

pub struct Engine<B: Backend> {
    backend: B,
    target: Box<dyn Target<B>>,
    drafter: Option<(Box<dyn Drafter<B>>, DrafterInfo)>,
    planner: Planner,
    verifier: Verifier<B>,
    pool: PagePool,
    /// By id, which is the order of arrival.
    waiting: BTreeMap<u64, Request>,
    /// Oldest first.
    running: Vec<Request>,
    draft: Draft<B>,
    steered_row: Tensor<B>,
    layer_ids: Vec<i32>,
    pieces: Pieces,
    end_tokens: Arc<[u32]>,
    clock: Clock,
    max_batch: usize,
    context: ContextLimit,
    prefill_rows: usize,
    has_cost: bool,
    usage: Usage,
}

impl<B: Backend> Engine<B> {
    pub fn new(
        backend: &B,
        target: Box<dyn Target<B>>,
        drafter: Option<Box<dyn Drafter<B>>>,
        config: Config,
    ) -> Result<Self> {
        let info = target.info();
        let drafter = drafter.map(|drafter| (drafter.info(), drafter)).map(|(info, drafter)| (drafter, info));
        let drafter_info = drafter.as_ref().map(|(_, info)| info);
        let layer_ids = drafter_info.map_or(config.layer_ids, |info| info.layer_ids.clone());
        check_layers(&layer_ids, info.layers)?;
        ensure!(config.max_batch > 0 && config.prefill_rows > 0, Invalid, "max_batch must be at least 1");
        let max_context = config.max_context.unwrap_or(info.max_positions);
        let model_reason = target.context_limit_reason();
        ensure!(
            (2..=info.max_positions).contains(&max_context),
            Invalid,
            "max_context must be from 2 to the model's {} positions, got {max_context}{}",
            info.max_positions,
            model_reason.map_or(String::new(), |reason| format!("; {reason}"))
        );
        let page_bytes = (info.page_bytes + drafter_info.map_or(0, |info| info.page_bytes)).max(1);
        let pages = config.kv_cache_bytes / page_bytes;
        ensure!(
            pages > 0,
            Invalid,
            "kv_cache_bytes must be at least {page_bytes}, one page of {PAGE} tokens; got {}",
            config.kv_cache_bytes
        );
        let context = match pages.saturating_mul(PAGE) {
            tokens if tokens < max_context => {
                let bytes = config.kv_cache_bytes;
                let reason = format!("the KV cache's {bytes} bytes of memory hold no more; raise kv_cache_bytes");
                ContextLimit { tokens, reason: Some(reason.into()) }
            }
            _ => ContextLimit {
                tokens: max_context,
                reason: model_reason.filter(|_| config.max_context.is_none()).map(Arc::from),
            },
        };
        let kept =
            if config.prefix_cache && info.paged { (PREFIX_CACHE_BYTES / page_bytes).clamp(1, 1 << 14) } else { 0 };

        let width = drafter_info.map_or(1, |info| info.num_drafts);
        let calibration = config.calibration.unwrap_or_else(|| Calibration::identity(width));
        let found = calibration.temperatures().len();
        ensure!(
            found == width,
            Invalid,
            "the calibration has {found} temperatures, but the drafter proposes {width} tokens"
        );
        let mut engine = Self {
            backend: backend.clone(),
            target,
            drafter,
            has_cost: config.cost.is_some(),
            planner: Planner::new(config.policy, calibration, config.cost),
            verifier: Verifier::new(backend),
            pool: PagePool::new(pages, kept),
            waiting: BTreeMap::new(),
            running: Vec::new(),
            draft: Draft::default(),
            steered_row: Tensor::default(),
            layer_ids,
            pieces: config.pieces,
            end_tokens: config.end_tokens.into(),
            clock: config.clock,
            max_batch: config.max_batch,
            context,
            prefill_rows: config.prefill_rows,
            usage: Usage::default(),
        };
        if engine.planner.policy().uses_cost() && !engine.has_cost && engine.drafter.is_some() {
            let learner = engine.probe()?;
            engine.planner.learn_cost(learner);
            engine.has_cost = true;
        }
        Ok(engine)
    }

    pub fn now(&self) -> f64 {
        (self.clock)()
    }

    /// Whether the schedule is safe only for greedy and coupled requests.
    pub fn needs_coupling(&self) -> bool {
        self.drafter.is_some() && matches!(self.planner.policy(), Policy::User(_))
    }

    /// The cost table in use, if the schedule has needed one.
    pub fn cost(&self) -> Option<&CostTable> {
        self.has_cost.then(|| self.planner.cost())
    }

    /// The most tokens, prompt included, that a request can reach.
    pub fn max_context(&self) -> usize {
        self.context.tokens
    }

    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.running.is_empty()
    }

    pub fn usage(&self) -> Usage {
        Usage {
            running: self.running.len(),
            waiting: self.waiting.len(),
            pages_in_use: self.pool.in_use(),
            ..self.usage
        }
    }

    /// Queues a request, and returns its id.
    pub fn add(&mut self, prompt: Vec<u32>, mut options: Options) -> Result<u64> {
        let vocab = self.target.info().vocab;
        options.validate(vocab)?;
        ensure!(!prompt.is_empty(), Invalid, "the prompt is empty; give it at least one token");
        check_tokens("the prompt", &prompt, vocab)?;
        ensure!(
            prompt.len() < self.context.tokens,
            Invalid,
            "the prompt has {} tokens, and the context holds {}, the answer included; shorten it{}",
            prompt.len(),
            self.context.tokens,
            match &self.context.reason {
                Some(reason) => format!(" ({reason})"),
                None if self.context.tokens < self.target.info().max_positions => ", or raise max_context".into(),
                None => String::new(),
            }
        );
        ensure!(
            !(self.needs_coupling() && options.sampling.rule() == Rule::Rejection),
            Invalid,
            "a schedule function sees later drafts, which would bias rule=\"rejection\"; use rule=\"auto\" or \"coupled\""
        );
        ensure!(
            options.lists.stop.is_empty() || !self.pieces.is_empty(),
            Invalid,
            "stop strings need a tokenizer; pass one, or use stop_token_ids"
        );
        // Unique across engines, since they may share a target that keeps its cache by request.
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        if let Some(last) = self.waiting.values().next_back().filter(|last| last.options.lists == options.lists) {
            options.lists = last.options.lists.clone();
        }
        self.waiting.insert(id, Request::new(id, prompt, options, self.end_tokens.clone(), &self.context));
        Ok(id)
    }

    /// Ends a request, frees its pages, and returns its last delta; `None` if it is not in the engine.
    pub fn abort(&mut self, id: u64) -> Option<Delta> {
        let mut request = match self.running.iter().position(|request| request.id == id) {
            Some(index) => self.running.remove(index),
            None => self.waiting.remove(&id)?,
        };
        self.evict(&mut request);
        request.finish = Some(FinishReason::Abort);
        request.take_delta()
    }
}
