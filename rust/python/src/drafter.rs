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
use crate::draft::{Order, PyDraft};
use crate::errors::Result;
use crate::head::PySequentialHead;
use crate::models::PyNetwork;
use crate::outputs::Library;

/// Locked only while the GIL is released.
type State = PerBackend<(Cpu, Mutex<SlotDrafter<Cpu>>), (Cuda, Mutex<(ResidentDrafter, Staging)>)>;

/// A trained drafter, which keeps each request's context in a numbered slot. Make one with `Drafter.load`.
#[pyclass(name = "Drafter", module = "dspark", frozen)]
pub struct PyDrafter {
    #[pyo3(get, name = "_network")]
    network: Py<PyNetwork>,
    state: State,
    max_requests: usize,
    /// Whether the last features were a torch tensor.
    has_torch: AtomicBool,
    /// The Markov, copy and confidence heads alone.
    #[pyo3(get)]
    head: Py<PySequentialHead>,
}

impl PyDrafter {
    fn slots(&self, slots: &Bound<PyAny>) -> Result<Array> {
        let slots = Array::anywhere("slots", slots, &["R"])?;
        if slots.place == Location::Host {
            check_slots(slots.sizes()?.into_iter(), self.max_requests)?;
        }
        Ok(slots)
    }
}

/// Each request's rows of features.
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
    /// Loads a folder, a hub id, or "auto" for the bundled drafter.
    ///
    /// `target` (a folder, a hub id or a loaded model) lends any tensors that the checkpoint leaves out, and
    /// says which token ids exist. On a GPU all of `kv_cache_bytes` is allocated now: by default, a tenth of
    /// the free memory. `without` lists parts to switch off, to see what they add: "copying", "sequential".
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
        let loaded = py
            .import("dspark._loading.drafters")?
            .call_method1("load_network", (path, target, device, dtype, without))?;
        let (network, device): (Py<PyNetwork>, Py<Device>) = loaded.extract()?;
        let (weights, device) = (network.get(), device.get());
        let state = match &device.backend {
            PerBackend::Cpu(cpu) => {
                let slots = SlotDrafter::new(cpu, weights.get(cpu)?, device.kv_dtype, max_requests, bytes)?;
                PerBackend::Cpu((cpu.clone(), Mutex::new(slots)))
            }
            PerBackend::Cuda(cuda) => {
                let slots =
                    cuda.run(py, || Ok(ResidentDrafter::new(cuda, weights.get(cuda)?, max_requests, bytes)?))?;
                PerBackend::Cuda((cuda.clone(), Mutex::new((slots, Staging::default()))))
            }
        };
        let head = Py::new(py, PySequentialHead::new(device, network.clone_ref(py))?)?;
        Ok(Self { network, state, max_requests, has_torch: AtomicBool::new(false), head })
    }

    /// The target layers that it reads. Id i is entry i + 1 of transformers' `hidden_states`.
    #[getter]
    fn layer_ids(&self) -> Vec<i32> {
        self.network.get().config.layer_ids.clone()
    }

    /// K, the drafts in a block.
    #[getter]
    fn num_drafts(&self) -> usize {
        self.network.get().config.num_drafts()
    }

    /// The stored calibration, or the identity.
    #[getter]
    fn calibration(&self) -> PyCalibration {
        PyCalibration(self.network.get().calibration.clone())
    }

    /// Adds the target's features [rows, m·d] to the contexts in `slots`.
    ///
    /// Request i owns `counts[i]` rows from `starts[i]`, packed by default. They follow its context, or stand
    /// at `positions[i]`: lower rewinds, and higher leaves a gap. `tokens`, one a row, turns copying on.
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
            PerBackend::Cpu((_, drafter)) => py.detach(|| {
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
            PerBackend::Cuda((cuda, state)) => cuda.run(py, || {
                let is_known =
                    [Some(&counts), starts.as_ref()].iter().flatten().all(|array| array.place == Location::Host);
                let total = is_known.then(|| spans(&counts, starts.as_ref(), rows)).transpose()?;
                let total = total.map(|spans| spans.iter().map(ExactSizeIterator::len).sum());
                tokens
                    .iter()
                    .try_for_each(|tokens| check_known_tokens(tokens, self.network.get().config.shape.vocab))?;
                let (drafter, staging) = &mut *state.lock();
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

    /// Drafts a block after each slot's anchor, the last token that the target chose. Changes no context.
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
        let (anchors, batch) = (Array::per_request("anchors", anchors, requests)?, &Batch::new(py, params, requests)?);
        check_known_tokens(&anchors, config.shape.vocab)?;
        let order = Order { py, config, library, requests, batch, knows_positions: true, out };
        match &self.state {
            PerBackend::Cpu((cpu, drafter)) => order.on_cpu(cpu, |draft| {
                let sampling: Vec<_> = batch.on_host()?.iter().map(|&(sampling, _)| sampling).collect();
                Ok(drafter.lock().propose(&slots.sizes()?, &anchors.indices()?, &sampling, draft)?)
            }),
            PerBackend::Cuda((cuda, state)) => order.on_gpu(cuda, |draft| {
                let (drafter, staging) = &mut *state.lock();
                Ok(drafter.propose(
                    &batch.on_gpu(cuda)?,
                    staging.integers(cuda, [Some(&slots), Some(&anchors)])?,
                    draft,
                )?)
            }),
        }
    }

    /// Forgets the contexts in `slots`, and frees their memory for others.
    fn release(&self, py: Python, slots: &Bound<PyAny>) -> Result<()> {
        let slots = self.slots(slots)?;
        match &self.state {
            PerBackend::Cpu((_, drafter)) => py.detach(|| Ok(drafter.lock().release(&slots.sizes()?)?)),
            PerBackend::Cuda((cuda, state)) => cuda.run(py, || {
                let (drafter, staging) = &mut *state.lock();
                Ok(drafter.release(staging.integers(cuda, [Some(&slots)])?[0], slots.shape[0])?)
            }),
        }
    }

    fn __repr__(&self) -> String {
        let config = &self.network.get().config;
        let (layers, ids, head) = (config.shape.layers.len(), &config.layer_ids, self.head.get().__repr__());
        let place = match &self.state {
            PerBackend::Cpu((cpu, _)) => cpu.location(),
            PerBackend::Cuda((cuda, _)) => cuda.location(),
        };
        format!(
            "Drafter(layers={layers}, layer_ids={ids:?}, num_drafts={}, device='{place}', head={head})",
            config.num_drafts()
        )
    }
}
