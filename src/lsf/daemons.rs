//! Finds LSF's daemons and cgroups, and has the engine close the GPUs to whatever those daemons start.

use engine::ledger::Job;
use engine::{Engine, Refusal};
use kernel::fence::{Cgroup, Hierarchy, Version, denial};
use kernel::process::Process;
use model::inventory::Inventory;

use super::protocol::JobId;
use super::{earlier, take_service_lock};
use crate::machine::Machine;

/// The top of the tree into which IBM's LSF moves its jobs: `lsf/CLUSTER/job.ID.N.TIME`.
const JOB_TREE: &str = "lsf";

/// Whether `process` runs a program whose file has this name.
fn runs_program(process: &Process, name: &str) -> bool {
    process.program().is_some_and(|path| path.ends_with(name))
}

/// Whether `process` runs sbatchd, which starts jobs, or res, which starts remote tasks.
fn is_lsf_process(process: &Process) -> bool {
    runs_program(process, "sbatchd") || runs_program(process, "res")
}

/// Returns root's sbatchd and res daemons, without the children that they fork in order to start something.
pub fn all() -> impl Iterator<Item = Process> {
    let is_child =
        |process: &Process| process.ancestors().next().is_some_and(|parent| is_lsf_process(&parent));
    Process::all()
        .filter(move |process| is_lsf_process(process) && process.runs_as_root() && !is_child(process))
}

/// Returns this host's sbatchd, if it is running.
pub fn sbatchd() -> Option<Process> {
    all().find(|daemon| runs_program(daemon, "sbatchd"))
}

/// Returns the daemons that are in neither a cgroup that gpufence has made for a job nor LSF's job tree on cgroup v2,
/// including any whose cgroup cannot be read. The `res` of an interactive job looks like a daemon once its sbatchd has
/// restarted.
pub fn outside_jobs(hierarchy: &Hierarchy) -> impl Iterator<Item = Process> {
    all().filter(|daemon| !hierarchy.cgroup_of(daemon.pid).is_ok_and(|cgroup| is_fenced(hierarchy, &cgroup)))
}

/// Closes the GPUs to all that LSF's running daemons start outside a fence, and to LSF's job tree on cgroup v2. That
/// lasts whether or not the service runs. It does nothing on a node without GPUs, and stops at the first failure.
pub fn deny_all(engine: &Engine, node: &Inventory) -> Result<(), Refusal> {
    if node.is_empty() {
        return Ok(());
    }
    let hierarchy = Hierarchy::find()?;
    if hierarchy.top().version == Version::V2 {
        engine.deny_tree(&hierarchy.top().child(JOB_TREE), node)?;
    }
    outside_jobs(&hierarchy).try_for_each(|daemon| deny(engine, &hierarchy, &daemon, node))
}

/// Undoes [`deny_all`], so that what LSF's running daemons start opens every GPU again. It fails, and leaves the denial
/// in place, if the service is running, which would put it back, or if a job holds units.
pub fn allow_all(engine: &Engine) -> Result<(), Refusal> {
    let _lock = take_service_lock(engine, "the service is running; stop gpufence-lsf first")?;
    let hierarchy = Hierarchy::find()?;
    let tree = Some(hierarchy.top().child(JOB_TREE)).filter(|tree| tree.version == Version::V2);
    engine.end_denial(&outside_jobs(&hierarchy).collect::<Vec<_>>(), tree.as_ref())
}

/// Puts one daemon into the denial, and proves that a job could be fenced. If it was not in there yet, the host's
/// unfenced jobs are recorded first. Its earlier tasks are moved in too, but only once no unfenced job is live and no
/// entry is damaged.
fn deny(engine: &Engine, hierarchy: &Hierarchy, daemon: &Process, node: &Inventory) -> Result<(), Refusal> {
    let was_denied = denial::is_denied(&hierarchy.cgroup_of(daemon.pid)?);
    let recorded = if was_denied { Ok(()) } else { earlier::record(engine, hierarchy, node) };
    // The daemon must be denied whatever has come of the search.
    engine.prepare_host(daemon, node).and(recorded)?;
    engine.deny_earlier_tasks(daemon)
}

/// Whether `cgroup` is one that gpufence has made for a job, or lies in LSF's own tree on cgroup v2, which gpufence
/// denies. Only the path is looked at.
fn is_fenced(hierarchy: &Hierarchy, cgroup: &Cgroup) -> bool {
    Job::of_cgroup(cgroup).is_some()
        || (cgroup.version == Version::V2 && hierarchy.relative(cgroup).starts_with(JOB_TREE))
}

/// Returns the cgroup that IBM's LSF has made for a job, with that job's id, if `cgroup` is it or lies below it.
pub(super) fn job_cgroup(hierarchy: &Hierarchy, cgroup: &Cgroup) -> Option<(JobId, Cgroup)> {
    let names: Vec<_> = hierarchy.relative(cgroup).iter().filter_map(|name| name.to_str()).collect();
    let [JOB_TREE, cluster, job, ..] = names[..] else { return None };
    let id = job.strip_prefix("job.")?.split('.').next()?.parse().ok()?;
    Some((id, hierarchy.top().child(JOB_TREE).child(cluster).child(job)))
}

/// The processes of LSF from which a hook descends, the nearest first. The last is the daemon.
pub(super) struct Lineage(Vec<Process>);

impl Lineage {
    /// Returns the nearest unbroken line of sbatchd and res processes among `caller`'s ancestors, or `None` unless
    /// there is one and its topmost process is root's.
    pub fn of(caller: &Process) -> Option<Self> {
        let above = caller.ancestors().skip_while(|process| !is_lsf_process(process));
        let processes: Vec<_> = above.take_while(is_lsf_process).collect();
        processes.last().is_some_and(Process::runs_as_root).then_some(Self(processes))
    }

    /// Returns the daemon.
    pub fn daemon(&self) -> &Process {
        &self.0[self.0.len() - 1]
    }

    /// Returns the nearest process, unless that is the daemon itself. It is the one that starts the job or the task.
    pub fn starter(&self) -> Option<&Process> {
        self.0.first().filter(|_| self.0.len() > 1)
    }

    /// Whether the starter and the daemon are both root's sbatchd. That is so while a job is about to start, and not for
    /// a job that is running already or for a task of res.
    pub fn is_starting_a_job(&self) -> bool {
        let is_roots_sbatchd = |process: &Process| runs_program(process, "sbatchd") && process.runs_as_root();
        self.starter().is_some_and(is_roots_sbatchd) && is_roots_sbatchd(self.daemon())
    }

    /// Whether the daemon is res, so that the caller is a remote task and no part of a job's own command.
    pub fn is_remote_task(&self) -> bool {
        runs_program(self.daemon(), "res")
    }

    /// Denies each of these processes that is neither denied nor inside a job. That happens when somebody has
    /// started a daemon since the service's last round.
    pub fn deny(&self, hierarchy: &Hierarchy, machine: &Machine) -> Result<(), Refusal> {
        for process in self.0.iter().rev() {
            let cgroup = hierarchy.cgroup_of(process.pid)?;
            let is_in_a_job = is_fenced(hierarchy, &cgroup) || job_cgroup(hierarchy, &cgroup).is_some();
            if !denial::is_denied(&cgroup) && !is_in_a_job {
                deny(&machine.engine, hierarchy, process, &machine.node().for_new_job()?)?;
            }
        }
        Ok(())
    }
}
