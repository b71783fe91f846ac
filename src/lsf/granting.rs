//! Asks LSF what a starting job has reserved, and has the engine choose those units and admit the job.

use std::sync::Mutex;
use std::time::Instant;

use engine::admission::{Place, Progress, Request, Task};
use engine::ledger::{Entry, Job};
use engine::offers::choose_free_units;
use engine::{Blame, Ending, Engine, GpuProblem, Refusal};
use kernel::fence::{Cgroup, Hierarchy, denial};
use kernel::process::Pinned;
use kernel::users;
use model::grant::Grant;
use model::inventory::Inventory;

use super::audit::audit;
use super::bjobs::{Bjobs, Location, Record};
use super::protocol::JobId;
use super::requirement::{self, Reservation};
use super::{daemons, earlier, has_lost_its_first_process, ledger_job, resources};
use crate::ffi;
use crate::machine::Machine;

/// The number of grants so far. Its lock keeps two jobs from choosing among the same free units, and the number
/// tells a job whether the ledger that it read during its query is still current.
static GRANTS: Mutex<u64> = Mutex::new(0);

/// Why a caller may not have the units of the job that it names.
#[derive(Debug, thiserror::Error)]
enum ClaimError {
    #[error("the caller belongs to another job")]
    OfAnotherJob,
    #[error("LSF does not know it")]
    UnknownJob,
    #[error("LSF does not have it running on this host, but {state} on {hosts}")]
    NotRunningHere { state: String, hosts: String },
    #[error("the caller is not its owner")]
    NotTheOwner,
    #[error("it has started already")]
    AlreadyStarted,
    #[error("a job that spans hosts cannot reserve GPUs; add span[hosts=1]")]
    SpansHosts,
}

impl From<ClaimError> for Refusal {
    fn from(error: ClaimError) -> Self {
        Self::blaming_job(error)
    }
}

/// The hook process that has called the service, as the kernel identifies it.
pub struct Caller {
    pub pid: u32,
    pub user: u32,
}

/// A job's request for its fence. The caller may have named any job, but all else comes from the kernel.
pub struct Claim<'a> {
    id: JobId,
    job: Job,
    caller: &'a Caller,
    machine: &'a Machine,
    /// The process that is to become the job.
    starter: &'a Pinned,
    /// The cgroup that the starter is in.
    current: Cgroup,
    /// The cgroup that LSF has made for the job, if any. Its name proves the id.
    lsf_cgroup: Option<Cgroup>,
}

impl<'a> Claim<'a> {
    /// Makes the claim of `caller` to the job `id`, without asking LSF. It fails if the starter's cgroup cannot be
    /// read, or if LSF has put the starter into another job's cgroup.
    pub fn new(
        id: JobId,
        starter: &'a Pinned,
        caller: &'a Caller,
        hierarchy: &Hierarchy,
        machine: &'a Machine,
    ) -> Result<Self, Refusal> {
        let current = hierarchy.cgroup_of(starter.process.pid)?;
        let lsf_cgroup = match daemons::job_cgroup(hierarchy, &current) {
            Some((named, _)) if named != id => return Err(ClaimError::OfAnotherJob.into()),
            found => found.map(|(_, cgroup)| cgroup),
        };
        Ok(Self { id, job: ledger_job(id, &starter.process), caller, machine, starter, current, lsf_cgroup })
    }

    /// Admits the starter to the job's units, which the first call asks LSF about and chooses. That call fails if the
    /// starter or the caller is in a job's fence already. An error sends the job back to pending, but a reservation
    /// that can never be granted is no error: see [`Self::grant_anew`].
    pub fn grant(&self, hierarchy: &Hierarchy, bjobs: &Bjobs) -> Result<(), Refusal> {
        // PRE_EXEC calls after eexec has. LSF may have moved the job meanwhile, or the first proof may have failed.
        if let Some(entry) = self.engine().admitted(&self.job) {
            let node = self.machine.node().for_running_job();
            return self.admit(&node, &Grant::of_all(&entry.as_granted(&node)));
        }
        let callers_cgroup = hierarchy.cgroup_of(self.caller.pid)?;
        if [&self.current, &callers_cgroup].into_iter().any(|cgroup| Job::of_cgroup(cgroup).is_some()) {
            return Err(ClaimError::OfAnotherJob.into());
        }
        let _quick_move = self.lsf_cgroup.is_none().then(|| hierarchy.speed_up_next_move());
        self.grant_anew(bjobs)
    }

