//! `gpufence check`

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;
use gpufence::check::{self, Finding, Severity, Step, Subject};
use gpufence::config::Config;
use gpufence::fence::denial;
use gpufence::inventory::Inventory;
use gpufence::ledger::release;
use gpufence::node::{Caller, Node};
use gpufence::slurm::release::Release;
use serde::Serialize;

use crate::{output, source};

#[derive(clap::Args)]
pub struct Arguments {
    /// Check this scheduler [default: each that is configured on this host]
    scheduler: Option<Scheduler>,
    /// Print one line, ask no scheduler, and fail only for a fault of this node
    #[arg(long, conflicts_with_all = ["scheduler", "json", "node", "slurm_conf", "release"])]
    pub health: bool,
    /// The node's name in Slurm [default: this host's short name]
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    /// Slurm's configuration [default: found on this machine]
    #[arg(long, value_name = "FILE")]
    slurm_conf: Option<PathBuf>,
    /// Ahead of an upgrade, check for this release of Slurm, such as 25.11
    #[arg(long)]
    release: Option<Release>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Scheduler {
    Slurm,
    Pbs,
    Lsf,
}

#[derive(Serialize)]
struct Report {
    schema: u32,
    ok: bool,
    checked: Vec<&'static str>,
    findings: Vec<Finding>,
}

/// `gpufence check --health`
pub fn main_of_health(node: Node) -> Result<ExitCode> {
    let (findings, _) = health(node)?;
    let of = |severity| problems(&findings, severity);
    let line = match (of(Severity::Error), of(Severity::Unchecked)) {
        (Some(faults), _) => faults,
        (None, Some(unread)) => format!("no fault was found, but {unread}"),
        (None, None) => "ok".to_owned(),
    };
    output::print(&format!("gpufence: {}\n", output::printable(&line)))?;
    Ok(output::status(of(Severity::Error).is_none()))
}

pub fn main(arguments: &Arguments, config: &Path) -> Result<ExitCode> {
    let mut report = Report { schema: 1, ok: true, checked: Vec::new(), findings: Vec::new() };
    // Without the configuration, nothing else can be judged.
    match Config::load(config) {
        Ok(config) => {
            check_all(arguments, &subject(Node::new(config, Caller::Person), Node::discover)?, &mut report)
        }
        Err(error) => report.findings.push(check::node::of_config(&error)),
    }
    report.findings.sort_by_key(|finding| finding.kind.severity);
    report.ok = report.findings.iter().all(|finding| finding.kind.severity == Severity::Advice);
    if arguments.json { output::print_json(&report) } else { output::print(&render(&report)) }?;
    Ok(output::status(report.ok))
}

/// As root it also renews the snapshot, from which launches learn of an unhealthy GPU, and cleans up after jobs.
pub fn health(node: Node) -> Result<(Vec<Finding>, Inventory)> {
    let is_root = rustix::process::geteuid().is_root();
    if is_root {
        release::sweep().unwrap_or_else(|error| log::warn!("{error}"));
    }
    let subject = subject(node, if is_root { Node::renew_snapshot } else { Node::discover })?;
    let mut findings = check::node::findings(&subject);
    findings.extend(check::node::doubts(&subject));
    Ok((findings, subject.inventory))
}

pub fn problems(findings: &[Finding], severity: Severity) -> Option<String> {
    let named = |finding: &Finding| match finding.place.starts_with('/')
        && !finding.problem.contains(&finding.place)
    {
        true => format!("{}: {}", finding.place, finding.problem),
        false => finding.problem.clone(),
    };
    let problems: Vec<_> =
        findings.iter().filter(|finding| finding.kind.severity == severity).map(named).collect();
    (!problems.is_empty()).then(|| problems.join("; "))
}

fn subject(node: Node, discover: fn(&Node) -> Inventory) -> Result<Subject> {
    if rustix::process::geteuid().is_root() {
        denial::step_outside()?;
    }
    source::require_outside_fence()?;
    Ok(Subject { inventory: discover(&node), node, prefix: crate::config::prefix()? })
}

fn check_all(arguments: &Arguments, subject: &Subject, report: &mut Report) {
    let options = check::slurm::Options {
        node: arguments.node.clone(),
        slurm_conf: arguments.slurm_conf.clone(),
        release: arguments.release,
    };
    let is_slurm_meant = options.node.is_some() || options.slurm_conf.is_some() || options.release.is_some();
    let is_wanted = |scheduler, is_here: &dyn Fn() -> bool| {
        arguments.scheduler.map_or_else(is_here, |chosen| chosen == scheduler)
    };
    let mut add = |name, findings| {
        report.checked.push(name);
        report.findings.extend(findings);
    };
    add("node", check::node::findings(subject));
    if is_wanted(Scheduler::Slurm, &|| is_slurm_meant || check::slurm::is_here()) {
        add("slurm", check::slurm::findings(subject, &options));
    }
    if is_wanted(Scheduler::Pbs, &check::pbs::is_here) {
        add("pbs", check::pbs::findings(subject));
    }
    if is_wanted(Scheduler::Lsf, &check::lsf::is_here) {
        add("lsf", check::lsf::findings(subject));
    }
}

fn render(report: &Report) -> String {
    let mut lines = Vec::new();
    for Finding { kind, place, problem, cure } in &report.findings {
        lines.push(format!("{place}: {} [{}]: {problem}", kind.severity.name(), kind.id));
        lines.push(format!("  Effect: {}.", kind.effect));
        for step in cure {
            let (heading, pasted) = match step {
                Step::Replace { file, line, last_line, lines } => {
                    let which = if line == last_line {
                        format!("line {line}")
                    } else {
                        format!("lines {line} to {last_line}")
                    };
                    let heading = if lines.is_empty() {
                        format!("Delete {which} of {file}.")
                    } else {
                        format!("Replace {which} of {file} with:")
                    };
                    (heading, lines.as_slice())
                }
                Step::Append { file, lines } => (format!("Add to {file}:"), lines.as_slice()),
                Step::Run { command } => ("Run as root:".to_owned(), std::slice::from_ref(command)),
                Step::Other { text } => (text.clone(), &[][..]),
            };
            lines.push(format!("  {heading}"));
            lines.extend(pasted.iter().map(|line| format!("    {line}")));
        }
        lines.push(String::new());
    }
    let count = |severity| report.findings.iter().filter(|finding| finding.kind.severity == severity).count();
    let counts = [Severity::Error, Severity::Unchecked, Severity::Advice]
        .map(|severity| format!("{} {}", severity.name(), count(severity)));
    let checked =
        if report.checked.is_empty() { "nothing else".to_owned() } else { report.checked.join(", ") };
    lines.push(format!(
        "Checked {checked}: {}.",
        if report.findings.is_empty() { "no findings".to_owned() } else { counts.join(", ") }
    ));
    lines.iter().map(|line| output::printable(line) + "\n").collect()
}
