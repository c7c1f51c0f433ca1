//! `dspark.Draft`.

use dspark_core::backend::cpu::Cpu;
use dspark_core::backend::cuda::{Cuda, Kind, Values};
use dspark_core::backend::sampling::Rule;
use dspark_core::backend::{DraftToken, NO_TOKEN};
use dspark_core::checkpoint::DrafterConfig;
use dspark_core::draft::Draft;
use dspark_core::ensure;
use parking_lot::RwLock;
use pyo3::prelude::*;

use crate::batch::Batch;
use crate::device::{Location, PerBackend, PyBackend};
use crate::dlpack::Array;
use crate::errors::{Result, invalid};
use crate::outputs::Library;

/// A draft of our own.
pub struct Drawn<B: PyBackend> {
    pub backend: B,
    pub draft: Draft<B>,
    pub knows_positions: bool,
    /// Whether each request was drawn under the coupled rule; empty if only the device knows.
    pub coupled: Vec<bool>,
    /// The target's vocabulary, and the slots in a block with the width of each.
    vocab: usize,
    hidden: [usize; 2],
}

/// Locked only while the GIL is released.
pub type Contents = PerBackend<RwLock<Drawn<Cpu>>, RwLock<Drawn<Cuda>>>;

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
    /// `None` for drafts made elsewhere.
    pub contents: Option<Contents>,
    pub shape: [usize; 2],
    library: Library,
}

/// A draft that could not be drawn shows as token 0, so that the caller can feed it to a model.
pub fn shown(pick: &DraftToken) -> u32 {
    if pick.token == NO_TOKEN { 0 } else { pick.token }
}

/// A call that makes drafts.
pub struct Order<'a, 'py> {
    pub py: Python<'py>,
    pub config: &'a DrafterConfig,
    pub library: Library,
    pub requests: usize,
    pub batch: &'a Batch,
    pub knows_positions: bool,
    pub out: Option<&'a Bound<'py, PyDraft>>,
}

