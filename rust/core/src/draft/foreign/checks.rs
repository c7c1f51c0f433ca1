//! Checking a foreign drafter's drafts before the target reads them.
//!
//! The greedy and coupled rules are exact for any drafts. So is the rejection rule for a draft that counts as certain.
//! It relies on the drafter only where that says which distribution it sampled from, and that claim is put to a test.

use super::Proposed;
use crate::backend::sampling::Rule;
use crate::backend::{Backend, DraftToken, NO_TOKEN, Tensor};
use crate::draft::{Context, Draft};
use crate::{Error, Result, ensure};

/// Sampling is tested in this many rounds with probabilities, and then in one of every so many.
const TESTED_ROUNDS: usize = 64;
/// The test fails once `sharpness` is above this. Honest drafts get there about once in exp(21), which is a billion.
const ALARM: f64 = 21.0;

pub(super) struct Checker {
    num_drafts: usize,
    vocab: usize,
    real_tokens: usize,
    rounds_with_probabilities: usize,
    /// A CUSUM of the log-likelihood ratio between "drafts follow q², normalised" and "drafts follow q". It rises if
    /// the drafter takes its likeliest token, or samples more sharply than it says.
    sharpness: f64,
    /// Once its drafts have proved to be no samples, all drafts count as certain.
    is_distrusted: bool,
}

impl Checker {
    pub fn new(num_drafts: usize, vocab: usize, real_tokens: usize) -> Self {
        let real_tokens = real_tokens.min(vocab);
        Self { num_drafts, vocab, real_tokens, rounds_with_probabilities: 0, sharpness: 0.0, is_distrusted: false }
    }

    /// Fails if the drafts are unusable. Otherwise it makes them the tokens of `out`, in blocks of full width.
    pub fn admit<B: Backend>(
        &mut self,
        backend: &B,
        contexts: &[Context],
        Proposed { shape: [blocks, width], tokens, drawn }: Proposed,
        out: &mut Draft<B>,
    ) -> Result<()> {
        let (requests, num_drafts, vocab) = (contexts.len(), self.num_drafts, self.vocab);
        ensure!(
            blocks == requests && width <= num_drafts,
            Invalid,
            "propose returned tokens of shape [{blocks}, {width}]; return a row for each of its {requests} slots, \
             of up to num_drafts ({num_drafts}) tokens"
        );
        if let Some(draft) = tokens.iter().find(|draft| draft.token != NO_TOKEN && draft.token as usize >= vocab) {
            let token = draft.token;
            return Err(Error::Invalid(format!("propose returned the token {token}; the model has only {vocab}")));
        }
        // Were only the blocks that hit such a token dropped, the rest would no longer be samples of `q`.
        let drawable = if drawn.is_none() { 0 } else { out.vocabulary.live };
        ensure!(
            drawable <= vocab,
            Invalid,
            "propose drew from logits over {drawable} tokens; the model has only {vocab}"
        );
        if drawn.as_ref().is_some_and(|drawn| !drawn.is_only_draw) && !self.is_distrusted {
            return Err(self.distrust("propose returned an earlier draft, or one of several that it drew"));
        }
        let rules = drawn.filter(|_| !self.is_distrusted).map_or_else(Vec::new, |drawn| drawn.rules);
        let mut probabilities = out.probabilities.take().filter(|_| !self.is_distrusted && width > 0);
        if let Some(rows) = &mut probabilities {
            self.check_probabilities(backend, contexts, &tokens, rows)?;
            self.pad_probabilities(backend, requests, rows)?;
        }

        let mut full = vec![DraftToken::missing(); requests * num_drafts];
        for (index, &draft) in tokens.iter().enumerate() {
            // Under another rule the noise is the same from round to round, so the draft is no fresh sample.
            let is_sample = rules.get(index / width) == Some(&Rule::Rejection);
            full[index / width * num_drafts + index % width] =
                if is_sample { draft } else { DraftToken { total: 0.0, ..draft } };
        }
        out.set_tokens(backend, &full, num_drafts)?;
        out.probabilities = probabilities;
        Ok(())
    }

    /// `rows` has the distribution of each of `tokens`.
    fn check_probabilities<B: Backend>(
        &mut self,
        backend: &B,
        contexts: &[Context],
        tokens: &[DraftToken],
        rows: &Tensor<B>,
    ) -> Result<()> {
        let (columns, vocab, width) = (rows.cols(), self.vocab, tokens.len() / contexts.len());
        ensure!(
            (self.real_tokens..=vocab).contains(&columns),
            Invalid,
            "propose returned probs over {columns} tokens; give a column to each of the model's {vocab}"
        );
        let Some(block) = self.block_to_test(contexts) else { return Ok(()) };
        let drafts = block * width..(block + 1) * width;
        self.test_sampling(&tokens[drafts.clone()], &backend.read(rows.view().slice(drafts))?)
    }

    /// Gives each block a row for every depth of a full one, as the verifier expects. The added rows are never used.
    fn pad_probabilities<B: Backend>(&self, backend: &B, requests: usize, rows: &mut Tensor<B>) -> Result<()> {
        let width = rows.rows() / requests;
        if width == self.num_drafts {
            return Ok(());
        }
        let block = |request: usize| (0..self.num_drafts).map(move |depth| (request * width + depth % width) as u32);
        let (padded, given) = (Vec::from_iter((0..requests).flat_map(block)), std::mem::take(rows));
        backend.gather_rows(given.view(), &padded, &mut Default::default(), rows)
    }

    /// Returns the block whose sampling is tested in this round, if any is.
    fn block_to_test(&mut self, contexts: &[Context]) -> Option<usize> {
        self.rounds_with_probabilities += 1;
        let round = self.rounds_with_probabilities;
        let is_due = round < TESTED_ROUNDS || round.is_multiple_of(TESTED_ROUNDS);
        contexts.iter().position(|context| context.sampling.rule() == Rule::Rejection).filter(|_| is_due)
    }

    /// Fails, and distrusts the drafter from then on, once its drafts are shown not to follow their `rows` of `q`.
    fn test_sampling(&mut self, drafts: &[DraftToken], rows: &[f32]) -> Result<()> {
        let mut fault = None;
        for (draft, row) in drafts.iter().zip(rows.chunks(rows.len() / drafts.len())) {
            let sum = |term: fn(f64) -> f64| row.iter().map(|&q| term(q.into())).sum::<f64>();
            let own = row.get(draft.token as usize).copied().unwrap_or(0.0);
            self.sharpness = (self.sharpness + (f64::from(own) * sum(|q| q) / sum(|q| q * q)).ln()).max(0.0);
            if own == 0.0 || !row.iter().all(|&q| q >= 0.0 && q.is_finite()) {
                fault = Some("its probs are not distributions that its tokens could be drawn from");
            } else if self.sharpness > ALARM {
                fault = Some("its tokens are not samples from its probs, but lean towards the likeliest ones");
            }
        }
        fault.map_or(Ok(()), |fault| Err(self.distrust(fault)))
    }

    fn distrust(&mut self, fault: &str) -> Error {
        self.is_distrusted = true;
        Error::Invalid(format!(
            "{fault}. That would bias the output, so from now on only its tokens are used. Return Draft(tokens), or \
             the result of one call of dspark.Draft.sample"
        ))
    }
}
