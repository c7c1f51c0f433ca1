//! `dspark.Planner`.

use dspark_core::ensure;
use dspark_core::schedule::{Report, StackPlanner};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::batch::{Batch, row_count};
use crate::calibration::PyCalibration;
use crate::cost::PyCostTable;
use crate::dlpack::Array;
use crate::draft::PyDraft;
use crate::errors::Result;

/// Decides when to draft and how many drafts to verify, as the engine's "auto" schedule does.
///
/// It learns what your steps cost from the times that you report, and corrects the drafter's confidence by what is
/// accepted. When drafting does not pay it pauses, and probes now and then. A round is `should_draft`, then `plan`
/// if that returned True, then `observe`. A call out of order, or with a bad value, raises and changes nothing.
///
/// It works on the host. It copies any input that is on a GPU, which waits for the current stream.
///
/// Args:
///     calibration: The drafter's calibration. For a drafter that has none, pass `Calibration([1.0] * K)`.
///     cost: A table to use as it is. Without one, the cost is learned: a warm-up of six rounds verifies forced
///         lengths, at the start and whenever the batch has a size unlike any before.
///
/// Example:
///     ```python
///     planner = dspark.Planner(drafter.calibration)
///     if planner.should_draft(context_lengths):
///         draft = drafter.propose(slots, anchors, params)
///         lengths = planner.plan(draft, params)
///     ...  # Run the target, and verify.
///     planner.observe(verdict.accepted, step_seconds=0.020, draft_seconds=0.002)
///     ```
#[pyclass(name = "Planner", module = "dspark", frozen)]
pub struct PyPlanner {
    num_drafts: usize,
    learns_cost: bool,
    /// It is locked only while the GIL is released.
    planner: Mutex<StackPlanner>,
}

#[pymethods]
impl PyPlanner {
    #[new]
    #[pyo3(signature = (calibration, cost=None))]
    fn new(calibration: &PyCalibration, cost: Option<&PyCostTable>) -> Result<Self> {
        let planner = StackPlanner::new(calibration.0.clone(), cost.map(|cost| cost.0.clone()))?;
        let num_drafts = calibration.0.temperatures().len();
        Ok(Self { num_drafts, learns_cost: cost.is_none(), planner: Mutex::new(planner) })
    }

    /// Begins a round, and returns whether to draft for the whole batch in it.
    ///
    /// Args:
    ///     context_lengths: How many tokens the target has cached for each decoding request, [R].
    ///     prompt_rows: How many rows of prompts share the target's step.
    ///     prompts_waiting: Whether more prompts are queueing for rows. Drafts would only delay them.
    #[pyo3(signature = (context_lengths, *, prompt_rows=0, prompts_waiting=false))]
    fn should_draft(&self, context_lengths: &Bound<PyAny>, prompt_rows: i64, prompts_waiting: bool) -> Result<bool> {
        let (py, prompt_rows) = (context_lengths.py(), row_count("prompt_rows", prompt_rows)?);
        let contexts = Array::anywhere("context_lengths", context_lengths, &["R"])?.into_host(py)?.sizes()?;
        Ok(py.detach(|| self.planner.lock().should_draft(contexts, prompt_rows, prompts_waiting))?)
    }

    /// Returns how many of each request's drafts to verify, [R], on the host.
    ///
    /// Args:
    ///     draft: The round's drafts, with a row for each of `context_lengths`. They need no confidence.
    ///     params: The options that you will pass to `Verifier.verify`. Their rules decide whether a full search
    ///         leaves the output exact.
    ///     limits: The most drafts that each request may verify, [R].
    #[pyo3(signature = (draft, params=None, *, limits=None))]
    fn plan<'py>(
        &self,
        py: Python<'py>,
        draft: &PyDraft,
        params: Option<&Bound<PyAny>>,
        limits: Option<&Bound<PyAny>>,
    ) -> Result<Bound<'py, PyAny>> {
        let [requests, width] = draft.shape;
        let rules = Batch::copied_to_host(py, params, requests)?.known_rules();
        let limits = match Array::optional("limits", limits, requests)? {
            Some(limits) => limits.into_host(py)?.sizes()?,
            None => vec![width; requests],
        };
        let drafts = draft.for_planning(py, &rules)?;
        let lengths = py.detach(|| self.planner.lock().plan(drafts, width, rules, &limits))?;
        Ok(draft.library.export(py, lengths.into_iter().map(|length| length as i64).collect(), &[requests])?)
    }

    /// Ends the round, and learns from it.
    ///
    /// The times are needed only if the cost is learned. On a GPU they must cover the work, and not just its launch.
    ///
    /// Args:
    ///     accepted: `Verdict.accepted`, [R]. A round that did not draft may leave it out.
    ///     step_seconds: The time of all of the round but drafting: the target, verification and `Drafter.extend`.
    ///     draft_seconds: The time that drafting took. A round that did not draft may leave it out.
    #[pyo3(signature = (accepted=None, *, step_seconds=None, draft_seconds=None))]
    fn observe(
        &self,
        py: Python,
        accepted: Option<&Bound<PyAny>>,
        step_seconds: Option<f64>,
        draft_seconds: Option<f64>,
    ) -> Result<()> {
        let accepted = accepted.map(|accepted| {
            let counts = Array::anywhere("accepted", accepted, &["R"])?.into_host(py)?.integers()?;
            ensure!(counts.iter().all(|&count| i64::try_from(count).is_ok()), Invalid, "accepted must fit in int64");
            Result::Ok(counts.into_iter().map(|count| count as i64).collect::<Vec<_>>())
        });
        let accepted = accepted.transpose()?;
        let report = Report { accepted: accepted.as_deref(), step_seconds, draft_seconds };
        Ok(py.detach(|| self.planner.lock().observe(&report))?)
    }

    /// Drops a round that failed before `observe`, so that the next can begin. It is safe to call at any time.
    fn cancel(&self, py: Python) {
        py.detach(|| self.planner.lock().cancel());
    }

    /// The cost table as it stands, or None until the first warm-up has ended.
    #[getter]
    fn cost(&self, py: Python) -> Option<PyCostTable> {
        py.detach(|| self.planner.lock().cost().cloned()).map(PyCostTable)
    }

    fn __repr__(&self) -> String {
        let cost = if self.learns_cost { "learned" } else { "fixed" };
        format!("Planner(num_drafts={}, cost='{cost}')", self.num_drafts)
    }
}
