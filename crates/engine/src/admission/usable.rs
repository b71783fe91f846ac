//! Decides whether a job that is new on this node can have its GPUs.

use super::Request;
use crate::discover::layout::CHECK_TIMEOUT;
use crate::{Blame, Engine, GpuProblem, Refusal};

/// How far a job has got. The further it is, the more a refusal costs it, and the fewer causes justify one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Progress {
    /// Nothing of it has run, and a refusal sends it back to the queue.
    New,
    /// Nothing of it has run, but a refusal would make it fail.
    CannotBeRequeued,
    /// Part of it has run already, on another node or in an earlier step.
    Underway,
}

impl Progress {
    /// Whether a job that has got this far is refused for something with this blame.
    fn is_stopped_by(self, blame: Blame) -> bool {
        match blame {
            Blame::Gpu(GpuProblem::Damaged | GpuProblem::Changed) => true,
            // A GPU that is hot or slow to answer is better than a job that fails.
            Blame::Gpu(GpuProblem::Unhealthy) => self == Self::New,
            _ => self != Self::Underway,
        }
    }
}

impl Engine {
    /// Fails if the job's GPUs have changed or left the bus, or have another problem that is serious enough to stop
    /// a job at its [`Progress`]. `more_objections` gives the problems that only the adapter knows of.
    ///
    /// A grant of no unit always passes, and a driver that does not answer in time counts as unchanged. Who holds the
    /// units is not looked at.
    pub(super) fn require_usable(
        &self,
        request: &Request,
        more_objections: &dyn Fn() -> Vec<Refusal>,
    ) -> Result<(), Refusal> {
        let Request { node, grant, progress, .. } = request;
        if grant.units().is_empty() {
            return Ok(());
        }
        self.kernel.recheck(&node.layout, grant.units(), self.time_for(CHECK_TIMEOUT))?;
        let stops = |objection: &Refusal| progress.is_stopped_by(objection.blame);
        // An adapter names a drain only if the job has got the GPU in spite of it, and then no step of it may run.
        let of_adapter = more_objections()
            .into_iter()
            .filter(|objection| stops(objection) || objection.blame == Blame::Gpu(GpuProblem::Drained));
        grant.gpus().filter_map(Refusal::of_gpu).filter(stops).chain(of_adapter).next().map_or(Ok(()), Err)
    }
}
