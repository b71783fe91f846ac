//! Follows the ledger: which jobs hold which units, since when, and whose they are.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use engine::ledger::{Entry, Marker};
use engine::{Engine, JobState};
use kernel::fence::Cgroup;
use kernel::process::{self, Process};
use kernel::{files, users, watchdog};
use model::inventory::UnitRef;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::Moment;

/// For how many seconds a new entry counts as holding its units although its first process has not been let in yet.
const STARTING_SECONDS: f64 = 5.0;
/// For how many seconds after its first process has ended a job is watched closely, since the others usually follow.
const ENDING_SECONDS: f64 = 5.0;
/// How many jobs' first processes are watched. Each takes a descriptor, and LSF's service needs those too.
const MAX_EXIT_SIGNALS: usize = 256;
/// How long the name of a user is waited for, which may come from a directory server.
const NAME_TIMEOUT: Duration = Duration::from_secs(2);
/// How many users' names are kept. Beyond that, all are looked up anew.
const MAX_NAMES: usize = 1024;
const ROOT: u32 = 0;

/// One run or step of a job that has units in the ledger.
pub struct Holder {
    pub entry: Entry,
    /// When it was admitted, in seconds since boot.
    pub since: f64,
    /// The id of its owner, if that is known yet.
    pub owner: Option<u32>,
    /// Whether it has its units now. An entry can outlast its job for a while.
    is_holding: bool,
    /// Whether `owner` is final.
    is_owner_settled: bool,
    has_been_live: bool,
    /// Becomes readable when the job's first process ends, where the scheduler gives no other sign of a job's end.
    exit_signal: Option<OwnedFd>,
    /// When that was found to have happened, in seconds since boot.
    first_process_ended: Option<f64>,
    /// The inode of its file and the time of that file's last change, by which a new version is noticed.
    version: (u64, i64, i64),
}

/// The ledger's jobs as they were last seen.
#[derive(Default)]
pub struct Holders {
    by_file_name: BTreeMap<String, Holder>,
    /// When the ledger was last listed, in seconds since boot.
    last_listing: Option<f64>,
    user_names: BTreeMap<u32, Option<String>>,
    has_exit_signals: bool,
    /// Why each damaged entry cannot be read. Its job may hold a unit that looks free.
    pub damage: Vec<String>,
}

impl Holders {
    /// Begins with no job, and will keep [`Self::exit_signals`] for those that it finds.
    pub fn with_exit_signals() -> Self {
        Self { has_exit_signals: true, ..Self::default() }
    }

    /// Reads the ledger's new and changed entries, and forgets those that have gone. A damaged one keeps what was known of
    /// it. Only the jobs that are starting or ending have their processes looked at.
    pub fn follow_ledger(&mut self, engine: &Engine, now: Moment) {
        let (ledger, folder) = (engine.ledger(), engine.ledger().folder());
        let Ok(mut names) = files::names_if_any(&folder) else { return };
        names.retain(|name| name.ends_with(".json"));
        self.by_file_name.retain(|name, _| names.binary_search(name).is_ok());
        self.damage.clear();
        for holder in self.by_file_name.values_mut().filter(|holder| holder.is_changing(now)) {
            holder.look_at_processes(engine, now);
        }
        for name in names {
            let Ok(file) = std::fs::metadata(folder.join(&name)) else { continue };
            let version = (file.ino(), file.mtime(), file.mtime_nsec());
            if self.by_file_name.get(&name).is_some_and(|known| known.version == version) {
                continue;
            }
            let read = ledger.read_file(&name).map_err(|error| self.damage.push(error.to_string()));
            let Ok(Some(entry)) = read else { continue };
            let mut holder = match self.by_file_name.remove(&name) {
                Some(known) if known.entry.holds_units() => Holder { entry, version, ..known },
                _ => {
                    let written = now.since_boot_at(file.mtime() as f64 + file.mtime_nsec() as f64 / 1e9);
                    // The last listing keeps a clock that has been set from making the job older than it is.
                    let since = self.last_listing.map_or(written, |last| written.max(last));
                    let is_watched = self.has_exit_signals
                        && entry.holds_units()
                        && self.exit_signals().count() < MAX_EXIT_SIGNALS;
                    let exit_signal = is_watched.then(|| exit_signal_of(&entry)).flatten();
                    Holder { exit_signal, version, ..Holder::new(entry, since) }
                }
            };
            holder.look_at_processes(engine, now);
            self.by_file_name.insert(name, holder);
        }
        self.last_listing = Some(now.since_boot);
    }

    /// Finds out which jobs still have their units, and who owns those whose owner is not settled.
    pub fn look_at_processes(&mut self, engine: &Engine, now: Moment) {
        self.by_file_name.values_mut().for_each(|holder| holder.look_at_processes(engine, now));
    }

    /// Whether a job is starting or ending, so that the ledger should be followed again soon.
    pub fn is_any_changing(&self, now: Moment) -> bool {
        self.by_file_name.values().any(|holder| holder.is_changing(now))
    }

    /// Returns the descriptors that become readable when a job's first process ends.
    pub fn exit_signals(&self) -> impl Iterator<Item = &OwnedFd> {
        self.by_file_name.values().filter_map(|holder| holder.exit_signal.as_ref())
    }

    /// Returns the runs and steps that hold units now.
    pub fn all(&self) -> impl Iterator<Item = &Holder> {
        self.by_file_name.values().filter(|holder| holder.is_holding)
    }

    /// Returns those that hold `unit`, or a unit that overlaps it.
    pub fn of(&self, unit: UnitRef) -> impl Iterator<Item = &Holder> {
        self.all().filter(move |holder| holder.entry.overlap(unit).is_some())
    }

