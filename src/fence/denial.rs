//! Denial by default, for schedulers that can start a process without asking us.
//!
//! The scheduler's daemon lives in a cgroup that opens no GPU, and so does all that it starts. A
//! job's cgroup is a sibling of that one, since a child could not lift the denial.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::time::Duration;

use super::program::{self, Subjects};
use super::verify::{self, DeviceFiles};
use super::{Cgroup, FenceError, Hierarchy, Version, v2};
use crate::grant::Grant;
use crate::os::lock::FileLock;
use crate::os::process::Process;

const PREFIX: &str = "gpufence-denied-";
const LOCK: &str = "/run/gpufence/denial.lock";
const LOCK_TIMEOUT: Duration = Duration::from_secs(12);

pub fn is_denied(cgroup: &Cgroup) -> bool {
    cgroup.name().starts_with(PREFIX)
}

/// Where a process would be without the denial.
pub fn outside(cgroup: Cgroup) -> Cgroup {
    match cgroup.path.parent() {
        Some(parent) if is_denied(&cgroup) => Cgroup { path: parent.to_owned(), ..cgroup },
        _ => cgroup,
    }
}

/// Lets the calling thread, which is root's, see all GPUs again. Only cgroup v1 denies root.
pub fn step_outside() -> Result<(), FenceError> {
    // Without a hierarchy there is no denial to leave.
    let Ok(own) = Hierarchy::find().and_then(|hierarchy| hierarchy.own_cgroup()) else {
        return Ok(());
    };
    if own.version == Version::V1 && is_denied(&own) { outside(own).enter() } else { Ok(()) }
}

/// Moves `daemon` under the denial unless it is there, checks the denial, and returns its cgroup.
/// `nothing` holds no unit.
pub fn impose(hierarchy: &Hierarchy, daemon: &Process, nothing: &Grant) -> Result<Cgroup, FenceError> {
    let pinned = daemon.pin().ok_or(FenceError::Ended(daemon.pid))?;
    let _lock = lock()?;
    let (current, rules) = (hierarchy.cgroup_of(daemon.pid)?, nothing.rules());
    // A filter cannot be replaced, so other rules or another program get another cgroup.
    let filter = (&rules, program::compile(&rules, Subjects::AllButRoot));
    let digest = BuildHasherDefault::<DefaultHasher>::default().hash_one(filter);
    let home = outside(current.clone());
    let denied = home.child(&format!("{PREFIX}{:08x}", digest as u32));
    let is_in_place = current == denied
        && match require_closed(&denied, nothing) {
            Err(FenceError::DoesNotHold(breaches)) => {
                log::warn!(
                    "the denial of process {} had been lifted, and is applied again: {breaches}",
                    daemon.pid
                );
                false
            }
            outcome => outcome.map(|()| true)?,
        };
    if !is_in_place {
        denied.create()?;
        super::apply_to(Subjects::AllButRoot, &denied, &rules)?;
        require_closed(&denied, nothing)?;
        denied.take_in(&pinned)?;
    }
    for outdated in home.children().iter().filter(|other| is_denied(other) && **other != denied) {
        outdated.remove();
    }
    Ok(denied)
}

fn require_closed(cgroup: &Cgroup, nothing: &Grant) -> Result<(), FenceError> {
    verify::require_no_breach(nothing, &DeviceFiles::find()?.observe_as_user(cgroup, nothing)?)
}

/// Keeps two processes from changing a denial at once. Where the lock cannot be made no other process gets
/// it either, and the GPUs must be closed all the same.
fn lock() -> Result<Option<FileLock>, FenceError> {
    match FileLock::exclusive(LOCK.as_ref(), LOCK_TIMEOUT) {
        Err(error) if error.is_timeout() => Err(FenceError::at("lock", LOCK)(error.cause)),
        lock => Ok(lock.ok()),
    }
}

/// For a v2 tree into which a scheduler moves its jobs, out from under its daemons' denial. A job's own
/// fence overrides this one.
pub fn impose_overridable(tree: &Cgroup, nothing: &Grant) -> Result<(), FenceError> {
    let _lock = lock()?;
    if tree.inode().is_none() {
        tree.create()?;
    }
    v2::deny_overridably(&tree.path, &program::compile(&nothing.rules(), Subjects::AllButRoot))?;
    // A cgroup that hands out controllers can hold no process itself.
    let trial = tree.child(&format!("{PREFIX}trial"));
    trial.create()?;
    let outcome = require_closed(&trial, nothing);
    trial.remove();
    outcome
}
