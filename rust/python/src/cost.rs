//! `dspark.CostTable`.

use std::path::PathBuf;

use dspark_core::schedule::{CostTable, Load, Terms};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyType};

use crate::dlpack::Array;
use crate::errors::{Result, invalid};
use crate::results::{from_python, to_python};

/// How fast a target steps at some numbers of rows.
///
/// Step time is interpolated between them, and continues at the last slope beyond them. A table can be compared,
/// copied and pickled.
///
/// Args:
///     tokens: Increasing numbers of rows in a step.
///     steps_per_second: The rate at each of them.
///     seconds: The costs that do not depend on rows alone: any of `per_request`, `per_context_token`,
///         `per_row_and_context_token`, `draft`, `draft_per_request` and `draft_per_context_token`.
///
/// Example:
///     ```python
///     cost = dspark.CostTable([1, 8, 64], [60, 55, 9], seconds={"draft": 0.002})
///     cost.step_seconds(16)
///     ```
#[pyclass(name = "CostTable", module = "dspark", frozen, eq)]
#[derive(PartialEq)]
pub struct PyCostTable(pub CostTable);

#[pymethods]
impl PyCostTable {
    #[new]
    #[pyo3(signature = (tokens, steps_per_second, *, seconds=None))]
    fn new(tokens: &Bound<PyAny>, steps_per_second: Vec<f64>, seconds: Option<&Bound<PyDict>>) -> Result<Self> {
        let terms = seconds
            .map_or(Ok(Terms::default()), |seconds| from_python(seconds))
            .map_err(|e| invalid(format!("seconds is wrong: {e}")))?;
        Ok(Self(CostTable::new(Array::new("tokens", tokens, &["N"])?.sizes()?, &steps_per_second, terms)?))
    }

    /// The numbers of rows that the table lists.
    #[getter]
    fn tokens(&self) -> Vec<usize> {
        self.0.rows().to_vec()
    }

    /// The rate at each of `tokens`.
    #[getter]
    fn steps_per_second(&self) -> Vec<f64> {
        self.0.steps_per_second()
    }

    /// The costs that do not depend on rows alone, by name.
    #[getter]
    fn seconds<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        to_python(py, &self.0.terms)
    }

    /// Returns the time of one step of the target.
    ///
    /// Args:
    ///     rows: The rows in the step.
    ///     requests: How many requests share them.
    ///     context: How many cached tokens each of those requests has.
    #[pyo3(signature = (rows, *, requests=1, context=0))]
    fn step_seconds(&self, rows: u32, requests: u32, context: u32) -> f64 {
        let [rows, requests, context] = [rows, requests, context].map(|value| value as usize);
        self.0.step_seconds(Load { requests, rows, context: requests * context, row_context: rows * context })
    }

    /// Reads a table.
    ///
    /// Args:
    ///     path: A JSON file from `save`, from `dspark profile`, or in either of SGLang's forms.
    #[staticmethod]
    fn load(path: PathBuf) -> Result<Self> {
        Ok(Self(CostTable::load(&path)?))
    }

    /// Writes the table as JSON.
    ///
    /// Args:
    ///     path: Where to write. Only an earlier cost table is replaced, and a failure leaves that whole.
    ///     format: "dspark" or "sglang".
    #[pyo3(signature = (path, *, format="dspark"))]
    fn save(&self, path: PathBuf, format: &str) -> Result<()> {
        match format {
            "dspark" => Ok(self.0.save(&path)?),
            "sglang" => Ok(self.0.save_for_sglang(&path)?),
            _ => Err(invalid(format!("format must be \"dspark\" or \"sglang\", got {format:?}"))),
        }
    }

    /// Fails if `save` would refuse this path.
    #[staticmethod]
    fn _check_replaceable(path: PathBuf) -> Result<()> {
        Ok(CostTable::check_replaceable(&path)?)
    }

    /// The constructor's arguments do not hold all of a table that was loaded or learned, so its fields are pickled.
    fn __reduce__<'py>(&self, py: Python<'py>) -> PyResult<(Bound<'py, PyAny>, (Bound<'py, PyAny>,))> {
        Ok((py.get_type::<Self>().getattr("_from_fields")?, (to_python(py, &self.0)?,)))
    }

    #[classmethod]
    fn _from_fields(_class: &Bound<PyType>, fields: &Bound<PyAny>) -> PyResult<Self> {
        from_python(fields).map(Self)
    }

    fn __hash__(&self) -> usize {
        self.0.rows().iter().sum()
    }

    fn __repr__(&self) -> String {
        format!("CostTable(tokens={:?}, steps_per_second={:.2?})", self.0.rows(), self.0.steps_per_second())
    }
}
