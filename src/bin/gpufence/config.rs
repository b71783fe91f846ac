//! `gpufence config`

mod slurm;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use gpufence::inventory::Inventory;
use gpufence::node::Node;
use gpufence::{lsf, pbs};

use crate::output;
use crate::source::Source;

/// Of `make install`, and of the packages.
const USUAL_PREFIXES: [&str; 2] = ["/usr/local", "/usr"];
const LEFT_OUT: &str = "what could not be used is left out";

#[derive(clap::Subcommand)]
pub enum Scheduler {
    /// Lines for Slurm's files, and the renames that keep the site's types
    #[command(
        after_help = "Examples:\n  gpufence config slurm\n  gpufence config slurm --root gpu01.json --node 'gpu[01-16]'"
    )]
    Slurm(slurm::Arguments),
    /// A shell script of qmgr commands, for the PBS server's host
    #[command(after_help = "Example:\n  gpufence config pbs | sudo sh")]
    Pbs {
        /// Print the script that takes gpufence out again
        #[arg(long)]
        remove: bool,
    },
    /// Stanzas for lsf.shared, lsf.cluster, lsb.resources and the queues
    #[command(after_help = "Example:\n  gpufence config lsf")]
    Lsf(Source),
}

pub fn main(scheduler: &Scheduler, node: &Node) -> Result<ExitCode> {
    match scheduler {
        Scheduler::Slurm(arguments) => return slurm::main(arguments, node),
        Scheduler::Lsf(source) => return lsf(source, node),
        Scheduler::Pbs { remove: true } => output::print(&pbs::site_config::removal(&node.config.pbs)),
        Scheduler::Pbs { remove: false } => output::print(&pbs::site_config::set_up(
            &node.config.pbs,
            &prefix()?.join(pbs::site_config::HOOK_FILE),
        )),
    }?;
    Ok(ExitCode::SUCCESS)
}

fn lsf(source: &Source, node: &Node) -> Result<ExitCode> {
    let inventory = source.whole_machine(node)?;
    output::print(&lsf::site_config::stanzas(&inventory, &prefix()?))?;
    Ok(report_problems(&inventory))
}

fn report_problems(inventory: &Inventory) -> ExitCode {
    inventory.problems().iter().for_each(|problem| output::complain(problem));
    let is_whole = inventory.all_faults().is_empty();
    if !is_whole {
        output::complain(LEFT_OUT);
    }
    output::status(is_whole)
}

/// The one that this command is installed in, or else that of another installation, or the default.
pub fn prefix() -> Result<PathBuf> {
    let command = std::env::current_exe().context("cannot find the gpufence command")?;
    let mut prefixes = command.ancestors().nth(2).into_iter().chain(USUAL_PREFIXES.map(Path::new));
    let installed = prefixes.find(|prefix| prefix.join("lib/libgpufence.so").exists());
    Ok(installed.unwrap_or(USUAL_PREFIXES[0].as_ref()).to_owned())
}
