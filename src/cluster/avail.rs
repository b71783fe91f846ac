//! How many GPUs are present, free and usable, and what keeps the rest.

use std::collections::BTreeMap;

use serde::Serialize;

use super::model::{BarKind, Cluster, Gpus, Node, Part, Scheduler};
use super::resource::{CPU, MIB, Resource};
use crate::text::words::{counted, some_of};

/// With less than this free, a node can start no useful GPU job.
const LEAST_CPU: u64 = CPU;
const LEAST_MEMORY: u64 = 256 * MIB;

#[derive(Serialize)]
pub struct Availability {
    schema: u32,
    scheduler: Scheduler,
    pub types: Vec<OfType>,
    pub nodes: Vec<OfNode>,
    pub notes: Vec<String>,
}

/// `present = busy + free`, and `free = usable + stranded + barred`.
#[derive(Clone, Copy, Default, Serialize)]
pub struct Counts {
    pub present: u64,
    pub free: u64,
    pub usable: u64,
    pub busy: u64,
    pub stranded: u64,
    pub barred: u64,
}

#[derive(Default, Serialize)]
pub struct OfType {
    #[serde(rename = "type")]
    pub name: String,
    #[serde(flatten)]
    pub counts: Counts,
    /// The largest first.
    pub unusable: Vec<Unusable>,
}

#[derive(Serialize)]
pub struct OfNode {
    pub node: String,
    #[serde(rename = "type")]
    pub type_name: String,
    #[serde(flatten)]
    pub counts: Counts,
    pub causes: Vec<String>,
}

/// Free GPUs that one cause keeps from jobs.
#[derive(Serialize)]
pub struct Unusable {
    pub count: u64,
    #[serde(flatten)]
    pub cause: Cause,
    pub nodes: Vec<String>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Cause {
    /// `barred` or `stranded`.
    pub state: &'static str,
    pub cause: String,
    /// Those that lift the bar, as JSON.
    pub tolerations: Vec<String>,
}

pub fn availability(cluster: &Cluster) -> Availability {
    let mut types = BTreeMap::<&str, (Counts, BTreeMap<Cause, (u64, Vec<String>)>)>::new();
    let mut nodes = Vec::new();
    for node in &cluster.nodes {
        let shortage = shortage(node);
        let mut of_node = BTreeMap::<&str, (Counts, Vec<String>)>::new();
        for (part, gpus) in node.parts.iter().flat_map(|part| part.gpus.iter().map(move |gpus| (part, gpus)))
        {
            let (counts, unusable) = account(part, gpus, shortage);
            let (of_type, row) =
                (types.entry(&gpus.type_name).or_default(), of_node.entry(&gpus.type_name).or_default());
            of_type.0.add(counts);
            row.0.add(counts);
            for (cause, count) in unusable {
                if !row.1.contains(&cause.cause) {
                    row.1.push(cause.cause.clone());
                }
                let (sum, names) = of_type.1.entry(cause).or_default();
                *sum = sum.saturating_add(count);
                names.extend((names.last() != Some(&node.name)).then(|| node.name.clone()));
            }
        }
        let rows = of_node.into_iter();
        nodes.extend(rows.map(|(name, (counts, causes))| OfNode {
            node: node.name.clone(),
            type_name: name.to_owned(),
            counts,
            causes,
        }));
    }
    let types = types.into_iter().map(|(name, (counts, causes))| {
        let mut unusable: Vec<_> =
            causes.into_iter().map(|(cause, (count, nodes))| Unusable { count, cause, nodes }).collect();
        unusable.sort_by_key(|group| std::cmp::Reverse(group.count));
        OfType { name: name.to_owned(), counts, unusable }
    });
    Availability {
        schema: 1,
        scheduler: cluster.scheduler,
        types: types.collect(),
        nodes,
        notes: cluster.gaps.clone(),
    }
}

fn account(part: &Part, gpus: &Gpus, shortage: Option<&str>) -> (Counts, Vec<(Cause, u64)>) {
    let stock = part.stock_of(&gpus.resource);
    let cause = |state, cause: &str| Cause { state, cause: cause.to_owned(), tolerations: Vec::new() };
    let obstacle = if part.bars.is_empty() {
        shortage
            .or(part.is_taken.then_some("a job has the vnode to itself"))
            .map(|text| cause("stranded", text))
    } else {
        let taints =
            part.bars.iter().filter(|bar| bar.kind == BarKind::Tainted).filter_map(|bar| bar.taint.as_ref());
        let bars: Vec<_> = part.bars.iter().map(|bar| bar.describe()).collect();
        Some(Cause {
            tolerations: taints.map(|taint| taint.toleration().to_string()).collect(),
            ..cause("barred", &bars.join(", "))
        })
    };
    // A pod may still hold a GPU that has become unhealthy.
    let present = stock.total.saturating_add(gpus.unhealthy);
    let busy = stock.used.min(present);
    let unhealthy = (cause("barred", "unhealthy, by the device plugin"), present - busy - stock.free());
    let mut unusable: Vec<_> =
        obstacle.map(|cause| (cause, stock.free())).into_iter().chain([unhealthy]).collect();
    unusable.retain(|&(_, count)| count > 0);
    let sum = |state| {
        unusable.iter().filter(|(cause, _)| cause.state == state).map(|(_, count)| count).sum::<u64>()
    };
    let (free, stranded, barred) = (present - busy, sum("stranded"), sum("barred"));
    (Counts { present, free, usable: free - stranded - barred, busy, stranded, barred }, unusable)
}

/// What the node has run out of, on the parts that could give it.
fn shortage(node: &Node) -> Option<&'static str> {
    let is_spent = |resource: &Resource, least: u64| {
        let all = node.parts.iter().map(|part| part.stock_of(resource).total).fold(0, u64::saturating_add);
        let open = node.parts.iter().filter(|part| part.bars.is_empty() && !part.is_taken);
        open.map(|part| part.stock_of(resource).free()).fold(0, u64::saturating_add) < least.min(all)
    };
    let limits = [
        (Resource::Cpu, LEAST_CPU, "no CPU is free"),
        (Resource::Memory, LEAST_MEMORY, "no memory is free"),
        (Resource::Other("pods".to_owned()), 1, "no pod slot is free"),
    ];
    limits.into_iter().find(|(resource, least, _)| is_spent(resource, *least)).map(|(_, _, text)| text)
}

impl Counts {
    fn add(&mut self, other: Self) {
        let Self { present, free, usable, busy, stranded, barred } = self;
        for (sum, more) in [present, free, usable, busy, stranded, barred].into_iter().zip(other.columns()) {
            *sum = sum.saturating_add(more);
        }
    }

    pub fn columns(self) -> [u64; 6] {
        [self.present, self.free, self.usable, self.busy, self.stranded, self.barred]
    }
}

impl Unusable {
    pub fn describe(&self) -> String {
        let Cause { state, cause, .. } = &self.cause;
        format!("{} {state} on {}: {cause}", counted(self.count, "GPU"), some_of(&self.nodes))
    }
}
