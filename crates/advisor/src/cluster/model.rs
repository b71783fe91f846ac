//! Describes a cluster in terms that suit every scheduler: its nodes, their resources, the jobs that hold
//! those resources, and the states that keep new jobs off a node.

use std::collections::BTreeMap;

use gpufence::slurm::hostlist::HostList;
use serde::Serialize;

use super::resource::{Amounts, Resource};

/// A scheduler whose output we can read.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Scheduler {
    Slurm,
    Pbs,
    Lsf,
    Kubernetes,
}

/// The state of a whole cluster at the moment when the scheduler reported it.
pub struct Cluster {
    pub scheduler: Scheduler,
    pub nodes: Vec<Node>,
    /// The resources that running jobs hold, used to tell the user who is in the way.
    pub holders: Vec<Holder>,
    /// Warnings that the input may be incomplete, so that there may be less room than it seems.
    pub caveats: Vec<String>,
}

/// One machine, made of one or more parts.
///
/// Only PBS divides a machine into several parts, its vnodes. A request may use several of them together.
pub struct Node {
    pub name: String,
    pub parts: Vec<Part>,
}

/// The smallest part of a node that has its own resources, labels and a state: a PBS vnode, or else a whole node.
#[derive(Default)]
pub struct Part {
    pub name: String,
    /// The keys and values that a job can select by. A key may appear with several values.
    pub labels: Vec<(Box<str>, Box<str>)>,
    /// How much of each resource the part has, and how much of it is in use.
    pub stock: BTreeMap<Resource, Stock>,
    /// One entry for each type of GPU. Their counts are in `stock`.
    pub gpus: Vec<Gpus>,
    /// Why some of the GPUs that `gpus` counts as unhealthy are out of service, where the scheduler's output says.
    pub outages: Vec<GpuOutage>,
    /// The limits on how many more of the part's GPUs the caller may have. Only `avail` sets and uses them.
    pub quotas: Vec<Quota>,
    /// The states, such as a drain, that keep new jobs off this part.
    pub bars: Vec<Bar>,
    /// Whether any job runs here. Only set for PBS and LSF, where it matters to exclusive placement.
    pub has_jobs: bool,
    /// Whether the running jobs leave no room for another, even if `stock` shows free resources.
    pub is_occupied: bool,
    pub sharing: Sharing,
}

/// How much of one resource a part has, and how much of it jobs hold.
#[derive(Clone, Copy, Default)]
pub struct Stock {
    pub total: u64,
    pub used: u64,
    /// The portion of `used` that is held by jobs that never end by themselves.
    pub permanent: u64,
}

/// One type of GPU that a part has.
pub struct Gpus {
    /// The name under which `gpufence avail` lists the type.
    pub type_name: String,
    /// The key under which the part's stock counts these GPUs.
    pub resource: Resource,
    /// How many are installed but out of service: unhealthy, drained or reserved. The stock does not include them.
    pub unhealthy: u64,
}

/// Some GPUs of one type that are out of service for one cause.
pub struct GpuOutage {
    pub resource: Resource,
    pub count: u64,
    /// The cause in words, such as `gpu2: it has fallen off the bus`.
    pub cause: String,
}

/// How many more GPUs of one type the caller may have, on all parts together that have a quota with this cause.
#[derive(Clone)]
pub struct Quota {
    pub resource: Resource,
    pub left: u64,
    /// The limit in words, such as `you use 5 of your 6 GPUs in the QOS normal`.
    pub cause: String,
}

/// How much a job must have to itself. In PBS a vnode sets this with `sharing`, and a job with `place`.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub enum Exclusivity {
    /// The job may run beside others.
    #[default]
    Shared,
    /// No other job may run on the same part.
    Part,
    /// No other job may run on any part of the same node.
    Node,
}

/// A part's rule for whether jobs may share it.
#[derive(Clone, Copy, Default)]
pub struct Sharing {
    pub exclusivity: Exclusivity,
    /// Whether the rule applies even to a job that asks for a different exclusivity.
    pub is_forced: bool,
}

