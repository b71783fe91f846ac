//! Converts the attributes of a PBS job into a request.

use std::collections::{BTreeMap, BTreeSet};

use super::fixes::PbsFixWriter;
use super::records::Attributes;
use super::resources::{Meaning, Resources};
use super::rules;
use crate::cluster::error::{PbsError, Result};
use crate::cluster::fit::{Load, Scenario};
use crate::cluster::model::{Exclusivity, Node};
use crate::cluster::policy::{Hindrance, Outlook};
use crate::cluster::request::{Arrangement, Chunk, Condition, Job, PendingReason, Request, Scope, Test};
use crate::cluster::resource::Resource;

/// The most chunks that we accept in a `select`, so that fitting takes a bounded time.
const MAX_CHUNKS: usize = 4096;
/// The settings in a chunk that only say how to start processes, and so do not affect where it fits.
const LAUNCH_SETTINGS: [&str; 2] = ["mpiprocs", "ompthreads"];
/// The phrases in a job's comment which mean that the scheduler found no room. Any other comment is policy.
pub const NO_ROOM_COMMENTS: [&str; 6] = [
    "Insufficient amount of resource",
    "Host set",
    "Not enough",
    "No available resources",
    "Node is in",
    "exclusive node",
];

/// The attributes with which a vnode is set aside for one queue, and for the queues of one of several schedulers.
pub const BINDINGS: [&str; 2] = ["queue", "partition"];

/// The cluster's settings, which affect a job but do not appear in the job's own attributes.
pub struct Site<'a> {
    pub resources: &'a Resources<'a>,
    pub queues: &'a BTreeMap<String, Attributes>,
    pub server: Option<&'a Attributes>,
}

/// Parses a word of a job's `place` or a vnode's `sharing`. Returns `None` if it is not about exclusivity.
pub fn parse_exclusivity(word: &str) -> Option<Exclusivity> {
    match word {
        "shared" => Some(Exclusivity::Shared),
        "excl" => Some(Exclusivity::Part),
        "exclhost" => Some(Exclusivity::Node),
        _ => None,
    }
}

/// Converts a job's attributes, with the defaults of its queue and the server. A job that is held, or whose start time
/// has not come, counts as waiting because of policy, as does one whose queue or scheduler is stopped. Fails if the job
/// has no state or its `select` is invalid.
pub fn parse_job(id: &str, job: &Attributes, site: &Site, nodes: &[Node]) -> Result<Job> {
    let queue = site.queues.get(job.get("queue").unwrap_or_default());
    // Only managers can see `schedselect`, which is the job's `select` with the defaults added.
    let select = job.get("schedselect").or(job.get("Resource_List.select")).unwrap_or("1");
    let request = parse_request(job, select, queue, site, nodes)?;
    let mut policy = rules::policy_for(id, job, queue, site);
    // PBS says the same of a job that needs a vnode or a GPU which is out of service, and then we say that ourselves.
    if job.get("comment").is_some_and(|comment| comment.starts_with("Can Never Run"))
        && fits_when_idle(&request, nodes)
    {
        policy.hindrances.push(Hindrance::new(
            Outlook::Unclear,
            "the vnodes could run it, but PBS has marked it as a job that can never run",
        ));
    }

    let is_scheduling = !site.server.is_some_and(|server| server.is("scheduling", "False"));
    let because = |text: &str| Some(PendingReason::Policy(text.to_owned()));
    let (not_waiting, pending_reason) = match job.get("job_state").ok_or(PbsError::NoJobState)? {
        "H" => (None, because(&format!("it is held (Hold_Types={})", job.get("Hold_Types").unwrap_or("?")))),
        "W" => (None, because("its start time has not come")),
        "Q" | "B" | "T" if queue.is_some_and(|queue| queue.is("started", "False")) => {
            (None, because("its queue is not started"))
        }
        "Q" | "B" | "T" if !is_scheduling => (None, because("scheduling is turned off")),
        "Q" | "B" | "T" => (None, reason_from_comment(job)),
        "R" => (Some("is running".to_owned()), None),
        state => (Some(format!("is in state {state}")), None),
    };
    let is_in_chunk = |name: &str| {
        let chunk = &request.chunks[0];
        ["ncpus", "mem", "nchunk", &site.resources.names.count_resource.0].contains(&name)
            || chunk.amounts.keys().any(|resource| resource.name() == Some(name))
            || chunk.conditions.iter().any(|condition| condition.key == name)
    };
    let kept_settings = select
        .split(':')
        .filter(|setting| setting.split_once('=').is_some_and(|(name, _)| !is_in_chunk(name)));
    let fix_writer = PbsFixWriter {
        job_id: id.to_owned(),
        count_resource: site.resources.names.count_resource.0.clone(),
        kept_settings: kept_settings.map(str::to_owned).collect(),
        is_scheduling,
    };
    Ok(Job {
        name: id.to_owned(),
        not_waiting,
        request,
        pending_reason,
        policy,
        fix_writer: Box::new(fix_writer),
    })
}

