//! Drains and undrains this node and requeues its jobs, through Slurm's own commands, which every release has.
//!
//! This runs in a `gpufence` process that slurmd or slurmstepd has started.

use std::io;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use engine::Engine;
use engine::node::outage::{self, Outage, PREFIX, RETURNS_BY_ITSELF, Verdict};
use kernel::command;
use kernel::process::Process;
use kernel::stored::Format;
use model::config::HealthConfig;
use serde::{Deserialize, Serialize};

use crate::machine::Machine;

/// The hidden subcommand of `gpufence` that slurmstepd runs when it refuses a step.
pub const SUBCOMMAND: &str = "slurm-drain";
/// The variable in which Slurm gives this node's name to the programs that it starts.
pub const NODE_VARIABLE: &str = "SLURMD_NODENAME";
/// The variable that names slurm.conf.
pub const CONF_VARIABLE: &str = "SLURM_CONF";
/// The starts of Slurm's own drain reasons that do not say what is wrong, and so may be replaced.
const VAGUE_REASONS: [&str; 2] = ["gres/gpu", "batch job complete failure"];
/// How long one of Slurm's commands may take.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(20);
const MAX_REASON_CHARACTERS: usize = 400;
const NOTES_FORMAT: Format<DrainNotes> = Format::lasting(1);

/// Why the controller could not be asked or told something.
#[derive(Debug, thiserror::Error)]
pub enum ControllerError {
    #[error("{NODE_VARIABLE} is not set; this command is for slurmd to start")]
    NoNodeName,
    #[error("cannot run {program}: {cause}")]
    CannotRun { program: &'static str, cause: io::Error },
    #[error("{program} failed: {message}")]
    Failed { program: &'static str, message: String },
    #[error("squeue does not list job {0}")]
    UnknownJob(u32),
}

/// What gpufence must remember about this node's drain, beyond what the controller shows.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct DrainNotes {
    /// Whether the node is known to have no drain of ours, so that the controller need not be asked.
    is_in_service: bool,
    lasting_fault: LastingFault,
    /// Whether a reboot had been requested before we drained the node, and so not by `reboot ASAP`.
    had_reboot_request: bool,
}

/// Whether a fault that waits for a person has been put before one, as the node's drain reason.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
enum LastingFault {
    #[default]
    None,
    /// Another reason has stood in the way of this cause so far.
    NotYetShown(String),
    Shown,
}

/// Slurm's controller, as this node talks to it.
pub struct Controller<'a> {
    engine: &'a Engine,
    config: &'a HealthConfig,
}

impl<'a> Controller<'a> {
    /// Returns the controller of the slurmd or slurmstepd that has started this process.
    pub fn of(machine: &'a Machine) -> Self {
        Self { engine: &machine.engine, config: &machine.config.node.health }
    }

    /// Drains this node for `cause`, and starts the wait for its return anew. Running jobs go on. If the node is out
    /// for a reason that may not be replaced, such as an administrator's, this succeeds without changing it. A fault
    /// that waits for a person is then remembered, and `undrain_if_due` drains for it later.
    pub fn drain(&self, cause: &str, outage: Outage) -> Result<(), ControllerError> {
        let is_lasting = outage == Outage::UntilResumed;
        self.engine.note_fault();
        self.update_notes(|notes| {
            notes.is_in_service = false;
            if is_lasting && notes.lasting_fault != LastingFault::Shown {
                notes.lasting_fault = LastingFault::NotYetShown(cause.to_owned());
            }
        });
        let cause = cause.replace(|c: char| c.is_control() || c == '"', " ");
        let ending = if !is_lasting && self.config.auto_resume { RETURNS_BY_ITSELF } else { "" };
        let reason = format!("{PREFIX}{cause:.MAX_REASON_CHARACTERS$}{ending}");
        let shown = self.show_node()?;
        let current = outage_reason(&shown);
        if current.is_none_or(|current| may_replace(current, &reason)) {
            self.update_node(&["state=drain", &format!("reason={reason}")])?;
        } else if current != Some(&reason) {
            return Ok(());
        }
        self.update_notes(|notes| {
            if is_lasting {
                notes.lasting_fault = LastingFault::Shown;
            } else if notes.lasting_fault == LastingFault::Shown {
                notes.lasting_fault = LastingFault::None;
            }
            if current.is_none() {
                notes.had_reboot_request = awaits_reboot(&shown);
            }
        });
        Ok(())
    }

    /// Undrains the node if the drain is ours to end, its fault has stayed away for long enough and no reboot was
    /// requested since. If the engine leaves it to a person, the reason is changed instead. A lasting fault that no
    /// drain has shown yet drains the node. Call this only when the health check has found no fault.
    pub(super) fn undrain_if_due(&self) -> Result<(), ControllerError> {
        let notes = self.update_notes(|notes| notes.clone());
        // Slurm ends some outages by itself, such as that of a reboot, which also clears the count of memory errors.
        if let LastingFault::NotYetShown(cause) = &notes.lasting_fault {
            return self.drain(cause, Outage::UntilResumed);
        }
        if notes.is_in_service {
            return Ok(());
        }
        let shown = self.show_node()?;
        let Some(cause) = outage_reason(&shown).and_then(outage::passing_cause) else {
            self.update_notes(|notes| {
                notes.is_in_service = true;
                if notes.lasting_fault == LastingFault::Shown {
                    notes.lasting_fault = LastingFault::None;
                }
            });
            return Ok(());
        };
        // `reboot ASAP` on a drained node relies on our drain, and looks just like a plain `reboot`.
        if awaits_reboot(&shown) && !notes.had_reboot_request {
            return Ok(());
        }
        match self.engine.note_no_fault(cause, self.config) {
            Verdict::Wait => Ok(()),
            // RESUME would also cancel a reboot that has been requested.
            Verdict::Resume => self.update_node(&["state=undrain"]),
            Verdict::LeaveToAPerson(reason) => {
                self.update_node(&["state=drain", &format!("reason={reason}")])
            }
        }
    }

