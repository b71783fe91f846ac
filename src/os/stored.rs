//! The one way in which we keep state in files: JSON with a format number, replaced in one step.

use std::fs::{self, DirBuilder, File, OpenOptions, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};

use crate::os::tree::{self, ReadError};

pub const RUN_FOLDER: &str = "/run/gpufence";
/// Holds what must outlast a reboot.
pub const LASTING_FOLDER: &str = "/var/lib/gpufence";
/// The extension of a file that is being written, up to the id of the thread that writes it.
const DRAFT: &str = "draft";

#[derive(Debug, thiserror::Error)]
pub enum DecodeError {
    #[error("it is damaged: {0}")]
    Damaged(#[from] serde_json::Error),
    #[error("it has format {found}, and this release knows only {known}")]
    UnknownFormat { found: u32, known: u32 },
}

#[derive(Debug, thiserror::Error)]
#[error("cannot write {}: {cause}", path.display())]
pub struct WriteError {
    pub path: PathBuf,
    pub cause: io::Error,
}

impl WriteError {
    pub fn is_timeout(&self) -> bool {
        self.cause.kind() == io::ErrorKind::TimedOut
    }
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u32,
    content: T,
}

pub fn encode<T: Serialize>(format: u32, content: &T) -> serde_json::Result<Vec<u8>> {
    serde_json::to_vec(&Versioned { format, content })
}

pub fn is_encoded(bytes: &[u8]) -> bool {
    bytes.starts_with(br#"{"format":"#)
}

/// Reads content of the format `known`, and tells another format from damage.
pub fn decode<T: DeserializeOwned>(known: u32, bytes: &[u8]) -> Result<T, DecodeError> {
    match serde_json::from_slice(bytes) {
        Ok(Versioned { format, content }) if format == known => Ok(content),
        Ok(Versioned { format: found, .. }) => Err(DecodeError::UnknownFormat { found, known }),
        Err(damage) => match serde_json::from_slice::<Versioned<IgnoredAny>>(bytes) {
            Ok(Versioned { format: found, .. }) if found != known => {
                Err(DecodeError::UnknownFormat { found, known })
            }
            _ => Err(damage.into()),
        },
    }
}

/// Reads a file of the given format. Returns `None` if there is no such file.
pub fn load<T: DeserializeOwned>(path: &Path, format: u32) -> Result<Option<T>, ReadError> {
    let content = tree::read_text(path)?.map(|text| decode(format, text.as_bytes())).transpose();
    content.map_err(|cause| ReadError { path: path.to_owned(), cause: io::Error::other(cause) })
}

/// Replaces the file in one step. All users can read it whatever the umask, which may be a job's.
pub fn save<T: Serialize>(path: &Path, format: u32, content: &T) -> Result<(), WriteError> {
    let draft = path.with_extension(format!("{DRAFT}{}", rustix::thread::gettid().as_raw_nonzero()));
    let write = || {
        let mut file =
            create_with(File::options().write(true).create(true).truncate(true).mode(0o644), &draft)?;
        file.set_permissions(Permissions::from_mode(0o644))?;
        file.write_all(&encode(format, content)?)?;
        if path.starts_with(LASTING_FOLDER) {
            // After a power cut, the name must not lead to an empty file.
            file.sync_all()?;
        }
        fs::rename(&draft, path)
    };
    write().map_err(|cause| {
        let _ = fs::remove_file(&draft);
        WriteError { path: path.to_owned(), cause }
    })
}

/// Opens a file with `options`, and makes its folder first if that is missing.
pub fn create_with(options: &OpenOptions, path: &Path) -> io::Result<File> {
    options
        .open(path)
        .or_else(|_| path.parent().map_or(Ok(()), make_folder).and_then(|()| options.open(path)))
}

/// Those whose writers were killed.
pub fn remove_drafts(folder: &Path) {
    for path in fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()) {
        let writer = path.extension().and_then(|extension| extension.to_str()?.strip_prefix(DRAFT));
        if writer.is_some_and(|thread| !Path::new("/proc").join(thread).exists()) {
            let _ = fs::remove_file(path);
        }
    }
}

pub fn make_run_folder() -> io::Result<()> {
    make_folder(RUN_FOLDER.as_ref())
}

/// Makes a folder and its missing parents. Those that exist keep their permissions.
pub fn make_folder(folder: &Path) -> io::Result<()> {
    if folder.is_dir() {
        return Ok(());
    }
    folder.parent().map_or(Ok(()), make_folder)?;
    DirBuilder::new().recursive(true).mode(0o755).create(folder)?;
    fs::set_permissions(folder, Permissions::from_mode(0o755))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_format_is_told_from_damage() {
        let whole = encode(1, &vec![7; 99]).unwrap();
        assert_eq!(decode::<Vec<u8>>(1, &whole).unwrap().len(), 99);
        assert!(matches!(decode::<Vec<u8>>(1, &whole[..100]), Err(DecodeError::Damaged(_))));
        let later = br#"{"format": 2, "content": "something else"}"#;
        assert!(matches!(
            decode::<Vec<u8>>(1, later),
            Err(DecodeError::UnknownFormat { found: 2, known: 1 })
        ));
    }
}
