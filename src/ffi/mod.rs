//! What the library needs in order to run safely inside another program, which is called its host.

pub mod api;
pub mod bindings;

use std::ffi::{CStr, OsStr, c_void};
use std::os::unix::ffi::OsStrExt;
use std::panic::{self, AssertUnwindSafe};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use engine::discover::nvml::CommandError;

/// Runs an entry point's `body` and returns its result, or `on_panic` if it panics. The first call installs the hook
/// that sends each panic's message to the log.
pub fn guarded<T>(on_panic: T, body: impl FnOnce() -> T) -> T {
    // The hook belongs to this library's own copy of the standard library, not to the host.
    static HOOK: Once = Once::new();
    HOOK.call_once(|| panic::set_hook(Box::new(|panic| log::error!("internal error: {panic}"))));
    panic::catch_unwind(AssertUnwindSafe(body)).unwrap_or(on_panic)
}

/// Locks `mutex`, even if a panic has poisoned it, so that one caught panic does not make every later call fail.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Returns the file that the code or data at `address` was loaded from, or `None` if the loader knows of none.
pub fn file_containing(address: *const c_void) -> Option<PathBuf> {
    // SAFETY: all zeros is a valid `Dl_info`, `dladdr` does not follow `address`, and on success it
    // gives a C string that lives as long as that file stays loaded.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        let found = libc::dladdr(address, &mut info) != 0 && !info.dli_fname.is_null();
        found.then(|| OsStr::from_bytes(CStr::from_ptr(info.dli_fname).to_bytes()).into())
    }
}

/// Returns the `gpufence` command in `../bin` from this library's folder, or else in that folder itself. It fails if
/// there is none, or if the one found is not safe for root to run. `PATH` has no say in this.
pub fn own_command() -> Result<PathBuf, CommandError> {
    let library = file_containing(own_command as *const c_void).and_then(|path| path.canonicalize().ok());
    let folder = library.as_deref().and_then(Path::parent).ok_or(CommandError::LibraryNotFound)?;
    let (installed, built) = (folder.with_file_name("bin").join("gpufence"), folder.join("gpufence"));
    let command = [installed.clone(), built].into_iter().find(|path| path.is_file());
    Ok(kernel::trust::trusted_path(&command.ok_or(CommandError::Missing(installed))?)?)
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
