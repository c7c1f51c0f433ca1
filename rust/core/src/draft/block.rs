//! Drafted tokens, together with the distributions that they were drawn from.

use std::sync::Arc;

use crate::backend::{Backend, Drafts, NO_TOKEN, Pick, Tensor, Vocabulary};
use crate::{Result, ensure};

/// A block of `width` drafts for each of `requests`. Proposing into it again reuses its memory.
pub struct Draft<B: Backend> {
    pub requests: usize,
    pub width: usize,
    pub has_confidence: bool,
    /// The backbone's output, for every slot of every block.
    pub hidden: Tensor<B>,
    pub(super) picks: B::Buffer<Pick>,
    /// For each slot, the logits of `q` over the vocabulary's columns and the extra one.
    pub(super) logits: Vec<Tensor<B>>,
    pub(super) vocabulary: Arc<Vocabulary<B>>,
}

impl<B: Backend> Default for Draft<B> {
    fn default() -> Self {
        Self {
            requests: 0,
            width: 0,
            has_confidence: false,
            hidden: Tensor::default(),
            picks: Default::default(),
            logits: Vec::new(),
            vocabulary: Arc::new(Vocabulary { columns: 0, tokens: None, live: 0 }),
        }
    }
}

impl<B: Backend> Draft<B> {
    /// Wraps drafts made elsewhere. `tokens` is [requests, width]. `probs`, if they were sampled, is
    /// [requests, width, vocabulary] and need not be normalised. A draft whose row is no distribution is dropped.
    pub fn wrap(
        backend: &B,
        tokens: &[u32],
        [requests, width]: [usize; 2],
        probs: Option<&[f32]>,
    ) -> Result<Self> {
        assert_eq!(tokens.len(), requests * width);
        let mut draft = Self { requests, width, ..Self::default() };
        let mut picks: Vec<Pick> = tokens.iter().copied().map(Pick::certain).collect();
        if let Some(probs) = probs.filter(|_| !tokens.is_empty()) {
            let columns = probs.len() / tokens.len();
            draft.vocabulary = Arc::new(Vocabulary { columns, tokens: None, live: columns });
            draft.logits.resize_with(width, Tensor::default);
            for (slot, tensor) in draft.logits.iter_mut().enumerate() {
                let mut logits = Vec::with_capacity(requests * (columns + 1));
                for index in (slot..picks.len()).step_by(width) {
                    let (row, pick) = (&probs[index * columns..][..columns], &mut picks[index]);
                    let total = row.iter().copied().map(f64::from).sum::<f64>() as f32;
                    if total.is_normal() && row.iter().all(|&q| q >= 0.0) {
                        let token = pick.token;
                        ensure!(
                            row.get(token as usize).is_some_and(|&q| q > 0.0),
                            Invalid,
                            "probs gives draft token {token} no probability; pass the distribution that it was drawn from"
                        );
                        (pick.peak, pick.scale, pick.total) = (total.ln(), 1.0, 1.0);
                    } else {
                        pick.token = NO_TOKEN;
                    }
                    logits.extend(row.iter().map(|q| q.ln()).chain([f32::NEG_INFINITY]));
                }
                tensor.upload(backend, &logits, columns + 1)?;
            }
        }
        draft.picks = backend.buffer(&picks)?;
        Ok(draft)
    }

    pub(super) fn prepare(
        &mut self,
        backend: &B,
        [requests, width]: [usize; 2],
        vocabulary: &Arc<Vocabulary<B>>,
    ) -> Result<()> {
        (self.requests, self.width, self.vocabulary) = (requests, width, vocabulary.clone());
        self.logits.resize_with(width, Tensor::default);
        for logits in &mut self.logits {
            logits.reshape(backend, requests, vocabulary.columns + 1)?;
        }
        backend.resize(&mut self.picks, requests * width)
    }

    /// Tokens and confidences, [requests, width], in one copy to the host.
    pub fn picks(&self, backend: &B) -> Result<Vec<Pick>> {
        backend.download(&self.picks)
    }

    pub fn view(&self) -> Drafts<'_, B> {
        Drafts { width: self.width, picks: &self.picks, logits: &self.logits, vocabulary: &self.vocabulary }
    }

    /// The logits of `q` by token id, [requests, width, vocab], on the host.
    pub fn dense_logits(&self, backend: &B, vocab: usize) -> Result<Vec<f32>> {
        let mut dense = vec![f32::NEG_INFINITY; self.requests * self.width * vocab];
        let (picks, columns) = (self.picks(backend)?, self.vocabulary.columns);
        let tokens = match &self.vocabulary.tokens {
            Some(tokens) => backend.download(tokens)?,
            None => (0..columns as u32).collect(),
        };
        for (slot, logits) in self.logits.iter().enumerate() {
            for (request, row) in backend.download(logits.data())?.chunks_exact(columns + 1).enumerate() {
                let index = request * self.width + slot;
                for (&token, &logit) in tokens.iter().chain([&picks[index].extra]).zip(row) {
                    if (token as usize) < vocab {
                        dense[index * vocab + token as usize] = logit;
                    }
                }
            }
        }
        Ok(dense)
    }
}
