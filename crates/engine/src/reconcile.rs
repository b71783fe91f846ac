//! Brings the ledger back in line with the kernel, after events were missed or files were lost.

use std::time::Duration;

use kernel::fence::Cgroup;
use model::grant::Grant;
use model::inventory::Inventory;

use crate::ledger::{Entry, Job, LedgerLock};
use crate::{Ending, Engine, JobState, Refusal};

impl Engine {
    /// Calls [`Self::reconcile_job`] for each readable entry with the state that its marker shows, which may kill
    /// leftover processes. It then removes the files that killed processes of ours have left. It stops at the first
    /// failure.
    ///
    /// A damaged entry is left as it is. [`Self::recover`] rebuilds it if it can, and until then it stops every grant.
    pub fn reconcile(&self) -> Result<(), Refusal> {
        for entry in self.ledger().entries().readable {
            self.reconcile_job(&entry, self.state_of(&entry.job))?;
        }
        Ok(self.ledger().remove_litter()?)
    }

    /// Releases one job according to `state`, which is what its scheduler says of it. If it has `Ended`, its leftover
    /// processes are killed. If it is `Unknown`, it ends only if it is vacant, and if it is `Running`, nothing is done.
    /// `Ok` does not mean that its units are free.
    pub fn reconcile_job(&self, entry: &Entry, state: JobState) -> Result<(), Refusal> {
        let ending = match state {
            JobState::Ended => Ending::Confirmed,
            JobState::Unknown if !self.is_live(entry) => Ending::IfVacant,
            JobState::Unknown | JobState::Running => return Ok(()),
        };
        self.release(&entry.job, ending).map(drop)
    }

    /// Takes the ledger's lock, and rebuilds the lost and damaged entries of the jobs whose cgroups gpufence made
    /// directly below `home`. Such a cgroup that is empty is removed instead. It fails if any entry is still damaged
    /// afterwards.
    pub fn recover(&self, home: &Cgroup, node: &Inventory) -> Result<(), Refusal> {
        self.whole_ledger(&self.ledger().lock()?, home, node).map(drop)
    }

    /// Returns all entries, after calling [`Self::rebuild_entry`] for each job's cgroup directly below `home` that root
    /// owns and no readable entry lists. It fails if that does, or if any entry is still damaged.
    pub(crate) fn whole_ledger(
        &self,
        _: &LedgerLock,
        home: &Cgroup,
        node: &Inventory,
    ) -> Result<Vec<Entry>, Refusal> {
        let entries = self.ledger().entries();
        let is_listed = |cgroup: &Cgroup| {
            let mut listed = entries.readable.iter().flat_map(|entry| &entry.cgroups);
            listed.any(|own| own.cgroup == *cgroup && self.still_exists(own))
        };
        let mut unlisted = Vec::new();
        for cgroup in self.kernel.children(home).into_iter().filter(|cgroup| !is_listed(cgroup)) {
            let job = Job::of_cgroup(&cgroup).filter(|_| self.kernel.is_owned_by_root(&cgroup));
            unlisted.extend(job.map(|job| (job, cgroup)));
        }
        if unlisted.is_empty() {
            return Ok(entries.whole()?);
        }
        for (job, cgroup) in unlisted {
            self.rebuild_entry(job, cgroup, node)?;
        }
        Ok(self.ledger().entries().whole()?)
    }

    /// Probes `cgroup`, logs a warning, and saves a new entry for `job` with the units that open there. Of an earlier
    /// entry only the cgroups are kept. If the cgroup has no process, it is removed instead, along with a damaged
    /// entry. The caller must hold the ledger's lock.
    fn rebuild_entry(&self, job: Job, cgroup: Cgroup, node: &Inventory) -> Result<(), Refusal> {
        let readable_entry = self.ledger().find(&job).ok().flatten();
        // A damaged entry goes before its cgroup, since nothing could clear it once that cgroup is gone.
        if readable_entry.is_none() && !self.kernel.is_populated(&cgroup) {
            self.release(&job, Ending::Unconditional)?;
        }
        if self.kernel.remove(&cgroup, Duration::ZERO) {
            if readable_entry.is_none() {
                self.release(&job, Ending::Unconditional)?;
            }
            return Ok(());
        }
        let observations = self.kernel.probe(&cgroup, &Grant::of_nothing(node))?;
        let opens = |number| observations.iter().any(|seen| seen.number == number && seen.answer.is_ok());
        let open_units =
            node.units().filter(|found| found.unit.own_file().is_some_and(|file| opens(file.number())));
        let grant = Grant::new(node, open_units);
        log::warn!(
            "the ledger's entry for {job} was missing or corrupt, and is rebuilt: the job holds {grant}"
        );
        let mut entry = Entry::new(job, &grant);
        // The site's setting may have changed since this fence was made.
        for gpu in &mut entry.gpus {
            gpu.opens_mig_monitor = gpu.mig_monitor.is_some_and(|file| opens(file.number()));
        }
        entry.cgroups = readable_entry.map(|entry| entry.cgroups).unwrap_or_default();
        self.add_cgroup(&mut entry, cgroup, true);
        Ok(self.ledger().save(&entry)?)
    }
}
