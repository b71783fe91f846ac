//! The processes in a cgroup: moving them in, and ending them.

use std::collections::{BTreeSet, VecDeque};
use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use super::{Cgroup, FenceError, Hierarchy, Version};
use crate::os::budget;
use crate::os::process::{Pinned, Process};

/// Slurm 22.05 lets a job make any number of them.
const MAX_CGROUPS_IN_A_JOB: usize = 4096;
const MAX_PINNED: usize = 256;

impl Hierarchy {
    /// The kernel makes a move between cgroups wait about 10 ms for an RCU grace period, unless another
    /// came just before. So until the result is dropped, a thread keeps moving us to where we are.
    pub fn expect_a_move(&self) -> impl Sized + use<> {
        let (done, is_done) = mpsc::channel::<()>();
        if let Ok(own) = self.own_cgroup() {
            let _ = std::thread::Builder::new().spawn(move || {
                // Enough for a scheduler that is well; every fork on the machine is a little slower meanwhile.
                for _ in 0..50 {
                    let moved = own.take_in_id(std::process::id());
                    if moved.is_err()
                        || is_done.recv_timeout(Duration::from_millis(2)) != Err(RecvTimeoutError::Timeout)
                    {
                        break;
                    }
                }
            });
        }
        done
    }
}

impl Cgroup {
    /// Moves the calling process, which must have one thread, into this cgroup.
    pub fn enter(&self) -> Result<(), FenceError> {
        self.entrance()?.write_all(b"0").map_err(FenceError::at("enter the cgroup", &self.path))
    }

    /// The file to which a process with one thread writes `0` in order to enter.
    pub(super) fn entrance(&self) -> Result<File, FenceError> {
        // Moving a thread rather than a process spares a lock that all of the machine's forks share.
        let path = self.path.join(if self.version == Version::V1 { "tasks" } else { "cgroup.procs" });
        File::options().write(true).open(&path).map_err(FenceError::at("open", &path))
    }

    /// Moves another process, with all its threads, into this cgroup.
    pub fn take_in(&self, pinned: &Pinned) -> Result<(), FenceError> {
        let pid = pinned.process.pid;
        // A stranger who has been given its id meanwhile must not get what this cgroup opens.
        if !pinned.exists() {
            return Err(FenceError::Ended(pid));
        }
        let moved = self.take_in_id(pid);
        if pinned.exists() {
            return moved;
        }
        // The kernel moves a process only by its id, so a stranger may have been moved after all. Its parent's
        // cgroup is where it was born a moment ago.
        if let Some(stranger) = Process::of(pid).filter(|_| self.member_ids().contains(&pid)) {
            Hierarchy::find()?.cgroup_of(stranger.parent)?.take_in_id(pid)?;
        }
        Err(FenceError::Ended(pid))
    }

    /// Moves each of `processes` into this cgroup, and passes over those that have ended.
    pub fn take_in_all<'a>(
        &self,
        processes: impl IntoIterator<Item = &'a Process>,
    ) -> Result<(), FenceError> {
        processes.into_iter().filter_map(Process::pin).try_for_each(|pinned| match self.take_in(&pinned) {
            Err(FenceError::Ended(_)) => Ok(()),
            moved => moved,
        })
    }

    /// The ids of the processes in this very cgroup.
    pub fn member_ids(&self) -> Vec<u32> {
        let members = fs::read_to_string(self.path.join("cgroup.procs")).unwrap_or_default();
        members.lines().filter_map(|pid| pid.parse().ok()).collect()
    }

    fn take_in_id(&self, pid: u32) -> Result<(), FenceError> {
        fs::write(self.path.join("cgroup.procs"), pid.to_string())
            .map_err(FenceError::at("move a process into", &self.path))
    }

    /// It and those below it that have processes of their own, the nearest first.
    pub fn inhabited(&self) -> impl Iterator<Item = Self> + use<> {
        let mut unseen = VecDeque::from([self.clone()]);
        let all =
            std::iter::from_fn(move || unseen.pop_front().inspect(|cgroup| unseen.extend(cgroup.children())));
        all.take(MAX_CGROUPS_IN_A_JOB).filter(|cgroup| {
            fs::read(cgroup.path.join("cgroup.procs")).is_ok_and(|members| !members.is_empty())
        })
    }

    /// Whatever enters a frozen cgroup stops.
    pub(super) fn is_frozen(&self) -> bool {
        let is_set =
            |folder: &Path| fs::read(folder.join("cgroup.freeze")).is_ok_and(|value| value.starts_with(b"1"));
        self.version == Version::V2 && self.path.ancestors().any(is_set)
    }

    /// Whether a process is in it or below it. In doubt, one is.
    pub fn is_populated(&self) -> bool {
        let file = if self.version == Version::V1 { "tasks" } else { "cgroup.events" };
        match (fs::read_to_string(self.path.join(file)), self.version) {
            (Ok(tasks), Version::V1) => !tasks.is_empty() || self.children().iter().any(Self::is_populated),
            (Ok(events), Version::V2) => !events.contains("populated 0"),
            (Err(error), _) => error.kind() != ErrorKind::NotFound,
        }
    }

    /// Whether it is gone. A process that has just been reaped keeps it busy a moment longer.
    pub fn remove_once_ended(&self) -> bool {
        let is_over = |pid: &str| {
            pid.parse().is_ok_and(|pid| pid != 0 && Process::of(pid).is_none_or(|member| member.is_ending))
        };
        let are_all_over = |cgroup: &Self| {
            fs::read_to_string(cgroup.path.join("cgroup.procs"))
                .is_ok_and(|members| members.lines().all(is_over))
        };
        let deadline = Instant::now() + budget::cap(Duration::from_millis(200));
        while !self.remove() {
            if Instant::now() > deadline || !self.inhabited().all(|cgroup| are_all_over(&cgroup)) {
                return false;
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        true
    }

    /// Kills every process in it or below it, and says whether they were gone in time.
    pub fn kill_all(&self, timeout: Duration) -> bool {
        let deadline = Instant::now() + budget::cap(timeout);
        while self.is_populated() {
            self.kill_once();
            if Instant::now() > deadline {
                return false;
            }
            std::thread::sleep(Duration::from_millis(2));
        }
        true
    }

    fn kill_once(&self) {
        // Cgroup v2 has this file from Linux 5.14 on. No fork can outrun it.
        let switch = File::options().write(true).open(self.path.join("cgroup.kill"));
        if switch.and_then(|mut switch| switch.write_all(b"1")).is_ok() {
            return;
        }
        // An id is believed only if it is still listed once its process is pinned. Each pin takes a descriptor.
        for some_ids in self.member_ids().chunks(MAX_PINNED) {
            let pinned: Vec<_> = some_ids.iter().filter_map(|&pid| Process::of(pid)?.pin()).collect();
            let still_listed = BTreeSet::from_iter(self.member_ids());
            pinned.iter().filter(|member| still_listed.contains(&member.process.pid)).for_each(Pinned::kill);
        }
        self.children().iter().for_each(Self::kill_once);
    }
}
