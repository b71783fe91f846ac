//! Sorts LSF's pending reasons into a lack of room, a policy that ends by itself or by a command, and all the rest.
//!
//! The phrases come from volclava 2.2 and from IBM's documentation. A site can reword IBM's in lsb.reasons, so one that
//! we do not know makes the answer unknown.

use super::doubts::Doubts;
use crate::cluster::policy::{Hindrance, Outlook};
use crate::cluster::request::PendingReason;
use crate::text::words::quoted;

/// Phrases, in lower case, of lines that give no reason: the job is yet to be looked at, or the line is a heading.
const NO_REASON: [&str; 4] = [
    "waiting for scheduling",
    "waiting for re-scheduling",
    "waiting for rescheduling",
    "candidate host pending reasons",
];
/// Phrases of the reasons that are about a host's resources or state, which we model ourselves.
const NO_ROOM: [&str; 20] = [
    "for reserving resource",
    "for resource reservation",
    "resource requirements not satisfied",
    "spanning requirement",
    "exclusive execution not satisfied",
    "running an exclusive job",
    "not enough job slot",
    "closed by lsf administrator",
    "host is locked",
    "dispatch windows closed",
    "load information unavailable",
    "lim is unreachable",
    "unable to reach",
    "not specified in job submission",
    "not usable to the queue",
    "not used by the queue",
    "not the same type",
    "threshold",
    "just started a job recently",
    "(mem) is low",
];
/// The whole reason for a host whose slots are all in use. Other limits end in the same words.
const HOST_IS_FULL: &str = "job slot limit reached";
/// Phrases of the reasons that hold a job back only for a time, or until someone releases it.
const POLICY: [&str; 7] = [
    "while pending",
    "has a specified start time",
    "job dependency condition not satisfied",
    "queue is inactivated",
    "has reached",
    "postponed",
    "system is not ready",
];

/// The phrase of the reason for a dependency that can no longer be met.
const FAILED_DEPENDENCY: &str = "never satisfied";

/// Returns what the pending reasons of the job `id` say that waiting will not end: a failed dependency, or a hold.
pub fn hindrances(id: &str, lines: &[String]) -> Vec<Hindrance> {
    let says = |phrase| lines.iter().any(|line| line.to_lowercase().contains(phrase));
    let failed = says(FAILED_DEPENDENCY).then(|| {
        Hindrance::new(Outlook::Never, "its dependency is invalid, or can no longer be met").with_fix(
            "If it can run without that job, drop the dependency",
            format!("bmod -wn {}", quoted(id)),
        )
    });
    let held = says("while pending").then(|| {
        Hindrance::new(Outlook::NeedsPerson, "it is held")
            .with_fix("Release it", format!("bresume {}", quoted(id)))
    });
    failed.into_iter().chain(held).collect()
}

/// Joins the `lines` of a job's pending reasons, or returns `None` if none of them gives a reason. The result is
/// `NoRoom` if all are about hosts' resources or states, and otherwise `Policy`. A line that we do not know is also
/// noted in `doubts`.
pub fn classify(lines: &[String], doubts: &mut Doubts) -> Option<PendingReason> {
    let mut texts = Vec::new();
    let mut is_policy = false;
    for line in lines {
        let lower = line.to_lowercase();
        let is_among = |phrases: &[&str]| phrases.iter().any(|phrase| lower.contains(phrase));
        if is_among(&NO_REASON) {
            continue;
        }
        if !is_among(&NO_ROOM) && !lower.starts_with(HOST_IS_FULL) {
            is_policy = true;
            if !is_among(&POLICY) {
                doubts.may_restrict("the cause that LSF gives");
            }
        }
        texts.push(line.trim_end_matches(';'));
    }
    let text = Some(texts.join("; ")).filter(|text| !text.is_empty())?;
    Some(if is_policy { PendingReason::Policy(text) } else { PendingReason::NoRoom(text) })
}
