//! Describes NVIDIA GPUs and their MIG instances, from NVML's report and the driver's files under `/proc`.

use std::collections::{BTreeMap, BTreeSet};

use model::inventory::layout::Indicator;
use model::inventory::{
    ComputeFiles, DeviceFile, DeviceNumber, Gpu, GuardedMajor, Inventory, MemoryUser, NVIDIA_MAJOR,
    PciAddress, Unit, UnitKind, Vendor, types,
};

use super::layout::Watch;
use super::nvml::{DeviceReport, HealthReport, MigReport, Report};
use super::pci::{Bus, Device};
use super::{Fault, Sources, drm, health};
use crate::discover::tree::Tree;

/// The folder in which the driver lists its GPUs by PCI address.
pub const GPUS: &str = "proc/driver/nvidia/gpus";
/// The driver's table of the minor of each capability file, which gives access to a MIG instance.
const MIG_MINORS: &str = "proc/driver/nvidia-caps/mig-minors";
// The minors of `/dev/nvidia-modeset` and `/dev/nvidiactl`, which all GPUs share.
const MODESET_MINOR: u32 = 254;
const CONTROL_MINOR: u32 = 255;

/// What NVIDIA's driver says about the node's GPUs.
pub struct Driver<'a> {
    tree: &'a Tree,
    /// Every NVIDIA GPU that the PCI bus, NVML or `/proc` lists.
    addresses: BTreeSet<PciAddress>,
    pub report: Report,
    /// The device major of the capability files, which the driver gets when it is loaded.
    capability_major: Option<u32>,
    /// The minor of each capability, by a name such as `gpu0/gi1/access`, where 0 is the GPU's minor. It is
    /// read only if MIG is in use.
    capability_minors: BTreeMap<String, u32>,
}

impl<'a> Driver<'a> {
    /// Collects what the driver knows about each GPU: from NVML, or from `/proc` for a suspended GPU, which
    /// NVML would wake. Faults that concern no single GPU are added to `inventory`.
    pub fn read(sources: &Sources<'a>, bus: &Bus, inventory: &mut Inventory) -> Self {
        let tree = sources.tree;
        let on_bus =
            || bus.iter().filter(|(_, device)| device.vendor == Vendor::Nvidia && device.parent.is_none());
        let mut driver = Self {
            tree,
            addresses: on_bus().map(|(&address, _)| address).collect(),
            report: Report::default(),
            capability_major: None,
            capability_minors: BTreeMap::new(),
        };
        let asleep = on_bus().filter(|(_, device)| device.is_asleep(tree));
        let mut asleep: Vec<_> = asleep
            .filter_map(|(&address, device)| report_from_proc(tree, address, device.device_id(tree).ok()?))
            .collect();
        let is_awake = |address: &PciAddress| asleep.iter().all(|device| device.pci != *address);
        let awake: Vec<_> = driver.addresses.iter().copied().filter(is_awake).collect();
        // NVML is asked before the rest of `/proc` is read, because it loads the driver if necessary.
        let is_driver_loaded = || tree.names("proc/driver/nvidia").is_ok_and(|names| !names.is_empty());
        if !awake.is_empty() || (asleep.is_empty() && is_driver_loaded()) {
            driver.report = (sources.nvml)(Some(&awake[..]).filter(|_| !asleep.is_empty()));
            driver.addresses.extend(driver.report.devices.iter().map(|device| device.pci));
        }
        driver.report.devices.retain(|device| is_awake(&device.pci));
        driver.report.devices.append(&mut asleep);
        for device in driver.report.devices.iter_mut().filter(|device| device.minor.is_none()) {
            device.minor = report_from_proc(tree, device.pci, device.device_id).and_then(|known| known.minor);
        }
        if let Err(fault) = driver.read_proc(sources.earlier, inventory) {
            inventory.faults.push(fault.0);
        }
        if driver.addresses.is_empty() {
            inventory.faults.append(&mut driver.report.errors);
        }
        driver
    }

    /// Reads the driver's list of GPUs and the numbers of its capability files from `/proc`. The list and the major
    /// become indicators of the layout. The numbers are read only if there is a GPU, and the minors only if MIG is
    /// enabled or an `earlier` GPU had instances.
    fn read_proc(&mut self, earlier: &[Gpu], inventory: &mut Inventory) -> Result<(), Fault> {
        let names = inventory.layout.watch_folder(self.tree, GPUS)?;
        self.addresses.extend(names.iter().filter_map(|name| name.parse::<PciAddress>().ok()));
        if self.addresses.is_empty() {
            return Ok(());
        }
        let major = inventory.layout.watch(self.tree, Indicator::Major("nvidia-caps".to_owned()))?;
        self.capability_major = major.and_then(|major| major.parse().ok());
        // Earlier instances count too: a running job's next task needs a complete fence even while NVML does
        // not describe its GPU.
        let had_instances = earlier.iter().flat_map(|gpu| &gpu.units).any(|unit| unit.kind == UnitKind::Mig);
        if had_instances || self.report.devices.iter().any(|device| device.mig.is_some()) {
            let table = self.tree.text(MIG_MINORS)?.unwrap_or_default();
            let entries = table.lines().filter_map(|line| line.trim().split_once(' '));
            let entries = entries.filter_map(|(name, minor)| {
                Some((name.to_owned(), minor.trim().parse::<u16>().ok()?.into()))
            });
            self.capability_minors = entries.collect();
        }
        Ok(())
    }

