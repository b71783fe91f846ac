//! The state of the fake kernel: a tree of cgroups, the processes in them, and the GPU files.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::Duration;

use kernel::fence::proof::Observation;
use kernel::fence::{Cgroup, FenceError, Version};
use kernel::process::Process;
use model::grant::{Grant, Rules};
use model::inventory::{DeviceFile, DeviceNumber, Inventory};
use rustix::io::Errno;

use super::{Call, Fault};

pub const ROOT: u32 = 0;
pub const USER: u32 = 1000;
const TOP: &str = "/fake-cgroups";

/// One cgroup of the fake tree.
#[derive(Default)]
pub(super) struct FakeCgroup {
    pub inode: u64,
    pub owner: u32,
    /// The fences on it. Each binds its descendants too, and none is ever taken off.
    pub fences: Vec<Rules>,
    /// The rules of a daemon's denial, which exempt root on cgroup v2.
    pub denial: Option<Rules>,
    /// The rules of a denied tree, which exempt root and which a fence further down overrides.
    pub overridable_denial: Option<Rules>,
}

/// One live process.
pub(super) struct FakeProcess {
    pub process: Process,
    pub owner: u32,
    pub cgroup: Cgroup,
}

/// All that the fake kernel knows, and its record of what the engine did.
pub struct Machine {
    pub(super) version: Version,
    pub(super) cgroups: BTreeMap<PathBuf, FakeCgroup>,
    pub(super) processes: BTreeMap<u32, FakeProcess>,
    files: BTreeSet<DeviceFile>,
    /// The last number that was given out as an inode or a start time.
    last_number: u64,
    pub fault: Option<Fault>,
    /// The processes that survive a kill, as one that is stuck in a driver does.
    pub unkillable: Vec<Process>,
    /// Each process that the engine has tried to kill.
    pub killed: Vec<Process>,
    /// Each timeout that the engine has handed over.
    pub timeouts: Vec<(Call, Duration)>,
}

impl Machine {
    /// Makes a machine that has the files of `node`'s units, the top cgroup and process 1.
    pub fn new(version: Version, node: &Inventory) -> Self {
        let mut machine = Self {
            version,
            cgroups: BTreeMap::new(),
            processes: BTreeMap::new(),
            files: node.units().flat_map(|found| found.unit.all_files()).collect(),
            last_number: 0,
            fault: None,
            unkillable: Vec::new(),
            killed: Vec::new(),
            timeouts: Vec::new(),
        };
        let top = machine.top();
        machine.make_cgroup(&top, ROOT);
        machine.add_process(0, None, ROOT, top);
        machine
    }

    /// Returns the top of the cgroup tree.
    pub fn top(&self) -> Cgroup {
        Cgroup { version: self.version, path: TOP.into() }
    }

    /// Returns every cgroup that exists.
    pub fn all_cgroups(&self) -> Vec<Cgroup> {
        self.cgroups.keys().map(|path| Cgroup { version: self.version, path: path.clone() }).collect()
    }

    /// Makes `cgroup` with a new inode and no rules, unless it exists.
    pub fn make_cgroup(&mut self, cgroup: &Cgroup, owner: u32) {
        self.last_number += 1;
        let made = FakeCgroup { inode: self.last_number, owner, ..FakeCgroup::default() };
        self.cgroups.entry(cgroup.path.clone()).or_insert(made);
    }

    /// Removes `cgroup` and those below it unless a process is inside, and returns whether it is gone.
    pub fn remove_cgroup(&mut self, cgroup: &Cgroup) -> bool {
        let is_empty = self.processes_below(cgroup).is_empty();
        if is_empty {
            self.cgroups.retain(|path, _| !path.starts_with(&cgroup.path));
        }
        is_empty
    }

    /// Adds a fence to `cgroup`, whatever fault is injected. A test uses it for a scheduler's own filter.
    pub fn restrict(&mut self, cgroup: &Cgroup, rules: Rules) {
        self.cgroups.get_mut(&cgroup.path).unwrap().fences.push(rules);
    }

    /// Returns how many fences are on this very cgroup.
    pub fn fence_count(&self, cgroup: &Cgroup) -> usize {
        self.cgroups[&cgroup.path].fences.len()
    }

    /// Starts a child of `parent` that leads a session of its own and belongs to `owner`.
    pub fn spawn(&mut self, parent: &Process, owner: u32) -> Process {
        self.add_process(parent.pid, None, owner, self.cgroup_of(parent))
    }

    /// Starts a child of `parent` that has its session and its owner.
    pub fn fork(&mut self, parent: &Process) -> Process {
        let owner = self.processes[&parent.pid].owner;
        self.add_process(parent.pid, Some(parent.session), owner, self.cgroup_of(parent))
    }

    /// Adds a process with the lowest id that no process or session has, so that ids are reused at once.
    fn add_process(&mut self, parent: u32, session: Option<u32>, owner: u32, cgroup: Cgroup) -> Process {
        let is_used =
            |id| self.processes.values().any(|live| live.process.pid == id || live.process.session == id);
        let pid = (1..).find(|&id| !is_used(id)).unwrap();
        self.last_number += 1;
        let (session, started) = (session.unwrap_or(pid), self.last_number);
        let process = Process { pid, parent, session, started, is_ending: false };
        self.processes.insert(pid, FakeProcess { process: process.clone(), owner, cgroup });
        process
    }

