//! Nodes, what they have and what bars them.

use std::collections::BTreeMap;

use serde::Serialize;

use super::resource::{Amounts, Resource};
use crate::text::hostlist::HostList;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Scheduler {
    Slurm,
    Pbs,
    Kubernetes,
}

pub struct Cluster {
    pub scheduler: Scheduler,
    pub nodes: Vec<Node>,
    pub holders: Vec<Holder>,
    /// What the input leaves out, so that there may be less room than it seems.
    pub gaps: Vec<String>,
}

/// One machine. Only PBS cuts it into several parts, its vnodes, which a request may draw on together.
pub struct Node {
    pub name: String,
    pub parts: Vec<Part>,
}

#[derive(Default)]
pub struct Part {
    pub name: String,
    /// A key may come with several values.
    pub labels: Vec<(Box<str>, Box<str>)>,
    pub stock: BTreeMap<Resource, Stock>,
    pub gpus: Vec<Gpus>,
    pub bars: Vec<Bar>,
    pub has_jobs: bool,
    /// Its jobs leave no room for another, whatever its stock says.
    pub is_taken: bool,
    pub sharing: Sharing,
}

#[derive(Clone, Copy, Default)]
pub struct Stock {
    pub total: u64,
    pub used: u64,
    /// The part of `used` whose holders do not end by themselves.
    pub lasting: u64,
}

pub struct Gpus {
    pub type_name: String,
    pub resource: Resource,
    /// Present, but left out of the stock.
    pub unhealthy: u64,
}

/// PBS's `sharing`, and the `place` that a job may ask for.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub enum Exclusivity {
    #[default]
    Shared,
    Part,
    Node,
}

#[derive(Clone, Copy, Default)]
pub struct Sharing {
    pub exclusivity: Exclusivity,
    /// Whether a job has no say.
    pub is_forced: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Bar {
    pub kind: BarKind,
    /// The administrator's reason.
    pub reason: Option<String>,
    /// What a job must tolerate to pass.
    pub taint: Option<Taint>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BarKind {
    Drained,
    Offline,
    Cordoned,
    Down,
    Reserved,
    /// The only kind that is meant to stay.
    Tainted,
}

#[derive(Clone, Debug, Default, PartialEq, serde::Deserialize)]
#[serde(default)]
pub struct Taint {
    pub key: String,
    pub value: String,
    pub effect: String,
}

/// A running job's share of a part, or in Slurm of each in a list of nodes.
pub struct Holder {
    pub name: String,
    pub place: String,
    pub amounts: Box<[(Resource, u64)]>,
    pub is_lasting: bool,
}

impl Scheduler {
    pub fn name(self) -> &'static str {
        match self {
            Self::Slurm => "Slurm",
            Self::Pbs => "PBS",
            Self::Kubernetes => "Kubernetes",
        }
    }

    pub fn word_for_job(self) -> &'static str {
        if self == Self::Kubernetes { "pod" } else { "job" }
    }
}

impl Cluster {
    pub fn holders_on<'a>(&'a self, node: &'a Node) -> impl Iterator<Item = &'a Holder> {
        let is_in_list = |place: &str| {
            place.contains(['[', ',']) && place.parse().is_ok_and(|list: HostList| list.contains(&node.name))
        };
        self.holders.iter().filter(move |holder| {
            node.parts.iter().any(|part| part.name == holder.place)
                || (self.scheduler == Scheduler::Slurm && is_in_list(&holder.place))
        })
    }
}

impl Node {
    pub fn whole(part: Part) -> Self {
        Self { name: part.name.clone(), parts: vec![part] }
    }

    pub fn has_gpus(&self) -> bool {
        self.parts.iter().any(|part| !part.gpus.is_empty())
    }
}

impl Part {
    pub fn values<'a>(&'a self, key: &str) -> impl Iterator<Item = &'a str> {
        self.labels.iter().filter(move |(own, _)| **own == *key).map(|(_, value)| &**value)
    }

    pub fn label(&mut self, key: &str, value: &str) {
        self.labels.push((key.into(), value.into()));
    }

    pub fn stock_of(&self, resource: &Resource) -> Stock {
        self.stock.get(resource).copied().unwrap_or_default()
    }

    pub fn set_totals(&mut self, totals: Amounts) {
        self.stock.extend(
            totals.into_iter().map(|(resource, total)| (resource, Stock { total, ..Stock::default() })),
        );
    }

    pub fn use_up(&mut self, resource: &Resource, amount: u64, is_lasting: bool) {
        if let Some(stock) = self.stock.get_mut(resource) {
            stock.used = stock.used.saturating_add(amount);
            stock.lasting = stock.lasting.saturating_add(if is_lasting { amount } else { 0 });
        }
    }
}

impl Stock {
    pub fn free(self) -> u64 {
        self.total.saturating_sub(self.used)
    }
}

impl Bar {
    pub fn new(kind: BarKind, reason: Option<&str>) -> Self {
        Self { kind, reason: reason.filter(|text| !text.is_empty()).map(str::to_owned), taint: None }
    }

    /// Such as `drained (bad fan)`.
    pub fn describe(&self) -> String {
        let state = match (self.kind, &self.taint) {
            (BarKind::Tainted, Some(Taint { key, value, effect })) => {
                format!("tainted with {key}{}{value}:{effect}", if value.is_empty() { "" } else { "=" })
            }
            (kind, _) => format!("{kind:?}").to_lowercase(),
        };
        self.reason.as_ref().map_or(state.clone(), |reason| format!("{state} ({reason:.120})"))
    }
}

impl Taint {
    /// As JSON, which is YAML too.
    pub fn toleration(&self) -> serde_json::Value {
        let Self { key, value, effect } = self;
        match value.is_empty() {
            true => serde_json::json!({"key": key, "operator": "Exists", "effect": effect}),
            false => serde_json::json!({"key": key, "operator": "Equal", "value": value, "effect": effect}),
        }
    }
}
