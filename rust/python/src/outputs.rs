//! Results as tensors of the caller's library, on the host or on a GPU.

use std::sync::Arc;

use dlpark::ffi::{DLDataType, DLDevice, DLManagedTensor, DLManagedTensorVersioned};
use dlpark::metadata::Dynamic;
use dlpark::python::{CudaStreamRequest, DlpackExporter, ExportRequest, export_dlpack};
use dlpark::{DlpackFlags, Managed, ManagedTensorBase};
use dspark_core::backend::Backend;
use dspark_core::backend::cuda::{Buffer, Cuda, Kind};
use dspark_core::ensure;
use numpy::PyArrayMethods;
use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::device::PyBackend;
use crate::dlpack::Array;
use crate::errors::{AnyError, Result, invalid};
use crate::hooks::hooks;

/// The library whose tensors a call returns.
#[derive(Clone, Copy, PartialEq)]
pub enum Library {
    Torch,
    /// NumPy on the host, and [`DeviceArray`] on a GPU.
    Other,
}

/// A tensor on a GPU that a kernel is about to fill.
pub struct GpuOutput<'py> {
    /// The caller gets this.
    pub object: Bound<'py, PyAny>,
    /// The kernel writes through this.
    pub array: Array,
}

impl Library {
    /// Returns the library of `object`, without importing torch.
    pub fn of(object: &Bound<PyAny>) -> PyResult<Self> {
        let is_torch = object.hasattr(pyo3::intern!(object.py(), "__torch_function__"))?;
        Ok(if is_torch { Self::Torch } else { Self::Other })
    }

    /// Does as [`Library::export`], or writes into `out`, which is an earlier result of the same shape.
    pub fn export_into<'py, T: numpy::Element>(
        self,
        py: Python<'py>,
        values: Vec<T>,
        shape: &[usize],
        out: Option<&Bound<'py, PyAny>>,
    ) -> Result<Bound<'py, PyAny>> {
        let Some(out) = out else { return Ok(self.export(py, values, shape)?) };
        let result = Self::of(out)?.export(py, values, shape)?;
        let same = |name| out.getattr(name).and_then(|own| own.eq(result.getattr(name)?)).unwrap_or(false);
        ensure!(same("shape") && same("dtype"), Invalid, "out must be an earlier result of the same shape, {shape:?}");
        out.set_item(py.Ellipsis(), result)
            .map_err(|e| invalid(format!("out cannot be written ({e}); pass an earlier result")))?;
        Ok(out.clone())
    }

    /// Makes a host tensor that owns `values`.
    pub fn export<'py, T: numpy::Element>(
        self,
        py: Python<'py>,
        values: Vec<T>,
        shape: &[usize],
    ) -> PyResult<Bound<'py, PyAny>> {
        let array = numpy::PyArray1::from_vec(py, values).reshape(shape)?.into_any();
        match self {
            Self::Other => Ok(array),
            Self::Torch => {
                py.import(pyo3::intern!(py, "torch"))?.call_method1(pyo3::intern!(py, "from_numpy"), (array,))
            }
        }
    }

    /// Returns an i64 or f32 tensor on a GPU for a kernel to fill: a new one, or `out` if that fits.
    pub fn on_gpu<'py>(
        self,
        py: Python<'py>,
        cuda: &Cuda,
        kind: Kind,
        shape: &[usize],
        out: Option<&Bound<'py, PyAny>>,
    ) -> Result<GpuOutput<'py>> {
        let object = match (out, self) {
            (Some(out), _) => out.clone(),
            (None, Self::Torch) => {
                hooks()?.empty_torch_tensor.bind(py).call1((shape, kind == Kind::I64, cuda.ordinal()))?
            }
            (None, Self::Other) => {
                let mut buffer = Buffer::default();
                cuda.run(py, || Ok(cuda.resize(&mut buffer, shape.iter().product::<usize>() * kind.size())?))?;
                let array = DeviceArray { cuda: cuda.clone(), buffer: Arc::new(buffer), kind, shape: shape.to_vec() };
                Bound::new(py, array)?.into_any()
            }
        };
        let array = Array::anywhere("out", &object, &["R", "K", "V"][..shape.len()])?;
        ensure!(
            array.location == cuda.location() && array.shape == shape && array.is_writable_as(kind),
            Invalid,
            "out must be an earlier result on {} of the same shape, {shape:?}",
            cuda.location()
        );
        Ok(GpuOutput { object, array })
    }
}

