//! `gpufence lsf`

use std::os::unix::net::UnixDatagram;
use std::process::ExitCode;

use anyhow::{Result, anyhow, ensure};
use gpufence::fence::denial;
use gpufence::lsf::service::Service;
use gpufence::lsf::{self, hooks};
use gpufence::node::Node;

use crate::output;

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

pub fn main(part: &Part, node: impl FnOnce() -> Result<Node>) -> Result<ExitCode> {
    let needs_root = matches!(part, Part::Service | Part::Deny);
    ensure!(!needs_root || rustix::process::geteuid().is_root(), "only root can make a fence");
    let failure = |error: Box<dyn std::error::Error>| anyhow!("{error}");
    match part {
        Part::Service => {
            log::set_max_level(log::LevelFilter::Info);
            let service = Service::start().map_err(failure)?;
            // LSF's unit is ordered after ours, so systemd must know when we are ready.
            if let Some(systemd) = std::env::var_os("NOTIFY_SOCKET") {
                UnixDatagram::unbound()?.send_to(b"READY=1", systemd)?;
            }
            service.serve();
        }
        Part::Deny => {
            denial::step_outside()?;
            lsf::deny_all(&node()?.for_launch()?)?;
        }
        Part::Eexec => hooks::eexec(),
        Part::PreExec => hooks::pre_exec(&node()?).map_err(failure)?,
        Part::Variables => {
            let command = |(name, value): (&str, Option<String>)| match value {
                Some(value) => format!("export {name}='{}'\n", value.replace('\'', r"'\''")),
                None => format!("unset {name}\n"),
            };
            output::print(
                &hooks::variables(&node()?).map_err(failure)?.into_iter().map(command).collect::<String>(),
            )?;
        }
    }
    Ok(ExitCode::SUCCESS)
}
