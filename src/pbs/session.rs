//! The processes that `pbs_attach` adds to a job: the owner's, in one session.

use super::orders::Objection;
use crate::os::process::Process;

/// MoM runs the hook before it checks the process, so the check is ours.
pub fn processes(pid: u32, owner: u32) -> Result<Vec<Process>, Objection> {
    let is_owned = |process: &Process| process.user_ids() == Some([owner; 4]);
    // Session 0 is the kernel's or another namespace's, and 1 is init's. MoM attaches neither.
    let Some(target) = Process::of(pid).filter(|target| is_owned(target) && target.session > 1) else {
        return Err(Objection::Refuse(format!("process {pid} is not the job owner's")));
    };
    Ok(Process::all().filter(|other| other.session == target.session).filter(is_owned).collect())
}
