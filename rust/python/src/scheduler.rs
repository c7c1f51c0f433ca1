//! `dspark.Scheduler`.

use std::collections::BTreeMap;

use dspark_core::backend::Dtype;
use dspark_core::backend::cuda::{Cuda, Kind, SurvivalTable};
use dspark_core::schedule::{Candidates, CostTable, ResidentScheduler, RoundCost, Scheduler, check_survival};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::batch::{Staging, row_count};
use crate::cost::PyCostTable;
use crate::device::{Location, PyBackend, open_cuda};
use crate::dlpack::Array;
use crate::errors::Result;
use crate::outputs::{GpuOutput, Library};

/// Chooses how many of each request's drafts to verify, from a fixed cost table.
///
/// It works wherever the survival is, so a CUDA graph can capture it. Unlike a `Planner`, it learns nothing.
///
/// Args:
///     cost: What steps cost.
///     policy: "early-stop", "lagged", "auto", "block", "fixed:N" or "threshold:X". Each is safe under every rule.
///
/// Example:
///     ```python
///     scheduler = dspark.Scheduler(dspark.CostTable([1, 8, 64], [60, 55, 9]))
///     lengths = scheduler.plan([[0.9, 0.7, 0.1]])
///     ```
#[pyclass(name = "Scheduler", module = "dspark", frozen)]
pub struct PyScheduler {
    cost: CostTable,
    policy: String,
    /// It is locked only while the GIL is released.
    state: Mutex<State>,
}

/// Each location has a history of its own.
struct State {
    host: Scheduler,
    gpus: BTreeMap<usize, GpuState>,
    /// Where the latest plan was made.
    last: Location,
}

struct GpuState {
    cuda: Cuda,
    scheduler: ResidentScheduler,
    staging: Staging,
}

#[pymethods]
impl PyScheduler {
    #[new]
    #[pyo3(signature = (cost, *, policy="early-stop"))]
    fn new(cost: &PyCostTable, policy: &str) -> Result<Self> {
        let state = State { host: Scheduler::new(policy.parse()?), gpus: Default::default(), last: Location::Host };
        Ok(Self { cost: cost.0.clone(), state: Mutex::new(state), policy: policy.into() })
    }

    /// Returns how many of each request's drafts to verify, [R].
    ///
    /// Args:
    ///     survival: The result of `Calibration.survival`, [R, K].
    ///     limits: The most drafts that each request may verify, [R].
    ///     other_rows: How many rows of prompts share the target's step.
    ///     out: An earlier result of the same shape, to be written again.
    #[pyo3(signature = (survival, *, limits=None, other_rows=0, out=None))]
    fn plan<'py>(
        &self,
        survival: &Bound<'py, PyAny>,
        limits: Option<&Bound<PyAny>>,
        other_rows: i64,
        out: Option<&Bound<'py, PyAny>>,
    ) -> Result<Bound<'py, PyAny>> {
        let (py, library) = (survival.py(), Library::of(survival)?);
        let survival = Array::anywhere("survival", survival, &["R", "K"])?;
        let (requests, width) = (survival.shape[0], survival.shape[1]);
        Candidates::check_size(requests, width)?;
        let limits = Array::optional("limits", limits, requests)?;
        let cost = RoundCost::without_contexts(&self.cost, requests, row_count("other_rows", other_rows)?);

        if let Location::Cuda(ordinal) = survival.location {
            let cuda = open_cuda(py, ordinal, Some(Dtype::F32))?;
            let GpuOutput { object, array: lengths } = library.on_gpu(py, &cuda, Kind::I64, &[requests], out)?;
            cuda.run(py, || {
                let State { host, gpus, last } = &mut *self.state.lock();
                let fresh =
                    || GpuState { cuda: cuda.clone(), scheduler: Default::default(), staging: Default::default() };
                let GpuState { cuda, scheduler, staging } = gpus.entry(ordinal).or_insert_with(fresh);
                let [limits] = staging.integers(cuda, [limits.as_ref()])?;
                let table = SurvivalTable { survival: survival.values(cuda)?, limits, requests, width };
                *last = survival.location;
                Ok(scheduler.plan(cuda, &host.policy, &table, &cost, lengths.values(cuda)?)?)
            })?;
            return Ok(object);
        }
        let lengths = py.detach(|| {
            let (survival, limits) =
                (survival.floats()?, limits.as_ref().map_or(Ok(vec![width; requests]), Array::sizes)?);
            check_survival(&survival, width)?;
            let candidates = Candidates { survival: &survival, width, limits: &limits, others: 0, may_search: false };
            let mut state = self.state.lock();
            state.last = Location::Host;
            Result::Ok(state.host.plan(candidates, &cost)?)
        })?;
        library.export_into(py, lengths.into_iter().map(|length| length as i64).collect(), &[requests], out)
    }

    /// Under "lagged", the most drafts that the next plan will verify.
    ///
    /// It is None while that plan would stop early instead. After a plan on a GPU, reading it waits for the stream.
    #[getter]
    fn budget(&self, py: Python) -> Result<Option<usize>> {
        let (last, budget) = py.detach(|| {
            let state = self.state.lock();
            (state.last, state.host.budget())
        });
        let Location::Cuda(ordinal) = last else { return Ok(budget) };
        let cuda = open_cuda(py, ordinal, Some(Dtype::F32))?;
        cuda.run(py, || Ok(self.state.lock().gpus[&ordinal].scheduler.budget(&cuda)?))
    }

    fn __repr__(&self) -> String {
        format!("Scheduler(policy='{}')", self.policy)
    }
}
