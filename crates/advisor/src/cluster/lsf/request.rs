//! Converts the record of an LSF job into a request.

use gpufence::lsf::requirement::{self, Method};

use super::doubts::Doubts;
use super::fixes::{LsfFixWriter, Rewrite};
use super::jobs::Record;
use super::reasons;
use super::select::Selection;
use super::units::Supply;
use super::usage::{self, Need};
use crate::cluster::model::{Exclusivity, Node};
use crate::cluster::policy::Policy;
use crate::cluster::request::{Arrangement, Chunk, Flexibility, Job, PendingReason, Request};
use crate::cluster::resource::{self, Amounts, Resource};

/// How a job's tasks may be spread over hosts.
#[derive(Clone, Copy, PartialEq)]
pub enum Span {
    /// Any host may take any number of tasks.
    Free,
    /// All tasks run on one host, as with `span[hosts=1]`.
    OneHost,
    /// Each host takes this many tasks, and the last the remainder, as with `span[ptile=N]`.
    Tiles(u64),
}

/// The contents of the sections of a requirement, by their kind.
#[derive(Default)]
struct Sections<'a> {
    selects: Vec<&'a str>,
    usages: Vec<&'a str>,
    spans: Vec<&'a str>,
}

/// Converts a job's record. `nodes` must be the supply's certain nodes, and get the labels that the job's conditions
/// test. Whatever bears on the job and is not modelled is recorded in its request.
pub fn make_job(record: &Record, supply: &Supply, nodes: &mut [Node]) -> Job {
    let mut doubts = Doubts::default();
    let sections = Sections::parse(&record.requirement, &mut doubts);
    let span = parse_span(&sections.spans, &mut doubts);
    let needs = usage::needs(&record.requirement, &sections.usages, supply, &mut doubts);
    let needs: Vec<_> =
        needs.into_iter().map(|need| settle_method(need, record.tasks, span, &mut doubts)).collect();

    let has_gpus_for =
        |method| needs.iter().any(|need| need.resource.is_gpu() && need.method == Some(method));
    if span == Span::Free && has_gpus_for(Method::Host) && has_gpus_for(Method::Task) {
        doubts.may_do_anything("how LSF combines GPUs for each host with GPUs for each task");
    }

    let mut request = divide(record.tasks, span, &needs);
    request.exclusivity = record.is_exclusive.then_some(Exclusivity::Node);
    let selection = Selection { job: record, supply, nodes, doubts: &mut doubts, conditions: Vec::new() };
    request.chunks[0].conditions = selection.into_conditions(&sections.selects);

    let mut pending_reason = reasons::classify(&record.reasons, &mut doubts);
    if let Some(queue) = record.queue.as_deref().and_then(|name| supply.site.queues.get(name)) {
        queue.add_doubts(record, supply.hosts.iter().any(|host| host.has_reserved_slots), &mut doubts);
        if queue.is_inactive() && pending_reason.is_none() {
            pending_reason = Some(PendingReason::Policy("its queue is inactive".to_owned()));
        }
    }
    add_host_doubts(record.tasks, span, supply, &mut doubts);
    record.unknown_fields.iter().for_each(|field| doubts.may_do_anything(field));
    doubts.apply(&mut request, supply, nodes);

    let is_per_host = needs.iter().all(|need| need.method == Some(Method::Host));
    let rewrite = (request.unmodelled.is_empty() && is_per_host).then(|| Rewrite {
        conditions: request.chunks[0].conditions.clone(),
        selects: sections.selects.iter().map(|&select| select.to_owned()).collect(),
        span,
        counts_any_type: supply.counts_any_type,
        memory_unit: supply.site.memory_unit,
    });
    let job_id = record.status.is_some().then(|| record.name.clone());
    let not_waiting = record.status.as_deref().filter(|_| !record.is_waiting()).map(describe_state);
    let policy = Policy::of(reasons::hindrances(&record.name, &record.reasons));
    let fix_writer = Box::new(LsfFixWriter { job_id, rewrite });
    Job { name: record.name.clone(), not_waiting, request, pending_reason, policy, fix_writer }
}

/// Words the state of a job that does not wait, to follow "it".
fn describe_state(status: &str) -> String {
    match status {
        "RUN" => "is running".to_owned(),
        "DONE" | "EXIT" => "has ended".to_owned(),
        "SSUSP" | "USUSP" => "has started and is suspended".to_owned(),
        other => format!("is in state {other:.20}"),
    }
}

impl<'a> Sections<'a> {
    /// Sorts the sections of a requirement. `order[]` only ranks hosts, and is dropped. Any other section, or a
    /// requirement that is not made of sections, is noted in `doubts`.
    fn parse(requirement: &'a str, doubts: &mut Doubts) -> Self {
        let mut sorted = Self::default();
        let Ok(sections) = requirement::sections(requirement) else {
            doubts.may_restrict("the form of its resource requirement");
            return sorted;
        };
        for (name, content) in sections {
            match name {
                "select" => sorted.selects.push(content),
                "rusage" => sorted.usages.push(content),
                "span" => sorted.spans.push(content),
                "order" => {}
                // A task with affinity can take several slots, or none.
                "affinity" => doubts.may_do_anything("its affinity[]"),
                other => doubts.may_restrict(format!("its {other:.20}[]")),
            }
        }
        sorted
    }
}

