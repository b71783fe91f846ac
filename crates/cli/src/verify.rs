//! `gpufence verify`: tests from inside a job that its device files and variables match the units it was
//! granted.
//!
//! It runs as the job's user, so it can trust the job's environment variables: a job that changes them only
//! misleads itself. A process without them, such as a login that was adopted into a job, is known by its cgroup.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use engine::ledger::Entry;
use gpufence::machine::Machine;
use kernel::fence::proof::{self, DeviceFiles};
use model::grant::{BOUND_UNITS_VARIABLE, CONTAINER_MASK, Grant, MaskStyle, UNITS_VARIABLE};
use model::inventory::Vendor;
use serde::Serialize;

use crate::{output, runtime};

/// How many findings, and how many notes, the text output shows. `--json` lists all of them.
const MAX_SHOWN: usize = 10;
/// A process has one of these if its scheduler has started it. pam_slurm_adopt sets none of them.
const SCHEDULERS_VARIABLES: [&str; 3] = ["SLURM_JOB_NAME", "PBS_JOBID", "LSB_JOBID"];

// The command line of `gpufence verify`.
#[derive(clap::Args)]
pub struct Arguments {
    /// Also ask the machine's CUDA driver and ROCm library which devices they find
    #[arg(long)]
    runtime: bool,
    /// How long to wait for each answer of CUDA or ROCm
    #[arg(long, value_name = "SECONDS", default_value_t = 60, requires = "runtime")]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=3600))]
    timeout: u64,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// The result of `gpufence verify`, in the form that `--json` prints.
#[derive(Serialize)]
struct Report {
    /// The version of the JSON format.
    schema: u32,
    ok: bool,
    /// The names of the units that the job was granted.
    units: Vec<String>,
    /// The GPU device files that this process could open.
    open: Vec<String>,
    /// The GPU device files that this process could not open.
    closed: Vec<String>,
    /// What the vendors' runtimes have found, if they were asked.
    #[serde(skip_serializing_if = "Option::is_none")]
    runtimes: Option<Vec<runtime::Report>>,
    /// Each way in which the files, variables or runtimes differ from the grant.
    findings: Vec<String>,
    /// What differs, but is no mistake: the missing variables of a login, and all that audit mode leaves to Slurm.
    notes: Vec<String>,
}

/// How a process has come to its grant, which decides what is expected of it.
#[derive(Clone, Copy, PartialEq)]
enum Origin {
    /// gpufence has started it, and named its units in its environment.
    Task,
    /// It has joined a job later, as a login does, and need not have the variables.
    Adopted,
    /// It belongs to a job that gpufence does not fence, as in Slurm's audit mode.
    Unfenced,
    Unknown,
}

impl Origin {
    /// Tells the origin of this process, which is in the cgroup of the job that has this `entry`.
    fn find(entry: Option<&Entry>, machine: &Machine) -> Self {
        let is_set = |name| std::env::var_os(name).is_some();
        let is_started_by_scheduler = SCHEDULERS_VARIABLES.into_iter().any(is_set);
        // Slurm's steps without GPUs are not in the ledger.
        let own_cgroup = machine.engine.kernel().cgroup_of(std::process::id());
        let is_in_extern_step = own_cgroup.is_ok_and(|own| own.path.iter().any(|name| name == "step_extern"));
        let is_unfenced = entry.map_or(
            machine.config.slurm.is_audit() && (is_started_by_scheduler || is_in_extern_step),
            |entry| entry.is_unfenced && machine.config.slurm.is_audit(),
        );
        if is_set(UNITS_VARIABLE) {
            Self::Task
        } else if is_unfenced {
            Self::Unfenced
        } else if !is_started_by_scheduler && entry.map_or(is_in_extern_step, |entry| !entry.is_unfenced) {
            Self::Adopted
        } else {
            Self::Unknown
        }
    }
}

/// Runs `gpufence verify`. It tries to open every GPU device file, prints a report, and exits with 1 if the files that
/// open, the variables or, with `--runtime`, the runtimes' devices do not match the grant. On a node with GPUs, a process
/// that gpufence has neither started nor adopted is a finding too. An environment that names an unknown unit is an error.
///
/// In audit mode, what gpufence would do otherwise is only noted.
pub fn main(arguments: &Arguments, machine: &Machine) -> Result<ExitCode> {
    let (mut inventory, entry) = (machine.node().for_running_job(), machine.engine.own_job());
    if let Some(entry) = &entry {
        // The fence was made by the site's setting at that time.
        inventory.set_mig_monitor_open(entry.gpus.iter().any(|gpu| gpu.opens_mig_monitor));
    }
    let (origin, recorded) =
        (Origin::find(entry.as_ref(), machine), entry.map(|entry| entry.as_granted(&inventory)));
    let grant = match (variable(UNITS_VARIABLE), &recorded) {
        (None, Some(recorded)) => Grant::of_all(recorded),
        (names, _) => Grant::from_names(&inventory, names.as_deref().unwrap_or_default())?,
    };
    let observations = DeviceFiles::find()?.observe_here(&grant);
    let bound = variable(BOUND_UNITS_VARIABLE).filter(|_| origin == Origin::Task);
    let bound = bound.map_or(Ok(grant.clone()), |names| Grant::from_names(&inventory, &names))?;

    let (mut findings, mut notes) = (Vec::new(), Vec::new());
    let wrong_in = |style| wrong_variables(&grant, &bound, style, origin);
    match origin {
        // The site may have changed its style since this task started, and slurmd keeps the old one until its restart.
        Origin::Task | Origin::Adopted if MaskStyle::all().all(|style| !wrong_in(style).is_empty()) => {
            findings.extend(wrong_in(machine.config.node.mask_style()));
        }
        Origin::Adopted => notes.push(
            "this process has joined its job later, as a login does, and need not have the job's variables"
                .to_owned(),
        ),
        Origin::Unfenced => {
            notes.push("this node is in audit mode, so stock Slurm has set this job up".to_owned())
        }
        Origin::Unknown if !inventory.is_empty() => {
            findings.push(format!("{UNITS_VARIABLE} is not set, so gpufence did not start this process; run this inside a job, and keep the job's environment"));
        }
        Origin::Task | Origin::Unknown => {}
    }
    let breaches = proof::breaches(&grant, &observations).into_iter().map(|breach| breach.to_string());
    if origin == Origin::Unfenced { &mut notes } else { &mut findings }.extend(breaches);
    let timeout = Duration::from_secs(arguments.timeout);
    let runtimes = arguments.runtime.then(|| runtime::check(&inventory, &grant, &bound, timeout));
    // These come first, since one open fence makes more findings about files than are shown.
    findings.splice(..0, runtimes.iter().flatten().flat_map(|runtime| runtime.findings.clone()));

    let paths = |open: bool| {
        observations.iter().filter(|seen| seen.answer.is_ok() == open).map(|seen| seen.path.clone()).collect()
    };
    let report = Report {
        schema: 1,
        ok: findings.is_empty(),
        units: grant.units().iter().map(|held| held.unit.name.clone()).collect(),
        open: paths(true),
        closed: paths(false),
        runtimes,
        findings,
        notes,
    };
    if arguments.json { output::print_json(&report) } else { output::print(&render(&report, &grant)) }?;
    Ok(output::status(report.ok))
}

/// Returns the value of an environment variable, with any bytes that are not UTF-8 replaced.
fn variable(name: &str) -> Option<String> {
    std::env::var_os(name).map(|value| value.to_string_lossy().into_owned())
}

/// Describes each GPU environment variable whose value is not what gpufence would set in `style`. `grant` holds
/// the job's units, and `bound` those of them to which this task is bound. An adopted process may lack any variable.
fn wrong_variables(grant: &Grant, bound: &Grant, style: MaskStyle, origin: Origin) -> Vec<String> {
    let show =
        |value: &Option<String>| value.as_ref().map_or("unset".to_owned(), |value| format!("{value:?}"));
    // Images set the container tools' variable for themselves, and no runtime reads it.
    let variables = grant.variables(bound, style).into_iter().filter(|(name, _)| *name != CONTAINER_MASK);
    variables
        .map(|(name, expected)| (name, variable(name), expected))
        .filter(|(_, found, expected)| found != expected && (found.is_some() || origin != Origin::Adopted))
        .map(|(name, found, expected)| {
            format!("{name} is {} and should be {}", show(&found), show(&expected))
        })
        .collect()
}

/// Formats the report for people: the grant, the files that open, what the runtimes find, and the first few findings.
fn render(report: &Report, grant: &Grant) -> String {
    let mut lines = vec![
        format!("Granted: {grant}"),
        format!(
            "Opens:   {}",
            if report.open.is_empty() { "no GPU file".to_owned() } else { report.open.join(" ") }
        ),
        format!("Closed:  {} other GPU files", report.closed.len()),
    ];
    lines.extend(report.runtimes.iter().flatten().map(runtime::Report::line));
    lines.extend(first_lines("Wrong:", &report.findings));
    lines.extend(first_lines("Note:", &report.notes));
    if report.runtimes.is_some() && grant.gpus().any(|gpu| gpu.vendor == Vendor::Intel) {
        lines.push("gpufence does not ask Intel's runtime, so only the files and variables of Intel's GPUs were checked.".to_owned());
    }
    if report.ok && !report.notes.is_empty() {
        lines.push("Nothing is wrong.".to_owned());
    } else if report.ok {
        let has_answer = report.runtimes.iter().flatten().any(runtime::Report::has_answer);
        let checked = if has_answer { "files, variables and runtimes" } else { "files and variables" };
        lines.push(format!("The {checked} match the grant."));
    }
    lines.iter().map(|line| output::printable(line) + "\n").collect()
}

/// Returns a line with this `label` for each of the first few `texts`, and a last one that counts the rest.
fn first_lines(label: &str, texts: &[String]) -> Vec<String> {
    let (shown, rest) = texts.split_at(texts.len().min(MAX_SHOWN));
    let more = (!rest.is_empty()).then(|| format!("and {} more; --json lists all", rest.len()));
    shown.iter().chain(&more).map(|text| format!("{label:<9}{text}")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn findings_and_notes_that_are_not_shown_are_counted() {
        let texts = |count| vec!["x".to_owned(); count];
        let (units, open, closed, runtimes) = (Vec::new(), Vec::new(), Vec::new(), None);
        let report = Report {
            schema: 1,
            ok: false,
            units,
            open,
            closed,
            runtimes,
            findings: texts(11),
            notes: texts(13),
        };
        let text = render(&report, &Grant::of_nothing(&model::examples::mixed_node()));
        assert!(text.contains("Wrong:   x\nWrong:   and 1 more; --json lists all\n"), "{text}");
        assert!(text.ends_with("Note:    x\nNote:    and 3 more; --json lists all\n"), "{text}");
    }
}
