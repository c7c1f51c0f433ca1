//! How a matrix's numbers are stored: as floats, or in one of GGML's quantised types.
//!
//! A quantised type cuts each row into blocks of 32 or 256 weights, and stores small integers and their scales for each
//! block. candle-core converts those to and from floats. It is also the reference for the CPU's kernels.

use std::borrow::Cow;
use std::fmt;

use candle_core::quantized::{GgmlDType, QStorage, QTensor};

use super::Dtype;

/// One of GGML's quantised types.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Quantization(GgmlDType);

impl Quantization {
    pub const Q4_0: Self = Self(GgmlDType::Q4_0);
    pub const Q5_0: Self = Self(GgmlDType::Q5_0);
    pub const Q8_0: Self = Self(GgmlDType::Q8_0);
    pub const Q4_K: Self = Self(GgmlDType::Q4K);
    pub const Q5_K: Self = Self(GgmlDType::Q5K);
    pub const Q6_K: Self = Self(GgmlDType::Q6K);

    /// Returns the number of bits in a weight's integer, not counting the scales.
    pub fn bits(self) -> u32 {
        match self.0 {
            GgmlDType::Q2K => 2,
            GgmlDType::Q3K => 3,
            GgmlDType::Q4_0 | GgmlDType::Q4_1 | GgmlDType::Q4K => 4,
            GgmlDType::Q5_0 | GgmlDType::Q5_1 | GgmlDType::Q5K => 5,
            GgmlDType::Q6K => 6,
            _ => 8,
        }
    }

    /// Says whether rows of `cols` values can be rounded to this type. Quantised ones are never rounded a second time.
    pub fn suits(self, stored: Encoding, cols: usize) -> bool {
        matches!(stored, Encoding::Float(_)) && cols.is_multiple_of(self.0.block_size())
    }
}

/// Writes the name that llama.cpp uses, such as `Q4_K`.
impl fmt::Display for Quantization {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&format!("{:?}", self.0).replace('K', "_K"))
    }
}

/// The way in which a row of numbers is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    Float(Dtype),
    Quantized(Quantization),
}

/// Writes the name that GGUF and safetensors use, such as `BF16`.
impl fmt::Display for Encoding {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Float(dtype) => f.write_str(&format!("{dtype:?}").to_uppercase()),
            Self::Quantized(quantization) => quantization.fmt(f),
        }
    }
}

impl From<Dtype> for Encoding {
    fn from(dtype: Dtype) -> Self {
        Self::Float(dtype)
    }
}

impl From<Quantization> for Encoding {
    fn from(quantization: Quantization) -> Self {
        Self::Quantized(quantization)
    }
}

impl From<GgmlDType> for Encoding {
    fn from(dtype: GgmlDType) -> Self {
        match dtype {
            GgmlDType::F32 => Self::Float(Dtype::F32),
            GgmlDType::F16 => Self::Float(Dtype::F16),
            GgmlDType::BF16 => Self::Float(Dtype::Bf16),
            quantized => Self::Quantized(Quantization(quantized)),
        }
    }
}

impl Encoding {
    /// Returns the quantised type, or `None` for floats.
    pub fn quantization(self) -> Option<Quantization> {
        match self {
            Self::Float(_) => None,
            Self::Quantized(quantization) => Some(quantization),
        }
    }

    /// Returns the number of values in a block. A row is a whole number of blocks.
    pub fn block_len(self) -> usize {
        self.quantization().map_or(1, |Quantization(dtype)| dtype.block_size())
    }

    /// Returns the number of bytes that `len` values take.
    pub fn bytes(self, len: usize) -> usize {
        match self {
            Self::Float(dtype) => len * dtype.size(),
            Self::Quantized(Quantization(dtype)) => len / dtype.block_size() * dtype.type_size(),
        }
    }

    /// Converts whole, aligned blocks to f32.
    pub fn decode(self, bytes: &[u8], out: &mut [f32]) {
        match self {
            Self::Float(dtype) => dtype.widen(bytes, out),
            Self::Quantized(Quantization(dtype)) => {
                let values = dtype.from_data(Cow::Borrowed(bytes)).dequantize(out.len());
                let values = values.expect("dequantising on a CPU cannot fail");
                out.copy_from_slice(values.as_slice().expect("dequantised values are f32"));
            }
        }
    }

    /// Converts f32 to whole, aligned blocks.
    pub fn encode(self, values: &[f32], out: &mut [u8]) {
        match self {
            Self::Float(dtype) => dtype.narrow(values, out),
            Self::Quantized(Quantization(dtype)) => {
                let mut blocks = dtype.cpu_zeros(values.len());
                blocks.from_float(values);
                let blocks = QTensor::new(QStorage::Cpu(blocks), values.len()).expect("the values fill whole blocks");
                out.copy_from_slice(&blocks.data().expect("the blocks are in host memory"));
            }
        }
    }
}
