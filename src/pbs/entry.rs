//! The PBS part of the C API. `c_headers/gpufence.h` says what callers promise.

use std::ffi::{CString, c_char};

use engine::Refusal;
use kernel::process::{Pinned, Process};

use super::event::Event;
use super::input::Input;
use super::orders::{self, Orders};
use super::reply;
use super::vnodes::{Attributes, Server};
use crate::ffi::api::{self, copy_of};
use crate::ffi::bindings::gpufence_pbs_event;

api::assert_declared_type!(gpufence_pbs_handle);
api::assert_declared_type!(gpufence_pbs_reply);

/// Handles one event of a MoM hook, and returns the orders for the hook, which end with the log and the verdict. A
/// failure or a panic is reported in that verdict. The caller frees the text with `gpufence_free`.
#[unsafe(no_mangle)]
unsafe extern "C" fn gpufence_pbs_handle(event: *const gpufence_pbs_event) -> *mut c_char {
    let mut orders = Orders::new();
    // SAFETY: the header requires of the caller what `handle` does.
    let (outcome, log) = api::collecting_log(|| unsafe { handle(event, false, &mut orders) }.map(drop));
    api::hand_over(orders::as_lines(&orders, &log, outcome.unwrap_or_else(internal_error)))
}

/// Handles one event as [`gpufence_pbs_handle`] does, but writes the orders to `output_file` in MoM's own form, and
/// returns only the log and the verdict.
#[unsafe(no_mangle)]
unsafe extern "C" fn gpufence_pbs_reply(
    event: *const gpufence_pbs_event,
    output_file: *const c_char,
) -> *mut c_char {
    let (outcome, log) = api::collecting_log(|| {
        let mut orders = Orders::new();
        // SAFETY: the header requires null or a C string.
        let output_file = unsafe { copy_of(output_file) }.ok_or_else(null_argument)?;
        // SAFETY: the header requires of the caller what `handle` does.
        let task =
            unsafe { handle(event, true, &mut orders) }.and_then(|input| reply::task(Input(&input), &orders));
        let reply = [&reply::changes(&orders), task.as_deref().unwrap_or_default()].concat();
        let written = std::fs::write(&output_file, reply);
        task.and(
            written.map_err(|error| Refusal::blaming_node(format!("cannot write {output_file}: {error}"))),
        )
    });
    api::hand_over(orders::as_lines(&[], &log, outcome.unwrap_or_else(internal_error)))
}

/// Returns the outcome of a call that has panicked.
fn internal_error() -> Result<(), Refusal> {
    Err(Refusal::blaming_node("internal error in gpufence; please report it with MoM's log"))
}

/// Returns the refusal for a null pointer where none is allowed.
fn null_argument() -> Refusal {
    Refusal::blaming_node("a required argument is null")
}

/// Turns the C form of an event into an [`Event`], handles that, and returns the content of its input file. It also
/// fails if `raw`, its `input_file` or its `mom_home` is null, or if its `parent` is neither this process nor an
/// ancestor.
///
/// # Safety
/// `raw` and each of its pointers must be null or as the header says.
unsafe fn handle(
    raw: *const gpufence_pbs_event,
    is_from_our_hook: bool,
    orders: &mut Orders,
) -> Result<Vec<u8>, Refusal> {
    // SAFETY: the caller promises that each pointer is null or valid.
    let (raw, [input_file, mom_home, vnodes]) = unsafe {
        let raw = raw.as_ref().ok_or_else(null_argument)?;
        (raw, [raw.input_file, raw.mom_home, raw.vnodes].map(|text| copy_of(text)))
    };
    let server = |vnode: &str| -> Option<Attributes> {
        let vnode = CString::new(vnode).ok()?;
        // SAFETY: the function answers null, or a C string that lasts until its next call.
        let text = unsafe { copy_of(raw.describe?(raw.context, vnode.as_ptr())) }?;
        let attributes = text.lines().filter_map(|line| line.split_once('\t'));
        Some(attributes.map(|(name, value)| (name.to_owned(), value.to_owned())).collect())
    };
    let input_file = input_file.ok_or_else(null_argument)?;
    let input = std::fs::read(&input_file)
        .map_err(|error| Refusal::blaming_node(format!("cannot read {input_file}: {error}")))?;
    let event = Event {
        input: Input(&input),
        mom_home: mom_home.ok_or_else(null_argument)?.into(),
        parent: pin_parent(raw.parent).ok_or_else(|| {
            Refusal::blaming_job(format!("process {} is not the hook's parent, or has ended", raw.parent))
        })?,
        vnodes: match vnodes {
            Some(vnodes) => vnodes.lines().map(str::to_owned).collect(),
            None => Input(&input).listed_vnodes().into_iter().collect(),
        },
        server: &server as Server,
        is_from_our_hook,
    };
    event.handle(orders)?;
    Ok(input)
}

/// Pins the hook's parent `pid`, so that no later process with its id is taken for it. Returns `None` unless it is
/// above 1 and is the caller or its ancestor, which a stranger who was given the id since the hook looked cannot be.
fn pin_parent(pid: libc::pid_t) -> Option<Pinned> {
    // 0 is refused because it means the caller to a cgroup, and 1 because init adopts a hook whose parent has died.
    let pinned = Process::of(u32::try_from(pid).ok().filter(|&pid| pid > 1)?)?.pin()?;
    let caller = Process::of(std::process::id())?;
    caller
        .ancestors()
        .chain([caller.clone()])
        .any(|process| process.pid == pinned.process.pid)
        .then_some(pinned)
}
