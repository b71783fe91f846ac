//! What the elim and a grant cost on volclava.

use std::path::Path;

use testbed::lsf::{self, Lsf};
use testbed::machine::{Cgroups, Machine, Platform};
use testbed::nodes;
use testbed::supplies::Root;

use crate::timing::middle_mean;

/// Takes eexec's place, and notes the microseconds of our part.
const TIMED_EEXEC: &str = r#"#!/bin/bash
[[ $LS_EXEC_T == START ]] || exit
before=${EPOCHREALTIME/./}; gpufence lsf eexec; echo $((${EPOCHREALTIME/./} - before)) >>/tmp/home/times
"#;
const ELIM_SECONDS: f64 = 60.0;

pub fn run(_: &Platform, payload: &Path) {
    println!(
        "{:<24}{:>8}{:>14}{:>10}{:>12}{:>16}",
        "LSF", "grant", "LSF's query", "beyond", "elim's MB", "elim's % CPU"
    );
    for cgroups in [Cgroups::V1, Cgroups::V2] {
        let platform = Platform { root: Root::Host, cgroups, in_guest: false };
        if lsf::installation().is_none() || platform.obstacle().is_some() {
            println!("Cgroup {} is skipped: it must be mounted, and volclava installed.", cgroups.name());
            continue;
        }
        let lsf = Lsf::start(Machine::start(&platform, payload, &nodes::partitioned()));
        lsf.write("/tmp/eexec", TIMED_EEXEC);
        lsf.ok("install /tmp/eexec $LSF_SERVERDIR/new && mv $LSF_SERVERDIR/{new,eexec}");
        for _ in 0..31 {
            lsf.hold("-R 'rusage[gres_mi355x_qpx=1]'");
        }
        let numbers = |script| lsf.ok(script).lines().map(|line| line.parse().unwrap()).collect::<Vec<f64>>();
        let grants: Vec<_> =
            numbers("cat /tmp/home/times").iter().map(|microseconds| microseconds / 1000.0).collect();
        let queries = numbers(r"sed -n 's/.*LSF answered in \(.*\) ms/\1/p' /var/log/gpufence.out");
        let beyond = middle_mean(grants.iter().zip(&queries).map(|(grant, query)| grant - query).collect());

        let of_elim = |script: &str| {
            lsf.ok(&format!("cd $(dirname $(grep -lx elim.gpufence /proc/*/comm)); {script}"))
                .trim()
                .parse::<f64>()
                .unwrap()
        };
        let nanoseconds = || of_elim("cat task/*/schedstat | awk '{sum += $1} END {print sum}'");
        let before = nanoseconds();
        lsf.ok(&format!("sleep {ELIM_SECONDS}"));
        let share = (nanoseconds() - before) / 1e7 / ELIM_SECONDS;
        let megabytes = of_elim("awk '/VmHWM/ {print $2}' status") / 1000.0;
        let (grant, query) = (middle_mean(grants), middle_mean(queries));
        let name = format!("32 units, cgroup {}", cgroups.name());
        println!("{name:<24}{grant:>8.1}{query:>14.1}{beyond:>10.1}{megabytes:>12.1}{share:>16.4}");
    }
}
