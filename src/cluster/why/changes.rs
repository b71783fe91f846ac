//! The changes, to the cluster or to the request, after which a job would fit.

use std::collections::BTreeSet;

use crate::cluster::fit::{self, Load, Obstacle, Share, View};
use crate::cluster::model::{BarKind, Node, Part};
use crate::cluster::request::{Chunk, Condition, Fix, Request};
use crate::cluster::resource::{Amounts, CPU, MIB, Resource};
use crate::text::words::{all_of, respelling, some_of};

/// What stands between the cluster as it is and `shares`, which were found in a more lenient view.
pub fn fixes<'a>(shares: &[Share<'a>], request: &Request) -> Vec<Fix<'a>> {
    let (mut fixes, mut taints, mut labelled) = (Vec::new(), Vec::new(), BTreeSet::new());
    let (strict, lenient) =
        (View::default().with(Load::None), View { shares_labels: true, ..View::default() });
    for &Share { node, part, chunk } in shares {
        for obstacle in strict.obstacles(node, part, request, chunk) {
            match obstacle {
                Obstacle::Bar(bar) if bar.kind == BarKind::Tainted => {
                    taints.extend(bar.taint.as_ref().filter(|taint| !taints.contains(taint)));
                }
                Obstacle::Bar(bar) => fixes.push(Fix::Lift(&part.name, bar)),
                // All of the node's parts that need the label, and not only those that this job would use.
                Obstacle::Unmet(condition)
                    if labelled.insert((&node.name, &condition.key, condition.value())) =>
                {
                    let needs_it = |part: &&Part| {
                        !condition.holds_on(part)
                            && lenient.unmet(node, part, chunk).all(|other| other != condition)
                    };
                    let parts = node.parts.iter().filter(needs_it).collect();
                    fixes.extend(condition.value().map(|value| Fix::Label {
                        key: &condition.key,
                        value,
                        parts,
                    }));
                }
                _ => {}
            }
        }
    }
    fixes.extend((!taints.is_empty()).then_some(Fix::Tolerate(taints)));
    fixes
}

/// The cause that `fixes` would mend.
pub fn describe(fixes: &[Fix], shares: &[Share]) -> String {
    let nodes = node_names(shares);
    let causes = fixes.iter().map(|fix| match fix {
        Fix::Lift(name, bar) => format!("{name} is {}", bar.describe()),
        Fix::Tolerate(taints) => {
            let keys = all_of(taints.iter().map(|taint| taint.key.clone()));
            format!("it does not tolerate the taint {keys} of {}", some_of(&nodes))
        }
        Fix::Label { key, value, parts } => {
            let names: Vec<_> = parts.iter().map(|part| &part.name).collect();
            format!(
                "it needs {key}={value} on every vnode that it uses, and that is missing on the vnodes {}",
                some_of(&names)
            )
        }
        Fix::Ask(_) => String::new(),
    });
    some_of(&causes.collect::<Vec<_>>())
}

pub fn node_names<'a>(shares: &[Share<'a>]) -> Vec<&'a str> {
    let mut seen = BTreeSet::new();
    shares.iter().map(|share| share.node.name.as_str()).filter(|name| seen.insert(*name)).collect()
}

/// The job's one chunk, cut down as little as will make it fit.
pub fn largest(nodes: &[&Node], request: &Request, view: View) -> Option<Chunk> {
    let [chunk] = &request.chunks[..] else { return None };
    if let fit::Fit::No { placed: count @ 1.., .. } = view.fit_as_cut(nodes, request) {
        return Some(Chunk { count, ..chunk.clone() });
    }
    let on_node = |node: &&Node| {
        let open = view.open_parts(node, request, chunk);
        let mut needs = fit::needs(chunk, &open);
        let is_idle = |resource: &&Resource| {
            open.iter().all(|part| view.free(part, resource) == part.stock_of(resource).total)
        };
        let whole: Vec<_> = chunk.whole.iter().filter(is_idle).cloned().collect();
        needs.retain(|resource, _| !whole.contains(resource));
        needs.extend(chunk.amounts.clone().into_iter().filter(|(resource, _)| whole.contains(resource)));
        let cut = |(resource, &need): (&Resource, &u64)| {
            let free = view.free_in(&open, resource);
            let step = match resource {
                Resource::Cpu => CPU / 10,
                Resource::Memory => MIB,
                _ => 1,
            };
            Some((resource.clone(), if need <= free { need } else { free - free % step }))
                .filter(|&(_, amount)| amount > 0)
        };
        let amounts: Amounts = needs.iter().map(cut).collect::<Option<_>>().filter(|_| !open.is_empty())?;
        let kept: f64 = amounts
            .values()
            .zip(needs.values())
            .map(|(&amount, &need)| amount as f64 / need as f64)
            .product();
        Some((kept, Chunk { count: 1, amounts, whole, ..chunk.clone() }))
    };
    nodes
        .iter()
        .filter_map(on_node)
        .rev()
        .max_by(|first, second| first.0.total_cmp(&second.0))
        .map(|(_, chunk)| chunk)
}

/// A type or a label's value that no node has: the cause, and the chunk with the likeliest spelling.
pub fn unknown_name(nodes: &[&Node], chunk: &Chunk) -> Option<(String, Option<Chunk>)> {
    let parts = || nodes.iter().flat_map(|node| &node.parts);
    let explain = |what: String, typed: &str, known: BTreeSet<&str>| {
        let right = respelling(typed, known.iter().copied()).map(str::to_owned);
        let hint = match &right {
            Some(right) => format!("; the nearest is {right}"),
            None if known.is_empty() => String::new(),
            None => format!("; the nodes have {}", some_of(&Vec::from_iter(known))),
        };
        (format!("no node has {what}{hint}"), right)
    };

    let stocked = parts().flat_map(|part| {
        part.stock.iter().filter(|(_, stock)| stock.total > 0).map(|(resource, _)| resource)
    });
    let stocked: BTreeSet<_> = stocked.collect();
    let mut absent =
        chunk.amounts.iter().filter(|(resource, amount)| **amount > 0 && !stocked.contains(resource));
    if let Some((resource, typed, &amount)) =
        absent.find_map(|(resource, amount)| Some((resource, resource.name()?, amount)))
    {
        let alike = stocked.iter().filter(|other| other.is_gpu() || !resource.is_gpu());
        let what = if resource.is_gpu() { format!("GPUs of the type {typed}") } else { typed.to_owned() };
        let (cause, right) = explain(what, typed, alike.filter_map(|other| other.name()).collect());
        let right = stocked.iter().find(|other| right.is_some() && other.name() == right.as_deref());
        return Some((
            cause,
            right.map(|&right| {
                let mut respelt = chunk.clone();
                respelt.amounts.remove(resource);
                respelt.amounts.insert(right.clone(), amount);
                respelt
            }),
        ));
    }

    let (index, condition) = chunk
        .conditions
        .iter()
        .enumerate()
        .find(|(_, condition)| !parts().any(|part| condition.holds_on(part)))?;
    let known = parts()
        .flat_map(|part| part.values(&condition.key))
        .filter(|_| condition.value().is_some())
        .collect();
    let (cause, right) = explain(condition.to_string(), condition.value().unwrap_or_default(), known);
    Some((
        cause,
        right.map(|right| {
            let mut respelt = chunk.clone();
            respelt.conditions[index] =
                Condition { scope: condition.scope, ..Condition::one_of(&condition.key, [right.as_str()]) };
            respelt
        }),
    ))
}
