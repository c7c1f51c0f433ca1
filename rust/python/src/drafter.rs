//! `dspark.Drafter`.

use std::sync::atomic::{AtomicBool, Ordering};

use dspark_core::backend::cpu::Cpu;
use dspark_core::backend::cuda::{Appends, Cuda};
use dspark_core::draft::{Append, ResidentDrafter, SlotDrafter, check_slots};
use dspark_core::ensure;
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::batch::{Batch, Staging, check_known_tokens};
use crate::calibration::PyCalibration;
use crate::device::{Device, Location, PerBackend, PyBackend};
use crate::dlpack::Array;
use crate::draft::{DraftCall, DraftSizes, PyDraft};
use crate::draws::Stage;
use crate::errors::Result;
use crate::head::PySequentialHead;
use crate::hooks::hooks;
use crate::models::PyNetwork;
use crate::outputs::Library;

/// Each lock is taken only while the GIL is released.
#[allow(clippy::large_enum_variant)]
enum State {
    Cpu { cpu: Cpu, drafter: Mutex<SlotDrafter<Cpu>> },
    Cuda { cuda: Cuda, drafter: Mutex<ResidentDrafter>, staging: Mutex<Staging> },
}

/// A trained drafter, for a serving stack that runs its own target.
///
/// It keeps each request's context in a slot, which is an integer below `max_requests` that you choose. Make one
/// with `Drafter.load`.
///
/// Example:
///     ```python
///     drafter = dspark.Drafter.load("auto", target=model)
///     drafter.extend([0], features, [len(prompt)], tokens=prompt)
///     draft = drafter.propose([0], [first_token], params)
///     drafter.release([0])
///     ```
#[pyclass(name = "Drafter", module = "dspark", frozen)]
pub struct PyDrafter {
    #[pyo3(get, name = "_network")]
    network: Py<PyNetwork>,
    state: State,
    max_requests: usize,
    /// Whether the last features were a torch tensor.
    has_torch: AtomicBool,
    /// The Markov, copy and confidence heads alone, for a stack that runs the backbone itself.
    #[pyo3(get)]
    head: Py<PySequentialHead>,
}

impl PyDrafter {
    fn slots(&self, slots: &Bound<PyAny>) -> Result<Array> {
        let slots = Array::anywhere("slots", slots, &["R"])?;
        if slots.location == Location::Host {
            check_slots(slots.sizes()?.into_iter(), self.max_requests)?;
        }
        Ok(slots)
    }
}

/// Returns each request's rows of features.
fn spans(counts: &Array, starts: Option<&Array>, rows: usize) -> Result<Vec<std::ops::Range<usize>>> {
    let (starts, mut end) = (starts.map(Array::sizes).transpose()?, 0);
    let spans = counts.sizes()?.into_iter().enumerate().map(|(request, count)| {
        let start = starts.as_ref().map_or(end, |starts| starts[request]);
        end = start + count;
        ensure!(end <= rows, Invalid, "request {request} asks for rows {start}..{end}, but features has {rows}");
        Ok(start..end)
    });
    spans.collect()
}

