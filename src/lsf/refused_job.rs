//! Decides, in a job's own hook, what becomes of a job that has not got its units, and has LSF carry that out.

use std::env;
use std::fs::OpenOptions;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::time::Duration;

use engine::ledger::{Entry, Job, Marker, RunNumber};
use kernel::users;
use rustix::process::{Pid, geteuid};

use super::commands::Commands;
use super::protocol::{JobId, Refused};
use super::record::{Location, Record};
use super::resources::NATIVE;
use super::starter::opens_no_gpu;
use super::waiting::Waiting;
use super::{COMMAND_TIMEOUT, PRE_EXEC_MARKER, SCHEDULER, STARTER_MARKER, requirement};
use crate::machine::Machine;

/// How often a hook asks LSF about its job while the service is down, and so cannot ask for all jobs at once.
const POLL_INTERVAL: Duration = Duration::from_secs(3);

/// A job, or a task of one, that has not got its units.
pub struct RefusedJob<'a> {
    id: JobId,
    refused: &'a Refused,
    /// What LSF says of the job, which is empty if it has said nothing.
    record: Record,
    commands: Commands,
    machine: &'a Machine,
}

impl<'a> RefusedJob<'a> {
    /// Asks LSF about a job that was `refused`. If the service has not answered, and so has not waited for LSF to show the job
    /// running here, this waits for that. It is `None` if LSF's commands cannot be found.
    pub fn look_up(id: JobId, refused: &'a Refused, machine: &'a Machine) -> Option<Self> {
        let commands = Commands::for_hook(&machine.config.lsf).ok()?;
        let lag =
            if matches!(refused, Refused::NoAnswer(_)) { machine.config.lsf.lag() } else { Duration::ZERO };
        let is_running_here = |record: &Record| record.running_part().is_some();
        let answer = Waiting::new(POLL_INTERVAL).record(id, is_running_here, lag, &commands, &machine.engine);
        Some(Self { id, refused, record: answer.ok().flatten().unwrap_or_default(), commands, machine })
    }

    /// Whether eexec may return, because the job needs no unit from us or a later hook is certain to stop it.
    pub fn may_pass_eexec(&self) -> bool {
        let is_service_down = matches!(self.refused, Refused::NoAnswer(_));
        if self.record.may_be_out_of_date() {
            return false;
        }
        if self.asks_for_no_gpu() || (is_service_down && self.is_left_to_lsf()) {
            return true;
        }
        if self.record.running_part().is_none() {
            // Unless this host's name cannot be resolved, this is a task that names a job which is over or elsewhere.
            let is_stray_task = is_service_down && self.record.location() != Location::Unknown;
            return is_stray_task || self.will_be_stopped_by_its_queue();
        }
        self.is_start() && self.will_be_stopped_by_its_queue()
    }

    /// Whether it is certain that LSF has started the job, and that it has reserved no GPU.
    pub fn asks_for_no_gpu(&self) -> bool {
        !self.record.may_be_out_of_date()
            && requirement::amounts(&self.record.effective_resreq).is_ok_and(|amounts| amounts.is_empty())
    }

    /// Whether the job asks only for LSF's own GPUs, and gpufence has not closed them. The host has not been set up then.
    fn is_left_to_lsf(&self) -> bool {
        let amounts = requirement::amounts(&self.record.effective_resreq);
        amounts.is_ok_and(|amounts| amounts.iter().all(|amount| amount.resource == NATIVE))
            && !opens_no_gpu(self.machine)
    }

    /// Whether the job's own command is starting, and not a task: this is its first host, and no other run of it can be live
    /// here. A share that began with a task does not count, since a start ends that.
    fn is_start(&self) -> bool {
        let engine = &self.machine.engine;
        let is_another_run = |entry: &Entry| match entry.job.marker {
            Some(Marker::FirstProcess { pid, .. }) if Pid::from_raw(pid as i32) == waiting_process() => false,
            _ => !entry.job.lasts_until_released() && engine.is_live(entry),
        };
        let runs = engine.ledger().runs_of(&Job::new(SCHEDULER, self.id, RunNumber(0)));
        self.record.running_part().is_some_and(|part| part.is_first_host)
            && runs.damaged.is_empty()
            && !runs.readable.iter().any(is_another_run)
    }

    /// Whether `bqueues` shows that the job's queue has the line of ours that acts on this refusal. A profile can replace
    /// the job starter, and a container can lack its file.
    pub fn will_be_stopped_by_its_queue(&self) -> bool {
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
    pub fn tell_why(&self) {
        let line = format!("gpufence: job {} cannot have its GPUs: {}\n", self.id, self.refused);
        let _ = io::stderr().write_all(line.as_bytes());
        self.post_reason();
        // The owner has chosen the path, so nobody else may write there.
        let is_owner = || users::find(&self.record.user).is_ok_and(|owner| owner.id == geteuid().as_raw());
        if let Some(path) = self.error_file().filter(|_| is_owner()) {
            let file = OpenOptions::new().append(true).create(true).custom_flags(libc::O_NONBLOCK).open(path);
            let _ = file.and_then(|mut file| file.write_all(line.as_bytes()));
        }
    }

    /// Leaves the reason on the job, where `bjobs -l` shows it. A failure is ignored, and volclava has no `bpost`.
    pub fn post_reason(&self) {
        let message = format!("gpufence: {}", self.refused);
        let _ = self.commands.run("bpost", &["-d", &message, &self.id.to_string()], COMMAND_TIMEOUT);
    }

    /// Returns the file that the job's standard error would go to, if it was submitted with one.
    fn error_file(&self) -> Option<PathBuf> {
        let pattern = env::var("LSB_ERRORFILE").or(env::var("LSB_OUTPUTFILE")).ok()?;
        let name =
            pattern.replace("%J", &self.id.number.to_string()).replace("%I", &self.id.index.to_string());
        Some(PathBuf::from(env::var_os("LS_SUBCWD")?).join(name))
    }

    /// Asks LSF to end a starting job if it can never have its units, and otherwise to requeue it. LSF may decline, as for
    /// the requeue of an interactive job. Nothing is done for a task, since the rest of its job is running.
    pub fn stop(&self) {
        let program = if matches!(self.refused, Refused::Never(_)) { "bkill" } else { "brequeue" };
        if self.is_start() {
            let _ = self.commands.run(program, &[&self.id.to_string()], COMMAND_TIMEOUT);
        }
    }
}

/// Returns the process of LSF that is waiting for this hook.
pub fn waiting_process() -> Option<Pid> {
    Pid::from_raw(env::var("LS_JOBPID").ok()?.parse().ok().filter(|&pid| pid > 0)?)
}
