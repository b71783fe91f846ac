//! Parses the output of `kubectl get nodes,pods -A -o json`, or of the same command with OpenShift's `oc`.

mod fixes;
mod pod;
mod usage;

use std::collections::{BTreeMap, HashMap};

use serde::Deserialize;

use super::error::{Error, KubernetesError, Result};
use super::input::{Input, Query};
use super::model::{Bar, BarKind, Cluster, Gpus, Holder, Lifetime, Node, Part, Scheduler, Taint};
use super::request::Job;
use super::resource::Resource;
use usage::{Object, Quantities};

/// The label under which we store a node's name, for `matchFields`. The space keeps any real label from
/// having it.
const NAME_FIELD: &str = "field metadata.name";
/// The key of the taint that Kubernetes puts on a cordoned node.
const CORDON: &str = "node.kubernetes.io/unschedulable";
/// The labels in which the vendors' operators record the model of a node's GPUs.
const PRODUCT_LABELS: [&str; 3] =
    ["nvidia.com/gpu.product", "amd.com/gpu.product-name", "gpu.intel.com/product"];

/// What has been read so far from Kubernetes's output.
#[derive(Default)]
pub struct Reports<'a> {
    /// The pod that the user asked about, as `NAME` or `NAMESPACE/NAME`.
    wanted: Option<&'a str>,
    /// The program that we ran, `kubectl` or `oc`. `None` if the input is saved output.
    client: Option<&'static str>,
    nodes: BTreeMap<String, Part>,
    holders: Vec<Holder>,
    /// The pods that match `wanted`, by full name. Pods in different namespaces can share a name.
    jobs: BTreeMap<String, Job>,
}

/// The fields of a Node object that we use.
#[derive(Default, Deserialize)]
#[serde(default, bound = "'de: 'a")]
struct NodeObject<'a> {
    metadata: NodeMetadata,
    spec: NodeSpec,
    status: NodeStatus<'a>,
}

/// A Node's name and labels.
#[derive(Default, Deserialize)]
#[serde(default)]
struct NodeMetadata {
    name: String,
    labels: BTreeMap<Box<str>, Box<str>>,
}

/// The settings that keep pods off a Node.
#[derive(Default, Deserialize)]
#[serde(default)]
struct NodeSpec {
    /// Whether the node is cordoned.
    unschedulable: bool,
    taints: Vec<Taint>,
}

/// A Node's resources.
#[derive(Default, Deserialize)]
#[serde(default, bound = "'de: 'a")]
struct NodeStatus<'a> {
    /// All that is installed, including unhealthy GPUs.
    capacity: Quantities<'a>,
    /// The portion of `capacity` that pods can be given.
    allocatable: Option<Quantities<'a>>,
}

/// Parses the next JSON value in the input's buffer, without consuming it. Returns the value and its length in bytes,
/// or `None` if the buffer ends before the value does. Invalid JSON, or JSON that is no `T`, is an error with a line
/// number.
pub fn parse_json<'de, T: Deserialize<'de>>(input: &'de Input) -> Result<Option<(T, usize)>> {
    let mut values = serde_json::Deserializer::from_slice(input.rest()).into_iter();
    match values.next() {
        Some(Err(error)) if !error.is_eof() => {
            let line = input.line_number() + error.line().saturating_sub(1);
            Err(Error::Json(error).at_line(line))
        }
        value => Ok(value.and_then(Result::ok).map(|value| (value, values.byte_offset()))),
    }
}

impl<'a> Reports<'a> {
    /// Starts with nothing read. `wanted` is the name of the pod to look for.
    pub fn new(wanted: Option<&'a str>) -> Self {
        Self { wanted, ..Self::default() }
    }

    /// Returns the one command that lists all nodes and pods. Also remembers `client`, so that fixes use it
    /// too.
    pub fn queries(&mut self, client: &'static str) -> Vec<Query> {
        self.client = Some(client);
        vec![Query::required(&format!("{client} get nodes,pods --all-namespaces --output=json"), None)]
    }

    /// Consumes the next JSON object, and stores it if it is a pod or a node; other kinds are skipped. An object
    /// without a `kind` is taken for a pod if it has containers, and otherwise for a node.
    pub fn read_object(&mut self, input: &mut Input) -> Result<()> {
        input.read_record(|input| {
            let Some((object, length)) = parse_json::<Object>(input)? else { return Ok(None) };
            // The API server's own lists leave out their items' kind. A pod is then known by its containers.
            let outcome = match (&*object.kind.0, object.spec.containers.is_empty()) {
                ("Pod", _) | ("", false) => self.add_pod(&object, &input.rest()[..length]),
                ("Node" | "", _) => parse_json(input)?.map_or(Ok(()), |(node, _)| self.add_node(node)),
                _ => Ok(()),
            };
            outcome.map_err(|cause| {
                let name = object.metadata.name.0.to_string();
                input.locate(Error::InKubernetesObject { name, cause: cause.into() })
            })?;
            Ok(Some(((), length)))
        })
    }