#[pymethods]
impl PyDrafter {
    /// Loads a drafter.
    ///
    /// Args:
    ///     path: A folder, a Hugging Face id, or "auto" for the bundled drafter.
    ///     target: A folder, a Hugging Face id or a loaded model. It lends any tensors that the checkpoint leaves
    ///         out, and says which token ids exist.
    ///     device: "cpu", "cuda" or "cuda:N".
    ///     dtype: "float32", "bfloat16" or "auto".
    ///     max_requests: The number of slots.
    ///     kv_cache_bytes: The most memory that its KV cache may take. On a GPU all of it is allocated now, and
    ///         the default is a tenth of the free memory.
    ///     without: Parts to switch off, to see what they add: "copying", "sequential", or both.
    #[staticmethod]
    #[pyo3(signature = (path, *, target=None, device=None, dtype="float32", max_requests=256, kv_cache_bytes=None, without=None))]
    #[pyo3(
        text_signature = "(path, *, target=None, device='cpu', dtype='float32', max_requests=256, kv_cache_bytes=None, without=None)"
    )]
    fn load(
        path: &Bound<PyAny>,
        target: Option<&Bound<PyAny>>,
        device: Option<&Bound<PyAny>>,
        dtype: &str,
        max_requests: i64,
        kv_cache_bytes: Option<i64>,
        without: Option<&Bound<PyAny>>,
    ) -> Result<Self> {
        ensure!(max_requests > 0, Invalid, "max_requests must be at least 1, got {max_requests}");
        ensure!(kv_cache_bytes.is_none_or(|bytes| bytes > 0), Invalid, "kv_cache_bytes must be positive, or None");
        let (py, max_requests, bytes) = (path.py(), max_requests as usize, kv_cache_bytes.map(|bytes| bytes as usize));
        let loaded = hooks()?.load_network.bind(py).call1((path, target, device, dtype, without))?;
        let (network, device): (Py<PyNetwork>, Py<Device>) = loaded.extract()?;
        let (weights, device) = (network.get(), device.get());
        let state = match &device.backend {
            PerBackend::Cpu(cpu) => {
                let drafter = SlotDrafter::new(cpu, weights.get(cpu)?, device.kv_dtype, max_requests, bytes)?;
                State::Cpu { cpu: cpu.clone(), drafter: Mutex::new(drafter) }
            }
            PerBackend::Cuda(cuda) => {
                let drafter =
                    cuda.run(py, || Ok(ResidentDrafter::new(cuda, weights.get(cuda)?, max_requests, bytes)?))?;
                State::Cuda { cuda: cuda.clone(), drafter: Mutex::new(drafter), staging: Mutex::default() }
            }
        };
        let head = match &device.backend {
            PerBackend::Cpu(cpu) => PySequentialHead::on_cpu(cpu, weights.get(cpu)?.head.clone()),
            PerBackend::Cuda(cuda) => PySequentialHead::on_gpu(cuda, weights.get(cuda)?.head.clone()),
        };
        let head = Py::new(py, head)?;
        Ok(Self { network, state, max_requests, has_torch: AtomicBool::new(false), head })
    }

    /// The m layers of the target that it reads. Id i is entry i + 1 of transformers' `hidden_states`.
    #[getter]
    fn layer_ids(&self) -> Vec<i32> {
        self.network.get().config.layer_ids.clone()
    }

    /// K, the number of drafts in a block.
    #[getter]
    fn num_drafts(&self) -> usize {
        self.network.get().config.num_drafts()
    }

    /// The calibration that is stored with the drafter, or the identity if there is none.
    #[getter]
    fn calibration(&self) -> PyCalibration {
        PyCalibration(self.network.get().calibration.clone())
    }

    /// Adds rows that the target has kept to the contexts in `slots`.
    ///
    /// Call it with the prompt, and then after every round, whether or not that round drafted.
    ///
    /// Args:
    ///     slots: Each request's slot, [R].
    ///     features: The target's hidden states at `layer_ids`, side by side, [rows, m·d].
    ///     counts: How many rows belong to each request, [R].
    ///     starts: Each request's first row, [R]. By default the requests' rows follow one another.
    ///     positions: Where each request's first row stands in its text, [R]. By default it follows the context.
    ///         A lower position rewinds the context, and a higher one leaves a gap that is not attended.
    ///     tokens: The token id of each row, [rows]. Passing them lets the drafter copy from the context.
    #[pyo3(signature = (slots, features, counts, *, starts=None, positions=None, tokens=None))]
    fn extend(
        &self,
        slots: &Bound<PyAny>,
        features: &Bound<PyAny>,
        counts: &Bound<PyAny>,
        starts: Option<&Bound<PyAny>>,
        positions: Option<&Bound<PyAny>>,
        tokens: Option<&Bound<PyAny>>,
    ) -> Result<()> {
        let (py, library, slots) = (features.py(), Library::of(features)?, self.slots(slots)?);
        let features = Array::anywhere("features", features, &["rows", "m·d"])?;
        let (requests, rows) = (slots.shape[0], features.shape[0]);
        let counts = Array::per_request("counts", counts, requests)?;
        let (starts, positions) =
            (Array::optional("starts", starts, requests)?, Array::optional("positions", positions, requests)?);
        let tokens = tokens.map(|tokens| {
            Array::anywhere("tokens", tokens, &["rows"])?.expect(&[rows], "one for each row of features")
        });
        let tokens = tokens.transpose()?;
        match &self.state {
            State::Cpu { drafter, .. } => py.detach(|| {
                let (slots, positions) = (slots.sizes()?, positions.as_ref().map(Array::sizes).transpose()?);
                let tokens: Option<Vec<u32>> = tokens.as_ref().map(Array::indices).transpose()?;
                let appends =
                    spans(&counts, starts.as_ref(), rows)?.into_iter().enumerate().map(|(request, rows)| Append {
                        slot: slots[request],
                        position: positions.as_ref().map(|positions| positions[request]),
                        tokens: tokens.as_ref().map(|tokens| &tokens[rows.clone()]),
                        rows,
                    });
                Result::Ok(drafter.lock().extend(features.rows()?, &appends.collect::<Vec<_>>())?)
            }),
            State::Cuda { cuda, drafter, staging } => cuda.run(py, || {
                let is_known =
                    [Some(&counts), starts.as_ref()].iter().flatten().all(|array| array.location == Location::Host);
                let total = is_known.then(|| spans(&counts, starts.as_ref(), rows)).transpose()?;
                let total = total.map(|spans| spans.iter().map(ExactSizeIterator::len).sum());
                tokens
                    .iter()
                    .try_for_each(|tokens| check_known_tokens(tokens, self.network.get().config.spec.vocab))?;
                let (mut drafter, mut staging) = (drafter.lock(), staging.lock());
                let inputs = [Some(&slots), Some(&counts), starts.as_ref(), positions.as_ref(), tokens.as_ref()];
                let [slots, counts, starts, positions, tokens] = staging.integers(cuda, inputs)?;
                Ok(drafter.extend(
                    features.rows_on(cuda)?,
                    &Appends { requests, slots, counts, starts, positions, tokens, total },
                )?)
            }),
        }?;
        self.has_torch.store(library == Library::Torch, Ordering::Relaxed);
        Ok(())
    }

    /// Drafts a block for each request. It changes no context.
    ///
    /// Args:
    ///     slots: Each request's slot, [R].
    ///     anchors: Each request's last token, which the target has chosen but not yet read, [R].
    ///     params: A `SamplingParams`, one for each request, or a `SamplingBatch`.
    ///     out: An earlier result of the same shape, to be written again.
    #[pyo3(signature = (slots, anchors, params=None, *, out=None))]
    fn propose<'py>(
        &self,
        slots: &Bound<'py, PyAny>,
        anchors: &Bound<PyAny>,
        params: Option<&Bound<PyAny>>,
        out: Option<&Bound<'py, PyDraft>>,
    ) -> Result<Bound<'py, PyDraft>> {
        let (py, config, slots) = (slots.py(), &self.network.get().config, self.slots(slots)?);
        let library = if self.has_torch.load(Ordering::Relaxed) { Library::Torch } else { Library::of(anchors)? };
        let requests = slots.shape[0];
        let (anchors, batch) = (
            Array::per_request("anchors", anchors, requests)?,
            &Batch::new(py, params, requests)?.for_drawing(params)?,
        );
        check_known_tokens(&anchors, config.spec.vocab)?;
        let sizes = DraftSizes::of(&config.head(), config.spec.hidden);
        let call = DraftCall { py, stage: Stage::Drafter, sizes, library, requests, batch, knows_positions: true, out };
        match &self.state {
            State::Cpu { cpu, drafter } => call.on_cpu(cpu, |draft| {
                let sampling: Vec<_> = batch.on_host()?.iter().map(|request| request.sampling).collect();
                Ok(drafter.lock().propose(&slots.sizes()?, &anchors.indices()?, &sampling, draft)?)
            }),
            State::Cuda { cuda, drafter, staging } => call.on_gpu(cuda, |draft| {
                let (mut drafter, mut staging) = (drafter.lock(), staging.lock());
                let requests = batch.on_gpu(cuda)?;
                let [slots, anchors] = staging.integers(cuda, [Some(&slots), Some(&anchors)])?;
                Ok(drafter.propose(&requests, slots, anchors, draft)?)
            }),
        }
    }

    /// Forgets the contexts in `slots`, and frees their memory for others.
    ///
    /// Args:
    ///     slots: The slots of requests that have ended, [R].
    fn release(&self, py: Python, slots: &Bound<PyAny>) -> Result<()> {
        let slots = self.slots(slots)?;
        match &self.state {
            State::Cpu { drafter, .. } => py.detach(|| Ok(drafter.lock().release(&slots.sizes()?)?)),
            State::Cuda { cuda, drafter, staging } => cuda.run(py, || {
                let (mut drafter, mut staging) = (drafter.lock(), staging.lock());
                Ok(drafter.release(staging.integers(cuda, [Some(&slots)])?[0], slots.shape[0])?)
            }),
        }
    }

    fn __repr__(&self) -> String {
        let config = &self.network.get().config;
        let (layers, ids, head) = (config.spec.layers.len(), &config.layer_ids, self.head.get().__repr__());
        let location = match &self.state {
            State::Cpu { cpu, .. } => cpu.location(),
            State::Cuda { cuda, .. } => cuda.location(),
        };
        format!(
            "Drafter(layers={layers}, layer_ids={ids:?}, num_drafts={}, device='{location}', head={head})",
            config.num_drafts()
        )
    }
}
