//! The hooks that LSF runs as the job's owner, in the submitter's environment. None of this is trusted: a job that
//! tampers with it gets less, never more.

use std::path::Path;
use std::process::Command;

use engine::Refusal;
use engine::discover::may_have_gpus;
use kernel::fence::proof::{self, DeviceFiles};
use kernel::{command, users};
use model::grant::{Grant, Variable};

use super::bjobs::Bjobs;
use super::protocol::{self, AskError, JobId};
use super::{COMMAND_TIMEOUT, granting};
use crate::machine::Machine;

/// Returns the id of the job that this hook runs for, from its environment.
fn job_id() -> Option<JobId> {
    JobId::from_variables(|name| std::env::var(name).ok())
}

/// Asks the service to fence the job if `LS_EXEC_T` says that it is starting, waits for the answer, and ignores it. LSF
/// runs this as `eexec` for every job and every `lsrun`, and ignores how it ends.
pub fn eexec() {
    if std::env::var("LS_EXEC_T").is_ok_and(|moment| moment == "START") {
        let _ = protocol::ask(job_id());
    }
}

/// Asks the service to fence the job, and fails unless it has, which sends the job back to pending. LSF runs this as a
/// queue's `PRE_EXEC`. If the service is down, a job passes only on a host without GPUs or if it needs none. As root it
/// runs no LSF command, so it neither checks that need nor posts a refusal's cause with `bpost`.
pub fn pre_exec(machine: &Machine) -> Result<(), Refusal> {
    let id = job_id()
        .ok_or(Refusal::blaming_job("LSB_JOBID is not set; this command is for a queue's PRE_EXEC"))?;
    // A site may have made this hook root's, and then the environment must not choose a program.
    let may_run_commands = !users::is_root();
    let refusal = match protocol::ask(Some(id)) {
        Ok(()) => return Ok(()),
        Err(AskError::NoAnswer(_)) if !may_have_gpus() => return Ok(()),
        Err(AskError::NoAnswer(_)) if may_run_commands && needs_no_service(id, machine) => return Ok(()),
        Err(error) => Refusal::blaming_node(error),
    };
    if let Some(folder) = std::env::var_os("LSF_BINDIR").filter(|_| may_run_commands) {
        // `bjobs -l` shows this message. volclava has no bpost.
        let mut bpost = Command::new(Path::new(&folder).join("bpost"));
        let _ = command::output(
            bpost.args(["-d", &format!("gpufence: {refusal}"), &id.to_string()]),
            COMMAND_TIMEOUT,
            1 << 20,
        );
    }
    Err(refusal)
}

/// Whether it is certain that the job has reserved no unit, which `bjobs` is asked, and that this process can open no
/// GPU. False after any error.
fn needs_no_service(id: JobId, machine: &Machine) -> bool {
    let record = Bjobs::from_environment().and_then(|bjobs| bjobs.job(id, &machine.engine));
    let reserves_nothing =
        |record| granting::reserved(&record).is_ok_and(|reservation| reservation.is_empty());
    record.is_ok_and(|record| record.is_some_and(reserves_nothing))
        && require_fence(&Grant::of_nothing(&machine.node().for_running_job())).is_ok()
}

/// Returns the GPU variables of the job that this process is in, for the job starter: none on a host without GPUs, and
/// those for no unit outside a job's fence. It fails, which keeps the job's command from running, if the job was
/// refused, or if the files that open here are not those of its grant.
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
    Ok(grant.variables(&grant, machine.config.node.nvidia.visible_devices))
}

/// Fails unless this process can open all files that `grant` needs, and no other GPU file.
fn require_fence(grant: &Grant) -> Result<(), Refusal> {
    Ok(proof::require_no_breach(grant, &DeviceFiles::find()?.observe_here(grant))?)
}
