//! Where the records are kept: one file for each job, which only root and the job's owner can read.
//!
//! The record of a running job is in the run folder, which is memory, because it changes with each sample. That of a
//! finished job is in the archive on disk. The archive has two folders. When the newer is full, the older is deleted and
//! the newer takes its place, so the archive is bounded without any record being looked at.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use kernel::files::{self, ReadError, WriteError};
use kernel::stored::{self, Format, Readers};

use super::JobRecord;
use crate::StateFolders;
use crate::ledger::Job;

const FORMAT: Format<JobRecord> = Format::new(1);
/// How every record's file name ends.
const SUFFIX: &str = "usage.json";
/// How much of the disk each of the archive's two folders may take. That is 8,192 records of jobs with one unit.
const MAX_FOLDER_BYTES: u64 = 32 << 20;
/// A file takes up a whole number of blocks of this size.
const BLOCK_BYTES: u64 = 4096;

/// The folders with the records of a node's jobs.
#[derive(Clone)]
pub struct Records {
    running: PathBuf,
    newer: PathBuf,
    older: PathBuf,
}

impl Records {
    /// Returns the records in these state folders.
    pub(super) fn of(folders: &StateFolders) -> Self {
        let archive = folders.lasting.join("usage");
        Self {
            running: folders.run.join("usage"),
            newer: archive.join("newer"),
            older: archive.join("older"),
        }
    }

    /// Reads the record of the latest run of the job that has `job`'s scheduler and id, as it was last saved. It fails if
    /// that is damaged, or if this process may not read it.
    pub fn find(&self, job: &Job) -> Result<Option<JobRecord>, ReadError> {
        let name = file_name(job);
        let found =
            self.folders().into_iter().find_map(|folder| FORMAT.load(&folder.join(&name)).transpose());
        Ok(found.transpose()?.filter(|record| record.job.has_id_of(job)))
    }

    /// Lists the jobs that have a record, each once, with their ids spelled as in a file name. Anybody may list them.
    pub fn jobs(&self) -> Result<Vec<Job>, ReadError> {
        let mut names = Vec::new();
        for folder in self.folders() {
            names.extend(files::names_if_any(folder)?);
        }
        names.sort_unstable();
        names.dedup();
        Ok(names.iter().filter_map(|name| Job::of_name_prefix(name.strip_suffix(SUFFIX)?)).collect())
    }

    /// Reads the records in the run folder, and deletes those that are damaged and any half-written file.
    pub fn take_up_running(&self) -> Vec<JobRecord> {
        stored::remove_drafts(&self.running);
        let names = files::read_names(&self.running).unwrap_or_default();
        let load = |path: PathBuf| {
            let discard = |error: &ReadError| {
                log::warn!(
                    "a running job's usage record is discarded, so its earlier figures are lost: {error}"
                );
                let _ = fs::remove_file(&path);
            };
            FORMAT.load(&path).inspect_err(discard).ok().flatten()
        };
        names
            .iter()
            .filter(|name| name.ends_with(SUFFIX))
            .map(|name| self.running.join(name))
            .filter_map(load)
            .collect()
    }

    /// Saves a record in the run folder, where it hides any in the archive.
    pub fn save_running(&self, record: &JobRecord) -> Result<(), WriteError> {
        save_in(&self.running, record).map(drop)
    }

    /// Deletes a job's record from the run folder, if it has one there.
    pub fn remove_running(&self, job: &Job) {
        let _ = fs::remove_file(self.running.join(file_name(job)));
    }

    /// Measures the archive, and returns the means to add to it. Only one process may do that at a time.
    pub fn open_archive(&self) -> Archive {
        stored::remove_drafts(&self.newer);
        let files = fs::read_dir(&self.newer).into_iter().flatten().flatten();
        let newer_bytes = files.filter_map(|file| Some(space_for(file.metadata().ok()?.len()))).sum();
        Archive { records: self.clone(), newer_bytes, max_folder_bytes: MAX_FOLDER_BYTES }
    }

