//! On random nodes and grants, the kernel's verdict on every device number is that of a plain predicate.
//! The seeds are the same on both cgroup versions.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use testbed::hardware::{
    AmdGpu, AmdModes, CAPABILITIES, DRM, Hardware, Mig, NVIDIA, NvidiaGpu, capability_minor,
};
use testbed::machine::Cgroups;
use testbed::nodes;
use testbed::probe::Probe;

use crate::suite::{Named, Site, is_long, named};

pub const TESTS: &[Named<fn(&Site)>] = named![the_kernel_agrees_with_a_plain_predicate];

type Number = (u32, u32);

/// What the node was built with. None of it comes from gpufence.
#[derive(Default)]
struct Truth {
    units: BTreeMap<String, Vec<Number>>,
    of_no_gpu: Vec<Number>,
    has_nvidia: bool,
    /// The highest minors that the node's GPUs can come to have, as docs/fence.md states them.
    last_drm: u32,
    last_capability: u32,
}

impl Truth {
    fn allows(&self, granted: &[&String], number @ (major, minor): Number) -> bool {
        let is_of_gpus = match major {
            DRM => !self.of_no_gpu.contains(&number),
            NVIDIA => !self.has_nvidia || minor < 254,
            CAPABILITIES => self.has_nvidia,
            _ => false,
        };
        !is_of_gpus || granted.iter().any(|unit| self.units[*unit].contains(&number))
    }

    /// Cgroup v1 has to deny minor by minor, and stops here.
    fn can_exist(&self, (major, minor): Number) -> bool {
        (major != DRM || minor <= self.last_drm) && (major != CAPABILITIES || minor <= self.last_capability)
    }
}

fn random_node(random: &mut Rng) -> (Hardware, Truth) {
    let (mut node, mut truth) = (Hardware::new(2), Truth::default());
    if random.bool() {
        node.add_bmc_display();
        truth.of_no_gpu.push((DRM, 0));
    }
    let count = random.u32(1..=12);
    let [mut places, mut minors] = [(); 2].map(|()| Vec::from_iter(0..count));
    random.shuffle(&mut places);
    random.shuffle(&mut minors);
    for (place, minor) in places.into_iter().zip(minors) {
        let (name, bus) = (format!("gpu{place}"), 0x10 + place);
        let (card, render) = node.next_drm_minors();
        let whole = vec![(DRM, card), (DRM, render)];
        let nvidia = nodes::nvidia("NVIDIA A100-SXM4-40GB", bus, minor, 0);
        let kind = random.u32(0..5);
        match kind {
            0 => {
                node.add_intel(&format!("0000:{bus:02x}:00.0"), 0x56c0, "xe", 0);
                truth.units.insert(name, whole);
            }
            1 => {
                node.add_nvidia(&nvidia);
                truth.units.insert(name, [whole, vec![(NVIDIA, minor)]].concat());
            }
            2 => {
                let chosen = BTreeSet::from_iter(
                    (0..random.u32(1..=7)).map(|_| (random.u32(0..15), random.u32(0..2))),
                );
                let mig = |&(gpu_instance, compute_instance)| Mig {
                    gpu_instance,
                    compute_instance,
                    profile: "1g.5gb".to_owned(),
                    uuid: format!("MIG-{minor}-{gpu_instance}-{compute_instance}"),
                    memory_mib: 4864,
                };
                node.add_nvidia(&NvidiaGpu { mig: Some(chosen.iter().map(mig).collect()), ..nvidia });
                for (index, &(gpu_instance, compute_instance)) in chosen.iter().enumerate() {
                    let first = capability_minor(minor, gpu_instance);
                    let files = vec![
                        (NVIDIA, minor),
                        (CAPABILITIES, first),
                        (CAPABILITIES, first + 1 + compute_instance),
                    ];
                    truth.units.insert(format!("{name}m{index}"), files);
                }
            }
            _ => {
                let (compute, partitions) =
                    random.choice([("SPX", 1), ("DPX", 2), ("QPX", 4), ("CPX", 8)]).unwrap();
                let modes = Some(AmdModes { compute, memory: "NPS1", partitions, dies: 8 });
                let renders = node.add_amd(&AmdGpu {
                    bus,
                    device_id: 0x74a1,
                    numa_node: 0,
                    memory_bytes: 1 << 37,
                    junction_c: 50,
                    modes,
                });
                let parts = (0..partitions)
                    .zip(renders)
                    .map(|(index, render)| (format!("{name}p{index}"), vec![(DRM, render)]));
                truth.units.extend(if partitions == 1 {
                    vec![(name.clone(), whole)]
                } else {
                    parts.collect()
                });
            }
        }
        if [1, 2].contains(&kind) {
            truth.has_nvidia = true;
            truth.last_capability = truth.last_capability.max(capability_minor(minor + 1, 0) - 1);
        }
    }
    truth.last_drm = 255.max(node.next_drm_minors().1 + 60);
    (node, truth)
}

fn the_kernel_agrees_with_a_plain_predicate(site: &Site) {
    let ranges = [(DRM, 400), (NVIDIA, 255), (CAPABILITIES, 1700), (121, 3), (227, 3)];
    let numbers: Vec<Number> =
        ranges.iter().flat_map(|&(major, last)| (0..=last).map(move |minor| (major, minor))).collect();
    let name = |(major, minor): Number| format!("{major}:{minor}");
    let mut all = nodes::without_gpus();
    numbers.iter().for_each(|&number| all.device(&format!("all/{}", name(number)), number.0, number.1));
    let machine = site.machine(&all);

    for seed in 0..if is_long() { 200 } else { 12 } {
        let random = &mut Rng::with_seed(seed);
        let (node, truth) = random_node(random);
        machine.plug(&node);
        machine.ok("rm -rf /run/gpufence");
        for share in [0.0, 0.2, 0.5, 1.0] {
            let granted: Vec<_> = truth.units.keys().filter(|_| random.f32() < share).collect();
            let units = granted.iter().map(|unit| unit.as_str()).collect::<Vec<_>>().join(",");
            let probe =
                Probe::one(&machine.ok(&format!("gpufence run --units '{units}' open-probe '/dev/all/*'")));
            let judged = numbers
                .iter()
                .filter(|&&number| site.platform.cgroups == Cgroups::V2 || truth.can_exist(number));
            let wrong: Vec<_> = judged
                .filter(|&&number| probe.open.contains(&name(number)) != truth.allows(&granted, number))
                .collect();
            assert!(wrong.is_empty(), "seed {seed}, units {units}: {wrong:?}");
        }
    }
}
