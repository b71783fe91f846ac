//! In slurmstepd: the guard, which has the engine admit each task and lets no task run unchecked.

use std::path::Path;
use std::time::{Duration, Instant};

use engine::ledger::Entry;
use engine::{Blame, Ending, Refusal};
use kernel::process;
use kernel::users::is_root;
use model::grant::Grant;
use rustix::fs::Access;
use rustix::io::Errno;

use super::plan::Plan;
use super::request::{self, SlurmTask};
use super::spank::Context;
use super::{refusal, step};
use crate::slurm::hold::{keeper, notes};

/// How long we wait for slurmstepd to get root's rights back.
const ROOT_TIMEOUT: Duration = Duration::from_secs(2);

/// Has the engine admit a task that Slurm has forked but not yet released, and tells the task if it did. The extern
/// step is admitted too, but has no task to tell. If the engine refuses a task that has ended meanwhile, this succeeds
/// without telling it, unless a GPU is to blame.
///
/// Root's extern step is not refused for its GPUs, but left with none. It is the only step of a job that holds a GPU
/// for gpufence, and any other job of root's is refused at its next step.
pub fn admit_task(context: &Context, plan: &Plan) -> Result<(), Refusal> {
    let task = SlurmTask::current(context, plan)?;
    if let Err(refusal) = task.admit(&step::engine()) {
        if matches!(refusal.blame, Blame::Gpu(_)) && context.is_extern_step() && context.owner() == Some(0) {
            return close_all_gpus();
        }
        // The task's owner can kill it at any moment, which must not drain the node.
        let is_excused = !matches!(refusal.blame, Blame::Gpu(_)) && process::has_ended(task.pid);
        return if is_excused { Ok(()) } else { Err(refusal) };
    }
    if context.is_extern_step() {
        return Ok(());
    }
    if task.is_bound() {
        log::info!("step {} task {} holds {}", context.step_name(), context.task_index()?, task.task_grant);
    }
    step::note_task_checked(context, &task.held)
}

/// Closes every GPU to the step. This is for one that was refused, since Slurm may keep its cgroup. It fails if there
/// is no plan, or if the cgroup cannot be found or fenced.
pub fn close_all_gpus() -> Result<(), Refusal> {
    let (plan, engine) = (Plan::current().map_err(Refusal::blaming_node)?, step::engine());
    engine.restrict_step(&step::cgroup(&engine)?, &step::FENCE, &Grant::of_nothing(&plan.inventory))
}

/// In the task: sets its GPU variables. It fails if slurmstepd has not admitted the task, if one of its standard
/// streams is a device that it does not hold, or if a variable cannot be set.
///
/// This is the last line of defence. Under `contain_spank`, Slurm takes a crash in [`admit_task`] for success.
pub fn release_task(context: &Context, plan: &Plan) -> Result<(), Refusal> {
    let variables = step::task_variables(context, plan);
    let variables = variables.ok_or_else(|| {
        Refusal::blaming_job("the task's fence was not checked, so it may not run; slurmd's log says why")
    })?;
    require_no_foreign_stream()?;
    variables.iter().try_for_each(|variable| context.apply(variable))
}

/// In the task: fails if one of its standard streams is a device that its own cgroup closes.
///
/// slurmstepd opens them before a step with shards, or a task that is bound to a GPU, has its whole fence.
fn require_no_foreign_stream() -> Result<(), Refusal> {
    for stream in ["0", "1", "2"].map(|number| Path::new("/proc/self/fd").join(number)) {
        if rustix::fs::access(&stream, Access::READ_OK) == Err(Errno::PERM) {
            let device = std::fs::read_link(&stream).unwrap_or(stream);
            let cause = format!("its input or output is {}, which it does not hold", device.display());
            return Err(Refusal::blaming_job(cause));
        }
    }
    Ok(())
}

/// Takes the step out of the ledger as slurmstepd exits. Slurm removes the step's processes and cgroup itself. It does
/// nothing unless the step has a device cgroup, and ignores a failure.
///
/// If the job is leaving a GPU that is to be held, the node is paused first, so that the next job does not get it.
pub fn end_step(context: &Context) {
    // srun calls the same hook, but has no step.
    if !step::facts().has_device_cgroup {
        return;
    }
    let (engine, job) = (step::engine(), request::ledger_job(context));
    let entry = once_root(|| keeper::is_running(&engine).then(|| engine.admitted(&job)).flatten());
    let _ = once_root(|| engine.release(&job, Ending::Unconditional));
    // Another step of the job may have other units, and one without units is not in the ledger.
    let has_gpu_that_is_out = |entry: &Entry| entry.gpus.iter().any(|gpu| notes::is_out(&engine, gpu.pci));
    let is_leaving_it = || {
        entry.as_ref().is_some_and(has_gpu_that_is_out)
            && !engine.ledger().runs_of(&job).readable.iter().any(has_gpu_that_is_out)
    };
    let pause = || once_root(|| refusal::pause_node_after(context.job_and_step().0));
    // The command fails if it was started in a moment without root's rights, so it gets a second try.
    if once_root(is_leaving_it) && !pause() {
        pause();
    }
}

/// Runs `action` when slurmstepd has root's rights, and once more if it has lost them meanwhile. As an extern step
/// ends, another thread takes the user's id for a moment to shut X11 forwarding down, and so does the whole process.
fn once_root<T>(action: impl Fn() -> T) -> T {
    let run = || {
        let deadline = Instant::now() + ROOT_TIMEOUT;
        while !is_root() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(5));
        }
        action()
    };
    let outcome = run();
    if is_root() { outcome } else { run() }
}
