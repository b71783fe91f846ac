//! Files and processes, with limits on size and time. Nothing here knows of GPUs.

pub mod budget;
pub(crate) mod deadline;
#[allow(unsafe_code)]
pub(crate) mod fork;
pub mod host_name;
pub mod lock;
pub mod process;
#[allow(unsafe_code)]
pub(crate) mod shared_memory;
pub mod stored;
pub mod tree;
pub mod watchdog;
