//! Works out which GPUs belong to each vnode on which the site itself had put GPUs before it installed gpufence.
//!
//! Such a vnode pairs GPUs with CPUs and memory, but PBS only counts them. It goes on offering its own GPUs as a pool,
//! from which the engine chooses a job's units.

use std::collections::{BTreeMap, BTreeSet};

use model::inventory::{Gpu, Inventory, UnitRef};
use serde::{Deserialize, Serialize};

/// One of the host's vnodes that gpufence did not make.
pub struct SiteVnode {
    pub name: String,
    /// How many GPUs the site had given it.
    pub count: usize,
    /// The values of its resources, one of which may name its GPU.
    pub values: Vec<String>,
}

/// Which GPUs belong to which of the site's vnodes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Pairing {
    /// The site's count for each of its vnodes, from which this pairing was made.
    pub counts: BTreeMap<String, usize>,
    /// The vnode of each GPU by its PCI address, or of each unit by [`key_of_unit`]. A name would not do, since
    /// names shift when a GPU is missing at boot.
    owners: BTreeMap<String, String>,
}

/// A GPU or a unit that is to be given to a vnode.
struct Item<'a> {
    key: String,
    gpu: &'a Gpu,
    /// What a vnode's label may call it.
    names: Vec<String>,
}

impl Pairing {
    /// Gives each GPU of `node` to one of `vnodes`. One that a vnode's label names, as in `gpu_id=gpu5`, goes to that
    /// vnode, and the others are dealt out in the order of sockets and of the numbers in the vnodes' names.
    ///
    /// If only one vnode has a count, it gets all GPUs. Otherwise the counts must add up to the number of GPUs, or to
    /// that of units, which are then dealt out singly. If they do not, nothing is paired.
    pub fn new(mut vnodes: Vec<SiteVnode>, node: &Inventory) -> Self {
        let counts = vnodes.iter().map(|vnode| (vnode.name.clone(), vnode.count)).collect();
        vnodes.retain(|vnode| vnode.count > 0);
        vnodes.sort_by_key(|vnode| (vnode.name.len(), vnode.name.clone()));
        if let [only] = &mut vnodes[..] {
            only.count = node.gpus.len();
        }
        let total = vnodes.iter().fold(0, |sum: usize, vnode| sum.saturating_add(vnode.count));
        let mut items = items_numbering(total, node);
        items.sort_by_key(|item| item.gpu.numa_node);

        let mut owners = BTreeMap::new();
        for must_be_named in [true, false] {
            for vnode in &mut vnodes {
                let is_named = |item: &Item| {
                    item.names
                        .iter()
                        .any(|name| vnode.values.iter().any(|value| value.eq_ignore_ascii_case(name)))
                };
                for item in items.iter().filter(|item| !must_be_named || is_named(item)) {
                    if vnode.count > 0 && !owners.contains_key(&item.key) {
                        owners.insert(item.key.clone(), vnode.name.clone());
                        vnode.count -= 1;
                    }
                }
            }
        }
        Self { counts, owners }
    }

    /// Whether the site had put GPUs on its vnodes, but they could not be matched with the host's.
    pub fn has_failed(&self) -> bool {
        self.owners.is_empty() && self.counts.values().any(|&count| count > 0)
    }

    /// Returns the site's vnodes that have GPUs.
    pub fn vnodes(&self) -> BTreeSet<&str> {
        self.owners.values().map(String::as_str).collect()
    }

    /// Returns the site's vnode to which `unit` belongs, if it has one.
    pub fn vnode_of(&self, unit: UnitRef) -> Option<&str> {
        self.vnode_of_gpu(unit.gpu).or_else(|| self.owners.get(&key_of_unit(unit)).map(String::as_str))
    }

    /// Returns the site's vnode to which all of `gpu` belongs, if it has one.
    pub fn vnode_of_gpu(&self, gpu: &Gpu) -> Option<&str> {
        self.owners.get(&gpu.pci.to_string()).map(String::as_str)
    }

