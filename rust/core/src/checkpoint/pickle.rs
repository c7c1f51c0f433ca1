//! Finds the tensors in a `pytorch_model.bin`, as Eagle3's authors publish them. The pickle is parsed, and not run.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufReader, Read};
use std::path::Path;

use candle_core::DType;
use candle_core::pickle::{Object, Stack};

use super::weights::{Elements, Entry, Format, Weights, damaged};
use crate::Result;
use crate::backend::Dtype;

/// A drafter's list of tensors takes a few thousand bytes.
const MAX_PICKLE_BYTES: u64 = 1 << 16;
/// A pickle can double an object with every few bytes. So what its steps build, as text, is bounded too.
const MAX_BUILT_BYTES: usize = 1 << 22;

type Failure = Box<dyn std::error::Error>;

impl Weights {
    /// Opens a folder's safetensors files, or else its `pytorch_model.bin`. What candle cannot describe is left out of
    /// the latter, such as the booleans of `t2d`.
    pub(super) fn open_with_pickle(folder: &Path) -> Result<Self> {
        let file = folder.join("pytorch_model.bin");
        if !file.exists() || folder.join("model.safetensors").exists() {
            return Self::open(folder);
        }
        // candle panics where a pickle has too few arguments for a tensor.
        let entries = std::panic::catch_unwind(|| list_tensors(&file).map_err(|e| e.to_string()));
        let entries = entries.unwrap_or_else(|_| Err("it is no state dict".into())).map_err(|e| damaged(&file, e))?;
        Ok(Self::new(folder, Format::Safetensors, entries))
    }
}

fn parse(pickle: impl Read) -> Result<Object, Failure> {
    let (mut reader, mut stack, mut built) = (BufReader::new(pickle.take(MAX_PICKLE_BYTES)), Stack::empty(), 0);
    while !stack.read(&mut reader)? {
        built += format!("{:?}", stack.stack().last()).len();
        if built > MAX_BUILT_BYTES {
            return Err("it holds far more than a drafter's tensors".into());
        }
    }
    Ok(stack.finalize()?)
}

fn list_tensors(file: &Path) -> Result<BTreeMap<String, Entry>, Failure> {
    let mut archive = zip::ZipArchive::new(BufReader::new(File::open(file)?))?;
    let is_pickle = |name: &str| name.ends_with("/data.pkl");
    let name = archive.file_names().flatten().find(|name| is_pickle(name)).ok_or("it has no data.pkl")?.into_owned();
    let Object::Dict(items) = parse(archive.by_name(&name)?)? else { return Err("it is no state dict".into()) };

    let (storages, mut entries) = (Path::new(name.trim_end_matches(".pkl")), BTreeMap::new());
    for info in items.into_iter().filter_map(|(name, tensor)| tensor.into_tensor_info(name, storages).ok()?) {
        let elements = match info.dtype {
            DType::F32 => Elements::Numbers(Dtype::F32.into()),
            DType::F16 => Elements::Numbers(Dtype::F16.into()),
            DType::BF16 => Elements::Numbers(Dtype::Bf16.into()),
            DType::I64 => Elements::Integers,
            other => Elements::Other(other.as_str().into()),
        };
        let (storage, shape) = (archive.by_name(&info.path)?, info.layout.dims().to_vec());
        // candle counts this offset in bytes.
        let start = info.layout.start_offset();
        let bytes = shape.iter().fold(info.dtype.size_in_bytes(), |bytes, &size| bytes.saturating_mul(size));
        let is_plain = storage.compression() == zip::CompressionMethod::Stored
            && start.saturating_add(bytes) as u64 <= storage.size()
            && info.layout.is_contiguous();
        let data = storage.data_start().filter(|_| is_plain).ok_or(format!("{:?} is not stored plainly", info.name))?;
        let offset = data + start as u64;
        entries.insert(info.name, Entry { file: file.into(), offset, shape, elements, conversion: None, values: None });
    }
    Ok(entries)
}