/// Parses the contents of the `span[]` sections. Anything but one `hosts=1`, `hosts=-1` or `ptile=N` counts as `Free`,
/// and is noted in `doubts`.
fn parse_span(spans: &[&str], doubts: &mut Doubts) -> Span {
    let text = spans.join(":").replace(' ', "");
    let tile = text.strip_prefix("ptile=").and_then(|tasks| tasks.parse::<u32>().ok());
    match (text.as_str(), tile) {
        ("" | "hosts=-1", _) => Span::Free,
        ("hosts=1", _) => Span::OneHost,
        (_, Some(tasks @ 1..)) => Span::Tiles(tasks.into()),
        _ => {
            doubts.may_do_anything(format!("its span[{text:.40}]"));
            Span::Free
        }
    }
}

/// Gives a need the method `Task` or `Host`. If its true method is unknown or `Job`, it gets `Host`, and where that
/// could make a difference it is noted in `doubts`.
fn settle_method(need: Need, tasks: u64, span: Span, doubts: &mut Doubts) -> Need {
    let is_on_one_host = span == Span::OneHost || matches!(span, Span::Tiles(tile) if tile >= tasks);
    let unknown = "whether LSF reserves its amounts for each host or each task";
    let mut method = Method::Host;
    match need.method {
        _ if tasks == 1 => {}
        Some(Method::Task) => method = Method::Task,
        Some(Method::Host) => {}
        Some(Method::Job) if is_on_one_host => {}
        Some(Method::Job) => doubts.may_do_anything("an amount that is reserved once for the whole job"),
        None if is_on_one_host => doubts.may_restrict(unknown),
        None => doubts.may_do_anything(unknown),
    }
    Need { method: Some(method), ..need }
}

/// Makes a request with one chunk and no conditions. A piece is one task if the span is `Free`, and otherwise all the
/// tasks of one host. A last host with fewer tasks than the others makes the request flexible.
fn divide(tasks: u64, span: Span, needs: &[Need]) -> Request {
    let (tasks_per_piece, arrangement) = match span {
        Span::Free => (1, Arrangement::Free),
        Span::OneHost => (tasks, Arrangement::OneNode),
        Span::Tiles(tile) => (tile.min(tasks), Arrangement::NodeEach),
    };
    let count = tasks.div_ceil(tasks_per_piece);
    let mut chunk = Chunk { count, amounts: amounts_on_host(tasks_per_piece, needs), ..Chunk::default() };
    if span == Span::Free {
        // Units of any type include the typed ones, so they grow with the tasks if any of those do.
        let grows = |resource: &Resource| {
            let is_part = |need: &Need| {
                need.resource == *resource || (*resource == Resource::AnyGpu && need.resource.is_gpu())
            };
            *resource == Resource::Slots
                || needs.iter().any(|need| is_part(need) && need.method == Some(Method::Task))
        };
        chunk.once_per_node = chunk.amounts.keys().filter(|resource| !grows(resource)).cloned().collect();
    }
    let remainder = tasks % tasks_per_piece;
    let flexibility = (remainder > 0).then(|| {
        let min_per_node = amounts_on_host(remainder, needs);
        let mut total = min_per_node.clone();
        for (resource, amount) in &chunk.amounts {
            resource::add(&mut total, resource.clone(), amount.saturating_mul(count - 1));
        }
        Flexibility { min_per_node, total, max_nodes: count }
    });
    Request { chunks: vec![chunk], arrangement, flexibility, ..Request::default() }
}

/// Returns the slots, units and memory that the job needs on a host that runs this many of its `tasks`.
fn amounts_on_host(tasks: u64, needs: &[Need]) -> Amounts {
    let mut amounts = Amounts::from([(Resource::Slots, tasks)]);
    for need in needs {
        let times = if need.method == Some(Method::Task) { tasks } else { 1 };
        resource::add(&mut amounts, need.resource.clone(), need.amount.saturating_mul(times));
    }
    usage::include_typed_units(&mut amounts);
    amounts
}

/// Notes the hosts' limits on job slots that we do not model, and that no host shows its resources, if that is so.
fn add_host_doubts(tasks: u64, span: Span, supply: &Supply, doubts: &mut Doubts) {
    if supply.hosts.iter().all(|host| host.counts.is_empty() && host.free_memory.is_none()) {
        doubts.may_do_anything("the resources of hosts that are down");
    }
    for host in supply.hosts {
        if host.has_user_limit {
            doubts.may_restrict("the hosts' limits on each user's job slots");
        }
        match (host.max_slots, span) {
            // volclava gives one job no more slots on such a host than the host has CPUs.
            (None, _) if tasks > 1 => doubts.may_restrict("how many tasks a host without a slot limit takes"),
            // volclava passes over a host that is smaller than a tile, even if the whole job is smaller still.
            (Some(slots), Span::Tiles(tile)) if tasks <= slots && slots < tile => {
                doubts.may_restrict("a ptile that is larger than some hosts")
            }
            _ => {}
        }
    }
}
