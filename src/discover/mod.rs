//! Finds a node's GPUs. Discovery only reads, and a GPU that fails does not hide the others.

mod amd;
mod drm;
mod health;
mod intel;
mod kfd;
mod nvidia;
pub mod nvml;
mod pci;
mod recheck;

use std::collections::BTreeMap;

use crate::inventory::{Gpu, GuardedMajor, Inventory, Outlook, PciAddress, Vendor};
use crate::os::tree::Tree;
pub use health::{NEEDS_RESET, OFF_THE_BUS};
pub use recheck::{Mishap, recheck};

pub struct Sources<'a> {
    pub tree: &'a Tree,
    /// Asks about all GPUs, or only about those given, so that the others sleep on.
    pub nvml: &'a dyn Fn(Option<&[PciAddress]>) -> nvml::Report,
    /// As found last time since boot. A GPU that is lost keeps its number and its units by this.
    pub earlier: &'a [Gpu],
}

pub fn discover(sources: &Sources) -> Inventory {
    let (mut inventory, of_nvidia) = find(sources);
    if !inventory.is_empty() {
        let drm = drm::guarded_major(sources.tree, &mut inventory);
        inventory.guarded.push(drm);
        inventory.guarded.extend(of_nvidia);
    }
    inventory
}

/// Quicker, but no fence can be made from the result.
pub fn for_display(sources: &Sources) -> Inventory {
    find(sources).0
}

fn find(sources: &Sources) -> (Inventory, Vec<GuardedMajor>) {
    let Sources { tree, earlier, .. } = *sources;
    let mut inventory = Inventory::default();
    let bus = pci::gpus(tree, &mut inventory.faults);
    let amd = amd::Driver::read(tree, &bus, &mut inventory);
    let nvidia = nvidia::Driver::read(sources, &bus, &mut inventory);

    // The bus also counts, so that a GPU which its driver has lost keeps its number. Only AMD's driver
    // takes a virtual function for a GPU of its own.
    let on_bus = bus.iter().filter(|(_, device)| device.parent.is_none() || device.vendor == Vendor::Amd);
    let mut present: BTreeMap<_, _> = on_bus.map(|(&address, device)| (address, device.vendor)).collect();
    present.extend(amd.addresses().map(|address| (address, Vendor::Amd)));
    present.extend(nvidia.addresses().map(|address| (address, Vendor::Nvidia)));
    let mut all: BTreeMap<_, _> = earlier.iter().map(|gpu| (gpu.pci, gpu.vendor)).collect();
    all.extend(&present);

    let mut integrated = Vec::new();
    for (number, (&address, &vendor)) in all.iter().enumerate() {
        let before = earlier.iter().find(|gpu| gpu.pci == address);
        let unlisted = || pci::Device { vendor, folder: address.sysfs(), parent: None };
        let device = bus.get(&address).cloned().unwrap_or_else(unlisted);
        let mut gpu = Gpu::new(format!("gpu{number}"), vendor, address);
        gpu.numa_node = tree.value(&format!("{}/numa_node", device.folder));
        let described = match vendor {
            _ if !present.contains_key(&address) && health::is_lost(tree, &gpu) => Err(OFF_THE_BUS.into()),
            _ if !present.contains_key(&address) => Err("the bus does not say what it is".into()),
            Vendor::Amd => amd.describe(&device, before, &mut gpu, &mut inventory),
            Vendor::Nvidia => nvidia.describe(&device, &mut gpu, &mut inventory),
            Vendor::Intel => intel::describe(tree, &bus, &device, &mut gpu, &mut inventory),
        };
        let described = require_answers(tree, &mut gpu).and(described);
        if let Err(Fault(fault)) = described {
            // What a driver lists has that driver, whatever a partial tree says of the bus.
            let is_listed = amd.addresses().any(|listed| listed == address) || nvidia.lists(address);
            explain(tree, bus.get(&address), is_listed, fault, before, &mut gpu);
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
            gpu.set_aside = Some("it is an integrated GPU beside discrete ones".to_owned());
        }
    }
    refuse_shared_files(&mut inventory);
    (inventory, nvidia.guarded_majors().collect())
}

/// Fails if a read of one of the GPU's files has hung, and nothing worse is known of it.
fn require_answers(tree: &Tree, gpu: &mut Gpu) -> Result<(), Fault> {
    let Some(path) = tree.hung_file(&gpu.pci.to_string()).filter(|_| gpu.outlook != Outlook::Damaged) else {
        return Ok(());
    };
    gpu.outlook = Outlook::MayPass;
    Err(format!("its driver does not answer: a read of {} does not return", path.display()).into())
}

/// For a GPU that its driver does not describe, the bus may know better why.
fn explain(
    tree: &Tree,
    device: Option<&pci::Device>,
    is_listed: bool,
    fault: String,
    before: Option<&Gpu>,
    gpu: &mut Gpu,
) {
    let expected: &[&str] = match gpu.vendor {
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
        Some((_, Some(driver))) if !expected.contains(&driver.as_str()) => {
            gpu.outlook = Outlook::NeedsSetUp;
            format!("it is bound to {driver}, not to {}", expected.join(" or "))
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
        *gpu = Gpu { fault, outlook, sickness: None, suspicion: None, temperature_c: None, ..before.clone() };
    }
}

/// Two units behind one file could not be kept apart. Only MIG instances of one GPU share some of theirs.
fn refuse_shared_files(inventory: &mut Inventory) {
    let mut owners = BTreeMap::new();
    for gpu in inventory.gpus.iter_mut().filter(|gpu| gpu.fault.is_none()) {
        let files = || gpu.units.iter().flat_map(|unit| unit.all_files());
        let of_other_gpu = files().find(|file| *owners.entry(file.number()).or_insert(gpu.pci) != gpu.pci);
        let of_other_unit = || {
            gpu.units
                .iter()
                .flat_map(|unit| unit.unshared_files())
                .find(|own| files().filter(|file| file.number() == own.number()).count() > 1)
        };
        if let Some(file) = of_other_gpu.or_else(of_other_unit) {
            gpu.fault = Some(format!("{} is said to be another unit's too", file.path()));
            gpu.units.clear();
        }
    }
}

/// Whether the node has or may have a GPU, without asking a driver's library.
pub fn may_have_gpus() -> bool {
    let mut faults = Vec::new();
    !pci::gpus(&Tree::live(), &mut faults).is_empty() || !faults.is_empty()
}

/// Why a GPU cannot be offered, in an administrator's words.
struct Fault(String);

impl<E: std::fmt::Display> From<E> for Fault {
    fn from(cause: E) -> Self {
        Self(cause.to_string())
    }
}
