//! Counts the GPUs that are present, free and usable, and says why the other free ones cannot be used.

use std::collections::{BTreeMap, BTreeSet};

use gpufence::slurm::gres::SHARED;
use serde::Serialize;

use super::model::{BarKind, Cluster, Gpus, Node, Part, Scheduler};
use super::resource::{CPU, MIB, Resource};
use crate::text::words::{counted, some_of};

/// A node with less CPU than this free can start no useful GPU job, so its free GPUs are stranded.
const MIN_FREE_CPU: u64 = CPU;
/// A node with less memory than this free can start no useful GPU job either.
const MIN_FREE_MEMORY: u64 = 256 * MIB;

/// The report of `gpufence avail`, in the shape of its JSON.
#[derive(Serialize)]
pub struct Availability {
    /// The version of the JSON format.
    schema: u32,
    scheduler: Scheduler,
    pub types: Vec<TypeSummary>,
    pub nodes: Vec<NodeSummary>,
    /// Warnings that the input may be incomplete.
    pub notes: Vec<String>,
}

/// The number of GPUs in each state. `present = busy + free`, and `free = usable + stranded + barred`.
#[derive(Clone, Copy, Default, Serialize)]
pub struct Counts {
    pub present: u64,
    pub free: u64,
    /// Free GPUs that a job could get now.
    pub usable: u64,
    pub busy: u64,
    /// Free GPUs on a node that has run out of something else that a job needs, such as CPUs.
    pub stranded: u64,
    /// Free GPUs that are out of service, on a node that is drained, tainted or the like, or not for the caller.
    pub barred: u64,
}

/// The GPUs of one type across the whole cluster.
#[derive(Default, Serialize)]
pub struct TypeSummary {
    #[serde(rename = "type")]
    pub name: String,
    #[serde(flatten)]
    pub counts: Counts,
    /// The free GPUs that jobs cannot use, grouped by cause, with the largest group first.
    pub unusable: Vec<Unusable>,
}

/// The GPUs of one type on one node.
#[derive(Serialize)]
pub struct NodeSummary {
    pub node: String,
    #[serde(rename = "type")]
    pub type_name: String,
    #[serde(flatten)]
    pub counts: Counts,
    /// Why some of the free GPUs cannot be used.
    pub causes: Vec<String>,
}

/// A group of free GPUs that jobs cannot use, all for the same cause.
#[derive(Serialize)]
pub struct Unusable {
    pub count: u64,
    #[serde(flatten)]
    pub cause: Cause,
    pub nodes: Vec<String>,
}

/// Why jobs cannot use some free GPUs.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Cause {
    pub state: UnusableState,
    /// The cause in words, such as `drained (bad fan)`.
    pub cause: String,
    /// The tolerations, each as JSON text, that a pod needs for the taints among the causes.
    pub tolerations: Vec<String>,
}

/// Which of the [`Counts`] an unusable GPU belongs to.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum UnusableState {
    Barred,
    Stranded,
}

/// The running totals for one GPU type, while the nodes are being counted.
#[derive(Default)]
struct TypeTally<'a> {
    /// How many GPUs have been counted as usable under each quota, by its cause.
    quota_used: BTreeMap<&'a str, u64>,
    counts: Counts,
    unusable: BTreeMap<Cause, Unusable>,
}

/// Counts the cluster's GPUs, both by type and by node and type.
pub fn availability(cluster: &Cluster) -> Availability {
    let mut tallies = BTreeMap::<&str, TypeTally>::new();
    let mut nodes = Vec::new();
    for node in &cluster.nodes {
        let shortage = exhausted_resource(node);
        let mut rows = BTreeMap::<&str, NodeSummary>::new();
        for part in &node.parts {
            for gpus in &part.gpus {
                let tally = tallies.entry(&gpus.type_name).or_default();
                let row = rows.entry(&gpus.type_name).or_insert_with(|| NodeSummary {
                    node: node.name.clone(),
                    type_name: gpus.type_name.clone(),
                    counts: Counts::default(),
                    causes: Vec::new(),
                });
                let (counts, unusable) =
                    count_gpus(cluster.scheduler, part, gpus, shortage, &mut tally.quota_used);
                tally.counts.add(counts);
                row.counts.add(counts);
                for (cause, count) in unusable {
                    if !row.causes.contains(&cause.cause) {
                        row.causes.push(cause.cause.clone());
                    }
                    tally.add_unusable(node, cause, count);
                }
            }
        }
        nodes.extend(rows.into_values());
    }
    let types = tallies.into_iter().map(|(name, tally)| tally.into_summary(name)).collect();
    let notes =
        cluster.caveats.iter().cloned().chain(note_uncounted(cluster)).chain(note_untyped_use(cluster));
    Availability { schema: 1, scheduler: cluster.scheduler, types, nodes, notes: notes.collect() }
}

