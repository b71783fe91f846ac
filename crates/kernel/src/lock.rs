//! File locks that are waited for no longer than a timeout. The kernel releases one when its holder dies.

use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::fs::{FlockOperation, flock};
use rustix::io::Errno;

use crate::files::{self, WriteError};

/// A lock on a file, which is released when this value is dropped.
pub struct FileLock(File);

impl FileLock {
    /// Takes the only lock on the file at `path`, which is made with its folder if it is missing. It waits up to
    /// `timeout` for other holders, even in this process, and then fails.
    pub fn exclusive(path: &Path, timeout: Duration) -> Result<Self, WriteError> {
        Self::on_path(path, FlockOperation::NonBlockingLockExclusive, timeout)
    }

    /// Takes a lock that others may share, on the file at `path`, which is made with its folder if it is missing. It
    /// waits up to `timeout` for an exclusive holder, and then fails.
    pub fn shared(path: &Path, timeout: Duration) -> Result<Self, WriteError> {
        Self::on_path(path, FlockOperation::NonBlockingLockShared, timeout)
    }

    /// Takes the only lock on a file or folder that exists already. It waits up to `timeout` for other holders, and
    /// then fails with `TimedOut`.
    pub fn on_existing(path: &Path, timeout: Duration) -> io::Result<Self> {
        Self::wait(File::open(path)?, FlockOperation::NonBlockingLockExclusive, timeout)
    }

    /// Whether some process, which may be this one, has a lock of either kind on the file at `path` now. It is false if
    /// the file is missing or cannot be opened. The test takes the lock for a moment if it is free.
    pub fn is_taken(path: &Path) -> bool {
        Self::on_existing(path, Duration::ZERO).is_err_and(|error| error.kind() == io::ErrorKind::TimedOut)
    }

    /// Opens the file at `path`, or makes it with mode 0600, and waits up to `timeout` to lock it.
    fn on_path(path: &Path, operation: FlockOperation, timeout: Duration) -> Result<Self, WriteError> {
        // Whoever can open the file can hold the lock, so only root may.
        let file = files::create_with(File::options().append(true).create(true).mode(0o600), path);
        file.and_then(|file| Self::wait(file, operation, timeout))
            .map_err(|cause| WriteError { path: path.to_owned(), cause })
    }

    /// Tries to lock `file` at least once, and then once a millisecond. It fails with `TimedOut` when `timeout` has
    /// passed. `operation` must be a non-blocking one.
    fn wait(file: File, operation: FlockOperation, timeout: Duration) -> io::Result<Self> {
        let deadline = Instant::now() + timeout;
        loop {
            match flock(&file, operation) {
                Ok(()) => return Ok(Self(file)),
                Err(Errno::WOULDBLOCK) if Instant::now() < deadline => {
                    std::thread::sleep(Duration::from_millis(1))
                }
                Err(Errno::WOULDBLOCK) => {
                    return Err(io::Error::new(io::ErrorKind::TimedOut, "another process keeps it locked"));
                }
                Err(error) => return Err(error.into()),
            }
        }
    }
}

impl Drop for FileLock {
    /// Unlocks the file. Closing it is not enough, since a child of another thread may have a copy of the descriptor.
    fn drop(&mut self) {
        let _ = flock(&self.0, FlockOperation::Unlock);
    }
}
