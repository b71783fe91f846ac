//! Slurm's side of the health check, which slurmd starts as its `HealthCheckProgram`.

use std::time::Duration;

use engine::discover::may_have_gpus;
use engine::node::outage::NodeHealth;
use kernel::fence::{Hierarchy, delegation};

use super::cgroups;
use super::controller::{Controller, ControllerError};
use crate::machine::Machine;

/// How long the whole health check may wait. slurmd kills it after 60 s.
pub const TIMEOUT: Duration = Duration::from_secs(58);
/// How much of that the look at the node may take. The rest is kept for telling the controller.
pub const LOOK_TIMEOUT: Duration = Duration::from_secs(50);

/// On cgroup v1, keeps systemd from lifting the fences of slurmd's jobs, by a drop-in for slurmd's unit, and puts back
/// those that it has lifted already. It does nothing in audit mode or on a node without GPUs, and never fails.
pub fn protect_fences(machine: &Machine) {
    if !machine.config.slurm.is_audit() && may_have_gpus() {
        // slurmd has started this process, so both are in the same systemd unit.
        delegation::ensure(std::process::id(), machine.engine.time_for(delegation::SYSTEMCTL_TIMEOUT));
        Hierarchy::find().iter().for_each(cgroups::restore_lifted);
    }
}

/// Drains the node for any fault, since Slurm cannot drain one GPU. A fine node is undrained if that is due, or drained
/// for a lasting fault that no drain has shown yet. A suspect node, or a faulty one in audit mode, is left as it is,
/// but the wait for its return starts anew.
pub fn act_on(health: NodeHealth, machine: &Machine) -> Result<(), ControllerError> {
    let controller = Controller::of(machine);
    match health {
        NodeHealth::Fine => controller.undrain_if_due(),
        NodeHealth::Faulty { cause, outage } if !machine.config.slurm.is_audit() => {
            controller.drain(&cause, outage)
        }
        NodeHealth::Faulty { .. } | NodeHealth::Suspect => {
            machine.engine.note_fault();
            Ok(())
        }
    }
}
