//! `dspark.SequentialHead`.

use dspark_core::backend::cpu::Cpu;
use dspark_core::backend::cuda::Cuda;
use dspark_core::checkpoint::MarkovKind;
use dspark_core::draft::{ResidentHead, StackHead, check_positions};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::batch::{Batch, Staging, check_known_tokens};
use crate::device::{Device, PerBackend};
use crate::dlpack::Array;
use crate::draft::{DraftCall, PyDraft};
use crate::errors::Result;
use crate::models::PyNetwork;
use crate::outputs::Library;

/// Each lock is taken only while the GIL is released.
#[allow(clippy::large_enum_variant)]
enum State {
    Cpu { cpu: Cpu, head: Mutex<StackHead> },
    Cuda { cuda: Cuda, head: Mutex<ResidentHead>, staging: Mutex<Staging> },
}

/// A drafter's heads, for a stack that runs its own backbone. It is `Drafter.head`.
///
/// Example:
///     ```python
///     draft = drafter.head.sample(hidden, base_logits, anchors, params, positions=positions)
///     ```
#[pyclass(name = "SequentialHead", module = "dspark", frozen)]
pub struct PySequentialHead {
    network: Py<PyNetwork>,
    state: State,
}

impl PySequentialHead {
    pub fn new(device: &Device, network: Py<PyNetwork>) -> Result<Self> {
        let state = match &device.backend {
            PerBackend::Cpu(cpu) => {
                State::Cpu { cpu: cpu.clone(), head: Mutex::new(StackHead::new(cpu, network.get().get(cpu)?)) }
            }
            PerBackend::Cuda(cuda) => {
                let head = Mutex::new(ResidentHead::new(cuda, network.get().get(cuda)?));
                State::Cuda { cuda: cuda.clone(), head, staging: Mutex::default() }
            }
        };
        Ok(Self { network, state })
    }
}

#[pymethods]
impl PySequentialHead {
    /// Draws a block for each request from the backbone's output. It does not copy from the context.
    ///
    /// Args:
    ///     hidden: The backbone's hidden states, [R, B, d], where B is the checkpoint's block size.
    ///     base_logits: The backbone's logits, [R, B, size of the draft vocabulary].
    ///     anchors: Each request's last token, [R].
    ///     params: A `SamplingParams`, one for each request, or a `SamplingBatch`.
    ///     positions: Where each request's first draft would stand, [R]. The coupled rule needs them.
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
        let (py, library, config) = (hidden.py(), Library::of(base_logits)?, &self.network.get().config);
        let anchors = Array::anywhere("anchors", anchors, &["R"])?;
        check_known_tokens(&anchors, config.spec.vocab)?;
        let (requests, why) = (anchors.shape[0], "a row for each depth of each anchor's block");
        let hidden = Array::anywhere("hidden", hidden, &["R", "B", "d"])?
            .expect(&[requests, config.block_size, config.spec.hidden], why)?;
        let base = Array::anywhere("base_logits", base_logits, &["R", "B", "V′"])?
            .expect(&[requests, config.block_size, config.draft_vocab], why)?;
        let (positions, batch) =
            (Array::optional("positions", positions, requests)?, &Batch::new(py, params, requests)?);
        check_positions(batch.known(), positions.is_some())?;
        let call = DraftCall { py, config, library, requests, batch, knows_positions: positions.is_some(), out };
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
        let config = &self.network.get().config;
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
