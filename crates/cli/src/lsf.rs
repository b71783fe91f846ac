//! `gpufence lsf`: the service and the hooks that systemd and LSF start.

use std::os::unix::net::UnixDatagram;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};
use engine::node::Caller;
use gpufence::lsf::service::Service;
use gpufence::lsf::{daemons, esub, hooks, starter};
use gpufence::machine::Machine;
use kernel::fence::denial;

use crate::{output, run};

mod test;

/// The exit status with which `PRE_EXEC` has LSF end a job instead of trying it again.
const END_THE_JOB: u8 = 99;

// The subcommands of `gpufence lsf`.
#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Part {
    /// As root, run the service that gives starting jobs their units, without recording what they use
    Service,
    /// As root, close the GPUs to whatever LSF's running daemons start outside a fence
    Deny,
    /// As root, open the GPUs to LSF's running daemons again, as the last step of a removal
    Allow,
    /// For LSF's eexec: get this job's units, or keep it from running without them
    Eexec,
    /// For LSF's esub: add gres_gpu to a request for units of a type
    Esub,
    /// For a queue's PRE_EXEC: fail unless this job has its units
    PreExec,
    /// For the job starter: print shell commands that set this job's variables
    Variables,
    /// As an ordinary user, submit test jobs from a shared folder, and report which claims held
    Test(test::Arguments),
}

/// Runs one part of the LSF adapter. The service, `deny` and `allow` fail unless run as root, and the service never returns once
/// it has started. `machine` is not called for `eexec`, or for the service, which reads the site's file itself.
pub fn main(part: &Part, machine: impl FnOnce() -> Result<Machine>) -> Result<ExitCode> {
    let needs_root = matches!(part, Part::Service | Part::Deny | Part::Allow);
    ensure!(
        !needs_root || kernel::users::is_root(),
        "only root can make or lift a fence; run this with sudo"
    );
    match part {
        Part::Service => {
            log::set_max_level(log::LevelFilter::Info);
            let service = start_service()?;
            tell_systemd_of_readiness()?;
            service.serve();
        }
        Part::Deny => {
            denial::step_outside()?;
            let machine = machine()?;
            daemons::deny_all(&machine.engine, &machine.node().for_new_job()?)?;
        }
        Part::Allow => daemons::allow_all(&machine()?.engine)?,
        Part::Eexec => hooks::eexec(),
        Part::Esub => esub::run().context("cannot change the submission")?,
        Part::PreExec => {
            if let hooks::Verdict::End = hooks::pre_exec(&machine()?)? {
                return Ok(END_THE_JOB.into());
            }
        }
        Part::Variables => output::print(&run::shell_commands(starter::variables(&machine()?)?))?,
        Part::Test(arguments) => return test::main(arguments, &machine()?),
    }
    Ok(ExitCode::SUCCESS)
}

/// Starts the service that grants units. It answers no request until `serve` is called on it. This fails if such a service
/// is running already.
pub fn start_service() -> Result<Service> {
    Ok(Service::start(advisor::setup::lsf::reservation_methods)?)
}

/// Tells systemd that this process is ready, if systemd has started it. LSF's own unit waits for that.
pub fn tell_systemd_of_readiness() -> Result<()> {
    if let Some(systemd) = std::env::var_os("NOTIFY_SOCKET") {
        UnixDatagram::unbound()?.send_to(b"READY=1", systemd)?;
    }
    Ok(())
}

/// Whether this host runs an sbatchd that has our eexec beside it, and so belongs to an LSF that is set up for gpufence.
pub fn is_set_up_here() -> bool {
    let program = daemons::sbatchd().and_then(|sbatchd| sbatchd.program());
    program.is_some_and(|program| program.parent().is_some_and(advisor::check::lsf::has_our_eexec))
}

/// Becomes the remote task that the arguments give, inside its job's fence and with this host's variables. It returns only
/// if that fails, with the status that a shell would give.
pub fn start_task() -> ExitCode {
    output::show_logged_errors();
    let mut arguments = std::env::args_os().skip(1);
    let mut task = Command::new(arguments.next().unwrap_or_default());
    let machine = &Machine::with_site_config(Caller::Person);
    match hooks::enter_job(machine).and_then(|()| starter::variables(machine)) {
        Ok(variables) => run::set_variables(&mut task, variables),
        Err(refusal) => {
            output::complain(&refusal.to_string());
            return ExitCode::FAILURE;
        }
    }
    let error = task.args(arguments).exec();
    output::complain(&format!("cannot run {}: {error}", task.get_program().to_string_lossy()));
    ExitCode::from(127)
}
