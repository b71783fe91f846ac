//! Says what holds, dependencies and the limits of its queue and the server mean for a PBS job.

use super::job::{NO_ROOM_COMMENTS, Site};
use super::records::Attributes;
use super::resources::parse_number;
use crate::cluster::policy::{Hindrance, Outlook, Policy};
use crate::text::words::quoted;

/// The phrases in a job's comment for the rules that hold it back only for a time, or that other code explains.
const PASSING_COMMENTS: [&str; 14] = [
    "has reached",
    "job limit",
    "interfere with",
    "too few free",
    "Insufficient amount of",
    "pack placement",
    "preempt enough",
    "conflict with",
    "edicated time",
    "will cross into",
    "primetime",
    "strict sorted order",
    "starving job",
    "Queue not started",
];

/// Returns the hindrances of the job `id`, and its expected start if the scheduler has made an estimate.
pub fn policy_for(id: &str, job: &Attributes, queue: Option<&Attributes>, site: &Site) -> Policy {
    let sources = [(queue, "its queue"), (site.server, "the server")];
    let limits = sources.into_iter().filter_map(|(source, name)| {
        exceeded_limit(job, source?, name).or_else(|| exhausted_resource(job, source?, name))
    });
    let stopped = [
        (queue.is_some_and(|queue| queue.is("started", "False")), "its queue is not started"),
        (site.server.is_some_and(|server| server.is("scheduling", "False")), "scheduling is turned off"),
    ];
    let stopped = stopped
        .into_iter()
        .filter(|&(is_so, _)| is_so)
        .map(|(_, cause)| Hindrance::new(Outlook::NeedsPerson, cause));
    let hindrances = hold(id, job).into_iter().chain(limits).chain(stopped).chain(from_comment(job));
    Policy { expected_start: job.get("estimated.start_time").map(str::to_owned), ..Policy::of(hindrances) }
}

/// Returns a hindrance if the comment of a queued job gives a cause that may never pass.
fn from_comment(job: &Attributes) -> Option<Hindrance> {
    let comment = job.get("comment").filter(|_| job.is("job_state", "Q"))?;
    let cause = comment.strip_prefix("Not Running: ")?;
    let is_known = NO_ROOM_COMMENTS.iter().chain(&PASSING_COMMENTS).any(|phrase| cause.contains(phrase));
    if cause.contains("would exceed") || cause.contains("limit reached on resource") {
        Some(Hindrance::new(Outlook::AtLimit, "it has reached a limit, which it may exceed by itself"))
    } else {
        (!is_known).then(|| {
            Hindrance::new(Outlook::Unclear, "PBS holds it back for a cause that gpufence does not model")
        })
    }
}

/// Explains a hold. PBS itself holds a job that depends on others, and deletes it if they fail.
fn hold(id: &str, job: &Attributes) -> Option<Hindrance> {
    let kinds = job.get("Hold_Types").filter(|_| job.is("job_state", "H"))?;
    let release = format!("qrls -h {} {}", quoted(kinds), quoted(id));
    Some(match job.get("depend").filter(|depend| kinds.contains('s') && depend.contains("after")) {
        Some(depend) if kinds == "s" => {
            Hindrance::new(Outlook::Passes, format!("it depends on {depend:.200}"))
        }
        // Releasing the system's hold would start the job before those that it depends on.
        Some(_) => Hindrance::new(Outlook::NeedsPerson, "it is held, and depends on other jobs"),
        None => {
            let who = if kinds == "u" { "Release it" } else { "As a manager, release it" };
            Hindrance::new(Outlook::NeedsPerson, "it is held").with_fix(who, release)
        }
    })
}

/// Finds a resource of which the job alone asks for more than `source`, a queue or the server, has for all its jobs or
/// lets the job's owner use at once. `name` is what the user calls the source.
fn exceeded_limit(job: &Attributes, source: &Attributes, name: &str) -> Option<Hindrance> {
    let owner = job.get("Job_Owner").and_then(|owner| owner.split('@').next());
    job.below("Resource_List.").find_map(|(resource, asked)| {
        let need = parse_number(asked)?;
        let per_run = source.get(&format!("max_run_res.{resource}")).unwrap_or_default();
        let of_owner = owner.and_then(|owner| {
            limit_for(per_run, &format!("u:{owner}")).or(limit_for(per_run, "u:PBS_GENERIC"))
        });
        let limits = [
            source.get(&format!("resources_available.{resource}")),
            limit_for(per_run, "o:PBS_ALL"),
            of_owner,
        ];
        let limit = limits
            .into_iter()
            .flatten()
            .find(|limit| parse_number(limit).is_some_and(|limit| limit < need))?;
        Some(Hindrance::new(
            Outlook::Never,
            format!("it asks for {resource}={asked}, and {name} allows {limit} at once"),
        ))
    })
}

/// Finds a resource of which running jobs leave too little for the job in `source`, a queue or the server.
fn exhausted_resource(job: &Attributes, source: &Attributes, name: &str) -> Option<Hindrance> {
    job.below("Resource_List.").find_map(|(resource, asked)| {
        let limit = source.get(&format!("resources_available.{resource}"))?;
        let used = source.get(&format!("resources_assigned.{resource}"))?;
        (parse_number(asked)? + parse_number(used)? > parse_number(limit)?).then(|| {
            let cause = format!(
                "it asks for {resource}={asked}, and jobs use {used} of the {limit} that {name} allows"
            );
            Hindrance::new(Outlook::Passes, cause)
        })
    })
}

/// Returns the value for `entity` in a list of limits such as `[u:PBS_GENERIC=4],[u:ann=8]`.
fn limit_for<'a>(limits: &'a str, entity: &str) -> Option<&'a str> {
    let mut entries =
        limits.split(',').filter_map(|entry| entry.trim_matches(['[', ']', ' ', '"']).split_once('='));
    entries.find(|(name, _)| name.trim() == entity).map(|(_, value)| value.trim())
}