    /// Asks LSF what the job has reserved, and admits it to as many free units, with a second try after clearing up. It
    /// fails unless LSF has the job running here and the caller may speak for it.
    ///
    /// A job whose reservation can never be granted is admitted to no unit, with a refusal that its job starter shows.
    /// Otherwise LSF would try it for ever.
    fn grant_anew(&self, bjobs: &Bjobs) -> Result<(), Refusal> {
        let (engine, grants_before) = (self.engine(), *ffi::lock(&GRANTS));
        let read_node = || {
            engine.kernel().prepare_probe();
            (self.machine.node().for_new_job(), engine.live_entries())
        };
        let (record, query_time, read_meanwhile) = std::thread::scope(|scope| {
            let reader = scope.spawn(read_node);
            let asked = Instant::now();
            (bjobs.job(self.id, engine), asked.elapsed(), reader.join())
        });
        let (node, holders) = read_meanwhile.map_err(|_| Refusal::blaming_node("internal error"))?;
        let (record, node) = (record?.ok_or(ClaimError::UnknownJob)?, &node?);
        require_own_job(&record, self.caller, self.lsf_cgroup.is_some())?;
        earlier::forget(engine, &self.job)?;
        let reservation = reserved(&record);
        let wanted = reservation.as_ref().cloned().unwrap_or_default();

        let first_try =
            self.choose_and_admit(node, &wanted, holders.ok().map(|holders| (grants_before, holders)));
        let grant = first_try.or_else(|refusal| {
            self.clear_up_after(refusal, node, bjobs)?;
            self.choose_and_admit(node, &wanted, None)
        })?;
        if let Err(refusal) = reservation {
            log::warn!("job {} is refused: {refusal}", self.id);
            return engine.record_refusal(&self.job, &refusal);
        }
        log::info!(
            "job {} holds {grant}; LSF answered in {:.1} ms",
            self.id,
            1000.0 * query_time.as_secs_f64()
        );
        Ok(())
    }

    /// Under the lock on grants, chooses free units for `wanted`, admits the starter and returns the grant. If any unit
    /// is wanted, it first ends the job's earlier runs, and fails if one still runs. `read_earlier` may have the live
    /// entries with the number of grants at that time, which saves a reading if there has been no grant since.
    fn choose_and_admit<'n>(
        &self,
        node: &'n Inventory,
        wanted: &Reservation,
        read_earlier: Option<(u64, Vec<Entry>)>,
    ) -> Result<Grant<'n>, Refusal> {
        let mut grants = ffi::lock(&GRANTS);
        let holders = match read_earlier {
            _ if wanted.is_empty() => Vec::new(),
            Some((grants_then, holders)) if grants_then == *grants => holders,
            _ => self.engine().live_entries()?,
        };
        self.end_earlier_runs(&holders)?;
        let grant = choose_free_units(node, &holders, wanted, |unit| resources::of_type(&unit.type_name))?;
        *grants += 1;
        self.admit(node, &grant).map(|()| grant)
    }

    /// Clears up what may have caused `refusal`, so that a second try can succeed: it rebuilds lost entries and audits
    /// every job, ignoring failures. If a GPU is damaged or has changed, it instead discovers the node anew, records
    /// any damage and returns the refusal.
    fn clear_up_after(&self, refusal: Refusal, node: &Inventory, bjobs: &Bjobs) -> Result<(), Refusal> {
        let engine = self.engine();
        if matches!(refusal.blame, Blame::Gpu(GpuProblem::Damaged | GpuProblem::Changed)) {
            // The elim then stops counting that GPU, and the job gets other units when LSF tries it again.
            self.machine.node().renew_snapshot_and_record_damage();
            return Err(refusal);
        }
        // An entry that stays damaged stops the second try with its cause.
        let _ = engine.recover(&denial::outside(self.current.clone()), node);
        engine.ledger().entries().readable.iter().for_each(|entry| audit(entry, bjobs, engine));
        Ok(())
    }

    /// Ends the job's other runs among `holders`, killing what they left running. It fails if one may still have its
    /// first process, since a job is granted only once. That holds even for one that got no units, because `bmod` may
    /// have raised its reservation since.
    fn end_earlier_runs(&self, holders: &[Entry]) -> Result<(), Refusal> {
        for earlier in
            holders.iter().filter(|holder| holder.job.has_id_of(&self.job) && holder.job != self.job)
        {
            if !has_lost_its_first_process(&earlier.job) {
                return Err(ClaimError::AlreadyStarted.into());
            }
            self.engine().release(&earlier.job, Ending::Confirmed)?;
        }
        Ok(())
    }

    /// Has the engine admit the starter to `grant`, in the cgroup that the job has already or else in a new one.
    fn admit(&self, node: &Inventory, grant: &Grant) -> Result<(), Refusal> {
        let own_cgroup = Job::of_cgroup(&self.current).map(|_| self.current.clone());
        let place = match self.lsf_cgroup.clone().or(own_cgroup) {
            Some(cgroup) => Place::Existing(cgroup),
            None => Place::Below(denial::outside(self.current.clone())),
        };
        let task = Task::Process(self.starter);
        self.engine().admit(&Request { node, job: &self.job, grant, progress: Progress::New, place, task })
    }

    /// Returns the engine of this call.
    fn engine(&self) -> &Engine {
        &self.machine.engine
    }
}

