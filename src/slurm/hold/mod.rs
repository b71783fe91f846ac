//! Keeps Slurm off the GPUs that are drained or unhealthy, while the node's other GPUs take jobs.
//!
//! Slurm cannot drain one GPU, and kills a node's GPU jobs if their count changes. So those GPUs' units are given
//! to suspended jobs of root's, the holds. Whenever that cannot be done and confirmed, the whole node drains instead.

mod choice;
pub mod comment;
mod jobs;
pub mod keeper;
pub(super) mod notes;
mod pause;
mod review;
mod take;
mod usage;

use std::collections::BTreeSet;
use std::io;
use std::time::Duration;

use engine::node::outage::Outage;
use kernel::files::WriteError;
use kernel::lock::FileLock;
use model::inventory::{Gpu, Inventory, Outlook, UnitRef};

use super::controller::{Controller, ControllerError};
use super::gres::Gres;
use super::registration::{Registration, Reported};
use jobs::Jobs;
use notes::{MAX_LOSSES, Notes};
use review::Review;

/// How long to wait for another process that is taking holds. The health check does not wait so long.
const LOCK_TIMEOUT: Duration = Duration::from_secs(200);

/// Why the node's GPUs that are out cannot be held. The whole node drains then.
#[derive(Debug, thiserror::Error)]
pub enum Obstacle {
    #[error("the configuration has slurm.hold_gpus = false")]
    TurnedOff,
    #[error("slurmd has not loaded gpufence as gres/gpu")]
    NotLoaded,
    #[error("holds need Slurm 24.11 or later")]
    OldRelease,
    #[error("no other GPU is left")]
    NoGpuLeft,
    #[error("the node's partitions give out only whole nodes, or can be preempted")]
    WholeNodes,
    #[error("a hold would put off the reboot")]
    Reboot,
    #[error("the hold has been taken away {MAX_LOSSES} times in a day")]
    KeepsGettingLost,
    #[error("a hold needs a free CPU and 1 MiB of memory for a moment")]
    NoRoom,
    #[error("a hold would preempt a job")]
    WouldPreempt,
    #[error("no job can start on the node, which is {0}")]
    NotReady(String),
    #[error("job {0} was given no GPU")]
    NothingGiven(u32),
    /// The text of an obstacle that was met a short while ago. No hold is tried again so soon.
    #[error("{0}")]
    Recent(String),
    #[error("cannot start `gpufence {command}`: {0}", command = keeper::SUBCOMMAND)]
    NoKeeper(io::Error),
    #[error(transparent)]
    Unreadable(#[from] usage::Unreadable),
    #[error(transparent)]
    State(#[from] WriteError),
    #[error(transparent)]
    Controller(#[from] ControllerError),
}

/// Who reviews the holds, which decides what may be done.
#[derive(Clone, Copy, PartialEq)]
pub enum Occasion {
    /// A health check that has found no fault of the node. The keeper takes what is missing.
    SoundNode {
        /// Whether it is the first since the boot, before which the controller may count the node as down.
        is_after_boot: bool,
    },
    /// A health check that has drained the node for a fault of its own. Holds are only given back.
    FaultyNode,
    /// The background process that takes the missing holds.
    Keeper,
    /// `gpufence drain` or `resume`, which also try again whatever has failed before.
    Person,
}

/// How Slurm is kept off the GPUs that are out.
#[derive(Debug)]
pub enum Standing {
    /// Each of their units is held or still has its earlier job, or no GPU is out.
    Held,
    /// The node starts no job until another process has taken the holds.
    BeingTaken,
    /// The node is out for another reason, and can get its holds only when it is back. The text describes the GPUs.
    Postponed(String),
    /// The whole node is drained in place of the holds.
    NodeDrained(Obstacle),
}

/// A GPU that Slurm counts, and that no new job may have.
struct OutGpu<'a> {
    gpu: &'a Gpu,
    /// Slurm's numbers of its units.
    numbers: BTreeSet<usize>,
}

impl OutGpu<'_> {
    /// Says why it is out: who has drained it, what is wrong with it, or both.
    fn cause(&self) -> String {
        let problem = self.gpu.fault.as_deref().or(self.gpu.unhealthy.as_deref());
        Vec::from_iter(self.gpu.drain.as_deref().into_iter().chain(problem)).join("; ")
    }
}

/// Returns the GPUs of `inventory` that are drained or have a problem, and that Slurm counts among its `units`. If
/// those are unknown, any GPU that is meant for jobs may be counted.
fn out_gpus<'a>(inventory: &'a Inventory, units: Option<&[UnitRef]>) -> Vec<OutGpu<'a>> {
    let is_out = |gpu: &&Gpu| gpu.drain.is_some() || gpu.fault.is_some() || gpu.unhealthy.is_some();
    let with_numbers = |gpu: &'a Gpu| {
        let Some(units) = units else {
            return (!gpu.withheld && gpu.set_aside.is_none())
                .then(|| OutGpu { gpu, numbers: BTreeSet::new() });
        };
        let numbers: BTreeSet<_> =
            (0..units.len()).filter(|&number| units[number].gpu.pci == gpu.pci).collect();
        (!numbers.is_empty()).then_some(OutGpu { gpu, numbers })
    };
    inventory.gpus.iter().filter(is_out).filter_map(with_numbers).collect()
}

