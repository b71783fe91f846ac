//! The adapter for LSF, which counts units and never says which a job has.
//!
//! The [`elim`] reports the totals. LSF's daemons live in a cgroup where no GPU opens. A job's unprivileged
//! [`hooks`] call a root [`service`], which asks LSF what the job reserved, and has the engine choose units and
//! admit the job.

mod audit;
mod bjobs;
pub mod daemons;
mod earlier;
pub mod elim;
#[allow(unsafe_code)]
mod entry;
mod granting;
pub mod hooks;
pub mod protocol;
pub mod requirement;
pub mod resources;
pub mod service;
mod volclava;

use std::time::Duration;

use engine::ledger::{Job, Marker, SchedulerName};
use kernel::process::{self, Process};

use protocol::JobId;

/// The name under which LSF's jobs are in the ledger.
pub const SCHEDULER: SchedulerName = SchedulerName::new("lsf");
/// How long we wait for bjobs or bpost.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(20);

/// Returns the name under which the run of job `id` that began with the process `first` is in the ledger.
fn ledger_job(id: JobId, first: &Process) -> Job {
    Job::started_by(SCHEDULER, id, first.pid, first.started)
}

/// Whether the first process of a run is known, and is certainly gone. That alone does not show that the run is over.
fn has_lost_its_first_process(job: &Job) -> bool {
    matches!(job.marker, Some(Marker::FirstProcess { pid, started }) if process::is_gone(pid, started))
}
