//! Prepares a host whose scheduler can start a process without asking gpufence.
//!
//! Its daemon is put into the denial, a cgroup that opens no GPU, so that only an admitted task gets any.

use std::collections::BTreeSet;
use std::time::Duration;

use kernel::fence::{Cgroup, denial};
use kernel::process::Process;
use model::grant::Grant;
use model::inventory::Inventory;

use crate::admission::{Place, Progress, Request, Task};
use crate::ledger::{Entry, Job, RunNumber, SchedulerName};
use crate::{Blame, Ending, Engine, Objection, Refusal};

/// How long another process that is changing a denial is waited for.
const DENIAL_TIMEOUT: Duration = Duration::from_secs(12);
/// How many times the processes in a denial are looked for and moved out, since they may fork meanwhile.
const MAX_SWEEPS: usize = 20;

impl Engine {
    /// Puts `daemon` into the denial, rebuilds lost ledger entries, restores lifted fences, reconciles the ledger, and
    /// proves that a job could be fenced. Reconciling kills what ended jobs have left running. A failure to rebuild is
    /// ignored, one to restore is only logged, and any other stops it.
    pub fn prepare_host(&self, daemon: &Process, node: &Inventory) -> Result<(), Refusal> {
        let nothing = Grant::of_nothing(node);
        let denied = as_host_check(|| {
            Ok(self.kernel.impose_denial(daemon, &nothing, self.time_for(DENIAL_TIMEOUT))?)
        })?;
        let home = denial::outside(denied.clone());
        // An entry that stays damaged takes no host out of service. Each grant that it stops reports it.
        let _ = self.recover(&home, node);
        self.restore_lifted(&denied, node);
        self.reconcile()?;
        self.try_fence(&home, node)
    }

    /// Closes all GPUs to all but root in a cgroup v2 `tree` into which the scheduler moves its jobs, out of the
    /// daemon's denial, and proves that. The tree is made if it is missing, and a job's own fence in it overrides this.
    pub fn deny_tree(&self, tree: &Cgroup, node: &Inventory) -> Result<(), Refusal> {
        as_host_check(|| {
            Ok(self.kernel.deny_tree(tree, &Grant::of_nothing(node), self.time_for(DENIAL_TIMEOUT))?)
        })
    }

    /// Ends the denial of each of `daemons`, and that of a cgroup v2 `tree`, so that what they start opens every GPU
    /// again. It first reconciles the ledger. It then changes nothing more, and fails, if a live job holds a unit or an
    /// entry is damaged. Running jobs keep their own fences.
    pub fn end_denial(&self, daemons: &[Process], tree: Option<&Cgroup>) -> Result<(), Refusal> {
        self.reconcile()?;
        if let Some(holder) = self.live_entries()?.into_iter().find(Entry::holds_units) {
            return Err(Objection::InUse { holder: holder.job }.into());
        }
        if let Some(tree) = tree {
            self.kernel.allow_tree(tree, self.time_for(DENIAL_TIMEOUT))?;
        }
        daemons.iter().try_for_each(|daemon| self.move_out_of_denial(daemon))
    }

    /// Moves `daemon`, and those of its descendants that are in a denial, to the cgroup above that denial. Each denial
    /// is then removed, unless it has other processes, such as another scheduler's daemon.
    fn move_out_of_denial(&self, daemon: &Process) -> Result<(), Refusal> {
        for _ in 0..MAX_SWEEPS {
            let family = std::iter::once(daemon.clone()).chain(self.kernel.descendants(daemon));
            let with_denial = |process: Process| {
                Some((self.kernel.cgroup_of(process.pid).ok().filter(denial::is_denied)?, process))
            };
            let denied: Vec<_> = family.filter_map(with_denial).collect();
            if denied.is_empty() {
                return Ok(());
            }
            for (cgroup, process) in denied {
                self.kernel.move_all(&[process], &denial::outside(cgroup.clone()))?;
                self.kernel.remove(&cgroup, Duration::ZERO);
            }
        }
        Err(Objection::StillDenied { daemon: daemon.pid }.into())
    }

