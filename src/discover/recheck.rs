//! The quick look at a job's own GPUs before it starts. What has happened to other GPUs plays no part.

use serde::{Deserialize, Serialize};

use super::kfd::{self, Topology};
use super::{OFF_THE_BUS, health, nvidia};
use crate::inventory::layout::{CHECK_TIMEOUT, Layout, LayoutChanged, Witness};
use crate::inventory::{DeviceFile, Inventory, UnitKind, UnitRef, Vendor};
use crate::os::tree::Tree;
use crate::os::watchdog;

/// What has happened to a GPU since it was discovered.
#[derive(Debug, Serialize, Deserialize, thiserror::Error)]
pub enum Mishap {
    #[error("{0}: {OFF_THE_BUS}")]
    Lost(String),
    #[error(transparent)]
    Changed(LayoutChanged),
}

/// Checks that `units` are still on the bus, and are still what `layout` was discovered with.
///
/// A driver that does not answer is left to the health check, which tries again before it believes that.
pub fn recheck(layout: &Layout, units: &[UnitRef]) -> Result<(), Mishap> {
    if units.is_empty() {
        return Ok(());
    }
    watchdog::run(CHECK_TIMEOUT, || recheck_in(&Tree::live(), layout, units)).unwrap_or(Ok(()))
}

fn recheck_in(tree: &Tree, layout: &Layout, units: &[UnitRef]) -> Result<(), Mishap> {
    let of_each_gpu: Vec<_> =
        units.chunk_by(|first, second| first.gpu.pci == second.gpu.pci).map(|held| held[0]).collect();
    if let Some(lost) = of_each_gpu.iter().find(|held| health::is_lost(tree, held.gpu)) {
        return Err(Mishap::Lost(lost.gpu.name.clone()));
    }
    let is_relevant = |witness: &Witness| of_each_gpu.iter().any(|&held| concerns(witness, held));
    let mut changes = layout.changes(tree, is_relevant).into_iter();
    let own = changes.find(|change| !only_others_have_changed(tree, &change.witness, units));
    own.map_or(Ok(()), |change| Err(Mishap::Changed(change.into())))
}

/// Whether a change of `witness` can mean that `held` has changed.
fn concerns(witness: &Witness, held: UnitRef) -> bool {
    let path = match witness {
        Witness::Text(path) | Witness::Folder(path) => path,
        Witness::Major(_) => return held.unit.kind == UnitKind::Mig,
        Witness::Link(_) => return false,
    };
    let address = held.gpu.pci.to_string();
    match held.gpu.vendor {
        Vendor::Amd => path == kfd::NODES || path.contains(&address),
        // An Intel GPU has its bus to itself and its SR-IOV functions.
        Vendor::Intel => address.rsplit_once(':').is_some_and(|(bus, _)| path.contains(&format!("/{bus}:"))),
        Vendor::Nvidia => {
            path == nvidia::GPUS
                || nvidia_minor(held).is_some_and(|minor| path.starts_with(&nvidia::instances_folder(minor)))
        }
    }
}

/// For a changed list of all of a driver's GPUs: whether the files of `units` still lead to the same GPUs.
fn only_others_have_changed(tree: &Tree, witness: &Witness, units: &[UnitRef]) -> bool {
    let of_vendor = |vendor| units.iter().filter(move |held| held.gpu.vendor == vendor);
    match witness {
        Witness::Folder(path) if path == kfd::NODES => {
            // KFD numbers its nodes anew when one leaves, so a unit is found by its render node.
            let nodes = Topology::read(tree, &mut Inventory::default()).gpu_nodes;
            of_vendor(Vendor::Amd).all(|held| {
                nodes.iter().any(|node| {
                    node.render_minor.map(DeviceFile::Render) == held.unit.own_file()
                        && node.location.with_function_zero() == held.gpu.pci.with_function_zero()
                })
            })
        }
        Witness::Folder(path) if path == nvidia::GPUS => {
            of_vendor(Vendor::Nvidia).all(|&held| nvidia::minor_of(tree, held.gpu.pci) == nvidia_minor(held))
        }
        _ => false,
    }
}

fn nvidia_minor(held: UnitRef) -> Option<u32> {
    held.unit
        .files
        .iter()
        .find_map(|file| if let DeviceFile::Nvidia(minor) = file { Some(*minor) } else { None })
}
