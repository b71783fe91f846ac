//! LSF's daemons and cgroups, and the denial that keeps GPUs from whatever they start.

use super::protocol::JobId;
use super::{Outcome, earlier};
use crate::fence::{Cgroup, Hierarchy, Version, denial};
use crate::grant::Grant;
use crate::inventory::Inventory;
use crate::ledger::{self, LedgerError, admission};
use crate::node::Node;
use crate::os::process::Process;

/// The top of the tree into which IBM's LSF moves its jobs: `lsf/CLUSTER/job.ID.N.TIME`.
const JOB_TREE: &str = "lsf";

fn runs(process: &Process, name: &str) -> bool {
    process.program().is_some_and(|path| path.ends_with(name))
}

fn is_of_lsf(process: &Process) -> bool {
    runs(process, "sbatchd") || runs(process, "res")
}

/// The daemons that start users' processes, without the children that they fork for it.
pub fn all() -> impl Iterator<Item = Process> {
    let is_child = |process: &Process| process.ancestors().next().is_some_and(|parent| is_of_lsf(&parent));
    Process::all().filter(move |process| is_of_lsf(process) && process.is_roots() && !is_child(process))
}

pub fn sbatchd() -> Option<Process> {
    all().find(|daemon| runs(daemon, "sbatchd"))
}

/// Closes the GPUs to all that LSF starts outside a fence. It lasts whether or not the service runs.
pub fn deny_all(inventory: &Inventory) -> Result<(), LedgerError> {
    if inventory.is_empty() {
        return Ok(());
    }
    let (hierarchy, nothing) = (Hierarchy::find()?, Grant::new(inventory, []));
    if hierarchy.top().version == Version::V2 {
        denial::impose_overridable(&hierarchy.top().child(JOB_TREE), &nothing)?;
    }
    outside_jobs(&hierarchy).try_for_each(|daemon| deny(&hierarchy, &daemon, inventory))
}

/// Puts one daemon under the denial, and deals with what it has started before that.
fn deny(hierarchy: &Hierarchy, daemon: &Process, inventory: &Inventory) -> Result<(), LedgerError> {
    // Whatever comes of the search, the daemon must be denied.
    let recorded = match denial::is_denied(&hierarchy.cgroup_of(daemon.pid)?) {
        true => Ok(()),
        false => earlier::record(hierarchy, inventory),
    };
    ledger::host::prepare(daemon, inventory).and(recorded)?;
    ledger::host::deny_earlier_tasks(daemon)
}

/// The `res` of an interactive job looks like a daemon once its sbatchd has restarted.
pub fn outside_jobs(hierarchy: &Hierarchy) -> impl Iterator<Item = Process> {
    all().filter(|daemon| !hierarchy.cgroup_of(daemon.pid).is_ok_and(|cgroup| is_fenced(hierarchy, &cgroup)))
}

fn is_fenced(hierarchy: &Hierarchy, cgroup: &Cgroup) -> bool {
    admission::is_a_jobs(cgroup)
        || (cgroup.version == Version::V2 && hierarchy.relative(cgroup).starts_with(JOB_TREE))
}

/// A hook's process, as far as it descends from LSF.
pub struct Lineage {
    /// LSF's own processes above the hook, the nearest first. The last is the daemon.
    processes: Vec<Process>,
}

impl Lineage {
    /// `None` unless a daemon of LSF has started the caller.
    pub fn of(caller: &Process) -> Option<Self> {
        let above = caller.ancestors().skip_while(|process| !is_of_lsf(process));
        let processes: Vec<_> = above.take_while(is_of_lsf).collect();
        processes.last().is_some_and(Process::is_roots).then_some(Self { processes })
    }

    /// The child of sbatchd that is still root's and has yet to become the job, and the daemon.
    /// A running job has no such ancestor.
    pub fn starter(&self) -> Option<(&Process, &Process)> {
        let [starter, .., daemon] = &self.processes[..] else { return None };
        [starter, daemon]
            .iter()
            .all(|process| runs(process, "sbatchd") && process.is_roots())
            .then_some((starter, daemon))
    }

    /// For a daemon that somebody has started since the last round.
    pub fn deny(&self, hierarchy: &Hierarchy, node: &Node) -> Outcome<()> {
        for process in self.processes.iter().rev() {
            let cgroup = hierarchy.cgroup_of(process.pid)?;
            if !denial::is_denied(&cgroup)
                && !is_fenced(hierarchy, &cgroup)
                && job_cgroup(hierarchy, &cgroup).is_none()
            {
                deny(hierarchy, process, &node.for_launch()?)?;
            }
        }
        Ok(())
    }
}

/// IBM's cgroup for a job, if `cgroup` is it or lies below it.
pub fn job_cgroup(hierarchy: &Hierarchy, cgroup: &Cgroup) -> Option<(JobId, Cgroup)> {
    let names: Vec<_> = hierarchy.relative(cgroup).iter().filter_map(|name| name.to_str()).collect();
    let [JOB_TREE, cluster, job, ..] = names[..] else { return None };
    let id = job.strip_prefix("job.")?.split('.').next()?.parse().ok()?;
    Some((id, hierarchy.top().child(JOB_TREE).child(cluster).child(job)))
}
