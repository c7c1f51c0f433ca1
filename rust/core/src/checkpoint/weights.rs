//! A checkpoint's tensors, by the names that transformers gives them. Each must be taken or knowingly passed over.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::Arc;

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
    /// They were handed over in memory.
    Memory,
}

/// Where a tensor is stored. Its file has been checked to be long enough.
#[derive(Clone)]
pub(super) struct Entry {
    pub file: PathBuf,
    pub offset: u64,
    pub shape: Vec<usize>,
    pub elements: Elements,
    pub conversion: Option<Conversion>,
    /// A tensor that is in no file has its values here.
    pub values: Option<HostMatrix>,
}

/// What is done to a tensor as it is read.
#[derive(Clone, Copy)]
pub enum Conversion {
    /// The two rows of each rotary pair are neighbours in the file. They are put half a head apart.
    SeparatePairs {
        head_dim: usize,
    },
    AddOne,
    /// Each value `x` becomes `−exp(x)`.
    NegatedExp,
}

/// What a tensor is made of.
#[derive(Clone)]
pub(super) enum Elements {
    Numbers(Encoding),
    /// They have 64 bits.
    Integers,
    /// A type that is not read, by its name.
    Other(String),
}

/// The tensors of a checkpoint that have not been taken yet. Each is read when it is taken.
#[derive(Clone)]
pub struct Weights {
    /// The folder, or the GGUF file.
    path: PathBuf,
    format: Format,
    entries: BTreeMap<String, Entry>,
    /// Gives the name that a tensor has in the file, for a message.
    stored_name: Arc<dyn Fn(&str) -> String + Send + Sync>,
}

impl Weights {
    pub(super) fn new(path: &Path, format: Format, entries: BTreeMap<String, Entry>) -> Self {
        Self { path: path.to_owned(), format, entries, stored_name: Arc::new(str::to_owned) }
    }

    /// Takes tensors that are in memory, each with its name and shape. Messages call them all `title`.
    pub fn in_memory(title: &str, tensors: Vec<(String, Vec<usize>, Vec<f32>)>) -> Self {
        let entries = tensors.into_iter().map(|(name, shape, values)| {
            let values = HostMatrix::from_f32(values, 1);
            let elements = Elements::Numbers(values.encoding);
            (name, Entry { file: title.into(), offset: 0, shape, elements, conversion: None, values: Some(values) })
        });
        Self::new(Path::new(title), Format::Memory, entries.collect())
    }

    /// Opens a model's tensors, which are in a GGUF file or in a folder of safetensors files.
    pub fn open_model(path: &Path) -> Result<Self> {
        if path.is_dir() { Self::open(path) } else { Ok(gguf::Gguf::open(path)?.into_weights()) }
    }

    /// The folder, or the GGUF file.
    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn has(&self, name: &str) -> bool {
        self.entries.contains_key(name)
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        self.entries.keys().map(String::as_str)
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
        Ok(entry.convert(matrix))
    }

    pub fn vector(&mut self, name: &str, len: usize) -> Result<Vec<f32>> {
        self.floats(name, &[len])
    }

