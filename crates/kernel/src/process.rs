//! Reads what `/proc` says about processes, and tells a process from a later one that gets its id.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use rustix::process::{Pid, PidfdFlags, Signal, kill_process, pidfd_open, pidfd_send_signal};
use serde::{Deserialize, Serialize};

use crate::files;

/// Identifies one process in a form that can be stored. It does not match a later process that gets the same id.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProcessId {
    pub pid: u32,
    /// When it started, in clock ticks since boot. A tick is 10 ms, in which an id can be reused.
    pub started: u64,
    /// The inode of its pidfd. From Linux 6.9 on, no other process ever gets the same.
    pub serial: Option<u64>,
}

impl ProcessId {
    /// Returns the process, or `None` if it has ended, has begun to, or cannot be read.
    pub fn find(self) -> Option<Process> {
        Process::of(self.pid).filter(|process| !process.is_ending && process.id() == self)
    }
}

/// A handle on a process that cannot be mistaken for a later one with its id. It uses a pidfd where the kernel
/// has those (Linux 5.3), and the start time elsewhere.
#[derive(Debug)]
pub struct Pinned {
    pub process: Process,
    pub pidfd: Option<OwnedFd>,
}

impl Pinned {
    /// Whether the id still belongs to this process, as it does until the process is reaped. It is false if that cannot
    /// be read.
    pub fn exists(&self) -> bool {
        let Some(pidfd) = &self.pidfd else { return self.process.exists() };
        // The kernel shows the id -1 once the process has been reaped.
        let info = fs::read_to_string(format!("/proc/self/fdinfo/{}", pidfd.as_raw_fd()));
        info.is_ok_and(|info| !info.contains("\nPid:\t-1")) && self.process.exists()
    }

    /// Sends SIGKILL to the process, without waiting, and ignores any failure. Without a pidfd it goes by the id alone.
    pub fn kill(&self) {
        let _ = match (&self.pidfd, Pid::from_raw(self.process.pid as i32)) {
            (Some(pidfd), _) => pidfd_send_signal(pidfd, Signal::KILL),
            (None, Some(pid)) => kill_process(pid, Signal::KILL),
            (None, None) => Ok(()),
        };
    }
}

/// Returns how long ago a process started, in whole seconds, given its start time in clock ticks since boot.
pub fn age(started: u64) -> Duration {
    let since_boot = rustix::time::clock_gettime(rustix::time::ClockId::Boottime).tv_sec.unsigned_abs();
    Duration::from_secs(since_boot.saturating_sub(started / rustix::param::clock_ticks_per_second()))
}

/// Whether the process with this id is known to have ended, or to have begun to. It is false if that cannot be read.
pub fn has_ended(pid: u32) -> bool {
    Process::of(pid).map_or_else(|| is_absent(pid), |process| process.is_ending)
}

/// Whether the process that got this id at the time `started` is known to be gone, so that the id is free or is
/// another's. It is false if that cannot be read.
pub fn is_gone(pid: u32, started: u64) -> bool {
    Process::of(pid).map_or_else(|| is_absent(pid), |process| process.started != started)
}

/// Whether `/proc` positively says that no process has this id. Unlike a read, this needs no file descriptor.
fn is_absent(pid: u32) -> bool {
    matches!(fs::exists(format!("/proc/{pid}")), Ok(false))
}

/// Reads the real, effective, saved and file system user ids of the process with this id. Returns `None` if there is no
/// such process, or if they cannot be read.
pub fn user_ids_of(pid: u32) -> Option<[u32; 4]> {
    // The process's name cannot imitate a line of this file, since the kernel escapes its line ends.
    let status = read_own_file(pid, "status")?;
    let line = status.split(|&byte| byte == b'\n').find_map(|line| line.strip_prefix(b"Uid:"))?;
    let ids = std::str::from_utf8(line).ok()?.split_whitespace();
    ids.map(|id| id.parse().ok()).collect::<Option<Vec<_>>>()?.try_into().ok()
}

/// Reads a small file in a process's folder of `/proc`. `fs::read` would take up to eight system calls for that, since
/// these files report a size of zero.
fn read_own_file(pid: u32, name: &str) -> Option<Vec<u8>> {
    files::read_bytes(format!("/proc/{pid}/{name}").as_ref(), files::MAX_FILE_BYTES).ok()
}

/// A process as it was at the moment when it was read.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Process {
    pub pid: u32,
    pub parent: u32,
    pub session: u32,
    /// When it started, in clock ticks since boot.
    pub started: u64,
    /// Whether it has begun to exit, and so will run no more of its own code.
    pub is_ending: bool,
}

impl Process {
    /// Reads the process with this id. Returns `None` if there is none, or if it cannot be read.
    pub fn of(pid: u32) -> Option<Self> {
        let stat = read_own_file(pid, "stat")?;
        // The fields follow the process's name, which is in brackets and may hold any bytes.
        let fields = stat.rsplit(|&byte| byte == b')').next()?;
        let fields: Vec<_> = std::str::from_utf8(fields).ok()?.split_whitespace().collect();
        let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
        let is_ending = field(9)? & libc::PF_EXITING as u64 != 0;
        Some(Self {
            pid,
            parent: field(4)? as u32,
            session: field(6)? as u32,
            started: field(22)?,
            is_ending,
        })
    }

    /// Whether this process still exists, if only as a zombie. It is false if another process has its id by now, or if
    /// it cannot be read.
    pub fn exists(&self) -> bool {
        Self::of(self.pid).is_some_and(|now| now.started == self.started)
    }

