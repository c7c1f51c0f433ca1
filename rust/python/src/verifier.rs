//! `dspark.Verifier` and `dspark.Verdict`.

use std::collections::BTreeMap;

use dspark_core::backend::cpu::Cpu;
use dspark_core::backend::cuda::{Cuda, Kind};
use dspark_core::backend::{Dtype, sampling};
use dspark_core::ensure;
use dspark_core::verify::{
    DraftSource, ResidentDrafts, ResidentVerdict, ResidentVerifier, StackDrafts, StackVerifier, Verdict, check_lengths,
    check_verified_tokens,
};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::batch::{Batch, Staging};
use crate::device::{Location, PerBackend, PyBackend, open_cuda, shared_cpu};
use crate::dlpack::Array;
use crate::draft::{Drawn, PyDraft};
use crate::errors::{AnyError, Result, invalid};
use crate::outputs::{GpuOutput, Library};

/// Judges drafts against the target's logits, so that what is emitted follows the target exactly.
///
/// It works wherever the logits are.
///
/// Example:
///     ```python
///     verdict = dspark.Verifier().verify(draft, lengths, target_logits, params)
///     ```
#[pyclass(name = "Verifier", module = "dspark", frozen)]
pub struct PyVerifier {
    cpu: Cpu,
    /// Where its count of calls starts, on each device.
    first_round: u64,
    /// Like `gpus`, this is locked only while the GIL is released.
    host: Mutex<StackVerifier>,
    gpus: Mutex<BTreeMap<usize, GpuState>>,
}

struct GpuState {
    cuda: Cuda,
    verifier: ResidentVerifier,
    staging: Staging,
}

/// What `Verifier.verify` decided.
///
/// Example:
///     ```python
///     for tokens, accepted in zip(verdict.tokens.tolist(), verdict.accepted.tolist()):
///         print(tokens[: accepted + 1])
///     ```
#[pyclass(name = "Verdict", module = "dspark", frozen)]
pub struct PyVerdict {
    /// How many drafts each request accepted, [R].
    ///
    /// It is -1 where the request's logits held NaN or allowed no token, or where one of its inputs on a GPU was bad.
    #[pyo3(get)]
    accepted: Py<PyAny>,
    /// For each request, the accepted drafts, the target's own token, and then -1 as padding, [R, K + 1].
    #[pyo3(get)]
    tokens: Py<PyAny>,
}

/// One call's arguments.
struct VerifyCall<'a> {
    draft: &'a PyDraft,
    tokens: Array,
    lengths: Array,
    positions: Option<Array>,
    logits: Array,
    batch: Batch,
}

impl VerifyCall<'_> {
    fn source<'a, B: PyBackend>(&'a self, backend: &B, drawn: Option<&'a Drawn<B>>) -> Result<DraftSource<'a, B>> {
        Ok(match drawn {
            Some(drawn) => DraftSource::Internal(&drawn.block),
            None => DraftSource::External {
                probabilities: self.draft.probs.as_ref().map(|probs| probs.rows_on(backend)).transpose()?,
            },
        })
    }

    fn misplaced(&self) -> AnyError {
        invalid(format!(
            "the draft was not made on {}, where target_logits is; load the drafter there",
            self.logits.location
        ))
    }

    fn on_cpu(&self, cpu: &Cpu, verifier: &mut StackVerifier) -> Result<Verdict> {
        let drawn = match &self.draft.contents {
            Some(PerBackend::Cpu(drawn)) => Some(drawn.read()),
            Some(PerBackend::Cuda(_)) => return Err(self.misplaced()),
            None => None,
        };
        let positions = self.positions.as_ref().map(Array::indices).transpose()?;
        let drafts = StackDrafts {
            source: self.source(cpu, drawn.as_deref())?,
            tokens: &self.tokens.indices()?,
            width: self.draft.shape[1],
            lengths: &self.lengths.sizes()?,
            positions: positions.as_deref(),
        };
        Ok(verifier.verify(self.batch.on_host()?, &drafts, self.logits.rows()?)?)
    }

    fn on_gpu(&self, state: &mut GpuState, out: ResidentVerdict) -> Result<()> {
        let (GpuState { cuda, verifier, staging }, width) = (state, self.draft.shape[1]);
        let drawn = match &self.draft.contents {
            Some(PerBackend::Cuda(drawn)) if self.tokens.location == cuda.location() => Some(drawn.read()),
            Some(_) => return Err(self.misplaced()),
            None => None,
        };
        // What the host can see is checked here, so that it raises. The kernels check the rest.
        if self.lengths.location == Location::Host {
            let lengths = self.lengths.sizes()?;
            check_lengths(&lengths, width, self.logits.shape[0])?;
            if self.tokens.location == Location::Host {
                check_verified_tokens(&self.tokens.indices()?, width, &lengths, self.logits.shape[1])?;
            }
        }
        let source = self.source(cuda, drawn.as_deref())?;
        source.check_rules(self.batch.known(), self.positions.is_some())?;
        let [tokens, lengths, positions] =
            staging.integers(cuda, [Some(&self.tokens), Some(&self.lengths), self.positions.as_ref()])?;
        let drafts = ResidentDrafts { source, tokens, width, lengths, positions };
        Ok(verifier.verify(cuda, &self.batch.on_gpu(cuda)?, &drafts, self.logits.rows_on(cuda)?, out)?)
    }
}

