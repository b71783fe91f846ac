//! In slurmstepd, while stock Slurm is in charge: logs what the guard would do, and changes no cgroup or variable.
//!
//! One task stands for each step. Nothing is logged as an error, since that would reach the job's output.

use engine::Refusal;
use kernel::fence::proof;
use model::grant::Variable;

use super::plan::Plan;
use super::request::SlurmTask;
use super::spank::Context;
use super::step;

/// Records the step as unfenced, logs how the files that open for its first task differ from those that the guard would
/// open, and marks that task as checked. It fails if the guard would refuse the step or the probe fails, but not for a
/// difference. Later tasks are skipped, and the extern step is not probed.
pub fn compare_files(context: &Context, plan: &Plan) -> Result<(), Refusal> {
    if !context.is_extern_step() && context.task_index()? > 0 {
        return Ok(());
    }
    let (task, engine) = (SlurmTask::current(context, plan)?, step::engine());
    task.audit(&engine)?;
    if context.is_extern_step() {
        return Ok(());
    }
    let observations = engine.kernel().probe(&engine.kernel().cgroup_of(task.pid)?, &task.task_grant)?;
    let difference = match proof::require_no_breach(&task.task_grant, &observations) {
        Ok(()) => "gpufence would open the same files".to_owned(),
        Err(breaches) => breaches.to_string(),
    };
    log::info!("audit: step {} holds {}; {difference}", context.step_name(), task.step_grant);
    step::note_task_checked(context, &task.held)
}

/// In the task: logs the vendors' variables that the guard would change. It never fails, and logs nothing for a task
/// that [`compare_files`] has not marked as checked.
pub fn compare_variables(context: &Context, plan: &Plan) -> Result<(), Refusal> {
    let differs =
        |(name, value): &Variable| !name.starts_with("GPUFENCE_") && context.variable(name) != *value;
    let describe = |(name, value): Variable| match value {
        Some(value) => format!("set {name}={value}"),
        None => format!("unset {name}"),
    };
    let variables = step::task_variables(context, plan).unwrap_or_default();
    let changes: Vec<_> = variables.into_iter().filter(differs).map(describe).collect();
    if !changes.is_empty() {
        log::info!("audit: in step {} gpufence would {}", context.step_name(), changes.join(", "));
    }
    Ok(())
}
