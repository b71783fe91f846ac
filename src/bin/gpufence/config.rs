//! `gpufence config`

mod slurm;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use gpufence::inventory::Inventory;
use gpufence::node::Node;
use gpufence::{lsf, pbs};

use crate::output;
use crate::source::Source;

const HOOK_UNDER_PREFIX: &str = "share/gpufence/pbs_hook.py";
const DEFAULT_PREFIX: &str = "/usr/local";

#[derive(clap::Subcommand)]
pub enum Scheduler {
    /// Lines for Slurm's files, and the renames that keep the site's types
    Slurm(slurm::Arguments),
    /// A shell script of qmgr commands, for the PBS server's host
    Pbs {
        /// Print the script that takes gpufence out again
        #[arg(long)]
        remove: bool,
    },
    /// Stanzas for lsf.shared, lsf.cluster, lsb.resources and the queues
    Lsf(Source),
}

pub fn main(scheduler: &Scheduler, node: &Node) -> Result<ExitCode> {
    match scheduler {
        Scheduler::Slurm(arguments) => return slurm::main(arguments, node),
        Scheduler::Lsf(source) => return lsf(source, node),
        Scheduler::Pbs { remove: true } => output::print(&pbs::site_config::removal(&node.config.pbs)),
        Scheduler::Pbs { remove: false } => {
            output::print(&pbs::site_config::set_up(&node.config.pbs, &prefix()?.join(HOOK_UNDER_PREFIX)))
        }
    }?;
    Ok(ExitCode::SUCCESS)
}

fn lsf(source: &Source, node: &Node) -> Result<ExitCode> {
    let inventory = source.whole_machine(node)?;
    output::print(&lsf::site_config::stanzas(
        &inventory,
        &prefix()?.join("bin/gpufence"),
        &prefix()?.join("lib/gpufence/lsf"),
    ))?;
    Ok(report_problems(&inventory))
}

fn report_problems(inventory: &Inventory) -> ExitCode {
    inventory.problems().iter().for_each(|problem| output::complain(problem));
    let is_whole = inventory.all_faults().is_empty();
    if !is_whole {
        output::complain("what could not be used is left out");
    }
    output::status(is_whole)
}

/// The one that this command is installed in, or else where `make install` would put it.
pub fn prefix() -> Result<PathBuf> {
    let command = std::env::current_exe().context("cannot find the gpufence command")?;
    let ours = command.ancestors().nth(2).filter(|prefix| prefix.join("lib/gpufence").exists());
    Ok(ours.unwrap_or(DEFAULT_PREFIX.as_ref()).to_owned())
}
