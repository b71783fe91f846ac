//! Says in words what a job's record shows: idle units, a smaller type that would have been enough, and what is not known.

use engine::usage::{JobRecord, Summary, UnitRecord};
use model::inventory::{Inventory, Unit};

/// A unit's idleness is pointed out from this share of its measured time on.
const NOTABLE_IDLE_SHARE: f64 = 0.25;
/// From this share on, a unit is said to have been idle all of the time.
const WHOLLY_IDLE_SHARE: f64 = 0.99;
/// How much memory beyond the peak a smaller type must have, since the true peak may lie between two samples.
const MEMORY_MARGIN: f64 = 1.1;
/// A type counts as smaller if it has less than this share of the memory.
const SMALLER_SHARE: f64 = 0.9;
/// How many samples of its memory, and what share of those that were due, a unit needs before another type is named.
const MIN_MEMORY_SAMPLES: u64 = 3;
const MIN_MEMORY_COVERAGE: f64 = 0.8;

/// Returns the findings about a job, as whole sentences. `node` has the types that it could have had.
pub fn of(record: &JobRecord, node: &Inventory) -> Vec<String> {
    let mut findings = Vec::new();
    // Units with the same finding share one sentence.
    for finding_of in [idleness, sharing, gap, energy_gap] {
        let found: Vec<_> =
            record.units.iter().filter_map(|unit| Some((finding_of(unit, record)?, &*unit.name))).collect();
        for same in found.chunk_by(|first, second| first.0 == second.0) {
            let names: Vec<_> = same.iter().map(|&(_, name)| name).collect();
            findings.push(format!("{} {}", names.join(", "), same[0].0));
        }
    }
    let mut by_type: Vec<_> = record.units.iter().collect();
    by_type.sort_by_key(|unit| &unit.type_name);
    let types = by_type.chunk_by(|first, second| first.type_name == second.type_name);
    findings.extend(types.filter_map(|units| smaller_type(units, record, node)));
    if record.is_end_unknown {
        findings.push(
            "The monitor was not running when the job or a step of it ended, so some of its time is missing."
                .into(),
        );
    }
    findings
}

/// Says for how long a unit sat idle, if that is worth saying.
fn idleness(unit: &UnitRecord, _: &JobRecord) -> Option<String> {
    let summary = unit.summary();
    let share = summary.mean_busy_percent().map(|_| summary.idle_seconds / summary.measured_seconds)?;
    let time = if summary.gap_seconds > 0.0 { "the time that was measured" } else { "the time" };
    match share {
        WHOLLY_IDLE_SHARE.. => Some(format!("sat idle for all of {time}.")),
        NOTABLE_IDLE_SHARE.. => Some(format!("sat idle for {:.0}% of {time}.", 100.0 * share)),
        _ => None,
    }
}

/// Says that a unit was shared, if it was.
fn sharing(unit: &UnitRecord, _: &JobRecord) -> Option<String> {
    unit.is_shared.then(|| "also had another job, whose load and memory are included.".to_owned())
}

/// Says for how much of the time a unit's load is not known.
fn gap(unit: &UnitRecord, record: &JobRecord) -> Option<String> {
    let summary = unit.summary();
    let is_short = unit.held_seconds < record.interval_seconds as f64 + 2.0;
    match summary.mean_busy_percent() {
        None if unit.samples == 0 && is_short => Some(format!(
            "had no sample, since the monitor takes one only every {} s.",
            record.interval_seconds
        )),
        None => Some("gave no figure for the load: the driver has none, or it was not read.".to_owned()),
        Some(_) if summary.gap_seconds > 0.0 => Some(format!(
            "had a gap of {} without a figure for the load, which the mean leaves out.",
            duration(summary.gap_seconds)
        )),
        Some(_) => None,
    }
}

