//! Waits for LSF's answer about a starting job to catch up with the job.
//!
//! `bjobs` is often answered by a copy of mbatchd that is some seconds old, which shows a job that has just started as
//! pending or not at all. All jobs that wait for that share one query, so that mbatchd is not asked once for each.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use engine::Engine;

use super::bjobs::Answers;
use super::commands::{CommandError, Commands};
use super::protocol::JobId;
use super::record::Record;
use crate::ffi;

/// How long a waiting job sleeps before it looks for a newer answer.
const PAUSE: Duration = Duration::from_millis(100);

/// The jobs that are waiting, and the last answer about them.
pub struct Waiting {
    /// The shortest time from one shared query's answer to the next query.
    interval: Duration,
    /// The job of each waiting call.
    ids: Mutex<Vec<JobId>>,
    /// The last shared query's answers, and when they came. It is locked while a query runs.
    latest: Mutex<(Instant, Answers)>,
}

impl Waiting {
    /// Makes an empty list of waiting jobs, about which LSF is asked at most once in `interval`.
    pub fn new(interval: Duration) -> Self {
        Self { interval, ids: Mutex::default(), latest: Mutex::new((Instant::now(), Answers::new())) }
    }

    /// Asks LSF about the job `id` until `is_current` accepts its record or `lag` has passed, and returns the last answer
    /// as [`Commands::job`] does. Only the first query is this job's own, and it is the only one if its answer is accepted.
    pub fn record(
        &self,
        id: JobId,
        is_current: impl Fn(&Record) -> bool,
        lag: Duration,
        commands: &Commands,
        engine: &Engine,
    ) -> Result<Option<Record>, CommandError> {
        let is_accepted =
            |answer: &Result<Option<Record>, _>| matches!(answer, Ok(Some(record)) if is_current(record));
        let mut answer = commands.job(id, engine);
        if is_accepted(&answer) {
            return answer;
        }
        let (began, lag) = (Instant::now(), engine.time_for(lag));
        ffi::lock(&self.ids).push(id);
        while !is_accepted(&answer) && began.elapsed() < lag {
            std::thread::sleep(PAUSE);
            let mut latest = ffi::lock(&self.latest);
            if latest.0.max(began).elapsed() >= self.interval {
                let ids = ffi::lock(&self.ids).iter().copied().collect();
                let answers = commands.jobs(&ids, engine);
                *latest = (Instant::now(), answers);
            }
            if let Some(record) = latest.1.get(&id).filter(|_| latest.0 > began) {
                answer = Ok(record.clone());
            }
        }
        let mut ids = ffi::lock(&self.ids);
        if let Some(position) = ids.iter().position(|&other| other == id) {
            ids.swap_remove(position);
        }
        answer
    }
}
