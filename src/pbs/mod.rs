//! PBS. The hook in `packaging/pbs_hook.py` passes each MoM event here, and carries out the
//! [`orders`] that it gets back.

#[allow(unsafe_code)]
mod entry;
mod event;
mod host;
mod job;
mod labels;
mod orders;
mod request;
mod session;
pub mod settings;
pub mod site_config;
mod vnodes;

/// The resource in which a job's `resources_used` names its units.
const UNITS_RESOURCE: &str = "gpu_units";
