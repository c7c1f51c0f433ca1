//! Matrices of floats: owned on the device, borrowed on the device, and on the host.

use std::marker::PhantomData;
use std::ops::Range;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::Backend;
use crate::Result;

/// A floating-point storage type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dtype {
    F32,
    F16,
    Bf16,
}

impl Dtype {
    /// Returns the number of bytes in one element.
    pub fn size(self) -> usize {
        if self == Self::F32 { 4 } else { 2 }
    }

    /// Converts aligned elements of this type to f32.
    pub fn widen(self, bytes: &[u8], out: &mut [f32]) {
        match self {
            Self::F32 => out.copy_from_slice(bytemuck::cast_slice(bytes)),
            Self::F16 => bytemuck::cast_slice::<_, f16>(bytes).convert_to_f32_slice(out),
            Self::Bf16 => {
                let values: &[bf16] = bytemuck::cast_slice(bytes);
                assert_eq!(values.len(), out.len());
                for (wide, value) in out.iter_mut().zip(values) {
                    *wide = f32::from_bits(u32::from(value.to_bits()) << 16);
                }
            }
        }
    }
}

/// A row-major matrix in host memory, on its way to a device.
#[derive(Clone)]
pub struct HostMatrix {
    pub dtype: Dtype,
    pub rows: usize,
    pub cols: usize,
    /// They are held as words, so that the elements are aligned.
    words: Vec<u32>,
}

impl HostMatrix {
    pub fn zeros(dtype: Dtype, rows: usize, cols: usize) -> Self {
        Self { dtype, rows, cols, words: vec![0; (rows * cols * dtype.size()).div_ceil(4)] }
    }

    pub fn from_f32(values: Vec<f32>, cols: usize) -> Self {
        let rows = values.len() / cols;
        Self { dtype: Dtype::F32, rows, cols, words: bytemuck::cast_vec(values) }
    }

    pub fn bytes(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.words)[..self.rows * self.cols * self.dtype.size()]
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        &mut bytemuck::cast_slice_mut(&mut self.words)[..self.rows * self.cols * self.dtype.size()]
    }

    pub fn to_f32(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.rows * self.cols];
        self.dtype.widen(self.bytes(), &mut values);
        values
    }

    /// Stacks the parts one above the other, in f32 if their types differ.
    pub fn stack(parts: &[&Self]) -> Self {
        let Self { dtype, cols, .. } = *parts[0];
        if parts.iter().any(|part| part.dtype != dtype) {
            return Self::from_f32(parts.iter().flat_map(|part| part.to_f32()).collect(), cols);
        }
        let mut whole = Self::zeros(dtype, parts.iter().map(|part| part.rows).sum(), cols);
        let mut at = 0;
        for bytes in parts.iter().map(|part| part.bytes()) {
            whole.bytes_mut()[at..at + bytes.len()].copy_from_slice(bytes);
            at += bytes.len();
        }
        whole
    }
}

/// A contiguous matrix on the device, which keeps its memory when it shrinks. It is f32 unless it is an operand.
pub struct Tensor<B: Backend> {
    pub(super) data: B::Buffer<f32>,
    dtype: Dtype,
    rows: usize,
    cols: usize,
}

impl<B: Backend> Default for Tensor<B> {
    fn default() -> Self {
        Self { data: Default::default(), dtype: Dtype::F32, rows: 0, cols: 0 }
    }
}

impl<B: Backend> Tensor<B> {
    /// Makes a tensor that mainly feeds products. It is kept in their type, which spares them a conversion.
    pub fn operand(backend: &B) -> Self {
        Self { dtype: backend.operand_dtype(), ..Self::default() }
    }

    /// Sets the shape. The contents are then unspecified.
    pub fn reshape(&mut self, backend: &B, rows: usize, cols: usize) -> Result<()> {
        backend.resize(&mut self.data, rows * cols)?;
        (self.rows, self.cols) = (rows, cols);
        Ok(())
    }

    /// Replaces the contents with rows of `cols` values.
    pub fn upload(&mut self, backend: &B, values: &[f32], cols: usize) -> Result<()> {
        assert_eq!(self.dtype, Dtype::F32);
        backend.upload(values, &mut self.data)?;
        (self.rows, self.cols) = (values.len().checked_div(cols).unwrap_or(0), cols);
        Ok(())
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn cols(&self) -> usize {
        self.cols
    }

    pub fn data(&self) -> &B::Buffer<f32> {
        assert_eq!(self.dtype, Dtype::F32);
        &self.data
    }

    pub fn view(&self) -> Rows<'_, B> {
        let (start, len) = B::address(&self.data);
        assert!(self.rows * self.cols <= len);
        // SAFETY: the buffer has room for rows × cols floats, and stays borrowed for as long as the view.
        unsafe { Rows::new(start, self.dtype, self.rows, self.cols, self.cols) }
    }
}

/// A borrowed matrix on the device, whose rows are each contiguous.
pub struct Rows<'a, B> {
    start: *const u8,
    dtype: Dtype,
    rows: usize,
    cols: usize,
    stride: usize,
    owner: PhantomData<&'a B>,
}

impl<B> Clone for Rows<'_, B> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<B> Copy for Rows<'_, B> {}

// SAFETY: a view only reads, like a shared slice.
unsafe impl<B> Send for Rows<'_, B> {}
// SAFETY: as for `Send`.
unsafe impl<B> Sync for Rows<'_, B> {}

impl<B> Rows<'_, B> {
    /// Makes a view of rows that lie `stride` elements apart.
    ///
    /// # Safety
    /// `start` is an aligned address on `B`'s device, not null on the host, and every row can be read there for the
    /// view's lifetime.
    pub unsafe fn new(start: *const u8, dtype: Dtype, rows: usize, cols: usize, stride: usize) -> Self {
        Self { start, dtype, rows, cols, stride, owner: PhantomData }
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn cols(&self) -> usize {
        self.cols
    }

    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    pub(super) fn stride(&self) -> usize {
        self.stride
    }

    pub(super) fn address(&self, row: usize) -> *const u8 {
        self.start.wrapping_add(row * self.stride * self.dtype.size())
    }

    pub fn slice(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.rows);
        Self { start: self.address(range.start), rows: range.len(), ..self }
    }

    /// Selects row `index` of each group of `period` rows.
    pub fn every(self, index: usize, period: usize) -> Self {
        assert!(index < period && self.rows.is_multiple_of(period));
        Self { start: self.address(index), rows: self.rows / period, stride: self.stride * period, ..self }
    }
}
