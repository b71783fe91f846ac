//! `gpufence monitor`: the node's one service. It samples the GPUs, follows their health and, under LSF, grants units.
//!
//! Each of the three has a thread of its own, so that none waits for another.

use std::panic::{self, AssertUnwindSafe};
use std::process::ExitCode;
use std::sync::Once;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use gpufence::lsf::service::Service;
use gpufence::machine::Machine;
use gpufence::usage_notes::NoteSender;
use kernel::lock::FileLock;
use usage::monitor::{Monitor, health};

use crate::{lsf, source};

/// How long we wait for the monitor's lock. A command that tests whether the monitor runs holds that lock for a moment.
const LOCK_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a part waits before it starts again after an internal error.
const PAUSE_AFTER_PANIC: Duration = Duration::from_secs(10);
/// The pause between two searches for LSF's daemon doubles from the first of these to the second, since a search reads
/// all of /proc and most nodes have no LSF.
const FIRST_SEARCH_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_SEARCH_PAUSE: Duration = Duration::from_secs(600);

// The command line of `gpufence monitor`.
#[derive(clap::Args)]
pub struct Arguments {
    /// Give LSF's jobs their units from the start [default: only after finding that LSF is set up for gpufence]
    #[arg(long)]
    lsf: bool,
}

/// Runs the monitor until it is killed. `load_machine` reads the configuration, and is called again from time to time. It
/// fails unless root runs it outside any job, if another monitor is running, or if `--lsf` is given and that service cannot start.
pub fn main(arguments: &Arguments, load_machine: impl Fn() -> Result<Machine> + Sync) -> Result<ExitCode> {
    ensure!(kernel::users::is_root(), "only root can run the monitor; run this with sudo");
    log::set_max_level(log::LevelFilter::Info);
    kernel::fence::denial::step_outside()?;
    source::require_outside_fence()?;
    let first = load_machine()?;
    let _lock = match FileLock::exclusive(&first.engine.monitor_lock_path(), LOCK_TIMEOUT) {
        Err(error) if error.is_timeout() => bail!("the monitor is running already"),
        lock => lock?,
    };
    let service = arguments.lsf.then(lsf::start_service).transpose()?;
    // Only a file that `--config` names can fail to load, and then its first version stays in use.
    let machine = || load_machine().unwrap_or_else(|_| first.clone());
    let notes = NoteSender::start()?;
    lsf::tell_systemd_of_readiness()?;
    log::info!("sampling every {} s", first.config.usage.interval().as_secs());
    std::thread::scope(|scope| {
        scope.spawn(|| service.unwrap_or_else(start_service_once_lsf_is_set_up).serve());
        scope.spawn(|| keep_running(|| std::thread::sleep(health::check_if_due(&machine()))));
        keep_running(|| Monitor::new(&machine, &|job| notes.send(job)).run())
    })
}

/// Waits until this host runs an LSF that is set up for gpufence, and then starts the grant service. If that fails, as it
/// does while `gpufence lsf service` is running, it is logged once and tried again later.
///
/// LSF alone is not enough, since the service closes the GPUs to every job that does not ask it for units.
fn start_service_once_lsf_is_set_up() -> Service {
    let (mut pause, first_failure) = (FIRST_SEARCH_PAUSE, Once::new());
    loop {
        match lsf::is_set_up_here().then(lsf::start_service) {
            Some(Ok(service)) => return service,
            Some(Err(error)) => first_failure
                .call_once(|| log::warn!("the monitor does not grant units to LSF's jobs yet: {error}")),
            None => {}
        }
        std::thread::sleep(pause);
        pause = LONGEST_SEARCH_PAUSE.min(2 * pause);
    }
}

/// Calls `part` again and again. A panic in it, which has been printed already, ends neither it nor the other parts.
fn keep_running(part: impl Fn()) -> ! {
    loop {
        if panic::catch_unwind(AssertUnwindSafe(&part)).is_err() {
            std::thread::sleep(PAUSE_AFTER_PANIC);
        }
    }
}
