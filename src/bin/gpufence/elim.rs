//! `elim.gpufence`, which is this command under another name. It takes no arguments, since those in
//! `ELIMARGS` may be meant for another elim.

use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use gpufence::lsf::elim::Wanted;
use gpufence::node::Node;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

const DEFAULT_ABORT_VALUE: u8 = 97;
/// LSF allows one record in 15 s.
const FIRST_INTERVAL: Duration = Duration::from_secs(15);
const INTERVAL: Duration = Duration::from_secs(30);
/// NVML gets this long for the first record, and its usual time for the others.
const FIRST_NVML_SECONDS: u64 = 1;
const FIRST_PATIENCE: Duration = Duration::from_secs(2);

pub fn main() -> ExitCode {
    let variable = |name| std::env::var_os(name).map(|value| value.to_string_lossy().into_owned());
    let Some(wanted) = Wanted::new(variable("LSF_RESOURCES").as_deref()) else {
        return variable("ELIM_ABORT_VALUE")
            .and_then(|value| value.trim().parse().ok())
            .unwrap_or(DEFAULT_ABORT_VALUE)
            .into();
    };
    // LIM may have left the signal ignored.
    let _ = signal_hook::flag::register_conditional_shutdown(
        signal_hook::consts::SIGTERM,
        0,
        Arc::new(true.into()),
    );

    // A driver that hangs makes a record late. LSF needs one all the same, and gets one without units.
    let (ask, asked) = mpsc::sync_channel(1);
    let (answer, answers) = mpsc::channel();
    let to_read = wanted.clone();
    std::thread::spawn(move || asked.iter().try_for_each(|is_first| answer.send(read(&to_read, is_first))));
    let (mut patience, mut interval) = (FIRST_PATIENCE, FIRST_INTERVAL);
    loop {
        let _ = ask.try_send(patience == FIRST_PATIENCE);
        let newest = answers.recv_timeout(patience).map(|record| answers.try_iter().last().unwrap_or(record));
        let record = newest.unwrap_or_else(|_| wanted.blank_record());
        if io::stdout().write_all(record.as_bytes()).is_err() || !is_still_read_after(interval) {
            return ExitCode::SUCCESS;
        }
        (patience, interval) = (INTERVAL, INTERVAL);
    }
}

fn read(wanted: &Wanted, is_first: bool) -> String {
    let mut node = Node::for_daemon();
    if is_first {
        node.config.nvidia.shorten_timeout(FIRST_NVML_SECONDS);
    }
    wanted.record(&node)
}

/// Waits, unless LIM closes the pipe meanwhile.
fn is_still_read_after(interval: Duration) -> bool {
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
