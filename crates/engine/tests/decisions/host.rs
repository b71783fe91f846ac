//! A fake host with an engine on it, and the things that a scheduler and its jobs do there.

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::fs;
use std::path::PathBuf;
use std::sync::{Arc, MutexGuard};
use std::time::Duration;

use gpufence_engine::admission::{Place, Progress, Request, Task};
use gpufence_engine::ledger::{Entry, Job, Marker, RunNumber, SchedulerName};
use gpufence_engine::system::Kernel;
use gpufence_engine::{Blame, Engine, GpuProblem, Refusal, StateFolders};
use kernel::fence::{Cgroup, Version, denial};
use kernel::lock::FileLock;
use kernel::process::{Pinned, Process};
use model::examples::mixed_node;
use model::grant::Grant;
use model::inventory::{DeviceFile, Inventory};
use tempfile::TempDir;

use crate::fake::{FakeClock, FakeKernel, Fault, Machine, ROOT, USER};

pub const SCHEDULER: SchedulerName = SchedulerName::new("some");
pub const VERSIONS: [Version; 2] = [Version::V1, Version::V2];
pub const RESERVED: Blame = Blame::Gpu(GpuProblem::Reserved);
pub const ALL_UNITS: &str = "gpu0,gpu1,gpu2m0,gpu2m1,gpu3p0,gpu3p1";

/// A host with the GPUs of [`mixed_node`] and one scheduler's daemon. Only the engine's files are real.
pub struct Host {
    pub engine: Engine,
    pub clock: Arc<FakeClock>,
    pub node: Inventory,
    /// The scheduler's daemon, which is also the process that calls the engine.
    pub daemon: Process,
    /// The cgroup in which the daemon was started, below which jobs get theirs.
    pub home: Cgroup,
    kernel: Arc<FakeKernel>,
    folder: TempDir,
}

impl Host {
    /// Makes a host whose daemon is in the denial.
    pub fn new(version: Version) -> Self {
        let host = Self::unprepared(version);
        host.kernel.impose_denial(&host.daemon, &host.grant(""), Duration::ZERO).unwrap();
        host.machine().timeouts.clear();
        host
    }

    /// Makes a host on which gpufence has never run.
    pub fn unprepared(version: Version) -> Self {
        let (node, folder, clock) = (mixed_node(), TempDir::new().unwrap(), Arc::new(FakeClock::default()));
        let mut machine = Machine::new(version, &node);
        let (init, home) = (machine.processes_below(&machine.top()).remove(0), machine.top().child("daemon"));
        let daemon = machine.spawn(&init, ROOT);
        machine.make_cgroup(&home, ROOT);
        machine.place(&daemon, &home);
        let kernel = Arc::new(FakeKernel::new(machine, clock.clone()));
        let folders = StateFolders { run: folder.path().join("run"), lasting: folder.path().join("lasting") };
        let engine = Engine::new(kernel.clone(), clock.clone(), folders);
        Self { engine, clock, node, daemon, home, kernel, folder }
    }

