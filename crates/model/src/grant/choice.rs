//! Chooses which units a job gets, for a scheduler that only counts them.

use crate::inventory::UnitRef;

/// Adds `count` units from `free` to `chosen`, and returns whether there were enough. If not, all of `free` has been
/// added. `free` must be in PCI order, and must hold no unit that is in `chosen` already.
///
/// The units come from one GPU if possible, or else from one NUMA node, preferably one that `chosen` uses. Then the one
/// with the fewest units to spare is preferred, so that whole GPUs and NUMA nodes stay free for larger jobs.
pub fn choose<'a>(free: &[UnitRef<'a>], count: usize, chosen: &mut Vec<UnitRef<'a>>) -> bool {
    // Each element holds the free units of one GPU.
    let mut gpus: Vec<_> = free.chunk_by(|first, second| first.gpu.pci == second.gpu.pci).collect();
    let mut missing = count;
    while missing > 0 {
        // The GPU with the lowest rank is used next.
        let rank = |units: &[UnitRef]| {
            let gpu = units[0].gpu;
            let on_same_node = gpus.iter().filter(|other| other[0].gpu.numa_node == gpu.numa_node);
            let free_on_node: usize = on_same_node.map(|other| other.len()).sum();
            let (is_node_too_small, node_gap) = (free_on_node < missing, free_on_node.abs_diff(missing));
            let (is_gpu_too_small, gpu_gap) = (units.len() < missing, units.len().abs_diff(missing));
            let is_new_node = chosen.iter().all(|earlier| earlier.gpu.numa_node != gpu.numa_node);
            let is_new_gpu = chosen.iter().all(|earlier| earlier.gpu.pci != gpu.pci);
            (is_node_too_small, is_new_node, is_gpu_too_small, is_new_gpu, gpu_gap, node_gap)
        };
        let Some(best) = (0..gpus.len()).min_by_key(|&index| rank(gpus[index])) else { return false };
        let taken = gpus.remove(best).iter().take(missing);
        missing -= taken.len();
        chosen.extend(taken);
    }
    true
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::examples;
    use crate::inventory::{Gpu, PciAddress, Unit};

    /// Chooses `count` units and returns the number of each one's GPU. `free` gives the number of free units
    /// on each GPU. The first two GPUs are on NUMA node 0, and the rest on node 1.
    fn gpus_chosen(free: &[usize], count: usize) -> Option<String> {
        let model = examples::mixed_node().gpus.remove(3);
        let gpu = |(number, &units): (usize, &usize)| Gpu {
            pci: PciAddress::new(0, (number as u16) << 8),
            numa_node: Some(u32::from(number >= 2)),
            units: vec![Unit { name: number.to_string(), ..model.units[0].clone() }; units],
            ..model.clone()
        };
        let gpus: Vec<_> = free.iter().enumerate().map(gpu).collect();
        let mut chosen = Vec::new();
        let are_enough = choose(&Vec::from_iter(gpus.iter().flat_map(Gpu::unit_refs)), count, &mut chosen);
        are_enough.then(|| chosen.iter().map(|unit_ref| unit_ref.unit.name.as_str()).collect())
    }

    #[test]
    fn units_are_close_and_whole_gpus_stay_free() {
        for (free, count, expected) in [
            (&[4, 4, 3, 4][..], 1, "2"),
            (&[1, 1, 4, 3], 2, "33"),
            (&[4, 1, 4, 2, 4], 6, "222233"),
            (&[4, 4, 4, 4, 4], 5, "00001"),
            (&[1, 0, 1, 1], 2, "23"),
            (&[1, 1, 1, 1, 1], 1, "0"),
            (&[2, 0, 2, 1], 4, "2200"),
        ] {
            assert_eq!(gpus_chosen(free, count).unwrap(), expected, "{count} of {free:?}");
        }
        assert_eq!(gpus_chosen(&[1, 1], 3), None);
    }
}
