//! Drains and undrains this node and requeues its jobs, through Slurm's own commands, which every release has.
//!
//! This runs in a `gpufence` process that slurmd or slurmstepd has started.

use std::path::PathBuf;
use std::process::Command;
use std::str::FromStr;
use std::time::Duration;

use crate::config::HealthConfig;
use crate::node::outage::{self, History, PREFIX, RETURNS_BY_ITSELF, Verdict};
use crate::os::deadline;
use crate::os::process::Process;

/// What slurmstepd runs when it refuses a step.
pub const SUBCOMMAND: &str = "slurm-drain";
pub const NODE_VARIABLE: &str = "SLURMD_NODENAME";
pub const CONF_VARIABLE: &str = "SLURM_CONF";
/// Slurm's own, which do not say what is wrong.
const VAGUE_REASONS: [&str; 2] = ["gres/gpu", "batch job complete failure"];
/// slurmd ends a health check after 60 s.
const PATIENCE: Duration = Duration::from_secs(20);
const MAX_REASON_CHARACTERS: usize = 400;

/// How long a drain lasts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Drain {
    /// The health check undrains the node once the fault has stayed away.
    UntilItPasses,
    /// Only a person puts the node back.
    UntilResumed,
}

impl Drain {
    pub fn name(self) -> &'static str {
        match self {
            Self::UntilItPasses => "until-it-passes",
            Self::UntilResumed => "until-resumed",
        }
    }
}

impl FromStr for Drain {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let known = [Self::UntilItPasses, Self::UntilResumed].into_iter().find(|drain| drain.name() == name);
        known.ok_or_else(|| format!("{name:?} is no kind of drain"))
    }
}

/// Drains this node. Running jobs go on, and an administrator's reason for a drain is never replaced.
pub fn drain(cause: &str, drain: Drain, config: &HealthConfig) -> Result<(), String> {
    let is_lasting = drain == Drain::UntilResumed;
    History::update(|history| {
        history.note_fault();
        history.is_in_service = false;
        if is_lasting && !history.has_told {
            history.untold = Some(cause.to_owned());
        }
    });
    let cause = cause.replace(|c: char| c.is_control() || c == '"', " ");
    let ending = if !is_lasting && config.auto_resume { RETURNS_BY_ITSELF } else { "" };
    let reason = format!("{PREFIX}{cause:.MAX_REASON_CHARACTERS$}{ending}");
    let node = node_name()?;
    let shown = run("scontrol", &["show", "node", &node])?;
    let current = outage_reason(&shown);
    if current.is_none_or(|current| may_replace(current, &reason)) {
        update(&node, &["state=drain", &format!("reason={reason}")])?;
    } else if current != Some(&reason) {
        return Ok(());
    }
    History::update(|history| {
        history.untold.take_if(|_| is_lasting);
        history.has_told = is_lasting;
        if current.is_none() {
            history.had_reboot_request = awaits_reboot(&shown);
        }
    });
    Ok(())
}

/// Call this when the health check has found no fault. It undrains the node if the drain is ours to end.
pub fn undrain_if_due(config: &HealthConfig) -> Result<(), String> {
    let history = History::load();
    // Slurm ends some outages by itself, such as that of a reboot, which also clears the count of memory errors.
    if let Some(cause) = &history.untold {
        return drain(cause, Drain::UntilResumed, config);
    }
    if history.is_in_service {
        return Ok(());
    }
    let node = node_name()?;
    let shown = run("scontrol", &["show", "node", &node])?;
    let Some(cause) = outage_reason(&shown).and_then(outage::passing_cause) else {
        History::update(|history| (history.is_in_service, history.has_told) = (true, false));
        return Ok(());
    };
    // `reboot ASAP` on a drained node relies on our drain, and looks just like a plain `reboot`.
    if awaits_reboot(&shown) && !history.had_reboot_request {
        return Ok(());
    }
    match History::update(|history| history.note_no_fault(cause, config)) {
        Verdict::Wait => Ok(()),
        // RESUME would also cancel a reboot that has been requested.
        Verdict::Resume => update(&node, &["state=undrain"]),
        Verdict::LeaveToAPerson(reason) => update(&node, &["state=drain", &format!("reason={reason}")]),
    }
}

/// Returns the rest of the line that starts with `key` in what `scontrol show node` prints.
fn field<'a>(shown: &'a str, key: &str) -> Option<&'a str> {
    shown.lines().find_map(|line| line.trim().strip_prefix(key))
}

fn state(shown: &str) -> &str {
    field(shown, "State=").and_then(|rest| rest.split_whitespace().next()).unwrap_or_default()
}

fn awaits_reboot(shown: &str) -> bool {
    state(shown).contains("REBOOT")
}

/// Returns the node's reason, if it is drained or down.
fn outage_reason(shown: &str) -> Option<&str> {
    let is_out = ["DRAIN", "DOWN"].iter().any(|flag| state(shown).contains(flag));
    let reason = field(shown, "Reason=").filter(|_| is_out)?;
    // Slurm adds who gave the reason and when, in brackets.
    Some(reason.rsplit_once(" [").map_or(reason, |(reason, _)| reason))
}

/// Whether a drain for the reason `current` may be given the reason `new`.
fn may_replace(current: &str, new: &str) -> bool {
    let is_passing = |reason| outage::passing_cause(reason).is_some();
    // A drain that waits for a person must never become one that ends by itself.
    let is_ours_to_change = current.starts_with(PREFIX) && (is_passing(current) || !is_passing(new));
    current != new && (is_ours_to_change || VAGUE_REASONS.iter().any(|start| current.starts_with(start)))
}

fn node_name() -> Result<String, String> {
    std::env::var(NODE_VARIABLE)
        .map_err(|_| format!("{NODE_VARIABLE} is not set; this command is for slurmd to start"))
}

fn update(node: &str, settings: &[&str]) -> Result<(), String> {
    run("scontrol", &[&["update", &format!("nodename={node}")], settings].concat()).map(drop)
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
    use super::*;

    #[test]
    fn a_drain_that_waits_for_a_person_is_never_made_one_that_ends_by_itself() {
        let (passing, lasting) = ("gpufence: hot (returns by itself)", "gpufence: lost");
        assert!(may_replace(passing, lasting) && may_replace("gres/gpu count too low", passing));
        assert!(
            !may_replace(lasting, passing)
                && !may_replace("new fan", lasting)
                && !may_replace(passing, passing)
        );
    }

    #[test]
    fn a_reason_counts_only_while_the_node_is_out() {
        let shown = |state| {
            format!("NodeName=n1\n   State={state} Weight=1\n   Reason=a [b] c [root@2027-01-02T10:00:00]\n")
        };
        assert_eq!(outage_reason(&shown("MIXED+DRAIN")), Some("a [b] c"));
        assert_eq!(outage_reason(&shown("IDLE+REBOOT_REQUESTED")), None);
    }

    #[test]
    fn one_task_of_an_array_is_requeued_and_all_of_a_heterogeneous_job() {
        assert_eq!(name_for_requeue("71 7_1\n7 7_2\n", "7"), Some("7_2"));
        assert_eq!(name_for_requeue("8 7+1\n", "8"), Some("7"));
        assert_eq!(name_for_requeue("71 71\n", "7"), None);
    }
}
