//! Finds the changes, to the cluster or to the request, after which a job would fit.

use std::collections::BTreeSet;

use crate::cluster::fit::{self, Load, Obstacle, Placement, Scenario};
use crate::cluster::model::{BarKind, Node, Part};
use crate::cluster::request::{Change, Chunk, Condition, Request};
use crate::cluster::resource::{self, Amounts, CPU, MIB, Resource};
use crate::text::words::{all_of, respelling, some_of};

/// Returns the changes that would let the job use `placements`, which were found under a scenario that ignores bars or
/// copies labels: outages to end, labels to add, and last one change for all taints to tolerate. Running jobs are
/// disregarded. An outage is listed again for each placement on its part.
pub fn needed_changes<'a>(placements: &[Placement<'a>], request: &Request) -> Vec<Change<'a>> {
    let mut changes = Vec::new();
    let mut taints = Vec::new();
    let mut labels_seen = BTreeSet::new();
    let idle = Scenario::default().with_load(Load::Idle);
    for &Placement { node, part, chunk } in placements {
        for obstacle in idle.obstacles(node, part, request, chunk) {
            match obstacle {
                Obstacle::Bar(bar) if bar.kind == BarKind::Tainted => {
                    taints.extend(bar.taint.as_ref().filter(|taint| !taints.contains(taint)));
                }
                Obstacle::Bar(bar) => changes.push(Change::RemoveBar(&part.name, bar)),
                Obstacle::Unmet(condition) => {
                    if labels_seen.insert((&node.name, &condition.key, condition.value())) {
                        changes.extend(label_change(node, chunk, condition));
                    }
                }
                Obstacle::Occupied => {}
            }
        }
    }
    if !taints.is_empty() {
        changes.push(Change::Tolerate(taints));
    }
    changes
}

/// Returns the change that adds the label which `condition` requires, or `None` unless it requires exactly one value.
/// It covers every part of the node where the label was forgotten, and not only those that this job would use.
fn label_change<'a>(node: &'a Node, chunk: &Chunk, condition: &'a Condition) -> Option<Change<'a>> {
    let labels_copied = Scenario { shares_labels: true, ..Scenario::default() };
    let needs_label = |part: &&Part| {
        !condition.holds_on(part)
            && labels_copied.unmet_conditions(node, part, chunk).all(|unmet| unmet != condition)
    };
    let parts = node.parts.iter().filter(needs_label).collect();
    Some(Change::AddLabel { key: &condition.key, value: condition.value()?, parts })
}

/// Describes the problems that `changes` would remove, such as `n1 is drained (bad fan)`. It names the first few and
/// counts the rest. `changes` must not include a `Change::Request`, for which it has no words.
pub fn describe(changes: &[Change], placements: &[Placement]) -> String {
    let nodes = node_names(placements);
    let causes = changes.iter().map(|change| match change {
        Change::RemoveBar(name, bar) => format!("{name} is {}", bar.describe()),
        Change::Tolerate(taints) => {
            let keys = all_of(taints.iter().map(|taint| taint.key.clone()));
            format!("it does not tolerate the taint {keys} of {}", some_of(&nodes))
        }
        Change::AddLabel { key, value, parts } => {
            let names: Vec<_> = parts.iter().map(|part| &part.name).collect();
            format!(
                "it needs {key}={value} on every vnode that it uses, and that is missing on the vnodes {}",
                some_of(&names)
            )
        }
        Change::Request(_) => String::new(),
    });
    some_of(&causes.collect::<Vec<_>>())
}

/// Returns the names of the nodes in `placements`, in order and without repeats.
pub fn node_names<'a>(placements: &[Placement<'a>]) -> Vec<&'a str> {
    let mut seen = BTreeSet::new();
    placements
        .iter()
        .map(|placement| placement.node.name.as_str())
        .filter(|name| seen.insert(*name))
        .collect()
}

