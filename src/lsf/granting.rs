//! From what a job reserved to its fence.

use std::error::Error;
use std::sync::Mutex;

use super::bjobs::{Bjobs, Record};
use super::protocol::JobId;
use super::requirement::{self, Reservation};
use super::{daemons, resources};
use crate::fence::verify::DeviceFiles;
use crate::fence::{Hierarchy, denial};
use crate::ffi;
use crate::grant::{Grant, choose};
use crate::inventory::{Inventory, UnitRef};
use crate::ledger::admission::{self, Place};
use crate::ledger::{self, Entry, Job, Scheduler};
use crate::process::Process;
use crate::tree::ReadError;

pub type Outcome<T> = Result<T, Box<dyn Error>>;

const STARTED_STATES: [&str; 4] = ["RUN", "USUSP", "SSUSP", "UNKWN"];

/// Two jobs must not choose from the same free units. It counts the grants, so that a job can tell
/// whether what it read during its query is still true.
static CHOOSING: Mutex<u64> = Mutex::new(0);

pub struct Caller {
    pub pid: u32,
    pub user: u32,
}

/// All but `id` comes from the kernel. The caller may have named any job.
pub struct Claim<'a> {
    pub id: JobId,
    pub starter: &'a Process,
    pub caller: &'a Caller,
}

impl Claim<'_> {
    /// An error sends the job back to pending. A job that can never be granted gets a fence with no unit,
    /// and a refusal for its starter to show.
    pub fn settle(&self, hierarchy: &Hierarchy, inventory: &Inventory, bjobs: &Bjobs) -> Outcome<()> {
        let witness = Some(format!("/proc/{}", self.starter.pid).into());
        let job =
            Job { scheduler: Scheduler::Lsf, id: self.id.to_string(), run: self.starter.started, witness };
        let current = hierarchy.cgroup_of(self.starter.pid)?;
        let of_lsf = daemons::job_cgroup(hierarchy, &current);
        let is_proven = of_lsf.as_ref().map(|(id, _)| *id == self.id);
        let _expected =
            (of_lsf.is_none() && !admission::is_a_jobs(&current)).then(|| hierarchy.expect_a_move());
        let admit = |grant: &Grant, files: &DeviceFiles| {
            let place = match &of_lsf {
                Some((_, cgroup)) => Place::Existing { cgroup: cgroup.clone(), process_in: current.clone() },
                None if admission::is_a_jobs(&current) => {
                    Place::Existing { cgroup: current.clone(), process_in: current.clone() }
                }
                None => Place::Below(denial::outside(current.clone())),
            };
            admission::admit(&job, grant, place, files, |cgroup| {
                if *cgroup == current { Ok(()) } else { cgroup.take_in(self.starter.pid) }
            })
        };
        // PRE_EXEC asks after eexec. LSF may have moved the job meanwhile, or the first check may have failed.
        if let Some(entry) = ledger::find(&job)?.filter(|entry| entry.job == job && is_proven != Some(false))
        {
            let as_granted = Inventory { gpus: entry.gpus, ..inventory.clone() };
            return Ok(admit(&Grant::new(&as_granted, as_granted.units()), &DeviceFiles::find()?)?);
        }
        if is_proven == Some(false)
            || admission::is_a_jobs(&current)
            || admission::is_a_jobs(&hierarchy.cgroup_of(self.caller.pid)?)
        {
            return Err("the caller belongs to another job".into());
        }

        let grants_before = *ffi::lock(&CHOOSING);
        let (record, files, holders) = std::thread::scope(|scope| {
            let meanwhile = scope.spawn(|| (DeviceFiles::find(), live_holders()));
            let record = bjobs.job(self.id);
            meanwhile.join().map(|(files, holders)| (record, files, holders)).map_err(|_| "internal error")
        })?;
        let (record, files, mut holders) = (record?.ok_or("LSF does not know it")?, files?, holders);
        self.require_own(&record, is_proven.is_some())?;
        let (reservation, refusal) = match reserved(&record) {
            Ok(reservation) => (reservation, None),
            Err(refusal) => (Reservation::new(), Some(refusal)),
        };
        let attempt = |holders: Result<Vec<Entry>, ReadError>| -> Outcome<Grant> {
            let holders = if reservation.is_empty() { Vec::new() } else { holders? };
            end_earlier_runs(&job, &holders)?;
            let grant = Grant::new(inventory, free_units(inventory, &reservation, &holders)?);
            admit(&grant, &files)?;
            Ok(grant)
        };
        let mut choosing = ffi::lock(&CHOOSING);
        if *choosing != grants_before {
            holders = live_holders();
        }
        let grant = match attempt(holders) {
            Ok(grant) => grant,
            Err(_) => {
                drop(choosing);
                ledger::entries().flatten().for_each(|holder| audit(&holder, bjobs));
                choosing = ffi::lock(&CHOOSING);
                attempt(live_holders())?
            }
        };
        *choosing += 1;
        drop(choosing);
        match refusal {
            None => log::info!("job {} holds {grant}", self.id),
            Some(refusal) => {
                log::warn!("job {} is refused: {refusal}", self.id);
                admission::amend(&job, |entry| entry.refusal = Some(refusal))?;
            }
        }
        Ok(())
    }

    fn require_own(&self, record: &Record, is_proven: bool) -> Outcome<()> {
        if record.stat != "RUN" || !record.is_here() {
            return Err(format!(
                "LSF does not have it running on this host, but {} on {}",
                record.stat, record.exec_host
            )
            .into());
        }
        let is_owner =
            || ffi::user_and_group(&record.user).is_some_and(|(owner, _)| owner == self.caller.user);
        if is_proven || self.caller.user == 0 || is_owner() {
            Ok(())
        } else {
            Err("the caller is not its owner".into())
        }
    }
}

