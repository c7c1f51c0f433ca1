//! Tensors from Python, read in place through DLPack.

use std::sync::Arc;

use dlpark::DlpackFlags;
use dlpark::ffi::{DLDataTypeCode, DLDevice, DLDeviceType};
use dlpark::python::{DlpackStream, ImportRequest, ImportedDlpack, StreamArg};
use dspark_core::backend::cpu::Cpu;
use dspark_core::backend::cuda::{Cuda, Kind, Values};
use dspark_core::backend::{Dtype, Rows};
use dspark_core::{Error, ensure};
use pyo3::exceptions::{PyBufferError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::IntoPyDict;

use crate::device::{Location, PyBackend, current_stream, open_cuda};
use crate::errors::{Result, invalid};
use crate::outputs::Library;

/// The most elements that an input may have when it has to be copied. An expanded view can claim any number.
const MAX_COPIED: usize = 1 << 32;

/// The stream that a call will queue its work on.
struct Stream(usize);

// SAFETY: it is the caller's current stream on that device, and `stream::cuda` encodes it as DLPack asks.
unsafe impl DlpackStream for Stream {
    fn as_python_arg(&self, _: Python, _: DLDevice) -> PyResult<StreamArg> {
        Ok(dlpark::python::consumer::stream::cuda(self.0 as _))
    }

    /// A producer on another stream is asked, through `__dlpack__`, to order itself before ours.
    unsafe fn wait_for_producer(&self, _: DLDevice, producer: *mut std::ffi::c_void) -> PyResult<bool> {
        Ok(producer as usize == self.0)
    }
}

/// A validated tensor, kept alive for as long as this value. On a GPU it is ready on the caller's current stream.
pub struct Array {
    pub name: &'static str,
    pub location: Location,
    pub shape: Vec<usize>,
    /// In elements.
    strides: Vec<isize>,
    start: *const u8,
    kind: Kind,
    owner: Arc<ImportedDlpack>,
    /// After [`Array::into_host`] has copied the elements from a GPU, `start` points into this.
    host_copy: Arc<[u8]>,
}

// SAFETY: the host only reads the memory, and DLPack requires deleters to work from any thread.
unsafe impl Send for Array {}
// SAFETY: as for `Send`.
unsafe impl Sync for Array {}

impl Array {
    /// Does as [`Array::anywhere`], for a tensor that must be on the host.
    pub fn new(name: &'static str, object: &Bound<PyAny>, axes: &[&str]) -> Result<Self> {
        let array = Self::anywhere(name, object, axes)?;
        array.check_location(Location::Host)?;
        Ok(array)
    }

    /// Takes a tensor with one value for each request.
    pub fn per_request(name: &'static str, object: &Bound<PyAny>, requests: usize) -> Result<Self> {
        Self::anywhere(name, object, &["R"])?.expect(&[requests], "one for each request")
    }

    pub fn optional(name: &'static str, object: Option<&Bound<PyAny>>, requests: usize) -> Result<Option<Self>> {
        object.map(|object| Self::per_request(name, object, requests)).transpose()
    }

    /// Does as [`Array::of_any_shape`], for a tensor with one axis for each name in `axes`.
    pub fn anywhere(name: &'static str, object: &Bound<PyAny>, axes: &[&str]) -> Result<Self> {
        let array = Self::of_any_shape(name, object)?;
        let shape = &array.shape;
        ensure!(shape.len() == axes.len(), Invalid, "{name} must have shape [{}], got {shape:?}", axes.join(", "));
        Ok(array)
    }

    /// Takes anything with `__dlpack__`, or that NumPy can convert.
    pub fn of_any_shape(name: &'static str, object: &Bound<PyAny>) -> Result<Self> {
        let py = object.py();
        let unreadable = |cause: &dyn std::fmt::Display| {
            invalid(format!(
                "{name} cannot be read as a tensor ({cause}); pass a torch tensor, a NumPy array or a list of numbers"
            ))
        };
        // torch exports a lazily negated view as its plain memory, without the sign.
        let is_negated =
            Library::of(object)? == Library::Torch && object.call_method0(pyo3::intern!(py, "is_neg"))?.is_truthy()?;
        ensure!(!is_negated, Invalid, "{name} is a lazily negated view; pass {name}.resolve_neg()");
        let elsewhere = || invalid(format!("{name} is on a device that dspark has no backend for; pass {name}.cpu()"));
        let owner = import(object)
            .map_err(|e| if is_about_a_value(py, &e) { unreadable(&e) } else { e.into() })?
            .ok_or_else(elsewhere)?;
        let tensor = owner.validate().map_err(|e| unreadable(&e))?;
        let location = location_of(tensor.device()).ok_or_else(elsewhere)?;
        let shape: Vec<usize> = tensor.shape().iter().map(|&size| size as usize).collect();
        let dtype = tensor.dtype();
        let kind = match (dtype.code, dtype.bits, dtype.lanes) {
            (DLDataTypeCode::FLOAT, 32, 1) => Kind::Float(Dtype::F32),
            (DLDataTypeCode::FLOAT, 16, 1) => Kind::Float(Dtype::F16),
            (DLDataTypeCode::BFLOAT, 16, 1) => Kind::Float(Dtype::Bf16),
            (DLDataTypeCode::FLOAT, 64, 1) => Kind::F64,
            (code @ (DLDataTypeCode::INT | DLDataTypeCode::UINT), 8 | 16 | 32 | 64, 1) => {
                Kind::Int { bytes: usize::from(dtype.bits / 8), signed: code == DLDataTypeCode::INT }
            }
            _ => {
                return Err(invalid(format!(
                    "{name} has a dtype that is neither a plain float nor an integer; convert it to float32 or int64"
                )));
            }
        };
        ensure!(
            !tensor.data_ptr().is_null() || shape.contains(&0),
            Invalid,
            "{name} has no data; pass a tensor that holds values"
        );
        let strides =
            tensor.strides_or_compact().map_err(|e| unreadable(&e))?.iter().map(|&stride| stride as isize).collect();
        let start = tensor.data_ptr().cast::<u8>().wrapping_add(tensor.byte_offset() as usize);
        Ok(Self { name, location, shape, strides, start, kind, owner: Arc::new(owner), host_copy: Arc::default() })
    }

    /// Returns the tensor on the host. One that is on a GPU is copied, which waits for the caller's stream.
    pub fn into_host(mut self, py: Python) -> Result<Self> {
        let Location::Cuda(ordinal) = self.location else { return Ok(self) };
        self.location = Location::Host;
        if self.shape.contains(&0) {
            return Ok(self);
        }
        // All that lies between the lowest element and the highest is copied, so that the strides still hold.
        let size = self.kind.size();
        let reaches = self.shape.iter().zip(&self.strides).map(|(&count, &stride)| (count as isize - 1) * stride);
        let before = size * reaches.clone().map(|reach| reach.min(0).unsigned_abs()).sum::<usize>();
        let span = size * (1 + reaches.map(isize::unsigned_abs).sum::<usize>());
        let (cuda, lowest) = (open_cuda(py, ordinal, Some(Dtype::F32))?, self.start.addr() - before);
        let mut bytes = vec![0; span];
        // SAFETY: the producer vouches for both of those elements, which are in one allocation that `owner` keeps.
        cuda.run(py, || Ok(unsafe { cuda.read_bytes(lowest as u64, &mut bytes) }?))?;
        self.host_copy = bytes.into();
        self.start = self.host_copy[before..].as_ptr();
        Ok(self)
    }

    /// Does as [`Array::into_host`], and leaves this one as it is.
    pub fn on_host(&self, py: Python) -> Result<Self> {
        let (shape, strides, owner) = (self.shape.clone(), self.strides.clone(), self.owner.clone());
        Self { shape, strides, owner, host_copy: self.host_copy.clone(), ..*self }.into_host(py)
    }

    /// Fails unless the leading axes have these sizes.
    pub fn expect(self, sizes: &[usize], why: &str) -> Result<Self> {
        let Self { name, shape, .. } = &self;
        ensure!(shape.starts_with(sizes), Invalid, "{name} has shape {shape:?}, but must begin with {sizes:?}: {why}");
        Ok(self)
    }

    pub fn check_location(&self, wanted: Location) -> Result<()> {
        let Self { name, location, .. } = self;
        ensure!(
            *location == wanted,
            Invalid,
            "{name} is on {location}, and is needed on {wanted}; pass {name}.to(\"{wanted}\")"
        );
        Ok(())
    }

    pub fn check_integers(&self) -> Result<()> {
        let is_integer = matches!(self.kind, Kind::Int { .. }) || self.shape.contains(&0);
        ensure!(is_integer, Invalid, "{} must hold integers; convert it to int64", self.name);
        Ok(())
    }

    /// Returns whether a kernel may write each element as that type.
    pub fn is_writable_as(&self, kind: Kind) -> bool {
        let is_expanded = self.shape.iter().zip(&self.strides).any(|(&size, &stride)| size > 1 && stride == 0);
        self.kind == kind
            && (!is_expanded || self.shape.contains(&0))
            && !self.owner.flags().contains(DlpackFlags::READ_ONLY)
    }

    /// Views the tensor on a GPU, for a kernel that checks its values. A third axis must follow from the second.
    pub fn values(&self, cuda: &Cuda) -> Result<Values> {
        self.check_location(cuda.location())?;
        let name = self.name;
        ensure!(
            self.start.addr().is_multiple_of(self.kind.size()),
            Invalid,
            "{name} is not aligned; pass a copy of it"
        );
        let strides = match self.strides[..] {
            [stride] => [stride, 0],
            [rows, columns] => [rows, columns],
            _ => [self.shape[2] as isize, 1],
        };
        // SAFETY: the producer vouches for the elements, and callers have checked the shape. The work is queued on
        // the caller's stream, in whose order the producer frees memory.
        Ok(unsafe { Values::new(self.start.addr() as u64, self.kind, strides.map(|stride| stride as i64)) })
    }

    /// Views the tensor in place on the host, as rows along its last axis.
    pub fn rows(&self) -> Result<Rows<'_, Cpu>> {
        self.rows_in(Location::Host)
    }

    pub fn rows_on<B: PyBackend>(&self, backend: &B) -> Result<Rows<'_, B>> {
        self.rows_in(backend.location())
    }

    /// `location` must be `B`'s.
    fn rows_in<B>(&self, location: Location) -> Result<Rows<'_, B>> {
        self.check_location(location)?;
        let name = self.name;
        let Kind::Float(dtype) = self.kind else {
            return Err(invalid(format!(
                "{name} must be float32, float16 or bfloat16; convert it, as with .float() or .astype('float32')"
            )));
        };
        let (&cols, leading) = self.shape.split_last().expect("at least one axis");
        let rows = leading.iter().product();
        ensure!(rows < 1 << 31, Invalid, "{name} has {rows} rows, which is too many; pass fewer");
        if self.shape.contains(&0) {
            // SAFETY: nothing is ever read through an empty view, and its address is aligned and not null.
            return Ok(unsafe { Rows::new(std::ptr::dangling::<f32>().cast(), dtype, rows, cols, 0) });
        }
        let axes: Vec<_> = leading.iter().zip(&self.strides).filter(|&(&size, _)| size > 1).collect();
        let stride = axes.last().map_or(0, |&(_, &stride)| stride);
        let regular = axes.windows(2).all(|pair| Some(*pair[0].1) == pair[1].1.checked_mul(*pair[1].0 as isize));
        ensure!(
            regular
                && stride >= 0
                && (cols == 1 || self.strides[leading.len()] == 1)
                && self.start.addr().is_multiple_of(dtype.size()),
            Invalid,
            "{name} must have contiguous, aligned, evenly spaced rows, got strides {:?}; pass {name}.contiguous() or np.ascontiguousarray({name})",
            self.strides
        );
        // SAFETY: the producer vouches for every element that its shape and strides name, `owner` keeps them
        // alive, and the checks above make these rows exactly those elements.
        Ok(unsafe { Rows::new(self.start, dtype, rows, cols, stride as usize) })
    }

    /// Makes a contiguous f32 copy of any numeric tensor.
    pub fn floats(&self) -> Result<Vec<f32>> {
        if let Some(rows) = self.rows().ok().filter(|rows| rows.rows() * rows.cols() <= 1 << 24 && rows.cols() > 0) {
            return Ok(rows.to_host().to_f32());
        }
        self.collect(|bytes| {
            Ok(match self.kind {
                Kind::Float(Dtype::F32) => f32::from_bits(bytes as u32),
                Kind::Float(Dtype::F16) => half::f16::from_bits(bytes as u16).to_f32(),
                Kind::Float(Dtype::Bf16) => half::bf16::from_bits(bytes as u16).to_f32(),
                Kind::F64 => f64::from_bits(bytes) as f32,
                Kind::Int { .. } => self.integer(bytes) as f32,
            })
        })
    }

    /// Makes a contiguous copy of non-negative integers.
    pub fn indices<T: From<u32>>(&self) -> Result<Vec<T>> {
        let name = self.name;
        self.check_integers()?;
        self.collect(|bytes| {
            let value = self.integer(bytes);
            ensure!(
                (0..=i128::from(i32::MAX)).contains(&value),
                Invalid,
                "{name} must hold integers from 0 to {}, got {value}",
                i32::MAX
            );
            Ok(T::from(value as u32))
        })
    }

    /// Makes a contiguous copy of integers of either sign.
    pub fn integers(&self) -> Result<Vec<i128>> {
        self.check_integers()?;
        self.collect(|bytes| Ok(self.integer(bytes)))
    }

    pub fn sizes(&self) -> Result<Vec<usize>> {
        Ok(self.indices::<u32>()?.into_iter().map(|value| value as usize).collect())
    }

    fn integer(&self, bits: u64) -> i128 {
        match self.kind {
            Kind::Int { bytes, signed: true } => i128::from((bits as i64) << (64 - 8 * bytes) >> (64 - 8 * bytes)),
            _ => i128::from(bits),
        }
    }

    /// Converts each element's bits, in row-major order.
    fn collect<T>(&self, convert: impl Fn(u64) -> Result<T>) -> Result<Vec<T>> {
        self.check_location(Location::Host)?;
        let size = self.kind.size();
        let (count, mut values) = (self.shape.iter().product::<usize>(), Vec::new());
        if count > MAX_COPIED || values.try_reserve_exact(count).is_err() {
            return Err(
                Error::Invalid(format!("{} has {count} elements, which is too many; pass fewer", self.name)).into()
            );
        }
        let (mut index, mut offset) = (vec![0; self.shape.len()], 0);
        for _ in 0..count {
            let address = self.start.wrapping_offset(offset * size as isize);
            // SAFETY: `index` is within the shape, so the producer vouches for this element.
            values.push(convert(unsafe {
                match size {
                    1 => u64::from(address.read()),
                    2 => u64::from(address.cast::<u16>().read_unaligned()),
                    4 => u64::from(address.cast::<u32>().read_unaligned()),
                    _ => address.cast::<u64>().read_unaligned(),
                }
            })?);
            for axis in (0..index.len()).rev() {
                if index[axis] + 1 < self.shape[axis] {
                    (index[axis], offset) = (index[axis] + 1, offset + self.strides[axis]);
                    break;
                }
                (index[axis], offset) = (0, offset - index[axis] as isize * self.strides[axis]);
            }
        }
        Ok(values)
    }
}

