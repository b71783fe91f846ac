//! Reads the kernel's small text files, such as those in sysfs and procfs. They can come from this machine,
//! from a folder that stands in for `/`, or from a recorded transcript.

mod pci_ids;
mod transcript;

use std::cell::RefCell;
use std::fs;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use super::watchdog;
pub use transcript::{Answer, Transcript};

/// The size limit for a file. The largest real one, NVIDIA's table of MIG minors, has about 110 KB.
const MAX_FILE_BYTES: u64 = 1 << 20;
/// The limit on a folder's entries. The largest real one, the PCI bus of a host with many virtual functions,
/// has a few thousand.
const MAX_ENTRIES: usize = 16384;

/// A file could not be read, or its content is invalid.
#[derive(Debug, thiserror::Error)]
#[error("cannot read {}: {cause}", path.display())]
pub struct ReadError {
    pub path: PathBuf,
    pub cause: io::Error,
}

/// A read-only view of a filesystem. Its methods take paths relative to its root.
pub struct Tree {
    root: PathBuf,
    mode: Mode,
    /// The files whose reads the watchdog gave up on, because they did not return.
    hung: RefCell<Vec<String>>,
}

/// Whether a tree reads real files, also records what it reads, or answers from a recording.
enum Mode {
    Reading,
    Recording(RefCell<Transcript>),
    Replaying(RefCell<Transcript>),
}

impl Tree {
    /// Returns a tree that reads this machine's own files.
    pub fn live() -> Self {
        Self::at("/")
    }

    /// Returns a tree that reads the files below `root`, as if that folder were `/`.
    pub fn at(root: impl Into<PathBuf>) -> Self {
        Self { root: root.into(), mode: Mode::Reading, hung: RefCell::default() }
    }

    /// Returns a tree that reads the files below `root`, and records each result for
    /// [`Self::into_transcript`].
    pub fn recording(root: &Path) -> Self {
        Self { mode: Mode::Recording(RefCell::default()), ..Self::at(root) }
    }

    /// Returns a tree that answers from `transcript` and reads no file. `root` is used only in messages.
    pub fn replaying(root: &Path, transcript: Transcript) -> Self {
        Self { mode: Mode::Replaying(transcript.into()), ..Self::at(root) }
    }

    /// Returns what this tree recorded or replayed. That is empty for a tree that only reads.
    pub fn into_transcript(self) -> Transcript {
        match self.mode {
            Mode::Reading => Transcript::default(),
            Mode::Recording(transcript) | Mode::Replaying(transcript) => transcript.into_inner(),
        }
    }

    /// Calls `read` on a path under the watchdog, or replays its recorded result. Returns `None` if the path
    /// does not exist.
    ///
    /// Every read goes through here, so that it can be recorded and a hang is noted. `section` selects the
    /// part of the transcript that holds this kind of read.
    fn fetch<T: Clone>(
        &self,
        relative: &str,
        section: fn(&mut Transcript) -> &mut transcript::Answers<T>,
        read: impl FnOnce(&Path) -> io::Result<T>,
    ) -> Result<Option<T>, ReadError> {
        let path = self.path(relative);
        let outcome = match &self.mode {
            Mode::Replaying(transcript) => {
                Answer::replay(section(&mut transcript.borrow_mut()).get(relative))
            }
            _ => watchdog::read(&path, read),
        };
        if outcome.as_ref().is_err_and(|error| error.to_string() == watchdog::HUNG) {
            self.hung.borrow_mut().push(relative.to_owned());
        }
        if let Mode::Recording(transcript) = &self.mode {
            section(&mut transcript.borrow_mut())
                .extend(Answer::of(&outcome).map(|answer| (relative.to_owned(), answer)));
        }
        none_if_missing(outcome, &path)
    }

    /// Returns the first file whose read has hung and whose path contains `part`.
    pub fn hung_file(&self, part: &str) -> Option<PathBuf> {
        self.hung.borrow().iter().find(|path| path.contains(part)).map(|path| self.path(path))
    }

    /// Returns the full path of `relative`, which begins with this tree's root.
    pub fn path(&self, relative: &str) -> PathBuf {
        self.root.join(relative)
    }

