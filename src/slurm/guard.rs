//! In slurmstepd: fences the step and each of its tasks, and lets no task run unchecked.
//!
//! What a step holds is read from Slurm's device list, which covers shard and MPS jobs and the
//! extern step too. Nothing comes from the job's environment.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use super::plan::Plan;
use super::spank_entry::Context;
use super::verdicts::Verdicts;
use crate::fence::verify::{self, DeviceFiles};
use crate::fence::{self, Cgroup, FenceError, Hierarchy};
use crate::grant::Grant;
use crate::inventory::layout::LayoutChanged;
use crate::ledger::{self, Entry, Job, Scheduler, Seat};
use crate::tree::{ReadError, Tree};
use crate::{discover, ffi};

pub const NEEDS_DEVICE_CGROUP: &str = "jobs cannot be fenced without task/cgroup in slurm.conf's TaskPlugin and ConstrainDevices=yes in cgroup.conf";

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error(transparent)]
    Fence(#[from] FenceError),
    #[error(transparent)]
    Unreadable(#[from] ReadError),
    #[error("{0}; restart slurmd, whose log will give the right Gres= line")]
    LayoutChanged(#[from] LayoutChanged),
    #[error("{0}")]
    Other(String),
}

/// For each of the node's offered units, whether it is held.
type Held = Vec<bool>;

/// A slurmstepd serves one step, and calls us from one thread.
static STEP: Mutex<Step> = Mutex::new(Step {
    guard_is_loaded: false,
    has_device_cgroup: false,
    gpu_count: 0,
    held: None,
    verdicts: None,
    fenced: None,
    binding: Vec::new(),
});

struct Step {
    guard_is_loaded: bool,
    has_device_cgroup: bool,
    /// By the controller's count, which leaves out shards.
    gpu_count: u64,
    held: Option<Held>,
    verdicts: Option<Verdicts>,
    fenced: Option<Fenced>,
    /// In a task: for each of the step's units, whether `--gpu-bind` chose it.
    binding: Vec<bool>,
}

/// What fencing the step leaves for its tasks.
struct Fenced {
    hierarchy: Hierarchy,
    files: DeviceFiles,
}

pub fn note_loaded() {
    ffi::lock(&STEP).guard_is_loaded = true;
}

pub fn note_gpu_count(count: u64) {
    // Slurm's mark for a `no_consume` GRES, in place of a count.
    const NOT_CONSUMED: u64 = u64::MAX - 2;
    ffi::lock(&STEP).gpu_count = if count == NOT_CONSUMED { 0 } else { count };
}

pub fn note_binding(binding: Vec<bool>) {
    ffi::lock(&STEP).binding = binding;
}

/// Slurm asks for the devices only when it gives the step a device cgroup, and has loaded its
/// SPANK plugins by then.
pub fn note_device_cgroup() {
    let mut step = ffi::lock(&STEP);
    let is_first_call = !std::mem::replace(&mut step.has_device_cgroup, true);
    // gres/gpu has no way to stop a step.
    if is_first_call && !step.guard_is_loaded && Plan::current().is_ok_and(|plan| !plan.inventory.is_empty())
    {
        log::error!("plugstack.conf does not load the guard, so only Slurm's own rules confine this step");
    }
}

/// `None` on a node without GPUs, where we stay out of the way.
fn plan() -> Result<Option<Arc<Plan>>, Refusal> {
    match Plan::current() {
        Ok(plan) => Ok(Some(plan).filter(|plan| !plan.inventory.is_empty())),
        Err(reason) if discover::may_have_gpus(&Tree::live()) => Err(Refusal::Other(reason)),
        Err(_) => Ok(None),
    }
}

pub fn prepare_step(context: &Context) -> Result<(), Refusal> {
    // A lack of plan is left to `fence_task`, where a refusal requeues the job.
    let Ok(plan) = Plan::current() else { return Ok(()) };
    let held = allocated(context, &plan);
    let verdicts = Verdicts::new(context.task_count()?, held.len());
    let mut step = ffi::lock(&STEP);
    step.verdicts = Some(verdicts.map_err(|error| Refusal::Other(format!("cannot map memory: {error}")))?);
    step.held = Some(held);
    Ok(())
}

pub fn fence_task(context: &Context) -> Result<(), Refusal> {
    let Some(plan) = plan()? else { return Ok(()) };
    let mut step = ffi::lock(&STEP);
    if !step.has_device_cgroup {
        return Err(Refusal::Other(NEEDS_DEVICE_CGROUP.to_owned()));
    }
    let held = allocated(context, &plan);
    let of_task = grant(&plan, &held);
    if context.is_extern_step() {
        // It has no task, only processes that it adopts later. slurmstepd is inside the same fence.
        return fence_step(context, &plan, &of_task, 0)?.check(std::process::id(), &of_task);
    }

    let of_step = grant(&plan, step.held.as_ref().ok_or_else(unprepared)?);
    let fenced = match step.fenced.take() {
        Some(fenced) => fenced,
        None => fence_step(context, &plan, &of_step, step.gpu_count)?,
    };
    let (task, pid) = (context.task_index()?, context.task_pid()?);
    if of_task.units() == of_step.units() {
        fenced.check(pid, &of_task)?;
    } else {
        fenced.narrow(context, pid, &of_task, &of_step)?;
        log::info!("step {} task {task} holds {of_task}", context.step_name());
    }
    step.verdicts.as_ref().ok_or_else(unprepared)?.record_fenced(task, &held);
    step.fenced = Some(fenced);
    Ok(())
}

/// Also the last line of defence: under `contain_spank`, Slurm takes a crash in `fence_task` for success.
pub fn release_task(context: &Context) -> Result<(), Refusal> {
    let Some(plan) = plan()? else { return Ok(()) };
    let step = ffi::lock(&STEP);
    let task = context.task_index()?;
    let held = step.verdicts.as_ref().and_then(|verdicts| verdicts.held_by(task));
    let open = grant(&plan, &held.ok_or_else(|| Refusal::Other("its fence was not checked".to_owned()))?);
    // With `allow-task-sharing` a task opens all of its step's units, and only the variables bind it.
    let is_shared = step.binding.len() == open.units().len() && step.binding.contains(&true);
    let chosen = open.units().iter().zip(&step.binding).filter(|(_, chosen)| **chosen).map(|(&held, _)| held);
    let bound = if is_shared { Grant::new(&plan.inventory, chosen) } else { open.clone() };
    open.variables(&bound, plan.naming).iter().try_for_each(|variable| context.apply(variable))
}

pub fn end_step(context: &Context) -> Result<(), Refusal> {
    // srun calls this hook too.
    if ffi::lock(&STEP).has_device_cgroup {
        ledger::forget(&ledger_job(context));
    }
    Ok(())
}

fn ledger_job(context: &Context) -> Job {
    let (job, step) = context.job_and_step();
    Job { scheduler: Scheduler::Slurm, id: job.to_string(), run: step.into(), witness: None }
}

fn unprepared() -> Refusal {
    Refusal::Other("Slurm did not call slurm_spank_user_init".to_owned())
}

/// Matches Slurm's devices to units by device number, never by position.
fn allocated(context: &Context, plan: &Plan) -> Held {
    let devices =
        context.devices().into_iter().filter(|&(_, allocated)| allocated && plan.withdrawn.is_none());
    let numbers: BTreeSet<_> = devices.map(|(number, _)| number).collect();
    let offered = plan.inventory.offered().into_iter();
    offered.map(|held| held.unit.own_file().is_some_and(|file| numbers.contains(&file.number()))).collect()
}

fn grant<'a>(plan: &'a Plan, held: &[bool]) -> Grant<'a> {
    let offered = plan.inventory.offered().into_iter().zip(held);
    Grant::new(&plan.inventory, offered.filter(|(_, held)| **held).map(|(unit, _)| unit))
}

