//! Closes the GPUs in the systemd units where users' processes run outside any job, such as `user.slice` and sshd's.
//!
//! On cgroup v2 such a unit gets the overridable denial, which exempts root and which a job's own fence overrides.
//!
//! On cgroup v1 the denial is written to the unit's own device cgroup, and binds root too. systemd resets that cgroup
//! when it reloads, but the kernel refuses the reset while the cgroup has a child. So it gets an empty one, the mark.

use std::fs;
use std::path::Path;
use std::time::Duration;

use model::grant::Grant;

use super::program::{self, Subjects};
use super::{Cgroup, FenceError, Hierarchy, Version, denial, v1, v2};
use crate::process::Process;

/// The name of the empty child that a closed unit's cgroup has on cgroup v1.
const MARK: &str = "gpufence-logins-closed";
/// The start of the name of each cgroup that gpufence makes.
const OUR_CGROUPS: &str = "gpufence-";
/// The slice in which systemd keeps logins and users' own services.
const USER_SLICE: &str = "user.slice";

/// Returns the device cgroups of `user.slice` and of each running service that is named in `services`, without its
/// ending. A name also stands for the instances of a template, such as `sshd@1.service`. On cgroup v1 a unit's device
/// cgroup need not exist yet.
pub fn units(hierarchy: &Hierarchy, services: &[&str]) -> Vec<Cgroup> {
    let top = systemd_tree_top(hierarchy);
    let (mut slices, mut found) = (vec![top.clone()], Vec::new());
    while let Some(slice) = slices.pop() {
        for unit in slice.children() {
            let name = unit.name().into_owned();
            let service = name.strip_suffix(".service").and_then(|stem| stem.split('@').next());
            if (name == USER_SLICE && slice == top)
                || service.is_some_and(|service| services.contains(&service))
            {
                let below_top = unit.path.strip_prefix(&top.path).unwrap_or(&unit.path);
                found.push(hierarchy.top().child(&below_top.to_string_lossy()));
            } else if name.ends_with(".slice") {
                slices.push(unit);
            }
        }
    }
    found.sort_by(|first, second| first.path.cmp(&second.path));
    found
}

/// Returns the top of the tree in which systemd keeps track of its units. On cgroup v1 that is a hierarchy of its own.
fn systemd_tree_top(hierarchy: &Hierarchy) -> Cgroup {
    let top = hierarchy.top();
    let own = top.parent().map(|mounts| mounts.child("systemd"));
    own.filter(|own| top.version == Version::V1 && own.inode().is_some()).unwrap_or(top)
}

/// Closes to the processes of `unit` all that `nothing`, a grant of no unit, closes. Nothing is proved, and files that
/// are open already stay usable. It fails if the denial's lock stays busy for `timeout`, and on cgroup v1 while a
/// job's fence lies inside the unit.
pub fn close(
    hierarchy: &Hierarchy,
    unit: &Cgroup,
    nothing: &Grant,
    timeout: Duration,
) -> Result<(), FenceError> {
    let _lock = denial::lock(timeout)?;
    if unit.version == Version::V2 {
        return v2::deny_overridably(&unit.path, &program::compile(&nothing.rules(), Subjects::AllButRoot));
    }
    let mark = unit.child(MARK);
    let was_closed = mark.inode().is_some();
    // The kernel would pass the denial down to that fence. Once the unit is closed, new fences are made outside it.
    if let Some(job) = (!was_closed).then(|| unit.with_processes().find(is_in_a_fence)).flatten() {
        return Err(FenceError::JobInside(job.path));
    }
    crate::files::make_folder(&unit.path).map_err(FenceError::at("create the cgroup", &unit.path))?;
    v1::apply(&unit.path, &nothing.rules())?;
    // systemd leaves a unit's processes further up until the unit needs a device cgroup. Once it is closed, a process
    // of root's that is up there has left on purpose.
    let tracked = systemd_tree_top(hierarchy).child(&hierarchy.relative(unit).to_string_lossy());
    let is_further_up = |process: &Process| {
        hierarchy.cgroup_of(process.pid).is_ok_and(|own| own != *unit && own.contains(unit))
            && !(was_closed && process.runs_as_root())
    };
    let members = tracked.with_processes().flat_map(|cgroup| cgroup.member_ids()).filter_map(Process::of);
    unit.move_in_all(&Vec::from_iter(members.filter(is_further_up)))?;
    crate::files::make_folder(&mark.path).map_err(FenceError::at("create the cgroup", &mark.path))
}

/// Undoes [`close`]. It does nothing to a unit that is not closed, and leaves systemd's own device policies
/// and our fences and denials inside it alone.
pub fn open(unit: &Cgroup, nothing: &Grant, timeout: Duration) -> Result<(), FenceError> {
    if unit.version == Version::V2 {
        return denial::lift_overridable(unit, timeout);
    }
    let _lock = denial::lock(timeout)?;
    let mark = unit.child(MARK);
    if mark.inode().is_none() {
        return Ok(());
    }
    // A cgroup cannot open what its parent closes, and inherits no change that opens something.
    let mut unopened = vec![unit.clone()];
    while let Some(cgroup) = unopened.pop() {
        if allows_by_default(&cgroup.path) {
            v1::withdraw(&cgroup.path, &nothing.rules())?;
            unopened
                .extend(cgroup.children().into_iter().filter(|child| !child.name().starts_with(OUR_CGROUPS)));
        }
    }
    mark.remove();
    Ok(())
}

/// Whether `cgroup` is, or lies in, a cgroup that gpufence has made for a job.
fn is_in_a_fence(cgroup: &Cgroup) -> bool {
    let names_a_job = |name: &str| name.starts_with(OUR_CGROUPS) && !name.starts_with(denial::PREFIX);
    cgroup.path.iter().filter_map(|name| name.to_str()).any(names_a_job)
}

/// Whether a v1 cgroup opens each device that it does not name. In any other, allowing a GPU would add a right.
fn allows_by_default(cgroup: &Path) -> bool {
    fs::read(cgroup.join("devices.list")).is_ok_and(|list| list.starts_with(b"a *:* rwm"))
}

/// Fails with `DoesNotHold` if an ordinary user's process in `unit` could open a file that `nothing` closes.
pub fn require_closed(unit: &Cgroup, nothing: &Grant, timeout: Duration) -> Result<(), FenceError> {
    if unit.version == Version::V2 {
        let _lock = denial::lock(timeout)?;
        return denial::require_closed_below(unit, nothing);
    }
    // The processes of a unit without a device cgroup are in the nearest one above it.
    let nearest =
        std::iter::successors(Some(unit.clone()), Cgroup::parent).find(|cgroup| cgroup.inode().is_some());
    denial::require_closed(nearest.as_ref().unwrap_or(unit), nothing)
}

/// Returns the closed unit that `cgroup` is or lies in. It is always `None` on cgroup v2, where nothing has to leave one.
pub(super) fn closed_unit_around(cgroup: &Cgroup) -> Option<Cgroup> {
    let upwards =
        std::iter::successors(Some(cgroup.clone()).filter(|own| own.version == Version::V1), Cgroup::parent);
    let is_a_unit = |above: &Cgroup| above.name() == USER_SLICE || above.name().ends_with(".service");
    upwards.filter(is_a_unit).find(|unit| unit.child(MARK).inode().is_some())
}
