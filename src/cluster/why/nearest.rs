//! What each node lacks for one piece of a chunk, the nearest first.

use std::collections::HashMap;

use serde::Serialize;

use crate::cluster::fit::{self, Load, Obstacle, View};
use crate::cluster::model::{Cluster, Node, Part};
use crate::cluster::request::{Chunk, Condition, Request};
use crate::cluster::resource::{self, Resource};
use crate::text::words::{all_of, counted, some_of};

const MAX_GROUPS: usize = 6;
const MAX_HOLDERS: usize = 4;

pub enum Lack<'a> {
    /// No part of the node meets it.
    Label(&'a Condition),
    /// On these parts, which have what the others lack.
    Obstacle(Obstacle<'a>, Vec<&'a Part>),
    Short {
        resource: Resource,
        need: u64,
        free: u64,
        total: u64,
    },
}

pub struct Distance<'a> {
    pub node: &'a Node,
    pub lacks: Vec<Lack<'a>>,
    /// The job wants GPUs, and the node has none of any type.
    is_beside_the_point: bool,
}

/// Nodes that lack the same.
#[derive(Serialize)]
pub struct Group {
    pub nodes: Vec<String>,
    pub lacks: Vec<String>,
    /// On the first of them.
    pub held_by: Vec<String>,
}

impl Group {
    pub fn describe(&self) -> String {
        let lacks =
            if self.lacks.is_empty() { "has room for one piece".to_owned() } else { self.lacks.join("; ") };
        format!("{}: {}{lacks}", some_of(&self.nodes), if self.nodes.len() > 1 { "each " } else { "" })
    }
}

pub fn rank<'a>(cluster: &'a Cluster, request: &Request, chunk: &'a Chunk) -> Vec<Distance<'a>> {
    let distance = |node: &'a Node| Distance {
        node,
        lacks: lacks(node, request, chunk),
        is_beside_the_point: chunk.wants_gpus() && !node.has_gpus(),
    };
    let mut distances: Vec<_> = cluster.nodes.iter().map(distance).collect();
    distances.sort_by_cached_key(|distance| {
        let weight: u64 = distance.lacks.iter().map(Lack::weight).sum();
        (
            distance.is_beside_the_point,
            distance.lacks.iter().filter(|lack| lack.is_hopeless()).count(),
            weight,
        )
    });
    distances
}

fn lacks<'a>(node: &'a Node, request: &Request, chunk: &'a Chunk) -> Vec<Lack<'a>> {
    let (now, lenient) = (View::default(), View { shares_labels: true, ..View::default() });
    let mut lacks = Vec::new();
    let mut pool: Vec<_> =
        node.parts.iter().filter(|part| lenient.unmet(node, part, chunk).next().is_none()).collect();
    let is_unfit = pool.is_empty();
    if is_unfit {
        lacks.extend(lenient.unmet(node, &node.parts[0], chunk).map(Lack::Label));
        pool.extend(&node.parts);
    }
    let (open, needs) = (now.open_parts(node, request, chunk), fit::needs(chunk, &pool));
    let missing: Vec<_> =
        needs.iter().filter(|(resource, need)| now.free_in(&open, resource) < **need).collect();
    let would_help =
        |part: &&Part| open.is_empty() || missing.iter().any(|(resource, _)| now.free(part, resource) > 0);
    let mut is_only_taken = true;
    for part in pool.iter().copied().filter(would_help) {
        for obstacle in now.obstacles(node, part, request, chunk) {
            is_only_taken &= obstacle == Obstacle::Taken;
            match lacks.iter_mut().find(|lack| matches!(lack, Lack::Obstacle(known, _) if *known == obstacle))
            {
                Some(Lack::Obstacle(_, parts)) => parts.push(part),
                _ if is_unfit && matches!(obstacle, Obstacle::Unmet(_)) => {}
                _ => lacks.push(Lack::Obstacle(obstacle, vec![part])),
            }
        }
    }
    let shortages = missing.into_iter().filter_map(|(resource, &need)| {
        let (free, total) = (now.free_in(&pool, resource), now.with(Load::None).free_in(&pool, resource));
        (free < need).then(|| Lack::Short { resource: resource.clone(), need, free, total })
    });
    let shortages = resource::telling(shortages.collect(), Lack::resource);
    // PBS marks a vnode as taken when its CPUs are, which is the same thing said twice.
    if is_only_taken && shortages.iter().any(|lack| lack.resource() == Some(&Resource::Cpu)) {
        lacks.retain(|lack| !matches!(lack, Lack::Obstacle(..)));
    }
    lacks.extend(shortages);
    lacks
}