/// Returns `None` for a tensor on a device that has no backend.
fn import(object: &Bound<PyAny>) -> PyResult<Option<ImportedDlpack>> {
    let py = object.py();
    let object = match object.hasattr(pyo3::intern!(py, "__dlpack__"))? {
        // Older versions of torch refuse to export a tensor that requires a gradient.
        true if requires_grad(object)? => object.call_method0("detach")?,
        true => object.clone(),
        false => py.import("numpy")?.call_method1("asarray", (object,))?,
    };
    let request = ImportRequest::new(object.as_borrowed())?;
    let stream = match request.device().map_or(Some(Location::Host), location_of) {
        Some(Location::Host) => None,
        Some(Location::Cuda(ordinal)) => Some(Stream(current_stream(py, ordinal)?)),
        None => return Ok(None),
    };
    match request.import(stream.as_ref().map(|stream| stream as _), None) {
        // This is how DLPack says to recognise a producer from before 1.0, such as NumPy up to 2.0.
        Err(error) if error.is_instance_of::<PyTypeError>(py) => {
            let capsule = export_unversioned(&object, stream)?;
            ImportRequest::new(capsule.as_borrowed())?.import(None, None).map(Some)
        }
        imported => imported.map(Some),
    }
}

/// Returns whether an exception is of a kind that libraries raise for a value that they cannot convert. Any other, such
/// as one from a signal's handler, must reach the caller as itself.
fn is_about_a_value(py: Python, error: &PyErr) -> bool {
    use pyo3::exceptions::{PyAttributeError, PyOverflowError, PyRuntimeError, PyValueError};
    error.is_instance_of::<PyTypeError>(py)
        || error.is_instance_of::<PyValueError>(py)
        || error.is_instance_of::<PyBufferError>(py)
        || error.is_instance_of::<PyRuntimeError>(py)
        || error.is_instance_of::<PyOverflowError>(py)
        || error.is_instance_of::<PyAttributeError>(py)
}

