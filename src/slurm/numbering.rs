//! Decides the order of a node's GPU records, which gives each unit its number in Slurm.
//!
//! The controller knows a GPU only by its place in that order. Were it to change under a running job,
//! the next job would get the same GPU.

use std::collections::BTreeMap;

use engine::Engine;
use engine::ledger::Entry;
use model::inventory::{DeviceNumber, Inventory, Unit, UnitRef};

use super::SCHEDULER;

/// Slurm's numbers of the units: for each device that Slurm knows, the index of its record.
#[derive(Default)]
pub struct Numbering(pub BTreeMap<DeviceNumber, usize>);

/// A unit that a running step holds, and the index that it must therefore keep.
#[derive(Clone, Debug)]
pub struct Pin {
    pub unit: Unit,
    pub index: usize,
    pub job: String,
}

/// A unit that a running step holds, and that cannot keep its index.
#[derive(Debug, thiserror::Error)]
#[error(
    "job {} holds {} as GPU {}, and Slurm's new list of GPUs cannot keep that number; restart slurmd when the job has ended",
    .0.job, .0.unit.name, .0.index
)]
pub struct BrokenPin(Box<Pin>);

impl Numbering {
    /// Numbers `units` in their order, from 0. A unit without a file of its own is left out, but uses up its number.
    pub fn of(units: &[UnitRef]) -> Self {
        Self(
            units
                .iter()
                .zip(0..)
                .filter_map(|(held, index)| Some((held.unit.own_file()?.number(), index)))
                .collect(),
        )
    }

    /// Returns Slurm's number of `unit`, or `None` if Slurm knows none of the unit's own files.
    pub fn index_of(&self, unit: &Unit) -> Option<usize> {
        unit.unshared_files().find_map(|file| self.0.get(&file.number()).copied())
    }

    /// Returns the first of `pins` whose unit has another number here, or none at all.
    pub fn broken_pin<'a>(&self, pins: &'a [Pin]) -> Option<&'a Pin> {
        pins.iter().find(|pin| self.index_of(&pin.unit) != Some(pin.index))
    }
}

/// Returns a pin for each unit of each Slurm step among `entries` that may still have a process, even if `inventory`
/// lacks the unit. Its index is the recorded one, or else its place among the offered units. A unit with neither is
/// left out, and one that several steps hold is pinned once for each.
pub fn pins(engine: &Engine, entries: &[Entry], inventory: &Inventory) -> Vec<Pin> {
    let running = entries.iter().filter(|entry| entry.job.scheduler == SCHEDULER && engine.is_live(entry));
    let offered = inventory.offered();
    let pins = running.flat_map(|entry| {
        let offered = &offered;
        entry.units().enumerate().filter_map(move |(position, held)| {
            // An entry may have no numbers. Its units then have the numbers of gpufence's own order.
            let in_our_order = || offered.iter().position(|unit| unit.is_same_as(held));
            let index = entry.unit_numbers.get(position).copied().or_else(in_our_order)?;
            Some(Pin { unit: held.unit.clone(), index, job: entry.job.id.clone() })
        })
    });
    pins.collect()
}

/// Orders `units` so that each pinned one keeps its index. The others follow `preferred`, such as the order of the
/// site's gres.conf, and those that it lacks come last. It fails if a pinned unit is not among `units`, its index is
/// out of range, or two pins contradict each other.
pub fn arrange<'a>(
    mut units: Vec<UnitRef<'a>>,
    pins: &[Pin],
    preferred: &Numbering,
) -> Result<Vec<UnitRef<'a>>, BrokenPin> {
    let mut places: Vec<Option<UnitRef>> = vec![None; units.len()];
    for pin in pins {
        let is_pinned = |held: &UnitRef| held.unit.own_file() == pin.unit.own_file();
        // Several steps can hold one unit.
        if places.get(pin.index).is_some_and(|place| place.as_ref().is_some_and(is_pinned)) {
            continue;
        }
        let (Some(found), Some(place @ None)) = (units.iter().position(is_pinned), places.get_mut(pin.index))
        else {
            return Err(BrokenPin(Box::new(pin.clone())));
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
    use model::examples::mixed_node;

    fn arranged(pinned: &[(&str, usize)], stock: &[&str]) -> Result<String, BrokenPin> {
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
        assert!(
            arranged(&[("gpu0", 6)], &[]).unwrap_err().to_string().starts_with("job 7 holds gpu0 as GPU 6")
        );
    }
}
