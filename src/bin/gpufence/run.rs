//! `gpufence run`

use std::ffi::OsString;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitCode, ExitStatus};
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use gpufence::fence::verify::DeviceFiles;
use gpufence::fence::{Cgroup, Hierarchy, denial};
use gpufence::grant::Grant;
use gpufence::ledger::admission::{Place, Request};
use gpufence::ledger::{Job, Scheduler, release};
use gpufence::node::Node;
use rustix::process::{Pid, Signal, kill_process};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::Signals;

use crate::output;

#[derive(clap::Args)]
pub struct Arguments {
    /// The units that the command may open, such as gpu0p1,gpu2 [default: none]
    #[arg(long, value_name = "NAMES")]
    units: Vec<String>,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

pub fn main(arguments: &Arguments, node: &Node) -> Result<ExitCode> {
    ensure!(rustix::process::geteuid().is_root(), "only root can make a fence");
    denial::step_outside()?;
    let inventory = node.for_launch()?;
    let grant = Grant::from_names(&inventory, &arguments.units.join(","))?;
    let mut command = Command::new(&arguments.command[0]);
    command.args(&arguments.command[1..]);
    let cannot_run = || format!("cannot run {:?}", arguments.command[0]);
    if inventory.is_empty() {
        return Err(command.exec()).with_context(cannot_run);
    }
    for (name, value) in grant.variables(&grant, node.config.nvidia.visible_devices) {
        match value {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }

    // Caught from here on, so that we live to remove the cgroup.
    let signals = Signals::new([SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2])?;
    let home = denial::outside(Hierarchy::find()?.own_cgroup()?);
    // Process ids come round again.
    let run = SystemTime::UNIX_EPOCH.elapsed()?.as_millis() as u64;
    let job = Job { scheduler: Scheduler::Run, id: std::process::id().to_string(), run, witness: None };
    let status = (|| {
        let (place, files) = (Place::Below(home.clone()), &DeviceFiles::find()?);
        Request { node: &inventory, job: &job, grant: &grant, place, files, leader: None }
            .admit(Cgroup::enter)?;
        let child = command.spawn();
        home.enter()?;
        wait(child.with_context(cannot_run)?, signals)
    })();
    // Earlier runs may have been killed, or left processes behind.
    let is_vacant =
        release::forget_if_vacant(&job).and_then(|is_vacant| release::sweep().map(|()| is_vacant));
    if is_vacant.is_ok_and(|is_vacant| !is_vacant) {
        output::complain("processes that the command left behind stay fenced, and keep its units");
    }
    let status = status?;
    Ok(ExitCode::from(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8))
}

fn wait(mut child: std::process::Child, mut signals: Signals) -> Result<ExitStatus> {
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
