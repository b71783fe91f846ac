//! Writes the `kubectl` or `oc` commands that would let a pod be bound to a node.

use serde_json::{Value, json};

use super::usage::{self, Object, Resources};
use crate::cluster::error::Result;
use crate::cluster::model::BarKind;
use crate::cluster::request::{Change, Chunk, Fix, FixWriter, Toleration};
use crate::cluster::resource::{self, Amounts, Resource};
use crate::text::words::quoted;

/// What we need to know about a pod in order to write patches for it.
pub struct PodFixWriter {
    /// The program to run: `kubectl` or `oc`.
    client: &'static str,
    /// The arguments that name the pod, such as `pod web-1 -n shop`.
    pod_arguments: String,
    /// Whether the pod has any tolerations. If not, a patch must create the list before adding to it.
    has_tolerations: bool,
    /// What the pod asks for at present.
    original: Chunk,
    /// The portion of the request that the container runtime adds, and that a patch cannot reduce.
    overhead: Amounts,
    blocks: Vec<ResourceBlock>,
}

/// One `resources` object in a pod's `spec`: that of a container, of an init container or of the whole pod.
struct ResourceBlock {
    /// The JSON pointer to the object.
    pointer: String,
    requests: Amounts,
    limits: Amounts,
}

impl FixWriter for PodFixWriter {
    /// Writes a command that uncordons a node, adds tolerations to the pod, or deletes the pod and creates it again
    /// with a changed request. Returns `None` for labels and for any other bar.
    fn fix_for(&self, change: &Change) -> Option<Fix> {
        let Self { client, pod_arguments, .. } = self;
        match change {
            Change::RemoveBar(node, bar) if bar.kind == BarKind::Cordoned => {
                let verb = if *client == "oc" { "adm uncordon" } else { "uncordon" };
                let command = format!("{client} {verb} {}", quoted(node));
                Some(Fix::new("As an administrator, when the node is ready", command))
            }
            Change::Tolerate(taints) => {
                let mut steps = Vec::new();
                if !self.has_tolerations {
                    steps.push(json!({"op": "add", "path": "/spec/tolerations", "value": []}));
                }
                for taint in taints {
                    let toleration = taint.toleration();
                    steps.push(json!({"op": "add", "path": "/spec/tolerations/-", "value": toleration}));
                }
                let command = format!("{client} patch {pod_arguments} {}", patch_options(steps));
                Some(Fix::new("If the node is meant for such pods, tolerate its taint", command))
            }
            Change::Request(chunk) => {
                let patch = patch_options(self.request_patch(chunk));
                let what = format!(
                    "Ask for {} in the pod's template. This deletes the waiting pod and creates it again",
                    resource::describe_all(&chunk.amounts)
                );
                let command = format!(
                    "{client} get {pod_arguments} -o json | {client} patch --local -f - {patch} -o json | {client} replace --force -f -"
                );
                Some(Fix::new(what, command))
            }
            _ => None,
        }
    }
}

impl PodFixWriter {
    /// Notes what later patches will need to know about `pod`, whose request is `chunk`. Fails if the pod has an
    /// invalid quantity.
    pub fn new(
        client: &'static str,
        pod: &Object,
        chunk: &Chunk,
        tolerations: &[Toleration],
    ) -> Result<Self> {
        Ok(Self {
            client,
            pod_arguments: format!("pod {} -n {}", quoted(&pod.metadata.name.0), quoted(pod.namespace())),
            has_tolerations: !tolerations.is_empty(),
            original: chunk.clone(),
            overhead: usage::parse_amounts(&pod.spec.overhead)?,
            blocks: resource_blocks(pod)?,
        })
    }

    /// Returns the steps of a JSON patch that make the pod ask for `chunk`. They may change a value of its
    /// `nodeSelector`, rename a misspelt resource, or reduce amounts.
    fn request_patch(&self, chunk: &Chunk) -> Vec<Value> {
        let mut steps = Vec::new();
        for condition in chunk.conditions.iter().filter(|new| !self.original.conditions.contains(new)) {
            let path = format!("/spec/nodeSelector/{}", escape_for_pointer(&condition.key));
            steps.push(json!({"op": "replace", "path": path, "value": condition.value()}));
        }
        for block in &self.blocks {
            steps.extend(self.block_patch(block, chunk));
        }
        steps
    }