/// A verdict's tensors as Python gets them, in which −1 stands for a failed request and for no token.
struct PaddedVerdict {
    accepted: Vec<i64>,
    tokens: Vec<i64>,
}

impl PaddedVerdict {
    fn new(verdict: &Verdict, requests: usize, width: usize) -> Self {
        let (mut accepted, mut tokens) = (vec![-1; requests], vec![-1; requests * (width + 1)]);
        for (request, row) in tokens.chunks_mut(width + 1).enumerate() {
            let outcome = verdict.outcome(request);
            if let Some(count) = outcome.accepted {
                accepted[request] = count as i64;
                row.iter_mut().zip(outcome.tokens).for_each(|(to, &token)| *to = i64::from(token));
            }
        }
        Self { accepted, tokens }
    }
}

#[pymethods]
impl PyVerifier {
    #[new]
    fn new() -> Result<Self> {
        let (cpu, first_round) = (shared_cpu()?, sampling::first_round());
        Ok(Self { host: Mutex::new(StackVerifier::new(&cpu, first_round)), gpus: Mutex::default(), first_round, cpu })
    }

    /// Verifies the first `lengths[i]` drafts of each request i, and draws one more token from the target.
    ///
    /// Args:
    ///     draft: The round's drafts.
    ///     lengths: How many of each request's drafts the target has read, [R].
    ///     target_logits: 1 + length rows for each request in turn, [rows, V]. Unused rows may follow.
    ///     params: The options that the drafts were drawn with.
    ///     positions: Where each request's first draft would stand, [R]. The coupled rule needs them, unless the
    ///         draft came from `Drafter.propose`.
    ///     out: An earlier result of the same shape, to be written again.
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
        let call = VerifyCall {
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
        let (accepted, tokens) = match call.logits.location {
            Location::Host => {
                let verdict = py.detach(|| call.on_cpu(&self.cpu, &mut self.host.lock()))?;
                let padded = PaddedVerdict::new(&verdict, requests, width);
                let tokens = library.export_into(py, padded.tokens, &[requests, width + 1], tokens)?;
                (library.export_into(py, padded.accepted, &[requests], accepted)?, tokens)
            }
            Location::Cuda(ordinal) => {
                let cuda = open_cuda(py, ordinal, Some(Dtype::F32))?;
                let GpuOutput { object: accepted, array: counts } =
                    library.on_gpu(py, &cuda, Kind::I64, &[requests], accepted)?;
                let GpuOutput { object: tokens, array: emitted } =
                    library.on_gpu(py, &cuda, Kind::I64, &[requests, width + 1], tokens)?;
                let fresh = || GpuState {
                    cuda: cuda.clone(),
                    verifier: ResidentVerifier::new(self.first_round),
                    staging: Staging::default(),
                };
                cuda.run(py, || {
                    let out = ResidentVerdict { accepted: counts.values(&cuda)?, tokens: emitted.values(&cuda)? };
                    call.on_gpu(self.gpus.lock().entry(ordinal).or_insert_with(fresh), out)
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
