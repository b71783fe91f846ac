//! The record of which job holds which units on this node, with one file for each run of a job.
//!
//! A job holds its units for as long as its cgroups have processes. So an event that is missed can neither free a
//! unit early nor lose it for good.

mod entry;
mod job;
mod reservation;

use std::path::PathBuf;
use std::time::Duration;
use std::{fs, io};

use kernel::files::{self, ReadError, WriteError};
use kernel::lock::FileLock;
use kernel::stored::{self, Format};

use crate::{Engine, Refusal};
pub use entry::{Entry, JobCgroup};
pub use job::{Job, Marker, RunNumber, SchedulerName};
pub use reservation::{Lapse, Reservation};

const FORMAT: Format<Entry> = Format::new(1);
/// How long the lock is waited for. It is longer than a holder waits for the processes that it has killed.
const LOCK_TIMEOUT: Duration = Duration::from_secs(12);

/// The ledger's files, in an engine's state folder.
#[derive(Clone, Copy)]
pub struct Ledger<'a> {
    engine: &'a Engine,
}

/// What was found in the ledger. A damaged file hides no other, and each caller must say what it means for them.
#[derive(Default)]
pub struct Entries {
    pub readable: Vec<Entry>,
    /// The files that cannot be read. Each may belong to a running job, which may hold any unit.
    pub damaged: Vec<ReadError>,
}

impl Entries {
    /// Returns all entries, or fails with the error of the first that is damaged.
    pub fn whole(self) -> Result<Vec<Entry>, ReadError> {
        self.damaged.into_iter().next().map_or(Ok(self.readable), Err)
    }
}

/// The lock that a process holds while it looks at who has a unit and changes that.
pub(crate) struct LedgerLock {
    _lock: FileLock,
}

impl<'a> Ledger<'a> {
    /// Returns the ledger of `engine`, whose deadline also limits the waits for the lock.
    pub(crate) fn of(engine: &'a Engine) -> Self {
        Self { engine }
    }

    /// Reads the entry of this very run or step, without the lock. It is `None` if there is none, and an error if it is
    /// damaged.
    pub fn find(self, job: &Job) -> Result<Option<Entry>, ReadError> {
        FORMAT.load(&self.entry_path(job))
    }

    /// Reads the entry that has this name in [`Self::folder`], without the lock. It is `None` if there is none, and an
    /// error if it is damaged.
    pub fn read_file(self, name: &str) -> Result<Option<Entry>, ReadError> {
        FORMAT.load(&self.folder().join(name))
    }

    /// Reads all entries without the lock, including those of jobs whose processes are gone.
    pub fn entries(self) -> Entries {
        self.entries_starting_with("")
    }

    /// Reads the entries of all runs and steps that have `job`'s scheduler and id, without the lock. Damaged files are
    /// matched by name alone, so they may include those of another job with a similar id.
    pub fn runs_of(self, job: &Job) -> Entries {
        let mut entries = self.entries_starting_with(&job.name_prefix());
        entries.readable.retain(|entry| entry.job.has_id_of(job));
        entries
    }

    /// Whether the job's fence is being made or proved now. It then holds its units, although it has no process yet. It
    /// is false for a caller who may not open the mark, which only root may.
    pub fn is_starting(self, job: &Job) -> bool {
        FileLock::is_taken(&self.starting_folder().join(job.file_name()))
    }

    /// Reads the entries whose file names start with `prefix`. A missing folder has none, and one that cannot be listed
    /// counts as a damaged entry.
    fn entries_starting_with(self, prefix: &str) -> Entries {
        let (folder, mut entries) = (self.folder(), Entries::default());
        let names =
            files::names_if_any(&folder).map_err(|error| entries.damaged.push(error)).unwrap_or_default();
        for name in names.iter().filter(|name| name.starts_with(prefix) && name.ends_with(".json")) {
            match FORMAT.load(&folder.join(name)) {
                Ok(entry) => entries.readable.extend(entry),
                Err(error) => entries.damaged.push(error),
            }
        }
        entries
    }