    /// Returns the steps of a JSON patch that adapt one `resources` object to the pod's new request, `chunk`. They
    /// rename a resource that was replaced, and cut each amount by the same fraction as the pod's total, rounding down.
    /// Nothing is raised, and a limit on CPU or memory stays if the object also has a request for it.
    fn block_patch(&self, block: &ResourceBlock, chunk: &Chunk) -> Vec<Value> {
        let added_resource =
            chunk.amounts.keys().find(|resource| !self.original.amounts.contains_key(resource));
        let corrected_name = added_resource.and_then(Resource::name);
        let mut steps = Vec::new();
        for (section, amounts) in [("requests", &block.requests), ("limits", &block.limits)] {
            let path = |name| format!("{}/{section}/{}", block.pointer, escape_for_pointer(name));
            for (resource, &amount) in amounts {
                let name =
                    resource.name().unwrap_or(if *resource == Resource::Cpu { "cpu" } else { "memory" });
                // A limit on CPU or memory may exceed its request, so it can stay. Other limits must equal it.
                let may_stay =
                    section == "limits" && block.requests.contains_key(resource) && resource.name().is_none();
                let old_total = self.without_overhead(&self.original, resource);
                let new_total = self.without_overhead(chunk, resource);
                match (old_total, new_total, corrected_name) {
                    (Some(_), None, Some(new_name)) => {
                        steps.push(json!({"op": "move", "from": path(name), "path": path(new_name)}));
                    }
                    (Some(old), Some(new), _) if new < old && !may_stay => {
                        let reduced = format_quantity(resource, u128::from(amount) * new / old);
                        steps.push(json!({"op": "replace", "path": path(name), "value": reduced}));
                    }
                    _ => {}
                }
            }
        }
        steps
    }

    /// Returns how much of a resource the chunk asks for beyond the pod's overhead, or `None` if it does not
    /// mention the resource.
    fn without_overhead(&self, chunk: &Chunk, resource: &Resource) -> Option<u128> {
        let overhead = self.overhead.get(resource).copied().unwrap_or(0);
        Some(chunk.amounts.get(resource)?.saturating_sub(overhead).into())
    }
}

/// Returns a block for the `resources` of each container, each init container and the pod itself, in that order. One
/// that sets no resources gets an empty block. Fails on an invalid quantity.
fn resource_blocks(pod: &Object) -> Result<Vec<ResourceBlock>> {
    let parse = |pointer: String, resources: &Resources| -> Result<ResourceBlock> {
        let requests = usage::parse_amounts(&resources.requests)?;
        Ok(ResourceBlock { pointer, requests, limits: usage::parse_amounts(&resources.limits)? })
    };
    let mut blocks = Vec::new();
    for (list, containers) in
        [("containers", &pod.spec.containers), ("initContainers", &pod.spec.init_containers)]
    {
        for (index, container) in containers.iter().enumerate() {
            blocks.push(parse(format!("/spec/{list}/{index}/resources"), &container.resources)?);
        }
    }
    blocks.push(parse("/spec/resources".to_owned(), &pod.spec.resources)?);
    Ok(blocks)
}

/// Returns the options of `kubectl patch` that apply these steps of a JSON patch, quoted for the shell.
fn patch_options(steps: Vec<Value>) -> String {
    format!("--type=json -p {}", quoted(&Value::from(steps).to_string()))
}

/// Escapes a key, such as `nvidia.com/gpu`, for use as one segment of a JSON pointer.
fn escape_for_pointer(key: &str) -> String {
    key.replace('~', "~0").replace('/', "~1")
}

/// Writes an amount in Kubernetes's notation, such as `1400m`. Memory is rounded down to whole MiB.
fn format_quantity(resource: &Resource, amount: u128) -> String {
    match resource {
        Resource::Cpu => format!("{amount}m"),
        Resource::Memory => format!("{}Mi", amount >> 20),
        _ => amount.to_string(),
    }
}
