//! `gpufence check`: runs the checks of the node and its schedulers, and prints their findings.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use advisor::check::{self, Finding, Host, Severity, Step};
use anyhow::Result;
use engine::node::Caller;
use gpufence::config::Config;
use gpufence::machine::Machine;
use gpufence::slurm::release::Release;
use kernel::fence::denial;
use kernel::users::is_root;
use model::inventory::Inventory;
use serde::Serialize;

use crate::{output, source};

// The command line of `gpufence check`.
#[derive(clap::Args)]
pub struct Arguments {
    /// Check this scheduler [default: each that is configured on this host]
    scheduler: Option<Scheduler>,
    /// Check only the node's health, ask no scheduler, and print one line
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

/// A scheduler whose configuration `gpufence check` can examine.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Scheduler {
    Slurm,
    Pbs,
    Lsf,
}

/// The result of `gpufence check`, in the form that `--json` prints.
#[derive(Serialize)]
struct Report {
    /// The version of the JSON format.
    schema: u32,
    /// Whether there are no findings other than advice.
    ok: bool,
    /// The groups of checks that ran, such as `node` and `slurm`.
    checked: Vec<&'static str>,
    findings: Vec<Finding>,
}

/// Runs `gpufence check --health`, which does what [`health`] does and prints the result on one line. The exit status
/// is 1 only for a finding whose severity is error.
pub fn main_of_health(machine: Machine) -> Result<ExitCode> {
    let (findings, _) = health(machine)?;
    let problems_with = |severity| problems(&findings, severity);
    let line = match (problems_with(Severity::Error), problems_with(Severity::Unchecked)) {
        (Some(faults), _) => faults,
        (None, Some(unread)) => format!("no fault was found, but {unread}"),
        (None, None) => "ok".to_owned(),
    };
    output::print(&format!("gpufence: {}\n", output::printable(&line)))?;
    Ok(output::status(problems_with(Severity::Error).is_none()))
}

/// Runs `gpufence check` with gpufence's configuration file at `config`, and prints the findings. The exit status is 1
/// for any finding other than advice. A mistake in that file is such a finding, and nothing else is then checked.
pub fn main(arguments: &Arguments, config: &Path) -> Result<ExitCode> {
    let mut report = Report { schema: 1, ok: true, checked: Vec::new(), findings: Vec::new() };
    // The other checks depend on gpufence's configuration, so a mistake in it is the only finding.
    match Config::load(config) {
        Ok(config) => check_all(
            arguments,
            &discover_host(Machine::new(config, Caller::Person), |machine| machine.node().discover())?,
            &mut report,
        ),
        Err(error) => report.findings.push(check::node::config_error(&error)),
    }
    report.findings.sort_by_key(|finding| finding.kind.severity);
    report.ok = report.findings.iter().all(|finding| finding.kind.severity == Severity::Advice);
    if arguments.json { output::print_json(&report) } else { output::print(&render(&report)) }?;
    Ok(output::status(report.ok))
}

/// Runs the checks of the node alone, and returns their findings and the inventory that it discovered. It fails inside
/// a job's fence.
///
/// As root it also cleans up after ended jobs and renews the snapshot, from which job launches learn that a
/// GPU is unhealthy.
pub fn health(machine: Machine) -> Result<(Vec<Finding>, Inventory)> {
    if is_root() {
        machine.tidy_ledger();
    }
    // Root's check believes a passing fault only if the snapshot shows that the check before saw it too. A user cannot
    // write the snapshot, so a user's check believes the fault at once.
    let discover = |machine: &Machine| {
        if is_root() { machine.node().renew_snapshot() } else { machine.node().discover() }
    };
    let host = discover_host(machine, discover)?;
    if is_root() && !host.inventory.is_empty() {
        host.machine.engine.note_health_check();
    }
    let mut findings = check::node::findings(&host);
    findings.extend(check::node::unconfirmed_problems(&host));
    Ok((findings, host.inventory))
}

/// Joins the problems of all findings with this `severity` into one line. Returns `None` if there are none.
pub fn problems(findings: &[Finding], severity: Severity) -> Option<String> {
    let problems: Vec<_> =
        findings.iter().filter(|finding| finding.kind.severity == severity).map(problem_with_path).collect();
    (!problems.is_empty()).then(|| problems.join("; "))
}

/// Returns a finding's problem, preceded by its place if that is a path which the problem does not mention.
fn problem_with_path(finding: &Finding) -> String {
    if finding.place.starts_with('/') && !finding.problem.contains(&finding.place) {
        format!("{}: {}", finding.place, finding.problem)
    } else {
        finding.problem.clone()
    }
}