/// Reduces the only chunk of a job that does not fit, so that it fits under `scenario`. If some pieces fit, only their
/// number is reduced. Otherwise the result is one piece, cut down for the node that can take the most of it. Pieces
/// that share amounts on a node stay as many as then fit. Returns `None` for a job with several chunks, or if nothing fits.
pub fn largest_that_fits(nodes: &[&Node], request: &Request, scenario: Scenario) -> Option<Chunk> {
    let [chunk] = &request.chunks[..] else { return None };
    if let fit::Fit::No { placed: count @ 1.., .. } = scenario.fit_chunks(nodes, request) {
        return Some(Chunk { count, ..chunk.clone() });
    }
    let pieces = nodes.iter().filter_map(|node| shrink_to_node(node, request, chunk, scenario));
    // Among equals `max_by` returns the last, and we want the first.
    let best = pieces.rev().max_by(|first, second| first.fraction_kept.total_cmp(&second.fraction_kept))?;
    let piece = Chunk { count: 1, amounts: best.amounts, whole: best.whole, ..chunk.clone() };
    if chunk.once_per_node.is_empty() {
        return Some(piece);
    }
    let reduced = Request { chunks: vec![Chunk { count: chunk.count, ..piece.clone() }], ..request.clone() };
    let count = match scenario.fit_chunks(nodes, &reduced) {
        fit::Fit::No { placed, .. } => placed,
        _ => chunk.count,
    };
    Some(Chunk { count, ..piece })
}

/// Returns the `corrected` form of the job's only chunk if the job could then run once the nodes are idle. If it is
/// still too large, it is reduced as well. Returns `None` for a job with several chunks.
pub fn correction_that_can_run(
    nodes: &[&Node],
    request: &Request,
    corrected: Option<Chunk>,
) -> Option<Chunk> {
    let chunk = corrected.filter(|_| request.chunks.len() == 1)?;
    let changed = Request { chunks: vec![chunk.clone()], flexibility: None, ..request.clone() };
    let at_best = Scenario::AT_BEST;
    if at_best.fit(nodes, &changed).is_refused() {
        largest_that_fits(nodes, &changed, at_best)
    } else {
        Some(chunk)
    }
}

/// One piece of a chunk, reduced to fit on a certain node. It has no copy of the conditions, which can name every node.
struct ShrunkPiece {
    amounts: Amounts,
    whole: Vec<Resource>,
    /// The product, over all resources, of the fraction of the request that remains. 1 means no reduction.
    fraction_kept: f64,
}

/// Reduces one piece of the chunk to what is free on `node`, rounding down each amount that it cuts. A request for all
/// of a resource that others use becomes one for the free amount. Returns `None` if the node is unusable, if a
/// needed amount would become zero, or if it has fewer GPUs free in all than the typed ones that remain.
fn shrink_to_node(node: &Node, request: &Request, chunk: &Chunk, scenario: Scenario) -> Option<ShrunkPiece> {
    let usable = scenario.usable_parts(node, request, chunk);
    if usable.is_empty() {
        return None;
    }
    // The piece can go on asking for all of a resource only if no other job holds any of it.
    let is_idle = |resource: &&Resource| {
        let all = |part: &Part| part.stock_of(resource).total.saturating_add(part.out_of_service(resource));
        usable.iter().all(|part| scenario.free(part, resource) == all(part))
    };
    let whole: Vec<_> = chunk.whole.iter().filter(is_idle).cloned().collect();
    let mut needs = fit::piece_needs(chunk, &usable);
    needs.retain(|resource, _| !whole.contains(resource));
    needs.extend(chunk.amounts.clone().into_iter().filter(|(resource, _)| whole.contains(resource)));

    let mut amounts = Amounts::new();
    let mut fraction_kept = 1.0;
    for (resource, need) in needs {
        let free = scenario.free_in(&usable, &resource);
        let amount = if need <= free { need } else { round_down(&resource, free) };
        if amount == 0 {
            return None;
        }
        fraction_kept *= amount as f64 / need as f64;
        amounts.insert(resource, amount);
    }
    // The count of all GPUs includes the typed ones, so it falls with them and cannot be below them.
    let typed = resource::typed_gpus(&amounts);
    if let Some(all) = amounts.get_mut(&Resource::AnyGpu).filter(|_| typed > 0) {
        *all = Some(*all)
            .filter(|&all| all >= typed)?
            .min(typed.saturating_add(resource::untyped_gpus(&chunk.amounts)));
    }
    Some(ShrunkPiece { amounts, whole, fraction_kept })
}