/// Describes the GPUs that are `out` for the node's reason, with those of one cause together, as in `gpu1, gpu3: CAUSE`.
fn describe(out: &[OutGpu]) -> String {
    let causes: BTreeSet<_> = out.iter().map(OutGpu::cause).collect();
    let with_names = |cause: String| {
        let names = out.iter().filter(|out| out.cause() == cause).map(|out| out.gpu.name.as_str());
        format!("{}: {cause}", Vec::from_iter(names).join(", "))
    };
    Vec::from_iter(causes.into_iter().map(with_names)).join("; ")
}

/// Returns the cause and the kind of the node's drain for the GPUs that are `out`, which `obstacle` keeps from being
/// held. Where no hold will ever be made, a fault that may pass takes the node out as one of its own would.
fn outage_for(out: &[OutGpu], obstacle: &Obstacle) -> (String, Outage) {
    use Obstacle::{NoGpuLeft, NotLoaded, OldRelease, TurnedOff, WholeNodes};
    let waits_for_a_person = |out: &OutGpu| out.gpu.drain.is_some() || out.gpu.outlook == Outlook::Damaged;
    if matches!(obstacle, TurnedOff | NotLoaded | OldRelease | NoGpuLeft | WholeNodes)
        && !out.iter().any(waits_for_a_person)
    {
        (describe(out), Outage::UntilItPasses)
    } else {
        (format!("{}; it cannot be held, since {obstacle}", describe(out)), Outage::UntilGpuIsHeld)
    }
}

/// Brings Slurm in line with the GPUs of `inventory` that are out now: gives back the holds that are no longer needed,
/// has the missing ones taken, drains or undrains the node for them, and sets its comment. On a node with nothing out
/// and nothing left over, Slurm is not asked. It fails if the controller cannot be asked, or cannot drain the node.
pub fn settle(
    controller: &Controller,
    inventory: &Inventory,
    occasion: Occasion,
) -> Result<Standing, Obstacle> {
    let engine = &controller.machine.engine;
    let registration = Registration::load(engine);
    let reported = registration.as_ref().and_then(|registration| registration.reported.as_ref());
    let units = reported.map(Reported::units).unwrap_or_default();
    // In audit mode no GPU counts as out.
    let is_audit = controller.machine.config.slurm.is_audit();
    let counted = if is_audit { Some(&[][..]) } else { registration.is_some().then_some(&units[..]) };
    let out = out_gpus(inventory, counted);
    let is_clean = || Notes::load(engine).is_clean && !pause::may_have_begun(engine);
    if out.is_empty() && (inventory.is_empty() || (is_clean() && controller.is_known_in_service())) {
        return Ok(Standing::Held);
    }
    let can_wait = matches!(occasion, Occasion::Keeper | Occasion::Person);
    let timeout = if can_wait { LOCK_TIMEOUT } else { Duration::from_secs(2) };
    let _lock =
        match FileLock::exclusive(&pause::folder(engine).join("review.lock"), engine.time_for(timeout)) {
            Err(busy) if busy.is_timeout() && !can_wait => {
                // The other process may not know of all that is out, so the keeper reviews the holds again after it.
                pause::request(engine, pause::NO_JOB)?;
                return keeper::start(engine).map(|()| Standing::BeingTaken).map_err(Obstacle::NoKeeper);
            }
            // A full or read-only /run must not keep the node from draining.
            Err(error) if !error.is_timeout() => None,
            lock => Some(lock?),
        };
    // A drain may have begun or ended while the lock was awaited.
    let mut inventory = inventory.clone();
    engine.mark_drains(&mut inventory);
    let out = out_gpus(&inventory, counted);
    let configured = registration.as_ref().and_then(|known| known.gres.as_deref()).map(Gres::parse_list);
    let review = Review {
        controller,
        occasion,
        jobs: Jobs { commands: &controller.commands, units: &units },
        has_types: configured.iter().flatten().any(|gres| gres.is_gpu() && gres.type_name.is_some()),
        wanted: out.iter().flat_map(|out| &out.numbers).copied().collect(),
        out: &out,
    };
    review.run()
}

/// Returns the ids of the jobs to which Slurm has given a unit of one of `gpus`, except our holds. Such a job may have
/// no process yet.
pub fn jobs_on(controller: &Controller, gpus: &[&Gpu]) -> Result<Vec<u32>, Obstacle> {
    let reported =
        Registration::load(&controller.machine.engine).and_then(|registration| registration.reported);
    let units = reported.as_ref().map(Reported::units).unwrap_or_default();
    let jobs = Jobs { commands: &controller.commands, units: &units };
    let is_of_these_gpus =
        |number: usize| units.get(number).is_some_and(|unit| gpus.iter().any(|gpu| gpu.pci == unit.gpu.pci));
    let mut found = Vec::new();
    for id in jobs.other_ids()? {
        if jobs.show(id)?.usage.units().any(is_of_these_gpus) {
            found.push(id);
        }
    }
    Ok(found)
}
