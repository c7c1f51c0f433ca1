//! llama.cpp's GGUF files, whole or split. One file holds a model's config, its tokenizer and its tensors.
//!
//! `header.rs` reads and checks the header of one file, and `config.rs` translates the metadata into a config.

mod config;
mod header;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use self::header::Header;
use super::weights::{Entry, Format, damaged};
use super::{Json, Weights};
use crate::{Result, ensure};

/// Whose names for tensors are meant. Its number is a column of the tables below.
#[derive(Clone, Copy)]
enum Naming {
    Gguf = 0,
    Transformers = 1,
}

/// What comes before a layer's number.
const LAYER_PREFIX: [&str; 2] = ["blk.", "model.layers."];
/// The parts of a model that are in no layer.
const MODEL_PARTS: [[&str; 2]; 3] =
    [["token_embd", "model.embed_tokens"], ["output_norm", "model.norm"], ["output", "lm_head"]];
/// The parts of a layer.
const LAYER_PARTS: [[&str; 2]; 11] = [
    ["attn_norm", "input_layernorm"],
    ["attn_q", "self_attn.q_proj"],
    ["attn_k", "self_attn.k_proj"],
    ["attn_v", "self_attn.v_proj"],
    ["attn_q_norm", "self_attn.q_norm"],
    ["attn_k_norm", "self_attn.k_norm"],
    ["attn_output", "self_attn.o_proj"],
    ["ffn_norm", "post_attention_layernorm"],
    ["ffn_gate", "mlp.gate_proj"],
    ["ffn_up", "mlp.up_proj"],
    ["ffn_down", "mlp.down_proj"],
];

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

    /// Returns the tensors. `interleaved_head` is the size of a head, if the converter has interleaved the rotary pairs
    /// in the rows of the query and key projections.
    pub(super) fn into_weights(self, interleaved_head: Option<usize>) -> Weights {
        let entries = self.tensors.into_iter().map(|(name, entry)| {
            let name = rename(&name, Naming::Gguf, Naming::Transformers).unwrap_or(name);
            let is_rotated = name.contains(".q_proj.") || name.contains(".k_proj.");
            (name, Entry { interleaved_head: interleaved_head.filter(|_| is_rotated), ..entry })
        });
        Weights::new(&self.path, Format::Gguf, entries.collect())
    }
}

/// Returns GGUF's name for the tensor that transformers calls `name`.
pub(super) fn stored_name(name: &str) -> String {
    rename(name, Naming::Transformers, Naming::Gguf).unwrap_or_else(|| name.to_owned())
}

/// Translates a name such as `blk.3.attn_q.weight`, or returns `None` if the tables lack it.
fn rename(name: &str, from: Naming, to: Naming) -> Option<String> {
    let (from, to) = (from as usize, to as usize);
    let (module, parameter) = name.rsplit_once('.')?;
    let (prefix, part, table) = match module.strip_prefix(LAYER_PREFIX[from]).and_then(|rest| rest.split_once('.')) {
        Some((layer, part)) => (format!("{}{layer}.", LAYER_PREFIX[to]), part, &LAYER_PARTS[..]),
        None => (String::new(), module, &MODEL_PARTS[..]),
    };
    let names = table.iter().find(|names| names[from] == part)?;
    Some(format!("{prefix}{}.{parameter}", names[to]))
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