/// Returns a note if some Slurm or PBS nodes have no GPUs that we count, but have resources that are named like GPUs or
/// like shares of them.
fn note_uncounted(cluster: &Cluster) -> Option<String> {
    [Scheduler::Slurm, Scheduler::Pbs].contains(&cluster.scheduler).then_some(())?;
    let is_like_gpus = |name: &&str| {
        let name = name.to_lowercase();
        ["gpu", "accelerator"].iter().any(|word| name.contains(word)) || SHARED.contains(&name.as_str())
    };
    let (mut names, mut hosts) = (BTreeSet::new(), Vec::new());
    for node in cluster.nodes.iter().filter(|node| !node.has_gpus()) {
        let stocks = node.parts.iter().flat_map(|part| &part.stock).filter(|(_, stock)| stock.total > 0);
        // Under PBS, a number that is not known to be consumed is a label.
        let labels = node.parts.iter().flat_map(|part| &part.labels);
        let numbers = labels.filter(|(_, value)| value.parse().is_ok_and(|number: u64| number > 0));
        let own = stocks.filter_map(|(resource, _)| resource.name()).chain(numbers.map(|(key, _)| &**key));
        let own: Vec<_> = own.filter(is_like_gpus).collect();
        hosts.extend((!own.is_empty()).then_some(&node.name));
        names.extend(own);
    }
    let names = some_of(&Vec::from_iter(names));
    (!hosts.is_empty())
        .then(|| format!("Not counted: {names} on {}, which may be GPUs or shares of GPUs.", some_of(&hosts)))
}

/// Returns a note if some Slurm nodes have more GPUs in use than their types account for, as with untyped shards.
fn note_untyped_use(cluster: &Cluster) -> Option<String> {
    let has_untyped_use = |part: &&Part| {
        let by_type =
            part.gpus.iter().map(|gpus| part.stock_of(&gpus.resource).used).fold(0, u64::saturating_add);
        cluster.scheduler == Scheduler::Slurm && part.stock_of(&Resource::AnyGpu).used > by_type
    };
    let parts = cluster.nodes.iter().flat_map(|node| &node.parts).filter(has_untyped_use);
    let names = Some(Vec::from_iter(parts.map(|part| &part.name))).filter(|names| !names.is_empty())?;
    Some(format!(
        "On {}, some of the free GPUs serve shares to jobs. Slurm does not say of which type they are, so fewer GPUs may be usable than are shown.",
        some_of(&names)
    ))
}

impl TypeTally<'_> {
    /// Adds `count` GPUs of a node to the group for `cause`. All calls for one node must come together.
    fn add_unusable(&mut self, node: &Node, cause: Cause, count: u64) {
        let group =
            self.unusable.entry(cause.clone()).or_insert(Unusable { count: 0, cause, nodes: Vec::new() });
        group.count = group.count.saturating_add(count);
        if group.nodes.last() != Some(&node.name) {
            group.nodes.push(node.name.clone());
        }
    }

    /// Turns the totals into the report for the type `name`, with the largest group of unusable GPUs first.
    fn into_summary(self, name: &str) -> TypeSummary {
        let mut unusable: Vec<_> = self.unusable.into_values().collect();
        unusable.sort_by_key(|group| std::cmp::Reverse(group.count));
        TypeSummary { name: name.to_owned(), counts: self.counts, unusable }
    }
}

/// Counts the GPUs of one type on one part, and says how many of the free ones are unusable for each cause. Unhealthy
/// GPUs count as present, and as barred unless a job holds them. `shortage` says what the part's node has run out of.
/// A free GPU gets at most one cause, which [`why_unusable`] picks.
fn count_gpus<'a>(
    scheduler: Scheduler,
    part: &'a Part,
    gpus: &Gpus,
    shortage: Option<&str>,
    quota_used: &mut BTreeMap<&'a str, u64>,
) -> (Counts, Vec<(Cause, u64)>) {
    let stock = part.stock_of(&gpus.resource);
    let present = stock.total.saturating_add(gpus.unhealthy);
    // A pod may still hold a GPU that has become unhealthy, so `used` may exceed the healthy total.
    let busy = stock.used.min(present);
    let free = present - busy;

    let mut unusable =
        Vec::from_iter(why_unusable(scheduler, part, shortage).map(|cause| (cause, stock.free())));
    if unusable.is_empty() {
        unusable.extend(over_quota(part, gpus, stock.free(), quota_used));
    }
    let mut unexplained = free - stock.free();
    for outage in part.outages.iter().filter(|outage| outage.resource == gpus.resource) {
        let count = outage.count.min(unexplained);
        unusable.push((Cause::new(UnusableState::Barred, &outage.cause), count));
        unexplained -= count;
    }
    let unhealthy = Cause::new(UnusableState::Barred, "unhealthy, according to the device plugin");
    unusable.push((unhealthy, unexplained));
    unusable.retain(|&(_, count)| count > 0);

    let count_in = |state| {
        unusable.iter().filter(|(cause, _)| cause.state == state).map(|(_, count)| count).sum::<u64>()
    };
    let (stranded, barred) = (count_in(UnusableState::Stranded), count_in(UnusableState::Barred));
    (Counts { present, free, usable: free - stranded - barred, busy, stranded, barred }, unusable)
}

