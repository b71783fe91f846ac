//! The commands that slurmd, slurmstepd and systemd start.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Error, Result};
use gpufence::check::Severity;
use gpufence::config::Config;
use gpufence::slurm::registration::Registration;
use gpufence::slurm::{boot, controller};

use crate::{check, output};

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

/// Slurm cannot drain one GPU, so any fault drains the node.
pub fn check_health(config: &Path) -> Result<ExitCode> {
    let faults = check::problems(&check::health(config)?, Severity::Error);
    let is_audit = Config::load(config).map_or_else(
        |_| Registration::load().is_some_and(|slurmd| slurmd.is_audit),
        |config| config.slurm.is_audit(),
    );
    faults.filter(|_| !is_audit).map(|faults| controller::drain(&faults)).transpose().map_err(Error::msg)?;
    Ok(ExitCode::SUCCESS)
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
