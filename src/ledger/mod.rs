//! Which job holds which units on this node: one file for each run of a job.
//!
//! A job holds its units while its cgroups have processes, so a missed event can neither free a
//! unit early nor lose it. [`admission`] arbitrates; Slurm, which may share a unit, only records.

pub mod admission;
mod entry;
pub mod host;
pub mod lifted;
mod recovery;
pub mod release;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::discover::Mishap;
use crate::fence::FenceError;
use crate::os::lock::FileLock;
use crate::os::stored::{self, WriteError};
use crate::os::tree::{ReadError, Tree};
pub use entry::{Entry, Job, Scheduler, Seat};

const FORMAT: u32 = 1;
const FOLDER: &str = "/run/gpufence/jobs";
/// Has a file for each job, which is locked while the job's fence is being made and tried.
const STARTING: &str = "/run/gpufence/starting";
const LOCK: &str = "/run/gpufence/jobs.lock";
/// Longer than a holder of the lock waits for the processes that it has killed.
const LOCK_TIMEOUT: Duration = Duration::from_secs(12);

#[derive(Debug, thiserror::Error)]
pub enum LedgerError {
    #[error("{unit} is still held by {holder}")]
    Held { unit: String, holder: Job },
    #[error(transparent)]
    Gpu(#[from] Mishap),
    #[error(transparent)]
    Fence(#[from] FenceError),
    #[error(transparent)]
    Unreadable(#[from] ReadError),
    #[error(transparent)]
    Unwritable(#[from] WriteError),
}

impl LedgerError {
    /// Whether something merely did not answer in time, which does not yet show a fault.
    pub fn is_timeout(&self) -> bool {
        match self {
            Self::Unwritable(error) => error.is_timeout(),
            Self::Fence(FenceError::Kernel { cause, .. }) => cause.kind() == std::io::ErrorKind::TimedOut,
            _ => false,
        }
    }
}

fn path_of(job: &Job) -> PathBuf {
    Path::new(FOLDER).join(format!("{}.json", job.file_name()))
}

pub fn find(job: &Job) -> Result<Option<Entry>, ReadError> {
    stored::load(&path_of(job), FORMAT)
}

/// Also those of jobs whose processes are gone. One damaged file does not hide the others.
pub fn entries() -> impl Iterator<Item = Result<Entry, ReadError>> {
    entries_named(String::new())
}

/// Returns the readable entries of all runs or steps that have `job`'s id.
pub fn runs_of(job: &Job) -> impl Iterator<Item = Entry> {
    entries_named(job.file_name_prefix()).flatten().filter(|entry| entry.job.has_id_of(job))
}

fn entries_named(prefix: String) -> impl Iterator<Item = Result<Entry, ReadError>> {
    let (names, unlisted) = match Tree::live().names(FOLDER) {
        Ok(names) => (names, None),
        Err(error) => (Vec::new(), Some(Err(error))),
    };
    let names = names.into_iter().filter(move |name| name.starts_with(&prefix) && name.ends_with(".json"));
    names.filter_map(|name| stored::load(&Path::new(FOLDER).join(name), FORMAT).transpose()).chain(unlisted)
}

pub fn record(entry: &Entry) -> Result<(), WriteError> {
    stored::save(&path_of(&entry.job), FORMAT, entry)
}

/// Removes a job's entry. Returns false if this process was not permitted to.
pub fn forget(job: &Job) -> bool {
    !fs::remove_file(path_of(job)).is_err_and(|error| error.kind() == std::io::ErrorKind::PermissionDenied)
}

/// Changes a job's entry, if it has one.
pub fn amend(job: &Job, change: impl FnOnce(&mut Entry)) -> Result<(), LedgerError> {
    let _lock = Lock::take()?;
    let Some(mut entry) = find(job)? else { return Ok(()) };
    change(&mut entry);
    Ok(record(&entry)?)
}

fn starting_file(job: &Job) -> PathBuf {
    Path::new(STARTING).join(job.file_name())
}

/// Whether the job's fence is being made or tried now. It then holds its units, although it has no process yet.
pub fn is_starting(job: &Job) -> bool {
    FileLock::is_taken(&starting_file(job))
}

/// Held while a process looks at who has a unit and changes that.
struct Lock {
    _lock: FileLock,
}

impl Lock {
    fn take() -> Result<Self, WriteError> {
        Ok(Self { _lock: FileLock::exclusive(LOCK.as_ref(), LOCK_TIMEOUT)? })
    }

    /// Makes [`is_starting`] true for `job` until the result is dropped or this process dies.
    fn mark_as_starting(&self, job: &Job) -> Result<FileLock, WriteError> {
        FileLock::shared(&starting_file(job), LOCK_TIMEOUT)
    }

    fn remove_starting_file(&self, job: &Job) {
        if !is_starting(job) {
            let _ = fs::remove_file(starting_file(job));
        }
    }
}
