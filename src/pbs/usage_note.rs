//! Puts what a job has made of this host's GPUs into its `resources_used`, and so into PBS's accounting log.
//!
//! The job's primary host adds up each number over all hosts, and merges the JSON objects. So the numbers are only
//! those whose sum has a meaning, and the peak of memory is in the note that each host has in the object.
//!
//! Each round sets the figures so far. Only an epilogue hook can set the last ones, since the server has closed the job's
//! record before the end event. Such a hook replaces a site's own epilogue scripts, so a site has to ask for it.

use std::collections::BTreeMap;
use std::time::Duration;

use engine::ledger::{Entry, RunNumber};
use engine::usage::Summary;
use engine::usage_note::Note;

use super::job::PbsJob;
use super::orders::{Order, Orders};
use super::{Host, SCHEDULER, labels, request};

/// The resource whose value is a JSON object with the note of each host. The set-up defines it after the others.
pub const NOTES_RESOURCE: &str = "gpufence_usage";
/// The resources that PBS adds up over the hosts, in the order of [`sums`].
pub const SUMMED_RESOURCES: [&str; 5] = [
    "gpufence_held_seconds",
    "gpufence_measured_seconds",
    "gpufence_busy_seconds",
    "gpufence_metered_seconds",
    "gpufence_joules",
];
/// How long an epilogue waits for the monitor's last sample. On all hosts but the primary, MoM waits too.
const SAMPLE_TIMEOUT: Duration = Duration::from_secs(1);

/// Adds the orders that set the figures so far of each job in the ledger or in `jobs`, the round's list, which has each
/// job's `exec_vnode`.
pub fn report_running(host: &Host, mut jobs: BTreeMap<String, String>, orders: &mut Orders) {
    if !is_wanted(host) {
        return;
    }
    // A job's own text can add to that list, and take another job out of it.
    jobs.retain(|id, _| is_plain_id(id));
    for entry in host.machine.engine.ledger().entries().readable {
        if entry.job.scheduler == SCHEDULER && is_plain_id(&entry.job.id) {
            jobs.entry(entry.job.id).or_default();
        }
    }
    for (id, exec_vnode) in &jobs {
        let summary_of = |entry: &Entry| {
            let record = host.machine.engine.usage_records().find(&entry.job).ok()??;
            // The job goes on after this round.
            record.may_include(&entry.job).then(|| Summary { is_cut_short: true, ..record.summary() })
        };
        let values = values(host, id, exec_vnode, summary_of);
        orders.extend(values.map(|(resource, value)| Order::Usage {
            job: Some(id.clone()),
            resource,
            value,
        }));
    }
}

/// Adds the orders that set the last figures of the job that an epilogue event is about.
pub fn report_finished(job: &PbsJob, orders: &mut Orders) {
    let host = job.host;
    if job.has_gpus() && is_wanted(host) {
        let summary_of =
            |entry: &Entry| Some(host.machine.engine.job_usage(&entry.job, SAMPLE_TIMEOUT)?.summary());
        let values = values(host, &job.job.id, &job.exec_vnode, summary_of);
        orders.extend(values.map(|(resource, value)| Order::Usage { job: None, resource, value }));
    }
}

/// Whether `id` has only the characters of PBS's ids, and so cannot change the meaning of a line for MoM.
fn is_plain_id(id: &str) -> bool {
    id.chars().all(|c| c.is_ascii_alphanumeric() || ".-_[]".contains(c))
}

/// Whether the site lets the figures be reported, and the server has the resources for them.
fn is_wanted(host: &Host) -> bool {
    let is_defined = || {
        host.resource_definitions()
            .ok()
            .flatten()
            .is_some_and(|text| labels::is_defined(&text, NOTES_RESOURCE))
    };
    host.machine.config.tells_scheduler_of_usage() && is_defined()
}

/// Returns each resource that this host sets for the job `id`, with its value. `summary_of` sums up its latest run here.
fn values(
    host: &Host,
    id: &str,
    exec_vnode: &str,
    summary_of: impl Fn(&Entry) -> Option<Summary>,
) -> impl Iterator<Item = (&'static str, String)> {
    let runs = host.machine.engine.ledger().runs_of(&host.ledger_job(id, RunNumber(0))).readable;
    let holder = runs
        .iter()
        .filter(|entry| entry.job.id == id && entry.holds_units())
        .max_by_key(|entry| entry.job.run);
    let gpu_vnodes = request::gpu_vnodes(exec_vnode, &host.machine.config.pbs);
    let has_gpus_only_elsewhere =
        !gpu_vnodes.is_empty() && !gpu_vnodes.iter().any(|vnode| host.names_vnode(vnode));
    let (sums, notes) = match holder.map(summary_of) {
        Some(Some(summary)) => {
            (sums(&summary), Some(serde_json::json!({&host.name: Note::of_one_node(summary).to_string()})))
        }
        // The primary host passes on only those resources that it has set itself.
        None if has_gpus_only_elsewhere => ([Some(0.0); 5], Some(serde_json::json!({}))),
        _ => ([None; 5], None),
    };
    let numbers =
        SUMMED_RESOURCES.into_iter().zip(sums).filter_map(|(name, sum)| Some((name, format!("{:.0}", sum?))));
    numbers.chain(notes.map(|notes| (NOTES_RESOURCE, notes.to_string())))
}

/// Returns the value of each of [`SUMMED_RESOURCES`]. Each amount comes after the time for which it was measured, and is
/// `None` if there is no such time.
fn sums(summary: &Summary) -> [Option<f64>; 5] {
    let metered_seconds =
        summary.measured_joules.map_or(0.0, |_| summary.held_seconds - summary.energy_gap_seconds);
    [
        Some(summary.held_seconds),
        Some(summary.measured_seconds),
        summary.mean_busy_percent().map(|_| summary.busy_seconds),
        Some(metered_seconds.max(0.0)),
        summary.measured_joules,
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_forged_id_reaches_no_order() {
        assert!(is_plain_id("7[2].head-1.example") && !is_plain_id("7.head\"x]._delete=True"));
    }

    #[test]
    fn what_was_not_measured_is_not_zero() {
        let unmeasured = Summary { held_seconds: 9.0, energy_gap_seconds: 9.0, ..Summary::default() };
        assert_eq!(sums(&unmeasured), [Some(9.0), Some(0.0), None, Some(0.0), None]);
        let with_gap = Summary { measured_joules: Some(70.0), energy_gap_seconds: 2.0, ..unmeasured };
        assert_eq!(sums(&with_gap)[3..], [Some(7.0), Some(70.0)]);
    }
}
