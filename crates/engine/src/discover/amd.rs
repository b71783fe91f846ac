//! Describes AMD GPUs and their compute partitions, from sysfs and the topology of KFD, AMD's compute driver.

use std::collections::{BTreeMap, BTreeSet};

use kernel::watchdog::HUNG;
use model::inventory::layout::{Indicator, UNKNOWN_MODE};
use model::inventory::types::{self, Model};
use model::inventory::{
    ComputeFiles, ComputeMode, DeviceFile, Gpu, Inventory, MemoryMode, PciAddress, Unit, UnitKind, Vendor,
};

use super::kfd::{Node, Topology};
use super::pci::{self, Bus, Device};
use super::{Fault, INTEGRATED, drm};
use crate::discover::tree::Tree;

/// The PCI device ids of the graphics in Ryzen processors, from Raven Ridge to Krackan Point.
const INTEGRATED_DEVICES: [u16; 21] = [
    0x15dd, 0x15d8, 0x1636, 0x164c, 0x1638, 0x15e7, 0x163f, 0x1435, 0x164d, 0x1681, 0x164e, 0x1506, 0x15bf,
    0x15c8, 0x1900, 0x1901, 0x13c0, 0x150e, 0x1586, 0x1114, 0x1902,
];
/// The PCI vendor id of AMD's processors. Its GPUs have another.
const PROCESSOR_VENDOR: &str = "0x1022";

/// What AMD's driver says about the node's GPUs.
pub struct Driver<'a> {
    tree: &'a Tree,
    topology: Topology,
    /// The KFD nodes of each GPU: one, or one per partition. They are grouped by PCI address, because only
    /// some kernels give all partitions of a GPU the same `unique_id`.
    nodes_by_gpu: BTreeMap<PciAddress, Vec<Node>>,
}

impl<'a> Driver<'a> {
    /// Reads the KFD topology and groups its nodes by GPU. Faults and warnings are added to `inventory`. A node with
    /// the address or render minor of an earlier one is dropped, with a warning.
    pub fn read(tree: &'a Tree, on_bus: &Bus, inventory: &mut Inventory) -> Self {
        let mut topology = Topology::read(tree, inventory);
        let mut nodes_by_gpu = BTreeMap::<_, Vec<_>>::new();
        let (mut locations, mut minors) = (BTreeSet::new(), BTreeSet::new());
        for node in topology.gpu_nodes.drain(..) {
            // A duplicate is ignored, since no fence could separate two units that have the same device file.
            if !locations.insert(node.location)
                || node.render_minor.is_some_and(|minor| !minors.insert(minor))
            {
                let number = node.number;
                inventory.warnings.push(format!(
                    "AMD's compute driver lists two devices with the same address or device file, so the second (KFD node {number}) is not offered"
                ));
                continue;
            }
            // The function in a location is a partition's number, unless the bus has it, as with SR-IOV.
            let is_pci_function = on_bus.contains_key(&node.location);
            let address = if is_pci_function { node.location } else { node.location.with_function_zero() };
            nodes_by_gpu.entry(address).or_default().push(node);
        }
        Self { tree, topology, nodes_by_gpu }
    }

    /// Returns the PCI address of each GPU that KFD lists.
    pub fn addresses(&self) -> impl Iterator<Item = PciAddress> {
        self.nodes_by_gpu.keys().copied()
    }

    /// Whether KFD lists the GPU at `address` as a processor's integrated graphics.
    pub fn is_integrated(&self, address: PciAddress) -> bool {
        let first = self.nodes_by_gpu.get(&address).map(|nodes| &nodes[0]);
        first.is_some_and(|node| node.is_integrated)
    }

