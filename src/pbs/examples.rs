//! A synthetic node for the unit tests of this adapter.

use model::examples::mixed_node;
use model::inventory::{Gpu, Inventory, PciAddress, Unit};

/// Returns a node with `gpus` GPUs of `units` partitions each. The first half of them are on NUMA node 0.
pub fn node(gpus: usize, units: usize) -> Inventory {
    let model = mixed_node().gpus.remove(3);
    let gpu = |number: usize| Gpu {
        name: format!("gpu{number}"),
        pci: PciAddress::new(0, (number as u16) << 8),
        numa_node: Some(u32::from(2 * number >= gpus)),
        units: (0..units)
            .map(|part| Unit { name: format!("gpu{number}p{part}"), ..model.units[0].clone() })
            .collect(),
        ..model.clone()
    };
    Inventory { gpus: (0..gpus).map(gpu).collect(), ..Inventory::default() }
}
