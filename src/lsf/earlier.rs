//! Finds the jobs that LSF started while its daemons were not under the denial, as before the installation.

use std::collections::BTreeMap;
use std::time::Duration;

use super::granting;
use super::protocol::JobId;
use crate::fence::{Hierarchy, denial};
use crate::inventory::Inventory;
use crate::ledger::{self, Job, LedgerError, admission};
use crate::os::process::Process;
use crate::os::watchdog;

const SEARCH_TIMEOUT: Duration = Duration::from_secs(5);

/// Records each such job as one that may use every GPU, until the audit has asked LSF about it.
///
/// A process's own variables name its job here. A false name gains nothing, since no process is granted
/// anything by it and the audit believes only LSF.
pub fn record(hierarchy: &Hierarchy, inventory: &Inventory) -> Result<(), LedgerError> {
    // Reading the variables of a process that is stuck in a driver can hang.
    let found = watchdog::run(SEARCH_TIMEOUT, || unfenced_jobs(hierarchy));
    let found = found.inspect_err(|error| log::error!("cannot look for jobs without a fence: {error}"));
    for (id, mut processes) in found.unwrap_or_default() {
        processes.sort_by_key(|process| process.started);
        let Ok(id) = id.parse() else { continue };
        ledger::host::record_unfenced(granting::ledger_job(id, &processes[0]), &processes, inventory)?;
    }
    Ok(())
}

/// Forgets that `job` had no fence. Its hook was running when it was found, and it is about to get one.
pub fn forget(job: &Job) {
    ledger::runs_of(job).filter(|entry| entry.is_unfenced).for_each(|entry| _ = ledger::forget(&entry.job));
}

/// Returns the topmost processes of each job, by the job's id.
fn unfenced_jobs(hierarchy: &Hierarchy) -> BTreeMap<String, Vec<Process>> {
    let is_unfenced = |process: &Process| {
        hierarchy
            .cgroup_of(process.pid)
            .is_ok_and(|cgroup| !denial::is_denied(&cgroup) && !admission::is_a_jobs(&cgroup))
    };
    let id_of = |process: &Process| JobId::from_variables(|name| process.variable(name)?.into_string().ok());
    let mut jobs = BTreeMap::<_, Vec<_>>::new();
    for process in
        Process::all().filter(|process| !process.is_ending && !process.is_roots() && is_unfenced(process))
    {
        let is_topmost = |id: &JobId| {
            process.ancestors().next().is_none_or(|parent| parent.is_roots() || id_of(&parent) != Some(*id))
        };
        if let Some(id) = id_of(&process).filter(is_topmost) {
            jobs.entry(id.to_string()).or_default().push(process);
        }
    }
    jobs
}
