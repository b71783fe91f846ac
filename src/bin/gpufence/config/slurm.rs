//! `gpufence config slurm`

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use gpufence::check::jobs_first;
use gpufence::inventory::Gpu;
use gpufence::ledger::Scheduler;
use gpufence::node::{Caller, Node};
use gpufence::os::tree::Tree;
use gpufence::slurm::site::existing::{self, Existing};
use gpufence::slurm::site::lines::{Paths, SiteConfig, find_stock_plugins, gres_value};
use gpufence::slurm::site::{names, stock};
use gpufence::text::hostlist::{self, HostList};

use crate::output;
use crate::source::Source;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    source: Source,
    /// The node's name in Slurm, or a range of like nodes [default: this host's short name]
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    /// The slurm.conf whose types are to be kept; /dev/null for none [default: found on this machine]
    #[arg(long, value_name = "FILE")]
    slurm_conf: Option<PathBuf>,
    /// The folder with Slurm's own plugins [default: found on this machine]
    #[arg(long, value_name = "PATH")]
    slurm_plugins: Option<PathBuf>,
    /// Print instead a gres.conf with which stock Slurm offers the same units
    #[arg(long, conflicts_with = "json")]
    stock: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn main(arguments: &Arguments, node: &Node) -> Result<ExitCode> {
    let name = arguments.node.clone().unwrap_or_else(hostlist::short_host_name);
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_.,[]".contains(c);
    let names = name.parse::<HostList>().map_err(anyhow::Error::msg)?.names();
    ensure!(!names.is_empty() && name.chars().all(is_allowed), "{name:?} is not a node name");
    let path = arguments.slurm_conf.clone().or_else(existing::find);
    let existing = path.map(|path| Existing::read(&path, &names[0])).transpose()?.unwrap_or_default();
    let name = existing.name.clone().filter(|_| arguments.node.is_none()).unwrap_or(name);

    let mut unrenamed =
        arguments.source.whole_machine(&Node::new(node.config.without_renames(), Caller::Person))?;
    let (problems, is_sound) = (unrenamed.problems(), unrenamed.all_faults().is_empty());
    // slurmd counts an unhealthy GPU too, and Slurm would kill the node's GPU jobs for a lower Gres=.
    unrenamed.gpus.iter_mut().for_each(Gpu::overlook_trouble);
    let (inventory, kept) = names::keep(unrenamed, &node.config, &existing);

    if arguments.stock {
        let tree = arguments.source.is_this_machine().then(Tree::live);
        output::print(&stock::gres_conf(&inventory, &name, &existing, tree.as_ref()))?;
    } else {
        let paths = Paths { prefix: super::prefix()?, stock_plugins: stock_plugins(arguments, &existing) };
        let lines = SiteConfig::new(&inventory, &name, &paths, &existing, &kept);
        if arguments.json { output::print_json(&lines) } else { output::print(&lines.to_string()) }?;
    }
    names::losses(&inventory, &existing).iter().for_each(|loss| output::complain(loss));
    problems.iter().for_each(|problem| output::complain(problem));
    if !inventory.all_faults().is_empty() {
        output::complain(super::LEFT_OUT);
    }
    if arguments.source.is_this_machine() && gres_value(&inventory, &existing) != existing.gres_text() {
        warn_of_running_jobs();
    }
    Ok(output::status(is_sound))
}

fn warn_of_running_jobs() {
    if let Some(jobs) = jobs_first::names(|entry| entry.job.scheduler == Scheduler::Slurm) {
        output::complain(&format!(
            "Slurm kills a node's GPU jobs when its Gres= changes, so drain the node and wait for {jobs} first"
        ));
    }
}

fn stock_plugins(arguments: &Arguments, existing: &Existing) -> Option<PathBuf> {
    let found = arguments.slurm_plugins.clone().or_else(find_stock_plugins);
    if found.is_none() && existing.setting("PluginDir").is_none() {
        output::complain("Slurm's own plugins were not found here; name their folder with --slurm-plugins");
    }
    found
}
