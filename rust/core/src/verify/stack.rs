//! Verification for a serving stack: the checks of what it submits, and the choice of each request's noise.

use super::{Verdict, Verifier};
use crate::backend::cpu::Cpu;
use crate::backend::sampling::{RequestSampling, Rule, Sampling, mix};
use crate::backend::{Backend, DraftCheck, DraftToken, Drafts, Rows};
use crate::draft::{Draft, StackDraft, check_positions, visible_token};
use crate::model::check_tokens;
use crate::{Result, ensure};

/// Where a stack's drafts came from.
pub enum DraftSource<'a, B: Backend> {
    /// One of our drafters drew them.
    Internal(&'a StackDraft<B>),
    /// The stack made them. If it sampled them, `probabilities` is `q` by token id, [requests · width, vocab].
    External { probabilities: Option<Rows<'a, B>> },
}

impl<B: Backend> DraftSource<'_, B> {
    /// Fails unless these drafts can be judged under the requests' rules.
    pub fn check_rules(&self, requests: &[RequestSampling], has_positions: bool) -> Result<()> {
        let Self::Internal(drawn) = self else { return check_positions(requests, has_positions) };
        let is_mismatched = |(&rule, request): (&Rule, &RequestSampling)| {
            rule == Rule::Coupled && request.sampling.rule() == Rule::Rejection
        };
        ensure!(
            !drawn.rules.iter().zip(requests).any(is_mismatched),
            Invalid,
            "drafts drawn under the coupled rule cannot be judged by rejection; pass the same params to both calls"
        );
        check_positions(requests, has_positions || drawn.knows_positions)
    }
}

/// The drafts that a stack submits, on the host.
pub struct StackDrafts<'a> {
    pub source: DraftSource<'a, Cpu>,
    /// [requests, width].
    pub tokens: &'a [u32],
    pub width: usize,
    /// How many of each request's drafts are verified.
    pub lengths: &'a [usize],
    /// Where each request's first draft would stand.
    pub positions: Option<&'a [u32]>,
}

/// The host form of verification, for a stack whose logits are on the CPU.
pub struct StackVerifier {
    verifier: Verifier<Cpu>,
    /// The count of calls, which keeps the rejection rule's noise fresh.
    calls: u64,
}

impl StackVerifier {
    /// `first_round` comes from [`crate::backend::sampling::first_round`].
    pub fn new(cpu: &Cpu, first_round: u64) -> Self {
        Self { verifier: Verifier::new(cpu), calls: first_round }
    }

    /// `logits` has 1 + length rows for each request in turn.
    pub fn verify(&mut self, requests: &[RequestSampling], drafts: &StackDrafts, logits: Rows<Cpu>) -> Result<Verdict> {
        let StackDrafts { ref source, tokens, width, lengths, positions } = *drafts;
        check_lengths(lengths, width, logits.rows())?;
        check_verified_tokens(tokens, width, lengths, logits.cols())?;
        source.check_rules(requests, positions.is_some())?;
        let external;
        let (draft, probabilities) = match *source {
            DraftSource::Internal(drawn) => {
                ensure!(
                    drawn.draft.view().draft_tokens.iter().map(visible_token).eq(tokens.iter().copied()),
                    Invalid,
                    "draft.tokens was changed after it was drawn; wrap other tokens as Draft(tokens)"
                );
                (&drawn.draft, None)
            }
            DraftSource::External { probabilities } => {
                let certain: Vec<_> = tokens.iter().copied().map(DraftToken::certain).collect();
                external = Draft::from_tokens(&self.verifier.backend, &certain, [requests.len(), width])?;
                (&external, probabilities)
            }
        };

        let (mut checks, mut row) = (Vec::new(), 0);
        for (index, (request, &length)) in requests.iter().zip(lengths).enumerate() {
            let position = positions.map(|positions| positions[index]);
            let sampling = with_noise(request, draft.sampling.get(index), position, mix(self.calls, index as u64));
            checks.push(DraftCheck::new(sampling, index, length, row));
            row += 1 + length;
        }
        let verdict = self.verifier.verify(&Drafts { probabilities, ..draft.view() }, &checks, logits)?;
        self.calls = self.calls.wrapping_add(1);
        Ok(verdict)
    }
}

/// Chooses a request's noise. A coupled request meets the noise that its drafts were `drawn` with, unless a seed or a
/// position says otherwise. The `make_checks` kernel makes the same choice on a GPU.
fn with_noise(request: &RequestSampling, drawn: Option<&Sampling>, position: Option<u32>, round: u64) -> Sampling {
    let given = &request.sampling;
    let shared = drawn.filter(|_| given.rule() == Rule::Coupled).unwrap_or(given);
    let key = if request.is_seeded { given.key } else { shared.key };
    Sampling { key, position: position.unwrap_or(shared.position), round, ..*given }
}

/// Fails unless blocks of `width` drafts and `rows` rows of logits are enough for these lengths.
pub fn check_lengths(lengths: &[usize], width: usize, rows: usize) -> Result<()> {
    let longest = lengths.iter().max().map_or(0, |&most| most);
    let needed = lengths.len() + lengths.iter().sum::<usize>();
    ensure!(longest <= width, Invalid, "lengths must be at most the {width} drafts in a block, got {longest}");
    ensure!(rows >= needed, Invalid, "target_logits needs {needed} rows, 1 + length for each request; got {rows}");
    Ok(())
}

/// Fails if a draft that will be verified is not in the target's vocabulary. The lengths must have been checked.
pub fn check_verified_tokens(tokens: &[u32], width: usize, lengths: &[usize], vocab: usize) -> Result<()> {
    for (request, &length) in lengths.iter().enumerate() {
        check_tokens("draft.tokens", &tokens[request * width..][..length], vocab)?;
    }
    Ok(())
}

/// Fails if a draft's row gives it something that is no probability, as logits would.
pub fn check_probabilities(probabilities: Rows<Cpu>, tokens: &[u32]) -> Result<()> {
    check_tokens("tokens", tokens, probabilities.cols().max(usize::from(tokens.is_empty())))?;
    for (row, &token) in tokens.iter().enumerate() {
        let q = probabilities.at(row, token as usize);
        ensure!(
            q.is_nan() || (0.0..=1.01).contains(&q),
            Invalid,
            "probs gives {q} for draft token {token}; pass the probabilities that it was drawn from, not logits"
        );
    }
    Ok(())
}
