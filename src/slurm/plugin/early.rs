//! In slurmstepd: fences what cannot wait for the guard's hooks.
//!
//! slurmstepd opens a job's input and output before it calls any of them, and without the guard it calls none.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use engine::Refusal;
use engine::admission::StepFence;
use engine::node::outage::Outage;
use kernel::fence::{Hierarchy, Version};
use kernel::process::Process;
use rustix::process::{Uid, geteuid};
use rustix::thread::set_thread_res_uid;

use super::plan::Plan;
use super::slurm_data::Devices;
use super::step::{self, Duty};
use super::{host, refusal};
use crate::ffi::guarded;
use crate::slurm::cgroups;

const NO_GUARD: &str = "plugstack.conf does not load the guard, so no job's fence is checked; apply the fix that `gpufence check` prints, and resume the node";

/// Fences slurmstepd itself, and only logs a failure. If the guard is missing, it also drains the node until a person
/// resumes it, and arranges to fence the step at the next `fork`. It does nothing unless gpufence enforces.
///
/// Call this when Slurm has made the step's cgroup and is about to restrict it. It has loaded its SPANK plugins by
/// then.
pub fn fence_before_files_are_opened() {
    let Ok(Duty::Enforce(plan)) = step::duty() else { return };
    // The guard meets the same failure, and can refuse the step for it.
    fence_slurmstepd(&plan).unwrap_or_else(|error| log::warn!("{error}"));
    if !step::facts().has_guard {
        log::error!("{NO_GUARD}");
        refusal::tell_controller(NO_GUARD, Some(Outage::UntilResumed), None);
        host::before_each_fork(fence_step_without_guard);
    }
}

/// Fences the step with the devices that Slurm has marked as its own, ahead of the guard or in place of it. The GPUs
/// are not checked, the fence is not proved, and nothing is put into the ledger.
pub fn fence_step(plan: &Plan) -> Result<(), Refusal> {
    let (grant, engine) = (step::grant(plan, &step::allocated(plan, &Devices::current())?), step::engine());
    engine.restrict_step(&step::cgroup(&engine)?, &step::FENCE, &grant)
}

/// Closes to slurmstepd, which opens files for the job, the GPU files outside [`step::announced_grant`]. On cgroup v2
/// that restricts its own cgroup, and on v1 the step's. It does nothing for the extern step, and fails if the step or
/// its cgroup cannot be identified or fenced.
fn fence_slurmstepd(plan: &Plan) -> Result<(), Refusal> {
    let title = Process::of(std::process::id()).and_then(|own| own.title()).unwrap_or_default();
    let (job, step) = cgroups::job_and_step_in(&title).ok_or_else(|| {
        Refusal::blaming_node(format!(
            "cannot tell which step this is from slurmstepd's process title, {title:?}"
        ))
    })?;
    // The extern step opens no file for its job, and is not told of its GPUs.
    if step == "extern" {
        return Ok(());
    }
    let (grant, engine) = (step::announced_grant(plan), step::engine());
    let own = engine.kernel().cgroup_of(std::process::id())?;
    if own.version == Version::V2 {
        // slurmstepd has a cgroup of its own below the step's. A filter on the step's would now lift the one that
        // Slurm is about to put on the job. The step's cgroup is looked up only to be sure that this is that place.
        step::cgroup(&engine)?;
        return engine.restrict_step(&own, &StepFence::default(), &grant);
    }
    // On cgroup v1, slurmstepd enters the step's cgroup only after Slurm has restricted it.
    let cgroup = cgroups::of_step(&Hierarchy::find()?, job, step)
        .ok_or_else(|| Refusal::blaming_node(format!("cannot find the cgroup of step {job}.{step}")))?;
    engine.restrict_step(&cgroup, &step::FENCE, &grant)
}

/// Runs before each `fork` of a slurmstepd that lacks the guard, and fences the step at the first. A failure is only
/// logged and is not tried again, so the step runs all the same.
///
/// That is the only moment at which gres/gpu can act between Slurm's restricting the step and its first task.
extern "C" fn fence_step_without_guard() {
    static IS_DONE: AtomicBool = AtomicBool::new(false);
    guarded((), || {
        if let (false, Ok(Duty::Enforce(plan))) = (IS_DONE.swap(true, SeqCst), step::duty()) {
            as_root(|| fence_step(&plan)).unwrap_or_else(|error| log::error!("{error}"));
        }
    });
}

/// Runs `body` with root as this thread's effective user, and then restores the earlier one. It also fails if either
/// change fails or `body` panics. slurmstepd forks its tasks with the job's owner as its effective user.
fn as_root(body: impl FnOnce() -> Result<(), Refusal>) -> Result<(), Refusal> {
    let set_effective_user = |user: Uid| {
        set_thread_res_uid(None, user, None).map_err(|error| {
            Refusal::blaming_node(format!(
                "cannot change slurmstepd's user in order to fence the step: {error}"
            ))
        })
    };
    let before = geteuid();
    set_effective_user(Uid::ROOT)?;
    let outcome = guarded(Err(Refusal::blaming_node("internal error while fencing the step")), body);
    set_effective_user(before).and(outcome)
}
