//! What the elim and a grant cost on volclava.

use std::path::Path;

use testbed::lsf::{self, Lsf};
use testbed::machine::{Cgroups, Machine, Platform};
use testbed::nodes;
use testbed::supplies::Root;

use crate::timing::median;

/// Takes eexec's place. It notes the microseconds of our part, and then of the service's two queries alone.
const TIMED_EEXEC: &str = r#"#!/bin/bash
[[ $LS_EXEC_T == START ]] || exit
a=${EPOCHREALTIME/./}; gpufence lsf eexec; b=${EPOCHREALTIME/./}
sleep 0.1
c=${EPOCHREALTIME/./}; bjobs -UF $LSB_JOBID & bjobs -json -o 'user stat exec_host' $LSB_JOBID; wait; d=${EPOCHREALTIME/./}
echo $((b - a)) $((d - c)) >>/tmp/home/times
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
        let times = lsf.ok("cat /tmp/home/times");
        let column = |index| {
            median(
                times
                    .lines()
                    .map(|line| line.split(' ').nth(index).unwrap().parse::<f64>().unwrap() / 1000.0)
                    .collect(),
            )
        };

        let of_elim = |script: &str| {
            lsf.ok(&format!("cd $(dirname $(grep -lx elim /proc/*/comm)); {script}"))
                .trim()
                .parse::<f64>()
                .unwrap()
        };
        let nanoseconds = || of_elim("cat task/*/schedstat | awk '{sum += $1} END {print sum}'");
        let before = nanoseconds();
        lsf.ok(&format!("sleep {ELIM_SECONDS}"));
        let share = (nanoseconds() - before) / 1e7 / ELIM_SECONDS;
        let megabytes = of_elim("awk '/VmHWM/ {print $2}' status") / 1000.0;
        let (grant, query) = (column(0), column(1));
        let name = format!("32 units, cgroup {}", cgroups.name());
        println!("{name:<24}{grant:>8.1}{query:>14.1}{:>10.1}{megabytes:>12.1}{share:>16.4}", grant - query);
    }
}
