//! Runs the process that loads NVML, and waits for it no longer than the deadline.

use std::io::{self, BufRead, BufReader, Read};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use super::Report;
use crate::config::NvidiaConfig;
use crate::inventory::PciAddress;
use crate::os::budget;

pub const SUBCOMMAND: &str = "nvml-report";
const MAX_ANSWER_BYTES: u64 = 1 << 20;

pub fn no_answer_within(seconds: u64) -> String {
    format!(
        "NVML did not answer within {seconds} s; if it is only slow, enable persistence mode or raise nvidia.timeout_seconds"
    )
}

pub fn ask(
    command: &Path,
    config: &NvidiaConfig,
    keep_environment: bool,
    only: &[PciAddress],
) -> Result<Report, String> {
    // The reads that follow need a little of the budget too.
    let left = budget::cap(config.timeout() + Duration::from_secs(1)).as_secs();
    let seconds = left.saturating_sub(1).max(1);
    match read_answer(command, config.library(), seconds, keep_environment, only) {
        Ok(answer) if answer.is_empty() => {
            Err("the process that asks NVML ended without an answer".to_owned())
        }
        Ok(answer) => {
            serde_json::from_str(&answer).map_err(|error| format!("NVML's report is garbled: {error}"))
        }
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Err(no_answer_within(seconds)),
        Err(error) => Err(format!("cannot run {}: {error}", command.display())),
    }
}

fn read_answer(
    command: &Path,
    library: &Path,
    seconds: u64,
    keep_environment: bool,
    only: &[PciAddress],
) -> io::Result<String> {
    let (ours, theirs) = UnixStream::pair()?;
    ours.set_read_timeout(Some(Duration::from_secs(seconds)))?;
    let mut starter = Command::new(command);
    // The command is also the elim, by another name.
    starter.arg0("gpufence");
    if !keep_environment {
        starter.env_clear();
    }
    let timeout = seconds.to_string();
    starter.args([SUBCOMMAND, "--detach", "--unless-stuck", "--timeout", &timeout, "--library"]).arg(library);
    starter.args(only.iter().map(|address| format!("--only={address}")));
    starter.stdin(Stdio::null()).stdout(OwnedFd::from(theirs)).stderr(Stdio::null());
    // This process only starts the real one and ends, which leaves to init a process that may be
    // stuck in the driver. The wait fails if the host's own SIGCHLD handling was quicker.
    let _ = starter.spawn()?.wait();
    drop(starter);

    // One line, not end of file: closing a GPU can take seconds.
    let mut answer = String::new();
    BufReader::new(ours.take(MAX_ANSWER_BYTES)).read_line(&mut answer)?;
    Ok(answer)
}
