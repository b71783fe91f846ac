//! Holds slurmd back until the node has the units that it is configured with.
//!
//! `slurmd -G` finds its configuration as slurmd would, in a file, on the controller or in `--conf`,
//! and has the plugin judge it.

use std::ffi::OsString;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use crate::os::deadline;

/// The plugin logs one of these, and then the cause, while it is worth waiting.
pub const WITHDRAWN: &str = "this node offers no GPUs: ";
pub const NOT_READY: &str = "this node is not ready for GPU jobs: ";
const PAUSE: Duration = Duration::from_secs(1);

/// `report` is told of each new cause of delay. The error is the last of them.
pub fn wait(
    slurmd: &Path,
    options: &[OsString],
    patience: Duration,
    report: impl Fn(&str),
) -> Result<(), String> {
    let end = Instant::now() + patience;
    let mut last_cause = None;
    loop {
        let left = end.saturating_duration_since(Instant::now());
        let cause = match deadline::output(Command::new(slurmd).arg("-G").args(options), left, 64 << 20) {
            Ok(output) => objection(&String::from_utf8_lossy(&output.stderr), output.status.success()),
            Err(error) => {
                return Err(last_cause.unwrap_or(format!("cannot run {}: {error}", slurmd.display())));
            }
        };
        let Some(cause) = cause else { return Ok(()) };
        if Instant::now() + PAUSE >= end {
            return Err(cause);
        }
        if last_cause.as_ref() != Some(&cause) {
            report(&cause);
        }
        last_cause = Some(cause);
        std::thread::sleep(PAUSE);
    }
}

/// slurmd itself fails while a file that gres.conf names is missing.
fn objection(log: &str, succeeded: bool) -> Option<String> {
    let ours =
        log.lines().find_map(|line| Some(line.split_once(WITHDRAWN).or(line.split_once(NOT_READY))?.1));
    ours.or_else(|| (!succeeded).then(|| log.lines().last().unwrap_or("slurmd -G failed"))).map(str::to_owned)
}
