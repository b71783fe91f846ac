//! What a node has: its GPUs, and the units that a job can be given.

mod device;
#[cfg(test)]
pub(crate) mod examples;
pub mod layout;
mod pci_address;
pub mod types;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::os::tree::Tree;
pub use device::{DRM_MAJOR, DeviceFile, DeviceNumber, GuardedMajor, NVIDIA_MAJOR};
use layout::{Layout, Witness};
pub use pci_address::PciAddress;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Inventory {
    /// In PCI order.
    pub gpus: Vec<Gpu>,
    pub guarded: Vec<GuardedMajor>,
    pub layout: Layout,
    /// Failures that belong to no one GPU. With any, GPUs or units may be missing from the list.
    pub faults: Vec<String>,
    pub warnings: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Vendor {
    Nvidia,
    Amd,
    Intel,
}

impl Vendor {
    pub fn pci_id(self) -> u16 {
        match self {
            Self::Nvidia => 0x10de,
            Self::Amd => 0x1002,
            Self::Intel => 0x8086,
        }
    }

    pub fn of_pci_id(id: u32) -> Option<Self> {
        [Self::Nvidia, Self::Amd, Self::Intel].into_iter().find(|vendor| u32::from(vendor.pci_id()) == id)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Gpu {
    pub name: String,
    pub vendor: Vendor,
    pub pci: PciAddress,
    pub uuid: Option<String>,
    pub numa_node: Option<u32>,
    pub temperature_c: Option<f64>,
    /// AMD's modes, in the driver's spelling: `QPX`, `NPS1`. For Intel, `VF` and the number of functions.
    pub compute_mode: Option<String>,
    pub memory_mode: Option<String>,
    /// The GPU at the other end of each direct link (NVLink or XGMI), once per link.
    pub links: Vec<PciAddress>,
    /// An Intel GPU's. They are no units, since one render node serves them all.
    pub tiles: Option<u32>,
    /// Why its driver does not describe it. Its units, if any, may be as they were last seen.
    pub fault: Option<String>,
    /// Why it is unhealthy, although its driver describes it.
    pub sickness: Option<String>,
    /// What can be expected of its fault or sickness, if it has one.
    #[serde(default, skip_serializing_if = "Outlook::is_default")]
    pub outlook: Outlook,
    /// A passing trouble that has been seen only once, and is therefore not yet believed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub suspicion: Option<String>,
    /// Why it is not for jobs, although nothing is wrong.
    pub set_aside: Option<String>,
    pub withheld: bool,
    pub units: Vec<Unit>,
}

/// What it takes for a GPU's trouble to end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outlook {
    /// The software is not set up for it, as when its driver is missing. It is fine once that is done.
    #[default]
    NeedsSetUp,
    /// It is hot, or did not answer. That can pass by itself.
    MayPass,
    /// The hardware has failed. It waits for a person, even if a reboot hides the fault.
    Damaged,
}

impl Outlook {
    fn is_default(&self) -> bool {
        *self == Self::default()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Unit {
    pub name: String,
    pub type_name: String,
    pub kind: UnitKind,
    pub memory_bytes: Option<u64>,
    pub uuid: Option<String>,
    pub kfd_node: Option<u32>,
    /// What computing needs. The last belongs to this unit alone.
    pub files: Vec<DeviceFile>,
    /// A whole GPU's other DRM nodes, for remote desktops.
    pub display_files: Vec<DeviceFile>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum UnitKind {
    Whole,
    Partition,
    Mig,
}

/// A unit together with the GPU it is part of.
#[derive(Clone, Copy, Debug)]
pub struct UnitRef<'a> {
    pub gpu: &'a Gpu,
    pub unit: &'a Unit,
}

impl PartialEq for UnitRef<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.unit.name == other.unit.name
    }
}

impl<'a> UnitRef<'a> {
    /// The other compute instances of its MIG GPU instance, whose file is the second.
    pub fn sharing_memory(self) -> impl Iterator<Item = UnitRef<'a>> {
        let siblings =
            self.gpu.unit_refs().filter(move |other| self.unit.kind == UnitKind::Mig && *other != self);
        siblings.filter(move |other| other.unit.files.get(1) == self.unit.files.get(1))
    }

    /// Sorts units as their runtime numbers them: CUDA by PCI address, ROCm by KFD node.
    pub fn runtime_order(&self) -> impl Ord + use<> {
        (self.gpu.vendor, self.unit.kfd_node, self.gpu.pci, self.unit.own_file())
    }

    /// The type and the UUID. A partition has no UUID of its own, so its GPU's stands in.
    pub fn identity(self) -> String {
        let uuid = self.unit.uuid.as_ref().or(self.gpu.uuid.as_ref()).map_or("no UUID", String::as_str);
        format!("{}, {uuid}", self.unit.type_name)
    }

    /// Whether the two share silicon or a file. They may be from before and after a repartition.
    pub fn overlaps(self, other: UnitRef) -> bool {
        if self.gpu.pci == other.gpu.pci && self.unit.kind != UnitKind::Whole && self.is_cut_like(other) {
            return self.unit.own_file() == other.unit.own_file();
        }
        self.gpu.pci == other.gpu.pci
            || self.unit.all_files().any(|file| other.unit.all_files().any(|theirs| theirs == file))
    }

    /// Whether a repartition has left the unit as it was.
    pub fn is_same_as(self, other: UnitRef) -> bool {
        self == other && self.is_cut_like(other) && self.unit.own_file() == other.unit.own_file()
    }

    fn is_cut_like(self, other: UnitRef) -> bool {
        self.unit.kind == other.unit.kind
            && self.gpu.compute_mode == other.gpu.compute_mode
            && self.gpu.memory_mode == other.gpu.memory_mode
    }
}

impl Inventory {
    /// Whether it is certain that there is nothing to fence.
    pub fn is_empty(&self) -> bool {
        self.gpus.is_empty() && self.faults.is_empty()
    }

    pub fn units(&self) -> impl Iterator<Item = UnitRef<'_>> {
        self.gpus.iter().flat_map(Gpu::unit_refs)
    }

    /// The units that can be scheduled, in runtime order.
    pub fn offered(&self) -> Vec<UnitRef<'_>> {
        let mut units: Vec<_> = self.units().filter(|held| held.gpu.is_offered()).collect();
        units.sort_by_key(UnitRef::runtime_order);
        units
    }

    /// How many units of each type can be scheduled.
    pub fn counts(&self) -> BTreeMap<&str, u64> {
        let mut counts = BTreeMap::new();
        for offered in self.offered() {
            *counts.entry(offered.unit.type_name.as_str()).or_default() += 1;
        }
        counts
    }

    /// Brings the guarded majors up to date after a driver was reloaded, without discovering the node.
    pub fn guard_against_changes(&mut self, tree: &Tree) {
        for change in
            self.layout.changes(tree, |witness| matches!(witness, Witness::Link(_) | Witness::Major(_)))
        {
            match change.witness {
                // The minor was spared because its device was no GPU, which is no longer known.
                Witness::Link(path) => {
                    let file = path.rsplit('/').next().and_then(DeviceFile::from_drm_name);
                    for guarded in self.guarded.iter_mut().filter(|guarded| guarded.major == DRM_MAJOR) {
                        guarded.spared.retain(|&minor| file.is_none_or(|file| file.number().minor != minor));
                    }
                }
                _ => self
                    .guarded
                    .extend(change.now.and_then(|major| major.parse().ok()).map(GuardedMajor::closed)),
            }
        }
    }

    /// The faults, then the warnings.
    pub fn problems(&self) -> Vec<String> {
        self.all_faults().into_iter().chain(self.warnings.iter().cloned()).collect()
    }

    /// Every fault, of the node and of each GPU that is meant for jobs.
    pub fn all_faults(&self) -> Vec<String> {
        self.faults
            .iter()
            .cloned()
            .chain(self.gpus_by_fault().into_iter().map(|(problem, _)| problem))
            .collect()
    }

    /// Groups the GPUs that are meant for jobs by their fault, each group with a text that names them and it.
    pub fn gpus_by_fault(&self) -> Vec<(String, Vec<&Gpu>)> {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for gpu in &self.gpus {
            if let Some(fault) = gpu.trouble() {
                groups.entry(fault).or_default().push(gpu);
            }
        }
        let names = |gpus: &[&Gpu]| gpus.iter().map(|gpu| gpu.name.as_str()).collect::<Vec<_>>().join(", ");
        groups.into_iter().map(|(fault, gpus)| (format!("{}: {fault}", names(&gpus)), gpus)).collect()
    }
}

