//! Lets a process into a job's fence if no other live job has the job's units, and cleans up after jobs.

use std::time::Duration;

use super::{Entry, Job, LedgerError, Lock, Scheduler, Seat, recovery};
use crate::discover;
use crate::fence::verify::{self, DeviceFiles};
use crate::fence::{self, Cgroup, FenceError, Hierarchy, denial};
use crate::grant::Grant;
use crate::inventory::Inventory;
use crate::os::process::Process;
use crate::os::tree::Tree;

/// A process that held much GPU memory takes seconds to end.
const KILL_PATIENCE: Duration = Duration::from_secs(5);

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
    node: &Inventory,
    job: &Job,
    grant: &Grant,
    place: Place,
    files: &DeviceFiles,
    enter: impl FnOnce(&Cgroup) -> Result<(), FenceError>,
) -> Result<(), LedgerError> {
    let (home, cgroup, process_in, is_ours) = match place {
        Place::Below(home) => {
            let own = home.child(&job.cgroup_name());
            (home, own.clone(), own, true)
        }
        Place::Existing { cgroup, process_in } => (cgroup.clone(), cgroup, process_in, false),
    };
    let lock = Lock::take()?;
    if !grant.units().is_empty() || super::find(job).is_err() {
        require_free(job, grant, &cgroup, recovery::whole_ledger(&lock, &home, node, files)?)?;
    }
    let mut entry = match super::find(job)? {
        Some(entry) => Entry { job: job.clone(), ..entry },
        None => match grant.gpus().find(|gpu| discover::is_lost(&Tree::live(), gpu)) {
            Some(lost) => return Err(LedgerError::Lost(lost.name.clone())),
            None => Entry::new(job.clone(), grant, Vec::new()),
        },
    };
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
    Job::of_cgroup(cgroup).is_some()
}

/// Looks at or changes cgroups while no other process of ours does.
pub fn exclusively<T>(act: impl FnOnce() -> Result<T, FenceError>) -> Result<T, LedgerError> {
    // Where the lock cannot be made, no other process gets it either, and GPUs must be closed all the same.
    let _lock = match Lock::take() {
        Err(error) if error.is_timeout() => return Err(error.into()),
        lock => lock.ok(),
    };
    Ok(act()?)
}

/// Puts a scheduler's daemon under the [`denial`], cleans up, and tries whether a job could be admitted beside it.
pub fn prepare_host(daemon: &Process, node: &Inventory) -> Result<(), LedgerError> {
    let hierarchy = Hierarchy::find()?;
    exclusively(|| denial::impose(&hierarchy, daemon, &Grant::new(node, [])))?;
    let home = denial::outside(hierarchy.cgroup_of(daemon.pid)?);
    recover(&home, node);
    sweep()?;
    try_out(home, node)
}

/// What stays damaged is reported by each grant that it stops.
pub fn recover(home: &Cgroup, node: &Inventory) {
    let rebuild = || recovery::whole_ledger(&Lock::take()?, home, node, &DeviceFiles::find()?);
    let _ = rebuild();
}

/// Admits a job that holds nothing and has no process, and forgets it again.
pub fn try_out(home: Cgroup, node: &Inventory) -> Result<(), LedgerError> {
    let run = rustix::thread::gettid().as_raw_nonzero().get().unsigned_abs().into();
    let trial = Job { scheduler: Scheduler::Run, id: "trial".to_owned(), run, witness: None };
    let outcome =
        admit(node, &trial, &Grant::new(node, []), Place::Below(home), &DeviceFiles::find()?, |_| Ok(()));
    outcome.and(forget_if_vacant(&trial).map(drop))
}

fn require_free(
    job: &Job,
    grant: &Grant,
    cgroup: &Cgroup,
    mut others: Vec<Entry>,
) -> Result<(), LedgerError> {
    let own = job.file_name();
    others.retain(|other| other.job.file_name() != own);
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
                return Err(LedgerError::Held { unit: unit.unit.name.clone(), holder: holder.job.clone() });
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
pub fn dismiss(job: &Job, last_run: u64) -> Result<bool, LedgerError> {
    let mut runs =
        super::entries().flatten().filter(|entry| entry.job.has_id_of(job) && entry.job.run <= last_run);
    runs.try_fold(true, |are_free, entry| Ok(dismiss_run(&entry)? && are_free))
}

/// Says whether its units are free. What cannot be killed keeps them.
pub fn dismiss_run(entry: &Entry) -> Result<bool, LedgerError> {
    evict(entry);
    if forget_if_vacant(&entry.job)? || entry.gpus.is_empty() {
        return Ok(true);
    }
    amend(&entry.job, |entry| entry.taken_back = entry.unit_names().collect()).map(|()| false)
}

/// Says whether the job had no process left.
pub fn forget_if_vacant(job: &Job) -> Result<bool, LedgerError> {
    let _lock = Lock::take()?;
    let is_vacant = super::find(job)?.is_none_or(|entry| entry.vacate());
    if is_vacant {
        super::forget(job);
    }
    Ok(is_vacant)
}

/// Changes a job's entry, if it has one.
pub fn amend(job: &Job, change: impl FnOnce(&mut Entry)) -> Result<(), LedgerError> {
    let _lock = Lock::take()?;
    let Some(mut entry) = super::find(job)? else { return Ok(()) };
    change(&mut entry);
    Ok(super::record(&entry)?)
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
