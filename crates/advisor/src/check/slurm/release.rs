//! Checks that gpufence supports the release of Slurm, and that the release's known bugs do not affect this
//! node.

use std::process::Command;
use std::time::Duration;

use gpufence::slurm::gres::{self, Gres};
use gpufence::slurm::release::Release;
use kernel::command;
use kernel::fence::{Hierarchy, Version};

use super::Site;
use crate::check::finding::{Finding, Kind, advice, error, manual, unchecked};
use crate::setup::slurm::lines::list_contains;

const UNSUPPORTED: Kind =
    error("slurm-release-unsupported", "GPU nodes drain, while submission and the other nodes go on working");
const UNKNOWN: Kind = unchecked("slurm-release-unchecked");
const LONG_FILTER: Kind = advice(
    "slurm-long-filter",
    "Slurm's own device filter does not load, and each job gets an error. The guard still fences the GPUs, except in audit mode, but other GRES are open to all",
);
const SPLIT_RECORDS: Kind = advice(
    "slurm-split-records",
    "stock Slurm and audit mode can give a job a device of the wrong type. gpufence avoids that by naming one file of each unit",
);

/// The most GRES files with which Slurm's own device filter was seen to load before 23.02.4.
const MAX_FILES_IN_AN_OLD_FILTER: usize = 24;

/// Checks the site's release of Slurm for known bugs that affect this node. If the release cannot be found out, or
/// gpufence does not support it, that is the only finding.
pub fn findings(site: &Site) -> Vec<Finding> {
    let Some(release) = site.release else {
        return vec![UNKNOWN.at(
            "this host",
            "no Slurm program on PATH reports its version",
            manual("Give Slurm's release with --release, as in --release 25.11."),
        )];
    };
    let place = format!("Slurm {release}");
    if let Err(problem) = release.require_known() {
        return vec![UNSUPPORTED.at(
            place,
            problem.to_string(),
            manual("Upgrade gpufence before Slurm, or go back to stock Slurm as docs/slurm.md says."),
        )];
    }
    check_filter_length(site, release, &place).into_iter().chain(check_split_records(site, release)).collect()
}

/// Finds the installed release of Slurm by running slurmd, slurmctld and sinfo with `-V` until one prints a version. A
/// program that is missing or takes more than five seconds is passed over.
pub fn installed_release() -> Option<Release> {
    ["slurmd", "/usr/sbin/slurmd", "slurmctld", "sinfo"].into_iter().find_map(|program| {
        let output =
            command::output(Command::new(program).arg("-V"), Duration::from_secs(5), 1 << 20).ok()?;
        String::from_utf8_lossy(&output.stdout).split_whitespace().nth(1)?.parse().ok()
    })
}

/// Reports a node with more GRES files than this release's own device filter can hold, counting one for each offered
/// unit. Reports nothing unless this host is known to use cgroup v2. The finding is advice unless something depends on
/// that filter: audit mode, or files of GRES other than GPUs.
fn check_filter_length(site: &Site, release: Release, place: &str) -> Option<Finding> {
    let other_gres = site.existing.gres_lines.iter().filter(|listed| !listed.is_for_gpus());
    let other_gres_files: usize = other_gres.map(|listed| listed.files.names().len()).sum();
    let files = site.host.inventory.offered().len() + other_gres_files;
    let is_v2 = Hierarchy::find().is_ok_and(|hierarchy| hierarchy.top().version == Version::V2);
    (is_v2 && !release.loads_a_long_filter() && files > MAX_FILES_IN_AN_OLD_FILTER).then(|| {
        let problem = format!("on cgroup v2 this release cannot fence more than about {MAX_FILES_IN_AN_OLD_FILTER} GRES files, and this node has {files}");
        LONG_FILTER.error_if(site.is_audit || other_gres_files > 0).at(place, problem, manual("Upgrade Slurm to 23.02.4 or later."))
    })
}

/// Reports the bug by which Slurm before 23.02.7 splits up a MIG instance's files, if this node offers one and
/// `GresTypes` has `shard` or `mps`. The finding is an error in audit mode, and otherwise advice. The fix is to upgrade
/// if any node uses those GRES, and otherwise to remove them from `GresTypes`.
fn check_split_records(site: &Site, release: Release) -> Option<Finding> {
    let list = site.existing.setting("GresTypes")?;
    let is_shared = |name: &str| gres::SHARED.iter().any(|shared| list_contains(Some(name), shared));
    let has_several_files =
        site.host.inventory.offered().iter().any(|found| found.unit.files.gpu_instance().is_some());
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
            &site.existing.setting_line("GresTypes")?.place,
            problem,
            manual("Upgrade Slurm to 23.02.7 or later."),
        )
    } else {
        let without_shared: Vec<_> = list.split(',').filter(|name| !is_shared(name)).collect();
        kind.in_file(problem, site.set_step("GresTypes", &without_shared.join(",")))
    })
}