    /// Returns the folders, beginning with the one whose record of a job is the latest.
    fn folders(&self) -> [&Path; 3] {
        [&self.running, &self.newer, &self.older]
    }
}

/// Adds records to the archive, and keeps that within its size.
pub struct Archive {
    records: Records,
    /// How much of the disk the newer folder takes.
    newer_bytes: u64,
    max_folder_bytes: u64,
}

impl Archive {
    /// Saves a record on disk, in place of any that its job had there. If the newer folder is full, the oldest records
    /// are deleted first.
    pub fn save(&mut self, record: &JobRecord) -> Result<(), WriteError> {
        let Records { newer, older, .. } = &self.records;
        if self.newer_bytes >= self.max_folder_bytes {
            let _ = fs::remove_dir_all(older);
            match fs::rename(newer, older) {
                Err(cause) if cause.kind() != ErrorKind::NotFound => {
                    return Err(WriteError { path: older.clone(), cause });
                }
                _ => self.newer_bytes = 0,
            }
        }
        let replaced =
            fs::metadata(newer.join(file_name(&record.job))).map_or(0, |file| space_for(file.len()));
        let added = space_for(save_in(newer, record)?);
        self.newer_bytes = (self.newer_bytes + added).saturating_sub(replaced);
        Ok(())
    }
}

/// Saves a record in `folder` for root and the job's owner, and returns its size.
fn save_in(folder: &Path, record: &JobRecord) -> Result<u64, WriteError> {
    FORMAT.save_for(Readers::WriterAnd(record.owner), &folder.join(file_name(&record.job)), record)
}

/// Returns the name of the file that all runs of a job share.
fn file_name(job: &Job) -> String {
    format!("{}{SUFFIX}", job.name_prefix())
}

/// Returns how much of a disk a file of this size takes.
fn space_for(bytes: u64) -> u64 {
    bytes.max(1).next_multiple_of(BLOCK_BYTES)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample() -> JobRecord {
        FORMAT.decode(include_bytes!("../../../../tests/formats/usage-1.json")).unwrap()
    }

    #[test]
    fn the_first_format_opens_whole() {
        let record = sample();
        assert_eq!((record.job.to_string(), record.owner), ("slurm:12".to_owned(), Some(1000)));
        let summary = record.summary();
        assert_eq!((summary.mean_busy_percent(), summary.idle_seconds), (Some(50.0), 1.0));
        assert_eq!((summary.peak_memory_bytes, summary.joules()), (Some(1 << 30), Some(600.0)));
        let loads: Vec<_> =
            record.units[0].chart.columns().iter().map(|column| column.busy_percent()).collect();
        assert_eq!(loads, [Some(100.0), Some(50.0), Some(0.0)]);
    }

    #[test]
    fn the_archive_stays_within_its_size_across_restarts_and_keeps_the_latest_jobs() {
        let folder = tempfile::tempdir().unwrap();
        let records =
            Records::of(&StateFolders { run: folder.path().join("run"), lasting: folder.path().into() });
        let job = |id: u32| Job { id: id.to_string(), ..sample().job };
        for restart in 0..15 {
            let mut archive = Archive { max_folder_bytes: 10 * BLOCK_BYTES, ..records.open_archive() };
            for id in 7 * restart..7 * (restart + 1) {
                archive.save(&JobRecord { job: job(id), ..sample() }).unwrap();
            }
        }
        let mut kept: Vec<u32> = records.jobs().unwrap().iter().map(|job| job.id.parse().unwrap()).collect();
        kept.sort_unstable();
        assert_eq!(kept, Vec::from_iter(90..105));
        assert_eq!(records.find(&job(90)).unwrap().unwrap().job, job(90));
        assert!(records.find(&job(89)).unwrap().is_none());
    }
}
