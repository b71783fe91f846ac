//! In slurmstepd: what its one step holds.
//!
//! That is read from Slurm's device list, which covers shard and MPS jobs and the extern step too.
//! Nothing comes from the job's environment.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use super::plan::Plan;
use super::refusal::{NEEDS_DEVICE_CGROUP, Refusal};
use super::slurm_data::Devices;
use super::spank::Context;
use super::verdicts::Verdicts;
use crate::config::Config;
use crate::fence::{self, Cgroup, FenceError, Hierarchy};
use crate::grant::{Grant, Rules, Variable};
use crate::inventory::{Outlook, Unit};
use crate::ledger::{self, Entry, Job, Scheduler, Seat};
use crate::{discover, ffi, node};

/// For each of the node's offered units, whether it is held.
pub type Held = Vec<bool>;

/// Slurm calls us from one thread.
static STEP: Mutex<Step> = Mutex::new(Step {
    guard_is_loaded: false,
    has_device_cgroup: false,
    was_refused: false,
    gpu_count: 0,
    announced: BTreeSet::new(),
    applied: None,
    prepared: None,
    binding: Vec::new(),
});

struct Step {
    guard_is_loaded: bool,
    has_device_cgroup: bool,
    was_refused: bool,
    /// By the controller's count, which leaves out shards.
    gpu_count: u64,
    /// Slurm's numbers of the step's GPUs, as told before it has a cgroup.
    announced: BTreeSet<usize>,
    /// The rules that were last put on the step's cgroup.
    applied: Option<Rules>,
    /// What the whole step holds, and what each task was found to.
    prepared: Option<(Held, Verdicts)>,
    /// In a task: for each of the step's units in Slurm's order, whether `--gpu-bind` chose it.
    binding: Vec<bool>,
}

fn step() -> MutexGuard<'static, Step> {
    ffi::lock(&STEP)
}

pub enum Duty {
    /// The node has no GPUs.
    None,
    Audit(Arc<Plan>),
    Enforce(Arc<Plan>),
}

pub fn duty() -> Result<Duty, Refusal> {
    // slurmstepd reads plugstack.conf anew, so it has the guard before slurmd has been restarted.
    let is_audit = || Config::of_site().slurm.is_audit();
    match Plan::current() {
        Ok(plan) if plan.inventory.is_empty() => Ok(Duty::None),
        Ok(plan) if plan.is_audit => Ok(Duty::Audit(plan)),
        Ok(plan) => Ok(Duty::Enforce(plan)),
        Err(reason) if discover::may_have_gpus() && !is_audit() => Err(Refusal::Node(reason)),
        Err(_) => Ok(Duty::None),
    }
}

pub fn note_guard_loaded() {
    step().guard_is_loaded = true;
}

pub fn is_guard_loaded() -> bool {
    step().guard_is_loaded
}

pub fn note_allocation(indices: &[i64], count: u64) {
    // Slurm's mark for a `no_consume` GRES, in place of a count.
    const NOT_CONSUMED: u64 = u64::MAX - 2;
    let mut step = step();
    step.gpu_count = if count == NOT_CONSUMED { 0 } else { count };
    step.announced.extend(indices.iter().map(|&index| index as usize));
}

/// The most that the step can hold, as far as is known before Slurm has marked its devices.
pub fn announced_grant(plan: &Plan) -> Grant<'_> {
    let (indices, numbering) = (step().announced.clone(), Devices::current().numbering);
    let may_hold_shares = indices.is_empty() && !plan.has_no_shares;
    let may_hold = |unit: &Unit| {
        may_hold_shares || numbering.index_of(unit).is_some_and(|index| indices.contains(&index))
    };
    Grant::new(&plan.inventory, plan.inventory.offered().into_iter().filter(|held| may_hold(held.unit)))
}

/// Puts `rules` on the step's own cgroup, unless it has just those already.
pub fn apply(cgroup: &Cgroup, rules: Rules) -> Result<(), FenceError> {
    if step().applied.as_ref() != Some(&rules) {
        fence::apply(cgroup, &rules)?;
        step().applied = Some(rules);
    }
    Ok(())
}

pub fn note_binding(binding: Vec<bool>) {
    step().binding = binding;
}

/// Slurm asks for the devices only when it gives the step a device cgroup. Returns whether this is the first time.
pub fn note_device_cgroup() -> bool {
    !std::mem::replace(&mut step().has_device_cgroup, true)
}

pub fn is_first_refusal() -> bool {
    !std::mem::replace(&mut step().was_refused, true)
}

pub fn prepare(context: &Context, plan: &Plan) -> Result<(), Refusal> {
    let held = allocated(plan)?;
    let verdicts = Verdicts::new(context.task_count()?, held.len())
        .map_err(|error| Refusal::Job(format!("cannot map memory: {error}")))?;
    step().prepared = Some((held, verdicts));
    Ok(())
}

/// To what Slurm restricted last: the step, or one of its tasks. Devices are matched by number, never by position.
pub fn allocated(plan: &Plan) -> Result<Held, Refusal> {
    if !step().has_device_cgroup {
        return Err(Refusal::Node(NEEDS_DEVICE_CGROUP.to_owned()));
    }
    let allocated = Devices::current().allocated;
    let is_held = |unit: &Unit| unit.unshared_files().any(|file| allocated.contains(&file.number()));
    Ok(plan.inventory.offered().iter().map(|held| is_held(held.unit)).collect())
}

pub fn grant<'a>(plan: &'a Plan, held: &[bool]) -> Grant<'a> {
    let offered = plan.inventory.offered().into_iter().zip(held);
    Grant::new(&plan.inventory, offered.filter(|(_, held)| **held).map(|(unit, _)| unit))
}

