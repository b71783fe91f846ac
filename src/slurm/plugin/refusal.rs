//! In slurmstepd: turns the engine's refusal into a drain, a requeue and the status that the hook returns.

use std::io;
use std::process::{Command, Output, Stdio};

use engine::admission::Progress;
use engine::node::outage::{Outage, PREFIX};
use engine::{Blame, GpuProblem, Refusal};

use super::spank::Context;
use super::{guard, host, request, step};
use crate::ffi;
use crate::slurm::controller::{self, CONF_VARIABLE, NODE_VARIABLE};
use crate::slurm::hold::keeper;
use crate::slurm::release::Release;

/// How often a job is requeued for a refusal that it may cause itself. It would otherwise go round for ever.
const MAX_RESTARTS: u32 = 3;

/// Who stops a step that has been refused.
#[derive(Debug, PartialEq)]
pub enum StoppedBy {
    /// The hook fails, upon which Slurm ends the step and drains the node.
    Slurm,
    /// The hook succeeds. Each task then finds that it was not admitted, and fails.
    ItsTasks,
}

/// Logs why the step is refused, which also reaches the job's standard error, and returns the cause as it was logged.
/// If a GPU has changed, the cause includes the advice to restart slurmd.
pub fn log(context: &Context, refusal: &Refusal) -> String {
    let cause = match refusal.blame {
        Blame::Gpu(GpuProblem::Changed) => {
            format!("{refusal}; restart slurmd, whose log will give the right Gres= line")
        }
        _ => refusal.to_string(),
    };
    log::error!("step {} is refused: {cause}", context.step_name());
    cause
}

/// Logs a refusal, tries to close the step's GPUs unless its other tasks may be running, and returns who is to stop the
/// step. The step's first refusal also drains the node if it or a GPU has a fault, and requeues a job that has not
/// begun if [`should_requeue`] allows that.
pub fn carry_out(context: &Context, refusal: &Refusal) -> StoppedBy {
    let cause = log(context, refusal);
    // Other tasks of an admitted step may be running. The extern step has none, and Slurm may keep it.
    let must_close = context.is_extern_step() || !step::FENCE.is_admitted();
    let is_closed = must_close && guard::close_all_gpus().is_ok();

    let outage = Outage::for_refusal(refusal.blame);
    let requeue = should_requeue(refusal.blame, request::progress(context), context.restart_count());
    let is_first_refusal = !std::mem::replace(&mut step::facts().was_refused, true);
    let is_requeued =
        is_first_refusal && tell_controller(&cause, outage, requeue.then(|| context.job_and_step().0));

    let is_left_open = context.is_extern_step() && !is_closed;
    who_stops(outage.is_some() || is_left_open, is_requeued, host::release())
}

/// Whether a refused job, which has been requeued `restarts` times before, goes back to the queue. Only a new job does,
/// and at most [`MAX_RESTARTS`] times if the blame is its own or not yet known.
fn should_requeue(blame: Blame, progress: Progress, restarts: u32) -> bool {
    let may_be_its_own_doing = matches!(blame, Blame::Job | Blame::NotYetKnown);
    progress == Progress::New && !(may_be_its_own_doing && restarts >= MAX_RESTARTS)
}

/// Decides who stops a refused step. Slurm does only if the node `may_drain`, since it drains the node then, and before
/// 23.11 only if the job `is_requeued` as well. Otherwise the step's tasks stop themselves.
fn who_stops(may_drain: bool, is_requeued: bool, release: Release) -> StoppedBy {
    // Before 23.11, a job that Slurm stops here and that is not requeued counts as completed.
    if may_drain && (is_requeued || release.reports_a_refusal_as_failure()) {
        StoppedBy::Slurm
    } else {
        StoppedBy::ItsTasks
    }
}

/// Drains the node for `cause` if there is an `outage`, and requeues `job` if one is given. Returns whether the job
/// went back into the queue, so false if none was given. Failures are only logged.
///
/// It waits for both, so that the node is given no other job when this step ends.
pub fn tell_controller(cause: &str, outage: Option<Outage>, job: Option<u32>) -> bool {
    if outage.is_none() && job.is_none() {
        return false;
    }
    let drain = outage.map(|outage| match outage {
        Outage::UntilItPasses => "--drain=until-it-passes",
        Outage::UntilGpuIsHeld => "--drain=until-gpu-is-held",
        Outage::UntilResumed => "--drain=until-resumed",
    });
    let requeue = job.map(|job| format!("--requeue={job}"));
    let options = drain.into_iter().chain(requeue.as_deref());
    run_own_command(&Vec::from_iter([controller::SUBCOMMAND].into_iter().chain(options).chain(["--", cause])))
        && job.is_some()
}

/// Keeps other jobs from starting on the node until the keeper has had the units of `job`, which is ending. A failure
/// is logged, and gives false.
pub fn pause_node_after(job: u32) -> bool {
    run_own_command(&[keeper::SUBCOMMAND, &format!("--after={job}")])
}

/// Runs `gpufence` with `arguments`, logs what it complains of, and returns whether it has succeeded. It is waited for
/// without a timeout, since it gives each of its calls to Slurm one.
fn run_own_command(arguments: &[&str]) -> bool {
    let run = || -> io::Result<Output> {
        // These are slurmstepd's own variables, not the job's.
        let kept = [NODE_VARIABLE, CONF_VARIABLE].map(|name| Some((name, std::env::var_os(name)?)));
        let mut command = Command::new(ffi::own_command().map_err(io::Error::other)?);
        command.env_clear().envs(kept.into_iter().flatten()).current_dir("/").stdin(Stdio::null());
        command.args(arguments).output()
    };
    let Ok(output) =
        run().inspect_err(|error| log::error!("cannot run the gpufence command, so the node is not drained or paused and no job is requeued: {error}"))
    else {
        return false;
    };
    for line in String::from_utf8_lossy(&output.stderr).lines() {
        log::warn!("{}", line.trim_start_matches(PREFIX));
    }
    output.status.success()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_is_requeued_without_limit_only_for_what_it_cannot_have_caused() {
        let requeues = |blame| [2, 3, 99].map(|restarts| should_requeue(blame, Progress::New, restarts));
        assert_eq!([Blame::Job, Blame::NotYetKnown].map(requeues), [[true, false, false]; 2]);
        assert_eq!([Blame::Node, Blame::Gpu(GpuProblem::Reserved)].map(requeues), [[true; 3]; 2]);
    }

    #[test]
    fn a_job_that_has_begun_is_never_requeued() {
        for progress in [Progress::CannotBeRequeued, Progress::Underway] {
            assert!(!should_requeue(Blame::Node, progress, 0));
        }
    }

    #[test]
    fn slurm_stops_a_step_only_where_that_neither_drains_a_sound_node_nor_completes_the_job() {
        let (old, new) = (Release::new(23, 2, 8), Release::new(23, 11, 0));
        assert_eq!(who_stops(false, true, new), StoppedBy::ItsTasks);
        assert_eq!(who_stops(true, false, old), StoppedBy::ItsTasks);
        assert_eq!(who_stops(true, true, old), StoppedBy::Slurm);
        assert_eq!(who_stops(true, false, new), StoppedBy::Slurm);
    }
}
