//! NVIDIA GPUs and their MIG instances, from NVML's answers and the driver's files under `/proc`.

use std::collections::{BTreeMap, BTreeSet};

use super::nvml::{DeviceReport, MigReport, NvmlSource, Report};
use super::{Fault, drm, pci};
use crate::inventory::layout::Witness;
use crate::inventory::{
    DeviceFile, DeviceNumber, Gpu, GuardedMajor, Inventory, NVIDIA_MAJOR, PciAddress, Unit, UnitKind, Vendor,
    types,
};
use crate::tree::Tree;

const GPUS: &str = "proc/driver/nvidia/gpus";
const MIG_MINORS: &str = "proc/driver/nvidia-caps/mig-minors";
const MODESET_MINOR: u32 = 254;
const CONTROL_MINOR: u32 = 255;

pub struct Driver<'a> {
    tree: &'a Tree,
    addresses: BTreeSet<PciAddress>,
    report: Report,
    capability_major: Option<u32>,
    /// By name, such as `gpu0/gi1/access`, where 0 is the GPU's minor. Read only if MIG is in use.
    capability_minors: BTreeMap<String, u32>,
}

impl<'a> Driver<'a> {
    pub fn read(
        tree: &'a Tree,
        nvml: &NvmlSource,
        on_bus: &BTreeMap<PciAddress, Vendor>,
        inventory: &mut Inventory,
    ) -> Self {
        let mut driver = Self {
            tree,
            addresses: on_bus
                .iter()
                .filter(|&(_, &vendor)| vendor == Vendor::Nvidia)
                .map(|(&address, _)| address)
                .collect(),
            report: Report::default(),
            capability_major: None,
            capability_minors: BTreeMap::new(),
        };
        // Asked first, because NVML loads the driver if need be.
        if !driver.addresses.is_empty() || tree.path("proc/driver/nvidia").exists() {
            driver.report = nvml.report(tree);
            driver.addresses.extend(driver.report.devices.iter().map(|device| device.pci));
        }
        if let Err(fault) = driver.read_proc(inventory) {
            inventory.faults.push(fault.0);
        }
        if driver.addresses.is_empty() {
            inventory.faults.append(&mut driver.report.errors);
        }
        driver
    }

    fn read_proc(&mut self, inventory: &mut Inventory) -> Result<(), Fault> {
        let names = inventory.layout.watch_folder(self.tree, GPUS)?;
        self.addresses.extend(names.iter().filter_map(|name| name.parse::<PciAddress>().ok()));
        if self.addresses.is_empty() {
            return Ok(());
        }
        let major = inventory.layout.watch(self.tree, Witness::Major("nvidia-caps".to_owned()))?;
        self.capability_major = major.and_then(|major| major.parse().ok());
        if self.report.devices.iter().any(|device| device.mig.is_some()) {
            let table = self.tree.text(MIG_MINORS)?.unwrap_or_default();
            let entries = table.lines().filter_map(|line| line.trim().split_once(' '));
            let entries = entries.filter_map(|(name, minor)| {
                Some((name.to_owned(), minor.trim().parse::<u16>().ok()?.into()))
            });
            self.capability_minors = entries.collect();
        }
        Ok(())
    }

    pub fn addresses(&self) -> impl Iterator<Item = PciAddress> {
        self.addresses.iter().copied()
    }

