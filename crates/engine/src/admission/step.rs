//! Admission where the scheduler keeps jobs apart, and has made a cgroup for each step of a job.
//!
//! Such a step is recorded in the ledger too, but it starts even if the ledger cannot be written.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Mutex, PoisonError};

use kernel::fence::Cgroup;
use model::grant::{Grant, Rules};

use super::Request;
use crate::ledger::Entry;
use crate::{Engine, Refusal};

/// One step of a job, as its scheduler has set it up.
pub struct Step<'a> {
    /// What the log calls it.
    pub name: String,
    /// The id of the user whose job it is, if the scheduler says.
    pub owner: Option<u32>,
    /// How often the job has been requeued.
    pub restarts: u32,
    pub cgroup: Cgroup,
    pub fence: &'a StepFence,
    /// The number by which the scheduler knows each unit of the grant.
    pub unit_numbers: Vec<usize>,
    /// Returns the present reasons to refuse the step's GPUs. The request's inventory may be as old as the daemon.
    pub objections: &'a dyn Fn() -> Vec<Refusal>,
}

/// What has been done to a step's cgroup so far. The process that runs the step keeps it from task to task.
#[derive(Default)]
pub struct StepFence {
    /// The rules that were last put on the cgroup.
    applied: Mutex<Option<Rules>>,
    is_admitted: AtomicBool,
}

impl StepFence {
    /// Whether the step has passed its checks and has its fence, so that its tasks only need their proof.
    pub fn is_admitted(&self) -> bool {
        self.is_admitted.load(SeqCst)
    }
}

impl Engine {
    /// Checks a step's GPUs, fences its cgroup, logs its grant and records it, unless all that was done for an earlier
    /// task of it. The fence is not proved here, and a failure to record is only logged.
    pub(super) fn fence_step_once(&self, request: &Request, step: &Step) -> Result<(), Refusal> {
        if !step.fence.is_admitted() {
            self.require_usable_for_step(request, step)?;
            self.restrict_step(&step.cgroup, step.fence, request.grant)?;
            log::info!("step {} holds {}", step.name, request.grant);
            self.record_step(request, step, Entry::new(request.job.clone(), request.grant));
            step.fence.is_admitted.store(true, SeqCst);
        }
        Ok(())
    }

    /// Closes all GPU files but those of `grant` in a step's cgroup, unless `fence` says that just those rules were the
    /// last put on it. Rules add up, so a later call cannot open what an earlier one has closed.
    ///
    /// It neither checks nor proves anything. An adapter calls it when the scheduler is about to open files for the
    /// step ahead of its admission, and to leave a step that was refused with no GPU.
    pub fn restrict_step(&self, cgroup: &Cgroup, fence: &StepFence, grant: &Grant) -> Result<(), Refusal> {
        let (mut applied, rules) =
            (fence.applied.lock().unwrap_or_else(PoisonError::into_inner), grant.rules());
        if applied.as_ref() != Some(&rules) {
            self.kernel.apply_fence(cgroup, &rules)?;
            *applied = Some(rules);
        }
        Ok(())
    }

    /// Fails if a step would be refused for its GPUs, and changes no cgroup.
    ///
    /// A step with units is recorded as unfenced either way, so that they keep their numbers if enforcement begins
    /// while it runs.
    pub(super) fn audit_step(&self, request: &Request, step: &Step) -> Result<(), Refusal> {
        let verdict = self.require_usable_for_step(request, step);
        self.record_step(
            request,
            step,
            Entry { is_unfenced: true, ..Entry::new(request.job.clone(), request.grant) },
        );
        verdict
    }

    /// Checks the step's GPUs as [`Self::require_usable`] does, unless a readable entry with its job's id
    /// [is live](Self::is_live). That job has its files open already, so refusing its next step would protect nobody.
    fn require_usable_for_step(&self, request: &Request, step: &Step) -> Result<(), Refusal> {
        // A step whose entry is damaged is not known to be live, so the GPUs are checked.
        let is_running =
            || self.ledger().runs_of(request.job).readable.iter().any(|entry| self.is_live(entry));
        if request.grant.units().is_empty() || is_running() {
            return Ok(());
        }
        self.require_usable(request, step.objections)
    }

    /// Adds the step's cgroup, unit numbers and owner to `entry`, and saves it without the ledger's lock. A failure is only
    /// logged. A step without units is not recorded.
    fn record_step(&self, request: &Request, step: &Step, mut entry: Entry) {
        if !request.grant.units().is_empty() {
            self.add_cgroup(&mut entry, step.cgroup.clone(), false);
            entry.unit_numbers.clone_from(&step.unit_numbers);
            (entry.owner, entry.restarts) = (step.owner, step.restarts);
            self.ledger().save(&entry).unwrap_or_else(|error| log::warn!("{error}"));
        }
    }
}