/// A state that keeps new jobs off a part, such as a drain or a taint.
#[derive(Clone, Debug, PartialEq)]
pub struct Bar {
    pub kind: BarKind,
    /// The reason that the administrator or the scheduler gave.
    pub reason: Option<String>,
    /// If set, a job that tolerates this taint may use the part despite the bar.
    pub taint: Option<Taint>,
}

/// The states that keep jobs off a part. All but `Tainted` are temporary, and we call them outages.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BarKind {
    Drained,
    Offline,
    Cordoned,
    /// An administrator of LSF has closed the host.
    Closed,
    /// LSF has closed the host for another cause, such as its load or a time window.
    Unavailable,
    Down,
    Reserved,
    /// A job is ending there, and Slurm starts no other until it has.
    Completing,
    /// No partition or queue that the caller may use leads there. The reason is the whole description.
    Unreachable,
    /// The site has set the node aside for certain pods. This is the only kind that is meant to stay.
    Tainted,
}

/// A Kubernetes taint: a mark on a node that keeps off every pod without a matching toleration. Slurm's
/// reservations are modelled as a taint too.
#[derive(Clone, Debug, Default, PartialEq, serde::Deserialize)]
#[serde(default)]
pub struct Taint {
    pub key: String,
    pub value: String,
    pub effect: String,
}

/// The resources that one running job holds in one location.
pub struct Holder {
    /// The job as it is shown to the user, such as `job 12` or `shop/web-1`.
    pub name: String,
    /// The name of a part. In Slurm it may be a list of nodes, and the job then holds `amounts` on each.
    pub location: String,
    pub amounts: Box<[(Resource, u64)]>,
    pub lifetime: Lifetime,
}

/// Whether a running job will release its resources without anyone's help.
#[derive(Clone, Copy, PartialEq)]
pub enum Lifetime {
    /// The job ends by itself, as a batch job does.
    Finite,
    /// The job is ending already, as a pod that has been deleted is.
    Ending,
    /// The job runs until someone stops it, as a pod with `restartPolicy: Always` does.
    Permanent,
}

impl Scheduler {
    /// Returns the scheduler's name as it is written in a sentence.
    pub fn name(self) -> &'static str {
        match self {
            Self::Slurm => "Slurm",
            Self::Pbs => "PBS",
            Self::Lsf => "LSF",
            Self::Kubernetes => "Kubernetes",
        }
    }

    /// Returns what the scheduler's users call a job: `pod` or `job`.
    pub fn word_for_job(self) -> &'static str {
        if self == Self::Kubernetes { "pod" } else { "job" }
    }
}

impl Cluster {
    /// Returns the running jobs that hold resources on any part of `node`.
    pub fn holders_on<'a>(&'a self, node: &'a Node) -> impl Iterator<Item = &'a Holder> {
        let is_in_list = |location: &str| {
            location.bytes().any(|byte| b"[,".contains(&byte))
                && location.parse().is_ok_and(|list: HostList| list.contains(&node.name))
        };
        self.holders.iter().filter(move |holder| {
            node.parts.iter().any(|part| part.name == holder.location)
                || (self.scheduler == Scheduler::Slurm && is_in_list(&holder.location))
        })
    }
}

impl Node {
    /// Makes a node that consists of one part and has that part's name.
    pub fn from_part(part: Part) -> Self {
        Self { name: part.name.clone(), parts: vec![part] }
    }

    /// Whether any part of the node has a GPU, healthy or not.
    pub fn has_gpus(&self) -> bool {
        self.parts.iter().any(|part| !part.gpus.is_empty())
    }
}

