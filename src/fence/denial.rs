//! Denial by default, for schedulers that can start a process without asking us.
//!
//! The scheduler's daemon lives in a cgroup that opens no GPU, and so does all that it starts. A
//! job's cgroup is a sibling of that one, since a child could not lift the denial.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use super::program::{self, Subjects};
use super::verify::{self, DeviceFiles};
use super::{Cgroup, FenceError, Hierarchy, Version, v2};
use crate::grant::Grant;
use crate::os::process::Process;

const PREFIX: &str = "gpufence-denied-";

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

/// Moves `daemon` under the denial unless it is there, and checks the denial. `nothing` holds no unit.
/// Only one process may do this at a time.
pub fn impose(hierarchy: &Hierarchy, daemon: &Process, nothing: &Grant) -> Result<(), FenceError> {
    let (current, rules) = (hierarchy.cgroup_of(daemon.pid)?, nothing.rules());
    // Rules cannot be replaced, so other rules get another cgroup.
    let digest = BuildHasherDefault::<DefaultHasher>::default().hash_one(&rules);
    let home = outside(current.clone());
    let denied = home.child(&format!("{PREFIX}{:08x}", digest as u32));
    if current != denied {
        denied.create()?;
        super::apply_to(Subjects::AllButRoot, &denied, &rules)?;
    }
    verify::require_no_breach(nothing, &DeviceFiles::find()?.observe_as_user(&denied, nothing)?)?;
    if current != denied {
        denied.take_in(daemon)?;
    }
    for outdated in home.children().iter().filter(|other| is_denied(other) && **other != denied) {
        outdated.remove();
    }
    Ok(())
}

/// For a v2 tree into which a scheduler moves its jobs, out from under its daemons' denial. A job's own
/// fence overrides this one. Only one process may do this at a time.
pub fn impose_overridable(tree: &Cgroup, nothing: &Grant) -> Result<(), FenceError> {
    if tree.inode().is_none() {
        tree.create()?;
    }
    v2::deny_overridably(&tree.path, &program::compile(&nothing.rules(), Subjects::AllButRoot))?;
    // A cgroup that hands out controllers can hold no process itself.
    let trial = tree.child(&format!("{PREFIX}trial"));
    trial.create()?;
    let observations = DeviceFiles::find()
        .map_err(FenceError::from)
        .and_then(|files| files.observe_as_user(&trial, nothing));
    trial.remove();
    verify::require_no_breach(nothing, &observations?)
}
