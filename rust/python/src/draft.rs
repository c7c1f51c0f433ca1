//! `dspark.Draft`.

use std::collections::BTreeSet;

use dspark_core::backend::DraftToken;
use dspark_core::backend::cpu::Cpu;
use dspark_core::backend::cuda::{Cuda, Kind, Values};
use dspark_core::backend::sampling::Rule;
use dspark_core::checkpoint::HeadConfig;
use dspark_core::draft::{Draft, StackDraft, visible_token};
use dspark_core::ensure;
use dspark_core::survival::check_confidence;
use dspark_core::verify::check_probabilities;
use parking_lot::RwLock;
use pyo3::prelude::*;
use pyo3::types::PyList;

use crate::batch::Batch;
use crate::device::{Location, PerBackend, PyBackend, with_backend};
use crate::dlpack::Array;
use crate::draws::{Stage, Stamp};
use crate::errors::{Result, invalid};
use crate::outputs::{GpuOutput, Library};

/// A draft that one of our drafters drew.
pub struct Drawn<B: PyBackend> {
    pub backend: B,
    pub block: StackDraft<B>,
    sizes: DraftSizes,
    pub stamp: Option<Stamp>,
}

/// The sizes of a draft's tensors.
#[derive(Clone, Copy, Default)]
pub struct DraftSizes {
    pub vocab: usize,
    pub num_drafts: usize,
    /// The rows and the width of a block's hidden states, if there are any.
    pub hidden: Option<[usize; 2]>,
    pub has_confidence: bool,
}

impl DraftSizes {
    /// Returns the sizes of what a head draws, from a backbone of that width.
    pub fn of(head: &HeadConfig, hidden: usize) -> Self {
        let (hidden, has_confidence) = (Some([head.block_size, hidden]), head.confidence.is_some());
        Self { vocab: head.vocab, num_drafts: head.num_drafts(), hidden, has_confidence }
    }
}

/// It is locked only while the GIL is released.
pub type Contents = PerBackend<RwLock<Drawn<Cpu>>, RwLock<Drawn<Cuda>>>;

/// A block of drafts for each request, with the distributions that they were drawn from.
///
/// `Drafter.propose` returns one. Construct one yourself to plan and verify drafts that were made elsewhere.
///
/// Args:
///     tokens: The drafted token ids, [R, K].
///     probs: The distributions that they were sampled from, [R, K, V], which are read in place at verification.
///         Leave them out if the tokens were not sampled.
///     confidence: The chance that each draft is accepted if those before it are, [R, K]. A draft's confidence
///         must be fixed before that draft is drawn.
///
/// Example:
///     ```python
///     draft = dspark.Draft([[11, 12, 13]], confidence=[[0.9, 0.8, 0.5]])
///     ```
#[pyclass(name = "Draft", module = "dspark", frozen)]
pub struct PyDraft {
    /// The drafted token ids, [R, K].
    #[pyo3(get)]
    pub tokens: Py<PyAny>,
    /// The chance that each draft is accepted if those before it are, [R, K], or None if unknown.
    #[pyo3(get)]
    pub confidence: Option<Py<PyAny>>,
    pub probs: Option<Array>,
    /// This is `None` for drafts made elsewhere.
    pub contents: Option<Contents>,
    pub shape: [usize; 2],
    pub library: Library,
}

/// A call that makes drafts. It writes them into `out`, or into a new `Draft`.
pub struct DraftCall<'a, 'py> {
    pub py: Python<'py>,
    pub stage: Stage,
    pub sizes: DraftSizes,
    pub library: Library,
    pub requests: usize,
    pub batch: &'a Batch,
    pub knows_positions: bool,
    pub out: Option<&'a Bound<'py, PyDraft>>,
}

