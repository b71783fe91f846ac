//! Runs a function in a forked child process, which the caller can abandon if the function never returns.

use std::io::{self, Write};
use std::net::Shutdown;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::panic::{self, AssertUnwindSafe};

use rustix::process::{Pid, Signal, set_parent_process_death_signal};

/// Forks a child that runs `body`, writes the result to a socket and exits. Returns at once with the child's id and the
/// socket to read from; the caller must reap the child. If `body` panics, nothing is written. The child has all signals
/// blocked, and is killed when the calling thread ends.
///
/// `body` may allocate, since the C library keeps its allocator usable across `fork`. It must not take a lock that
/// another thread of this process could hold, nor use a descriptor that was opened before the fork.
pub fn spawn(body: impl FnOnce() -> Vec<u8>) -> io::Result<(Pid, UnixStream)> {
    let (parent_end, mut child_end) = UnixStream::pair()?;
    // SAFETY: the child runs only `body` and the lines below, and never returns into the caller's code.
    let pid = with_signals_blocked(|| match unsafe { libc::fork() } {
        0 => {
            let _ = panic::catch_unwind(AssertUnwindSafe(|| {
                let _ = set_parent_process_death_signal(Some(Signal::KILL));
                close_all_but(child_end.as_raw_fd());
                child_end.write_all(&body())?;
                // This ends the parent's read at once, so it need not wait for the kernel to end this
                // process.
                child_end.shutdown(Shutdown::Write)
            }));
            // SAFETY: unlike `exit`, this runs none of the host program's exit handlers.
            unsafe { libc::_exit(0) }
        }
        pid => Pid::from_raw(pid.max(0)).ok_or_else(io::Error::last_os_error),
    })?;
    Ok((pid, parent_end))
}

/// Runs `start_child` with all signals blocked in this thread. A child that it starts inherits the signal
/// mask, so none of the host program's signal handlers runs in the child.
pub fn with_signals_blocked<T>(start_child: impl FnOnce() -> T) -> T {
    // SAFETY: the signal sets are plain data, and the thread's signal mask is restored below.
    let old_mask = unsafe {
        let (mut all, mut old_mask) = (std::mem::zeroed(), std::mem::zeroed());
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut old_mask);
        old_mask
    };
    let outcome = start_child();
    // SAFETY: `old_mask` is the signal mask that the call above has filled in.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &old_mask, std::ptr::null_mut()) };
    outcome
}

/// Closes every descriptor of the forked child except `kept`. A child that is stuck in a driver would otherwise keep
/// its parent's locks, pipes and listening sockets open. It closes nothing if `/proc` cannot be read.
fn close_all_but(kept: RawFd) {
    let entries = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let open: Vec<RawFd> = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    for descriptor in open.into_iter().filter(|&descriptor| descriptor != kept) {
        // SAFETY: this runs in the child, which never uses or drops the objects that own these descriptors.
        unsafe { libc::close(descriptor) };
    }
}
