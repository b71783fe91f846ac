//! What a pod requests. Every pod is read this far, so it borrows from the input.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde::Deserialize;

use crate::cluster::input::Outcome;
use crate::cluster::resource::{self, Amounts, CPU, Resource};

#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
pub struct Text<'a>(#[serde(borrow)] pub Cow<'a, str>);

/// By the name of the resource. The API server prints strings, and manifests may have numbers.
pub type Quantities<'a> = BTreeMap<Text<'a>, Quantity<'a>>;

#[derive(Deserialize)]
#[serde(untagged, expecting = "a quantity must be a string or a number")]
pub enum Quantity<'a> {
    Text(#[serde(borrow)] Text<'a>),
    Number(f64),
}

/// A pod, or any other object as far as it has these fields.
#[derive(Default, Deserialize)]
#[serde(default, bound = "'de: 'a")]
pub struct Object<'a> {
    pub kind: Text<'a>,
    pub metadata: Metadata<'a>,
    pub spec: Spec<'a>,
    pub status: Status<'a>,
}

#[derive(Default, Deserialize)]
#[serde(default, bound = "'de: 'a")]
pub struct Metadata<'a> {
    pub name: Text<'a>,
    pub namespace: Option<Text<'a>>,
}

#[derive(Default, Deserialize)]
#[serde(default, bound = "'de: 'a", rename_all = "camelCase")]
pub struct Spec<'a> {
    pub node_name: Text<'a>,
    pub restart_policy: Option<Text<'a>>,
    pub containers: Vec<Container<'a>>,
    pub init_containers: Vec<Container<'a>>,
    pub overhead: Quantities<'a>,
    pub resources: Resources<'a>,
}

#[derive(Default, Deserialize)]
#[serde(default, bound = "'de: 'a", rename_all = "camelCase")]
pub struct Status<'a> {
    pub phase: Text<'a>,
    pub conditions: Vec<Condition<'a>>,
    container_statuses: Vec<Container<'a>>,
    init_container_statuses: Vec<Container<'a>>,
}

#[derive(Default, Deserialize)]
#[serde(default, bound = "'de: 'a")]
pub struct Condition<'a> {
    pub r#type: Text<'a>,
    pub reason: Text<'a>,
    pub message: Text<'a>,
}

/// As specified, or as its status has it.
#[derive(Default, Deserialize)]
#[serde(default, bound = "'de: 'a", rename_all = "camelCase")]
pub struct Container<'a> {
    name: Text<'a>,
    restart_policy: Text<'a>,
    pub resources: Resources<'a>,
    allocated_resources: Quantities<'a>,
}

#[derive(Default, Deserialize)]
#[serde(default, bound = "'de: 'a")]
pub struct Resources<'a> {
    pub requests: Quantities<'a>,
    pub limits: Quantities<'a>,
}

pub fn resource_named(name: &str) -> Resource {
    let is_gpu = match name.split_once('/') {
        Some(("nvidia.com", kind)) => ["gpu", "gpu.shared"].contains(&kind) || kind.starts_with("mig-"),
        Some(("amd.com", kind)) => kind == "gpu" || kind.contains("px_nps"),
        Some(("gpu.intel.com", kind)) => ["i915", "xe"].contains(&kind),
        other => other.is_some_and(|(_, kind)| kind == "gpu"),
    };
    match name {
        "cpu" => Resource::Cpu,
        "memory" => Resource::Memory,
        _ if is_gpu => Resource::Gpu(name.to_owned()),
        _ => Resource::Other(name.to_owned()),
    }
}

pub fn amounts(quantities: &Quantities) -> Outcome<Amounts> {
    let amount = |(name, quantity): (&Text, &Quantity)| {
        let text = match quantity {
            Quantity::Text(text) => Cow::Borrowed(&*text.0),
            Quantity::Number(number) => number.to_string().into(),
        };
        let resource = resource_named(&name.0);
        let amount = parse_quantity(&text, if resource == Resource::Cpu { CPU.into() } else { 1 });
        Ok((resource, amount.ok_or_else(|| format!("`{text:.40}` is not a quantity of {:.80}", name.0))?))
    };
    quantities.iter().map(amount).collect()
}

fn parse_quantity(text: &str, factor: u128) -> Option<u64> {
    let (number, unit) = resource::split_unit(text.strip_prefix('+').unwrap_or(text));
    if let Some(power) = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"].iter().position(|binary| *binary == unit) {
        return resource::scaled(number, factor << (10 * (power + 1)), 1);
    }
    let decimal =
        ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"].iter().position(|decimal| *decimal == unit);
    let exponent =
        decimal.map(|place| 3 * place as i32 - 9).or_else(|| unit.strip_prefix(['e', 'E'])?.parse().ok())?;
    let power = 10u128.checked_pow(exponent.unsigned_abs())?;
    if exponent < 0 {
        resource::scaled(number, factor, power)
    } else {
        resource::scaled(number, factor.checked_mul(power)?, 1)
    }
}