impl Part {
    /// Returns every value that the part has for the label `key`.
    pub fn label_values<'a>(&'a self, key: &str) -> impl Iterator<Item = &'a str> {
        self.labels.iter().filter(move |(name, _)| **name == *key).map(|(_, value)| &**value)
    }

    /// Adds a label, keeping any other values that the key already has.
    pub fn add_label(&mut self, key: &str, value: &str) {
        self.labels.push((key.into(), value.into()));
    }

    /// Returns the part's stock of a resource, which is all zeros if the part does not have it.
    pub fn stock_of(&self, resource: &Resource) -> Stock {
        self.stock.get(resource).copied().unwrap_or_default()
    }

    /// Returns how many GPUs that would count as `resource` are out of service. Every type counts as `AnyGpu`.
    pub fn out_of_service(&self, resource: &Resource) -> u64 {
        let matching =
            self.gpus.iter().filter(|gpus| gpus.resource == *resource || *resource == Resource::AnyGpu);
        matching.map(|gpus| gpus.unhealthy).fold(0, u64::saturating_add)
    }

    /// Takes up to `count` GPUs that count as `resource` out of the stock, and notes them as out of service for `cause`.
    /// Does nothing unless `resource` is one of the part's types.
    pub fn take_out(&mut self, resource: Resource, count: u64, cause: String) {
        let count = count.min(self.stock_of(&resource).total);
        let Some(gpus) = self.gpus.iter_mut().find(|gpus| gpus.resource == resource && count > 0) else {
            return;
        };
        gpus.unhealthy += count;
        for (_, stock) in
            self.stock.iter_mut().filter(|(key, _)| [&resource, &Resource::AnyGpu].contains(key))
        {
            stock.total = stock.total.saturating_sub(count);
        }
        self.outages.push(GpuOutage { resource, count, cause });
    }

    /// Sets how much the part has of each given resource, and resets that resource's usage to zero. Other resources
    /// stay as they are.
    pub fn set_totals(&mut self, totals: Amounts) {
        self.stock.extend(
            totals.into_iter().map(|(resource, total)| (resource, Stock { total, ..Stock::default() })),
        );
    }

    /// Adds `amount` to the used stock of a resource, even beyond its total, and to the permanent portion too if
    /// `lifetime` is `Permanent`. Does nothing if the part's stock has no entry for the resource.
    pub fn add_usage(&mut self, resource: &Resource, amount: u64, lifetime: Lifetime) {
        if let Some(stock) = self.stock.get_mut(resource) {
            stock.used = stock.used.saturating_add(amount);
            if lifetime == Lifetime::Permanent {
                stock.permanent = stock.permanent.saturating_add(amount);
            }
        }
    }
}

impl Stock {
    /// Returns the amount that no job holds. It is zero if jobs hold more than the total.
    pub fn free(self) -> u64 {
        self.total.saturating_sub(self.used)
    }
}

impl Bar {
    /// Makes a bar that no job can tolerate. An empty reason counts as none.
    pub fn new(kind: BarKind, reason: Option<&str>) -> Self {
        Self { kind, reason: reason.filter(|text| !text.is_empty()).map(str::to_owned), taint: None }
    }

    /// Whether gpufence itself has set the bar for a fault. It would set it again if somebody only removed it.
    pub fn was_set_by_gpufence(&self) -> bool {
        self.reason.as_ref().is_some_and(|reason| reason.starts_with(engine::node::outage::PREFIX))
    }

    /// Describes the bar and the first 120 characters of its reason for the user, such as `drained (bad fan)`.
    pub fn describe(&self) -> String {
        let state = match (self.kind, &self.taint) {
            (BarKind::Tainted, Some(Taint { key, value, effect })) => {
                format!("tainted with {key}{}{value}:{effect}", if value.is_empty() { "" } else { "=" })
            }
            (BarKind::Unreachable, _) => return self.reason.clone().unwrap_or_default(),
            (BarKind::Completing, _) => "still cleaning up after a job".to_owned(),
            (kind, _) => format!("{kind:?}").to_lowercase(),
        };
        self.reason.as_ref().map_or(state.clone(), |reason| format!("{state} ({reason:.120})"))
    }
}

impl Taint {
    /// Returns the toleration that a pod needs for this taint. It is JSON, so it can be pasted into YAML too.
    pub fn toleration(&self) -> serde_json::Value {
        let Self { key, value, effect } = self;
        match value.is_empty() {
            true => serde_json::json!({"key": key, "operator": "Exists", "effect": effect}),
            false => serde_json::json!({"key": key, "operator": "Equal", "value": value, "effect": effect}),
        }
    }
}
