//! The commands that slurmd, slurmstepd and systemd start.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Error, Result};
use gpufence::check::Severity;
use gpufence::config::Config;
use gpufence::discover::may_have_gpus;
use gpufence::fence::{Hierarchy, delegation};
use gpufence::inventory::Gpu;
use gpufence::node::Node;
use gpufence::node::outage::History;
use gpufence::slurm::controller::{self, Drain};
use gpufence::slurm::{boot, cgroups};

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
    drain: Option<Drain>,
    #[arg(long)]
    requeue: Option<u32>,
    cause: String,
}

/// Drains the node for any fault, since Slurm cannot drain one GPU, and undrains it after one that has passed.
pub fn check_health(node: Node) -> Result<ExitCode> {
    let config = node.config.clone();
    if !config.slurm.is_audit() && may_have_gpus() {
        // slurmd starts this check, so its unit is ours too.
        delegation::ensure(std::process::id());
        Hierarchy::find().iter().for_each(cgroups::restore_lifted);
    }
    let (findings, inventory) = check::health(node)?;
    let is_suspect = inventory.gpus.iter().any(|gpu| gpu.suspicion.is_some());
    let drain =
        if inventory.gpus.iter().any(Gpu::is_damaged) { Drain::UntilResumed } else { Drain::UntilItPasses };
    match check::problems(&findings, Severity::Error) {
        Some(faults) if !config.slurm.is_audit() => controller::drain(&faults, drain, &config.health),
        None if !is_suspect => controller::undrain_if_due(&config.health),
        _ => {
            History::update(History::note_fault);
            Ok(())
        }
    }
    .map_err(Error::msg)?;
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
    if let Some(drain) = arguments.drain {
        controller::drain(&arguments.cause, drain, &Config::of_site().health)
            .unwrap_or_else(|error| output::complain(&error));
    }
    arguments.requeue.map(controller::requeue).transpose().map_err(Error::msg)?;
    Ok(ExitCode::SUCCESS)
}