    /// Sends a job back to the queue. Unlike Slurm's own requeue after a failed launch, this does not hold it. A
    /// heterogeneous job goes back as a whole. It fails if squeue does not list the job, or if a command fails.
    pub fn requeue(&self, job: u32) -> Result<(), ControllerError> {
        let id = job.to_string();
        let listed = self.run("squeue", &["--noheader", "--states=all", "--format=%A %i", "--jobs", &id])?;
        let name = name_for_requeue(&listed, &id).ok_or(ControllerError::UnknownJob(job))?;
        self.run("scontrol", &["requeue", name]).map(drop)
    }

    /// Lets `change` read or change the stored notes on this node's drain, and returns its result. Missing or damaged
    /// notes count as the default, and a failure to save is only logged.
    fn update_notes<T>(&self, change: impl FnOnce(&mut DrainNotes) -> T) -> T {
        NOTES_FORMAT.update(&self.engine.folders().lasting.join("slurm-drain.json"), change)
    }

    /// Returns what `scontrol show node` prints for this node.
    fn show_node(&self) -> Result<String, ControllerError> {
        self.run("scontrol", &["show", "node", &node_name()?])
    }

    /// Runs `scontrol update` for this node with the given settings.
    fn update_node(&self, settings: &[&str]) -> Result<(), ControllerError> {
        self.run("scontrol", &[&["update", &format!("nodename={}", node_name()?)], settings].concat())
            .map(drop)
    }

    /// Runs one of Slurm's commands and returns its standard output. It fails on a timeout or an exit status other than
    /// 0. The command and slurm.conf are those of the daemon that has started this process, since Slurm gives this
    /// process no `PATH`. If the command is not found there, its bare name is tried.
    fn run(&self, program: &'static str, arguments: &[&str]) -> Result<String, ControllerError> {
        let mut ancestors = Process::of(std::process::id()).into_iter().flat_map(|own| own.ancestors());
        let is_daemon = |path: PathBuf| path.ends_with("slurmd") || path.ends_with("slurmstepd");
        let daemon = ancestors.find(|process| process.program().is_some_and(is_daemon));
        let beside_daemon =
            || Some(daemon.as_ref()?.program()?.parent()?.with_file_name("bin").join(program));
        let mut slurm_command =
            Command::new(beside_daemon().filter(|path| path.exists()).unwrap_or(program.into()));
        slurm_command.args(arguments);
        slurm_command.envs(daemon.and_then(|daemon| Some((CONF_VARIABLE, daemon.variable(CONF_VARIABLE)?))));
        let output = command::output(&mut slurm_command, self.engine.time_for(COMMAND_TIMEOUT), 16 << 20)
            .map_err(|cause| ControllerError::CannotRun { program, cause })?;
        if !output.status.success() {
            let message = String::from_utf8_lossy(&output.stderr).trim().to_owned();
            return Err(ControllerError::Failed { program, message });
        }
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }
}

/// Returns this node's name in Slurm, from `SLURMD_NODENAME`. It fails if that is not set.
fn node_name() -> Result<String, ControllerError> {
    std::env::var(NODE_VARIABLE).map_err(|_| ControllerError::NoNodeName)
}

/// Returns the rest of the first line that starts with `key`, indentation aside, in what `scontrol show node` printed.
fn field<'a>(shown: &'a str, key: &str) -> Option<&'a str> {
    shown.lines().find_map(|line| line.trim().strip_prefix(key))
}

/// Returns the node's state with its flags, such as `MIXED+DRAIN`, from what `scontrol show node` has printed. It is
/// empty if no state is shown.
fn state(shown: &str) -> &str {
    field(shown, "State=").and_then(|rest| rest.split_whitespace().next()).unwrap_or_default()
}

/// Whether the node's state shows that a reboot has been requested or begun.
fn awaits_reboot(shown: &str) -> bool {
    state(shown).contains("REBOOT")
}

/// Returns the node's reason without its author and time, or `None` unless the node is drained or down and has one.
fn outage_reason(shown: &str) -> Option<&str> {
    let is_out = ["DRAIN", "DOWN"].iter().any(|flag| state(shown).contains(flag));
    let reason = field(shown, "Reason=").filter(|_| is_out)?;
    // Slurm adds who gave the reason and when, in brackets.
    Some(reason.rsplit_once(" [").map_or(reason, |(reason, _)| reason))
}

/// Whether a drain for the reason `current` is to be given the reason `new`, which is false if they are equal. Only
/// Slurm's vague reasons and our own may be replaced, and one of ours that waits for a person never by one that ends by
/// itself.
fn may_replace(current: &str, new: &str) -> bool {
    let is_passing = |reason| outage::passing_cause(reason).is_some();
    // A drain that waits for a person must never become one that ends by itself.
    let is_ours_to_change = current.starts_with(PREFIX) && (is_passing(current) || !is_passing(new));
    current != new && (is_ours_to_change || VAGUE_REASONS.iter().any(|start| current.starts_with(start)))
}

/// Returns the name by which the job `id` is requeued, from squeue's lines of an id and a name, or `None` if it is not
/// listed. For a part of a heterogeneous job, such as `12+1`, that is `12`.
///
/// The id itself will not do. That of an array's last task also names the whole array, and a heterogeneous job can
/// go back only as a whole.
fn name_for_requeue<'a>(listed: &'a str, id: &str) -> Option<&'a str> {
    let name = listed.lines().find_map(|line| line.strip_prefix(id)?.strip_prefix(' '))?;
    name.split('+').next()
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
