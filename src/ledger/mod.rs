//! Which job holds which units on this node: one file for each run of a job.
//!
//! A job holds its units while its cgroups have processes, so a missed event can neither free a
//! unit early nor lose it. [`admission`] arbitrates; Slurm, which may share a unit, only records.

pub mod admission;
mod entry;
mod recovery;

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::fs::{FlockOperation, flock};
use rustix::io::Errno;

use crate::discover::OFF_THE_BUS;
use crate::fence::FenceError;
use crate::os::stored::{self, WriteError};
use crate::os::tree::{ReadError, Tree};
pub use entry::{Entry, Job, Scheduler, Seat};

const FOLDER: &str = "/run/gpufence/jobs";
const LOCK: &str = "/run/gpufence/jobs.lock";
/// Longer than a holder of the lock waits for the processes that it has killed.
const LOCK_PATIENCE: Duration = Duration::from_secs(12);

#[derive(Debug, thiserror::Error)]
pub enum LedgerError {
    #[error("{unit} is still held by {holder}")]
    Held { unit: String, holder: Job },
    #[error("{0}: {OFF_THE_BUS}")]
    Lost(String),
    #[error(transparent)]
    Fence(#[from] FenceError),
    #[error(transparent)]
    Unreadable(#[from] ReadError),
    #[error(transparent)]
    Unwritable(#[from] WriteError),
}

fn path_of(job: &Job) -> PathBuf {
    Path::new(FOLDER).join(format!("{}.json", job.file_name()))
}

pub fn find(job: &Job) -> Result<Option<Entry>, ReadError> {
    stored::load(&path_of(job))
}

/// Also those of jobs whose processes are gone. One damaged file does not hide the others.
pub fn entries() -> impl Iterator<Item = Result<Entry, ReadError>> {
    let (names, unlisted) = match Tree::live().names(FOLDER) {
        Ok(names) => (names, None),
        Err(error) => (Vec::new(), Some(Err(error))),
    };
    let names = names.into_iter().filter(|name| name.ends_with(".json"));
    names.filter_map(|name| stored::load(&Path::new(FOLDER).join(name)).transpose()).chain(unlisted)
}

pub fn record(entry: &Entry) -> Result<(), WriteError> {
    stored::save(&path_of(&entry.job), entry)
}

pub fn forget(job: &Job) {
    let _ = fs::remove_file(path_of(job));
}

/// Held from the look at who has a unit until the new job's process is in its cgroup.
struct Lock {
    _file: File,
}

impl Lock {
    fn take() -> Result<Self, WriteError> {
        let take = || {
            stored::make_run_folder()?;
            // Whoever can open it can hold it.
            let file = File::options().append(true).create(true).mode(0o600).open(LOCK)?;
            let deadline = Instant::now() + LOCK_PATIENCE;
            loop {
                match flock(&file, FlockOperation::NonBlockingLockExclusive) {
                    Err(Errno::WOULDBLOCK) if Instant::now() < deadline => {
                        std::thread::sleep(Duration::from_millis(1))
                    }
                    Err(Errno::WOULDBLOCK) => {
                        return Err(io::Error::new(
                            io::ErrorKind::TimedOut,
                            "another process keeps it locked",
                        ));
                    }
                    locked => return Ok(locked.map(|()| Self { _file: file })?),
                }
            }
        };
        take().map_err(|cause| WriteError { path: LOCK.into(), cause })
    }
}
