//! `gpufence config slurm`: prints the lines that a node needs in Slurm's configuration.

use std::path::PathBuf;
use std::process::ExitCode;

use advisor::check::slurm::Options;
use advisor::check::{Host, running_jobs};
use advisor::setup::slurm::existing::{self, ExistingConfig};
use advisor::setup::slurm::lines::{Paths, SiteConfig, find_stock_plugins, required_gres};
use advisor::setup::slurm::{diff, names, stock};
use anyhow::{Result, ensure};
use engine::Engine;
use engine::discover::tree::Tree;
use gpufence::machine::Machine;
use gpufence::slurm::SCHEDULER;
use gpufence::slurm::hostlist::HostList;
use kernel::host_name::short_host_name;
use model::inventory::Gpu;

use crate::output;
use crate::source::Source;

// The command line of `gpufence config slurm`.
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    source: Source,
    /// The node's name in Slurm, or a range of like nodes [default: this host's short name]
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    /// The slurm.conf whose names of GPU types are kept, or /dev/null to keep none [default: found on this machine]
    #[arg(long, value_name = "FILE")]
    slurm_conf: Option<PathBuf>,
    /// The folder with Slurm's own plugins [default: found on this machine]
    #[arg(long, value_name = "PATH")]
    slurm_plugins: Option<PathBuf>,
    /// Print instead a gres.conf with which Slurm offers the same units without gpufence
    #[arg(long, conflicts_with = "json")]
    stock: bool,
    /// Print the whole set-up as a patch to this node's own files, for patch -p1 -d /
    #[arg(long, conflicts_with_all = ["json", "stock", "root", "slurm_plugins"])]
    diff: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// Runs `gpufence config slurm`. It prints the lines for the node, keeping the site's GPU types where it can, and warns
/// about faults, lost types and running jobs on standard error. Unhealthy GPUs are counted too. The exit status is 1 if
/// the node has a fault, although the lines are printed.
pub fn main(arguments: &Arguments, machine: &Machine) -> Result<ExitCode> {
    let name = arguments.node.clone().unwrap_or_else(short_host_name);
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_.,[]".contains(c);
    let names = name.parse::<HostList>()?.names();
    ensure!(
        !names.is_empty() && name.chars().all(is_allowed),
        "{name:?} is not a node name; give --node a name such as gpu01, or a range such as gpu[01-16]"
    );
    let path = arguments.slurm_conf.clone().or_else(existing::find_slurm_conf);
    ensure!(path.is_some() || !arguments.diff, "no slurm.conf was found; name it with --slurm-conf");
    let existing = path.map(|path| ExistingConfig::read(&path, &names[0])).transpose()?.unwrap_or_default();
    let name = existing.node_name.clone().filter(|_| arguments.node.is_none()).unwrap_or(name);

    let discovered = arguments.source.whole_machine(&machine.without_renames().node())?;
    let mut unrenamed = discovered.clone();
    // Count unhealthy GPUs too. slurmd does, and Slurm would kill the node's GPU jobs if `Gres=` were
    // lowered.
    unrenamed.gpus.iter_mut().for_each(Gpu::treat_as_healthy);
    let (inventory, settings) = names::match_site_config(unrenamed, &machine.config.node, &existing);

    // With a unit hidden, the site's types cannot be matched to the hardware, and a patch would leave the node drained.
    let hiding_faults = inventory.all_faults();
    ensure!(
        !arguments.diff || hiding_faults.is_empty(),
        "no patch is made, because a fault hides some of the node's GPUs: {}; run `sudo gpufence check` to see how to repair it",
        hiding_faults.join("; ")
    );

    if arguments.stock {
        let tree = arguments.source.is_this_machine().then(Tree::live);
        output::print(&stock::gres_conf(&inventory, &name, &existing, tree.as_ref()))?;
    } else {
        let paths = Paths { prefix: super::prefix()?, stock_plugins: stock_plugins(arguments, &existing) };
        let lines = SiteConfig::new(&inventory, &name, &paths, &existing, &settings);
        if arguments.diff {
            let host = Host {
                inventory: machine.node().configured(discovered.clone()),
                machine: machine.clone(),
                prefix: paths.prefix.clone(),
            };
            let options = Options {
                node: Some(names[0].clone()),
                slurm_conf: arguments.slurm_conf.clone(),
                release: None,
            };
            let patch = diff::patch(&host, &options, &lines, &paths)?;
            if patch.is_empty() {
                output::complain("this node is set up already, so the patch is empty");
            }
            output::print_bytes(&patch)?;
        } else if arguments.json {
            output::print_json(&lines)?;
        } else {
            output::print(&lines.to_string())?;
        }
    }
    names::unlisted_node_warning(&names[0], &existing).iter().for_each(|warning| output::complain(warning));
    if hiding_faults.is_empty() {
        names::lost_type_warnings(&inventory, &existing).iter().for_each(|loss| output::complain(loss));
    }
    let status = super::report_problems(&discovered, &inventory);
    if arguments.source.is_this_machine() && required_gres(&inventory, &existing) != existing.gres_text() {
        warn_about_running_jobs(&machine.engine);
    }
    Ok(status)
}

/// Warns that a change of `Gres=` would kill this node's running Slurm GPU jobs, if the ledger has any.
fn warn_about_running_jobs(engine: &Engine) {
    if let Some(jobs) = running_jobs::names(engine, |entry| entry.job.scheduler == SCHEDULER) {
        output::complain(&format!(
            "Slurm kills a node's GPU jobs when its Gres= changes, so drain the node and wait for {jobs} first"
        ));
    }
}

/// Returns the folder with Slurm's own plugins, from `--slurm-plugins` or by searching this machine. It warns
/// if the folder is unknown and slurm.conf has no `PluginDir` to use instead.
fn stock_plugins(arguments: &Arguments, existing: &ExistingConfig) -> Option<PathBuf> {
    let found = arguments.slurm_plugins.clone().or_else(find_stock_plugins);
    if found.is_none() && existing.setting("PluginDir").is_none() {
        output::complain("Slurm's own plugins were not found here; name their folder with --slurm-plugins");
    }
    found
}
