//! Asks the kernel, from inside a cgroup, which files it would let a process open.

use std::ffi::{CStr, c_int, c_void};
use std::fs::File;
use std::io::{self, Write};
use std::sync::atomic::Ordering::SeqCst;

use rustix::fs::Access;
use rustix::io::Errno;

use crate::ffi::shared_memory::SharedBytes;

const STACK_BYTES: usize = 64 << 10;
/// An answer is this or an error number, so that zero means "not asked".
const ALLOWED: u8 = u8::MAX;

pub type Question<'a> = (&'a CStr, Access);

struct Errand<'a> {
    door: &'a File,
    user: Option<u32>,
    questions: &'a [Question<'a>],
    /// The outcome of entering the cgroup, then one answer per question.
    answers: SharedBytes,
}

/// `access` obeys the device cgroup as `open` does, but does not touch the GPU.
pub fn ask_here(&(path, access): &Question) -> Result<(), Errno> {
    rustix::fs::access(path, access)
}

/// Asks from a child process that enters the cgroup through `door`, and then becomes `user`.
pub fn ask_inside(
    door: &File,
    user: Option<u32>,
    questions: &[Question],
) -> io::Result<Vec<Result<(), Errno>>> {
    let errand = Errand { door, user, questions, answers: SharedBytes::zeroed(1 + questions.len())? };
    run_in_child(&errand)?;
    let mut answers = errand.answers.iter().map(|answer| match answer.load(SeqCst) {
        0 => Err(io::Error::other("the checking process ended early")),
        ALLOWED => Ok(Ok(())),
        number => Ok(Err(Errno::from_raw_os_error(number.into()))),
    });
    answers.next().transpose()?.transpose()?;
    answers.collect()
}

/// The child of a threaded process may only make system calls: no allocation, no lock.
extern "C" fn child(errand: *mut c_void) -> c_int {
    // SAFETY: `run_in_child` passes an `Errand`, and keeps it until this process has ended.
    let Errand { door, user, questions, answers } = unsafe { &*errand.cast::<Errand>() };
    let entered =
        { *door }.write_all(b"0").map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO));
    let become_user = |user| rustix::thread::set_thread_uid(rustix::process::Uid::from_raw(user));
    let entered = entered.and_then(|()| user.map_or(Ok(()), become_user));
    for (answer, outcome) in answers.iter().zip([entered].into_iter().chain(questions.iter().map(ask_here))) {
        answer.store(outcome.map_or_else(|error| error.raw_os_error() as u8, |()| ALLOWED), SeqCst);
    }
    0
}

/// Unlike `fork`, this runs none of the host's fork handlers, and the child's end sends no SIGCHLD
/// and is invisible to the host's `wait`.
fn run_in_child(errand: &Errand) -> io::Result<()> {
    let mut stack = Vec::<u128>::with_capacity(STACK_BYTES / size_of::<u128>());
    let stack_top = stack.spare_capacity_mut().as_mut_ptr_range().end;
    // Sharing our memory spares copying it. But a change of user would mark that memory as not to be dumped.
    let flags = if errand.user.is_none() { libc::CLONE_VM | libc::CLONE_VFORK } else { 0 };
    // SAFETY: the signal sets are plain data. The child has its own stack, and either a copy of all memory
    // or ours while this thread is held still. It starts with signals blocked, so that no handler of the host runs in it.
    let pid = unsafe {
        let (mut all, mut before) = (std::mem::zeroed(), std::mem::zeroed());
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        let pid = libc::clone(child, stack_top.cast(), flags, std::ptr::from_ref(errand).cast_mut().cast());
        let pid = if pid < 0 { Err(io::Error::last_os_error()) } else { Ok(pid) };
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
        pid?
    };
    // SAFETY: a null status is allowed.
    while unsafe { libc::waitpid(pid, std::ptr::null_mut(), libc::__WALL) } < 0 {
        let error = io::Error::last_os_error();
        if error.kind() != io::ErrorKind::Interrupted {
            return Err(error);
        }
    }
    Ok(())
}
