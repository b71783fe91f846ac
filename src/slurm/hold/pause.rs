//! Keeps other jobs from starting on the node for the moment that it takes to get a hold.
//!
//! The pause is a reservation for root, since no job of ours could start on a drained node. It ends by itself if the
//! process that should end it is killed. Whoever begins a pause for the keeper leaves a request, and the pause lasts
//! while there is one.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use engine::Engine;
use kernel::files::{self, WriteError};
use kernel::lock::FileLock;

use super::{Obstacle, jobs};
use crate::slurm::commands::{Commands, ControllerError};

/// How long a pause lasts at most, in Slurm's notation.
const DURATION: &str = "3minutes";
/// How long to wait for another process that is beginning or ending the pause.
const LOCK_TIMEOUT: Duration = Duration::from_secs(10);
/// Stands for a job's id in a request that is about no job.
pub const NO_JOB: u32 = 0;

/// The node's pause.
pub struct Pause<'a> {
    pub engine: &'a Engine,
    pub commands: &'a Commands<'a>,
}

impl Pause<'_> {
    /// Begins the pause, or lets one that has begun last longer. Running jobs go on.
    pub fn begin(&self) -> Result<(), Obstacle> {
        let _lock = self.lock()?;
        touch(paused_marker(self.engine))?;
        let (name, end) = (self.reservation(), format!("endtime=now+{DURATION}"));
        let nodes = format!("nodes={}", self.commands.node_name());
        let settings = [&nodes, "users=root", "starttime=now", &end, "flags=ignore_jobs,overlap,flex"];
        let created = self.commands.run("scontrol", &[&["create", &name], &settings[..]].concat());
        created.or_else(|error| self.commands.run("scontrol", &["update", &name, &end]).or(Err(error)))?;
        Ok(())
    }

    /// Ends the pause if one may have begun, unless the keeper has a request.
    pub fn end(&self) -> Result<(), Obstacle> {
        if !may_have_begun(self.engine) {
            return Ok(());
        }
        let _lock = self.lock()?;
        if requests(self.engine).is_empty() {
            match self.commands.run("scontrol", &["delete", &self.reservation()]) {
                // Slurm calls a reservation "invalid" if it does not exist.
                Err(ControllerError::Failed { message, .. }) if message.contains("invalid") => {}
                deleted => _ = deleted?,
            }
            let _ = fs::remove_file(paused_marker(self.engine));
        }
        Ok(())
    }

    /// Returns the setting that names the reservation.
    fn reservation(&self) -> String {
        format!("reservationname={}", jobs::name(self.commands))
    }

    /// Takes the lock under which the pause begins and ends.
    fn lock(&self) -> Result<FileLock, WriteError> {
        FileLock::exclusive(&folder(self.engine).join("pause.lock"), self.engine.time_for(LOCK_TIMEOUT))
    }
}

/// Returns the file that exists from before the pause begins until it has ended.
fn paused_marker(engine: &Engine) -> PathBuf {
    folder(engine).join("paused")
}

/// Whether the reservation may exist.
pub fn may_have_begun(engine: &Engine) -> bool {
    paused_marker(engine).exists()
}

/// Asks the keeper to look at the node once `job`, which may be [`NO_JOB`], has left it.
pub fn request(engine: &Engine, job: u32) -> Result<(), WriteError> {
    touch(request_path(engine, job))
}

/// Returns the jobs for which the keeper has a request.
pub fn requests(engine: &Engine) -> Vec<u32> {
    let names = files::read_names(&folder(engine).join("requests")).unwrap_or_default();
    names.iter().filter_map(|name| name.parse().ok()).collect()
}

/// Takes the request for `job` away.
pub fn withdraw_request(engine: &Engine, job: u32) {
    let _ = fs::remove_file(request_path(engine, job));
}

/// Returns the folder for the locks and marks of holds.
pub fn folder(engine: &Engine) -> PathBuf {
    engine.folders().run.join("slurm-hold")
}

/// Returns the file that stands for the request about `job`.
fn request_path(engine: &Engine, job: u32) -> PathBuf {
    folder(engine).join("requests").join(job.to_string())
}

/// Makes an empty file, with its folder if that is missing.
pub fn touch(path: PathBuf) -> Result<(), WriteError> {
    let created = files::create_with(fs::File::options().append(true).create(true), &path);
    created.map(drop).map_err(|cause| WriteError { path, cause })
}
