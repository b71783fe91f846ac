//! The `gpufence` command. It parses arguments and prints results, and leaves the decisions to the other crates.

mod adopt;
mod check;
mod cluster;
mod config;
mod drain;
mod elim;
mod events;
mod help;
mod list;
mod logins;
mod lsf;
mod manual;
mod monitor;
#[allow(unsafe_code)]
mod nvml;
mod output;
mod resume;
mod run;
mod runtime;
mod slurm;
mod source;
mod table;
mod usage;
mod verify;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::{CommandFactory, Parser, Subcommand};
use engine::node::Caller;
use gpufence::config::Config;
use gpufence::machine::Machine;
use gpufence::pbs::launcher;
use model::config::DEFAULT_PATH;

/// Reports GPUs and GPU partitions by type, and has the kernel keep each job to its own.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Read this configuration instead of /etc/gpufence/config.toml
    #[arg(long, global = true, value_name = "FILE")]
    config: Option<PathBuf>,
}

// The subcommands. Each doc comment is a summary for the help, and the rest of the help is in `help`. With `defer`, clap
// builds the options of only the subcommand that is run.
#[derive(Subcommand)]
#[command(defer = true)]
enum Command {
    /// Show this node's GPUs and their units, or inside a job only that job's units
    List(list::Arguments),
    /// Show each unit's job, load and memory now, or what one job has used
    Usage(usage::Arguments),
    /// As root, run the service that records what jobs use and, under LSF, gives them their units
    Monitor(monitor::Arguments),
    /// Print the set-up that a scheduler needs for gpufence, and change nothing
    #[command(subcommand)]
    Config(config::Scheduler),
    /// Find mistakes in the hardware, the kernel and the scheduler's configuration, with their fixes
    Check(check::Arguments),
    /// As root, keep new jobs off some GPUs while the rest of the node goes on working
    Drain(drain::Arguments),
    /// As root, put drained or repaired GPUs back into service
    Resume(resume::Arguments),
    /// Show the faults, drains and returns to service of this node's GPUs, and the jobs they hit
    Events(events::Arguments),
    /// As root, run a command that can open only the given units
    Run(run::Arguments),
    /// Inside a job, check that it has its own GPUs and no others
    Verify(verify::Arguments),
    /// Save a description of this node's GPUs, for a bug report or for --root on another machine
    Capture {
        /// The file to write
        file: PathBuf,
        #[command(flatten)]
        source: source::Source,
    },
    /// Count the cluster's GPUs by type, and say how many a job of yours could get now
    Avail(cluster::AvailArguments),
    /// Say why a job or pod waits, and what would start it
    Why(cluster::WhyArguments),
    /// As root, close the GPUs to logins, users' services, cron and at
    Logins(logins::Arguments),
    /// For PAM: put a login into its user's PBS or LSF job
    Adopt(adopt::Arguments),
    /// For Slurm's HealthCheckProgram: take faulty GPUs out of service, and put them back
    SlurmHealth,
    /// For slurmd's ExecStartPre: wait until the configured units exist
    SlurmWait(slurm::WaitArguments),
    #[command(hide = true, name = gpufence::slurm::controller::SUBCOMMAND)]
    SlurmDrain(slurm::DrainArguments),
    #[command(hide = true, name = gpufence::slurm::hold::keeper::SUBCOMMAND)]
    SlurmHold(slurm::HoldArguments),
    /// Test the set-up of LSF, or run one of the hooks that LSF and systemd call
    #[command(subcommand)]
    Lsf(lsf::Part),
    #[command(hide = true, name = engine::discover::nvml::SUBCOMMAND)]
    NvmlReport(nvml::Arguments),
    #[command(hide = true, name = ::usage::sampling::nvidia::SUBCOMMAND)]
    NvmlUsage(nvml::usage::Arguments),
    #[command(hide = true)]
    WriteManual { share: PathBuf },
}