impl<'py> DraftCall<'_, 'py> {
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
        let (this, record) = (result.get(), self.recorder());
        let Some(PerBackend::Cpu(drawn)) = &this.contents else { return Err(self.misfit()) };
        let drafts = py.detach(|| {
            let mut drawn = drawn.write();
            work(&mut drawn.block.draft)?;
            record(&mut drawn);
            Result::Ok(drawn.block.draft.download_tokens(cpu)?)
        })?;
        let tokens = drafts.iter().map(|draft| i64::from(visible_token(draft))).collect();
        library.export_into(py, tokens, &this.shape, Some(this.tokens.bind(py)))?;
        if let Some(confidence) = &this.confidence {
            let values = drafts.iter().map(|draft| draft.confidence).collect();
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
        let empty = |kind, shape: &[usize]| Ok(library.on_gpu(py, cuda, kind, shape, None)?.object);
        let result = self.result(|| PerBackend::Cuda(RwLock::new(self.empty(cuda))), empty)?;
        let (this, record) = (result.get(), self.recorder());
        let Some(PerBackend::Cuda(drawn)) = &this.contents else { return Err(self.misfit()) };
        let open = |kind, tensor: &Py<PyAny>| library.on_gpu(py, cuda, kind, &this.shape, Some(tensor.bind(py)));
        let tokens = open(Kind::I64, &this.tokens)?.array;
        let confidence =
            this.confidence.as_ref().map(|confidence| Result::Ok(open(Kind::F32, confidence)?.array)).transpose()?;
        cuda.run(py, || {
            let mut drawn = drawn.write();
            work(&mut drawn.block.draft)?;
            record(&mut drawn);
            let confidence = confidence.as_ref().map_or(Ok(Values::default()), |array| array.values(cuda))?;
            Ok(cuda.show_drafts(&drawn.block.draft.view(), tokens.values(cuda)?, confidence)?)
        })?;
        Ok(result)
    }

    fn shape(&self) -> [usize; 2] {
        [self.requests, self.sizes.num_drafts]
    }

    fn misfit(&self) -> crate::errors::AnyError {
        invalid(format!("out must be an earlier result of this drafter with the same shape, {:?}", self.shape()))
    }

    fn empty<B: PyBackend>(&self, backend: &B) -> Drawn<B> {
        Drawn { backend: backend.clone(), block: StackDraft::default(), sizes: DraftSizes::default(), stamp: None }
    }

    /// Returns a function that records what the host knows of a draft, once it has been drawn.
    fn recorder<B: PyBackend>(&self) -> impl FnOnce(&mut Drawn<B>) + Send + use<B> {
        let (sizes, knows_positions, rules) = (self.sizes, self.knows_positions, self.batch.known_rules());
        let stamp = Stamp::new(self.stage);
        move |drawn| {
            drawn.stamp = Some(stamp);
            drawn.block.knows_positions = knows_positions;
            drawn.block.rules = rules;
            drawn.sizes = sizes;
        }
    }

    /// Returns `out` if it fits, or a new draft if there is no `out`.
    fn result(
        &self,
        contents: impl FnOnce() -> Contents,
        tensor: impl Fn(Kind, &[usize]) -> Result<Bound<'py, PyAny>>,
    ) -> Result<Bound<'py, PyDraft>> {
        let (shape, has_confidence) = (self.shape(), self.sizes.has_confidence);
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
        if let Ok(blocks) = tokens.cast::<PyList>() {
            let lengths: BTreeSet<_> = blocks.iter().filter_map(|block| block.len().ok()).collect();
            ensure!(
                lengths.len() <= 1,
                Invalid,
                "the blocks of tokens differ in length; pad the shorter ones with any token, at a confidence of 0"
            );
        }
        let (library, array) = (Library::of(tokens)?, Array::anywhere("tokens", tokens, &["R", "K"])?);
        array.check_integers()?;
        let (shape, why) = ([array.shape[0], array.shape[1]], "an entry for each of tokens");
        let probs =
            probs.map(|probs| Array::anywhere("probs", probs, &["R", "K", "V"])?.expect(&shape, why)).transpose()?;
        // What is on a GPU stays the caller's tensor, so that a graph's replay sees what it holds then.
        let mut tokens = tokens.clone();
        if array.location == Location::Host {
            let ids = array.indices::<u32>()?;
            probs
                .iter()
                .filter(|probs| probs.location == Location::Host)
                .try_for_each(|probs| Result::Ok(check_probabilities(probs.rows()?, &ids)?))?;
            tokens = library.export(py, ids.into_iter().map(i64::from).collect(), &shape)?;
        }
        let confidence = confidence.map(|confidence| {
            let array = Array::anywhere("confidence", confidence, &["R", "K"])?.expect(&shape, why)?;
            Result::Ok(match array.location {
                Location::Host => library.export(py, array.floats()?, &shape)?.unbind(),
                Location::Cuda(_) => confidence.clone().unbind(),
            })
        });
        Ok(Self { tokens: tokens.unbind(), confidence: confidence.transpose()?, probs, contents: None, shape, library })
    }

    /// Draws a block for each request, depth by depth, from logits that you compute.
    ///
    /// This is the way to draw for a head or an autoregressive drafter of your own. It applies each request's
    /// temperature and filters, shares the target's noise under a seed, and records what the verifier needs. It works
    /// on the host, and copies there what is on any other device.
    ///
    /// Args:
    ///     step: It is called as `step(depth, previous)`, where `previous` holds each request's last token, [R], and
    ///         is a tensor like `anchors`. It returns the next token's logits, [R, V], or a pair of those and a
    ///         confidence, [R]. By default confidence is estimated from the probability of the likeliest token.
    ///     anchors: Each request's last token, [R].
    ///     params: A `SamplingParams`, one for each request, or a `SamplingBatch`.
    ///     num_drafts: K, the number of drafts in a block.
    ///     positions: Where each request's first draft would stand, [R]. The coupled rule needs them, unless `params`
    ///         is what the engine passed to your drafter.
    #[staticmethod]
    #[pyo3(signature = (step, anchors, params, num_drafts, *, positions=None))]
    fn sample<'py>(
        step: &Bound<'py, PyAny>,
        anchors: &Bound<'py, PyAny>,
        params: Option<&Bound<'py, PyAny>>,
        num_drafts: i64,
        positions: Option<&Bound<'py, PyAny>>,
    ) -> Result<Bound<'py, Self>> {
        crate::sampling::sample(step, anchors, params, num_drafts, positions)
    }

    /// The backbone's output at every depth of the block, [R, B, d], or None if no `SequentialHead` read it.
    #[getter]
    fn hidden<'py>(&self, py: Python<'py>) -> Result<Option<Bound<'py, PyAny>>> {
        let shape = |sizes: DraftSizes| {
            let [rows, width] = sizes.hidden.unwrap_or_default();
            [self.shape[0], rows, width]
        };
        Ok(Some(match &self.contents {
            None => return Ok(None),
            Some(PerBackend::Cpu(drawn)) => {
                let (values, sizes) = py.detach(|| {
                    let drawn = drawn.read();
                    (drawn.block.draft.hidden.data().clone(), drawn.sizes)
                });
                if sizes.hidden.is_none() {
                    return Ok(None);
                }
                self.library.export(py, values, &shape(sizes))?
            }
            Some(PerBackend::Cuda(drawn)) => self.fill(
                py,
                drawn,
                |drawn| shape(drawn.sizes),
                |drawn, out| drawn.backend.show_rows(drawn.block.draft.hidden.view(), out),
            )?,
        }))
    }

    /// Logits over the target's vocabulary, [R, K, V], or None for drafts made elsewhere.
    ///
    /// They are built on request. `softmax(logits / temperature)` is exactly the distribution of each draft.
    #[getter]
    fn logits<'py>(&self, py: Python<'py>) -> Result<Option<Bound<'py, PyAny>>> {
        let shape = |vocab| [self.shape[0], self.shape[1], vocab];
        Ok(Some(match &self.contents {
            None => return Ok(None),
            Some(PerBackend::Cpu(drawn)) => {
                let (values, vocab) = py.detach(|| {
                    let drawn = drawn.read();
                    Result::Ok((drawn.block.draft.dense_logits(&drawn.backend, drawn.sizes.vocab)?, drawn.sizes.vocab))
                })?;
                self.library.export(py, values, &shape(vocab))?
            }
            Some(PerBackend::Cuda(drawn)) => self.fill(
                py,
                drawn,
                |drawn| shape(drawn.sizes.vocab),
                |drawn, out| {
                    drawn.backend.show_logits(
                        &drawn.block.draft.view(),
                        &drawn.block.draft.sampling,
                        drawn.sizes.vocab,
                        out,
                    )
                },
            )?,
        }))
    }

    fn __repr__(&self) -> String {
        let confidence = if self.confidence.is_some() { "True" } else { "False" };
        format!("Draft(requests={}, num_drafts={}, confidence={confidence})", self.shape[0], self.shape[1])
    }
}

