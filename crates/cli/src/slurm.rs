//! The commands that slurmd, slurmstepd and systemd start.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use advisor::check::Severity;
use anyhow::Result;
use engine::discover::may_have_gpus;
use engine::node::Caller;
use engine::node::outage::{NodeHealth, Outage};
use gpufence::machine::Machine;
use gpufence::slurm::boot::{self, Delay};
use gpufence::slurm::controller::Controller;
use gpufence::slurm::health;
use gpufence::slurm::hold::{Occasion, Standing, keeper};

use crate::{check, output};

// The command line of `gpufence slurm-wait`.
#[derive(clap::Args)]
pub struct WaitArguments {
    /// Give up after this many seconds
    #[arg(long, value_name = "SECONDS", default_value_t = 120)]
    timeout: u16,
    /// The slurmd program that will be started
    #[arg(long, value_name = "PATH", default_value = "slurmd")]
    slurmd: PathBuf,
    /// The options that slurmd will be started with
    #[arg(last = true)]
    options: Vec<OsString>,
}

// The command line of the hidden `gpufence slurm-drain`.
#[derive(clap::Args)]
pub struct DrainArguments {
    #[arg(long)]
    drain: Option<Until>,
    #[arg(long)]
    requeue: Option<u32>,
    cause: String,
}

// The command line of the hidden `gpufence slurm-hold`.
#[derive(clap::Args)]
pub struct HoldArguments {
    #[arg(long)]
    after: Option<u32>,
}

/// How long a drain lasts, as slurmstepd spells that on the command line.
#[derive(Clone, Copy, clap::ValueEnum)]
enum Until {
    #[value(name = "until-it-passes")]
    ItPasses,
    #[value(name = "until-gpu-is-held")]
    GpuIsHeld,
    #[value(name = "until-resumed")]
    Resumed,
}

/// Runs `gpufence slurm-health`: restores lifted fences, checks the node, and has Slurm hold its GPUs, drain it or
/// undrain it accordingly. The exit status is 0 even for a faulty node. It fails only if the check cannot run or the
/// controller cannot be told.
pub fn check_health(machine: Machine) -> Result<ExitCode> {
    let machine = machine.within(health::TIMEOUT);
    health::protect_fences(&machine);
    let controller = Controller::of_daemon(&machine)?;
    let is_after_boot = may_have_gpus() && controller.commands.remember();
    check_and_tell(&controller, Occasion::SoundNode { is_after_boot })?;
    Ok(ExitCode::SUCCESS)
}

/// Checks the node, and tells Slurm what was found. `if_sound` says what has prompted the check, and applies only if the
/// node has no fault of its own.
pub fn check_and_tell(controller: &Controller, if_sound: Occasion) -> Result<Standing> {
    let (findings, inventory) = check::health(controller.machine.clone().within(health::LOOK_TIMEOUT))?;
    let faults: Vec<_> = findings.chunks(1).filter_map(|one| check::problems(one, Severity::Error)).collect();
    Ok(health::act_on(NodeHealth::judge(&faults, &inventory), &inventory, controller, if_sound)?)
}

/// Runs `gpufence slurm-hold`, the process that takes a hold on a unit as soon as a job leaves it. With `--after`, which a
/// slurmstepd gives as its job ends, it only keeps new jobs off the node until that process has the unit.
pub fn hold(arguments: &HoldArguments) -> Result<ExitCode> {
    match arguments.after {
        Some(job) => {
            keeper::pause_after(job, &Controller::of_daemon(&Machine::with_site_config(Caller::Daemon))?)?
        }
        None => keeper::run(),
    }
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
    let controller = Controller::of_daemon(&machine)?;
    if let Some(drain) = arguments.drain {
        let outage = match drain {
            Until::ItPasses => Outage::UntilItPasses,
            Until::GpuIsHeld => Outage::UntilGpuIsHeld,
            Until::Resumed => Outage::UntilResumed,
        };
        controller
            .drain(&arguments.cause, outage)
            .unwrap_or_else(|error| output::complain(&error.to_string()));
    }
    arguments.requeue.map(|job| controller.requeue(job)).transpose()?;
    Ok(ExitCode::SUCCESS)
}
