//! `gpufence avail` and `gpufence why`: on saved output, and against the real schedulers.

mod cases;
mod kubernetes;
mod kubernetes_saved;
mod lsf;
mod lsf_saved;
mod lsf_seeded;
mod pasted;
mod pbs;
mod saved;
mod slurm;
mod slurm_policy;
mod verdicts;

use serde_json::Value;
use testbed::machine::{Cgroups, Machine, Platform, as_user};
use testbed::supplies::{self, Root};

use crate::suite::Suite;

pub fn register(suite: &mut Suite) {
    suite.plain("cluster", saved::TESTS);
    suite.plain("cluster::pasted", pasted::TESTS);
    suite.plain("cluster::verdicts", verdicts::TESTS);
    suite.plain("cluster::kubernetes_saved", kubernetes_saved::TESTS);
    suite.plain_unless(cases::lack(), "cluster::cases", cases::TESTS);
    suite.plain("cluster::lsf_saved", lsf_saved::TESTS);
    let here = |root| Platform::for_slurm(root, Cgroups::for_slurm_here());
    let no_kubernetes =
        supplies::kubernetes().is_none().then_some("etcd and Kubernetes are not in target/kubernetes/bin");
    suite.in_sandbox_unless(no_kubernetes, "cluster::kubernetes", &here(Root::Debian13), kubernetes::TESTS);
    suite.in_sandbox_unless(crate::pbs::lack(), "cluster::pbs", &here(Root::Host), pbs::TESTS);
    suite.in_sandbox_unless(crate::lsf::lack(), "cluster::lsf", &here(Root::Host), lsf::TESTS);
    suite.in_sandbox_unless(crate::lsf::lack(), "cluster::lsf_seeded", &here(Root::Host), lsf_seeded::TESTS);
    suite.in_sandbox("cluster::slurm_policy", &here(Root::Debian13), slurm_policy::TESTS);
    if crate::suite::is_long() {
        suite.in_sandbox("cluster::slurm_policy", &here(Root::Debian13), slurm_policy::LONG_TESTS);
    }
    for root in crate::slurm::roots() {
        suite.in_sandbox("cluster::slurm", &here(root), slurm::TESTS);
    }
}

/// What an ordinary user is told.
#[track_caller]
fn why(machine: &Machine, arguments: &str) -> String {
    let output = machine.run(&as_user(&format!("gpufence why {arguments}")));
    assert!(output.status < 2, "{output:?}");
    output.stdout
}

#[track_caller]
fn why_json(machine: &Machine, arguments: &str) -> Value {
    serde_json::from_str(&why(machine, &format!("{arguments} --json"))).unwrap()
}

/// The last thing to paste.
fn last_fix(explanation: &str) -> &str {
    explanation.lines().last().unwrap().trim()
}

/// The row of a type in `gpufence avail`, with single spaces.
#[track_caller]
fn counts(table: &str, type_name: &str) -> String {
    let row = table.lines().find_map(|line| line.strip_prefix(type_name)?.strip_prefix("  "));
    row.unwrap_or_else(|| panic!("no {type_name} in {table}"))
        .split_whitespace()
        .collect::<Vec<_>>()
        .join(" ")
}

/// Each case is its description, gpufence's report, and whether the scheduler started the job.
#[track_caller]
fn assert_agreement(cases: &[(String, Value, bool)], at_least: usize) {
    let answered: Vec<_> = cases.iter().filter(|(_, report, _)| !report["fits_now"].is_null()).collect();
    let wrong: Vec<_> =
        answered.iter().filter(|(_, report, started)| report["fits_now"] != *started).collect();
    let wrong: Vec<_> =
        wrong.iter().map(|(case, report, _)| format!("{case}\n{}\n", report["headline"])).collect();
    assert!(wrong.is_empty(), "{} of {} are wrong:\n{}", wrong.len(), cases.len(), wrong.concat());
    println!("{} of {} cases were answered", answered.len(), cases.len());
    let started = answered.iter().filter(|(.., started)| *started).count();
    let is_mixed = (answered.len() / 5..answered.len() * 4 / 5).contains(&started);
    assert!(
        answered.len() >= at_least && is_mixed,
        "{} of {} answered, and {started} started",
        answered.len(),
        cases.len()
    );
}
