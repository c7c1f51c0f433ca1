//! Matrices of floats on a device, owned and borrowed.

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

    /// Rounds f32 values to aligned elements of this type.
    pub fn narrow(self, values: &[f32], out: &mut [u8]) {
        match self {
            Self::F32 => out.copy_from_slice(bytemuck::cast_slice(values)),
            Self::F16 => bytemuck::cast_slice_mut::<_, f16>(out).convert_from_f32_slice(values),
            Self::Bf16 => bytemuck::cast_slice_mut::<_, bf16>(out).convert_from_f32_slice(values),
        }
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

    /// Reads the same values as rows of `cols`.
    pub fn regroup(&mut self, cols: usize) {
        assert!((self.rows * self.cols).is_multiple_of(cols));
        (self.rows, self.cols) = (self.rows * self.cols / cols, cols);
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

    pub fn columns(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.cols);
        Self { start: self.start.wrapping_add(range.start * self.dtype.size()), cols: range.len(), ..self }
    }

    /// Selects row `index` of each group of `period` rows.
    pub fn every(self, index: usize, period: usize) -> Self {
        assert!(index < period && self.rows.is_multiple_of(period));
        Self { start: self.address(index), rows: self.rows / period, stride: self.stride * period, ..self }
    }
}