/// Charges a part's `usable` GPUs of one type to its quota for them, if it has one, and returns those that exceed it.
fn over_quota<'a>(
    part: &'a Part,
    gpus: &Gpus,
    usable: u64,
    quota_used: &mut BTreeMap<&'a str, u64>,
) -> Option<(Cause, u64)> {
    let quota = part.quotas.iter().find(|quota| quota.resource == gpus.resource)?;
    let used = quota_used.entry(&quota.cause).or_default();
    let allowed = usable.min(quota.left.saturating_sub(*used));
    *used += allowed;
    Some((Cause::new(UnusableState::Barred, &quota.cause), usable - allowed))
}

/// Returns why jobs cannot use a part's free, healthy GPUs, or `None` if they can. If the part has bars, the GPUs are
/// barred by all of them. Otherwise they are stranded by the node's `shortage`, or else by the part's being occupied.
/// Under LSF, being occupied comes first.
fn why_unusable(scheduler: Scheduler, part: &Part, shortage: Option<&str>) -> Option<Cause> {
    if part.bars.is_empty() {
        let text = match scheduler {
            // An occupied host has nothing free, so a shortage would name the wrong cause.
            Scheduler::Lsf if part.is_occupied && part.stock_of(&Resource::Slots).free() > 0 => {
                "a job has the host to itself"
            }
            Scheduler::Lsf if part.is_occupied => "no job slot is free",
            _ => shortage.or(part.is_occupied.then_some("a job has the vnode to itself"))?,
        };
        return Some(Cause::new(UnusableState::Stranded, text));
    }
    let taints =
        part.bars.iter().filter(|bar| bar.kind == BarKind::Tainted).filter_map(|bar| bar.taint.as_ref());
    let bars: Vec<_> = part.bars.iter().map(|bar| bar.describe()).collect();
    Some(Cause {
        state: UnusableState::Barred,
        cause: bars.join(", "),
        tolerations: taints.map(|taint| taint.toleration().to_string()).collect(),
    })
}

impl Cause {
    /// Makes a cause that no toleration overcomes.
    fn new(state: UnusableState, text: &str) -> Self {
        Self { state, cause: text.to_owned(), tolerations: Vec::new() }
    }
}

/// Returns a message if the node has less than one CPU, one job slot, 256 MiB of memory or one pod slot free,
/// naming the first that applies. Barred and occupied parts have nothing free. Each limit is capped at the node's
/// total, so a resource that the node does not have never runs out.
fn exhausted_resource(node: &Node) -> Option<&'static str> {
    let is_exhausted = |resource: &Resource, least: u64| {
        let all = node.parts.iter().map(|part| part.stock_of(resource).total).fold(0, u64::saturating_add);
        let open = node.parts.iter().filter(|part| part.bars.is_empty() && !part.is_occupied);
        open.map(|part| part.stock_of(resource).free()).fold(0, u64::saturating_add) < least.min(all)
    };
    let limits = [
        (Resource::Cpu, MIN_FREE_CPU, "no CPU is free"),
        (Resource::Slots, 1, "no job slot is free"),
        (Resource::Memory, MIN_FREE_MEMORY, "no memory is free"),
        (Resource::Other("pods".to_owned()), 1, "no pod slot is free"),
    ];
    limits.into_iter().find(|(resource, least, _)| is_exhausted(resource, *least)).map(|(_, _, text)| text)
}

impl Counts {
    /// Adds each of the other's counts to the same count here.
    fn add(&mut self, other: Self) {
        let Self { present, free, usable, busy, stranded, barred } = self;
        for (sum, more) in [present, free, usable, busy, stranded, barred].into_iter().zip(other.columns()) {
            *sum = sum.saturating_add(more);
        }
    }

    /// Returns the counts in the order of the table's columns.
    pub fn columns(self) -> [u64; 6] {
        [self.present, self.free, self.usable, self.busy, self.stranded, self.barred]
    }
}

impl Unusable {
    /// Describes the group for the user, such as `2 GPUs barred on n1: drained (bad fan)`.
    pub fn describe(&self) -> String {
        let Cause { state, cause, .. } = &self.cause;
        let state = match state {
            UnusableState::Barred => "barred",
            UnusableState::Stranded => "stranded",
        };
        format!("{} {state} on {}: {cause}", counted(self.count, "GPU"), some_of(&self.nodes))
    }
}
