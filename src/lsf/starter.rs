//! What the starter of a job or a task checks and sets, from inside the fence and as the job's owner.

use std::env;
use std::path::PathBuf;

use engine::Refusal;
use kernel::fence::proof::{self, DeviceFiles};
use model::grant::{Grant, Variable};

use super::is_run_of;
use super::protocol::JobId;
use crate::machine::Machine;

/// The name of the link to the command under which it is the task starter.
pub const TASK_STARTER: &str = "task";

/// Returns the GPU variables of the job that this process is in. Outside a job's fence they name no unit, and on a host
/// without GPUs there are none.
///
/// It fails if the job was refused, or if the files that open here are not those of its grant. The starter then does
/// not run the job's command.
pub fn variables(machine: &Machine) -> Result<Vec<Variable>, Refusal> {
    let (engine, node) = (&machine.engine, machine.node().for_running_job());
    if node.is_empty() {
        return Ok(Vec::new());
    }
    let nothing = Grant::of_nothing(&node);
    let entry = match engine.entry_enclosing(&engine.kernel().cgroup_of(std::process::id())?) {
        // The damaged entry is another job's, or that of a job without units.
        Err(_) if require_fence(&nothing).is_ok() => None,
        found => found?,
    };
    if let Some(refusal) = entry.as_ref().and_then(|entry| entry.refusal.clone()) {
        return Err(Refusal::blaming_job(refusal));
    }
    let granted = entry.map(|entry| entry.as_granted(&node));
    let grant = granted.as_ref().map_or(nothing, Grant::of_all);
    require_fence(&grant)?;
    let mut variables = grant.variables(&grant, machine.config.node.mask_style());
    if !grant.units().is_empty() {
        variables.extend(task_starter_variables());
    }
    Ok(variables)
}

/// Fails unless this process can open all files that `grant` needs, and no other GPU file.
fn require_fence(grant: &Grant) -> Result<(), Refusal> {
    Ok(proof::require_no_breach(grant, &DeviceFiles::find()?.observe_here(grant))?)
}

/// Whether it is certain that this process can open no GPU.
pub(super) fn opens_no_gpu(machine: &Machine) -> bool {
    require_fence(&Grant::of_nothing(&machine.node().for_running_job())).is_ok()
}

/// Whether it is certain that this process is in the fence of the job `id` already, and opens just that job's units. LSF
/// puts a task there if the fence is on a cgroup of its own.
pub(super) fn has_units_of(id: JobId, machine: &Machine) -> bool {
    let engine = &machine.engine;
    let own_cgroup = engine.kernel().cgroup_of(std::process::id()).ok();
    let entry = own_cgroup.and_then(|cgroup| engine.entry_enclosing(&cgroup).ok()?);
    entry.is_some_and(|entry| is_run_of(&entry.job, id) && entry.holds_units()) && variables(machine).is_ok()
}

/// Returns the variables that have res start a job's remote tasks through our task starter, which names the job and sets
/// their own host's variables. There are none if the job's owner has named a starter, or if the tasks do not need ours.
fn task_starter_variables() -> Vec<Variable> {
    // The list has each host and its number of tasks.
    let spans_hosts = env::var("LSB_MCPU_HOSTS").is_ok_and(|hosts| hosts.split_whitespace().count() > 2);
    // volclava, which has no melim, never tells eexec a task's job.
    let is_volclava =
        || env::var_os("LSF_SERVERDIR").is_some_and(|folder| !PathBuf::from(folder).join("melim").exists());
    let path =
        || Some(env::current_exe().ok()?.parent()?.with_file_name("lib/gpufence/lsf").join(TASK_STARTER));
    let is_wanted = env::var_os("LSF_JOB_STARTER").is_none() && (spans_hosts || is_volclava());
    match path().filter(|path| is_wanted && path.exists()) {
        // Unless the second is set, res joins a task's arguments into one line for a shell.
        Some(path) => vec![
            ("LSF_JOB_STARTER", Some(path.display().to_string())),
            ("LSMAKE_SERVER_ID", Some("0".to_owned())),
        ],
        None => Vec::new(),
    }
}
