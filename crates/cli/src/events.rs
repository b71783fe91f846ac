//! `gpufence events`: prints this node's record of faults, drains and returns.

use std::collections::{BTreeMap, BTreeSet};
use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use engine::Engine;
use engine::events::Event;
use kernel::users;
use serde::Serialize;

use crate::output;

/// The last second of the year 9999, after which a time cannot be printed.
const LAST_PRINTABLE_TIME: u64 = 253_402_300_799;

/// Follows an empty list, because `list` and `check` can show a fault before it has been recorded.
const WHEN_FAULTS_ARE_RECORDED: &str =
    "A new fault is recorded at the next health check. To run one now, use `sudo gpufence check --health`.";

// The command line of `gpufence events`.
#[derive(clap::Args)]
pub struct Arguments {
    /// Show only the events on GPUs that this job held, such as 1234 or pbs:1234.server
    #[arg(long, value_name = "ID")]
    job: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// The events in the form that `--json` prints.
#[derive(Serialize)]
struct Report {
    /// The version of the JSON format.
    schema: u32,
    events: Vec<Event>,
}

/// Runs `gpufence events`, which prints one line for each event, the oldest first.
pub fn main(arguments: &Arguments) -> Result<ExitCode> {
    let mut events = Engine::live().events()?;
    if let Some(wanted) = &arguments.job {
        events.retain(|event| event.jobs.iter().any(|job| is_named(job, wanted.trim())));
    }
    if arguments.json {
        output::print_json(&Report { schema: 1, events })?;
    } else if events.is_empty() {
        let of_job = arguments.job.as_ref().map(|job| format!(" for job {}", output::printable(job)));
        output::print(&format!(
            "No event is recorded{}.\n{WHEN_FAULTS_ARE_RECORDED}\n",
            of_job.unwrap_or_default()
        ))?;
    } else {
        let owners: BTreeSet<u32> = events.iter().flat_map(|event| event.owners.values().copied()).collect();
        let names: BTreeMap<_, _> =
            owners.into_iter().filter_map(|id| Some((id, users::name_of(id)?))).collect();
        let name_of = |id| names.get(&id).cloned().unwrap_or_else(|| format!("user {id}"));
        let line = |event: &Event| {
            format!("{} {}\n", format_time(event.time), output::printable(&event.describe(name_of)))
        };
        output::print(&events.iter().map(line).collect::<String>())?;
    }
    Ok(ExitCode::SUCCESS)
}

/// Formats a time, given in seconds since 1970, as in `2027-01-04T09:12:40Z`.
pub fn format_time(seconds: u64) -> String {
    let time = SystemTime::UNIX_EPOCH + Duration::from_secs(seconds.min(LAST_PRINTABLE_TIME));
    humantime::format_rfc3339_seconds(time).to_string()
}

/// Whether `wanted` names `job`, which is written like `pbs:12[3].server`. The scheduler and the server may be left out,
/// and an array's id names each of its members.
fn is_named(job: &str, wanted: &str) -> bool {
    let id = job.split_once(':').map_or(job, |(_, id)| id);
    let begins = |name: &str| {
        name.strip_prefix(wanted).is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '[']))
    };
    begins(job) || begins(id)
}

#[cfg(test)]
mod tests {
    use super::is_named;

    #[test]
    fn a_job_is_found_by_each_form_of_its_id_and_by_no_other() {
        for wanted in ["12", "12[3]", "12[3].server", "pbs:12", "pbs:12[3].server"] {
            assert!(is_named("pbs:12[3].server", wanted), "{wanted}");
        }
        for wanted in ["1", "12[4]", "slurm:12", "", "pbs"] {
            assert!(!is_named("pbs:12[3].server", wanted), "{wanted}");
        }
    }
}
