//! Loaded weights. These classes are private: `LLM` and `Drafter` put them together.

use std::path::PathBuf;
use std::sync::Arc;

use dspark_core::backend::Dtype;
use dspark_core::backend::cpu::{Cpu, find_match};
use dspark_core::checkpoint::DrafterConfig;
use dspark_core::draft::Network;
use dspark_core::engine::{Target, TargetInfo, check_fit};
use dspark_core::model::{Model, NativeTarget, Tables};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::calibration::PyCalibration;
use crate::callback::CallbackTarget;
use crate::dlpack::{Array, Library};
use crate::errors::{Result, invalid};

/// A backend, and the type that KV caches are kept in.
#[pyclass(module = "dspark._core", frozen)]
pub struct Device {
    pub backend: Cpu,
    pub kv_dtype: Dtype,
}

#[pymethods]
impl Device {
    #[new]
    pub fn new(device: &str, dtype: &str, threads: Option<usize>) -> Result<Self> {
        let kv_dtype = match dtype {
            "auto" | "float32" => Dtype::F32,
            "bfloat16" => Dtype::Bf16,
            _ => {
                return Err(invalid(format!("dtype must be \"auto\", \"float32\" or \"bfloat16\", got {dtype:?}")));
            }
        };
        dspark_core::ensure!(
            ["auto", "cpu"].contains(&device),
            Unsupported,
            "device {device:?} has no backend in this build; use device=\"cpu\""
        );
        Ok(Self { backend: threads.map_or_else(shared_backend, |threads| Ok(Cpu::new(Some(threads))?))?, kv_dtype })
    }

    #[getter]
    fn threads(&self) -> usize {
        self.backend.threads()
    }

    #[getter]
    fn simd(&self) -> &'static str {
        self.backend.level().name()
    }

    /// The seconds that the fastest of `passes` reads of that much memory takes.
    fn time_reading(&self, py: Python, size: usize, passes: usize) -> Result<f64> {
        Ok(py.detach(|| self.backend.time_reading(size, passes))?)
    }
}

/// One pool of threads for everything that does not ask for its own.
pub fn shared_backend() -> Result<Cpu> {
    static SHARED: Mutex<Option<Cpu>> = Mutex::new(None);
    let mut shared = SHARED.lock();
    let backend = shared.take().map_or_else(|| Cpu::new(None), Ok)?;
    Ok(shared.insert(backend).clone())
}

/// A native target's weights.
#[pyclass(module = "dspark._core", frozen)]
pub struct NativeModel {
    model: Arc<Model<Cpu>>,
    info: TargetInfo,
}

#[pymethods]
impl NativeModel {
    #[new]
    fn new(py: Python, device: &Device, folder: PathBuf) -> Result<Self> {
        let model = py.detach(|| Model::load(&device.backend, &folder))?;
        Ok(Self { info: model.info(device.kv_dtype), model: Arc::new(model) })
    }

    #[getter]
    fn vocab_size(&self) -> usize {
        self.info.vocab
    }

    #[getter]
    fn hidden_size(&self) -> usize {
        self.info.hidden
    }

    #[getter]
    fn num_layers(&self) -> usize {
        self.info.layers
    }

    #[getter]
    fn max_positions(&self) -> usize {
        self.info.max_positions
    }

    #[getter]
    fn token_bytes(&self) -> usize {
        self.info.page_bytes / dspark_core::backend::PAGE
    }

    #[allow(unused_variables)]
    fn tables(&self, device: &Device) -> PyTables {
        PyTables(self.model.tables.clone())
    }
}

/// The native model, or any object with the methods of `dspark._targets.Target`.
pub fn target(device: &Device, object: &Bound<PyAny>) -> Result<Box<dyn Target<Cpu>>> {
    Ok(match object.cast::<NativeModel>() {
        Ok(native) => Box::new(NativeTarget::new(&device.backend, native.get().model.clone(), device.kv_dtype)?),
        Err(_) => Box::new(CallbackTarget::new(object)?),
    })
}

/// A target's embedding and head.
#[pyclass(name = "Tables", module = "dspark._core", frozen)]
pub struct PyTables(Tables<Cpu>);

