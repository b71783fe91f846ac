//! From what a job reserved to its fence.

use std::error::Error;
use std::sync::Mutex;

use super::bjobs::{Bjobs, Record};
use super::protocol::JobId;
use super::requirement::{self, Reservation};
use super::{daemons, resources};
use crate::fence::{Hierarchy, denial};
use crate::ffi;
use crate::grant::{Grant, choose};
use crate::inventory::{Inventory, UnitRef};
use crate::ledger::admission::{self, Place};
use crate::ledger::{self, Entry, Job, Scheduler};
use crate::process::Process;

pub type Outcome<T> = Result<T, Box<dyn Error>>;

const STARTED_STATES: [&str; 4] = ["RUN", "USUSP", "SSUSP", "UNKWN"];

/// Two jobs must not choose from the same free units.
static CHOOSING: Mutex<()> = Mutex::new(());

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
        // LSF is done with a job when this process ends.
        let witness = Some(format!("/proc/{}", self.starter.pid).into());
        let job =
            Job { scheduler: Scheduler::Lsf, id: self.id.to_string(), run: self.starter.started, witness };
        let current = hierarchy.cgroup_of(self.starter.pid)?;
        if ledger::find(&job)?.is_some_and(|entry| entry.job == job && entry.encloses(&current)) {
            return Ok(());
        }
        let of_lsf = daemons::job_cgroup(hierarchy, &current);
        let is_proven = of_lsf.as_ref().map(|(id, _)| *id == self.id);
        if is_proven == Some(false)
            || admission::is_a_jobs(&current)
            || admission::is_a_jobs(&hierarchy.cgroup_of(self.caller.pid)?)
        {
            return Err("the caller belongs to another job".into());
        }
        let _expected = of_lsf.is_none().then(|| hierarchy.expect_a_move());
        let record = bjobs.job(self.id)?.ok_or("LSF does not know it")?;
        self.require_own(&record, is_proven.is_some())?;
        let (reservation, refusal) = match reserved(&record) {
            Ok(reservation) => (reservation, None),
            Err(refusal) => (Reservation::new(), Some(refusal)),
        };
        let place = match of_lsf {
            Some((_, cgroup)) => Place::Existing { cgroup, process_in: current.clone() },
            None => Place::Below(denial::outside(current.clone())),
        };

        let mut choosing = ffi::lock(&CHOOSING);
        let mut units = free_units(&job, inventory, &reservation);
        if units.is_err() {
            drop(choosing);
            ledger::entries().flatten().for_each(|holder| audit(&holder, bjobs));
            choosing = ffi::lock(&CHOOSING);
            units = free_units(&job, inventory, &reservation);
        }
        let grant = Grant::new(inventory, units?);
        admission::admit(&job, &grant, place, |cgroup| {
            if *cgroup == current { Ok(()) } else { cgroup.take_in(self.starter.pid) }
        })?;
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
        if record.stat != "RUN" || !record.hosts().contains(&this_host()) {
            return Err(format!("LSF does not have it running on {}", this_host()).into());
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
    if !reservation.is_empty() && record.hosts().len() > 1 {
        return Err("a job that spans hosts cannot reserve GPUs; add span[hosts=1]".to_owned());
    }
    Ok(reservation)
}

fn this_host() -> String {
    rustix::system::uname()
        .nodename()
        .to_string_lossy()
        .split('.')
        .next()
        .unwrap_or_default()
        .to_ascii_lowercase()
}

fn free_units<'a>(
    job: &Job,
    inventory: &'a Inventory,
    reservation: &Reservation,
) -> Outcome<Vec<UnitRef<'a>>> {
    let mut chosen = Vec::new();
    if reservation.is_empty() {
        return Ok(chosen);
    }
    // Admission kills what a finished job has left on the chosen units.
    let mut holders = ledger::entries().collect::<Result<Vec<_>, _>>()?;
    holders.retain(|holder| match holder.job.scheduler {
        Scheduler::Lsf if holder.taken_back.is_empty() => {
            !holder.gpus.is_empty() && !holder.job.is_forgotten()
        }
        _ => holder.is_live(),
    });
    if holders.iter().any(|holder| holder.job.has_id_of(job) && !holder.job.is_forgotten()) {
        return Err("it has its units already".into());
    }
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
        let is_running = |record: &Record| {
            STARTED_STATES.contains(&record.stat.as_str()) && record.hosts().contains(&this_host())
        };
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