/// Discovers this machine's GPUs with `discover`, for the checks to examine.
///
/// It must see every GPU. So root first leaves the cgroup that denies GPUs to a scheduler's daemons, and
/// running inside a job's fence is an error.
fn discover_host(machine: Machine, discover: fn(&Machine) -> Inventory) -> Result<Host> {
    if is_root() {
        denial::step_outside()?;
    }
    source::require_outside_fence()?;
    Ok(Host { inventory: discover(&machine), machine, prefix: crate::config::prefix()? })
}

/// Checks the node, and then the scheduler named in `arguments` or else each one that is configured here. Slurm also
/// counts as configured if one of its options is given. Adds the findings and the names of the checks to `report`.
fn check_all(arguments: &Arguments, host: &Host, report: &mut Report) {
    let options = check::slurm::Options {
        node: arguments.node.clone(),
        slurm_conf: arguments.slurm_conf.clone(),
        release: arguments.release,
    };
    let has_slurm_option =
        options.node.is_some() || options.slurm_conf.is_some() || options.release.is_some();
    let is_wanted = |scheduler, is_configured: &dyn Fn() -> bool| {
        arguments.scheduler.map_or_else(is_configured, |chosen| chosen == scheduler)
    };
    let mut add = |name, findings| {
        report.checked.push(name);
        report.findings.extend(findings);
    };
    add("node", check::node::findings(host).into_iter().chain(check::node::set_up_findings(host)).collect());
    if is_wanted(Scheduler::Slurm, &|| has_slurm_option || check::slurm::is_configured()) {
        add("slurm", check::slurm::findings(host, &options));
    }
    if is_wanted(Scheduler::Pbs, &check::pbs::is_configured) {
        add("pbs", check::pbs::findings(host));
    }
    if is_wanted(Scheduler::Lsf, &check::lsf::is_configured) {
        add("lsf", check::lsf::findings(host));
    }
    // Without a scheduler, a login is the only way to use a GPU.
    if report.checked.len() > 1 {
        report.findings.extend(check::logins::findings(host));
    }
}

/// Formats the report for people: each finding with its effect and its fix, and then a line of totals.
fn render(report: &Report) -> String {
    let mut lines = Vec::new();
    for Finding { kind, place, problem, fix } in &report.findings {
        lines.push(format!("{place}: {} [{}]: {problem}", kind.severity.name(), kind.id));
        lines.push(format!("  Effect: {}.", kind.effect));
        for step in fix {
            let (instruction, lines_to_paste) = describe_step(step);
            lines.push(format!("  {instruction}"));
            lines.extend(lines_to_paste.iter().map(|line| format!("    {line}")));
        }
        lines.push(String::new());
    }
    let count = |severity| report.findings.iter().filter(|finding| finding.kind.severity == severity).count();
    let counts = [Severity::Error, Severity::Unchecked, Severity::Advice]
        .map(|severity| format!("{} {}", severity.name(), count(severity)));
    let checked =
        if report.checked.is_empty() { "nothing else".to_owned() } else { report.checked.join(", ") };
    let totals = if report.findings.is_empty() { "no findings".to_owned() } else { counts.join(", ") };
    let steps = report.findings.iter().flat_map(|finding| &finding.fix);
    if steps.filter(|step| matches!(step, Step::Replace { .. })).count() > 1 {
        lines.push(
            "An edit shifts the line numbers below it, so apply one fix at a time and check again."
                .to_owned(),
        );
    }
    if lines.iter().any(|line| line.contains(" docs/")) {
        lines.push(
            "The folder docs/ is in /usr/share/doc/gpufence, or in /usr/local/share/doc/gpufence.".to_owned(),
        );
    }
    lines.push(format!("Checked {checked}: {totals}."));
    lines.iter().map(|line| output::printable(line) + "\n").collect()
}

/// Returns the instruction to print for one step of a fix, and the lines that the administrator should paste.
fn describe_step(step: &Step) -> (String, &[String]) {
    match step {
        Step::Replace { file, line, last_line, lines } => {
            let range = if line == last_line {
                format!("line {line}")
            } else {
                format!("lines {line} to {last_line}")
            };
            let instruction = if lines.is_empty() {
                format!("Delete {range} of {file}.")
            } else {
                format!("Replace {range} of {file} with:")
            };
            (instruction, lines)
        }
        Step::Append { file, lines } => (format!("Add to {file}:"), lines),
        Step::Run { command } => ("Run as root:".to_owned(), std::slice::from_ref(command)),
        Step::Manual { text } => (text.clone(), &[]),
    }
}
