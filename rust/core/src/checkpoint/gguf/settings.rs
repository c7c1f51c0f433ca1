//! A GGUF file's settings, which are the keys that start with its architecture. Each must be read, or change nothing.

use std::collections::BTreeSet;

use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::checkpoint::Json;
use crate::{Error, Result, ensure};

pub(super) const REMEDY: &str = "pass the model's safetensors folder or id, which the torch runtime can run";

/// Its methods take the end of a key, such as `block_count`.
pub(super) struct Settings<'a> {
    metadata: &'a Json,
    architecture: &'a str,
    read: BTreeSet<String>,
}

impl<'a> Settings<'a> {
    pub fn new(metadata: &'a Json, architecture: &'a str) -> Self {
        Self { metadata, architecture, read: BTreeSet::new() }
    }

    /// Returns the whole key, which then counts as read.
    fn key(&mut self, end: &str) -> String {
        let key = format!("{}.{end}", self.architecture);
        self.read.insert(key.clone());
        key
    }

    pub fn optional<T: DeserializeOwned>(&mut self, end: &str) -> Result<Option<T>> {
        self.metadata.optional(&self.key(end))
    }

    pub fn required<T: DeserializeOwned>(&mut self, end: &str) -> Result<T> {
        self.metadata.required(&self.key(end))
    }

    pub fn size(&mut self, end: &str) -> Result<usize> {
        self.metadata.size(&self.key(end))
    }

    pub fn size_or(&mut self, end: &str, default: usize) -> Result<usize> {
        self.metadata.size_or(&self.key(end), default)
    }

    /// Reads a setting that has one value for all the layers, or one for each.
    pub fn by_layer(&mut self, end: &str, layers: usize) -> Result<Vec<usize>> {
        let values: Vec<usize> = match self.required::<Value>(end)?.is_array() {
            true => self.required(end)?,
            false => vec![self.size(end)?; layers],
        };
        let (source, found) = (&self.metadata.source, values.len());
        ensure!(found == layers, Checkpoint, "{source}: {:?} has {found} entries for {layers} layers", self.key(end));
        Ok(values)
    }

    /// Returns the one value that a setting has in these layers, or `None` if there are none.
    pub fn same_in_all(&mut self, end: &str, mut values: impl Iterator<Item = usize>) -> Result<Option<usize>> {
        let first = values.next();
        if values.all(|value| Some(value) == first) { Ok(first) } else { Err(self.refusal(end)) }
    }

    /// Passes over a setting if it has the value at which it does nothing.
    pub fn allow(&mut self, end: &str, neutral: impl Into<Value>) -> Result<()> {
        let neutral = neutral.into();
        match self.optional::<Value>(end)? {
            Some(value) if value != neutral => Err(self.refusal(end)),
            _ => Ok(()),
        }
    }

    pub fn ignore(&mut self, end: &str) {
        self.key(end);
    }

    /// Refuses any setting that has not been read.
    pub fn finish(self) -> Result<()> {
        // The keys of "prism" say that the weights are stored rotated, in a model of any architecture.
        let is_setting =
            |key: &&str| key.split_once('.').is_some_and(|(group, _)| group == self.architecture || group == "prism");
        let unread = self.metadata.keys().filter(is_setting).find(|key| !self.read.contains(*key));
        unread.map_or(Ok(()), |key| Err(self.refusal_of(key)))
    }

    pub fn refusal(&mut self, end: &str) -> Error {
        let key = self.key(end);
        self.refusal_of(&key)
    }

    fn refusal_of(&self, key: &str) -> Error {
        let (source, value) =
            (&self.metadata.source, self.metadata.fields().get(key).unwrap_or(&Value::Null).to_string());
        Error::Unsupported(format!(
            "{source} sets {key:?} to {value:.60}, which the native runtime does not implement; {REMEDY}"
        ))
    }
}
