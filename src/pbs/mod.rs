//! The adapter for PBS. The hook in `packaging/pbs_hook.py` passes each event of MoM, PBS's daemon on the node, to
//! this code, and carries out the orders that it gets back.

mod earlier;
#[allow(unsafe_code)]
mod entry;
mod event;
mod host;
mod job;
mod labels;
mod offline;
mod orders;
pub mod request;
mod vnodes;

use std::path::PathBuf;

use engine::ledger::{Job, Marker, RunNumber, SchedulerName};

use crate::machine::Machine;
pub use vnodes::BINDINGS;

/// The name under which PBS's jobs are in the ledger.
pub const SCHEDULER: SchedulerName = SchedulerName::new("pbs");
/// The resource in which a job's `resources_used` names its units.
pub const UNITS_RESOURCE: &str = "gpu_units";

/// The execution host on which the hook runs, during one event.
struct Host {
    /// The name of its natural vnode, which is the one that stands for the host itself.
    name: String,
    /// The folder that holds MoM's `mom_priv`.
    mom_home: PathBuf,
    machine: Machine,
}

impl Host {
    /// Returns the name under which a run of the job `id` is in the ledger. Its marker is the file that MoM keeps for
    /// as long as it knows the job, if that exists.
    fn ledger_job(&self, id: &str, run: RunNumber) -> Job {
        let job_file = self.mom_home.join(format!("mom_priv/jobs/{id}.JB"));
        Job { marker: job_file.exists().then_some(Marker::JobFile(job_file)), ..Job::new(SCHEDULER, id, run) }
    }

    /// Whether `vnode` is this host's natural vnode, or is named after it as `host[...]`.
    fn names_vnode(&self, vnode: &str) -> bool {
        vnode.split('[').next() == Some(&self.name)
    }
}
