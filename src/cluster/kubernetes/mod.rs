//! Reads `kubectl get nodes,pods -A -o json`, or the same from `oc`.

mod pod;
mod usage;

use std::collections::{BTreeMap, HashMap};

use serde::Deserialize;

use super::input::{Input, Outcome, Query};
use super::model::{Bar, BarKind, Cluster, Gpus, Holder, Node, Part, Scheduler, Taint};
use super::request::Job;
use super::resource::Resource;
use crate::text::words::some_of;
use usage::{Object, Quantities};

/// The key under which `matchFields` finds a node's name. No label can have it.
const NAME_FIELD: &str = "field metadata.name";
const CORDON: &str = "node.kubernetes.io/unschedulable";
const PRODUCT_LABELS: [&str; 3] =
    ["nvidia.com/gpu.product", "amd.com/gpu.product-name", "gpu.intel.com/product"];

#[derive(Default)]
pub struct Reports<'a> {
    wanted: Option<&'a str>,
    /// Set once we have asked it ourselves.
    client: Option<&'static str>,
    nodes: BTreeMap<String, Part>,
    holders: Vec<Holder>,
    jobs: BTreeMap<String, Job>,
}

#[derive(Default, Deserialize)]
#[serde(default, bound = "'de: 'a")]
struct NodeObject<'a> {
    metadata: NodeMetadata,
    spec: NodeSpec,
    status: NodeStatus<'a>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct NodeMetadata {
    name: String,
    labels: BTreeMap<Box<str>, Box<str>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct NodeSpec {
    unschedulable: bool,
    taints: Vec<Taint>,
}

#[derive(Default, Deserialize)]
#[serde(default, bound = "'de: 'a")]
struct NodeStatus<'a> {
    capacity: Quantities<'a>,
    allocatable: Option<Quantities<'a>>,
}

/// The JSON value that comes next, with its length.
pub fn parse<'de, T: Deserialize<'de>>(input: &'de Input) -> Outcome<Option<(T, usize)>> {
    let mut values = serde_json::Deserializer::from_slice(input.rest()).into_iter();
    match values.next() {
        Some(Err(error)) if !error.is_eof() => {
            let text = error.to_string();
            let problem = text.split(" at line ").next().unwrap_or_default();
            Err(format!("line {}: {problem:.200}", input.line_number() + error.line().saturating_sub(1)))
        }
        value => Ok(value.and_then(Result::ok).map(|value| (value, values.byte_offset()))),
    }
}

impl<'a> Reports<'a> {
    pub fn new(wanted: Option<&'a str>) -> Self {
        Self { wanted, ..Self::default() }
    }

    pub fn queries(&mut self, client: &'static str) -> Vec<Query> {
        self.client = Some(client);
        vec![Query::needed(&format!("{client} get nodes,pods --all-namespaces --output=json"), None)]
    }

    pub fn read_object(&mut self, input: &mut Input) -> Outcome<()> {
        input.record(|input| {
            let Some((object, length)) = parse::<Object>(input)? else { return Ok(None) };
            // The API server's own lists leave out their items' kind.
            let taken = match (&*object.kind.0, object.spec.containers.is_empty()) {
                ("Pod", _) | ("", false) => self.take_pod(&object, &input.rest()[..length]),
                ("Node" | "", _) => parse(input)?.map_or(Ok(()), |(node, _)| self.take_node(node)),
                _ => Ok(()),
            };
            taken
                .map(|()| Some(((), length)))
                .map_err(|problem| input.problem(format!("{:.253}: {problem}", object.metadata.name.0)))
        })
    }

    fn take_pod(&mut self, pod: &Object, json: &[u8]) -> Outcome<()> {
        let name = pod.full_name();
        if self.wanted.is_some_and(|wanted| wanted == name || wanted == pod.metadata.name.0) {
            self.jobs.insert(name.clone(), pod::job(pod, json, self.client.unwrap_or("kubectl"))?);
        }
        if !pod.spec.node_name.0.is_empty() && !pod.has_ended() {
            let is_lasting = pod.spec.restart_policy.as_ref().is_none_or(|policy| policy.0 == "Always");
            let amounts = pod.request()?.into_iter().collect();
            self.holders.push(Holder { name, place: pod.spec.node_name.0.to_string(), amounts, is_lasting });
        }
        Ok(())
    }

