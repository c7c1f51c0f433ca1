//! JSON files, with errors that name the file and the key.

use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::{Error, Replacement, Result, ensure};

const MAX_FILE_BYTES: u64 = 32 << 20;
/// The bound on any size in a config.
pub(super) const MAX_SIZE: usize = 1 << 24;

/// An object in a JSON file. A null value counts as absent.
#[derive(Clone)]
pub struct Json {
    fields: Map<String, Value>,
    /// The file, and the keys that lead to this object.
    pub source: String,
}

impl Json {
    pub(super) fn new(fields: Map<String, Value>, source: String) -> Self {
        Self { fields, source }
    }

    pub fn read(path: &Path) -> Result<Self> {
        let source = path.display().to_string();
        let unreadable = |e| Error::Checkpoint(format!("cannot read {source}: {e}"));
        let metadata = path.metadata().map_err(unreadable)?;
        ensure!(metadata.is_file(), Checkpoint, "{source} is not a file; name a JSON file");
        let size = metadata.len();
        ensure!(size <= MAX_FILE_BYTES, Checkpoint, "{source} has {size} bytes; a JSON file may have {MAX_FILE_BYTES}");
        let bytes = std::fs::read(path).map_err(unreadable)?;
        // This follows a byte-order mark, which some editors write, to UTF-16 too.
        let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
        let fields = serde_json::from_str(&text)
            .map_err(|e| Error::Checkpoint(format!("{source} is not a JSON object ({e}); restore the file")))?;
        Ok(Self { fields, source })
    }

    pub fn fields(&self) -> &Map<String, Value> {
        &self.fields
    }

    pub fn has(&self, key: &str) -> bool {
        self.fields.get(key).is_some_and(|value| !value.is_null())
    }

    pub fn set(&mut self, key: &str, value: Value) {
        self.fields.insert(key.to_owned(), value);
    }

    pub fn remove(&mut self, key: &str) {
        self.fields.remove(key);
    }

    /// Fills in the keys that the file lacks. A key that is null stays so.
    pub fn set_defaults<T: Copy + Into<Value>>(&mut self, defaults: &[(&str, T)]) {
        for &(key, value) in defaults {
            self.fields.entry(key).or_insert(value.into());
        }
    }

    pub fn is_empty(&self) -> bool {
        self.keys().next().is_none()
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.fields.keys().map(String::as_str).filter(|key| self.has(key))
    }

    pub fn optional<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let value = self.fields.get(key).unwrap_or(&Value::Null);
        serde::Deserialize::deserialize(value)
            .map_err(|e| Error::Checkpoint(format!("{}: {key:?} is wrong: {e}", self.source)))
    }

    pub fn required<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.optional(key)?.ok_or_else(|| Error::Checkpoint(format!("{}: {key:?} is missing", self.source)))
    }

    pub fn or<T: DeserializeOwned>(&self, key: &str, default: T) -> Result<T> {
        Ok(self.optional(key)?.unwrap_or(default))
    }

    /// Reads a size, which must be positive.
    pub fn size(&self, key: &str) -> Result<usize> {
        let size = self.required(key)?;
        ensure!(
            (1..=MAX_SIZE).contains(&size),
            Checkpoint,
            "{}: {key:?} must be from 1 to {MAX_SIZE}, got {size}",
            self.source
        );
        Ok(size)
    }

    pub fn size_or(&self, key: &str, default: usize) -> Result<usize> {
        if self.has(key) { self.size(key) } else { Ok(default) }
    }

    pub fn child(&self, key: &str) -> Result<Self> {
        Ok(Self { fields: self.required(key)?, source: format!("{} ({key})", self.source) })
    }

    pub fn optional_child(&self, key: &str) -> Result<Option<Self>> {
        self.has(key).then(|| self.child(key)).transpose()
    }
}

/// Refuses a file that a later release wrote. One without a version comes from another program.
pub fn check_version(json: &Json, newest: u32) -> Result<()> {
    let version = json.or("format_version", 1)?;
    ensure!(
        version <= newest,
        Checkpoint,
        "{} has format version {version}, and this dspark reads up to {newest}; upgrade dspark",
        json.source
    );
    Ok(())
}

/// Fails if `path` is a file with contents, unless it is JSON that `is_same_kind` recognises. `kind` names it.
pub fn check_replaceable(path: &Path, kind: &str, is_same_kind: impl Fn(&Json) -> bool) -> Result<()> {
    let has_contents = path.metadata().is_ok_and(|metadata| metadata.is_file() && metadata.len() > 0);
    ensure!(
        !has_contents || Json::read(path).is_ok_and(|json| is_same_kind(&json)),
        Invalid,
        "{} exists and is not {kind}, so it is not replaced; choose another name, or delete it",
        path.display()
    );
    Ok(())
}

/// Writes a file. A failure leaves any old one whole.
pub fn write_json(path: &Path, value: &Value) -> Result<()> {
    Replacement::write(path, format!("{value:#}\n").as_bytes())
        .map_err(|e| Error::Checkpoint(format!("cannot write {}: {e}", path.display())))
}
