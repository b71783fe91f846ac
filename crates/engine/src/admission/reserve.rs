//! Admission where the ledger keeps jobs apart: a job gets its units only if no other live job has them.

use std::time::Duration;

use kernel::fence::{Cgroup, Version};
use kernel::lock::FileLock;
use kernel::process::ProcessId;

use super::{Place, Request};
use crate::ledger::{Entry, Job, JobCgroup, Reservation};
use crate::{Blame, Engine, JobState, Objection, Refusal};

/// How long a later task of a running job waits to have its leader recorded. It starts either way.
const LEADER_TIMEOUT: Duration = Duration::from_secs(1);

impl Engine {
    /// Admits a task after making sure that its job's units are free, or at once if the job has its fence already. The
    /// GPUs are checked only if the job has no entry. `home` is the cgroup that its place names.
    ///
    /// After a failure it tries to undo the reservation, unless making the reservation itself timed out.
    pub(super) fn admit_by_the_ledger(&self, request: &Request, home: &Cgroup) -> Result<(), Refusal> {
        let earlier = self.ledger().find(request.job);
        match &earlier {
            Ok(Some(entry)) if self.try_later_task(request, entry) => return Ok(()),
            Ok(None) => self.require_usable(request, &Vec::new)?,
            // The job was admitted before, even if its entry is damaged now.
            _ => {}
        }
        let outcome = match self.reserve_and_fence(request, home) {
            Err(busy) if busy.blame == Blame::NotYetKnown => return Err(busy),
            Err(refusal) => Err(refusal),
            // The ledger's lock is no longer held, so a probe that hangs delays no other job.
            Ok(_starting_mark) => self.prove_and_enter(request),
        };
        if outcome.is_err() {
            let _ = self.undo_reservation(request, earlier.ok().flatten());
        }
        outcome
    }

    /// Proves the fence that a job has already, lets a further task in, and returns whether that worked. The cause of a
    /// failure is dropped. Afterwards it tries briefly to record the task's leader, if that is needed.
    ///
    /// Success depends neither on the lock, nor on other jobs' entries, nor on room in the state folder. It returns
    /// false if `entry` lacks this cgroup or it no longer exists, or if `entry` lists a unit as taken back, since that
    /// may be another job's by now.
    fn try_later_task(&self, request: &Request, entry: &Entry) -> bool {
        let is_settled = self.has_fence_at(entry, &request.cgroup()) && entry.taken_back.is_empty();
        if !is_settled || self.prove_and_enter(request).is_err() {
            return false;
        }
        if let Some(leader) = self.leader_to_record(request) {
            let _ = self
                .within(LEADER_TIMEOUT)
                .ledger()
                .amend(request.job, |entry| self.add_leader(entry, leader));
        }
        true
    }

    /// Takes the ledger's lock, makes sure that the units are free, saves the job's entry, and makes and fences its
    /// cgroup if need be. It proves nothing, and refuses a unit that the job's earlier entry lacks.
    ///
    /// The result is the job's starting mark, not the ledger's lock. While it is kept, the units stay the job's
    /// although it has no process yet.
    fn reserve_and_fence(&self, request: &Request, home: &Cgroup) -> Result<FileLock, Refusal> {
        let (ledger, job, cgroup) = (self.ledger(), request.job, request.cgroup());
        let lock = ledger.lock()?;
        if !request.grant.units().is_empty() || ledger.find(job).is_err() {
            self.require_free(request, self.whole_ledger(&lock, home, request.node)?)?;
        }
        let mut entry = match ledger.find(job)? {
            Some(entry) if !entry.is_unfenced => Entry { job: job.clone(), ..entry },
            _ => Entry::new(job.clone(), request.grant),
        };
        if let Some(unlisted) = request.grant.units().iter().find(|&&unit| entry.overlap(unit).is_none()) {
            return Err(Objection::NotGranted { unit: unlisted.unit.name.clone() }.into());
        }
        let starting_mark = ledger.mark_as_starting(&lock, job)?;
        let needs_fence = !self.has_fence_at(&entry, &cgroup);
        let needs_cgroup = needs_fence && matches!(request.place, Place::Below(_));
        if needs_cgroup {
            self.kernel.create(&cgroup)?;
        }
        if needs_fence {
            self.add_cgroup(&mut entry, cgroup.clone(), needs_cgroup);
        }
        if let Some(leader) = self.leader_to_record(request) {
            self.add_leader(&mut entry, leader);
        }
        // The entry comes before the fence, since the fence can open units to a process that is in the cgroup
        // already. If this process dies between the two, the next try fails its proof.
        if let Err(error) = ledger.save(&entry) {
            if needs_cgroup {
                self.kernel.remove(&cgroup, Duration::ZERO);
            }
            return Err(error.into());
        }
        if needs_fence {
            self.kernel.apply_fence(&cgroup, &request.grant.rules())?;
        }
        Ok(starting_mark)
    }

