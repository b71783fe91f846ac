//! As `HealthCheckProgram`: Slurm cannot drain one GPU, so an unhealthy one drains the node.

use serde::{Deserialize, Serialize};

use super::controller;
use crate::inventory::layout::Layout;
use crate::ledger::admission;
use crate::node::Node;
use crate::stored;
use crate::tree::Tree;

const REGISTRATION: &str = "/run/gpufence/slurmd.json";

/// What slurmd made of the node when it started.
#[derive(Default, Serialize, Deserialize)]
pub struct Registration {
    /// Why it offers none of the GPUs that it is configured with.
    pub withdrawn: Option<String>,
    pub layout: Layout,
}

impl Registration {
    pub fn save(&self) {
        stored::save(REGISTRATION.as_ref(), self).unwrap_or_else(|error| log::warn!("{error}"));
    }

    /// Why the running slurmd can start no GPU job.
    pub fn trouble() -> Option<String> {
        let saved: Self = stored::load(REGISTRATION.as_ref()).ok()??;
        saved
            .withdrawn
            .or_else(|| Some(format!("{}; restart slurmd", saved.layout.check(&Tree::live()).err()?)))
    }
}

pub fn drain_if_unhealthy(node: &Node) -> Result<(), String> {
    let faults = node.renew_snapshot().all_faults();
    admission::sweep().unwrap_or_else(|error| log::warn!("{error}"));
    match Some(faults.join("; ")).filter(|faults| !faults.is_empty()).or_else(Registration::trouble) {
        Some(trouble) if !node.config.slurm.is_audit() => controller::drain(&trouble),
        _ => Ok(()),
    }
}