    pub fn describe(&self, gpu: &mut Gpu, inventory: &mut Inventory) -> Result<(), Fault> {
        let Some(device) = self.report.devices.iter().find(|device| device.pci == gpu.pci) else {
            return Err(match pci::held_elsewhere(self.tree, gpu.pci, "nvidia") {
                Some(elsewhere) => elsewhere.into(),
                None if self.report.errors.is_empty() => "NVML does not list it".into(),
                None => self.report.errors.join("; ").into(),
            });
        };
        gpu.uuid = Some(device.uuid.clone());
        gpu.temperature_c = device.temperature_c.filter(|&celsius| celsius < 200).map(f64::from);
        gpu.links = device.links.iter().filter(|peer| self.addresses.contains(peer)).copied().collect();
        let is_shared =
            self.report.devices.iter().any(|other| other.minor == device.minor && other.pci != device.pci);
        if is_shared || device.minor >= MODESET_MINOR {
            return Err(format!("NVML gives it minor {}, which is not its own", device.minor).into());
        }
        self.watch_instances(device, inventory)?;

        let Some(instances) = &device.mig else {
            gpu.units.push(Unit {
                name: gpu.name.clone(),
                type_name: types::nvidia_type(&device.name, device.device_id),
                kind: UnitKind::Whole,
                memory_bytes: device.memory_bytes,
                uuid: gpu.uuid.clone(),
                kfd_node: None,
                files: vec![DeviceFile::Nvidia(device.minor)],
                display_files: drm::files_of(self.tree, gpu.pci)?,
            });
            return Ok(());
        };
        if instances.is_empty() {
            inventory
                .warnings
                .push(format!("{} offers nothing: MIG is enabled and it has no instances", gpu.name));
        }
        // NVML's own order is that of creation, which need not be the same after a reboot.
        let instances: BTreeMap<_, _> =
            instances.iter().map(|mig| ((mig.gpu_instance, mig.compute_instance), mig)).collect();
        for (number, instance) in instances.into_values().enumerate() {
            gpu.units.push(self.mig_unit(format!("{}m{number}", gpu.name), device, instance)?);
        }
        Ok(())
    }

    fn watch_instances(&self, device: &DeviceReport, inventory: &mut Inventory) -> Result<(), Fault> {
        let folder = format!("proc/driver/nvidia/capabilities/gpu{}/mig", device.minor);
        for instance in inventory.layout.watch_folder(self.tree, &folder)? {
            inventory.layout.watch_folder(self.tree, &format!("{folder}/{instance}"))?;
        }
        Ok(())
    }

    fn mig_unit(&self, name: String, device: &DeviceReport, instance: &MigReport) -> Result<Unit, Fault> {
        let major = self
            .capability_major
            .ok_or_else(|| self.tree.malformed("proc/devices", "it does not list nvidia-caps"))?;
        let capability = |key: String| match self.capability_minors.get(&key) {
            Some(&minor) => Ok(DeviceFile::Capability(DeviceNumber { major, minor })),
            None => Err(self.tree.malformed(MIG_MINORS, format!("it does not list {key}"))),
        };
        let gpu_instance = format!("gpu{}/gi{}", device.minor, instance.gpu_instance);
        Ok(Unit {
            type_name: types::mig_type(&device.name, device.device_id, &instance.name, instance.memory_bytes)
                .ok_or_else(|| format!("NVML gives neither a profile nor a size for {name}"))?,
            name,
            kind: UnitKind::Mig,
            memory_bytes: instance.memory_bytes,
            uuid: Some(instance.uuid.clone()),
            kfd_node: None,
            files: vec![
                DeviceFile::Nvidia(device.minor),
                capability(format!("{gpu_instance}/access"))?,
                capability(format!("{gpu_instance}/ci{}/access", instance.compute_instance))?,
            ],
            display_files: Vec::new(),
        })
    }

    pub fn guarded_majors(&self) -> impl Iterator<Item = GuardedMajor> {
        let shared =
            if self.addresses.is_empty() { BTreeSet::new() } else { [MODESET_MINOR, CONTROL_MINOR].into() };
        let gpus = GuardedMajor { major: NVIDIA_MAJOR, spared: shared, reach: CONTROL_MINOR };
        let capabilities = self.capability_major.map(|major| GuardedMajor {
            major,
            spared: BTreeSet::new(),
            reach: self.last_capability(),
        });
        [gpus].into_iter().chain(capabilities)
    }

    /// The table lists every instance that 32 GPUs could have; only this node's GPUs matter.
    fn last_capability(&self) -> u32 {
        let answered = self.report.devices.iter().map(|device| device.minor as usize);
        let last_gpu = answered.chain(self.addresses.len().checked_sub(1)).max();
        let gpu_of = |name: &str| name.strip_prefix("gpu")?.split('/').next()?.parse::<usize>().ok();
        let of_this_node = self.capability_minors.iter().filter(|(name, _)| gpu_of(name) <= last_gpu);
        of_this_node.map(|(_, &minor)| minor).max().unwrap_or_default()
    }
}
