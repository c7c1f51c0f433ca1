//! A checkpoint's tensors, by the names that transformers gives them. Each must be taken or knowingly passed over.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use rayon::prelude::*;

use super::gguf;
use crate::backend::{Encoding, HostMatrix};
use crate::{Error, Result, ensure};

/// A large tensor is read by several threads, in pieces of this size.
const READ_BYTES: usize = 1 << 20;

/// The kind of file that tensors come from.
#[derive(Clone, Copy)]
pub(super) enum Format {
    Safetensors,
    Gguf,
}

/// Where a tensor is stored. Its file has been checked to be long enough.
pub(super) struct Entry {
    pub file: PathBuf,
    pub offset: u64,
    pub shape: Vec<usize>,
    pub elements: Elements,
    /// The size of a head, if the two rows of each rotary pair are neighbours. They are read half a head apart.
    pub interleaved_head: Option<usize>,
}

/// What a tensor is made of.
pub(super) enum Elements {
    Numbers(Encoding),
    /// They have 64 bits.
    Integers,
    /// A type that is not read, by its name.
    Other(String),
}

/// The tensors of a checkpoint that have not been taken yet. Each is read when it is taken.
pub struct Weights {
    /// The folder, or the GGUF file.
    path: PathBuf,
    format: Format,
    entries: BTreeMap<String, Entry>,
}

impl Weights {
    pub(super) fn new(path: &Path, format: Format, entries: BTreeMap<String, Entry>) -> Self {
        Self { path: path.to_owned(), format, entries }
    }

    /// Opens a model's tensors, which are in a GGUF file or in a folder of safetensors files.
    pub fn open_model(path: &Path) -> Result<Self> {
        if path.is_dir() { Self::open(path) } else { Ok(gguf::Gguf::open(path)?.into_weights(None)) }
    }

    pub fn has(&self, name: &str) -> bool {
        self.entries.contains_key(name)
    }

