//! Where work runs: the two backends behind one Python class.

use std::any::Any;
use std::path::PathBuf;
use std::sync::Arc;

use dspark_core::backend::cpu::Cpu;
use dspark_core::backend::cuda::{self, Cuda};
use dspark_core::backend::{Backend, Dtype, Quantization, with_loading_threads};
use dspark_core::{Error, ensure};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::errors::{Result, invalid};
use crate::hooks::hooks;

/// Where memory is.
#[derive(Clone, Copy, PartialEq)]
pub enum Location {
    Host,
    Cuda(usize),
}

impl std::fmt::Display for Location {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Host => write!(f, "cpu"),
            Self::Cuda(ordinal) => write!(f, "cuda:{ordinal}"),
        }
    }
}

/// Returns PyTorch's current stream if it uses CUDA, and otherwise the default one, which is 0.
pub fn current_stream(py: Python, ordinal: usize) -> PyResult<usize> {
    hooks()?.current_stream.bind(py).call1((ordinal,))?.extract()
}

/// Loads NVIDIA's libraries, and returns the folder for compiled kernels.
fn prepare_cuda(py: Python) -> PyResult<Option<PathBuf>> {
    hooks()?.prepare_cuda.bind(py).call0()?.extract()
}

/// Opens a backend with working memory of its own.
pub fn open_cuda(py: Python, ordinal: usize, dtype: Option<Dtype>) -> Result<Cuda> {
    // With no driver there is no need to load the rest.
    let cache = py.detach(cuda::count).map(|_| prepare_cuda(py))??;
    Ok(py.detach(|| Cuda::new(ordinal, dtype, cache.as_deref()))?)
}

/// Returns the one pool of threads that serves everything that does not ask for its own.
pub fn shared_cpu() -> Result<Cpu> {
    static SHARED: Mutex<Option<Cpu>> = Mutex::new(None);
    let mut shared = SHARED.lock();
    let backend = shared.take().map_or_else(|| Cpu::new(None), Ok)?;
    Ok(shared.insert(backend).clone())
}

/// A backend, as a Python caller uses it.
pub trait PyBackend: Backend {
    fn location(&self) -> Location;
    /// Runs `work` without the GIL, and on a GPU on the caller's stream.
    fn run<T: Send>(&self, py: Python, work: impl FnOnce() -> Result<T> + Send) -> Result<T>;
    /// As `run`, for work that reads, converts or packs weights, and so needs threads for that.
    fn load<T: Send>(&self, py: Python, work: impl FnOnce() -> Result<T> + Send) -> Result<T>;
}

impl PyBackend for Cpu {
    fn location(&self) -> Location {
        Location::Host
    }

    fn run<T: Send>(&self, py: Python, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        py.detach(work)
    }

    fn load<T: Send>(&self, py: Python, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        py.detach(|| with_loading_threads(self.threads(), work))?
    }
}

impl PyBackend for Cuda {
    fn location(&self) -> Location {
        Location::Cuda(self.ordinal())
    }

    fn run<T: Send>(&self, py: Python, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        let stream = current_stream(py, self.ordinal())?;
        py.detach(|| self.on_stream(stream, work))
    }

    fn load<T: Send>(&self, py: Python, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        let stream = current_stream(py, self.ordinal())?;
        let threads = std::thread::available_parallelism().map_or(1, usize::from);
        py.detach(|| with_loading_threads(threads, || self.on_stream(stream, work)))?
    }
}

/// Something that has a form for each backend.
#[derive(Clone)]
pub enum PerBackend<C, G> {
    Cpu(C),
    Cuda(G),
}

/// Runs the same code on either form.
macro_rules! with_backend {
    ($value:expr, |$form:pat_param| $body:expr) => {
        match $value {
            $crate::device::PerBackend::Cpu($form) => $body,
            $crate::device::PerBackend::Cuda($form) => $body,
        }
    };
}
pub(crate) use with_backend;

/// Weights on either backend.
#[derive(Clone)]
pub struct SharedWeights {
    location: Location,
    weights: Arc<dyn Any + Send + Sync>,
}

impl SharedWeights {
    pub fn new(backend: &impl PyBackend, weights: impl Any + Send + Sync) -> Self {
        Self { location: backend.location(), weights: Arc::new(weights) }
    }

    /// Returns the weights, and fails unless they are where `backend` is.
    pub fn get<T: Any + Send + Sync>(&self, backend: &impl PyBackend, what: &str) -> Result<Arc<T>> {
        let (own, wanted) = (self.location, backend.location());
        let weights = self.weights.clone().downcast().ok().filter(|_| own == wanted);
        weights.ok_or_else(|| {
            invalid(format!("{what} is on {own}, and is needed on {wanted}; load it with device=\"{wanted}\""))
        })
    }
}

/// A backend, and the type that KV caches are kept in. It is internal.
///
/// Args:
///     device: "cpu" or "cuda:N".
///     dtype: "auto", "float32" or "bfloat16".
///     threads: The size of a pool of threads of its own, or None to share the process's pool.
#[pyclass(module = "dspark._core", frozen)]
#[derive(Clone)]
pub struct Device {
    pub backend: PerBackend<Cpu, Cuda>,
    pub kv_dtype: Dtype,
    /// Whether the user has left the type to us.
    is_automatic: bool,
}

