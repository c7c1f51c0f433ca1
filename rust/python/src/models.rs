//! Loaded weights. These classes are private: `LLM` and `Drafter` put them together.

use std::path::PathBuf;
use std::sync::Arc;

use dspark_core::backend::cpu::{Cpu, has_kernel};
use dspark_core::backend::{Activation, CopyIndex, Dtype, PAGE, Quantization};
use dspark_core::checkpoint::{DrafterConfig, Gguf, StoredChain};
use dspark_core::draft::{Ablations, MODEL_DRAFTS, Network, check_fit};
use dspark_core::model::{Model, NativeTarget, Tables, Target, TargetInfo, WeightCount};
use dspark_core::survival::Calibration;
use pyo3::prelude::*;

use crate::calibration::PyCalibration;
use crate::callback::{CallbackTarget, describe};
use crate::device::{Device, PyBackend, SharedWeights, with_backend};
use crate::dlpack::Array;
use crate::errors::{Result, invalid};
use crate::outputs::Library;
use crate::results::to_python;

/// The header of a GGUF file, or those of all the files of a split model.
#[pyclass(name = "Gguf", module = "dspark._core", frozen)]
pub struct PyGguf(Gguf);

#[pymethods]
impl PyGguf {
    #[new]
    fn new(py: Python, path: PathBuf) -> Result<Self> {
        Ok(Self(py.detach(|| Gguf::open(&path))?))
    }

    /// Returns all of its keys and values.
    fn metadata<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        to_python(py, self.0.metadata.fields())
    }

    /// Returns the model's sizes, under the keys of a `config.json`.
    fn config<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyAny>> {
        Ok(to_python(py, self.0.config()?.fields())?)
    }
}

/// A native target's weights.
#[pyclass(module = "dspark._core", frozen)]
pub struct NativeModel {
    model: SharedWeights,
    tables: SharedWeights,
    info: TargetInfo,
    weight_counts: Vec<WeightCount>,
    pub mtp_head: Option<StoredChain>,
    /// The device that it was given, with the type of KV cache that suits its weights.
    #[pyo3(get)]
    pub device: Device,
}

impl NativeModel {
    fn of<B: PyBackend>(device: &Device, backend: &B, model: Model<B>) -> Self {
        let weight_counts = model.weight_counts.clone();
        let is_quantized = weight_counts.iter().any(|counted| counted.encoding.quantization().is_some());
        let device = if is_quantized { device.for_quantized_weights() } else { device.clone() };
        let (info, tables) = (model.info(device.kv_dtype), SharedWeights::new(backend, model.tables.clone()));
        let mtp_head = model.mtp_head.clone();
        Self { info, tables, weight_counts, mtp_head, device, model: SharedWeights::new(backend, model) }
    }

    pub fn get<B: PyBackend>(&self, backend: &B) -> Result<Arc<Model<B>>> {
        self.model.get(backend, "the model")
    }
}

#[pymethods]
impl NativeModel {
    /// The most drafts that it makes in a round, as a draft model.
    #[classattr]
    const NUM_DRAFTS: usize = MODEL_DRAFTS;

    #[new]
    #[pyo3(signature = (device, path, quantization=None))]
    fn new(py: Python, device: &Device, path: PathBuf, quantization: Option<&str>) -> Result<Self> {
        let quantization = match quantization {
            None => None,
            Some("q8_0") => Some(Quantization::Q8_0),
            Some("q4_0") => Some(Quantization::Q4_0),
            Some(other) => return Err(invalid(format!("quantization must be \"q8_0\" or \"q4_0\", got {other:?}"))),
        };
        with_backend!(&device.backend, |backend| backend.load(py, || Ok(Self::of(
            device,
            backend,
            Model::load(backend, &path, quantization)?
        ))))
    }

    /// Loads a draft model, in the type in which it is fastest on the device.
    #[staticmethod]
    fn for_drafting(py: Python, device: &Device, path: PathBuf) -> Result<Self> {
        let quantization = device.fastest_for_drafter();
        with_backend!(&device.backend, |backend| backend.load(py, || Ok(Self::of(
            device,
            backend,
            Model::load_for_drafting(backend, &path, quantization)?
        ))))
    }

