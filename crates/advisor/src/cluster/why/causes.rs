//! Words the main cause of a job's not fitting, and says whether waiting will help.

use super::nearest::{Candidate, Lack};
use super::{ALL_FIXED, AS_IT_IS, IN_SERVICE};
use crate::cluster::fit::{Load, Scenario};
use crate::cluster::model::{BarKind, Cluster, Node, Part};
use crate::cluster::request::{Arrangement, Chunk, Request};
use crate::cluster::resource::{self, Resource};
use crate::text::words::{all_of, counted};

/// The most that the present nodes could ever offer: they are idle, and every fix has been made.
const BEST_CASE: Scenario = Scenario { load: Load::Idle, ..ALL_FIXED };

/// Returns a sentence that says whether the job will fit once the jobs that end by themselves have ended: it will, it
/// will only if a reservation ends or a node or GPU returns to service, or it will not. The job must be one that could
/// fit on the idle cluster.
pub fn whether_waiting_helps(cluster: &Cluster, request: &Request) -> String {
    let job = cluster.scheduler.word_for_job();
    let fits_later = |scenario: Scenario, nodes: &[&Node]| {
        !scenario.with_load(Load::Permanent).fit(nodes, request).is_refused()
    };
    let nodes = Vec::from_iter(&cluster.nodes);
    let fits_on_those = |is_sound: fn(&Part) -> bool| {
        fits_later(
            IN_SERVICE,
            &Vec::from_iter(nodes.iter().copied().filter(|node| node.parts.iter().all(is_sound))),
        )
    };
    if fits_later(AS_IT_IS, &nodes) {
        format!("Waiting can help: there will be room when enough running {job}s have ended.")
    } else if !fits_later(IN_SERVICE, &nodes) {
        format!("Waiting will not help: the {job}s that hold what it needs do not end by themselves.")
    } else if fits_on_those(|part| part.bars.is_empty()) {
        "Waiting helps only if a GPU comes back into service.".to_owned()
    } else if fits_on_those(is_only_reserved) {
        "Waiting helps only when a reservation ends.".to_owned()
    } else {
        "Waiting helps only if a node comes back into service.".to_owned()
    }
}

/// Whether nothing but reservations keeps jobs from the part or any of its GPUs.
fn is_only_reserved(part: &Part) -> bool {
    part.bars.iter().all(|bar| bar.kind == BarKind::Reserved) && part.out_of_service(&Resource::AnyGpu) == 0
}

/// Says why a job that would fit on the idle cluster does not fit now, by naming what the first qualifying node with a
/// lack in the ranked `candidates` lacks. If there is none, it blames what the rest of the job takes. `placed` is how
/// many pieces of the chunk found room.
pub fn describe_shortage(candidates: &[Candidate], chunk: &Chunk, placed: u64) -> String {
    let room = if placed > 0 {
        format!("there is room for {placed} of its {} pieces", chunk.count)
    } else {
        "no node has room".to_owned()
    };
    let nearest = candidates.iter().find(|candidate| !candidate.lacks.is_empty() && qualifies(candidate));
    let Some(nearest) = nearest else {
        return format!("{room}, counting what the rest of the job takes");
    };
    let strands_gpus =
        |lack: &Lack| matches!(lack.resource(), Some(Resource::Cpu | Resource::Memory | Resource::Slots));
    let (name, lacks) = (&nearest.node.name, all_of(nearest.describe()));
    if chunk.wants_gpus() && nearest.lacks.iter().all(strands_gpus) {
        format!("{room}; the free GPUs of {name} are stranded, as it {lacks}")
    } else {
        format!("{room}; the nearest, {name}, {lacks}")
    }
}

/// Says why a job would not fit even on the idle cluster: no node meets its conditions, one piece is larger
/// than any node, or the pieces together are more than the nodes can take.
pub fn describe_oversized_job(candidates: &[Candidate], request: &Request, chunk: &Chunk) -> String {
    let parts_by_node: Vec<_> = candidates
        .iter()
        .map(|candidate| BEST_CASE.usable_parts(candidate.node, request, chunk))
        .filter(|parts| !parts.is_empty())
        .collect();
    if parts_by_node.is_empty() {
        return "no node meets all of its conditions".to_owned();
    }
    let node = if parts_by_node.len() < candidates.len() { "node that it may use" } else { "node" };
    let per_node =
        request.flexibility.as_ref().map_or(&chunk.amounts, |flexibility| &flexibility.min_per_node);
    let excesses = per_node.iter().filter_map(|(resource, &need)| {
        let most = parts_by_node.iter().map(|parts| BEST_CASE.free_in(parts, resource)).max()?;
        (most < need).then_some((resource, need, most))
    });
    let excesses = resource::prefer_gpu_types(excesses.collect(), |(resource, ..)| Some(resource));
    if let Some(&(resource, need, most)) = excesses.first() {
        let (need, most) = (resource.describe(need), resource.describe(most));
        return format!("it asks for {need} on one node, and no {node} has more than {most}");
    }
    let qualifying: Vec<_> =
        candidates.iter().filter(|candidate| qualifies(candidate)).map(|candidate| candidate.node).collect();
    match request.flexibility.as_ref().filter(|flexibility| flexibility.max_nodes > 1) {
        Some(flexibility) => format!(
            "the nodes that it may use cannot supply {} between them",
            resource::describe_all(&flexibility.total)
        ),
        None if qualifying.is_empty() => {
            format!("no {node} has {} together", resource::describe_all(&chunk.amounts))
        }
        None => describe_too_many_pieces(&qualifying, request, chunk),
    }
}

/// Says why the `qualifying` nodes, each of which could take one piece of the chunk, cannot take the whole job.
fn describe_too_many_pieces(qualifying: &[&Node], request: &Request, chunk: &Chunk) -> String {
    let (nodes, have) = match qualifying.len() {
        1 => ("the only node that qualifies".to_owned(), "has"),
        count => (format!("the {count} nodes that qualify"), "together have"),
    };
    let parts: Vec<&Part> =
        qualifying.iter().flat_map(|node| BEST_CASE.usable_parts(node, request, chunk)).collect();
    let excesses = chunk.amounts.iter().filter_map(|(resource, amount)| {
        let (need, total) = (
            amount.saturating_mul(chunk.times_needed(resource, chunk.count)),
            BEST_CASE.free_in(&parts, resource),
        );
        (total < need).then_some((resource, need, total))
    });
    let excesses = resource::prefer_gpu_types(excesses.collect(), |(resource, ..)| Some(resource));
    if let Some(&(resource, need, total)) = excesses.first() {
        let total = if resource.is_gpu() { total.to_string() } else { resource.describe(total) };
        format!("it needs {}, and {nodes} {have} {total}", resource.describe(need))
    } else if request.arrangement == Arrangement::NodeEach && chunk.count > qualifying.len() as u64 {
        let qualify = if qualifying.len() == 1 { "qualifies" } else { "qualify" };
        format!(
            "it needs {} separate nodes, and only {} {qualify}",
            chunk.count,
            counted(qualifying.len(), "node")
        )
    } else {
        format!("its pieces cannot all be placed on {nodes}, even with no other job running")
    }
}

/// Whether the node has the right labels, and is large enough to take one piece of the chunk when idle.
fn qualifies(candidate: &Candidate) -> bool {
    !candidate.lacks.iter().any(Lack::rules_out_node)
}
