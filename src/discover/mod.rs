//! Finds a node's GPUs. Discovery only reads, and a GPU that fails does not hide the others.

mod amd;
mod drm;
mod kfd;
mod nvidia;
pub mod nvml;
mod pci;

use std::collections::BTreeMap;

use crate::inventory::{Gpu, Inventory, PciAddress, Vendor};
use crate::tree::Tree;
use nvml::NvmlSource;

pub fn discover(tree: &Tree, nvml: &NvmlSource) -> Inventory {
    let mut inventory = Inventory::default();
    let on_bus = pci::gpus(tree, &mut inventory.faults);
    let amd = amd::Driver::read(tree, &on_bus, &mut inventory);
    let nvidia = nvidia::Driver::read(tree, nvml, &on_bus, &mut inventory);

    // The bus also counts, so that a GPU which its driver has lost keeps its number.
    let mut all: BTreeMap<PciAddress, Vendor> = on_bus;
    all.extend(amd.addresses().map(|address| (address, Vendor::Amd)));
    all.extend(nvidia.addresses().map(|address| (address, Vendor::Nvidia)));

    for (number, (&address, &vendor)) in all.iter().enumerate() {
        let mut gpu = Gpu::new(format!("gpu{number}"), vendor, address);
        gpu.numa_node = tree.value(&format!("{}/numa_node", address.sysfs()));
        let described = match vendor {
            Vendor::Amd => amd.describe(&mut gpu, &mut inventory),
            Vendor::Nvidia => nvidia.describe(&mut gpu, &mut inventory),
        };
        gpu.fault = described.err().map(|fault| fault.0);
        inventory.gpus.push(gpu);
    }

    if !inventory.is_empty() {
        let drm = drm::guarded_major(tree, &mut inventory);
        inventory.guarded.push(drm);
        inventory.guarded.extend(nvidia.guarded_majors());
    }
    inventory
}

/// Whether the node has or may have a GPU, without asking a driver's library.
pub fn may_have_gpus(tree: &Tree) -> bool {
    let mut faults = Vec::new();
    !pci::gpus(tree, &mut faults).is_empty() || !faults.is_empty()
}

/// Why a GPU cannot be offered, in an administrator's words.
struct Fault(String);

impl<E: std::fmt::Display> From<E> for Fault {
    fn from(cause: E) -> Self {
        Self(cause.to_string())
    }
}
