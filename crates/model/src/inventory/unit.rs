//! A unit is what one job can be given: a whole GPU, a partition or a MIG instance.

use serde::{Deserialize, Serialize};

use super::{ComputeFiles, DeviceFile, Gpu};

/// The smallest part of a GPU that a fence can give to one job and keep from all others.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Unit {
    /// Such as `gpu0`, `gpu0p1` or `gpu0m1`.
    pub name: String,
    pub type_name: String,
    pub kind: UnitKind,
    pub memory_bytes: Option<u64>,
    pub uuid: Option<String>,
    /// The unit's number in the topology of AMD's compute driver.
    pub kfd_node: Option<u32>,
    pub files: ComputeFiles,
    /// A whole GPU's other files in `/dev/dri`, which remote desktops use.
    pub display_files: Vec<DeviceFile>,
}

/// How much of a GPU a unit is.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum UnitKind {
    Whole,
    /// An AMD compute partition or an Intel SR-IOV function.
    Partition,
    Mig,
}

impl Unit {
    /// Returns the compute file that no other unit shares, by which the unit is recognised. It is `None` if the unit's
    /// files are unknown.
    pub fn own_file(&self) -> Option<DeviceFile> {
        self.files.iter().last()
    }

    /// Returns all files that belong to this unit alone. A site's own list of devices may name it by any of them.
    pub fn unshared_files(&self) -> impl Iterator<Item = DeviceFile> {
        self.own_file().into_iter().chain(self.display_files.iter().copied())
    }

    /// Returns every file that opens for a job which holds this unit.
    pub fn all_files(&self) -> impl Iterator<Item = DeviceFile> {
        self.files.iter().chain(self.display_files.iter().copied())
    }
}

/// A unit together with the GPU that it is part of. Two are equal if the units have the same name.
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
    /// Returns the other compute instances of this unit's MIG GPU instance, which share their memory with it. There are
    /// none for a unit of another kind.
    pub fn sharing_memory(self) -> impl Iterator<Item = UnitRef<'a>> {
        let instance = self.unit.files.gpu_instance();
        let others = self.gpu.unit_refs().filter(move |other| *other != self);
        others.filter(move |other| instance.is_some() && other.unit.files.gpu_instance() == instance)
    }

    /// Returns a key that sorts units as their runtime numbers them: CUDA by PCI address, and ROCm by KFD node.
    pub fn runtime_order(&self) -> impl Ord + use<> {
        (self.gpu.vendor, self.unit.kfd_node, self.gpu.pci, self.unit.own_file())
    }

    /// Returns the text `TYPE, UUID`. A unit without a UUID, such as a partition, shows its GPU's, or else `no UUID`.
    pub fn type_and_uuid(self) -> String {
        let uuid = self.unit.uuid.as_ref().or(self.gpu.uuid.as_ref()).map_or("no UUID", String::as_str);
        format!("{}, {uuid}", self.unit.type_name)
    }

    /// Whether the two units share silicon or a file. One may be from before a repartition and one from after. Two
    /// units of one GPU always overlap, unless both are parts of the same kind in the same modes. Such parts overlap
    /// only if they have the same own file, so neighbouring MIG instances do not.
    pub fn overlaps(self, other: UnitRef) -> bool {
        let are_on_one_gpu = self.gpu.pci == other.gpu.pci;
        if are_on_one_gpu && self.unit.kind != UnitKind::Whole && self.is_divided_like(other) {
            return self.unit.own_file() == other.unit.own_file();
        }
        are_on_one_gpu
            || self.unit.all_files().any(|file| other.unit.all_files().any(|theirs| theirs == file))
    }

    /// Whether `other` is this very unit, which no repartition has changed: it has the same name, kind and own file,
    /// and its GPU has the same modes. Types and UUIDs are not compared.
    pub fn is_same_as(self, other: UnitRef) -> bool {
        self == other && self.is_divided_like(other) && self.unit.own_file() == other.unit.own_file()
    }

    /// Whether both units are of one kind, and their GPUs are in the same modes.
    fn is_divided_like(self, other: UnitRef) -> bool {
        self.unit.kind == other.unit.kind
            && self.gpu.compute_mode == other.gpu.compute_mode
            && self.gpu.memory_mode == other.gpu.memory_mode
    }
}

#[cfg(test)]
mod tests {
    use crate::examples;
    use crate::inventory::{ComputeMode, Inventory};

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
        now.gpus[3].compute_mode = Some(ComputeMode::Cpx);
        assert_eq!(overlapping(&before, "gpu3p0", &now), ["gpu3p0", "gpu3p1"]);
        // The first instance is destroyed, and the second gets its name.
        now.gpus[2].units.remove(0);
        now.gpus[2].units[0].name = "gpu2m0".to_owned();
        assert_eq!(overlapping(&before, "gpu2m1", &now), ["gpu2m0"]);
        // A driver reload gives gpu0's minor to gpu1.
        now.gpus[1].units[0].files = before.gpus[0].units[0].files;
        assert_eq!(overlapping(&before, "gpu0", &now), ["gpu0", "gpu1"]);
    }
}
