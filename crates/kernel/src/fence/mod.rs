//! Has the kernel's device cgroup enforce a grant, and proves from inside that it does.

#[allow(unsafe_code)]
mod bpf;
mod cgroup;
pub mod delegation;
pub mod denial;
pub mod logins;
mod members;
#[allow(unsafe_code)]
mod probe;
mod program;
pub mod proof;
mod v1;
mod v2;

use std::io;
use std::path::PathBuf;

use model::grant::Rules;

use crate::files::ReadError;
pub use cgroup::{Cgroup, Hierarchy, Version, membership};
use program::Subjects;

/// Why a fence could not be made, entered or proved.
#[derive(Debug, thiserror::Error)]
pub enum FenceError {
    #[error("cannot {action} {}: {cause}", path.display())]
    Kernel { action: &'static str, path: PathBuf, cause: io::Error },
    #[error(transparent)]
    Unreadable(#[from] ReadError),
    #[error(
        "neither the devices controller of cgroup v1 nor cgroup v2 is mounted; a fence needs one of them"
    )]
    NoHierarchy,
    #[error("the cgroup of process {0} is outside the part of the cgroup tree that is mounted here")]
    OutsideMount(u32),
    #[error("the cgroup {} is frozen, so its fence cannot be tested", .0.display())]
    Frozen(PathBuf),
    #[error("the process that checks the fence of {} was killed, or did not answer in time", .0.display())]
    NoAnswer(PathBuf),
    #[error("process {0} has ended")]
    Ended(u32),
    #[error("{} already has a device filter that allows no other beside it; `bpftool cgroup show` lists it", .0.display())]
    Occupied(PathBuf),
    #[error("a job runs in {}, and would lose its GPUs if they were closed there; if the scheduler's daemon was started from a login, restart it with systemctl", .0.display())]
    JobInside(PathBuf),
    #[error("the fence does not hold: {0}")]
    DoesNotHold(#[from] proof::Breaches),
}

impl FenceError {
    /// Returns a function that turns a system call's error into one that names the `action` and the `path`.
    fn at(action: &'static str, path: impl Into<PathBuf>) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Kernel { action, path: path.into(), cause }
    }
}

/// Adds `rules` to whatever already restricts `cgroup` and the cgroups below it, for root too. On cgroup v2 they take
/// the place of our own overridable denial. Nothing is proved, and files that are open already stay usable.
pub fn apply(cgroup: &Cgroup, rules: &Rules) -> Result<(), FenceError> {
    apply_to(Subjects::All, cgroup, rules)
}

/// Applies `rules` to the processes of `subjects` in `cgroup`. On cgroup v1, which cannot tell one user from
/// another, they bind all processes.
fn apply_to(subjects: Subjects, cgroup: &Cgroup, rules: &Rules) -> Result<(), FenceError> {
    match cgroup.version {
        Version::V1 => v1::apply(&cgroup.path, rules),
        Version::V2 => v2::apply(&cgroup.path, &program::compile(rules, subjects)),
    }
}
