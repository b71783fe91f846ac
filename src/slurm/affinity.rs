//! The socket that each GPU is near, as Slurm counts sockets.
//!
//! From 24.11 on, a node drains unless a GPU's cores are a whole socket. What a socket is depends
//! on the node's line in slurm.conf, so slurmd is asked rather than the kernel.

use std::collections::BTreeMap;

use crate::inventory::UnitRef;
use crate::os::tree::Tree;

pub trait Processors {
    /// As the node registers with the controller.
    fn cores_per_socket(&self) -> Option<u32>;
    /// From a list of the kernel's CPU numbers, such as `0-3,8`, to one of Slurm's core numbers.
    fn cores_of(&self, cpus: &str) -> Option<String>;
    fn cpus_of(&self, cores: &str) -> Option<String>;
}

#[derive(Clone, Debug, PartialEq)]
pub struct Socket {
    pub cores: String,
    pub cpus: String,
}

/// The socket of each NUMA node that has one of `units`. Slurm wants cores for all records or for
/// none, so one unknown makes all unknown.
pub fn sockets(
    tree: &Tree,
    processors: &impl Processors,
    units: &[UnitRef],
) -> Option<BTreeMap<u32, Socket>> {
    let cpus_of_node =
        |node| Some((node, tree.value(&format!("sys/devices/system/node/node{node}/cpulist"))?));
    let near: BTreeMap<u32, String> =
        units.iter().map(|held| cpus_of_node(held.gpu.numa_node?)).collect::<Option<_>>()?;

    let cores_per_socket = processors.cores_per_socket()?;
    let socket_of = |cpus: &str| {
        let (first, last) = bounds(&processors.cores_of(cpus)?)?;
        let start = first - first % cores_per_socket;
        let end = start + cores_per_socket - 1;
        let cores = (last <= end).then(|| format!("{start}-{end}"))?;
        Some(Socket { cpus: processors.cpus_of(&cores)?, cores })
    };
    near.iter().map(|(&node, cpus)| Some((node, socket_of(cpus)?))).collect()
}

fn bounds(list: &str) -> Option<(u32, u32)> {
    let numbers = || list.split([',', '-']).map(|number| number.parse().ok());
    Some((numbers().next()??, numbers().next_back()??))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::inventory::examples::mixed_node;

    /// A stand-in for slurmd on 16 cores without threads.
    struct Sixteen {
        sockets: u32,
    }

    impl Processors for Sixteen {
        fn cores_per_socket(&self) -> Option<u32> {
            Some(16 / self.sockets)
        }
        fn cores_of(&self, cpus: &str) -> Option<String> {
            Some(cpus.to_owned())
        }
        fn cpus_of(&self, cores: &str) -> Option<String> {
            Some(cores.to_owned())
        }
    }

    #[test]
    fn a_numa_node_is_widened_to_its_socket_unless_it_spans_several() {
        let root = tempfile::tempdir().unwrap();
        let folder = root.path().join("sys/devices/system/node/node3");
        std::fs::create_dir_all(&folder).unwrap();
        std::fs::write(folder.join("cpulist"), "12-15\n").unwrap();
        let mut node = mixed_node();
        node.gpus.iter_mut().for_each(|gpu| gpu.numa_node = Some(3));
        let cores = |count| {
            Some(
                sockets(&Tree::at(root.path()), &Sixteen { sockets: count }, &node.offered())?[&3]
                    .cores
                    .clone(),
            )
        };
        assert_eq!(cores(2).as_deref(), Some("8-15"));
        assert_eq!(cores(4).as_deref(), Some("12-15"));
        assert_eq!(cores(8), None);
    }
}
