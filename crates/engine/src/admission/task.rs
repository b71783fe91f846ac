//! The last step of an admission: the fence is proved from inside, and the task's processes enter it.

use std::collections::BTreeSet;

use kernel::fence::{Cgroup, FenceError, proof};
use kernel::process::{Pinned, Process};
use model::grant::Grant;
use model::inventory::DeviceNumber;

use super::Request;
use crate::{Engine, Objection, Refusal};

/// How often a group's processes are moved. One that forks while it is being moved leaves a child behind.
const MAX_PASSES: usize = 20;

/// The processes that are to run inside the fence.
pub enum Task<'a> {
    /// None at all. The fence is only proved.
    None,
    /// The calling process, which must have one thread.
    ThisProcess,
    /// One process that is about to become the task. It is moved unless it is inside the job's cgroup already.
    Process(&'a Pinned),
    /// Processes that are running and may fork. `members` is asked again until it names none outside the fence.
    Group { leader: Option<&'a Process>, members: &'a dyn Fn() -> Result<Vec<Process>, Refusal> },
    /// A task that the scheduler has put into this cgroup, which lies within its step's.
    Placed { cgroup: Cgroup, share: Option<Share<'a>> },
}

/// The part of a step's units to which one task is bound. The task must have its cgroup to itself.
pub struct Share<'a> {
    pub grant: &'a Grant<'a>,
    /// The devices that the scheduler's own filter knows, and so can close to this task.
    pub known_to_scheduler: BTreeSet<DeviceNumber>,
}

impl Task<'_> {
    /// Returns the task's first process, by which the task is found again if it is moved out of its fence. It is `None`
    /// unless the task is a `Process`, or a `Group` with a leader.
    pub(super) fn leader(&self) -> Option<&Process> {
        match self {
            Self::Process(pinned) => Some(&pinned.process),
            Self::Group { leader, .. } => *leader,
            Self::None | Self::ThisProcess | Self::Placed { .. } => None,
        }
    }
}

impl Engine {
    /// Proves the fence in the cgroup where the request's task will run, and then moves the task there if need be. A
    /// placed task that has a share is first fenced with that share. Nothing is moved if the proof fails.
    pub(super) fn prove_and_enter(&self, request: &Request) -> Result<(), Refusal> {
        let (fenced, grant) = (request.cgroup(), request.grant);
        match &request.task {
            Task::None => self.prove(&fenced, grant),
            Task::ThisProcess => {
                self.prove(&fenced, grant)?;
                Ok(self.kernel.move_self(&fenced)?)
            }
            Task::Process(pinned) => {
                let current = self.kernel.cgroup_of(pinned.process.pid)?;
                if fenced.contains(&current) {
                    return self.prove(&current, grant);
                }
                self.prove(&fenced, grant)?;
                Ok(self.kernel.move_process(pinned, &fenced)?)
            }
            Task::Group { members, .. } => {
                self.prove(&fenced, grant)?;
                self.move_group(members, &fenced)
            }
            Task::Placed { cgroup, share: None } => self.prove(cgroup, grant),
            Task::Placed { cgroup, share: Some(share) } => self.narrow_to_share(cgroup, share, grant),
        }
    }

    /// Probes `cgroup` from a child process of root's, and fails unless that can open all files that `grant` needs and
    /// no GPU file outside the grant. It also fails if the probe cannot be made.
    fn prove(&self, cgroup: &Cgroup, grant: &Grant) -> Result<(), Refusal> {
        Ok(proof::require_no_breach(grant, &self.kernel.probe(cgroup, grant)?)?)
    }

    /// Moves the processes that `members` names into `fenced`, again and again until none is left outside. It fails if
    /// `members` or a move does, or if each of `MAX_PASSES` passes has found some outside.
    fn move_group(
        &self,
        members: &dyn Fn() -> Result<Vec<Process>, Refusal>,
        fenced: &Cgroup,
    ) -> Result<(), Refusal> {
        for _ in 0..MAX_PASSES {
            let mut outside = members()?;
            outside.retain(|member| match self.kernel.cgroup_of(member.pid) {
                Ok(now) => !fenced.contains(&now),
                // Unless it has ended, a member whose cgroup cannot be read may be outside.
                Err(_) => self.kernel.process(member.pid).is_some_and(|now| !now.is_ending),
            });
            if outside.is_empty() {
                return Ok(());
            }
            self.kernel.move_all(&outside, fenced)?;
        }
        Err(Objection::ForksTooFast.into())
    }

    /// Fences a task's own cgroup with its share of `step_grant`, and proves that. If the scheduler's own filter allows
    /// none beside it, no fence is added. The proof then lets the step's files stay open if the scheduler does not know
    /// them.
    fn narrow_to_share(&self, cgroup: &Cgroup, share: &Share, step_grant: &Grant) -> Result<(), Refusal> {
        match self.kernel.apply_fence(cgroup, &share.grant.rules()) {
            Ok(()) => self.prove(cgroup, share.grant),
            // The scheduler's own filter has taken the cgroup, and allows none beside it. It closes the files that
            // it knows. The step's other files stay open to all of its tasks, so they are left out of the proof.
            Err(FenceError::Occupied(_)) => {
                let step_rules = step_grant.rules();
                let mut observations = self.kernel.probe(cgroup, share.grant)?;
                observations.retain(|seen| {
                    seen.granted
                        || share.known_to_scheduler.contains(&seen.number)
                        || !step_rules.allow(seen.number)
                });
                Ok(proof::require_no_breach(share.grant, &observations)?)
            }
            Err(error) => Err(error.into()),
        }
    }
}
