//! JSON files, with errors that name the file and the key.

use std::io::Write;
use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::{Error, Result, ensure};

const MAX_FILE_BYTES: u64 = 32 << 20;
/// The bound on any size in a config.
const MAX_SIZE: usize = 1 << 24;

/// An object in a JSON file. A null value counts as absent.
#[derive(Clone)]
pub struct Json {
    fields: Map<String, Value>,
    /// The file, and the keys that lead to this object.
    pub place: String,
}

impl Json {
    pub fn read(path: &Path) -> Result<Self> {
        let place = path.display().to_string();
        let unreadable = |e| Error::Checkpoint(format!("cannot read {place}: {e}"));
        let metadata = path.metadata().map_err(unreadable)?;
        ensure!(metadata.is_file(), Checkpoint, "{place} is not a file; name a JSON file");
        let size = metadata.len();
        ensure!(size <= MAX_FILE_BYTES, Checkpoint, "{place} has {size} bytes; a JSON file may have {MAX_FILE_BYTES}");
        let bytes = std::fs::read(path).map_err(unreadable)?;
        let fields = serde_json::from_str(&decode(&bytes))
            .map_err(|e| Error::Checkpoint(format!("{place} is not a JSON object ({e}); restore the file")))?;
        Ok(Self { fields, place })
    }

    pub fn has(&self, key: &str) -> bool {
        self.fields.get(key).is_some_and(|value| !value.is_null())
    }

    pub fn optional<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let value = self.fields.get(key).unwrap_or(&Value::Null);
        serde::Deserialize::deserialize(value)
            .map_err(|e| Error::Checkpoint(format!("{}: {key:?} is wrong: {e}", self.place)))
    }

    pub fn required<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.optional(key)?.ok_or_else(|| Error::Checkpoint(format!("{}: {key:?} is missing", self.place)))
    }

    pub fn or<T: DeserializeOwned>(&self, key: &str, default: T) -> Result<T> {
        Ok(self.optional(key)?.unwrap_or(default))
    }

    /// A positive size.
    pub fn size(&self, key: &str) -> Result<usize> {
        let size = self.required(key)?;
        ensure!(
            (1..=MAX_SIZE).contains(&size),
            Checkpoint,
            "{}: {key:?} must be from 1 to {MAX_SIZE}, got {size}",
            self.place
        );
        Ok(size)
    }

    pub fn size_or(&self, key: &str, default: usize) -> Result<usize> {
        if self.has(key) { self.size(key) } else { Ok(default) }
    }

    pub fn child(&self, key: &str) -> Result<Self> {
        Ok(Self { fields: self.required(key)?, place: format!("{} ({key})", self.place) })
    }

    pub fn optional_child(&self, key: &str) -> Result<Option<Self>> {
        self.has(key).then(|| self.child(key)).transpose()
    }
}

/// Text as editors save it: UTF-8, or whatever a byte-order mark says.
fn decode(bytes: &[u8]) -> String {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&bytes.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8_lossy(rest).into_owned(),
    }
}

/// Refuses a file that a later release wrote. One without a version comes from another program.
pub fn check_version(json: &Json, newest: u32) -> Result<()> {
    let version = json.or("format_version", 1)?;
    ensure!(
        version <= newest,
        Checkpoint,
        "{} has format version {version}, and this dspark reads up to {newest}; upgrade dspark",
        json.place
    );
    Ok(())
}

/// Writes to a temporary name and then renames, so that a failure leaves any old file whole.
pub fn write_json(path: &Path, value: &Value) -> Result<()> {
    let mut partial = path.as_os_str().to_owned();
    partial.push(format!(".{}.partial", std::process::id()));
    let write = || {
        let mut file = std::fs::File::create(&partial)?;
        writeln!(file, "{value:#}")?;
        file.sync_all()?;
        std::fs::rename(&partial, path)
    };
    write().map_err(|e| {
        let _ = std::fs::remove_file(&partial);
        Error::Checkpoint(format!("cannot write {}: {e}", path.display()))
    })
}