    /// Returns the PCI address of every NVIDIA GPU, whether the bus or the driver lists it.
    pub fn addresses(&self) -> impl Iterator<Item = PciAddress> {
        self.addresses.iter().copied()
    }

    /// Whether the driver itself, through NVML or `/proc`, lists the GPU at `address`.
    pub fn lists(&self, address: PciAddress) -> bool {
        self.report.devices.iter().any(|device| device.pci == address)
            || self.tree.names(GPUS).is_ok_and(|names| names.contains(&address.to_string()))
    }

    /// Fills in the links and units of `gpu`, and adds indicators, warnings and memory users to `inventory`. Its units are
    /// the whole GPU or, if MIG is enabled, its MIG instances, of which there may be none.
    ///
    /// It fails if the GPU cannot be described or fenced, and may have filled in a part by then.
    pub fn describe(&self, on_bus: &Device, gpu: &mut Gpu, inventory: &mut Inventory) -> Result<(), Fault> {
        let Some(device) = self.report.devices.iter().find(|device| device.pci == gpu.pci) else {
            let errors = &self.report.errors;
            gpu.outlook = health::outlook_of(errors);
            return Err(if errors.is_empty() {
                "NVIDIA's management library (NVML) does not list it; see whether nvidia-smi does".into()
            } else {
                errors.join("; ").into()
            });
        };
        gpu.uuid.clone_from(&device.uuid);
        gpu.links = device.links.iter().filter(|peer| self.addresses.contains(peer)).copied().collect();
        let minor = device
            .minor
            .ok_or("its driver does not say which /dev/nvidia file it has, so it cannot be fenced")?;
        let is_shared =
            self.report.devices.iter().any(|other| other.minor == device.minor && other.pci != device.pci);
        if is_shared || minor >= MODESET_MINOR {
            return Err(format!(
                "NVML gives it the device minor {minor}, which another device has too, so it cannot be fenced"
            )
            .into());
        }
        self.watch_instances(minor, inventory)?;

        let users_of = |unit: &str, pids: &[u32]| {
            Vec::from_iter(pids.iter().map(|&pid| MemoryUser { pid, unit: unit.to_owned() }))
        };
        let Some(instances) = &device.mig else {
            inventory.memory_users.extend(users_of(&gpu.name, &device.processes));
            gpu.units.push(Unit {
                name: gpu.name.clone(),
                type_name: types::nvidia_type(&device.name, device.device_id),
                kind: UnitKind::Whole,
                memory_bytes: device.memory_bytes,
                uuid: gpu.uuid.clone(),
                kfd_node: None,
                files: ComputeFiles::Single(DeviceFile::Nvidia(minor)),
                display_files: drm::files_of(self.tree, on_bus)?,
            });
            return Ok(());
        };
        if instances.is_empty() {
            inventory
                .warnings
                .push(format!("{} offers nothing: MIG is enabled and it has no instances; create some with `nvidia-smi mig -cgi`, or turn MIG off", gpu.name));
        }
        let monitor = self.capability_major.zip(self.capability_minors.get("monitor"));
        gpu.mig_monitor =
            monitor.map(|(major, &minor)| DeviceFile::Capability(DeviceNumber { major, minor }));
        // Sort by id. NVML lists instances in order of creation, which may differ after a reboot.
        let instances: BTreeMap<_, _> =
            instances.iter().map(|mig| ((mig.gpu_instance, mig.compute_instance), mig)).collect();
        for (number, instance) in instances.into_values().enumerate() {
            let name = format!("{}m{number}", gpu.name);
            inventory.memory_users.extend(users_of(&name, &instance.processes));
            gpu.units.push(self.mig_unit(name, device, minor, instance)?);
        }
        let sharing: Vec<_> = gpu
            .unit_refs()
            .filter(|unit_ref| unit_ref.sharing_memory().next().is_some())
            .map(|unit_ref| unit_ref.unit.name.as_str())
            .collect();
        if !sharing.is_empty() {
            inventory.warnings.push(format!(
                "{} share memory with other compute instances, so their jobs are not kept apart in memory; give each its own GPU instance",
                sharing.join(", ")
            ));
        }
        Ok(())
    }

