//! `gpufence check`: compares a scheduler's configuration with the node's hardware, and tests the fence.
//!
//! Anything that could not be read is reported as a finding too. So an empty list of findings means that
//! everything was examined and is correct.

mod config_toml;
mod device_files;
mod finding;
mod hardware;
pub mod logins;
pub mod lsf;
pub mod node;
pub mod pbs;
pub mod running_jobs;
pub mod slurm;

use std::path::PathBuf;

use gpufence::machine::Machine;
use model::inventory::Inventory;

pub use finding::{Finding, Severity, Step};

/// The machine that is being checked.
pub struct Host {
    /// gpufence's configuration and engine on it.
    pub machine: Machine,
    /// The GPUs that were discovered for this check.
    pub inventory: Inventory,
    /// The prefix under which gpufence is installed, such as `/usr`.
    pub prefix: PathBuf,
}
