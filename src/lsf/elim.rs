//! Makes the records of `elim.gpufence`, the program through which LSF learns the values of our resources.

use std::collections::BTreeMap;
use std::time::Duration;

use model::inventory::{Inventory, UnitRef};

use super::SCHEDULER;
use super::resources::{self, TEMPERATURE, UNHEALTHY};
use crate::machine::Machine;

/// LSF's `INFINIT_LOAD`, which it shows as `-`.
const UNKNOWN: i64 = i32::MAX as i64;
/// How long a snapshot is good for the elim. The service renews it twice in this time.
const MAX_SNAPSHOT_AGE: Duration = Duration::from_secs(75);

/// The resources that LSF wants reported.
#[derive(Clone)]
pub enum Wanted {
    /// All that this host has, since LSF has not said.
    All,
    /// Those of ours that `LSF_RESOURCES` names.
    Named(Vec<String>),
}

impl Wanted {
    /// Picks our names from the value of `LSF_RESOURCES`, sorted and without repeats. All resources are wanted if it is
    /// unset. Returns `None` if it is set and has none of our names.
    pub fn new(lsf_resources: Option<&str>) -> Option<Self> {
        let Some(names) = lsf_resources else { return Some(Self::All) };
        let mut ours: Vec<_> =
            names.split_whitespace().filter(|name| resources::is_ours(name)).map(str::to_owned).collect();
        ours.sort_unstable();
        ours.dedup();
        (!ours.is_empty()).then_some(Self::Named(ours))
    }

    /// Returns one line with the values of the wanted resources, from a recent snapshot or else from a new discovery. A
    /// unit is not counted while the ledger bars it, and none is while an entry is damaged.
    pub fn record(&self, machine: &Machine) -> String {
        let (offers, node) =
            (machine.engine.offers(SCHEDULER), machine.node().discover_unless_recent(MAX_SNAPSHOT_AGE));
        self.format(values(&node, |unit| offers.obstacle_to(unit).is_none()))
    }

    /// Returns the record for when the node cannot be read. It counts no unit, and its readings are unknown.
    pub fn blank_record(&self) -> String {
        self.format(BTreeMap::from([(TEMPERATURE.to_owned(), UNKNOWN), (UNHEALTHY.to_owned(), UNKNOWN)]))
    }

    /// Formats a record as a count and then pairs of a name and a value. A wanted name that has no value gets a zero,
    /// since LSF would otherwise keep its last one.
    fn format(&self, values: BTreeMap<String, i64>) -> String {
        let names = match self {
            Self::All => values.keys().cloned().collect(),
            Self::Named(names) => names.clone(),
        };
        let pairs: String =
            names.iter().map(|name| format!(" {name} {}", values.get(name).unwrap_or(&0))).collect();
        format!("{}{pairs}\n", names.len())
    }
}

/// Returns the value of each of the node's resources: a total for each type, the highest temperature, and the count of
/// unhealthy units. A type's total is of its offered units that `may_hand_out` accepts, busy or not, since LSF
/// subtracts its jobs' reservations itself.
fn values(node: &Inventory, may_hand_out: impl Fn(UnitRef) -> bool) -> BTreeMap<String, i64> {
    let mut values = BTreeMap::new();
    for offered in node.offered() {
        *values.entry(resources::of_type(&offered.unit.type_name)).or_default() +=
            i64::from(may_hand_out(offered));
    }
    let hottest = node.gpus.iter().filter_map(|gpu| gpu.temperature_c).reduce(f64::max);
    values.insert(TEMPERATURE.to_owned(), hottest.map_or(UNKNOWN, |celsius| celsius.round() as i64));
    // A GPU whose units are unknown counts as one unit.
    let unhealthy = node.gpus.iter().filter(|gpu| gpu.problem().is_some());
    values.insert(UNHEALTHY.to_owned(), unhealthy.map(|gpu| gpu.units.len().max(1) as i64).sum());
    values
}

#[cfg(test)]
mod tests {
    use super::*;
    use model::examples::mixed_node;

    #[test]
    fn only_our_wanted_names_are_reported_and_an_absent_type_is_zero() {
        let mut node = mixed_node();
        node.gpus[0].temperature_c = Some(61.5);
        node.gpus[3].fault = Some("lost".to_owned());
        let wanted =
            Wanted::new(Some("licence gres_t4\tgres_h100 gres_h100 gpufence_unhealthy gpufence_temp"))
                .unwrap();
        assert_eq!(
            wanted.format(values(&node, |_| true)),
            "4 gpufence_temp 62 gpufence_unhealthy 2 gres_h100 2 gres_t4 0\n"
        );
        assert!(Wanted::new(Some("licence ngpus")).is_none() && Wanted::new(Some("")).is_none());
    }
}