fn fence_step(context: &Context, plan: &Plan, grant: &Grant, gpu_count: u64) -> Result<Fenced, Refusal> {
    let hierarchy = Hierarchy::find()?;
    let cgroup = step_cgroup(hierarchy.cgroup_of(std::process::id())?)?;
    if let Err(changed) = plan.inventory.layout.check(&Tree::live()) {
        // 22.05 keeps an extern step that was refused, so leave it with nothing.
        fence::apply(&cgroup, &grant.emptied().rules())?;
        return Err(changed.into());
    }
    fence::apply(&cgroup, &grant.rules())?;
    require_healthy(context, grant)?;
    if (grant.units().len() as u64) < gpu_count {
        let reason = plan.withdrawn.as_deref().unwrap_or("Slurm's devices are not the node's units");
        return Err(Refusal::Other(format!(
            "it was given {gpu_count} GPUs that cannot be granted: {reason}"
        )));
    }
    log::info!("step {} holds {grant}", context.step_name());
    if !grant.units().is_empty() {
        // Slurm arbitrates, so the step does not depend on this.
        let entry = Entry::new(ledger_job(context), grant, vec![Seat::new(cgroup, false)]);
        ledger::record(&entry).unwrap_or_else(|error| log::warn!("{error}"));
    }
    Ok(Fenced { hierarchy, files: DeviceFiles::find()? })
}

