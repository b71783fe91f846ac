//! Why something may not go ahead, and who is to blame.
//!
//! The blame is decided here for all schedulers. An adapter only turns it into its scheduler's terms, such as a
//! requeue or a drain.

use std::error::Error;
use std::io::ErrorKind;

use kernel::fence::FenceError;
use kernel::fence::proof::Breaches;
use kernel::files::{ReadError, WriteError};
use kernel::users::UserError;
use model::grant::GrantError;
use model::inventory::layout::LayoutChange;
use model::inventory::{Gpu, Outlook};
use rustix::io::Errno;

use crate::discover::GpuChange;
use crate::ledger::Job;

/// The errors with which a job's own limits, or its end, can make a system call fail.
const ERRORS_OF_A_JOB: [Errno; 7] =
    [Errno::NOMEM, Errno::AGAIN, Errno::MFILE, Errno::NOENT, Errno::NODEV, Errno::SRCH, Errno::BUSY];

/// The answer when a job or a node may not go ahead. It prints as its cause.
#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
pub struct Refusal {
    pub blame: Blame,
    pub cause: Box<dyn Error + Send + Sync>,
}

/// Whose fault a refusal is, which decides how much it may cost.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Blame {
    /// The job can have caused it, so it costs only that job. If the node did, the next health check finds that.
    Job,
    /// One of the job's GPUs cannot be had. The node's other GPUs are not affected.
    Gpu(GpuProblem),
    /// The next job would fare no better, until the fault has passed or has been fixed.
    Node,
    /// Something did not answer in time. That shows no fault until it has been tried again.
    NotYetKnown,
}

/// Why a job cannot have a GPU.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum GpuProblem {
    /// Nothing is wrong with it, but another job holds it or the site keeps it from jobs.
    Reserved,
    /// A person has taken it out of service.
    Drained,
    /// It has been repartitioned, or its driver reloaded, since it was discovered.
    Changed,
    /// It is hot, does not answer or lacks its driver. It is offered again when that is over.
    Unhealthy,
    /// Its hardware has failed.
    Damaged,
}

/// The causes of a refusal that are the engine's own decisions, and not failures of the system.
#[derive(Debug, thiserror::Error)]
pub enum Objection {
    #[error("{unit} is still held by {holder}")]
    Held { unit: String, holder: Job },
    #[error("it reserved {wanted} of {resource}, and {free} are free here")]
    TooFewFree { resource: String, wanted: usize, free: usize },
    #[error("{gpu} is not offered: {reason}")]
    NotOffered { gpu: String, reason: String },
    #[error("{gpu} is {drain}")]
    Drained { gpu: String, drain: String },
    #[error("{gpu}: {reason}")]
    Unhealthy { gpu: String, reason: String, outlook: Outlook },
    #[error("{unit} is not among the units that the job was granted when it started on this node")]
    NotGranted { unit: String },
    #[error("the job starts new processes faster than they can be moved into its fence")]
    ForksTooFast,
    #[error(
        "{holder} still holds units, which any other job could then open; wait for it to end, or kill it"
    )]
    InUse { holder: Job },
    #[error(
        "the children of process {daemon} start new processes too fast for the GPUs to be opened to them; try again"
    )]
    StillDenied { daemon: u32 },
}

impl Refusal {
    /// Makes a refusal from any error or text.
    pub fn new(blame: Blame, cause: impl Into<Box<dyn Error + Send + Sync>>) -> Self {
        Self { blame, cause: cause.into() }
    }

    /// Makes a refusal for which the job is to blame.
    pub fn blaming_job(cause: impl Into<Box<dyn Error + Send + Sync>>) -> Self {
        Self::new(Blame::Job, cause)
    }

    /// Makes a refusal for which the node is to blame.
    pub fn blaming_node(cause: impl Into<Box<dyn Error + Send + Sync>>) -> Self {
        Self::new(Blame::Node, cause)
    }

