//! Where a command gets its inventory from.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use gpufence::config::Config;
use gpufence::discover::{discover, nvml::NvmlSource};
use gpufence::fence::verify::try_unit_here;
use gpufence::inventory::{Inventory, snapshot};
use gpufence::tree::Tree;

#[derive(clap::Args)]
pub struct Source {
    /// Read a folder that stands for / instead of this machine
    #[arg(long, value_name = "PATH")]
    root: Option<PathBuf>,
}

impl Source {
    pub fn is_this_machine(&self) -> bool {
        self.root.is_none()
    }

    pub fn discover(&self, config: &Config) -> Result<Inventory> {
        let Some(root) = &self.root else { return Ok(configured(discover_here(config), config)) };
        let tree = Tree::at(root);
        let is_a_root = ["sys", "proc"].iter().any(|folder| tree.path(folder).is_dir());
        ensure!(is_a_root, "{} cannot stand for /: it has no sys or proc folder", root.display());
        Ok(configured(discover(&tree, &NvmlSource::Saved), config))
    }
}

/// The snapshot, if this process is inside a fence. The drivers would show it only part of the node.
pub fn snapshot_if_fenced(config: &Config) -> Option<Inventory> {
    snapshot::load().ok().flatten().filter(is_fenced).map(|inventory| configured(inventory, config))
}

/// The inventory that running jobs were granted from.
pub fn as_granted(config: &Config) -> Result<Inventory> {
    Ok(configured(snapshot::load()?.unwrap_or_else(|| discover_here(config)), config))
}

/// For a launch: the snapshot while it is whole and true, or else a new one.
pub fn for_launch(config: &Config) -> Result<Inventory> {
    let inventory = match snapshot::load().ok().flatten() {
        Some(saved) if is_fenced(&saved) => saved.layout.check(&Tree::live()).map(|()| saved)?,
        Some(saved) if saved.all_faults().is_empty() && saved.layout.check(&Tree::live()).is_ok() => saved,
        _ => {
            let found = discover_here(config);
            if let Some(Err(error)) =
                (!found.is_empty() && !is_fenced(&found)).then(|| snapshot::save(&found))
            {
                crate::output::complain(&error.to_string());
            }
            found
        }
    };
    Ok(configured(inventory, config))
}

fn is_fenced(inventory: &Inventory) -> bool {
    inventory.units().any(|held| try_unit_here(held.unit) == Err(rustix::io::Errno::PERM))
}

fn discover_here(config: &Config) -> Inventory {
    let command =
        std::env::current_exe().map_err(|error| format!("cannot find the gpufence command: {error}"));
    discover(&Tree::live(), &NvmlSource::Helper { command, config: &config.nvidia, keep_environment: true })
}

fn configured(mut inventory: Inventory, config: &Config) -> Inventory {
    config.apply_to(&mut inventory);
    inventory
}