impl<'py> Order<'_, 'py> {
    pub fn on_cpu(
        self,
        cpu: &Cpu,
        work: impl FnOnce(&mut Draft<Cpu>) -> Result<()> + Send,
    ) -> Result<Bound<'py, PyDraft>> {
        let Self { py, library, .. } = self;
        let zeros = |kind, shape: &[usize]| match kind {
            Kind::I64 => Ok(library.export(py, vec![0i64; shape[0] * shape[1]], shape)?),
            _ => Ok(library.export(py, vec![0f32; shape[0] * shape[1]], shape)?),
        };
        let result = self.result(|| PerBackend::Cpu(RwLock::new(self.empty(cpu))), zeros)?;
        let (this, note) = (result.get(), self.note());
        let Some(PerBackend::Cpu(drawn)) = &this.contents else { return Err(self.misfit()) };
        let picks = py.detach(|| {
            let mut drawn = drawn.write();
            work(&mut drawn.draft)?;
            note(&mut drawn);
            Result::Ok(drawn.draft.picks(cpu)?)
        })?;
        let tokens = picks.iter().map(|pick| i64::from(shown(pick))).collect();
        library.export_into(py, tokens, &this.shape, Some(this.tokens.bind(py)))?;
        if let Some(confidence) = &this.confidence {
            let values = picks.iter().map(|pick| pick.confidence).collect();
            library.export_into(py, values, &this.shape, Some(confidence.bind(py)))?;
        }
        Ok(result)
    }

    pub fn on_gpu(
        self,
        cuda: &Cuda,
        work: impl FnOnce(&mut Draft<Cuda>) -> Result<()> + Send,
    ) -> Result<Bound<'py, PyDraft>> {
        let Self { py, library, .. } = self;
        let empty = |kind, shape: &[usize]| Ok(library.on_gpu(py, cuda, (kind, shape), None)?.0);
        let result = self.result(|| PerBackend::Cuda(RwLock::new(self.empty(cuda))), empty)?;
        let (this, note) = (result.get(), self.note());
        let Some(PerBackend::Cuda(drawn)) = &this.contents else { return Err(self.misfit()) };
        let open = |kind, tensor: &Py<PyAny>| library.on_gpu(py, cuda, (kind, &this.shape), Some(tensor.bind(py)));
        let tokens = open(Kind::I64, &this.tokens)?.1;
        let confidence =
            this.confidence.as_ref().map(|confidence| Result::Ok(open(Kind::F32, confidence)?.1)).transpose()?;
        cuda.run(py, || {
            let mut drawn = drawn.write();
            work(&mut drawn.draft)?;
            note(&mut drawn);
            let confidence = confidence.as_ref().map_or(Ok(Values::default()), |array| array.values(cuda))?;
            Ok(cuda.show_drafts(&drawn.draft.view(), tokens.values(cuda)?, confidence)?)
        })?;
        Ok(result)
    }

    fn shape(&self) -> [usize; 2] {
        [self.requests, self.config.num_drafts()]
    }

    fn misfit(&self) -> crate::errors::Failure {
        invalid(format!("out must be an earlier result of this drafter with the same shape, {:?}", self.shape()))
    }

    fn empty<B: PyBackend>(&self, backend: &B) -> Drawn<B> {
        let (backend, draft) = (backend.clone(), Draft::default());
        Drawn { backend, draft, knows_positions: false, coupled: Vec::new(), vocab: 0, hidden: [0; 2] }
    }

    /// Records, in a draft that has been drawn, what the host knows of it.
    fn note<B: PyBackend>(&self) -> impl FnOnce(&mut Drawn<B>) + Send + use<B> {
        let known = self.batch.known().unwrap_or_default();
        let coupled = known.iter().map(|(sampling, _)| sampling.rule() == Rule::Coupled).collect();
        let facts = (
            self.knows_positions,
            coupled,
            self.config.shape.vocab,
            [self.config.block_size, self.config.shape.hidden],
        );
        move |drawn| (drawn.knows_positions, drawn.coupled, drawn.vocab, drawn.hidden) = facts
    }

    /// `out` if it fits, or else a new draft.
    fn result(
        &self,
        contents: impl FnOnce() -> Contents,
        tensor: impl Fn(Kind, &[usize]) -> Result<Bound<'py, PyAny>>,
    ) -> Result<Bound<'py, PyDraft>> {
        let (shape, has_confidence) = (self.shape(), self.config.confidence.is_some());
        if let Some(out) = self.out {
            let fits = out.get().shape == shape && out.get().confidence.is_some() == has_confidence;
            return if fits { Ok(out.clone()) } else { Err(self.misfit()) };
        }
        let tokens = tensor(Kind::I64, &shape)?.unbind();
        let confidence = has_confidence.then(|| tensor(Kind::F32, &shape)).transpose()?.map(Bound::unbind);
        let draft =
            PyDraft { tokens, confidence, probs: None, contents: Some(contents()), shape, library: self.library };
        Ok(Bound::new(self.py, draft)?)
    }
}

