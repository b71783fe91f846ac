//! Cleans up after jobs that are over, and frees their units.

use std::time::Duration;

use super::{Entry, Job, LedgerError, Lock, recovery};
use crate::os::budget;
use crate::os::process::Process;

/// A process that held much GPU memory takes seconds to end.
const KILL_TIMEOUT: Duration = Duration::from_secs(5);

/// Kills what a job that is over has left running, if that could open a GPU. A job that we never fenced is
/// left alone, since we cannot tell which processes are its own.
pub(super) fn evict(entry: &Entry) {
    if entry.units().next().is_none() || entry.is_unfenced || !entry.is_live() {
        return;
    }
    log::info!("killing the processes that {} left behind", entry.job);
    let leaders = entry.live_leaders();
    if !leaders.is_empty() {
        // They may be outside the job's cgroups, if its fence has been lifted.
        Process::families(&leaders).iter().filter_map(Process::pin).for_each(|member| member.kill());
    }
    budget::within(KILL_TIMEOUT, || entry.cgroups().for_each(|cgroup| _ = cgroup.kill_all(KILL_TIMEOUT)));
}

/// Ends the runs of a job up to `last_run`, and says whether their units are free.
pub fn dismiss(job: &Job, last_run: u64) -> Result<bool, LedgerError> {
    let mut runs = super::runs_of(job).filter(|entry| entry.job.run <= last_run);
    runs.try_fold(true, |are_free, entry| Ok(dismiss_run(&entry)? && are_free))
}

/// Ends one run of a job, and says whether its units are free. What cannot be killed keeps them.
pub fn dismiss_run(entry: &Entry) -> Result<bool, LedgerError> {
    evict(entry);
    if forget_if_vacant(&entry.job)? || entry.gpus.is_empty() {
        return Ok(true);
    }
    super::amend(&entry.job, |entry| entry.taken_back = entry.unit_names().collect()).map(|()| false)
}

/// Forgets a job that has no process left, and says whether it did.
pub fn forget_if_vacant(job: &Job) -> Result<bool, LedgerError> {
    let lock = Lock::take()?;
    let is_vacant = super::find(job)?.is_none_or(|entry| entry.vacate());
    if is_vacant {
        super::forget(job);
        lock.remove_starting_file(job);
    }
    Ok(is_vacant)
}

/// Cleans up after the jobs whose end we missed. One that its scheduler still knows may start another task.
pub fn sweep() -> Result<(), LedgerError> {
    recovery::remove_litter();
    for entry in super::entries().flatten() {
        if entry.job.is_forgotten() {
            dismiss_run(&entry)?;
        } else if (entry.job.witness.is_none() || entry.job.has_lost_its_witness()) && !entry.is_live() {
            forget_if_vacant(&entry.job)?;
        }
    }
    Ok(())
}
