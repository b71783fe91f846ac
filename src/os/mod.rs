//! Files and processes, with limits on size and time. Nothing here knows of GPUs.

pub(crate) mod deadline;
pub mod process;
pub mod stored;
pub mod tree;
