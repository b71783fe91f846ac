//! Decides when a node that gpufence took out of service for a passing fault goes back.
//!
//! The scheduler's own reason or comment says whose the outage is: ours if it ends in [`RETURNS_BY_ITSELF`].
//! So an administrator takes an outage over by giving another reason.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::config::HealthConfig;
use crate::os::stored;

/// Starts each reason and comment that gpufence gives.
pub const PREFIX: &str = "gpufence: ";
/// Ends the reason of an outage that gpufence may end. `packaging/pbs_hook.py` has the same words.
pub const RETURNS_BY_ITSELF: &str = " (returns by itself)";

const HISTORY: &str = "/var/lib/gpufence/outages.json";
const FORMAT: u32 = 1;
const DAY_SECONDS: u64 = 86_400;

/// What is to become of a node that is out, and in which no fault is found now.
#[derive(Debug, PartialEq)]
pub enum Verdict {
    /// The fault has not stayed away for long enough.
    Wait,
    Resume,
    /// The node stays out with this reason, until a person resumes it.
    LeaveToAPerson(String),
}

/// Times are in seconds since 1970, since they must outlast a reboot.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct History {
    /// Whether the scheduler is known to have no outage of ours, so that it need not be asked.
    pub is_in_service: bool,
    /// The cause of a Slurm drain that must wait for a person, if another reason has stood in its way so far.
    pub untold: Option<String>,
    /// Whether such a cause has been the reason during this outage, so that a person has had it before them.
    pub has_told: bool,
    /// Whether Slurm had been asked for a reboot before we drained the node, and so not as `reboot ASAP`.
    pub had_reboot_request: bool,
    /// The reason of the outage, and since when no fault has been found.
    quiet: Option<(String, u64)>,
    resumed_at: Vec<u64>,
}

/// Returns the cause in `reason`, if that is the reason of an outage that gpufence may end.
pub fn passing_cause(reason: &str) -> Option<&str> {
    reason.strip_prefix(PREFIX)?.strip_suffix(RETURNS_BY_ITSELF)
}

impl History {
    pub fn load() -> Self {
        stored::load(HISTORY.as_ref(), FORMAT).ok().flatten().unwrap_or_default()
    }

    /// Loads the history, lets `change` act on it, and saves it if that has changed it.
    pub fn update<T>(change: impl FnOnce(&mut Self) -> T) -> T {
        let before = Self::load();
        let mut history = before.clone();
        let outcome = change(&mut history);
        if history != before {
            stored::save(HISTORY.as_ref(), FORMAT, &history).unwrap_or_else(|error| log::error!("{error}"));
        }
        outcome
    }

    /// Notes that a fault has shown, which starts the wait anew.
    pub fn note_fault(&mut self) {
        self.quiet = None;
    }

    /// Notes that no fault has shown in a node that is out for `cause`, and says what follows.
    pub fn note_no_fault(&mut self, cause: &str, config: &HealthConfig) -> Verdict {
        self.judge(cause, config, SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs())
    }

    fn judge(&mut self, cause: &str, config: &HealthConfig, now: u64) -> Verdict {
        if !config.auto_resume {
            return Verdict::LeaveToAPerson(format!("{PREFIX}{cause}"));
        }
        self.resumed_at.retain(|&time| now.abs_diff(time) < DAY_SECONDS);
        if self.resumed_at.len() >= config.resumes_per_day() {
            // The person who resumes it starts the count anew.
            (self.quiet, self.resumed_at) = (None, Vec::new());
            return Verdict::LeaveToAPerson(format!(
                "{PREFIX}it keeps failing, so it waits for a person: {cause}"
            ));
        }
        let same_outage = self.quiet.take().filter(|(known, since)| known == cause && *since <= now);
        let since = same_outage.map_or(now, |(_, since)| since);
        if now - since < config.resume_after_seconds() {
            self.quiet = Some((cause.to_owned(), since));
            return Verdict::Wait;
        }
        self.resumed_at.push(now);
        Verdict::Resume
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fault_must_stay_away_for_the_whole_wait() {
        let (mut history, config) = (History::default(), HealthConfig::default());
        assert_eq!([0, 299].map(|now| history.judge("hot", &config, now)), [Verdict::Wait, Verdict::Wait]);
        history.note_fault();
        assert_eq!(history.judge("hot", &config, 400), Verdict::Wait);
        assert_eq!(history.judge("silent", &config, 700), Verdict::Wait);
        assert_eq!(history.judge("silent", &config, 1000), Verdict::Resume);
    }

    #[test]
    fn a_fourth_outage_within_a_day_waits_for_a_person() {
        let config = HealthConfig::default();
        let resumes = |hours_apart: u64| {
            let mut history = History::default();
            [0, 1, 2, 3].map(|outage| {
                let start = outage * hours_apart * 3600;
                history.judge("hot", &config, start) == Verdict::Wait
                    && history.judge("hot", &config, start + 300) == Verdict::Resume
            })
        };
        assert_eq!((resumes(1), resumes(9)), ([true, true, true, false], [true; 4]));
    }

    #[test]
    fn only_a_reason_with_both_of_our_marks_is_ours_to_end() {
        assert_eq!(passing_cause("gpufence: gpu0: hot (returns by itself)"), Some("gpu0: hot"));
        assert_eq!(["gpufence: gpu0: hot", "hot (returns by itself)"].map(passing_cause), [None, None]);
    }
}
