//! Finds the jobs that LSF started while its daemons were not in the denial, as before the installation.

use std::collections::BTreeMap;
use std::time::Duration;

use engine::ledger::Job;
use engine::{Ending, Engine, Refusal};
use kernel::fence::{Hierarchy, denial};
use kernel::process::Process;
use kernel::watchdog;
use model::inventory::Inventory;

use super::ledger_job;
use super::protocol::JobId;

const SEARCH_TIMEOUT: Duration = Duration::from_secs(5);

/// Records each job that runs without a fence, and is not in the ledger yet, as one that may use every GPU, until the
/// audit has asked LSF about it. A search that fails or times out is only logged, and records nothing.
///
/// A process's own variables name its job here. A false name gains nothing, since no process is granted
/// anything by it and the audit believes only LSF.
pub fn record(engine: &Engine, hierarchy: &Hierarchy, node: &Inventory) -> Result<(), Refusal> {
    // Reading the variables of a process that is stuck in a driver can hang.
    let found = watchdog::run(engine.time_for(SEARCH_TIMEOUT), || unfenced_jobs(hierarchy));
    let found = found.inspect_err(|error| {
        log::error!("cannot look for jobs without a fence, so their GPUs may be given to others: {error}")
    });
    for (id, mut processes) in found.unwrap_or_default() {
        processes.sort_by_key(|process| process.started);
        let Ok(id) = id.parse() else { continue };
        engine.record_unfenced(ledger_job(id, &processes[0]), &processes, node)?;
    }
    Ok(())
}

/// Removes the entries that record any run of `job` as unfenced, and kills nothing. Such a job was found because its
/// hook was running, and is about to get a fence.
pub fn forget(engine: &Engine, job: &Job) -> Result<(), Refusal> {
    // A damaged entry stays, and stops the job's admission with its cause.
    let mut unfenced = engine.ledger().runs_of(job).readable.into_iter().filter(|entry| entry.is_unfenced);
    unfenced.try_for_each(|entry| engine.release(&entry.job, Ending::Unconditional).map(drop))
}

/// Returns the topmost processes of each job that is neither denied nor fenced, by the job's id in their variables.
/// Processes that are root's, are ending or cannot be read are skipped.
fn unfenced_jobs(hierarchy: &Hierarchy) -> BTreeMap<String, Vec<Process>> {
    let is_unfenced = |process: &Process| {
        let cgroup = hierarchy.cgroup_of(process.pid);
        cgroup.is_ok_and(|cgroup| !denial::is_denied(&cgroup) && Job::of_cgroup(&cgroup).is_none())
    };
    let id_of = |process: &Process| JobId::from_variables(|name| process.variable(name)?.into_string().ok());
    let mut jobs = BTreeMap::<_, Vec<_>>::new();
    for process in
        Process::all().filter(|process| !process.is_ending && !process.runs_as_root() && is_unfenced(process))
    {
        let is_topmost = |id: &JobId| {
            process
                .ancestors()
                .next()
                .is_none_or(|parent| parent.runs_as_root() || id_of(&parent) != Some(*id))
        };
        if let Some(id) = id_of(&process).filter(is_topmost) {
            jobs.entry(id.to_string()).or_default().push(process);
        }
    }
    jobs
}
