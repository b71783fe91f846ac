//! Whether a PBS resource is used up or only matched.

use std::collections::BTreeMap;

use super::records::Attributes;
use crate::cluster::input::Outcome;
use crate::cluster::resource::{self, CPU, Resource};
use crate::config::PbsConfig;

const BUILT_IN_LABELS: [&str; 3] = ["host", "vnode", "arch"];

pub struct Resources<'a> {
    pub names: &'a PbsConfig,
    /// From `qmgr`. Without them, a number or a size is taken to be used up.
    pub definitions: BTreeMap<String, Attributes>,
}

pub enum Meaning {
    Amount(Resource, u64),
    Label(String),
}

impl Resources<'_> {
    pub fn meaning(&self, name: &str, value: &str) -> Outcome<Meaning> {
        let definition = self.definitions.get(name);
        let (resource, factor) = match name {
            "ncpus" => (Resource::Cpu, CPU),
            "mem" => (Resource::Memory, 1),
            _ if name == self.names.count_resource.0 => (Resource::AnyGpu, 1),
            _ => (Resource::Other(name.to_owned()), 1),
        };
        let amount = parse_amount(value).map(|amount| amount.saturating_mul(factor));
        let is_label = BUILT_IN_LABELS.contains(&name) || name == self.names.type_resource.0;
        let is_used_up = resource.name().is_none()
            || definition.map_or(amount.is_some() && !is_label, |definition| {
                definition.get("flag").is_some_and(|flag| flag.contains(['n', 'f']))
            });
        if is_used_up {
            return amount
                .map(|amount| Meaning::Amount(resource, amount))
                .ok_or_else(|| format!("{name}={value:.40} is no amount"));
        }
        let is_boolean = definition
            .map_or(["true", "false"].contains(&&*value.to_lowercase()), |definition| {
                definition.is("type", "boolean")
            });
        Ok(Meaning::Label(match is_boolean {
            true if value.starts_with(['t', 'T', 'y', 'Y', '1']) => "True".to_owned(),
            true => "False".to_owned(),
            false if name == "host" => value.split('.').next().unwrap_or_default().to_lowercase(),
            false => value.to_owned(),
        }))
    }
}

/// A count, or a size in bytes or in words of eight.
fn parse_amount(text: &str) -> Option<u64> {
    let (number, unit) = resource::split_unit(text);
    let unit = unit.to_ascii_lowercase();
    let power = ["", "k", "m", "g", "t", "p"]
        .iter()
        .position(|prefix| *prefix == unit.trim_end_matches(['b', 'w']))?;
    resource::scaled(number, (if unit.ends_with('w') { 8 } else { 1 }) << (10 * power), 1)
}
