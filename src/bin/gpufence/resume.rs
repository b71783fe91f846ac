//! `gpufence resume`

use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use gpufence::config::GpuSelector;
use gpufence::fence::denial;
use gpufence::node::{Node, damage};

use crate::{output, source};

#[derive(clap::Args)]
pub struct Arguments {
    /// The GPUs, each by its name, PCI address or UUID
    #[arg(required = true, value_name = "GPU", value_parser = |text: &str| GpuSelector::try_from(text.to_owned()))]
    gpus: Vec<GpuSelector>,
}

pub fn main(arguments: &Arguments, node: &Node) -> Result<ExitCode> {
    ensure!(rustix::process::geteuid().is_root(), "only root can resume a GPU");
    denial::step_outside()?;
    source::require_outside_fence()?;
    let before = node.discover();
    let find = |selector: &GpuSelector| {
        let gpu = before.gpus.iter().find(|gpu| selector.matches(gpu));
        gpu.with_context(|| format!("this node has no GPU {selector}; `gpufence list` shows those it has"))
    };
    let gpus = arguments.gpus.iter().map(find).collect::<Result<Vec<_>>>()?;
    damage::forget(&gpus)?;

    let now = node.renew_snapshot();
    let mut are_all_offered = true;
    for gpu in now.gpus.iter().filter(|gpu| gpus.iter().any(|resumed| resumed.pci == gpu.pci)) {
        let line = match gpu.why_not_offered() {
            Some(reason) => format!("{} is not offered: {reason}", gpu.name),
            None => format!("{} is offered.", gpu.name),
        };
        output::print(&(output::printable(&line) + "\n"))?;
        are_all_offered &= gpu.is_offered();
    }
    Ok(output::status(are_all_offered))
}
