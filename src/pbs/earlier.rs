//! Finds the jobs that were given GPUs before gpufence was installed. PBS never said which GPUs they use.

use std::collections::BTreeMap;

use super::{Host, request};
use crate::config::PbsConfig;
use crate::inventory::Inventory;
use crate::ledger::{self, Job, LedgerError, Scheduler};
use crate::os::process::{Process, ProcessId};
use crate::os::stored;

/// Names the MoM whose jobs have been looked through.
const SEEN: &str = "/run/gpufence/pbs-mom.json";
const FORMAT: u32 = 1;
/// PBS counts runs from 1, so this entry is apart from that of any run that we fence.
const ANY_RUN: u64 = 0;

/// Whether this MoM's jobs have yet to be looked through.
///
/// That is done only once, because a job's own text can imitate another job in a round's list of jobs.
pub fn is_due(mom: &Process) -> bool {
    stored::load::<ProcessId>(SEEN.as_ref(), FORMAT).ok().flatten() != Some(mom.id())
}

/// Records each of `jobs` that has GPUs from one of this host's vnodes that is not a unit's.
pub fn record(
    host: &Host,
    mom: &Process,
    jobs: &BTreeMap<String, String>,
    listed: &[String],
    names: &PbsConfig,
    inventory: &Inventory,
) -> Result<(), LedgerError> {
    let is_here =
        |vnode: &str| vnode.split('[').next() == Some(&host.name) || listed.iter().any(|name| name == vnode);
    let is_from_before = |vnode: &&str| is_here(vnode) && request::unit_of(&host.name, vnode).is_none();
    for (id, exec_vnode) in jobs {
        let witness = host.job_file(id);
        if witness.is_some() && request::gpu_vnodes(exec_vnode, names).iter().any(is_from_before) {
            ledger::host::record_unfenced(
                Job { scheduler: Scheduler::Pbs, id: id.clone(), run: ANY_RUN, witness },
                &[],
                inventory,
            )?;
        }
    }
    Ok(stored::save(SEEN.as_ref(), FORMAT, &mom.id())?)
}

/// Whether `job` was recorded here, and is still running.
pub fn is_unfenced(job: &Job) -> bool {
    ledger::find(&Job { run: ANY_RUN, ..job.clone() })
        .is_ok_and(|entry| entry.is_some_and(|entry| entry.is_unfenced && entry.is_live()))
}

/// Frees the GPUs of `job` if it was recorded here. Should it run again, it is fenced like any other.
pub fn end(job: &Job) {
    if is_unfenced(job) {
        ledger::forget(&Job { run: ANY_RUN, ..job.clone() });
    }
}
