//! Checks LSF's configuration files, and the parts of gpufence that LSF needs on this host. That runs no LSF
//! command. Only the [`trial`] does, which submits jobs.

mod host;
mod methods;
mod native;
mod queues;
pub mod resources;
mod serverdir;
pub mod trial;

use kernel::files::ReadError;

use super::Host;
use super::finding::{Finding, Kind, manual, unchecked};
use crate::setup::lsf::site::{self, Site};
pub use serverdir::has_our_eexec;

const UNREADABLE: Kind = unchecked("lsf-unreadable");

/// Whether this machine has an lsf.conf.
pub fn is_configured() -> bool {
    site::lsf_conf_path().exists()
}

/// Turns a failure to read one of LSF's files into a finding.
fn unreadable(error: ReadError) -> Finding {
    let fix = manual(
        "Run `gpufence check lsf` as root, after sourcing profile.lsf. If the file itself is at fault, correct it.",
    );
    UNREADABLE.at(error.path.display(), error.cause, fix)
}

/// Runs all LSF checks. If lsf.conf cannot be read, that is the only finding. Any other file that cannot be read gives
/// a finding in place of those of its checks. Our service, LSF's daemons and its own GPU support matter only on a host
/// with GPUs, and are checked only there.
pub fn findings(host: &Host) -> Vec<Finding> {
    let site = &match Site::here() {
        Ok(site) => site,
        Err(error) => return vec![unreadable(error)],
    };
    let of_files = [
        resources::findings(host, site),
        methods::findings(site),
        queues::check_queues(host, site),
        queues::check_profiles(host, site),
    ];
    let mut findings: Vec<_> = of_files
        .into_iter()
        .flat_map(|found| found.unwrap_or_else(|error| vec![unreadable(error)]))
        .collect();
    findings.extend(serverdir::findings(host, site));
    if !host.inventory.is_empty() {
        findings.extend(host::check_service());
        findings.extend(host::check_daemons_denied());
        findings.extend(native::findings(host, site));
        let (age, fix) = (
            host.machine.engine.age_of_snapshot(),
            "Run `systemctl restart gpufence-lsf`, and read `journalctl -u gpufence-lsf`.",
        );
        findings.extend(super::hardware::overdue_health_check(age, std::time::Duration::ZERO, fix));
    }
    without_repeats(findings)
}

/// Keeps only the first of the findings that have the same place and problem, as when two checks need the same file.
fn without_repeats(mut findings: Vec<Finding>) -> Vec<Finding> {
    let mut seen = std::collections::BTreeSet::new();
    findings.retain(|finding| seen.insert((finding.place.clone(), finding.problem.clone())));
    findings
}