    /// Ends `process` if it is alive, and gives its children to process 1.
    pub fn exit(&mut self, process: &Process) {
        if self.is_alive(process) {
            self.processes.remove(&process.pid);
            for child in self.processes.values_mut().filter(|live| live.process.parent == process.pid) {
                child.process.parent = 1;
            }
        }
    }

    /// Notes that `process` was sent SIGKILL, and ends it unless it is unkillable.
    pub(super) fn kill(&mut self, process: &Process) {
        if self.is_alive(process) {
            self.killed.push(process.clone());
            if !self.unkillable.iter().any(|stuck| stuck.started == process.started) {
                self.exit(process);
            }
        }
    }

    /// Whether this very process is alive, and not only a later one with its id.
    pub fn is_alive(&self, process: &Process) -> bool {
        self.processes.get(&process.pid).is_some_and(|live| live.process.started == process.started)
    }

    /// Returns the cgroup of a live process.
    pub fn cgroup_of(&self, process: &Process) -> Cgroup {
        assert!(self.is_alive(process), "{process:?} has ended");
        self.processes[&process.pid].cgroup.clone()
    }

    /// Puts a live process into a cgroup that exists, as a scheduler or systemd can.
    pub fn place(&mut self, process: &Process, cgroup: &Cgroup) {
        assert!(self.is_alive(process) && self.cgroups.contains_key(&cgroup.path));
        self.processes.get_mut(&process.pid).unwrap().cgroup = cgroup.clone();
    }

    /// Returns the processes in `cgroup` and in the cgroups below it.
    pub fn processes_below(&self, cgroup: &Cgroup) -> Vec<Process> {
        let inside = self.processes.values().filter(|live| cgroup.contains(&live.cgroup));
        inside.map(|live| live.process.clone()).collect()
    }

    /// Returns the processes that `is_wanted` picks, and all of their descendants.
    pub(super) fn with_descendants(&self, is_wanted: impl Fn(&Process) -> bool) -> Vec<Process> {
        let find = |pid| self.processes.get(&pid).map(|live| &live.process);
        let has_wanted_line = |process: &&Process| {
            std::iter::successors(Some(*process), |child| find(child.parent)).any(&is_wanted)
        };
        self.processes.values().map(|live| &live.process).filter(has_wanted_line).cloned().collect()
    }

    /// Returns the GPU files that a live process can open.
    pub fn open_files(&self, process: &Process) -> BTreeSet<DeviceFile> {
        let (cgroup, owner) = (self.cgroup_of(process), self.processes[&process.pid].owner);
        self.files.iter().copied().filter(|file| self.allows(&cgroup, owner, file.number())).collect()
    }

    /// Whether the rules of `cgroup` and of all cgroups above it let a process of `owner` open `device`.
    fn allows(&self, cgroup: &Cgroup, owner: u32, device: DeviceNumber) -> bool {
        let mut is_fenced_further_down = false;
        cgroup.path.ancestors().map_while(|path| self.cgroups.get(path)).all(|level| {
            let denial = level.denial.iter().filter(|_| owner != ROOT || self.version == Version::V1);
            let is_overridden = owner == ROOT || is_fenced_further_down;
            let overridable = level.overridable_denial.iter().filter(|_| !is_overridden);
            is_fenced_further_down |= !level.fences.is_empty();
            level.fences.iter().chain(denial).chain(overridable).all(|rules| rules.allow(device))
        })
    }

    /// Tries each GPU file as a process of `owner` inside `cgroup`.
    pub(super) fn observe(
        &mut self,
        cgroup: &Cgroup,
        owner: u32,
        grant: &Grant,
    ) -> Result<Vec<Observation>, FenceError> {
        self.attempt(Call::Probe, cgroup)?;
        if let Some(Fault::NoAnswer(left @ 1..)) = &mut self.fault {
            *left -= 1;
            return Err(FenceError::NoAnswer(cgroup.path.clone()));
        }
        let rules = grant.rules();
        let observe = |file: &DeviceFile| Observation {
            path: file.path(),
            number: file.number(),
            granted: rules.allow(file.number()),
            answer: if self.allows(cgroup, owner, file.number()) { Ok(()) } else { Err(Errno::PERM) },
        };
        Ok(self.files.iter().map(observe).collect())
    }

    /// Fails as `call` on `cgroup` would: with the injected error, or because that cgroup does not exist.
    pub(super) fn attempt(&self, call: Call, cgroup: &Cgroup) -> Result<(), FenceError> {
        let errno = match self.fault {
            Some(Fault::Error(failing, errno)) if failing == call => errno,
            _ if !self.cgroups.contains_key(&cgroup.path) => Errno::NOENT,
            _ => return Ok(()),
        };
        Err(FenceError::Kernel { action: "use", path: cgroup.path.clone(), cause: errno.into() })
    }
}
