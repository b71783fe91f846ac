//! Asks the kernel, from inside a cgroup, which files it would let a process open.

use std::ffi::{CStr, c_int, c_void};
use std::fs::File;
use std::io;
use std::sync::atomic::Ordering::SeqCst;

use rustix::fs::Access;
use rustix::io::Errno;
use rustix::process::Uid;
use rustix::thread::{CapabilitiesSecureBits, set_capabilities_secure_bits, set_thread_uid};

use crate::os::fork;
use crate::os::shared_memory::SharedBytes;

/// A probe takes about a millisecond. The kernel kills one that takes this long, such as in a frozen cgroup.
const TIMEOUT_SECONDS: libc::c_long = 4;
const STACK_BYTES: usize = 64 << 10;
/// An answer is this or an error number, so that zero means "not asked".
const ALLOWED: u8 = u8::MAX;

pub type Question<'a> = (&'a CStr, Access);

/// What the probing child is to do. Each file is one to which a process writes `0` to join a cgroup.
pub struct Probe<'a> {
    /// Leads into the cgroup that is tried.
    pub entrance: &'a File,
    /// Leads out again. Without it the child ends inside, and keeps the cgroup busy a moment longer.
    pub exit: Option<&'a File>,
    /// Who asks, if not root.
    pub user: Option<u32>,
    pub questions: &'a [Question<'a>],
}

struct Shared<'a> {
    probe: &'a Probe<'a>,
    /// The outcome of entering the cgroup, then one answer per question.
    answers: SharedBytes,
}

/// `access` obeys the device cgroup as `open` does, but does not touch the GPU.
pub fn ask_here(&(path, access): &Question) -> Result<(), Errno> {
    rustix::fs::access(path, access)
}

impl Probe<'_> {
    /// Asks the questions from a child process. Returns `None` if it was killed, or ran out of time.
    pub fn run(&self) -> io::Result<Option<Vec<Result<(), Errno>>>> {
        let shared = Shared { probe: self, answers: SharedBytes::zeroed(1 + self.questions.len())? };
        run_in_child(&shared)?;
        let mut answers = shared.answers.iter().map(|answer| match answer.load(SeqCst) {
            0 => None,
            ALLOWED => Some(Ok(())),
            number => Some(Err(Errno::from_raw_os_error(number.into()))),
        });
        let Some(entered) = answers.next().flatten() else { return Ok(None) };
        entered?;
        Ok(answers.collect())
    }

    fn enter(&self) -> Result<(), Errno> {
        die_after_timeout()?;
        rustix::io::write(self.entrance, b"0")?;
        let Some(user) = self.user else { return Ok(()) };
        // The kernel looks at a file's mode before it asks the cgroup. So the child keeps root's right to
        // ignore modes, or a file with mode 0660 would seem closed whatever the cgroup says.
        set_capabilities_secure_bits(CapabilitiesSecureBits::NO_SETUID_FIXUP)?;
        set_thread_uid(Uid::from_raw(user))
    }
}

/// Has the kernel send SIGKILL to this process later, which also ends one that is stopped or frozen.
fn die_after_timeout() -> Result<(), Errno> {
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

/// The child of a threaded process may only make system calls: no allocation, no lock.
extern "C" fn child(shared: *mut c_void) -> c_int {
    // SAFETY: `run_in_child` passes a `Shared`, and keeps it until this process has ended.
    let Shared { probe, answers } = unsafe { &*shared.cast::<Shared>() };
    let outcomes = [probe.enter()].into_iter().chain(probe.questions.iter().map(ask_here));
    for (answer, outcome) in answers.iter().zip(outcomes) {
        answer.store(outcome.map_or_else(|error| error.raw_os_error() as u8, |()| ALLOWED), SeqCst);
    }
    if let Some(exit) = probe.exit {
        let _ = rustix::io::write(exit, b"0");
    }
    0
}

/// Unlike `fork`, this runs none of the host's fork handlers, and the child's end sends no SIGCHLD
/// and is invisible to the host's `wait`.
fn run_in_child(shared: &Shared) -> io::Result<()> {
    let mut stack = Vec::<u128>::with_capacity(STACK_BYTES / size_of::<u128>());
    let stack_top = stack.spare_capacity_mut().as_mut_ptr_range().end;
    // Sharing our memory spares copying it. But a change of user would mark that memory as not to be dumped.
    let flags = if shared.probe.user.is_none() { libc::CLONE_VM | libc::CLONE_VFORK } else { 0 };
    let pid = fork::with_signals_blocked(|| {
        // SAFETY: the child has its own stack, and either a copy of all memory or ours while this thread is
        // held still.
        match unsafe {
            libc::clone(child, stack_top.cast(), flags, std::ptr::from_ref(shared).cast_mut().cast())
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
