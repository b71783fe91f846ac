//! Finds the jobs that were given GPUs before gpufence was installed. PBS never said which GPUs they use.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use engine::Refusal;
use engine::ledger::RunNumber;
use kernel::process::{Process, ProcessId};
use kernel::stored::Format;
use model::inventory::Inventory;

use super::{Host, request};

/// The format of the note that names the MoM whose jobs have been searched.
const SEARCHED_FORMAT: Format<ProcessId> = Format::new(1);
/// The run under which such a job is recorded. PBS counts runs from 1, so this comes before any that we fence.
const BEFORE_INSTALLATION: RunNumber = RunNumber(0);

/// Whether [`record`] has yet to search this MoM's jobs. True also if the note of that search cannot be read.
///
/// The search is made only once, because a job's own text can imitate another job in a round's list of jobs.
pub fn is_search_due(host: &Host, mom: &Process) -> bool {
    SEARCHED_FORMAT.load(&note_path(host)).ok().flatten() != Some(mom.id())
}

/// Records the jobs from before the installation as unfenced, and notes that this MoM's jobs have been searched.
///
/// Such a job has GPUs from a vnode of this host that is neither a unit's nor among `pools`. `jobs` has each job's
/// `exec_vnode` by its id, and `listed` has MoM's vnodes. A job is skipped if MoM has no file for it, or if the ledger
/// has it already.
pub fn record(
    host: &Host,
    mom: &Process,
    jobs: &BTreeMap<String, String>,
    listed: &[String],
    pools: &BTreeSet<&str>,
    inventory: &Inventory,
) -> Result<(), Refusal> {
    let is_here = |vnode: &str| host.names_vnode(vnode) || listed.iter().any(|name| name == vnode);
    let is_from_before = |vnode: &&str| {
        is_here(vnode) && request::unit_of(&host.name, vnode).is_none() && !pools.contains(vnode)
    };
    for (id, exec_vnode) in jobs {
        let job = host.ledger_job(id, BEFORE_INSTALLATION);
        if job.marker.is_some()
            && request::gpu_vnodes(exec_vnode, &host.machine.config.pbs).iter().any(is_from_before)
        {
            host.machine.engine.record_unfenced(job, &[], inventory)?;
        }
    }
    Ok(SEARCHED_FORMAT.save(&note_path(host), &mom.id())?)
}

/// Whether the job `id` was recorded as one from before the installation, and may still be live, going by MoM's file
/// for it. False if its entry cannot be read.
pub fn is_unfenced(host: &Host, id: &str) -> bool {
    let engine = &host.machine.engine;
    let entry = engine.ledger().find(&host.ledger_job(id, BEFORE_INSTALLATION));
    entry.is_ok_and(|entry| entry.is_some_and(|entry| entry.is_unfenced && engine.is_live(&entry)))
}

/// Returns the path of the note that names the MoM whose jobs have been searched.
fn note_path(host: &Host) -> PathBuf {
    host.machine.engine.folders().run.join("pbs-mom.json")
}
