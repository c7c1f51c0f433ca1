//! The header of one GGUF file. candle-core parses it, and this module bounds that work and checks its result.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use candle_core::quantized::gguf_file::{Content, TensorInfo, Value};
use serde_json::json;

use crate::backend::Encoding;
use crate::checkpoint::Json;
use crate::checkpoint::weights::{Elements, Entry, damaged};
use crate::{Error, Result, ensure};

/// The largest headers, with 262,144 tokens and twice as many merges, have a quarter of these bytes and half of these
/// fields. candle-core checks a length only against the size of the file, and holds each field in 32 bytes.
const MAX_HEADER_BYTES: u64 = 64 << 20;
const MAX_HEADER_FIELDS: usize = 4 << 20;

/// The types that GGML has and candle-core lacks, by their numbers.
const OTHER_TYPES: [(u32, &str); 24] = [
    (16, "IQ2_XXS"),
    (17, "IQ2_XS"),
    (18, "IQ3_XXS"),
    (19, "IQ1_S"),
    (20, "IQ4_NL"),
    (21, "IQ3_S"),
    (22, "IQ2_S"),
    (23, "IQ4_XS"),
    (24, "I8"),
    (25, "I16"),
    (26, "I32"),
    (27, "I64"),
    (28, "F64"),
    (29, "IQ1_M"),
    (31, "Q4_0_4_4"),
    (32, "Q4_0_4_8"),
    (33, "Q4_0_8_8"),
    (34, "TQ1_0"),
    (35, "TQ2_0"),
    (39, "MXFP4"),
    (40, "NVFP4"),
    (41, "Q1_0"),
    (42, "Q2_0"),
    (43, "F8_E4M3"),
];

pub(super) struct Header {
    pub metadata: Json,
    pub tensors: BTreeMap<String, Entry>,
}

impl Header {
    pub fn read(path: &Path) -> Result<Self> {
        let mut reader = BoundedReader::open(path).map_err(|e| damaged(path, e))?;
        check_start(path, &mut reader)?;
        // candle-core divides by the file's alignment, without checking that it is not zero.
        let content = catch_unwind(AssertUnwindSafe(|| Content::read(&mut reader)))
            .map_err(|_| damaged(path, "its general.alignment is 0"))?
            .map_err(|e| explain(path, &e))?;

        let mut tensors = BTreeMap::new();
        let mut ranges = Vec::new();
        for (name, info) in content.tensor_infos {
            let offset = content.tensor_data_offset.saturating_add(info.offset);
            let len =
                byte_len(&info).ok_or_else(|| damaged(path, format!("its tensor {name:?} has no valid shape")))?;
            ranges.push(offset..offset.saturating_add(len));
            let (shape, elements) = (info.shape.dims().to_vec(), Elements::Numbers(info.ggml_dtype.into()));
            tensors
                .insert(name, Entry { file: path.to_owned(), offset, shape, elements, conversion: None, values: None });
        }
        ranges.sort_by_key(|range| (range.start, range.end));
        let (size, expected) = (reader.file_size, ranges.iter().map(|range| range.end).max().unwrap_or(0));
        if expected > size {
            return Err(damaged(
                path,
                format!("it is cut off, with {size} bytes where its header promises {expected}"),
            ));
        }
        // Without this, a small file could describe a model of any size.
        if ranges.windows(2).any(|pair| pair[0].end > pair[1].start) {
            return Err(damaged(path, "its tensors overlap"));
        }
        let fields = content.metadata.into_iter().map(|(key, value)| (key, to_json(value))).collect();
        Ok(Self { metadata: Json::new(fields, path.display().to_string()), tensors })
    }
}

/// Checks the magic number and the version. A failed download often leaves a web page or a Git LFS pointer.
fn check_start(path: &Path, reader: &mut BoundedReader) -> Result<()> {
    let mut start = Vec::new();
    reader.by_ref().take(24).read_to_end(&mut start).and_then(|_| reader.rewind()).map_err(|e| damaged(path, e))?;
    ensure!(
        !start.starts_with(b"version https://git-lfs"),
        Checkpoint,
        "{} is only a Git LFS pointer to the file; run `git lfs pull` in its repository",
        path.display()
    );
    let found =
        if start.is_empty() { "it is empty".into() } else { format!("it starts with \"{}\"", start.escape_ascii()) };
    ensure!(
        start.starts_with(b"GGUF"),
        Checkpoint,
        "{} is not a GGUF file ({found}); download it again, or for another format pass the model's folder",
        path.display()
    );
    ensure!(
        !matches!(start[4..], [0, 0, 0, 1..=3, ..]),
        Unsupported,
        "{} is a big-endian GGUF file; use the usual, little-endian one",
        path.display()
    );
    Ok(())
}

