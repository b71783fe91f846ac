//! What NVIDIA's management library (NVML) says, and how it is asked without putting the caller at risk.
//!
//! NVML can hang, keeps GPU files open and does not survive `fork`. So it is only ever loaded by a short-lived
//! `gpufence` process, the helper, which answers with a [`Report`].

mod helper;

use kernel::files::ReadError;
use model::inventory::PciAddress;
use serde::{Deserialize, Serialize};

use super::tree::Tree;
pub use helper::{CommandError, Helper, HelperError, SUBCOMMAND};

/// The start of the fault that each NVIDIA GPU has while the library is missing or cannot be loaded.
pub const CANNOT_LOAD: &str = "cannot load the NVML library";
/// The start of the fault that each NVIDIA GPU has while the library cannot reach the driver.
pub const DOES_NOT_START: &str = "NVML does not start";
/// The file in which a folder that stands for `/` keeps NVML's report.
const SAVED_REPORT: &str = "nvml.json";

/// All that NVML has said about a node.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Report {
    pub devices: Vec<DeviceReport>,
    /// Why some GPUs, or all, are not among the devices.
    pub errors: Vec<String>,
}

impl Report {
    /// Makes the report of a query that described no GPU at all.
    pub fn failure(error: impl ToString) -> Self {
        Self { devices: Vec::new(), errors: vec![error.to_string()] }
    }
}

/// What NVML has said about one GPU. A value that it could not give is `None`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DeviceReport {
    pub pci: PciAddress,
    pub device_id: u16,
    pub name: String,
    pub uuid: Option<String>,
    /// The N of its `/dev/nvidiaN`.
    pub minor: Option<u32>,
    pub memory_bytes: Option<u64>,
    pub temperature_c: Option<u32>,
    /// The far end of each active NVLink, which may be a switch.
    pub links: Vec<PciAddress>,
    /// Its MIG instances, or `None` unless MIG is enabled.
    pub mig: Option<Vec<MigReport>>,
    /// The ids of the processes that compute on it, as far as the caller may see them.
    #[serde(default)]
    pub processes: Vec<u32>,
    #[serde(default)]
    pub health: HealthReport,
}

/// The readings by which an NVIDIA GPU's health is judged.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct HealthReport {
    /// The uncorrectable memory errors since the driver was loaded or the GPU was reset.
    pub uncorrected_errors: Option<u64>,
    /// Whether a row remapping or a page retirement waits for a reset.
    pub repair_pending: bool,
    /// Whether a bad memory row could not be remapped.
    pub remap_failed: bool,
    /// What the driver advises doing, as a value of `nvmlDeviceGpuRecoveryAction_t`.
    pub recovery_action: Option<u64>,
    /// The temperature at which the GPU slows itself down.
    pub slowdown_c: Option<u32>,
    /// The temperature at which the GPU shuts down.
    pub shutdown_c: Option<u32>,
    /// The pages that a GPU from before Ampere has taken out of use in its whole life.
    pub retired_pages: Option<u64>,
    pub has_unrepairable_memory: bool,
    /// Why its clocks are lowered, as NVML's mask of `nvmlClocksEventReason` bits.
    pub throttle_reasons: u64,
    pub do_all_sensors_fail: bool,
    /// Whether persistence mode is on.
    pub is_persistent: Option<bool>,
    /// Whether MIG has been turned on or off, and that waits for a reset.
    pub is_mig_change_pending: bool,
    /// Whether it is joined to its processor by NVLink-C2C.
    pub has_chip_to_chip_link: bool,
    pub fabric: Option<FabricReport>,
    /// Each NVLink whose state could be read.
    pub nvlinks: Vec<LinkReport>,
}

/// How far a GPU has got in joining the fabric of NVLink switches, in NVML's own numbers.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct FabricReport {
    pub state: u8,
    /// NVML's error number, or 0 for success. It counts only in the state `COMPLETE`.
    pub status: u32,
    pub health_mask: u32,
}

impl FabricReport {
    pub const UNSUPPORTED: u8 = 0;
    pub const NOT_STARTED: u8 = 1;
    pub const IN_PROGRESS: u8 = 2;
    pub const COMPLETE: u8 = 3;
}

/// The state of one NVLink.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LinkReport {
    pub number: u32,
    pub is_up: bool,
    /// The GPU or switch at its other end, if it is up and NVML says.
    pub peer: Option<PciAddress>,
}

/// What NVML has said about one MIG compute instance.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MigReport {
    pub name: String,
    pub uuid: String,
    pub gpu_instance: u32,
    pub compute_instance: u32,
    pub memory_bytes: Option<u64>,
    /// The ids of the processes that compute on it, as far as the caller may see them.
    #[serde(default)]
    pub processes: Vec<u32>,
}

/// Where NVML's report comes from.
pub enum NvmlSource<'a> {
    /// This machine's NVML.
    Helper(Helper<'a>),
    /// The report that is saved in the tree, since this machine's NVML knows nothing of another's GPUs.
    Saved,
}

impl NvmlSource<'_> {
    /// Returns the report on the GPUs in `only`, or on all if that is `None` or empty. A saved report is returned whole
    /// in any case. A failure becomes an error in the report.
    pub fn report(&self, tree: &Tree, only: Option<&[PciAddress]>) -> Report {
        match self {
            Self::Helper(helper) => helper.ask(only.unwrap_or_default()),
            Self::Saved => saved_report(tree).unwrap_or_else(Report::failure),
        }
    }
}

/// Reads the report that was saved in a folder which stands for `/`.
fn saved_report(tree: &Tree) -> Result<Report, ReadError> {
    let not_saved = || tree.malformed(SAVED_REPORT, "NVML's answers were not saved there");
    let text = tree.text(SAVED_REPORT)?.ok_or_else(not_saved)?;
    serde_json::from_str(&text).map_err(|error| tree.malformed(SAVED_REPORT, error.to_string()))
}
