//! Finds the tensors in a folder of safetensors files, single or sharded.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use ::safetensors::Dtype as StoredDtype;
use ::safetensors::tensor::Metadata;

use super::Json;
use super::weights::{Elements, Entry, Format, Weights, damaged};
use crate::backend::Dtype;
use crate::{Result, ensure};

/// The safetensors format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

impl Weights {
    /// Opens the safetensors files of a folder.
    pub fn open(folder: &Path) -> Result<Self> {
        let mut entries = BTreeMap::new();
        for file in list_files(folder)? {
            let (data, header) = read_header(&file).map_err(|e| damaged(&file, e))?;
            for (name, info) in header.tensors() {
                let elements = match info.dtype {
                    StoredDtype::F32 => Elements::Numbers(Dtype::F32.into()),
                    StoredDtype::F16 => Elements::Numbers(Dtype::F16.into()),
                    StoredDtype::BF16 => Elements::Numbers(Dtype::Bf16.into()),
                    StoredDtype::I64 => Elements::Integers,
                    other => Elements::Other(other.to_string()),
                };
                let (offset, shape) = (data + info.data_offsets.0 as u64, info.shape.clone());
                entries.insert(
                    name,
                    Entry { file: file.clone(), offset, shape, elements, conversion: None, values: None },
                );
            }
        }
        Ok(Self::new(folder, Format::Safetensors, entries))
    }
}

fn list_files(folder: &Path) -> Result<BTreeSet<PathBuf>> {
    let (single, index) = (folder.join("model.safetensors"), folder.join("model.safetensors.index.json"));
    if single.exists() {
        return Ok([single].into());
    }
    let is_pickled =
        ["pytorch_model.bin", "pytorch_model.bin.index.json"].iter().any(|name| folder.join(name).exists());
    ensure!(
        index.exists() || !is_pickled,
        Unsupported,
        "{} has its weights in pytorch_model.bin, and dspark itself reads only the safetensors and GGUF formats",
        folder.display()
    );
    ensure!(
        index.exists(),
        Checkpoint,
        "{} has no model.safetensors; save the weights in the safetensors format",
        folder.display()
    );
    let shards: BTreeMap<String, String> = Json::read(&index)?.required("weight_map")?;
    Ok(shards.values().map(|name| folder.join(name)).collect())
}

/// Returns where the file's data starts, and its header.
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
