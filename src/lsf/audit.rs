//! Compares the ledger with what LSF says now, and ends the jobs that LSF has ended.

use std::time::Duration;

use super::bjobs::{Bjobs, Location, Record};
use super::{Outcome, daemons, granting, resources};
use crate::inventory::UnitRef;
use crate::ledger::{self, Entry, Scheduler, release};
use crate::os::process::{self, Process};

/// `bjobs` may be answered by a copy of mbatchd that is up to 300 s old, and does not know a younger run.
const OLDEST_ANSWER: Duration = Duration::from_secs(310);

#[derive(Debug, PartialEq)]
enum Standing {
    Running,
    Ended,
    Unknown,
}

/// What this host knows of a run by itself.
struct Run {
    age: Duration,
    has_lost_its_first_process: bool,
}

/// Kills what a job has left running if LSF says that it is over, and follows changes of its reservation.
pub fn audit(holder: &Entry, bjobs: &Bjobs) {
    let is_ours = holder.job.scheduler == Scheduler::Lsf && holder.holds_units();
    let Some(id) = holder.job.id.parse().ok().filter(|_| is_ours) else { return };
    let audited = || -> Outcome<()> {
        let record = bjobs.job(id)?;
        // Nothing of an unfenced job is killed, and any process can claim to be its first.
        let has_lost_its_first_process = holder.is_unfenced || holder.job.has_lost_its_witness();
        let run = Run { age: process::age(holder.job.run), has_lost_its_first_process };
        // A job from before the installation can span hosts, and this one need not be its first.
        let locate = |record: &Record| match holder.is_unfenced && record.may_include_this_host() {
            true => Location::Here,
            false => record.location(),
        };
        match (standing(record.as_ref().map(|record| (record.stat.as_str(), locate(record))), &run), record) {
            (Standing::Running, Some(record)) if holder.is_unfenced && may_use_gpus(&record) => Ok(()),
            (Standing::Running | Standing::Ended, _) if holder.is_unfenced => deny(holder),
            (Standing::Running, Some(record)) => follow_reservation(holder, &record),
            (Standing::Ended, _) => Ok(release::dismiss_run(holder).map(drop)?),
            _ => Ok(()),
        }
    };
    audited().unwrap_or_else(|error| log::warn!("cannot check job {id}: {error}"));
}

/// Judges a run by LSF's state and location for its job, which are `None` if LSF does not know the job.
fn standing(of_lsf: Option<(&str, Location)>, run: &Run) -> Standing {
    match of_lsf {
        Some(("DONE" | "EXIT", _)) => Standing::Ended,
        Some(("RUN" | "USUSP" | "SSUSP" | "UNKWN", Location::Here)) => Standing::Running,
        // The job may have been requeued, or the answer may be from before this run began.
        None | Some(("PEND" | "PSUSP", _) | ("RUN" | "USUSP" | "SSUSP", Location::Elsewhere))
            if run.has_lost_its_first_process && run.age > OLDEST_ANSWER =>
        {
            Standing::Ended
        }
        _ => Standing::Unknown,
    }
}

/// Whether a job from before the installation asked for GPUs, through `-gpu` or a resource of the site's.
fn may_use_gpus(record: &Record) -> bool {
    let requirement = record.effective_resreq.to_ascii_lowercase();
    ["gpu", "gres_"].iter().any(|word| requirement.contains(word))
}

/// Closes the GPUs to a job from before the installation that has no claim to any, and frees them.
fn deny(holder: &Entry) -> Outcome<()> {
    let sbatchd = daemons::sbatchd().ok_or("sbatchd is not running")?;
    ledger::host::deny_like(&sbatchd, &Process::families(&holder.live_leaders()))?;
    log::info!("{} has no claim to a GPU, so they are closed to it", holder.job);
    ledger::forget(&holder.job);
    Ok(())
}

/// Units that `bmod` has unreserved stay the job's, since it may have them open, and leave the elim's total.
fn follow_reservation(holder: &Entry, record: &Record) -> Outcome<()> {
    let mut left = granting::reserved(record).unwrap_or_default();
    let is_unreserved = |held: &UnitRef| {
        let count = left.entry(resources::of_type(&held.unit.type_name)).or_default();
        count.checked_sub(1).map(|rest| *count = rest).is_none()
    };
    let unreserved: Vec<_> =
        holder.units().filter(is_unreserved).map(|held| held.unit.name.clone()).collect();
    if unreserved != holder.taken_back {
        log::warn!(
            "job {} holds these units beyond its reservation: [{}]",
            holder.job.id,
            unreserved.join(", ")
        );
        ledger::amend(&holder.job, |entry| entry.taken_back = unreserved)?;
    }
    Ok(())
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
            (run(9, true), Standing::Unknown),
            (run(999, false), Standing::Unknown),
            (run(999, true), Standing::Ended),
        ] {
            assert!(answers().into_iter().all(|answer| standing(answer, &run) == expected));
        }
        let old = run(999, true);
        assert_eq!(standing(Some(("RUN", Location::Unknown)), &old), Standing::Unknown);
        assert_eq!(standing(Some(("ZOMBI", Location::Here)), &old), Standing::Unknown);
        assert_eq!(standing(Some(("RUN", Location::Here)), &old), Standing::Running);
        assert_eq!(standing(Some(("EXIT", Location::Unknown)), &run(9, false)), Standing::Ended);
    }
}
