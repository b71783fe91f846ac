//! Chooses units for a scheduler that only counts them.

use std::cmp::Reverse;

use crate::inventory::UnitRef;

/// Adds `count` of `free`, which is in PCI order, to `chosen`: on one GPU if they fit, or else on one
/// NUMA node, and always from the tightest place that fits, so that whole GPUs and nodes stay free.
/// Says whether there were enough.
pub fn choose<'a>(free: &[UnitRef<'a>], count: usize, chosen: &mut Vec<UnitRef<'a>>) -> bool {
    let mut gpus: Vec<_> = free.chunk_by(|first, second| first.gpu.pci == second.gpu.pci).collect();
    let mut missing = count;
    while missing > 0 {
        let on_node_of = |gpu: &[UnitRef]| {
            gpus.iter()
                .filter(|other| other[0].gpu.numa_node == gpu[0].gpu.numa_node)
                .map(|other| other.len())
                .sum::<usize>()
        };
        // Best is what fits with the least to spare, and next what comes nearest to fitting.
        let fit = |size: usize| (size < missing, size.abs_diff(missing));
        let rank = |gpu: &[UnitRef]| {
            let is_near = chosen.iter().any(|held| held.gpu.numa_node == gpu[0].gpu.numa_node);
            let is_same = chosen.iter().any(|held| held.gpu.pci == gpu[0].gpu.pci);
            let (on_gpu, on_node) = (fit(gpu.len()), fit(on_node_of(gpu)));
            (on_node.0, Reverse(is_near), on_gpu.0, Reverse(is_same), on_gpu.1, on_node.1)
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
    use crate::inventory::{Gpu, PciAddress, Unit, examples};

    /// `free` is the number of free units on each GPU. The first two GPUs are on NUMA node 0, and the rest on node 1.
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
        are_enough.then(|| chosen.iter().map(|held| held.unit.name.as_str()).collect())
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
