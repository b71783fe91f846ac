//! PBS. The hook in `packaging/pbs_hook.py` passes each MoM event here, and carries out the
//! [`orders`] that it gets back.

mod earlier;
#[allow(unsafe_code)]
mod entry;
mod event;
mod host;
mod job;
mod labels;
mod offline;
mod orders;
pub(crate) mod request;
mod session;
pub mod settings;
pub mod site_config;
pub(crate) mod vnodes;

use std::path::PathBuf;

/// The resource in which a job's `resources_used` names its units.
const UNITS_RESOURCE: &str = "gpu_units";

pub(crate) struct Host {
    /// The name of the natural vnode.
    name: String,
    mom_home: PathBuf,
}

impl Host {
    /// Returns the file that MoM keeps for as long as it knows a job, if it exists.
    fn job_file(&self, id: &str) -> Option<PathBuf> {
        Some(self.mom_home.join(format!("mom_priv/jobs/{id}.JB"))).filter(|file| file.exists())
    }
}