impl Lack<'_> {
    pub fn resource(&self) -> Option<&Resource> {
        if let Self::Short { resource, .. } = self { Some(resource) } else { None }
    }

    /// Neither time nor a small change mends it.
    pub fn is_hopeless(&self) -> bool {
        matches!(self, Self::Label(_)) || matches!(self, Self::Short { need, total, .. } if total < need)
    }

    /// A bar weighs more than any shortage.
    fn weight(&self) -> u64 {
        match *self {
            Self::Short { need, free, .. } => 1000 + (1000.0 * (1.0 - free as f64 / need as f64)) as u64,
            _ => 2001,
        }
    }

    /// To follow a node's name.
    pub fn describe(&self, node: &Node) -> String {
        let on = |parts: &[&Part]| match parts.len() == node.parts.len() {
            true => String::new(),
            false => format!(" on {}", some_of(&parts.iter().map(|part| &part.name).collect::<Vec<_>>())),
        };
        match self {
            Self::Label(condition) => format!("lacks {condition}"),
            Self::Obstacle(Obstacle::Unmet(condition), parts) => format!("lacks {condition}{}", on(parts)),
            Self::Obstacle(Obstacle::Bar(bar), parts) => format!("is {}{}", bar.describe(), on(parts)),
            Self::Obstacle(Obstacle::Taken, parts) => {
                format!("has jobs that it cannot share with{}", on(parts))
            }
            Self::Short { resource, need, total, .. } if total < need => {
                format!("has only {} in all", resource.describe(*total))
            }
            Self::Short { resource, need, free, .. } => format!("lacks {}", resource.describe(need - free)),
        }
    }
}

impl Distance<'_> {
    pub fn describe(&self) -> Vec<String> {
        self.lacks.iter().map(|lack| lack.describe(self.node)).collect()
    }

    /// The largest holders of each thing that the node is short of.
    fn holders(&self, cluster: &Cluster) -> Vec<String> {
        let short: Vec<_> =
            self.lacks.iter().filter(|lack| !lack.is_hopeless()).filter_map(Lack::resource).collect();
        let holders: Vec<_> =
            if short.is_empty() { Vec::new() } else { cluster.holders_on(self.node).collect() };
        let of_resource = |resource: &Resource| {
            let mut amounts = HashMap::<_, u64>::new();
            for holder in &holders {
                for (_, amount) in
                    holder.amounts.iter().filter(|(own, amount)| own == resource && *amount > 0)
                {
                    let sum = amounts.entry(&holder.name).or_default();
                    *sum = sum.saturating_add(*amount);
                }
            }
            let mut amounts: Vec<_> = amounts.into_iter().collect();
            amounts.sort_by_key(|&(name, amount)| (std::cmp::Reverse(amount), name));
            let named = amounts
                .iter()
                .take(MAX_HOLDERS)
                .map(|(name, amount)| format!("{name} ({})", resource.describe(*amount)));
            let more = amounts.len().checked_sub(MAX_HOLDERS).filter(|&more| more > 0);
            Some(all_of(named.chain(more.map(|more| format!("{more} more"))))).filter(|text| !text.is_empty())
        };
        short.into_iter().filter_map(of_resource).collect()
    }
}

/// A few groups of like nodes, and a sentence about all others.
pub fn fold(cluster: &Cluster, distances: &[Distance]) -> (Vec<Group>, Option<String>) {
    let (mut groups, mut further, mut without_gpus) = (Vec::<Group>::new(), 0, 0);
    for distance in distances {
        if distance.is_beside_the_point {
            without_gpus += 1;
            continue;
        }
        let (lacks, name) = (distance.describe(), distance.node.name.clone());
        match groups.iter().position(|group| group.lacks == lacks) {
            Some(index) => groups[index].nodes.push(name),
            None if groups.len() == MAX_GROUPS => further += 1,
            None => groups.push(Group { nodes: vec![name], lacks, held_by: distance.holders(cluster) }),
        }
    }
    let others = [(further, "further off"), (without_gpus, "without GPUs")]
        .into_iter()
        .filter(|&(count, _)| count > 0);
    let others = all_of(others.map(|(count, what)| format!("{} {what}", counted(count, "node"))));
    (groups, Some(others).filter(|text| !text.is_empty()))
}
