//! `gpufence run`

use std::ffi::OsString;
use std::fs;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitCode, ExitStatus};

use anyhow::{Context, Result, ensure};
use gpufence::config::Config;
use gpufence::fence::verify::{self, DeviceFiles};
use gpufence::fence::{self, Cgroup, Hierarchy};
use gpufence::grant::Grant;
use rustix::io::Errno;
use rustix::process::{Pid, Signal, kill_process, test_kill_process};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::Signals;

use crate::{node, output};

const CGROUP_PREFIX: &str = "gpufence-run-";

#[derive(clap::Args)]
pub struct Arguments {
    /// The units that the command may open, such as gpu0p1,gpu2 [default: none]
    #[arg(long, value_name = "NAMES")]
    units: Vec<String>,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

pub fn main(arguments: &Arguments, config: &Config) -> Result<ExitCode> {
    ensure!(rustix::process::geteuid().is_root(), "only root can make a fence");
    let inventory = node::for_launch(config)?;
    let grant = Grant::from_names(&inventory, &arguments.units.join(","))?;
    let mut command = Command::new(&arguments.command[0]);
    command.args(&arguments.command[1..]);
    let cannot_run = || format!("cannot run {:?}", arguments.command[0]);
    if inventory.is_empty() {
        return Err(command.exec()).with_context(cannot_run);
    }
    for (name, value) in grant.variables(&grant, config.nvidia.visible_devices) {
        match value {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }

    // Caught from here on, so that we live to remove the cgroup.
    let signals = Signals::new([SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2])?;
    // Below our own cgroup, so that whatever restricts us restricts the command too.
    let home = Hierarchy::find()?.cgroup_of(std::process::id())?;
    remove_abandoned(&home);
    let fenced = OwnCgroup(home.create_child(&format!("{CGROUP_PREFIX}{}", std::process::id()))?);
    fence::apply(&fenced.0, &grant.rules())?;
    verify::require_no_breach(&grant, &DeviceFiles::find()?.observe_inside(&fenced.0, &grant)?)?;

    fenced.0.enter()?;
    let child = command.spawn();
    home.enter()?;
    let status = wait(child.with_context(cannot_run)?, signals)?;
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

struct OwnCgroup(Cgroup);

impl Drop for OwnCgroup {
    fn drop(&mut self) {
        if fs::remove_dir(&self.0.path).is_err() {
            output::complain(&format!(
                "processes that the command left behind stay fenced in {}",
                self.0.path.display()
            ));
        }
    }
}

/// Removes the cgroups of earlier runs that were killed or left processes behind. The kernel
/// refuses while a process is still inside.
fn remove_abandoned(home: &Cgroup) {
    for entry in fs::read_dir(&home.path).into_iter().flatten().flatten() {
        let owner = entry.file_name().to_str().and_then(|name| {
            Pid::from_raw(name.strip_prefix(CGROUP_PREFIX)?.parse::<u32>().ok()?.try_into().ok()?)
        });
        if owner
            .is_some_and(|pid| pid == rustix::process::getpid() || test_kill_process(pid) == Err(Errno::SRCH))
        {
            let _ = fs::remove_dir(entry.path());
        }
    }
}
