//! Drains this node and requeues its jobs, through Slurm's own commands, which every release has.
//!
//! This runs in a `gpufence` process that slurmd or slurmstepd has started.

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use crate::os::deadline;
use crate::os::process::Process;

/// What slurmstepd runs when it refuses a step.
pub const SUBCOMMAND: &str = "slurm-drain";
pub const NODE_VARIABLE: &str = "SLURMD_NODENAME";
pub const CONF_VARIABLE: &str = "SLURM_CONF";
const PREFIX: &str = "gpufence: ";
/// Slurm's own, which do not say what is wrong.
const VAGUE_REASONS: [&str; 2] = ["gres/gpu", "batch job complete failure"];
/// slurmd ends a health check after 60 s.
const PATIENCE: Duration = Duration::from_secs(20);
const MAX_REASON_CHARACTERS: usize = 400;

/// Running jobs go on. The node is never resumed, and an administrator's reason for a drain is never replaced.
pub fn drain(cause: &str) -> Result<(), String> {
    let node = std::env::var(NODE_VARIABLE)
        .map_err(|_| format!("{NODE_VARIABLE} is not set; this command is for slurmd to start"))?;
    let cause = cause.replace(|c: char| c.is_control() || c == '"', " ");
    let reason = format!("{PREFIX}{cause:.MAX_REASON_CHARACTERS$}");
    let shown = run("scontrol", &["show", "node", &node])?;
    let field = |key| shown.lines().find_map(|line| line.trim().strip_prefix(key));
    let is_drained = field("State=").is_some_and(|state| state.contains("DRAIN") || state.contains("DOWN"));
    let is_ours_to_replace = |current: &str| {
        !current.starts_with(&reason)
            && VAGUE_REASONS.iter().chain([&PREFIX]).any(|start| current.starts_with(start))
    };
    if !is_drained || field("Reason=").is_none_or(is_ours_to_replace) {
        run(
            "scontrol",
            &["update", &format!("nodename={node}"), "state=drain", &format!("reason={reason}")],
        )?;
    }
    Ok(())
}

/// Unlike Slurm's own requeue after a failed launch, this does not hold the job.
pub fn requeue(job: u32) -> Result<(), String> {
    let id = job.to_string();
    let listed = run("squeue", &["--noheader", "--states=all", "--format=%A %i", "--jobs", &id])?;
    let name = name_for_requeue(&listed, &id).ok_or_else(|| format!("squeue does not list job {job}"))?;
    run("scontrol", &["requeue", name]).map(drop)
}

/// The id of an array's last task also names the whole array, and a heterogeneous job goes back as one.
fn name_for_requeue<'a>(listed: &'a str, id: &str) -> Option<&'a str> {
    let name = listed.lines().find_map(|line| line.strip_prefix(id)?.strip_prefix(' '))?;
    name.split('+').next()
}

/// Takes the command that belongs to the daemon which started us, since we get no `PATH`.
fn run(program: &str, arguments: &[&str]) -> Result<String, String> {
    let mut ancestors = Process::of(std::process::id()).into_iter().flat_map(|own| own.ancestors());
    let is_daemon = |path: PathBuf| path.ends_with("slurmd") || path.ends_with("slurmstepd");
    let daemon = ancestors.find(|process| process.program().is_some_and(is_daemon));
    let beside = || Some(daemon.as_ref()?.program()?.parent()?.with_file_name("bin").join(program));
    let mut command = Command::new(beside().filter(|path| path.exists()).unwrap_or_else(|| program.into()));
    command
        .args(arguments)
        .envs(daemon.and_then(|daemon| Some((CONF_VARIABLE, daemon.variable(CONF_VARIABLE)?))));
    let output = deadline::output(&mut command, PATIENCE, 16 << 20)
        .map_err(|error| format!("cannot run {program}: {error}"))?;
    if !output.status.success() {
        return Err(format!("{program} failed: {}", String::from_utf8_lossy(&output.stderr).trim()));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

#[cfg(test)]
mod tests {
    use super::name_for_requeue;

    #[test]
    fn one_task_of_an_array_is_requeued_and_all_of_a_heterogeneous_job() {
        assert_eq!(name_for_requeue("71 7_1\n7 7_2\n", "7"), Some("7_2"));
        assert_eq!(name_for_requeue("8 7+1\n", "8"), Some("7"));
        assert_eq!(name_for_requeue("71 71\n", "7"), None);
    }
}
