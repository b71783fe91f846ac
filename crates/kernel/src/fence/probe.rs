//! Tests a fence: a child process joins the cgroup and asks the kernel which files it may open.

use std::ffi::{CStr, c_int, c_void};
use std::fs::File;
use std::io;
use std::sync::atomic::Ordering::SeqCst;

use rustix::fs::Access;
use rustix::io::Errno;
use rustix::process::Uid;
use rustix::thread::{CapabilitiesSecureBits, set_capabilities_secure_bits, set_thread_uid};

use crate::fork;
use crate::shared_memory::SharedBytes;

/// How long the child may take before the kernel kills it, as happens in a frozen cgroup. A probe normally
/// takes about a millisecond.
const TIMEOUT_SECONDS: libc::c_long = 4;
const STACK_BYTES: usize = 64 << 10;
/// The byte that the child stores for success. It stores an error number for a failure, so zero means that
/// the child did not get that far.
const SUCCESS: u8 = u8::MAX;

/// A file's path, and the kind of access to test on it.
pub type Question<'a> = (&'a CStr, Access);

/// A test of which files can be opened from inside a cgroup.
pub struct Probe<'a> {
    /// The file to which the child writes `0` to join the cgroup under test.
    pub entrance: &'a File,
    /// The same file of another cgroup, by which the child leaves afterwards. Without it the child exits
    /// inside the cgroup under test, and keeps that busy a moment longer.
    pub exit: Option<&'a File>,
    /// The user as whom the child asks, or `None` for root.
    pub user: Option<u32>,
    pub questions: &'a [Question<'a>],
}

/// What the parent passes to the child.
struct Shared<'a> {
    probe: &'a Probe<'a>,
    /// The child's results: one byte for entering the cgroup, then one for each question.
    answers: SharedBytes,
}

/// Tests whether the calling process may open a file. The `access` system call obeys the device cgroup as
/// `open` does, but does not touch the GPU.
pub fn ask_here(&(path, access): &Question) -> Result<(), Errno> {
    rustix::fs::access(path, access)
}

impl Probe<'_> {
    /// Asks the questions from a child process inside the cgroup, waits for it, and returns one answer for each.
    /// Returns `None` if the child was killed or timed out. It fails if the child cannot be started, enter the cgroup
    /// or become `user`.
    pub fn run(&self) -> io::Result<Option<Vec<Result<(), Errno>>>> {
        let shared = Shared { probe: self, answers: SharedBytes::zeroed(1 + self.questions.len())? };
        run_in_child(&shared)?;
        let mut answers = shared.answers.iter().map(|answer| match answer.load(SeqCst) {
            0 => None,
            SUCCESS => Some(Ok(())),
            number => Some(Err(Errno::from_raw_os_error(number.into()))),
        });
        let Some(enter_result) = answers.next().flatten() else { return Ok(None) };
        enter_result?;
        Ok(answers.collect())
    }

    /// Prepares the child for the questions: starts its timeout, joins the cgroup and switches to `user`, if there is
    /// one. It keeps root's capabilities, so that only the cgroup and not a file's mode decides the answers.
    fn enter(&self) -> Result<(), Errno> {
        arm_kill_timer()?;
        rustix::io::write(self.entrance, b"0")?;
        let Some(user) = self.user else { return Ok(()) };
        // The kernel checks a file's mode before it asks the cgroup. So the child keeps root's capability to
        // ignore modes; otherwise a file with mode 0660 would seem fenced whatever the cgroup says.
        set_capabilities_secure_bits(CapabilitiesSecureBits::NO_SETUID_FIXUP)?;
        set_thread_uid(Uid::from_raw(user))
    }
}

/// Starts a timer that sends SIGKILL to this process after `TIMEOUT_SECONDS`. That signal also ends a process
/// that is stopped or frozen.
fn arm_kill_timer() -> Result<(), Errno> {
    let mut timer: c_int = 0;
    // SAFETY: both structures are plain data, for which all zeros is valid, and they outlive the calls. The C
    // library's own `timer_create` may allocate, so the system calls are made directly.
    let is_armed = unsafe {
        let (mut event, mut time): (libc::sigevent, libc::itimerspec) = std::mem::zeroed();
        (event.sigev_notify, event.sigev_signo) = (libc::SIGEV_SIGNAL, libc::SIGKILL);
        time.it_value.tv_sec = TIMEOUT_SECONDS;
        libc::syscall(libc::SYS_timer_create, libc::CLOCK_MONOTONIC, &event, &mut timer) == 0
            && libc::syscall(libc::SYS_timer_settime, timer, 0, &time, std::ptr::null_mut::<c_void>()) == 0
    };
    if is_armed { Ok(()) } else { Err(Errno::AGAIN) }
}

/// The child's entry point: joins the cgroup, stores the outcome of that and an answer to each question, and leaves the
/// cgroup if the probe has an `exit`. It always returns 0.
///
/// It may only make system calls, and never allocate or take a lock, because the parent may have threads.
extern "C" fn child_main(shared: *mut c_void) -> c_int {
    // SAFETY: `run_in_child` passes a `Shared`, and keeps it until this process has ended.
    let Shared { probe, answers } = unsafe { &*shared.cast::<Shared>() };
    let outcomes = [probe.enter()].into_iter().chain(probe.questions.iter().map(ask_here));
    for (answer, outcome) in answers.iter().zip(outcomes) {
        answer.store(outcome.map_or_else(|error| error.raw_os_error() as u8, |()| SUCCESS), SeqCst);
    }
    if let Some(exit) = probe.exit {
        let _ = rustix::io::write(exit, b"0");
    }
    0
}

/// Runs `child_main` in a new process, and waits for that process to end. How it ended is ignored, and only the child's
/// own timer limits the wait.
///
/// It uses `clone` rather than `fork` to leave the host program undisturbed: no fork handler runs, no SIGCHLD is sent,
/// and the host's `wait` does not see the child.
fn run_in_child(shared: &Shared) -> io::Result<()> {
    let mut stack = Vec::<u128>::with_capacity(STACK_BYTES / size_of::<u128>());
    let stack_top = stack.spare_capacity_mut().as_mut_ptr_range().end;
    // Sharing our memory saves copying it. But a child that changes its user needs a copy, since the change
    // would mark our memory as not to be dumped.
    let flags = if shared.probe.user.is_none() { libc::CLONE_VM | libc::CLONE_VFORK } else { 0 };
    let pid = fork::with_signals_blocked(|| {
        // SAFETY: the child has its own stack. It either has a copy of all our memory, or shares it while
        // this thread is suspended.
        match unsafe {
            libc::clone(child_main, stack_top.cast(), flags, std::ptr::from_ref(shared).cast_mut().cast())
        } {
            ..0 => Err(io::Error::last_os_error()),
            pid => Ok(pid),
        }
    })?;
    // SAFETY: a null status is allowed.
    while unsafe { libc::waitpid(pid, std::ptr::null_mut(), libc::__WALL) } < 0 {
        let error = io::Error::last_os_error();
        if error.kind() != io::ErrorKind::Interrupted {
            return Err(error);
        }
    }
    Ok(())
}
