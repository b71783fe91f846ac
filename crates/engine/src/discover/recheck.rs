//! The quick look at a job's own GPUs before it starts. What has happened to other GPUs plays no part.

use std::time::Duration;

use kernel::watchdog;
use model::inventory::layout::{Indicator, Layout, LayoutChange};
use model::inventory::{DeviceFile, Inventory, UnitKind, UnitRef, Vendor};
use serde::{Deserialize, Serialize};

use super::kfd::{self, Topology};
use super::tree::Tree;
use super::{OFF_THE_BUS, health, layout, nvidia};

/// What has happened to a GPU since it was discovered.
#[derive(Debug, Serialize, Deserialize, thiserror::Error)]
pub enum GpuChange {
    /// The GPU of this name has left the PCI bus.
    #[error("{0}: {OFF_THE_BUS}")]
    Lost(String),
    #[error(transparent)]
    Layout(LayoutChange),
}

/// Checks from a child process that `units` are still on the bus, and are still what they were when `layout` was noted.
///
/// It passes if the child cannot be started or gives no answer within `timeout`. A driver that does not answer is left
/// to the health check, which tries again before it believes that.
pub fn recheck(layout: &Layout, units: &[UnitRef], timeout: Duration) -> Result<(), GpuChange> {
    watchdog::run(timeout, || recheck_in(&Tree::live(), layout, units)).unwrap_or(Ok(()))
}

/// Does the reads of [`recheck`], any of which a driver can block.
fn recheck_in(tree: &Tree, layout: &Layout, units: &[UnitRef]) -> Result<(), GpuChange> {
    let one_of_each_gpu: Vec<_> =
        units.chunk_by(|first, second| first.gpu.pci == second.gpu.pci).map(|held| held[0]).collect();
    if let Some(lost) = one_of_each_gpu.iter().find(|held| health::is_lost(tree, held.gpu)) {
        return Err(GpuChange::Lost(lost.gpu.name.clone()));
    }
    let is_relevant = |indicator: &Indicator| one_of_each_gpu.iter().any(|&held| concerns(indicator, held));
    let mut changes = layout::changes(layout, tree, is_relevant).into_iter();
    let own = changes.find(|change| !only_others_have_changed(tree, &change.indicator, units));
    own.map_or(Ok(()), |change| Err(GpuChange::Layout(change)))
}

/// Whether a change of `indicator` can mean that the unit `held` has changed.
fn concerns(indicator: &Indicator, held: UnitRef) -> bool {
    let path = match indicator {
        Indicator::Text(path) | Indicator::Folder(path) => path,
        Indicator::Major(_) => return held.unit.kind == UnitKind::Mig,
        Indicator::Link(_) => return false,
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

/// Whether the changed `indicator` is a driver's list of all its GPUs, and the files of `units` still lead to the
/// same GPUs as before.
fn only_others_have_changed(tree: &Tree, indicator: &Indicator, units: &[UnitRef]) -> bool {
    let units_of = |vendor| units.iter().filter(move |held| held.gpu.vendor == vendor);
    match indicator {
        Indicator::Folder(path) if path == kfd::NODES => {
            // KFD numbers its nodes anew when one leaves, so a unit is found by its render node.
            let nodes = Topology::read(tree, &mut Inventory::default()).gpu_nodes;
            units_of(Vendor::Amd).all(|held| {
                nodes.iter().any(|node| {
                    node.render_minor.map(DeviceFile::Render) == held.unit.own_file()
                        && node.location.with_function_zero() == held.gpu.pci.with_function_zero()
                })
            })
        }
        Indicator::Folder(path) if path == nvidia::GPUS => {
            units_of(Vendor::Nvidia).all(|&held| nvidia::minor_of(tree, held.gpu.pci) == nvidia_minor(held))
        }
        _ => false,
    }
}

/// Returns the N of the `/dev/nvidiaN` that a unit uses, or `None` for another vendor's unit.
fn nvidia_minor(held: UnitRef) -> Option<u32> {
    held.unit
        .files
        .iter()
        .find_map(|file| if let DeviceFile::Nvidia(minor) = file { Some(minor) } else { None })
}
