//! safetensors files, single or sharded. Every tensor must be taken or knowingly passed over.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use safetensors::tensor::{Metadata, TensorInfo};

use super::Json;
use crate::backend::{Dtype, HostMatrix};
use crate::{Error, Result, ensure};

/// The safetensors format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

struct Entry {
    file: PathBuf,
    /// Where the file's data section starts.
    data: u64,
    info: TensorInfo,
}

/// The tensors of a folder that have not been taken yet. Each is read when it is taken.
pub struct Weights {
    folder: PathBuf,
    entries: BTreeMap<String, Entry>,
}

impl Weights {
    pub fn open(folder: &Path) -> Result<Self> {
        let (single, index) = (folder.join("model.safetensors"), folder.join("model.safetensors.index.json"));
        let files: BTreeSet<PathBuf> = if single.exists() {
            [single].into()
        } else {
            let is_pickled =
                ["pytorch_model.bin", "pytorch_model.bin.index.json"].iter().any(|name| folder.join(name).exists());
            ensure!(
                index.exists() || !is_pickled,
                Unsupported,
                "{} has its weights in pytorch_model.bin, and dspark itself reads only the safetensors format",
                folder.display()
            );
            ensure!(
                index.exists(),
                Checkpoint,
                "{} has no model.safetensors; save the weights in the safetensors format",
                folder.display()
            );
            let shards: BTreeMap<String, String> = Json::read(&index)?.required("weight_map")?;
            shards.values().map(|name| folder.join(name)).collect()
        };
        let mut entries = BTreeMap::new();
        for file in files {
            let (data, header) = read_header(&file).map_err(|e| damaged(&file, e))?;
            for (name, info) in header.tensors() {
                entries.insert(name, Entry { file: file.clone(), data, info: info.clone() });
            }
        }
        Ok(Self { folder: folder.to_owned(), entries })
    }

    pub fn has(&self, name: &str) -> bool {
        self.entries.contains_key(name)
    }

    /// Returns the shortest name that ends with `suffix`.
    pub fn find(&self, suffix: &str) -> Option<String> {
        self.entries.keys().filter(|name| name.ends_with(suffix)).min_by_key(|name| name.len()).cloned()
    }

    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        self.entries.get(name).map(|entry| &entry.info.shape[..])
    }

    pub fn matrix(&mut self, name: &str, rows: usize, cols: usize) -> Result<HostMatrix> {
        self.floats(name, &[rows, cols])
    }

    pub fn vector(&mut self, name: &str, len: usize) -> Result<Vec<f32>> {
        Ok(self.floats(name, &[len])?.to_f32())
    }

    pub fn integers(&mut self, name: &str, len: usize) -> Result<Vec<i64>> {
        let entry = self.take(name, &[len])?;
        let dtype = entry.info.dtype;
        ensure!(
            dtype == safetensors::Dtype::I64,
            Checkpoint,
            "tensor {name} in {} is {dtype}; expected I64",
            entry.file.display()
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
        let names: Vec<_> = self.entries.keys().take(4).map(String::as_str).collect();
        ensure!(
            names.is_empty(),
            Checkpoint,
            "{} has {} tensor(s) that its config.json does not account for: {}; check that the two belong together",
            self.folder.display(),
            self.entries.len(),
            names.join(", ")
        );
        Ok(())
    }

    fn floats(&mut self, name: &str, shape: &[usize]) -> Result<HostMatrix> {
        let entry = self.take(name, shape)?;
        let dtype = match entry.info.dtype {
            safetensors::Dtype::F32 => Dtype::F32,
            safetensors::Dtype::F16 => Dtype::F16,
            safetensors::Dtype::BF16 => Dtype::Bf16,
            other => {
                let file = entry.file.display();
                return Err(Error::Unsupported(format!(
                    "tensor {name} in {file} is {other}; expected F32, F16 or BF16"
                )));
            }
        };
        let mut matrix = HostMatrix::zeros(dtype, shape[0], shape[1..].iter().product());
        entry.read(matrix.bytes_mut())?;
        Ok(matrix)
    }

    fn take(&mut self, name: &str, shape: &[usize]) -> Result<Entry> {
        let folder = self.folder.display();
        let entry = self.entries.remove(name).ok_or_else(|| {
            Error::Checkpoint(format!(
                "{folder} lacks the tensor {name}; check that its weights and config.json belong together"
            ))
        })?;
        let found = &entry.info.shape;
        ensure!(
            found == shape,
            Checkpoint,
            "tensor {name} in {folder} has shape {found:?}, but config.json implies {shape:?}"
        );
        Ok(entry)
    }
}

impl Entry {
    fn read(&self, to: &mut [u8]) -> Result<()> {
        let mut read = || {
            let mut file = File::open(&self.file)?;
            file.seek(SeekFrom::Start(self.data + self.info.data_offsets.0 as u64))?;
            file.read_exact(to)
        };
        read().map_err(|e| damaged(&self.file, e))
    }
}

fn read_header(path: &Path) -> std::io::Result<(u64, Metadata)> {
    let mut file = File::open(path)?;
    let (size, mut length) = (file.metadata()?.len(), [0; 8]);
    file.read_exact(&mut length)?;
    let length = u64::from_le_bytes(length);
    if length > MAX_HEADER_BYTES.min(size) {
        return Err(std::io::Error::other("it is cut off, or is not a safetensors file"));
    }
    let mut header = vec![0; length as usize];
    file.read_exact(&mut header)?;
    // Parsing also checks that offsets, shapes and types agree.
    let header: Metadata = serde_json::from_slice(&header)?;
    let expected = (8 + length).saturating_add(header.data_len() as u64);
    if size != expected {
        return Err(std::io::Error::other(format!("it has {size} bytes where its header promises {expected}")));
    }
    Ok((8 + length, header))
}

fn damaged(file: &Path, cause: std::io::Error) -> Error {
    Error::Checkpoint(format!("cannot read {}: {cause}; download or copy it again", file.display()))
}
