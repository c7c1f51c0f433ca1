//! The engine, shared between threads.
//!
//! Whoever holds the lock runs the next round for everybody, and sorts its deltas into mailboxes. The lock is
//! fair, so a newcomer joins the very next batch. No thread waits for it while holding the GIL.

use std::collections::{BTreeMap, BTreeSet};

use dspark_core::backend::Dtype;
use dspark_core::backend::cpu::Cpu;
use dspark_core::backend::cuda::Cuda;
use dspark_core::draft::{CopyDrafter, Drafter, NetworkDrafter, check_fit};
use dspark_core::engine::{Config, Delta, Engine, Options, Pieces};
use dspark_core::ensure;
use dspark_core::schedule::Policy;
use parking_lot::{FairMutex, Mutex};
use pyo3::prelude::*;

use crate::calibration::PyCalibration;
use crate::cost::PyCostTable;
use crate::device::{Device, Location, PerBackend, PyBackend, current_stream, shared_cpu, with_backend};
use crate::dlpack::Array;
use crate::errors::Result;
use crate::models::{self, PyNetwork};
use crate::options::{Interrupt, Params, SharedLists, Submission, policy, random_key};
use crate::results;

/// The mailbox of requests added through the public `engine.add`.
const PUBLIC: u64 = 0;
/// The most prompt tokens in a round on a GPU, which the default would leave mostly idle.
const GPU_PREFILL_ROWS: usize = 2048;

struct Shared {
    engine: PerBackend<Engine<Cpu>, Engine<Cuda>>,
    /// The mailbox of each unfinished request.
    owners: BTreeMap<u64, u64>,
    /// The same pairs the other way round, as (mailbox, request).
    owned: BTreeSet<(u64, u64)>,
    mail: BTreeMap<u64, Vec<Delta>>,
}

impl Shared {
    fn post(&mut self, deltas: impl IntoIterator<Item = Delta>) {
        for delta in deltas {
            let owner = self.owners.get(&delta.request).copied().unwrap_or(PUBLIC);
            if delta.finish.is_some() {
                self.owners.remove(&delta.request);
                self.owned.remove(&(owner, delta.request));
            }
            self.mail.entry(owner).or_default().push(delta);
        }
    }

    fn first_unfinished(&self, mailbox: u64) -> Option<u64> {
        self.owned.range((mailbox, 0)..=(mailbox, u64::MAX)).next().map(|&(_, request)| request)
    }

    fn close(&mut self, mailbox: u64) {
        while let Some(request) = self.first_unfinished(mailbox) {
            self.owners.remove(&request);
            self.owned.remove(&(mailbox, request));
            with_backend!(&mut self.engine, |engine| engine.abort(request));
        }
        self.mail.remove(&mailbox);
    }
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Settings<'py> {
    max_batch: usize,
    max_context: Option<usize>,
    kv_cache_bytes: usize,
    prefix_cache: bool,
    schedule: Bound<'py, PyAny>,
    cost: Option<Bound<'py, PyCostTable>>,
    calibration: Option<Bound<'py, PyCalibration>>,
    layer_ids: Vec<i32>,
    pieces: Vec<Vec<u8>>,
    special_tokens: Vec<u32>,
    end_tokens: Vec<u32>,
    default_params: Py<PyAny>,
}

/// The decoding loop, for callers that drive it themselves. It is `LLM.engine`.
#[pyclass(name = "Engine", module = "dspark._core", frozen)]
pub struct PyEngine {
    shared: FairMutex<Shared>,
    cuda: Option<Cuda>,
    /// The `SamplingParams` of a request that `add` is given none for.
    default_params: Option<Py<PyAny>>,
    /// The thread inside the lock, to turn a callback's attempt to re-enter into an error.
    holder: Mutex<Option<std::thread::ThreadId>>,
    /// Mailboxes to close as soon as the lock is held. A finaliser may ask for that at any moment.
    closing: Mutex<Vec<u64>>,
    interrupt: Interrupt,
}