    /// Whether the site's vnodes can offer all units of `node` as pools. Each offered unit must have a vnode, and those
    /// of one vnode must be of one type, since PBS keeps only one count for a vnode.
    pub fn can_pool(&self, node: &Inventory) -> bool {
        let mut types = BTreeMap::new();
        let mut fits = |unit: UnitRef<'_>| {
            let type_name = &unit.unit.type_name;
            self.vnode_of(unit)
                .is_some_and(|vnode| types.entry(vnode).or_insert(type_name.clone()) == type_name)
        };
        !self.owners.is_empty() && node.offered().into_iter().all(&mut fits)
    }
}

/// Returns the node's GPUs if there are `total` of them, or else its units if there are that many, or else nothing.
fn items_numbering(total: usize, node: &Inventory) -> Vec<Item<'_>> {
    if total == node.gpus.len() {
        let names =
            |gpu: &Gpu| [gpu.name.clone(), gpu.pci.to_string()].into_iter().chain(gpu.uuid.clone()).collect();
        node.gpus.iter().map(|gpu| Item { key: gpu.pci.to_string(), gpu, names: names(gpu) }).collect()
    } else if total == node.units().count() {
        let names = |unit: UnitRef| vec![unit.unit.name.clone(), unit.gpu.name.clone()];
        node.units().map(|unit| Item { key: key_of_unit(unit), gpu: unit.gpu, names: names(unit) }).collect()
    } else {
        Vec::new()
    }
}

/// Returns the PCI address of a unit's GPU, followed by what the unit's name adds to the GPU's, as in `0000:05:00.0/p1`.
fn key_of_unit(UnitRef { gpu, unit }: UnitRef) -> String {
    format!("{}/{}", gpu.pci, unit.name.trim_start_matches(&gpu.name))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pbs::examples;

    fn vnodes(counts: &[usize], label: impl Fn(usize) -> String) -> Vec<SiteVnode> {
        let vnode =
            |(number, &count)| SiteVnode { name: format!("h[{number}]"), count, values: vec![label(number)] };
        counts.iter().enumerate().map(vnode).collect()
    }

    fn owners(vnodes: Vec<SiteVnode>, node: &Inventory) -> String {
        let pairing = Pairing::new(vnodes, node);
        let owner = |unit| pairing.vnode_of(unit).unwrap_or("-").trim_matches(['h', '[', ']']);
        node.units().map(owner).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn gpus_follow_their_labels_and_then_the_order_of_vnodes() {
        let (node, unlabelled) = (examples::node(4, 1), |_| String::new());
        assert_eq!(owners(vnodes(&[1, 1, 1, 1], |number| format!("GPU{}", 3 - number)), &node), "3 2 1 0");
        assert_eq!(
            owners(vnodes(&[1, 1, 1, 1], |number| format!("gpu{}", 9 - 3 * number)), &node),
            "3 0 1 2"
        );
        assert_eq!(owners(vnodes(&[2, 0, 2], unlabelled), &node), "0 0 2 2");
        assert_eq!(owners(vnodes(&[0, 3], unlabelled), &node), "1 1 1 1");
        assert_eq!(owners(vnodes(&[1; 12], unlabelled), &examples::node(12, 1)), "0 1 2 3 4 5 6 7 8 9 10 11");
    }

    #[test]
    fn counts_may_mean_gpus_or_units_but_must_add_up() {
        let (node, unlabelled) = (examples::node(2, 2), |_| String::new());
        assert_eq!(owners(vnodes(&[1, 1], unlabelled), &node), "0 0 1 1");
        assert_eq!(owners(vnodes(&[1, 1, 2], unlabelled), &node), "0 1 2 2");
        assert!(Pairing::new(vnodes(&[1, 2], unlabelled), &node).has_failed());
        assert!(!Pairing::new(vnodes(&[0, 0], unlabelled), &node).has_failed());
    }

    #[test]
    fn a_vnode_with_two_types_cannot_be_a_pool() {
        let mut node = examples::node(2, 1);
        node.gpus[1].units[0].type_name = "other".to_owned();
        let can_pool =
            |counts: &[usize]| Pairing::new(vnodes(counts, |_| String::new()), &node).can_pool(&node);
        assert_eq!([can_pool(&[1, 1]), can_pool(&[2]), can_pool(&[0])], [true, false, false]);
    }
}
