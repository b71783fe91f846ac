//! Decides whether a task may start, and lets it into its job's fence.
//!
//! Every admission takes the same steps:
//!
//! 1. A job that is new on this node must be able to have its GPUs (`usable.rs`).
//! 2. Its grant is recorded and its cgroup is fenced (`reserve.rs`, or `step.rs` where the scheduler keeps jobs
//!    apart by itself).
//! 3. The fence is proved from inside, and only then do the task's processes enter it (`task.rs`).

mod reserve;
mod step;
mod task;
mod usable;

use kernel::fence::Cgroup;
use model::grant::Grant;
use model::inventory::Inventory;

use crate::ledger::Job;
use crate::{Engine, Refusal};
pub use step::{Step, StepFence};
pub use task::{Share, Task};
pub use usable::Progress;

/// A request to start one task of a job inside that job's fence.
pub struct Request<'a> {
    /// The whole node. It is needed to recheck the job's GPUs, and to rebuild another job's lost entry.
    pub node: &'a Inventory,
    pub job: &'a Job,
    /// The units that the job, or this step of it, may open.
    pub grant: &'a Grant<'a>,
    pub progress: Progress,
    pub place: Place<'a>,
    pub task: Task<'a>,
}

/// Which cgroup gets the fence, and who keeps two jobs from holding one unit.
pub enum Place<'a> {
    /// A new cgroup below this one, so that whatever restricts or counts this one still does. The ledger keeps jobs
    /// apart.
    Below(Cgroup),
    /// A cgroup that exists already and is for this job alone. The ledger keeps jobs apart.
    Existing(Cgroup),
    /// The cgroup that the scheduler has made for one step. The scheduler keeps jobs apart, and may share a unit
    /// on purpose.
    Step(Step<'a>),
}

impl Request<'_> {
    /// Returns the cgroup that carries the job's fence.
    fn cgroup(&self) -> Cgroup {
        match &self.place {
            Place::Below(home) => home.child(&self.job.cgroup_name()),
            Place::Existing(cgroup) | Place::Step(Step { cgroup, .. }) => cgroup.clone(),
        }
    }
}

impl Engine {
    /// Fences the request's cgroup so that it opens exactly the grant, records that in the ledger, proves the fence,
    /// and moves the task in. What an earlier task has done is not repeated, except the proof. If this fails, the task
    /// must not run.
    ///
    /// The GPUs are checked only for a job that is new here. Except for a [`Place::Step`], it takes the ledger's lock,
    /// refuses units that another job holds, and kills what an ended job has left running on them.
    pub fn admit(&self, request: &Request) -> Result<(), Refusal> {
        match &request.place {
            Place::Below(home) | Place::Existing(home) => self.admit_by_the_ledger(request, home),
            Place::Step(step) => {
                self.fence_step_once(request, step)?;
                self.prove_and_enter(request)
            }
        }
    }

    /// Fails if [`Self::admit`] would refuse a new job for the condition of its GPUs. This is for audit mode: it
    /// changes no cgroup, and does not look at who holds the units. A [`Place::Step`] with units is recorded as
    /// unfenced either way, and is not checked if its job has a live step here.
    pub fn audit(&self, request: &Request) -> Result<(), Refusal> {
        match &request.place {
            Place::Below(_) | Place::Existing(_) => self.require_usable(request, &Vec::new),
            Place::Step(step) => self.audit_step(request, step),
        }
    }
}