fn raise(amounts: &mut Amounts, others: Amounts) {
    for (resource, other) in others {
        let amount = amounts.entry(resource).or_default();
        *amount = other.max(*amount);
    }
}

fn sum(amounts: &mut Amounts, others: Amounts) {
    others.into_iter().for_each(|(resource, amount)| resource::add(amounts, resource, amount));
}

impl Resources<'_> {
    /// A missing request is the limit.
    pub fn requested(&self) -> Outcome<Amounts> {
        let mut requested = amounts(&self.requests)?;
        if self.limits.keys().any(|name| !self.requests.contains_key(name)) {
            amounts(&self.limits)?
                .into_iter()
                .for_each(|(resource, limit)| _ = requested.entry(resource).or_insert(limit));
        }
        Ok(requested)
    }
}

impl Object<'_> {
    pub fn full_name(&self) -> String {
        format!("{}/{}", self.namespace(), self.metadata.name.0)
    }

    pub fn namespace(&self) -> &str {
        self.metadata.namespace.as_ref().map_or("default", |name| &name.0)
    }

    pub fn has_ended(&self) -> bool {
        ["Succeeded", "Failed"].contains(&&*self.status.phase.0)
    }

    /// As the scheduler reckons it, with the pod's slot.
    pub fn request(&self) -> Outcome<Amounts> {
        let (mut running, mut sidecars, mut peak) = (Amounts::new(), Amounts::new(), Amounts::new());
        for container in &self.spec.containers {
            sum(&mut running, self.of_container(container, &self.status.container_statuses)?);
        }
        for container in &self.spec.init_containers {
            if container.restart_policy.0 == "Always" {
                sum(&mut sidecars, self.of_container(container, &self.status.init_container_statuses)?);
            } else {
                let mut beside_sidecars = container.resources.requested()?;
                sum(&mut beside_sidecars, sidecars.clone());
                raise(&mut peak, beside_sidecars);
            }
        }
        sum(&mut running, sidecars);
        raise(&mut running, peak);
        running.extend(amounts(&self.spec.resources.requests)?);
        sum(&mut running, amounts(&self.spec.overhead)?);
        running.insert(Resource::Other("pods".to_owned()), 1);
        Ok(running)
    }

    /// During a resize the largest figure counts, unless the node has refused the new one.
    fn of_container(&self, container: &Container, statuses: &[Container]) -> Outcome<Amounts> {
        let status = statuses.iter().take(256).find(|status| status.name == container.name);
        let Some(status) = status.filter(|status| !status.resources.requests.is_empty()) else {
            return container.resources.requested();
        };
        let is_refused = self.status.conditions.iter().any(|condition| condition.reason.0 == "Infeasible");
        let mut largest = if is_refused { Amounts::new() } else { container.resources.requested()? };
        raise(&mut largest, amounts(&status.resources.requests)?);
        raise(&mut largest, amounts(&status.allocated_resources)?);
        Ok(largest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantities_are_exact_and_round_up() {
        let read = ["1.5Gi", "100m", "12e2", "1E", "2k", ".5", "1n", "1Gb", "", "-1"]
            .map(|text| parse_quantity(text, 1000));
        let expected = [1_610_612_736_000, 100, 1_200_000, u64::MAX, 2_000_000, 500, 1].map(Some);
        assert_eq!((&read[..7], &read[7..]), (&expected[..], &[None; 3][..]));
    }

    #[test]
    fn a_resize_counts_with_its_largest_figure() {
        let pod = |reason| {
            let text = format!(
                r#"{{"spec": {{"containers": [{{"name": "a", "resources": {{"requests": {{"cpu": "4"}}, "limits": {{"memory": 5}}}}}}]}},
                "status": {{"conditions": [{{"reason": "{reason}"}}],
                "containerStatuses": [{{"name": "a", "resources": {{"requests": {{"cpu": "1", "memory": "7"}}}}}}]}}}}"#
            );
            let request = serde_json::from_str::<Object>(&text).unwrap().request().unwrap();
            (request[&Resource::Cpu], request[&Resource::Memory])
        };
        assert_eq!([pod("Deferred"), pod("Infeasible")], [(4000, 7), (1000, 7)]);
    }
}
