//! A queued PBS job as a request.

use std::collections::BTreeMap;

use super::records::Attributes;
use super::resources::{Meaning, Resources};
use crate::cluster::input::Outcome;
use crate::cluster::model::{BarKind, Exclusivity, Node};
use crate::cluster::request::{
    Arrangement, Chunk, Condition, Cure, Dialect, Fix, Job, Objection, Request, Scope, Test,
};
use crate::cluster::resource::{CPU, Resource};
use crate::text::words::quoted;

const MAX_CHUNKS: usize = 4096;
/// They say how to start processes, and take nothing.
const NOT_PLACED: [&str; 2] = ["mpiprocs", "ompthreads"];
const COMMENTS_OF_ROOM: [&str; 6] = [
    "Insufficient amount of resource",
    "Host set",
    "Not enough",
    "No available resources",
    "Node is in",
    "exclusive node",
];

pub struct Site<'a> {
    pub resources: &'a Resources<'a>,
    pub queues: &'a BTreeMap<String, Attributes>,
    pub server: Option<&'a Attributes>,
    pub nodes: &'a [Node],
}

struct Commands {
    id: String,
    count_resource: String,
    /// The settings of the job's own chunk that take nothing.
    unplaced: Vec<String>,
    is_scheduling: bool,
}

pub fn exclusivity(word: &str) -> Option<Exclusivity> {
    match word {
        "shared" => Some(Exclusivity::Shared),
        "excl" => Some(Exclusivity::Part),
        "exclhost" => Some(Exclusivity::Node),
        _ => None,
    }
}

pub fn job(id: &str, job: &Attributes, site: &Site) -> Outcome<Job> {
    let queue_name = job.get("queue").unwrap_or_default();
    let queue = site.queues.get(queue_name);
    // Only managers see `schedselect`, which has the defaults added.
    let select = job.get("schedselect").or(job.get("Resource_List.select")).unwrap_or("1");
    let defaults = site.server.into_iter().chain(queue).flat_map(|source| source.below("default_chunk."));
    let defaults: BTreeMap<_, _> =
        [("ncpus", "1")].into_iter().chain(defaults.filter(|_| job.get("schedselect").is_none())).collect();
    if select.split('+').count() > MAX_CHUNKS {
        return Err(format!("its select has more than the limit of {MAX_CHUNKS} kinds of chunk"));
    }
    let has_own_vnodes = site
        .nodes
        .iter()
        .flat_map(|node| &node.parts)
        .any(|part| part.values("queue").any(|own| own == queue_name));
    let of_queue = if has_own_vnodes {
        Condition::one_of("queue", [queue_name])
    } else {
        Condition::new("queue", Test::Absent)
    };
    let chunks =
        select.split('+').map(|text| chunk(text, defaults.clone(), of_queue.clone(), site.resources));

    let place: Vec<_> = job.get("Resource_List.place").unwrap_or_default().split(':').collect();
    let is_reservation =
        queue_name.strip_prefix(['R', 'S', 'M']).is_some_and(|number| number.parse::<u64>().is_ok());
    let uses = [
        (
            job.get("schedselect").is_none() && queue.is_none(),
            "its queue's defaults (add the output of `qstat -Qf`)",
        ),
        (place.iter().any(|word| word.starts_with("group=")), "grouping"),
        (place.contains(&"vscatter"), "vscatter"),
        (select.contains("aoe=") || select.contains("eoe="), "provisioning"),
        (queue.is_some_and(|queue| queue.is("queue_type", "Route")), "routing"),
        (is_reservation, "a reservation"),
    ];
    let request = Request {
        chunks: chunks.collect::<Outcome<_>>()?,
        arrangement: match () {
            () if place.contains(&"pack") => Arrangement::OneNode,
            () if place.contains(&"scatter") => Arrangement::NodeEach,
            () => Arrangement::Free,
        },
        exclusivity: place.iter().find_map(|word| exclusivity(word)),
        unmodelled: uses
            .into_iter()
            .filter(|&(is_used, _)| is_used)
            .map(|(_, what)| what.to_owned())
            .collect(),
        may_overbook: is_reservation.then(|| "it draws on a reservation".to_owned()),
        ..Request::default()
    };

    let is_scheduling = !site.server.is_some_and(|server| server.is("scheduling", "False"));
    let comment = job.get("comment").filter(|comment| !comment.is_empty());
    let policy = |text: &str| Some(Objection::Policy(text.to_owned()));
    let (not_waiting, objection) = match job.get("job_state").ok_or("it has no job_state")? {
        "H" => (None, policy(&format!("it is held (Hold_Types={})", job.get("Hold_Types").unwrap_or("?")))),
        "W" => (None, policy("its start time has not come")),
        "Q" | "B" | "T" if queue.is_some_and(|queue| queue.is("started", "False")) => {
            (None, policy("its queue is not started"))
        }
        "Q" | "B" | "T" if !is_scheduling => (None, policy("scheduling is turned off")),
        "Q" | "B" | "T" => {
            let is_of_room =
                comment.is_some_and(|comment| COMMENTS_OF_ROOM.iter().any(|words| comment.contains(words)));
            (
                None,
                comment.map(str::to_owned).map(if is_of_room { Objection::Room } else { Objection::Policy }),
            )
        }
        "R" => (Some("is running".to_owned()), None),
        state => (Some(format!("is in state {state}")), None),
    };
    let unplaced =
        select.split(':').filter(|setting| NOT_PLACED.iter().any(|name| setting.starts_with(name)));
    let dialect = Commands {
        id: id.to_owned(),
        count_resource: site.resources.names.count_resource.0.clone(),
        unplaced: unplaced.map(str::to_owned).collect(),
        is_scheduling,
    };
    Ok(Job { name: id.to_owned(), not_waiting, request, objection, dialect: Box::new(dialect) })
}

