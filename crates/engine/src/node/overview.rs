//! The node as it is shown to a person. It is quicker to get than an inventory, and no fence can be made from it.

use std::collections::BTreeMap;
use std::time::Duration;

use kernel::fence::proof::try_unit_here;
use model::grant::UNITS_VARIABLE;
use model::inventory::{Gpu, Inventory};

use super::{Node, is_any_unit_closed, is_inside_a_fence};
use crate::discover;

/// GPUs and their problems, for display. The inventory inside stays private, because it lacks the device majors
/// that a fence must close.
pub struct Overview {
    inventory: Inventory,
    pub scope: Scope,
}

/// How much of a node an overview shows.
#[derive(Clone, Copy, PartialEq)]
pub enum Scope {
    WholeNode,
    /// Only the units that the calling job can open.
    OwnJob,
}

impl Node<'_> {
    /// Returns what to show of this machine, which is read now but not saved. Inside a fence it is only the units that
    /// this process can open, taken from the snapshot if there is one, since the drivers would describe them wrongly
    /// there. A login that is in no job and opens no GPU is shown all of the snapshot.
    pub fn overview(&self) -> Overview {
        let (found, is_inside_a_job) = match self.readable_snapshot() {
            Some(mut saved) if is_any_unit_closed(&saved) => {
                // The snapshot's readings are old.
                saved.gpus.iter_mut().for_each(|gpu| gpu.temperature_c = None);
                (saved, std::env::var_os(UNITS_VARIABLE).is_some() || self.engine.own_job().is_some())
            }
            saved => {
                let found = self.read_hardware(discover::for_display, saved.as_ref());
                let is_inside_a_job = !found.all_faults().is_empty() && is_inside_a_fence();
                (found, is_inside_a_job)
            }
        };
        let inventory = self.configured(found);
        if is_inside_a_job { Overview::of_own_units(inventory) } else { Overview::of(inventory) }
    }

    /// Does what [`Self::overview`] does, but shows the snapshot if that is younger than `max_age` and the layout is
    /// unchanged.
    pub fn overview_unless_recent(&self, max_age: Duration) -> Overview {
        let is_recent = self.engine.age_of_snapshot().is_some_and(|age| age < max_age);
        match is_recent.then(|| self.readable_snapshot()).flatten() {
            Some(saved) if !is_any_unit_closed(&saved) && self.has_same_layout(&saved) => {
                Overview::of(self.configured(saved))
            }
            _ => self.overview(),
        }
    }
}

impl Overview {
    /// Shows all of `inventory`.
    pub fn of(inventory: Inventory) -> Self {
        Self { inventory, scope: Scope::WholeNode }
    }

    /// Shows the units of `inventory` that this process can open. Other GPUs, all temperatures, and the node's own
    /// faults and warnings are left out.
    fn of_own_units(Inventory { mut gpus, .. }: Inventory) -> Self {
        for gpu in &mut gpus {
            gpu.units.retain(|unit| try_unit_here(unit).is_ok());
            // The snapshot's reading is old.
            gpu.temperature_c = None;
        }
        gpus.retain(|gpu| !gpu.units.is_empty());
        Self { inventory: Inventory { gpus, ..Inventory::default() }, scope: Scope::OwnJob }
    }

    /// Returns the GPUs, in PCI order.
    pub fn gpus(&self) -> &[Gpu] {
        &self.inventory.gpus
    }

    /// Counts the offered units of each type.
    pub fn counts(&self) -> BTreeMap<&str, u64> {
        self.inventory.counts()
    }

    /// Returns all faults, and then the warnings.
    pub fn problems(&self) -> Vec<String> {
        self.inventory.problems()
    }

    /// Whether the node or a GPU that is meant for jobs has a fault.
    pub fn has_faults(&self) -> bool {
        !self.inventory.all_faults().is_empty()
    }
}
