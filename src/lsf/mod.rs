//! The adapter for LSF, which counts units and never says which a job has.
//!
//! The [`elim`] reports the totals. LSF's daemons live in a cgroup where no GPU opens. A job's unprivileged
//! [`hooks`] call a root [`service`], which asks LSF what the job reserved, and has the engine choose units and
//! admit the job.
//!
//! That cgroup is called the denial. A run is one start of a job, which LSF may requeue and start again. A share is
//! what a job has on one of its hosts.

mod audit;
mod bjobs;
mod claim;
mod cluster;
mod commands;
pub mod daemons;
mod earlier;
pub mod elim;
#[allow(unsafe_code)]
mod entry;
pub mod esub;
mod granting;
pub mod hooks;
pub mod protocol;
mod record;
mod refused_job;
pub mod requirement;
pub mod resources;
pub mod service;
mod share;
pub mod starter;
pub mod usage_note;
mod volclava;
mod waiting;

use std::time::Duration;

use engine::ledger::{Job, Marker, RunNumber, SchedulerName};
use engine::{Engine, Refusal};
use kernel::lock::FileLock;
use kernel::process::{self, Process};

use protocol::JobId;

/// The name under which LSF's jobs are in the ledger.
pub const SCHEDULER: SchedulerName = SchedulerName::new("lsf");
/// The texts by which our `PRE_EXEC` and our job starter are recognised among the settings of a queue.
pub const PRE_EXEC_MARKER: &str = "gpufence lsf pre-exec";
pub const STARTER_MARKER: &str = "lsf/starter.sh";
/// The name of the file that the service keeps locked while it runs.
const SERVICE_LOCK: &str = "lsf.lock";
/// How long we wait for one of LSF's commands.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(20);
/// What a caller is told after a panic, whose own message is in the log.
const INTERNAL_ERROR: &str = "internal error in gpufence; please report it with the log of gpufence-lsf";

/// Takes the lock that the service holds for as long as it runs. If the service has it, this fails at once with the
/// message `if_running`.
fn take_service_lock(engine: &Engine, if_running: &str) -> Result<FileLock, Refusal> {
    match FileLock::exclusive(&engine.folders().run.join(SERVICE_LOCK), Duration::ZERO) {
        Err(error) if error.is_timeout() => Err(Refusal::blaming_node(if_running)),
        lock => Ok(lock?),
    }
}

/// Returns the name under which the run of job `id` that began with the process `first` is in the ledger.
fn ledger_job(id: JobId, first: &Process) -> Job {
    Job::started_by(SCHEDULER, id, first.pid, first.started)
}

/// Returns the name under which this host's share of job `id` is in the ledger, if it began with the task `first` and not
/// with the job's own command. Such a share has no process between its tasks.
fn ledger_share(id: JobId, first: &Process) -> Job {
    Job { marker: Some(Marker::UntilReleased), ..Job::new(SCHEDULER, id, RunNumber(first.started)) }
}

/// Whether `job` is a run of LSF's job `id`.
fn is_run_of(job: &Job, id: JobId) -> bool {
    job.scheduler == SCHEDULER && job.id == id.to_string()
}

/// Returns how long ago a run began on this host. Its number is the start time of its first process.
fn age_of(job: &Job) -> Duration {
    process::age(job.run.0)
}

/// Whether a run has no first process that could show it to be alive. Either that process is certainly gone, or the run
/// is a share that began with a task. Neither proves that the run is over.
fn lacks_a_first_process(job: &Job) -> bool {
    job.lasts_until_released()
        || matches!(job.marker, Some(Marker::FirstProcess { pid, started }) if process::is_gone(pid, started))
}
