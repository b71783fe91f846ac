//! Explains the reason that Slurm gives for not starting a job, and what holds, dependencies, a time to begin and an
//! array's throttle mean for it.

use super::record::Record;
use super::site::Site;
use super::time::Moment;
use crate::cluster::policy::{Hindrance, Outlook};
use crate::cluster::request::PendingReason;
use crate::text::words::{counted, quoted, some_of};

/// How a job's `Reason` begins if Slurm looked for nodes and found none. Any other reason is policy.
const NO_ROOM: [&str; 4] = ["Resources", "ReqNodeNotAvail", "Nodes_required", "BadConstraints"];
/// How the reasons begin that [`lasting_hindrances`] or the ranking of jobs explains.
const EXPLAINED_ELSEWHERE: [&str; 6] =
    ["None", "Priority", "JobHeld", "Dependency", "BeginTime", "JobArrayTaskLimit"];
/// How some further reasons begin, with what each means.
const MEANINGS: [(&str, Outlook, &str); 20] = [
    ("PartitionTimeLimit", Outlook::Never, "its time limit is longer than its partition allows"),
    (
        "PartitionNodeLimit",
        Outlook::Unclear,
        "its partition does not allow that many nodes, or has too few that are up",
    ),
    ("PartitionDown", Outlook::NeedsPerson, "its partition is down"),
    ("PartitionInactive", Outlook::NeedsPerson, "its partition is inactive"),
    ("MaxMemPerLimit", Outlook::Never, "it asks for more memory than its partition allows"),
    ("AccountNotAllowed", Outlook::Never, "its partition does not admit its account"),
    ("Job's_account_not_permitted", Outlook::Never, "its partition does not admit its account"),
    ("QOSNotAllowed", Outlook::Never, "its partition does not admit its QOS"),
    ("Job's_QOS_not_permitted", Outlook::Never, "its partition does not admit its QOS"),
    ("uid_", Outlook::Never, "its partition does not admit its owner's groups"),
    ("InvalidQOS", Outlook::Never, "its QOS does not exist, or its owner may not use it"),
    ("ReservationDeleted", Outlook::Never, "its reservation has been deleted"),
    ("DeadLine", Outlook::Never, "it can no longer end by its deadline"),
    ("BadConstraints", Outlook::Unclear, "Slurm has found no nodes that could ever run it"),
    ("Reservation", Outlook::Queued, "its reservation has not begun, or is full"),
    ("Licenses", Outlook::Passes, "its licences are in use"),
    ("Cleaning", Outlook::Passes, "its last run is still being cleaned up"),
    ("Prolog", Outlook::Passes, "its prolog is still running"),
    ("SchedDefer", Outlook::Queued, "Slurm has not yet looked at it"),
    ("BurstBuffer", Outlook::Passes, "its burst buffer is not ready"),
];
/// How many jobs we follow from one dependency to the next.
const MAX_CHAIN: usize = 1000;

/// Sorts a job's reason, if it has one, into a lack of room or policy.
pub fn classify(reason: &str) -> Option<PendingReason> {
    match reason {
        "" | "None" => None,
        _ if is_lack_of_room(reason) => Some(PendingReason::NoRoom(reason.to_owned())),
        _ => Some(PendingReason::Policy(reason.to_owned())),
    }
}

/// Whether Slurm has looked for nodes for a job with this reason, and found none.
pub fn is_lack_of_room(reason: &str) -> bool {
    NO_ROOM.iter().any(|start| reason.starts_with(start))
}

/// Whether the reason names a limit of a QOS or an association.
pub fn is_about_accounting(reason: &str) -> bool {
    ["QOSMax", "QOSMin", "QOSGrp", "Assoc"].iter().any(|start| reason.starts_with(start))
        || (reason.starts_with("Max") && (reason.ends_with("PerAccount") || reason.ends_with("PerUser")))
}

/// Whether the reason says that the job's partition does not admit it.
pub fn is_about_access(reason: &str) -> bool {
    reason.ends_with("NotAllowed") || reason.contains("_permitted") || reason == "PartitionConfig"
}

/// Whether the reason names a limit, the access or the state of a partition, which we can work out if we have its record.
pub fn is_about_partition(reason: &str) -> bool {
    reason.starts_with("Partition") || reason == "MaxMemPerLimit" || is_about_access(reason)
}

