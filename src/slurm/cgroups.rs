//! Finds Slurm's own cgroups on cgroup v1, where a step has `slurm/uid_N/job_N/step_N` in each hierarchy.

use std::io;
use std::path::Path;
use std::time::Duration;

use kernel::fence::{self, Cgroup, Hierarchy, Version};
use kernel::lock::FileLock;
use kernel::process::Process;

/// How long we wait for Slurm's lock on the hierarchy.
const LOCK_TIMEOUT: Duration = Duration::from_secs(1);
/// How many times we look for processes outside their cgroups. A process that forks while it is being moved leaves
/// its child outside, so one pass is not enough.
const MAX_PASSES: usize = 20;

/// Returns the job and the step in the title that slurmstepd gives itself, such as `slurmstepd: [12.batch]`.
/// gres/gpu has no other way to learn which step it serves.
pub fn job_and_step_in(title: &str) -> Option<(&str, &str)> {
    title.split_once('[')?.1.split([']', ' ']).next()?.split_once('.')
}

/// Returns the device cgroup of a step, if Slurm has made it.
pub fn of_step(hierarchy: &Hierarchy, job: &str, step: &str) -> Option<Cgroup> {
    let named = |cgroup: &Cgroup, prefix: &'static str| {
        cgroup.children().into_iter().filter(move |child| child.name().starts_with(prefix))
    };
    let users = named(&hierarchy.top(), "slurm").flat_map(|slurm| named(&slurm, "uid_"));
    users.map(|user| user.child(&format!("job_{job}/step_{step}"))).find(|cgroup| cgroup.inode().is_some())
}

/// Keeps Slurm from removing any step's cgroup while the result is kept, by the lock that Slurm itself takes on the
/// hierarchy. It fails if that cannot be had within a second.
///
/// Slurm tries the removal only once, so a probe of ours inside the cgroup would make it fail for good.
pub fn block_removal(hierarchy: &Hierarchy) -> io::Result<FileLock> {
    FileLock::on_existing(&hierarchy.top().path, LOCK_TIMEOUT)
}

/// On cgroup v1, moves users' processes that have been taken out of their step's device cgroup back into it. The first
/// failure is logged and ends the work. systemd takes them out if slurmd's unit is not delegated, but leaves the
/// freezer hierarchy alone, in which `proctrack/cgroup` has each process under the same path.
pub fn restore_lifted(hierarchy: &Hierarchy) {
    if hierarchy.top().version == Version::V2 {
        return;
    }
    for _ in 0..MAX_PASSES {
        let lifted: Vec<_> =
            Process::all().filter_map(|process| Some((lifted_from(hierarchy, &process)?, process))).collect();
        if lifted.is_empty() {
            return;
        }
        for (step, process) in lifted {
            match step.move_in_all([&process]) {
                Ok(()) => {
                    log::warn!(
                        "process {} was outside its step's cgroup {}, and has been moved back; slurmd's unit needs Delegate=yes",
                        process.pid,
                        step.path.display()
                    )
                }
                Err(error) => return log::error!("{error}"),
            }
        }
    }
}

/// Returns the device cgroup of the step that `process` belongs to by its freezer cgroup, if that exists and the
/// process is outside it. Returns `None` for a process that is root's, is ending or cannot be read.
fn lifted_from(hierarchy: &Hierarchy, process: &Process) -> Option<Cgroup> {
    let step = hierarchy.top().child(step_path(&fence::membership(process.pid, "freezer")?)?.to_str()?);
    let is_outside = !step.contains(&hierarchy.cgroup_of(process.pid).ok()?);
    // A task is root's until Slurm has put it into all of its cgroups.
    (is_outside && step.inode().is_some() && !process.is_ending && !process.runs_as_root()).then_some(step)
}

/// Cuts an absolute path that is a step's cgroup, or lies below one, down to that cgroup, without the leading slash.
/// Returns `None` for any other path.
fn step_path(path: &Path) -> Option<&Path> {
    let path = path.strip_prefix("/").ok()?;
    let starts = |name: &std::ffi::OsStr, prefix| name.to_string_lossy().starts_with(prefix);
    let depth = path
        .iter()
        .zip(["slurm", "uid_", "job_", "step_"])
        .take_while(|&(name, prefix)| starts(name, prefix))
        .count();
    path.ancestors().find(|ancestor| ancestor.iter().count() == 4).filter(|_| depth == 4)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_slurms_own_tree_names_a_step() {
        let step = |path: &'static str| step_path(path.as_ref()).and_then(Path::to_str);
        assert_eq!(step("/slurm_n1/uid_7/job_2/step_batch/x"), Some("slurm_n1/uid_7/job_2/step_batch"));
        assert_eq!(["/slurm/uid_7/job_2", "/user/uid_7/job_2/step_0", "/"].map(step), [None; 3]);
    }
}
