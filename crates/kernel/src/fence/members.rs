//! The processes in a cgroup: moving them in, and ending them.

use std::collections::{BTreeSet, VecDeque};
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use super::{Cgroup, FenceError, Hierarchy, Version};
use crate::files;
use crate::process::{Pinned, Process};

/// How many of a job's cgroups are searched. Some schedulers let a job make any number of them.
const MAX_CGROUPS_IN_A_JOB: usize = 4096;
/// How many processes are pinned at a time. Each pin takes a file descriptor.
const MAX_PINNED: usize = 256;
/// The limit on the size of a cgroup's list of members. All the ids that Linux can give out take half of it.
const MAX_LIST_BYTES: u64 = 64 << 20;

impl Hierarchy {
    /// Makes a move between cgroups quick for as long as the returned value is kept, and for about 100 ms at most.
    ///
    /// The kernel makes a move wait about 10 ms for an RCU grace period, unless another came just before. So this
    /// starts a thread that keeps moving this process to where it is now. Any failure is ignored.
    pub fn speed_up_next_move(&self) -> impl Sized + use<> {
        let (done, is_done) = mpsc::channel::<()>();
        if let Ok(own) = self.own_cgroup() {
            let _ = std::thread::Builder::new().spawn(move || {
                // This is long enough for a scheduler to answer. Each fork on the machine is a little slower meanwhile.
                for _ in 0..50 {
                    let moved = own.move_in_by_id(std::process::id());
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
        self.entry_file()?.write_all(b"0").map_err(FenceError::at("enter the cgroup", &self.path))
    }

    /// Opens the file to which a process with one thread writes `0` in order to enter this cgroup.
    pub(super) fn entry_file(&self) -> Result<File, FenceError> {
        // Moving a thread rather than a process spares a lock that all of the machine's forks share.
        let path = self.path.join(if self.version == Version::V1 { "tasks" } else { "cgroup.procs" });
        File::options().write(true).open(&path).map_err(FenceError::at("open", &path))
    }

    /// Moves another process, with all its threads but not its children, into this cgroup. It fails with `Ended` if the
    /// process is gone before or just after the move. If a stranger with its id was moved instead, that one is sent on
    /// to its parent's cgroup.
    pub fn move_in(&self, pinned: &Pinned) -> Result<(), FenceError> {
        let pid = pinned.process.pid;
        // A stranger who has been given its id meanwhile must not get what this cgroup opens.
        if !pinned.exists() {
            return Err(FenceError::Ended(pid));
        }
        let moved = self.move_in_by_id(pid);
        if pinned.exists() {
            return moved;
        }
        // The kernel moves a process only by its id, so a stranger may have been moved after all. Its parent's
        // cgroup is where it was born a moment ago.
        if let Some(stranger) = Process::of(pid).filter(|_| self.member_ids().contains(&pid)) {
            Hierarchy::find()?.cgroup_of(stranger.parent)?.move_in_by_id(pid)?;
        }
        Err(FenceError::Ended(pid))
    }

    /// Moves each of `processes` into this cgroup, and passes over those that have ended. It stops at any other
    /// failure, and those that were moved by then stay moved.
    pub fn move_in_all<'a>(
        &self,
        processes: impl IntoIterator<Item = &'a Process>,
    ) -> Result<(), FenceError> {
        processes.into_iter().filter_map(Process::pin).try_for_each(|pinned| match self.move_in(&pinned) {
            Err(FenceError::Ended(_)) => Ok(()),
            moved => moved,
        })
    }

    /// Returns the ids of the processes in this very cgroup, and not of those below it. The list is empty if it cannot
    /// be read.
    pub fn member_ids(&self) -> Vec<u32> {
        let members = self.read("cgroup.procs").unwrap_or_default();
        members.lines().filter_map(|pid| pid.parse().ok()).collect()
    }

    /// Returns the text of one of this cgroup's files. It takes fewer system calls than `fs::read_to_string`, which
    /// counts since `list` and `usage` read these files for each job.
    fn read(&self, file: &str) -> io::Result<String> {
        files::read_limited(&self.path.join(file), MAX_LIST_BYTES)
    }

    /// Moves whichever process has the id `pid` into this cgroup.
    fn move_in_by_id(&self, pid: u32) -> Result<(), FenceError> {
        fs::write(self.path.join("cgroup.procs"), pid.to_string())
            .map_err(FenceError::at("move a process into", &self.path))
    }

    /// Returns those of this cgroup and its descendants that have processes of their own, the nearest first. One that
    /// cannot be read is left out, and only the first `MAX_CGROUPS_IN_A_JOB` cgroups are looked at.
    pub fn with_processes(&self) -> impl Iterator<Item = Self> + use<> {
        let mut unseen = VecDeque::from([self.clone()]);
        let all =
            std::iter::from_fn(move || unseen.pop_front().inspect(|cgroup| unseen.extend(cgroup.children())));
        all.take(MAX_CGROUPS_IN_A_JOB)
            .filter(|cgroup| cgroup.read("cgroup.procs").is_ok_and(|members| !members.is_empty()))
    }

    /// Whether this cgroup or one above it is frozen, so that any process that entered it would stop. It is always
    /// false on cgroup v1, whose freezer is not looked at.
    pub(super) fn is_frozen(&self) -> bool {
        let is_set =
            |folder: &Path| fs::read(folder.join("cgroup.freeze")).is_ok_and(|value| value.starts_with(b"1"));
        self.version == Version::V2 && self.path.ancestors().any(is_set)
    }

    /// Whether this cgroup or a descendant has a process. It is false if the cgroup does not exist, but true after any
    /// other failure to read it, so that a unit is never freed by mistake.
    pub fn is_populated(&self) -> bool {
        let file = if self.version == Version::V1 { "tasks" } else { "cgroup.events" };
        match (self.read(file), self.version) {
            (Ok(tasks), Version::V1) => !tasks.is_empty() || self.children().iter().any(Self::is_populated),
            (Ok(events), Version::V2) => !events.contains("populated 0"),
            (Err(error), _) => error.kind() != ErrorKind::NotFound,
        }
    }

    /// Removes the cgroup and those below it, and returns whether it is gone. It kills nothing, and returns false at
    /// once if a live process is inside. One that is exiting keeps it busy a moment longer, which is waited for up to
    /// `timeout`.
    pub fn remove_once_ended(&self, timeout: Duration) -> bool {
        let is_over = |pid: &str| {
            pid.parse().is_ok_and(|pid| pid != 0 && Process::of(pid).is_none_or(|member| member.is_ending))
        };
        let are_all_over =
            |cgroup: &Self| cgroup.read("cgroup.procs").is_ok_and(|members| members.lines().all(is_over));
        let deadline = Instant::now() + timeout;
        while !self.remove() {
            if Instant::now() > deadline || !self.with_processes().all(|cgroup| are_all_over(&cgroup)) {
                return false;
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        true
    }

    /// Kills every process in this cgroup and below it, and returns whether they were gone within `timeout`. The cgroup
    /// is not removed. Even with a `timeout` of zero they are sent SIGKILL once.
    pub fn kill_all(&self, timeout: Duration) -> bool {
        let deadline = Instant::now() + timeout;
        while self.is_populated() {
            self.kill_once();
            if Instant::now() > deadline {
                return false;
            }
            std::thread::sleep(Duration::from_millis(2));
        }
        true
    }

    /// Sends SIGKILL to each process that is in this cgroup or below it now, without waiting. Failures are ignored.
    fn kill_once(&self) {
        // Cgroup v2 has this file from Linux 5.14 on. No fork can outrun it.
        let switch = File::options().write(true).open(self.path.join("cgroup.kill"));
        if switch.and_then(|mut switch| switch.write_all(b"1")).is_ok() {
            return;
        }
        // An id is believed only if it is still listed once its process is pinned.
        for some_ids in self.member_ids().chunks(MAX_PINNED) {
            let pinned: Vec<_> = some_ids.iter().filter_map(|&pid| Process::of(pid)?.pin()).collect();
            let still_listed = BTreeSet::from_iter(self.member_ids());
            pinned.iter().filter(|member| still_listed.contains(&member.process.pid)).for_each(Pinned::kill);
        }
        self.children().iter().for_each(Self::kill_once);
    }
}
