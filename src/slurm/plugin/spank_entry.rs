//! The entry points of the SPANK guard. Only the first and the last are ever called outside slurmstepd.

use std::ffi::{c_char, c_int};

use super::abi::{self, Spank};
use super::plan::Plan;
use super::refusal::{self, Refusal};
use super::spank::Context;
use super::step::{self, Duty};
use super::{audit, guard, host};
use crate::ffi::guarded;

abi::assert_declared_types! {
    slurm_spank_init, slurm_spank_user_init, slurm_spank_task_post_fork, slurm_spank_task_init, slurm_spank_exit,
}

type Action = fn(&Context, &Plan) -> Result<(), Refusal>;

/// An audit never stops a step. `on_refusal` has the last word on one that the guard stops.
fn hook(handle: Spank, enforce: Action, audit: Action, on_refusal: fn(&Context, &Refusal) -> c_int) -> c_int {
    guarded(abi::FAILURE, || {
        let Some(context) = Context::new(handle) else { return abi::FAILURE };
        let outcome = match step::duty() {
            Ok(Duty::None) => Ok(()),
            Ok(Duty::Enforce(plan)) => enforce(&context, &plan),
            Ok(Duty::Audit(plan)) => {
                if let Err(refusal) = guarded(Ok(()), || audit(&context, &plan)) {
                    log::warn!("audit: gpufence would refuse step {}: {refusal}", context.step_name());
                }
                Ok(())
            }
            Err(refusal) => Err(refusal),
        };
        outcome.map_or_else(|refusal| on_refusal(&context, &refusal), |()| abi::SUCCESS)
    })
}

fn refuse(context: &Context, refusal: &Refusal) -> c_int {
    log::error!("step {} is refused: {refusal}", context.step_name());
    abi::FAILURE
}

/// Refuses the step, requeues its job if that has not begun, and drains the node if it is to blame.
fn refuse_and_tell_controller(context: &Context, refusal: &Refusal) -> c_int {
    /// A job that causes its own refusal would otherwise be requeued for ever.
    const MAX_RESTARTS: u32 = 3;
    refuse(context, refusal);
    let is_the_jobs = matches!(refusal, Refusal::Job(_));
    let may_requeue = context.is_first_step() && !(is_the_jobs && context.restart_count() >= MAX_RESTARTS);
    let job = may_requeue.then(|| context.job_and_step().0);
    let is_requeued =
        step::is_first_refusal() && refusal::tell_controller(&refusal.to_string(), refusal.drain(), job);
    // Slurm drains the node for a failure here, so the task is left to refuse itself. The extern step has no
    // task, and may stay only if it opens no GPU.
    if refusal.drain().is_none() && (!context.is_extern_step() || guard::close_all().is_ok()) {
        return abi::SUCCESS;
    }
    // Before 23.11 the job would count as completed, so it is left to the task to refuse.
    if is_requeued || host::release().reports_a_refusal_as_failure() { abi::FAILURE } else { abi::SUCCESS }
}

#[unsafe(no_mangle)]
extern "C" fn slurm_spank_init(_: Spank, _: c_int, _: *mut *mut c_char) -> c_int {
    guarded((), step::note_guard_loaded);
    abi::SUCCESS
}

/// Slurm has restricted the step, and has forked no task yet. What fails here is refused in the next hook.
#[unsafe(no_mangle)]
unsafe extern "C" fn slurm_spank_user_init(handle: Spank, _: c_int, _: *mut *mut c_char) -> c_int {
    hook(handle, step::prepare, step::prepare, |_, _| abi::SUCCESS)
}

/// As root. The task is in its cgroup, and waits to be released.
#[unsafe(no_mangle)]
unsafe extern "C" fn slurm_spank_task_post_fork(handle: Spank, _: c_int, _: *mut *mut c_char) -> c_int {
    hook(handle, guard::fence_task, audit::compare_files, refuse_and_tell_controller)
}

/// In the task, as the user, after every gres plugin has set its variables.
#[unsafe(no_mangle)]
unsafe extern "C" fn slurm_spank_task_init(handle: Spank, _: c_int, _: *mut *mut c_char) -> c_int {
    hook(handle, guard::release_task, audit::compare_variables, refuse)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn slurm_spank_exit(handle: Spank, _: c_int, _: *mut *mut c_char) -> c_int {
    guarded(None, || Context::new(handle).map(|context| step::end(&context)));
    abi::SUCCESS
}