    /// Makes the folders that list a GPU's MIG instances indicators of the layout, so that a later change of
    /// the instances is noticed. `minor` is the GPU's.
    fn watch_instances(&self, minor: u32, inventory: &mut Inventory) -> Result<(), Fault> {
        let folder = instances_folder(minor);
        for instance in inventory.layout.watch_folder(self.tree, &folder)? {
            inventory.layout.watch_folder(self.tree, &format!("{folder}/{instance}"))?;
        }
        Ok(())
    }

    /// Returns the unit for a MIG instance of the GPU that has this `minor`. It needs three device files: the
    /// GPU's, and the capabilities of its GPU instance and its compute instance.
    fn mig_unit(
        &self,
        name: String,
        device: &DeviceReport,
        minor: u32,
        instance: &MigReport,
    ) -> Result<Unit, Fault> {
        let major = self
            .capability_major
            .ok_or_else(|| self.tree.malformed("proc/devices", "it does not list nvidia-caps"))?;
        let capability = |key: String| match self.capability_minors.get(&key) {
            Some(&minor) => Ok(DeviceFile::Capability(DeviceNumber { major, minor })),
            None => Err(self.tree.malformed(MIG_MINORS, format!("it does not list {key}"))),
        };
        let gpu_instance = format!("gpu{minor}/gi{}", instance.gpu_instance);
        Ok(Unit {
            type_name: types::mig_type(&device.name, device.device_id, &instance.name, instance.memory_bytes)
                .ok_or_else(|| {
                    format!("NVML gives neither a profile nor a size for {name}, so its type is unknown")
                })?,
            name,
            kind: UnitKind::Mig,
            memory_bytes: instance.memory_bytes,
            uuid: Some(instance.uuid.clone()),
            kfd_node: None,
            files: ComputeFiles::Mig {
                gpu: DeviceFile::Nvidia(minor),
                gpu_instance: capability(format!("{gpu_instance}/access"))?,
                compute_instance: capability(format!(
                    "{gpu_instance}/ci{}/access",
                    instance.compute_instance
                ))?,
            },
            display_files: Vec::new(),
        })
    }

    /// Returns the majors that a fence must guard: that of the GPUs and, if the driver has one, that of the
    /// capability files. The shared control files stay open on a node that has an NVIDIA GPU.
    pub fn guarded_majors(&self) -> impl Iterator<Item = GuardedMajor> {
        let shared =
            if self.addresses.is_empty() { BTreeSet::new() } else { [MODESET_MINOR, CONTROL_MINOR].into() };
        let gpus = GuardedMajor { major: NVIDIA_MAJOR, spared: shared, reach: CONTROL_MINOR };
        let capabilities = self.capability_major.map(|major| GuardedMajor {
            major,
            spared: BTreeSet::new(),
            reach: self.highest_capability_minor(),
        });
        [gpus].into_iter().chain(capabilities)
    }

    /// Returns the highest minor that a capability file of this node's GPUs can have. The driver's table goes further:
    /// it lists every instance that 32 GPUs could have. It is 0 if that table was not read.
    fn highest_capability_minor(&self) -> u32 {
        let known_minors = self.report.devices.iter().filter_map(|device| Some(device.minor? as usize));
        let last_gpu = known_minors.chain(self.addresses.len().checked_sub(1)).max();
        let gpu_minor_in = |name: &str| name.strip_prefix("gpu")?.split('/').next()?.parse::<usize>().ok();
        let local_entries = self.capability_minors.iter().filter(|(name, _)| gpu_minor_in(name) <= last_gpu);
        local_entries.map(|(_, &minor)| minor).max().unwrap_or_default()
    }
}

/// Returns the folder in which the driver lists the MIG instances of the GPU that has this minor.
pub fn instances_folder(minor: u32) -> String {
    format!("proc/driver/nvidia/capabilities/gpu{minor}/mig")
}

/// Returns the minor that the driver now gives the GPU at `pci`, without waking it. It is `None` if the driver's file
/// in `/proc` is unreadable, or lacks the model or the minor.
pub fn minor_of(tree: &Tree, pci: PciAddress) -> Option<u32> {
    report_from_proc(tree, pci, 0)?.minor
}

/// Describes a GPU from the driver's `information` file in `/proc`, which does not wake it. The file has the
/// UUID only once the GPU has been used. Returns `None` if it lacks the model or the minor.
fn report_from_proc(tree: &Tree, pci: PciAddress, device_id: u16) -> Option<DeviceReport> {
    let information = tree.text(&format!("{GPUS}/{pci}/information")).ok()??;
    let value = |key| information.lines().find_map(|line| Some(line.strip_prefix(key)?.trim().to_owned()));
    Some(DeviceReport {
        pci,
        device_id,
        name: value("Model:").filter(|model| model != "Unknown")?,
        uuid: value("GPU UUID:").filter(|uuid| !uuid.contains('?')),
        minor: Some(value("Device Minor:")?.parse().ok()?),
        memory_bytes: None,
        temperature_c: None,
        links: Vec::new(),
        mig: None,
        processes: Vec::new(),
        health: HealthReport::default(),
    })
}
