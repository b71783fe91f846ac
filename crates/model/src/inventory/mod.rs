//! What a node has: its GPUs, and the units that a job can be given.

mod device;
mod gpu;
pub mod layout;
mod modes;
mod observations;
mod pci_address;
pub mod types;
mod unit;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub use device::{ComputeFiles, DRM_MAJOR, DeviceFile, DeviceNumber, GuardedMajor, NVIDIA_MAJOR};
pub use gpu::{Gpu, Health, Outlook, Vendor, WITHHELD, is_default};
use layout::Layout;
pub use modes::{ComputeMode, MemoryMode};
pub use observations::{LoggedError, MemoryUser};
pub use pci_address::PciAddress;
pub use unit::{Unit, UnitKind, UnitRef};

/// A node's GPUs, with all that is needed to make a fence for some of their units.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Inventory {
    /// The GPUs, in PCI order.
    pub gpus: Vec<Gpu>,
    /// The device majors that a fence closes.
    pub guarded: Vec<GuardedMajor>,
    /// What to read in order to learn whether this inventory still describes the node.
    pub layout: Layout,
    /// Failures that belong to no single GPU. If there are any, GPUs or units may be missing from the list.
    pub faults: Vec<String>,
    /// Oddities that take nothing out of service.
    pub warnings: Vec<String>,
    /// The processes that have memory on a unit.
    #[serde(default, skip_serializing_if = "is_default")]
    pub memory_users: Vec<MemoryUser>,
    /// The errors in the kernel's log that no check has recorded yet.
    #[serde(default, skip_serializing_if = "is_default")]
    pub logged_errors: Vec<LoggedError>,
    /// Whether the monitor has saved it, and not a scheduler's check.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_from_between_checks: bool,
}

impl Inventory {
    /// Whether it is certain that the node has no GPU, and so nothing to fence.
    pub fn is_empty(&self) -> bool {
        self.gpus.is_empty() && self.faults.is_empty()
    }

    /// Returns every unit, offered or not, in PCI order.
    pub fn units(&self) -> impl Iterator<Item = UnitRef<'_>> {
        self.gpus.iter().flat_map(Gpu::unit_refs)
    }

    /// Returns the units of the GPUs that are offered, in the order in which their runtimes number them. Units that
    /// jobs hold now are included, since an inventory knows of no job.
    pub fn offered(&self) -> Vec<UnitRef<'_>> {
        let mut units: Vec<_> = self.units().filter(|unit| unit.gpu.is_offered()).collect();
        units.sort_by_key(UnitRef::runtime_order);
        units
    }

    /// Counts the offered units of each type, whether or not a job holds them. A type with none is left out.
    pub fn counts(&self) -> BTreeMap<&str, u64> {
        let mut counts = BTreeMap::new();
        for offered in self.offered() {
            *counts.entry(offered.unit.type_name.as_str()).or_default() += 1;
        }
        counts
    }

    /// Returns the texts of [`Self::all_faults`], and then the warnings.
    pub fn problems(&self) -> Vec<String> {
        [self.all_faults(), self.warnings.clone(), self.gpu_warnings()].concat()
    }

    /// Returns the warnings of the GPUs that are meant for jobs, each as a text such as `gpu1: WARNING`.
    pub fn gpu_warnings(&self) -> Vec<String> {
        let meant_for_jobs = self.gpus.iter().filter(|gpu| !gpu.withheld && gpu.set_aside.is_none());
        meant_for_jobs
            .flat_map(|gpu| gpu.warnings.iter().map(|warning| format!("{}: {warning}", gpu.name)))
            .collect()
    }

    /// Whether some GPUs need the NVLink fabric and none has joined it. That is a fault of the node, not of its GPUs.
    pub fn is_fabric_down(&self) -> bool {
        let any_has = |joined| self.gpus.iter().any(|gpu| gpu.has_joined_fabric == Some(joined));
        any_has(false) && !any_has(true)
    }

    /// Returns the faults of the node, and then the problems of the GPUs that are neither withheld nor set aside. GPUs
    /// with the same problem share one text.
    pub fn all_faults(&self) -> Vec<String> {
        let gpu_problems = self.gpus_by_fault().into_iter().map(|(problem, _)| problem);
        self.faults.iter().cloned().chain(gpu_problems).collect()
    }

    /// Groups the GPUs that have the same problem. Each group comes with a text such as `gpu1, gpu3: PROBLEM`. Healthy
    /// GPUs, and those that are withheld or set aside, are left out.
    pub fn gpus_by_fault(&self) -> Vec<(String, Vec<&Gpu>)> {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for gpu in &self.gpus {
            if let Some(problem) = gpu.problem() {
                groups.entry(problem).or_default().push(gpu);
            }
        }
        let names = |gpus: &[&Gpu]| gpus.iter().map(|gpu| gpu.name.as_str()).collect::<Vec<_>>().join(", ");
        groups.into_iter().map(|(problem, gpus)| (format!("{}: {problem}", names(&gpus)), gpus)).collect()
    }
}
