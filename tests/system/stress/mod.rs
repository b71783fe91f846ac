//! One claim under every fault: no job opens a GPU that is not its own, no unit is lost or held twice,
//! and no daemon dies. `make test` runs a short, seeded form, and `make soak` the long one.

mod crowd;
mod faults;
mod schedulers;
mod verdicts;

use testbed::cluster::Cluster;
use testbed::lsf::Lsf;
use testbed::machine::{Cgroups, Platform};
use testbed::pbs::Complex;
use testbed::supplies::Root;

use crate::suite::{Suite, is_long};
use schedulers::ByHand;

pub fn register(suite: &mut Suite) {
    for cgroups in [Cgroups::V1, Cgroups::V2] {
        let platform = Platform { root: Root::Debian13, cgroups, in_guest: !cgroups.is_mounted_here() };
        suite.in_sandbox("stress", &platform, crowd::TESTS);
        suite.in_sandbox("stress", &platform, verdicts::TESTS);
        suite.in_sandbox("stress::run", &platform, &faults::tests::<ByHand>());

        let platform = Platform::for_slurm(Root::Debian13, cgroups);
        if is_long() || !platform.in_guest {
            suite.in_sandbox("stress::slurm", &platform, &faults::tests::<Cluster>());
        }
        let platform = Platform { root: Root::Host, cgroups, in_guest: false };
        suite.in_sandbox_unless(crate::pbs::lack(), "stress::pbs", &platform, &faults::tests::<Complex>());
        suite.in_sandbox_unless(crate::lsf::lack(), "stress::lsf", &platform, &faults::tests::<Lsf>());
    }
}
