//! `dspark.SequentialHead`.

use dspark_core::backend::Backend;
use dspark_core::backend::cpu::Cpu;
use dspark_core::backend::cuda::Cuda;
use dspark_core::backend::sampling::{Sampling, first_round, mix};
use dspark_core::checkpoint::MarkovKind;
use dspark_core::draft::{Context, HeadScratch, ResidentHead};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::batch::{Batch, Staging, check_known_tokens, check_positions};
use crate::device::{Device, PerBackend};
use crate::dlpack::Array;
use crate::draft::{Order, PyDraft};
use crate::errors::Result;
use crate::models::PyNetwork;
use crate::outputs::Library;

/// On the CPU, with the count of calls. Locked only while the GIL is released.
type State = PerBackend<(Cpu, Mutex<(HeadScratch<Cpu>, u64)>), (Cuda, Mutex<(ResidentHead, Staging)>)>;

/// A drafter's heads, for a stack that runs its own backbone. It is `Drafter.head`.
#[pyclass(name = "SequentialHead", module = "dspark", frozen)]
pub struct PySequentialHead {
    network: Py<PyNetwork>,
    state: State,
}

impl PySequentialHead {
    pub fn new(device: &Device, network: Py<PyNetwork>) -> Result<Self> {
        let state = match &device.backend {
            PerBackend::Cpu(cpu) => PerBackend::Cpu((cpu.clone(), Mutex::new((HeadScratch::new(cpu), first_round())))),
            PerBackend::Cuda(cuda) => {
                let head = ResidentHead::new(cuda, network.get().get(cuda)?);
                PerBackend::Cuda((cuda.clone(), Mutex::new((head, Staging::default()))))
            }
        };
        Ok(Self { network, state })
    }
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
        let (py, library, config) = (hidden.py(), Library::of(base_logits)?, &self.network.get().config);
        let anchors = Array::anywhere("anchors", anchors, &["R"])?;
        check_known_tokens(&anchors, config.shape.vocab)?;
        let (requests, why) = (anchors.shape[0], "a row for each slot of each anchor's block");
        let hidden = Array::anywhere("hidden", hidden, &["R", "B", "d"])?
            .expect(&[requests, config.block_size, config.shape.hidden], why)?;
        let base = Array::anywhere("base_logits", base_logits, &["R", "B", "V′"])?
            .expect(&[requests, config.block_size, config.draft_vocab], why)?;
        let (positions, batch) =
            (Array::optional("positions", positions, requests)?, &Batch::new(py, params, requests)?);
        check_positions(batch, positions.is_some())?;
        let order = Order { py, config, library, requests, batch, knows_positions: positions.is_some(), out };
        match &self.state {
            PerBackend::Cpu((cpu, state)) => order.on_cpu(cpu, |draft| {
                let (hidden, base, network) = (hidden.rows()?, base.rows()?, self.network.get().get(cpu)?);
                let (anchors, sampling) = (anchors.indices()?, batch.on_host()?);
                let positions = positions.as_ref().map_or(Ok(vec![0; requests]), Array::indices)?;
                let (scratch, calls) = &mut *state.lock();
                *calls = calls.wrapping_add(1);
                let contexts = (0..requests).map(|request| {
                    let (position, round) = (positions[request], mix(*calls, request as u64));
                    let sampling = Sampling { position, round, ..sampling[request].0 };
                    Context {
                        request: request as u64,
                        max_drafts: usize::MAX,
                        pages: &[],
                        cells: 0,
                        positions: None,
                        text: None,
                        anchor: anchors[request],
                        sampling,
                    }
                });
                network.head.begin(cpu, &contexts.collect::<Vec<_>>(), scratch, draft)?;
                cpu.concat(&[hidden], &mut draft.hidden)?;
                Ok(network.head.walk(cpu, base, scratch, draft)?)
            }),
            PerBackend::Cuda((cuda, state)) => order.on_gpu(cuda, |draft| {
                let (rows, requests) = ([hidden.rows_on(cuda)?, base.rows_on(cuda)?], batch.on_gpu(cuda)?);
                let (head, staging) = &mut *state.lock();
                Ok(head.sample(
                    rows,
                    &requests,
                    staging.integers(cuda, [Some(&anchors), positions.as_ref()])?,
                    draft,
                )?)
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
        };
        let [confidence, copying] =
            [config.confidence.is_some(), config.copy_head.is_some()].map(|has| if has { "True" } else { "False" });
        format!("SequentialHead(kind={kind}, rank={rank}, confidence={confidence}, copying={copying})")
    }
}
