//! What an event asks PBS to do, and the lines of tab-separated fields in which the C API returns that.
//! `c_headers/gpufence.h` lists those lines.

use engine::{Blame, Refusal};
use model::grant::Variable;

use super::labels::Resource;
use crate::ffi::api::Message;

/// One change to a task, a job or a vnode.
#[derive(Clone, Debug, PartialEq)]
pub enum Order {
    /// Sets or unsets one of the task's variables.
    Variable(Variable),
    /// Sets a resource in the job's `resources_used`.
    Used { resource: &'static str, value: String },
    /// Sets a figure of use in the `resources_used` of the `job` with this id, or else of the event's own job.
    Usage { job: Option<String>, resource: &'static str, value: String },
    /// Changes a vnode, and creates it if need be.
    Vnode(String, VnodeChange),
}

/// One change to a vnode.
#[derive(Clone, Debug, PartialEq)]
pub enum VnodeChange {
    /// Sets the named resource in `resources_available`, or unsets it if the value is empty.
    Resource(String, Resource),
    /// Sets the comment, or unsets it if it is empty.
    Comment(String),
    Sharing(String),
    /// Clears the offline state.
    Online,
}

/// The orders of one event so far.
pub type Orders = Vec<Order>;

/// Returns `orders`, the log and the verdict as the C API's lines. An order that sets `sharing` or a figure of use has
/// no such line, and is left out. The verdict is `fail` only if the node is to blame, since the hook may take the
/// host offline for that.
pub fn as_lines(orders: &[Order], log: &[Message], outcome: Result<(), Refusal>) -> String {
    let mut lines: String = orders.iter().filter_map(order_line).collect();
    for (level, text) in log {
        lines += &line(&["log", if *level <= log::Level::Warn { "error" } else { "info" }, text]);
    }
    lines
        + &match outcome {
            Ok(()) => line(&["accept"]),
            Err(refusal) if refusal.blame == Blame::Node => line(&["fail", &refusal.to_string()]),
            Err(refusal) => line(&["refuse", &refusal.to_string()]),
        }
}

/// Returns the C API's line for an order, if it has one.
fn order_line(order: &Order) -> Option<String> {
    Some(match order {
        // PBS would cut the value at a bare comma.
        Order::Variable((name, Some(value))) => line(&["setenv", name, &value.replace(',', "\\,")]),
        Order::Variable((name, None)) => line(&["unsetenv", name]),
        Order::Used { resource, value } => line(&["used", resource, value]),
        Order::Vnode(vnode, VnodeChange::Resource(name, Resource { kind, value })) => {
            line(&["resource", vnode, name, kind, value])
        }
        Order::Vnode(vnode, VnodeChange::Comment(text)) => line(&["comment", vnode, text]),
        Order::Vnode(vnode, VnodeChange::Online) => line(&["online", vnode]),
        Order::Vnode(_, VnodeChange::Sharing(_)) | Order::Usage { .. } => return None,
    })
}

/// Joins fields into a line. Control characters become spaces, so that no field can end its line or start another.
fn line(fields: &[&str]) -> String {
    let fields: Vec<_> = fields.iter().map(|field| field.replace(char::is_control, " ")).collect();
    fields.join("\t") + "\n"
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_cannot_forge_an_order() {
        assert_eq!(as_lines(&[], &[], Err(Refusal::blaming_job("no\naccept\t\0"))), "refuse\tno accept  \n");
    }
}
