//! The commands that slurmd, slurmstepd and systemd start.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Error, Result};
use gpufence::node::Node;
use gpufence::slurm::{boot, controller, health};

use crate::output;

#[derive(clap::Args)]
pub struct WaitArguments {
    /// Give up after this long
    #[arg(long, value_name = "SECONDS", default_value_t = 120)]
    timeout: u16,
    /// The slurmd that will be started
    #[arg(long, value_name = "PATH", default_value = "slurmd")]
    slurmd: PathBuf,
    /// The options that it will be started with
    #[arg(last = true)]
    options: Vec<OsString>,
}

#[derive(clap::Args)]
pub struct DrainArguments {
    #[arg(long)]
    requeue: Option<u32>,
    cause: String,
}

/// A malformed configuration is a fault of the node too.
pub fn check_health(node: Result<Node>) -> Result<ExitCode> {
    let outcome = node
        .map_or_else(|error| controller::drain(&error.to_string()), |node| health::drain_if_unhealthy(&node));
    outcome.map(|()| ExitCode::SUCCESS).map_err(Error::msg)
}

pub fn wait(arguments: &WaitArguments) -> ExitCode {
    let WaitArguments { timeout, slurmd, options } = arguments;
    let report = |cause: &str| output::complain(&format!("waiting for the configured units: {cause}"));
    let outcome = boot::wait(slurmd, options, Duration::from_secs((*timeout).into()), report);
    output::status(
        outcome.inspect_err(|cause| output::complain(&format!("gave up waiting: {cause}"))).is_ok(),
    )
}

/// The status tells whether the job was requeued.
pub fn drain(arguments: &DrainArguments) -> Result<ExitCode> {
    controller::drain(&arguments.cause).unwrap_or_else(|error| output::complain(&error));
    arguments.requeue.map(controller::requeue).transpose().map_err(Error::msg)?;
    Ok(ExitCode::SUCCESS)
}
