//! LSF's `eexec`, the only hook that runs for every job and task, whatever its queue and profile.
//!
//! LSF waits for it, but ignores how it ends. So if a job has not got its units, and no later hook of ours is certain to
//! stop it, this has LSF requeue or end the job, and does not return until then.

use std::env;
use std::fs::OpenOptions;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use engine::discover::may_have_gpus;
use engine::ledger::{Entry, Job, Marker, RunNumber};
use engine::node::Caller;
use kernel::users;
use rustix::io::Errno;
use rustix::process::{Pid, geteuid, test_kill_process};

use super::commands::Commands;
use super::hooks::{self, PRE_EXEC_MARKER, STARTER_MARKER};
use super::protocol::{self, JobId, Refused, Request};
use super::record::{Location, Record};
use super::resources::NATIVE;
use super::{COMMAND_TIMEOUT, SCHEDULER, requirement};
use crate::machine::Machine;

/// How long a job that is held here waits before it asks the service again.
const RETRY_INTERVAL: Duration = Duration::from_secs(10);
/// How often it looks meanwhile whether LSF has ended it.
const PAUSE: Duration = Duration::from_millis(200);

/// Asks the service to fence what LSF is starting, if `LS_EXEC_T` says that it is starting anything. It returns once that
/// may go on or has been ended, and asks again until then.
pub fn run() {
    if !env::var("LS_EXEC_T").is_ok_and(|moment| moment == "START") {
        return;
    }
    let job = JobId::of_this_process();
    let mut has_told_why = false;
    loop {
        let refused = match protocol::ask(Request::Eexec(job)) {
            Ok(()) | Err(Refused::NoJob(_)) => return,
            Err(refused) => refused,
        };
        let Some(id) = job.filter(|_| may_have_gpus()) else { return };
        let machine = &Machine::with_site_config(Caller::Person);
        if let Ok(commands) = &Commands::for_hook(&machine.config.lsf) {
            let record = &hooks::running_record(id, &refused, commands, machine).unwrap_or_default();
            let job = RefusedJob { id, refused: &refused, record, commands, machine };
            if job.may_go_on() {
                return;
            }
            if !std::mem::replace(&mut has_told_why, true) {
                job.tell_why();
            }
            job.stop();
        }
        if !sleep_while_starter_lives() {
            return;
        }
    }
}

/// A job, or a task of one, that has not got its units.
struct RefusedJob<'a> {
    id: JobId,
    refused: &'a Refused,
    /// What LSF says of the job, which is empty if it has said nothing.
    record: &'a Record,
    commands: &'a Commands,
    machine: &'a Machine,
}

