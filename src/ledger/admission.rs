//! Lets a process into a job's fence if no other live job has the job's units, and cleans up after jobs.

use std::time::Duration;

use super::{Entry, Job, Lock, Scheduler, Seat};
use crate::fence::verify::{self, DeviceFiles};
use crate::fence::{self, Cgroup, FenceError, Hierarchy, denial};
use crate::grant::Grant;
use crate::stored::WriteError;
use crate::tree::ReadError;

const CGROUP_PREFIX: &str = "gpufence-";
/// A process that held much GPU memory takes seconds to end.
const KILL_PATIENCE: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
pub enum AdmissionError {
    #[error("{unit} is still held by {holder}")]
    Held { unit: String, holder: Job },
    #[error(transparent)]
    Fence(#[from] FenceError),
    #[error(transparent)]
    Unreadable(#[from] ReadError),
    #[error(transparent)]
    Unwritable(#[from] WriteError),
}

/// Which cgroup gets the fence.
pub enum Place {
    /// One of our own below this one, so that whatever restricts or counts this one still does.
    Below(Cgroup),
    /// The one that the scheduler has made for this job alone.
    /// The job's process may be in a child of it.
    Existing { cgroup: Cgroup, process_in: Cgroup },
}

/// Records the grant, applies and checks the fence, and has `enter` move the job's process in.
pub fn admit(
    job: &Job,
    grant: &Grant,
    place: Place,
    files: &DeviceFiles,
    enter: impl FnOnce(&Cgroup) -> Result<(), FenceError>,
) -> Result<(), AdmissionError> {
    let (cgroup, process_in, is_ours) = match place {
        Place::Below(home) => {
            let own = home.child(&format!("{CGROUP_PREFIX}{}", job.file_name()));
            (own.clone(), own, true)
        }
        Place::Existing { cgroup, process_in } => (cgroup, process_in, false),
    };
    let _lock = Lock::take()?;
    require_free(job, grant, &cgroup)?;

    let mut entry = super::find(job)?.unwrap_or_else(|| Entry::new(job.clone(), grant, Vec::new()));
    let fence_and_enter = || {
        if !entry.cgroups().any(|fenced| *fenced == cgroup) {
            if is_ours {
                cgroup.create()?;
            }
            // Recorded first, since this fence can open units to a process that is there already. If we die
            // before it is whole, the next try fails its check.
            entry.add_seat(Seat::new(cgroup.clone(), is_ours));
            super::record(&entry)?;
            fence::apply(&cgroup, &grant.rules())?;
        }
        verify::require_no_breach(grant, &files.observe_inside(&process_in, grant)?)?;
        Ok(enter(&process_in)?)
    };
    let admitted = fence_and_enter();
    if admitted.is_err() && is_ours {
        cgroup.remove();
    }
    admitted
}

/// Whether `admit` made this cgroup.
pub fn is_a_jobs(cgroup: &Cgroup) -> bool {
    cgroup.name().starts_with(CGROUP_PREFIX) && !denial::is_denied(cgroup)
}

/// Changes cgroups while no other process of ours does.
pub fn exclusively(change: impl FnOnce() -> Result<(), FenceError>) -> Result<(), AdmissionError> {
    let _lock = Lock::take()?;
    Ok(change()?)
}

/// Puts a scheduler's daemon under the [`denial`], and tries whether a job could be admitted beside it.
pub fn prepare_host(daemon: u32, nothing: &Grant) -> Result<(), AdmissionError> {
    let hierarchy = Hierarchy::find()?;
    exclusively(|| denial::impose(&hierarchy, daemon, nothing))?;
    let trial = Job {
        scheduler: Scheduler::Run,
        id: "trial".to_owned(),
        run: std::process::id().into(),
        witness: None,
    };
    let outcome = admit(
        &trial,
        nothing,
        Place::Below(denial::outside(hierarchy.cgroup_of(daemon)?)),
        &DeviceFiles::find()?,
        |_| Ok(()),
    );
    sweep()?;
    outcome
}

fn require_free(job: &Job, grant: &Grant, cgroup: &Cgroup) -> Result<(), AdmissionError> {
    if grant.units().is_empty() {
        return Ok(());
    }
    let mut others = super::entries().collect::<Result<Vec<_>, _>>()?;
    others.retain(|other| other.job.file_name() != job.file_name());
    for &unit in grant.units() {
        let holders: Vec<_> = others.iter().filter(|other| other.overlap(unit).is_some()).collect();
        // A fence inside a job's fence takes nothing from anyone else.
        if holders.iter().any(|holder| holder.encloses(cgroup)) {
            continue;
        }
        for holder in holders {
            if holder.job.is_forgotten() {
                evict(holder);
            }
            if !holder.vacate() {
                return Err(AdmissionError::Held {
                    unit: unit.unit.name.clone(),
                    holder: holder.job.clone(),
                });
            }
        }
    }
    Ok(())
}

/// For a job that is over. What it leaves running is killed only if it could open a GPU.
fn evict(entry: &Entry) {
    if entry.units().next().is_some() && entry.is_live() {
        log::info!("killing the processes that {} left behind", entry.job);
        entry.cgroups().for_each(|cgroup| _ = cgroup.kill_all(KILL_PATIENCE));
    }
}

/// Ends the runs of a job up to `last_run`, and says whether their units are free.
pub fn dismiss(job: &Job, last_run: u64) -> Result<bool, AdmissionError> {
    let mut runs =
        super::entries().flatten().filter(|entry| entry.job.has_id_of(job) && entry.job.run <= last_run);
    runs.try_fold(true, |are_free, entry| Ok(dismiss_run(&entry)? && are_free))
}

/// Says whether its units are free. What cannot be killed keeps them.
pub fn dismiss_run(entry: &Entry) -> Result<bool, AdmissionError> {
    evict(entry);
    if forget_if_vacant(&entry.job)? || entry.gpus.is_empty() {
        return Ok(true);
    }
    amend(&entry.job, |entry| entry.taken_back = entry.unit_names().collect()).map(|()| false)
}

fn forget_if_vacant(job: &Job) -> Result<bool, AdmissionError> {
    let _lock = Lock::take()?;
    let is_vacant = super::find(job)?.is_none_or(|entry| entry.vacate());
    if is_vacant {
        super::forget(job);
    }
    Ok(is_vacant)
}

/// Changes a job's entry, if it has one.
pub fn amend(job: &Job, change: impl FnOnce(&mut Entry)) -> Result<(), AdmissionError> {
    let _lock = Lock::take()?;
    let Some(mut entry) = super::find(job)? else { return Ok(()) };
    change(&mut entry);
    Ok(super::record(&entry)?)
}

/// Cleans up after the jobs whose end we missed. One that its scheduler still knows may start another task.
pub fn sweep() -> Result<(), AdmissionError> {
    for entry in super::entries().flatten() {
        if entry.job.is_forgotten() {
            dismiss_run(&entry)?;
        } else if (entry.job.witness.is_none() || entry.job.has_lost_its_witness()) && !entry.is_live() {
            forget_if_vacant(&entry.job)?;
        }
    }
    Ok(())
}
