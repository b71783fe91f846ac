//! Runs another program with a timeout, since a scheduler's command may wait for its server for ever.
//!
//! These functions start threads, so they must not be called inside a scheduler's daemon.

use std::io::{self, Read};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{ChildStdout, Command, Output, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process_group};

/// Runs `command` without input, and returns its status and all that it printed. A failing status is no error.
///
/// It is killed, and that is an error, if its standard output or error is still open after `timeout` or has more than
/// `max_bytes`. Its children are not killed. Once it has closed both, its exit is awaited without a limit.
pub fn output(command: &mut Command, timeout: Duration, max_bytes: u64) -> io::Result<Output> {
    let deadline = Instant::now() + timeout;
    let mut child = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    let readers =
        [read_in_thread(child.stdout.take(), max_bytes), read_in_thread(child.stderr.take(), max_bytes)];
    let collect = |reader: &mpsc::Receiver<io::Result<Vec<u8>>>| {
        reader
            .recv_timeout(deadline.saturating_duration_since(Instant::now()))
            .unwrap_or_else(|_| Err(timed_out(timeout)))
    };
    let streams = collect(&readers[0]).and_then(|stdout| Ok((stdout, collect(&readers[1])?)));
    if streams.is_err() {
        let _ = child.kill();
    }
    let status = child.wait()?;
    streams.map(|(stdout, stderr)| Output { status, stdout, stderr })
}

/// Runs `command` without input, lets `read` consume its output as it comes, and returns the result of `read`. After
/// `timeout` its whole process group is killed, and the error is `TimedOut`. If it fails otherwise, the error has the
/// last line of its standard error, or else its status. Death by SIGPIPE counts as success.
pub fn stream<T>(
    command: &mut Command,
    timeout: Duration,
    read: impl FnOnce(ChildStdout) -> T,
) -> io::Result<T> {
    // The command gets a process group of its own, so that a timeout also kills a wrapper's children, which would
    // keep the pipe open.
    command.process_group(0).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn()?;
    let (errors, group) = (read_in_thread(child.stderr.take(), 1 << 20), Pid::from_child(&child));
    let (done, waiting) = mpsc::channel::<()>();
    let watchdog = std::thread::spawn(move || {
        let is_late = waiting.recv_timeout(timeout) == Err(mpsc::RecvTimeoutError::Timeout);
        is_late && kill_process_group(group, Signal::KILL).is_ok()
    });
    let value = child.stdout.take().map(read);
    let (status, errors) = (child.wait()?, errors.recv_timeout(Duration::from_secs(1)));
    drop(done);
    if watchdog.join().unwrap_or(false) {
        return Err(timed_out(timeout));
    }
    // The command dies of a closed pipe if `read` has stopped early. The result of `read` then says why.
    value.filter(|_| status.success() || status.signal() == Some(libc::SIGPIPE)).ok_or_else(|| {
        let errors = errors.ok().and_then(Result::ok).unwrap_or_default();
        let last = String::from_utf8_lossy(&errors).lines().last().map(str::to_owned);
        io::Error::other(last.unwrap_or_else(|| status.to_string()))
    })
}

/// Makes the error for a command that has used up its `timeout`.
fn timed_out(timeout: Duration) -> io::Error {
    io::Error::new(io::ErrorKind::TimedOut, format!("it did not answer within {} s", timeout.as_secs()))
}

/// Starts a thread that reads `stream` to its end and sends the bytes, or an error if there are over `max_bytes`. A
/// `stream` of `None` counts as empty.
fn read_in_thread(
    stream: Option<impl Read + Send + 'static>,
    max_bytes: u64,
) -> mpsc::Receiver<io::Result<Vec<u8>>> {
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || {
        let mut bytes = Vec::new();
        let read = stream.map_or(Ok(0), |stream| stream.take(max_bytes + 1).read_to_end(&mut bytes));
        let too_much =
            || io::Error::other(format!("it printed more than the limit of {} MiB", max_bytes >> 20));
        sender
            .send(read.and_then(|length| if length as u64 > max_bytes { Err(too_much()) } else { Ok(bytes) }))
    });
    receiver
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_that_hangs_or_never_stops_printing_is_ended() {
        let error = |program, seconds| {
            output(Command::new(program).arg("1000"), Duration::from_secs(seconds), 1 << 20)
                .unwrap_err()
                .to_string()
        };
        assert_eq!(error("sleep", 0), "it did not answer within 0 s");
        assert_eq!(error("yes", 100), "it printed more than the limit of 1 MiB");
    }
}
