//! `dspark.Draft`.

use dspark_core::backend::cpu::Cpu;
use dspark_core::backend::{Backend, NO_TOKEN, Pick};
use dspark_core::draft::Draft;
use dspark_core::ensure;
use dspark_core::sampling::Sampling;
use parking_lot::RwLock;
use pyo3::prelude::*;

use crate::dlpack::{Array, Library};
use crate::errors::Result;
use crate::models::shared_backend;

#[derive(Default)]
pub struct Drawn {
    pub draft: Draft<Cpu>,
    /// What each request was drawn with; empty for drafts made elsewhere.
    pub sampling: Vec<Sampling>,
    pub knows_positions: bool,
    /// The target's vocabulary.
    pub vocab: usize,
}

/// A block of drafts for each request, with the distribution that they were drawn from.
///
/// To verify drafts made elsewhere, pass their `tokens` [R, K] and, if they were sampled, their `probs`
/// [R, K, V], which is read in place at verification.
#[pyclass(name = "Draft", module = "dspark", frozen)]
pub struct PyDraft {
    /// The drafted token ids, [R, K].
    #[pyo3(get)]
    pub tokens: Py<PyAny>,
    /// The chance that each draft is accepted if those before it are, [R, K]; None without a confidence head.
    #[pyo3(get)]
    confidence: Option<Py<PyAny>>,
    pub probs: Option<Array>,
    /// Locked only while the GIL is released.
    pub drawn: RwLock<Drawn>,
    pub shape: [usize; 2],
    backend: Cpu,
    library: Library,
}

/// A draft that could not be drawn shows as token 0, so that the caller can feed it to a model.
pub fn shown(pick: &Pick) -> u32 {
    if pick.token == NO_TOKEN { 0 } else { pick.token }
}

impl PyDraft {
    /// The result of `work`, in a new draft or in `out`.
    pub fn produce<'py>(
        py: Python<'py>,
        (backend, library): (&Cpu, Library),
        (shape, has_confidence): ([usize; 2], bool),
        out: Option<&Bound<'py, Self>>,
        work: impl FnOnce(&mut Drawn) -> Result<()> + Send,
    ) -> Result<Bound<'py, Self>> {
        let result = match out {
            Some(out) => out.clone(),
            None => {
                let count = shape[0] * shape[1];
                let tokens = library.export(py, vec![0i64; count], &shape)?.unbind();
                let confidence = has_confidence
                    .then(|| library.export(py, vec![0f32; count], &shape))
                    .transpose()?
                    .map(Bound::unbind);
                Bound::new(
                    py,
                    Self {
                        tokens,
                        confidence,
                        probs: None,
                        drawn: RwLock::default(),
                        shape,
                        backend: backend.clone(),
                        library,
                    },
                )?
            }
        };
        let this = result.get();
        ensure!(
            this.shape == shape && this.confidence.is_some() == has_confidence && this.probs.is_none(),
            Invalid,
            "out must be an earlier result of this drafter with the same shape, {shape:?}"
        );
        let picks = py.detach(|| {
            let mut drawn = this.drawn.write();
            work(&mut drawn)?;
            Result::Ok(drawn.draft.picks(backend)?)
        })?;
        library.export_into(
            py,
            picks.iter().map(|pick| i64::from(shown(pick))).collect(),
            &shape,
            Some(this.tokens.bind(py)),
        )?;
        if let Some(confidence) = &this.confidence {
            library.export_into(
                py,
                picks.iter().map(|pick| pick.confidence).collect(),
                &shape,
                Some(confidence.bind(py)),
            )?;
        }
        Ok(result)
    }
}

#[pymethods]
impl PyDraft {
    #[new]
    #[pyo3(signature = (tokens, probs=None, confidence=None))]
    fn new(
        py: Python,
        tokens: &Bound<PyAny>,
        probs: Option<&Bound<PyAny>>,
        confidence: Option<&Bound<PyAny>>,
    ) -> Result<Self> {
        let (library, backend) = (Library::of(tokens)?, shared_backend()?);
        let tokens = Array::new("tokens", tokens, &["R", "K"])?;
        let (shape, ids) = ([tokens.shape[0], tokens.shape[1]], tokens.indices::<u32>()?);
        let why = "an entry for each of tokens";
        let probs = probs.map(|probs| Array::new("probs", probs, &["R", "K", "V"])?.expect(&shape, why)).transpose()?;
        if let Some(probs) = &probs {
            let rows = probs.rows()?;
            dspark_core::engine::check_tokens("tokens", &ids, rows.cols().max(usize::from(ids.is_empty())))?;
            for (row, &token) in ids.iter().enumerate() {
                let q = rows.at(row, token as usize);
                ensure!(
                    q.is_nan() || (0.0..=1.01).contains(&q),
                    Invalid,
                    "probs gives {q} for draft token {token}; pass the probabilities that it was drawn from, not logits"
                );
            }
        }
        let confidence = confidence.map(|confidence| {
            let values = Array::new("confidence", confidence, &["R", "K"])?.expect(&shape, why)?.floats()?;
            Result::Ok(library.export(py, values, &shape)?.unbind())
        });
        let draft = Draft::from_picks(&backend, &ids.iter().copied().map(Pick::certain).collect::<Vec<_>>(), shape)?;
        Ok(Self {
            tokens: library.export(py, ids.into_iter().map(i64::from).collect(), &shape)?.unbind(),
            confidence: confidence.transpose()?,
            drawn: RwLock::new(Drawn { draft, ..Drawn::default() }),
            probs,
            shape,
            backend,
            library,
        })
    }

    /// The backbone's output for every slot of the block, [R, B, d]; None for drafts made elsewhere.
    #[getter]
    fn hidden<'py>(&self, py: Python<'py>) -> Result<Option<Bound<'py, PyAny>>> {
        let (values, rows, width) = py.detach(|| {
            let hidden = &self.drawn.read().draft.hidden;
            Result::Ok((self.backend.download(hidden.data())?, hidden.rows(), hidden.cols()))
        })?;
        let shape = [self.shape[0], rows.checked_div(self.shape[0]).unwrap_or(0), width];
        Ok((width > 0).then(|| self.library.export(py, values, &shape)).transpose()?)
    }

    /// Logits over the target's vocabulary, [R, K, V], built on request: `softmax(logits / temperature)` is
    /// exactly the distribution of each draft. None for drafts made elsewhere.
    #[getter]
    fn logits<'py>(&self, py: Python<'py>) -> Result<Option<Bound<'py, PyAny>>> {
        let (values, vocab) = py.detach(|| {
            let drawn = self.drawn.read();
            Result::Ok((drawn.draft.dense_logits(&self.backend, drawn.vocab)?, drawn.vocab))
        })?;
        Ok((vocab > 0).then(|| self.library.export(py, values, &[self.shape[0], self.shape[1], vocab])).transpose()?)
    }

    fn __repr__(&self) -> String {
        let confidence = if self.confidence.is_some() { "True" } else { "False" };
        format!("Draft(requests={}, num_drafts={}, confidence={confidence})", self.shape[0], self.shape[1])
    }
}
