//! Finds a node's GPUs and their units. Discovery only reads, and a GPU that fails does not hide the others.

mod amd;
mod drm;
mod health;
mod intel;
mod kfd;
pub mod layout;
mod nvidia;
pub mod nvml;
mod pci;
mod recheck;
pub mod sensors;
pub mod tree;

use std::collections::BTreeMap;

use model::health::Severities;
use model::inventory::{Gpu, GuardedMajor, Inventory, Outlook, PciAddress, Vendor};

pub(crate) use health::xid;
pub use health::{NEEDS_RESET, OFF_THE_BUS};
pub use recheck::{GpuChange, recheck};
use tree::Tree;

/// The start of the reason for which an integrated GPU is set aside.
pub(crate) const INTEGRATED: &str = "it is an integrated GPU";

/// The inputs of discovery, which can come from this machine or from a capture.
pub struct Sources<'a> {
    pub tree: &'a Tree,
    /// Queries NVML about all GPUs, or only about those given, so that suspended GPUs are not woken.
    pub nvml: &'a dyn Fn(Option<&[PciAddress]>) -> nvml::Report,
    /// The GPUs that the last discovery since boot found. A lost GPU keeps its number and units from here.
    pub earlier: &'a [Gpu],
    /// Which symptoms the site counts as faults.
    pub severities: &'a Severities,
}

/// Returns the node's complete inventory: its GPUs, and the device majors that a fence must guard. Failures are noted
/// in the inventory. If it is certain that the node has no GPU, no major is guarded.
pub fn discover(sources: &Sources) -> Inventory {
    let (mut inventory, nvidia_majors) = find_gpus(sources);
    if !inventory.is_empty() {
        let drm = drm::guarded_major(sources.tree, &mut inventory);
        inventory.guarded.push(drm);
        inventory.guarded.extend(nvidia_majors);
    }
    inventory
}

/// Returns the inventory without its guarded majors. This is quicker than [`discover`], but the result must
/// not be used to make a fence.
pub(crate) fn for_display(sources: &Sources) -> Inventory {
    find_gpus(sources).0
}

/// Finds, numbers and describes all GPUs. Returns an inventory that has no guarded majors yet, and separately
/// the majors of NVIDIA's driver.
fn find_gpus(sources: &Sources) -> (Inventory, Vec<GuardedMajor>) {
    let Sources { tree, earlier, .. } = *sources;
    let mut inventory = Inventory::default();
    let bus = pci::gpus(tree, &mut inventory.faults);
    let amd = amd::Driver::read(tree, &bus, &mut inventory);
    let nvidia = nvidia::Driver::read(sources, &bus, &mut inventory);

    // GPUs are taken from the PCI bus as well as from the drivers, so that one which its driver has lost
    // keeps its number. Only AMD's driver treats a virtual function as a GPU of its own.
    let on_bus = bus.iter().filter(|(_, device)| device.parent.is_none() || device.vendor == Vendor::Amd);
    let mut present: BTreeMap<_, _> = on_bus.map(|(&address, device)| (address, device.vendor)).collect();
    present.extend(amd.addresses().map(|address| (address, Vendor::Amd)));
    present.extend(nvidia.addresses().map(|address| (address, Vendor::Nvidia)));
    let mut present_or_lost: BTreeMap<_, _> = earlier.iter().map(|gpu| (gpu.pci, gpu.vendor)).collect();
    present_or_lost.extend(&present);

    let mut integrated = Vec::new();
    for (number, (&address, &vendor)) in present_or_lost.iter().enumerate() {
        let before = earlier.iter().find(|gpu| gpu.pci == address);
        let default_device = || pci::Device { vendor, folder: address.sysfs(), parent: None };
        let device = bus.get(&address).cloned().unwrap_or_else(default_device);
        let mut gpu = Gpu::new(format!("gpu{number}"), vendor, address);
        gpu.numa_node = tree.value(&format!("{}/numa_node", device.folder));
        if present.contains_key(&address) {
            health::examine(sources, &device, before, &nvidia.report, &mut gpu);
        }
        let described = match vendor {
            _ if !present.contains_key(&address) && health::is_lost(tree, &gpu) => Err(OFF_THE_BUS.into()),
            _ if !present.contains_key(&address) => Err("the PCI bus no longer lists it as a GPU".into()),
            Vendor::Amd => amd.describe(&device, before, &mut gpu, &mut inventory),
            Vendor::Nvidia => nvidia.describe(&device, &mut gpu, &mut inventory),
            Vendor::Intel => intel::describe(tree, &bus, &device, &mut gpu, &mut inventory),
        };
        let described = fail_if_read_hung(tree, &mut gpu).and(described);
        if let Err(Fault(fault)) = described {
            // A GPU that a driver lists is bound to that driver, even if an incomplete tree does not show it.
            let is_listed = amd.addresses().any(|listed| listed == address) || nvidia.lists(address);
            record_fault(tree, bus.get(&address), is_listed, fault, before, &mut gpu);
        }
        if vendor == Vendor::Amd && bus.values().any(|function| function.parent == Some(address)) {
            gpu.set_aside = Some("its SR-IOV functions are offered instead".to_owned());
        }
        integrated.push(if vendor == Vendor::Intel {
            intel::is_integrated(address)
        } else {
            amd.is_integrated(address)
        });
        inventory.gpus.push(gpu);
    }
    if integrated.contains(&false) {
        for (gpu, _) in inventory.gpus.iter_mut().zip(integrated).filter(|(_, is_integrated)| *is_integrated)
        {
            gpu.set_aside = Some(format!("{INTEGRATED} beside discrete ones"));
        }
    }
    refuse_shared_files(&mut inventory);
    inventory.memory_users.extend(health::processes::on_amd(tree, &inventory.gpus));
    xid::examine(sources, &mut inventory);
    (inventory, nvidia.guarded_majors().collect())
}