impl Device {
    /// Returns this device as it runs a quantised model. Unless the user has chosen a type, a CPU then keeps the KV cache
    /// in f16, as llama.cpp does: that rounds far less than the 8-bit inputs of the products do.
    pub fn for_quantized_weights(&self) -> Self {
        let is_cpu = matches!(self.backend, PerBackend::Cpu(_));
        Self { kv_dtype: if is_cpu && self.is_automatic { Dtype::F16 } else { self.kv_dtype }, ..self.clone() }
    }

    /// Returns the type in which a drafter is fastest here, or `None` if that is the type that it is stored in.
    pub fn fastest_for_drafter(&self) -> Option<Quantization> {
        matches!(&self.backend, PerBackend::Cpu(cpu) if cpu.level().has_byte_dots()).then_some(Quantization::Q8_0)
    }

    fn cpu(&self) -> Result<&Cpu> {
        match &self.backend {
            PerBackend::Cpu(cpu) => Ok(cpu),
            PerBackend::Cuda(_) => Err(invalid("only a CPU's limits can be measured here".into())),
        }
    }
}

#[pymethods]
impl Device {
    #[new]
    fn new(py: Python, device: &str, dtype: &str, threads: Option<usize>) -> Result<Self> {
        ensure!(
            ["auto", "float32", "bfloat16"].contains(&dtype),
            Invalid,
            "dtype must be \"auto\", \"float32\" or \"bfloat16\", got {dtype:?}"
        );
        let dtype = (dtype != "auto").then_some(if dtype == "float32" { Dtype::F32 } else { Dtype::Bf16 });
        if device == "cpu" {
            let cpu = threads.map_or_else(shared_cpu, |threads| Ok(Cpu::new(Some(threads))?))?;
            let cpu = if dtype == Some(Dtype::Bf16) { cpu.in_bfloat16() } else { cpu };
            return Ok(Self {
                backend: PerBackend::Cpu(cpu),
                kv_dtype: dtype.unwrap_or(Dtype::F32),
                is_automatic: dtype.is_none(),
            });
        }
        let ordinal = device.strip_prefix("cuda:").and_then(|ordinal| ordinal.parse().ok()).ok_or_else(|| {
            Error::Unsupported(format!(
                "dspark has no backend for device {device:?}; use \"cpu\", \"cuda\" or \"cuda:N\""
            ))
        })?;
        let cuda = open_cuda(py, ordinal, dtype)?;
        Ok(Self { kv_dtype: cuda.operand_dtype(), backend: PerBackend::Cuda(cuda), is_automatic: dtype.is_none() })
    }

    /// Either "cpu" or "cuda:N".
    #[getter]
    fn name(&self) -> String {
        with_backend!(&self.backend, |backend| backend.location().to_string())
    }

    /// The type that KV caches are kept in: "float32", "float16" or "bfloat16".
    #[getter]
    fn dtype(&self) -> &'static str {
        match self.kv_dtype {
            Dtype::F32 => "float32",
            Dtype::F16 => "float16",
            Dtype::Bf16 => "bfloat16",
        }
    }

    /// The instruction set and the threads, or the GPU's name.
    #[getter]
    fn details(&self) -> Result<String> {
        match &self.backend {
            PerBackend::Cpu(cpu) => {
                let dots = if cpu.uses_dots() { " with bf16 dot products" } else { "" };
                Ok(format!("{}{dots}, {} threads", cpu.level().name(), cpu.threads()))
            }
            PerBackend::Cuda(cuda) => Ok(cuda.name()?),
        }
    }

    /// Returns a GPU's free memory, or None for the CPU.
    fn free_bytes(&self) -> Result<Option<usize>> {
        match &self.backend {
            PerBackend::Cpu(_) => Ok(None),
            PerBackend::Cuda(cuda) => Ok(Some(cuda.free_bytes()?)),
        }
    }

    /// Returns the seconds that the fastest of `passes` reads of `size` bytes of host memory takes.
    fn time_reading(&self, py: Python, size: usize, passes: usize) -> Result<f64> {
        let cpu = self.cpu()?;
        Ok(py.detach(|| cpu.time_reading(size, passes))?)
    }

    /// Measures the processor's peak rate of arithmetic.
    fn peak_flops(&self, py: Python) -> Result<f64> {
        let cpu = self.cpu()?;
        Ok(py.detach(|| cpu.peak_flops()))
    }

    /// Returns how many GPUs there are. If there is none, it raises an error that says why.
    #[staticmethod]
    fn count_gpus(py: Python) -> Result<usize> {
        Ok(py.detach(cuda::count)?)
    }

    /// Compiles the CUDA kernels for an architecture such as 90, with no GPU, and returns the compiler's report.
    #[staticmethod]
    fn compile_kernels(py: Python, architecture: u32) -> Result<String> {
        prepare_cuda(py)?;
        Ok(py.detach(|| cuda::compile(architecture))?.1)
    }
}