/// Whether the request fits once all jobs have ended, on the vnodes and GPUs that are in service.
fn fits_when_idle(request: &Request, nodes: &[Node]) -> bool {
    !Scenario::default().with_load(Load::Idle).fit(&Vec::from_iter(nodes), request).is_refused()
}

/// Returns the comment of a queued job as its reason for waiting, or `None` if it is missing or empty. The reason is
/// `NoRoom` if it has one of the phrases in [`NO_ROOM_COMMENTS`], and otherwise `Policy`.
fn reason_from_comment(job: &Attributes) -> Option<PendingReason> {
    let comment = job.get("comment").filter(|comment| !comment.is_empty())?.to_owned();
    let found_no_room = NO_ROOM_COMMENTS.iter().any(|phrase| comment.contains(phrase));
    Some(if found_no_room { PendingReason::NoRoom(comment) } else { PendingReason::Policy(comment) })
}

/// Works out what a job asks for from its `select` and `place`, and notes what it uses that we do not model. `queue` is
/// its queue, if that was in the input. Unless the job has `schedselect`, the queue's and the server's chunk defaults
/// are added. Fails if a count or amount is invalid, or there are too many chunks.
fn parse_request(
    job: &Attributes,
    select: &str,
    queue: Option<&Attributes>,
    site: &Site,
    nodes: &[Node],
) -> Result<Request> {
    if select.split('+').count() > MAX_CHUNKS {
        return Err(PbsError::TooManyChunks { limit: MAX_CHUNKS }.into());
    }
    let queue_name = job.get("queue").unwrap_or_default();
    let select_has_defaults = job.get("schedselect").is_some();
    let mut defaults = BTreeMap::from([("ncpus", "1")]);
    if !select_has_defaults {
        defaults
            .extend(site.server.into_iter().chain(queue).flat_map(|source| source.below("default_chunk.")));
    }
    let bindings = bindings(queue_name, queue, nodes);
    let mut undefined = BTreeSet::new();
    let chunks = select
        .split('+')
        .map(|text| parse_chunk(text, defaults.clone(), bindings.clone(), site.resources, &mut undefined));
    let chunks: Vec<_> = chunks.collect::<Result<_>>()?;
    let ignored = job.get("comment").and_then(|comment| find_ignored_resource(&chunks, comment, nodes));

    let place: Vec<_> = job.get("Resource_List.place").unwrap_or_default().split(':').collect();
    let arrangement = if place.contains(&"pack") {
        Arrangement::OneNode
    } else if place.contains(&"scatter") {
        Arrangement::NodeEach
    } else {
        Arrangement::Free
    };
    let is_reservation =
        queue_name.strip_prefix(['R', 'S', 'M']).is_some_and(|number| number.parse::<u64>().is_ok());
    let unmodelled = [
        (!select_has_defaults && queue.is_none(), "its queue's defaults (add the output of `qstat -Qf`)"),
        (place.iter().any(|word| word.starts_with("group=")), "the grouping in its place="),
        (queue.is_some_and(|queue| queue.get("node_group_key").is_some()), "its queue's placement sets"),
        (place.contains(&"vscatter"), "place=vscatter"),
        (select.contains("aoe=") || select.contains("eoe="), "provisioning"),
        (queue.is_some_and(|queue| queue.is("queue_type", "Route")), "the queue to which it is routed"),
        (is_reservation, "a reservation"),
    ];
    Ok(Request {
        chunks,
        arrangement,
        exclusivity: place.iter().find_map(|word| parse_exclusivity(word)),
        unmodelled: unmodelled
            .into_iter()
            .filter(|&(is_used, _)| is_used)
            .map(|(_, what)| what.to_owned())
            .chain(undefined.into_iter().map(|name| {
                format!("how PBS counts {name:.60} (add the output of `qmgr -c 'list resource'`)")
            }))
            .collect(),
        may_overbook: is_reservation.then(|| "it may use the resources of its reservation".to_owned()),
        never_depends_on: ignored
            .map(|name| format!("whether the scheduler looks at {name:.60}, which no vnode has")),
        ..Request::default()
    })
}