/// Of the whole step.
pub fn whole_grant<'a>(context: &Context, plan: &'a Plan) -> Result<Grant<'a>, Refusal> {
    // The extern step has no task, only processes that it adopts later.
    if context.is_extern_step() {
        return Ok(grant(plan, &allocated(plan)?));
    }
    let held = step().prepared.as_ref().map(|(held, _)| grant(plan, held));
    held.ok_or_else(|| {
        allocated(plan).err().unwrap_or_else(|| Refusal::Job("the step could not be prepared".to_owned()))
    })
}

/// Checks that the node is still able to give the step what the controller has promised.
pub fn require_grantable(context: &Context, plan: &Plan, grant: &Grant) -> Result<(), Refusal> {
    let promised = if context.is_extern_step() { 0 } else { step().gpu_count };
    if (grant.units().len() as u64) < promised {
        let reason = plan.withdrawn.as_deref().unwrap_or("Slurm's devices are not the node's units");
        return Err(Refusal::Node(format!("it was given {promised} GPUs that cannot be granted: {reason}")));
    }
    // A job that is running here has its files open already, so refusing its next step would protect nobody.
    let is_running = || ledger::runs_of(&ledger_job(context)).any(|entry| entry.is_live());
    if grant.units().is_empty() || (!context.is_extern_step() && is_running()) {
        return Ok(());
    }
    discover::recheck(&plan.inventory.layout, grant.units())?;
    require_healthy(context, grant)?;
    if context.is_later_step() {
        return Ok(());
    }
    if let Some(reason) = grant.gpus().find_map(|gpu| plan.bar_on(gpu.pci)) {
        return Err(Refusal::Barred(format!("its GPU is kept from new jobs: {reason}")));
    }
    plan.withdrawn.clone().map_or(Ok(()), |reason| Err(Refusal::Node(reason)))
}

/// Judges the step's GPUs by the last health check.
fn require_healthy(context: &Context, grant: &Grant) -> Result<(), Refusal> {
    let latest = node::snapshot().ok().flatten().unwrap_or_default();
    for gpu in latest.gpus.iter().filter(|seen| grant.gpus().any(|granted| granted.pci == seen.pci)) {
        let Some(trouble) = gpu.trouble().map(|trouble| format!("{}: {trouble}", gpu.name)) else { continue };
        if gpu.outlook == Outlook::Damaged {
            return Err(Refusal::Damaged(trouble));
        }
        // Any other step would fail instead of being requeued, which is worse than a GPU that is hot or slow.
        if context.is_first_step() {
            return Err(Refusal::Node(trouble));
        }
    }
    Ok(())
}

/// slurmstepd sits in `step_N` on cgroup v1 and in `step_N/slurm` on v2. Any other cgroup is not ours to change.
pub fn cgroup(hierarchy: &Hierarchy) -> Result<Cgroup, Refusal> {
    let own = hierarchy.own_cgroup()?;
    let mut nearest =
        own.path.ancestors().take(2).map(|path| Cgroup { version: own.version, path: path.to_owned() });
    let found = nearest.find(|cgroup| cgroup.name().starts_with("step_"));
    found.ok_or_else(|| Refusal::Node(format!("{} is not a step's cgroup", own.path.display())))
}

/// Slurm arbitrates, so the step does not depend on this.
pub fn record(context: &Context, plan: &Plan, grant: &Grant, cgroup: Cgroup) {
    if !grant.units().is_empty() {
        let numbering = Devices::current().numbering;
        let mut entry = Entry::new(ledger_job(context), grant, vec![Seat::new(cgroup, false)]);
        entry.slurm_indices = grant.units().iter().filter_map(|held| numbering.index_of(held.unit)).collect();
        entry.is_unfenced = plan.is_audit;
        ledger::record(&entry).unwrap_or_else(|error| log::warn!("{error}"));
    }
}

pub fn note_task_checked(context: &Context, held: &[bool]) -> Result<(), Refusal> {
    let task = context.task_index()?;
    if let Some((_, verdicts)) = &step().prepared {
        verdicts.record_fenced(task, held);
    }
    Ok(())
}

/// In the task. `None` unless slurmstepd has checked it.
pub fn task_variables(context: &Context, plan: &Plan) -> Option<Vec<Variable>> {
    let step = step();
    let open = grant(plan, &step.prepared.as_ref()?.1.held_by(context.task_index().ok()?)?);
    // With `allow-task-sharing` a task opens all of its step's units, and only the variables bind it.
    let bound = if step.binding.len() == open.units().len() && step.binding.contains(&true) {
        let (numbering, mut units) = (Devices::current().numbering, open.units().to_vec());
        units.sort_by_key(|held| numbering.index_of(held.unit));
        let chosen = units.into_iter().zip(&step.binding).filter(|(_, chosen)| **chosen);
        Grant::new(&plan.inventory, chosen.map(|(held, _)| held))
    } else {
        open.clone()
    };
    Some(open.variables(&bound, plan.naming))
}

pub fn end(context: &Context) {
    // srun calls this hook too.
    if !step().has_device_cgroup {
        return;
    }
    // Another thread of Slurm 24.11's extern step takes on the job's user for a moment at just this time. What
    // is still left after these tries, the health check removes.
    for _ in 0..100 {
        if ledger::forget(&ledger_job(context)) {
            return;
        }
        std::thread::sleep(Duration::from_millis(2));
    }
}

fn ledger_job(context: &Context) -> Job {
    let (job, step) = context.job_and_step();
    Job { scheduler: Scheduler::Slurm, id: job.to_string(), run: step.into(), witness: None }
}
