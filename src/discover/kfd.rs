//! The topology of AMD's compute driver, the only place that lists the partitions that exist.

use std::str::FromStr;

use crate::inventory::{Inventory, PciAddress};
use crate::os::tree::{ReadError, Tree};

pub const NODES: &str = "sys/class/kfd/kfd/topology/nodes";
/// The graphics of Ryzen and Athlon processors. MI300A shares a package with processors too, but is the node's GPU.
const INTEGRATED_TARGETS: [u64; 13] =
    [80001, 90002, 90009, 90012, 100303, 100305, 100306, 100307, 110003, 110500, 110501, 110502, 110503];

#[derive(Default)]
pub struct Topology {
    /// One per whole GPU or partition, by rising number.
    pub gpu_nodes: Vec<Node>,
    cpu_nodes: Vec<u32>,
}

pub struct Node {
    pub number: u32,
    /// With several partitions, the partition's number takes the place of the PCI function.
    pub location: PciAddress,
    pub device_id: u16,
    pub render_minor: Option<u32>,
    pub unique_id: Option<u64>,
    pub hive_id: Option<u64>,
    pub dies: Option<u32>,
    pub is_integrated: bool,
    pub memory_bytes: Option<u64>,
}

impl Topology {
    pub fn read(tree: &Tree, inventory: &mut Inventory) -> Self {
        let names = inventory.layout.watch_folder(tree, NODES).unwrap_or_else(|error| {
            inventory.faults.push(error.to_string());
            Vec::new()
        });
        let mut numbers: Vec<u32> = names.iter().filter_map(|name| name.parse().ok()).collect();
        numbers.sort_unstable();
        let mut topology = Self::default();
        for number in numbers {
            match Node::read(tree, number) {
                Ok(Some(node)) => topology.gpu_nodes.push(node),
                Ok(None) => topology.cpu_nodes.push(number),
                Err(error) => inventory.faults.push(error.to_string()),
            }
        }
        topology
    }

    /// The CPU node at the end of one of the node's links. KFD numbers them as NUMA does.
    pub fn near_cpu_node(&self, tree: &Tree, node: &Node) -> Option<u32> {
        let links = format!("{NODES}/{}/io_links", node.number);
        tree.names(&links).ok()?.iter().find_map(|link| {
            let text = tree.text(&format!("{links}/{link}/properties")).ok()??;
            let to = Properties::of(&text).get("node_to")?;
            self.cpu_nodes.contains(&to).then_some(to)
        })
    }
}

impl Node {
    /// `None` for a CPU node.
    fn read(tree: &Tree, number: u32) -> Result<Option<Self>, ReadError> {
        let path = format!("{NODES}/{number}/properties");
        let text = tree.text(&path)?.ok_or_else(|| tree.malformed(&path, "it does not exist"))?;
        let properties = Properties::of(&text);
        let lacks = |key| tree.malformed(&path, format!("it has no valid {key}"));
        if properties.get::<u64>("simd_count").ok_or_else(|| lacks("simd_count"))? == 0 {
            return Ok(None);
        }
        let known = |key| properties.get::<u64>(key).filter(|&value| value != 0);
        let bank = tree.text(&format!("{NODES}/{number}/mem_banks/0/properties")).ok().flatten();
        Ok(Some(Self {
            number,
            // Old kernels have no `domain`.
            location: PciAddress::new(
                properties.get("domain").unwrap_or_default(),
                properties.get("location_id").ok_or_else(|| lacks("location_id"))?,
            ),
            device_id: properties.get("device_id").ok_or_else(|| lacks("device_id"))?,
            render_minor: properties
                .get::<u16>("drm_render_minor")
                .filter(|&minor| minor >= 128)
                .map(u32::from),
            unique_id: known("unique_id"),
            hive_id: known("hive_id"),
            dies: properties.get("num_xcc").filter(|&dies| dies != 0),
            is_integrated: known("gfx_target_version")
                .is_some_and(|version| INTEGRATED_TARGETS.contains(&version)),
            memory_bytes: bank
                .and_then(|bank| Properties::of(&bank).get("size_in_bytes"))
                .or_else(|| known("local_mem_size")),
        }))
    }
}

/// Lines of `key value`, in decimal.
struct Properties<'a>(Vec<(&'a str, &'a str)>);

impl<'a> Properties<'a> {
    fn of(text: &'a str) -> Self {
        Self(text.lines().filter_map(|line| line.split_once(' ')).collect())
    }

    fn get<T: FromStr>(&self, key: &str) -> Option<T> {
        self.0.iter().find(|&&(name, _)| name == key)?.1.trim().parse().ok()
    }
}
