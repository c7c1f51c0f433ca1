//! `dspark.Verifier` and `dspark.Verdict`.

use std::collections::BTreeMap;

use dspark_core::backend::cpu::Cpu;
use dspark_core::backend::cuda::{Cuda, Kind};
use dspark_core::backend::sampling::{self, Rule, Sampling, mix};
use dspark_core::backend::{Check, DraftToken, Drafts, Dtype};
use dspark_core::draft::Draft;
use dspark_core::ensure;
use dspark_core::model::check_tokens;
use dspark_core::verify::{ResidentVerifier, Source, Verifier, check_lengths};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::batch::{Batch, Staging, check_positions};
use crate::device::{Location, PerBackend, PyBackend, open_cuda, shared_cpu};
use crate::dlpack::Array;
use crate::draft::{Drawn, PyDraft, shown};
use crate::errors::{Failure, Result, invalid};
use crate::outputs::Library;

/// Judges drafts against the target's logits, so that what is emitted follows the target exactly.
///
/// It works wherever the logits are.
#[pyclass(name = "Verifier", module = "dspark", frozen)]
pub struct PyVerifier {
    cpu: Cpu,
    /// Where its count of calls starts, on each device.
    first_round: u64,
    /// With the count of calls. Like `gpus`, locked only while the GIL is released.
    host: Mutex<(Verifier<Cpu>, u64)>,
    gpus: Mutex<BTreeMap<usize, (Cuda, ResidentVerifier, Staging)>>,
}

/// What verification decided.
#[pyclass(name = "Verdict", module = "dspark", frozen)]
pub struct PyVerdict {
    /// How many drafts each request accepted, [R]. It is −1 where the request's logits held NaN or allowed no
    /// token, or where one of its inputs on a GPU was bad.
    #[pyo3(get)]
    accepted: Py<PyAny>,
    /// The accepted drafts, the target's own token, and then −1, [R, K + 1].
    #[pyo3(get)]
    tokens: Py<PyAny>,
}

/// One call's arguments.
struct Call<'a> {
    draft: &'a PyDraft,
    tokens: Array,
    lengths: Array,
    positions: Option<Array>,
    logits: Array,
    batch: Batch,
}

impl Call<'_> {
    /// Checks what is on the host.
    fn check<B: PyBackend>(&self, drawn: Option<&Drawn<B>>) -> Result<()> {
        let width = self.draft.shape[1];
        if self.lengths.place == Location::Host {
            let lengths = self.lengths.sizes()?;
            check_lengths(&lengths, width, self.logits.shape[0])?;
            if self.tokens.place == Location::Host {
                let tokens = self.tokens.indices()?;
                for (request, &length) in lengths.iter().enumerate() {
                    check_tokens("draft.tokens", &tokens[request * width..][..length], self.logits.shape[1])?;
                }
            }
        }
        let rules = self.batch.known().unwrap_or_default().iter().map(|(sampling, _)| sampling.rule());
        ensure!(
            drawn.is_none_or(|drawn| rules
                .zip(&drawn.coupled)
                .all(|(rule, &coupled)| !coupled || rule != Rule::Rejection)),
            Invalid,
            "drafts drawn under the coupled rule cannot be judged by rejection; pass the same params to both calls"
        );
        check_positions(&self.batch, self.positions.is_some() || drawn.is_some_and(|drawn| drawn.knows_positions))
    }

    fn misplaced(&self) -> Failure {
        invalid(format!(
            "the draft was not made on {}, where target_logits is; load the drafter there",
            self.logits.place
        ))
    }

    /// The counts accepted, and the tokens.
    fn on_cpu(&self, cpu: &Cpu, (verifier, calls): &mut (Verifier<Cpu>, u64)) -> Result<[Vec<i64>; 2]> {
        let drawn = match &self.draft.contents {
            Some(PerBackend::Cpu(drawn)) => Some(drawn.read()),
            Some(PerBackend::Cuda(_)) => return Err(self.misplaced()),
            None => None,
        };
        self.check(drawn.as_deref())?;
        let ([requests, width], tokens) = (self.draft.shape, self.tokens.indices::<u32>()?);
        let given = Draft::from_picks(
            cpu,
            &tokens.iter().copied().map(DraftToken::certain).collect::<Vec<_>>(),
            self.draft.shape,
        )?;
        let draft = drawn.as_ref().map_or(&given, |drawn| &drawn.draft);
        ensure!(
            draft.view().picks.iter().map(shown).eq(tokens),
            Invalid,
            "draft.tokens was changed after it was drawn; wrap other tokens as Draft(tokens)"
        );
        let positions: Option<Vec<u32>> = self.positions.as_ref().map(Array::indices).transpose()?;
        let (mut checks, mut row) = (Vec::new(), 0);
        for (request, (length, &(sampling, seeded))) in
            self.lengths.sizes()?.into_iter().zip(self.batch.on_host()?).enumerate()
        {
            // A coupled request meets the noise that its drafts were drawn with.
            let own = draft.sampling.get(request).filter(|_| sampling.rule() == Rule::Coupled).unwrap_or(&sampling);
            let key = if seeded { sampling.key } else { own.key };
            let position = positions.as_ref().map_or(own.position, |positions| positions[request]);
            checks.push(Check::new(
                Sampling { key, position, round: mix(*calls, request as u64), ..sampling },
                request,
                length,
                row,
            ));
            row += 1 + length;
        }
        let drafts = Drafts { probabilities: self.draft.probs.as_ref().map(Array::rows).transpose()?, ..draft.view() };
        let verdict = verifier.verify(&drafts, &checks, self.logits.rows()?)?;
        *calls = calls.wrapping_add(1);
        let (mut accepted, mut emitted) = (vec![-1; requests], vec![-1; requests * (width + 1)]);
        for (request, row) in emitted.chunks_mut(width + 1).enumerate() {
            let outcome = verdict.outcome(request);
            if let Some(count) = outcome.accepted {
                accepted[request] = count as i64;
                row.iter_mut().zip(outcome.tokens).for_each(|(to, &token)| *to = i64::from(token));
            }
        }
        Ok([accepted, emitted])
    }

    fn on_gpu(
        &self,
        (cuda, verifier, staging): &mut (Cuda, ResidentVerifier, Staging),
        out: [&Array; 2],
    ) -> Result<()> {
        let drawn = match &self.draft.contents {
            Some(PerBackend::Cuda(drawn)) if self.tokens.place == cuda.location() => Some(drawn.read()),
            Some(_) => return Err(self.misplaced()),
            None => None,
        };
        self.check(drawn.as_deref())?;
        let source = match &drawn {
            Some(drawn) => Source::Ours(&drawn.draft, drawn.knows_positions),
            None => Source::Elsewhere(self.draft.probs.as_ref().map(|probs| probs.rows_on(cuda)).transpose()?),
        };
        let inputs = staging.integers(cuda, [Some(&self.tokens), Some(&self.lengths), self.positions.as_ref()])?;
        let (requests, logits) = (self.batch.on_gpu(cuda)?, self.logits.rows_on(cuda)?);
        let out = [out[0].values(cuda)?, out[1].values(cuda)?];
        Ok(verifier.verify(cuda, &requests, (source, self.draft.shape[1], inputs), logits, out)?)
    }
}

