//! `gpufence check`: compares a scheduler's configuration with the node's hardware, and tests the fence.
//!
//! Anything that could not be read is reported as a finding too. So an empty list of findings means that
//! everything was examined and is correct.

mod finding;
pub mod lsf;
pub mod node;
pub mod pbs;
pub mod running_jobs;
pub mod slurm;

use std::path::PathBuf;

use crate::inventory::Inventory;
use crate::node::Node;
pub use finding::{Finding, Severity, Step};

/// The machine that is being checked.
pub struct Host {
    /// The node, with gpufence's configuration.
    pub node: Node,
    /// The GPUs that were discovered for this check.
    pub inventory: Inventory,
    /// The prefix under which gpufence is installed, such as `/usr`.
    pub prefix: PathBuf,
}
