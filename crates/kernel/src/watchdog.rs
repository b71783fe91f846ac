//! Runs reads that a driver can block in a process of their own, and gives up on those that hang.
//!
//! The child notes each path in shared memory before it reads it. If one path stays there too long, the
//! parent kills the child and starts another, in which that read fails at once. So one hung file costs a
//! few seconds and hides no other file.

use std::ffi::OsStr;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::fork;
use crate::process::{Process, ProcessId};
use crate::shared_memory::SharedBytes;
use crate::stored::Format;

/// The error text of a read that has hung.
pub const HUNG: &str = "the read does not return";
/// The file that lists the children that are stuck in a driver, where not even SIGKILL ends them.
const STUCK_READS: &str = "/run/gpufence/stuck-reads.json";
const STUCK_READS_FORMAT: Format<Vec<StuckRead>> = Format::new(1);

/// How often the parent looks at the child. A hang is counted in these polls and not by the clock, so that a driver
/// is not blamed after the whole machine was paused.
const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// How long the first file may hang. AMD's driver waits 2 s for its firmware before it returns an error.
const POLLS_FOR_THE_FIRST_HANG: u32 = 12;
/// How long each further file may hang. It is short because a faulty GPU usually hangs several files.
const POLLS_FOR_A_LATER_HANG: u32 = 3;
const MAX_PATH_BYTES: usize = 255;

/// Why a watched function gave no result at all.
#[derive(Debug, thiserror::Error)]
pub enum WatchdogError {
    #[error("cannot start a process to read the drivers' files: {0}")]
    CannotStart(#[from] io::Error),
    #[error("the process that reads the drivers' files ended without an answer")]
    NoAnswer,
    #[error("the drivers' files could not be read in time")]
    OutOfTime,
}

/// A killed child that is still inside the driver, and the file that it was reading.
#[derive(Serialize, Deserialize)]
struct StuckRead {
    reader: ProcessId,
    path: PathBuf,
}

/// What a child needs in order to be watched. It is set in the child only.
static WATCH: OnceLock<Watch> = OnceLock::new();

/// The state that a child inherits from its parent.
struct Watch {
    progress: Arc<Progress>,
    /// The files that have hung an earlier child.
    hung: Vec<PathBuf>,
}

/// Runs `body` in a forked child and returns its result; what it changes in memory is lost. If a [`read`] inside it
/// hangs, the child is killed and `body` runs again from the start, with that path failing at once. A child that
/// survives the kill is noted in a file, so that later calls skip its path too.
///
/// It fails if no child can be started, if the child dies without an answer, or once `timeout` has passed in all.
pub fn run<T: Serialize + DeserializeOwned>(
    timeout: Duration,
    body: impl Fn() -> T,
) -> Result<T, WatchdogError> {
    reap(None);
    let deadline = Instant::now() + timeout;
    let mut stuck = still_stuck();
    let mut hung: Vec<_> = stuck.iter().map(|read| read.path.clone()).collect();
    loop {
        let progress = Arc::new(Progress(SharedBytes::zeroed(2 + MAX_PATH_BYTES)?));
        let (child, mut socket) = fork::spawn(|| {
            WATCH.get_or_init(|| Watch { progress: progress.clone(), hung: hung.clone() });
            serde_json::to_vec(&body()).unwrap_or_default()
        })?;
        let polls = if hung.is_empty() { POLLS_FOR_THE_FIRST_HANG } else { POLLS_FOR_A_LATER_HANG };
        let hung_path = match wait_for_answer(&mut socket, &progress, polls, deadline) {
            Ok(answer) => {
                let result = serde_json::from_slice(&answer).map_err(|_| WatchdogError::NoAnswer);
                // The child has nothing left to do but exit, so this cannot block for long.
                let _ = waitpid(Some(child), WaitOptions::empty());
                return result;
            }
            Err(hung_path) => hung_path,
        };
        let survivor = kill(child, &mut socket);
        let path = hung_path.ok_or(WatchdogError::OutOfTime)?;
        if let Some(reader) = survivor {
            // Later checks then leave this file alone instead of piling up behind it. Only root can save.
            stuck.push(StuckRead { reader, path: path.clone() });
            let _ = STUCK_READS_FORMAT.save(STUCK_READS.as_ref(), &stuck);
        }
        hung.push(path);
    }
}

/// Calls `read` for `path`. Inside [`run`] the parent watches that read, and a path that is known to hang fails at once
/// with [`HUNG`] instead. Outside it, nothing limits the read.
pub fn read<T>(path: &Path, read: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    let Some(watch) = WATCH.get() else { return read(path) };
    if watch.hung.iter().any(|hung| hung == path) {
        return Err(io::Error::other(HUNG));
    }
    watch.progress.set(path);
    let outcome = read(path);
    watch.progress.set(Path::new(""));
    outcome
}

/// Returns all that the child writes before it closes the socket, which is nothing if it died. The error is the path of
/// a read that has lasted `max_polls` polls, or `None` if `deadline` has passed or the socket cannot be set up.
fn wait_for_answer(
    socket: &mut UnixStream,
    progress: &Progress,
    max_polls: u32,
    deadline: Instant,
) -> Result<Vec<u8>, Option<PathBuf>> {
    socket.set_read_timeout(Some(POLL_INTERVAL)).map_err(|_| None)?;
    let (mut answer, mut last_seen, mut polls) = (Vec::new(), None, 0);
    while socket.read_to_end(&mut answer).is_err() {
        let seen = progress.get();
        polls = if seen == last_seen { polls + 1 } else { 1 };
        match seen {
            Some((_, path)) if polls >= max_polls => return Err(Some(path)),
            _ if Instant::now() > deadline => return Err(None),
            seen => last_seen = seen,
        }
    }
    Ok(answer)
}

/// Kills a child that has not closed its socket, and reaps it if it closes that within the socket's read timeout.
/// Otherwise it leaves the child to a later [`reap`], and returns its identity if it is still there.
fn kill(child: Pid, socket: &mut UnixStream) -> Option<ProcessId> {
    let _ = kill_process(child, Signal::KILL);
    if socket.read_to_end(&mut Vec::new()).is_ok() {
        let _ = waitpid(Some(child), WaitOptions::empty());
        return None;
    }
    reap(Some(child));
    Some(Process::of(child.as_raw_nonzero().get().unsigned_abs())?.id())
}

/// Reaps the abandoned children that have ended by now, and remembers `abandoned` for a later call.
fn reap(abandoned: Option<Pid>) {
    static ABANDONED: Mutex<Vec<Pid>> = Mutex::new(Vec::new());
    if let Ok(mut children) = ABANDONED.lock() {
        children.extend(abandoned);
        children.retain(|&child| matches!(waitpid(Some(child), WaitOptions::NOHANG), Ok(None)));
    }
}

/// Returns the reads of earlier checks whose process is still stuck in a driver. There are none if their file cannot be
/// read.
fn still_stuck() -> Vec<StuckRead> {
    let mut reads = STUCK_READS_FORMAT.load(STUCK_READS.as_ref()).ok().flatten().unwrap_or_default();
    reads.retain(|read| read.reader.find().is_some());
    reads
}

/// Shared memory with a count of the reads so far, the length of the current path, and that path.
struct Progress(SharedBytes);

impl Progress {
    /// Tells the parent that `path` is being read now. An empty path says that no read is under way. A path of more
    /// than `MAX_PATH_BYTES` counts as empty.
    fn set(&self, path: &Path) {
        let [count, length, bytes @ ..] = &self.0[..] else { return };
        let path = path.as_os_str().as_bytes();
        bytes.iter().zip(path).for_each(|(slot, &byte)| slot.store(byte, Relaxed));
        // A path that is too long is not shown, so only the overall timeout covers it.
        length.store(path.len().try_into().unwrap_or(0), Relaxed);
        count.fetch_add(1, Relaxed);
    }

