//! Holds slurmd back until the node has the units that it is configured with.
//!
//! `slurmd -G` finds its configuration as slurmd would, whether in a file, on the controller or in `--conf`, and
//! loads the plugin. The plugin then writes its verdict to a file that [`wait`] has named in the environment.

use std::ffi::OsString;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, io};

use kernel::command;
use kernel::stored::Format;
use rustix::fs::{MemfdFlags, memfd_create};

/// The variable that names the file for the plugin's verdict.
const VERDICT_VARIABLE: &str = "GPUFENCE_READINESS_FILE";
/// The verdict is why the node is not ready, or `None` if it is.
const VERDICT_FORMAT: Format<Option<String>> = Format::new(1);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
const MAX_OUTPUT_BYTES: u64 = 64 << 20;

/// Why slurmd should not start yet.
#[derive(Debug, thiserror::Error)]
pub enum Delay {
    /// The plugin's verdict.
    #[error("{0}")]
    NotReady(String),
    /// The last line that `slurmd -G` printed when it failed, as it does while a file in gres.conf is missing.
    #[error("{0}")]
    SlurmdFailed(String),
    #[error("cannot run {}: {cause}", slurmd.display())]
    CannotRun { slurmd: PathBuf, cause: io::Error },
}

/// Runs `slurmd -G` with `options`, with pauses of a second, until the node is ready, and calls `report` whenever the
/// cause of delay changes. It fails with the last cause after `timeout`, or at once if slurmd cannot be run. A slurmd
/// that succeeds without loading the plugin counts as ready.
pub fn wait(
    slurmd: &Path,
    options: &[OsString],
    timeout: Duration,
    report: impl Fn(&Delay),
) -> Result<(), Delay> {
    let deadline = Instant::now() + timeout;
    let mut last_delay: Option<Delay> = None;
    loop {
        let delay = match ask_slurmd(slurmd, options, deadline.saturating_duration_since(Instant::now())) {
            Ok(None) => return Ok(()),
            Ok(Some(delay)) => delay,
            Err(cause) => {
                return Err(last_delay.unwrap_or(Delay::CannotRun { slurmd: slurmd.to_owned(), cause }));
            }
        };
        if Instant::now() + RETRY_INTERVAL >= deadline {
            return Err(delay);
        }
        if last_delay.is_none_or(|last| last.to_string() != delay.to_string()) {
            report(&delay);
        }
        last_delay = Some(delay);
        std::thread::sleep(RETRY_INTERVAL);
    }
}

/// Runs `slurmd -G` once, and returns the plugin's reason why the node is not ready, or else slurmd's last line if it
/// failed. Otherwise it returns `None`, even if the plugin was not loaded. It is an error if slurmd cannot be run or
/// outlasts `timeout`.
fn ask_slurmd(slurmd: &Path, options: &[OsString], timeout: Duration) -> io::Result<Option<Delay>> {
    // The file is in memory and has no name of its own, so nothing is left behind and no user can plant one.
    let file = memfd_create("verdict", MemfdFlags::CLOEXEC)?;
    let path = format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd());
    let mut print_gres = Command::new(slurmd);
    print_gres.arg("-G").args(options).env(VERDICT_VARIABLE, &path);
    let output = command::output(&mut print_gres, timeout, MAX_OUTPUT_BYTES)?;
    // The file stays empty if slurmd has not loaded the plugin.
    let verdict = VERDICT_FORMAT.decode(&fs::read(path)?).ok().flatten();
    let log = String::from_utf8_lossy(&output.stderr);
    let failure = || Delay::SlurmdFailed(log.lines().last().unwrap_or("slurmd -G failed").to_owned());
    Ok(verdict.map(Delay::NotReady).or_else(|| (!output.status.success()).then(failure)))
}

/// Tells a [`wait`] that has started this `slurmd -G` why the node is not ready, or with `None` that it is. It does
/// nothing if there is no such caller. A failure to write is only logged.
pub(super) fn report_verdict(not_ready: Option<String>) {
    if let Some(path) = std::env::var_os(VERDICT_VARIABLE) {
        let written = VERDICT_FORMAT
            .encode(&not_ready)
            .map_err(io::Error::from)
            .and_then(|bytes| fs::write(path, bytes));
        written.unwrap_or_else(|error| {
            log::error!("cannot tell `gpufence slurm-wait` whether the node is ready: {error}")
        });
    }
}