    /// The fields of a `dspark._loading.weight_types.WeightType`, for each type that its matrices were read in.
    #[getter]
    fn weight_types<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let describe = |&WeightCount { encoding, count }| {
            let quantization = encoding.quantization();
            serde_json::json!({
                "name": encoding.to_string(),
                "count": count,
                "is_quantized": quantization.is_some(),
                "has_cpu_kernel": quantization.is_none_or(has_kernel),
            })
        };
        to_python(py, &self.weight_counts.iter().map(describe).collect::<Vec<_>>())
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
        self.info.page_bytes / PAGE
    }

    #[getter]
    fn request_bytes(&self) -> usize {
        self.info.state.running_bytes
    }

    #[getter]
    fn has_mtp_head(&self) -> bool {
        self.mtp_head.is_some()
    }

    #[allow(unused_variables)]
    pub fn tables(&self, device: &Device) -> PyTables {
        PyTables(self.tables.clone())
    }
}

/// The native model, or any object with the methods of `dspark._support.targets.Target`.
pub fn target<B: PyBackend>(backend: &B, kv_dtype: Dtype, object: &Bound<PyAny>) -> Result<Box<dyn Target<B>>> {
    let Ok(native) = object.cast::<NativeModel>() else { return Ok(Box::new(CallbackTarget::new(backend, object)?)) };
    let model = native.get().get(backend)?;
    backend.run(object.py(), || Ok(Box::new(NativeTarget::new(backend, model, kv_dtype)?) as _))
}

/// A target's embedding and head.
#[pyclass(name = "Tables", module = "dspark._core", frozen)]
pub struct PyTables(SharedWeights);

impl PyTables {
    pub fn get<B: PyBackend>(&self, backend: &B) -> Result<Arc<Tables<B>>> {
        self.0.get(backend, "the target")
    }
}

#[pymethods]
impl PyTables {
    #[new]
    fn new(py: Python, device: &Device, embedding: &Bound<PyAny>, head: Option<&Bound<PyAny>>) -> Result<Self> {
        let embedding = Array::new("the target's embedding", embedding, &["V", "d"])?;
        let head = head.map(|head| Array::new("the target's head", head, &["V", "d"])).transpose()?;
        with_backend!(&device.backend, |backend| backend.load(py, || {
            let head = head.as_ref().map(|head| head.rows().map(|rows| rows.to_host())).transpose()?;
            Ok(Self(SharedWeights::new(
                backend,
                Tables::new(backend, &embedding.rows()?.to_host(), head.as_ref(), Activation::Plain)?,
            )))
        }))
    }

    #[staticmethod]
    fn read(py: Python, device: &Device, path: PathBuf) -> Result<Self> {
        with_backend!(&device.backend, |backend| backend
            .load(py, || Ok(Self(SharedWeights::new(backend, Tables::read(backend, &path)?)))))
    }

    /// The fields of a `dspark._loading.drafters.WeightSample`.
    fn sample<'py>(&self, py: Python<'py>, device: &Device) -> Result<Bound<'py, PyAny>> {
        let sample =
            with_backend!(&device.backend, |backend| backend.run(py, || Ok(self.get(backend)?.sample(backend)?)));
        Ok(to_python(py, &sample?)?)
    }

    /// The embedding and the head, as f32 arrays.
    fn arrays<'py>(&self, py: Python<'py>, device: &Device) -> Result<[Bound<'py, PyAny>; 2]> {
        with_backend!(&device.backend, |backend| {
            let tables = self.get(backend)?;
            let export = |matrix| {
                let values = backend.run(py, || Ok(tables.read_matrix(backend, matrix)?))?;
                Result::Ok(Library::Other.export(py, values, &[tables.vocab, tables.hidden])?)
            };
            let (embedding, tied) = (export(&tables.embedding)?, Arc::ptr_eq(&tables.embedding, &tables.head));
            Ok([embedding.clone(), if tied { embedding } else { export(&tables.head)? }])
        })
    }
}

