//! AMD GPUs and their compute partitions.

use std::collections::{BTreeMap, BTreeSet};

use super::kfd::{Node, Topology};
use super::{Fault, drm, pci};
use crate::inventory::layout::Witness;
use crate::inventory::types::{self, AmdModel};
use crate::inventory::{DeviceFile, Gpu, Inventory, PciAddress, Unit, UnitKind, Vendor};
use crate::tree::Tree;

pub struct Driver<'a> {
    tree: &'a Tree,
    topology: Topology,
    /// Grouped by PCI address, because only some kernels give a GPU's partitions one `unique_id`.
    nodes_by_gpu: BTreeMap<PciAddress, Vec<Node>>,
}

impl<'a> Driver<'a> {
    pub fn read(tree: &'a Tree, on_bus: &BTreeMap<PciAddress, Vendor>, inventory: &mut Inventory) -> Self {
        let mut topology = Topology::read(tree, inventory);
        let mut nodes_by_gpu = BTreeMap::<_, Vec<_>>::new();
        let (mut locations, mut minors) = (BTreeSet::new(), BTreeSet::new());
        for node in topology.gpu_nodes.drain(..) {
            // Two units behind one file could not be kept apart.
            if !locations.insert(node.location)
                || node.render_minor.is_some_and(|minor| !minors.insert(minor))
            {
                let number = node.number;
                inventory.warnings.push(format!(
                    "KFD node {number} is ignored: an earlier node has its address or render minor"
                ));
                continue;
            }
            // An SR-IOV function has real function bits.
            let is_real = on_bus.contains_key(&node.location);
            let address = if is_real { node.location } else { node.location.with_function_zero() };
            nodes_by_gpu.entry(address).or_default().push(node);
        }
        Self { tree, topology, nodes_by_gpu }
    }

    pub fn addresses(&self) -> impl Iterator<Item = PciAddress> {
        self.nodes_by_gpu.keys().copied()
    }

    pub fn describe(&self, gpu: &mut Gpu, inventory: &mut Inventory) -> Result<(), Fault> {
        let Some(nodes) = self.nodes_by_gpu.get(&gpu.pci) else {
            let elsewhere = pci::held_elsewhere(self.tree, gpu.pci, "amdgpu");
            return Err(elsewhere
                .as_deref()
                .unwrap_or("the amdgpu driver lists no compute (KFD) node for it")
                .into());
        };
        let first = &nodes[0];
        let model = types::amd_model(first.device_id);
        gpu.uuid = first.unique_id.map(|id| format!("GPU-{id:016x}"));
        gpu.numa_node = gpu.numa_node.or_else(|| self.topology.near_cpu_node(self.tree, first));
        gpu.temperature_c = temperature_c(self.tree, gpu.pci);
        gpu.links = self.hive_peers(gpu.pci, first);
        gpu.memory_mode = self.mode(gpu.pci, "current_memory_partition", inventory)?;
        gpu.compute_mode = self
            .mode(gpu.pci, "current_compute_partition", inventory)?
            .or_else(|| mode_from_dies(&model, nodes));

        let is_whole = matches!(gpu.compute_mode.as_deref(), None | Some("SPX"));
        if is_whole && (nodes.len() > 1 || first.location != gpu.pci) {
            let mode = gpu.compute_mode.as_deref().unwrap_or("unknown");
            return Err(format!("KFD lists partitions of it, but its compute mode is {mode}").into());
        }
        let type_name = types::amd_type(&model, gpu.compute_mode.as_deref(), gpu.memory_mode.as_deref());
        for node in nodes {
            let mut unit = Unit {
                name: format!("{}p{}", gpu.name, node.location.function() - gpu.pci.function()),
                type_name: type_name.clone(),
                kind: UnitKind::Partition,
                memory_bytes: node.memory_bytes,
                // Partitions may share an id, and ROCr rejects one that matches twice.
                uuid: None,
                kfd_node: Some(node.number),
                files: node.render_minor.map(DeviceFile::Render).into_iter().collect(),
                // Work sent through a card node goes to any partition, so no partition gets one.
                display_files: Vec::new(),
            };
            if is_whole {
                let mut display_files = drm::files_of(self.tree, gpu.pci)?;
                display_files.retain(|file| matches!(file, DeviceFile::Card(_)));
                unit = Unit {
                    name: gpu.name.clone(),
                    kind: UnitKind::Whole,
                    uuid: gpu.uuid.clone(),
                    display_files,
                    ..unit
                };
            }
            gpu.units.push(unit);
        }
        match nodes.iter().find(|node| node.render_minor.is_none()) {
            Some(node) => {
                Err(format!("KFD node {} names no render node, so it cannot be fenced", node.number).into())
            }
            None => Ok(()),
        }
    }

    /// A mode is part of the type, so one that cannot be read is a fault, not an unknown.
    fn mode(
        &self,
        address: PciAddress,
        file: &str,
        inventory: &mut Inventory,
    ) -> Result<Option<String>, Fault> {
        let path = format!("{}/{file}", address.sysfs());
        let Some(mode) = inventory.layout.watch(self.tree, Witness::Text(path.clone()))? else {
            return Ok(None);
        };
        match mode.to_ascii_uppercase() {
            // What virtual functions and some firmware report.
            mode if mode == "UNKNOWN" => Ok(None),
            mode if (1..=8).contains(&mode.len()) && mode.chars().all(|c| c.is_ascii_alphanumeric()) => {
                Ok(Some(mode))
            }
            _ => Err(self.tree.malformed(&path, "it names no mode").into()),
        }
    }

    fn hive_peers(&self, address: PciAddress, node: &Node) -> Vec<PciAddress> {
        let in_hive = |other: &Node| node.hive_id.is_some() && other.hive_id == node.hive_id;
        let peers = self.nodes_by_gpu.iter().filter(|&(&peer, nodes)| peer != address && in_hive(&nodes[0]));
        peers.map(|(&peer, _)| peer).collect()
    }
}

/// For trees without the PCI side. The dies per partition name the mode; the number of partitions
/// does not, since four are QPX on one model and CPX on another, and some may be missing.
fn mode_from_dies(model: &AmdModel, nodes: &[Node]) -> Option<String> {
    let dies = nodes[0].dies?;
    let mode = match model.dies.map(|total| total / dies) {
        None if dies == 1 && nodes.len() > 1 => "CPX",
        Some(_) if dies == 1 => "CPX",
        Some(1) => "SPX",
        Some(2) => "DPX",
        Some(3) => "TPX",
        Some(4) => "QPX",
        _ => return None,
    };
    Some(mode.to_owned())
}

/// The junction temperature, or the edge where there is none. MI300 and later have no edge sensor.
fn temperature_c(tree: &Tree, address: PciAddress) -> Option<f64> {
    let device = address.sysfs();
    // On older kernels, reading a sensor wakes a sleeping GPU.
    if tree.value::<String>(&format!("{device}/power/runtime_status")).as_deref() == Some("suspended") {
        return None;
    }
    let hwmon = format!("{device}/hwmon/{}", tree.names(&format!("{device}/hwmon")).ok()?.first()?);
    let sensor = |wanted| {
        let label = |number| tree.value::<String>(&format!("{hwmon}/temp{number}_label"));
        let number = [2, 1, 3].into_iter().find(|&number| label(number).as_deref() == Some(wanted))?;
        tree.value::<i32>(&format!("{hwmon}/temp{number}_input"))
    };
    let celsius = f64::from(sensor("junction").or_else(|| sensor("edge"))?) / 1000.0;
    (-50.0..200.0).contains(&celsius).then_some(celsius)
}
