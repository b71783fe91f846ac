//! Finds DRM card and render nodes. They have one device major, which the GPUs of all vendors share with some
//! devices that are not GPUs.

use std::collections::BTreeSet;
use std::path::Path;

use kernel::files::ReadError;
use model::inventory::layout::Indicator;
use model::inventory::{DRM_MAJOR, DeviceFile, GuardedMajor, Inventory, PciAddress};

use super::layout::Watch;
use super::pci;
use crate::discover::tree::Tree;

const CLASS: &str = "sys/class/drm";
/// The highest DRM minor in the kernel's traditional numbering.
const LAST_CLASSIC_MINOR: u32 = 255;
/// How far beyond the highest minor in use a fence reaches. The kernel assigns the lowest free minor, so this
/// many files can appear later and still be covered.
const ROOM_FOR_NEW_FILES: u32 = 64;

/// Returns the card and render nodes of the PCI device itself. Those of partitions after the first are
/// elsewhere in sysfs, and are not included.
pub fn files_of(tree: &Tree, device: &pci::Device) -> Result<Vec<DeviceFile>, ReadError> {
    Ok(files_among(&tree.names(&format!("{}/drm", device.folder))?).collect())
}

/// Returns the card and render nodes among the `names` of a folder's entries.
pub fn files_among(names: &[String]) -> impl Iterator<Item = DeviceFile> {
    names.iter().filter_map(|name| DeviceFile::from_drm_name(name))
}

/// Returns how a fence must guard the DRM major: every minor is closed, except those of devices known not to be GPUs.
/// Adds an indicator for each exception to the inventory's layout. If the DRM nodes cannot be listed, that is added to
/// its faults and no minor is spared.
pub fn guarded_major(tree: &Tree, inventory: &mut Inventory) -> GuardedMajor {
    let names = tree.names(CLASS).unwrap_or_else(|error| {
        inventory.faults.push(error.to_string());
        Vec::new()
    });
    let numbers = inventory.units().flat_map(|unit_ref| unit_ref.unit.all_files()).map(DeviceFile::number);
    let unit_minors: BTreeSet<u32> = numbers.filter(|n| n.major == DRM_MAJOR).map(|n| n.minor).collect();
    let mut highest = unit_minors.last().copied().unwrap_or_default();
    let mut spared = BTreeSet::new();
    for name in names {
        let Some(minor) = DeviceFile::from_drm_name(&name).map(|file| file.number().minor) else { continue };
        highest = highest.max(minor);
        let entry = format!("{CLASS}/{name}");
        // The link becomes an indicator, because after a driver reload this minor could belong to a GPU.
        if !unit_minors.contains(&minor)
            && tree.link(&entry).is_some_and(|target| is_known_not_to_be_a_gpu(tree, &target))
            && inventory.layout.watch(tree, Indicator::Link(entry)).is_ok()
        {
            spared.insert(minor);
        }
    }
    let reach = LAST_CLASSIC_MINOR.max(highest.saturating_add(ROOM_FOR_NEW_FILES));
    GuardedMajor { major: DRM_MAJOR, spared, reach }
}

/// Whether a DRM node certainly belongs to something other than a GPU, such as a BMC's display chip or a virtual
/// device. `target` is where the node's sysfs link points, and ends in `OWNER/drm/cardN`. Any owner that is not a PCI
/// device counts as no GPU, except an AMD partition.
fn is_known_not_to_be_a_gpu(tree: &Tree, target: &Path) -> bool {
    let Some(owner) = target.iter().rev().nth(2).and_then(|owner| owner.to_str()) else { return false };
    match owner.parse::<PciAddress>() {
        Ok(address) => pci::is_known_not_to_be_a_gpu(tree, &address.sysfs()),
        Err(_) => !owner.starts_with("amdgpu_xcp"),
    }
}
