//! What runs as the job's owner, in the submitter's environment. None of it is trusted: a job that
//! tampers with it gets less, never more.

use std::process::Command;

use super::bjobs::Bjobs;
use super::protocol::{self, AskError, JobId};
use super::{Outcome, PATIENCE, granting};
use crate::discover;
use crate::fence::Hierarchy;
use crate::fence::verify::{self, DeviceFiles};
use crate::grant::{Grant, Variable};
use crate::inventory::Inventory;
use crate::ledger::{self, Entry};
use crate::node::Node;
use crate::os::deadline;

fn job_id() -> Option<JobId> {
    JobId::from_variables(|name| std::env::var(name).ok())
}

/// LSF runs this for every job and `lsrun`, and ignores how it ends.
pub fn eexec() {
    if std::env::var("LS_EXEC_T").is_ok_and(|moment| moment == "START") {
        let _ = protocol::ask(job_id());
    }
}

/// An error sends the job back to pending.
pub fn pre_exec(node: &Node) -> Outcome<()> {
    let id = job_id().ok_or("LSB_JOBID is not set; this command is for a queue's PRE_EXEC")?;
    // A site may have made this hook root's, and then the environment must not choose a program.
    let may_run_commands = !rustix::process::geteuid().is_root();
    let outcome = match protocol::ask(Some(id)) {
        Err(AskError::NoAnswer(_)) if !discover::may_have_gpus() => Ok(()),
        Err(AskError::NoAnswer(_)) if may_run_commands && needs_no_service(id, node).unwrap_or(false) => {
            Ok(())
        }
        outcome => outcome,
    };
    if let (Err(reason), Some(folder), true) = (&outcome, std::env::var_os("LSF_BINDIR"), may_run_commands) {
        // `bjobs -l` shows the message. volclava has no bpost.
        let mut bpost = Command::new(std::path::Path::new(&folder).join("bpost"));
        let _ = deadline::output(
            bpost.args(["-d", &format!("gpufence: {reason}"), &id.to_string()]),
            PATIENCE,
            1 << 20,
        );
    }
    Ok(outcome?)
}

/// Whether the job reserved nothing and the denial holds.
fn needs_no_service(id: JobId, node: &Node) -> Outcome<bool> {
    let record = Bjobs::from_environment()?.job(id)?.ok_or("LSF does not know it")?;
    require_fence(&Grant::new(&node.as_granted()?, []))?;
    Ok(granting::reserved(&record)?.is_empty())
}

/// For the job starter. An error keeps the job's command from running.
pub fn variables(node: &Node) -> Outcome<Vec<Variable>> {
    let inventory = node.as_granted()?;
    if inventory.is_empty() {
        return Ok(Vec::new());
    }
    let own = Hierarchy::find()?.own_cgroup()?;
    let as_granted = match ledger::entries().flatten().find(|entry| entry.encloses(&own)) {
        Some(Entry { refusal: Some(refusal), .. }) => return Err(refusal.into()),
        Some(entry) => entry.as_granted(&inventory),
        None => Inventory { gpus: Vec::new(), ..inventory },
    };
    let grant = Grant::of_all(&as_granted);
    require_fence(&grant)?;
    Ok(grant.variables(&grant, node.config.nvidia.visible_devices))
}

fn require_fence(grant: &Grant) -> Outcome<()> {
    Ok(verify::require_no_breach(grant, &DeviceFiles::find()?.observe_here(grant))?)
}