impl RefusedJob<'_> {
    /// Whether eexec may return, because the job needs no unit from us or a later hook is certain to stop it.
    fn may_go_on(&self) -> bool {
        let is_service_down = matches!(self.refused, Refused::NoAnswer(_));
        if self.record.may_be_out_of_date() {
            return false;
        }
        if self.record.running_part().is_none() {
            // Unless this host's name cannot be resolved, this is a task that names a job which is over or elsewhere.
            let is_stray_task = is_service_down && self.record.location() != Location::Unknown;
            return is_stray_task || self.will_be_stopped_by_its_queue();
        }
        if hooks::asks_for_no_gpu(self.record) || (is_service_down && self.is_left_to_lsf()) {
            return true;
        }
        self.is_start() && self.will_be_stopped_by_its_queue()
    }

    /// Whether the job asks only for LSF's own GPUs, and gpufence has not closed them. The host has not been set up then.
    fn is_left_to_lsf(&self) -> bool {
        let amounts = requirement::amounts(&self.record.effective_resreq);
        amounts.is_ok_and(|amounts| amounts.iter().all(|amount| amount.resource == NATIVE))
            && !hooks::opens_no_gpu(self.machine)
    }

    /// Whether the job's own command is starting, and not a task: this is its first host, and no other run is live here.
    fn is_start(&self) -> bool {
        let engine = &self.machine.engine;
        let is_another_run = |entry: &Entry| match entry.job.marker {
            Some(Marker::FirstProcess { pid, .. }) => {
                Pid::from_raw(pid as i32) != starter() && engine.is_live(entry)
            }
            _ => false,
        };
        let runs = engine.ledger().runs_of(&Job::new(SCHEDULER, self.id, RunNumber(0))).readable;
        self.record.running_part().is_some_and(|part| part.is_first_host) && !runs.iter().any(is_another_run)
    }

    /// Whether `bqueues` shows that the job's queue has the line of ours that acts on this refusal. A profile can replace
    /// the job starter, and a container can lack its file.
    fn will_be_stopped_by_its_queue(&self) -> bool {
        let queue = env::var("LSB_QUEUE").unwrap_or_default();
        let Ok(printed) = self.commands.run("bqueues", &["-l", &queue], COMMAND_TIMEOUT) else {
            return false;
        };
        // Long lines are wrapped at any character.
        let without_spaces = |text: &str| text.replace(char::is_whitespace, "");
        let has = |marker| without_spaces(&printed.stdout).contains(&without_spaces(marker));
        match self.refused {
            Refused::Never(_) => {
                has(STARTER_MARKER) && !has("CONTAINER:") && self.commands.has_no_profile(self.id)
            }
            _ => has(PRE_EXEC_MARKER),
        }
    }

    /// Gives the reason on standard error, on the job, and at the end of the job's file for errors. Failures are ignored.
    fn tell_why(&self) {
        let line = format!("gpufence: job {} cannot have its GPUs: {}\n", self.id, self.refused);
        let _ = io::stderr().write_all(line.as_bytes());
        hooks::post(self.id, self.refused, self.commands);
        // The owner has chosen the path, so nobody else may write there.
        let is_owner = || users::find(&self.record.user).is_ok_and(|owner| owner.id == geteuid().as_raw());
        if let Some(path) = self.error_file().filter(|_| is_owner()) {
            let file = OpenOptions::new().append(true).create(true).custom_flags(libc::O_NONBLOCK).open(path);
            let _ = file.and_then(|mut file| file.write_all(line.as_bytes()));
        }
    }

    /// Returns the file that the job's standard error would go to, if it was submitted with one.
    fn error_file(&self) -> Option<PathBuf> {
        let pattern = env::var("LSB_ERRORFILE").or(env::var("LSB_OUTPUTFILE")).ok()?;
        let name =
            pattern.replace("%J", &self.id.number.to_string()).replace("%I", &self.id.index.to_string());
        Some(PathBuf::from(env::var_os("LS_SUBCWD")?).join(name))
    }

    /// Asks LSF to end a job that can never have its units, and to requeue one that has not started. A task only waits, since
    /// the rest of its job is running, and so does a job that LSF will not requeue, such as an interactive one.
    fn stop(&self) {
        let program = match self.refused {
            Refused::Never(_) => "bkill",
            _ if self.is_start() => "brequeue",
            _ => return,
        };
        let _ = self.commands.run(program, &[&self.id.to_string()], COMMAND_TIMEOUT);
    }
}

/// Returns the process of LSF that is waiting for this hook.
fn starter() -> Option<Pid> {
    Pid::from_raw(env::var("LS_JOBPID").ok()?.parse().ok().filter(|&pid| pid > 0)?)
}

/// Sleeps for `RETRY_INTERVAL` and returns true, or returns false as soon as the starter is known to be gone.
fn sleep_while_starter_lives() -> bool {
    let began = Instant::now();
    while began.elapsed() < RETRY_INTERVAL {
        if starter().is_some_and(|pid| test_kill_process(pid) == Err(Errno::SRCH)) {
            return false;
        }
        std::thread::sleep(PAUSE);
    }
    true
}
