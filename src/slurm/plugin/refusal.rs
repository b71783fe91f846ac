//! Why a step may not run, and what follows for the node and the job.

use std::process::{Command, Stdio};

use rustix::io::Errno;

use crate::discover::Mishap;
use crate::fence::FenceError;
use crate::ffi;
use crate::os::tree::ReadError;
use crate::slurm::controller::{self, CONF_VARIABLE, Drain, NODE_VARIABLE};

pub const NEEDS_DEVICE_CGROUP: &str = "jobs cannot be fenced without task/cgroup in slurm.conf's TaskPlugin and ConstrainDevices=yes in cgroup.conf";
/// What a job's own limits or its end can make a system call fail with.
const ERRORS_OF_A_JOB: [Errno; 7] =
    [Errno::NOMEM, Errno::AGAIN, Errno::MFILE, Errno::NOENT, Errno::NODEV, Errno::SRCH, Errno::BUSY];

/// The cause of a refusal, by who is to blame.
#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    /// The job can have caused it. If the node has, the health check finds that out.
    #[error("{0}")]
    Job(String),
    /// The configuration keeps a GPU from new jobs, which is no fault of the job or of the hardware.
    #[error("{0}")]
    Barred(String),
    /// The next job would fare no better, until the fault has passed or been mended.
    #[error("{0}")]
    Node(String),
    /// One of the job's GPUs has failed.
    #[error("{0}")]
    Damaged(String),
}

impl Refusal {
    /// How the node is to be drained, if at all.
    pub fn drain(&self) -> Option<Drain> {
        match self {
            Self::Job(_) | Self::Barred(_) => None,
            Self::Node(_) => Some(Drain::UntilItPasses),
            Self::Damaged(_) => Some(Drain::UntilResumed),
        }
    }
}

impl From<FenceError> for Refusal {
    fn from(error: FenceError) -> Self {
        let may_be_the_jobs = match &error {
            FenceError::Frozen(_) | FenceError::NoAnswer(_) | FenceError::Ended(_) => true,
            FenceError::Kernel { cause, .. } => {
                Errno::from_io_error(cause).is_some_and(|number| ERRORS_OF_A_JOB.contains(&number))
            }
            _ => false,
        };
        if may_be_the_jobs { Self::Job(error.to_string()) } else { Self::Node(error.to_string()) }
    }
}

impl From<ReadError> for Refusal {
    fn from(error: ReadError) -> Self {
        Self::Node(error.to_string())
    }
}

impl From<Mishap> for Refusal {
    fn from(mishap: Mishap) -> Self {
        match mishap {
            Mishap::Lost(_) => Self::Damaged(mishap.to_string()),
            Mishap::Changed(_) => {
                Self::Node(format!("{mishap}; restart slurmd, whose log will give the right Gres= line"))
            }
        }
    }
}

/// Drains the node before the step ends, so that it is given no other job, and requeues `job`. Tells whether
/// there was a job, and it went back into the queue.
pub fn tell_controller(cause: &str, drain: Option<Drain>, job: Option<u32>) -> bool {
    if drain.is_none() && job.is_none() {
        return false;
    }
    let ask = || {
        // These are slurmstepd's own variables, not the job's.
        let kept = [NODE_VARIABLE, CONF_VARIABLE].map(|name| Some((name, std::env::var_os(name)?)));
        let mut command = Command::new(ffi::own_command()?);
        command.env_clear().envs(kept.into_iter().flatten()).current_dir("/").stdin(Stdio::null());
        command
            .arg(controller::SUBCOMMAND)
            .args(drain.map(|drain| format!("--drain={}", drain.name())))
            .args(job.map(|job| format!("--requeue={job}")))
            .args(["--", cause]);
        // The command gives each of its calls to Slurm a timeout.
        command.output().map_err(|error| format!("cannot run gpufence to tell the controller: {error}"))
    };
    let output = ask().inspect_err(|error| log::error!("{error}"));
    output.is_ok_and(|output| {
        String::from_utf8_lossy(&output.stderr)
            .lines()
            .for_each(|line| log::warn!("{}", line.trim_start_matches("gpufence: ")));
        job.is_some() && output.status.success()
    })
}
