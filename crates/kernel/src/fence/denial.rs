//! The denial: a cgroup that opens no GPU, for a scheduler that can start a process without asking gpufence.
//!
//! The scheduler's daemon lives in the denial, and so does all that it starts. A job's cgroup is made beside the
//! denial and not below it, since a child cgroup cannot open what its parent closes.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::PathBuf;
use std::time::Duration;

use model::grant::Grant;

use super::program::{self, Subjects};
use super::proof::{self, DeviceFiles, Prober};
use super::{Cgroup, FenceError, Hierarchy, Version, logins, membership, v2};
use crate::lock::FileLock;
use crate::process::Process;

/// The start of the name of each denial cgroup.
pub const PREFIX: &str = "gpufence-denied-";
const LOCK: &str = "/run/gpufence/denial.lock";

/// Whether `cgroup` is a denial, going by its name.
pub fn is_denied(cgroup: &Cgroup) -> bool {
    cgroup.name().starts_with(PREFIX)
}

/// Returns the nearest cgroup in which root can open the GPUs that gpufence closes to users in `cgroup`: the one above a
/// denial, or on cgroup v1 the one above a unit that is [closed to logins](logins). Any other is returned as it is. No
/// process is moved.
pub fn outside(cgroup: Cgroup) -> Cgroup {
    let closed = logins::closed_unit_around(&cgroup).or_else(|| is_denied(&cgroup).then(|| cgroup.clone()));
    closed.and_then(|closed| closed.parent()).unwrap_or(cgroup)
}

/// Moves the calling thread, which must be root's, to the cgroup [outside] its own, so that it sees all GPUs.
///
/// It does nothing and returns `Ok` outside a denial, on cgroup v2, where the denial exempts root, and if the hierarchy
/// or this process's cgroup cannot be found. Only the move itself can fail.
pub fn step_outside() -> Result<(), FenceError> {
    // Without a hierarchy there is no denial to leave.
    let Ok(own) = Hierarchy::find().and_then(|hierarchy| hierarchy.own_cgroup()) else {
        return Ok(());
    };
    let open = outside(own.clone());
    if own.version == Version::V1 && open != own { open.enter() } else { Ok(()) }
}

/// Does what [`step_outside`] does, but only for root in a unit that is closed to logins. A scheduler's denial is not left.
pub fn step_outside_of_login() -> Result<(), FenceError> {
    // This look at one small file spares nearly all callers the search for the hierarchy.
    let is_in_a_unit =
        |path: PathBuf| path.starts_with("/user.slice") || path.to_string_lossy().contains(".service");
    let may_be_closed =
        crate::users::is_root() && membership(std::process::id(), "devices").is_some_and(is_in_a_unit);
    let own = may_be_closed.then(|| Hierarchy::find().ok()?.own_cgroup().ok()).flatten();
    if own.is_some_and(|own| logins::closed_unit_around(&own).is_some()) { step_outside() } else { Ok(()) }
}

/// Makes and proves a denial below the cgroup of `daemon`, moves `daemon` but not its children into it, and returns it.
/// If the daemon is in a denial with these rules already, that is proved again, and reapplied with a warning if it does
/// not hold. A denial with other rules gets a new one beside it, and those that are empty are removed.
///
/// `nothing` is a grant of no unit. This takes the denial's lock, and fails if that stays busy for `timeout`.
pub fn impose(
    hierarchy: &Hierarchy,
    daemon: &Process,
    nothing: &Grant,
    timeout: Duration,
) -> Result<Cgroup, FenceError> {
    let pinned = daemon.pin().ok_or(FenceError::Ended(daemon.pid))?;
    let _lock = lock(timeout)?;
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
                    "the cgroup of daemon {} should open no GPU, but {breaches}; the GPUs are being closed again",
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
        denied.move_in(&pinned)?;
    }
    for outdated in home.children().iter().filter(|other| is_denied(other) && **other != denied) {
        outdated.remove();
    }
    Ok(denied)
}

/// Probes `cgroup` as an ordinary user, and fails if any GPU file opens there or the probe cannot be made. `nothing` is
/// a grant of no unit.
pub(super) fn require_closed(cgroup: &Cgroup, nothing: &Grant) -> Result<(), FenceError> {
    Ok(proof::require_no_breach(
        nothing,
        &DeviceFiles::find()?.observe_inside(cgroup, Prober::User, nothing)?,
    )?)
}

/// Takes the lock that keeps two processes from changing a denial at once, and fails only if it stays busy for
/// `timeout`. Returns `None` after any other error, as when its file cannot be made: no other process gets the lock
/// then either, and the GPUs must be closed all the same.
pub(super) fn lock(timeout: Duration) -> Result<Option<FileLock>, FenceError> {
    match FileLock::exclusive(LOCK.as_ref(), timeout) {
        Err(error) if error.is_timeout() => Err(FenceError::at("lock", LOCK)(error.cause)),
        lock => Ok(lock.ok()),
    }
}

/// Closes all GPUs to all but root in a cgroup v2 `tree`, which is made if it is missing, and proves that. A job's own
/// fence further down overrides this filter. It is for a scheduler that moves its jobs out of its daemon's denial.
///
/// It fails if the denial's lock stays busy for `timeout`, or if the filter would disable somebody else's.
pub fn impose_overridable(tree: &Cgroup, nothing: &Grant, timeout: Duration) -> Result<(), FenceError> {
    let _lock = lock(timeout)?;
    if tree.inode().is_none() {
        tree.create()?;
    }
    v2::deny_overridably(&tree.path, &program::compile(&nothing.rules(), Subjects::AllButRoot))?;
    require_closed_below(tree, nothing)
}

/// Does what [`require_closed`] does in a new child of `tree`, since a v2 cgroup that hands out controllers can hold no
/// process itself. The caller must hold the denial's lock.
pub(super) fn require_closed_below(tree: &Cgroup, nothing: &Grant) -> Result<(), FenceError> {
    let trial = tree.child(&format!("{PREFIX}trial"));
    trial.create()?;
    let outcome = require_closed(&trial, nothing);
    trial.remove();
    outcome
}

/// Undoes [`impose_overridable`], so that `tree` opens the GPUs again. The tree itself stays, and so do the fences of
/// the jobs in it. It does nothing if the tree does not exist, and fails if the denial's lock stays busy for `timeout`.
pub fn lift_overridable(tree: &Cgroup, timeout: Duration) -> Result<(), FenceError> {
    let _lock = lock(timeout)?;
    if tree.inode().is_none() { Ok(()) } else { v2::remove_denial(&tree.path) }
}