    /// Returns a file's content without the white space around it, or `None` if there is no such file.
    pub fn text(&self, relative: &str) -> Result<Option<String>, ReadError> {
        // Some tools save sysfs files padded with NULs to their nominal size.
        let read =
            |path: &Path| Ok(read_limited(path, MAX_FILE_BYTES)?.trim_end_matches('\0').trim().to_owned());
        self.fetch(relative, |transcript| &mut transcript.files, read)
    }

    /// Returns the first `length` bytes of a binary file in hexadecimal, or `None` if they cannot be read.
    pub fn head(&self, relative: &str, length: usize) -> Option<String> {
        let read = |path: &Path| {
            let mut bytes = vec![0; length];
            open_nonblocking(path)?.read_exact(&mut bytes)?;
            Ok(bytes.iter().fold(String::new(), |text, byte| format!("{text}{byte:02x}")))
        };
        self.fetch(relative, |transcript| &mut transcript.files, read).ok()?
    }

    /// Looks up a device's name in the PCI id database.
    pub fn pci_name(&self, vendor: u16, device: u16) -> Option<String> {
        let read = |_: &Path| pci_ids::device_name(&self.root, vendor, device);
        self.fetch(&format!("pci.ids/{vendor:04x}:{device:04x}"), |transcript| &mut transcript.files, read)
            .ok()?
    }

    /// Parses a file's content, or returns `None` on any failure. Use it for values that may be left unknown.
    pub fn value<T: FromStr>(&self, relative: &str) -> Option<T> {
        self.text(relative).ok()??.parse().ok()
    }

    /// Returns the sorted names of a folder's entries. A missing folder counts as empty.
    pub fn names(&self, relative: &str) -> Result<Vec<String>, ReadError> {
        let read = |path: &Path| {
            let name =
                |entry: io::Result<fs::DirEntry>| Ok(entry?.file_name().to_string_lossy().into_owned());
            let mut names =
                fs::read_dir(path)?.take(MAX_ENTRIES + 1).map(name).collect::<io::Result<Vec<_>>>()?;
            names.sort_unstable();
            Ok(names)
        };
        match self.fetch(relative, |transcript| &mut transcript.folders, read)?.unwrap_or_default() {
            names if names.len() > MAX_ENTRIES => {
                Err(self.malformed(relative, format!("it has more than the limit of {MAX_ENTRIES} entries")))
            }
            names => Ok(names),
        }
    }

    /// Returns the target of a symbolic link, or `None` if it is missing or cannot be read.
    pub fn link(&self, relative: &str) -> Option<PathBuf> {
        let read = |path: &Path| Ok(fs::read_link(path)?.to_string_lossy().into_owned());
        self.fetch(relative, |transcript| &mut transcript.links, read).ok()?.map(PathBuf::from)
    }

    /// Returns the error for a file whose content is invalid or missing. `problem` says what is wrong.
    pub fn malformed(&self, relative: &str, problem: impl Into<String>) -> ReadError {
        ReadError {
            path: self.path(relative),
            cause: io::Error::new(io::ErrorKind::InvalidData, problem.into()),
        }
    }
}

/// Returns the content of a small text file, or `None` if there is no such file.
pub fn read_text(path: &Path) -> Result<Option<String>, ReadError> {
    none_if_missing(read_limited(path, MAX_FILE_BYTES), path)
}

/// Reads a UTF-8 text file, and fails if it is larger than `max_bytes`.
pub fn read_limited(path: &Path, max_bytes: u64) -> io::Result<String> {
    let text = String::from_utf8(read_bytes(path, max_bytes)?);
    text.map_err(|_| io::Error::new(io::ErrorKind::InvalidData, "it is not UTF-8 text"))
}

/// Reads a file's bytes, and fails if there are more than `max_bytes`.
pub fn read_bytes(path: &Path, max_bytes: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(2048);
    if open_nonblocking(path)?.take(max_bytes + 1).read_to_end(&mut bytes)? as u64 > max_bytes {
        return Err(io::Error::other(format!("it is larger than the limit of {} MiB", max_bytes >> 20)));
    }
    Ok(bytes)
}

/// Opens a file for reading without blocking, so that a FIFO in its place cannot hang a daemon.
fn open_nonblocking(path: &Path) -> io::Result<fs::File> {
    fs::File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)
}

/// Turns a "not found" error into `None`, and adds `path` to any other error.
fn none_if_missing<T>(result: io::Result<T>, path: &Path) -> Result<Option<T>, ReadError> {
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
