//! Slurm's side of the health check, which slurmd starts as its `HealthCheckProgram`.

use std::time::Duration;

use engine::discover::may_have_gpus;
use engine::node::outage::{NodeHealth, Outage};
use kernel::fence::{Hierarchy, delegation};
use model::inventory::Inventory;

use super::cgroups;
use super::controller::{Controller, is_drained_for_gpus};
use super::hold::{self, Obstacle, Occasion, Standing};
use crate::machine::Machine;

/// How long the whole health check may wait. slurmd kills it after 60 s.
pub const TIMEOUT: Duration = Duration::from_secs(58);
/// How much of that time checking the node may take. The rest is kept for telling the controller.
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

/// Tells Slurm what a health check has found. A fault of the node drains it, and the GPUs that are out are held. A
/// fine node is undrained if that is due. A suspect node is not, and the wait for its return starts anew. `if_sound`
/// is the occasion for a node without a fault of its own.
///
/// In audit mode nothing is taken out, and what an earlier mode has taken out comes back as usual.
pub fn act_on(
    health: NodeHealth,
    inventory: &Inventory,
    controller: &Controller,
    if_sound: Occasion,
) -> Result<Standing, Obstacle> {
    let machine = controller.machine;
    match &health {
        NodeHealth::Faulty(cause) if !machine.config.slurm.is_audit() => {
            controller.drain(cause, Outage::UntilItPasses)?;
            return hold::settle(controller, inventory, Occasion::FaultyNode);
        }
        NodeHealth::Faulty(_) | NodeHealth::Suspect => machine.engine.note_fault(),
        NodeHealth::Fine => {}
    }
    let standing = hold::settle(controller, inventory, if_sound)?;
    match &standing {
        _ if health != NodeHealth::Fine => {}
        Standing::Held => controller.undrain_if_due(None)?,
        Standing::Postponed(gpus) => {
            // The node must not come back without its holds, so its drain first becomes one for the GPUs.
            controller.undrain_if_due(Some(gpus))?;
            if is_drained_for_gpus(&controller.commands.show_node()?) {
                return hold::settle(controller, inventory, if_sound);
            }
        }
        Standing::BeingTaken | Standing::NodeDrained(_) => {}
    }
    Ok(standing)
}