    /// Proves that a job could be fenced below `home`, by admitting and releasing one that has no unit and no process.
    /// That makes and removes a real cgroup and a ledger entry.
    pub fn try_fence(&self, home: &Cgroup, node: &Inventory) -> Result<(), Refusal> {
        let thread = rustix::thread::gettid().as_raw_nonzero();
        let job = &Job::new(SchedulerName::NONE, format!("trial{thread}"), RunNumber(1));
        let (grant, place) = (&Grant::of_nothing(node), Place::Below(home.clone()));
        let request = Request { node, job, grant, progress: Progress::New, place, task: Task::None };
        let admitted = as_host_check(|| self.admit(&request));
        admitted.and(self.release(job, Ending::IfVacant).map(drop))
    }

    /// Takes the ledger's lock, and records and logs a job that started without a fence. It can open every unit, so
    /// none is granted until it ends. Nothing is done if any run with its id has an entry already, even a damaged one.
    ///
    /// The job counts as live while one of `leaders` is alive. Without leaders, it counts as live while it has a marker
    /// that does not show its end.
    pub fn record_unfenced(&self, job: Job, leaders: &[Process], node: &Inventory) -> Result<(), Refusal> {
        let _lock = self.ledger().lock()?;
        let runs = self.ledger().runs_of(&job);
        // A job with any entry, even a damaged one, has been seen before.
        if !runs.readable.is_empty() || !runs.damaged.is_empty() {
            return Ok(());
        }
        log::warn!(
            "{job} started without a fence and may use any GPU, so no GPU is offered until it ends or turns \
             out to need none"
        );
        let leaders = leaders.iter().map(|leader| self.kernel.identify(leader)).collect();
        Ok(self.ledger().save(&Entry {
            is_unfenced: true,
            leaders,
            ..Entry::new(job, &Grant::of_nothing(node))
        })?)
    }

    /// Moves the users' processes of a job that started without a fence, and has turned out to need no GPU, into the
    /// denial of `daemon`. It then deletes the job's entry, which frees the GPUs. It does that even if nothing was
    /// moved, as when the daemon is in no denial.
    pub fn deny_unfenced(&self, entry: &Entry, daemon: &Process) -> Result<(), Refusal> {
        self.move_into_denial(daemon, || self.kernel.families(&self.live_leaders(entry)))?;
        self.release(&entry.job, Ending::Unconditional).map(drop)
    }

    /// Moves the users' processes that `daemon` started before it was in the denial into the denial too. It does not
    /// wait: it does nothing and returns `Ok` if a job without a fence [is live](Self::is_live) or an entry is damaged,
    /// since such a job may need its GPUs. The same holds if the daemon is in no denial.
    pub fn deny_earlier_tasks(&self, daemon: &Process) -> Result<(), Refusal> {
        let Ok(entries) = self.ledger().entries().whole() else { return Ok(()) };
        if entries.iter().any(|entry| entry.is_unfenced && self.is_live(entry)) {
            return Ok(());
        }
        self.move_into_denial(daemon, || self.kernel.descendants(daemon))
    }

    /// Moves users' processes among `candidates` into `daemon`'s denial, if they are still in the cgroup where the
    /// daemon was before. Those in other cgroups are fenced already, or are somebody else's to place. It does nothing
    /// and returns `Ok` if the daemon is in no denial.
    fn move_into_denial(
        &self,
        daemon: &Process,
        candidates: impl FnOnce() -> Vec<Process>,
    ) -> Result<(), Refusal> {
        let denied = self.kernel.cgroup_of(daemon.pid)?;
        if !denial::is_denied(&denied) {
            return Ok(());
        }
        let left_behind = self.kernel.user_processes_in(&denial::outside(denied.clone()));
        let left_behind: BTreeSet<_> = left_behind.iter().map(|process| process.pid).collect();
        let mut open = if left_behind.is_empty() { Vec::new() } else { candidates() };
        open.retain(|process| left_behind.contains(&process.pid));
        Ok(self.kernel.move_all(&open, &denied)?)
    }
}

/// Runs a check of the host in which no job plays a part, and runs it once more if its probe gave no answer. A failure
/// is blamed on the node, except that a timeout other than the probe's, such as a busy lock, stays `NotYetKnown`.
fn as_host_check<T>(check: impl Fn() -> Result<T, Refusal>) -> Result<T, Refusal> {
    let outcome = check().or_else(|first| if first.is_unanswered_probe() { check() } else { Err(first) });
    outcome.map_err(|refusal| {
        let is_busy = refusal.blame == Blame::NotYetKnown && !refusal.is_unanswered_probe();
        if is_busy { refusal } else { Refusal { blame: Blame::Node, ..refusal } }
    })
}
