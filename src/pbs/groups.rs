//! Names the groups of vnodes, which PBS calls placement sets, that keep a job's units close together.
//!
//! The scheduler gives a job the first group that has room for it. Groups with the same CPUs are tried in the order in
//! which the natural vnode lists them. So it lists GPUs, then sockets, then the host, and last a group of all hosts,
//! without which a job would wait for one host although several together have room.

use std::collections::BTreeMap;

use model::inventory::{Gpu, Inventory, UnitRef};

/// The resource that lists a vnode's groups.
pub const RESOURCE: &str = "gpufence_group";
/// The group to which every vnode of every host belongs.
const ALL_HOSTS: &str = "all";

/// Returns the groups to which every vnode of `host` belongs.
pub fn of_host(host: &str) -> [String; 2] {
    [host.to_owned(), ALL_HOSTS.to_owned()]
}

/// Returns the group of the units of `gpu`, unless it has just one.
pub fn of_gpu(host: &str, gpu: &Gpu) -> Option<String> {
    (gpu.units.len() > 1).then(|| format!("{host}/{}", gpu.name))
}

/// Returns the group of the socket of `gpu`, unless that is unknown or has all of the node's GPUs.
pub fn of_socket(host: &str, gpu: &Gpu, node: &Inventory) -> Option<String> {
    let numa_node =
        gpu.numa_node.filter(|_| node.gpus.iter().any(|other| other.numa_node != gpu.numa_node))?;
    Some(format!("{host}/numa{numa_node}"))
}

/// Returns all groups of the host in the order in which the scheduler should try them. Among GPUs and among sockets,
/// the one with the fewest free units comes first, so that whole ones stay free for larger jobs.
pub fn in_order(host: &str, node: &Inventory, is_free: impl Fn(UnitRef) -> bool) -> Vec<String> {
    let mut free_units = [BTreeMap::new(), BTreeMap::new()];
    for gpu in &node.gpus {
        let count = gpu.unit_refs().filter(|&unit| is_free(unit)).count();
        for (level, group) in free_units.iter_mut().zip([of_gpu(host, gpu), of_socket(host, gpu, node)]) {
            if let Some(group) = group {
                *level.entry(group).or_insert(0) += count;
            }
        }
    }
    let fullest_first = |level: BTreeMap<String, usize>| {
        let mut groups = Vec::from_iter(level);
        groups.sort_by_key(|(group, free)| (*free, group.len()));
        groups.into_iter().map(|(group, _)| group)
    };
    free_units.into_iter().flat_map(fullest_first).chain(of_host(host)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pbs::examples;

    #[test]
    fn small_and_full_groups_come_first() {
        let order = |node, taken: &str| in_order("h", &node, |unit| unit.unit.name != taken).join(" ");
        assert_eq!(
            order(examples::node(4, 2), "gpu2p1"),
            "h/gpu2 h/gpu0 h/gpu1 h/gpu3 h/numa1 h/numa0 h all"
        );
        assert_eq!(order(examples::node(4, 1), ""), "h/numa0 h/numa1 h all");
        assert_eq!(order(examples::node(1, 1), ""), "h all");
    }
}
