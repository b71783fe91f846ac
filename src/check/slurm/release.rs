//! Slurm's release: whether gpufence knows it, and its known faults.

use std::process::Command;
use std::time::Duration;

use super::Site;
use crate::check::finding::{Finding, Kind, advice, error, other, unchecked};
use crate::fence::{Hierarchy, Version};
use crate::os::deadline;
use crate::slurm::gres::{self, Gres};
use crate::slurm::release::Release;
use crate::slurm::site::lines::has_word;

const UNSUPPORTED: Kind =
    error("slurm-release-unsupported", "GPU nodes drain; submission and other nodes go on");
const UNKNOWN: Kind = unchecked("slurm-release-unchecked");
const LONG_FILTER: Kind = advice(
    "slurm-long-filter",
    "Slurm's own device filter does not load, and each job gets an error. The guard still fences the GPUs, except in audit mode, but other GRES are open to all",
);
const SPLIT_RECORDS: Kind = advice(
    "slurm-split-records",
    "stock Slurm and audit mode can give a job a device of the wrong type. gpufence avoids that by naming one file of each unit",
);

/// The most that were seen to work.
const MAX_FILES_IN_AN_OLD_FILTER: usize = 24;

pub fn findings(site: &Site, named: Option<Release>) -> Vec<Finding> {
    let Some(release) = named.or_else(installed) else {
        return vec![UNKNOWN.at(
            "this host",
            "no Slurm program on PATH tells its release",
            other("Name it with --release."),
        )];
    };
    let place = format!("Slurm {release}");
    if let Err(problem) = release.require_known() {
        return vec![UNSUPPORTED.at(
            place,
            problem,
            other("Upgrade gpufence before Slurm, or go back to stock Slurm as docs/slurm.md says."),
        )];
    }
    long_filter(site, release, &place).into_iter().chain(split_records(site, release)).collect()
}

fn installed() -> Option<Release> {
    ["slurmd", "/usr/sbin/slurmd", "slurmctld", "sinfo"].into_iter().find_map(|program| {
        let output =
            deadline::output(Command::new(program).arg("-V"), Duration::from_secs(5), 1 << 20).ok()?;
        String::from_utf8_lossy(&output.stdout).split_whitespace().nth(1)?.parse().ok()
    })
}

fn long_filter(site: &Site, release: Release, place: &str) -> Option<Finding> {
    let others = site
        .existing
        .gres_lines
        .iter()
        .filter(|listed| listed.name != "gpu" && !gres::SHARED.contains(&listed.name.as_str()));
    let of_others: usize = others.map(|listed| listed.files.names().len()).sum();
    let files = site.subject.inventory.offered().len() + of_others;
    let is_v2 = Hierarchy::find().is_ok_and(|hierarchy| hierarchy.top().version == Version::V2);
    (is_v2 && !release.loads_a_long_filter() && files > MAX_FILES_IN_AN_OLD_FILTER).then(|| {
        let problem = format!("on cgroup v2 it cannot fence more than about {MAX_FILES_IN_AN_OLD_FILTER} GRES files, and this node has {files}");
        LONG_FILTER.error_if(site.is_audit || of_others > 0).at(place, problem, other("Upgrade Slurm to 23.02.4 or later."))
    })
}

fn split_records(site: &Site, release: Release) -> Option<Finding> {
    let list = site.existing.setting("GresTypes")?;
    let is_shared = |name: &str| gres::SHARED.iter().any(|shared| has_word(Some(name), shared));
    let has_several_files = site.subject.inventory.offered().iter().any(|held| held.unit.files.len() > 1);
    if release.keeps_several_files_together() || !has_several_files || !is_shared(list) {
        return None;
    }
    let (kind, problem) = (
        SPLIT_RECORDS.error_if(site.is_audit),
        format!("with shard or mps in GresTypes, Slurm {release} splits a MIG instance's files"),
    );
    let mut configured =
        site.existing.slurm_conf.iter().filter_map(|line| line.get("Gres")).flat_map(Gres::parse_list);
    Some(if configured.any(|gres| gres.is_shared()) {
        kind.at(
            &site.existing.line_of("GresTypes")?.place,
            problem,
            other("Upgrade Slurm to 23.02.7 or later."),
        )
    } else {
        let right: Vec<_> = list.split(',').filter(|name| !is_shared(name)).collect();
        kind.in_file(problem, site.set("GresTypes", &right.join(",")))
    })
}