/// `drafter` is a `Network`, `"copy"` or `None`.
fn build<B: PyBackend>(
    (backend, kv_dtype): (&B, Dtype),
    target: &Bound<PyAny>,
    drafter: Option<&Bound<PyAny>>,
    settings: Settings,
) -> Result<Engine<B>> {
    let (py, target) = (target.py(), models::target(backend, kv_dtype, target)?);
    let network =
        drafter.and_then(|drafter| drafter.cast::<PyNetwork>().ok()).map(|network| network.get().get(backend));
    let (network, copies) = (network.transpose()?, drafter.is_some());
    let calibration = settings.calibration.map(|calibration| calibration.get().0.clone());
    let config = Config {
        max_batch: settings.max_batch,
        max_context: settings.max_context,
        kv_cache_bytes: settings.kv_cache_bytes,
        prefill_rows: if backend.location() == Location::Host {
            Config::default().prefill_rows
        } else {
            GPU_PREFILL_ROWS
        },
        prefix_cache: settings.prefix_cache,
        policy: policy(&settings.schedule)?,
        cost: settings.cost.map(|cost| cost.get().0.clone()),
        calibration: calibration.or_else(|| network.as_ref().map(|network| network.calibration.clone())),
        layer_ids: settings.layer_ids,
        pieces: Pieces::new(settings.pieces, &settings.special_tokens),
        end_tokens: settings.end_tokens,
        ..Config::default()
    };
    backend.run(py, || {
        let drafter: Option<Box<dyn Drafter<B>>> = match network {
            Some(network) => {
                check_fit(&network.config, target.info(), network.real_tokens)?;
                Some(Box::new(NetworkDrafter::new(backend, network, kv_dtype)?))
            }
            None => copies.then(|| Box::new(CopyDrafter::new(backend)) as _),
        };
        Ok(Engine::new(backend, target, drafter, config)?)
    })
}

impl PyEngine {
    fn wrap(
        engine: PerBackend<Engine<Cpu>, Engine<Cuda>>,
        cuda: Option<Cuda>,
        default_params: Option<Py<PyAny>>,
    ) -> Self {
        let (owners, owned, mail) = Default::default();
        Self {
            shared: FairMutex::new(Shared { engine, owners, owned, mail }),
            cuda,
            default_params,
            holder: Mutex::default(),
            closing: Mutex::default(),
            interrupt: Interrupt::default(),
        }
    }

    fn is_reentering(&self) -> bool {
        *self.holder.lock() == Some(std::thread::current().id())
    }

    fn with<T: Send>(&self, py: Python, work: impl FnOnce(&mut Shared) -> Result<T> + Send) -> Result<T> {
        ensure!(
            !self.is_reentering(),
            Invalid,
            "a logits processor or a schedule cannot call the engine that is running it; use another LLM"
        );
        py.detach(|| {
            let mut shared = self.shared.lock();
            *self.holder.lock() = Some(std::thread::current().id());
            let close = |shared: &mut Shared| {
                let closing = std::mem::take(&mut *self.closing.lock());
                closing.into_iter().for_each(|mailbox| shared.close(mailbox));
            };
            close(&mut shared);
            let result = work(&mut shared);
            close(&mut shared);
            *self.holder.lock() = None;
            result
        })
    }

    fn collect<'py>(&self, py: Python<'py>, mailbox: u64, always_step: bool) -> Result<Vec<Bound<'py, PyAny>>> {
        let stream = self.cuda.as_ref().map_or(Ok(0), |cuda| current_stream(py, cuda.ordinal()))?;
        let deltas = self.with(py, |shared| {
            if always_step || !shared.mail.contains_key(&mailbox) {
                let mut step = || with_backend!(&mut shared.engine, |engine| engine.step());
                let deltas = match &self.cuda {
                    Some(cuda) => cuda.on_stream(stream, step),
                    None => step(),
                }?;
                shared.post(deltas);
                self.interrupt.raise()?;
            }
            Ok(shared.mail.remove(&mailbox).unwrap_or_default())
        })?;
        Ok(deltas.into_iter().map(|delta| results::delta(py, delta)).collect::<PyResult<_>>()?)
    }
}

#[pymethods]
impl PyEngine {
    #[new]
    fn new(device: &Device, target: &Bound<PyAny>, drafter: Option<&Bound<PyAny>>, settings: Settings) -> Result<Self> {
        let default_params = Some(settings.default_params.clone_ref(target.py()));
        let (engine, cuda) = match &device.backend {
            PerBackend::Cpu(cpu) => (PerBackend::Cpu(build((cpu, device.kv_dtype), target, drafter, settings)?), None),
            PerBackend::Cuda(cuda) => {
                (PerBackend::Cuda(build((cuda, device.kv_dtype), target, drafter, settings)?), Some(cuda.clone()))
            }
        };
        Ok(Self::wrap(engine, cuda, default_params))
    }

    /// Queues a request, and returns its id. With no `params`, the model's defaults apply.
    #[pyo3(signature = (token_ids, params=None))]
    fn add(&self, py: Python, token_ids: Bound<PyAny>, params: Option<&Bound<PyAny>>) -> Result<u64> {
        let arguments = (token_ids, params, &self.default_params);
        let submission = py.import("dspark._generation.requests")?.call_method1("submission_of", arguments)?;
        Ok(self._add(py, PUBLIC, vec![submission.extract()?], false, false)?[0])
    }

