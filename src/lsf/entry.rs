//! The elim part of the C API. `c_headers/gpufence.h` says what callers promise.

use std::ffi::c_char;

use super::elim::Wanted;
use crate::ffi::api;
use crate::machine::Machine;

api::assert_declared_type!(gpufence_elim_record);

/// Returns one record of the elim for our names in `lsf_resources`, or for all of the host's resources if that is null.
/// It returns null if the text has none of our names, and a blank record after a panic. The caller frees the text with
/// `gpufence_free`.
#[unsafe(no_mangle)]
unsafe extern "C" fn gpufence_elim_record(lsf_resources: *const c_char) -> *mut c_char {
    // SAFETY: the header demands null or a C string.
    let names = unsafe { api::copy_of(lsf_resources) };
    let Some(wanted) = Wanted::new(names.as_deref()) else { return std::ptr::null_mut() };
    let (record, _) = api::collecting_log(|| wanted.record(&Machine::for_library()));
    api::hand_over(record.unwrap_or_else(|| wanted.blank_record()))
}
