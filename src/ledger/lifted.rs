//! Puts back the fences of jobs whose processes have been moved out of their cgroups.
//!
//! systemd does that on cgroup v1, as `fence/delegation.rs` explains. The processes are found again through
//! the leaders in the job's entry.

use super::admission::{Place, Request};
use super::{Entry, LedgerError};
use crate::fence::verify::DeviceFiles;
use crate::fence::{self, Cgroup, Hierarchy, denial};
use crate::grant::Grant;
use crate::inventory::Inventory;
use crate::os::process::Process;

/// A process that forks while it is being moved leaves a child behind, so the move is repeated.
const MAX_PASSES: usize = 20;

/// Returns the job's leaders that are alive but outside its fence, each with the cgroup that it is in.
pub fn leaders_outside(hierarchy: &Hierarchy, entry: &Entry) -> Vec<(Process, Cgroup)> {
    if entry.is_unfenced || entry.leaders.is_empty() || super::is_starting(&entry.job) {
        return Vec::new();
    }
    let located = entry
        .live_leaders()
        .into_iter()
        .filter_map(|leader| Some((hierarchy.cgroup_of(leader.pid).ok()?, leader)));
    // One under the denial opens nothing. Its admission has failed, and its scheduler knows that.
    let outside = located.filter(|(cgroup, _)| !entry.encloses(cgroup) && !denial::is_denied(cgroup));
    outside.map(|(cgroup, leader)| (leader, cgroup)).collect()
}

/// Moves each lifted job back into its fence. `denied` is the cgroup of the daemon's denial.
pub fn restore(hierarchy: &Hierarchy, denied: &Cgroup, node: &Inventory) {
    let mut lifted = Vec::new();
    for entry in super::entries().flatten() {
        let outside = leaders_outside(hierarchy, &entry);
        if outside.is_empty() {
            continue;
        }
        match restore_job(hierarchy, &entry, denial::outside(denied.clone()), node) {
            Ok(()) => log::warn!("the fence of {} had been lifted, and is back in place", entry.job),
            Err(error) => {
                log::error!("the fence of {} has been lifted, and cannot be put back: {error}", entry.job)
            }
        }
        lifted.extend(outside);
    }
    // Only now, so that what is another job's has gone back to that job.
    for (leader, cgroup) in lifted {
        denied.take_in_all(&orphans(&leader, &cgroup)).unwrap_or_else(|error| log::error!("{error}"));
    }
}

fn restore_job(
    hierarchy: &Hierarchy,
    entry: &Entry,
    home: Cgroup,
    node: &Inventory,
) -> Result<(), LedgerError> {
    // systemd also removes the cgroups that it has emptied, in which case a new one is made.
    let place = match entry.cgroups().last() {
        Some(cgroup) => Place::Existing { cgroup: cgroup.clone(), process_in: cgroup.clone() },
        None => Place::Below(home),
    };
    let (as_granted, files) = (entry.as_granted(node), &DeviceFiles::find()?);
    let request =
        Request { node, job: &entry.job, grant: &Grant::of_all(&as_granted), place, files, leader: None };
    request.admit(|fenced| {
        let is_outside = |member: &Process| {
            hierarchy.cgroup_of(member.pid).is_ok_and(|now| !now.path.starts_with(&fenced.path))
        };
        for _ in 0..MAX_PASSES {
            let outside: Vec<_> =
                Process::families(&entry.live_leaders()).into_iter().filter(is_outside).collect();
            if outside.is_empty() {
                break;
            }
            fenced.take_in_all(&outside)?;
        }
        Ok(())
    })
}

/// Returns the processes that were lifted along with `leader` into `cgroup`, but have cut their ties to it.
///
/// They are its user's, in its systemd unit, and no older than it. Which job is theirs cannot be proved.
fn orphans(leader: &Process, cgroup: &Cgroup) -> Vec<Process> {
    let owner_and_unit =
        |process: &Process| (process.user_ids(), fence::membership(process.pid, "name=systemd"));
    let of_leader = owner_and_unit(leader);
    let members = cgroup.member_ids().into_iter().filter_map(Process::of);
    members
        .filter(|member| {
            member.started >= leader.started && !member.is_roots() && owner_and_unit(member) == of_leader
        })
        .collect()
}
