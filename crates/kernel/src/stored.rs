//! The one way in which gpufence keeps state: as JSON with a format version, in a file that is replaced in one step.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::marker::PhantomData;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;

use rustix::fs::{XattrFlags, fsetxattr};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};

use crate::files::{self, ReadError, WriteError};

/// The folder for state that ends with a reboot.
pub const RUN_FOLDER: &str = "/run/gpufence";
/// The folder for state that must outlast a reboot.
pub const LASTING_FOLDER: &str = "/var/lib/gpufence";
/// The extension of a file that is being written. The id of the writing thread follows it.
const DRAFT: &str = "draft";

/// Why stored bytes cannot be turned back into their content.
#[derive(Debug, thiserror::Error)]
pub enum DecodeError {
    #[error("it is damaged: {0}")]
    Damaged(#[from] serde_json::Error),
    #[error(
        "it has format {found}, and this release knows only {known}; use the release of gpufence that wrote it"
    )]
    UnknownFormat { found: u32, known: u32 },
}

/// One stored format: the type `T` of its content, and a version that belongs to this format alone.
pub struct Format<T> {
    version: u32,
    /// Whether a saved file is flushed to disk, so that a power cut cannot leave it empty.
    pub(crate) is_flushed: bool,
    content: PhantomData<fn(T) -> T>,
}

/// The envelope around all stored content.
#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u32,
    content: T,
}

impl<T> Format<T> {
    /// Declares a format whose files need not survive a power cut.
    pub const fn new(version: u32) -> Self {
        Self { version, is_flushed: false, content: PhantomData }
    }

    /// Declares a format whose files are flushed to disk before they replace the old ones.
    pub const fn lasting(version: u32) -> Self {
        Self { version, is_flushed: true, content: PhantomData }
    }
}

impl<T: Serialize + DeserializeOwned> Format<T> {
    /// Returns `content` as the bytes of this format.
    pub fn encode(&self, content: &T) -> serde_json::Result<Vec<u8>> {
        serde_json::to_vec(&Versioned { format: self.version, content })
    }

    /// Parses bytes of this format. The error tells another version from damage.
    pub fn decode(&self, bytes: &[u8]) -> Result<T, DecodeError> {
        let unknown = |found| DecodeError::UnknownFormat { found, known: self.version };
        match serde_json::from_slice(bytes) {
            Ok(Versioned { format, content }) if format == self.version => Ok(content),
            Ok(Versioned { format, .. }) => Err(unknown(format)),
            Err(damage) => match serde_json::from_slice::<Versioned<IgnoredAny>>(bytes) {
                Ok(Versioned { format, .. }) if format != self.version => Err(unknown(format)),
                _ => Err(damage.into()),
            },
        }
    }

    /// Reads a file of this format. Returns `None` if there is no such file. It fails if the file is unreadable, too
    /// large, damaged or of another version.
    pub fn load(&self, path: &Path) -> Result<Option<T>, ReadError> {
        let content = files::read_text(path)?.map(|text| self.decode(text.as_bytes())).transpose();
        content.map_err(|cause| ReadError { path: path.to_owned(), cause: io::Error::other(cause) })
    }

    /// Makes or replaces the file at `path` in one step, and makes its folder if that is missing. It takes no lock, so
    /// the last writer wins. All users can read the file whatever the umask is, which may be a job's.
    pub fn save(&self, path: &Path, content: &T) -> Result<(), WriteError> {
        self.save_for(Readers::All, path, content).map(drop)
    }

    /// Does what [`Self::save`] does, but lets only `readers` read the file. Returns the file's size.
    pub fn save_for(&self, readers: Readers, path: &Path, content: &T) -> Result<u64, WriteError> {
        let bytes = self
            .encode(content)
            .map_err(|cause| WriteError { path: path.to_owned(), cause: cause.into() })?;
        replace(path, &bytes, readers, self.is_flushed).map(|()| bytes.len() as u64)
    }
}

/// Who may read a stored file. Only its writer can change it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Readers {
    All,
    /// The writer, and the user with this id if there is one. On a file system without access control lists it is the
    /// writer alone.
    WriterAnd(Option<u32>),
}

