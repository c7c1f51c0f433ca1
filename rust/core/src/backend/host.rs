//! Weights in host memory, on their way from a file to a device, and the threads that work on them.

use rayon::prelude::*;

use super::{Dtype, Encoding, Quantization};
use crate::{Error, Result};

/// A task of [`HostMatrix::stack`] takes about this many values, so that its floats stay in the cache.
const VALUES_PER_TASK: usize = 1 << 14;

/// Runs `load` with a rayon pool of its own, for reading, quantising and packing, and then ends the pool's threads.
///
/// rayon's global pool would not do: its threads never end, and a process that forks afterwards waits for them forever.
pub fn with_loading_threads<T: Send>(threads: usize, load: impl FnOnce() -> T + Send) -> Result<T> {
    let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).thread_name(|index| format!("dspark-load-{index}"));
    pool.build_scoped(rayon::ThreadBuilder::run, |pool| pool.install(load))
        .map_err(|e| Error::Device(format!("cannot start {threads} threads ({e}); ask for fewer")))
}

/// A row-major matrix in host memory.
#[derive(Clone)]
pub struct HostMatrix {
    pub encoding: Encoding,
    pub rows: usize,
    pub cols: usize,
    /// They are held as words, so that the elements are aligned.
    words: Vec<u32>,
}

impl HostMatrix {
    pub fn zeros(encoding: impl Into<Encoding>, rows: usize, cols: usize) -> Self {
        let encoding = encoding.into();
        assert!(cols.is_multiple_of(encoding.block_len()));
        Self { encoding, rows, cols, words: vec![0; (rows * encoding.bytes(cols)).div_ceil(4)] }
    }

    pub fn from_f32(values: Vec<f32>, cols: usize) -> Self {
        let rows = values.len() / cols;
        Self { encoding: Dtype::F32.into(), rows, cols, words: bytemuck::cast_vec(values) }
    }

    /// Returns the number of bytes in a row.
    pub fn row_bytes(&self) -> usize {
        self.encoding.bytes(self.cols)
    }

    pub fn row(&self, row: usize) -> &[u8] {
        &self.bytes()[row * self.row_bytes()..][..self.row_bytes()]
    }

    pub fn bytes(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.words)[..self.rows * self.row_bytes()]
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        let len = self.rows * self.row_bytes();
        &mut bytemuck::cast_slice_mut(&mut self.words)[..len]
    }

    pub fn to_f32(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.rows * self.cols];
        self.encoding.decode(self.bytes(), &mut values);
        values
    }

    /// Returns a matrix of `rows` rows, whose row `index` is this one's row `source(index)`.
    pub fn select_rows(&self, rows: usize, source: impl Fn(usize) -> usize) -> Self {
        let mut selected = Self::zeros(self.encoding, rows, self.cols);
        for (index, row) in selected.bytes_mut().chunks_exact_mut(self.row_bytes()).enumerate() {
            row.copy_from_slice(self.row(source(index)));
        }
        selected
    }

    /// Rounds the matrix to `quantization`, if there is one and it [suits](Quantization::suits) the matrix.
    pub fn quantize(self, quantization: Option<Quantization>) -> Self {
        match quantization {
            Some(quantization) if quantization.suits(self.encoding, self.cols) => Self::stack(&[&self], quantization),
            _ => self,
        }
    }

    /// Stacks the parts one above the other, in `encoding`.
    pub fn stack(parts: &[&Self], encoding: impl Into<Encoding>) -> Self {
        let (encoding, cols) = (encoding.into(), parts[0].cols);
        let mut whole = Self::zeros(encoding, parts.iter().map(|part| part.rows).sum(), cols);
        let (row_bytes, rows_per_task) = (whole.row_bytes(), VALUES_PER_TASK.div_ceil(cols));
        let mut unwritten = whole.bytes_mut();
        for part in parts {
            let place = unwritten.split_off_mut(..part.rows * row_bytes).expect("the whole has room for each part");
            let sources = part.bytes().par_chunks(rows_per_task * part.row_bytes());
            place.par_chunks_mut(rows_per_task * row_bytes).zip(sources).for_each(|(to, from)| {
                if part.encoding == encoding {
                    return to.copy_from_slice(from);
                }
                let mut values = vec![0.0; to.len() / row_bytes * cols];
                part.encoding.decode(from, &mut values);
                encoding.encode(&values, to);
            });
        }
        whole
    }
}
