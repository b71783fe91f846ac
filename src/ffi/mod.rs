//! What it takes to live safely inside someone else's process.

pub mod api;
pub mod bindings;

use std::ffi::{CStr, CString, OsStr, c_void};
use std::os::unix::ffi::OsStrExt;
use std::panic::{self, AssertUnwindSafe};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

/// Runs an entry point's body. A panic goes to the host's log, and the host gets `on_panic`.
pub fn guarded<T>(on_panic: T, body: impl FnOnce() -> T) -> T {
    // The hook belongs to this library's own copy of the standard library, not to the host.
    static HOOK: Once = Once::new();
    HOOK.call_once(|| panic::set_hook(Box::new(|panic| log::error!("internal error: {panic}"))));
    panic::catch_unwind(AssertUnwindSafe(body)).unwrap_or(on_panic)
}

/// One caught panic must not make every later call fail.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The file that the code or data at `address` was loaded from.
pub fn file_containing(address: *const c_void) -> Option<PathBuf> {
    // SAFETY: all zeros is a valid `Dl_info`, `dladdr` does not follow `address`, and on success it
    // gives a C string that lives as long as that file stays loaded.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        let found = libc::dladdr(address, &mut info) != 0 && !info.dli_fname.is_null();
        found.then(|| OsStr::from_bytes(CStr::from_ptr(info.dli_fname).to_bytes()).into())
    }
}

pub fn user_and_group(name: &str) -> Option<(u32, u32)> {
    let name = CString::new(name).ok()?;
    let (mut strings, mut found) = (vec![0; 1 << 16], std::ptr::null_mut());
    // SAFETY: all zeros is a valid `passwd`, the buffer has the length given, and `found` is null or `user`.
    unsafe {
        let mut user: libc::passwd = std::mem::zeroed();
        libc::getpwnam_r(name.as_ptr(), &mut user, strings.as_mut_ptr(), strings.len(), &mut found);
        (!found.is_null()).then_some((user.pw_uid, user.pw_gid))
    }
}

/// The `gpufence` command that was installed or built with this library. `PATH` has no say.
pub fn own_command() -> Result<PathBuf, String> {
    let library = file_containing(own_command as *const c_void).and_then(|path| path.canonicalize().ok());
    let folder = library.as_deref().and_then(Path::parent).ok_or("cannot tell where libgpufence.so is")?;
    let installed = folder.with_file_name("bin").join("gpufence");
    let found = [&installed, &folder.join("gpufence")].into_iter().find(|path| path.is_file()).cloned();
    found.ok_or_else(|| format!("{} is missing, and NVML is asked through it", installed.display()))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_panic_becomes_the_failure_value() {
        assert_eq!(super::guarded(-1, || panic!("on purpose")), -1);
        assert_eq!(super::guarded(-1, || 0), 0);
        // Give the other tests their panic messages back.
        drop(std::panic::take_hook());
    }
}
