//! The order of a node's records.
//!
//! The controller knows a GPU only by its place in that order. Were it to change under a running job,
//! the next job would get the same GPU.

use std::collections::BTreeMap;

use crate::inventory::{DeviceNumber, Inventory, Unit, UnitRef};
use crate::ledger::{self, Scheduler};

/// For each file that Slurm knows, the index of its record.
#[derive(Default)]
pub struct Numbering(pub BTreeMap<DeviceNumber, usize>);

/// A unit that a running step holds, and the index that it must therefore keep.
pub struct Pin {
    pub unit: Unit,
    pub index: usize,
    pub job: String,
}

impl Numbering {
    /// Numbers `units` in their order.
    pub fn of(units: &[UnitRef]) -> Self {
        Self(
            units
                .iter()
                .zip(0..)
                .filter_map(|(held, index)| Some((held.unit.own_file()?.number(), index)))
                .collect(),
        )
    }

    pub fn index_of(&self, unit: &Unit) -> Option<usize> {
        unit.unshared_files().find_map(|file| self.0.get(&file.number()).copied())
    }

    pub fn broken_pin<'a>(&self, pins: &'a [Pin]) -> Option<&'a Pin> {
        pins.iter().find(|pin| self.index_of(&pin.unit) != Some(pin.index))
    }
}

/// Returns the units that running steps hold.
pub fn pins(inventory: &Inventory) -> Vec<Pin> {
    let entries = ledger::entries().flatten();
    let running: Vec<_> =
        entries.filter(|entry| entry.job.scheduler == Scheduler::Slurm && entry.is_live()).collect();
    let offered = inventory.offered();
    let pins = running.iter().flat_map(|entry| {
        entry.units().enumerate().filter_map(|(position, held)| {
            // An entry without indices dates from when the order was always ours.
            let in_our_order = || offered.iter().position(|unit| unit.is_same_as(held));
            let index = entry.slurm_indices.get(position).copied().or_else(in_our_order)?;
            Some(Pin { unit: held.unit.clone(), index, job: entry.job.id.clone() })
        })
    });
    pins.collect()
}

/// Keeps the pins, and otherwise follows `preferred`, such as the order that the site's gres.conf gives.
pub fn arrange<'a>(
    mut units: Vec<UnitRef<'a>>,
    pins: &[Pin],
    preferred: &Numbering,
) -> Result<Vec<UnitRef<'a>>, String> {
    let mut places: Vec<Option<UnitRef>> = vec![None; units.len()];
    for pin in pins {
        let is_pinned = |held: &UnitRef| held.unit.own_file() == pin.unit.own_file();
        // Several steps can hold one unit.
        if places.get(pin.index).is_some_and(|place| place.as_ref().is_some_and(is_pinned)) {
            continue;
        }
        let (Some(found), Some(place @ None)) = (units.iter().position(is_pinned), places.get_mut(pin.index))
        else {
            return Err(format!(
                "job {} holds {} as GPU {}, a number that it cannot keep; restart slurmd when the job has ended",
                pin.job, pin.unit.name, pin.index
            ));
        };
        *place = Some(units.remove(found));
    }
    units.sort_by_key(|held| preferred.index_of(held.unit).unwrap_or(usize::MAX));
    let mut others = units.into_iter();
    Ok(places.into_iter().filter_map(|pinned| pinned.or_else(|| others.next())).collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::inventory::examples::mixed_node;

    fn arranged(pinned: &[(&str, usize)], stock: &[&str]) -> Result<String, String> {
        let node = mixed_node();
        let unit = |name| node.units().find(|held| held.unit.name == name).unwrap().unit;
        let pins: Vec<_> = pinned
            .iter()
            .map(|&(name, index)| Pin { unit: unit(name).clone(), index, job: "7".into() })
            .collect();
        let stock =
            stock.iter().zip(0..).map(|(&name, index)| (unit(name).own_file().unwrap().number(), index));
        let units = arrange(node.offered(), &pins, &Numbering(stock.collect()))?;
        Ok(units.iter().map(|held| held.unit.name.as_str()).collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn running_jobs_come_before_the_sites_order_and_that_before_ours() {
        assert_eq!(arranged(&[], &[]).unwrap(), "gpu0 gpu1 gpu2m0 gpu2m1 gpu3p0 gpu3p1");
        assert_eq!(arranged(&[], &["gpu3p1", "gpu1"]).unwrap(), "gpu3p1 gpu1 gpu0 gpu2m0 gpu2m1 gpu3p0");
        let two_steps = [("gpu2m1", 0), ("gpu2m1", 0)];
        assert_eq!(arranged(&two_steps, &["gpu1"]).unwrap(), "gpu2m1 gpu1 gpu0 gpu2m0 gpu3p0 gpu3p1");
        assert!(arranged(&[("gpu0", 6)], &[]).unwrap_err().starts_with("job 7 holds gpu0 as GPU 6"));
    }
}