/// Runs the subcommand, or LSF's elim or task starter if the program was started under that name, or PBS's launcher. An error
/// gives exit status 2.
fn main() -> ExitCode {
    let program = PathBuf::from(std::env::args_os().next().unwrap_or_default());
    if program.file_stem().is_some_and(|name| name == "elim") {
        return elim::main();
    }
    if program.file_name().is_some_and(|name| name == gpufence::lsf::starter::TASK_STARTER) {
        return lsf::start_task();
    }
    if std::env::args_os().nth(1).is_some_and(|first| first == launcher::SUBCOMMAND) {
        output::complain(&launcher::become_the_task().to_string());
        // MoM gives this status when it cannot start a task itself.
        return ExitCode::from(254);
    }
    let arguments =
        Arguments::try_parse().unwrap_or_else(|error| help::exit_with(error, Arguments::command()));
    output::show_logged_errors();
    arguments.run().unwrap_or_else(|error| {
        output::complain(&format!("{error:#}"));
        ExitCode::from(2)
    })
}

impl Arguments {
    /// Runs the chosen subcommand with the configuration that suits it.
    fn run(&self) -> Result<ExitCode> {
        // On cgroup v1 the GPUs are closed to an administrator's login too.
        kernel::fence::denial::step_outside_of_login()?;
        match &self.command {
            Command::List(arguments) => list::main(arguments, &self.machine()?),
            Command::Usage(arguments) => usage::main(arguments, &self.machine()?),
            Command::Monitor(arguments) => monitor::main(arguments, || self.machine()),
            Command::Config(scheduler) => {
                config::main(scheduler, &Machine::new(self.exact_config()?, Caller::Person))
            }
            Command::Check(arguments) if arguments.health => check::main_of_health(self.machine()?),
            Command::Check(arguments) => check::main(arguments, self.config_path()?),
            Command::Drain(arguments) => drain::main(arguments, &self.machine()?),
            Command::Resume(arguments) => resume::main(arguments, &self.machine()?),
            Command::Events(arguments) => events::main(arguments),
            Command::Run(arguments) => run::main(arguments, &self.machine()?),
            Command::Verify(arguments) => verify::main(arguments, &self.machine()?),
            Command::Capture { file, source } => {
                let capture = source.capture(&self.machine()?.node())?;
                capture.save(file).with_context(|| format!("cannot write {}", file.display()))?;
                Ok(ExitCode::SUCCESS)
            }
            Command::Avail(arguments) => cluster::avail(arguments, &self.exact_config()?),
            Command::Why(arguments) => cluster::why(arguments, &self.exact_config()?),
            Command::Logins(arguments) => logins::main(arguments, || self.machine()),
            Command::Adopt(arguments) => adopt::main(arguments, self.machine()?),
            Command::SlurmHealth => slurm::check_health(self.machine()?),
            Command::SlurmWait(arguments) => Ok(slurm::wait(arguments)),
            Command::SlurmDrain(arguments) => slurm::drain(arguments),
            Command::SlurmHold(arguments) => slurm::hold(arguments),
            Command::Lsf(part) => lsf::main(part, || self.machine()),
            Command::NvmlReport(arguments) => nvml::main(arguments),
            Command::NvmlUsage(arguments) => nvml::usage::main(arguments),
            Command::WriteManual { share } => manual::write(Self::command(), share),
        }
    }

    /// Returns the path that `--config` names, and fails if that does not exist. Without the option it returns the
    /// default path, which need not exist.
    fn config_path(&self) -> Result<&Path> {
        let Some(path) = &self.config else { return Ok(DEFAULT_PATH.as_ref()) };
        let exists = path.try_exists().with_context(|| format!("cannot read {}", path.display()))?;
        ensure!(exists, "{} does not exist", path.display());
        Ok(path)
    }

    /// Reads the configuration file, and fails if it has a mistake. A missing file gives the defaults, unless
    /// `--config` names it.
    fn exact_config(&self) -> Result<Config> {
        Ok(Config::load(self.config_path()?)?)
    }

    /// Returns this machine for a command that jobs and daemons run. Unless `--config` is given, a mistake in the
    /// site's file does not stop it, and the last good configuration is used.
    fn machine(&self) -> Result<Machine> {
        Ok(match self.config {
            Some(_) => Machine::new(self.exact_config()?, Caller::Person),
            None => Machine::with_site_config(Caller::Person),
        })
    }
}