/// A result on a GPU, for a caller that did not pass torch tensors.
///
/// Any library reads it in place with its `from_dlpack`.
///
/// Example:
///     ```python
///     tokens = cupy.from_dlpack(verdict.tokens)
///     ```
#[pyclass(module = "dspark._core", frozen)]
pub struct DeviceArray {
    cuda: Cuda,
    buffer: Arc<Buffer<u8>>,
    kind: Kind,
    shape: Vec<usize>,
}

impl DeviceArray {
    fn managed<M: ManagedTensorBase>(&self) -> PyResult<Managed<M>> {
        let shape: Vec<i64> = self.shape.iter().map(|&size| size as i64).collect();
        let prepared = Dynamic::compact(shape).prepare_as::<M>().map_err(|e| PyBufferError::new_err(e.to_string()))?;
        let mut tensor = prepared.initialize(self.buffer.clone());
        let dtype = if self.kind == Kind::I64 { DLDataType::of::<i64>() } else { DLDataType::of::<f32>() };
        tensor.set_device(self.device()).set_dtype(dtype).set_data(self.buffer.address() as _);
        // SAFETY: the buffer holds a contiguous tensor of this shape and type, and the export keeps it alive.
        Ok(unsafe { tensor.finish() })
    }
}

impl DlpackExporter for DeviceArray {
    fn device(&self) -> DLDevice {
        DLDevice::cuda(self.cuda.ordinal() as i32)
    }

    fn flags(&self) -> DlpackFlags {
        DlpackFlags::empty()
    }

    fn prepare_export(&self, _: Python, request: &ExportRequest) -> PyResult<()> {
        let stream = match request.cuda_stream()? {
            CudaStreamRequest::NoSync => return Ok(()),
            CudaStreamRequest::Omitted | CudaStreamRequest::LegacyDefault => 0,
            CudaStreamRequest::PerThreadDefault => 2,
            CudaStreamRequest::Pointer(stream) => stream,
        };
        Ok(self.cuda.hand_over(stream).map_err(AnyError::from)?)
    }

    fn export_legacy(&self, _: Python) -> PyResult<Managed<DLManagedTensor>> {
        self.managed()
    }

    fn export_versioned(&self, _: Python) -> PyResult<Managed<DLManagedTensorVersioned>> {
        self.managed()
    }
}

#[pymethods]
impl DeviceArray {
    #[pyo3(signature = (*, stream=None, max_version=None, dl_device=None, copy=None))]
    fn __dlpack__(
        &self,
        py: Python,
        stream: Option<&Bound<PyAny>>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(u32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Py<PyAny>> {
        export_dlpack(self, py, ExportRequest::parse(stream, max_version, dl_device, copy)?)
    }

    fn __dlpack_device__(&self) -> (u32, i32) {
        (self.device().device_type.0, self.device().device_id)
    }

    /// The size of each axis.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, &self.shape)
    }

    /// Waits for the stream, and copies the values to the host as nested lists.
    fn tolist<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyAny>> {
        let bytes = self.cuda.run(py, || Ok(self.cuda.download(&self.buffer)?))?;
        let array = numpy::PyArray1::from_vec(py, bytes).call_method1("view", (self.dtype(),))?;
        Ok(array.call_method1("reshape", (&self.shape,))?.call_method0("tolist")?)
    }

    /// The type of the elements: "int64" or "float32".
    #[getter]
    fn dtype(&self) -> &'static str {
        if self.kind == Kind::I64 { "int64" } else { "float32" }
    }

    fn __repr__(&self) -> String {
        format!("DeviceArray(shape={:?}, dtype='{}', device='{}')", self.shape, self.dtype(), self.cuda.location())
    }
}
