//! What slurmd made of the node when it last loaded its configuration.
//!
//! The health check compares the node with it. The next slurmd falls back on it, because Slurm kills or
//! stalls a node's jobs when the count of its GPUs changes.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::inventory::layout::Layout;
use crate::inventory::{Gpu, Inventory, UnitRef};
use crate::os::stored;

const REGISTRATION: &str = "/run/gpufence/slurmd.json";
const FORMAT: u32 = 1;

#[derive(Default, Serialize, Deserialize)]
pub struct Registration {
    /// Why it starts no GPU job, until it is restarted.
    pub withdrawn: Option<String>,
    pub layout: Layout,
    #[serde(default)]
    pub is_audit: bool,
    /// Its `Gres=`, which a dynamic node has in no file.
    #[serde(default)]
    pub gres: Option<String>,
    /// The units that Slurm was told of, if gpufence told it.
    #[serde(default)]
    pub reported: Option<Reported>,
    /// Why those are the units of an earlier slurmd, and not the ones that this one found.
    #[serde(default)]
    pub held_over: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Reported {
    pub inventory: Inventory,
    /// The names of the units, in the order of Slurm's numbers.
    pub order: Vec<String>,
}

impl Reported {
    pub fn units(&self) -> Vec<UnitRef<'_>> {
        let find = |name: &String| self.inventory.units().find(|held| held.unit.name == *name);
        self.order.iter().filter_map(find).collect()
    }

    /// Whether `now` would offer the same units under the same types, if its GPUs were healthy.
    fn is_offered_by(&self, now: &Inventory) -> bool {
        let mut now = now.clone();
        now.gpus.iter_mut().for_each(Gpu::overlook_trouble);
        let describe = |units: Vec<UnitRef>| -> BTreeSet<_> {
            units
                .iter()
                .map(|held| (held.gpu.pci, held.unit.own_file(), held.unit.type_name.clone()))
                .collect()
        };
        describe(self.units()) == describe(now.offered())
    }

    /// Returns a unit that its GPU no longer has, although that GPU answers.
    fn vanished_unit(&self, now: &Inventory) -> Option<String> {
        let is_gone = |held: &UnitRef| {
            let answering = now.gpus.iter().find(|gpu| gpu.pci == held.gpu.pci && gpu.fault.is_none());
            answering.is_some_and(|gpu| gpu.units.iter().all(|unit| unit.own_file() != held.unit.own_file()))
        };
        self.units().into_iter().find(is_gone).map(|held| held.unit.name.clone())
    }
}

impl Registration {
    pub fn save(&self) {
        stored::save(REGISTRATION.as_ref(), FORMAT, self).unwrap_or_else(|error| log::warn!("{error}"));
    }

    pub fn load() -> Option<Self> {
        stored::load(REGISTRATION.as_ref(), FORMAT).ok()?
    }

    /// Why the running slurmd is out of step with the node, which is `now` as it has just been discovered.
    pub fn trouble(now: &Inventory) -> Option<String> {
        let Self { withdrawn, layout, reported, held_over, .. } = Self::load()?;
        let reported = reported.as_ref();
        let still_differs =
            || held_over.filter(|_| reported.is_some_and(|reported| !reported.is_offered_by(now)));
        // A GPU that is lost changes the layout too, but is a finding of its own, which no restart mends.
        let changed = || layout.check_live().err().filter(|_| !now.gpus.iter().any(Gpu::is_damaged));
        withdrawn.or_else(still_differs).or_else(|| Some(format!("{}; restart slurmd", changed()?))).or_else(
            || Some(format!("the node no longer has {}; restart slurmd", reported?.vanished_unit(now)?)),
        )
    }
}
