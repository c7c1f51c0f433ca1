//! Drafted tokens, together with the distributions that they were drawn from.

use std::sync::Arc;

use crate::Result;
use crate::backend::sampling::Sampling;
use crate::backend::{Backend, DraftToken, Drafts, NO_TOKEN, Tensor, Vocabulary};

/// A block of `width` drafts for each of `requests`. Proposing into it again reuses its memory.
pub struct Draft<B: Backend> {
    pub requests: usize,
    pub width: usize,
    pub has_confidence: bool,
    /// The backbone's output, for every row of every block.
    pub hidden: Tensor<B>,
    /// The options that each request's drafts were drawn with. It is empty for drafts made elsewhere.
    pub sampling: B::Buffer<Sampling>,
    pub(super) draft_tokens: B::Buffer<DraftToken>,
    /// For each depth, the logits of `q` over the vocabulary's columns and the extra one.
    pub(super) logits: SharedLogits<B>,
    pub(super) vocabulary: Arc<Vocabulary<B>>,
    /// Drafts that were sampled elsewhere have their `q` here instead, by token id, as [requests · width, V].
    pub probabilities: Option<Tensor<B>>,
}

/// A tensor for each depth, which another draft may be reading too.
pub(super) struct SharedLogits<B: Backend>(Arc<Vec<Tensor<B>>>);

impl<B: Backend> SharedLogits<B> {
    /// Returns the tensors, or an empty list in their place if they are shared.
    pub fn for_writing(&mut self) -> &mut Vec<Tensor<B>> {
        if Arc::strong_count(&self.0) > 1 {
            self.0 = Arc::default();
        }
        Arc::get_mut(&mut self.0).expect("nobody else holds them")
    }
}

impl<B: Backend> Default for Draft<B> {
    fn default() -> Self {
        Self {
            requests: 0,
            width: 0,
            has_confidence: false,
            hidden: Tensor::default(),
            sampling: Default::default(),
            draft_tokens: Default::default(),
            logits: SharedLogits(Arc::default()),
            vocabulary: Arc::new(Vocabulary { columns: 0, tokens: None, live: 0 }),
            probabilities: None,
        }
    }
}

impl<B: Backend> Draft<B> {
    /// Wraps drafts that come with no distribution, given as [requests, width].
    pub fn from_tokens(backend: &B, draft_tokens: &[DraftToken], [requests, width]: [usize; 2]) -> Result<Self> {
        assert_eq!(draft_tokens.len(), requests * width);
        Ok(Self { requests, width, draft_tokens: backend.buffer(draft_tokens)?, ..Self::default() })
    }

    pub(super) fn prepare(
        &mut self,
        backend: &B,
        [requests, width]: [usize; 2],
        vocabulary: &Arc<Vocabulary<B>>,
    ) -> Result<()> {
        (self.requests, self.width, self.vocabulary) = (requests, width, vocabulary.clone());
        self.logits.for_writing().resize_with(width, Tensor::default);
        for logits in self.logits.for_writing() {
            logits.reshape(backend, requests, vocabulary.columns + 1)?;
        }
        backend.resize(&mut self.draft_tokens, requests * width)
    }

    /// Replaces the tokens by blocks of `width`. Those that were not drawn into this draft must be certain.
    pub fn set_tokens(&mut self, backend: &B, draft_tokens: &[DraftToken], width: usize) -> Result<()> {
        (self.requests, self.width) = (draft_tokens.len() / width, width);
        self.probabilities = None;
        backend.upload(draft_tokens, &mut self.draft_tokens)
    }

    /// Shares the distributions of a draft that is on this same device.
    pub fn share_distributions(&mut self, from: &Self) {
        (self.vocabulary, self.logits.0) = (from.vocabulary.clone(), from.logits.0.clone());
    }

    /// Copies the distributions of a draft that is on another device, through the host.
    pub fn fetch_distributions<A: Backend>(&mut self, backend: &B, from: &Draft<A>, source: &A) -> Result<()> {
        let Vocabulary { columns, ref tokens, live } = *from.vocabulary;
        let tokens = tokens.as_ref().map(|tokens| backend.buffer(&source.download(tokens)?)).transpose()?;
        self.vocabulary = Arc::new(Vocabulary { columns, tokens, live });
        self.logits.for_writing().resize_with(from.logits.0.len(), Tensor::default);
        let mut pairs = self.logits.for_writing().iter_mut().zip(&*from.logits.0);
        pairs.try_for_each(|(to, from)| to.upload(backend, &source.download(from.data())?, from.cols()))
    }

    /// Copies the tokens and their confidences to the host, as [requests, width].
    pub fn download_tokens(&self, backend: &B) -> Result<Vec<DraftToken>> {
        backend.download(&self.draft_tokens)
    }

    pub fn view(&self) -> Drafts<'_, B> {
        Drafts {
            width: self.width,
            draft_tokens: &self.draft_tokens,
            logits: &self.logits.0,
            vocabulary: &self.vocabulary,
            probabilities: self.probabilities.as_ref().map(Tensor::view),
        }
    }

    /// Copies the logits of `q` to the host, by token id, as [requests, width, vocab]. Where nothing could be drawn,
    /// token 0 is certain.
    pub fn dense_logits(&self, backend: &B, vocab: usize) -> Result<Vec<f32>> {
        let mut dense = vec![f32::NEG_INFINITY; self.requests * self.width * vocab];
        let (draft_tokens, columns) = (self.download_tokens(backend)?, self.vocabulary.columns);
        let tokens = match &self.vocabulary.tokens {
            Some(tokens) => backend.download(tokens)?,
            None => (0..columns as u32).collect(),
        };
        for (depth, logits) in self.logits.0.iter().enumerate() {
            for (request, row) in backend.download(logits.data())?.chunks_exact(columns + 1).enumerate() {
                let index = request * self.width + depth;
                if draft_tokens[index].token == NO_TOKEN {
                    dense[index * vocab] = 0.0;
                    continue;
                }
                for (&token, &logit) in tokens.iter().chain([&draft_tokens[index].extra]).zip(row) {
                    if (token as usize) < vocab {
                        dense[index * vocab + token as usize] = logit;
                    }
                }
            }
        }
        Ok(dense)
    }
}