/// Returns what a reason means when we have no figures for it, or `None` if other parts of the answer explain it.
pub fn meaning(reason: &str) -> Option<Hindrance> {
    let known =
        MEANINGS.iter().find(|(start, ..)| reason.starts_with(start) && reason != "ReservationInvalid");
    if let Some(&(_, outlook, cause)) = known {
        return Some(Hindrance::new(outlook, cause));
    }
    if reason.is_empty()
        || is_lack_of_room(reason)
        || is_hold(reason)
        || EXPLAINED_ELSEWHERE.iter().any(|start| reason.starts_with(start))
    {
        return None;
    }
    if !is_about_accounting(reason) {
        return Some(Hindrance::new(
            Outlook::Unclear,
            "Slurm holds it back for a cause that gpufence does not model",
        ));
    }
    let source = if reason.starts_with("Assoc") { "account" } else { "QOS" };
    Some(if reason.starts_with("QOSMin") {
        Hindrance::new(Outlook::Never, "it asks for less than its QOS requires of a job")
    } else if reason.contains("WallDuration") {
        Hindrance::new(Outlook::Never, format!("its time limit is longer than its {source} allows"))
    } else if reason.trim_end_matches("Limit").ends_with("PerJob") || reason.ends_with("PerNode") {
        Hindrance::new(Outlook::Never, format!("it asks for more than its {source} allows one job"))
    } else if reason.contains("Jobs") || reason.contains("JobLimit") {
        Hindrance::new(Outlook::Passes, format!("its {source} allows no more jobs at once"))
    } else {
        let figures = "whose figures gpufence does not have, so the job may exceed it by itself";
        Hindrance::new(Outlook::AtLimit, format!("it has reached a limit of its {source}, {figures}"))
    })
}

/// Returns the command that lowers a job's time limit to its partition's, for when we do not know that limit.
pub fn time_limit_of_partition(job: &Record, partition: &str) -> String {
    let ask = format!("sinfo --noheader --format=%l {}", quoted(&format!("--partition={partition}")));
    format!("{} timelimit=\"$({ask})\"", update_command(job))
}

/// Returns the start of the command that changes a job. For an array it changes all the tasks that have not started.
pub fn update_command(job: &Record) -> String {
    format!("scontrol update {}", quoted(&format!("jobid={}", id_for_commands(job))))
}

/// Returns the id by which Slurm's commands reach just this record. The bare id of an array would reach its running
/// tasks too, and a shorter time limit could end them.
pub fn id_for_commands(job: &Record) -> String {
    let (Some(array), Some(tasks)) = (job.get("ArrayJobId"), job.get("ArrayTaskId")) else {
        return job.get("JobId").unwrap_or_default().to_owned();
    };
    let tasks = tasks.split('%').next().unwrap_or_default();
    // In saved output a long list may be cut short with dots. The command then reaches only the tasks that are shown.
    let tasks = tasks.rsplit_once(',').filter(|_| tasks.ends_with("...")).map_or(tasks, |(whole, _)| whole);
    if tasks.contains(['-', ',']) { format!("{array}_[{tasks}]") } else { format!("{array}_{tasks}") }
}

/// Whether a job in this state waits to start. Slurm shows some held and requeued jobs under states of their own.
pub fn is_pending(state: &str) -> bool {
    ["PENDING", "REQUEUED", "REQUEUE_HOLD", "SPECIAL_EXIT", "RESV_DEL_HOLD"].contains(&state)
}

/// Whether a job with this reason is held.
fn is_hold(reason: &str) -> bool {
    reason.starts_with("JobHeld")
        || reason == "JobHoldMaxRequeue"
        || reason.ends_with("_held")
        || reason.contains("held_state")
}

/// Whether a job with this reason competes for nodes at present.
pub fn is_competing(reason: &str) -> bool {
    ["", "None", "Priority", "InvalidAccount", "SchedDefer"].contains(&reason)
        || (is_lack_of_room(reason) && reason != "BadConstraints")
}

/// Returns the hindrances that no change to the job's size, time limit or partition would remove.
pub fn lasting_hindrances(job: &Record, site: &Site) -> Vec<Hindrance> {
    [hold(job), dependency(job, site), begin_time(job, site), throttle(job, site)]
        .into_iter()
        .flatten()
        .collect()
}

/// Explains a hold.
fn hold(job: &Record) -> Option<Hindrance> {
    let is_held_by_state =
        job.get("JobState").is_some_and(|state| state.ends_with("_HOLD") || state == "SPECIAL_EXIT");
    let (cause, who) =
        match job.get("Reason").or(Some("")).filter(|reason| is_held_by_state || is_hold(reason))? {
            "JobHeldUser" => ("it is held, and its owner can release it", "Release it"),
            "JobHeldAdmin" => {
                ("it is held, and only an administrator can release it", "As an administrator, release it")
            }
            _ => ("Slurm has requeued and held it", "Release it, once the cause of the requeue is gone"),
        };
    let release = format!("scontrol release {}", quoted(&id_for_commands(job)));
    Some(Hindrance::new(Outlook::NeedsPerson, cause).with_fix(who, release))
}

