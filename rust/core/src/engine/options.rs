//! What a request asks for.

use std::sync::Arc;

use crate::backend::sampling::Sampling;
use crate::grammar::Constraint;
use crate::model::check_tokens;
use crate::{Result, ensure};

/// Changes a row of logits in place, given all the tokens before it.
pub type Processor = Box<dyn FnMut(&[u32], &mut [f32]) -> Result<()> + Send>;

/// Says, given all the tokens so far, whether to stop.
pub type StopWhen = Box<dyn FnMut(&[u32]) -> Result<bool> + Send>;

/// The options that are lists. They can be long, so requests that have the same ones share them.
#[derive(Default, PartialEq)]
pub struct Lists {
    pub stop: Vec<String>,
    pub stop_tokens: Vec<u32>,
    pub logit_bias: Vec<(u32, f32)>,
}

/// The options of a request. The names mean what they do in vLLM.
pub struct Options {
    pub sampling: Sampling,
    pub max_tokens: usize,
    pub min_tokens: usize,
    pub lists: Arc<Lists>,
    pub ignore_eos: bool,
    pub skip_special_tokens: bool,
    /// These are written even under `skip_special_tokens`, because they mark tool calls or reasoning.
    pub shown_tokens: Vec<u32>,
    /// Whether the text keeps the stop string that ended it.
    pub include_stop: bool,
    /// The answer must obey this, and ends when it is complete.
    pub grammar: Option<Constraint>,
    /// Requests share cached prefixes only if this is equal.
    pub cache_salt: u64,
    pub repetition_penalty: f32,
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    /// Each is called once for each emitted token, in order.
    pub processors: Vec<Processor>,
    /// It is called after each emitted token.
    pub stop_when: Option<StopWhen>,
    /// How many of the likeliest tokens to report beside each emitted one.
    pub logprobs: Option<usize>,
    /// Whether deltas carry a record of each drafted round.
    pub trace: bool,
    /// Whether deltas carry the target's features, for training.
    pub keep_features: bool,
    /// How many of the prompt's last tokens get logprobs too. It needs `logprobs`.
    pub scored_prompt_tokens: usize,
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
            shown_tokens: Vec::new(),
            include_stop: false,
            grammar: None,
            cache_salt: 0,
            repetition_penalty: 1.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            processors: Vec::new(),
            stop_when: None,
            logprobs: None,
            trace: false,
            keep_features: false,
            scored_prompt_tokens: 0,
        }
    }
}

impl Options {
    pub(super) fn validate(&self, vocab: usize) -> Result<()> {
        self.sampling.validate()?;
        ensure!(self.max_tokens > 0, Invalid, "max_tokens must be at least 1");
        let allows_a_token = self.grammar.as_ref().is_none_or(|grammar| grammar.mask().is_some());
        ensure!(allows_a_token, Invalid, "structured_outputs allows only an empty answer; widen it");
        ensure!(
            self.grammar.is_none() || (!self.ignore_eos && self.min_tokens == 0),
            Invalid,
            "structured_outputs and enforced tool calls decide where the answer ends; leave out ignore_eos and min_tokens"
        );
        let Lists { stop, stop_tokens, logit_bias } = &*self.lists;
        ensure!(stop.iter().all(|stop| !stop.is_empty()), Invalid, "stop holds an empty string; remove it");
        check_tokens("stop_token_ids", stop_tokens, vocab)?;
        check_tokens("logit_bias", logit_bias.iter().map(|&(token, _)| token).max().as_slice(), vocab)
    }
}