    fn take_node(&mut self, NodeObject { metadata, spec, status }: NodeObject) -> Outcome<()> {
        let mut part =
            Part { name: metadata.name, labels: metadata.labels.into_iter().collect(), ..Part::default() };
        part.labels.push((NAME_FIELD.into(), part.name.as_str().into()));
        part.set_totals(usage::amounts(status.allocatable.as_ref().unwrap_or(&status.capacity))?);
        let capacity = usage::amounts(&status.capacity)?;
        for resource in capacity.keys().filter(|resource| resource.is_gpu()) {
            part.stock.entry(resource.clone()).or_default();
        }
        let gpus =
            part.stock.iter().filter(|(resource, _)| resource.is_gpu()).filter_map(|(resource, stock)| {
                let unhealthy = capacity.get(resource).map_or(0, |all| all.saturating_sub(stock.total));
                (stock.total > 0 || unhealthy > 0).then(|| Gpus {
                    type_name: type_name(&part, resource),
                    resource: resource.clone(),
                    unhealthy,
                })
            });
        part.gpus = gpus.collect();

        let mut taints = spec.taints;
        taints.retain(|taint| taint.effect != "PreferNoSchedule");
        if spec.unschedulable && !taints.iter().any(|taint| taint.key == CORDON) {
            taints.push(Taint {
                key: CORDON.to_owned(),
                effect: "NoSchedule".to_owned(),
                ..Taint::default()
            });
        }
        part.bars = taints.into_iter().map(bar).collect();
        self.nodes.insert(part.name.clone(), part);
        Ok(())
    }

    pub fn finish(mut self) -> Outcome<(Cluster, Option<Job>)> {
        if self.nodes.is_empty() {
            return Err(
                "there is no node in the input; it should be that of `kubectl get nodes,pods -A -o json`"
                    .to_owned(),
            );
        }
        // A pod may be in several of the files.
        self.holders.sort_unstable_by(|first, second| first.name.cmp(&second.name));
        self.holders.dedup_by(|first, second| first.name == second.name);
        let mut by_name: HashMap<_, _> =
            self.nodes.iter_mut().map(|(name, part)| (name.as_str(), part)).collect();
        for holder in &self.holders {
            if let Some(part) = by_name.get_mut(holder.place.as_str()) {
                holder
                    .amounts
                    .iter()
                    .for_each(|(resource, amount)| part.use_up(resource, *amount, holder.is_lasting));
            }
        }
        let namespace = |holder: Option<&Holder>| Some(holder?.name.split('/').next()?.to_owned());
        let may_be_partial =
            self.client.is_none() && namespace(self.holders.first()) == namespace(self.holders.last());
        let gap = "The input has the running pods of one namespace at most. If it was saved without -A, less is free than this says.";
        let job = self.wanted.map(|wanted| choose(self.jobs, wanted)).transpose()?;
        let nodes = self.nodes.into_values().map(Node::whole).collect();
        let gaps = Vec::from_iter(may_be_partial.then(|| gap.to_owned()));
        Ok((Cluster { scheduler: Scheduler::Kubernetes, nodes, holders: self.holders, gaps }, job))
    }
}

fn choose(jobs: BTreeMap<String, Job>, wanted: &str) -> Outcome<Job> {
    let (names, mut jobs): (Vec<_>, Vec<_>) = jobs.into_iter().unzip();
    match jobs.pop() {
        Some(job) if jobs.is_empty() => Ok(job),
        Some(_) => Err(format!("several pods have that name; choose from {}", some_of(&names))),
        None => Err(format!("there is no pod {wanted}")),
    }
}

/// The product, where the vendor's operator has labelled the node with it.
fn type_name(part: &Part, resource: &Resource) -> String {
    let name = resource.name().unwrap_or_default();
    let vendor = name.split('/').next().unwrap_or_default();
    let mut labels = PRODUCT_LABELS.iter().filter(|label| label.starts_with(vendor));
    labels
        .find_map(|label| part.values(label).next())
        .map_or(name.to_owned(), |product| format!("{name} ({product})"))
}

/// Kubernetes sets and removes the taints of its own domain by the node's health.
fn bar(taint: Taint) -> Bar {
    let bar = match taint.key.strip_prefix("node.kubernetes.io/") {
        _ if taint.key == CORDON => Bar::new(BarKind::Cordoned, None),
        Some(trouble) => Bar::new(BarKind::Down, Some(trouble)),
        None => Bar::new(BarKind::Tainted, None),
    };
    Bar { taint: Some(taint), ..bar }
}
