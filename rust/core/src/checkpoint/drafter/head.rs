//! What a sequential head consists of.

use super::check_num_drafts;
use crate::checkpoint::Weights;
use crate::{Error, Result, ensure};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MarkovKind {
    Vanilla,
    Gated,
    Rnn,
    /// DFlash2's selector, which biases only that many of the backbone's likeliest tokens, and rules out the rest.
    Selector {
        candidates: usize,
    },
}

/// The Markov head, which biases each draft's logits by the token drawn before it.
#[derive(Clone, Copy, Debug)]
pub struct MarkovConfig {
    pub kind: MarkovKind,
    /// The width of its token embedding.
    pub rank: usize,
}

/// The confidence head, which predicts whether each draft will be accepted.
#[derive(Clone, Copy, Debug)]
pub struct ConfidenceConfig {
    /// Whether it reads the Markov embedding beside the backbone's output.
    pub reads_markov: bool,
    pub has_bias: bool,
}

/// A sequential head, whichever backbone it stands on. The fields mean what those of a [`super::DrafterConfig`] do.
#[derive(Clone, Copy, Debug)]
pub struct HeadConfig {
    pub vocab: usize,
    pub draft_vocab: usize,
    /// The width of the backbone's output. It is `None` if no part of the head reads that.
    pub hidden: Option<usize>,
    pub block_size: usize,
    pub first_draft_row: usize,
    pub markov: Option<MarkovConfig>,
    pub confidence: Option<ConfidenceConfig>,
    pub copy_head: Option<usize>,
    pub always_greedy: bool,
}

impl HeadConfig {
    /// Reads a head's design off its tensors. Without `hidden`, a confidence head is taken to read the Markov
    /// embedding.
    pub fn of_weights(weights: &Weights, num_drafts: usize, hidden: Option<usize>) -> Result<Self> {
        check_num_drafts(num_drafts as i64)?;
        let Some(&[vocab @ (1..), rank @ (1..)]) = weights.shape("markov_head.markov_w1.weight") else {
            return Err(Error::Invalid("weights must hold markov_head.markov_w1.weight, of shape [V, rank]".into()));
        };
        let inputs = |name: &str| weights.shape(&format!("{name}.weight"))?.last().copied();
        let confidence_inputs = inputs("confidence_head.proj");
        let (kind, beyond_rank) = match (inputs("markov_head.gate_proj"), inputs("markov_head.joint_proj")) {
            (Some(inputs), _) => (MarkovKind::Gated, Some(inputs.saturating_sub(rank))),
            (_, Some(inputs)) => (MarkovKind::Rnn, Some(inputs.saturating_sub(2 * rank))),
            _ => (MarkovKind::Vanilla, confidence_inputs.map(|inputs| inputs.saturating_sub(rank))),
        };
        let hidden = hidden.or(beyond_rank);
        ensure!(hidden != Some(0), Invalid, "the weights leave no room for the backbone's output; pass hidden_size");
        Ok(Self {
            vocab,
            draft_vocab: vocab,
            hidden,
            block_size: num_drafts,
            first_draft_row: 0,
            markov: Some(MarkovConfig { kind, rank }),
            confidence: confidence_inputs.map(|inputs| ConfidenceConfig {
                reads_markov: Some(inputs) != hidden,
                has_bias: weights.has("confidence_head.proj.bias"),
            }),
            copy_head: None,
            always_greedy: false,
        })
    }

    pub fn num_drafts(&self) -> usize {
        self.block_size - self.first_draft_row
    }
}