#[pymethods]
impl PyTables {
    #[new]
    fn new(py: Python, device: &Device, embedding: &Bound<PyAny>, head: Option<&Bound<PyAny>>) -> Result<Self> {
        let embedding = Array::new("the target's embedding", embedding, &["V", "d"])?;
        let head = head.map(|head| Array::new("the target's head", head, &["V", "d"])).transpose()?;
        py.detach(|| {
            let head = head.as_ref().map(|head| head.rows().map(|rows| rows.to_host())).transpose()?;
            Ok(Self(Tables::new(&device.backend, &embedding.rows()?.to_host(), head.as_ref())?))
        })
    }

    #[staticmethod]
    fn read(py: Python, device: &Device, folder: PathBuf) -> Result<Self> {
        Ok(Self(py.detach(|| Tables::read(&device.backend, &folder))?))
    }

    /// A few weights by which to tell this target from others of its shape.
    fn sample(&self, device: &Device) -> Result<Vec<f32>> {
        Ok(self.0.sample(&device.backend)?)
    }

    /// The embedding and the head, as f32 arrays.
    fn arrays<'py>(&self, py: Python<'py>, device: &Device) -> Result<Vec<Bound<'py, PyAny>>> {
        let shape = [self.0.vocab, self.0.hidden];
        let export = |matrix| Ok(Library::NumPy.export(py, self.0.read_matrix(&device.backend, matrix)?, &shape)?);
        let embedding: Result<_> = export(&self.0.embedding);
        let embedding = embedding?;
        let tied = Arc::ptr_eq(&self.0.embedding, &self.0.head);
        Ok(vec![embedding.clone(), if tied { embedding } else { export(&self.0.head)? }])
    }
}

/// A drafter's weights.
#[pyclass(name = "Network", module = "dspark._core", frozen)]
pub struct PyNetwork(pub Arc<Network<Cpu>>);

#[pymethods]
impl PyNetwork {
    #[new]
    fn new(
        py: Python,
        device: &Device,
        folder: PathBuf,
        target: Option<&PyTables>,
        real_tokens: Option<usize>,
    ) -> Result<Self> {
        let network =
            py.detach(|| Network::load(&device.backend, &folder, target.map(|tables| &tables.0), real_tokens))?;
        Ok(Self(Arc::new(network)))
    }

    /// Fails unless the folder's `config.json` is understood and, given a target, fits it.
    #[staticmethod]
    fn check(folder: PathBuf, target: Option<&Bound<PyAny>>, real_tokens: Option<usize>) -> Result<()> {
        let config = DrafterConfig::read(&folder)?;
        let Some(target) = target else { return Ok(()) };
        Ok(check_fit(&config, CallbackTarget::describe(target)?, real_tokens.unwrap_or(usize::MAX))?)
    }

    /// Whether the checkpoint leaves out tensors that its target must lend.
    #[staticmethod]
    fn borrows(folder: PathBuf) -> Result<bool> {
        Ok(Network::<Cpu>::borrows(&folder)?)
    }

    #[getter]
    fn target_name(&self) -> Option<String> {
        self.0.config.target_name.clone()
    }

    #[getter]
    fn target_sample(&self) -> Option<Vec<f32>> {
        self.0.config.target_sample.clone()
    }

    #[getter]
    fn has_confidence(&self) -> bool {
        self.0.config.confidence.is_some()
    }

    #[getter]
    fn calibration(&self) -> PyCalibration {
        PyCalibration(self.0.calibration.clone())
    }
}

/// The copy lookup after each prefix of `tokens`: rows of (token, length, distance, occurrences, votes).
#[pyfunction]
pub fn copy_matches<'py>(py: Python<'py>, tokens: &Bound<PyAny>) -> Result<Bound<'py, PyAny>> {
    let tokens: Vec<u32> = Array::new("tokens", tokens, &["T"])?.indices()?;
    let matches = (1..=tokens.len()).map(|end| find_match(&tokens[..end]));
    let fields = matches.flat_map(|m| [m.token, m.length, m.distance, m.occurrences, m.votes].map(i64::from));
    Ok(Library::NumPy.export(py, fields.collect(), &[tokens.len(), 5])?)
}
