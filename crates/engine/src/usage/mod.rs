//! The records of how jobs have used their GPUs.
//!
//! Only `gpufence monitor` samples GPUs and writes records. Everybody else reads them, so no job depends on the monitor.

mod chart;
mod latest;
mod record;
mod store;
mod summary;

use std::fs::File;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use kernel::lock::FileLock;

use crate::Engine;
use crate::ledger::Job;
pub use chart::{Chart, Column};
pub use latest::{Latest, LatestUnit};
pub use record::{JobRecord, Measured, UnitRecord};
pub use store::{Archive, Records};
pub use summary::Summary;

/// The name of the file, in [`Engine::monitor_folder`], whose creation asks the monitor for a sample.
pub const SAMPLE_REQUEST: &str = "sample-now";
/// For how many intervals after its last sample a record counts as recent.
const FRESH_INTERVALS: f64 = 1.5;
/// How often a record is read while the monitor's answer is waited for.
const POLL_INTERVAL: Duration = Duration::from_millis(2);

/// Returns a time as a record has it: in seconds since 1970.
pub fn unix_seconds(time: SystemTime) -> f64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}

impl Engine {
    /// Returns the folder for what the monitor keeps until a reboot, apart from the records.
    pub fn monitor_folder(&self) -> PathBuf {
        self.folders.run.join("monitor")
    }

    /// Returns the file that the monitor keeps locked while it runs.
    pub fn monitor_lock_path(&self) -> PathBuf {
        self.monitor_folder().join("lock")
    }

    /// Returns the records of this node's jobs.
    pub fn usage_records(&self) -> Records {
        Records::of(&self.folders)
    }

    /// Returns the record of the latest run on this node of the job that has `job`'s scheduler and id, whether it is
    /// running or has ended. It is `None` if there is none, if this process may not read it, or if
    /// `job` has a marker and the record is of another run.
    ///
    /// For a job that is still running, root first asks the monitor for a sample, and waits for it up to `timeout` or
    /// the engine's deadline. That usually takes a few milliseconds. Other users cannot ask, and get the record
    /// as of the last sample, if that is recent.
    ///
    /// If no sample comes, the time since the last one is added as held but not measured. If the ledger no longer has
    /// the job, the record is marked as having ended at an unknown time instead.
    pub fn job_usage(&self, job: &Job, timeout: Duration) -> Option<JobRecord> {
        let asked = unix_seconds(SystemTime::now());
        let read = || self.usage_records().find(job).ok().flatten().filter(|record| record.may_include(job));
        let is_current = |record: &JobRecord| record.has_ended || record.updated >= asked;
        let mut record = read()?;
        let is_fresh = asked - record.updated <= FRESH_INTERVALS * record.interval_seconds as f64;
        if is_fresh && !kernel::users::is_root() {
            return Some(record);
        }
        let deadline = self.clock.since_boot() + self.time_for(timeout);
        if !is_current(&record) && !timeout.is_zero() && self.ask_for_a_sample() {
            while !is_current(&record) && self.clock.since_boot() < deadline {
                self.clock.sleep(POLL_INTERVAL);
                record = read().unwrap_or(record);
            }
        }
        if !is_current(&record) {
            self.extend_unmeasured(&mut record, asked);
        }
        Some(record)
    }

    /// Asks the monitor to bring all records up to date, and returns whether it is running and could be asked.
    fn ask_for_a_sample(&self) -> bool {
        FileLock::is_taken(&self.monitor_lock_path())
            && File::create(self.monitor_folder().join(SAMPLE_REQUEST)).is_ok()
    }

    /// Lets `record` reach up to `now` with no measurement, for the units that the ledger still has for its job. If it
    /// has none, the record is marked as having ended at an unknown time.
    fn extend_unmeasured(&self, record: &mut JobRecord, now: f64) {
        let mut entries = self.ledger().runs_of(&record.job).readable;
        entries.retain(|entry| record.may_include(&entry.job));
        if entries.is_empty() {
            (record.has_ended, record.is_end_unknown) = (true, true);
            return;
        }
        let held: Vec<_> = entries.iter().flat_map(|entry| entry.unit_names()).collect();
        for unit in record.units.iter_mut().filter(|unit| held.contains(&unit.name)) {
            unit.held_seconds += now - record.updated;
        }
        record.updated = now;
    }
}
