//! `dspark.Calibration`.

use std::path::PathBuf;

use dspark_core::backend::Dtype;
use dspark_core::backend::cuda::Kind;
use dspark_core::ensure;
use dspark_core::survival::{self, Calibration};
use pyo3::prelude::*;
use pyo3::types::PyType;

use crate::device::{Location, PyBackend, open_cuda};
use crate::dlpack::Array;
use crate::errors::Result;
use crate::outputs::{GpuOutput, Library};

/// Corrects a drafter's confidence by a temperature for each depth (sequential temperature scaling).
///
/// It can be compared, copied and pickled.
///
/// Args:
///     temperatures: K positive numbers. All ones change nothing.
///
/// Example:
///     ```python
///     calibration = dspark.Calibration([1.0, 1.0])
///     calibration.survival([[0.9, 0.5]])  # [[0.9, 0.45]]
///     ```
#[pyclass(name = "Calibration", module = "dspark", frozen, eq)]
#[derive(PartialEq)]
pub struct PyCalibration(pub Calibration);

#[pymethods]
impl PyCalibration {
    #[new]
    fn new(temperatures: Vec<f64>) -> Result<Self> {
        Ok(Self(Calibration::new(temperatures)?))
    }

    /// The temperature for each depth. One above 1 pulls a confidence towards a half.
    #[getter]
    fn temperatures(&self) -> Vec<f64> {
        self.0.temperatures().to_vec()
    }

    /// Returns the chance that each draft and all before it are accepted, [R, K].
    ///
    /// Args:
    ///     confidence: A draft's confidences, [R, K].
    ///     out: An earlier result of the same shape, to be written again.
    #[pyo3(signature = (confidence, *, out=None))]
    fn survival<'py>(
        &self,
        py: Python<'py>,
        confidence: &Bound<'py, PyAny>,
        out: Option<&Bound<'py, PyAny>>,
    ) -> Result<Bound<'py, PyAny>> {
        ensure!(
            !confidence.is_none(),
            Invalid,
            "confidence is None, since the drafter has no confidence head; use a Planner, or pass running acceptance rates by position"
        );
        let array = Array::anywhere("confidence", confidence, &["R", "K"])?;
        let (found, width) = (array.shape[1], self.0.temperatures().len());
        ensure!(found == width, Invalid, "confidence must have {width} columns, one for each temperature; got {found}");
        if let Location::Cuda(ordinal) = array.location {
            let cuda = open_cuda(py, ordinal, Some(Dtype::F32))?;
            let GpuOutput { object, array: survival } =
                Library::of(confidence)?.on_gpu(py, &cuda, Kind::F32, &array.shape, out)?;
            cuda.run(py, || {
                Ok(self.0.resident_survival(&cuda, array.values(&cuda)?, array.shape[0], survival.values(&cuda)?)?)
            })?;
            return Ok(object);
        }
        let survival = py.detach(|| Result::Ok(self.0.survival(&array.floats()?)?))?;
        Library::of(confidence)?.export_into(py, survival, &array.shape, out)
    }

    /// Fits the temperatures to N rounds that were verified at full length.
    ///
    /// Args:
    ///     confidence: Each round's confidences, [N, K].
    ///     accepted: How many drafts each round accepted, [N].
    #[staticmethod]
    fn fit(py: Python, confidence: &Bound<PyAny>, accepted: &Bound<PyAny>) -> Result<Self> {
        let confidence = Array::new("confidence", confidence, &["N", "K"])?;
        let accepted =
            Array::new("accepted", accepted, &["N"])?.expect(&confidence.shape[..1], "one count for each round")?;
        py.detach(|| Ok(Self(Calibration::fit(&confidence.floats()?, confidence.shape[1], &accepted.sizes()?)?)))
    }

    /// Reads a calibration.
    ///
    /// Args:
    ///     path: A JSON file from dspark, SGLang or TensorRT-LLM.
    #[staticmethod]
    fn load(path: PathBuf) -> Result<Self> {
        Ok(Self(Calibration::load(&path)?))
    }

    /// Writes a JSON file that dspark, SGLang and TensorRT-LLM can read.
    ///
    /// Args:
    ///     path: Where to write. Only an earlier calibration is replaced, and a failure leaves that whole.
    fn save(&self, path: PathBuf) -> Result<()> {
        Ok(self.0.save(&path)?)
    }

    /// Fails if `save` would refuse this path.
    #[staticmethod]
    fn _check_replaceable(path: PathBuf) -> Result<()> {
        Ok(Calibration::check_replaceable(&path)?)
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> (Bound<'py, PyType>, (Vec<f64>,)) {
        (py.get_type::<Self>(), (self.temperatures(),))
    }

    fn __repr__(&self) -> String {
        format!("Calibration({:.3?})", self.0.temperatures())
    }
}

/// The expected calibration error over 15 equal bins.
#[pyfunction]
pub fn calibration_error(predicted: Vec<f32>, happened: Vec<bool>) -> f64 {
    survival::calibration_error(predicted.into_iter().zip(happened))
}
