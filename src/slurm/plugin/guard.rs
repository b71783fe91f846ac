//! In slurmstepd: fences the step and each of its tasks, and lets no task run unchecked.

use std::path::Path;
use std::sync::Mutex;

use rustix::fs::Access;
use rustix::io::Errno;

use super::plan::Plan;
use super::refusal::Refusal;
use super::slurm_data::Devices;
use super::spank::Context;
use super::step;
use crate::fence::verify::{self, DeviceFiles};
use crate::fence::{self, FenceError, Hierarchy};
use crate::ffi;
use crate::grant::Grant;
use crate::os::process::Process;

/// What fencing the step leaves for its tasks.
struct Fenced {
    hierarchy: Hierarchy,
    files: DeviceFiles,
}

static FENCED: Mutex<Option<Fenced>> = Mutex::new(None);

/// Leaves the step with no GPU.
pub fn close_all() -> Result<(), Refusal> {
    let plan = Plan::current().map_err(Refusal::Node)?;
    Ok(step::apply(&step::cgroup(&Hierarchy::find()?)?, Grant::new(&plan.inventory, []).rules())?)
}

pub fn fence_task(context: &Context, plan: &Plan) -> Result<(), Refusal> {
    let held = step::allocated(plan)?;
    let (of_task, of_step) = (step::grant(plan, &held), step::whole_grant(context, plan)?);
    let mut fenced = ffi::lock(&FENCED);
    let fenced = match &mut *fenced {
        Some(fenced) => fenced,
        none => none.insert(fence_step(context, plan, &of_step)?),
    };
    if context.is_extern_step() {
        // slurmstepd is inside the same fence as the processes that it will adopt.
        return fenced.check(std::process::id(), &of_step);
    }

    let pid = context.task_pid()?;
    let is_bound = of_task.units() != of_step.units();
    let checked = if is_bound { fenced.narrow(pid, &of_task, &of_step) } else { fenced.check(pid, &of_task) };
    // Its owner can kill it at any moment, which must not drain the node.
    if checked.is_err() && Process::of(pid).is_none_or(|task| task.is_ending) {
        return Ok(());
    }
    checked?;
    if is_bound {
        log::info!("step {} task {} holds {of_task}", context.step_name(), context.task_index()?);
    }
    step::note_task_checked(context, &held)
}

/// Also the last line of defence: under `contain_spank`, Slurm takes a crash in `fence_task` for success.
pub fn release_task(context: &Context, plan: &Plan) -> Result<(), Refusal> {
    let variables = step::task_variables(context, plan);
    let variables = variables.ok_or_else(|| Refusal::Job("its fence was not checked".to_owned()))?;
    require_no_foreign_stream()?;
    variables.iter().try_for_each(|variable| context.apply(variable))
}

/// Checks, from inside the task, that its standard streams are no devices that its own cgroup closes.
///
/// slurmstepd opens them before a step with shards, or a task that is bound to a GPU, has its whole fence.
fn require_no_foreign_stream() -> Result<(), Refusal> {
    for stream in ["0", "1", "2"].map(|number| Path::new("/proc/self/fd").join(number)) {
        if rustix::fs::access(&stream, Access::READ_OK) == Err(Errno::PERM) {
            let device = std::fs::read_link(&stream).unwrap_or(stream);
            return Err(Refusal::Job(format!(
                "its input or output is {}, which it does not hold",
                device.display()
            )));
        }
    }
    Ok(())
}

fn fence_step(context: &Context, plan: &Plan, grant: &Grant) -> Result<Fenced, Refusal> {
    let hierarchy = Hierarchy::find()?;
    let cgroup = step::cgroup(&hierarchy)?;
    if let Err(refusal) = step::require_grantable(context, plan, grant) {
        // 22.05 keeps an extern step that was refused, so leave it with nothing.
        step::apply(&cgroup, grant.emptied().rules())?;
        return Err(refusal);
    }
    step::apply(&cgroup, grant.rules())?;
    log::info!("step {} holds {grant}", context.step_name());
    step::record(context, plan, grant, cgroup);
    Ok(Fenced { hierarchy, files: DeviceFiles::find()? })
}

impl Fenced {
    fn check(&self, pid: u32, grant: &Grant) -> Result<(), Refusal> {
        let observations = self.files.observe_inside(&self.hierarchy.cgroup_of(pid)?, grant)?;
        Ok(verify::require_no_breach(grant, &observations)?)
    }

    /// For a task that is bound to a part of what its step holds.
    fn narrow(&self, pid: u32, of_task: &Grant, of_step: &Grant) -> Result<(), Refusal> {
        let cgroup = self.hierarchy.cgroup_of(pid)?;
        if !cgroup.name().starts_with("task_") {
            return Err(Refusal::Job(format!("{} is not a task's cgroup", cgroup.path.display())));
        }
        match fence::apply(&cgroup, &of_task.rules()) {
            Ok(()) => self.check(pid, of_task),
            // On v2 Slurm's own filter takes the task's cgroup, and closes the files that Slurm knows.
            // The step's other files then stay open to all of its tasks.
            Err(FenceError::Occupied(_)) => {
                let (known, step_rules) = (Devices::current().numbering.0, of_step.rules());
                let mut observations = self.files.observe_inside(&cgroup, of_task)?;
                observations.retain(|seen| {
                    seen.granted || known.contains_key(&seen.number) || !step_rules.allow(seen.number)
                });
                Ok(verify::require_no_breach(of_task, &observations)?)
            }
            Err(error) => Err(error.into()),
        }
    }
}
