//! `gpufence config`: prints the configuration that a scheduler needs for gpufence.

mod slurm;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use advisor::check;
use advisor::setup::{logins, lsf, pbs};
use anyhow::{Context, Result};
use gpufence::machine::Machine;
use model::inventory::Inventory;

use crate::output;
use crate::source::Source;

/// The prefixes under which `make install` and the packages install gpufence, in that order.
const USUAL_PREFIXES: [&str; 2] = ["/usr/local", "/usr"];

// The subcommands of `gpufence config`, one for each scheduler.
#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Scheduler {
    /// Print the lines that Slurm's files need for this node, or the whole set-up as a patch
    Slurm(slurm::Arguments),
    /// Print the shell script that sets up a PBS server
    Pbs {
        /// Print the script that takes gpufence out again
        #[arg(long)]
        remove: bool,
        /// Print the script that deletes the vnodes of units that no longer exist
        #[arg(long, conflicts_with = "remove")]
        prune: bool,
        /// Print the script that adds an epilogue hook, which records a job's use up to its end; PBS then runs no epilogue script
        #[arg(long, conflicts_with_all = ["remove", "prune"])]
        epilogue: bool,
    },
    /// Print the stanzas that LSF's files need, and the commands that install gpufence's hooks
    Lsf {
        #[command(flatten)]
        source: Source,
        /// Print the lines and commands that take gpufence out again
        #[arg(long, conflicts_with = "root")]
        remove: bool,
    },
    /// Print the shell script that closes this node's GPUs to logins and cron
    Logins {
        /// Print the script that opens the GPUs to logins again
        #[arg(long)]
        remove: bool,
    },
}

/// Runs `gpufence config` for the chosen scheduler.
pub fn main(scheduler: &Scheduler, machine: &Machine) -> Result<ExitCode> {
    match scheduler {
        Scheduler::Slurm(arguments) => return slurm::main(arguments, machine),
        Scheduler::Logins { remove: true } => {
            output::print(&logins::removal(&prefix()?, &machine.config.logins.services))
        }
        Scheduler::Logins { .. } => {
            let has_only_slurm =
                check::slurm::is_configured() && !check::pbs::is_configured() && !check::lsf::is_configured();
            output::print(&logins::set_up(&prefix()?, &machine.config.logins.services, !has_only_slurm))
        }
        Scheduler::Lsf { remove: true, .. } => output::print(&lsf::stanzas::removal(&prefix()?)),
        Scheduler::Lsf { source, .. } => return print_lsf_stanzas(source, machine),
        Scheduler::Pbs { remove: true, .. } => output::print(&pbs::removal(&machine.config.pbs)),
        Scheduler::Pbs { prune: true, .. } => output::print(&pbs::pruning()),
        Scheduler::Pbs { epilogue: true, .. } => output::print(&pbs::epilogue()),
        Scheduler::Pbs { .. } => {
            output::print(&pbs::set_up(&machine.config.pbs, &prefix()?.join(pbs::HOOK_FILE)))
        }
    }?;
    Ok(ExitCode::SUCCESS)
}

/// Runs `gpufence config lsf`, which prints LSF's stanzas for the GPU types of the machine that `source` names.
/// Problems go to standard error, and a fault gives exit status 1.
fn print_lsf_stanzas(source: &Source, machine: &Machine) -> Result<ExitCode> {
    let inventory = source.whole_machine(&machine.node())?;
    output::print(&lsf::stanzas::set_up(&inventory, &prefix()?))?;
    Ok(report_problems(&inventory, &inventory))
}

/// Prints the faults and warnings of the `discovered` hardware on standard error, and returns a failing exit
/// status if there is a fault.
///
/// `printed` is the inventory from which the configuration was written. If it still has a fault, the
/// configuration lacks some GPUs, and a last message says so.
fn report_problems(discovered: &Inventory, printed: &Inventory) -> ExitCode {
    discovered.problems().iter().for_each(|problem| output::complain(problem));
    if !printed.all_faults().is_empty() {
        output::complain(
            "this set-up leaves out the GPUs that those faults affect; fix the faults, and run this again",
        );
    }
    output::status(discovered.all_faults().is_empty())
}

/// Returns the prefix under which gpufence's library is installed, such as `/usr`.
///
/// It tries this command's own prefix first, and then the usual ones. If none has the library, it returns
/// `/usr/local`.
pub fn prefix() -> Result<PathBuf> {
    let command = std::env::current_exe().context("cannot find the gpufence command")?;
    let mut prefixes = command.ancestors().nth(2).into_iter().chain(USUAL_PREFIXES.map(Path::new));
    let installed = prefixes.find(|prefix| prefix.join("lib/libgpufence.so").exists());
    Ok(installed.unwrap_or(USUAL_PREFIXES[0].as_ref()).to_owned())
}
