//! A synthetic inventory for the unit tests of all crates.

use crate::inventory::*;

/// The major of the synthetic node's MIG capability files.
pub const CAPABILITY_MAJOR: u32 = 508;

/// Returns a node on which `gpu0` and `gpu1` are H100s, `gpu2` is an A100 with two MIG instances, and `gpu3` is
/// an AMD GPU whose two partitions are KFD nodes 2 and 3.
pub fn mixed_node() -> Inventory {
    use DeviceFile::{Nvidia, Render};
    let capability = |minor| DeviceFile::Capability(DeviceNumber { major: CAPABILITY_MAJOR, minor });
    let unit = |name: &str, type_name: &str, kind, kfd_node: Option<u32>, files| Unit {
        name: name.to_owned(),
        type_name: type_name.to_owned(),
        kind,
        memory_bytes: None,
        uuid: kfd_node.is_none().then(|| format!("UUID-{name}")),
        kfd_node,
        files,
        display_files: Vec::new(),
    };
    let whole = |name, minor| unit(name, "h100", UnitKind::Whole, None, ComputeFiles::Single(Nvidia(minor)));
    let mig = |name, first| {
        let files = ComputeFiles::Mig {
            gpu: Nvidia(0),
            gpu_instance: capability(first),
            compute_instance: capability(first + 1),
        };
        unit(name, "a100_1g.10gb", UnitKind::Mig, None, files)
    };
    let partition = |name, node| {
        unit(name, "mi300x_dpx", UnitKind::Partition, Some(node), ComputeFiles::Single(Render(126 + node)))
    };
    let gpus = [
        (Vendor::Nvidia, vec![whole("gpu0", 2)]),
        (Vendor::Nvidia, vec![whole("gpu1", 1)]),
        (Vendor::Nvidia, vec![mig("gpu2m0", 66), mig("gpu2m1", 75)]),
        (Vendor::Amd, vec![partition("gpu3p0", 2), partition("gpu3p1", 3)]),
    ];
    let guard = |major, spared: &[u32], reach| GuardedMajor {
        major,
        spared: spared.iter().copied().collect(),
        reach,
    };
    Inventory {
        gpus: (0..)
            .zip(gpus)
            .map(|(number, (vendor, units))| Gpu {
                units,
                ..Gpu::new(format!("gpu{number}"), vendor, PciAddress::new(0, (10 + number) << 8))
            })
            .collect(),
        guarded: vec![
            guard(DRM_MAJOR, &[], 255),
            guard(NVIDIA_MAJOR, &[254, 255], 255),
            guard(CAPABILITY_MAJOR, &[], 407),
        ],
        ..Inventory::default()
    }
}
