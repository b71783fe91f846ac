//! Tells whether a job in the ledger is running, has ended or is unknown, and where its processes are.

use kernel::fence::Cgroup;
use kernel::files::ReadError;
use kernel::process::Process;

use crate::Engine;
use crate::ledger::{Entry, Job, JobCgroup, Marker};

/// What is known of a job from its scheduler. Processes are killed only for [`Self::Ended`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum JobState {
    /// The scheduler still counts it as running, so it may start another task even if it has no process now.
    Running,
    /// The scheduler has positively said that it is over.
    Ended,
    /// The scheduler has not said, or what it said proves neither. The job lasts as long as its processes do.
    Unknown,
}

impl Engine {
    /// Returns what a job's marker shows, without asking the scheduler. Only a job file that is gone from a folder
    /// which still exists shows `Ended`. A job whose first process is gone, or that has no marker, is `Unknown`.
    pub fn state_of(&self, job: &Job) -> JobState {
        match &job.marker {
            Some(Marker::JobFile(file)) => match file.try_exists() {
                Ok(true) => JobState::Running,
                // Without the folder, as when it is not mounted, the absence of the file proves nothing.
                Ok(false) if file.parent().is_some_and(|folder| folder.is_dir()) => JobState::Ended,
                _ => JobState::Unknown,
            },
            Some(Marker::FirstProcess { pid, started })
                if self.kernel.process(*pid).is_some_and(|process| process.started == *started) =>
            {
                JobState::Running
            }
            Some(Marker::UntilReleased) => JobState::Running,
            _ => JobState::Unknown,
        }
    }

    /// Whether no other job may have this job's units: it [is live](Self::is_live), or lasts until it is released.
    pub fn is_holding(&self, entry: &Entry) -> bool {
        entry.job.lasts_until_released() || self.is_live(entry)
    }

    /// Whether the job may still have a process, and so still holds its units: one of its cgroups has a process or
    /// cannot be read, or it is live outside them, as through a leader. This is not [`JobState::Running`], and a job
    /// that is only starting is not live.
    pub fn is_live(&self, entry: &Entry) -> bool {
        self.cgroups_of(entry).any(|own| self.kernel.is_populated(&own.cgroup))
            || self.is_live_outside_its_cgroups(entry)
    }

    /// Whether one of the job's leaders is alive, in whichever cgroup. An unfenced job with no recorded cgroup or
    /// leader counts as alive if it has a marker that does not show its end.
    pub(crate) fn is_live_outside_its_cgroups(&self, entry: &Entry) -> bool {
        if entry.may_use_any_unit() && entry.leaders.is_empty() {
            // None of its processes is known, so only its marker can tell.
            return entry.job.marker.is_some() && self.state_of(&entry.job) != JobState::Ended;
        }
        !self.live_leaders(entry).is_empty()
    }

    /// Returns the recorded first processes of the job's tasks, except those that have ended or have begun to.
    pub(crate) fn live_leaders(&self, entry: &Entry) -> Vec<Process> {
        entry.leaders.iter().filter_map(|&leader| self.kernel.find(leader)).collect()
    }

    /// Returns the job's cgroups that still exist. A later cgroup at the same path is not among them.
    pub fn cgroups_of<'a>(&'a self, entry: &'a Entry) -> impl Iterator<Item = &'a JobCgroup> {
        entry.cgroups.iter().filter(|own| self.still_exists(own))
    }

    /// Whether the cgroup at this path is still the one that was recorded.
    pub(crate) fn still_exists(&self, recorded: &JobCgroup) -> bool {
        recorded.inode.is_some() && self.kernel.inode(&recorded.cgroup) == recorded.inode
    }

    /// Whether `cgroup` is, or lies below, one of the job's cgroups that still exist.
    pub fn encloses(&self, entry: &Entry, cgroup: &Cgroup) -> bool {
        entry.cgroups.iter().any(|own| own.cgroup.contains(cgroup) && self.still_exists(own))
    }

    /// Returns the entry of a run that was admitted earlier, whose later tasks get the same grant. The run need not be
    /// live.
    ///
    /// It is `None` for an unfenced entry, and for a damaged one too. The caller then works the grant out anew, and
    /// admission rebuilds a damaged entry or refuses with the damage.
    pub fn admitted(&self, job: &Job) -> Option<Entry> {
        self.ledger().find(job).ok().flatten().filter(|entry| !entry.is_unfenced)
    }

    /// Returns the entry of the job whose fence encloses `cgroup`, or `None` if it is no job's. It fails if no
    /// readable entry encloses it but a damaged one might.
    pub fn entry_enclosing(&self, cgroup: &Cgroup) -> Result<Option<Entry>, ReadError> {
        let mut entries = self.ledger().entries();
        match entries.readable.iter().position(|entry| self.encloses(entry, cgroup)) {
            Some(found) => Ok(Some(entries.readable.swap_remove(found))),
            None => entries.whole().map(|_| None),
        }
    }
}
