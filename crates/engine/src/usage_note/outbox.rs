//! Adds this node's figures to the note of each job that has ended here, once its scheduler says that it is finished.
//!
//! All nodes of a job write the same text, and no scheduler offers a lock for it. So a note lists the nodes that it covers.
//! A node adds its figures only if it is not listed, and later looks again. If another node has overwritten its addition,
//! the list has lost it too, and it adds them anew. A note may thus lack a node, which it says, but never counts one twice.

use std::path::PathBuf;
use std::time::Duration;

use kernel::stored::Format;

use super::Note;
use crate::ledger::Job;
use crate::usage::JobRecord;

pub(super) const FORMAT: Format<Vec<Job>> = Format::new(1);
/// How many jobs can wait. Beyond that the oldest is dropped.
const MAX_WAITING: usize = 1024;
/// The pause before the first look at a job. It doubles after each look that finds nothing to do, up to the longest.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
/// The longest pause after a further step of a waiting job has ended.
const PAUSE_AFTER_STEP: Duration = Duration::from_secs(30);
/// How long no job is looked at after a scheduler has failed to answer.
const PAUSE_AFTER_SILENCE: Duration = Duration::from_secs(30);
/// After how many failures a job is given up. That takes about a day.
const MAX_FAILURES: u32 = 300;
/// How much later than its predecessor in the job's list each node writes, so that few additions are overwritten.
const TURN: Duration = Duration::from_millis(500);
/// The pauses before each look at whether an addition has stayed. The last is repeated while the note changes.
const CHECK_PAUSES: [Duration; 3] =
    [Duration::from_secs(2), Duration::from_secs(10), Duration::from_secs(35)];
/// How often a node writes a job's note before it gives up.
const MAX_WRITES: u32 = 12;
/// By how many seconds this node's clock may be behind the scheduler's.
const CLOCK_TOLERANCE_SECONDS: f64 = 60.0;

/// A scheduler's records of its jobs, in which each job has one text for a note.
pub trait JobStore {
    /// Asks the scheduler about `job`.
    fn look_up(&self, job: &Job) -> Result<Standing, StoreError>;
    /// Replaces the text of a job that [`Self::look_up`] has just found.
    fn write(&self, job: &FinishedJob, text: &str) -> Result<(), StoreError>;
}

/// What a scheduler says of a job.
pub enum Standing {
    /// It has no record of the job, or none yet.
    Unknown,
    /// The job runs on, on other nodes or in a later run.
    Unfinished,
    /// This job can get no note from this node: its last run was elsewhere, or the scheduler keeps no such text.
    NotForThisNode,
    Finished(FinishedJob),
}

/// The last run of a job, which has had this node.
#[derive(Clone)]
pub struct FinishedJob {
    /// The name by which the scheduler's commands reach this job and no other.
    pub name: String,
    /// This node's place in the list of the job's nodes.
    pub place: usize,
    pub node_count: usize,
    /// A number that all nodes get for this run, and that differs for another run.
    pub run: u64,
    /// When the run began, in seconds since 1970, if the scheduler tells.
    pub began: Option<f64>,
    /// The job's text as it is now. It may have a note, and may have what others have written.
    pub text: String,
}

/// Why a scheduler's records could not be read or written.
#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    /// A later try may succeed.
    #[error("{0}")]
    Failed(String),
    /// A note would harm what the job's text has already.
    #[error("{0}")]
    WouldOverwrite(String),
}

/// The jobs whose note is not yet known to include this node's figures.
pub struct Outbox {
    /// The file that keeps their list through a restart of the monitor.
    path: PathBuf,
    waiting: Vec<Waiting>,
    /// Before this time no scheduler is asked. All times are counted from the boot.
    not_before: Duration,
}

/// One job in the outbox.
struct Waiting {
    job: Job,
    due: Duration,
    pause: Duration,
    failures: u32,
    writes: u32,
    /// How many looks since the last write have found this node in the note.
    checks: usize,
    /// The note as the last of those looks has found it.
    last_seen: Option<Note>,
    has_waited_for_turn: bool,
}

/// What is to become of a job after one look at it.
enum Next {
    Done,
    LookAgainIn(Duration),
}

impl Outbox {
    /// Opens the outbox whose list is kept at `path`. A list that cannot be read counts as empty.
    pub fn open(path: PathBuf, now: Duration) -> Self {
        let jobs = FORMAT.load(&path).ok().flatten().unwrap_or_default();
        Self { path, waiting: jobs.into_iter().map(|job| Waiting::new(job, now)).collect(), not_before: now }
    }

    /// Adds a job whose record on this node has just ended. That can happen after each of a job's steps, so one that is
    /// waiting already keeps its pause, up to `PAUSE_AFTER_STEP`.
    pub fn add(&mut self, job: Job, now: Duration) {
        if let Some(waiting) = self.waiting.iter_mut().find(|waiting| waiting.job.has_id_of(&job)) {
            let (due, pause) = (waiting.due.min(now + PAUSE_AFTER_STEP), waiting.pause);
            *waiting = Waiting { due, pause, ..Waiting::new(job, now) };
            return;
        }
        if self.waiting.len() >= MAX_WAITING {
            self.waiting.remove(0);
        }
        self.waiting.push(Waiting::new(job, now));
        self.save();
    }

    /// Returns when [`Self::deliver_one`] has work, or `None` if the outbox is empty.
    pub fn next_due(&self) -> Option<Duration> {
        Some(self.waiting.iter().map(|waiting| waiting.due).min()?.max(self.not_before))
    }

