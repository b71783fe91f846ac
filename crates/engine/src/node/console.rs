//! Decides which GPUs are closed to logins: all except one that only drives the console.

use model::inventory::{DeviceFile, Gpu, Inventory};

use super::Node;
use crate::discover::tree::Tree;
use crate::discover::{self, Sources};

impl Node<'_> {
    /// Returns an inventory whose grant of no unit closes all GPUs except one that drives the console and that no job gets.
    ///
    /// NVML is not asked, since this must be quick while the node boots. Only the guarded majors are therefore of use.
    pub fn for_logins(&self) -> Inventory {
        let without_nvml =
            |sources: &Sources| discover::discover(&Sources { nvml: &|_| Default::default(), ..*sources });
        let mut node = self.configured(self.read_hardware(without_nvml, self.readable_snapshot().as_ref()));
        let open: Vec<_> =
            node.gpus.iter().filter(|gpu| is_for_the_console(gpu)).flat_map(files_of).collect();
        for guarded in &mut node.guarded {
            let numbers = open.iter().map(|file| file.number());
            guarded
                .spared
                .extend(numbers.filter(|number| number.major == guarded.major).map(|number| number.minor));
        }
        node
    }
}

/// Whether `gpu` is an integrated one that is set aside, or is withheld and is the one that the machine booted on.
fn is_for_the_console(gpu: &Gpu) -> bool {
    let is_boot_display = || Tree::live().value(&format!("{}/boot_vga", gpu.pci.sysfs())) == Some(1);
    gpu.set_aside.as_ref().is_some_and(|reason| reason.starts_with(discover::INTEGRATED))
        || (gpu.withheld && is_boot_display())
}

/// Returns the device files of `gpu`, which need not have a unit.
fn files_of(gpu: &Gpu) -> Vec<DeviceFile> {
    let names = Tree::live().names(&format!("{}/drm", gpu.pci.sysfs())).unwrap_or_default();
    let of_units = gpu.units.iter().flat_map(|unit| unit.all_files());
    names.iter().filter_map(|name| DeviceFile::from_drm_name(name)).chain(of_units).collect()
}
