//! Writing a file so that a failure leaves the old one whole. Every file that dspark stores goes through here.

use std::fs::{self, File, Metadata, Permissions};
use std::io;
use std::path::{Path, PathBuf};

use tempfile::{Builder, TempPath};

/// Linux gives up on a chain of symbolic links at this length.
const MAX_LINKS: usize = 40;
/// The temporary name holds this many characters of the destination's, so that it is never too long itself.
const NAME_CHARACTERS: usize = 48;

/// A temporary file that takes a destination's place on [`Replacement::commit`], and is deleted if it is dropped.
pub struct Replacement {
    temporary: TempPath,
    destination: Destination,
}

enum Destination {
    /// A regular file, or none yet. `like` has the owner and the mode that the new file must have.
    File { path: PathBuf, like: Metadata },
    /// A pipe, a device or an open descriptor, which is written to and never replaced.
    Stream(PathBuf),
}

impl Replacement {
    pub fn begin(path: &Path) -> io::Result<Self> {
        let existing = path.metadata().ok();
        if existing.as_ref().is_some_and(Metadata::is_dir) {
            return Err(io::ErrorKind::IsADirectory.into());
        }
        let is_regular = existing.as_ref().is_none_or(Metadata::is_file);
        let Some(path) = follow_links(path)?.filter(|_| is_regular) else {
            let temporary = Builder::new().suffix(".partial").tempfile()?.into_temp_path();
            return Ok(Self { temporary, destination: Destination::Stream(path.to_owned()) });
        };
        let name: String =
            path.file_name().unwrap_or_default().to_string_lossy().chars().take(NAME_CHARACTERS).collect();
        let (prefix, mut builder) = (format!(".{name}."), Builder::new());
        // A temporary file is private, which suits a replacement. A new file gets the mode that the umask gives.
        #[cfg(unix)]
        if existing.is_none() {
            builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
        }
        let folder = path.parent().unwrap_or(&path);
        let temporary = builder.prefix(&prefix).suffix(".partial").tempfile_in(folder)?.into_temp_path();
        let like = existing.map_or_else(|| temporary.metadata(), Ok)?;
        Ok(Self { temporary, destination: Destination::File { path, like } })
    }

    /// Where to write. The writer may put another file under this name.
    pub fn path(&self) -> &Path {
        &self.temporary
    }

    pub fn commit(self) -> io::Result<()> {
        let mut written = File::options().read(true).write(true).open(&self.temporary)?;
        match self.destination {
            Destination::Stream(path) => {
                io::copy(&mut written, &mut File::options().append(true).open(path)?).map(drop)
            }
            Destination::File { path, like } => {
                take_access(&written, &like)?;
                written.sync_all()?;
                drop(written);
                Ok(self.temporary.persist(path)?)
            }
        }
    }

    /// Replaces the file at `path` with these bytes.
    pub fn write(path: &Path, bytes: &[u8]) -> io::Result<()> {
        let replacement = Self::begin(path)?;
        fs::write(replacement.path(), bytes)?;
        replacement.commit()
    }
}

/// Returns the file that `path` leads to, which need not exist, or `None` if the way leads through an open
/// descriptor, as `/dev/stdout` does.
fn follow_links(path: &Path) -> io::Result<Option<PathBuf>> {
    let mut path = std::path::absolute(path)?;
    for _ in 0..MAX_LINKS {
        if path.starts_with("/dev/fd") || path.starts_with("/proc/self/fd") {
            return Ok(None);
        }
        if !path.is_symlink() {
            return Ok(Some(path));
        }
        path = path.with_file_name("").join(path.read_link()?);
    }
    Err(io::Error::other("its symbolic links form a loop"))
}

/// Gives `file` the mode of `like`, and its owner and group as far as this user may.
fn take_access(file: &File, like: &Metadata) -> io::Result<()> {
    #[cfg(unix)]
    {
        use std::os::unix::fs::{MetadataExt, fchown};
        fchown(file, Some(like.uid()), Some(like.gid())).or_else(|_| fchown(file, None, Some(like.gid()))).ok();
    }
    // Some file systems have no modes, and refuse any change.
    let mode: Permissions = like.permissions();
    if file.metadata()?.permissions() == mode { Ok(()) } else { file.set_permissions(mode) }
}
