//! The hooks that ask the service for a fence. LSF runs them as the job's owner, in the submitter's environment. None of
//! this is trusted: a job that tampers with it gets less, never more.

use std::env;
use std::time::{Duration, Instant};

use engine::Refusal;
use engine::discover::may_have_gpus;
use engine::node::Caller;
use rustix::io::Errno;
use rustix::process::test_kill_process;

use super::protocol::{self, JobId, Refused, Request};
use super::refused_job::{RefusedJob, waiting_process};
use super::starter::{has_units_of, opens_no_gpu};
use crate::machine::Machine;

/// How long a job or a task that is held in a hook waits before it asks the service again.
const RETRY_INTERVAL: Duration = Duration::from_secs(10);
/// How often a waiting eexec checks whether LSF has ended the job.
const EXIT_POLL_INTERVAL: Duration = Duration::from_millis(200);

/// What `PRE_EXEC` tells LSF to do with a job that need not go back to pending.
pub enum Verdict {
    Start,
    End,
}

/// Asks the service to fence what LSF is starting, if `LS_EXEC_T` says that it is starting anything.
///
/// This is the only hook that runs for every job and task, whatever its queue and profile. LSF waits for it, but ignores how
/// it ends. So if a job has not got its units, and no later hook of ours is certain to stop it, this has LSF requeue or end
/// the job. Until that happens it does not return, and asks the service again.
pub fn eexec() {
    if !env::var("LS_EXEC_T").is_ok_and(|moment| moment == "START") {
        return;
    }
    let named = JobId::of_this_process();
    let mut has_told_why = false;
    loop {
        let refused = match protocol::ask(Request::Eexec(named)) {
            Ok(()) | Err(Refused::NoJob(_)) => return,
            Err(refused) => refused,
        };
        let machine = &Machine::with_site_config(Caller::Person);
        let Some(id) = named.filter(|&id| may_have_gpus() && !has_units_of(id, machine)) else { return };
        if let Some(job) = RefusedJob::look_up(id, &refused, machine) {
            if job.may_pass_eexec() {
                return;
            }
            if !std::mem::replace(&mut has_told_why, true) {
                job.tell_why();
            }
            job.stop();
        }
        if !sleep_while_lsf_waits() {
            return;
        }
    }
}

/// Sleeps for `RETRY_INTERVAL` and returns true, or returns false as soon as the process that waits for this hook is gone.
fn sleep_while_lsf_waits() -> bool {
    let began = Instant::now();
    while began.elapsed() < RETRY_INTERVAL {
        if waiting_process().is_some_and(|pid| test_kill_process(pid) == Err(Errno::SRCH)) {
            return false;
        }
        std::thread::sleep(EXIT_POLL_INTERVAL);
    }
    true
}

/// Asks the service to fence the job, and fails unless it has, which sends the job back to pending. LSF runs this as a
/// queue's `PRE_EXEC`. If the service is down, a job passes only on a host without GPUs or if it needs none.
///
/// A job that can never have its units is to end, unless our job starter is certain to end it with the reason.
pub fn pre_exec(machine: &Machine) -> Result<Verdict, Refusal> {
    let id = JobId::of_this_process()
        .ok_or(Refusal::blaming_job("LSB_JOBID is not set; this command is for a queue's PRE_EXEC"))?;
    let refused = match protocol::ask(Request::Start(id)) {
        Ok(()) => return Ok(Verdict::Start),
        Err(Refused::NoAnswer(_)) if !may_have_gpus() => return Ok(Verdict::Start),
        Err(refused) => refused,
    };
    match (RefusedJob::look_up(id, &refused, machine), &refused) {
        (Some(job), Refused::Never(_)) if job.will_be_stopped_by_its_queue() => return Ok(Verdict::Start),
        (Some(job), Refused::Never(_)) => {
            job.tell_why();
            return Ok(Verdict::End);
        }
        (Some(job), Refused::NoAnswer(_)) if job.asks_for_no_gpu() && opens_no_gpu(machine) => {
            return Ok(Verdict::Start);
        }
        (Some(job), _) => job.post_reason(),
        (None, _) => {}
    }
    Err(Refusal::blaming_node(refused))
}

/// Has the service put this process, which is about to become a remote task, into the fence of the job that its
/// environment names. It waits for as long as the units cannot be had, and fails if they never can. A task that belongs to
/// no job of its user on this host may run without a GPU. The reason for that, or for a wait, is logged.
pub fn enter_job(machine: &Machine) -> Result<(), Refusal> {
    let Some(id) = JobId::of_this_process().filter(|_| may_have_gpus()) else { return Ok(()) };
    let mut has_told_why = false;
    loop {
        match protocol::ask(Request::Task(id)) {
            Ok(()) => return Ok(()),
            Err(Refused::NoJob(reason)) => {
                log::error!("this task gets no GPU of job {id}: {reason}");
                return Ok(());
            }
            Err(Refused::Never(reason)) => return Err(Refusal::blaming_job(reason)),
            Err(_) if has_units_of(id, machine) => return Ok(()),
            Err(refused) if !std::mem::replace(&mut has_told_why, true) => {
                log::error!("this task waits for the GPUs of job {id}: {refused}");
            }
            Err(_) => {}
        }
        std::thread::sleep(RETRY_INTERVAL);
    }
}
