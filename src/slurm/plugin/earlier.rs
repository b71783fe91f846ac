//! In slurmstepd: recognises a job that was already running on the node when gpufence was set up.
//!
//! Each slurmstepd reads plugstack.conf anew, so during the set-up it loads the guard before slurmd has been restarted.
//! The guard cannot fence anything then. It refuses new jobs, but leaves a running job to stock Slurm, as it has been.

use kernel::process::Process;

use crate::slurm::cgroups::job_and_step_in;

/// Whether another step of `job` runs on this node under a slurmstepd that has not loaded this library. Only root can
/// tell, and the answer is false in any doubt.
pub fn began_without_gpufence(job: u32) -> bool {
    // The program's name differs between distributions, and this process is a slurmstepd too.
    let Some(slurmstepd) = Process::of(std::process::id()).and_then(|own| own.program()) else {
        return false;
    };
    // A user can run that program and give it any title, but not as root.
    let is_slurmstepd =
        |process: &Process| process.program().as_ref() == Some(&slurmstepd) && process.runs_as_root();
    Process::all().filter(is_slurmstepd).any(|other| has_title_of(&other, job) && lacks_this_library(&other))
}

/// Whether the title of a slurmstepd names a step of `job`.
fn has_title_of(slurmstepd: &Process, job: u32) -> bool {
    let title = slurmstepd.title().unwrap_or_default();
    job_and_step_in(&title).is_some_and(|(its_job, _)| its_job == job.to_string())
}

/// Whether `process` has started a task without having loaded this library. A slurmstepd that has no child yet may
/// simply not have reached its SPANK plugins.
fn lacks_this_library(process: &Process) -> bool {
    let has_started_a_task = !process.descendants().is_empty();
    let mapped_files = std::fs::read(format!("/proc/{}/maps", process.pid)).unwrap_or_default();
    let mapped_files = String::from_utf8_lossy(&mapped_files);
    has_started_a_task && !mapped_files.is_empty() && !mapped_files.contains("libgpufence")
}