/// From a text such as `2:ncpus=4:ngpus=1`.
fn chunk<'a>(
    text: &'a str,
    mut settings: BTreeMap<&'a str, &'a str>,
    of_queue: Condition,
    resources: &Resources,
) -> Outcome<Chunk> {
    let mut count = settings.remove("nchunk").and_then(|count| count.parse().ok()).unwrap_or(1);
    for word in text.split(':') {
        match word.split_once('=') {
            Some((name, value)) => _ = settings.insert(name.trim(), value.trim_matches(['"', '\'', ' '])),
            None => {
                count = word.trim().parse().map_err(|_| format!("`{word:.40}` in its select is no count"))?
            }
        }
    }
    let mut chunk = Chunk { count, conditions: vec![of_queue], ..Chunk::default() };
    for (name, value) in
        settings.into_iter().filter(|(name, _)| !NOT_PLACED.contains(name) && !["aoe", "eoe"].contains(name))
    {
        match resources.meaning(name, value)? {
            Meaning::Amount(resource, amount) => _ = chunk.amounts.insert(resource, amount),
            // An unset boolean is false.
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

impl Dialect for Commands {
    fn cure(&self, fix: &Fix) -> Option<Cure> {
        match fix {
            Fix::Lift(vnode, bar) if bar.kind == BarKind::Offline => {
                self.set_node("As a manager, when the vnode is ready", &[vnode], "state -=", "offline")
            }
            Fix::Label { key, value, parts } => {
                let names: Vec<_> = parts.iter().map(|part| part.name.as_str()).collect();
                let attribute =
                    if *key == "queue" { "queue".to_owned() } else { format!("resources_available.{key}") };
                let operator =
                    if parts.iter().any(|part| part.values(key).next().is_some()) { "+=" } else { "=" };
                self.set_node(
                    "As a manager, label the vnodes",
                    &names,
                    &format!("{attribute} {operator}"),
                    value,
                )
            }
            Fix::Ask(chunk) => {
                let select = quoted(&format!("select={}", self.select(chunk)));
                Cure::new("Change its request", format!("qalter -l {select} {}", quoted(&self.id)))
            }
            _ => None,
        }
    }
}

impl Commands {
    fn set_node(&self, what: &str, vnodes: &[&str], assignment: &str, value: &str) -> Option<Cure> {
        // qmgr has no way to escape these.
        let is_syntax = |c: char| "\"';,#\\".contains(c) || c.is_control();
        if assignment.contains(is_syntax)
            || vnodes.iter().chain([&value]).any(|text| text.contains(is_syntax) || text.contains(' '))
        {
            return None;
        }
        let directive = quoted(&format!("set node {} {assignment} {value}", vnodes.join(",")));
        // The scheduler would otherwise look again only after ten minutes.
        let then_schedule = if self.is_scheduling { " && qmgr -c 'set server scheduling=true'" } else { "" };
        Cure::new(what, format!("qmgr -c {directive}{then_schedule}"))
    }

    fn select(&self, chunk: &Chunk) -> String {
        let amounts = chunk.amounts.iter().map(|(resource, amount)| match resource {
            Resource::Cpu => format!("ncpus={}", amount / CPU),
            Resource::Memory => format!("mem={}kb", amount >> 10),
            other => format!("{}={amount}", other.name().unwrap_or(&self.count_resource)),
        });
        let conditions = chunk.conditions.iter().filter(|condition| condition.key != "queue");
        let labels =
            conditions.map(|condition| format!("{}={}", condition.key, condition.value().unwrap_or("False")));
        [chunk.count.to_string()]
            .into_iter()
            .chain(amounts)
            .chain(labels)
            .chain(self.unplaced.iter().cloned())
            .collect::<Vec<_>>()
            .join(":")
    }
}
