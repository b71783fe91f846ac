//! In slurmstepd: what Slurm has said about its one step, and which units that step holds.
//!
//! The units are read from Slurm's device list, which also covers shard and MPS jobs and the extern step. Nothing
//! comes from the job's environment.

use std::collections::BTreeSet;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard};
use std::time::Duration;

use engine::admission::StepFence;
use engine::discover::may_have_gpus;
use engine::{Engine, Refusal};
use kernel::fence::Cgroup;
use model::grant::{Grant, Variable};
use model::inventory::Unit;

use super::plan::Plan;
use super::slurm_data::Devices;
use super::spank::Context;
use super::verdicts::Verdicts;
use crate::config::Config;
use crate::ffi;

/// What is wrong when Slurm makes no device cgroups.
pub const NEEDS_DEVICE_CGROUP: &str = "jobs cannot be fenced without task/cgroup in slurm.conf's TaskPlugin and ConstrainDevices=yes in cgroup.conf";
/// How long the engine may wait in all for one task. Telling the controller of a refusal has timeouts of its own.
const HOOK_TIMEOUT: Duration = Duration::from_secs(15);

/// What the engine has done to this step's cgroup.
pub static FENCE: LazyLock<StepFence> = LazyLock::new(StepFence::default);

/// For each of the node's offered units, in their order, whether it is held.
pub type Held = Vec<bool>;

/// What Slurm's calls have shown so far. They all come from one thread.
#[derive(Default)]
pub struct Facts {
    /// Whether plugstack.conf loads this library as the guard.
    pub has_guard: bool,
    /// Whether slurmd has not loaded gpufence yet, and the step's job was running here before the set-up.
    pub predates_set_up: bool,
    /// Whether Slurm has asked for the devices, which it does only when it gives the step a device cgroup.
    pub has_device_cgroup: bool,
    /// Whether the controller has been told of a refusal already.
    pub was_refused: bool,
    /// How many GPUs the controller has given the step. Shards are not counted.
    pub promised_gpus: u64,
    /// Slurm's numbers of the step's GPUs, as it gave them before the step had a cgroup.
    announced: BTreeSet<usize>,
    /// What the whole step holds, and the memory through which its tasks learn that they were fenced.
    prepared: Option<(Held, Verdicts)>,
    /// In a task: for each of the step's units in Slurm's order, whether `--gpu-bind` chose it.
    pub binding: Vec<bool>,
}

/// Returns what is known of this step, locked for as long as the result is kept.
pub fn facts() -> MutexGuard<'static, Facts> {
    static FACTS: LazyLock<Mutex<Facts>> = LazyLock::new(Mutex::default);
    ffi::lock(&FACTS)
}

/// Returns the engine for one of Slurm's calls, with a deadline that starts now. All calls share one listing of `/dev`.
pub fn engine() -> Engine {
    static ENGINE: LazyLock<Engine> = LazyLock::new(Engine::live);
    ENGINE.within(HOOK_TIMEOUT)
}

/// What gpufence has to do for this step.
pub enum Duty {
    /// Nothing, since the node has no GPUs or the step is still stock Slurm's.
    None,
    /// Log what it would do, and leave stock Slurm in charge.
    Audit(Arc<Plan>),
    /// Fence the step.
    Enforce(Arc<Plan>),
}

/// Decides from slurmd's plan what gpufence has to do for this step. Without a plan it fails if the node may have GPUs
/// and is not configured for audit mode, unless the job was running before the set-up. Otherwise there is no duty.
pub fn duty() -> Result<Duty, Refusal> {
    // slurmstepd reads plugstack.conf anew, so it has the guard before slurmd has been restarted.
    let is_audit = || Config::of_site(&engine()).slurm.is_audit();
    match Plan::current() {
        Ok(plan) if plan.inventory.is_empty() => Ok(Duty::None),
        Ok(plan) if plan.is_audit => Ok(Duty::Audit(plan)),
        Ok(plan) => Ok(Duty::Enforce(plan)),
        Err(_) if facts().predates_set_up => Ok(Duty::None),
        Err(no_plan) if may_have_gpus() && !is_audit() => Err(Refusal::blaming_node(no_plan)),
        Err(_) => Ok(Duty::None),
    }
}

/// Adds `indices`, Slurm's numbers of the job's or step's GPUs, to those noted before, and replaces the promised count
/// with `count`, or 0 for a `no_consume` GRES. The early fence uses the numbers, and admission the count.
pub fn note_allocation(indices: &[i64], count: u64) {
    /// What Slurm gives in place of a count for a `no_consume` GRES.
    const NOT_CONSUMED: u64 = u64::MAX - 2;
    let mut facts = facts();
    facts.promised_gpus = if count == NOT_CONSUMED { 0 } else { count };
    facts.announced.extend(indices.iter().map(|&index| index as usize));
}