pub fn reserved(record: &Record) -> Result<Reservation, String> {
    let reservation = requirement::reservation(&record.effective_resreq)?;
    if !reservation.is_empty() && record.spans_hosts() {
        return Err("a job that spans hosts cannot reserve GPUs; add span[hosts=1]".to_owned());
    }
    Ok(reservation)
}

fn live_holders() -> Result<Vec<Entry>, ReadError> {
    ledger::entries().filter(|entry| entry.as_ref().map_or(true, Entry::is_live)).collect()
}

/// A job is granted once, even one that got no units: `bmod` may have raised its reservation since.
fn end_earlier_runs(job: &Job, holders: &[Entry]) -> Outcome<()> {
    for earlier in holders.iter().filter(|holder| holder.job.has_id_of(job) && holder.job != *job) {
        if !earlier.job.has_lost_its_witness() {
            return Err("it has started already".into());
        }
        admission::dismiss_run(earlier)?;
    }
    Ok(())
}

fn free_units<'a>(
    inventory: &'a Inventory,
    reservation: &Reservation,
    holders: &[Entry],
) -> Outcome<Vec<UnitRef<'a>>> {
    let mut chosen = Vec::new();
    for (resource, &count) in reservation {
        let is_free = |unit: &UnitRef| {
            unit.gpu.is_offered()
                && holders.iter().all(|holder| holder.overlap(*unit).is_none())
                && resources::of_type(&unit.unit.type_name) == *resource
        };
        let free: Vec<_> = inventory.units().filter(is_free).collect();
        if !choose(&free, count, &mut chosen) {
            return Err(format!("it reserved {count} of {resource}, and {} are free here", free.len()).into());
        }
    }
    Ok(chosen)
}

/// Holds an entry against what LSF says now. Units that `bmod` has unreserved stay the job's, since it may
/// have them open, and leave the elim's total.
pub fn audit(holder: &Entry, bjobs: &Bjobs) {
    let is_ours = holder.job.scheduler == Scheduler::Lsf && !holder.gpus.is_empty();
    let Some(id) = holder.job.id.parse().ok().filter(|_| is_ours) else { return };
    let audited = || -> Outcome<()> {
        let record = bjobs.job(id)?;
        let is_running = |record: &Record| STARTED_STATES.contains(&record.stat.as_str()) && record.is_here();
        let Some(record) = record.filter(is_running) else {
            return Ok(admission::dismiss_run(holder).map(drop)?);
        };
        let mut left = reserved(&record).unwrap_or_default();
        let is_unreserved = |held: &UnitRef| {
            let count = left.entry(resources::of_type(&held.unit.type_name)).or_default();
            count.checked_sub(1).map(|rest| *count = rest).is_none()
        };
        let unreserved: Vec<_> =
            holder.units().filter(is_unreserved).map(|held| held.unit.name.clone()).collect();
        if unreserved != holder.taken_back {
            log::warn!("job {id} holds these units beyond its reservation: [{}]", unreserved.join(", "));
            admission::amend(&holder.job, |entry| entry.taken_back = unreserved)?;
        }
        Ok(())
    };
    audited().unwrap_or_else(|error| log::warn!("cannot check job {id}: {error}"));
}
