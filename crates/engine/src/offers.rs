//! Decides which units a scheduler may hand out, and chooses units for a scheduler that only counts them.

use std::collections::BTreeMap;

use kernel::files::ReadError;
use model::grant::{Grant, choose};
use model::inventory::{Gpu, Inventory, Unit, UnitRef};

use crate::ledger::{Entry, SchedulerName};
use crate::{Engine, Objection, Refusal};

/// The ledger as it was read at one moment, seen from one scheduler.
pub struct Offers<'a> {
    engine: &'a Engine,
    scheduler: SchedulerName,
    entries: Result<Vec<Entry>, ReadError>,
}

impl Engine {
    /// Reads the ledger once, without its lock, in order to say of each unit whether `scheduler` may hand it out. A
    /// damaged entry is no error here, but an obstacle to every unit.
    pub fn offers(&self, scheduler: SchedulerName) -> Offers<'_> {
        Offers { engine: self, scheduler, entries: self.ledger().entries().whole() }
    }

    /// Returns the entries that [hold their units](Self::is_holding), which leaves out a job that is only starting. It takes no
    /// lock, and fails if any entry is damaged.
    pub fn live_entries(&self) -> Result<Vec<Entry>, ReadError> {
        let mut entries = self.ledger().entries().whole()?;
        entries.retain(|entry| self.is_holding(entry));
        Ok(entries)
    }
}

impl Offers<'_> {
    /// Says why no unit of `gpu` may be handed out: it is not offered, or the ledger is damaged and so may hide a job.
    /// Jobs that hold its units are not looked at.
    pub fn obstacle_to_gpu(&self, gpu: &Gpu) -> Option<String> {
        gpu.why_not_offered()
            .map(str::to_owned)
            .or_else(|| self.entries.as_ref().err().map(ToString::to_string))
    }

    /// Says why `unit` may not be handed out: an obstacle to its GPU, or a live job whose hold the scheduler does not
    /// count. So `None` does not mean that it is idle. The scheduler subtracts the holds that it counts on its own.
    pub fn obstacle_to(&self, unit: UnitRef) -> Option<String> {
        let entries = self.entries.as_deref().unwrap_or_default();
        self.obstacle_to_gpu(unit.gpu)
            .or_else(|| entries.iter().find_map(|entry| self.uncounted_hold(entry, unit)))
    }

    /// Whether the count that is reported to the scheduler includes `unit`. It does if the unit has no obstacle.
    ///
    /// It also does if the unit's GPU is drained while one of the scheduler's jobs still holds the unit. The scheduler
    /// subtracts that job from the count, and would otherwise hand out one unit too few of the other GPUs.
    pub fn is_in_total(&self, unit: UnitRef) -> bool {
        let is_counted_holder = |entry: &Entry| {
            entry.overlap(unit).is_some()
                && self.engine.is_holding(entry)
                && self.uncounted_hold(entry, unit).is_none()
        };
        let is_only_drained =
            unit.gpu.drain.is_some() && unit.gpu.why_not_offered() == unit.gpu.drain.as_deref();
        self.obstacle_to(unit).is_none()
            || (is_only_drained && self.entries.iter().flatten().any(is_counted_holder))
    }

    /// Describes the hold that a live job has on `unit`, if the scheduler does not count that hold. That is so if the
    /// hold is from before a repartition, is an unfenced job's or another scheduler's, or was taken back.
    fn uncounted_hold(&self, entry: &Entry, unit: UnitRef) -> Option<String> {
        let (held, job) = (entry.overlap(unit)?, &entry.job);
        let reason = if !held.is_same_as(unit) {
            format!("{job} still holds this part of the GPU, from before it was repartitioned")
        } else if entry.is_unfenced && job.scheduler == self.scheduler {
            format!("{job} started without a fence, and may use it")
        } else if job.scheduler != self.scheduler || entry.taken_back.contains(&unit.unit.name) {
            format!("the processes of {job} still hold it")
        } else {
            return None;
        };
        self.engine.is_holding(entry).then_some(reason)
    }
}

/// Returns the offered units that none of `holders` has, in PCI order.
pub fn free_units<'a>(node: &'a Inventory, holders: &[Entry]) -> Vec<UnitRef<'a>> {
    let is_free = |unit: &UnitRef| {
        unit.gpu.is_offered() && holders.iter().all(|holder| holder.overlap(*unit).is_none())
    };
    node.units().filter(is_free).collect()
}

/// Chooses offered units that none of `holders` has, close together, for a job that wants a count of each resource.
/// `resource_of` gives the name under which the scheduler counts a unit. It fails if any resource has too few. Each of
/// `holders` counts whether or not it is live, and nothing is reserved.
pub fn choose_free_units<'a>(
    node: &'a Inventory,
    holders: &[Entry],
    wanted: &BTreeMap<String, usize>,
    resource_of: impl Fn(&Unit) -> String,
) -> Result<Grant<'a>, Refusal> {
    let (all_free, mut chosen) = (free_units(node, holders), Vec::new());
    for (resource, &count) in wanted {
        let free: Vec<_> =
            all_free.iter().copied().filter(|free| resource_of(free.unit) == *resource).collect();
        if !choose(&free, count, &mut chosen) {
            return Err(Objection::TooFewFree {
                resource: resource.clone(),
                wanted: count,
                free: free.len(),
            }
            .into());
        }
    }
    Ok(Grant::new(node, chosen))
}
