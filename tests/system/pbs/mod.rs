//! The hook in a real MoM, with jobs run by an ordinary user; and without PBS, on a stand-in for it.

mod as_submitted;
mod closeness;
mod drains;
mod faults;
mod jobs;
mod outages;
mod set_up;
mod site_scripts;
mod stand_in;
mod vnodes;

use std::process::Command;

use testbed::hardware::Hardware;
use testbed::machine::{Cgroups, Platform};
use testbed::pbs::{self, Complex};
use testbed::supplies::Root;

use crate::suite::{Site, Suite};

const NOT_INSTALLED: &str = "PBS is not installed: there is no PBS_EXEC, /etc/pbs.conf or /opt/pbs";

pub fn lack() -> Option<&'static str> {
    pbs::installation().is_none().then_some(NOT_INSTALLED)
}

pub fn register(suite: &mut Suite) {
    for cgroups in [Cgroups::V1, Cgroups::V2] {
        let platform = Platform { root: Root::Debian13, cgroups, in_guest: !cgroups.is_mounted_here() };
        suite.in_sandbox("pbs_stand_in", &platform, stand_in::TESTS);
        if cgroups == Cgroups::V2 {
            suite.in_sandbox("pbs_stand_in", &platform, stand_in::ON_V2);
        }

        let platform = Platform { root: Root::Host, cgroups, in_guest: false };
        let valgrind = Command::new("valgrind").arg("--version").output();
        suite.in_sandbox_unless(
            valgrind.err().map(|_| "valgrind is not installed"),
            "c_api",
            &platform,
            stand_in::UNDER_VALGRIND,
        );
        let lack = lack();
        suite.in_sandbox_unless(lack, "pbs", &platform, jobs::TESTS);
        suite.in_sandbox_unless(lack, "pbs", &platform, faults::TESTS);
        suite.in_sandbox_unless(lack, "pbs", &platform, as_submitted::TESTS);
        suite.in_sandbox_unless(lack, "pbs", &platform, closeness::TESTS);
        suite.in_sandbox_unless(lack, "pbs", &platform, site_scripts::TESTS);
        // What the server is told does not depend on the cgroup version, and pbs_cgroups knows only v1.
        if cgroups == Cgroups::for_slurm_here() {
            suite.in_sandbox_unless(lack, "pbs", &platform, vnodes::TESTS);
            suite.in_sandbox_unless(lack, "pbs", &platform, drains::TESTS);
            suite.in_sandbox_unless(lack, "pbs", &platform, set_up::TESTS);
        }
        if cgroups == Cgroups::V1 {
            suite.in_sandbox_unless(lack, "pbs", &platform, jobs::BESIDE_THE_STOCK_HOOK);
            suite.in_sandbox_unless(lack, "pbs", &platform, closeness::BESIDE_THE_STOCK_HOOK);
            suite.in_sandbox_unless(lack, "pbs", &platform, outages::TESTS);
        }
    }
}

fn complex(site: &Site, hardware: &Hardware) -> Complex {
    Complex::start(site.machine(hardware))
}
