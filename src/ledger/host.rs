//! Prepares a host whose scheduler can start a process without asking us, as PBS and LSF can.

use std::collections::BTreeSet;

use super::{Entry, Job, LedgerError, Lock, admission, lifted, recovery, release};
use crate::fence::verify::DeviceFiles;
use crate::fence::{Cgroup, Hierarchy, delegation, denial};
use crate::grant::Grant;
use crate::inventory::Inventory;
use crate::os::process::Process;

/// Puts a scheduler's daemon under the [`denial`], mends and cleans up the ledger, and tries whether a job
/// could be admitted beside the daemon.
pub fn prepare(daemon: &Process, node: &Inventory) -> Result<(), LedgerError> {
    let hierarchy = Hierarchy::find()?;
    delegation::ensure(daemon.pid);
    let denied = denial::impose(&hierarchy, daemon, &Grant::new(node, []))?;
    let home = denial::outside(denied.clone());
    recover(&home, node);
    lifted::restore(&hierarchy, &denied, node);
    release::sweep()?;
    admission::try_out(&home, node)
}

/// Rebuilds lost and damaged entries. What stays damaged is reported by each grant that it stops.
pub fn recover(home: &Cgroup, node: &Inventory) {
    let rebuild = || recovery::whole_ledger(&Lock::take()?, home, node, &DeviceFiles::find()?);
    let _ = rebuild();
}

/// Records a job that started without a fence. It can open every unit, so none is granted until it ends.
///
/// It lives while one of `leaders` does or, if there are none, while its witness exists.
pub fn record_unfenced(job: Job, leaders: &[Process], node: &Inventory) -> Result<(), LedgerError> {
    let _lock = Lock::take()?;
    if super::runs_of(&job).next().is_some() {
        return Ok(());
    }
    log::warn!("{job} started without a fence and may use any GPU, so none is offered while that is so");
    let entry = Entry::new(job, &Grant::of_all(node), Vec::new());
    let leaders = leaders.iter().map(Process::id).collect();
    Ok(super::record(&Entry { is_unfenced: true, leaders, ..entry })?)
}

/// Moves the users' processes among `processes` under `daemon`'s denial, if they are still in the cgroup in
/// which the daemon was before. Those in other cgroups are fenced, or are somebody else's to place.
pub fn deny_like(daemon: &Process, processes: &[Process]) -> Result<(), LedgerError> {
    let denied = Hierarchy::find()?.cgroup_of(daemon.pid)?;
    if !denial::is_denied(&denied) {
        return Ok(());
    }
    let outside = BTreeSet::from_iter(denial::outside(denied.clone()).member_ids());
    let open = processes.iter().filter(|process| outside.contains(&process.pid) && !process.is_roots());
    Ok(denied.take_in_all(open)?)
}

/// Closes the GPUs to what `daemon` started before its denial, once no job that may need them is among that.
pub fn deny_earlier_tasks(daemon: &Process) -> Result<(), LedgerError> {
    if super::entries().any(|entry| entry.map_or(true, |entry| entry.is_unfenced && entry.is_live())) {
        return Ok(());
    }
    deny_like(daemon, &daemon.descendants())
}