    /// Returns the processes of the jobs that hold `unit`. It is `None` if the unit is free, or if one of those jobs has
    /// no cgroup by which its processes could be found.
    pub fn processes_on(&self, unit: UnitRef) -> Option<Vec<u32>> {
        let holders: Vec<_> = self.of(unit).collect();
        let is_known = !holders.is_empty() && holders.iter().all(|holder| !holder.entry.cgroups.is_empty());
        is_known.then(|| holders.iter().flat_map(|holder| holder.processes()).collect())
    }

    /// Looks up the names of the holders' owners, as far as that has not been done. A user who has no name, or
    /// whose name does not come in time, goes by the id.
    pub fn look_up_names(&mut self) {
        if self.user_names.len() > MAX_NAMES {
            self.user_names.clear();
        }
        let mut unknown: Vec<_> = self.all().filter_map(|holder| holder.owner).collect();
        unknown.retain(|id| !self.user_names.contains_key(id));
        unknown.sort_unstable();
        unknown.dedup();
        if !unknown.is_empty() {
            let look_up = || unknown.iter().map(|&id| users::name_of(id)).collect::<Vec<_>>();
            let names = watchdog::run(NAME_TIMEOUT, look_up).unwrap_or(vec![None; unknown.len()]);
            self.user_names.extend(unknown.into_iter().zip(names));
        }
    }

    /// Lets the next lookup try again the users whose names were not found.
    pub fn forget_missing_names(&mut self) {
        self.user_names.retain(|_, name| name.is_some());
    }

    /// Returns the name of a user as [`Self::look_up_names`] has found it, or else the id.
    pub fn user_name(&self, id: u32) -> String {
        self.user_names.get(&id).cloned().flatten().unwrap_or_else(|| id.to_string())
    }
}

impl Holder {
    /// Makes the holder of an entry that was not known before.
    pub(crate) fn new(entry: Entry, since: f64) -> Self {
        Self {
            owner: entry.owner,
            entry,
            since,
            is_holding: true,
            is_owner_settled: false,
            has_been_live: false,
            exit_signal: None,
            first_process_ended: None,
            version: Default::default(),
        }
    }

    /// Whether it has units, and is so new that its first process or its owner is yet to be seen, or has just lost that
    /// process.
    fn is_changing(&self, now: Moment) -> bool {
        let is_settled = self.has_been_live && self.is_owner_settled;
        let is_starting = now.since_boot - self.since < STARTING_SECONDS && !is_settled;
        let is_ending = self.first_process_ended.is_some_and(|time| now.since_boot - time < ENDING_SECONDS);
        self.is_holding && (is_starting || is_ending)
    }

    /// Notes whether the job still has its units, and its owner.
    fn look_at_processes(&mut self, engine: &Engine, now: Moment) {
        let is_readable = |signal: &mut OwnedFd| {
            poll(&mut [PollFd::new(signal, PollFlags::IN)], Some(&Timespec::default())) != Ok(0)
        };
        if self.exit_signal.take_if(is_readable).is_some() {
            self.first_process_ended = Some(now.since_boot);
        }
        let (entry, is_young) = (&self.entry, now.since_boot - self.since < STARTING_SECONDS);
        let needs_owner = entry.holds_units() && entry.owner.is_none() && !self.is_owner_settled;
        let user_of_processes = needs_owner.then(|| self.user_of_processes()).flatten();
        // If the search for the owner has found a process, the job's cgroups need not be read again.
        let is_live = user_of_processes.is_some() || (entry.holds_units() && engine.is_holding(entry));
        // A scheduler that keeps a file for the job counts its units as held between its tasks too.
        let is_between_tasks = || {
            let has_job_file = matches!(entry.job.marker, Some(Marker::JobFile(_)));
            has_job_file && entry.taken_back.is_empty() && engine.state_of(&entry.job) == JobState::Running
        };
        self.has_been_live |= is_live;
        self.is_holding =
            entry.holds_units() && (is_live || (is_young && !self.has_been_live) || is_between_tasks());
        if entry.owner.is_some() {
            (self.owner, self.is_owner_settled) = (entry.owner, true);
        } else if is_live && needs_owner {
            self.owner = user_of_processes;
            // A task is root's until its scheduler has changed its user.
            self.is_owner_settled = self.owner.is_some_and(|owner| owner != ROOT);
        }
    }

    /// Returns the first user other than root who has a process in the job, or else root if the job has any process. The real
    /// user counts, so a set-user-id program does not pass a job off as another user's.
    fn user_of_processes(&self) -> Option<u32> {
        let user_of = |pid| Some(process::user_ids_of(pid)?[0]);
        // Most jobs have no cgroups below their own, and the search for those is spared.
        let nearest = self.cgroups().flat_map(Cgroup::member_ids);
        let mut users = nearest.chain(self.processes()).filter_map(user_of).peekable();
        users.peek()?;
        Some(users.find(|&user| user != ROOT).unwrap_or(ROOT))
    }

    /// Returns the job's cgroups that still exist.
    fn cgroups(&self) -> impl Iterator<Item = &Cgroup> {
        self.entry.cgroups.iter().filter(|own| own.cgroup.inode() == own.inode).map(|own| &own.cgroup)
    }

    /// Returns the ids of the processes in the job's cgroups and in those below them.
    fn processes(&self) -> impl Iterator<Item = u32> {
        self.cgroups().flat_map(Cgroup::with_processes).flat_map(|cgroup| cgroup.member_ids())
    }
}

/// Opens a descriptor that becomes readable when the first process of a job ends, if the job is marked by that.
fn exit_signal_of(entry: &Entry) -> Option<OwnedFd> {
    let Some(Marker::FirstProcess { pid, started }) = entry.job.marker else { return None };
    Process::of(pid).filter(|process| process.started == started)?.pin()?.pidfd
}