    /// Takes the ledger's lock, which is held until the result is dropped. It fails after `LOCK_TIMEOUT` or at the
    /// engine's deadline. A caller that holds the lock already would wait for itself.
    pub(crate) fn lock(self) -> Result<LedgerLock, WriteError> {
        let path = self.engine.folders.run.join("jobs.lock");
        Ok(LedgerLock { _lock: FileLock::exclusive(&path, self.engine.time_for(LOCK_TIMEOUT))? })
    }

    /// Writes an entry in one step, in place of any that its run or step had. It neither takes nor checks the lock. The
    /// caller must hold that where the ledger keeps jobs apart; a step that its scheduler keeps apart is saved without
    /// it.
    pub(crate) fn save(self, entry: &Entry) -> Result<(), WriteError> {
        FORMAT.save(&self.entry_path(&entry.job), entry)
    }

    /// Takes the lock, lets `change` act on a job's entry, and saves that. It does nothing if the job has no entry, and
    /// fails if the entry is damaged. The caller must not hold the lock.
    pub(crate) fn amend(self, job: &Job, change: impl FnOnce(&mut Entry)) -> Result<(), Refusal> {
        let _lock = self.lock()?;
        let Some(mut entry) = self.find(job)? else { return Ok(()) };
        change(&mut entry);
        Ok(self.save(&entry)?)
    }

    /// Deletes a job's entry, and fails with `NotFound` if it has none. It neither takes nor checks the lock. Only
    /// `release.rs` calls this, so that every job ends in one place.
    pub(crate) fn delete(self, job: &Job) -> io::Result<()> {
        fs::remove_file(self.entry_path(job))
    }

    /// Makes [`Self::is_starting`] true for `job` until the result is dropped or this process dies.
    pub(crate) fn mark_as_starting(self, _: &LedgerLock, job: &Job) -> Result<FileLock, WriteError> {
        FileLock::shared(&self.starting_folder().join(job.file_name()), self.engine.time_for(LOCK_TIMEOUT))
    }

    /// Deletes the file that marked `job` as starting, unless a task of it is starting now. A failure is ignored.
    pub(crate) fn delete_starting_mark(self, _: &LedgerLock, job: &Job) {
        if !self.is_starting(job) {
            let _ = fs::remove_file(self.starting_folder().join(job.file_name()));
        }
    }

    /// Deletes what killed processes have left: half-written files, and starting marks of jobs that have no entry. It
    /// takes the lock for each such mark, and fails only if it cannot get that.
    pub(crate) fn remove_litter(self) -> Result<(), WriteError> {
        stored::remove_drafts(&self.engine.folders.run);
        stored::remove_drafts(&self.folder());
        for name in files::read_names(&self.starting_folder()).unwrap_or_default() {
            let mark = self.starting_folder().join(&name);
            if !self.folder().join(format!("{name}.json")).exists() {
                let _lock = self.lock()?;
                if !FileLock::is_taken(&mark) {
                    let _ = fs::remove_file(mark);
                }
            }
        }
        Ok(())
    }

    /// Deletes the entries of `scheduler` that cannot be read, without the lock. It logs each, and ignores a failure to
    /// delete. This is only for a scheduler that keeps its jobs apart by itself, so that none of its grants depends on
    /// them.
    pub fn discard_damaged(self, scheduler: &SchedulerName) {
        for damaged in self.entries_starting_with(&format!("{scheduler}-")).damaged {
            log::warn!("a damaged ledger entry is discarded, and its job goes on running: {damaged}");
            let _ = fs::remove_file(damaged.path);
        }
    }

    /// Returns the folder with the entries.
    pub fn folder(self) -> PathBuf {
        self.engine.folders.run.join("jobs")
    }

    /// Returns the folder with a file for each job, which is locked while the job's fence is being made and proved.
    fn starting_folder(self) -> PathBuf {
        self.engine.folders.run.join("starting")
    }

    /// Returns the path of a job's entry.
    fn entry_path(self, job: &Job) -> PathBuf {
        self.folder().join(format!("{}.json", job.file_name()))
    }
}
