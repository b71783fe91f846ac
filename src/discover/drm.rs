//! DRM card and render nodes, whose one major all vendors and some non-GPUs share.

use std::collections::BTreeSet;
use std::path::Path;

use super::pci;
use crate::inventory::layout::Witness;
use crate::inventory::{DRM_MAJOR, DeviceFile, GuardedMajor, Inventory, PciAddress};
use crate::os::tree::{ReadError, Tree};

const CLASS: &str = "sys/class/drm";
const LAST_CLASSIC_MINOR: u32 = 255;
/// The kernel hands out the lowest free minor, so this many more files fit within reach.
const ROOM_FOR_NEW_FILES: u32 = 64;

/// The nodes of the PCI device itself. Partitions after the first have theirs elsewhere.
pub fn files_of(tree: &Tree, device: &pci::Device) -> Result<Vec<DeviceFile>, ReadError> {
    Ok(files_among(&tree.names(&format!("{}/drm", device.folder))?).collect())
}

pub fn files_among(names: &[String]) -> impl Iterator<Item = DeviceFile> {
    names.iter().filter_map(|name| DeviceFile::from_drm_name(name))
}

pub fn guarded_major(tree: &Tree, inventory: &mut Inventory) -> GuardedMajor {
    let names = tree.names(CLASS).unwrap_or_else(|error| {
        inventory.faults.push(error.to_string());
        Vec::new()
    });
    let of_units = inventory.units().flat_map(|held| held.unit.all_files()).map(DeviceFile::number);
    let of_units: BTreeSet<u32> = of_units.filter(|n| n.major == DRM_MAJOR).map(|n| n.minor).collect();
    let mut highest = of_units.last().copied().unwrap_or_default();
    let mut spared = BTreeSet::new();
    for name in names {
        let Some(minor) = DeviceFile::from_drm_name(&name).map(|file| file.number().minor) else { continue };
        highest = highest.max(minor);
        let entry = format!("{CLASS}/{name}");
        // Watched, because after a driver reload the minor could be a GPU's.
        if !of_units.contains(&minor)
            && tree.link(&entry).is_some_and(|target| is_known_not_to_be_a_gpu(tree, &target))
            && inventory.layout.watch(tree, Witness::Link(entry)).is_ok()
        {
            spared.insert(minor);
        }
    }
    let reach = LAST_CLASSIC_MINOR.max(highest.saturating_add(ROOM_FOR_NEW_FILES));
    GuardedMajor { major: DRM_MAJOR, spared, reach }
}

/// `target` ends in `OWNER/drm/cardN`. True for a BMC's display chip or a virtual device.
fn is_known_not_to_be_a_gpu(tree: &Tree, target: &Path) -> bool {
    let Some(owner) = target.iter().rev().nth(2).and_then(|owner| owner.to_str()) else { return false };
    match owner.parse::<PciAddress>() {
        Ok(address) => pci::is_known_not_to_be_a_gpu(tree, &address.sysfs()),
        Err(_) => !owner.starts_with("amdgpu_xcp"),
    }
}
