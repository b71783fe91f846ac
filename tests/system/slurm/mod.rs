//! The plugin in a real slurmd, with jobs run by an ordinary user.

mod faults;
mod jobs;
mod other_gres;
mod registration;

use testbed::machine::{Cgroups, Platform};
use testbed::supplies::Root;

use crate::suite::Suite;

pub fn register(suite: &mut Suite) {
    let own = std::env::var_os("GPUFENCE_TEST_SLURM_ROOTS").unwrap_or_default();
    let own = std::env::split_paths(&own).filter(|path| path.is_absolute()).map(Root::Own);
    for root in [Root::Debian12, Root::Debian13].into_iter().chain(own) {
        for cgroups in [Cgroups::V1, Cgroups::V2] {
            let platform = Platform::for_slurm(root.clone(), cgroups);
            for tests in [jobs::TESTS, other_gres::TESTS, faults::AT_LAUNCH] {
                suite.in_sandbox("slurm", &platform, tests);
            }
            // What slurmd tells the controller does not depend on the cgroup version, and a guest is slow.
            if !platform.in_guest {
                suite.in_sandbox("slurm", &platform, registration::TESTS);
                suite.in_sandbox("slurm", &platform, faults::AT_START);
            }
        }
    }
}
