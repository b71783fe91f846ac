//! The inventory part of the C API. `c_headers/gpufence.h` says what callers promise.

use std::ffi::c_char;

use super::Listing;
use crate::ffi::api::{assert_declared_type, collecting_log, hand_over};
use crate::machine::Machine;

assert_declared_type!(gpufence_inventory_json);

/// Returns the report of `gpufence list --json` on one line. After a panic, or if the configuration has a mistake and
/// no good copy, it returns an object with an `error`. The caller frees the text with `gpufence_free`.
#[unsafe(no_mangle)]
unsafe extern "C" fn gpufence_inventory_json() -> *mut c_char {
    let failure = |cause: &str| serde_json::json!({"schema": 1, "error": cause}).to_string();
    let (report, messages) = collecting_log(|| {
        let machine = Machine::for_library();
        if let Some(mistake) =
            machine.config.node.mistake.as_ref().filter(|_| machine.config.node.is_unknown())
        {
            return failure(&mistake.to_string());
        }
        let report = serde_json::to_string(&Listing::of_this_machine(&machine).report());
        report.unwrap_or_else(|error| failure(&error.to_string()))
    });
    // After a panic, the last message is its text.
    hand_over(report.unwrap_or_else(|| failure(messages.last().map_or("", |(_, text)| text))))
}