    /// Records what a pod holds, if it is bound to a node and has not ended. If it is the wanted pod, also
    /// parses its request from `json`, which is the pod's full text.
    fn add_pod(&mut self, pod: &Object, json: &[u8]) -> Result<()> {
        let name = pod.full_name();
        if self.wanted.is_some_and(|wanted| wanted == name || wanted == pod.metadata.name.0) {
            self.jobs.insert(name.clone(), pod::parse_job(pod, json, self.client.unwrap_or("kubectl"))?);
        }
        if !pod.spec.node_name.0.is_empty() && !pod.has_ended() {
            let restarts_always = pod.spec.restart_policy.as_ref().is_none_or(|policy| policy.0 == "Always");
            let lifetime = if restarts_always { Lifetime::Permanent } else { Lifetime::Finite };
            let amounts = pod.request()?.into_iter().collect();
            self.holders.push(Holder { name, location: pod.spec.node_name.0.to_string(), amounts, lifetime });
        }
        Ok(())
    }

    /// Stores a node with its labels, resources and taints, replacing any earlier one of that name. GPUs that are in
    /// its capacity but not allocatable count as unhealthy. A cordon becomes a bar too, and `PreferNoSchedule` taints
    /// are dropped. Fails on an invalid quantity.
    fn add_node(&mut self, NodeObject { metadata, spec, status }: NodeObject) -> Result<()> {
        let mut part =
            Part { name: metadata.name, labels: metadata.labels.into_iter().collect(), ..Part::default() };
        part.labels.push((NAME_FIELD.into(), part.name.as_str().into()));
        part.set_totals(usage::parse_amounts(status.allocatable.as_ref().unwrap_or(&status.capacity))?);
        let capacity = usage::parse_amounts(&status.capacity)?;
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
        part.bars = taints.into_iter().map(bar_from_taint).collect();
        self.nodes.insert(part.name.clone(), part);
        Ok(())
    }

    /// Builds the cluster, charging each node once for each of its pods, and returns it with the wanted pod, if one is
    /// wanted. Fails if no node was read, or if no pod or several have the wanted name. Adds a caveat if saved input
    /// has the running pods of one namespace at most.
    pub fn finish(mut self) -> Result<(Cluster, Option<Job>)> {
        if self.nodes.is_empty() {
            return Err(KubernetesError::NoNodes.into());
        }
        // A pod may be in several of the files, and must count only once.
        self.holders.sort_unstable_by(|first, second| first.name.cmp(&second.name));
        self.holders.dedup_by(|first, second| first.name == second.name);
        let mut by_name: HashMap<_, _> =
            self.nodes.iter_mut().map(|(name, part)| (name.as_str(), part)).collect();
        for holder in &self.holders {
            if let Some(part) = by_name.get_mut(holder.location.as_str()) {
                holder
                    .amounts
                    .iter()
                    .for_each(|(resource, amount)| part.add_usage(resource, *amount, holder.lifetime));
            }
        }
        // The holders are sorted by namespace, so if the first and the last share one, all do.
        let namespace = |holder: Option<&Holder>| Some(holder?.name.split('/').next()?.to_owned());
        let may_be_partial =
            self.client.is_none() && namespace(self.holders.first()) == namespace(self.holders.last());
        let caveat = "The input has the running pods of one namespace at most. If it was saved without -A, pods in other namespaces may hold resources that are shown as free.";
        let job = self.wanted.map(|wanted| only_match(self.jobs, wanted)).transpose()?;
        let nodes = self.nodes.into_values().map(Node::from_part).collect();
        let caveats = Vec::from_iter(may_be_partial.then(|| caveat.to_owned()));
        Ok((Cluster { scheduler: Scheduler::Kubernetes, nodes, holders: self.holders, caveats }, job))
    }
}

/// Returns the only pod that matched the wanted name. Fails if none did, or if several did.
fn only_match(jobs: BTreeMap<String, Job>, wanted: &str) -> Result<Job> {
    let (names, mut jobs): (Vec<_>, Vec<_>) = jobs.into_iter().unzip();
    match jobs.pop() {
        Some(job) if jobs.is_empty() => Ok(job),
        Some(_) => Err(KubernetesError::AmbiguousPod(names).into()),
        None => Err(KubernetesError::NoSuchPod(wanted.to_owned()).into()),
    }
}

/// Returns the name under which we list a GPU resource, such as `nvidia.com/gpu (Tesla-T4)`. The product is
/// included if the vendor's operator has labelled the node with it.
fn type_name(part: &Part, resource: &Resource) -> String {
    let name = resource.name().unwrap_or_default();
    let vendor = name.split('/').next().unwrap_or_default();
    let mut labels = PRODUCT_LABELS.iter().filter(|label| label.starts_with(vendor));
    labels
        .find_map(|label| part.label_values(label).next())
        .map_or(name.to_owned(), |product| format!("{name} ({product})"))
}

/// Converts a taint into a bar that a pod can tolerate. Kubernetes itself sets and removes the taints under
/// `node.kubernetes.io/`, so those are outages: `Cordoned` for the cordon's, and `Down` for the rest. Any other is
/// `Tainted`.
fn bar_from_taint(taint: Taint) -> Bar {
    let bar = match taint.key.strip_prefix("node.kubernetes.io/") {
        _ if taint.key == CORDON => Bar::new(BarKind::Cordoned, None),
        Some(condition) => Bar::new(BarKind::Down, Some(condition)),
        None => Bar::new(BarKind::Tainted, None),
    };
    Bar { taint: Some(taint), ..bar }
}
