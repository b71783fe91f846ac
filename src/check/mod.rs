//! Holds the hardware, the kernel and a scheduler's configuration against each other.
//!
//! What could not be read is a finding too, so that no findings means that all was seen to be fine.

mod finding;
pub mod jobs_first;
pub mod lsf;
pub mod node;
pub mod pbs;
pub mod slurm;

use std::path::PathBuf;

use crate::inventory::Inventory;
use crate::node::Node;
pub use finding::{Finding, Severity, Step};

/// This machine.
pub struct Subject {
    pub node: Node,
    pub inventory: Inventory,
    /// Of gpufence's installation.
    pub prefix: PathBuf,
}
