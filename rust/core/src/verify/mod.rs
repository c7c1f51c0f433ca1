//! Stage 4: judge the drafts against the target's logits, so that the output follows the target exactly.

use crate::backend::{Backend, Check, Drafts, Rows};
use crate::sampling::Sampling;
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

pub struct Verifier<B: Backend> {
    backend: B,
    checks: B::Buffer<Check>,
    results: B::Buffer<i32>,
}

impl<B: Backend> Verifier<B> {
    pub fn new(backend: &B) -> Self {
        Self { backend: backend.clone(), checks: Default::default(), results: Default::default() }
    }

    pub fn verify(&mut self, drafts: &Drafts<B>, checks: &[Check], logits: Rows<B>) -> Result<Verdict> {
        for check in checks {
            let (length, width) = (check.length as usize, drafts.width);
            ensure!(length <= width, Invalid, "lengths must be at most the {width} drafts in a block, got {length}");
        }
        let needed = checks
            .iter()
            .map(|check| check.row as usize + (check.slots[1] - check.slots[0]) as usize)
            .max()
            .unwrap_or(0);
        let rows = logits.rows();
        ensure!(rows >= needed, Invalid, "target_logits needs {needed} rows, 1 + length for each request; got {rows}");
        self.backend.upload(checks, &mut self.checks)?;
        self.backend.verify(drafts, &self.checks, logits, &mut self.results)?;
        Ok(Verdict { values: self.backend.download(&self.results)?, stride: drafts.width + 2 })
    }
}
