//! The one pod that is asked about, and the commands that would get it bound.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Value, json};

use super::NAME_FIELD;
use super::usage::{self, Object, Resources};
use crate::cluster::input::Outcome;
use crate::cluster::model::BarKind;
use crate::cluster::request::{
    Chunk, Condition, Cure, Dialect, Fix, Job, Objection, Request, Test, Toleration,
};
use crate::cluster::resource::{self, Amounts, Resource};
use crate::text::words::quoted;

const NODE_TERMS: &str =
    "/affinity/nodeAffinity/requiredDuringSchedulingIgnoredDuringExecution/nodeSelectorTerms";
const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
/// Volumes that every node can have.
const PLAIN_VOLUMES: [&str; 9] =
    ["name", "projected", "secret", "configMap", "emptyDir", "downwardAPI", "hostPath", "nfs", "image"];

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Term {
    match_expressions: Vec<Expression>,
    match_fields: Vec<Expression>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Expression {
    key: String,
    operator: String,
    values: Vec<String>,
}

struct Pod {
    client: &'static str,
    /// Such as `pod web-1 -n shop`.
    address: String,
    has_tolerations: bool,
    asked: Chunk,
    overhead: Amounts,
    /// Each `resources` of the pod: its JSON pointer, its requests and its limits.
    settings: Vec<(String, Amounts, Amounts)>,
}

pub fn job(pod: &Object, json: &[u8], client: &'static str) -> Outcome<Job> {
    let spec = serde_json::from_slice::<Value>(json).map_err(|error| error.to_string())?["spec"].take();
    let selector: BTreeMap<String, String> = field(&spec, "/nodeSelector")?;
    let asked = Chunk {
        count: 1,
        amounts: pod.request()?,
        conditions: selector.iter().map(|(key, value)| Condition::one_of(key, [value.as_str()])).collect(),
        alternatives: field::<Vec<Term>>(&spec, NODE_TERMS)?
            .into_iter()
            .map(Term::conditions)
            .collect::<Outcome<_>>()?,
        ..Chunk::default()
    };
    let tolerations: Vec<Toleration> = field(&spec, "/tolerations")?;
    let other_scheduler = spec["schedulerName"].as_str().filter(|&name| name != "default-scheduler");
    let other_scheduler = other_scheduler.map(|name| format!("the scheduler {name}"));

    let said = pod
        .status
        .conditions
        .iter()
        .find(|condition| condition.r#type.0 == "PodScheduled" && !condition.message.0.is_empty());
    let objection = match items(&spec["schedulingGates"]).filter_map(|gate| gate["name"].as_str()).collect::<Vec<_>>() {
        gates if !gates.is_empty() => Some(Objection::Policy(format!("it has the scheduling gate {}", gates.join(", ")))),
        _ => said.map(|said| if said.reason.0 == "Unschedulable" { Objection::Room } else { Objection::Policy }(said.message.0.to_string())),
    };
    let not_waiting = match (&*pod.spec.node_name.0, &*pod.status.phase.0) {
        (_, phase) if pod.has_ended() => Some(format!("has ended ({phase})")),
        ("", _) => None,
        (node, "Running") => Some(format!("is running on {node}")),
        (node, _) => Some(format!("is bound to {node}, where the kubelet has yet to start it")),
    };
    let dialect = Pod {
        client,
        address: format!("pod {} -n {}", quoted(&pod.metadata.name.0), quoted(pod.namespace())),
        has_tolerations: !tolerations.is_empty(),
        asked: asked.clone(),
        overhead: usage::amounts(&pod.spec.overhead)?,
        settings: settings(pod)?,
    };
    let request = Request {
        chunks: vec![asked],
        tolerations,
        unmodelled: unmodelled(&spec).chain(other_scheduler.clone()).collect(),
        may_overbook: other_scheduler.map(|scheduler| format!("it is for {scheduler}")),
        ..Request::default()
    };
    Ok(Job { name: pod.full_name(), not_waiting, request, objection, dialect: Box::new(dialect) })
}

fn field<'de, T: Default + Deserialize<'de>>(spec: &'de Value, pointer: &str) -> Outcome<T> {
    let value = spec.pointer(pointer).filter(|value| !value.is_null());
    value.map_or_else(|| Ok(T::default()), T::deserialize).map_err(|error| format!("spec{pointer}: {error}"))
}

fn items(array: &Value) -> impl Iterator<Item = &Value> {
    array.as_array().into_iter().flatten()
}

fn unmodelled(spec: &Value) -> impl Iterator<Item = String> {
    let has_affinity = |kind| items(&spec["affinity"][kind][REQUIRED]).next().is_some();
    let mut ports = ["containers", "initContainers"]
        .into_iter()
        .flat_map(|kind| items(&spec[kind]))
        .flat_map(|container| items(&container["ports"]));
    let mut volume_kinds =
        items(&spec["volumes"]).filter_map(Value::as_object).flat_map(|volume| volume.keys());
    let uses = [
        (has_affinity("podAffinity") || has_affinity("podAntiAffinity"), "affinity to other pods"),
        (
            items(&spec["topologySpreadConstraints"])
                .any(|rule| rule["whenUnsatisfiable"] == "DoNotSchedule"),
            "topology spread",
        ),
        (items(&spec["resourceClaims"]).next().is_some(), "dynamic resource claims"),
        (volume_kinds.any(|kind| !PLAIN_VOLUMES.contains(&kind.as_str())), "volumes"),
        (ports.any(|port| port["hostPort"].as_u64().is_some_and(|number| number > 0)), "host ports"),
    ];
    uses.into_iter().filter(|&(is_used, _)| is_used).map(|(_, what)| what.to_owned())
}

fn settings(pod: &Object) -> Outcome<Vec<(String, Amounts, Amounts)>> {
    let setting = |pointer: String, resources: &Resources| {
        Ok((pointer, usage::amounts(&resources.requests)?, usage::amounts(&resources.limits)?))
    };
    let kinds = [("containers", &pod.spec.containers), ("initContainers", &pod.spec.init_containers)];
    let containers = kinds.into_iter().flat_map(|(kind, containers)| {
        containers.iter().enumerate().map(move |(index, container)| {
            setting(format!("/spec/{kind}/{index}/resources"), &container.resources)
        })
    });
    containers.chain([setting("/spec/resources".to_owned(), &pod.spec.resources)]).collect()
}

impl Term {
    fn conditions(self) -> Outcome<Vec<Condition>> {
        let fields =
            self.match_fields.into_iter().map(|field| Expression { key: NAME_FIELD.to_owned(), ..field });
        let conditions: Vec<_> = self
            .match_expressions
            .into_iter()
            .chain(fields)
            .map(Expression::condition)
            .collect::<Outcome<_>>()?;
        // An empty term matches no node.
        Ok(if conditions.is_empty() { vec![Condition::new(NAME_FIELD, Test::Absent)] } else { conditions })
    }
}

impl Expression {
    fn condition(self) -> Outcome<Condition> {
        let number =
            || self.values.first().and_then(|value| value.parse().ok()).ok_or("Gt and Lt need a number");
        let test = match self.operator.as_str() {
            "In" => Test::In(self.values.into_iter().collect()),
            "NotIn" => Test::NotIn(self.values.into_iter().collect()),
            "Exists" => Test::Exists,
            "DoesNotExist" => Test::Absent,
            "Gt" => Test::Above(number()?),
            "Lt" => Test::Below(number()?),
            other => return Err(format!("`{other:.40}` is no operator of node affinity")),
        };
        Ok(Condition::new(&self.key, test))
    }
}

impl Dialect for Pod {
    fn cure(&self, fix: &Fix) -> Option<Cure> {
        let Self { client, address, .. } = self;
        let patch = |steps: Vec<Value>| format!("--type=json -p {}", quoted(&Value::from(steps).to_string()));
        match fix {
            Fix::Lift(node, bar) if bar.kind == BarKind::Cordoned => {
                let verb = if *client == "oc" { "adm uncordon" } else { "uncordon" };
                Cure::new(
                    "As an administrator, when the node is ready",
                    format!("{client} {verb} {}", quoted(node)),
                )
            }
            Fix::Tolerate(taints) => {
                let start = (!self.has_tolerations)
                    .then(|| json!({"op": "add", "path": "/spec/tolerations", "value": []}));
                let steps = taints.iter().map(
                    |taint| json!({"op": "add", "path": "/spec/tolerations/-", "value": taint.toleration()}),
                );
                let patch = patch(start.into_iter().chain(steps).collect());
                Cure::new(
                    "If the node is meant for such pods, tolerate its taint",
                    format!("{client} patch {address} {patch}"),
                )
            }
            Fix::Ask(chunk) => {
                let patch = patch(self.changes(chunk));
                Cure::new(
                    format!(
                        "Ask for {} in the pod's template. This deletes the waiting pod and makes it anew",
                        resource::describe_all(&chunk.amounts)
                    ),
                    format!(
                        "{client} get {address} -o json | {client} patch --local -f - {patch} -o json | {client} replace --force -f -"
                    ),
                )
            }
            _ => None,
        }
    }
}

impl Pod {
    /// A JSON patch. Every container gives up the same fraction, whichever of them decides the pod's figure.
    fn changes(&self, chunk: &Chunk) -> Vec<Value> {
        let escaped = |name: &str| name.replace('~', "~0").replace('/', "~1");
        let relabelled =
            chunk.conditions.iter().filter(|condition| !self.asked.conditions.contains(condition));
        let mut steps: Vec<_> = relabelled
            .map(|new| json!({"op": "replace", "path": format!("/spec/nodeSelector/{}", escaped(&new.key)), "value": new.value()}))
            .collect();
        let respelt = chunk
            .amounts
            .keys()
            .find(|resource| !self.asked.amounts.contains_key(resource))
            .and_then(Resource::name);
        for (pointer, requests, limits) in &self.settings {
            let settings = requests
                .iter()
                .map(|request| ("requests", request))
                .chain(limits.iter().map(|limit| ("limits", limit)));
            for (kind, (resource, &amount)) in settings {
                let name =
                    resource.name().unwrap_or(if *resource == Resource::Cpu { "cpu" } else { "memory" });
                let path = |name| format!("{pointer}/{kind}/{}", escaped(name));
                let net = |amounts: &Amounts| {
                    Some(u128::from(
                        amounts.get(resource)?.saturating_sub(*self.overhead.get(resource).unwrap_or(&0)),
                    ))
                };
                // Only these limits may differ from their requests.
                let may_stay =
                    kind == "limits" && requests.contains_key(resource) && resource.name().is_none();
                match (net(&self.asked.amounts), net(&chunk.amounts), respelt) {
                    (Some(_), None, Some(right)) => {
                        steps.push(json!({"op": "move", "from": path(name), "path": path(right)}))
                    }
                    (Some(old), Some(new), _) if new < old && !may_stay => {
                        steps.push(json!({"op": "replace", "path": path(name), "value": quantity(resource, u128::from(amount) * new / old)}));
                    }
                    _ => {}
                }
            }
        }
        steps
    }
}

fn quantity(resource: &Resource, amount: u128) -> String {
    match resource {
        Resource::Cpu => format!("{amount}m"),
        Resource::Memory => format!("{}Mi", amount >> 20),
        _ => amount.to_string(),
    }
}