/// Fails if `probs` gives a draft something that is no probability, as logits would.
fn check_probs(probs: &Array, tokens: &[u32]) -> Result<()> {
    let rows = probs.rows()?;
    dspark_core::model::check_tokens("tokens", tokens, rows.cols().max(usize::from(tokens.is_empty())))?;
    for (row, &token) in tokens.iter().enumerate() {
        let q = rows.at(row, token as usize);
        ensure!(
            q.is_nan() || (0.0..=1.01).contains(&q),
            Invalid,
            "probs gives {q} for draft token {token}; pass the probabilities that it was drawn from, not logits"
        );
    }
    Ok(())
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
        let (library, array) = (Library::of(tokens)?, Array::anywhere("tokens", tokens, &["R", "K"])?);
        array.check_integers()?;
        let (shape, why) = ([array.shape[0], array.shape[1]], "an entry for each of tokens");
        let probs =
            probs.map(|probs| Array::anywhere("probs", probs, &["R", "K", "V"])?.expect(&shape, why)).transpose()?;
        // What is on a GPU stays the caller's tensor, so that a graph's replay sees what it holds then.
        let mut tokens = tokens.clone();
        if array.place == Location::Host {
            let ids = array.indices::<u32>()?;
            probs
                .iter()
                .filter(|probs| probs.place == Location::Host)
                .try_for_each(|probs| check_probs(probs, &ids))?;
            tokens = library.export(py, ids.into_iter().map(i64::from).collect(), &shape)?;
        }
        let confidence = confidence.map(|confidence| {
            let array = Array::anywhere("confidence", confidence, &["R", "K"])?.expect(&shape, why)?;
            Result::Ok(match array.place {
                Location::Host => library.export(py, array.floats()?, &shape)?.unbind(),
                Location::Cuda(_) => confidence.clone().unbind(),
            })
        });
        Ok(Self { tokens: tokens.unbind(), confidence: confidence.transpose()?, probs, contents: None, shape, library })
    }

    /// The backbone's output for every slot of the block, [R, B, d]; None for drafts made elsewhere.
    #[getter]
    fn hidden<'py>(&self, py: Python<'py>) -> Result<Option<Bound<'py, PyAny>>> {
        let shape = |[slots, width]: [usize; 2]| [self.shape[0], slots, width];
        Ok(Some(match &self.contents {
            None => return Ok(None),
            Some(PerBackend::Cpu(drawn)) => {
                let (values, sizes) = py.detach(|| {
                    let drawn = drawn.read();
                    (drawn.draft.hidden.data().clone(), drawn.hidden)
                });
                self.library.export(py, values, &shape(sizes))?
            }
            Some(PerBackend::Cuda(drawn)) => self.fill(
                py,
                drawn,
                |drawn| shape(drawn.hidden),
                |drawn, out| drawn.backend.show_rows(drawn.draft.hidden.view(), out),
            )?,
        }))
    }

    /// Logits over the target's vocabulary, [R, K, V], built on request: `softmax(logits / temperature)` is
    /// exactly the distribution of each draft. None for drafts made elsewhere.
    #[getter]
    fn logits<'py>(&self, py: Python<'py>) -> Result<Option<Bound<'py, PyAny>>> {
        let shape = |vocab| [self.shape[0], self.shape[1], vocab];
        Ok(Some(match &self.contents {
            None => return Ok(None),
            Some(PerBackend::Cpu(drawn)) => {
                let (values, vocab) = py.detach(|| {
                    let drawn = drawn.read();
                    Result::Ok((drawn.draft.dense_logits(&drawn.backend, drawn.vocab)?, drawn.vocab))
                })?;
                self.library.export(py, values, &shape(vocab))?
            }
            Some(PerBackend::Cuda(drawn)) => self.fill(
                py,
                drawn,
                |drawn| shape(drawn.vocab),
                |drawn, out| drawn.backend.show_logits(&drawn.draft.view(), &drawn.draft.sampling, drawn.vocab, out),
            )?,
        }))
    }

    fn __repr__(&self) -> String {
        let confidence = if self.confidence.is_some() { "True" } else { "False" };
        format!("Draft(requests={}, num_drafts={}, confidence={confidence})", self.shape[0], self.shape[1])
    }
}

impl PyDraft {
    /// A new f32 tensor on the draft's GPU.
    fn fill<'py>(
        &self,
        py: Python<'py>,
        drawn: &RwLock<Drawn<Cuda>>,
        shape_of: impl Fn(&Drawn<Cuda>) -> [usize; 3] + Sync,
        write: impl FnOnce(&Drawn<Cuda>, Values) -> dspark_core::Result<()> + Send,
    ) -> Result<Bound<'py, PyAny>> {
        let (cuda, shape) = py.detach(|| {
            let drawn = drawn.read();
            (drawn.backend.clone(), shape_of(&drawn))
        });
        let (result, array) = self.library.on_gpu(py, &cuda, (Kind::F32, &shape), None)?;
        cuda.run(py, || {
            let drawn = drawn.read();
            ensure!(shape_of(&drawn) == shape, Invalid, "another thread is drafting into this draft; give it its own");
            Ok(write(&drawn, array.values(&cuda)?)?)
        })?;
        Ok(result)
    }
}
