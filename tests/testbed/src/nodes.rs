//! The synthetic nodes. None is a capture of a real machine.

use crate::hardware::{AmdGpu, AmdModes, Hardware, Mig, NvidiaGpu};

pub const JUNCTION_C: [u32; 8] = [62, 55, 58, 51, 60, 53, 57, 54];

/// Eight MI355X in QPX and NPS1: 32 partitions, behind 64 render nodes and 64 card nodes.
pub fn partitioned() -> Hardware {
    mi355x("QPX", "NPS1", 4)
}

pub fn mi355x(compute: &'static str, memory: &'static str, partitions: u32) -> Hardware {
    mi355x_at(&[0x05, 0x15, 0x65, 0x75, 0x85, 0x95, 0xe5, 0xf5], compute, memory, partitions)
}

pub fn mi355x_at(buses: &[u32], compute: &'static str, memory: &'static str, partitions: u32) -> Hardware {
    let mut node = Hardware::new(2);
    for (index, &bus) in buses.iter().enumerate() {
        let numa_node = (2 * index / buses.len()) as u32;
        add_mi355x(&mut node, bus, numa_node, JUNCTION_C[index % 8], (compute, memory, partitions));
    }
    node
}

/// The modes are the compute mode, the memory mode and the number of partitions.
pub fn add_mi355x(
    node: &mut Hardware,
    bus: u32,
    numa_node: u32,
    junction_c: u32,
    modes: (&'static str, &'static str, u32),
) {
    let (compute, memory, partitions) = modes;
    let modes = Some(AmdModes { compute, memory, partitions, dies: 8 });
    node.add_amd(&AmdGpu {
        bus,
        device_id: 0x75a3,
        numa_node,
        memory_bytes: 309_220_868_096,
        junction_c,
        modes,
    });
}

/// Its UUID is `GPU-at-` and its bus.
pub fn nvidia(name: &str, bus: u32, minor: u32, numa_node: u32) -> NvidiaGpu {
    NvidiaGpu {
        pci: format!("0000:{bus:02x}:00.0"),
        minor,
        uuid: format!("GPU-at-{bus:02x}"),
        name: name.to_owned(),
        memory_mib: 40960,
        numa_node,
        ..NvidiaGpu::default()
    }
}

pub fn four_k80() -> Hardware {
    let mut node = Hardware::new(2);
    (0..4).for_each(|index| node.add_nvidia(&nvidia("Tesla K80", 0x10 + index, index, index / 2)));
    node
}

/// Two NUMA nodes to a socket, a BMC display on `card0`, and minors that are not in PCI order.
///
/// | GPU  | bus | type      | minor | DRM nodes        | capabilities of the instances    |
/// |------|-----|-----------|-------|------------------|----------------------------------|
/// | gpu0 | 17  | h100      | 3     | card4 renderD131 |                                  |
/// | gpu1 | 3d  | A100, MIG | 1     | card2 renderD129 | 156+157, 219+220, 228+229        |
/// | gpu2 | 9a  | h100      | 0     | card1 renderD128 |                                  |
/// | gpu3 | ca  | a100_40gb | 2     | card3 renderD130 |                                  |
pub fn mig_and_whole() -> Hardware {
    let instances = vec![mig(2, "3g.20gb", 20096), mig(9, "1g.5gb", 4864), mig(10, "1g.5gb", 4864)];
    let h100 = |bus, minor, numa_node, peer: &str| NvidiaGpu {
        links: vec![peer.to_owned(); 4],
        ..nvidia("NVIDIA H100 80GB HBM3", bus, minor, numa_node)
    };
    let mut node = Hardware::new(4);
    node.add_bmc_display();
    node.add_nvidia(&h100(0x9a, 0, 2, "0000:17:00.0"));
    node.add_nvidia(&NvidiaGpu { mig: Some(instances), ..nvidia("NVIDIA A100-SXM4-40GB", 0x3d, 1, 1) });
    node.add_nvidia(&nvidia("NVIDIA A100-SXM4-40GB", 0xca, 2, 3));
    node.add_nvidia(&h100(0x17, 3, 0, "0000:9a:00.0"));
    node
}