    /// Returns the shortest name that ends with `suffix`.
    pub fn find(&self, suffix: &str) -> Option<String> {
        self.entries.keys().filter(|name| name.ends_with(suffix)).min_by_key(|name| name.len()).cloned()
    }

    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        self.entries.get(name).map(|entry| &entry.shape[..])
    }

    /// Says whether any tensor is of a quantised type.
    pub fn is_quantized(&self) -> bool {
        self.entries.values().any(|entry| matches!(entry.elements, Elements::Numbers(Encoding::Quantized(_))))
    }

    pub fn matrix(&mut self, name: &str, rows: usize, cols: usize) -> Result<HostMatrix> {
        let (entry, matrix) = self.numbers(name, &[rows, cols])?;
        Ok(entry.separate_pairs(matrix))
    }

    pub fn vector(&mut self, name: &str, len: usize) -> Result<Vec<f32>> {
        let (entry, row) = self.numbers(name, &[len])?;
        Ok(entry.separate_pairs(HostMatrix::from_f32(row.to_f32(), 1)).to_f32())
    }

    pub fn integers(&mut self, name: &str, len: usize) -> Result<Vec<i64>> {
        let entry = self.take(name, &[len])?;
        ensure!(
            matches!(entry.elements, Elements::Integers),
            Checkpoint,
            "tensor {name} in {} is {}; expected I64",
            entry.file.display(),
            entry.elements
        );
        let mut values = vec![0; len];
        entry.read(bytemuck::cast_slice_mut(&mut values))?;
        Ok(values)
    }

    /// Takes `prefix` off the names that start with it.
    pub fn strip_prefix(&mut self, prefix: &str) {
        let moved: Vec<_> = self.entries.extract_if(.., |name, _| name.starts_with(prefix)).collect();
        self.entries.extend(moved.into_iter().map(|(name, entry)| (name[prefix.len()..].to_owned(), entry)));
    }

    /// Passes over the tensors whose names end with `suffix`.
    pub fn ignore(&mut self, suffix: &str) {
        self.entries.retain(|name, _| !name.ends_with(suffix));
    }

    /// Fails if a tensor is left, since the config then does not describe these weights.
    pub fn finish(self) -> Result<()> {
        let names: Vec<_> = self.entries.keys().take(4).map(|name| self.stored_name(name)).collect();
        ensure!(
            names.is_empty(),
            Checkpoint,
            "{} has {} tensor(s) that its {} does not account for: {}; {}",
            self.path.display(),
            self.entries.len(),
            self.format.config(),
            names.join(", "),
            self.format.remedy()
        );
        Ok(())
    }

    /// Reads a tensor as a matrix whose columns are its last dimension.
    fn numbers(&mut self, name: &str, shape: &[usize]) -> Result<(Entry, HostMatrix)> {
        let entry = self.take(name, shape)?;
        let Elements::Numbers(encoding) = entry.elements else {
            let (file, found) = (entry.file.display(), &entry.elements);
            return Err(Error::Unsupported(format!("tensor {name} in {file} is {found}; expected F32, F16 or BF16")));
        };
        let (&cols, outer) = shape.split_last().expect("a vector or a matrix");
        let mut matrix = HostMatrix::zeros(encoding, outer.iter().product(), cols);
        entry.read(matrix.bytes_mut())?;
        Ok((entry, matrix))
    }

    fn take(&mut self, name: &str, shape: &[usize]) -> Result<Entry> {
        let (path, config, stored_name) = (self.path.display(), self.format.config(), self.stored_name(name));
        let entry = self.entries.remove(name).ok_or_else(|| {
            Error::Checkpoint(format!("{path} lacks the tensor {stored_name}; {}", self.format.remedy()))
        })?;
        let found = &entry.shape;
        ensure!(
            found == shape,
            Checkpoint,
            "tensor {stored_name} in {path} has shape {found:?}, but {config} implies {shape:?}"
        );
        Ok(entry)
    }

    /// Returns the name that a tensor has in the file, for a message.
    fn stored_name(&self, name: &str) -> String {
        match self.format {
            Format::Safetensors => name.escape_debug().to_string(),
            Format::Gguf => gguf::stored_name(name).escape_debug().to_string(),
        }
    }
}

impl Format {
    /// Returns what describes the model.
    fn config(self) -> &'static str {
        match self {
            Self::Safetensors => "config.json",
            Self::Gguf => "metadata",
        }
    }

    /// Returns what to do when the tensors are not those that the config describes.
    fn remedy(self) -> &'static str {
        match self {
            Self::Safetensors => "check that its weights and config.json belong together",
            Self::Gguf => "convert the model again, or load it from its safetensors files",
        }
    }
}

impl Display for Elements {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Numbers(encoding) => encoding.fmt(f),
            Self::Integers => f.write_str("I64"),
            Self::Other(name) => f.write_str(name),
        }
    }
}

impl Entry {
    fn read(&self, to: &mut [u8]) -> Result<()> {
        let read = |(index, piece): (usize, &mut [u8])| {
            let mut file = File::open(&self.file)?;
            file.seek(SeekFrom::Start(self.offset + (index * READ_BYTES) as u64))?;
            file.read_exact(piece)
        };
        to.par_chunks_mut(READ_BYTES).enumerate().try_for_each(read).map_err(|e| damaged(&self.file, e))
    }

    /// Puts the rows of each head in the order of transformers: the first of every rotary pair, and then the second.
    fn separate_pairs(&self, matrix: HostMatrix) -> HostMatrix {
        let Some(head) = self.interleaved_head else { return matrix };
        matrix.reorder_rows(|row| row / head * head + 2 * (row % (head / 2)) + row % head / (head / 2))
    }
}

pub(super) fn damaged(file: &Path, cause: impl Display) -> Error {
    Error::Checkpoint(format!("cannot read {}: {cause}; download or copy it again", file.display()))
}
