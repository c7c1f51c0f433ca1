//! A request: its options, its state, and what it hands back.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::check_tokens;
use super::text::Text;
use crate::backend::sampling::Sampling;
use crate::backend::{CopyIndex, Logprobs};
use crate::{Result, ensure};

/// Changes a row of logits in place, given all the tokens before it.
pub type Processor = Box<dyn FnMut(&[u32], &mut [f32]) -> Result<()> + Send>;

type StopWhen = Box<dyn FnMut(&[u32]) -> Result<bool> + Send>;

/// The options that are lists. They can be long, so requests that have the same ones share them.
#[derive(Default, PartialEq)]
pub struct Lists {
    pub stop: Vec<String>,
    pub stop_tokens: Vec<u32>,
    pub logit_bias: Vec<(u32, f32)>,
}

/// What a request asks for. The names mean what they do in vLLM.
pub struct Options {
    pub sampling: Sampling,
    pub max_tokens: usize,
    pub min_tokens: usize,
    pub lists: Arc<Lists>,
    pub ignore_eos: bool,
    pub skip_special_tokens: bool,
    pub repetition_penalty: f32,
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    /// Called once for each emitted token, in order.
    pub processors: Vec<Processor>,
    /// LogprobRequest after each emitted token, with all the tokens so far, whether to stop.
    pub stop_when: Option<StopWhen>,
    /// How many of the likeliest tokens to report beside each emitted one.
    pub logprobs: Option<usize>,
    /// Whether deltas carry a record of each drafted round.
    pub trace: bool,
    /// Whether deltas carry the target's features, for training.
    pub keep_features: bool,
    /// With `keep_features` and `logprobs`: how many of the prompt's last tokens get logprobs too.
    pub scored: usize,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            sampling: Sampling::default(),
            max_tokens: 256,
            min_tokens: 0,
            lists: Arc::default(),
            ignore_eos: false,
            skip_special_tokens: true,
            repetition_penalty: 1.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            processors: Vec::new(),
            stop_when: None,
            logprobs: None,
            trace: false,
            keep_features: false,
            scored: 0,
        }
    }
}

impl Options {
    pub(super) fn validate(&self, vocab: usize) -> Result<()> {
        self.sampling.validate()?;
        ensure!(self.max_tokens > 0, Invalid, "max_tokens must be at least 1");
        let Lists { stop, stop_tokens, logit_bias } = &*self.lists;
        ensure!(stop.iter().all(|stop| !stop.is_empty()), Invalid, "stop holds an empty string; remove it");
        check_tokens("stop_token_ids", stop_tokens, vocab)?;
        check_tokens("logit_bias", logit_bias.iter().map(|&(token, _)| token).max().as_slice(), vocab)
    }
}

/// The most tokens that a request can reach, its prompt included.
pub(super) struct ContextLimit {
    pub tokens: usize,
    /// Why, where the limit is neither the model's own nor the one that the user set.
    pub reason: Option<Arc<str>>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum FinishReason {
    Stop,
    Length,
    /// The answer was cut short by a limit that the user may not know of, which this explains.
    Cut(String),
    Abort,
    Error(String),
}

/// Counts over a request's rounds. The token that the prompt's last row gives belongs to no round.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Stats {
    pub rounds: usize,
    pub drafted: usize,
    pub verified: usize,
    /// Drafts that were emitted: not those cut off by a stop.
    pub accepted: usize,
    pub emitted: usize,
}

/// One drafted round of one request.
#[derive(Clone, Debug)]
pub struct RoundTrace {
    pub drafts: Vec<u32>,
    /// The head's own output; NaN without one.
    pub confidence: Vec<f32>,
    /// The length of each slot's copy match.
    pub matched: Vec<u32>,
    /// What the scheduler saw.
    pub survival: Vec<f32>,
    pub verified: usize,
    pub accepted: usize,
    pub emitted: usize,
}

/// What a request has produced since its last delta.
#[derive(Clone, Debug, Default)]
pub struct Delta {
    pub request: u64,
    pub prompt_tokens: usize,
    pub tokens: Vec<u32>,
    pub text: String,
    pub logprobs: Vec<Logprobs>,
    pub trace: Vec<RoundTrace>,
    pub features: Vec<f32>,
    pub finish: Option<FinishReason>,
    /// Totals so far.
    pub stats: Stats,
}

/// `cached < tokens.len()` between rounds, since the last token, the anchor, has no keys yet. Target and
/// drafter both hold exactly `cached` tokens; rolling back rejected drafts is just not counting them.
pub(super) struct Request {
    pub id: u64,
    pub options: Options,
    /// The prompt, then the answer so far.
    pub tokens: Vec<u32>,
    pub prompt_len: usize,
    /// The length at which `tokens` must end.
    pub max_len: usize,
    /// Why `max_len` is short of what `max_tokens` asks for, if the user needs to be told.
    pub cut_reason: Option<Arc<str>>,
    /// The model's own end tokens.
    pub end_tokens: Arc<[u32]>,
    pub cached: usize,
    pub pages: Vec<u32>,
    /// Rows whose features have been handed out.
    pub features_kept: usize,
    /// For each token seen, how often it is in the answer; kept only for penalties.
    pub counts: BTreeMap<u32, u32>,
    pub text: Text,
    pub copy_index: CopyIndex,
    pub stats: Stats,
    pub finish: Option<FinishReason>,
    pub pending: Delta,
}

impl Request {
    pub fn new(id: u64, prompt: Vec<u32>, options: Options, end_tokens: Arc<[u32]>, limit: &ContextLimit) -> Self {
        let wanted = prompt.len().saturating_add(options.max_tokens);
        Self {
            id,
            prompt_len: prompt.len(),
            max_len: wanted.min(limit.tokens),
            cut_reason: limit.reason.clone().filter(|_| wanted > limit.tokens),
            end_tokens,
            counts: prompt.iter().filter(|_| options.repetition_penalty != 1.0).map(|&token| (token, 0)).collect(),
            tokens: prompt,
            options,
            cached: 0,
            pages: Vec::new(),
            features_kept: 0,
            text: Text::default(),
            copy_index: CopyIndex::default(),
            stats: Stats::default(),
            finish: None,
            pending: Delta::default(),
        }
    }

    pub fn generated(&self) -> usize {
        self.tokens.len() - self.prompt_len
    }

    pub fn uncached(&self) -> usize {
        self.tokens.len() - self.cached
    }

    pub fn is_decoding(&self) -> bool {
        self.uncached() == 1 && self.generated() > 0
    }

    /// Among its next `known` rows, the positions whose logits score the prompt's next token. Any that there are
    /// end where those rows do, or where the prompt's last row begins.
    pub fn scoring_rows(&self, known: usize) -> std::ops::Range<usize> {
        let last = self.prompt_len - 1;
        last.saturating_sub(self.options.scored).max(self.cached).max(self.features_kept)..last.min(self.cached + known)
    }

    /// Every round emits a token, so the length so far also serves as a counter that no two rounds share.
    pub fn sampling(&self) -> Sampling {
        Sampling { position: self.tokens.len() as u32, round: self.tokens.len() as u64, ..self.options.sampling }
    }

    /// `None` if there is nothing new.
    pub fn take_delta(&mut self) -> Option<Delta> {
        if self.pending.tokens.is_empty() && self.finish.is_none() {
            return None;
        }
        Some(Delta {
            request: self.id,
            prompt_tokens: self.prompt_len,
            text: self.text.take(&self.options.lists.stop, self.finish.is_some()),
            finish: self.finish.clone(),
            stats: self.stats,
            ..std::mem::take(&mut self.pending)
        })
    }
}
