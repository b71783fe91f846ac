//! The `--root` option.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use gpufence::capture::Capture;
use gpufence::discover::nvml::NvmlSource;
use gpufence::inventory::Inventory;
use gpufence::node::{self, Node};

#[derive(clap::Args)]
pub struct Source {
    /// Read a capture, or a folder that stands for /, instead of this machine
    #[arg(long, value_name = "PATH")]
    root: Option<PathBuf>,
}

impl Source {
    pub fn capture(&self, node: &Node) -> Result<Capture> {
        let Some(root) = &self.root else {
            require_outside_fence()?;
            return Ok(node.capture()?);
        };
        if !root.is_dir() {
            return Ok(Capture::load(root)?);
        }
        let is_a_root = ["sys", "proc"].iter().any(|folder| root.join(folder).is_dir());
        ensure!(is_a_root, "{} cannot stand for /: it has no sys or proc folder", root.display());
        Ok(Capture::take(root, &NvmlSource::Saved, Vec::new()))
    }

    pub fn is_this_machine(&self) -> bool {
        self.root.is_none()
    }

    /// `None` if this machine is meant.
    pub fn another_machine(&self, node: &Node) -> Result<Option<Inventory>> {
        self.root.as_ref().map(|root| Ok(node.configured(self.capture(node)?.replay(root)))).transpose()
    }

    pub fn whole_machine(&self, node: &Node) -> Result<Inventory> {
        self.another_machine(node)?.map_or_else(|| require_outside_fence().map(|()| node.discover()), Ok)
    }
}

pub fn require_outside_fence() -> Result<()> {
    ensure!(
        !node::is_any_file_denied(),
        "only part of the node can be seen from inside a job; run this outside"
    );
    Ok(())
}
