//! The `gpufence` command.

mod cluster;
mod config;
mod elim;
mod list;
mod lsf;
#[allow(unsafe_code)]
mod nvml;
mod output;
mod run;
mod slurm;
mod source;
mod table;
mod verify;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use clap::{Parser, Subcommand};
use gpufence::config::Config;
use gpufence::node::{Caller, Node};

/// Reports GPUs and GPU partitions by type, and has the kernel keep each job to its own.
#[derive(Parser)]
#[command(version, after_help = "Exit status: 0 fine, 1 a finding, 2 could not run.")]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Read this configuration instead of /etc/gpufence/config.toml
    #[arg(long, global = true, value_name = "FILE")]
    config: Option<PathBuf>,
}

#[derive(Subcommand)]
enum Command {
    /// Show this node's GPUs and units; inside a job, the job's own
    List(list::Arguments),
    /// Print the lines that a scheduler needs for this node; change nothing
    #[command(subcommand)]
    Config(config::Scheduler),
    /// As root, run a command that can open only the given units
    Run(run::Arguments),
    /// Inside a job, check that what opens and the variables match the grant
    Verify(verify::Arguments),
    /// Save what discovery reads, for a bug report or for --root on another machine
    Capture {
        file: PathBuf,
        #[command(flatten)]
        source: source::Source,
    },
    /// Count the cluster's GPUs by type: present, free and usable, and what keeps the rest
    Avail(cluster::AvailArguments),
    /// Say why a job or pod waits, and what would start it
    Why(cluster::WhyArguments),
    /// For Slurm's HealthCheckProgram: drain this node if a GPU is unhealthy
    SlurmHealth,
    /// For slurmd's ExecStartPre: wait until the configured units exist
    SlurmWait(slurm::WaitArguments),
    #[command(hide = true, name = gpufence::slurm::controller::SUBCOMMAND)]
    SlurmDrain(slurm::DrainArguments),
    /// The parts that LSF and systemd start
    #[command(subcommand)]
    Lsf(lsf::Part),
    #[command(hide = true, name = gpufence::discover::nvml::SUBCOMMAND)]
    NvmlReport(nvml::Arguments),
}

fn main() -> ExitCode {
    let program = PathBuf::from(std::env::args_os().next().unwrap_or_default());
    if program.file_stem().is_some_and(|name| name == "elim") {
        return elim::main();
    }
    // Every job waits for this one, so it does without the parser.
    if std::env::args_os().skip(1).eq(["lsf", "eexec"]) {
        gpufence::lsf::hooks::eexec();
        return ExitCode::SUCCESS;
    }
    let arguments = Arguments::parse();
    output::show_logged_errors();
    let node = || {
        let path = arguments.config.as_deref().unwrap_or(gpufence::config::DEFAULT_PATH.as_ref());
        anyhow::ensure!(arguments.config.is_none() || path.exists(), "{} does not exist", path.display());
        Ok(Node::new(Config::load(path)?, Caller::Person))
    };
    let outcome = match &arguments.command {
        Command::List(arguments) => node().and_then(|node| list::main(arguments, &node)),
        Command::Config(scheduler) => node().and_then(|node| config::main(scheduler, &node)),
        Command::Run(arguments) => node().and_then(|node| run::main(arguments, &node)),
        Command::Verify(arguments) => node().and_then(|node| verify::main(arguments, &node)),
        Command::Capture { file, source } => node().and_then(|node| {
            source.capture(&node)?.save(file).with_context(|| format!("cannot write {}", file.display()))?;
            Ok(ExitCode::SUCCESS)
        }),
        Command::Avail(arguments) => node().and_then(|node| cluster::avail(arguments, &node.config)),
        Command::Why(arguments) => node().and_then(|node| cluster::why(arguments, &node.config)),
        Command::SlurmHealth => slurm::check_health(node()),
        Command::SlurmWait(arguments) => Ok(slurm::wait(arguments)),
        Command::SlurmDrain(arguments) => slurm::drain(arguments),
        Command::Lsf(part) => lsf::main(part, node),
        Command::NvmlReport(arguments) => nvml::main(arguments),
    };
    outcome.unwrap_or_else(|error| {
        output::complain(&format!("{error:#}"));
        ExitCode::from(2)
    })
}