/// A drafter's weights.
#[pyclass(name = "Network", module = "dspark._core", frozen)]
pub struct PyNetwork {
    network: SharedWeights,
    pub config: DrafterConfig,
    pub calibration: Calibration,
}

impl PyNetwork {
    pub fn get<B: PyBackend>(&self, backend: &B) -> Result<Arc<Network<B>>> {
        self.network.get(backend, "the drafter")
    }
}

#[pymethods]
impl PyNetwork {
    #[new]
    #[pyo3(signature = (device, folder, target, real_tokens, without, *, may_quantize=false))]
    fn new(
        py: Python,
        device: &Device,
        folder: PathBuf,
        target: Option<&PyTables>,
        real_tokens: Option<usize>,
        without: Vec<String>,
        may_quantize: bool,
    ) -> Result<Self> {
        let lacks = |part| without.iter().any(|name| name == part);
        let without = Ablations { copying: lacks("copying"), sequential: lacks("sequential") };
        let quantization = device.fastest_for_drafter().filter(|_| may_quantize);
        with_backend!(&device.backend, |backend| backend.load(py, || {
            let tables = target.map(|tables| tables.get(backend)).transpose()?;
            let network = Network::load(backend, &folder, tables.as_deref(), real_tokens, without, quantization)?;
            let (config, calibration) = (network.config.clone(), network.calibration.clone());
            Ok(Self { network: SharedWeights::new(backend, network), config, calibration })
        }))
    }

    /// Fails unless the folder's `config.json` is understood and, given a target, fits it.
    #[staticmethod]
    fn check(folder: PathBuf, target: Option<&Bound<PyAny>>, real_tokens: Option<usize>) -> Result<()> {
        let config = DrafterConfig::read(&folder)?;
        let Some(target) = target else { return Ok(()) };
        Ok(check_fit(&config, describe(target)?, real_tokens.unwrap_or(usize::MAX))?)
    }

    /// The fields of a `dspark._loading.drafters.DrafterSpec`.
    #[staticmethod]
    fn describe(py: Python<'_>, folder: PathBuf) -> Result<Bound<'_, PyAny>> {
        Ok(to_python(py, &DrafterConfig::read(&folder)?.describe())?)
    }

    /// Whether the checkpoint leaves out tensors that its target must lend.
    #[staticmethod]
    fn borrows(folder: PathBuf) -> Result<bool> {
        Ok(Network::<Cpu>::borrows(&folder)?)
    }

    #[getter]
    fn target_name(&self) -> Option<String> {
        self.config.target_name.clone()
    }

    #[getter]
    fn target_sample(&self) -> Option<Vec<f32>> {
        self.config.target_sample.clone()
    }

    #[getter]
    fn target_sample_tolerance(&self) -> f32 {
        self.config.target_sample_tolerance
    }

    #[getter]
    fn has_confidence(&self) -> bool {
        self.config.confidence.is_some()
    }

    #[getter]
    fn calibration(&self) -> PyCalibration {
        PyCalibration(self.calibration.clone())
    }
}

/// The copy lookup after each prefix of `tokens`: rows of (token, length, distance, occurrences, votes).
#[pyfunction]
pub fn copy_matches<'py>(py: Python<'py>, tokens: &Bound<PyAny>) -> Result<Bound<'py, PyAny>> {
    let tokens: Vec<u32> = Array::new("tokens", tokens, &["T"])?.indices()?;
    let index = CopyIndex::default();
    let matches = tokens.iter().enumerate().map(|(position, &token)| {
        index.extend_to(&tokens[..position]);
        index.find(&[token])
    });
    let fields = matches.flat_map(|m| [m.token, m.length, m.distance, m.occurrences, m.votes].map(i64::from));
    Ok(Library::Other.export(py, fields.collect(), &[tokens.len(), 5])?)
}