    /// Returns the refusal that a new job gets for `gpu`, or `None` if that GPU is offered. It blames the GPU as
    /// damaged, drained, unhealthy or reserved, whichever applies first. Reserved means withheld or set aside.
    pub fn of_gpu(gpu: &Gpu) -> Option<Self> {
        let (name, reason) = (gpu.name.clone(), gpu.why_not_offered()?.to_owned());
        Some(Self::from(match (gpu.drain.clone(), gpu.problem()) {
            (Some(drain), _) if !gpu.is_damaged() => Objection::Drained { gpu: name, drain },
            (_, Some(_)) => Objection::Unhealthy { gpu: name, reason, outlook: gpu.outlook },
            (_, None) => Objection::NotOffered { gpu: name, reason },
        }))
    }

    /// Whether the cause is that the process which tries a fence gave no answer.
    pub(crate) fn is_unanswered_probe(&self) -> bool {
        matches!(self.cause.downcast_ref(), Some(FenceError::NoAnswer(_)))
    }
}

impl From<Objection> for Refusal {
    fn from(objection: Objection) -> Self {
        let blame = match objection {
            Objection::Held { .. } | Objection::TooFewFree { .. } | Objection::NotOffered { .. } => {
                Blame::Gpu(GpuProblem::Reserved)
            }
            Objection::Drained { .. } => Blame::Gpu(GpuProblem::Drained),
            Objection::Unhealthy { outlook: Outlook::Damaged, .. } => Blame::Gpu(GpuProblem::Damaged),
            Objection::Unhealthy { .. } => Blame::Gpu(GpuProblem::Unhealthy),
            Objection::InUse { .. } => Blame::Gpu(GpuProblem::Reserved),
            Objection::StillDenied { .. } => Blame::NotYetKnown,
            Objection::NotGranted { .. } | Objection::ForksTooFast => Blame::Job,
        };
        Self::new(blame, objection)
    }
}

impl From<FenceError> for Refusal {
    fn from(error: FenceError) -> Self {
        let is_of_a_job =
            |cause| Errno::from_io_error(cause).is_some_and(|code| ERRORS_OF_A_JOB.contains(&code));
        let blame = match &error {
            FenceError::NoAnswer(_) => Blame::NotYetKnown,
            FenceError::Kernel { cause, .. } if cause.kind() == ErrorKind::TimedOut => Blame::NotYetKnown,
            FenceError::Kernel { cause, .. } if is_of_a_job(cause) => Blame::Job,
            FenceError::Frozen(_) | FenceError::Ended(_) => Blame::Job,
            _ => Blame::Node,
        };
        Self::new(blame, error)
    }
}

impl From<Breaches> for Refusal {
    fn from(breaches: Breaches) -> Self {
        FenceError::from(breaches).into()
    }
}

impl From<GpuChange> for Refusal {
    fn from(change: GpuChange) -> Self {
        match change {
            GpuChange::Lost(_) => Self::new(Blame::Gpu(GpuProblem::Damaged), change),
            GpuChange::Layout(change) => change.into(),
        }
    }
}

impl From<LayoutChange> for Refusal {
    fn from(change: LayoutChange) -> Self {
        Self::new(Blame::Gpu(GpuProblem::Changed), change)
    }
}

impl From<GrantError> for Refusal {
    fn from(error: GrantError) -> Self {
        let is_unusable = matches!(error, GrantError::Unusable { .. });
        Self::new(if is_unusable { Blame::Gpu(GpuProblem::Unhealthy) } else { Blame::Job }, error)
    }
}

impl From<ReadError> for Refusal {
    fn from(error: ReadError) -> Self {
        Self::blaming_node(error)
    }
}

impl From<WriteError> for Refusal {
    fn from(error: WriteError) -> Self {
        Self::new(if error.is_timeout() { Blame::NotYetKnown } else { Blame::Node }, error)
    }
}

impl From<UserError> for Refusal {
    fn from(error: UserError) -> Self {
        let is_missing = matches!(error, UserError::NoSuchUser(_));
        Self::new(if is_missing { Blame::Job } else { Blame::NotYetKnown }, error)
    }
}
