//! The adapter for PBS. The hook in `packaging/pbs_hook.py` passes each event of MoM, PBS's daemon on the node, to
//! this code, and carries out the orders that it gets back.
//!
//! A vnode is a part of a host whose resources PBS schedules, and the natural vnode stands for the host itself. A pool
//! is a vnode of the site's that offers several units. A round is MoM's periodic event. The denial is the cgroup that
//! MoM runs in, where no GPU opens.

mod earlier;
#[allow(unsafe_code)]
mod entry;
mod event;
#[cfg(test)]
mod examples;
pub mod groups;
mod host;
mod input;
mod job;
mod labels;
pub mod launcher;
mod offline;
mod orders;
mod pairing;
mod prologue;
mod reply;
pub mod request;
mod share;
mod survey;
mod task;
pub mod usage_note;
mod vnodes;
mod wanted;
mod withdrawn;

use std::path::PathBuf;

use engine::ledger::{Job, Marker, RunNumber, SchedulerName};
use kernel::files::{self, ReadError};

use crate::machine::Machine;
pub use survey::{SAVED_COUNT, SAVED_TYPES};
pub use vnodes::BINDINGS;
pub use wanted::NO_SUCH_UNIT;
pub use withdrawn::withdrawn_units;

/// The name under which PBS's jobs are in the ledger.
pub const SCHEDULER: SchedulerName = SchedulerName::new("pbs");
/// The resource in which a job's `resources_used` names its units.
pub const UNITS_RESOURCE: &str = "gpu_units";

/// The execution host on which the hook runs, during one event.
pub struct Host {
    /// The name of its natural vnode, which is the one that stands for the host itself.
    pub name: String,
    /// The folder that holds MoM's `mom_priv`.
    pub mom_home: PathBuf,
    pub machine: Machine,
    /// Whether the server certainly defines the resources for groups and saved values. It does if it has sent our own
    /// hook, although MoM's copy of the definitions can arrive later.
    pub is_set_up: bool,
}

impl Host {
    /// Returns the name under which a run of the job `id` is in the ledger. Its marker is the file that MoM keeps for
    /// as long as it knows the job, if that exists.
    fn ledger_job(&self, id: &str, run: RunNumber) -> Job {
        let job_file = self.job_file(id);
        Job { marker: job_file.exists().then_some(Marker::JobFile(job_file)), ..Job::new(SCHEDULER, id, run) }
    }

    /// Returns the path of the file that MoM keeps for the job `id`.
    fn job_file(&self, id: &str) -> PathBuf {
        self.mom_home.join(format!("mom_priv/jobs/{id}.JB"))
    }

    /// Reads MoM's copy of the server's resource definitions. It is `None` if the server has not sent that yet.
    fn resource_definitions(&self) -> Result<Option<String>, ReadError> {
        files::read_text(&self.mom_home.join("mom_priv/hooks/resourcedef"))
    }

    /// Whether `vnode` is this host's natural vnode, or is named after it as `host[...]`.
    fn names_vnode(&self, vnode: &str) -> bool {
        vnode.split('[').next() == Some(&self.name)
    }
}
