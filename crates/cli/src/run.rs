//! `gpufence run`: runs a command inside a fence, as a job of no scheduler or as part of a PBS job.

use std::ffi::OsString;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Child, Command, ExitCode, ExitStatus};
use std::time::{Duration, SystemTime};

use advisor::setup::pbs_conf;
use advisor::text::words::quoted;
use anyhow::{Context, Result, ensure};
use engine::admission::{Place, Progress, Request, Task};
use engine::ledger::{Job, RunNumber, SchedulerName};
use engine::{Ending, Units};
use gpufence::machine::Machine;
use gpufence::pbs;
use kernel::fence::denial;
use model::grant::{Grant, Variable};
use rustix::process::{Pid, Signal, kill_process};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::Signals;

use crate::output;

/// How long the admission may wait in all, and likewise the clean-up after the command.
const EVENT_TIMEOUT: Duration = Duration::from_secs(30);

// The command line of `gpufence run`.
#[derive(clap::Args)]
pub struct Arguments {
    /// The units that the command may open, such as gpu0p1,gpu2 [default: none]
    #[arg(long, value_name = "NAMES")]
    units: Vec<String>,
    /// In a PBS prologue or epilogue: give the command this job's units instead
    #[arg(long, value_name = "ID", conflicts_with = "units")]
    pbs_job: Option<String>,
    /// Give the command every GPU and no fence; the vendors' tools need this where logins are closed on cgroup v1
    #[arg(long, conflicts_with_all = ["units", "pbs_job"])]
    unfenced: bool,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

/// Has the engine admit the command to the named units, runs it, and releases them unless it has left processes behind.
/// Returns the command's exit status, or 128 plus the signal that killed it. It fails unless run as root. On a node
/// without GPUs the command replaces this process, and has no fence.
pub fn main(arguments: &Arguments, machine: &Machine) -> Result<ExitCode> {
    ensure!(kernel::users::is_root(), "only root can make a fence; run this with sudo");
    let mut command = Command::new(&arguments.command[0]);
    command.args(&arguments.command[1..]);
    let cannot_run = || format!("cannot run {:?}", arguments.command[0]);
    if let Some(id) = &arguments.pbs_job {
        set_variables(&mut command, enter_pbs_job(id, machine)?);
        return Err(command.exec()).with_context(cannot_run);
    }
    denial::step_outside()?;
    if arguments.unfenced {
        return Err(command.exec()).with_context(cannot_run);
    }
    let inventory = machine.node().for_new_job()?;
    let grant = Grant::from_names(&inventory, &arguments.units.join(","))?;
    if inventory.is_empty() {
        return Err(command.exec()).with_context(cannot_run);
    }
    set_variables(&mut command, grant.variables(&grant, machine.config.node.mask_style()));

    // These signals are caught from here on, so that this process lives to remove the cgroup.
    let signals = Signals::new([SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2])?;
    let kernel = machine.engine.kernel();
    let home = denial::outside(kernel.cgroup_of(std::process::id())?);
    // The job's id is this process's, which can come round again, so the time tells its runs apart.
    let run = RunNumber(SystemTime::UNIX_EPOCH.elapsed()?.as_millis() as u64);
    let job = &Job::new(SchedulerName::NONE, std::process::id(), run);
    let run_fenced = || {
        // This process enters the fence, so that the command is born inside, and then leaves it again.
        let (place, task) = (Place::Below(home.clone()), Task::ThisProcess);
        let request = Request { node: &inventory, job, grant: &grant, progress: Progress::New, place, task };
        machine.engine.within(EVENT_TIMEOUT).admit(&request)?;
        let child = command.spawn();
        kernel.move_self(&home)?;
        wait_passing_on_signals(child.with_context(cannot_run)?, signals)
    };
    let status = run_fenced();
    let engine = machine.engine.within(EVENT_TIMEOUT);
    if engine.release(job, Ending::IfVacant).is_ok_and(|units| units == Units::StillHeld) {
        output::complain(
            "processes that the command left behind stay fenced, and keep its units until they end",
        );
    }
    // Without a scheduler, nothing else cleans up after earlier runs that were killed or left processes behind.
    let _ = engine.reconcile();
    let status = status?;
    Ok(ExitCode::from(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8))
}

/// Moves this process into the fence of the PBS job `id`, and returns that job's variables. The job's own end frees its
/// units.
fn enter_pbs_job(id: &str, machine: &Machine) -> Result<Vec<Variable>> {
    let (host, printjob) = pbs_host(machine).context(
        "PBS is not configured on this host: /etc/pbs.conf is missing, or lacks PBS_EXEC or PBS_HOME",
    )?;
    Ok(host.enter_job(id, &printjob)?)
}

/// Returns this machine as a PBS host, and the path of PBS's `printjob`. It is `None` if PBS is not configured here.
pub fn pbs_host(machine: &Machine) -> Option<(pbs::Host, PathBuf)> {
    let (commands, mom_home) = pbs_conf::commands().zip(pbs_conf::mom_home())?;
    let host = pbs::Host { name: pbs_conf::mom_name(), mom_home, machine: machine.clone(), is_set_up: false };
    Some((host, commands.join("printjob")))
}

/// Sets or unsets each of `variables` for `command`.
pub fn set_variables(command: &mut Command, variables: Vec<Variable>) {
    for (name, value) in variables {
        match value {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
}

/// Returns the lines of shell that set or unset each of `variables`. A value is quoted, so that it stays text.
pub fn shell_commands(variables: Vec<Variable>) -> String {
    let line = |(name, value): Variable| match value {
        Some(value) => format!("export {name}={}\n", quoted(&value)),
        None => format!("unset {name}\n"),
    };
    variables.into_iter().map(line).collect()
}

/// Waits for `child` to end, and meanwhile sends it the `signals` that this process gets, except SIGCHLD, SIGINT and
/// SIGQUIT. `signals` must include SIGCHLD, which is what ends the wait.
fn wait_passing_on_signals(mut child: Child, mut signals: Signals) -> Result<ExitStatus> {
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        // A terminal sends its own signals to the command as well.
        let to_pass_on = signals.wait().filter(|signal| ![SIGCHLD, SIGINT, SIGQUIT].contains(signal));
        for signal in to_pass_on.filter_map(Signal::from_named_raw) {
            kill_process(Pid::from_child(&child), signal)?;
        }
    }
}