/// Returns the most that the step can hold, as far as is known before Slurm has marked its devices: the offered units
/// whose numbers were noted. If none was noted and the node may have shards or MPS, it is all offered units.
pub fn announced_grant(plan: &Plan) -> Grant<'_> {
    let (indices, numbering) = (facts().announced.clone(), Devices::current().numbering);
    let may_hold_shares = indices.is_empty() && !plan.has_no_shares;
    let may_hold = |unit: &Unit| {
        may_hold_shares || numbering.index_of(unit).is_some_and(|index| indices.contains(&index))
    };
    Grant::new(&plan.inventory, plan.inventory.offered().into_iter().filter(|found| may_hold(found.unit)))
}

/// Notes what the whole step holds, and sets up the memory that it shares with its tasks. Call this before the first
/// task is forked, since Slurm's device list shows a task's share from then on. It fails if the step has no device
/// cgroup or task count, or if the memory cannot be mapped.
pub fn prepare(context: &Context, plan: &Plan) -> Result<(), Refusal> {
    let held = allocated(plan, &Devices::current())?;
    let verdicts = Verdicts::new(context.task_count()?, held.len()).map_err(|error| {
        Refusal::blaming_job(format!("cannot map memory to share with the step's tasks: {error}"))
    })?;
    facts().prepared = Some((held, verdicts));
    Ok(())
}

/// Returns, for each offered unit, whether Slurm has marked it in `devices` for the step or task that it restricted
/// last. Units are matched by device number, never by position. It fails if the step has no device cgroup.
pub fn allocated(plan: &Plan, devices: &Devices) -> Result<Held, Refusal> {
    if !facts().has_device_cgroup {
        return Err(Refusal::blaming_node(NEEDS_DEVICE_CGROUP));
    }
    let is_held = |unit: &Unit| unit.unshared_files().any(|file| devices.allocated.contains(&file.number()));
    Ok(plan.inventory.offered().iter().map(|offered| is_held(offered.unit)).collect())
}

/// Returns the grant of the offered units that `held` marks.
pub fn grant<'a>(plan: &'a Plan, held: &[bool]) -> Grant<'a> {
    let offered = plan.inventory.offered().into_iter().zip(held);
    Grant::new(&plan.inventory, offered.filter(|(_, held)| **held).map(|(unit, _)| unit))
}

/// Returns the grant of the whole step, as [`prepare`] has noted it. It fails if that has not succeeded.
pub fn prepared_grant(plan: &Plan) -> Result<Grant<'_>, Refusal> {
    let held = facts().prepared.as_ref().map(|(held, _)| grant(plan, held));
    held.ok_or_else(|| {
        Refusal::blaming_job("the step's GPUs could not be noted before its tasks were started")
    })
}

/// Returns the step's cgroup. slurmstepd is in `step_N` on cgroup v1, and in `step_N/slurm` on v2. It fails anywhere
/// else, since no other cgroup is ours to change.
pub fn cgroup(engine: &Engine) -> Result<Cgroup, Refusal> {
    let own = engine.kernel().cgroup_of(std::process::id())?;
    let found = [Some(own.clone()), own.parent()]
        .into_iter()
        .flatten()
        .find(|cgroup| cgroup.name().starts_with("step_"));
    found.ok_or_else(|| {
        Refusal::blaming_node(format!(
            "slurmstepd is in {}, which is not a step's cgroup",
            own.path.display()
        ))
    })
}

/// Tells the task, through shared memory, that it has been checked and which units it holds. It does nothing if the
/// step was not prepared, and fails only if Slurm does not give the task's index.
pub fn note_task_checked(context: &Context, held: &[bool]) -> Result<(), Refusal> {
    let task = context.task_index()?;
    if let Some((_, verdicts)) = &facts().prepared {
        verdicts.record_fenced(task, held);
    }
    Ok(())
}

/// In the task: returns its GPU variables, or `None` unless slurmstepd has checked it. If `--gpu-bind` chose some of
/// the units that it can open, the variables point at those.
pub fn task_variables(context: &Context, plan: &Plan) -> Option<Vec<Variable>> {
    let facts = facts();
    let (_, verdicts) = facts.prepared.as_ref()?;
    let open = grant(plan, &verdicts.held_by(context.task_index().ok()?)?);
    // With `allow-task-sharing` a task opens all of its step's units, and only the variables bind it.
    let bound = if facts.binding.len() == open.units().len() && facts.binding.contains(&true) {
        let (numbering, mut units) = (Devices::current().numbering, open.units().to_vec());
        units.sort_by_key(|held| numbering.index_of(held.unit));
        let chosen = units.into_iter().zip(&facts.binding).filter(|(_, chosen)| **chosen);
        Grant::new(&plan.inventory, chosen.map(|(held, _)| held))
    } else {
        open.clone()
    };
    Some(open.variables(&bound, plan.mask_style()))
}
