//! The commands that slurmd, slurmstepd and systemd start.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use advisor::check::Severity;
use anyhow::Result;
use engine::node::Caller;
use engine::node::outage::{NodeHealth, Outage};
use gpufence::machine::Machine;
use gpufence::slurm::boot::{self, Delay};
use gpufence::slurm::controller::Controller;
use gpufence::slurm::health;

use crate::{check, output};

// The command line of `gpufence slurm-wait`.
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

// The command line of the hidden `gpufence slurm-drain`.
#[derive(clap::Args)]
pub struct DrainArguments {
    #[arg(long)]
    drain: Option<Drain>,
    #[arg(long)]
    requeue: Option<u32>,
    cause: String,
}

/// How long a drain lasts, as slurmstepd spells that on the command line.
#[derive(Clone, Copy, clap::ValueEnum)]
enum Drain {
    UntilItPasses,
    UntilResumed,
}

/// Runs `gpufence slurm-health`: restores lifted fences, checks the node, and has Slurm drain or undrain it
/// accordingly. The exit status is 0 even for a faulty node. It fails only if the check cannot run or the controller
/// cannot be told.
pub fn check_health(machine: Machine) -> Result<ExitCode> {
    let machine = machine.within(health::TIMEOUT);
    health::protect_fences(&machine);
    let (findings, inventory) = check::health(machine.clone().within(health::LOOK_TIMEOUT))?;
    health::act_on(NodeHealth::judge(check::problems(&findings, Severity::Error), &inventory), &machine)?;
    Ok(ExitCode::SUCCESS)
}

/// Runs `gpufence slurm-wait`, which waits until the node is ready and prints each new cause of delay. The exit status
/// is 1 if the node is not ready in time, or if slurmd cannot be run.
pub fn wait(WaitArguments { timeout, slurmd, options }: &WaitArguments) -> ExitCode {
    let report = |delay: &Delay| output::complain(&format!("waiting for the configured units: {delay}"));
    let outcome = boot::wait(slurmd, options, Duration::from_secs((*timeout).into()), report);
    output::status(
        outcome.inspect_err(|delay| output::complain(&format!("gave up waiting: {delay}"))).is_ok(),
    )
}

/// Runs `gpufence slurm-drain`, which drains the node, requeues a job, or both, for a slurmstepd. A failed drain is
/// only printed. Only a failed requeue makes it fail, since slurmstepd reads that from the exit status.
pub fn drain(arguments: &DrainArguments) -> Result<ExitCode> {
    let machine = Machine::with_site_config(Caller::Daemon);
    let controller = Controller::of(&machine);
    if let Some(drain) = arguments.drain {
        let outage = match drain {
            Drain::UntilItPasses => Outage::UntilItPasses,
            Drain::UntilResumed => Outage::UntilResumed,
        };
        controller
            .drain(&arguments.cause, outage)
            .unwrap_or_else(|error| output::complain(&error.to_string()));
    }
    arguments.requeue.map(|job| controller.requeue(job)).transpose()?;
    Ok(ExitCode::SUCCESS)
}
