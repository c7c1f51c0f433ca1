//! `dspark.Drafter` and `dspark.SequentialHead`.

use std::sync::Arc;

use dspark_core::backend::Backend;
use dspark_core::backend::cpu::Cpu;
use dspark_core::checkpoint::MarkovKind;
use dspark_core::draft::{Append, Context, HeadScratch, Network, SlotDrafter};
use dspark_core::engine::check_tokens;
use dspark_core::ensure;
use dspark_core::sampling::{Rule, Sampling, mix};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::calibration::PyCalibration;
use crate::dlpack::{Array, Library, per_request};
use crate::draft::PyDraft;
use crate::errors::Result;
use crate::models::{Device, PyNetwork};
use crate::options::stage_sampling;

/// A trained drafter, which keeps each request's context in a numbered slot. Make one with `Drafter.load`.
#[pyclass(name = "Drafter", module = "dspark", frozen)]
pub struct PyDrafter {
    network: Arc<Network<Cpu>>,
    backend: Cpu,
    /// Locked only while the GIL is released. The library is that of the last features.
    state: Mutex<(SlotDrafter<Cpu>, Library)>,
    /// The Markov, copy and confidence heads alone.
    #[pyo3(get)]
    head: Py<PySequentialHead>,
}

fn block_of(network: &Network<Cpu>, requests: usize) -> ([usize; 2], bool) {
    ([requests, network.config.num_drafts()], network.config.confidence.is_some())
}

#[pymethods]
impl PyDrafter {
    /// Loads a folder, a hub id, or "auto" for the bundled drafter.
    ///
    /// `target` (a folder, a hub id or a loaded model) lends any tensors that the checkpoint leaves out, and
    /// says which token ids exist.
    #[staticmethod]
    #[pyo3(signature = (path, *, target=None, device="cpu", dtype="float32", max_requests=256, kv_cache_bytes=None))]
    fn load(
        py: Python,
        path: &Bound<PyAny>,
        target: Option<&Bound<PyAny>>,
        device: &str,
        dtype: &str,
        max_requests: i64,
        kv_cache_bytes: Option<i64>,
    ) -> Result<Self> {
        ensure!(max_requests > 0, Invalid, "max_requests must be at least 1, got {max_requests}");
        ensure!(kv_cache_bytes.is_none_or(|bytes| bytes > 0), Invalid, "kv_cache_bytes must be positive, or None");
        let device = Bound::new(py, Device::new(device, dtype, None)?)?;
        let loaded = py.import("dspark._drafters")?.call_method1("load_network", (path, target, &device))?;
        let network = loaded.cast::<PyNetwork>().map_err(PyErr::from)?.get().0.clone();
        let Device { backend, kv_dtype } = device.get();
        let slots = SlotDrafter::new(
            backend,
            network.clone(),
            *kv_dtype,
            max_requests as usize,
            kv_cache_bytes.map(|bytes| bytes as usize),
        )?;
        let head = Py::new(
            py,
            PySequentialHead { network: network.clone(), backend: backend.clone(), state: Mutex::default() },
        )?;
        Ok(Self { network, backend: backend.clone(), state: Mutex::new((slots, Library::NumPy)), head })
    }

    /// The target layers that it reads. Id i is entry i + 1 of transformers' `hidden_states`.
    #[getter]
    fn layer_ids(&self) -> Vec<i32> {
        self.network.config.layer_ids.clone()
    }

    /// K, the drafts in a block.
    #[getter]
    fn num_drafts(&self) -> usize {
        self.network.config.num_drafts()
    }

    /// The stored calibration, or the identity.
    #[getter]
    fn calibration(&self) -> PyCalibration {
        PyCalibration(self.network.calibration.clone())
    }

    #[getter]
    fn _network(&self) -> PyNetwork {
        PyNetwork(self.network.clone())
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
        let (py, library) = (features.py(), Library::of(features)?);
        let slots = Array::new("slots", slots, &["R"])?.sizes()?;
        let features = Array::new("features", features, &["rows", "m·d"])?;
        let optional =
            |name, values: Option<_>| values.map(|values| per_request(name, values, slots.len())).transpose();
        let (counts, starts, positions) = (
            per_request("counts", counts, slots.len())?,
            optional("starts", starts)?,
            optional("positions", positions)?,
        );
        let tokens = tokens.map(|tokens| {
            Array::new("tokens", tokens, &["rows"])?
                .expect(&features.shape[..1], "one for each row of features")?
                .indices()
        });
        let tokens: Option<Vec<u32>> = tokens.transpose()?;
        let mut end = 0;
        let appends = slots.iter().zip(&counts).enumerate().map(|(request, (&slot, count))| {
            let start = starts.as_ref().map_or(end, |starts| starts[request]);
            end = start + count;
            let tokens = tokens.as_ref().and_then(|tokens| tokens.get(start..end));
            Append { slot, rows: start..end, position: positions.as_ref().map(|positions| positions[request]), tokens }
        });
        let appends: Vec<_> = appends.collect();
        py.detach(|| {
            let mut state = self.state.lock();
            state.0.extend(features.rows()?, &appends)?;
            state.1 = library;
            Ok(())
        })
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
        let py = slots.py();
        let library = match Library::of(anchors)? {
            Library::NumPy => py.detach(|| self.state.lock().1),
            torch => torch,
        };
        let slots = Array::new("slots", slots, &["R"])?.sizes()?;
        let anchors =
            Array::new("anchors", anchors, &["R"])?.expect(&[slots.len()], "one for each request")?.indices()?;
        let mut sampling: Vec<_> =
            stage_sampling(py, params, slots.len())?.into_iter().map(|(sampling, _)| sampling).collect();
        PyDraft::produce(py, (&self.backend, library), block_of(&self.network, slots.len()), out, |drawn| {
            self.state.lock().0.propose(&slots, &anchors, &mut sampling, &mut drawn.draft)?;
            (drawn.sampling, drawn.knows_positions, drawn.vocab) = (sampling, true, self.network.config.shape.vocab);
            Ok(())
        })
    }

