//! `gpufence config`

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use gpufence::inventory::Inventory;
use gpufence::node::Node;
use gpufence::slurm::site_config::{SiteConfig, find_stock_plugins};
use gpufence::{lsf, pbs};

use crate::output;
use crate::source::Source;

const HOOK_UNDER_PREFIX: &str = "share/gpufence/pbs_hook.py";
const PLUGINS_UNDER_PREFIX: &str = "lib/gpufence/slurm";
const DEFAULT_PREFIX: &str = "/usr/local";
const STOCK_PLUGINS_UNKNOWN: &str = "/SLURMS/OWN/PLUGIN/FOLDER";

#[derive(clap::Subcommand)]
pub enum Scheduler {
    /// Lines for slurm.conf, cgroup.conf and plugstack.conf
    Slurm(SlurmArguments),
    /// A shell script of qmgr commands, for the PBS server's host
    Pbs {
        /// Print the script that takes gpufence out again
        #[arg(long)]
        remove: bool,
    },
    /// Stanzas for lsf.shared, lsf.cluster, lsb.resources and the queues
    Lsf(Source),
}

#[derive(clap::Args)]
pub struct SlurmArguments {
    #[command(flatten)]
    source: Source,
    /// The node's name in Slurm, or a range of like nodes [default: this host's short name]
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    /// The folder with Slurm's own plugins [default: found on this machine]
    #[arg(long, value_name = "PATH")]
    slurm_plugins: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn main(scheduler: &Scheduler, node: &Node) -> Result<ExitCode> {
    match scheduler {
        Scheduler::Slurm(arguments) => return slurm(arguments, node),
        Scheduler::Lsf(source) => return lsf(source, node),
        Scheduler::Pbs { remove: true } => output::print(&pbs::site_config::removal(&node.config.pbs)),
        Scheduler::Pbs { remove: false } => {
            output::print(&pbs::site_config::set_up(&node.config.pbs, &installed(HOOK_UNDER_PREFIX)?))
        }
    }?;
    Ok(ExitCode::SUCCESS)
}

fn slurm(arguments: &SlurmArguments, node: &Node) -> Result<ExitCode> {
    let inventory = arguments.source.whole_machine(node)?;

    let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let node = arguments.node.as_deref().unwrap_or(host.split('.').next().unwrap_or_default());
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_.,[]".contains(c);
    ensure!(!node.is_empty() && node.chars().all(is_allowed), "{node:?} is not a node name");

    let stock = arguments.slurm_plugins.clone().or_else(find_stock_plugins).unwrap_or_else(|| {
        output::complain("Slurm's own plugins were not found here; name their folder with --slurm-plugins");
        STOCK_PLUGINS_UNKNOWN.into()
    });
    let lines = SiteConfig::new(&inventory, node, &installed(PLUGINS_UNDER_PREFIX)?, &stock);
    if arguments.json { output::print_json(&lines) } else { output::print(&lines.to_string()) }?;

    Ok(report_problems(&inventory))
}

fn lsf(source: &Source, node: &Node) -> Result<ExitCode> {
    let inventory = source.whole_machine(node)?;
    output::print(&lsf::site_config::stanzas(
        &inventory,
        &installed("bin/gpufence")?,
        &installed("lib/gpufence/lsf")?,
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

/// Under the prefix that this command is installed in, or where `make install` would put it.
fn installed(relative: &str) -> Result<PathBuf> {
    let command = std::env::current_exe().context("cannot find the gpufence command")?;
    let beside_us =
        command.ancestors().nth(2).map(|prefix| prefix.join(relative)).filter(|path| path.exists());
    Ok(beside_us.unwrap_or_else(|| PathBuf::from(DEFAULT_PREFIX).join(relative)))
}
