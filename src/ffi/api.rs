//! What all of the C API has in common. `c_headers/gpufence.h` is its manual.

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

pub type Message = (log::Level, String);

thread_local! {
    static MESSAGES: RefCell<Option<Vec<Message>>> = const { RefCell::new(None) };
}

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

/// Runs an entry point's body for a host that has no logger to call. `None` means that it panicked.
pub fn collecting_log<T>(body: impl FnOnce() -> T) -> (Option<T>, Vec<Message>) {
    if log::set_logger(&Collector).is_ok() {
        log::set_max_level(log::LevelFilter::Info);
    }
    MESSAGES.set(Some(Vec::new()));
    let outcome = guarded(None, || Some(body()));
    (outcome, MESSAGES.take().unwrap_or_default())
}

/// The caller gives it back through `gpufence_free`.
pub fn hand_over(text: String) -> *mut c_char {
    CString::new(text).map_or(std::ptr::null_mut(), CString::into_raw)
}

/// # Safety
/// `text` is null or a C string.
pub unsafe fn copy_of(text: *const c_char) -> Option<String> {
    // SAFETY: as the caller promised.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned())
}

assert_declared_type!(gpufence_free);

#[unsafe(no_mangle)]
unsafe extern "C" fn gpufence_free(text: *mut c_char) {
    if !text.is_null() {
        // SAFETY: the header allows only what `hand_over` made, once.
        drop(unsafe { CString::from_raw(text) });
    }
}
