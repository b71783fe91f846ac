//! What all functions of the C API share: their log, and the strings that they take and return.
//! `c_headers/gpufence.h` is the manual of that API.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char};

use super::guarded;

/// Stops the build unless the exported function has the type that `c_headers/gpufence.h` declares for it.
/// Two functions can be items of one array only if their types are the same.
macro_rules! assert_declared_type {
    ($name:ident) => {
        const _: () = _ = [$name, $crate::ffi::bindings::$name];
    };
}
pub(crate) use assert_declared_type;

/// One line of the log, with its level.
pub type Message = (log::Level, String);

thread_local! {
    /// What this thread has logged during its present call of the API, if it is in one.
    static MESSAGES: RefCell<Option<Vec<Message>>> = const { RefCell::new(None) };
}

/// A logger that keeps each message for the API's caller.
struct Collector;

impl log::Log for Collector {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &log::Record) {
        let message = (record.level(), record.args().to_string());
        MESSAGES.with_borrow_mut(|messages| messages.iter_mut().for_each(|list| list.push(message.clone())));
    }

    fn flush(&self) {}
}

/// Runs an entry point's body for a host that has no logger to call. Returns its result, or `None` if it panicked, and
/// what this thread logged meanwhile at level info or above. That is empty if another logger was installed first.
pub fn collecting_log<T>(body: impl FnOnce() -> T) -> (Option<T>, Vec<Message>) {
    if log::set_logger(&Collector).is_ok() {
        log::set_max_level(log::LevelFilter::Info);
    }
    MESSAGES.set(Some(Vec::new()));
    let outcome = guarded(None, || Some(body()));
    (outcome, MESSAGES.take().unwrap_or_default())
}

/// Turns `text` into a C string that the caller owns, and must give back through `gpufence_free`. Returns null if
/// `text` contains a NUL.
pub fn hand_over(text: String) -> *mut c_char {
    CString::new(text).map_or(std::ptr::null_mut(), CString::into_raw)
}

/// Copies a C string, with any bytes that are not UTF-8 replaced. Returns `None` for null.
///
/// # Safety
/// `text` must be null or a C string.
pub unsafe fn copy_of(text: *const c_char) -> Option<String> {
    // SAFETY: the caller promises a C string, and null has been ruled out.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned())
}

assert_declared_type!(gpufence_free);

/// Frees a string that this library has returned. Null is allowed.
#[unsafe(no_mangle)]
unsafe extern "C" fn gpufence_free(text: *mut c_char) {
    if !text.is_null() {
        // SAFETY: the header allows only what `hand_over` made, once.
        drop(unsafe { CString::from_raw(text) });
    }
}
