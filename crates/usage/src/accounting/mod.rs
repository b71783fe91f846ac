//! Adds up samples into a record for each job. Nothing here touches the machine.

mod holding;
#[cfg(test)]
mod tests;
mod track;

use std::collections::{BTreeMap, BTreeSet};

use engine::ledger::Job;
use engine::usage::{JobRecord, UnitRecord};
use model::inventory::{Gpu, Inventory, PciAddress, UnitRef};

use crate::Moment;
use crate::holders::Holder;
use crate::sampling::GpuFigures;
pub use holding::IDLE_PERCENT;
use holding::{Holding, Sample};

/// How long after its last step a job's id is taken to be that job's still, and not a later job's.
const MAX_PAUSE_SECONDS: f64 = 86_400.0;

/// The records of the jobs that hold units now.
pub struct Accounts {
    interval_seconds: u64,
    open: Vec<Account>,
}

/// A record that is being added to.
struct Account {
    record: JobRecord,
    /// The job's holdings, each with the unit as it was granted.
    holdings: Vec<(GrantedUnit, Holding)>,
    /// Whether an earlier monitor has left it, and it has not been compared with the ledger yet.
    is_inherited: bool,
}

/// A GPU with only the one unit that a holding is about.
struct GrantedUnit(Gpu);

impl GrantedUnit {
    /// Copies `unit` and its GPU.
    fn of(unit: UnitRef) -> Self {
        Self(Gpu { units: vec![unit.unit.clone()], ..unit.gpu.clone() })
    }

    /// Returns the unit with its GPU.
    fn get(&self) -> UnitRef<'_> {
        UnitRef { gpu: &self.0, unit: &self.0.units[0] }
    }
}

impl Accounts {
    /// Begins with the records of the jobs that were running when an earlier monitor stopped.
    pub fn new(interval_seconds: u64, inherited: Vec<JobRecord>) -> Self {
        let open =
            inherited.into_iter().map(|record| Account { record, holdings: Vec::new(), is_inherited: true });
        Self { interval_seconds, open: open.collect() }
    }

    /// Returns the records of the jobs that hold units.
    pub fn records(&self) -> impl Iterator<Item = &JobRecord> {
        self.open.iter().map(|account| &account.record)
    }

