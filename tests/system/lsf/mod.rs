//! The elim, the hooks and the service: on a real volclava, and on a stand-in for IBM's LSF.

mod drains;
mod elim;
pub mod ibm;
mod ibm_sites;
mod set_up;
mod several_hosts;
pub mod stand_in;
mod volclava;

use testbed::lsf;
use testbed::machine::{Cgroups, Platform};
use testbed::supplies::Root;

use crate::suite::Suite;

const NOT_INSTALLED: &str = "volclava is not installed: there is no LSF_SERVERDIR or /opt/volclava";

pub fn lack() -> Option<&'static str> {
    lsf::installation().is_none().then_some(NOT_INSTALLED)
}

pub fn register(suite: &mut Suite) {
    for cgroups in [Cgroups::V1, Cgroups::V2] {
        let platform = Platform { root: Root::Debian13, cgroups, in_guest: !cgroups.is_mounted_here() };
        suite.in_sandbox("lsf_stand_in", &platform, stand_in::TESTS);
        suite.in_sandbox("lsf_stand_in", &platform, ibm_sites::ON_BOTH_VERSIONS);
        if cgroups == Cgroups::V2 {
            suite.in_sandbox("lsf_stand_in", &platform, ibm_sites::IN_IBMS_TREE);
            suite.in_sandbox("lsf_stand_in", &platform, stand_in::IN_IBMS_TREE);
        }
        if cgroups == Cgroups::for_slurm_here() {
            suite.in_sandbox("lsf_elim", &platform, elim::TESTS);
            suite.in_sandbox("lsf_stand_in", &platform, ibm_sites::ON_ONE_VERSION);
        }
        let platform = Platform { root: Root::Host, cgroups, in_guest: false };
        suite.in_sandbox_unless(lack(), "lsf", &platform, volclava::TESTS);
        suite.in_sandbox_unless(lack(), "lsf", &platform, several_hosts::TESTS);
        if cgroups == Cgroups::for_slurm_here() {
            suite.in_sandbox_unless(lack(), "lsf", &platform, drains::TESTS);
            suite.in_sandbox_unless(lack(), "lsf", &platform, set_up::TESTS);
        }
    }
    let platform = Platform { root: Root::Debian13, cgroups: Cgroups::SystemdOnV1, in_guest: true };
    suite.in_sandbox("lsf_stand_in", &platform, stand_in::UNDER_SYSTEMD);
}
