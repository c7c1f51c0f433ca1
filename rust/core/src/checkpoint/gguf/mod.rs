//! llama.cpp's GGUF files, whole or split. One file holds a model's config, its tokenizer and its tensors.
//!
//! `header.rs` reads and checks the header of one file. `config.rs` translates the metadata into a config, and
//! `names.rs` and `target.rs` bring the tensors to transformers' names and layouts.

mod architectures;
mod config;
mod header;
mod names;
mod settings;
mod target;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use self::header::Header;
use self::names::Names;
use super::weights::{Entry, Format, damaged};
use super::{Json, Weights};
use crate::{Result, ensure};

/// A model's metadata, and the places of its tensors.
pub struct Gguf {
    path: PathBuf,
    pub metadata: Json,
    /// They are under the names that the file gives them.
    tensors: BTreeMap<String, Entry>,
}

impl Gguf {
    /// Opens a file. If it is any one of a split model's files, this opens them all.
    pub fn open(path: &Path) -> Result<Self> {
        let Header { metadata, tensors } = Header::read(path)?;
        let count: u16 = metadata.or("split.count", 1)?;
        let mut whole = Self { path: path.to_owned(), metadata, tensors };
        if count <= 1 {
            return Ok(whole);
        }
        let expected_tensors: usize = whole.metadata.required("split.tensors.count")?;
        let files = split_files(path, whole.metadata.required("split.no")?, count)?;
        whole.tensors.clear();
        for (number, file) in files.iter().enumerate() {
            ensure!(
                file.exists(),
                Checkpoint,
                "{} is one of {count} files, and {} is missing; download it to the same folder",
                path.display(),
                file.display()
            );
            let Header { metadata, tensors } = Header::read(file)?;
            if metadata.optional("split.no")? != Some(number) || metadata.optional("split.count")? != Some(count) {
                return Err(damaged(file, format!("it is not part {} of {count}, as its name says", number + 1)));
            }
            // Only the first file describes the model.
            if number == 0 {
                whole.metadata = metadata;
            }
            whole.tensors.extend(tensors);
        }
        let found = whole.tensors.len();
        ensure!(
            found == expected_tensors,
            Checkpoint,
            "the {count} files of {} hold {found} tensors, where they promise {expected_tensors}; download them all again",
            path.display()
        );
        Ok(whole)
    }

    /// Returns the tensors, under the names that the layers ask for.
    pub(super) fn into_weights(self) -> Weights {
        let names = Names::of(&self.architecture().unwrap_or_default());
        let mut weights = Weights::new(&self.path, Format::Gguf, self.tensors);
        weights.rename(|stored| Some(names.ours(stored)), move |ours| names.stored(ours));
        weights
    }
}

/// Lists the files of a split model, given the one with this `number`, which counts from 0.
fn split_files(path: &Path, number: u16, count: u16) -> Result<Vec<PathBuf>> {
    let ending = |number: u16| format!("-{:05}-of-{count:05}.gguf", u32::from(number) + 1);
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let stem = name.strip_suffix(&ending(number));
    // A link's own name comes first, since in the hub's cache it is only the links that have the names.
    if let (None, Ok(target)) = (stem, path.read_link()) {
        return split_files(&path.with_file_name("").join(target), number, count);
    }
    ensure!(
        stem.is_some(),
        Checkpoint,
        "{} is one of {count} files, which are found by their names; give it back its name, which ends with {}",
        path.display(),
        ending(number)
    );
    Ok((0..count).map(|number| path.with_file_name(stem.unwrap_or_default().to_owned() + &ending(number))).collect())
}
