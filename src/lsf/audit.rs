//! Asks LSF about the jobs in the ledger, and tells the engine which of them are over.

use std::time::Duration;

use engine::ledger::{Entry, Marker};
use engine::{Engine, JobState, Refusal};

use super::cluster::Cluster;
use super::protocol::JobId;
use super::record::{Location, Part, Record};
use super::{SCHEDULER, age_of, daemons, lacks_a_first_process, requirement};

/// How old LSF's answer can be. `bjobs` may be answered by a copy of mbatchd that is up to 300 s old.
const OLDEST_ANSWER: Duration = Duration::from_secs(310);

/// What this host knows of a run by itself.
struct Run {
    age: Duration,
    lacks_a_first_process: bool,
}

/// Asks LSF about those of `entries` that are its own and hold units, and acts on each answer as [`audit_job`] does,
/// which can kill what an ended job left running. A failure is only logged.
pub fn audit<'a>(entries: impl IntoIterator<Item = &'a Entry>, cluster: &Cluster, engine: &Engine) {
    let ours = entries.into_iter().filter(|entry| entry.job.scheduler == SCHEDULER && entry.holds_units());
    let ours: Vec<(JobId, _)> = ours.filter_map(|entry| Some((entry.job.id.parse().ok()?, entry))).collect();
    let answers = cluster.commands.jobs(&ours.iter().map(|(id, _)| *id).collect(), engine);
    for (id, entry) in ours {
        if let Some(record) = answers.get(&id) {
            audit_job(entry, record.as_ref(), cluster, engine).unwrap_or_else(|error| {
                log::warn!("cannot check whether job {id} is still running, so it keeps its units: {error}")
            });
        }
    }
}

/// Acts on LSF's `record` of one job. A job is ended if it is over, or if its state is unknown and it has no process.
/// For a running job, the ledger notes what it has reserved now.
///
/// A job from before the installation is never killed. If it is over or did not ask for GPUs, it is moved into the
/// denial and leaves the ledger. That fails if sbatchd is not running.
fn audit_job(
    entry: &Entry,
    record: Option<&Record>,
    cluster: &Cluster,
    engine: &Engine,
) -> Result<(), Refusal> {
    let has_start_time =
        matches!(entry.job.marker, Some(Marker::FirstProcess { .. } | Marker::UntilReleased));
    let run = Run {
        age: if has_start_time { age_of(&entry.job) } else { Duration::ZERO },
        // Any process can claim to be the first of an unfenced job, so the one on record proves nothing.
        lacks_a_first_process: entry.is_unfenced || lacks_a_first_process(&entry.job),
    };
    let answer = record.map(|record| match record.location() {
        // The processes of a job from before the installation are here, whatever LSF calls this host.
        Location::Unknown if entry.is_unfenced => {
            (record, Location::Here(Part { tasks: 1, is_first_host: true }))
        }
        location => (record, location),
    });
    let state = state_by_lsf(answer.map(|(record, location)| (record.stat.as_str(), location)), &run);
    match (state, answer) {
        (JobState::Running, Some((record, _))) if entry.is_unfenced && may_use_gpus(record) => Ok(()),
        (JobState::Running | JobState::Ended, _) if entry.is_unfenced => {
            engine.deny_unfenced(
                entry,
                &daemons::sbatchd().ok_or(Refusal::blaming_node("sbatchd is not running"))?,
            )?;
            log::info!(
                "{} started without a fence, and has ended or asked for no GPU, so the GPUs are now closed to it",
                entry.job
            );
            Ok(())
        }
        (JobState::Running, Some((record, Location::Here(part)))) => {
            follow_reservations(entry, record, part, cluster, engine)
        }
        (state, _) => engine.reconcile_job(entry, state),
    }
}

/// Returns the state of a run. `answer` is its job's state and location in LSF, or `None` if LSF does not know the job.
///
/// An answer that the job is unknown, pending or elsewhere may be out of date. So it means that the run has ended only
/// if the run lacks a first process and is older than any answer can be.
fn state_by_lsf(answer: Option<(&str, Location)>, run: &Run) -> JobState {
    match answer {
        Some(("DONE" | "EXIT", _)) => JobState::Ended,
        Some(("RUN" | "USUSP" | "SSUSP" | "UNKWN", Location::Here(_))) => JobState::Running,
        // These mean that the job has been requeued, unless the answer is from before this run began.
        None | Some(("PEND" | "PSUSP", _) | ("RUN" | "USUSP" | "SSUSP", Location::Elsewhere))
            if run.lacks_a_first_process && run.age > OLDEST_ANSWER =>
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

/// Notes what LSF has reserved for a job now, if that has changed, as after `bmod`, and logs the change. The job keeps
/// its units, since it may have them open, but those that are no longer reserved leave the elim's total. A requirement
/// whose form is refused reserves nothing.
fn follow_reservations(
    entry: &Entry,
    record: &Record,
    part: Part,
    cluster: &Cluster,
    engine: &Engine,
) -> Result<(), Refusal> {
    let amounts = requirement::amounts(&record.effective_resreq).unwrap_or_default();
    let reservations = cluster.reservations(&amounts, part, engine)?;
    match &entry.reservations {
        Some(before) if *before == reservations => return Ok(()),
        Some(_) => {
            log::warn!("job {} has changed its reservation, and keeps the units that it has", entry.job.id)
        }
        None => {}
    }
    engine.record_reservations(&entry.job, reservations, None)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_is_over_only_when_lsf_has_positively_said_so() {
        let run =
            |seconds, lacks_a_first_process| Run { age: Duration::from_secs(seconds), lacks_a_first_process };
        let answers = || [None, Some(("PEND", Location::Unknown)), Some(("RUN", Location::Elsewhere))];
        for (run, expected) in [
            (run(9, true), JobState::Unknown),
            (run(999, false), JobState::Unknown),
            (run(999, true), JobState::Ended),
        ] {
            assert!(answers().into_iter().all(|answer| state_by_lsf(answer, &run) == expected));
        }
        let (old, here) = (run(999, true), Location::Here(Part { tasks: 1, is_first_host: true }));
        assert_eq!(state_by_lsf(Some(("RUN", Location::Unknown)), &old), JobState::Unknown);
        assert_eq!(state_by_lsf(Some(("ZOMBI", here)), &old), JobState::Unknown);
        assert_eq!(state_by_lsf(Some(("RUN", here)), &old), JobState::Running);
        assert_eq!(state_by_lsf(Some(("EXIT", Location::Unknown)), &run(9, false)), JobState::Ended);
    }
}
