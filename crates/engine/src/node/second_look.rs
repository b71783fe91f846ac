//! Believes heat or a missed answer only when two discoveries in a row have seen it.

use std::time::Duration;

use model::inventory::{Gpu, Inventory, Outlook};

/// The time that must pass after a discovery between the scheduler's checks, such as the monitor's, before the next one
/// can confirm what it saw.
const SHORTEST_GAP: Duration = Duration::from_secs(20);

/// Takes the suspicions out of the snapshot `saved` if it is from a look between checks, and its `age` is too small.
pub fn forget_fresh_suspicions(saved: &mut Inventory, age: Option<Duration>) {
    if saved.is_from_between_checks && age.is_some_and(|age| age < SHORTEST_GAP) {
        saved.gpus.iter_mut().for_each(|gpu| gpu.suspicion = None);
    }
}

/// Whether `gpu` has a problem that may pass by itself.
fn may_pass(gpu: &Gpu) -> bool {
    gpu.problem().is_some() && gpu.outlook == Outlook::MayPass
}

/// Whether `found` has a problem that may pass, and so must be compared with the discovery before it.
pub fn is_needed(found: &Inventory) -> bool {
    found.gpus.iter().any(may_pass)
}

/// Turns each passing problem of a GPU that was offered and unsuspected in the discovery `before` into a mere
/// suspicion, which takes nothing out of service. That GPU gets its earlier description back, except for its
/// temperature. The indicators that only `before` read are added to the layout.
///
/// The layout must be unchanged since `before`, because a GPU that does not answer keeps its earlier units.
pub fn doubt_first_sightings(found: &mut Inventory, before: &Inventory) {
    for gpu in found.gpus.iter_mut().filter(|gpu| may_pass(gpu)) {
        let was_fine =
            |earlier: &&Gpu| earlier.pci == gpu.pci && earlier.is_offered() && earlier.suspicion.is_none();
        if let Some(earlier) = before.gpus.iter().find(was_fine) {
            let (suspicion, temperature_c) = (gpu.problem().map(str::to_owned), gpu.temperature_c);
            *gpu = Gpu { suspicion, temperature_c, ..earlier.clone() };
        }
    }
    found.layout.complete_from(&before.layout);
}

#[cfg(test)]
mod tests {
    use super::*;
    use model::examples::mixed_node;

    /// Returns, for each look at gpu0, whether it is still offered.
    fn offered_after(looks: &[Option<Outlook>]) -> Vec<bool> {
        let mut before = mixed_node();
        let look = |outlook: &Option<Outlook>| {
            let mut found = mixed_node();
            found.gpus[0].unhealthy = outlook.map(|_| "problem".to_owned());
            found.gpus[0].outlook = outlook.unwrap_or_default();
            doubt_first_sightings(&mut found, &before);
            before = found;
            before.gpus[0].is_offered()
        };
        looks.iter().map(look).collect()
    }

    #[test]
    fn a_check_right_after_the_monitors_look_confirms_nothing() {
        let stays = |is_from_between_checks, seconds| {
            let mut saved = Inventory { is_from_between_checks, ..mixed_node() };
            saved.gpus[0].suspicion = Some("hot".into());
            forget_fresh_suspicions(&mut saved, Some(Duration::from_secs(seconds)));
            saved.gpus[0].suspicion.is_some()
        };
        assert_eq!([stays(true, 1), stays(true, 30), stays(false, 1)], [false, true, true]);
    }

    #[test]
    fn a_passing_problem_counts_from_its_second_look_in_a_row_and_damage_from_its_first() {
        let (hot, damaged) = (Some(Outlook::MayPass), Some(Outlook::Damaged));
        assert_eq!(offered_after(&[hot, None, hot, None]), [true; 4]);
        assert_eq!(offered_after(&[hot, hot, hot, None]), [true, false, false, true]);
        assert_eq!(offered_after(&[damaged, hot]), [false, false]);
    }
}
