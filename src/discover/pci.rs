//! GPUs as the PCI bus shows them, with or without a driver.

use std::collections::BTreeMap;

use crate::inventory::{PciAddress, Vendor};
use crate::tree::{ReadError, Tree};

pub const AMD: u32 = 0x1002;
pub const NVIDIA: u32 = 0x10de;
pub const INTEL: u32 = 0x8086;

const DISPLAY_CLASS: u32 = 0x03;
/// Some Instinct parts, MI300A among them, have no display function.
const ACCELERATOR_CLASS: u32 = 0x12;

pub fn gpus(tree: &Tree, faults: &mut Vec<String>) -> BTreeMap<PciAddress, Vendor> {
    let mut gpus = BTreeMap::new();
    let names = tree.names("sys/bus/pci/devices").unwrap_or_else(|error| {
        faults.push(error.to_string());
        Vec::new()
    });
    for address in names.iter().filter_map(|name| name.parse().ok()) {
        match gpu_vendor(tree, address) {
            Ok(vendor) => gpus.extend(vendor.map(|vendor| (address, vendor))),
            Err(error) => faults.push(error.to_string()),
        }
    }
    gpus
}

fn gpu_vendor(tree: &Tree, address: PciAddress) -> Result<Option<Vendor>, ReadError> {
    let vendor = match id(tree, address, "vendor")? {
        Some(AMD) => Vendor::Amd,
        Some(NVIDIA) => Vendor::Nvidia,
        _ => return Ok(None),
    };
    let class = id(tree, address, "class")?.map(|class| class >> 16);
    Ok(matches!(class, Some(DISPLAY_CLASS | ACCELERATOR_CLASS)).then_some(vendor))
}

pub fn id(tree: &Tree, address: PciAddress, attribute: &str) -> Result<Option<u32>, ReadError> {
    let path = format!("{}/{attribute}", address.sysfs());
    let Some(text) = tree.text(&path)? else { return Ok(None) };
    u32::from_str_radix(text.trim_start_matches("0x"), 16)
        .map(Some)
        .map_err(|_| tree.malformed(&path, "it holds no hexadecimal number"))
}

/// The other driver that holds a GPU, such as `vfio-pci`, as the reason why it cannot be offered.
pub fn held_elsewhere(tree: &Tree, address: PciAddress, expected: &str) -> Option<String> {
    let link = tree.link(&format!("{}/driver", address.sysfs()))?;
    let driver = link.file_name()?.to_string_lossy();
    (driver != expected).then(|| format!("it is bound to {driver}, not to {expected}"))
}