    /// Returns the count and the path, or `None` between two reads.
    fn get(&self) -> Option<(u8, PathBuf)> {
        let [count, length, bytes @ ..] = &self.0[..] else { return None };
        let path: Vec<_> =
            bytes.iter().take(length.load(Relaxed).into()).map(|slot| slot.load(Relaxed)).collect();
        (!path.is_empty()).then(|| (count.load(Relaxed), OsStr::from_bytes(&path).into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hang(_: &Path) -> io::Result<String> {
        loop {
            std::thread::park();
        }
    }

    #[test]
    fn a_read_that_hangs_fails_and_hides_no_other() {
        let answers = run(Duration::from_secs(200), || {
            let outcomes = [read("/a".as_ref(), hang), read("/b".as_ref(), |_| Ok("fine".to_owned()))];
            outcomes.map(|outcome| outcome.unwrap_or_else(|error| error.to_string()))
        });
        assert_eq!(answers.unwrap(), [HUNG, "fine"]);
    }

    #[test]
    fn a_child_that_hangs_elsewhere_or_dies_is_an_error() {
        assert!(matches!(run(Duration::ZERO, || hang("".as_ref()).ok()), Err(WatchdogError::OutOfTime)));
        let die = || kill_process(rustix::process::getpid(), Signal::KILL).is_ok();
        assert!(matches!(run(Duration::from_secs(200), die), Err(WatchdogError::NoAnswer)));
    }
}
