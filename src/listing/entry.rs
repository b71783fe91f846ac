//! The inventory part of the C API. `c_headers/gpufence.h` says what callers promise.

use std::ffi::c_char;

use super::Listing;
use crate::ffi::api::{assert_declared_type, collecting_log, hand_over};
use crate::node::Node;

assert_declared_type!(gpufence_inventory_json);

#[unsafe(no_mangle)]
unsafe extern "C" fn gpufence_inventory_json() -> *mut c_char {
    let failure = |cause: &str| serde_json::json!({"schema": 1, "error": cause}).to_string();
    let (report, messages) = collecting_log(|| {
        let node = Node::for_scheduler();
        if let Some(mistake) = node.config.mistake.as_ref().filter(|_| node.config.is_unknown()) {
            return Err(mistake.to_string());
        }
        serde_json::to_string(&Listing::of_this_machine(&node).report()).map_err(|error| error.to_string())
    });
    let panic_text = || Err(messages.last().map(|(_, text)| text.clone()).unwrap_or_default());
    hand_over(report.unwrap_or_else(panic_text).unwrap_or_else(|cause| failure(&cause)))
}
