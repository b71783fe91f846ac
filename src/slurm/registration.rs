//! The registration: what slurmd found and reported when it last loaded its configuration.
//!
//! The health check compares the node with it. The next slurmd falls back on it, because Slurm kills or
//! stalls a node's jobs when the count of its GPUs changes.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use engine::Engine;
use engine::discover::GpuChange;
use kernel::stored::Format;
use model::inventory::layout::Layout;
use model::inventory::{Gpu, Inventory, UnitRef};
use serde::{Deserialize, Serialize};

const FORMAT: Format<Registration> = Format::new(1);
/// How long the comparison of the layout may wait for a driver.
const RECHECK_TIMEOUT: Duration = Duration::from_secs(6);

/// The stored outcome of slurmd's last start or reconfiguration.
#[derive(Default, Serialize, Deserialize)]
pub struct Registration {
    /// Why slurmd starts no GPU job until it is restarted.
    pub withdrawn: Option<String>,
    /// The node's layout when slurmd loaded its configuration.
    pub layout: Layout,
    /// Whether slurmd was left in audit mode.
    #[serde(default)]
    pub is_audit: bool,
    /// The node's `Gres=` as slurmd read it, which a dynamic node has in no file.
    #[serde(default)]
    pub gres: Option<String>,
    /// The units that Slurm was told of, if gpufence told it.
    #[serde(default)]
    pub reported: Option<Reported>,
    /// Why the reported units are those of an earlier slurmd, if this slurmd could not report what it found.
    #[serde(default)]
    pub held_over: Option<String>,
}

/// The units that slurmd has reported to the controller.
#[derive(Clone, Serialize, Deserialize)]
pub struct Reported {
    pub inventory: Inventory,
    /// The names of the units, in the order of Slurm's numbers.
    pub order: Vec<String>,
}

impl Reported {
    /// Returns the reported units, in the order of Slurm's numbers. A name that the inventory lacks is skipped.
    pub fn units(&self) -> Vec<UnitRef<'_>> {
        let find = |name: &String| self.inventory.units().find(|found| found.unit.name == *name);
        self.order.iter().filter_map(find).collect()
    }

    /// Whether `now` would offer exactly the reported units under the same types, in any order, if its GPUs were
    /// healthy.
    fn is_offered_by(&self, now: &Inventory) -> bool {
        let mut now = now.clone();
        now.gpus.iter_mut().for_each(Gpu::treat_as_healthy);
        let describe = |UnitRef { gpu, unit }: UnitRef| (gpu.pci, unit.own_file(), unit.type_name.clone());
        let as_set = |units: Vec<UnitRef>| units.into_iter().map(describe).collect::<BTreeSet<_>>();
        as_set(self.units()) == as_set(now.offered())
    }

    /// Returns the name of the first reported unit that its GPU no longer has in `now`, if any. A GPU that is absent,
    /// drained or has a fault is not looked at.
    fn vanished_unit(&self, now: &Inventory) -> Option<String> {
        let is_gone = |reported: &UnitRef| {
            let answering = now
                .gpus
                .iter()
                .find(|gpu| gpu.pci == reported.gpu.pci && gpu.fault.is_none() && gpu.drain.is_none());
            answering
                .is_some_and(|gpu| gpu.units.iter().all(|unit| unit.own_file() != reported.unit.own_file()))
        };
        self.units().into_iter().find(is_gone).map(|gone| gone.unit.name.clone())
    }
}

impl Registration {
    /// Replaces the stored registration. A failure is only logged, since slurmd must start either way.
    pub(super) fn save(&self, engine: &Engine) {
        FORMAT.save(&path(engine), self).unwrap_or_else(|error| log::warn!("{error}"));
    }

    /// Returns the stored registration, or `None` if slurmd has saved none since the boot or it cannot be read.
    pub fn load(engine: &Engine) -> Option<Self> {
        FORMAT.load(&path(engine)).ok()?
    }

    /// Returns how long ago slurmd last loaded its configuration, or `None` if it has saved no registration.
    pub fn age(engine: &Engine) -> Option<Duration> {
        kernel::files::age(&path(engine))
    }

    /// Says why slurmd's stored registration is out of step with the node as it is `now`: slurmd starts no GPU job,
    /// reports earlier units that still differ, saw another layout, or reported a unit that is gone. The layout of a
    /// GPU that is drained or damaged is ignored. Returns `None` if all agrees, and also if no registration can be read.
    pub fn mismatch(engine: &Engine, now: &Inventory) -> Option<String> {
        let Self { withdrawn, layout, reported, held_over, .. } = Self::load(engine)?;
        let reported = reported.as_ref();
        if withdrawn.is_some() {
            return withdrawn;
        }
        if held_over.is_some() && reported.is_some_and(|reported| !reported.is_offered_by(now)) {
            return held_over;
        }
        // A GPU that is lost changes the layout too, but is a finding of its own, which no restart fixes. One that is
        // drained may be in the middle of a repartition.
        let is_out = |gpu: &Gpu| gpu.drain.is_some() || gpu.is_damaged();
        let change = if now.gpus.iter().any(is_out) {
            let mut others = reported.map(Reported::units).unwrap_or_default();
            others.retain(|unit| !now.gpus.iter().any(|gpu| gpu.pci == unit.gpu.pci && is_out(gpu)));
            match engine.kernel().recheck(&layout, &others, engine.time_for(RECHECK_TIMEOUT)) {
                Err(GpuChange::Layout(change)) => Some(change),
                Ok(()) | Err(GpuChange::Lost(_)) => None,
            }
        } else {
            engine.check_layout(&layout).err()
        };
        if let Some(change) = change {
            return Some(format!("{change}; restart slurmd"));
        }
        Some(format!("the node no longer has {}; restart slurmd", reported?.vanished_unit(now)?))
    }
}

/// Returns the path of the stored registration.
fn path(engine: &Engine) -> PathBuf {
    engine.folders().run.join("slurmd.json")
}