fn explain(path: &Path, error: &candle_core::Error) -> Error {
    // With RUST_BACKTRACE set, a backtrace follows the first line.
    let message = error.to_string();
    let message = message.lines().next().unwrap_or_default();
    let number = message.strip_prefix("unknown dtype for tensor ").and_then(|number| number.parse::<u32>().ok());
    match number {
        Some(number) => {
            let name = OTHER_TYPES.iter().find(|&&(known, _)| known == number);
            let name = name.map_or(format!("number {number}"), |(_, name)| name.to_string());
            Error::Unsupported(format!(
                "{} has tensors of type {name}, which dspark does not read; use a file of type Q4_K_M, Q6_K or Q8_0",
                path.display()
            ))
        }
        None => {
            damaged(path, format!("its header is cut off or damaged ({:.200})", message.escape_debug().to_string()))
        }
    }
}

/// Returns the size of a tensor's data, or `None` if that overflows or its rows are not whole blocks.
fn byte_len(info: &TensorInfo) -> Option<u64> {
    let (encoding, (&cols, outer)) = (Encoding::from(info.ggml_dtype), info.shape.dims().split_last()?);
    let block = encoding.block_len();
    let row = cols.is_multiple_of(block).then_some(cols / block)?.checked_mul(encoding.bytes(block))?;
    outer.iter().try_fold(row as u64, |len, &size| len.checked_mul(size as u64))
}

fn to_json(value: Value) -> serde_json::Value {
    match value {
        Value::U8(x) => json!(x),
        Value::I8(x) => json!(x),
        Value::U16(x) => json!(x),
        Value::I16(x) => json!(x),
        Value::U32(x) => json!(x),
        Value::I32(x) => json!(x),
        Value::U64(x) => json!(x),
        Value::I64(x) => json!(x),
        // This gives 0.6 for the f32 that is nearest to it, and not 0.60000002.
        Value::F32(x) => to_json(Value::F64(x.to_string().parse().unwrap_or(f64::NAN))),
        // JSON would make a number that is not finite null, which counts as absent.
        Value::F64(x) if !x.is_finite() => x.to_string().into(),
        Value::F64(x) => json!(x),
        Value::Bool(x) => json!(x),
        Value::String(x) => x.into(),
        Value::Array(items) => items.into_iter().map(to_json).collect(),
    }
}

/// The start of a file, which seems to end after [`MAX_HEADER_BYTES`], and fails after [`MAX_HEADER_FIELDS`] reads.
///
/// It also knows its position, which candle-core asks for at every string, without a system call.
struct BoundedReader {
    file: BufReader<File>,
    file_size: u64,
    position: u64,
    reads: usize,
}

impl BoundedReader {
    fn open(path: &Path) -> io::Result<Self> {
        // Opening a pipe would wait for a writer.
        let metadata = path.metadata()?;
        if !metadata.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        Ok(Self { file: BufReader::new(File::open(path)?), file_size: metadata.len(), position: 0, reads: 0 })
    }

    fn end(&self) -> u64 {
        self.file_size.min(MAX_HEADER_BYTES)
    }
}

impl Read for BoundedReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.reads += 1;
        if self.reads > MAX_HEADER_FIELDS {
            return Err(io::Error::other("it has more fields than any model's"));
        }
        let left = self.end().saturating_sub(self.position);
        let len = self.file.by_ref().take(left).read(buffer)?;
        self.position += len as u64;
        Ok(len)
    }
}

impl Seek for BoundedReader {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.position = match to {
            SeekFrom::End(offset) => self.file.seek(SeekFrom::Start(self.end().saturating_add_signed(offset)))?,
            _ => self.file.seek(to)?,
        };
        Ok(self.position)
    }

    fn stream_position(&mut self) -> io::Result<u64> {
        Ok(self.position)
    }
}