impl Gpu {
    pub fn new(name: String, vendor: Vendor, pci: PciAddress) -> Self {
        Self {
            name,
            vendor,
            pci,
            uuid: None,
            numa_node: None,
            temperature_c: None,
            compute_mode: None,
            memory_mode: None,
            links: Vec::new(),
            tiles: None,
            fault: None,
            sickness: None,
            outlook: Outlook::default(),
            suspicion: None,
            set_aside: None,
            withheld: false,
            units: Vec::new(),
        }
    }

    pub fn unit_refs(&self) -> impl Iterator<Item = UnitRef<'_>> {
        self.units.iter().map(|unit| UnitRef { gpu: self, unit })
    }

    pub fn is_offered(&self) -> bool {
        self.why_not_offered().is_none()
    }

    pub fn why_not_offered(&self) -> Option<&str> {
        let withheld = self.withheld.then_some("the configuration withholds it");
        self.set_aside.as_deref().or(self.fault.as_deref()).or(self.sickness.as_deref()).or(withheld)
    }

    /// What is wrong with it, if it is meant for jobs.
    pub fn trouble(&self) -> Option<&str> {
        self.why_not_offered().filter(|_| !self.withheld && self.set_aside.is_none())
    }

    /// Whether it is meant for jobs and its hardware has failed.
    pub fn is_damaged(&self) -> bool {
        self.trouble().is_some() && self.outlook == Outlook::Damaged
    }

    /// Names this card wherever it is plugged in, as a configuration that nodes share must.
    pub fn uuid_or_address(&self) -> String {
        self.uuid.clone().unwrap_or_else(|| self.pci.to_string())
    }

    pub fn health(&self) -> &'static str {
        match self {
            Self { fault: Some(_), .. } => "unusable",
            Self { sickness: Some(_), .. } => "unhealthy",
            // A virtual machine has it.
            Self { set_aside: Some(_), units, .. } if units.is_empty() => "unknown",
            _ => "ok",
        }
    }

    /// For a job that has its units already, or a scheduler that cannot do without them.
    pub fn overlook_trouble(&mut self) {
        if self.units.iter().all(|unit| unit.own_file().is_some()) && !self.units.is_empty() {
            (self.fault, self.sickness) = (None, None);
        }
    }

    /// For a job that is running already, which neither trouble nor a later configuration may cost its units.
    pub fn overlook_all_objections(&mut self) {
        self.overlook_trouble();
        (self.withheld, self.set_aside) = (false, None);
    }
}

