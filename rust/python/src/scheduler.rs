//! `dspark.Scheduler`.

use dspark_core::ensure;
use dspark_core::schedule::{Candidates, CostTable, Load, RoundCost, Scheduler};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::cost::PyCostTable;
use crate::dlpack::{Array, Library, per_request};
use crate::errors::Result;

/// Chooses how many of each request's drafts to verify.
///
/// `policy` is "early-stop", "lagged", "auto", "fixed:N" or "threshold:X". Each is safe under every rule.
#[pyclass(name = "Scheduler", module = "dspark", frozen)]
pub struct PyScheduler {
    cost: CostTable,
    policy: String,
    /// Locked only while the GIL is released.
    scheduler: Mutex<Scheduler>,
}

#[pymethods]
impl PyScheduler {
    #[new]
    #[pyo3(signature = (cost, *, policy="early-stop"))]
    fn new(cost: &PyCostTable, policy: &str) -> Result<Self> {
        Ok(Self { cost: cost.0.clone(), scheduler: Mutex::new(Scheduler::new(policy.parse()?)), policy: policy.into() })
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
        let survival = Array::new("survival", survival, &["R", "K"])?;
        let (requests, width) = (survival.shape[0], survival.shape[1]);
        Candidates::check_size(requests, width)?;
        let limits = limits.map_or(Ok(vec![width; requests]), |limits| per_request("limits", limits, requests))?;
        ensure!(
            u32::try_from(other_rows).is_ok(),
            Invalid,
            "other_rows must be from 0 to {}, got {other_rows}",
            u32::MAX
        );
        let lengths = py.detach(|| {
            let survival = survival.floats()?;
            let falls = |row: &[f32]| row[0] <= 1.0 && row[width - 1] >= 0.0 && row.is_sorted_by(|a, b| a >= b);
            ensure!(
                survival.chunks(width.max(1)).all(falls),
                Invalid,
                "survival must hold probabilities that never rise along a row; make it with Calibration.survival(confidence)"
            );
            let base = Load { requests, rows: requests + other_rows as usize, ..Load::default() };
            let cost = RoundCost { table: &self.cost, base, spent: self.cost.draft_seconds(base), contexts: &[] };
            let candidates = Candidates { survival: &survival, width, limits: &limits, others: 0, may_search: false };
            Result::Ok(self.scheduler.lock().plan(candidates, &cost)?)
        })?;
        library.export_into(py, lengths.into_iter().map(|length| length as i64).collect(), &[requests], out)
    }

    /// Under "lagged", the most drafts that the next plan will verify. None while it would stop early instead.
    #[getter]
    fn budget(&self, py: Python) -> Option<usize> {
        py.detach(|| self.scheduler.lock().budget())
    }

    fn __repr__(&self) -> String {
        format!("Scheduler(policy='{}')", self.policy)
    }
}