    /// Returns the fake kernel's state.
    pub fn machine(&self) -> MutexGuard<'_, Machine> {
        self.kernel.machine()
    }

    /// Runs `event` while the kernel has `fault`.
    pub fn with_fault<T>(&self, fault: Fault, event: impl FnOnce() -> T) -> T {
        self.machine().fault = Some(fault);
        let outcome = event();
        self.machine().fault = None;
        outcome
    }

    /// Returns a path in the host's temporary folder.
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Returns the grant of the units in a list such as `gpu0,gpu1`.
    pub fn grant(&self, units: &str) -> Grant<'_> {
        Grant::from_names(&self.node, units).unwrap()
    }

    /// Makes a job for which the scheduler keeps a file until [`end_in_scheduler`] is called.
    pub fn job_with_file(&self, id: usize) -> Job {
        let file = self.path(&format!("spool/{id}"));
        fs::create_dir_all(self.path("spool")).unwrap();
        fs::write(&file, "").unwrap();
        Job { marker: Some(Marker::JobFile(file)), ..job(id) }
    }

    /// Has the daemon start a user's process.
    pub fn spawn(&self) -> Process {
        self.machine().spawn(&self.daemon, USER)
    }

    /// Has the scheduler make a cgroup of its own, outside the daemon's.
    pub fn scheduler_cgroup(&self, name: &str) -> Cgroup {
        let cgroup = self.machine().top().child(name);
        self.machine().make_cgroup(&cgroup, ROOT);
        cgroup
    }

    /// Returns the place where jobs go unless a test says otherwise.
    pub fn below_home(&self) -> Place<'static> {
        Place::Below(self.home.clone())
    }

    /// Asks for the admission of any kind of task of a job that has not run elsewhere.
    pub fn admit(&self, job: &Job, units: &str, place: Place, task: Task) -> Result<(), Refusal> {
        let (node, grant) = (&self.node, &self.grant(units));
        self.engine.admit(&Request { node, job, grant, progress: Progress::New, place, task })
    }

    /// Asks for the admission of `process` below the daemon's home.
    pub fn admit_process(&self, job: &Job, units: &str, process: &Process) -> Result<(), Refusal> {
        self.admit(job, units, self.below_home(), Task::Process(&pin(process)))
    }

    /// Starts a task in `place`. If it is refused, this checks that it opens nothing and then ends it.
    pub fn start_in(&self, job: &Job, units: &str, place: Place) -> Result<Process, Refusal> {
        let process = self.spawn();
        let outcome = self.admit(job, units, place, Task::Process(&pin(&process)));
        if outcome.is_err() {
            self.assert_opens(&process, "");
            self.machine().exit(&process);
        }
        outcome.map(|()| process)
    }

    /// Starts a task below the daemon's home.
    pub fn start(&self, job: &Job, units: &str) -> Result<Process, Refusal> {
        self.start_in(job, units, self.below_home())
    }

    /// Has the engine prepare the host.
    pub fn prepare(&self) -> Result<(), Refusal> {
        self.engine.prepare_host(&self.daemon, &self.node)
    }

    /// Checks that `process` is alive, and opens all files of `units` and no other GPU file.
    #[track_caller]
    pub fn assert_opens(&self, process: &Process, units: &str) {
        let named = self.node.units().filter(|found| units.split(',').any(|name| name == found.unit.name));
        let expected: BTreeSet<DeviceFile> = named.flat_map(|found| found.unit.all_files()).collect();
        let open = self.machine().open_files(process);
        assert_eq!(open, expected, "process {} should open {units:?}", process.pid);
    }

    /// Whether this very process is alive.
    pub fn is_alive(&self, process: &Process) -> bool {
        self.machine().is_alive(process)
    }

    /// Returns the job's entry, which must not be damaged.
    pub fn entry(&self, job: &Job) -> Option<Entry> {
        self.engine.ledger().find(job).unwrap()
    }

    /// Returns the cgroup that the engine makes for `job` below the daemon's home.
    pub fn cgroup_for(&self, job: &Job) -> Cgroup {
        self.home.child(&format!("gpufence-{}", file_name(job)))
    }

    /// Deletes the job's entry behind the engine's back.
    pub fn lose_entry(&self, job: &Job) {
        fs::remove_file(self.entry_path(job)).unwrap();
    }

    /// Leaves only the first few bytes of an entry for the job.
    pub fn damage_entry(&self, job: &Job) {
        fs::create_dir_all(self.path("run/jobs")).unwrap();
        fs::write(self.entry_path(job), r#"{"format":1,"content":{"job"#).unwrap();
    }

    /// Returns the path of the job's entry.
    pub fn entry_path(&self, job: &Job) -> PathBuf {
        self.path(&format!("run/jobs/{}.json", file_name(job)))
    }

    /// Keeps even root from saving an entry in this thread, by putting a folder where its draft would go.
    pub fn block_saving(&self, job: &Job) {
        let thread = rustix::thread::gettid().as_raw_nonzero();
        fs::create_dir_all(self.entry_path(job).with_extension(format!("draft{thread}"))).unwrap();
    }

    /// Holds the ledger's lock, as another process would. From now on the engine has no time to wait for it.
    pub fn hold_lock(&mut self) -> FileLock {
        self.engine = self.engine.within(Duration::ZERO);
        FileLock::exclusive(&self.path("run/jobs.lock"), Duration::ZERO).unwrap()
    }

    /// Checks that no entry, starting mark or job's cgroup exists.
    #[track_caller]
    pub fn assert_clean(&self) {
        let files = ["run/jobs", "run/starting"].map(|name| fs::read_dir(self.path(name)));
        let files = files.into_iter().flatten().flatten().map(|file| file.unwrap().path());
        let mut left: Vec<_> = files.filter(|path| path.is_file()).collect();
        let is_a_jobs =
            |cgroup: &Cgroup| cgroup.name().starts_with("gpufence-") && !denial::is_denied(cgroup);
        left.extend(self.machine().all_cgroups().into_iter().filter(is_a_jobs).map(|cgroup| cgroup.path));
        assert!(left.is_empty(), "left behind: {left:?}");
    }
}

/// Names the first run of a job that has no marker.
pub fn job(id: usize) -> Job {
    Job::new(SCHEDULER, id, RunNumber(1))
}

/// Removes the scheduler's file for the job, if it has one, and tells the engine nothing.
pub fn end_in_scheduler(job: &Job) {
    if let Some(Marker::JobFile(file)) = &job.marker {
        fs::remove_file(file).unwrap();
    }
}

/// Returns a handle on a fake process.
pub fn pin(process: &Process) -> Pinned {
    Pinned { process: process.clone(), pidfd: None }
}

/// Returns the blame of what must be a refusal.
#[track_caller]
pub fn blame<T: Debug>(outcome: Result<T, Refusal>) -> Blame {
    outcome.unwrap_err().blame
}

/// Returns the name that the job's files have in the ledger.
fn file_name(job: &Job) -> String {
    format!("{}-{}-{}", job.scheduler, job.id, job.run.0)
}