impl PyDraft {
    /// Copies to the host what a planner reads of each draft, [requests, width], for requests under these rules.
    pub fn for_planning(&self, py: Python, rules: &[Rule]) -> Result<Vec<DraftToken>> {
        if let Some(contents) = &self.contents {
            return with_backend!(contents, |drawn| {
                let backend = py.detach(|| drawn.read().backend.clone());
                backend.run(py, || {
                    let block = &drawn.read().block;
                    block.check_planned_as(rules)?;
                    Ok(block.draft.download_tokens(&backend)?)
                })
            });
        }
        // A planner never looks at which token was drafted, so those need no copy.
        let unrated = DraftToken::certain(0);
        let Some(confidence) = &self.confidence else { return Ok(vec![unrated; self.shape[0] * self.shape[1]]) };
        let confidence = Array::anywhere("draft.confidence", confidence.bind(py), &["R", "K"])?;
        let confidence = confidence.expect(&self.shape, "it was resized")?.into_host(py)?.floats()?;
        check_confidence(&confidence)?;
        Ok(confidence.into_iter().map(|confidence| DraftToken { confidence, ..unrated }).collect())
    }

    /// Makes a new f32 tensor on the draft's GPU, and has `write` fill it.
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
        let GpuOutput { object: result, array } = self.library.on_gpu(py, &cuda, Kind::F32, &shape, None)?;
        cuda.run(py, || {
            let drawn = drawn.read();
            ensure!(shape_of(&drawn) == shape, Invalid, "another thread is drafting into this draft; give it its own");
            Ok(write(&drawn, array.values(&cuda)?)?)
        })?;
        Ok(result)
    }
}