    /// Forgets the contexts in `slots`, and frees their memory for others.
    fn release(&self, py: Python, slots: &Bound<PyAny>) -> Result<()> {
        let slots = Array::new("slots", slots, &["R"])?.sizes()?;
        Ok(py.detach(|| self.state.lock().0.release(&slots))?)
    }

    fn __repr__(&self) -> String {
        let config = &self.network.config;
        let (layers, head) = (config.shape.layers(), self.head.get().__repr__());
        format!(
            "Drafter(layers={layers}, layer_ids={:?}, num_drafts={}, head={head})",
            config.layer_ids,
            config.num_drafts()
        )
    }
}

/// A drafter's heads, for a stack that runs its own backbone. It is `Drafter.head`.
#[pyclass(name = "SequentialHead", module = "dspark", frozen)]
pub struct PySequentialHead {
    network: Arc<Network<Cpu>>,
    backend: Cpu,
    /// With the number of calls so far. Locked only while the GIL is released.
    state: Mutex<(HeadScratch<Cpu>, u64)>,
}

#[pymethods]
impl PySequentialHead {
    /// Draws a block from the backbone's `hidden` [R, B, d] and `base_logits` [R, B, V′], where B is the
    /// checkpoint's block size and V′ its draft vocabulary. The coupled rule needs `positions` [R], where each
    /// first draft would stand.
    #[pyo3(signature = (hidden, base_logits, anchors, params=None, *, positions=None, out=None))]
    fn sample<'py>(
        &self,
        hidden: &Bound<'py, PyAny>,
        base_logits: &Bound<PyAny>,
        anchors: &Bound<PyAny>,
        params: Option<&Bound<PyAny>>,
        positions: Option<&Bound<PyAny>>,
        out: Option<&Bound<'py, PyDraft>>,
    ) -> Result<Bound<'py, PyDraft>> {
        let (py, library, config) = (hidden.py(), Library::of(base_logits)?, &self.network.config);
        let anchors: Vec<u32> = Array::new("anchors", anchors, &["R"])?.indices()?;
        check_tokens("anchors", &anchors, config.shape.vocab)?;
        let (requests, why) = (anchors.len(), "a row for each slot of each anchor's block");
        let hidden = Array::new("hidden", hidden, &["R", "B", "d"])?
            .expect(&[requests, config.block_size, config.shape.hidden], why)?;
        let base = Array::new("base_logits", base_logits, &["R", "B", "V′"])?
            .expect(&[requests, config.block_size, config.draft_vocab], why)?;
        let positions = positions.map(|positions| per_request("positions", positions, requests)).transpose()?;
        let sampling = stage_sampling(py, params, requests)?;
        ensure!(
            positions.is_some() || sampling.iter().all(|(sampling, _)| sampling.rule() != Rule::Coupled),
            Invalid,
            "the coupled rule, which a seed selects, needs positions=: where each first draft would stand"
        );
        PyDraft::produce(py, (&self.backend, library), block_of(&self.network, requests), out, |drawn| {
            let (hidden, base) = (hidden.rows()?, base.rows()?);
            let (scratch, calls) = &mut *self.state.lock();
            *calls += 1;
            let contexts = sampling.iter().zip(&anchors).enumerate().map(|(request, (&(sampling, _), &anchor))| {
                let position = positions.as_ref().map_or(0, |positions| positions[request] as u32);
                let sampling = Sampling { position, round: mix(*calls, request as u64), ..sampling };
                Context { pages: &[], cells: 0, positions: None, text: None, anchor, sampling }
            });
            let contexts: Vec<_> = contexts.collect();
            self.backend.concat(&[hidden], &mut drawn.draft.hidden)?;
            self.network.head.sample(&self.backend, base, &contexts, scratch, &mut drawn.draft)?;
            drawn.sampling = contexts.iter().map(|context| context.sampling).collect();
            (drawn.knows_positions, drawn.vocab) = (positions.is_some(), config.shape.vocab);
            Ok(())
        })
    }

    fn __repr__(&self) -> String {
        let config = &self.network.config;
        let (kind, rank) = match config.markov {
            None => ("None", 0),
            Some((MarkovKind::Vanilla, rank)) => ("'vanilla'", rank),
            Some((MarkovKind::Gated, rank)) => ("'gated'", rank),
            Some((MarkovKind::Rnn, rank)) => ("'rnn'", rank),
        };
        let [confidence, copying] =
            [config.confidence.is_some(), config.copy_head.is_some()].map(|has| if has { "True" } else { "False" });
        format!("SequentialHead(kind={kind}, rank={rank}, confidence={confidence}, copying={copying})")
    }
}
