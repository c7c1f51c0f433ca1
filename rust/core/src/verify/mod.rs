//! Stage 4: judge the drafts against the target's logits, so that the output follows the target exactly.

mod resident;

pub use resident::{ResidentVerifier, Source};

use crate::backend::sampling::{Filters, Sampling};
use crate::backend::{Backend, Check, Drafts, Rows};
use crate::{Result, ensure};

/// The outcome for each request, on the host.
pub struct Verdict {
    /// As [`Backend::verify`] lays them out.
    values: Vec<i32>,
    stride: usize,
}

/// The outcome for one request.
pub struct Outcome<'a> {
    /// `None` if the row after `tokens` held NaN or +∞, or nothing above −∞.
    pub accepted: Option<usize>,
    /// The accepted drafts, then the target's own token.
    pub tokens: &'a [i32],
}

impl Verdict {
    pub fn outcome(&self, request: usize) -> Outcome<'_> {
        let values = &self.values[request * self.stride..][..self.stride];
        let emitted = values[1..].iter().take_while(|&&token| token >= 0).count();
        Outcome { accepted: usize::try_from(values[0]).ok(), tokens: &values[1..=emitted] }
    }
}

impl Check {
    /// Judges the first `length` drafts of a block, whose `length + 1` rows of logits start at `row`.
    pub fn new(sampling: Sampling, block: usize, length: usize, row: usize) -> Self {
        Self { sampling, block: block as u32, length: length as u32, slots: [0, length as u32 + 1], row: row as u64 }
    }

    /// Judges one slot only, against the first row of logits.
    pub fn only(self, slot: usize) -> Self {
        Self { slots: [slot as u32, slot as u32 + 1], row: 0, ..self }
    }
}

/// Fails unless blocks of `width` drafts and `rows` rows of logits are enough for these lengths.
pub fn check_lengths(lengths: &[usize], width: usize, rows: usize) -> Result<()> {
    let (longest, needed) =
        (lengths.iter().max().map_or(0, |&most| most), lengths.len() + lengths.iter().sum::<usize>());
    ensure!(longest <= width, Invalid, "lengths must be at most the {width} drafts in a block, got {longest}");
    ensure!(rows >= needed, Invalid, "target_logits needs {needed} rows, 1 + length for each request; got {rows}");
    Ok(())
}

pub struct Verifier<B: Backend> {
    backend: B,
    checks: B::Buffer<Check>,
    results: B::Buffer<i32>,
}

impl<B: Backend> Verifier<B> {
    pub fn new(backend: &B) -> Self {
        Self { backend: backend.clone(), checks: Default::default(), results: Default::default() }
    }

    /// The checks must be within the drafts and the logits.
    pub fn verify(&mut self, drafts: &Drafts<B>, checks: &[Check], logits: Rows<B>) -> Result<Verdict> {
        let end = |check: &Check| check.row as usize + (check.slots[1] - check.slots[0]) as usize;
        assert!(checks.iter().all(|check| check.length as usize <= drafts.width && end(check) <= logits.rows()));
        self.backend.upload(checks, &mut self.checks)?;
        let filters = Filters::of(checks.iter().map(|check| &check.sampling));
        self.backend.verify(drafts, (&self.checks, filters), logits, &mut self.results)?;
        Ok(Verdict { values: self.backend.download(&self.results)?, stride: drafts.width + 2 })
    }
}
