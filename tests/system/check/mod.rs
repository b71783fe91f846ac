//! `gpufence check`: each mistake is made, is named, and is gone once the printed fix is applied.

mod lsf;
mod lsf_set_up;
mod lsf_test;
mod node;
mod pbs;
mod slurm;
mod slurm_patch;
mod slurm_seeded;

use std::collections::BTreeSet;
use std::process::Command;

use serde_json::Value;
use testbed::machine::{Cgroups, Machine, Platform};
use testbed::supplies::{self, Root};

use crate::suite::{Suite, assert_contains, named};

pub fn register(suite: &mut Suite) {
    suite.plain("check", named![every_id_is_in_the_manual_and_in_a_test]);
    let on = |root, cgroups: Cgroups| Platform { root, cgroups, in_guest: !cgroups.is_mounted_here() };
    for cgroups in [Cgroups::V1, Cgroups::V2] {
        suite.in_sandbox("check", &on(Root::Debian13, cgroups), node::TESTS);
    }
    let here = Cgroups::for_slurm_here();
    suite.in_sandbox("check", &on(Root::Debian13, here), slurm::TESTS);
    suite.in_sandbox("check", &on(Root::Debian13, here), slurm_patch::TESTS);
    suite.in_sandbox("check::slurm_seeded", &on(Root::Debian13, here), slurm_seeded::TESTS);
    suite.in_sandbox("check", &on(Root::Debian12, Cgroups::V2), slurm::ON_22_05);
    suite.in_sandbox("check", &on(Root::Debian13, here), lsf::ON_THE_STAND_IN);
    suite.in_sandbox_unless(crate::lsf::lack(), "check::lsf", &on(Root::Host, here), lsf::ON_VOLCLAVA);
    suite.in_sandbox("lsf_set_up", &on(Root::Debian13, here), lsf_set_up::WITHOUT_LSF);
    for cgroups in [Cgroups::V1, Cgroups::V2] {
        let platform = Platform { root: Root::Host, cgroups, in_guest: false };
        suite.in_sandbox_unless(crate::lsf::lack(), "lsf_set_up", &platform, lsf_set_up::ON_VOLCLAVA);
    }
    suite.in_sandbox_unless(crate::lsf::lack(), "lsf_test", &on(Root::Host, here), lsf_test::TESTS);
    suite.in_sandbox_unless(crate::pbs::lack(), "check::pbs", &on(Root::Host, here), pbs::TESTS);
}

fn findings(machine: &Machine, arguments: &str) -> Vec<Value> {
    let output = machine.run(&format!("gpufence check --json {arguments}"));
    let mut report: Value = serde_json::from_str(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
    let findings = std::mem::take(report["findings"].as_array_mut().unwrap());
    let fails = findings.iter().any(|finding| finding["severity"] != "advice");
    assert_eq!((output.status, &report["ok"]), (fails.into(), &Value::from(!fails)));
    findings
}

pub fn ids(machine: &Machine, arguments: &str) -> String {
    findings(machine, arguments)
        .iter()
        .map(|finding| finding["id"].as_str().unwrap())
        .collect::<Vec<_>>()
        .join(" ")
}

/// The first finding must have this id, and `place: severity: problem` must contain `text`.
#[track_caller]
fn expect(machine: &Machine, arguments: &str, id: &str, text: &str) -> Value {
    let all = findings(machine, arguments);
    let finding =
        all.iter().find(|finding| finding["id"] == id).unwrap_or_else(|| panic!("no {id} in {all:#?}"));
    assert_contains(
        &["place", "severity", "problem"].map(|key| finding[key].as_str().unwrap()).join(": "),
        text,
    );
    finding.clone()
}

/// Does as the fix says, where a program can.
fn apply(machine: &Machine, finding: &Value) {
    for step in finding["cure"].as_array().unwrap() {
        let lines = step["lines"]
            .as_array()
            .into_iter()
            .flatten()
            .map(|line| format!("{}\n", line.as_str().unwrap()));
        machine.write("/run/fix", lines.collect::<String>());
        let (file, line, last_line) = (&step["file"], &step["line"], &step["last_line"]);
        machine.ok(&match step["action"].as_str().unwrap() {
            "replace" => {
                format!("sed -i --follow-symlinks -e '{last_line}r /run/fix' -e '{line},{last_line}d' {file}")
            }
            "append" => format!("mkdir -p $(dirname {file}); cat /run/fix >>{file}"),
            "run" => step["command"].as_str().unwrap().to_owned(),
            _ => String::new(),
        });
    }
}

/// One at a time, since a fix moves the lines that the next one names.
fn fix_all(machine: &Machine, arguments: &str) {
    for _ in 0..20 {
        let Some(finding) = findings(machine, arguments).into_iter().next() else { return };
        apply(machine, &finding);
    }
    panic!("{} is not fixed", ids(machine, arguments));
}

/// Makes each mistake in turn. Its fix, and the script after it for what only a person can do, must leave no finding.
#[track_caller]
fn fix_each(machine: &Machine, arguments: &str, mistakes: &[(&str, &str, &str, &str)]) {
    assert_eq!(findings(machine, arguments), [] as [Value; 0]);
    for (mistake, id, text, by_hand) in mistakes {
        machine.ok(mistake);
        apply(machine, &expect(machine, arguments, id, text));
        machine.ok(by_hand);
        assert_eq!(findings(machine, arguments), [] as [Value; 0], "after {mistake}");
    }
}

fn every_id_is_in_the_manual_and_in_a_test() {
    let matches = |pattern: &str, path: &str| {
        let found = supplies::run(
            Command::new("grep").args(["-rhoPz", pattern, path]).current_dir(supplies::project()),
        );
        found.split_terminator('\0').map(str::to_owned).collect::<BTreeSet<_>>()
    };
    let ids = matches(r#"Kind =\s+\w+\(\s*"\K[a-z-]+"#, "crates/advisor/src/check");
    assert_eq!(ids, matches(r"\n\| `\K[a-z-]+(?=` \| [eua])", "docs/check.md"));
    assert_eq!(
        Vec::from_iter(ids.difference(&matches(r#""\K[a-z-]+(?=")"#, "tests/system"))),
        [] as [&String; 0]
    );
}
