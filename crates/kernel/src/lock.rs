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
    /// Takes the only lock on the file at `path`, which is made if it is missing.
    pub fn exclusive(path: &Path, timeout: Duration) -> Result<Self, WriteError> {
        Self::on_path(path, FlockOperation::NonBlockingLockExclusive, timeout)
    }

    /// Takes a lock that others may share, on the file at `path`, which is made if it is missing.
    pub fn shared(path: &Path, timeout: Duration) -> Result<Self, WriteError> {
        Self::on_path(path, FlockOperation::NonBlockingLockShared, timeout)
    }

    /// Takes the only lock on a file or folder that exists already.
    pub fn on_existing(path: &Path, timeout: Duration) -> io::Result<Self> {
        Self::wait(File::open(path)?, FlockOperation::NonBlockingLockExclusive, timeout)
    }

    /// Whether some process has a lock on the file at `path` now.
    pub fn is_taken(path: &Path) -> bool {
        Self::on_existing(path, Duration::ZERO).is_err_and(|error| error.kind() == io::ErrorKind::TimedOut)
    }

    /// Opens or makes the file at `path`, and locks it.
    fn on_path(path: &Path, operation: FlockOperation, timeout: Duration) -> Result<Self, WriteError> {
        // Whoever can open the file can hold the lock, so only root may.
        let file = files::create_with(File::options().append(true).create(true).mode(0o600), path);
        file.and_then(|file| Self::wait(file, operation, timeout))
            .map_err(|cause| WriteError { path: path.to_owned(), cause })
    }

    /// Tries to lock `file` once a millisecond, until it succeeds or `timeout` has passed.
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
