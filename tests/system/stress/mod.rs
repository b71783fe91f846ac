//! One claim under every fault: no job opens a GPU that is not its own, no unit is lost or held twice,
//! and no daemon dies. `make test` runs a short, seeded form, and `make soak` the long one.

mod crowd;
mod faults;
mod reused_ids;
mod schedulers;
mod trial;
mod verdicts;

use testbed::cluster::Cluster;
use testbed::lsf::Lsf;
use testbed::machine::{Cgroups, Platform};
use testbed::pbs::Complex;
use testbed::supplies::Root;

use crate::suite::{Named, Site, Suite, is_long};
use schedulers::{ByHand, Scheduler};

/// What every scheduler is put through, and what only this one is.
fn under<S: Scheduler>(own: &[Named<fn(&Site)>]) -> Vec<Named<fn(&Site)>> {
    [&faults::tests::<S>(), &reused_ids::tests::<S>()[..], own].concat()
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
            suite.in_sandbox("stress::slurm", &platform, &under::<Cluster>(own));
        }
        let platform = Platform { root: Root::Host, cgroups, in_guest: false };
        let (of_pbs, of_lsf) = (under::<Complex>(reused_ids::UNDER_PBS), under::<Lsf>(reused_ids::UNDER_LSF));
        suite.in_sandbox_unless(crate::pbs::lack(), "stress::pbs", &platform, &of_pbs);
        suite.in_sandbox_unless(crate::lsf::lack(), "stress::lsf", &platform, &of_lsf);
    }
}
