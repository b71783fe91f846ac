//! Asks LSF about the jobs in the ledger, and tells the engine which of them are over.

use std::time::Duration;

use engine::ledger::{Entry, Marker};
use engine::{Engine, JobState, Refusal};
use kernel::process;
use model::inventory::UnitRef;

use super::bjobs::{Bjobs, Location, Record};
use super::protocol::JobId;
use super::{SCHEDULER, daemons, granting, has_lost_its_first_process, resources};

/// How old LSF's answer can be. `bjobs` may be answered by a copy of mbatchd that is up to 300 s old.
const OLDEST_ANSWER: Duration = Duration::from_secs(310);

/// What this host knows of a run by itself.
struct Run {
    age: Duration,
    has_lost_its_first_process: bool,
}

/// Asks LSF about the job of `entry`, if it is LSF's and holds units, and acts on the answer as [`audit_job`] does,
/// which can kill what an ended job left running. A failure is only logged.
pub fn audit(entry: &Entry, bjobs: &Bjobs, engine: &Engine) {
    let is_ours = entry.job.scheduler == SCHEDULER && entry.holds_units();
    if let Some(id) = entry.job.id.parse().ok().filter(|_| is_ours) {
        audit_job(id, entry, bjobs, engine)
            .unwrap_or_else(|error| log::warn!("cannot check job {id}: {error}"));
    }
}

/// Asks LSF about a job, ends it if it is over, or unknown and without a process, and notes what a running one holds
/// beyond its reservation. A job from before the installation is never killed. If it is over or did not ask for GPUs,
/// it is moved into the denial and leaves the ledger, which fails without sbatchd.
fn audit_job(id: JobId, entry: &Entry, bjobs: &Bjobs, engine: &Engine) -> Result<(), Refusal> {
    let record = bjobs.job(id, engine)?;
    let run = Run {
        age: if let Some(Marker::FirstProcess { started, .. }) = entry.job.marker {
            process::age(started)
        } else {
            Duration::ZERO
        },
        // Any process can claim to be the first of an unfenced job, so the one on record proves nothing.
        has_lost_its_first_process: entry.is_unfenced || has_lost_its_first_process(&entry.job),
    };
    // A job from before the installation can span hosts, and this one need not be its first.
    let locate = |record: &Record| match entry.is_unfenced && record.may_include_this_host() {
        true => Location::Here,
        false => record.location(),
    };
    let state = state_by_lsf(record.as_ref().map(|record| (record.stat.as_str(), locate(record))), &run);
    match (state, record) {
        (JobState::Running, Some(record)) if entry.is_unfenced && may_use_gpus(&record) => Ok(()),
        (JobState::Running | JobState::Ended, _) if entry.is_unfenced => {
            engine.deny_unfenced(
                entry,
                &daemons::sbatchd().ok_or(Refusal::blaming_node("sbatchd is not running"))?,
            )?;
            log::info!("{} has no claim to a GPU, so they are closed to it", entry.job);
            Ok(())
        }
        (JobState::Running, Some(record)) => follow_reservation(entry, &record, engine),
        (state, _) => engine.reconcile_job(entry, state),
    }
}

/// Judges a run by the state and location that LSF gives for its job, which are `None` if LSF does not know it. A job
/// that is unknown, pending or elsewhere has ended only if the run has lost its first process and is older than any
/// answer can be. Whatever is neither that, finished nor running here is unknown.
fn state_by_lsf(answer: Option<(&str, Location)>, run: &Run) -> JobState {
    match answer {
        Some(("DONE" | "EXIT", _)) => JobState::Ended,
        Some(("RUN" | "USUSP" | "SSUSP" | "UNKWN", Location::Here)) => JobState::Running,
        // These mean that the job has been requeued, unless the answer is from before this run began.
        None | Some(("PEND" | "PSUSP", _) | ("RUN" | "USUSP" | "SSUSP", Location::Elsewhere))
            if run.has_lost_its_first_process && run.age > OLDEST_ANSWER =>
        {
            JobState::Ended
        }
        _ => JobState::Unknown,
    }
}

/// Whether a job from before the installation may have asked for GPUs, going only by whether its requirement contains
/// `gpu` or `gres_` in any case.
fn may_use_gpus(record: &Record) -> bool {
    let requirement = record.effective_resreq.to_ascii_lowercase();
    ["gpu", "gres_"].iter().any(|word| requirement.contains(word))
}

/// Notes, in place of the last note, which of a job's units its reservation no longer covers, as after `bmod`, and logs
/// a change. They stay the job's, since it may have them open, but they leave the elim's total. A reservation that can
/// never be granted covers none.
fn follow_reservation(entry: &Entry, record: &Record, engine: &Engine) -> Result<(), Refusal> {
    let mut still_reserved = granting::reserved(record).unwrap_or_default();
    let is_unreserved = |held: &UnitRef| {
        let count = still_reserved.entry(resources::of_type(&held.unit.type_name)).or_default();
        count.checked_sub(1).map(|rest| *count = rest).is_none()
    };
    let unreserved: Vec<_> = entry.units().filter(is_unreserved).map(|held| held.unit.name.clone()).collect();
    if unreserved == entry.taken_back {
        return Ok(());
    }
    log::warn!("job {} holds these units beyond its reservation: [{}]", entry.job.id, unreserved.join(", "));
    engine.take_back(&entry.job, |_| unreserved)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_is_over_only_when_lsf_has_positively_said_so() {
        let run = |seconds, has_lost_its_first_process| Run {
            age: Duration::from_secs(seconds),
            has_lost_its_first_process,
        };
        let answers = || [None, Some(("PEND", Location::Unknown)), Some(("RUN", Location::Elsewhere))];
        for (run, expected) in [
            (run(9, true), JobState::Unknown),
            (run(999, false), JobState::Unknown),
            (run(999, true), JobState::Ended),
        ] {
            assert!(answers().into_iter().all(|answer| state_by_lsf(answer, &run) == expected));
        }
        let old = run(999, true);
        assert_eq!(state_by_lsf(Some(("RUN", Location::Unknown)), &old), JobState::Unknown);
        assert_eq!(state_by_lsf(Some(("ZOMBI", Location::Here)), &old), JobState::Unknown);
        assert_eq!(state_by_lsf(Some(("RUN", Location::Here)), &old), JobState::Running);
        assert_eq!(state_by_lsf(Some(("EXIT", Location::Unknown)), &run(9, false)), JobState::Ended);
    }
}
