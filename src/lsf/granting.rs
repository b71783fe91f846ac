//! From what a job reserved to its fence.

use std::sync::Mutex;
use std::time::Instant;

use super::audit::audit;
use super::bjobs::{Bjobs, Location, Record};
use super::protocol::JobId;
use super::requirement::{self, Reservation};
use super::{Outcome, daemons, earlier, resources};
use crate::fence::verify::DeviceFiles;
use crate::fence::{Cgroup, Hierarchy, denial};
use crate::ffi;
use crate::grant::{Grant, choose};
use crate::inventory::{Inventory, UnitRef};
use crate::ledger::admission::{self, Place, Request};
use crate::ledger::{self, Entry, Job, LedgerError, Scheduler, release};
use crate::node::Node;
use crate::os::process::{Pinned, Process};
use crate::os::tree::ReadError;

const OF_ANOTHER_JOB: &str = "the caller belongs to another job";

/// Two jobs must not choose from the same free units. It counts the grants, so that a job can tell
/// whether what it read during its query is still true.
static CHOOSING: Mutex<u64> = Mutex::new(0);

pub struct Caller {
    pub pid: u32,
    pub user: u32,
}

/// A job that asks for its fence. All but its id comes from the kernel; the caller may have named any job.
pub struct Claim<'a> {
    id: JobId,
    job: Job,
    caller: &'a Caller,
    hierarchy: &'a Hierarchy,
    /// The process that is to become the job, and its cgroup.
    starter: &'a Pinned,
    current: Cgroup,
    /// The cgroup that LSF has made for the job, whose name proves the id.
    of_lsf: Option<Cgroup>,
}

impl<'a> Claim<'a> {
    pub fn new(
        id: JobId,
        starter: &'a Pinned,
        caller: &'a Caller,
        hierarchy: &'a Hierarchy,
    ) -> Outcome<Self> {
        let (job, current) = (ledger_job(id, &starter.process), hierarchy.cgroup_of(starter.process.pid)?);
        let of_lsf = match daemons::job_cgroup(hierarchy, &current) {
            Some((named, _)) if named != id => return Err(OF_ANOTHER_JOB.into()),
            found => found.map(|(_, cgroup)| cgroup),
        };
        Ok(Self { id, job, caller, hierarchy, starter, current, of_lsf })
    }

    /// An error sends the job back to pending.
    pub fn settle(&self, node: &Node, bjobs: &Bjobs) -> Outcome<()> {
        // PRE_EXEC asks after eexec. LSF may have moved the job meanwhile, or the first check may have failed.
        if let Some(entry) = ledger::find(&self.job)
            .ok()
            .flatten()
            .filter(|entry| entry.job.file_name() == self.job.file_name())
        {
            let inventory = node.for_running_job()?;
            return self.admit(
                &inventory,
                &Grant::of_all(&entry.as_granted(&inventory)),
                &DeviceFiles::find()?,
            );
        }
        if [&self.current, &self.hierarchy.cgroup_of(self.caller.pid)?].into_iter().any(admission::is_a_jobs)
        {
            return Err(OF_ANOTHER_JOB.into());
        }
        let _expected = self.of_lsf.is_none().then(|| self.hierarchy.expect_a_move());
        self.grant_anew(node, bjobs)
    }

    /// A job that can never be granted gets a fence with no unit, and a refusal for its starter to show.
    fn grant_anew(&self, node: &Node, bjobs: &Bjobs) -> Outcome<()> {
        let grants_before = *ffi::lock(&CHOOSING);
        let (record, query_time, meanwhile) = std::thread::scope(|scope| {
            let meanwhile = scope.spawn(|| (node.for_launch(), DeviceFiles::find(), live_holders()));
            let asked = Instant::now();
            (bjobs.job(self.id), asked.elapsed(), meanwhile.join())
        });
        let (inventory, files, holders) = meanwhile.map_err(|_| "internal error")?;
        let (record, inventory, files) = (record?.ok_or("LSF does not know it")?, &inventory?, files?);
        self.require_own(&record)?;
        earlier::forget(&self.job);
        let (reservation, refusal) = match reserved(&record) {
            Ok(reservation) => (reservation, None),
            Err(refusal) => (Reservation::new(), Some(refusal)),
        };

        let attempt = |read_earlier: Option<Result<_, _>>| -> Outcome<Grant> {
            let mut grants = ffi::lock(&CHOOSING);
            let holders = || read_earlier.filter(|_| *grants == grants_before).unwrap_or_else(live_holders);
            let holders = if reservation.is_empty() { Vec::new() } else { holders()? };
            end_earlier_runs(&self.job, &holders)?;
            let grant = Grant::new(inventory, free_units(inventory, &reservation, &holders)?);
            *grants += 1;
            self.admit(inventory, &grant, &files).map(|()| grant)
        };
        let grant = attempt(Some(holders)).or_else(|error| {
            if matches!(error.downcast_ref(), Some(LedgerError::Gpu(_))) {
                // So that the elim stops counting it, and the job's next try gets other units.
                node.renew_snapshot_and_record_damage();
                return Err(error);
            }
            ledger::host::recover(&denial::outside(self.current.clone()), inventory);
            ledger::entries().flatten().for_each(|holder| audit(&holder, bjobs));
            attempt(None)
        })?;
        let Some(refusal) = refusal else {
            log::info!(
                "job {} holds {grant}; LSF answered in {:.1} ms",
                self.id,
                1000.0 * query_time.as_secs_f64()
            );
            return Ok(());
        };
        log::warn!("job {} is refused: {refusal}", self.id);
        Ok(ledger::amend(&self.job, |entry| entry.refusal = Some(refusal))?)
    }

    fn admit(&self, inventory: &Inventory, grant: &Grant, files: &DeviceFiles) -> Outcome<()> {
        let process_in = self.current.clone();
        let place =
            match self.of_lsf.clone().or_else(|| Some(process_in.clone()).filter(admission::is_a_jobs)) {
                Some(cgroup) => Place::Existing { cgroup, process_in },
                None => Place::Below(denial::outside(process_in)),
            };
        let enter =
            |cgroup: &Cgroup| if *cgroup == self.current { Ok(()) } else { cgroup.take_in(self.starter) };
        let leader = Some(&self.starter.process);
        Ok(Request { node: inventory, job: &self.job, grant, place, files, leader }.admit(enter)?)
    }

    fn require_own(&self, record: &Record) -> Outcome<()> {
        if record.stat != "RUN" || record.location() != Location::Here {
            return Err(format!(
                "LSF does not have it running on this host, but {} on {}",
                record.stat, record.exec_host
            )
            .into());
        }
        let is_owner =
            || ffi::user_and_group(&record.user).is_some_and(|(owner, _)| owner == self.caller.user);
        if self.of_lsf.is_some() || self.caller.user == 0 || is_owner() {
            Ok(())
        } else {
            Err("the caller is not its owner".into())
        }
    }
}

/// Names the run of job `id` whose first process is `first`.
pub fn ledger_job(id: JobId, first: &Process) -> Job {
    let witness = Some(format!("/proc/{}", first.pid).into());
    Job { scheduler: Scheduler::Lsf, id: id.to_string(), run: first.started, witness }
}

pub fn reserved(record: &Record) -> Result<Reservation, String> {
    let reservation =
        requirement::reservation(&record.effective_resreq).map_err(|error| error.to_string())?;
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
        release::dismiss_run(earlier)?;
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
