//! What the engine needs from the machine, as traits, so that its decisions can be tested without root.

mod linux;

use std::time::{Duration, SystemTime};

use kernel::fence::proof::Observation;
use kernel::fence::{Cgroup, FenceError};
use kernel::process::{Pinned, Process, ProcessId};
use model::grant::{Grant, Rules};
use model::inventory::UnitRef;
use model::inventory::layout::Layout;
use rustix::time::{ClockId, clock_gettime};

use crate::discover::GpuChange;
pub use linux::Linux;

/// The cgroups, processes and GPUs of a machine. [`Linux`] is the real one.
pub trait Kernel: Send + Sync {
    /// Returns the device cgroup that the process `pid` is in now.
    fn cgroup_of(&self, pid: u32) -> Result<Cgroup, FenceError>;
    /// Returns a number that tells `cgroup` from a later one at the same path, or `None` if it does not exist.
    fn inode(&self, cgroup: &Cgroup) -> Option<u64>;
    /// Returns the cgroups directly below `cgroup`.
    fn children(&self, cgroup: &Cgroup) -> Vec<Cgroup>;
    /// Whether root owns `cgroup`, so that no user can have chosen its name.
    fn is_owned_by_root(&self, cgroup: &Cgroup) -> bool;
    /// Whether `cgroup` or a descendant has a process. It is true if that cannot be read.
    fn is_populated(&self, cgroup: &Cgroup) -> bool;
    /// Makes `cgroup` anew, or keeps it as it is if it has processes.
    fn create(&self, cgroup: &Cgroup) -> Result<(), FenceError>;
    /// Removes `cgroup` unless it has a live process, and returns whether it is gone. Processes that have ended are
    /// waited for up to `timeout`.
    fn remove(&self, cgroup: &Cgroup, timeout: Duration) -> bool;

    /// Adds `rules` to whatever already restricts `cgroup`. They can never be taken off again.
    fn apply_fence(&self, cgroup: &Cgroup, rules: &Rules) -> Result<(), FenceError>;
    /// Tries each GPU file from inside `cgroup`, and notes whether `grant` says that it should open.
    fn probe(&self, cgroup: &Cgroup, grant: &Grant) -> Result<Vec<Observation>, FenceError>;
    /// Does ahead of time what the next probe needs, for a caller that has to wait for something else anyway.
    fn prepare_probe(&self) {}
    /// Moves `daemon` into a cgroup that opens no GPU, and returns that cgroup. `nothing` is a grant of no unit.
    fn impose_denial(
        &self,
        daemon: &Process,
        nothing: &Grant,
        timeout: Duration,
    ) -> Result<Cgroup, FenceError>;
    /// Closes all GPUs in a tree of a scheduler's own cgroups, in a way that a job's fence there overrides.
    fn deny_tree(&self, tree: &Cgroup, nothing: &Grant, timeout: Duration) -> Result<(), FenceError>;

    /// Moves one process into `cgroup`. It fails if the process has ended.
    fn move_process(&self, process: &Pinned, cgroup: &Cgroup) -> Result<(), FenceError>;
    /// Moves each of `processes` into `cgroup`, and passes over those that have ended.
    fn move_all(&self, processes: &[Process], cgroup: &Cgroup) -> Result<(), FenceError>;
    /// Moves the calling process, which must have one thread, into `cgroup`.
    fn move_self(&self, cgroup: &Cgroup) -> Result<(), FenceError>;
    /// Kills each of `processes`, without waiting.
    fn kill(&self, processes: &[Process]);
    /// Kills every process in `cgroup` and below it, and waits up to `timeout` for them to end.
    fn kill_all_in(&self, cgroup: &Cgroup, timeout: Duration);

    /// Returns the process that has the id `pid` now, even if it has begun to exit.
    fn process(&self, pid: u32) -> Option<Process>;
    /// Returns the identity by which `process` can be stored and found again.
    fn identify(&self, process: &Process) -> ProcessId;
    /// Returns the process with this identity, unless it has ended or has begun to.
    fn find(&self, id: ProcessId) -> Option<Process>;
    /// Returns `leaders`, the members of the sessions that they lead, and all descendants of those.
    fn families(&self, leaders: &[Process]) -> Vec<Process>;
    /// Returns the children of `process`, their children, and so on.
    fn descendants(&self, process: &Process) -> Vec<Process>;
    /// Returns the processes in this very cgroup that are not root's.
    fn user_processes_in(&self, cgroup: &Cgroup) -> Vec<Process>;
    /// Whether two processes belong to the same user and the same systemd unit.
    fn have_same_owner(&self, first: &Process, second: &Process) -> bool;

    /// Checks that `units` are still on the bus, and are still what they were when `layout` was noted.
    fn recheck(&self, layout: &Layout, units: &[UnitRef], timeout: Duration) -> Result<(), GpuChange>;
}

/// The time. [`SystemClock`] is the real one.
pub trait Clock: Send + Sync {
    /// Returns the time since the machine booted, which never jumps. Deadlines are measured by it.
    fn since_boot(&self) -> Duration;
    /// Returns the seconds since 1970, for times that must outlast a reboot.
    fn unix_seconds(&self) -> u64;
    /// Waits for `duration`.
    fn sleep(&self, duration: Duration);
}

/// The machine's own clocks.
pub struct SystemClock;

impl Clock for SystemClock {
    fn since_boot(&self) -> Duration {
        clock_gettime(ClockId::Monotonic).try_into().unwrap_or_default()
    }

    fn unix_seconds(&self) -> u64 {
        SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
    }

    fn sleep(&self, duration: Duration) {
        std::thread::sleep(duration);
    }
}