/// The vendors alternate on the bus, and neither driver numbers its GPUs in PCI order.
///
/// | GPU  | bus | type  | files                    |
/// |------|-----|-------|--------------------------|
/// | gpu0 | 03  | mi210 | renderD129 card1         |
/// | gpu1 | 21  | l40s  | nvidia1 card3 renderD131 |
/// | gpu2 | 63  | mi210 | renderD128 card0         |
/// | gpu3 | 81  | t4    | nvidia0 card2 renderD130 |
pub fn both_vendors() -> Hardware {
    let mut node = mi210(&[0x63, 0x03]);
    node.add_nvidia(&nvidia("Tesla T4", 0x81, 0, 1));
    node.add_nvidia(&nvidia("NVIDIA L40S", 0x21, 1, 0));
    node
}

pub fn without_gpus() -> Hardware {
    let mut node = Hardware::new(2);
    node.add_bmc_display();
    node
}

pub fn eight_h100() -> Hardware {
    let mut node = Hardware::new(2);
    (0..8)
        .for_each(|index| node.add_nvidia(&nvidia("NVIDIA H100 80GB HBM3", 0x10 + index, index, index / 4)));
    node
}

/// | GPU  | bus | units                            | render nodes |
/// |------|-----|----------------------------------|--------------|
/// | gpu0 | 00  | integrated                       | 128          |
/// | gpu1 | 29  | max_1550                         | 129          |
/// | gpu2 | 3a  | two SR-IOV functions of flex_170 | 131, 132     |
pub fn intel() -> Hardware {
    let mut node = Hardware::new(2);
    node.add_intel("0000:00:02.0", 0x9a49, "i915", 0);
    node.add_intel("0000:29:00.0", 0x0bd5, "i915", 0);
    node.add_intel("0000:3a:00.0", 0x56c0, "xe", 2);
    node
}

/// What Slurm's own NVML detector can describe. Minors are not in PCI order.
///
/// | GPU  | bus | type                 | files                    |
/// |------|-----|----------------------|--------------------------|
/// | gpu0 | 10  | h100                 | nvidia1 card0 renderD128 |
/// | gpu1 | 20  | h100                 | nvidia0 card1 renderD129 |
/// | gpu2 | 30  | two of a100_3g.20gb  | nvidia2; 282+283, 291+292 |
pub fn for_autodetect(with_mig: bool) -> Hardware {
    let mut node = Hardware::new(2);
    node.add_nvidia(&nvidia("NVIDIA H100 80GB HBM3", 0x10, 1, 0));
    node.add_nvidia(&nvidia("NVIDIA H100 80GB HBM3", 0x20, 0, 0));
    if with_mig {
        let instances = Some(vec![mig(1, "3g.20gb", 20096), mig(2, "3g.20gb", 20096)]);
        node.add_nvidia(&NvidiaGpu { mig: instances, ..nvidia("NVIDIA A100-SXM4-40GB", 0x30, 2, 0) });
        // That detector stops at the first empty slot.
        node.edit("run/nvml/answers", "mig 6", "mig 0");
        node.edit("run/nvml/answers", "mig 5", "mig 1");
    }
    node
}

fn mig(gpu_instance: u32, profile: &str, memory_mib: u64) -> Mig {
    let uuid = format!("MIG-gi{gpu_instance}");
    Mig { gpu_instance, compute_instance: 0, profile: profile.to_owned(), uuid, memory_mib }
}

pub fn mi210(buses: &[u32]) -> Hardware {
    let mut node = Hardware::new(2);
    for &bus in buses {
        let memory_bytes = 64 << 30;
        node.add_amd(&AmdGpu {
            bus,
            device_id: 0x740f,
            numa_node: 0,
            memory_bytes,
            junction_c: 45,
            modes: None,
        });
    }
    node
}
