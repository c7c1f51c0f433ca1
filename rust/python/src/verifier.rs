//! `dspark.Verifier` and `dspark.Verdict`.

use dspark_core::backend::cpu::Cpu;
use dspark_core::backend::{Check, Drafts};
use dspark_core::ensure;
use dspark_core::sampling::{Rule, Sampling, mix};
use dspark_core::verify::Verifier;
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::dlpack::{Array, Library, per_request};
use crate::draft::{Drawn, PyDraft, shown};
use crate::errors::Result;
use crate::models::shared_backend;
use crate::options::stage_sampling;

/// Judges drafts against the target's logits, so that what is emitted follows the target exactly.
#[pyclass(name = "Verifier", module = "dspark", frozen)]
pub struct PyVerifier {
    backend: Cpu,
    /// With the number of calls so far. Locked only while the GIL is released.
    state: Mutex<(Verifier<Cpu>, u64)>,
}

/// What verification decided.
#[pyclass(name = "Verdict", module = "dspark", frozen)]
pub struct PyVerdict {
    /// How many drafts each request accepted, [R]; −1 where its logits held NaN or allowed no token.
    #[pyo3(get)]
    accepted: Py<PyAny>,
    /// The accepted drafts, the target's own token, and then −1, [R, K + 1].
    #[pyo3(get)]
    tokens: Py<PyAny>,
}

#[pymethods]
impl PyVerifier {
    #[new]
    fn new() -> Result<Self> {
        let backend = shared_backend()?;
        Ok(Self { state: Mutex::new((Verifier::new(&backend), 0)), backend })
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
        let lengths = per_request("lengths", lengths, requests)?;
        let positions = positions.map(|positions| per_request("positions", positions, requests)).transpose()?;
        let logits = Array::new("target_logits", target_logits, &["rows", "V"])?;
        let vocab = logits.shape[1];
        ensure!(
            (1..=1 << 24).contains(&vocab),
            Invalid,
            "target_logits must have from 1 to 16777216 columns, got {vocab}"
        );
        let tokens: Vec<u32> = Array::new("draft.tokens", draft.tokens.bind(py), &["R", "K"])?.indices()?;
        let sampling = stage_sampling(py, params, requests)?;

        let (mut accepted, mut emitted) = (vec![-1i64; requests], vec![-1i64; requests * (width + 1)]);
        py.detach(|| {
            let drawn = draft.drawn.read();
            ensure!(
                drawn.draft.picks(&self.backend)?.iter().map(shown).eq(tokens.iter().copied()),
                Invalid,
                "draft.tokens was changed after it was drawn; wrap other tokens as Draft(tokens)"
            );
            let (verifier, calls) = &mut *self.state.lock();
            let (mut checks, mut row) = (Vec::new(), 0);
            for (request, (&length, &(sampling, seeded))) in lengths.iter().zip(&sampling).enumerate() {
                dspark_core::engine::check_tokens(
                    "draft.tokens",
                    &tokens[request * width..][..length.min(width)],
                    vocab,
                )?;
                let sampling = Sampling { round: mix(*calls, request as u64), ..sampling };
                let position = positions.as_ref().map(|positions| positions[request] as u32);
                checks.push(Check::new(align(sampling, seeded, position, &drawn, request)?, request, length, row));
                row += 1 + length;
            }
            let drafts =
                Drafts { probabilities: draft.probs.as_ref().map(Array::rows).transpose()?, ..drawn.draft.view() };
            let verdict = verifier.verify(&drafts, &checks, logits.rows()?)?;
            *calls += 1;
            for (request, row) in emitted.chunks_mut(width + 1).enumerate() {
                let outcome = verdict.outcome(request);
                if let Some(count) = outcome.accepted {
                    accepted[request] = count as i64;
                    row.iter_mut().zip(outcome.tokens).for_each(|(to, &token)| *to = i64::from(token));
                }
            }
            Result::Ok(())
        })?;
        let earlier = out.map(Bound::get);
        let tokens =
            library.export_into(py, emitted, &[requests, width + 1], earlier.map(|out| out.tokens.bind(py)))?.unbind();
        let accepted =
            library.export_into(py, accepted, &[requests], earlier.map(|out| out.accepted.bind(py)))?.unbind();
        Ok(out.cloned().map_or_else(|| Bound::new(py, PyVerdict { accepted, tokens }), Ok)?)
    }

    fn __repr__(&self) -> &'static str {
        "Verifier()"
    }
}

/// Gives a coupled request the position, and if unseeded the noise, that its drafts were drawn with.
fn align(sampling: Sampling, seeded: bool, position: Option<u32>, drawn: &Drawn, request: usize) -> Result<Sampling> {
    let own = drawn.sampling.get(request);
    if sampling.rule() != Rule::Coupled {
        ensure!(
            sampling.rule() == Rule::Greedy || own.is_none_or(|own| own.rule() != Rule::Coupled),
            Invalid,
            "drafts drawn under the coupled rule cannot be judged by rejection; pass the same params to both calls"
        );
        return Ok(sampling);
    }
    let position = position.or(own.filter(|_| drawn.knows_positions).map(|own| own.position));
    ensure!(
        position.is_some(),
        Invalid,
        "the coupled rule, which a seed selects, needs positions=: where each first draft would stand"
    );
    let key = own.filter(|_| !seeded).map_or(sampling.key, |own| own.key);
    Ok(Sampling { position: position.unwrap_or(0), key, ..sampling })
}

#[pymethods]
impl PyVerdict {
    fn __repr__(&self, py: Python) -> PyResult<String> {
        Ok(format!("Verdict(accepted={})", self.accepted.bind(py).call_method0("tolist")?))
    }
}
