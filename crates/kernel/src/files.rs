//! Reads small files with a limit on their size, and makes files and folders whatever the umask is.

use std::fs::{self, DirBuilder, File, OpenOptions, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use model::inventory::{DeviceFile, DeviceNumber};

/// The limit on the size of a small file. The largest real one, NVIDIA's table of MIG minors, has about 110 KB.
pub const MAX_FILE_BYTES: u64 = 1 << 20;
/// How much room a file gets at first. The kernel's own files have a page at most, so one read fetches all of such a file.
const FIRST_READ_BYTES: usize = 8192;
/// The limit on the entries of a folder. The PCI bus of a host full of virtual functions has a few thousand.
const MAX_ENTRIES: usize = 16384;

/// A file or folder that cannot be read, or whose content makes no sense.
#[derive(Debug, thiserror::Error)]
#[error("cannot read {}: {cause}", path.display())]
pub struct ReadError {
    pub path: PathBuf,
    pub cause: io::Error,
}

/// A file that cannot be written or locked.
#[derive(Debug, thiserror::Error)]
#[error("cannot write {}: {cause}", path.display())]
pub struct WriteError {
    pub path: PathBuf,
    pub cause: io::Error,
}

impl WriteError {
    /// Whether the failure is only that another process kept the file locked for too long.
    pub fn is_timeout(&self) -> bool {
        self.cause.kind() == io::ErrorKind::TimedOut
    }
}

/// Returns the text of a small file, or `None` if there is no such file. It fails if the file has more than
/// [`MAX_FILE_BYTES`] or is not UTF-8.
pub fn read_text(path: &Path) -> Result<Option<String>, ReadError> {
    unless_missing(read_limited(path, MAX_FILE_BYTES), path)
}

/// Returns the text of a file. It fails if the file has more than `max_bytes` or is not UTF-8.
pub fn read_limited(path: &Path, max_bytes: u64) -> io::Result<String> {
    let text = String::from_utf8(read_bytes(path, max_bytes)?);
    text.map_err(|_| io::Error::new(io::ErrorKind::InvalidData, "it is not UTF-8 text"))
}

/// Returns the bytes of a file. It fails if the file has more than `max_bytes`.
pub fn read_bytes(path: &Path, max_bytes: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(FIRST_READ_BYTES);
    if open(path)?.take(max_bytes + 1).read_to_end(&mut bytes)? as u64 > max_bytes {
        return Err(io::Error::other(format!("it is larger than the limit of {} MiB", max_bytes >> 20)));
    }
    Ok(bytes)
}

/// Opens a file for reading without blocking, so that a FIFO in its place cannot hang a daemon.
pub fn open(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)
}

/// Returns the sorted names in a folder. It fails if the folder is missing or has more than `MAX_ENTRIES` entries.
pub fn read_names(folder: &Path) -> io::Result<Vec<String>> {
    let name = |entry: io::Result<fs::DirEntry>| Ok(entry?.file_name().to_string_lossy().into_owned());
    let mut names = fs::read_dir(folder)?.take(MAX_ENTRIES + 1).map(name).collect::<io::Result<Vec<_>>>()?;
    if names.len() > MAX_ENTRIES {
        return Err(io::Error::other(format!("it has more than the limit of {MAX_ENTRIES} entries")));
    }
    names.sort_unstable();
    Ok(names)
}

/// Returns the sorted names in a folder, or none if there is no such folder.
pub fn names_if_any(folder: &Path) -> Result<Vec<String>, ReadError> {
    Ok(unless_missing(read_names(folder), folder)?.unwrap_or_default())
}

/// Turns the outcome of reading `path` into `None` if the file does not exist, and adds the path to any other error.
pub fn unless_missing<T>(outcome: io::Result<T>, path: &Path) -> Result<Option<T>, ReadError> {
    match outcome {
        Ok(value) => Ok(Some(value)),
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(cause) => Err(ReadError { path: path.to_owned(), cause }),
    }
}

/// Opens a file with `options`, which must ask for its creation if that is wanted. After any failure it makes the
/// missing folders above the file, and tries once more.
pub fn create_with(options: &OpenOptions, path: &Path) -> io::Result<File> {
    options.open(path).or_else(|_| {
        path.parent().map_or(Ok(()), make_folder)?;
        options.open(path)
    })
}

/// Makes a folder and its missing parents, readable by all users. Those that exist keep their permissions.
pub fn make_folder(folder: &Path) -> io::Result<()> {
    if folder.is_dir() {
        return Ok(());
    }
    folder.parent().map_or(Ok(()), make_folder)?;
    DirBuilder::new().recursive(true).mode(0o755).create(folder)?;
    fs::set_permissions(folder, Permissions::from_mode(0o755))
}

/// Returns how long ago the file at `path` was last written. It is `None` if there is no such file, or if the clock has
/// been set back to before that.
pub fn age(path: &Path) -> Option<Duration> {
    fs::metadata(path).ok()?.modified().ok()?.elapsed().ok()
}

/// Returns the number of the character device at `path`, if there is one. This works inside a fence too.
pub fn device_number(path: &Path) -> Option<DeviceNumber> {
    let metadata = fs::metadata(path).ok().filter(|metadata| metadata.file_type().is_char_device())?;
    Some(DeviceNumber {
        major: rustix::fs::major(metadata.rdev()),
        minor: rustix::fs::minor(metadata.rdev()),
    })
}

/// Whether this machine has `file` at its usual path, with the right device number.
pub fn device_exists(file: DeviceFile) -> bool {
    device_number(file.path().as_ref()) == Some(file.number())
}