fn requires_grad(object: &Bound<PyAny>) -> PyResult<bool> {
    object.getattr_opt(pyo3::intern!(object.py(), "requires_grad"))?.map_or(Ok(false), |value| value.is_truthy())
}

/// Calls the older `__dlpack__`, whose only argument is the stream.
fn export_unversioned<'py>(object: &Bound<'py, PyAny>, stream: Option<Stream>) -> PyResult<Bound<'py, PyAny>> {
    // DLPack's number for the default stream is 1.
    let arguments = stream.map(|Stream(stream)| ("stream", stream.max(1))).into_py_dict(object.py())?;
    match object.call_method("__dlpack__", (), Some(&arguments)) {
        // That form cannot say "read-only", so NumPy refuses such an array, and a copy stands in for it.
        Err(error)
            if error.is_instance_of::<PyBufferError>(object.py()) && object.hasattr("__array_interface__")? =>
        {
            object.py().import("numpy")?.call_method1("copy", (object, "C"))?.call_method0("__dlpack__")
        }
        capsule => capsule,
    }
}

fn location_of(device: DLDevice) -> Option<Location> {
    match device.device_type {
        DLDeviceType::CPU | DLDeviceType::CUDAHOST => Some(Location::Host),
        DLDeviceType::CUDA | DLDeviceType::CUDAMANAGED => Some(Location::Cuda(device.device_id as usize)),
        _ => None,
    }
}
