//! The entry points that Slurm calls in a SPANK plugin. Only the first and the last are called outside slurmstepd.

use std::ffi::{c_char, c_int};

use engine::Refusal;

use super::abi::{self, Spank};
use super::plan::Plan;
use super::refusal::{self, StoppedBy};
use super::spank::Context;
use super::step::{self, Duty};
use super::{audit, earlier, guard};
use crate::ffi::guarded;

abi::assert_declared_types! {
    slurm_spank_init, slurm_spank_user_init, slurm_spank_task_post_fork, slurm_spank_task_init, slurm_spank_exit,
}

/// What a hook does for a step or task on a node with GPUs.
type Action = fn(&Context, &Plan) -> Result<(), Refusal>;

/// Runs `enforce`, or `audit` in audit mode, or neither if there is no duty, and returns the hook's status. If
/// `enforce` or [`step::duty`] refuses, `on_refusal` gives that status. A refusal or panic in `audit` is only logged.
/// Any other panic, or a lack of SPANK's functions, gives failure.
fn run_hook(
    handle: Spank,
    enforce: Action,
    audit: Action,
    on_refusal: fn(&Context, &Refusal) -> c_int,
) -> c_int {
    guarded(abi::FAILURE, || {
        let Some(context) = Context::new(handle) else { return abi::FAILURE };
        let outcome = step::duty().and_then(|duty| match duty {
            Duty::None => Ok(()),
            Duty::Enforce(plan) => enforce(&context, &plan),
            Duty::Audit(plan) => {
                if let Err(refusal) = guarded(Ok(()), || audit(&context, &plan)) {
                    log::warn!("audit: gpufence would refuse step {}: {refusal}", context.step_name());
                }
                Ok(())
            }
        });
        outcome.map_or_else(|refusal| on_refusal(&context, &refusal), |()| abi::SUCCESS)
    })
}

/// Notes that the guard is loaded, so that gres/gpu leaves the fence to it. In a slurmstepd that has no plan it also
/// notes whether the job is from before the set-up, since the later hooks do not all run as root.
#[unsafe(no_mangle)]
extern "C" fn slurm_spank_init(handle: Spank, _: c_int, _: *mut *mut c_char) -> c_int {
    guarded((), || {
        step::facts().has_guard = true;
        if Plan::is_absent() {
            // Outside slurmstepd there is no job yet.
            let job = Context::new(handle).and_then(|context| context.job_id());
            let predates_set_up = job.is_some_and(earlier::began_without_gpufence);
            step::facts().predates_set_up = predates_set_up;
        }
    });
    abi::SUCCESS
}

/// Notes what the whole step holds. Slurm calls it when it has restricted the step and has forked no task yet. A
/// refusal here still returns success, since it is met again and carried out in the next hook.
#[unsafe(no_mangle)]
unsafe extern "C" fn slurm_spank_user_init(handle: Spank, _: c_int, _: *mut *mut c_char) -> c_int {
    run_hook(handle, step::prepare, step::prepare, |_, _| abi::SUCCESS)
}

/// Admits or refuses one task. Slurm calls it as root, when the task is in its cgroup and waits to be released. A
/// refusal can drain the node and requeue the job, and returns success if the task is left to stop itself.
#[unsafe(no_mangle)]
unsafe extern "C" fn slurm_spank_task_post_fork(handle: Spank, _: c_int, _: *mut *mut c_char) -> c_int {
    run_hook(handle, guard::admit_task, audit::compare_files, |context, refusal| {
        match refusal::carry_out(context, refusal) {
            StoppedBy::Slurm => abi::FAILURE,
            StoppedBy::ItsTasks => abi::SUCCESS,
        }
    })
}

/// Sets the task's variables, or stops a task that was not admitted. Slurm calls it in the task, as the job's user,
/// after every gres plugin has set its variables.
#[unsafe(no_mangle)]
unsafe extern "C" fn slurm_spank_task_init(handle: Spank, _: c_int, _: *mut *mut c_char) -> c_int {
    run_hook(handle, guard::release_task, audit::compare_variables, |context, refusal| {
        refusal::log(context, refusal);
        abi::FAILURE
    })
}

/// Takes the step out of the ledger. Slurm calls it just before slurmstepd exits.
#[unsafe(no_mangle)]
unsafe extern "C" fn slurm_spank_exit(handle: Spank, _: c_int, _: *mut *mut c_char) -> c_int {
    guarded(None, || Context::new(handle).map(|context| guard::end_step(&context)));
    abi::SUCCESS
}
