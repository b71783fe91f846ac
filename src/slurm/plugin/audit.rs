//! In slurmstepd, while stock Slurm is in charge: logs what the guard would do, and changes nothing.
//!
//! One task stands for each step. Nothing is logged as an error, which would reach the job's output.

use super::plan::Plan;
use super::refusal::Refusal;
use super::spank::Context;
use super::step;
use crate::fence::Hierarchy;
use crate::fence::verify::{self, DeviceFiles};

pub fn compare_files(context: &Context, plan: &Plan) -> Result<(), Refusal> {
    if !context.is_extern_step() && context.task_index()? > 0 {
        return Ok(());
    }
    let (held, of_step) = (step::allocated(plan)?, step::whole_grant(context, plan)?);
    let hierarchy = Hierarchy::find()?;
    let grantable = step::require_grantable(context, plan, &of_step);
    // So that the units keep their numbers if the node is switched over under this step.
    step::record(context, plan, &of_step, step::cgroup(&hierarchy)?);
    grantable?;
    if context.is_extern_step() {
        return Ok(());
    }

    let (name, of_task) = (context.step_name(), step::grant(plan, &held));
    let observations =
        DeviceFiles::find()?.observe_inside(&hierarchy.cgroup_of(context.task_pid()?)?, &of_task)?;
    match verify::describe_breaches(&of_task, &observations) {
        Some(breaches) => log::info!("audit: step {name} holds {of_step}; {breaches}"),
        None => log::info!("audit: step {name} holds {of_step}; gpufence would open the same files"),
    }
    step::note_task_checked(context, &held)
}

pub fn compare_variables(context: &Context, plan: &Plan) -> Result<(), Refusal> {
    let variables = step::task_variables(context, plan).unwrap_or_default().into_iter();
    let changed =
        variables.filter(|(name, value)| !name.starts_with("GPUFENCE_") && context.variable(name) != *value);
    let changes: Vec<_> = changed
        .map(|(name, value)| {
            value.map_or_else(|| format!("unset {name}"), |value| format!("set {name}={value}"))
        })
        .collect();
    if !changes.is_empty() {
        log::info!("audit: in step {} gpufence would {}", context.step_name(), changes.join(", "));
    }
    Ok(())
}
