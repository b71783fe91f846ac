//! What the kernel says about a process.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

#[derive(Clone, Debug, PartialEq)]
pub struct Process {
    pub pid: u32,
    pub parent: u32,
    pub session: u32,
    /// In clock ticks since boot. With the id, it tells a process from any other.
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
