//! As `HealthCheckProgram`: Slurm cannot drain one GPU, so an unhealthy one drains the node.

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use crate::deadline;
use crate::ledger::admission;
use crate::node::Node;
use crate::process::Process;

const PREFIX: &str = "gpufence: ";
/// slurmd ends the check after 60 s.
const PATIENCE: Duration = Duration::from_secs(20);
const MAX_REASON_CHARACTERS: usize = 400;

/// Running jobs go on. The node is never resumed, and an administrator's reason is never replaced.
pub fn drain_if_unhealthy(node: &Node) -> Result<(), String> {
    let name = std::env::var("SLURMD_NODENAME")
        .map_err(|_| "SLURMD_NODENAME is not set; this command is for HealthCheckProgram")?;
    let faults = node.renew_snapshot().all_faults();
    admission::sweep().unwrap_or_else(|error| log::warn!("{error}"));
    if faults.is_empty() {
        return Ok(());
    }
    let reason = format!(
        "{PREFIX}{:.MAX_REASON_CHARACTERS$}",
        faults.join("; ").replace(|c: char| c.is_control() || c == '"', " ")
    );
    let shown = scontrol(&["show", "node", &name])?;
    let current = shown.lines().find_map(|line| line.trim().strip_prefix("Reason="));
    // Slurm's own reason, when slurmd has reported no GPUs, does not say why.
    if current.is_none_or(|current| {
        !current.starts_with(&reason) && [PREFIX, "gres/gpu"].iter().any(|ours| current.starts_with(ours))
    }) {
        scontrol(&["update", &format!("nodename={name}"), "state=drain", &format!("reason={reason}")])?;
    }
    Ok(())
}

/// The one that belongs to the slurmd which started us, since the check gets no `PATH`.
fn scontrol(arguments: &[&str]) -> Result<String, String> {
    let ancestors = Process::of(std::process::id()).into_iter().flat_map(|own| own.ancestors());
    let slurmd =
        ancestors.into_iter().find(|process| process.program().is_some_and(|path| path.ends_with("slurmd")));
    let beside = || Some(slurmd.as_ref()?.program()?.parent()?.with_file_name("bin").join("scontrol"));
    let mut command =
        Command::new(beside().filter(|path| path.exists()).unwrap_or_else(|| PathBuf::from("scontrol")));
    command
        .args(arguments)
        .envs(slurmd.and_then(|slurmd| Some(("SLURM_CONF", slurmd.variable("SLURM_CONF")?))));
    let output = deadline::output(&mut command, PATIENCE, 1 << 20)
        .map_err(|error| format!("cannot run scontrol: {error}"))?;
    if !output.status.success() {
        return Err(format!("scontrol failed: {}", String::from_utf8_lossy(&output.stderr).trim()));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
