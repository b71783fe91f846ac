//! Lets a process that MoM has not launched into a job: a site's prologue or epilogue, or a login of the job's owner.

use std::cmp::Reverse;
use std::path::Path;
use std::process::Command;

use engine::Refusal;
use kernel::{command, files};
use model::grant::Variable;

use super::Host;
use super::event::{EVENT_TIMEOUT, job_of};
use super::input::Input;

/// The most that `printjob` may print.
const MAX_RECORD_BYTES: u64 = 64 << 20;
/// The lowest of the numbers by which MoM marks a job that has begun to end.
const FIRST_EXITING_SUBSTATE: u32 = 50;

impl Host {
    /// Moves this process, which must be root's and have one thread, into the fence of the job `id`, and returns that
    /// job's variables. If the job has not started yet, it is admitted now, and its tasks get the same units later.
    ///
    /// `printjob` is PBS's command that reads MoM's record of a job. It fails if MoM has no such job, or if a launch
    /// would be refused. On a host without GPUs it moves nothing and returns no variables.
    pub fn enter_job(self, id: &str, printjob: &Path) -> Result<Vec<Variable>, Refusal> {
        let host = Self { machine: self.machine.within(EVENT_TIMEOUT), ..self };
        if id.contains('/') || !host.job_file(id).exists() {
            return Err(Refusal::blaming_job(format!(
                "MoM has no job {id} on this host; give the job's whole id, such as 12.server"
            )));
        }
        job_of(Input(host.describe_job(id, printjob)?.as_bytes()), &host)?.enter()
    }

    /// Does what [`Self::enter_job`] does for the newest running job of `user` that has GPUs on this host. It does nothing
    /// if there is none. A job whose record cannot be read is passed over.
    pub fn enter_job_of_user(&self, user: &str, printjob: &Path) -> Result<(), Refusal> {
        let names = files::names_if_any(self.job_file("").parent().unwrap_or(&self.mom_home))?;
        let mut ids = Vec::from_iter(names.iter().filter_map(|name| name.strip_suffix(".JB")));
        ids.sort_by_key(|id| {
            Reverse(id.split(['.', '[']).next().and_then(|number| number.parse::<u64>().ok()))
        });
        for id in ids {
            let Ok(description) = self.describe_job(id, printjob) else { continue };
            let input = Input(description.as_bytes());
            let is_running_for_user = input.required::<String>("job.euser").is_ok_and(|owner| owner == user)
                && input
                    .required::<u32>("job.substate")
                    .is_ok_and(|substate| substate < FIRST_EXITING_SUBSTATE);
            if let Some(job) =
                job_of(input, self).ok().filter(|job| is_running_for_user && job.has_gpus_here())
            {
                return job.enter().map(drop);
            }
        }
        Ok(())
    }

    /// Reads MoM's record of the job `id` with `printjob`, and returns what matters of it in the form of an event.
    fn describe_job(&self, id: &str, printjob: &Path) -> Result<String, Refusal> {
        let timeout = self.machine.engine.time_for(EVENT_TIMEOUT);
        let printed =
            command::output(Command::new(printjob).arg(self.job_file(id)), timeout, MAX_RECORD_BYTES)
                .map_err(|error| {
                    Refusal::blaming_node(format!("cannot run {}: {error}", printjob.display()))
                })?;
        let mut input = format!("pbs.event().job.id={id}\npbs.event().job._msmom=True\n");
        for (name, value) in
            String::from_utf8_lossy(&printed.stdout).lines().filter_map(|line| line.split_once(" = "))
        {
            // A job's own text may look like any other attribute by chance.
            if ["exec_host2", "exec_vnode", "run_version", "schedselect", "euser", "substate"].contains(&name)
            {
                input += &format!("pbs.event().job.{name}={value}\n");
            }
        }
        Ok(input)
    }
}
