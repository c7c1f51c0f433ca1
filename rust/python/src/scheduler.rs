//! `dspark.Scheduler`.

use dspark_core::backend::Dtype;
use dspark_core::backend::cuda::{Cuda, Kind, Schedule};
use dspark_core::ensure;
use dspark_core::schedule::{Candidates, CostTable, Load, RoundCost, Scheduler};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::batch::Staging;
use crate::cost::PyCostTable;
use crate::device::{Location, PyBackend, open_cuda};
use crate::dlpack::Array;
use crate::errors::Result;
use crate::outputs::Library;

/// Chooses how many of each request's drafts to verify. It works wherever the survival is.
///
/// `policy` is "early-stop", "lagged", "auto", "fixed:N" or "threshold:X". Each is safe under every rule.
#[pyclass(name = "Scheduler", module = "dspark", frozen)]
pub struct PyScheduler {
    cost: CostTable,
    policy: String,
    /// Locked only while the GIL is released.
    state: Mutex<State>,
}

/// Each place has a history of its own.
struct State {
    host: Scheduler,
    gpus: std::collections::BTreeMap<usize, (Cuda, Schedule, Staging)>,
    last: Location,
}

#[pymethods]
impl PyScheduler {
    #[new]
    #[pyo3(signature = (cost, *, policy="early-stop"))]
    fn new(cost: &PyCostTable, policy: &str) -> Result<Self> {
        let state = State { host: Scheduler::new(policy.parse()?), gpus: Default::default(), last: Location::Host };
        Ok(Self { cost: cost.0.clone(), state: Mutex::new(state), policy: policy.into() })
    }

    /// The lengths [R] for `survival` [R, K]. `limits` [R] caps each; `other_rows` counts the prompt rows that
    /// share the step.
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
        ensure!(
            u32::try_from(other_rows).is_ok(),
            Invalid,
            "other_rows must be from 0 to {}, got {other_rows}",
            u32::MAX
        );
        let base = Load { requests, rows: requests + other_rows as usize, ..Load::default() };
        let cost = RoundCost { table: &self.cost, base, spent: self.cost.draft_seconds(base), contexts: &[] };

        if let Location::Cuda(ordinal) = survival.place {
            let cuda = open_cuda(py, ordinal, Some(Dtype::F32))?;
            let (result, lengths) = library.on_gpu(py, &cuda, (Kind::I64, &[requests]), out)?;
            cuda.run(py, || {
                let State { host, gpus, last } = &mut *self.state.lock();
                let fresh = || (cuda.clone(), Schedule::default(), Staging::default());
                let (cuda, schedule, staging) = gpus.entry(ordinal).or_insert_with(fresh);
                let inputs = [survival.values(cuda)?, staging.integers(cuda, [limits.as_ref()])?[0]];
                *last = survival.place;
                Ok(schedule.plan(cuda, (&host.policy, &cost), inputs, width, lengths.values(cuda)?)?)
            })?;
            return Ok(result);
        }
        let lengths = py.detach(|| {
            let (survival, limits) = (survival.floats()?, limits.as_ref().map_or(Ok(vec![width; requests]), Array::sizes)?);
            let falls = |row: &[f32]| row[0] <= 1.0 && row[width - 1] >= 0.0 && row.is_sorted_by(|a, b| a >= b);
            ensure!(
                survival.chunks(width.max(1)).all(falls),
                Invalid,
                "survival must hold probabilities that never rise along a row; make it with Calibration.survival(confidence)"
            );
            let candidates = Candidates { survival: &survival, width, limits: &limits, others: 0, may_search: false };
            let mut state = self.state.lock();
            state.last = Location::Host;
            Result::Ok(state.host.plan(candidates, &cost)?)
        })?;
        library.export_into(py, lengths.into_iter().map(|length| length as i64).collect(), &[requests], out)
    }

    /// Under "lagged", the most drafts that the next plan will verify. None while it would stop early instead.
    /// After a plan on a GPU, reading it waits for the current stream.
    #[getter]
    fn budget(&self, py: Python) -> Result<Option<usize>> {
        let (last, budget) = py.detach(|| {
            let state = self.state.lock();
            (state.last, state.host.budget())
        });
        let Location::Cuda(ordinal) = last else { return Ok(budget) };
        let cuda = open_cuda(py, ordinal, Some(Dtype::F32))?;
        cuda.run(py, || Ok(self.state.lock().gpus[&ordinal].1.budget(&cuda)?))
    }

    fn __repr__(&self) -> String {
        format!("Scheduler(policy='{}')", self.policy)
    }
}
