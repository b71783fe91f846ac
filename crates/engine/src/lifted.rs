//! Puts back the fences that have been lifted, which means that a job's processes were moved out of its cgroups.
//!
//! systemd does that on cgroup v1, as the kernel crate's `fence/delegation.rs` explains. The processes are found
//! again through the leaders in the job's entry.

use kernel::fence::{Cgroup, denial};
use kernel::process::Process;
use model::grant::Grant;
use model::inventory::Inventory;

use crate::admission::{Place, Progress, Request, Task};
use crate::ledger::Entry;
use crate::{Engine, Refusal};

impl Engine {
    /// Returns the job's leaders that are alive but outside its fence, each with the cgroup that it is in. Those in a
    /// denial, or whose cgroup cannot be read, are left out. There are none for a job that is unfenced or starting.
    pub fn lifted_leaders(&self, entry: &Entry) -> Vec<(Process, Cgroup)> {
        if entry.is_unfenced || entry.leaders.is_empty() || self.ledger().is_starting(&entry.job) {
            return Vec::new();
        }
        let mut lifted = Vec::new();
        for leader in self.live_leaders(entry) {
            // A leader in the denial opens nothing. Its admission has failed, and its scheduler knows that.
            let is_lifted = |cgroup: &Cgroup| !self.encloses(entry, cgroup) && !denial::is_denied(cgroup);
            lifted.extend(
                self.kernel.cgroup_of(leader.pid).ok().filter(is_lifted).map(|cgroup| (leader, cgroup)),
            );
        }
        lifted
    }

    /// Moves each lifted job back into its fence, and then the orphans that were lifted with it into `denied`, the
    /// daemon's denial. Each job's outcome and any failure are only logged. Damaged entries are passed over.
    pub(crate) fn restore_lifted(&self, denied: &Cgroup, node: &Inventory) {
        let mut all_lifted = Vec::new();
        // A damaged entry names no leader, so its job cannot be found here. It stops every grant meanwhile.
        for entry in self.ledger().entries().readable {
            let (lifted, job) = (self.lifted_leaders(&entry), &entry.job);
            if lifted.is_empty() {
                continue;
            }
            match self.restore_job(&entry, denial::outside(denied.clone()), node) {
                Ok(()) => log::warn!("{job} had been moved out of its fence, and has been moved back"),
                Err(error) => {
                    log::error!(
                        "{job} is outside its fence and cannot be moved back: {error}; it may open other jobs' GPUs, \
                         so stop it"
                    )
                }
            }
            all_lifted.extend(lifted);
        }
        // The orphans come last, so that each process of a known job has gone back to that job.
        for (leader, cgroup) in all_lifted {
            let orphans = self.orphans(&leader, &cgroup);
            self.kernel.move_all(&orphans, denied).unwrap_or_else(|error| log::error!("{error}"));
        }
    }

    /// Admits the leaders of one job and their families again, to the grant in its entry. They go to its last cgroup
    /// that still exists, or else to a new one below `home`.
    fn restore_job(&self, entry: &Entry, home: Cgroup, node: &Inventory) -> Result<(), Refusal> {
        // systemd also removes the cgroups that it has emptied, in which case a new one is made.
        let place = self
            .cgroups_of(entry)
            .last()
            .map_or(Place::Below(home), |own| Place::Existing(own.cgroup.clone()));
        let granted = entry.as_granted(node);
        let members = || Ok(self.kernel.families(&self.live_leaders(entry)));
        let task = Task::Group { leader: None, members: &members };
        let grant = &Grant::of_all(&granted);
        self.admit(&Request { node, job: &entry.job, grant, progress: Progress::Underway, place, task })
    }

    /// Returns the users' processes in `cgroup` that have the owner of `leader` and are no older than it. Descent is
    /// not tested, so call this after the known jobs have been moved back, when only their orphans are left.
    ///
    /// Which job is theirs cannot be proved, so they get no GPU.
    fn orphans(&self, leader: &Process, cgroup: &Cgroup) -> Vec<Process> {
        let mut orphans = self.kernel.user_processes_in(cgroup);
        orphans.retain(|process| {
            process.started >= leader.started && self.kernel.have_same_owner(process, leader)
        });
        orphans
    }
}
