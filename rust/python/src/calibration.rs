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
use crate::outputs::Library;

/// Sequential temperature scaling: one temperature for each draft's confidence.
#[pyclass(name = "Calibration", module = "dspark", frozen, eq)]
#[derive(PartialEq)]
pub struct PyCalibration(pub Calibration);

#[pymethods]
impl PyCalibration {
    #[new]
    fn new(temperatures: Vec<f64>) -> Result<Self> {
        Ok(Self(Calibration::new(temperatures)?))
    }

    /// One for each draft. Above 1 pulls a confidence towards a half.
    #[getter]
    fn temperatures(&self) -> Vec<f64> {
        self.0.temperatures().to_vec()
    }

    /// The chance that each prefix is accepted, [R, K], from the confidences [R, K].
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
            "confidence is None, since the drafter has no confidence head; pass running acceptance rates by position"
        );
        let array = Array::anywhere("confidence", confidence, &["R", "K"])?;
        let (found, width) = (array.shape[1], self.0.temperatures().len());
        ensure!(found == width, Invalid, "confidence must have {width} columns, one for each temperature; got {found}");
        if let Location::Cuda(ordinal) = array.place {
            let cuda = open_cuda(py, ordinal, Some(Dtype::F32))?;
            let (result, survival) = Library::of(confidence)?.on_gpu(py, &cuda, (Kind::F32, &array.shape), out)?;
            cuda.run(py, || {
                Ok(cuda.survival(&self.0, array.values(&cuda)?, array.shape[0], survival.values(&cuda)?)?)
            })?;
            return Ok(result);
        }
        let survival = py.detach(|| Result::Ok(self.0.survival(&array.floats()?)?))?;
        Library::of(confidence)?.export_into(py, survival, &array.shape, out)
    }

    /// Fits to N rounds that were verified at full length: confidences [N, K], and drafts accepted [N].
    #[staticmethod]
    fn fit(py: Python, confidence: &Bound<PyAny>, accepted: &Bound<PyAny>) -> Result<Self> {
        let confidence = Array::new("confidence", confidence, &["N", "K"])?;
        let accepted =
            Array::new("accepted", accepted, &["N"])?.expect(&confidence.shape[..1], "one count for each round")?;
        py.detach(|| Ok(Self(Calibration::fit(&confidence.floats()?, confidence.shape[1], &accepted.sizes()?)?)))
    }

    /// Reads a JSON file from dspark, SGLang or TensorRT-LLM.
    #[staticmethod]
    fn load(path: PathBuf) -> Result<Self> {
        Ok(Self(Calibration::load(&path)?))
    }

    /// Writes a JSON file. It replaces only an earlier calibration, and a failure leaves that whole.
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
