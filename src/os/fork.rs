//! Runs a function in a copy of this process, which can be abandoned if it never returns.

use std::io::{self, Write};
use std::net::Shutdown;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::panic::{self, AssertUnwindSafe};

use rustix::process::{Pid, Signal, set_parent_process_death_signal};

/// Starts a child that writes what `body` returns to the returned socket, and then exits.
///
/// `body` may allocate, since the C library keeps its allocator usable across `fork`. It must not take a
/// lock that another thread of this process could hold, and it cannot use a descriptor that is open now.
pub fn spawn(body: impl FnOnce() -> Vec<u8>) -> io::Result<(Pid, UnixStream)> {
    let (ours, mut theirs) = UnixStream::pair()?;
    // SAFETY: the child runs only `body` and the lines below, and never returns into the caller's code.
    let pid = with_signals_blocked(|| match unsafe { libc::fork() } {
        0 => {
            let _ = panic::catch_unwind(AssertUnwindSafe(|| {
                let _ = set_parent_process_death_signal(Some(Signal::KILL));
                close_all_but(theirs.as_raw_fd());
                theirs.write_all(&body())?;
                // The parent can then use the answer while the kernel takes this process down.
                theirs.shutdown(Shutdown::Write)
            }));
            // SAFETY: unlike `exit`, this runs none of the host's exit handlers.
            unsafe { libc::_exit(0) }
        }
        pid => Pid::from_raw(pid.max(0)).ok_or_else(io::Error::last_os_error),
    })?;
    Ok((pid, ours))
}

/// Runs `start_child` with all signals blocked. A child inherits that, so no handler of the host runs in it.
pub fn with_signals_blocked<T>(start_child: impl FnOnce() -> T) -> T {
    // SAFETY: the signal sets are plain data, and the thread's own mask is put back below.
    let before = unsafe {
        let (mut all, mut before) = (std::mem::zeroed(), std::mem::zeroed());
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        before
    };
    let outcome = start_child();
    // SAFETY: `before` is the mask that the call above has filled in.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut()) };
    outcome
}

/// A child that is stuck in a driver must not keep its parent's locks, pipes or listening sockets open.
fn close_all_but(kept: RawFd) {
    let entries = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let open: Vec<RawFd> = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    for descriptor in open.into_iter().filter(|&descriptor| descriptor != kept) {
        // SAFETY: this runs in the child, which never uses or drops the objects that own these descriptors.
        unsafe { libc::close(descriptor) };
    }
}
