//! Reads the topology of KFD, AMD's compute driver. It is the only list of the partitions that really exist.

use std::str::FromStr;

use kernel::files::ReadError;
use model::inventory::{Inventory, PciAddress};

use super::layout::Watch;
use crate::discover::tree::Tree;

/// The folder that has one entry for each KFD node: a CPU's NUMA node, a whole GPU or a partition.
pub const NODES: &str = "sys/class/kfd/kfd/topology/nodes";
/// The `gfx_target_version` of the graphics built into Ryzen and Athlon processors. MI300A also shares a
/// package with processors, but is left out because it is its node's main GPU.
const INTEGRATED_TARGETS: [u64; 13] =
    [80001, 90002, 90009, 90012, 100303, 100305, 100306, 100307, 110003, 110500, 110501, 110502, 110503];

/// All of KFD's nodes.
#[derive(Default)]
pub struct Topology {
    /// One node for each whole GPU or partition, sorted by number.
    pub gpu_nodes: Vec<Node>,
    /// The numbers of the CPU nodes.
    cpu_nodes: Vec<u32>,
}

/// A whole GPU or a partition, as KFD describes it.
pub struct Node {
    pub number: u32,
    /// The GPU's PCI address. If it has several partitions, the partition's number replaces the PCI function.
    pub location: PciAddress,
    pub device_id: u16,
    pub render_minor: Option<u32>,
    pub unique_id: Option<u64>,
    /// The id of the XGMI hive, a group of directly linked GPUs, if the GPU is in one.
    pub hive_id: Option<u64>,
    /// The number of compute dies (XCCs) in this node.
    pub dies: Option<u32>,
    pub is_integrated: bool,
    pub memory_bytes: Option<u64>,
}

impl Topology {
    /// Reads all KFD nodes, and makes their list an indicator of the layout. A node that cannot be read is
    /// left out, and added to the inventory's faults.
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

    /// Returns the NUMA node that `node` is attached to: the first CPU node that one of its links leads to.
    /// KFD gives CPU nodes their NUMA numbers.
    pub fn near_cpu_node(&self, tree: &Tree, node: &Node) -> Option<u32> {
        let links = format!("{NODES}/{}/io_links", node.number);
        tree.names(&links).ok()?.iter().find_map(|link| {
            let text = tree.text(&format!("{links}/{link}/properties")).ok()??;
            let to = Properties::parse(&text).get("node_to")?;
            self.cpu_nodes.contains(&to).then_some(to)
        })
    }
}

impl Node {
    /// Reads the KFD node that has this number. Returns `None` if it is a CPU node.
    fn read(tree: &Tree, number: u32) -> Result<Option<Self>, ReadError> {
        let path = format!("{NODES}/{number}/properties");
        let text = tree.text(&path)?.ok_or_else(|| tree.malformed(&path, "it does not exist"))?;
        let properties = Properties::parse(&text);
        let missing_key = |key| tree.malformed(&path, format!("it has no valid {key}"));
        if properties.get::<u64>("simd_count").ok_or_else(|| missing_key("simd_count"))? == 0 {
            return Ok(None);
        }
        let nonzero = |key| properties.get::<u64>(key).filter(|&value| value != 0);
        let bank = tree.text(&format!("{NODES}/{number}/mem_banks/0/properties")).ok().flatten();
        Ok(Some(Self {
            number,
            // Old kernels have no `domain`.
            location: PciAddress::new(
                properties.get("domain").unwrap_or_default(),
                properties.get("location_id").ok_or_else(|| missing_key("location_id"))?,
            ),
            device_id: properties.get("device_id").ok_or_else(|| missing_key("device_id"))?,
            render_minor: properties
                .get::<u16>("drm_render_minor")
                .filter(|&minor| minor >= 128)
                .map(u32::from),
            unique_id: nonzero("unique_id"),
            hive_id: nonzero("hive_id"),
            dies: properties.get("num_xcc").filter(|&dies| dies != 0),
            is_integrated: nonzero("gfx_target_version")
                .is_some_and(|version| INTEGRATED_TARGETS.contains(&version)),
            memory_bytes: bank
                .and_then(|bank| Properties::parse(&bank).get("size_in_bytes"))
                .or_else(|| nonzero("local_mem_size")),
        }))
    }
}

/// The content of a KFD `properties` file, whose lines are a key and a decimal value.
struct Properties<'a>(Vec<(&'a str, &'a str)>);

impl<'a> Properties<'a> {
    /// Splits the text of a `properties` file into keys and values.
    fn parse(text: &'a str) -> Self {
        Self(text.lines().filter_map(|line| line.split_once(' ')).collect())
    }

    /// Returns the value of `key`, or `None` if it is missing or is not a valid `T`.
    fn get<T: FromStr>(&self, key: &str) -> Option<T> {
        self.0.iter().find(|&&(name, _)| name == key)?.1.trim().parse().ok()
    }
}