/// Fails unless LSF has the job in state `RUN` with this as its first host, and `caller` may speak for it. Root and the
/// job's owner may, and so may anybody if `is_in_its_cgroup` says that LSF has put the starter into the job's cgroup.
fn require_own_job(record: &Record, caller: &Caller, is_in_its_cgroup: bool) -> Result<(), Refusal> {
    if record.stat != "RUN" || record.location() != Location::Here {
        return Err(ClaimError::NotRunningHere {
            state: record.stat.clone(),
            hosts: record.exec_host.clone(),
        }
        .into());
    }
    if is_in_its_cgroup || caller.user == 0 || users::find(&record.user)?.id == caller.user {
        return Ok(());
    }
    Err(ClaimError::NotTheOwner.into())
}

/// Returns how many units of each resource a job has reserved, which may be none. It fails for a reservation that can
/// never be granted: one whose form is refused, or one of any unit by a job that spans hosts.
pub fn reserved(record: &Record) -> Result<Reservation, Refusal> {
    let reservation = requirement::reservation(&record.effective_resreq).map_err(Refusal::blaming_job)?;
    if !reservation.is_empty() && record.spans_hosts() {
        return Err(ClaimError::SpansHosts.into());
    }
    Ok(reservation)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(state: &str, hosts: &str, requirement: &str) -> Record {
        let fields = serde_json::json!({"USER": "root", "STAT": state, "EXEC_HOST": hosts, "EFFECTIVE_RESREQ": requirement});
        serde_json::from_value(fields).unwrap()
    }

    #[test]
    fn only_the_owner_or_a_process_in_its_cgroup_speaks_for_a_job() {
        let (running, stranger) = (record("RUN", "127.0.0.1", ""), Caller { pid: 2, user: 4711 });
        assert_eq!(
            require_own_job(&running, &stranger, false).unwrap_err().to_string(),
            "the caller is not its owner"
        );
        assert!(require_own_job(&running, &stranger, true).is_ok());
        assert!(require_own_job(&running, &Caller { pid: 2, user: 0 }, false).is_ok());
    }

    #[test]
    fn a_job_that_is_not_running_here_gets_nothing_even_for_root() {
        // 192.0.2.1 is set aside for documentation, so no host has it.
        for (state, host) in [("PEND", "127.0.0.1"), ("DONE", "127.0.0.1"), ("RUN", "192.0.2.1")] {
            let refusal =
                require_own_job(&record(state, host, ""), &Caller { pid: 2, user: 0 }, true).unwrap_err();
            assert!(refusal.to_string().ends_with(&format!("but {state} on {host}")), "{refusal}");
        }
    }

    #[test]
    fn a_job_on_several_hosts_may_run_but_not_reserve() {
        assert_eq!(reserved(&record("RUN", "a:b", "rusage[mem=1]")).unwrap().len(), 0);
        assert_eq!(reserved(&record("RUN", "a:b", "rusage[gres_t4=1]")).unwrap_err().blame, Blame::Job);
        assert_eq!(reserved(&record("RUN", "2*a:a", "rusage[gres_t4=2]")).unwrap()["gres_t4"], 2);
    }
}
