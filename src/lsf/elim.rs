//! The records of the external load index manager, `elim.gpufence`.

use std::collections::BTreeMap;
use std::time::Duration;

use super::resources::{self, TEMPERATURE, UNHEALTHY};
use crate::inventory::Inventory;
use crate::ledger::{self, Entry, Scheduler};
use crate::node::Node;

/// LSF's `INFINIT_LOAD`, which it shows as `-`.
const UNKNOWN: i64 = i32::MAX as i64;
/// The service renews the snapshot twice in this time.
const SNAPSHOT_LIFE: Duration = Duration::from_secs(75);

/// The names to report: ours among `LSF_RESOURCES`, or with `None` all that this host has.
#[derive(Clone)]
pub struct Wanted(Option<Vec<String>>);

impl Wanted {
    /// `None` if LSF expects nothing of ours.
    pub fn new(lsf_resources: Option<&str>) -> Option<Self> {
        let Some(names) = lsf_resources else { return Some(Self(None)) };
        let mut ours: Vec<_> =
            names.split_whitespace().filter(|name| resources::is_ours(name)).map(str::to_owned).collect();
        ours.sort_unstable();
        ours.dedup();
        (!ours.is_empty()).then_some(Self(Some(ours)))
    }

    pub fn record(&self, node: &Node) -> String {
        let jobs: Result<Vec<_>, _> = ledger::entries().collect();
        self.line(values(&node.no_older_than(SNAPSHOT_LIFE), jobs.as_deref().ok()))
    }

    /// For when the node cannot be read: no unit, and no reading.
    pub fn blank_record(&self) -> String {
        self.line(BTreeMap::from([(TEMPERATURE.to_owned(), UNKNOWN), (UNHEALTHY.to_owned(), UNKNOWN)]))
    }

    /// LSF keeps the last value of a name that is left out, so a type that is gone needs its zero.
    fn line(&self, values: BTreeMap<String, i64>) -> String {
        let names = self.0.clone().unwrap_or_else(|| values.keys().cloned().collect());
        let pairs: String =
            names.iter().map(|name| format!(" {name} {}", values.get(name).unwrap_or(&0))).collect();
        format!("{}{pairs}\n", names.len())
    }
}

/// Totals, since LSF subtracts its jobs' reservations itself. We subtract the holds that it does not know of.
///
/// `jobs` is `None` if the ledger is damaged. The service then grants nothing, so nothing is counted.
fn values(inventory: &Inventory, jobs: Option<&[Entry]>) -> BTreeMap<String, i64> {
    let mut values = BTreeMap::new();
    for unit in inventory.offered() {
        let is_blocked = jobs
            .is_none_or(|jobs| jobs.iter().any(|job| job.hold_unknown_to(Scheduler::Lsf, unit).is_some()));
        *values.entry(resources::of_type(&unit.unit.type_name)).or_default() += i64::from(!is_blocked);
    }
    let hottest = inventory.gpus.iter().filter_map(|gpu| gpu.temperature_c).reduce(f64::max);
    values.insert(TEMPERATURE.to_owned(), hottest.map_or(UNKNOWN, |celsius| celsius.round() as i64));
    // A GPU that does not answer counts as one unit.
    let unhealthy = inventory.gpus.iter().filter(|gpu| gpu.trouble().is_some());
    values.insert(UNHEALTHY.to_owned(), unhealthy.map(|gpu| gpu.units.len().max(1) as i64).sum());
    values
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::inventory::examples::mixed_node;

    #[test]
    fn only_our_wanted_names_are_reported_and_an_absent_type_is_zero() {
        let mut node = mixed_node();
        node.gpus[0].temperature_c = Some(61.5);
        node.gpus[3].fault = Some("lost".to_owned());
        let wanted =
            Wanted::new(Some("licence gres_t4\tgres_h100 gres_h100 gpufence_unhealthy gpufence_temp"))
                .unwrap();
        assert_eq!(
            wanted.line(values(&node, Some(&[]))),
            "4 gpufence_temp 62 gpufence_unhealthy 2 gres_h100 2 gres_t4 0\n"
        );
        assert!(Wanted::new(Some("licence ngpus")).is_none() && Wanted::new(Some("")).is_none());
    }
}