/// Splits a job's dependencies, such as `afterok:8(failed),after:9(unfulfilled)`.
fn terms_of(dependency: &str) -> impl Iterator<Item = &str> {
    dependency.split([',', '?']).filter(|term| !term.is_empty())
}

/// Explains a job's dependencies. Terms that are joined by `?` are alternatives.
fn dependency(job: &Record, site: &Site) -> Option<Hindrance> {
    let reason = job.get("Reason").unwrap_or_default();
    let text = job.get("Dependency").or(reason.starts_with("Dependency").then_some("another job"))?;
    let (failed, open): (Vec<_>, Vec<_>) = terms_of(text).partition(|term| term.ends_with("(failed)"));
    let bare = |terms: &[&'_ str]| {
        Vec::from_iter(terms.iter().map(|term| term.split('(').next().unwrap_or_default().to_owned()))
    };
    if reason == "DependencyNeverSatisfied"
        || (!failed.is_empty() && (open.is_empty() || !text.contains('?')))
    {
        let (lost, kept) =
            if failed.is_empty() { (bare(&open), Vec::new()) } else { (bare(&failed), bare(&open)) };
        let drop = format!("{} {}", update_command(job), quoted(&format!("dependency={}", kept.join(","))));
        let cause = format!("its dependency {} has failed, and can no longer be met", some_of(&lost));
        return Some(
            Hindrance::new(Outlook::Never, cause)
                .with_fix("If it can run without that job, drop the dependency", drop),
        );
    }
    let cause = format!("it depends on {}", some_of(&bare(&open)));
    Some(match stuck_ancestor(text, site) {
        Some((id, outlook, state)) => Hindrance::new(outlook, format!("{cause}, and job {id} {state}")),
        None => Hindrance::new(Outlook::Passes, cause),
    })
}

/// Follows dependencies that must all be met, and returns the first job on the way that will not start by itself, with
/// what that means for the job that we began with and words for its state.
fn stuck_ancestor(dependency: &str, site: &Site) -> Option<(u64, Outlook, &'static str)> {
    let mut lists = vec![(dependency, true)];
    for _ in 0..MAX_CHAIN {
        let (list, needs_success) = lists.pop()?;
        for (kind, rest) in
            terms_of(list).filter(|_| !list.contains('?')).filter_map(|term| term.split_once(':'))
        {
            let id = rest.split(['(', '_', '+']).next().and_then(|id| id.parse().ok());
            let Some((&id, job)) = id.and_then(|id| site.others.pending.get_key_value(&id)) else { continue };
            // Cancelling the stuck job meets any other kind of dependency.
            let needs_success = needs_success && kind == "afterok";
            let is_hopeless = &*job.reason == "DependencyNeverSatisfied"
                || meaning(&job.reason).is_some_and(|meaning| {
                    meaning.outlook == Outlook::Never && !job.partitions.contains(',')
                });
            if is_hopeless {
                return Some((
                    id,
                    if needs_success { Outlook::Never } else { Outlook::NeedsPerson },
                    "can never start",
                ));
            } else if is_hold(&job.reason) {
                return Some((id, Outlook::NeedsPerson, "is held"));
            }
            lists.push((&job.dependency, needs_success));
        }
    }
    None
}

/// Explains a time before which the job may not begin.
fn begin_time(job: &Record, site: &Site) -> Option<Hindrance> {
    job.get("Reason").filter(|&reason| reason == "BeginTime")?;
    let time = job.get("EligibleTime").and_then(Moment::parse).map(|time| time.describe(site.now));
    Some(Hindrance::new(
        Outlook::Passes,
        format!("it may not begin before {}", time.as_deref().unwrap_or("a set time")),
    ))
}

/// Explains an array's limit on the tasks that run at once.
fn throttle(job: &Record, site: &Site) -> Option<Hindrance> {
    let (array, max) =
        (job.number("ArrayJobId").ok().flatten(), job.number("ArrayTaskThrottle").ok().flatten());
    let running = site.others.started.iter().filter(|task| array.is_some() && task.array == array);
    let running: Vec<_> = running.map(|task| task.id.to_string()).collect();
    if job.get("Reason") != Some("JobArrayTaskLimit")
        && max.is_none_or(|max| max == 0 || (running.len() as u64) < max)
    {
        return None;
    }
    let (Some(array), Some(max)) = (array, max) else {
        return Some(Hindrance::new(Outlook::Passes, "its array may run no more tasks at once"));
    };
    let which =
        if running.is_empty() { String::new() } else { format!(" (running now: {})", some_of(&running)) };
    let raise = format!("scontrol update jobid={array} arraytaskthrottle={}", max.saturating_mul(2));
    let cause = format!("its array may run {} at once{which}", counted(max, "task"));
    Some(Hindrance::new(Outlook::Passes, cause).with_fix("To let more tasks run at once", raise))
}
