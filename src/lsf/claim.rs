//! Decides whether a hook that calls the service may speak for a job, and which process is then to be fenced.

use engine::Refusal;
use engine::ledger::Job;
use kernel::fence::{Cgroup, Hierarchy};
use kernel::process::{Pinned, Process};
use kernel::users;

use super::cluster::Cluster;
use super::daemons::{self, Lineage};
use super::is_run_of;
use super::protocol::{JobId, Refused, Request};
use super::record::{Part, Record};
use crate::machine::Machine;

/// Why a caller may not have the units of the job that it names.
#[derive(Debug, thiserror::Error)]
pub enum ClaimError {
    #[error("only a job that is about to start can be given units")]
    NotStarting,
    #[error("the process that LSF was starting for the job has ended")]
    StarterHasEnded,
    #[error("the caller belongs to another job")]
    OfAnotherJob,
    #[error("bjobs was asked about the job, but LSF does not know it")]
    UnknownJob,
    #[error(
        "LSF does not have it running on this host; bjobs shows the state {state:?} and the hosts {hosts:?}"
    )]
    NotRunningHere { state: String, hosts: String },
    #[error("the caller is not its owner, and only the owner of a job can use its units")]
    NotTheOwner,
    #[error("it has started already on this host, and a job is given its units only once")]
    AlreadyStarted,
    #[error("the task names no job in LSB_JOBID, and its user has {0} jobs on this host, not exactly one")]
    NoSingleJob(usize),
    #[error("the task's job started without a fence, so the job's units are not known")]
    Unfenced,
}

/// The hook process that has called the service, as the kernel identifies it.
pub struct Caller {
    pub process: Process,
    pub user: u32,
}

/// What the process that is to be fenced will become.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    /// The job's own command, on its first host.
    Start,
    /// A task of a job that is running.
    Task,
    /// Either of those, since sbatchd starts both.
    StartOrTask,
}

impl Role {
    /// Turns a claim that does not hold into a reply. A task may then run without a GPU, but a job must not start.
    pub fn refuse(self, error: ClaimError) -> Refused {
        if self == Self::Task {
            Refused::NoJob(error.to_string())
        } else {
            Refused::NotNow(error.to_string())
        }
    }

    /// Returns the part that the job of `record` has here. It fails unless LSF has the job running on this host and, for a
    /// start, has this as its first host.
    pub fn part_in(self, record: &Record) -> Result<Part, ClaimError> {
        let part = record.running_part().filter(|part| part.is_first_host || self != Self::Start);
        part.ok_or_else(|| ClaimError::NotRunningHere {
            state: record.stat.clone(),
            hosts: record.exec_host.clone(),
        })
    }
}

/// A request for a job's fence. The caller may have named any job, but all else comes from the kernel.
pub struct Claim<'a> {
    pub id: JobId,
    pub role: Role,
    pub caller: &'a Caller,
    pub cluster: &'a Cluster,
    pub machine: &'a Machine,
    /// The process that is to become the job or the task, or to start it.
    pub starter: Pinned,
    /// The cgroup that the starter is in.
    pub current: Cgroup,
    /// The cgroup that LSF has made for the job, if the starter is in it. Its name proves the id.
    pub lsf_cgroup: Option<Cgroup>,
    /// Whether eexec has named the job itself.
    pub is_named_by_eexec: bool,
    /// The child of res that has started the task, if it is in the fence of another job. That happens when eexec has
    /// guessed the job from an outdated list. This parent and the task must both leave that fence, or the other job's
    /// end would kill them.
    pub misplaced_parent: Option<Pinned>,
}

impl<'a> Claim<'a> {
    /// Makes the claim that `request` stands for. A task that names no job claims the one whose cgroup LSF has put it in,
    /// or else the only one that its user has on this host, which LSF is asked for.
    ///
    /// It fails if there is no such job or no process to fence, or if LSF has put that process into another job's cgroup.
    pub fn new(
        request: Request,
        caller: &'a Caller,
        lineage: &Lineage,
        hierarchy: &Hierarchy,
        cluster: &'a Cluster,
        machine: &'a Machine,
    ) -> Result<Self, Refused> {
        let (role, named, starter) = match request {
            Request::Start(id) => {
                (Role::Start, Some(id), lineage.starter().filter(|_| lineage.is_starting_a_job()))
            }
            Request::Eexec(Some(id)) if lineage.is_starting_a_job() => {
                (Role::StartOrTask, Some(id), lineage.starter())
            }
            Request::Eexec(id) => {
                (Role::Task, id, lineage.starter().filter(|starter| acts_for(starter, caller)))
            }
            Request::Task(id) => (Role::Task, Some(id), Some(&caller.process)),
            Request::Login(_) => (Role::Task, None, None),
        };
        let starter = starter.ok_or_else(|| role.refuse(ClaimError::NotStarting))?;
        let starter = pin(starter, caller).ok_or_else(|| role.refuse(ClaimError::StarterHasEnded))?;
        let current = hierarchy.cgroup_of(starter.process.pid).map_err(Refusal::from)?;
        let (id_of_cgroup, lsf_cgroup) = daemons::job_cgroup(hierarchy, &current).unzip();
        let id = match (named, id_of_cgroup) {
            (Some(id), Some(other)) if id != other => return Err(role.refuse(ClaimError::OfAnotherJob)),
            (Some(id), _) | (_, Some(id)) => id,
            _ => match cluster.commands.jobs_here(caller.user, &machine.engine).map_err(Refusal::from)?[..] {
                [id] => id,
                ref ids => return Err(role.refuse(ClaimError::NoSingleJob(ids.len()))),
            },
        };
        let is_in_another_job = |parent: &&Process| {
            let job = hierarchy.cgroup_of(parent.pid).ok().and_then(|cgroup| Job::of_cgroup(&cgroup));
            job.is_some_and(|job| job.id != id.to_string()) && acts_for(parent, caller)
        };
        let parent =
            lineage.starter().filter(|_| matches!(request, Request::Task(_)) && lineage.is_remote_task());
        let misplaced_parent = parent.filter(is_in_another_job).and_then(|parent| pin(parent, caller));
        let is_named_by_eexec = matches!(request, Request::Eexec(Some(_)));
        Ok(Self {
            id,
            role,
            caller,
            cluster,
            machine,
            starter,
            current,
            lsf_cgroup,
            is_named_by_eexec,
            misplaced_parent,
        })
    }