    /// Fills in the modes, links and units of `gpu`, and adds indicators and warnings to `inventory`. `before`
    /// is the same GPU as the last discovery found it.
    ///
    /// It fails if the GPU cannot be described or fenced, and may have filled in a part by then.
    pub fn describe(
        &self,
        device: &Device,
        before: Option<&Gpu>,
        gpu: &mut Gpu,
        inventory: &mut Inventory,
    ) -> Result<(), Fault> {
        let Some(nodes) = self.nodes_by_gpu.get(&gpu.pci) else {
            // KFD leaves out the graphics of many Ryzen processors. No job has ever been able to use those.
            if before.is_none_or(|before| before.units.is_empty())
                && is_part_of_a_processor(self.tree, device, gpu.pci)
            {
                gpu.set_aside = Some(format!("{INTEGRATED} that AMD's compute driver does not list"));
                return Ok(());
            }
            // A GPU that was seen before needs no placeholder: the caller restores its earlier units.
            gpu.units.extend(before.is_none().then(|| self.unit_without_kfd(device, gpu)).flatten());
            return Err("the amdgpu driver lists no compute (KFD) node for it".into());
        };
        let first = &nodes[0];
        let model = self.model(device, first.device_id, first.memory_bytes.filter(|_| nodes.len() == 1));
        gpu.uuid = first.unique_id.map(|id| format!("GPU-{id:016x}"));
        gpu.numa_node = gpu.numa_node.or_else(|| self.topology.near_cpu_node(self.tree, first));
        gpu.links = self.hive_peers(gpu.pci, first);
        gpu.memory_mode = self.read_mode::<MemoryMode>(
            device,
            "current_memory_partition",
            before.map(|gpu| &gpu.memory_mode),
            inventory,
        )?;
        gpu.compute_mode = self
            .read_mode(device, "current_compute_partition", before.map(|gpu| &gpu.compute_mode), inventory)?
            .or_else(|| mode_from_dies(&model, nodes));
        inventory.warnings.extend(missing_partitions_warning(gpu, &model, nodes));

        let is_whole = matches!(gpu.compute_mode, None | Some(ComputeMode::Spx));
        if is_whole && (nodes.len() > 1 || first.location != gpu.pci) {
            let mode = gpu.compute_mode.as_ref().map_or("unknown".to_owned(), ToString::to_string);
            return Err(format!("AMD's compute driver lists partitions of it, although its compute mode is {mode}; a change of mode may be under way").into());
        }
        let type_name = types::amd_type(&model, gpu.compute_mode.as_ref(), gpu.memory_mode.as_ref());
        for node in nodes {
            let mut unit = Unit {
                name: format!("{}p{}", gpu.name, node.location.function() - gpu.pci.function()),
                type_name: type_name.clone(),
                kind: UnitKind::Partition,
                memory_bytes: node.memory_bytes,
                // Partitions may share a UUID, and ROCr rejects one that matches two devices.
                uuid: None,
                kfd_node: Some(node.number),
                files: node.render_minor.map(DeviceFile::Render).into(),
                // Work sent through a card node can reach any partition, so no partition gets one.
                display_files: Vec::new(),
            };
            if is_whole {
                let mut display_files = drm::files_of(self.tree, device)?;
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
            Some(node) => Err(format!(
                "AMD's compute driver gives no device file for it (KFD node {}), so it cannot be fenced",
                node.number
            )
            .into()),
            None => Ok(()),
        }
    }

    /// Returns the model with PCI device id `id`. An unknown id is named after the PCI id database or, failing that,
    /// the board's product name or the id itself.
    fn model(&self, device: &Device, id: u16, memory_bytes: Option<u64>) -> Model {
        let product_name = || self.tree.value(&format!("{}/product_name", device.folder));
        types::amd_model(id, memory_bytes, || {
            self.tree.pci_name(Vendor::Amd.pci_id(), id).or_else(product_name)
        })
    }

    /// Returns a placeholder unit for a GPU that KFD does not list. It has no device files, and exists only so that the
    /// GPU's type can be shown. It is `None` if the PCI device id cannot be read.
    fn unit_without_kfd(&self, device: &Device, gpu: &Gpu) -> Option<Unit> {
        let memory_bytes = self.tree.value(&format!("{}/mem_info_vram_total", device.folder));
        let type_name = self.model(device, device.device_id(self.tree).ok()?, memory_bytes).name;
        Some(Unit {
            name: gpu.name.clone(),
            type_name,
            kind: UnitKind::Whole,
            memory_bytes,
            uuid: None,
            kfd_node: None,
            files: ComputeFiles::Unknown,
            display_files: Vec::new(),
        })
    }

    /// Reads a GPU's compute or memory partition mode from its sysfs `file`, and makes that file an indicator
    /// of the layout. Returns `None` if the GPU has no such mode.
    ///
    /// While the driver cannot answer, the `earlier` mode is used, if the GPU was seen before. Any other
    /// failure is a fault, because the mode is part of the type name.
    fn read_mode<Mode: From<String> + ToString>(
        &self,
        device: &Device,
        file: &str,
        earlier: Option<&Option<Mode>>,
        inventory: &mut Inventory,
    ) -> Result<Option<Mode>, Fault> {
        let path = format!("{}/{file}", device.folder);
        let read = self.tree.text(&path);
        // These answers mean that the GPU is suspended, is being reset (which an application can cause), or
        // does not respond. None of that changes the mode.
        let is_unavailable = match &read {
            Ok(mode) => mode.as_deref() == Some(UNKNOWN_MODE),
            Err(error) => pci::is_refused_for_now(error) || error.cause.to_string() == HUNG,
        };
        let mode = match earlier.filter(|_| is_unavailable) {
            Some(None) => return Ok(None),
            Some(Some(earlier)) => Some(earlier.to_string()),
            None => read?,
        };
        inventory.layout.remember(Indicator::Text(path.clone()), mode.clone());
        let Some(mode) = mode else { return Ok(None) };
        match mode.to_ascii_uppercase() {
            mode if mode == UNKNOWN_MODE => Ok(None),
            mode if (1..=8).contains(&mode.len()) && mode.chars().all(|c| c.is_ascii_alphanumeric()) => {
                Ok(Some(mode.into()))
            }
            _ => Err(self.tree.malformed(&path, "it does not hold the name of a partition mode").into()),
        }
    }

    /// Returns the addresses of the other GPUs in the XGMI hive of `node`, whose own GPU is at `address`.
    fn hive_peers(&self, address: PciAddress, node: &Node) -> Vec<PciAddress> {
        let in_hive = |other: &Node| node.hive_id.is_some() && other.hive_id == node.hive_id;
        let peers = self.nodes_by_gpu.iter().filter(|&(&peer, nodes)| peer != address && in_hive(&nodes[0]));
        peers.map(|(&peer, _)| peer).collect()
    }
}

/// Whether the AMD GPU at `address` is a Ryzen's integrated graphics, as far as the PCI bus shows. A model that is not
/// listed shows it by sharing its slot with the processor's security chip, which is function 2.
fn is_part_of_a_processor(tree: &Tree, device: &Device, address: PciAddress) -> bool {
    let neighbour =
        format!("{}2/vendor", address.with_function_zero().sysfs().strip_suffix('0').unwrap_or_default());
    device.device_id(tree).is_ok_and(|id| INTEGRATED_DEVICES.contains(&id))
        || tree.value::<String>(&neighbour).is_some_and(|vendor| vendor == PROCESSOR_VENDOR)
}

/// Infers the compute mode from the number of dies per partition, for a tree that lacks the PCI device's files. The
/// number of partitions would not do: four are QPX on one model and CPX on another, and some may be missing. Returns
/// `None` if the counts are unknown or fit no mode. `nodes` must not be empty.
fn mode_from_dies(model: &Model, nodes: &[Node]) -> Option<ComputeMode> {
    let dies = nodes[0].dies?;
    match model.dies.map(|total| total / dies) {
        None if dies == 1 && nodes.len() > 1 => Some(ComputeMode::Cpx),
        Some(_) if dies == 1 => Some(ComputeMode::Cpx),
        Some(1) => Some(ComputeMode::Spx),
        Some(2) => Some(ComputeMode::Dpx),
        Some(3) => Some(ComputeMode::Tpx),
        Some(4) => Some(ComputeMode::Qpx),
        _ => None,
    }
}

/// Returns a warning if KFD lists fewer partitions than the GPU's compute mode has. The driver skips a
/// partition when it runs out of DRM minors.
fn missing_partitions_warning(gpu: &Gpu, model: &Model, nodes: &[Node]) -> Option<String> {
    let mode = gpu.compute_mode.as_ref()?;
    let expected = match mode {
        ComputeMode::Dpx => 2,
        ComputeMode::Tpx => 3,
        ComputeMode::Qpx => 4,
        ComputeMode::Cpx => model.dies?,
        _ => return None,
    };
    let is_listed = |number: &u32| nodes.iter().any(|node| u32::from(node.location.function()) == *number);
    let missing: Vec<_> = (0..expected)
        .filter(|number| !is_listed(number))
        .map(|number| format!("{}p{number}", gpu.name))
        .collect();
    (!missing.is_empty()).then(|| {
        format!(
            "{} is short of a partition: {mode} has {expected}, and KFD does not list {}",
            gpu.name,
            missing.join(", ")
        )
    })
}
