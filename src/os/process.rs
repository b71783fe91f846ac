//! What the kernel says about a process.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use rustix::process::{Pid, PidfdFlags, Signal, kill_process, pidfd_open, pidfd_send_signal};
use serde::{Deserialize, Serialize};

/// Names one process, and no later one that gets its id.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProcessId {
    pub pid: u32,
    /// When it started, in clock ticks since boot. A tick is 10 ms, in which an id can be reused.
    started: u64,
    /// The inode of its pidfd. From Linux 6.9 on, no other process ever gets the same.
    serial: Option<u64>,
}

impl ProcessId {
    /// Returns the process, unless it has ended or has begun to.
    pub fn find(self) -> Option<Process> {
        Process::of(self.pid).filter(|process| !process.is_ending && process.id() == self)
    }
}

/// A process that is held by a pidfd, where the kernel has those (Linux 5.3), and so cannot be mistaken
/// for a later one with its id.
#[derive(Debug)]
pub struct Pinned {
    pub process: Process,
    pidfd: Option<OwnedFd>,
}

impl Pinned {
    /// Whether the id still belongs to this process.
    pub fn exists(&self) -> bool {
        let Some(pidfd) = &self.pidfd else { return self.process.exists() };
        // The kernel shows the id -1 once the process has been reaped.
        let info = fs::read_to_string(format!("/proc/self/fdinfo/{}", pidfd.as_raw_fd()));
        info.is_ok_and(|info| !info.contains("\nPid:\t-1")) && self.process.exists()
    }

    pub fn kill(&self) {
        let _ = match (&self.pidfd, Pid::from_raw(self.process.pid as i32)) {
            (Some(pidfd), _) => pidfd_send_signal(pidfd, Signal::KILL),
            (None, Some(pid)) => kill_process(pid, Signal::KILL),
            (None, None) => Ok(()),
        };
    }
}

/// How long ago a process started, given its start time in clock ticks since boot.
pub fn age(started: u64) -> Duration {
    let since_boot = rustix::time::clock_gettime(rustix::time::ClockId::Boottime).tv_sec.unsigned_abs();
    Duration::from_secs(since_boot.saturating_sub(started / rustix::param::clock_ticks_per_second()))
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Process {
    pub pid: u32,
    pub parent: u32,
    pub session: u32,
    /// When it started, in clock ticks since boot.
    pub started: u64,
    /// It has begun to exit, and will run no more of its own code.
    pub is_ending: bool,
}

impl Process {
    /// `None` if it has ended.
    pub fn of(pid: u32) -> Option<Self> {
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        // What comes before is the name, whose bytes the process chooses.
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

    /// False once it has ended, even if another has its id by now.
    pub fn exists(&self) -> bool {
        Self::of(self.pid).is_some_and(|now| now.started == self.started)
    }

    pub fn id(&self) -> ProcessId {
        let serial = self.pidfd().and_then(|pidfd| rustix::fs::fstat(pidfd).ok()).map(|stat| stat.st_ino);
        ProcessId { pid: self.pid, started: self.started, serial }
    }

    /// Takes hold of the process. Returns `None` if it has ended since it was looked at.
    pub fn pin(&self) -> Option<Pinned> {
        let pinned = Pinned { process: self.clone(), pidfd: self.pidfd() };
        self.exists().then_some(pinned)
    }

    fn pidfd(&self) -> Option<OwnedFd> {
        pidfd_open(Pid::from_raw(self.pid.try_into().ok()?)?, PidfdFlags::empty()).ok()
    }

    /// Returns `leaders`, the members of the sessions that they lead, and all descendants of those.
    pub fn families(leaders: &[Self]) -> Vec<Self> {
        let ids: BTreeSet<_> = leaders.iter().map(|leader| leader.pid).collect();
        Self::with_descendants(|process| ids.contains(&process.pid) || ids.contains(&process.session))
    }

    /// Returns its children, their children, and so on.
    pub fn descendants(&self) -> Vec<Self> {
        Self::with_descendants(|process| process.parent == self.pid)
    }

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

    pub fn all() -> impl Iterator<Item = Self> {
        let names = fs::read_dir("/proc").into_iter().flatten().flatten().map(|entry| entry.file_name());
        names.filter_map(|name| Self::of(name.to_str()?.parse().ok()?))
    }

    /// The nearest first.
    pub fn ancestors(&self) -> impl Iterator<Item = Self> + use<> {
        // A parent that is younger than its child is another process with a reused id.
        let parent_of =
            |child: &Self| Self::of(child.parent).filter(|parent| parent.started <= child.started);
        std::iter::successors(parent_of(self), parent_of)
    }

    /// The real, effective, saved and file system user ids.
    pub fn user_ids(&self) -> Option<[u32; 4]> {
        // The kernel escapes line ends in the name.
        let status = fs::read(format!("/proc/{}/status", self.pid)).ok()?;
        let status = String::from_utf8_lossy(&status);
        let ids = status.lines().find_map(|line| line.strip_prefix("Uid:"))?.split_whitespace();
        ids.map(|id| id.parse().ok()).collect::<Option<Vec<_>>>()?.try_into().ok()
    }

    /// Whether its real user is root. A process that has ended is not root's.
    pub fn is_roots(&self) -> bool {
        self.user_ids().is_some_and(|[real, ..]| real == 0)
    }

    /// A process can rewrite this and its arguments, so believe only root's.
    pub fn variable(&self, name: &str) -> Option<OsString> {
        let prefix = format!("{name}=");
        self.words("environ").iter().find_map(|word| {
            Some(OsStr::from_bytes(word.as_bytes().strip_prefix(prefix.as_bytes())?).to_owned())
        })
    }

    pub fn argument_after(&self, option: &str) -> Option<OsString> {
        self.words("cmdline").into_iter().skip_while(|word| word != option).nth(1)
    }

    /// The first of its arguments, where a daemon may show what it is doing.
    pub fn title(&self) -> Option<String> {
        self.words("cmdline").into_iter().next()?.into_string().ok()
    }

    fn words(&self, file: &str) -> Vec<OsString> {
        let bytes = fs::read(format!("/proc/{}/{file}", self.pid)).unwrap_or_default();
        bytes.split(|&byte| byte == 0).map(|word| OsStr::from_bytes(word).to_owned()).collect()
    }

    /// The path it was started from, even if an upgrade has replaced the file.
    pub fn program(&self) -> Option<PathBuf> {
        let path = fs::read_link(format!("/proc/{}/exe", self.pid)).ok()?;
        Some(path.to_str()?.trim_end_matches(" (deleted)").into())
    }
}
