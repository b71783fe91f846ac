//! `gpufence lsf`: the service and the hooks that systemd and LSF start.

use std::os::unix::net::UnixDatagram;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use gpufence::lsf::service::Service;
use gpufence::lsf::{daemons, hooks};
use gpufence::machine::Machine;
use kernel::fence::denial;
use model::grant::Variable;

use crate::output;

// The subcommands of `gpufence lsf`.
#[derive(clap::Subcommand)]
pub enum Part {
    /// As root, give starting jobs their units
    #[command(after_help = "Example:\n  ExecStart=/usr/bin/gpufence lsf service")]
    Service,
    /// As root, close the GPUs to whatever LSF's running daemons start outside a fence
    #[command(after_help = "Example:\n  sudo gpufence lsf deny")]
    Deny,
    /// For LSF's eexec: ask the service for this job's units
    #[command(after_help = "Example:\n  gpufence lsf eexec </dev/null")]
    Eexec,
    /// For a queue's PRE_EXEC: fail unless this job has its units
    #[command(after_help = "Example:\n  PRE_EXEC = /usr/bin/gpufence lsf pre-exec")]
    PreExec,
    /// For the job starter: print shell commands that set this job's variables
    #[command(after_help = "Example:\n  eval \"$(gpufence lsf variables || echo exit 1)\"")]
    Variables,
}

/// Runs one part of the LSF adapter. The service and `deny` fail unless run as root, and the service never returns once
/// it has started. `machine` is not called for `eexec`, or for the service, which reads the site's file itself.
pub fn main(part: &Part, machine: impl FnOnce() -> Result<Machine>) -> Result<ExitCode> {
    let needs_root = matches!(part, Part::Service | Part::Deny);
    ensure!(!needs_root || kernel::users::is_root(), "only root can make a fence");
    match part {
        Part::Service => {
            log::set_max_level(log::LevelFilter::Info);
            let service = Service::start()?;
            // LSF's unit is ordered after ours, so systemd must know when we are ready.
            if let Some(systemd) = std::env::var_os("NOTIFY_SOCKET") {
                UnixDatagram::unbound()?.send_to(b"READY=1", systemd)?;
            }
            service.serve();
        }
        Part::Deny => {
            denial::step_outside()?;
            let machine = machine()?;
            daemons::deny_all(&machine.engine, &machine.node().for_new_job()?)?;
        }
        Part::Eexec => hooks::eexec(),
        Part::PreExec => hooks::pre_exec(&machine()?)?,
        Part::Variables => {
            output::print(&hooks::variables(&machine()?)?.iter().map(shell_command).collect::<String>())?
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// Returns the line of shell that sets or unsets a variable. The value is quoted, so that it stays text.
fn shell_command((name, value): &Variable) -> String {
    match value {
        Some(value) => format!("export {name}='{}'\n", value.replace('\'', r"'\''")),
        None => format!("unset {name}\n"),
    }
}
