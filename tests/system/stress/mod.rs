//! Two claims under every fault. First, no job opens a GPU that is not its own, no unit is lost or held twice,
//! and no daemon dies. Second, a job on a healthy GPU starts new steps and finishes, and a fault that passes
//! leaves the node in service with no person's help.
//!
//! `make test` runs a short, seeded form, and `make soak` the long one.

mod crowd;
mod faults;
mod lifted;
mod reused_ids;
mod schedulers;
mod trial;
mod upgrade;
mod verdicts;

use testbed::cluster::Cluster;
use testbed::lsf::Lsf;
use testbed::machine::{Cgroups, Platform};
use testbed::pbs::Complex;
use testbed::supplies::Root;

use crate::suite::{Named, Site, Suite, is_long};
use schedulers::{ByHand, Scheduler};

/// Returns the tests that every scheduler gets, followed by this scheduler's `own`.
fn under<S: Scheduler>(own: &[Named<fn(&Site)>]) -> Vec<Named<fn(&Site)>> {
    [&faults::tests::<S>(), &reused_ids::tests::<S>()[..], own].concat()
}

/// Adds the tests of a real scheduler, which are skipped if `lack` says what this machine is missing.
fn add<S: Scheduler>(
    suite: &mut Suite,
    lack: Option<&'static str>,
    group: &str,
    platform: &Platform,
    own: &[Named<fn(&Site)>],
) {
    suite.in_sandbox_unless(lack, group, platform, &under::<S>(own));
    // A guest gets its files when it boots, before the old release is among them.
    if !platform.in_guest {
        suite.in_sandbox_unless(lack.or(upgrade::lack()), group, platform, &upgrade::tests::<S>());
    }
    if platform.cgroups == Cgroups::V1 {
        suite.in_sandbox_unless(lack, group, platform, &lifted::tests::<S>());
    }
}

pub fn register(suite: &mut Suite) {
    for cgroups in [Cgroups::V1, Cgroups::V2] {
        let platform = Platform { root: Root::Debian13, cgroups, in_guest: !cgroups.is_mounted_here() };
        suite.in_sandbox("stress", &platform, crowd::TESTS);
        suite.in_sandbox("stress", &platform, verdicts::TESTS);
        suite.in_sandbox("stress::run", &platform, &under::<ByHand>(&[]));

        let platform = Platform::for_slurm(Root::Debian13, cgroups);
        if is_long() || !platform.in_guest {
            let own = if cgroups == Cgroups::V2 { faults::UNDER_SLURM_ON_V2 } else { &[] };
            add::<Cluster>(suite, None, "stress::slurm", &platform, own);
        }
        let platform = Platform { root: Root::Host, cgroups, in_guest: false };
        add::<Complex>(suite, crate::pbs::lack(), "stress::pbs", &platform, reused_ids::UNDER_PBS);
        add::<Lsf>(suite, crate::lsf::lack(), "stress::lsf", &platform, reused_ids::UNDER_LSF);
    }
}
