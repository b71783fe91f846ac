//! The elim, a program that LSF's load manager (LIM) starts and reads the host's resource values from.
//!
//! It is this command under the name `elim.gpufence`. It ignores its arguments, since those in `ELIMARGS` may
//! be meant for another elim.

use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use engine::node::Caller;
use gpufence::lsf::elim::Wanted;
use gpufence::machine::Machine;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// The exit status that tells LIM that this elim has nothing to report, unless `ELIM_ABORT_VALUE` is set.
const DEFAULT_ABORT_VALUE: u8 = 97;
/// The pause after the first record. LSF allows at most one record in 15 s.
const FIRST_INTERVAL: Duration = Duration::from_secs(15);
/// The pause after each later record, and also how long we wait for its values.
const INTERVAL: Duration = Duration::from_secs(30);
/// NVML's timeout for the first record. Later records use the configured timeout.
const FIRST_NVML_SECONDS: u64 = 1;
/// How long we wait for the values of the first record.
const FIRST_TIMEOUT: Duration = Duration::from_secs(2);

/// Prints a record of the resources that LIM wants at regular intervals, until LIM closes the pipe or sends SIGTERM.
/// Exits at once with the abort value if LIM wants none of our resources. If the values are late, a blank record is
/// printed in their place.
pub fn main() -> ExitCode {
    let variable = |name| std::env::var_os(name).map(|value| value.to_string_lossy().into_owned());
    let Some(wanted) = Wanted::new(variable("LSF_RESOURCES").as_deref()) else {
        return variable("ELIM_ABORT_VALUE")
            .and_then(|value| value.trim().parse().ok())
            .unwrap_or(DEFAULT_ABORT_VALUE)
            .into();
    };
    // Exit on SIGTERM, even if LIM started us with that signal ignored.
    let _ = signal_hook::flag::register_conditional_shutdown(
        signal_hook::consts::SIGTERM,
        0,
        Arc::new(true.into()),
    );

    // Another thread measures, since a driver can hang. LSF needs a record on time, so if the values are late
    // it gets one without units.
    let (request_sender, requests) = mpsc::sync_channel(1);
    let (record_sender, records) = mpsc::channel();
    let to_read = wanted.clone();
    std::thread::spawn(move || {
        requests.iter().try_for_each(|is_first| record_sender.send(measure(&to_read, is_first)))
    });
    let (mut timeout, mut interval) = (FIRST_TIMEOUT, FIRST_INTERVAL);
    loop {
        let _ = request_sender.try_send(timeout == FIRST_TIMEOUT);
        let newest = records.recv_timeout(timeout).map(|record| records.try_iter().last().unwrap_or(record));
        let record = newest.unwrap_or_else(|_| wanted.blank_record());
        if io::stdout().write_all(record.as_bytes()).is_err() || !sleep_while_pipe_is_open(interval) {
            return ExitCode::SUCCESS;
        }
        (timeout, interval) = (INTERVAL, INTERVAL);
    }
}

/// Reads the site's configuration anew, and returns one record for LIM from a recent snapshot or a new discovery. The
/// first record gives NVML a shorter timeout.
fn measure(wanted: &Wanted, is_first: bool) -> String {
    let mut machine = Machine::with_site_config(Caller::Daemon);
    if is_first {
        machine.config.node.nvidia.shorten_timeout(FIRST_NVML_SECONDS);
    }
    wanted.record(&machine)
}

/// Sleeps for `interval` and returns true, or returns false as soon as LIM closes our standard output.
fn sleep_while_pipe_is_open(interval: Duration) -> bool {
    let (deadline, stdout) = (Instant::now() + interval, io::stdout());
    while let Some(left) = deadline.checked_duration_since(Instant::now()) {
        if poll(&mut [PollFd::new(&stdout, PollFlags::empty())], Timespec::try_from(left).ok().as_ref())
            == Ok(1)
        {
            return false;
        }
    }
    true
}
