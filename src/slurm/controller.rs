//! Drains and undrains this node, and requeues its jobs.

use std::time::Duration;

use engine::events::EventKind;
use engine::node::outage::{self, Outage, PREFIX, RETURNS_BY_ITSELF, Verdict};
use kernel::lock::FileLock;
use kernel::stored::Format;
use serde::{Deserialize, Serialize};

use super::commands::Commands;
pub use super::commands::{CONF_VARIABLE, ControllerError, NODE_VARIABLE};
use super::node_report::NodeReport;
use crate::machine::Machine;

/// The hidden subcommand of `gpufence` that slurmstepd runs when it refuses a step.
pub const SUBCOMMAND: &str = "slurm-drain";
/// The end of the reason for a drain that only keeps jobs off some of the node's GPUs.
const UNTIL_GPU_IS_HELD: &str = " (until that GPU is held or back)";
/// The starts of Slurm's own drain reasons that do not say what is wrong, and so may be replaced.
const VAGUE_REASONS: [&str; 2] = ["gres/gpu", "batch job complete failure"];
const MAX_REASON_CHARACTERS: usize = 600;
const NOTES_FORMAT: Format<DrainNotes> = Format::lasting(1);

/// What gpufence must remember about this node's drain, beyond what the controller shows.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct DrainNotes {
    /// Whether the node is known to have no drain of ours, so that the controller need not be asked.
    is_in_service: bool,
    lasting_fault: LastingFault,
    /// Whether a reboot had been requested before we drained the node, and so not by `reboot ASAP`.
    had_reboot_request: bool,
    /// Whether we have drained the node, and its return is yet to be recorded.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    awaits_return: bool,
}

/// Whether a fault that only a person can end has been shown yet, as the node's drain reason.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
enum LastingFault {
    #[default]
    None,
    /// The node has been out for another reason so far, so this cause is still to be shown.
    NotYetShown(String),
    Shown,
}

/// Slurm's controller, as this node talks to it.
pub struct Controller<'a> {
    pub machine: &'a Machine,
    pub commands: Commands<'a>,
}

impl<'a> Controller<'a> {
    /// Returns the controller of the slurmd or slurmstepd that has started this process. It fails if neither has.
    pub fn of_daemon(machine: &'a Machine) -> Result<Self, ControllerError> {
        Ok(Self { machine, commands: Commands::of_daemon(&machine.engine)? })
    }

    /// Returns the controller that the last health check has talked to, for a process that Slurm has not started.
    pub fn remembered(machine: &'a Machine) -> Self {
        Self { machine, commands: Commands::remembered(&machine.engine) }
    }

    /// Drains this node for `cause`, and starts the wait for its return anew. Running jobs go on. If the node is out
    /// for a reason that may not be replaced, such as an administrator's, this succeeds without changing it. A fault
    /// that waits for a person is then remembered, and `undrain_if_due` drains for it later.
    pub fn drain(&self, cause: &str, outage: Outage) -> Result<(), ControllerError> {
        let is_lasting = outage == Outage::UntilResumed;
        self.machine.engine.note_fault();
        self.update_notes(|notes| {
            notes.is_in_service = false;
            if is_lasting && notes.lasting_fault != LastingFault::Shown {
                notes.lasting_fault = LastingFault::NotYetShown(cause.to_owned());
            }
        });
        // Several steps may be refused at once. The lock lets only one record the event, but is not needed for the drain.
        let engine = &self.machine.engine;
        let lock_path = engine.folders().run.join("slurm-drain.lock");
        let _lock = FileLock::exclusive(&lock_path, engine.time_for(Duration::from_secs(3)));
        let (reason, node) = (self.reason_for(cause, outage), self.commands.show_node()?);
        let current = node.outage_reason();
        if current.is_none_or(|current| may_replace(current, &reason)) {
            self.set_reason(&reason)?;
        } else if current != Some(&reason) {
            return Ok(());
        }
        if !current.is_some_and(|current| current.starts_with(PREFIX)) {
            engine.record_event(EventKind::Drain, None, &reason[PREFIX.len()..]);
        }
        self.update_notes(|notes| {
            if is_lasting {
                notes.lasting_fault = LastingFault::Shown;
            } else if notes.lasting_fault == LastingFault::Shown {
                notes.lasting_fault = LastingFault::None;
            }
            if current.is_none() {
                notes.had_reboot_request = node.awaits_reboot();
            }
        });
        Ok(())
    }

    /// Returns the node's reason for a drain, whose end says how the drain ends.
    fn reason_for(&self, cause: &str, outage: Outage) -> String {
        let cause = cause.replace(|c: char| c.is_control() || c == '"', " ");
        let ending = match outage {
            Outage::UntilItPasses if self.machine.config.node.health.auto_resume => RETURNS_BY_ITSELF,
            Outage::UntilGpuIsHeld => UNTIL_GPU_IS_HELD,
            Outage::UntilItPasses | Outage::UntilResumed => "",
        };
        format!("{PREFIX}{cause:.MAX_REASON_CHARACTERS$}{ending}")
    }

    /// Drains the node with `reason`, whatever reason it has had.
    pub(super) fn set_reason(&self, reason: &str) -> Result<(), ControllerError> {
        self.commands.update_node(&["state=drain", &format!("reason={reason}")])?;
        self.update_notes(|notes| notes.awaits_return = true);
        Ok(())
    }

