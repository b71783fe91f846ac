//! What NVML says, and how it is asked without putting the caller at risk.
//!
//! NVML can hang, keeps GPU files open and does not survive `fork`, so it is only ever loaded by
//! a short-lived `gpufence` process, which answers with a [`Report`].

mod helper;

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::config::NvidiaConfig;
use crate::inventory::PciAddress;
use crate::os::tree::Tree;
pub use helper::{SUBCOMMAND, no_answer_within};

/// Where a folder that stands for `/` keeps its report.
const SAVED_REPORT: &str = "nvml.json";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Report {
    pub devices: Vec<DeviceReport>,
    /// Why some GPUs, or all, are not among the devices.
    pub errors: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DeviceReport {
    pub pci: PciAddress,
    pub device_id: u16,
    pub name: String,
    pub uuid: Option<String>,
    pub minor: Option<u32>,
    pub memory_bytes: Option<u64>,
    pub temperature_c: Option<u32>,
    /// The far end of each active NVLink, which may be a switch.
    pub links: Vec<PciAddress>,
    /// `None` unless MIG is enabled.
    pub mig: Option<Vec<MigReport>>,
    #[serde(default)]
    pub health: HealthReport,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct HealthReport {
    /// Since the driver was loaded or the GPU reset.
    pub uncorrected_errors: Option<u64>,
    /// A row remapping or a page retirement that waits for a reset.
    pub repair_pending: bool,
    pub remap_failed: bool,
    /// The driver's own advice.
    pub recovery_action: Option<u64>,
    pub slowdown_c: Option<u32>,
}

impl Report {
    pub fn failure(error: String) -> Self {
        Self { devices: Vec::new(), errors: vec![error] }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MigReport {
    pub name: String,
    pub uuid: String,
    pub gpu_instance: u32,
    pub compute_instance: u32,
    pub memory_bytes: Option<u64>,
}

pub enum NvmlSource<'a> {
    /// This machine's NVML, through the `gpufence` command at `command`.
    Helper {
        command: Result<PathBuf, String>,
        config: &'a NvidiaConfig,
        /// A person's `LD_LIBRARY_PATH` counts; a scheduler's environment does not.
        keep_environment: bool,
    },
    /// The report saved in the tree, since this machine's NVML knows nothing of another's GPUs.
    Saved,
}

impl NvmlSource<'_> {
    pub fn report(&self, tree: &Tree, only: Option<&[PciAddress]>) -> Report {
        let report = match self {
            Self::Helper { command, config, keep_environment } => command.clone().and_then(|command| {
                helper::ask(&command, config, *keep_environment, only.unwrap_or_default())
            }),
            Self::Saved => saved_report(tree).map_err(|error| error.to_string()),
        };
        report.unwrap_or_else(Report::failure)
    }
}

fn saved_report(tree: &Tree) -> Result<Report, crate::os::tree::ReadError> {
    let text = tree
        .text(SAVED_REPORT)?
        .ok_or_else(|| tree.malformed(SAVED_REPORT, "NVML's answers were not saved there"))?;
    serde_json::from_str(&text).map_err(|error| tree.malformed(SAVED_REPORT, error.to_string()))
}
