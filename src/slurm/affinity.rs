//! Finds the CPU socket that each GPU is attached to, in Slurm's numbering of cores.
//!
//! From Slurm 24.11 on, a node drains unless a GPU's cores are a whole socket. What counts as a socket
//! depends on the node's line in slurm.conf, so we ask slurmd rather than the kernel.

use std::collections::BTreeMap;

use engine::discover::tree::Tree;
use model::inventory::UnitRef;

/// Slurm's view of the node's processors. A method returns `None` if the answer is unknown.
pub trait Processors {
    /// Returns the number of cores per socket that the node registers with the controller.
    fn cores_per_socket(&self) -> Option<u32>;
    /// Converts a list of the kernel's CPU numbers, such as `0-3,8`, into a list of Slurm's core numbers.
    fn cores_of(&self, cpus: &str) -> Option<String>;
    /// Converts a list of Slurm's core numbers into a list of the kernel's CPU numbers.
    fn cpus_of(&self, cores: &str) -> Option<String>;
}

/// One socket, as a list of Slurm's core numbers and as a list of the kernel's CPU numbers.
#[derive(Clone, Debug, PartialEq)]
pub struct Socket {
    pub cores: String,
    pub cpus: String,
}

/// Maps each NUMA node that has one of `units` to the socket that contains it.
///
/// Returns `None` if any unit's socket is unknown or its NUMA node spans several sockets, because Slurm wants
/// cores for all GPU records or for none.
pub fn sockets(
    tree: &Tree,
    processors: &impl Processors,
    units: &[UnitRef],
) -> Option<BTreeMap<u32, Socket>> {
    let cpus_of_node =
        |node| Some((node, tree.value(&format!("sys/devices/system/node/node{node}/cpulist"))?));
    let cpus_by_node: BTreeMap<u32, String> =
        units.iter().map(|unit_ref| cpus_of_node(unit_ref.gpu.numa_node?)).collect::<Option<_>>()?;

    let cores_per_socket = processors.cores_per_socket()?;
    let socket_of = |cpus: &str| {
        let (first, last) = first_and_last(&processors.cores_of(cpus)?)?;
        let start = first - first % cores_per_socket;
        let end = start + cores_per_socket - 1;
        let cores = (last <= end).then(|| format!("{start}-{end}"))?;
        Some(Socket { cpus: processors.cpus_of(&cores)?, cores })
    };
    cpus_by_node.iter().map(|(&node, cpus)| Some((node, socket_of(cpus)?))).collect()
}

/// Returns the first and the last number of a list such as `0-3,8`, or `None` if either is not a number.
fn first_and_last(list: &str) -> Option<(u32, u32)> {
    let numbers = || list.split([',', '-']).map(|number| number.parse().ok());
    Some((numbers().next()??, numbers().next_back()??))
}

#[cfg(test)]
mod tests {
    use super::*;
    use model::examples::mixed_node;

    /// A stand-in for slurmd on 16 cores without threads.
    struct SixteenCores {
        sockets: u32,
    }

    impl Processors for SixteenCores {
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
                sockets(&Tree::at(root.path()), &SixteenCores { sockets: count }, &node.offered())?[&3]
                    .cores
                    .clone(),
            )
        };
        assert_eq!(cores(2).as_deref(), Some("8-15"));
        assert_eq!(cores(4).as_deref(), Some("12-15"));
        assert_eq!(cores(8), None);
    }
}
