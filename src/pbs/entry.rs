//! The PBS part of the C API. `c_headers/gpufence.h` says what callers promise.

use std::ffi::{CString, c_char};

use super::event::Event;
use super::orders::{Objection, Orders};
use super::vnodes::{Attributes, Server};
use crate::ffi::api::{self, copy_of};
use crate::ffi::bindings::gpufence_pbs_event;
use crate::os::process::{Pinned, Process};

api::assert_declared_type!(gpufence_pbs_handle);

#[unsafe(no_mangle)]
unsafe extern "C" fn gpufence_pbs_handle(event: *const gpufence_pbs_event) -> *mut c_char {
    let mut orders = Orders::default();
    // SAFETY: as the header demands.
    let (outcome, log) = api::collecting_log(|| unsafe { handle(event, &mut orders) });
    api::hand_over(orders.finish(&log, outcome.unwrap_or_else(|| Err(Objection::fail("internal error")))))
}

/// # Safety
/// `raw` and each of its pointers is null or as the header says.
unsafe fn handle(raw: *const gpufence_pbs_event, orders: &mut Orders) -> Result<(), Objection> {
    let missing = || Objection::fail("a required argument is null");
    // SAFETY: as the caller promised.
    let (raw, [input_file, mom_home, vnodes]) = unsafe {
        let raw = raw.as_ref().ok_or_else(missing)?;
        (raw, [raw.input_file, raw.mom_home, raw.vnodes].map(|text| copy_of(text)))
    };
    let server = |vnode: &str| -> Option<Attributes> {
        let vnode = CString::new(vnode).ok()?;
        // SAFETY: the function answers null, or a C string that lasts until its next call.
        let text = unsafe { copy_of(raw.describe?(raw.context, vnode.as_ptr())) }?;
        let attributes = text.lines().filter_map(|line| line.split_once('\t'));
        Some(attributes.map(|(name, value)| (name.to_owned(), value.to_owned())).collect())
    };
    let input_file = input_file.ok_or_else(missing)?;
    let input = std::fs::read(&input_file)
        .map_err(|error| Objection::fail(format!("cannot read {input_file}: {error}")))?;
    let event = Event {
        input: &input,
        mom_home: mom_home.ok_or_else(missing)?.into(),
        parent: pin_parent(raw.parent)
            .ok_or_else(|| Objection::Refuse(format!("{} is no process of PBS", raw.parent)))?,
        vnodes: vnodes.unwrap_or_default().lines().map(str::to_owned).collect(),
        server: &server as Server,
    };
    event.handle(orders)
}

/// Takes hold of the hook's parent. It must still be the caller or its ancestor, which a stranger who has been
/// given its id since the hook looked cannot be.
fn pin_parent(pid: libc::pid_t) -> Option<Pinned> {
    // To a cgroup, 0 means the caller; and 1 has adopted a hook whose parent has died.
    let pinned = Process::of(u32::try_from(pid).ok().filter(|&pid| pid > 1)?)?.pin()?;
    let caller = Process::of(std::process::id())?;
    caller
        .ancestors()
        .chain([caller.clone()])
        .any(|process| process.pid == pinned.process.pid)
        .then_some(pinned)
}
