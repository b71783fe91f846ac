//! Puts back the vnodes that the hook has taken offline for a fault of the host, once that has passed.

use engine::Refusal;
use engine::events::EventKind;
use engine::node::outage::{self, Verdict};

use super::Host;
use super::orders::{Order, Orders, VnodeChange};
use super::vnodes::{Attributes, Server};

/// Returns the cause of the outage, if the vnode's comment says that the hook took it offline for a fault that may
/// pass. Whether the vnode is still offline is not checked.
pub fn passing_cause(vnode: &Attributes) -> Option<&str> {
    outage::passing_cause(vnode.get("comment")?)
}

/// Whether the server has this vnode marked as offline.
pub fn is_offline(vnode: &Attributes) -> bool {
    vnode.get("state").is_some_and(|state| state.contains("offline"))
}

/// Records that the hook is about to take the host offline for `fault`, unless `server` says that it is offline already.
pub fn record_outage(host: &Host, server: Option<Server>, fault: &Refusal) {
    if !server.and_then(|server| server(&host.name)).is_some_and(|natural| is_offline(&natural)) {
        host.machine.engine.record_event(EventKind::Drain, None, &fault.to_string());
    }
}

/// Puts the host back in service once its fault has stayed away long enough. Call it only in a round that has found no
/// fault. Nothing happens unless the natural vnode has our comment about an outage.
///
/// The orders are for the natural vnode and for each of `listed` that has that comment. If an administrator has put the
/// host back already, they only clear the comments. If the engine leaves it to one, they only replace the comments.
pub fn put_back(host: &Host, listed: &[String], server: Server, orders: &mut Orders) {
    let Some(natural) = server(&host.name) else { return };
    let Some(cause) = passing_cause(&natural) else { return };
    let (comment, is_resumed) = if is_offline(&natural) {
        match host.machine.engine.note_no_fault(cause, &host.machine.config.node.health) {
            Verdict::Wait => return,
            Verdict::Resume => (String::new(), true),
            Verdict::LeaveToAPerson(reason) => (reason, false),
        }
    } else {
        // A person has put the host back. Our comment is removed, or the next outage would be taken for ours.
        host.machine.engine.record_event(EventKind::Return, None, "the host has been put back in PBS");
        (String::new(), false)
    };
    if is_resumed {
        log::info!("the host is back in service, since this fault has stayed away: {cause}");
        host.machine.engine.record_event(
            EventKind::Return,
            None,
            &format!("this fault has stayed away: {cause}"),
        );
    }
    let others = listed.iter().filter(|name| **name != host.name);
    let ours = others.filter(|name| server(name).is_some_and(|vnode| passing_cause(&vnode).is_some()));
    for name in ours.chain([&host.name]) {
        if is_resumed {
            orders.push(Order::Vnode(name.clone(), VnodeChange::Online));
        }
        orders.push(Order::Vnode(name.clone(), VnodeChange::Comment(comment.clone())));
    }
}
