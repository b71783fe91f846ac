//! The keeper: a process that takes holds in the background, and lasts only while some are missing.
//!
//! Neither the health check nor slurmstepd can take a hold. slurmd launches nothing until its first health check has
//! ended, and a job's units are not free until its slurmstepd has. So each pauses the node and leaves a request.

use std::io;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use engine::Engine;
use engine::node::Caller;
use kernel::lock::FileLock;

use super::notes::Notes;
use super::pause::{self, NO_JOB, Pause};
use super::{Obstacle, Occasion};
use crate::machine::Machine;
use crate::slurm::controller::Controller;

/// The hidden subcommand of `gpufence` that is the keeper, and with `--after JOB` pauses the node for it.
pub const SUBCOMMAND: &str = "slurm-hold";
/// How often the keeper looks for a request. That asks Slurm nothing.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How long a job may go on after its last step on this node has ended, before we assume that it has more steps.
const END_TIMEOUT: Duration = Duration::from_secs(3);
/// How long a job that has ended may take to give its units back.
const EPILOG_TIMEOUT: Duration = Duration::from_secs(60);

/// Whether the keeper runs now.
pub fn is_running(engine: &Engine) -> bool {
    FileLock::is_taken(&lock_path(engine))
}

/// Starts the keeper, unless it runs. This is for a `gpufence` process outside any job.
pub(super) fn start(engine: &Engine) -> io::Result<()> {
    if !is_running(engine) {
        let mut keeper = Command::new("/proc/self/exe");
        // slurmd kills the process group of a health check that has ended.
        keeper.arg0("gpufence").arg(SUBCOMMAND).process_group(0).current_dir("/");
        keeper.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
    }
    Ok(())
}

/// Pauses the node until the keeper has taken the units that `job` is about to leave. It does nothing without a keeper.
/// It also skips a running job that has outlived an earlier step, since a job of many steps would keep the node paused.
pub fn pause_after(job: u32, controller: &Controller) -> Result<(), Obstacle> {
    let engine = &controller.machine.engine;
    if still_running_marker(engine, job).exists() && state_of(job, controller).as_deref() == Some("RUNNING") {
        return Ok(());
    }
    pause::request(engine, job)?;
    // A keeper that ends looks for requests once more, so one that runs now will not miss this one.
    if !is_running(engine) {
        pause::withdraw_request(engine, job);
        return Ok(());
    }
    Pause { engine, commands: &controller.commands }.begin()?;
    // The keeper may have answered the first request before the pause had begun.
    Ok(pause::request(engine, job)?)
}

/// Runs the keeper, which answers each request until no hold is missing. It returns at once if there is another keeper.
pub fn run() {
    let engine = Engine::live();
    // After an upgrade the next health check starts the new program, and after a removal nothing would end this one.
    let is_installed = || std::env::current_exe().is_ok_and(|program| program.exists());
    let has_work =
        || !pause::requests(&engine).is_empty() || (Notes::load(&engine).awaits_jobs && is_installed());
    while has_work() {
        // Whoever asks whether the keeper runs has the lock for a moment.
        let Ok(_lock) = FileLock::exclusive(&lock_path(&engine), POLL_INTERVAL) else { return };
        while has_work() {
            match pause::requests(&engine)[..] {
                [] => std::thread::sleep(POLL_INTERVAL),
                ref jobs => answer(jobs),
            }
        }
    }
}

/// Waits for `jobs` to end, looks at the node anew, and takes what is free. A failure goes to the system's log.
fn answer(jobs: &[u32]) {
    let machine = Machine::with_site_config(Caller::Daemon);
    let (engine, controller) = (&machine.engine, Controller::remembered(&machine));
    let start = Instant::now();
    for &job in jobs {
        while let Some(state) = state_of(job, &controller) {
            match state.as_str() {
                "RUNNING" if start.elapsed() >= END_TIMEOUT => {
                    let _ = pause::touch(still_running_marker(engine, job));
                    break;
                }
                "COMPLETING" if start.elapsed() >= EPILOG_TIMEOUT => break,
                "RUNNING" | "COMPLETING" => std::thread::sleep(POLL_INTERVAL),
                _ => break,
            }
        }
        pause::withdraw_request(engine, job);
    }
    if let Err(error) =
        super::settle(&controller, &machine.node().renew_snapshot_between_checks(), Occasion::Keeper)
    {
        engine.kernel().write_to_system_log(&format!(
            "cannot keep Slurm off a drained or unhealthy GPU: {error}; the next health check tries again"
        ));
    }
}

/// Returns the state of `job`, such as `RUNNING`. There is none for [`NO_JOB`], or if Slurm does not tell it.
fn state_of(job: u32, controller: &Controller) -> Option<String> {
    let options = ["--all", "--noheader", "--format=%A %T", &format!("--jobs={job}")];
    let listed = (job != NO_JOB).then(|| controller.commands.run("squeue", &options).ok())??;
    listed.lines().find_map(|line| line.strip_prefix(&format!("{job} "))).map(str::to_owned)
}

/// Returns the file that exists if `job` has gone on running after the end of its last step on this node.
fn still_running_marker(engine: &Engine, job: u32) -> PathBuf {
    pause::folder(engine).join("going-on").join(job.to_string())
}

/// Returns the file that the keeper has locked while it runs.
fn lock_path(engine: &Engine) -> PathBuf {
    pause::folder(engine).join("keeper.lock")
}