/// Says for how much of the time a unit's energy is not known, if it is known for some, and not for the same time as
/// the load.
fn energy_gap(unit: &UnitRecord, _: &JobRecord) -> Option<String> {
    let summary = unit.summary();
    let has_gap = summary.measured_joules.is_some()
        && summary.energy_gap_seconds > 0.0
        && duration(summary.energy_gap_seconds) != duration(summary.gap_seconds);
    has_gap.then(|| format!("had {} without a figure for the energy.", duration(summary.energy_gap_seconds)))
}

/// Names the smallest type of this node and vendor that has room for what the job has used of `units`, which are of one
/// type. It says nothing unless their memory was sampled for nearly all of the time, and they were used at all.
fn smaller_type(units: &[&UnitRecord], record: &JobRecord, node: &Inventory) -> Option<String> {
    let is_well_known = |unit: &&UnitRecord| {
        let due = unit.held_seconds / record.interval_seconds as f64 - 2.0;
        unit.memory_samples >= MIN_MEMORY_SAMPLES
            && unit.memory_samples as f64 >= MIN_MEMORY_COVERAGE * due
            && !unit.is_shared
    };
    if record.is_end_unknown || !units.iter().all(is_well_known) {
        return None;
    }
    let (held, size) = (&units[0].type_name, units[0].memory_bytes? as f64);
    let peak = units
        .iter()
        .map(|unit| unit.summary())
        .sum::<Summary>()
        .peak_memory_bytes
        .filter(|&peak| peak > 0)?;
    let vendor = node.units().find(|found| found.unit.type_name == *held)?.gpu.vendor;
    let has_room = |unit: &&Unit| {
        unit.memory_bytes.is_some_and(|bytes| {
            (peak as f64 * MEMORY_MARGIN..SMALLER_SHARE * size).contains(&(bytes as f64))
        })
    };
    let offered =
        node.offered().into_iter().filter(|found| found.gpu.vendor == vendor).map(|found| found.unit);
    let mut candidates: Vec<_> =
        offered.filter(has_room).filter_map(|unit| Some((unit.memory_bytes?, &unit.type_name))).collect();
    candidates.sort_unstable();

    // Within one model, a type's share of the memory is about its share of the computing power. Between models it is not.
    let is_same_model = |name: &str| name.split('_').next() == held.split('_').next();
    let loads = units.iter().map(|unit| unit.summary().mean_busy_percent()).collect::<Option<Vec<_>>>();
    let load = loads.map(|loads| loads.into_iter().fold(0.0, f64::max));
    let keeps_up = |&&(bytes, name): &&(u64, &String)| {
        is_same_model(name) && load.is_some_and(|load| load <= 100.0 * bytes as f64 / size)
    };
    let (so_far, peak) = (if record.has_ended { "" } else { " so far" }, gibibytes(peak));
    Some(match candidates.iter().find(keeps_up) {
        Some(&(bytes, name)) => format!(
            "The smaller type {name} would have been enough{so_far} in place of {held}: it has {} GiB for a peak of {peak} GiB, and the mean load was {:.0}%.",
            gibibytes(bytes),
            load?
        ),
        None => format!(
            "The peak of {peak} GiB{so_far} would fit into the smaller type {}, but the job may run more slowly there.",
            candidates.first()?.1
        ),
    })
}

/// Formats a size as a number of GiB, without the unit.
pub fn gibibytes(bytes: u64) -> String {
    format!("{:.1}", bytes as f64 / f64::from(1 << 30))
}

/// Formats a length of time in its two largest units, such as `3 h 20 min`.
pub fn duration(seconds: f64) -> String {
    match seconds.round() as u64 {
        0 if seconds > 0.0 => "under 1 s".to_owned(),
        seconds @ ..60 => format!("{seconds} s"),
        seconds @ ..3600 => format!("{} min {} s", seconds / 60, seconds % 60),
        seconds @ ..86_400 => format!("{} h {} min", seconds / 3600, seconds / 60 % 60),
        seconds => format!("{} d {} h", seconds / 86_400, seconds / 3600 % 24),
    }
}

