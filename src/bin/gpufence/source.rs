//! The `--root` option.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use gpufence::discover::{discover, nvml::NvmlSource};
use gpufence::inventory::Inventory;
use gpufence::node::Node;
use gpufence::tree::Tree;

#[derive(clap::Args)]
pub struct Source {
    /// Read a folder that stands for / instead of this machine
    #[arg(long, value_name = "PATH")]
    root: Option<PathBuf>,
}

impl Source {
    /// `None` if this machine is meant.
    pub fn another_machine(&self, node: &Node) -> Result<Option<Inventory>> {
        let Some(root) = &self.root else { return Ok(None) };
        let tree = Tree::at(root);
        let is_a_root = ["sys", "proc"].iter().any(|folder| tree.path(folder).is_dir());
        ensure!(is_a_root, "{} cannot stand for /: it has no sys or proc folder", root.display());
        Ok(Some(node.configured(discover(&tree, &NvmlSource::Saved))))
    }

    pub fn whole_machine(&self, node: &Node) -> Result<Inventory> {
        if let Some(inventory) = self.another_machine(node)? {
            return Ok(inventory);
        }
        let is_fenced = node.snapshot_if_fenced().is_some();
        ensure!(!is_fenced, "only part of the node can be seen from inside a job; run this outside");
        Ok(node.discover())
    }
}
