//! `dspark.SequentialHead`.

use std::sync::Arc;

use dspark_core::backend::cpu::Cpu;
use dspark_core::backend::cuda::Cuda;
use dspark_core::checkpoint::{HeadConfig, MarkovKind, Weights};
use dspark_core::draft::{ResidentHead, SequentialHead, StackHead, check_positions};
use dspark_core::ensure;
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::PyMapping;

use crate::batch::{Batch, Staging, check_known_tokens, positions_of, row_count};
use crate::device::{Device, PerBackend, PyBackend};
use crate::dlpack::Array;
use crate::draft::{DraftCall, DraftSizes, PyDraft};
use crate::draws::Stage;
use crate::errors::{Result, invalid};
use crate::hooks::hooks;
use crate::outputs::Library;

/// Each lock is taken only while the GIL is released.
#[allow(clippy::large_enum_variant)]
enum State {
    Cpu { cpu: Cpu, head: Mutex<StackHead> },
    Cuda { cuda: Cuda, head: Mutex<ResidentHead>, staging: Mutex<Staging> },
}

/// A drafter's heads, for a backbone that you run yourself. `Drafter.head` is one, and you can make one of tensors.
///
/// Args:
///     weights: Tensors by the names that a checkpoint gives them. "markov_head.markov_w1.weight" and
///         "markov_head.markov_w2.weight" are needed, each [V, rank]. Those of a confidence head, a gate or a
///         recurrence may follow. They are copied.
///     num_drafts: K, the number of drafts in a block. The backbone gives one row for each.
///     hidden_size: d, the width of the backbone's output. It is needed only for a confidence head that reads
///         nothing but that output.
///     device: "cpu", "cuda" or "cuda:N".
///
/// Example:
///     ```python
///     draft = drafter.head.sample(hidden, base_logits, anchors, params, positions=positions)
///     ```
#[pyclass(name = "SequentialHead", module = "dspark", frozen)]
pub struct PySequentialHead {
    config: HeadConfig,
    state: State,
}

impl PySequentialHead {
    pub fn on_cpu(cpu: &Cpu, head: Arc<SequentialHead<Cpu>>) -> Self {
        let config = head.config;
        Self { config, state: State::Cpu { cpu: cpu.clone(), head: Mutex::new(StackHead::new(cpu, head)) } }
    }

    pub fn on_gpu(cuda: &Cuda, head: Arc<SequentialHead<Cuda>>) -> Self {
        let (config, head) = (head.config, Mutex::new(ResidentHead::new(cuda, head)));
        Self { config, state: State::Cuda { cuda: cuda.clone(), head, staging: Mutex::default() } }
    }
}

#[pymethods]
impl PySequentialHead {
    #[new]
    #[pyo3(signature = (weights, num_drafts, *, hidden_size=None, device=None))]
    #[pyo3(text_signature = "(weights, num_drafts, *, hidden_size=None, device='cpu')")]
    fn new(
        weights: &Bound<PyAny>,
        num_drafts: i64,
        hidden_size: Option<i64>,
        device: Option<&Bound<PyAny>>,
    ) -> Result<Self> {
        let py = weights.py();
        let (num_drafts, hidden) =
            (row_count("num_drafts", num_drafts)?, hidden_size.map(|size| row_count("hidden_size", size)).transpose()?);
        let named = weights.cast::<PyMapping>().map_err(|_| invalid("weights must map names to tensors".into()))?;
        let tensors = named.items()?.extract::<Vec<(String, Bound<PyAny>)>>()?.into_iter().map(|(name, tensor)| {
            let array = Array::of_any_shape("each of weights", &tensor)?.into_host(py)?;
            ensure!(!array.shape.is_empty(), Invalid, "the weight {name} is a single number; give it an axis");
            Ok((name, array.shape.clone(), array.floats()?))
        });
        let weights = Weights::in_memory("weights", tensors.collect::<Result<_>>()?);
        let device: Py<Device> = hooks()?.open_device.bind(py).call1((device,))?.extract().map_err(PyErr::from)?;
        match &device.get().backend {
            PerBackend::Cpu(cpu) => cpu.load(py, || {
                Ok(Self::on_cpu(cpu, Arc::new(SequentialHead::of_weights(cpu, weights, num_drafts, hidden)?)))
            }),
            PerBackend::Cuda(cuda) => cuda.load(py, || {
                Ok(Self::on_gpu(cuda, Arc::new(SequentialHead::of_weights(cuda, weights, num_drafts, hidden)?)))
            }),
        }
    }

