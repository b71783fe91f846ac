//! Reads the kernel's small text files, on this machine or under a folder that stands for `/`.

use std::fs;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

/// The largest real file, NVIDIA's table of MIG minors, has about 110 KB.
const MAX_FILE_BYTES: u64 = 1 << 20;

#[derive(Debug, thiserror::Error)]
#[error("cannot read {}: {cause}", path.display())]
pub struct ReadError {
    pub path: PathBuf,
    pub cause: io::Error,
}

#[derive(Clone, Debug)]
pub struct Tree {
    root: PathBuf,
}

impl Tree {
    pub fn live() -> Self {
        Self::at("/")
    }

    pub fn at(root: impl Into<PathBuf>) -> Self {
        Self { root: root.into() }
    }

    pub fn path(&self, relative: &str) -> PathBuf {
        self.root.join(relative)
    }

    /// A file's content without the white space around it, or `None` if there is no such file.
    pub fn text(&self, relative: &str) -> Result<Option<String>, ReadError> {
        let text = read_text(&self.path(relative))?;
        // Some tools save sysfs files padded with NULs to their nominal size.
        Ok(text.map(|text| text.trim_end_matches('\0').trim().to_owned()))
    }

    /// For values that are nice to have: whatever goes wrong, the value is unknown.
    pub fn value<T: FromStr>(&self, relative: &str) -> Option<T> {
        self.text(relative).ok()??.parse().ok()
    }

    /// The sorted names in a folder. A missing folder is empty.
    pub fn names(&self, relative: &str) -> Result<Vec<String>, ReadError> {
        let path = self.path(relative);
        let names = fs::read_dir(&path).and_then(|entries| {
            entries
                .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()))
                .collect::<io::Result<Vec<_>>>()
        });
        let mut names = unless_missing(names, &path)?.unwrap_or_default();
        names.sort_unstable();
        Ok(names)
    }

    pub fn link(&self, relative: &str) -> Option<PathBuf> {
        fs::read_link(self.path(relative)).ok()
    }

    /// The error for a file that could be read but makes no sense.
    pub fn malformed(&self, relative: &str, problem: impl Into<String>) -> ReadError {
        ReadError {
            path: self.path(relative),
            cause: io::Error::new(io::ErrorKind::InvalidData, problem.into()),
        }
    }
}

/// A small file's content, or `None` if there is no such file.
pub fn read_text(path: &Path) -> Result<Option<String>, ReadError> {
    let read = || {
        let mut text = String::with_capacity(2048);
        fs::File::options()
            .read(true)
            // A FIFO in a file's place must not hang a daemon.
            .custom_flags(libc::O_NONBLOCK)
            .open(path)?
            .take(MAX_FILE_BYTES + 1)
            .read_to_string(&mut text)?;
        if text.len() as u64 > MAX_FILE_BYTES {
            return Err(io::Error::other("it is larger than the limit of 1 MiB"));
        }
        Ok(text)
    };
    unless_missing(read(), path)
}

fn unless_missing<T>(result: io::Result<T>, path: &Path) -> Result<Option<T>, ReadError> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(cause) => Err(ReadError { path: path.to_owned(), cause }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_endless_file_is_refused_by_name() {
        let error = Tree::live().text("dev/zero").unwrap_err().to_string();
        assert_eq!(error, "cannot read /dev/zero: it is larger than the limit of 1 MiB");
    }

    #[test]
    fn padding_and_line_ends_are_not_content() {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("mode"), "QPX\r\n\0\0").unwrap();
        let tree = Tree::at(folder.path());
        assert_eq!(tree.text("mode").unwrap().as_deref(), Some("QPX"));
        assert_eq!(tree.text("absent").unwrap(), None);
    }
}
