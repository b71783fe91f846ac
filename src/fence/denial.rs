//! Denial by default, for schedulers that can start a process without asking us.
//!
//! The scheduler's daemon lives in a cgroup that opens no GPU, and so does all that it starts. A
//! job's cgroup is a sibling of that one, since a child could not lift the denial.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use super::program::Subjects;
use super::verify::{self, DeviceFiles};
use super::{Cgroup, FenceError, Hierarchy, Version};
use crate::grant::Grant;

const PREFIX: &str = "gpufence-denied-";

/// Where a process would be without the denial.
pub fn outside(cgroup: Cgroup) -> Cgroup {
    match cgroup.path.parent() {
        Some(parent) if cgroup.name().starts_with(PREFIX) => Cgroup { path: parent.to_owned(), ..cgroup },
        _ => cgroup,
    }
}

/// Lets the calling thread, which is root's, see all GPUs again. Only cgroup v1 denies root.
pub fn step_outside() -> Result<(), FenceError> {
    // Without a hierarchy there is no denial to leave.
    let Ok(own) = Hierarchy::find().and_then(|hierarchy| hierarchy.cgroup_of(std::process::id())) else {
        return Ok(());
    };
    if own.version == Version::V1 && own.name().starts_with(PREFIX) { outside(own).enter() } else { Ok(()) }
}

/// Moves `daemon` under the denial unless it is there, and checks the denial. `nothing` holds no unit.
/// Only one process may do this at a time.
pub fn impose(hierarchy: &Hierarchy, daemon: u32, nothing: &Grant) -> Result<(), FenceError> {
    let (current, rules) = (hierarchy.cgroup_of(daemon)?, nothing.rules());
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
    for outdated in
        home.children().iter().filter(|other| other.name().starts_with(PREFIX) && **other != denied)
    {
        outdated.remove();
    }
    Ok(())
}