    /// Draws a block for each request from the backbone's output. It does not copy from the context.
    ///
    /// Args:
    ///     hidden: The backbone's hidden states, [R, B, d], where B is the checkpoint's block size.
    ///     base_logits: The backbone's logits, [R, B, size of the draft vocabulary].
    ///     anchors: Each request's last token, [R].
    ///     params: A `SamplingParams`, one for each request, or a `SamplingBatch`.
    ///     positions: Where each request's first draft would stand, [R]. The coupled rule needs them, unless `params`
    ///         is what the engine passed to your drafter.
    ///     out: An earlier result of the same shape, to be written again.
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
        let (py, library, config) = (hidden.py(), Library::of(base_logits)?, &self.config);
        let anchors = Array::anywhere("anchors", anchors, &["R"])?;
        check_known_tokens(&anchors, config.vocab)?;
        let (requests, why) = (anchors.shape[0], "a row for each depth of each anchor's block");
        let hidden = Array::anywhere("hidden", hidden, &["R", "B", "d"])?;
        let sizes = DraftSizes::of(config, hidden.shape[2]);
        let width = config.hidden.unwrap_or(hidden.shape[2].max(1));
        let hidden = hidden.expect(&[requests, config.block_size, width], why)?;
        let base = Array::anywhere("base_logits", base_logits, &["R", "B", "V′"])?
            .expect(&[requests, config.block_size, config.draft_vocab], why)?;
        let (positions, batch) = (
            Array::optional("positions", positions_of(positions, params)?.as_ref(), requests)?,
            &Batch::new(py, params, requests)?.for_drawing(params)?,
        );
        check_positions(batch.known(), positions.is_some())?;
        let call = DraftCall {
            py,
            stage: Stage::Head,
            sizes,
            library,
            requests,
            batch,
            knows_positions: positions.is_some(),
            out,
        };
        match &self.state {
            State::Cpu { cpu, head } => call.on_cpu(cpu, |draft| {
                let (hidden, base, anchors, requests) =
                    (hidden.rows()?, base.rows()?, anchors.indices()?, batch.on_host()?);
                let positions = positions.as_ref().map(Array::indices).transpose()?;
                Ok(head.lock().sample(hidden, base, requests, &anchors, positions.as_deref(), draft)?)
            }),
            State::Cuda { cuda, head, staging } => call.on_gpu(cuda, |draft| {
                let (hidden, base, requests) = (hidden.rows_on(cuda)?, base.rows_on(cuda)?, batch.on_gpu(cuda)?);
                let mut staging = staging.lock();
                let [anchors, positions] = staging.integers(cuda, [Some(&anchors), positions.as_ref()])?;
                Ok(head.lock().sample(hidden, base, &requests, anchors, positions, draft)?)
            }),
        }
    }

    pub fn __repr__(&self) -> String {
        let config = &self.config;
        let (kind, rank) = match config.markov.map(|markov| (markov.kind, markov.rank)) {
            None => ("None", 0),
            Some((MarkovKind::Vanilla, rank)) => ("'vanilla'", rank),
            Some((MarkovKind::Gated, rank)) => ("'gated'", rank),
            Some((MarkovKind::Rnn, rank)) => ("'rnn'", rank),
            Some((MarkovKind::Selector { .. }, rank)) => ("'selector'", rank),
        };
        let [confidence, copying] =
            [config.confidence.is_some(), config.copy_head.is_some()].map(|has| if has { "True" } else { "False" });
        format!("SequentialHead(kind={kind}, rank={rank}, confidence={confidence}, copying={copying})")
    }
}