    /// Reads a small tensor of any shape.
    pub fn floats(&mut self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        let (entry, matrix) = self.numbers(name, shape)?;
        Ok(entry.convert(HostMatrix::from_f32(matrix.to_f32(), 1)).to_f32())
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

    /// Moves the chosen tensors to a set of their own.
    pub(super) fn split_off(&mut self, is_chosen: impl Fn(&str) -> bool) -> Self {
        let entries = self.entries.extract_if(.., |name, _| is_chosen(name)).collect();
        Self { path: self.path.clone(), format: self.format, entries, stored_name: self.stored_name.clone() }
    }

    /// Takes `prefix` off the names that start with it.
    pub fn strip_prefix(&mut self, prefix: &str) {
        let moved: Vec<_> = self.entries.extract_if(.., |name, _| name.starts_with(prefix)).collect();
        self.entries.extend(moved.into_iter().map(|(name, entry)| (name[prefix.len()..].to_owned(), entry)));
    }

    /// Adds `suffix` to a tensor's name, unless there is no such tensor or the longer name is taken.
    pub fn add_suffix(&mut self, name: &str, suffix: &str) {
        let longer = format!("{name}{suffix}");
        let entry = if self.has(&longer) { None } else { self.entries.remove(name) };
        self.entries.extend(entry.map(|entry| (longer, entry)));
    }

    /// Passes over the tensors whose names end with `suffix`.
    pub fn ignore(&mut self, suffix: &str) {
        self.ignore_all(|name| name.ends_with(suffix));
    }

    pub(super) fn ignore_all(&mut self, is_chosen: impl Fn(&str) -> bool) {
        self.entries.retain(|name, _| !is_chosen(name));
    }

    /// Has the chosen tensors converted when they are read.
    pub fn convert(&mut self, is_chosen: impl Fn(&str) -> bool, conversion: Conversion) {
        for (_, entry) in self.entries.iter_mut().filter(|(name, _)| is_chosen(name)) {
            entry.conversion = Some(conversion);
        }
    }

    /// Gives each tensor the name that `ours` returns, or passes it over for `None`. `stored` is the way back.
    pub(super) fn rename(
        &mut self,
        ours: impl Fn(&str) -> Option<String>,
        stored: impl Fn(&str) -> String + Send + Sync + 'static,
    ) {
        for (name, entry) in std::mem::take(&mut self.entries) {
            let Some(new_name) = ours(&name) else { continue };
            // Of two tensors that would share a name, one is left for `finish` to report.
            self.entries.insert(if self.has(&new_name) { format!("{name} (a duplicate)") } else { new_name }, entry);
        }
        self.stored_name = Arc::new(stored);
    }

    /// Replaces a tensor, if it is there, by consecutive parts with these names and numbers of rows. The rows of a
    /// vector are its elements, and those of a stack of matrices run on from one matrix to the next.
    pub(super) fn split(&mut self, name: &str, parts: Vec<(String, usize)>) -> Result<()> {
        let Some(Entry { elements: Elements::Numbers(encoding), shape, .. }) = self.entries.get(name).cloned() else {
            return Ok(());
        };
        let (rows, row_shape) = shape.split_at(if shape.len() == 1 { 1 } else { shape.len().saturating_sub(1) });
        let (row_len, expected) =
            (row_shape.iter().product::<usize>(), parts.iter().map(|(_, rows)| rows).sum::<usize>());
        let is_whole = rows.iter().try_fold(1, |all: usize, &size| all.checked_mul(size)) == Some(expected)
            && row_len.is_multiple_of(encoding.block_len());
        ensure!(
            is_whole && !parts.iter().any(|(name, _)| self.has(name)),
            Checkpoint,
            "tensor {} in {} has shape {shape:?}, but {} implies {expected} rows that no other tensor holds",
            self.stored_name(name),
            self.path.display(),
            self.format.config()
        );
        let mut rest = self.entries.remove(name).expect("it was just found");
        for (name, rows) in parts {
            self.entries.insert(name, Entry { shape: [&[rows], row_shape].concat(), ..rest.clone() });
            rest.offset += (rows * encoding.bytes(row_len)) as u64;
        }
        Ok(())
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
        if !cols.is_multiple_of(encoding.block_len()) {
            return Err(damaged(&entry.file, format!("its tensor {} has no valid shape", self.stored_name(name))));
        }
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
        // Formats differ in which axes of length 1 they keep.
        let longer_axes = |shape: &[usize]| Vec::from_iter(shape.iter().copied().filter(|&size| size != 1));
        ensure!(
            longer_axes(found) == longer_axes(shape),
            Checkpoint,
            "tensor {stored_name} in {path} has shape {found:?}, but {config} implies {shape:?}"
        );
        Ok(entry)
    }

    fn stored_name(&self, name: &str) -> String {
        (self.stored_name)(name).escape_debug().to_string()
    }
}

impl Format {
    /// Returns what describes the model.
    fn config(self) -> &'static str {
        match self {
            Self::Safetensors => "config.json",
            Self::Gguf => "metadata",
            Self::Memory => "design",
        }
    }

    /// Returns what to do when the tensors are not those that the config describes.
    fn remedy(self) -> &'static str {
        match self {
            Self::Safetensors => "check that its weights and config.json belong together",
            Self::Gguf => "convert the model again, or load it from its safetensors files",
            Self::Memory => "check the tensors' names and shapes",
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
        if let Some(values) = &self.values {
            to.copy_from_slice(values.bytes());
            return Ok(());
        }
        let read = |(index, piece): (usize, &mut [u8])| {
            let mut file = File::open(&self.file)?;
            file.seek(SeekFrom::Start(self.offset + (index * READ_BYTES) as u64))?;
            file.read_exact(piece)
        };
        to.par_chunks_mut(READ_BYTES).enumerate().try_for_each(read).map_err(|e| damaged(&self.file, e))
    }

    fn convert(&self, matrix: HostMatrix) -> HostMatrix {
        let map = |function: fn(f32) -> f32| {
            HostMatrix::from_f32(matrix.to_f32().into_iter().map(function).collect(), matrix.cols)
        };
        match self.conversion {
            None => matrix,
            Some(Conversion::SeparatePairs { head_dim }) => matrix.select_rows(matrix.rows, |row| {
                let (head, place, pairs) = (row / head_dim, row % head_dim, head_dim / 2);
                head * head_dim + 2 * (place % pairs) + place / pairs
            }),
            Some(Conversion::AddOne) => map(|x| x + 1.0),
            Some(Conversion::NegatedExp) => map(|x| -x.exp()),
        }
    }
}

pub(super) fn damaged(file: &Path, cause: impl Display) -> Error {
    Error::Checkpoint(format!("cannot read {}: {cause}; download or copy it again", file.display()))
}