    /// Takes the next step for the job that has been due for longest, if any is due. Only the first failure for
    /// each job is logged.
    ///
    /// `store_of` gives the records of a job's scheduler, or `None` if that scheduler is not to be told. `record_of`
    /// gives this node's own record of the job.
    pub fn deliver_one<'a>(
        &mut self,
        store_of: impl Fn(&Job) -> Option<&'a dyn JobStore>,
        record_of: impl Fn(&Job) -> Option<JobRecord>,
        clock: impl Fn() -> Duration,
    ) {
        let Some(index) = (0..self.waiting.len()).min_by_key(|&index| self.waiting[index].due) else {
            return;
        };
        if self.next_due() > Some(clock()) {
            return;
        }
        let waiting = &mut self.waiting[index];
        let next = match store_of(&waiting.job).zip(record_of(&waiting.job)) {
            None => Next::Done,
            Some((_, record)) if !record.has_ended => waiting.back_off(),
            Some((store, record)) => match store.look_up(&waiting.job) {
                Ok(Standing::Finished(job)) => waiting.add_to(&job, &record, store),
                Ok(Standing::NotForThisNode) => Next::Done,
                Ok(Standing::Unfinished) => waiting.back_off(),
                Ok(Standing::Unknown) => waiting.count_failure(),
                Err(error) => {
                    self.not_before = clock() + PAUSE_AFTER_SILENCE;
                    waiting.fail(error)
                }
            },
        };
        match next {
            Next::LookAgainIn(pause) => waiting.due = clock() + pause,
            Next::Done => {
                self.waiting.remove(index);
                self.save();
            }
        }
    }

    /// Saves the list of jobs. A failure is ignored, since the list matters only if the monitor restarts.
    fn save(&self) {
        let _ = FORMAT.save(&self.path, &self.waiting.iter().map(|waiting| waiting.job.clone()).collect());
    }
}

impl Waiting {
    fn new(job: Job, now: Duration) -> Self {
        let (due, pause) = (now + FIRST_PAUSE, FIRST_PAUSE);
        Self {
            job,
            due,
            pause,
            failures: 0,
            writes: 0,
            checks: 0,
            last_seen: None,
            has_waited_for_turn: false,
        }
    }

    /// Writes the note of a finished `job` with the figures of `record` added, unless it has them or another node is first.
    fn add_to(&mut self, job: &FinishedJob, record: &JobRecord, store: &dyn JobStore) -> Next {
        let is_of_earlier_run =
            job.began.is_some_and(|began| record.updated + CLOCK_TOLERANCE_SECONDS < began);
        if is_of_earlier_run {
            return Next::Done;
        }
        let stored = match Note::all_in(&job.text).next().transpose() {
            Ok(stored) => stored,
            Err(unreadable) => return self.fail(StoreError::WouldOverwrite(unreadable.to_string())),
        };
        let is_of_this_run =
            |note: &Note| job.node_count > 1 && (note.run, note.node_count) == (job.run, job.node_count);
        let mut note = stored.filter(is_of_this_run).unwrap_or(Note {
            summary: Default::default(),
            node_count: job.node_count,
            covered: Default::default(),
            run: job.run,
        });
        if note.covered.contains(&job.place) {
            return self.watch(note);
        }
        // After a collision, the turns are longer.
        let is_next = job.place == 0 || (self.writes == 0 && note.covered.contains(&(job.place - 1)));
        if !is_next && !self.has_waited_for_turn {
            self.has_waited_for_turn = true;
            return Next::LookAgainIn(TURN * job.place as u32 * (1 + self.writes));
        }
        note.summary = note.summary + record.summary();
        note.covered.insert(job.place);
        if let Err(error) = store.write(job, &note.put_into(&job.text)) {
            return self.fail(error);
        }
        (self.writes, self.checks, self.has_waited_for_turn) = (self.writes + 1, 0, false);
        let is_done = job.node_count == 1 || self.writes >= MAX_WRITES;
        if is_done { Next::Done } else { Next::LookAgainIn(CHECK_PAUSES[0]) }
    }

    /// Decides whether to look again at a `note` that has this node's figures. While it is changing, a write that lacks
    /// them may still be on its way.
    fn watch(&mut self, note: Note) -> Next {
        self.checks += 1;
        let is_unchanged = self.last_seen.as_ref() == Some(&note);
        if is_unchanged && (note.is_complete() || self.checks >= CHECK_PAUSES.len()) {
            return Next::Done;
        }
        self.last_seen = Some(note);
        Next::LookAgainIn(CHECK_PAUSES[self.checks.min(CHECK_PAUSES.len() - 1)])
    }

    /// Logs `error` if it is the job's first or is final, and says whether to try again.
    fn fail(&mut self, error: StoreError) -> Next {
        let is_final = matches!(error, StoreError::WouldOverwrite(_));
        if self.failures == 0 || is_final {
            log::warn!("cannot tell the scheduler what {} has used: {error}", self.job);
        }
        if is_final { Next::Done } else { self.count_failure() }
    }

    /// Counts a look that has led nowhere, and gives the job up after too many.
    fn count_failure(&mut self) -> Next {
        self.failures += 1;
        if self.failures >= MAX_FAILURES { Next::Done } else { self.back_off() }
    }

    /// Returns a pause that is twice as long as the last one, up to the longest.
    fn back_off(&mut self) -> Next {
        self.pause = (self.pause * 2).min(LONGEST_PAUSE);
        Next::LookAgainIn(self.pause)
    }
}