    /// Makes the claim of a login to be a task of the job `id`. `caller` is root's process that is opening the login, with
    /// the id of the user who logs in.
    pub fn for_login(
        id: JobId,
        caller: &'a Caller,
        hierarchy: &Hierarchy,
        cluster: &'a Cluster,
        machine: &'a Machine,
    ) -> Result<Self, Refused> {
        Ok(Self {
            id,
            role: Role::Task,
            caller,
            cluster,
            machine,
            starter: pin(&caller.process, caller)
                .ok_or_else(|| Role::Task.refuse(ClaimError::StarterHasEnded))?,
            current: hierarchy.cgroup_of(caller.process.pid).map_err(Refusal::from)?,
            lsf_cgroup: None,
            is_named_by_eexec: false,
            misplaced_parent: None,
        })
    }

    /// Fails if the starter or the caller is in the fence of another job, and may not leave it. A job's command must not
    /// start inside the fence of an earlier run either.
    pub fn require_no_other_fence(&self, hierarchy: &Hierarchy) -> Result<(), Refused> {
        let callers_cgroup = hierarchy.cgroup_of(self.caller.process.pid).map_err(Refusal::from)?;
        for job in [&self.current, &callers_cgroup].into_iter().filter_map(Job::of_cgroup) {
            match is_run_of(&job, self.id) {
                true if self.role == Role::Start => return Err(self.role.refuse(ClaimError::AlreadyStarted)),
                false if self.misplaced_parent.is_none() => {
                    return Err(self.role.refuse(ClaimError::OfAnotherJob));
                }
                _ => {}
            }
        }
        Ok(())
    }
}

/// Fails unless the user `caller` may speak for the job of `record` in this `role`, and returns the owner's id if that was
/// looked up. The owner may, and so may anybody if `is_in_its_cgroup` says that LSF has put the starter into the job's
/// cgroup. Root may speak for a start, since LSF itself names that job, but a task's user can name any.
pub fn require_owner(
    record: &Record,
    role: Role,
    caller: u32,
    is_in_its_cgroup: bool,
) -> Result<Option<u32>, Refused> {
    if is_in_its_cgroup || (caller == 0 && role == Role::Start) {
        return Ok(None);
    }
    if users::find(&record.user).map_err(Refusal::from)?.id != caller {
        return Err(role.refuse(ClaimError::NotTheOwner));
    }
    Ok(Some(caller))
}

/// Whether one of LSF's processes is still root's or has become that of the caller's user, and so is no other user's.
fn acts_for(starter: &Process, caller: &Caller) -> bool {
    starter.user_ids().is_some_and(|[_, effective, ..]| [0, caller.user].contains(&effective))
}

/// Takes hold of the starter. The handle is known to be of that very process only if it is still `caller` or one of its
/// ancestors afterwards, so it is `None` otherwise.
fn pin(starter: &Process, caller: &Caller) -> Option<Pinned> {
    let (pinned, now) = (starter.pin()?, Process::of(caller.process.pid)?);
    (now.pid == starter.pid || now.ancestors().any(|above| above.pid == starter.pid)).then_some(pinned)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(user: &str, state: &str, hosts: &str) -> Record {
        Record { user: user.into(), stat: state.into(), exec_host: hosts.into(), ..Record::default() }
    }

    #[test]
    fn only_the_owner_or_a_process_in_its_cgroup_speaks_for_a_job() {
        let of_root = record("root", "RUN", "");
        assert!(matches!(require_owner(&of_root, Role::Start, 4711, false), Err(Refused::NotNow(_))));
        assert!(matches!(require_owner(&of_root, Role::Task, 4711, false), Err(Refused::NoJob(_))));
        assert!(require_owner(&of_root, Role::Task, 4711, true).is_ok());
        assert_eq!(require_owner(&of_root, Role::Task, 0, false).unwrap(), Some(0));
    }

    #[test]
    fn a_hook_that_runs_as_root_speaks_for_any_start_but_for_no_task() {
        let job = record("nobody", "RUN", "");
        assert!(require_owner(&job, Role::Start, 0, false).is_ok());
        assert!(require_owner(&job, Role::Task, 0, false).is_err());
    }

    #[test]
    fn a_job_starts_only_on_its_first_host_and_has_tasks_on_any() {
        // 192.0.2.1 is set aside for documentation, so no host has it.
        let later_host = record("", "RUN", "192.0.2.1:127.0.0.1");
        assert!(Role::Task.part_in(&later_host).is_ok() && Role::Start.part_in(&later_host).is_err());
        for (state, host) in [("PEND", "127.0.0.1"), ("DONE", "127.0.0.1"), ("RUN", "192.0.2.1")] {
            let error = Role::Task.part_in(&record("", state, host)).unwrap_err();
            assert!(error.to_string().ends_with(&format!("{state:?} and the hosts {host:?}")), "{error}");
        }
    }
}