/// Makes or replaces the file at `path` in one step, and makes its folder if that is missing. With `is_flushed`, the
/// bytes are on the disk before they replace the old ones.
pub fn replace(path: &Path, bytes: &[u8], readers: Readers, is_flushed: bool) -> Result<(), WriteError> {
    let draft = path.with_extension(format!("{DRAFT}{}", rustix::thread::gettid().as_raw_nonzero()));
    let mode = if readers == Readers::All { 0o644 } else { 0o600 };
    let write = || {
        let mut file =
            files::create_with(File::options().write(true).create(true).truncate(true).mode(mode), &draft)?;
        file.set_permissions(Permissions::from_mode(mode))?;
        if let Readers::WriterAnd(Some(user)) = readers {
            let _ = fsetxattr(&file, "system.posix_acl_access", &access_list_with(user), XattrFlags::empty());
        }
        file.write_all(bytes)?;
        if is_flushed {
            file.sync_all()?;
        }
        fs::rename(&draft, path)
    };
    write().map_err(|cause| {
        let _ = fs::remove_file(&draft);
        WriteError { path: path.to_owned(), cause }
    })
}

/// Returns, in the kernel's format, the access control list by which a file's owner reads and writes it, `user` reads it,
/// and nobody else opens it. Giving the file to that user instead would let the user change it.
fn access_list_with(user: u32) -> Vec<u8> {
    const VERSION: u32 = 2;
    const NO_ID: u32 = u32::MAX;
    // Each entry is a tag, permissions and an id. The tags stand for the owner, a user, the group, the mask and others.
    let entries: [(u16, u16, u32); 5] =
        [(0x01, 0o6, NO_ID), (0x02, 0o4, user), (0x04, 0, NO_ID), (0x10, 0o4, NO_ID), (0x20, 0, NO_ID)];
    let mut bytes = VERSION.to_le_bytes().to_vec();
    for (tag, permissions, id) in entries {
        bytes.extend([&tag.to_le_bytes()[..], &permissions.to_le_bytes(), &id.to_le_bytes()].concat());
    }
    bytes
}

impl<T: Serialize + DeserializeOwned + Default + Clone + PartialEq> Format<T> {
    /// Lets `change` act on the content of the file at `path`, saves the content if it has changed, and returns the
    /// result of `change`.
    ///
    /// This is for notes whose loss does no harm. No lock is taken, a file that is missing or cannot be loaded counts
    /// as the default, and a failure to save is only logged.
    pub fn update<R>(&self, path: &Path, change: impl FnOnce(&mut T) -> R) -> R {
        let before = self.load(path).ok().flatten().unwrap_or_default();
        let mut content = before.clone();
        let outcome = change(&mut content);
        if content != before {
            self.save(path, &content).unwrap_or_else(|error| log::error!("{error}"));
        }
        outcome
    }
}

/// Whether `bytes` begin as those of every stored format do.
pub fn is_encoded(bytes: &[u8]) -> bool {
    bytes.starts_with(br#"{"format":"#)
}

/// Removes the half-written files directly in `folder` whose writing threads no longer exist. Failures are ignored.
pub fn remove_drafts(folder: &Path) {
    for path in files::read_names(folder).unwrap_or_default().iter().map(|name| folder.join(name)) {
        let writer = path.extension().and_then(|extension| extension.to_str()?.strip_prefix(DRAFT));
        if writer.is_some_and(|thread| !Path::new("/proc").join(thread).exists()) {
            let _ = fs::remove_file(path);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_version_is_told_from_damage() {
        let format = Format::<Vec<u8>>::new(1);
        let whole = format.encode(&vec![7; 99]).unwrap();
        assert_eq!(format.decode(&whole).unwrap().len(), 99);
        assert!(matches!(format.decode(&whole[..100]), Err(DecodeError::Damaged(_))));
        let later = br#"{"format": 2, "content": "something else"}"#;
        assert!(matches!(format.decode(later), Err(DecodeError::UnknownFormat { found: 2, known: 1 })));
    }
}