#[pymethods]
impl PyVerifier {
    #[new]
    fn new() -> Result<Self> {
        let (cpu, first_round) = (shared_cpu()?, sampling::first_round());
        Ok(Self { host: Mutex::new((Verifier::new(&cpu), first_round)), gpus: Mutex::default(), first_round, cpu })
    }

    /// Verifies the first `lengths[i]` drafts of each request.
    ///
    /// `target_logits` has 1 + length rows for each request in turn; unused rows may follow. The coupled rule
    /// needs `positions` [R], where each first draft would stand, unless the draft knows them.
    #[pyo3(signature = (draft, lengths, target_logits, params=None, *, positions=None, out=None))]
    fn verify<'py>(
        &self,
        draft: &PyDraft,
        lengths: &Bound<PyAny>,
        target_logits: &Bound<'py, PyAny>,
        params: Option<&Bound<PyAny>>,
        positions: Option<&Bound<PyAny>>,
        out: Option<&Bound<'py, PyVerdict>>,
    ) -> Result<Bound<'py, PyVerdict>> {
        let (py, library, [requests, width]) = (target_logits.py(), Library::of(target_logits)?, draft.shape);
        let call = Call {
            draft,
            lengths: Array::per_request("lengths", lengths, requests)?,
            positions: Array::optional("positions", positions, requests)?,
            logits: Array::anywhere("target_logits", target_logits, &["rows", "V"])?,
            tokens: Array::anywhere("draft.tokens", draft.tokens.bind(py), &["R", "K"])?
                .expect(&draft.shape, "it was resized")?,
            batch: Batch::new(py, params, requests)?,
        };
        let vocab = call.logits.shape[1];
        ensure!(
            (1..=1 << 24).contains(&vocab),
            Invalid,
            "target_logits must have from 1 to 16777216 columns, got {vocab}"
        );
        let earlier = out.map(Bound::get);
        let (accepted, tokens) = (earlier.map(|out| out.accepted.bind(py)), earlier.map(|out| out.tokens.bind(py)));
        let (accepted, tokens) = match call.logits.place {
            Location::Host => {
                let [counts, emitted] = py.detach(|| call.on_cpu(&self.cpu, &mut self.host.lock()))?;
                let tokens = library.export_into(py, emitted, &[requests, width + 1], tokens)?;
                (library.export_into(py, counts, &[requests], accepted)?, tokens)
            }
            Location::Cuda(ordinal) => {
                let cuda = open_cuda(py, ordinal, Some(Dtype::F32))?;
                let (accepted, counts) = library.on_gpu(py, &cuda, (Kind::I64, &[requests]), accepted)?;
                let (tokens, emitted) = library.on_gpu(py, &cuda, (Kind::I64, &[requests, width + 1]), tokens)?;
                let fresh = || (cuda.clone(), ResidentVerifier::new(self.first_round), Staging::default());
                cuda.run(py, || {
                    call.on_gpu(self.gpus.lock().entry(ordinal).or_insert_with(fresh), [&counts, &emitted])
                })?;
                (accepted, tokens)
            }
        };
        Ok(out
            .cloned()
            .map_or_else(|| Bound::new(py, PyVerdict { accepted: accepted.unbind(), tokens: tokens.unbind() }), Ok)?)
    }

    fn __repr__(&self) -> &'static str {
        "Verifier()"
    }
}

#[pymethods]
impl PyVerdict {
    fn __repr__(&self, py: Python) -> PyResult<String> {
        Ok(format!("Verdict(accepted={})", self.accepted.bind(py).call_method0("tolist")?))
    }
}

/// Makes the next stage objects draw the noise that the process's first ones drew, so that copies of one agree.
#[pyfunction]
pub fn restart_noise() {
    sampling::restart_noise();
}
