//! Lets a site's prologue or epilogue run a command with just its job's units. PBS tells those scripts only the job's id.

use std::path::Path;
use std::process::Command;

use engine::Refusal;
use kernel::command;
use model::grant::Variable;

use super::Host;
use super::event::{EVENT_TIMEOUT, job_of};
use super::input::Input;

/// The most that `printjob` may print.
const MAX_RECORD_BYTES: u64 = 64 << 20;

impl Host {
    /// Moves this process, which must be root's and have one thread, into the fence of the job `id`, and returns that
    /// job's variables. If the job has not started yet, it is admitted now, and its tasks get the same units later.
    ///
    /// `printjob` is PBS's command that reads MoM's record of a job. It fails if MoM has no such job, or if a launch
    /// would be refused. On a host without GPUs it moves nothing and returns no variables.
    pub fn enter_job(self, id: &str, printjob: &Path) -> Result<Vec<Variable>, Refusal> {
        let host = Self { machine: self.machine.within(EVENT_TIMEOUT), ..self };
        let record = host.job_file(id);
        if id.contains('/') || !record.exists() {
            return Err(Refusal::blaming_job(format!(
                "MoM has no job {id} on this host; give the job's whole id"
            )));
        }
        let printed = command::output(Command::new(printjob).arg(record), EVENT_TIMEOUT, MAX_RECORD_BYTES)
            .map_err(|error| Refusal::blaming_node(format!("cannot run {}: {error}", printjob.display())))?;
        let mut input = format!("pbs.event().job.id={id}\npbs.event().job._msmom=True\n");
        for (name, value) in
            String::from_utf8_lossy(&printed.stdout).lines().filter_map(|line| line.split_once(" = "))
        {
            // A job's own text may look like any other attribute by chance.
            if ["exec_host2", "exec_vnode", "run_version", "schedselect"].contains(&name) {
                input += &format!("pbs.event().job.{name}={value}\n");
            }
        }
        job_of(Input(input.as_bytes()), &host)?.enter()
    }
}
