//! The hooks that LSF runs as the job's owner, in the submitter's environment. None of this is trusted: a job that
//! tampers with it gets less, never more.

use std::env;
use std::time::{Duration, Instant};

use engine::Refusal;
use engine::discover::may_have_gpus;
use kernel::fence::proof::{self, DeviceFiles};
use model::grant::{Grant, Variable};

use super::commands::Commands;
use super::protocol::{self, JobId, Refused, Request};
use super::record::Record;
use super::waiting::Waiting;
use super::{COMMAND_TIMEOUT, requirement};
use crate::machine::Machine;

/// The name of the link to the command under which it is the task starter.
pub const TASK_STARTER: &str = "task";
/// The texts by which our `PRE_EXEC` and our job starter are recognised among the settings of a queue.
pub const PRE_EXEC_MARKER: &str = "gpufence lsf pre-exec";
pub const STARTER_MARKER: &str = "lsf/starter.sh";
/// How often a hook asks LSF about its job while the service is down, and so cannot ask for all jobs at once.
const POLL_INTERVAL: Duration = Duration::from_secs(3);
/// How long a task waits for its units, and how long between its tries.
const TASK_TIMEOUT: Duration = Duration::from_secs(60);
const TASK_PAUSE: Duration = Duration::from_secs(3);

/// Asks the service to fence the job, and fails unless it has, which sends the job back to pending. LSF runs this as a
/// queue's `PRE_EXEC`. If the service is down, a job passes only on a host without GPUs or if it needs none. A job that
/// can never have its units passes, so that the job starter can end it with the reason.
pub fn pre_exec(machine: &Machine) -> Result<(), Refusal> {
    let id = JobId::of_this_process()
        .ok_or(Refusal::blaming_job("LSB_JOBID is not set; this command is for a queue's PRE_EXEC"))?;
    let refused = match protocol::ask(Request::Start(id)) {
        Ok(()) | Err(Refused::Never(_)) => return Ok(()),
        Err(Refused::NoAnswer(_)) if !may_have_gpus() => return Ok(()),
        Err(refused) => refused,
    };
    if let Ok(commands) = Commands::for_hook(&machine.config.lsf) {
        let needs_nothing = || {
            running_record(id, &refused, &commands, machine).is_some_and(|record| asks_for_no_gpu(&record))
        };
        if matches!(refused, Refused::NoAnswer(_)) && needs_nothing() && opens_no_gpu(machine) {
            return Ok(());
        }
        post(id, &refused, &commands);
    }
    Err(Refusal::blaming_node(refused))
}

/// Asks LSF about a job that was `refused`, and returns its last record, or `None` if there is none. If the service has
/// not answered, and so has not waited for LSF to show the job running here, this waits for that.
pub(super) fn running_record(
    id: JobId,
    refused: &Refused,
    commands: &Commands,
    machine: &Machine,
) -> Option<Record> {
    let lag = if matches!(refused, Refused::NoAnswer(_)) { machine.config.lsf.lag() } else { Duration::ZERO };
    let is_running_here = |record: &Record| record.running_part().is_some();
    Waiting::new(POLL_INTERVAL).record(id, is_running_here, lag, commands, &machine.engine).ok()?
}

/// Whether it is certain from `record` that a job runs here and has reserved no GPU.
pub(super) fn asks_for_no_gpu(record: &Record) -> bool {
    record.running_part().is_some()
        && requirement::amounts(&record.effective_resreq).is_ok_and(|amounts| amounts.is_empty())
}

/// Whether it is certain that this process can open no GPU.
pub(super) fn opens_no_gpu(machine: &Machine) -> bool {
    require_fence(&Grant::of_nothing(&machine.node().for_running_job())).is_ok()
}

/// Leaves the reason for a refusal on the job, where `bjobs -l` shows it. A failure is ignored; volclava has no `bpost`.
pub(super) fn post(id: JobId, refused: &Refused, commands: &Commands) {
    let _ = commands.run("bpost", &["-d", &format!("gpufence: {refused}"), &id.to_string()], COMMAND_TIMEOUT);
}

/// Has the service put this process, which is about to become a remote task, into the fence of the job that its
/// environment names. It tries for up to `TASK_TIMEOUT`, and fails if the task must not run. A task that belongs to no job
/// of its user on this host may run without a GPU, and the reason is logged.
pub fn enter_job() -> Result<(), Refusal> {
    let Some(id) = JobId::of_this_process().filter(|_| may_have_gpus()) else { return Ok(()) };
    let began = Instant::now();
    loop {
        match protocol::ask(Request::Task(id)) {
            Ok(()) => return Ok(()),
            Err(Refused::NoJob(reason)) => {
                log::error!("this task gets no GPU of job {id}: {reason}");
                return Ok(());
            }
            Err(Refused::NotNow(_) | Refused::NoAnswer(_)) if began.elapsed() < TASK_TIMEOUT => {
                std::thread::sleep(TASK_PAUSE)
            }
            Err(refused) => return Err(Refusal::blaming_node(refused)),
        }
    }
}

/// Returns the variables that have res start the remote tasks of a job with units through our task starter, which gives
/// them their own host's variables. There are none for a job on one host, or if its owner has named a starter.
fn task_starter_variables() -> Vec<Variable> {
    // The list has each host and its number of tasks.
    let spans_hosts = env::var("LSB_MCPU_HOSTS").is_ok_and(|hosts| hosts.split_whitespace().count() > 2);
    let path =
        || Some(env::current_exe().ok()?.parent()?.with_file_name("lib/gpufence/lsf").join(TASK_STARTER));
    match path().filter(|path| spans_hosts && env::var_os("LSF_JOB_STARTER").is_none() && path.exists()) {
        // Unless the second is set, res joins a task's arguments into one line for a shell.
        Some(path) => vec![
            ("LSF_JOB_STARTER", Some(path.display().to_string())),
            ("LSMAKE_SERVER_ID", Some("0".to_owned())),
        ],
        None => Vec::new(),
    }
}

/// Returns the GPU variables of the job that this process is in, for the starter of a job or a task: none on a host without GPUs, and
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
    let mut variables = grant.variables(&grant, machine.config.node.nvidia.visible_devices);
    if !grant.units().is_empty() {
        variables.extend(task_starter_variables());
    }
    Ok(variables)
}

/// Fails unless this process can open all files that `grant` needs, and no other GPU file.
fn require_fence(grant: &Grant) -> Result<(), Refusal> {
    Ok(proof::require_no_breach(grant, &DeviceFiles::find()?.observe_here(grant))?)
}