/// By the last health check. A job that is running already goes on with what it has.
fn require_healthy(context: &Context, grant: &Grant) -> Result<(), Refusal> {
    let latest = (!grant.units().is_empty())
        .then(crate::node::snapshot)
        .and_then(|saved| saved.ok()?)
        .unwrap_or_default();
    let mut held = latest.gpus.iter().filter(|gpu| grant.units().iter().any(|held| held.gpu.pci == gpu.pci));
    let is_running = || {
        ledger::entries().flatten().any(|entry| entry.job.has_id_of(&ledger_job(context)) && entry.is_live())
    };
    match held.find_map(|gpu| Some(format!("{}: {}", gpu.name, gpu.trouble()?))) {
        Some(trouble) if !is_running() => Err(Refusal::Other(trouble)),
        _ => Ok(()),
    }
}

/// slurmstepd sits in `step_N` on cgroup v1 and in `step_N/slurm` on v2. Any other cgroup is not ours to change.
fn step_cgroup(of_slurmstepd: Cgroup) -> Result<Cgroup, Refusal> {
    let mut nearest = of_slurmstepd.path.ancestors().take(2);
    match nearest
        .find(|path| path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"step_")))
    {
        Some(path) => Ok(Cgroup { version: of_slurmstepd.version, path: path.to_owned() }),
        None => Err(Refusal::Other(format!("{} is not a step's cgroup", of_slurmstepd.path.display()))),
    }
}

impl Fenced {
    fn check(&self, pid: u32, grant: &Grant) -> Result<(), Refusal> {
        let observations = self.files.observe_inside(&self.hierarchy.cgroup_of(pid)?, grant)?;
        Ok(verify::require_no_breach(grant, &observations)?)
    }

    /// For a task that is bound to a part of what its step holds.
    fn narrow(&self, context: &Context, pid: u32, of_task: &Grant, of_step: &Grant) -> Result<(), Refusal> {
        let cgroup = self.hierarchy.cgroup_of(pid)?;
        if !cgroup.path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"task_")) {
            return Err(Refusal::Other(format!("{} is not a task's cgroup", cgroup.path.display())));
        }
        match fence::apply(&cgroup, &of_task.rules()) {
            Ok(()) => self.check(pid, of_task),
            // On v2 Slurm's own filter takes the task's cgroup, and closes the files that Slurm knows.
            // The step's other files then stay open to all of its tasks.
            Err(FenceError::Occupied(_)) => {
                let known: BTreeSet<_> = context.devices().into_iter().map(|(number, _)| number).collect();
                let step_rules = of_step.rules();
                let mut observations = self.files.observe_inside(&cgroup, of_task)?;
                observations.retain(|seen| {
                    seen.granted || known.contains(&seen.number) || !step_rules.allow(seen.number)
                });
                Ok(verify::require_no_breach(of_task, &observations)?)
            }
            Err(error) => Err(error.into()),
        }
    }
}
