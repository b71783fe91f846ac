//! Why a step may not run, and what follows for the node and the job.

use std::process::{Command, Stdio};

use crate::fence::FenceError;
use crate::ffi;
use crate::inventory::layout::LayoutChanged;
use crate::os::tree::ReadError;
use crate::slurm::controller::{self, CONF_VARIABLE, NODE_VARIABLE};

pub const NEEDS_DEVICE_CGROUP: &str = "jobs cannot be fenced without task/cgroup in slurm.conf's TaskPlugin and ConstrainDevices=yes in cgroup.conf";

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error(transparent)]
    Fence(#[from] FenceError),
    #[error(transparent)]
    Unreadable(#[from] ReadError),
    #[error("{0}; restart slurmd, whose log will give the right Gres= line")]
    LayoutChanged(#[from] LayoutChanged),
    #[error("{0}")]
    Other(String),
}

/// Drains the node before the step ends, so that it is given no other job. Tells whether `job`, if
/// there is one, went back into the queue.
pub fn drain_and_requeue(cause: &str, job: Option<u32>) -> bool {
    let ask = || {
        // These are slurmstepd's own variables, not the job's.
        let kept = [NODE_VARIABLE, CONF_VARIABLE].map(|name| Some((name, std::env::var_os(name)?)));
        let mut command = Command::new(ffi::own_command()?);
        command.env_clear().envs(kept.into_iter().flatten()).current_dir("/").stdin(Stdio::null());
        command
            .arg(controller::SUBCOMMAND)
            .args(job.map(|job| format!("--requeue={job}")))
            .args(["--", cause]);
        command.output().map_err(|error| format!("cannot run gpufence to drain the node: {error}"))
    };
    let output = ask().inspect_err(|error| log::error!("{error}"));
    output.is_ok_and(|output| {
        String::from_utf8_lossy(&output.stderr)
            .lines()
            .for_each(|line| log::warn!("{}", line.trim_start_matches("gpufence: ")));
        job.is_some() && output.status.success()
    })
}
