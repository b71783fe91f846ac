//! The one way in which we keep state in files: JSON with a format number, replaced in one step.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};

use crate::os::tree::{self, ReadError};

pub const RUN_FOLDER: &str = "/run/gpufence";
const FORMAT: u32 = 1;
/// The extension of a file that is being written, up to the id of the thread that writes it.
const DRAFT: &str = "draft";

#[derive(Debug, thiserror::Error)]
pub enum DecodeError {
    #[error("it is damaged: {0}")]
    Damaged(#[from] serde_json::Error),
    #[error("it has format {0}, and this release knows only {FORMAT}")]
    UnknownFormat(u32),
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

pub fn encode<T: Serialize>(content: &T) -> serde_json::Result<Vec<u8>> {
    serde_json::to_vec(&Versioned { format: FORMAT, content })
}

pub fn is_encoded(bytes: &[u8]) -> bool {
    bytes.starts_with(br#"{"format":"#)
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, DecodeError> {
    match serde_json::from_slice(bytes) {
        Ok(Versioned { format: FORMAT, content }) => Ok(content),
        Ok(Versioned { format, .. }) => Err(DecodeError::UnknownFormat(format)),
        Err(damage) => match serde_json::from_slice::<Versioned<IgnoredAny>>(bytes) {
            Ok(Versioned { format, .. }) if format != FORMAT => Err(DecodeError::UnknownFormat(format)),
            _ => Err(damage.into()),
        },
    }
}

/// `None` if there is no such file.
pub fn load<T: DeserializeOwned>(path: &Path) -> Result<Option<T>, ReadError> {
    let content = tree::read_text(path)?.map(|text| decode(text.as_bytes())).transpose();
    content.map_err(|cause| ReadError { path: path.to_owned(), cause: io::Error::other(cause) })
}

/// All can read the file whatever the umask, which may be a job's.
pub fn save<T: Serialize>(path: &Path, content: &T) -> Result<(), WriteError> {
    let draft = path.with_extension(format!("{DRAFT}{}", rustix::thread::gettid().as_raw_nonzero()));
    let write = || {
        let create = || File::options().write(true).create(true).truncate(true).mode(0o644).open(&draft);
        let mut file =
            create().or_else(|_| path.parent().map_or(Ok(()), make_folder).and_then(|()| create()))?;
        file.set_permissions(Permissions::from_mode(0o644))?;
        file.write_all(&encode(content)?)?;
        fs::rename(&draft, path)
    };
    write().map_err(|cause| {
        let _ = fs::remove_file(&draft);
        WriteError { path: path.to_owned(), cause }
    })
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

/// With its missing parents. Those that exist keep their permissions.
fn make_folder(folder: &Path) -> io::Result<()> {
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
        let whole = encode(&vec![7; 99]).unwrap();
        assert_eq!(decode::<Vec<u8>>(&whole).unwrap().len(), 99);
        assert!(matches!(decode::<Vec<u8>>(&whole[..100]), Err(DecodeError::Damaged(_))));
        let later = br#"{"format": 2, "content": "something else"}"#;
        assert!(matches!(decode::<Vec<u8>>(later), Err(DecodeError::UnknownFormat(2))));
    }
}
