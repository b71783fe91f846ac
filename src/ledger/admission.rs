//! Lets processes into a job's fence, if no other live job has the job's units.

use std::time::Duration;

use super::{Entry, Job, LedgerError, Lock, Scheduler, Seat, recovery, release};
use crate::discover;
use crate::fence::verify::{self, DeviceFiles};
use crate::fence::{self, Cgroup, FenceError, Version};
use crate::grant::Grant;
use crate::inventory::Inventory;
use crate::os::budget;
use crate::os::lock::FileLock;
use crate::os::process::Process;

/// How long a later task of a running job waits to have its leader recorded. It starts either way.
const LEADER_TIMEOUT: Duration = Duration::from_secs(1);

/// Which cgroup gets the fence.
pub enum Place {
    /// One of our own below this one, so that whatever restricts or counts this one still does.
    Below(Cgroup),
    /// The one that the scheduler has made for this job alone.
    /// The job's process may be in a child of it.
    Existing { cgroup: Cgroup, process_in: Cgroup },
}

/// A job's wish to have a task inside its fence.
pub struct Request<'a> {
    /// The whole node, from which a lost entry of another job is rebuilt.
    pub node: &'a Inventory,
    pub job: &'a Job,
    pub grant: &'a Grant<'a>,
    pub place: Place,
    pub files: &'a DeviceFiles,
    /// The task's first process, by which the task is found again if its fence is lifted.
    pub leader: Option<&'a Process>,
}

impl Request<'_> {
    /// Records the grant, applies and tries the fence, and has `enter` move the task's processes in.
    pub fn admit(&self, enter: impl Fn(&Cgroup) -> Result<(), FenceError>) -> Result<(), LedgerError> {
        let try_and_enter = || {
            let process_in = self.process_in();
            verify::require_no_breach(self.grant, &self.files.observe_inside(&process_in, self.grant)?)?;
            enter(&process_in)
        };
        let known = super::find(self.job);
        // A running job has its units and its fence already. So its next task does not depend on the lock, on
        // other jobs' entries, or on room in /run. A unit that was taken back may be another job's by now.
        let is_settled = |entry: &Entry| self.is_fenced_in(entry) && entry.taken_back.is_empty();
        if matches!(&known, Ok(Some(entry)) if is_settled(entry)) && try_and_enter().is_ok() {
            self.record_later_leader();
            return Ok(());
        }
        if matches!(known, Ok(None)) {
            discover::recheck(&self.node.layout, self.grant.units())?;
        }
        // The lock is not held while the fence is tried, so a probe that hangs delays no other job.
        let admitted = self.reserve_and_fence().and_then(|_starting| Ok(try_and_enter()?));
        if admitted.as_ref().is_err_and(|error| !error.is_timeout()) {
            let _ = self.give_up();
        }
        admitted
    }

    /// Frees the units of a job that could not be admitted, unless it has other tasks.
    fn give_up(&self) -> Result<bool, LedgerError> {
        if let Some(leader) = self.leader_to_record() {
            super::amend(self.job, |entry| entry.leaders.retain(|known| known.pid != leader.pid))?;
        }
        release::forget_if_vacant(self.job)
    }

    /// Takes the units and fences the cgroup. They stay the job's for as long as the result is kept.
    fn reserve_and_fence(&self) -> Result<FileLock, LedgerError> {
        let (lock, cgroup) = (Lock::take()?, self.cgroup());
        if !self.grant.units().is_empty() || super::find(self.job).is_err() {
            let (Place::Below(home) | Place::Existing { cgroup: home, .. }) = &self.place;
            self.require_free(recovery::whole_ledger(&lock, home, self.node, self.files)?)?;
        }
        let mut entry = match super::find(self.job)? {
            Some(entry) => Entry { job: self.job.clone(), ..entry },
            None => Entry::new(self.job.clone(), self.grant, Vec::new()),
        };
        let (starting, is_fenced) = (lock.mark_as_starting(self.job)?, self.is_fenced_in(&entry));
        let is_ours = matches!(self.place, Place::Below(_));
        if !is_fenced {
            if is_ours {
                cgroup.create()?;
            }
            entry.add_seat(Seat::new(cgroup.clone(), is_ours));
        }
        if let Some(leader) = self.leader_to_record() {
            entry.add_leader(leader.id());
        }
        // It is recorded first, since this fence can open units to a process that is there already. If we die
        // before the fence is whole, the next try fails its check.
        if let Err(error) = super::record(&entry) {
            if is_ours && !is_fenced {
                cgroup.remove();
            }
            return Err(error.into());
        }
        if !is_fenced {
            fence::apply(&cgroup, &self.grant.rules())?;
        }
        Ok(starting)
    }

    fn require_free(&self, mut others: Vec<Entry>) -> Result<(), LedgerError> {
        let (own, cgroup) = (self.job.file_name(), self.cgroup());
        others.retain(|other| other.job.file_name() != own);
        for &unit in self.grant.units() {
            let holders: Vec<_> = others.iter().filter(|other| other.overlap(unit).is_some()).collect();
            // A fence inside a job's fence takes nothing from anyone else.
            if holders.iter().any(|holder| holder.encloses(&cgroup)) {
                continue;
            }
            for holder in holders {
                if holder.job.is_forgotten() {
                    release::evict(holder);
                }
                if !holder.vacate() {
                    return Err(LedgerError::Held {
                        unit: unit.unit.name.clone(),
                        holder: holder.job.clone(),
                    });
                }
            }
        }
        Ok(())
    }

    /// The cgroup that carries the fence.
    fn cgroup(&self) -> Cgroup {
        match &self.place {
            Place::Below(home) => home.child(&self.job.cgroup_name()),
            Place::Existing { cgroup, .. } => cgroup.clone(),
        }
    }

    /// The cgroup in which the task's processes are to be.
    fn process_in(&self) -> Cgroup {
        match &self.place {
            Place::Below(_) => self.cgroup(),
            Place::Existing { process_in, .. } => process_in.clone(),
        }
    }

    fn is_fenced_in(&self, entry: &Entry) -> bool {
        entry.cgroups().any(|fenced| *fenced == self.cgroup())
    }

    /// Only on cgroup v1 does systemd move a process out of its fence.
    fn leader_to_record(&self) -> Option<&Process> {
        self.leader.filter(|_| self.cgroup().version == Version::V1)
    }

    fn record_later_leader(&self) {
        if let Some(leader) = self.leader_to_record().map(Process::id) {
            let _ =
                budget::within(LEADER_TIMEOUT, || super::amend(self.job, |entry| entry.add_leader(leader)));
        }
    }
}

/// Whether [`Request::admit`] made this cgroup.
pub fn is_a_jobs(cgroup: &Cgroup) -> bool {
    Job::of_cgroup(cgroup).is_some()
}

/// Admits a job that holds nothing and has no process, and forgets it again.
pub fn try_out(home: &Cgroup, node: &Inventory) -> Result<(), LedgerError> {
    let run = rustix::thread::gettid().as_raw_nonzero().get().unsigned_abs().into();
    let job = &Job { scheduler: Scheduler::Run, id: "trial".to_owned(), run, witness: None };
    let (grant, files) = (&Grant::new(node, []), &DeviceFiles::find()?);
    let request = Request { node, job, grant, place: Place::Below(home.clone()), files, leader: None };
    let outcome = match request.admit(|_| Ok(())) {
        // No answer is tried again before it is believed.
        Err(LedgerError::Fence(FenceError::NoAnswer(_))) => request.admit(|_| Ok(())),
        outcome => outcome,
    };
    outcome.and(release::forget_if_vacant(job).map(drop))
}