/// Rounds an amount down to one that a person would ask for: tenths of a CPU, or whole MiB of memory. Amounts of other
/// resources stay as they are.
fn round_down(resource: &Resource, amount: u64) -> u64 {
    let step = match resource {
        Resource::Cpu => CPU / 10,
        Resource::Memory => MIB,
        _ => 1,
    };
    amount - amount % step
}

/// A name in a request that no node has, which is often a typing mistake.
pub struct UnknownName {
    /// A sentence for the user that gives the name, and the nearest or the known names.
    pub cause: String,
    /// The chunk with the likeliest spelling in place of the name, if a known name is close enough.
    pub corrected: Option<Chunk>,
}

/// Looks in the chunk for a named resource that no node has, or else a label condition that no node meets. CPUs,
/// memory, untyped GPUs and the chunk's alternatives are not examined.
pub fn find_unknown_name(nodes: &[&Node], chunk: &Chunk) -> Option<UnknownName> {
    let parts: Vec<_> = nodes.iter().flat_map(|node| &node.parts).collect();
    find_unknown_resource(&parts, chunk).or_else(|| find_unknown_label(&parts, chunk))
}

/// Finds the first GPU type or other named resource that the chunk asks for and of which no part has any, whether free
/// or in use. For a GPU type, only other GPU types are suggested in its place.
fn find_unknown_resource(parts: &[&Part], chunk: &Chunk) -> Option<UnknownName> {
    let stocks = parts.iter().flat_map(|part| &part.stock);
    let out_of_service = parts.iter().flat_map(|part| &part.gpus).map(|gpus| &gpus.resource);
    let present: BTreeSet<_> = stocks
        .filter(|(_, stock)| stock.total > 0)
        .map(|(resource, _)| resource)
        .chain(out_of_service)
        .collect();
    let mut absent =
        chunk.amounts.iter().filter(|(resource, amount)| **amount > 0 && !present.contains(resource));
    let (resource, name, &amount) =
        absent.find_map(|(resource, amount)| Some((resource, resource.name()?, amount)))?;

    // For a GPU type, only other GPU types are suggested.
    let comparable = present.iter().filter(|other| other.is_gpu() || !resource.is_gpu());
    let subject = if resource.is_gpu() { format!("GPUs of the type {name}") } else { name.to_owned() };
    let (cause, suggestion) =
        suggest_name(&subject, name, comparable.filter_map(|other| other.name()).collect());
    let replacement = suggestion.and_then(|name| present.iter().find(|other| other.name() == Some(name)));
    let corrected = replacement.map(|&replacement| {
        let mut corrected = chunk.clone();
        corrected.amounts.remove(resource);
        corrected.amounts.insert(replacement.clone(), amount);
        corrected
    });
    Some(UnknownName { cause, corrected })
}

/// Finds the first of the chunk's conditions, not counting its alternatives, that none of the parts meets. Another
/// value is suggested only if the condition requires exactly one.
fn find_unknown_label(parts: &[&Part], chunk: &Chunk) -> Option<UnknownName> {
    let index =
        chunk.conditions.iter().position(|condition| !parts.iter().any(|part| condition.holds_on(part)))?;
    let condition = &chunk.conditions[index];
    // Another value can only be suggested if the condition asks for exactly one.
    let known = match condition.value() {
        Some(_) => parts.iter().flat_map(|part| part.label_values(&condition.key)).collect(),
        None => BTreeSet::new(),
    };
    let (cause, suggestion) =
        suggest_name(&condition.to_string(), condition.value().unwrap_or_default(), known);
    let corrected = suggestion.map(|value| {
        let mut corrected = chunk.clone();
        corrected.conditions[index] =
            Condition { scope: condition.scope, ..Condition::one_of(&condition.key, [value]) };
        corrected
    });
    Some(UnknownName { cause, corrected })
}

/// Returns a sentence saying that no node has `subject`, and the known name that `typed` was probably meant
/// to be. The sentence ends with that name, or with a few known names if none is close.
fn suggest_name<'a>(subject: &str, typed: &str, known: BTreeSet<&'a str>) -> (String, Option<&'a str>) {
    let suggestion = respelling(typed, known.iter().copied());
    let hint = match suggestion {
        Some(name) => format!("; the most similar name is {name}"),
        None if known.is_empty() => String::new(),
        None => format!("; the nodes have {}", some_of(&Vec::from_iter(known))),
    };
    (format!("no node has {subject}{hint}"), suggestion)
}
