//! Lets a process into a job's fence if no other live job has the job's units, and cleans up after jobs.

use std::time::Duration;

use super::{Entry, Job, Lock, Scheduler, Seat};
use crate::fence::verify::{self, DeviceFiles};
use crate::fence::{self, Cgroup, FenceError, Hierarchy, denial};
use crate::grant::Grant;
use crate::stored::WriteError;
use crate::tree::ReadError;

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
    Existing(Cgroup),
}

/// Records the grant, applies and checks the fence, and has `enter` move the job's process in.
pub fn admit<T>(
    job: &Job,
    grant: &Grant,
    place: Place,
    enter: impl FnOnce(&Cgroup) -> Result<T, FenceError>,
) -> Result<T, AdmissionError> {
    let (cgroup, is_ours) = match place {
        Place::Below(home) => (home.child(&format!("gpufence-{}", job.file_name())), true),
        Place::Existing(cgroup) => (cgroup, false),
    };
    let files = DeviceFiles::find()?;
    let _lock = Lock::take()?;
    require_free(job, grant, &cgroup)?;

    let mut entry = super::find(job)?.unwrap_or_else(|| Entry::new(job.clone(), grant, Vec::new()));
    let fence_and_enter = || {
        if !entry.cgroups().any(|fenced| *fenced == cgroup) {
            if is_ours {
                cgroup.create()?;
            }
            fence::apply(&cgroup, &grant.rules())?;
            entry.add_seat(Seat::new(cgroup.clone(), is_ours));
            super::record(&entry)?;
        }
        verify::require_no_breach(grant, &files.observe_inside(&cgroup, grant)?)?;
        Ok(enter(&cgroup)?)
    };
    let admitted = fence_and_enter();
    if admitted.is_err() && is_ours {
        cgroup.remove();
    }
    admitted
}

/// Puts a scheduler's daemon under the [`denial`], and tries whether a job could be admitted beside it.
pub fn prepare_host(daemon: u32, nothing: &Grant) -> Result<(), AdmissionError> {
    let hierarchy = Hierarchy::find()?;
    {
        let _lock = Lock::take()?;
        denial::impose(&hierarchy, daemon, nothing)?;
    }
    let trial = Job {
        scheduler: Scheduler::Run,
        id: "trial".to_owned(),
        run: std::process::id().into(),
        witness: None,
    };
    let outcome =
        admit(&trial, nothing, Place::Below(denial::outside(hierarchy.cgroup_of(daemon)?)), |_| Ok(()));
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
            let is_superseded =
                job.witness.is_some() && holder.job.has_id_of(job) && holder.job.run < job.run;
            if is_superseded || holder.job.is_forgotten() {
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

/// Ends every run of a job, and says whether its units are free.
pub fn dismiss(job: &Job) -> Result<bool, AdmissionError> {
    let mut are_free = true;
    for mut entry in super::entries().flatten().filter(|entry| entry.job.has_id_of(job)) {
        evict(&entry);
        let _lock = Lock::take()?;
        if entry.vacate() {
            super::forget(&entry.job);
        } else if entry.units().next().is_some() {
            entry.taken_back = entry.units().map(|held| held.unit.name.clone()).collect();
            super::record(&entry)?;
            are_free = false;
        }
    }
    Ok(are_free)
}

/// Notes that the scheduler has left a running job only the units named in `kept`.
pub fn shrink(job: &Job, kept: &[String]) -> Result<(), AdmissionError> {
    let _lock = Lock::take()?;
    let Some(mut entry) = super::find(job)? else { return Ok(()) };
    entry.taken_back =
        entry.units().map(|held| held.unit.name.clone()).filter(|name| !kept.contains(name)).collect();
    Ok(super::record(&entry)?)
}

/// Cleans up after the jobs whose end we missed.
pub fn sweep() -> Result<(), AdmissionError> {
    // A job that its scheduler still knows may start another task.
    let may_be_over = |entry: &Entry| entry.job.witness.is_none() || entry.job.is_forgotten();
    for entry in super::entries().flatten().filter(may_be_over) {
        if entry.job.is_forgotten() {
            evict(&entry);
        }
        if !entry.is_live() {
            let _lock = Lock::take()?;
            // Read again, since it may have got another cgroup meanwhile.
            if super::find(&entry.job)?.is_some_and(|entry| entry.vacate()) {
                super::forget(&entry.job);
            }
        }
    }
    Ok(())
}
