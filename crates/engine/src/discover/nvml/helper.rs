//! Runs the process that loads NVML, and waits for it no longer than the deadline.

use std::io::{self, BufRead, BufReader, Read};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use kernel::trust::TrustError;
use model::config::NvidiaConfig;
use model::inventory::PciAddress;

use super::Report;
use crate::Engine;

/// The hidden subcommand of `gpufence` that is the helper.
pub const SUBCOMMAND: &str = "nvml-report";
const MAX_ANSWER_BYTES: u64 = 1 << 20;
/// The part of an event's time that is kept for the reads which follow NVML's answer.
const TIME_AFTER_NVML: Duration = Duration::from_secs(1);

/// Why the library has no `gpufence` command that it may run.
#[derive(Debug, thiserror::Error)]
pub enum CommandError {
    #[error("cannot find the gpufence command, because the path of libgpufence.so is unknown")]
    LibraryNotFound,
    #[error("{} is missing, and the library needs that command; install gpufence again", .0.display())]
    Missing(PathBuf),
    #[error(transparent)]
    Untrusted(#[from] TrustError),
}

/// Why the helper gave no report.
#[derive(Debug, thiserror::Error)]
pub enum HelperError {
    #[error("cannot run {}: {cause}", command.display())]
    CannotRun { command: PathBuf, cause: io::Error },
    #[error(
        "NVML did not answer within {seconds} s; if it is only slow, enable persistence mode or raise nvidia.timeout_seconds"
    )]
    TimedOut { seconds: u64 },
    #[error(
        "NVML did not answer within {seconds} s, which is all that the scheduler allows here; if it is only slow, enable persistence mode"
    )]
    EventTimedOut { seconds: u64 },
    #[error("the process that asks NVML ended without an answer; see whether nvidia-smi works")]
    NoAnswer,
    #[error("NVML's report is garbled: {0}")]
    Garbled(#[from] serde_json::Error),
}

/// How to start the helper.
pub struct Helper<'a> {
    /// The engine whose deadline limits the wait.
    pub(crate) engine: &'a Engine,
    pub(crate) command: Result<PathBuf, CommandError>,
    pub(crate) config: &'a NvidiaConfig,
    /// Whether the helper inherits the environment. A person's `LD_LIBRARY_PATH` counts, but a scheduler's does not.
    pub(crate) keep_environment: bool,
}

impl Helper<'_> {
    /// Runs the helper and returns its report on the GPUs in `only`, or on all if that is empty. A failure or a timeout
    /// gives a report with that error and no device.
    pub(super) fn ask(&self, only: &[PciAddress]) -> Report {
        match &self.command {
            Ok(command) => self.run(command, only).unwrap_or_else(Report::failure),
            Err(error) => Report::failure(error),
        }
    }

    /// Runs `command` as the helper, and parses its answer. It waits for NVML's timeout, or less if the engine's
    /// deadline is nearer, but at least one second.
    fn run(&self, command: &Path, only: &[PciAddress]) -> Result<Report, HelperError> {
        let time_left = self.engine.time_for(self.config.timeout() + TIME_AFTER_NVML);
        let seconds = time_left.saturating_sub(TIME_AFTER_NVML).as_secs().max(1);
        match self.read_answer(command, seconds, only) {
            Ok(answer) if answer.is_empty() => Err(HelperError::NoAnswer),
            Ok(answer) => Ok(serde_json::from_str(&answer)?),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                // Raising the setting would not help if the event's deadline has cut the wait much shorter.
                let was_cut_short = time_left + TIME_AFTER_NVML < self.config.timeout();
                Err(match was_cut_short {
                    true => HelperError::EventTimedOut { seconds },
                    false => HelperError::TimedOut { seconds },
                })
            }
            Err(cause) => Err(HelperError::CannotRun { command: command.to_owned(), cause }),
        }
    }

    /// Starts the helper and returns the first line that it prints, which is empty if it ends without one. The error is
    /// `WouldBlock` after `seconds` of silence. The helper is neither killed nor waited for.
    fn read_answer(&self, command: &Path, seconds: u64, only: &[PciAddress]) -> io::Result<String> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_read_timeout(Some(Duration::from_secs(seconds)))?;
        let mut starter = Command::new(command);
        // The command behaves differently under another name.
        starter.arg0("gpufence");
        if !self.keep_environment {
            starter.env_clear();
        }
        starter.args([SUBCOMMAND, "--detach", "--unless-stuck", "--timeout", &seconds.to_string()]);
        starter.arg("--library").arg(self.config.library());
        starter.args(only.iter().map(|address| format!("--only={address}")));
        starter.stdin(Stdio::null()).stdout(OwnedFd::from(theirs)).stderr(Stdio::null());
        // This process only starts the real helper and ends, so that init inherits a helper that is stuck in the
        // driver. The wait fails if the host's own SIGCHLD handling was quicker.
        let _ = starter.spawn()?.wait();
        drop(starter);

        // The end of the output is not waited for, since closing a GPU can take seconds.
        let mut answer = String::new();
        BufReader::new(ours.take(MAX_ANSWER_BYTES)).read_line(&mut answer)?;
        Ok(answer)
    }
}
