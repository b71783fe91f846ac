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
    /// Reads the ledger, in order to say of each unit whether `scheduler` may hand it out.
    pub fn offers(&self, scheduler: SchedulerName) -> Offers<'_> {
        Offers { engine: self, scheduler, entries: self.ledger().entries().whole() }
    }

    /// Returns the entries of the jobs that may still have a process. It fails if any entry is damaged.
    pub fn live_entries(&self) -> Result<Vec<Entry>, ReadError> {
        let mut entries = self.ledger().entries().whole()?;
        entries.retain(|entry| self.is_live(entry));
        Ok(entries)
    }
}

impl Offers<'_> {
    /// Says why no unit of `gpu` may be handed out, if that is so. A damaged ledger stops all, since it may hide a job.
    pub fn obstacle_to_gpu(&self, gpu: &Gpu) -> Option<String> {
        gpu.why_not_offered()
            .map(str::to_owned)
            .or_else(|| self.entries.as_ref().err().map(ToString::to_string))
    }

    /// Says why `unit` may not be handed out, if that is so. A job that the scheduler itself counts on the unit is no
    /// obstacle, since the scheduler subtracts that on its own.
    pub fn obstacle_to(&self, unit: UnitRef) -> Option<String> {
        let entries = self.entries.as_deref().unwrap_or_default();
        self.obstacle_to_gpu(unit.gpu)
            .or_else(|| entries.iter().find_map(|entry| self.uncounted_hold(entry, unit)))
    }

    /// Describes the hold that a live job has on `unit`, if the scheduler does not count that hold.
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
        self.engine.is_live(entry).then_some(reason)
    }
}

/// Chooses offered units that none of `holders` has, close together, for a job that wants a count of each resource.
/// `resource_of` gives the name under which the scheduler counts a unit.
pub fn choose_free_units<'a>(
    node: &'a Inventory,
    holders: &[Entry],
    wanted: &BTreeMap<String, usize>,
    resource_of: impl Fn(&Unit) -> String,
) -> Result<Grant<'a>, Refusal> {
    let mut chosen = Vec::new();
    for (resource, &count) in wanted {
        let is_free = |unit: &UnitRef| {
            unit.gpu.is_offered()
                && holders.iter().all(|holder| holder.overlap(*unit).is_none())
                && resource_of(unit.unit) == *resource
        };
        let free: Vec<_> = node.units().filter(is_free).collect();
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