    /// Ends the node's drain, whoever began it. It uses UNDRAIN, because RESUME would also cancel a requested reboot.
    pub(super) fn undrain(&self) -> Result<(), ControllerError> {
        self.commands.update_node(&["state=undrain"])?;
        self.update_notes(|notes| notes.awaits_return = false);
        Ok(())
    }

    /// Whether the node is known to have no drain of ours, without asking the controller.
    pub(super) fn is_known_in_service(&self) -> bool {
        self.update_notes(|notes| notes.is_in_service)
    }

    /// Whether our drain must stay for the sake of a reboot. `reboot ASAP` on a drained node relies on that drain, and
    /// looks just like a plain `reboot`.
    pub(super) fn is_drain_needed_for_reboot(&self, node: &NodeReport) -> bool {
        node.awaits_reboot() && !self.update_notes(|notes| notes.had_reboot_request)
    }

    /// Undrains the node if the drain is ours to end, its fault has stayed away for long enough and no reboot was
    /// requested since. Call this only when the health check has found no fault of the node.
    ///
    /// The node stays drained with a new reason if the engine leaves it to a person, or if `unheld_gpus` describes
    /// GPUs that are out and have no hold yet. A lasting fault that has not been shown yet drains the node.
    pub(super) fn undrain_if_due(&self, unheld_gpus: Option<&str>) -> Result<(), ControllerError> {
        let notes = self.update_notes(|notes| notes.clone());
        // Slurm ends some outages by itself, such as that of a reboot.
        if let LastingFault::NotYetShown(cause) = &notes.lasting_fault {
            return self.drain(cause, Outage::UntilResumed);
        }
        if notes.is_in_service {
            return Ok(());
        }
        let node = self.commands.show_node()?;
        if node.outage_reason().is_none()
            && self.update_notes(|notes| std::mem::take(&mut notes.awaits_return))
        {
            self.machine.engine.record_event(EventKind::Return, None, "the node has been resumed in Slurm");
        }
        let Some(cause) = node.outage_reason().and_then(outage::passing_cause) else {
            self.update_notes(|notes| {
                notes.is_in_service = !is_drained_for_gpus(&node);
                if notes.lasting_fault == LastingFault::Shown {
                    notes.lasting_fault = LastingFault::None;
                }
            });
            return Ok(());
        };
        if self.is_drain_needed_for_reboot(&node) {
            return Ok(());
        }
        let engine = &self.machine.engine;
        match (engine.note_no_fault(cause, &self.machine.config.node.health), unheld_gpus) {
            (Verdict::Wait, _) => {}
            (Verdict::Resume, Some(gpus)) => {
                self.set_reason(&self.reason_for(gpus, Outage::UntilGpuIsHeld))?
            }
            (Verdict::Resume, None) => {
                self.undrain()?;
                engine.record_event(EventKind::Return, None, &format!("this fault has stayed away: {cause}"));
            }
            (Verdict::LeaveToAPerson(reason), _) => self.set_reason(&reason)?,
        }
        Ok(())
    }

    /// Sends a job back to the queue. Unlike Slurm's own requeue after a failed launch, this does not hold it. A
    /// heterogeneous job goes back as a whole. It fails if squeue does not list the job, or if a command fails.
    pub fn requeue(&self, job: u32) -> Result<(), ControllerError> {
        let id = job.to_string();
        let listed =
            self.commands.run("squeue", &["--noheader", "--states=all", "--format=%A %i", "--jobs", &id])?;
        let name = name_for_requeue(&listed, &id).ok_or(ControllerError::UnknownJob(job))?;
        self.commands.run("scontrol", &["requeue", name]).map(drop)
    }

    /// Lets `change` read or change the stored notes on this node's drain, and returns its result. Missing or damaged
    /// notes count as the default, and a failure to save is only logged.
    fn update_notes<T>(&self, change: impl FnOnce(&mut DrainNotes) -> T) -> T {
        NOTES_FORMAT.update(&self.machine.engine.folders().lasting.join("slurm-drain.json"), change)
    }
}

/// Whether we have drained the node only in order to keep jobs off some of its GPUs.
pub(super) fn is_drained_for_gpus(node: &NodeReport) -> bool {
    node.outage_reason().is_some_and(is_for_gpus)
}

/// Whether `reason` is ours, for a drain that only keeps jobs off some GPUs.
fn is_for_gpus(reason: &str) -> bool {
    reason.starts_with(PREFIX) && reason.ends_with(UNTIL_GPU_IS_HELD)
}

/// Whether a drain for the reason `current` is to be given the reason `new`, which is false if they are equal. Only
/// Slurm's vague reasons and our own may be replaced, and one of ours that waits for a person never by one that we end.
fn may_replace(current: &str, new: &str) -> bool {
    let is_ours_to_end = |reason| outage::passing_cause(reason).is_some() || is_for_gpus(reason);
    let is_ours_to_change = current.starts_with(PREFIX) && (is_ours_to_end(current) || !is_ours_to_end(new));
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
        let for_a_gpu = format!("gpufence: gpu1: lost{UNTIL_GPU_IS_HELD}");
        assert!(may_replace(&for_a_gpu, passing) && !may_replace(lasting, &for_a_gpu));
    }

    #[test]
    fn one_task_of_an_array_is_requeued_and_all_of_a_heterogeneous_job() {
        assert_eq!(name_for_requeue("71 7_1\n7 7_2\n", "7"), Some("7_2"));
        assert_eq!(name_for_requeue("8 7+1\n", "8"), Some("7"));
        assert_eq!(name_for_requeue("71 71\n", "7"), None);
    }
}