impl Unit {
    /// The file that no other unit shares, by which a unit is recognised.
    pub fn own_file(&self) -> Option<DeviceFile> {
        self.files.last().copied()
    }

    /// Any of these stands for the unit in a file that a site wrote.
    pub fn unshared_files(&self) -> impl Iterator<Item = DeviceFile> {
        self.own_file().into_iter().chain(self.display_files.iter().copied())
    }

    pub fn all_files(&self) -> impl Iterator<Item = DeviceFile> {
        self.files.iter().chain(&self.display_files).copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn overlapping(before: &Inventory, name: &str, now: &Inventory) -> Vec<String> {
        let held = before.units().find(|held| held.unit.name == name).unwrap();
        now.units().filter(|&unit| unit.overlaps(held)).map(|found| found.unit.name.clone()).collect()
    }

    #[test]
    fn a_held_unit_is_followed_through_a_repartition() {
        let before = examples::mixed_node();
        let mut now = before.clone();
        for held in before.units() {
            assert_eq!(overlapping(&before, &held.unit.name, &now), [held.unit.name.as_str()]);
        }
        now.gpus[3].compute_mode = Some("CPX".to_owned());
        assert_eq!(overlapping(&before, "gpu3p0", &now), ["gpu3p0", "gpu3p1"]);
        // The first instance is destroyed, and the second gets its name.
        now.gpus[2].units.remove(0);
        now.gpus[2].units[0].name = "gpu2m0".to_owned();
        assert_eq!(overlapping(&before, "gpu2m1", &now), ["gpu2m0"]);
        // A driver reload gives gpu0's minor to gpu1.
        now.gpus[1].units[0].files = before.gpus[0].units[0].files.clone();
        assert_eq!(overlapping(&before, "gpu0", &now), ["gpu0", "gpu1"]);
    }
}
