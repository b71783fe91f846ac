//! `gpufence verify`
//!
//! It runs as the job, so it may believe the job's variables: a job that lies fools only itself.

use std::process::ExitCode;

use anyhow::Result;
use gpufence::config::Config;
use gpufence::fence::verify::{self, DeviceFiles};
use gpufence::grant::{BOUND_UNITS_VARIABLE, Grant, UNITS_VARIABLE};
use gpufence::node::Node;
use serde::Serialize;

use crate::output;

const MAX_FINDINGS_SHOWN: usize = 10;

#[derive(clap::Args)]
pub struct Arguments {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report {
    schema: u32,
    ok: bool,
    units: Vec<String>,
    open: Vec<String>,
    closed: Vec<String>,
    findings: Vec<String>,
}

pub fn main(arguments: &Arguments, node: &Node) -> Result<ExitCode> {
    let mut inventory = node.as_granted()?;
    inventory.gpus.iter_mut().for_each(|gpu| gpu.overlook_all_objections());
    let names = variable(UNITS_VARIABLE);
    let grant = Grant::from_names(&inventory, names.as_deref().unwrap_or_default())?;
    let observations = DeviceFiles::find()?.observe_here(&grant);

    let mut findings = Vec::new();
    if names.is_some() {
        let bound =
            variable(BOUND_UNITS_VARIABLE).map(|names| Grant::from_names(&inventory, &names)).transpose()?;
        findings.extend(wrong_variables(&grant, bound.as_ref().unwrap_or(&grant), &node.config));
    } else if !inventory.is_empty() {
        findings.push(format!("{UNITS_VARIABLE} is not set, so gpufence did not start this process"));
    }
    findings.extend(verify::breaches(&grant, &observations).iter().map(ToString::to_string));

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

fn variable(name: &str) -> Option<String> {
    std::env::var_os(name).map(|value| value.to_string_lossy().into_owned())
}

fn wrong_variables(grant: &Grant, bound: &Grant, config: &Config) -> Vec<String> {
    let show =
        |value: &Option<String>| value.as_ref().map_or("unset".to_owned(), |value| format!("{value:?}"));
    let variables = grant.variables(bound, config.nvidia.visible_devices).into_iter();
    variables
        .map(|(name, expected)| (name, variable(name), expected))
        .filter(|(_, found, expected)| found != expected)
        .map(|(name, found, expected)| {
            format!("{name} is {} and should be {}", show(&found), show(&expected))
        })
        .collect()
}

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
