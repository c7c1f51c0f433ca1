//! Tensors from Python, read in place through DLPack.

use dlpark::ffi::{DLDataTypeCode, DLDeviceType};
use dlpark::python::{ImportRequest, ImportedDlpack};
use dspark_core::backend::cpu::Cpu;
use dspark_core::backend::{Dtype, Rows};
use dspark_core::{Error, ensure};
use numpy::PyArrayMethods;
use pyo3::prelude::*;

use crate::errors::{Result, invalid};

/// The most elements that an input may have when it has to be copied. An expanded view can claim any number.
const MAX_COPIED: usize = 1 << 32;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Float(Dtype),
    F64,
    Int { bytes: usize, signed: bool },
}

/// A validated tensor in host memory, kept alive for as long as this value.
pub struct Array {
    name: &'static str,
    pub shape: Vec<usize>,
    /// In elements.
    strides: Vec<isize>,
    start: *const u8,
    kind: Kind,
    _owner: ImportedDlpack,
}

// SAFETY: the memory is only read, and DLPack requires deleters to work from any thread.
unsafe impl Send for Array {}
// SAFETY: as for `Send`.
unsafe impl Sync for Array {}

impl Array {
    /// Takes anything with `__dlpack__`, or that NumPy can convert, with one axis for each name in `axes`.
    pub fn new(name: &'static str, object: &Bound<PyAny>, axes: &[&str]) -> Result<Self> {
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
        let import = || {
            let object = match object.hasattr(pyo3::intern!(py, "__dlpack__"))? {
                true => object.clone(),
                false => py.import("numpy")?.call_method1("asarray", (object,))?,
            };
            let request = ImportRequest::new(object.as_borrowed())?;
            let on_host = request.device().map_or(true, |device| is_host(device.device_type));
            on_host.then(|| request.import(None, None)).transpose()
        };
        let elsewhere = || {
            invalid(format!("{name} is not in host memory, and this build has only the CPU backend; pass {name}.cpu()"))
        };
        let owner = import().map_err(|e| unreadable(&e))?.ok_or_else(elsewhere)?;
        let tensor = owner.validate().map_err(|e| unreadable(&e))?;
        if !is_host(tensor.device().device_type) {
            return Err(elsewhere());
        }
        let shape: Vec<usize> = tensor.shape().iter().map(|&size| size as usize).collect();
        ensure!(shape.len() == axes.len(), Invalid, "{name} must have shape [{}], got {shape:?}", axes.join(", "));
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
        Ok(Self { name, shape, strides, start, kind, _owner: owner })
    }

    /// Fails unless the leading axes have these sizes.
    pub fn expect(self, sizes: &[usize], why: &str) -> Result<Self> {
        let Self { name, shape, .. } = &self;
        ensure!(shape.starts_with(sizes), Invalid, "{name} has shape {shape:?}, but must begin with {sizes:?}: {why}");
        Ok(self)
    }

    /// The tensor in place, as rows along its last axis.
    pub fn rows(&self) -> Result<Rows<'_, Cpu>> {
        let name = self.name;
        let Kind::Float(dtype) = self.kind else {
            return Err(invalid(format!(
                "{name} must be float32, float16 or bfloat16; convert it, as with .float() or .astype('float32')"
            )));
        };
        let (&cols, leading) = self.shape.split_last().expect("at least one axis");
        let rows = leading.iter().product();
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
        // SAFETY: the producer vouches for every element that its shape and strides name, `_owner` keeps them
        // alive, and the checks above make these rows exactly those elements.
        Ok(unsafe { Rows::new(self.start, dtype, rows, cols, stride as usize) })
    }

    /// A contiguous f32 copy of any numeric tensor.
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

    /// A contiguous copy of non-negative integers.
    pub fn indices<T: From<u32>>(&self) -> Result<Vec<T>> {
        let name = self.name;
        ensure!(
            matches!(self.kind, Kind::Int { .. }) || self.shape.contains(&0),
            Invalid,
            "{name} must hold integers; convert it to int64"
        );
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
        let size = match self.kind {
            Kind::Float(dtype) => dtype.size(),
            Kind::F64 => 8,
            Kind::Int { bytes, .. } => bytes,
        };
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

/// One non-negative integer for each request.
pub fn per_request(name: &'static str, values: &Bound<PyAny>, requests: usize) -> Result<Vec<usize>> {
    Array::new(name, values, &["R"])?.expect(&[requests], "one for each request")?.sizes()
}

fn is_host(device: DLDeviceType) -> bool {
    device == DLDeviceType::CPU || device == DLDeviceType::CUDAHOST
}

/// The library whose tensors a call returns.
#[derive(Clone, Copy, PartialEq)]
pub enum Library {
    NumPy,
    Torch,
}

impl Library {
    /// torch if `object` is a torch tensor. Never imports torch.
    pub fn of(object: &Bound<PyAny>) -> PyResult<Self> {
        let is_torch = object.hasattr(pyo3::intern!(object.py(), "__torch_function__"))?;
        Ok(if is_torch { Self::Torch } else { Self::NumPy })
    }

    /// As [`Library::export`], or written into `out`, an earlier result of the same shape.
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

    /// A tensor that owns `values`.
    pub fn export<'py, T: numpy::Element>(
        self,
        py: Python<'py>,
        values: Vec<T>,
        shape: &[usize],
    ) -> PyResult<Bound<'py, PyAny>> {
        let array = numpy::PyArray1::from_vec(py, values).reshape(shape)?.into_any();
        match self {
            Self::NumPy => Ok(array),
            Self::Torch => {
                py.import(pyo3::intern!(py, "torch"))?.call_method1(pyo3::intern!(py, "from_numpy"), (array,))
            }
        }
    }
}
