//! `gpufence verify`: tests from inside a job that its device files and variables match the units it was
//! granted.
//!
//! It runs as the job's user, so it can trust the job's environment variables: a job that changes them only
//! misleads itself.

use std::process::ExitCode;

use anyhow::Result;
use gpufence::config::Config;
use gpufence::machine::Machine;
use kernel::fence::proof::{self, DeviceFiles};
use model::grant::{BOUND_UNITS_VARIABLE, Grant, UNITS_VARIABLE};
use serde::Serialize;

use crate::output;

/// How many findings the text output shows. `--json` lists all of them.
const MAX_FINDINGS_SHOWN: usize = 10;

// The command line of `gpufence verify`.
#[derive(clap::Args)]
pub struct Arguments {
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
    /// Each way in which the files or variables differ from the grant.
    findings: Vec<String>,
}

/// Runs `gpufence verify`. It tries to open every GPU device file, prints a report, and exits with 1 if the files that
/// open or the variables do not match the grant that the environment names. On a node with GPUs, an environment that
/// names no grant is a finding too. One that names an unknown unit is an error.
pub fn main(arguments: &Arguments, machine: &Machine) -> Result<ExitCode> {
    let inventory = machine.node().for_running_job();
    let names = variable(UNITS_VARIABLE);
    let grant = Grant::from_names(&inventory, names.as_deref().unwrap_or_default())?;
    let observations = DeviceFiles::find()?.observe_here(&grant);

    let mut findings = Vec::new();
    if names.is_some() {
        let bound =
            variable(BOUND_UNITS_VARIABLE).map(|names| Grant::from_names(&inventory, &names)).transpose()?;
        findings.extend(wrong_variables(&grant, bound.as_ref().unwrap_or(&grant), &machine.config));
    } else if !inventory.is_empty() {
        findings.push(format!("{UNITS_VARIABLE} is not set, so gpufence did not start this process"));
    }
    findings.extend(proof::breaches(&grant, &observations).iter().map(ToString::to_string));

    let paths = |open: bool| {
        observations.iter().filter(|seen| seen.answer.is_ok() == open).map(|seen| seen.path.clone()).collect()
    };
    let report = Report {
        schema: 1,
        ok: findings.is_empty(),
        units: grant.units().iter().map(|held| held.unit.name.clone()).collect(),
        open: paths(true),
        closed: paths(false),
        findings,
    };
    if arguments.json { output::print_json(&report) } else { output::print(&render(&report, &grant)) }?;
    Ok(output::status(report.ok))
}

/// Returns the value of an environment variable, with any bytes that are not UTF-8 replaced.
fn variable(name: &str) -> Option<String> {
    std::env::var_os(name).map(|value| value.to_string_lossy().into_owned())
}

/// Describes each GPU environment variable whose value is not what gpufence would set. `grant` holds the
/// job's units, and `bound` those of them to which this task is bound.
fn wrong_variables(grant: &Grant, bound: &Grant, config: &Config) -> Vec<String> {
    let show =
        |value: &Option<String>| value.as_ref().map_or("unset".to_owned(), |value| format!("{value:?}"));
    let variables = grant.variables(bound, config.node.nvidia.visible_devices).into_iter();
    variables
        .map(|(name, expected)| (name, variable(name), expected))
        .filter(|(_, found, expected)| found != expected)
        .map(|(name, found, expected)| {
            format!("{name} is {} and should be {}", show(&found), show(&expected))
        })
        .collect()
}

/// Formats the report for people: the grant, the files that open, and the first few findings.
fn render(report: &Report, grant: &Grant) -> String {
    let mut lines = vec![
        format!("Granted: {grant}"),
        format!(
            "Opens:   {}",
            if report.open.is_empty() { "no GPU file".to_owned() } else { report.open.join(" ") }
        ),
        format!("Closed:  {} other GPU files", report.closed.len()),
    ];
    lines
        .extend(report.findings.iter().take(MAX_FINDINGS_SHOWN).map(|finding| format!("Wrong:   {finding}")));
    if let Some(more @ 1..) = report.findings.len().checked_sub(MAX_FINDINGS_SHOWN) {
        lines.push(format!("Wrong:   and {more} more; --json lists all"));
    }
    if report.ok {
        lines.push("The files and variables match the grant.".to_owned());
    }
    lines.iter().map(|line| output::printable(line) + "\n").collect()
}