/// Returns the conditions that limit a queue's jobs to the vnodes they may use: those assigned to the queue if there
/// are any, and otherwise those assigned to no queue. With several schedulers, they must also be in its partition.
pub fn bindings(queue_name: &str, queue: Option<&Attributes>, nodes: &[Node]) -> Vec<Condition> {
    let parts = || nodes.iter().flat_map(|node| &node.parts);
    let has_own = parts().any(|part| part.label_values("queue").any(|name| name == queue_name));
    let of_queue = if has_own {
        Condition::one_of("queue", [queue_name])
    } else {
        Condition::new("queue", Test::Absent)
    };
    let of_partition = queue.map(|queue| match queue.get("partition") {
        Some(name) => Condition::one_of("partition", [name]),
        None => Condition::new("partition", Test::Absent),
    });
    [of_queue].into_iter().chain(of_partition).collect()
}

/// Finds a resource that the chunks ask for and no vnode has, although the job's `comment` blames a lack of another.
/// The scheduler looks only at the resources in its own list, which users cannot read.
fn find_ignored_resource(chunks: &[Chunk], comment: &str, nodes: &[Node]) -> Option<String> {
    let parts = || nodes.iter().flat_map(|node| &node.parts);
    let labels = chunks.iter().flat_map(|chunk| &chunk.conditions).map(|condition| condition.key.as_str());
    let amounts = chunks.iter().flat_map(|chunk| chunk.amounts.keys()).filter_map(Resource::name);
    let names: BTreeSet<_> = labels.filter(|key| !BINDINGS.contains(key)).chain(amounts).collect();
    let is_absent = |name: &str| {
        parts().all(|part| {
            part.label_values(name).next().is_none() && part.stock.keys().all(|own| own.name() != Some(name))
        })
    };
    let blames_another =
        |name: &str| comment.starts_with("Not Running: Insufficient") && !comment.contains(name);
    names.into_iter().find(|name| blames_another(name) && is_absent(name)).map(str::to_owned)
}

/// Parses one chunk of a `select`, such as `2:ncpus=4:ngpus=1`, into amounts and conditions, which follow the given
/// `conditions`. `settings` holds the defaults, which the text overrides. Launch settings, `aoe` and `eoe` are dropped,
/// and so are numbers whose meaning we do not know, whose names are added to `undefined`. Fails if the count or an
/// amount is invalid.
pub fn parse_chunk<'a>(
    text: &'a str,
    mut settings: BTreeMap<&'a str, &'a str>,
    conditions: Vec<Condition>,
    resources: &Resources,
    undefined: &mut BTreeSet<&'a str>,
) -> Result<Chunk> {
    let mut count = settings.remove("nchunk").and_then(|count| count.parse().ok()).unwrap_or(1);
    for word in text.split(':') {
        match word.split_once('=') {
            Some((name, value)) => _ = settings.insert(name.trim(), value.trim_matches(['"', '\'', ' '])),
            None => {
                count = word
                    .trim()
                    .parse()
                    .map_err(|cause| PbsError::InvalidChunkCount { text: word.to_owned(), cause })?
            }
        }
    }
    let mut chunk = Chunk { count, conditions, ..Chunk::default() };
    for (name, value) in settings
        .into_iter()
        .filter(|(name, _)| !LAUNCH_SETTINGS.contains(name) && !["aoe", "eoe"].contains(name))
    {
        match resources.interpret(name, value)? {
            Meaning::Amount(resource, amount) => _ = chunk.amounts.insert(resource, amount),
            Meaning::Undefined(_) => _ = undefined.insert(name),
            // A vnode without the resource has none of it, which is enough for a job that asks for none.
            Meaning::Number(least) if least <= 0.0 => {}
            Meaning::Number(least) => {
                chunk.conditions.push(Condition::new(name, Test::AtLeast(least, value.to_owned())))
            }
            // PBS treats an unset boolean as false, so a vnode need only not have it true.
            Meaning::Label(value) if value == "False" => {
                chunk.conditions.push(Condition::new(name, Test::NotIn(["True".to_owned()].into())))
            }
            Meaning::Label(value) => {
                let scope = match name {
                    "vnode" | "gpu_id" => Scope::Part,
                    _ if name == resources.names.type_resource.0 => Scope::GpuType,
                    _ => Scope::Node,
                };
                chunk.conditions.push(Condition { scope, ..Condition::one_of(name, [value.as_str()]) });
            }
        }
    }
    Ok(chunk)
}
