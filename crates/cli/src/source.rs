//! The `--root` option, which makes a command read a capture or a folder instead of this machine.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use engine::capture::Capture;
use engine::discover::nvml::NvmlSource;
use engine::node::{self, Node};
use model::inventory::Inventory;

// The machine that a command reads: this one, or the one that `--root` names.
#[derive(clap::Args)]
pub struct Source {
    /// Read a capture, or a copy of another machine's root folder, instead of this machine
    #[arg(long, value_name = "PATH")]
    root: Option<PathBuf>,
}

impl Source {
    /// Returns a capture of the chosen machine. It is taken from this machine, loaded from the file that `--root`
    /// names, or taken from the folder that `--root` names. It fails for this machine inside a job, and for a folder
    /// that has neither `sys` nor `proc`.
    pub fn capture(&self, node: &Node) -> Result<Capture> {
        let Some(root) = &self.root else {
            require_outside_fence()?;
            return Ok(node.capture()?);
        };
        if !root.is_dir() {
            return Ok(Capture::load(root)?);
        }
        let is_a_root = ["sys", "proc"].iter().any(|folder| root.join(folder).is_dir());
        ensure!(
            is_a_root,
            "{} has no sys or proc folder; give --root a capture, or a copy of a machine's root folder",
            root.display()
        );
        Ok(Capture::take(root, &NvmlSource::Saved, Vec::new()))
    }

    /// Whether the command reads this machine, because `--root` was not given.
    pub fn is_this_machine(&self) -> bool {
        self.root.is_none()
    }

    /// Returns the inventory of the machine that `--root` names, with our configuration applied. Returns
    /// `None` if `--root` was not given.
    pub fn another_machine(&self, node: &Node) -> Result<Option<Inventory>> {
        let Some(root) = &self.root else { return Ok(None) };
        let mut inventory = self.capture(node)?.replay(root, &node.config.health.severity);
        node.config.apply_to(&mut inventory);
        Ok(Some(inventory))
    }

    /// Returns the inventory of all GPUs of the chosen machine. For this machine it fails inside a job, which
    /// can see only its own GPUs.
    pub fn whole_machine(&self, node: &Node) -> Result<Inventory> {
        self.another_machine(node)?.map_or_else(|| require_outside_fence().map(|()| node.discover()), Ok)
    }
}

/// Fails if a fence denies this process any GPU, since it would then discover only part of the node.
pub fn require_outside_fence() -> Result<()> {
    ensure!(
        !node::is_inside_a_fence(),
        "only part of the node can be seen from inside a job or a login; run this outside a job, and as root"
    );
    Ok(())
}