    /// Returns the identity by which this process can be found again later.
    pub fn id(&self) -> ProcessId {
        let serial = self.pidfd().and_then(|pidfd| rustix::fs::fstat(pidfd).ok()).map(|stat| stat.st_ino);
        ProcessId { pid: self.pid, started: self.started, serial }
    }

    /// Returns a handle that stays with this very process, or `None` if it no longer [exists](Self::exists).
    pub fn pin(&self) -> Option<Pinned> {
        let pinned = Pinned { process: self.clone(), pidfd: self.pidfd() };
        self.exists().then_some(pinned)
    }

    /// Opens a pidfd for whichever process has this id now. Returns `None` after any failure, as when there is no such
    /// process or the kernel has no pidfds.
    fn pidfd(&self) -> Option<OwnedFd> {
        pidfd_open(Pid::from_raw(self.pid.try_into().ok()?)?, PidfdFlags::empty()).ok()
    }

    /// Returns the processes that have the ids of `leaders` now, the members of the sessions that they lead, and all
    /// descendants of those. A process that has begun to exit is left out, and its children are not found through it.
    pub fn families(leaders: &[Self]) -> Vec<Self> {
        let ids: BTreeSet<_> = leaders.iter().map(|leader| leader.pid).collect();
        Self::with_descendants(|process| ids.contains(&process.pid) || ids.contains(&process.session))
    }

    /// Returns its children, their children, and so on. A process that has begun to exit is left out, and its children
    /// are not found through it.
    pub fn descendants(&self) -> Vec<Self> {
        Self::with_descendants(|process| process.parent == self.pid)
    }

    /// Returns the processes that `is_wanted` picks, and all of their descendants, from one pass over `/proc`. A
    /// process that has begun to exit is left out, and its children are not found through it.
    fn with_descendants(is_wanted: impl Fn(&Self) -> bool) -> Vec<Self> {
        let (mut found, mut children) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
        for process in Self::all().filter(|process| !process.is_ending) {
            if is_wanted(&process) {
                found.push(process);
            } else {
                children.entry(process.parent).or_default().push(process);
            }
        }
        let mut next = 0;
        while let Some(parent) = found.get(next).map(|process: &Self| process.pid) {
            found.extend(children.remove(&parent).unwrap_or_default());
            next += 1;
        }
        found
    }

    /// Returns every process that `/proc` lists, including zombies. What cannot be read is silently left out.
    pub fn all() -> impl Iterator<Item = Self> {
        let names = fs::read_dir("/proc").into_iter().flatten().flatten().map(|entry| entry.file_name());
        names.filter_map(|name| Self::of(name.to_str()?.parse().ok()?))
    }

    /// Returns its parent, that one's parent, and so on. The list ends early at one that is gone or cannot be read.
    pub fn ancestors(&self) -> impl Iterator<Item = Self> + use<> {
        // A parent that is younger than its child is another process with a reused id.
        let parent_of =
            |child: &Self| Self::of(child.parent).filter(|parent| parent.started <= child.started);
        std::iter::successors(parent_of(self), parent_of)
    }

    /// Reads the real, effective, saved and file system user ids of whichever process has its id now. Returns `None` if
    /// there is none, or if they cannot be read.
    pub fn user_ids(&self) -> Option<[u32; 4]> {
        user_ids_of(self.pid)
    }

    /// Whether its real user is root now. It is false if the process is gone or cannot be read.
    pub fn runs_as_root(&self) -> bool {
        self.user_ids().is_some_and(|[real, ..]| real == 0)
    }

    /// Returns a variable of the environment that it was started with, or `None` if that is unset or cannot be read. A
    /// process can rewrite those, so trust them only if it is root's.
    pub fn variable(&self, name: &str) -> Option<OsString> {
        let prefix = format!("{name}=");
        self.nul_separated("environ").iter().find_map(|word| {
            Some(OsStr::from_bytes(word.as_bytes().strip_prefix(prefix.as_bytes())?).to_owned())
        })
    }

    /// Returns the argument that follows `option` on its command line. Trust it only if the process is root's.
    pub fn argument_after(&self, option: &str) -> Option<OsString> {
        self.nul_separated("cmdline").into_iter().skip_while(|word| word != option).nth(1)
    }

    /// Returns the first word of its command line, in which a daemon may show what it is doing. That is the empty
    /// string if the command line is empty or cannot be read, and `None` only if the word is not UTF-8.
    pub fn title(&self) -> Option<String> {
        self.nul_separated("cmdline").into_iter().next()?.into_string().ok()
    }

    /// Reads one of its files in `/proc` and splits it at each NUL, so a final NUL gives an empty last word. A file
    /// that is empty or cannot be read gives one empty word.
    fn nul_separated(&self, file: &str) -> Vec<OsString> {
        let bytes = fs::read(format!("/proc/{}/{file}", self.pid)).unwrap_or_default();
        bytes.split(|&byte| byte == 0).map(|word| OsStr::from_bytes(word).to_owned()).collect()
    }

    /// Returns the path of the program that it runs, even if an upgrade has replaced that file. It is `None` if the
    /// path cannot be read, as for another user's process, or is not UTF-8.
    pub fn program(&self) -> Option<PathBuf> {
        let path = fs::read_link(format!("/proc/{}/exe", self.pid)).ok()?;
        Some(path.to_str()?.trim_end_matches(" (deleted)").into())
    }

    /// Returns the short name that the process has given itself, or `None` if it has gone. A user chooses that name.
    pub fn name(&self) -> Option<String> {
        let name = fs::read(format!("/proc/{}/comm", self.pid)).ok()?;
        Some(String::from_utf8_lossy(&name).trim_end().to_owned())
    }
}