    /// Runs one round, and returns what is new for the requests that came through `add`.
    fn step<'py>(&self, py: Python<'py>) -> Result<Vec<Bound<'py, PyAny>>> {
        self.collect(py, PUBLIC, true)
    }

    /// Ends a request. Its last delta has the reason "abort". A request that is over is left as it is.
    fn abort(&self, py: Python, request_id: u64) -> Result<()> {
        self.with(py, |shared| {
            let delta = with_backend!(&mut shared.engine, |engine| engine.abort(request_id));
            shared.post(delta);
            Ok(())
        })
    }

    /// Whether `step` has more to give.
    fn has_unfinished(&self, py: Python) -> Result<bool> {
        self.with(py, |shared| Ok(shared.mail.contains_key(&PUBLIC) || shared.first_unfinished(PUBLIC).is_some()))
    }

    /// The requests and pages held now, and totals of time and reuse.
    fn usage<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyAny>> {
        Ok(results::to_python(
            py,
            &self.with(py, |shared| Ok(with_backend!(&shared.engine, |engine| engine.usage())))?,
        )?)
    }

    /// The cost table as it stands, or None if the schedule has not needed one.
    #[getter]
    fn cost(&self, py: Python) -> Result<Option<PyCostTable>> {
        self.with(py, |shared| Ok(with_backend!(&shared.engine, |engine| engine.cost()).cloned().map(PyCostTable)))
    }

    /// The most tokens that a request can reach, its prompt included.
    #[getter]
    fn max_context(&self, py: Python) -> Result<usize> {
        self.with(py, |shared| Ok(with_backend!(&shared.engine, |engine| engine.max_context())))
    }

    /// Queues all the requests for a mailbox. After an error the caller closes it.
    fn _add(
        &self,
        py: Python,
        mailbox: u64,
        requests: Vec<Submission>,
        trace: bool,
        keep_features: bool,
    ) -> Result<Vec<u64>> {
        let mut lists = SharedLists::default();
        let requests = requests.iter().map(|request| {
            let options = Options { trace, keep_features, ..request.options(&mut lists, &self.interrupt)? };
            let tokens = Array::new("the prompt", &request.token_ids, &["tokens"])?.indices()?;
            Ok((tokens, options, request.params.extract::<Params>()?))
        });
        let requests = requests.collect::<Result<Vec<_>>>()?;
        self.with(py, |shared| {
            let count = requests.len();
            let added = requests.into_iter().enumerate().map(|(index, (tokens, options, params))| {
                let sampling =
                    params.sampling(random_key()?, with_backend!(&shared.engine, |engine| engine.needs_coupling()))?;
                let added =
                    with_backend!(&mut shared.engine, |engine| engine.add(tokens, Options { sampling, ..options }));
                let id = added.map_err(|error| match count {
                    1 => error,
                    _ => dspark_core::Error::Invalid(format!("prompt {} of {count}: {error}", index + 1)),
                })?;
                shared.owners.insert(id, mailbox);
                shared.owned.insert((mailbox, id));
                Ok(id)
            });
            added.collect()
        })
    }

    /// A mailbox's deltas. If it has none, a round is run first.
    fn _receive<'py>(&self, py: Python<'py>, mailbox: u64) -> Result<Vec<Bound<'py, PyAny>>> {
        self.collect(py, mailbox, false)
    }

    /// Aborts a mailbox's requests, and drops its deltas. Never waits: whoever holds the lock does it.
    fn _close(&self, py: Python, mailbox: u64) -> Result<()> {
        self.closing.lock().push(mailbox);
        if self.shared.is_locked() { Ok(()) } else { self.with(py, |_| Ok(())) }
    }

    /// An engine that replays recorded drafts on a clock of its own. See `dspark._bench.simulation`.
    #[staticmethod]
    fn _simulated(
        py: Python,
        cost: &PyCostTable,
        traces: &Bound<PyAny>,
        calibration: Option<&PyCalibration>,
        schedule: Option<&Bound<PyAny>>,
        max_batch: usize,
    ) -> Result<Self> {
        let config = Config {
            max_batch,
            policy: schedule.map_or(Ok(Policy::Fixed(0)), policy)?,
            calibration: calibration.filter(|_| schedule.is_some()).map(|calibration| calibration.0.clone()),
            ..Config::default()
        };
        let (backend, traces, drafts) = (shared_cpu()?, results::from_python(traces)?, schedule.is_some());
        Ok(Self::wrap(
            PerBackend::Cpu(py.detach(|| Engine::simulated(&backend, cost.0.clone(), traces, drafts, config))?),
            None,
            None,
        ))
    }

    /// The engine's clock, in seconds.
    fn _now(&self, py: Python) -> Result<f64> {
        self.with(py, |shared| Ok(with_backend!(&shared.engine, |engine| engine.now())))
    }
}
