//! Checks the node's health regularly, where no scheduler does that often enough.

use std::time::Duration;

use gpufence::machine::Machine;

/// How old the snapshot may get before the monitor renews it. This is well over a minute, so that the monitor does not
/// look at the very moment at which a check that runs every minute does.
const INTERVAL: Duration = Duration::from_secs(75);

/// Renews the snapshot if nobody has done so for a while, and returns how long it is until that is due again. The
/// renewal itself records faults and returns. No scheduler is told, which is left to that scheduler's own check.
///
/// So the monitor adds no discovery to a node whose scheduler checks every minute. It also never looks right after a
/// scheduler has, which would turn one moment of heat into the two sightings that take a GPU out of service.
pub fn check_if_due(machine: &Machine) -> Duration {
    match machine.engine.age_of_snapshot().and_then(|age| INTERVAL.checked_sub(age)) {
        Some(time_left) if !time_left.is_zero() => time_left,
        _ => {
            machine.node().renew_snapshot_between_checks();
            INTERVAL
        }
    }
}