#[cfg(test)]
mod tests {
    use engine::ledger::{Job, RunNumber, SchedulerName};
    use engine::usage::Measured;

    use super::*;

    /// Returns the findings about a job that has held an 80 GiB H100 for 1000 s, at a load of 10% and with a peak of 8 GiB,
    /// after `change`. The node also has MIG instances of 10 and 40 GiB, and AMD partitions of 9 GiB.
    fn findings(change: impl FnOnce(&mut UnitRecord)) -> Vec<String> {
        let mut node = model::examples::mixed_node();
        node.gpus[2].units[0].type_name = "h100_1g.10gb".to_owned();
        node.gpus[2].units[1].type_name = "h100_3g.40gb".to_owned();
        for (unit, size) in node.gpus.iter_mut().flat_map(|gpu| &mut gpu.units).zip([80, 80, 10, 40, 9, 9]) {
            unit.memory_bytes = Some(size << 30);
        }
        let mut unit = UnitRecord {
            name: "gpu0".to_owned(),
            type_name: "h100".to_owned(),
            memory_bytes: Some(80 << 30),
            held_seconds: 1000.0,
            samples: 100,
            busy: Measured { amount: 100.0, seconds: 1000.0 },
            peak_memory_bytes: Some(8 << 30),
            memory_samples: 100,
            ..UnitRecord::default()
        };
        change(&mut unit);
        let job = Job::new(SchedulerName::NONE, 1, RunNumber(0));
        let (has_ended, is_end_unknown, units) = (true, false, vec![unit]);
        of(
            &JobRecord {
                job,
                owner: None,
                restarts: 0,
                began: 0.0,
                updated: 0.0,
                has_ended,
                is_end_unknown,
                interval_seconds: 10,
                units,
            },
            &node,
        )
    }

    #[test]
    fn the_smallest_type_of_the_same_vendor_that_has_room_and_keeps_up_is_named() {
        assert!(
            findings(|_| ())[0]
                .starts_with("The smaller type h100_1g.10gb would have been enough in place of h100")
        );
        assert!(
            findings(|unit| unit.busy.amount = 400.0)[0].starts_with("The smaller type h100_3g.40gb would")
        );
        assert!(
            findings(|unit| unit.busy.amount = 900.0)[0]
                .ends_with("h100_1g.10gb, but the job may run more slowly there.")
        );
        let on_amd = findings(|unit| {
            (unit.type_name, unit.peak_memory_bytes) = ("mi300x_dpx".to_owned(), Some(1 << 30))
        });
        assert!(on_amd.iter().all(|finding| !finding.contains("h100")), "{on_amd:?}");
        assert!(findings(|unit| unit.peak_memory_bytes = Some(39 << 30)).is_empty());
    }

    #[test]
    fn no_type_is_named_on_poor_evidence() {
        assert!(findings(|unit| unit.memory_samples = 50).is_empty());
        assert_eq!(
            findings(|unit| unit.is_shared = true),
            ["gpu0 also had another job, whose load and memory are included."]
        );
    }

    #[test]
    fn idle_time_is_told_from_time_that_was_not_measured() {
        let unused = |idle_seconds, seconds| {
            findings(|unit| {
                (unit.peak_memory_bytes, unit.idle_seconds, unit.busy.seconds) =
                    (Some(0), idle_seconds, seconds)
            })
        };
        assert_eq!(unused(1000.0, 1000.0), ["gpu0 sat idle for all of the time."]);
        assert_eq!(
            unused(0.0, 0.0),
            ["gpu0 gave no figure for the load: the driver has none, or it was not read."]
        );
        assert_eq!(
            unused(200.0, 400.0),
            [
                "gpu0 sat idle for 50% of the time that was measured.",
                "gpu0 had a gap of 10 min 0 s without a figure for the load, which the mean leaves out."
            ]
        );
    }
}