    /// Begins and ends holdings so that they match `holders`, and returns the GPUs on which that has changed anything. Those
    /// should be sampled soon. `earlier_record` finds the saved record of a job, which a later step of it continues.
    pub fn follow<'a>(
        &mut self,
        holders: impl Iterator<Item = &'a Holder>,
        now: Moment,
        earlier_record: impl Fn(&Job) -> Option<JobRecord>,
    ) -> BTreeSet<PciAddress> {
        let mut holders: Vec<_> = holders.filter(|holder| !holder.entry.gpus.is_empty()).collect();
        holders.sort_by(|first, second| first.since.total_cmp(&second.since));
        let (mut changed, mut still_held) = (BTreeSet::new(), BTreeSet::new());
        for holder in holders {
            let place = self.place_for(holder, now, &earlier_record);
            let account = &mut self.open[place];
            // An owner who is known only from the job's processes does not replace the user found earlier.
            let known = holder.entry.owner.or(account.record.owner.filter(|&owner| owner != 0));
            account.record.owner = known.or(holder.owner).or(account.record.owner);
            for unit in holder.entry.units() {
                let is_on_it = |(held, holding): &(GrantedUnit, Holding)| {
                    holding.released.is_none() && held.get() == unit
                };
                let index = account.holdings.iter().position(is_on_it).unwrap_or_else(|| {
                    changed.insert(unit.gpu.pci);
                    account.begin_holding(unit, holder.since, now)
                });
                still_held.insert((place, index));
            }
        }
        for (place, account) in self.open.iter_mut().enumerate() {
            account.record.is_end_unknown |=
                std::mem::take(&mut account.is_inherited) && account.holdings.is_empty();
            for (index, (_, holding)) in account.holdings.iter_mut().enumerate() {
                if holding.released.is_none() && !still_held.contains(&(place, index)) {
                    holding.released = Some(now.since_boot);
                    changed.insert(holding.pci);
                }
            }
        }
        changed
    }

    /// Adds a round of samples, which began at `now`, to the holdings on the GPUs that `is_sampled` picks. `figures` may lack
    /// some of those. Returns the records that have changed, including those of the jobs that have ended.
    pub fn add(
        &mut self,
        node: &Inventory,
        figures: &[GpuFigures],
        round: Round,
        is_sampled: impl Fn(PciAddress) -> bool,
    ) -> Vec<JobRecord> {
        // A holding that has only just begun had no part in the time that these samples cover.
        let mut jobs_on = BTreeMap::<String, usize>::new();
        for (held, _) in self
            .open
            .iter()
            .flat_map(|account| &account.holdings)
            .filter(|(_, holding)| holding.has_been_sampled)
        {
            *jobs_on.entry(held.get().unit.name.clone()).or_default() += 1;
        }
        let mut changed = Vec::new();
        for Account { record, holdings, .. } in &mut self.open {
            if !holdings.is_empty() && !holdings.iter().any(|(_, holding)| is_sampled(holding.pci)) {
                continue;
            }
            for (held, holding) in holdings.iter_mut().filter(|(_, holding)| is_sampled(holding.pci)) {
                let (held, gpu) = (held.get(), figures.iter().find(|gpu| gpu.pci == holding.pci));
                // After a repartition, the unit's name may stand for other silicon than the job has.
                let is_unchanged = node.units().any(|unit| unit.is_same_as(held));
                let sample = Sample {
                    figures: gpu
                        .filter(|_| is_unchanged)
                        .and_then(|gpu| Some((gpu, gpu.unit(&held.unit.name)?))),
                    time: gpu.map_or(round.began.since_boot, |gpu| gpu.to),
                    is_regular: round.is_regular,
                    interval_seconds: self.interval_seconds as f64,
                    jobs: jobs_on.get(&held.unit.name).copied().unwrap_or(1),
                };
                holding.add(&sample, &mut record.units[holding.index]);
            }
            if !holdings.is_empty() {
                (record.updated, record.interval_seconds) = (round.began.unix, self.interval_seconds);
            }
            holdings.retain(|(_, holding)| holding.released.is_none() || !is_sampled(holding.pci));
            record.has_ended = holdings.is_empty();
            changed.push(record.clone());
        }
        self.open.retain(|account| !account.record.has_ended);
        changed
    }

    /// Returns the place of the account that `holder` belongs to, after opening one if there is none.
    fn place_for(
        &mut self,
        holder: &Holder,
        now: Moment,
        earlier_record: impl Fn(&Job) -> Option<JobRecord>,
    ) -> usize {
        let job = &holder.entry.job;
        let is_its_own = |account: &Account| match account.is_inherited && account.holdings.is_empty() {
            true => continues(&account.record, holder, now),
            false => account.record.may_include(job),
        };
        self.open.iter().position(is_its_own).unwrap_or_else(|| {
            let record = match earlier_record(job).filter(|record| continues(record, holder, now)) {
                Some(record) => JobRecord { has_ended: false, ..record },
                None => JobRecord {
                    job: Job { marker: None, ..job.clone() },
                    owner: None,
                    restarts: holder.entry.restarts,
                    began: now.unix_at(holder.since),
                    updated: now.unix_at(holder.since),
                    has_ended: false,
                    is_end_unknown: false,
                    interval_seconds: self.interval_seconds,
                    units: Vec::new(),
                },
            };
            self.open.push(Account { record, holdings: Vec::new(), is_inherited: false });
            self.open.len() - 1
        })
    }
}

/// One round of samples.
#[derive(Clone, Copy)]
pub struct Round {
    pub began: Moment,
    /// Whether it is taken because the interval is up, and not because a job has started or ended.
    pub is_regular: bool,
}

impl Account {
    /// Begins a holding of `unit`, which the job has had `since` then, and returns its place among the holdings. Time that the
    /// record has already is not counted again.
    fn begin_holding(&mut self, unit: UnitRef, since: f64, now: Moment) -> usize {
        let (name, type_name, units) = (&unit.unit.name, &unit.unit.type_name, &mut self.record.units);
        let known = units.iter().position(|known| (&known.name, &known.type_name) == (name, type_name));
        let since = if known.is_some() { since.max(now.since_boot_at(self.record.updated)) } else { since };
        let index = known.unwrap_or_else(|| {
            let (name, type_name, memory_bytes) = (name.clone(), type_name.clone(), unit.unit.memory_bytes);
            units.push(UnitRecord { name, type_name, memory_bytes, ..UnitRecord::default() });
            units.len() - 1
        });
        self.holdings.push((GrantedUnit::of(unit), Holding::new(unit, index, since, now.since_boot)));
        self.holdings.len() - 1
    }
}

/// Whether `holder` is a part of the run that a saved record is about. It is not if it has another owner, comes much
/// later or has been requeued since, or if it is the record's first step all over again.
fn continues(record: &JobRecord, holder: &Holder, now: Moment) -> bool {
    let (job, pause) = (&holder.entry.job, now.unix_at(holder.since) - record.updated);
    let begins_again = job.marker.is_none() && job.run == record.job.run && pause > 0.0;
    let has_other_owner = holder.entry.owner.zip(record.owner).is_some_and(|(new, old)| new != old);
    record.may_include(job)
        && record.restarts == holder.entry.restarts
        && pause < MAX_PAUSE_SECONDS
        && !begins_again
        && !has_other_owner
}
