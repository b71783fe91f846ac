//! The plugin in a real slurmd, with jobs run by an ordinary user.

mod beside_stock;
mod boot;
mod drain_page;
mod drains;
mod faults;
mod fence_first;
mod jobs;
mod other_gres;
mod outages;
mod queue;
mod registration;
mod runbook;
mod running_jobs;
mod site_config;
mod switching;
mod vendor_features;

use testbed::machine::{Cgroups, Platform};
use testbed::supplies::Root;

use crate::suite::Suite;

pub fn roots() -> Vec<Root> {
    let own = std::env::var_os("GPUFENCE_TEST_SLURM_ROOTS").unwrap_or_default();
    let own = std::env::split_paths(&own).filter(|path| path.is_absolute()).map(Root::Own);
    [Root::Debian12, Root::Debian13].into_iter().chain(own).collect()
}

pub fn register(suite: &mut Suite) {
    suite.plain("slurm", site_config::TESTS);
    for root in roots() {
        let without_detectors =
            matches!(root, Root::Own(_)).then_some("it needs Debian's NVML and ROCm SMI plugins");
        for cgroups in [Cgroups::V1, Cgroups::V2] {
            let platform = Platform::for_slurm(root.clone(), cgroups);
            // A guest is slow, so `make soak` runs most of its tests.
            let is_brief = platform.in_guest && !crate::suite::is_long();
            if is_brief && root == Root::Debian12 {
                suite.in_sandbox("slurm", &platform, &jobs::TESTS[..1]);
                continue;
            }
            for tests in [jobs::TESTS, other_gres::TESTS, faults::AT_LAUNCH, fence_first::TESTS] {
                suite.in_sandbox("slurm", &platform, if is_brief { &tests[..1] } else { tests });
            }
            suite.in_sandbox_unless(without_detectors, "slurm", &platform, vendor_features::CLOCKS);
            if cgroups == Cgroups::V1 {
                suite.in_sandbox("slurm", &platform, running_jobs::ON_V1);
            }
            // What slurmd tells the controller does not depend on the cgroup version, and a guest is slow.
            if !platform.in_guest {
                for tests in [
                    registration::TESTS,
                    faults::AT_START,
                    switching::ONE_NODE,
                    queue::TESTS,
                    boot::TESTS,
                    running_jobs::TESTS,
                    outages::TESTS,
                ] {
                    // `make soak` runs the rest on the older release.
                    let is_brief = root == Root::Debian12 && !crate::suite::is_long();
                    suite.in_sandbox("slurm", &platform, if is_brief { &tests[..2] } else { tests });
                }
                suite.in_sandbox_unless(without_detectors, "slurm", &platform, beside_stock::TESTS);
            }
        }
        suite.in_sandbox("slurm", &Platform::for_slurm(root, Cgroups::V1), switching::TWO_NODES);
    }
    let here = Platform::for_slurm(Root::Debian13, Cgroups::for_slurm_here());
    suite.in_sandbox("slurm", &here, vendor_features::ACCOUNTING);
    suite.in_sandbox("slurm", &here, drains::BRIEF);
    suite.in_sandbox("slurm", &here, drain_page::TESTS);
    suite.in_sandbox("slurm", &here, runbook::TESTS);
    if crate::suite::is_long() {
        suite.in_sandbox("slurm", &here, drains::WITH_A_DATABASE);
        suite.in_sandbox("slurm", &here, drains::LONG);
        suite.in_sandbox(
            "slurm",
            &Platform::for_slurm(Root::Debian12, Cgroups::for_slurm_here()),
            drains::ON_22_05,
        );
    }
    suite.in_sandbox("slurm", &here, boot::ON_ONE_PLATFORM);
    suite.in_sandbox("slurm", &Platform::for_slurm(Root::Debian13, Cgroups::Systemd), boot::UNDER_SYSTEMD);
}