    /// Fails if a job among `entries` still holds a requested unit, unless the request is that job's own or lies inside
    /// the fence of a holder of that unit. The caller must hold the ledger's lock.
    ///
    /// The leftover processes of a holder that has ended are killed first. If a holder has no process, the cgroups that
    /// gpufence made for it are removed. If it still has one of the scheduler's, its units are noted as taken back.
    fn require_free(&self, request: &Request, mut entries: Vec<Entry>) -> Result<(), Refusal> {
        let cgroup = request.cgroup();
        entries.retain(|other| !other.job.is_same_run(request.job));
        for &unit in request.grant.units() {
            let holders: Vec<_> = entries.iter().filter(|other| other.overlap(unit).is_some()).collect();
            // A fence inside a job's fence takes nothing from anyone else.
            if holders.iter().any(|holder| self.encloses(holder, &cgroup)) {
                continue;
            }
            for holder in holders {
                if self.state_of(&holder.job) == JobState::Ended {
                    self.kill_leftovers(holder);
                }
                if holder.job.lasts_until_released() || !self.vacate(holder) {
                    return Err(
                        Objection::Held { unit: unit.unit.name.clone(), holder: holder.job.clone() }.into()
                    );
                }
                // A scheduler's own cgroup stays, with a fence that opens the unit. The note keeps a later task of
                // the holder from entering it unchecked.
                if self.cgroups_of(holder).next().is_some() {
                    self.ledger()
                        .save(&Entry { taken_back: holder.unit_names().collect(), ..holder.clone() })?;
                }
            }
        }
        Ok(())
    }

    /// Takes a refused task's leader out of its job's entry, and ends the job unless it has a process or a task that is
    /// starting. Neither of those is an error. It takes the ledger's lock, and removes the empty cgroups made for the job.
    ///
    /// A job that lasts until it is released is kept if its `earlier` entry has a cgroup of the scheduler's, since that still
    /// opens its units to the next task.
    fn undo_reservation(&self, request: &Request, earlier: Option<Entry>) -> Result<(), Refusal> {
        if let Some(leader) = self.leader_to_record(request) {
            self.ledger()
                .amend(request.job, |entry| entry.leaders.retain(|known| known.pid != leader.pid))?;
        }
        let is_in_schedulers_cgroup = |entry: Entry| self.cgroups_of(&entry).any(|own| !own.is_ours);
        if request.job.lasts_until_released() && earlier.is_some_and(is_in_schedulers_cgroup) {
            return Ok(());
        }
        self.release_if_vacant(request.job).map(drop)
    }

    /// Notes in an admitted job's entry why its command must not run, for a hook that can tell the job's owner. It
    /// takes the ledger's lock, replaces any earlier note, and does nothing if the job has no entry.
    pub fn record_refusal(&self, job: &Job, refusal: &Refusal) -> Result<(), Refusal> {
        self.ledger().amend(job, |entry| entry.refusal = Some(refusal.to_string()))
    }

    /// Notes in an admitted job's entry what its scheduler has reserved for it, and its owner if that is given. It takes
    /// the ledger's lock, and does nothing if the job has no entry.
    pub fn record_reservations(
        &self,
        job: &Job,
        reservations: Vec<Reservation>,
        owner: Option<u32>,
    ) -> Result<(), Refusal> {
        self.ledger().amend(job, |entry| {
            entry.reservations = Some(reservations);
            entry.owner = owner.or(entry.owner);
        })
    }

    /// Whether the entry lists this very cgroup, and it still exists. The fence itself is not tested.
    fn has_fence_at(&self, entry: &Entry, cgroup: &Cgroup) -> bool {
        entry.cgroups.iter().any(|own| own.cgroup == *cgroup && self.still_exists(own))
    }

    /// Adds `cgroup` to the entry, and drops the cgroups that no longer exist. The entry is not saved.
    pub(crate) fn add_cgroup(&self, entry: &mut Entry, cgroup: Cgroup, is_ours: bool) {
        entry.cgroups.retain(|own| self.still_exists(own));
        entry.cgroups.push(JobCgroup { inode: self.kernel.inode(&cgroup), cgroup, is_ours });
    }

    /// Returns the task's first process, if it must be recorded. That is so on cgroup v1, where systemd can move a
    /// job out of its fence and the job must then be found again.
    fn leader_to_record(&self, request: &Request) -> Option<ProcessId> {
        let leader = request.task.leader().filter(|_| request.cgroup().version == Version::V1)?;
        Some(self.kernel.identify(leader))
    }

    /// Adds the first process of another task to the entry, and drops those of tasks that have ended. The entry is not
    /// saved.
    fn add_leader(&self, entry: &mut Entry, leader: ProcessId) {
        entry.leaders.retain(|&known| known != leader && self.kernel.find(known).is_some());
        entry.leaders.push(leader);
    }
}