/// Fails, and marks the fault as one that may pass, if a read of one of the GPU's files has hung. A GPU that
/// is already known to be damaged is left as it is.
fn fail_if_read_hung(tree: &Tree, gpu: &mut Gpu) -> Result<(), Fault> {
    let Some(path) = tree.hung_file(&gpu.pci.to_string()).filter(|_| gpu.outlook != Outlook::Damaged) else {
        return Ok(());
    };
    gpu.outlook = Outlook::MayPass;
    Err(format!("its driver does not answer: a read of {} does not return", path.display()).into())
}

/// Records in `gpu` why its driver could not describe it.
///
/// The reason is `fault`, unless the PCI bus shows a better one: the GPU has fallen off the bus, or has the wrong
/// driver or none. `is_listed` says whether a driver lists it. If no units were found, it keeps its description from
/// `before`, provided that its name is the same. One that is reserved for virtual machines is set aside instead,
/// without units.
fn record_fault(
    tree: &Tree,
    device: Option<&pci::Device>,
    is_listed: bool,
    fault: String,
    before: Option<&Gpu>,
    gpu: &mut Gpu,
) {
    let expected_drivers: &[&str] = match gpu.vendor {
        Vendor::Amd => &["amdgpu"],
        Vendor::Nvidia => &["nvidia"],
        Vendor::Intel => &["i915", "xe"],
    };
    let reason = match device.map(|device| (device, device.driver(tree))) {
        Some((_, Some(driver))) if pci::is_for_virtual_machines(&driver) => {
            gpu.units.clear();
            gpu.set_aside = Some(format!("it is bound to {driver}, for virtual machines"));
            return;
        }
        Some((device, _)) if device.is_lost(tree) => OFF_THE_BUS.to_owned(),
        Some((_, Some(driver))) if !expected_drivers.contains(&driver.as_str()) => {
            gpu.outlook = Outlook::NeedsSetUp;
            format!("it is bound to {driver}, not to {}", expected_drivers.join(" or "))
        }
        Some((_, None)) if !is_listed => {
            gpu.outlook = Outlook::NeedsSetUp;
            format!("no driver is bound to it: {fault}")
        }
        _ => fault,
    };
    if reason == OFF_THE_BUS {
        gpu.outlook = Outlook::Damaged;
    }
    gpu.fault = Some(reason);
    if let Some(before) = before.filter(|before| gpu.units.is_empty() && before.name == gpu.name) {
        let (fault, outlook) = (gpu.fault.take(), gpu.outlook);
        *gpu = Gpu {
            fault,
            outlook,
            unhealthy: None,
            awaits_resume: false,
            suspicion: None,
            temperature_c: None,
            ..before.clone()
        };
    }
}

/// Marks a GPU as faulty and removes its units if one of their device files also belongs to another unit, since no
/// fence could keep the two apart. Only MIG instances of one GPU may share some of their files. Of two GPUs that share
/// a file only the later is marked, and a GPU that has a fault already is passed over.
fn refuse_shared_files(inventory: &mut Inventory) {
    let mut owners = BTreeMap::new();
    for gpu in inventory.gpus.iter_mut().filter(|gpu| gpu.fault.is_none()) {
        let files = || gpu.units.iter().flat_map(|unit| unit.all_files());
        let shared_with_gpu = files().find(|file| *owners.entry(file.number()).or_insert(gpu.pci) != gpu.pci);
        let shared_with_sibling = || {
            gpu.units
                .iter()
                .flat_map(|unit| unit.unshared_files())
                .find(|own| files().filter(|file| file.number() == own.number()).count() > 1)
        };
        if let Some(file) = shared_with_gpu.or_else(shared_with_sibling) {
            gpu.fault = Some(format!(
                "its driver gives {} to two units, so no fence could keep them apart",
                file.path()
            ));
            gpu.units.clear();
        }
    }
}

/// Whether the PCI bus shows a GPU, or could not be read completely. No driver library is asked.
pub fn may_have_gpus() -> bool {
    let mut faults = Vec::new();
    !pci::gpus(&Tree::live(), &mut faults).is_empty() || !faults.is_empty()
}

/// The reason why a GPU cannot be offered, worded for an administrator.
struct Fault(String);

impl<E: std::fmt::Display> From<E> for Fault {
    fn from(cause: E) -> Self {
        Self(cause.to_string())
    }
}
