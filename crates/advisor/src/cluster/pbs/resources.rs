//! Tells the PBS resources that jobs consume, such as `ncpus`, from those that jobs only match, such as
//! `host`.

use std::collections::BTreeMap;

use gpufence::config::PbsConfig;

use super::records::Attributes;
use crate::cluster::error::{PbsError, Result};
use crate::cluster::resource::{self, CPU, Resource};

/// The built-in resources that are only matched, even if a value looks like a number.
const BUILT_IN_LABELS: [&str; 3] = ["host", "vnode", "arch"];

/// What we know about the site's PBS resources.
pub struct Resources<'a> {
    /// The names of the resources that hold the GPU count and the GPU type.
    pub names: &'a PbsConfig,
    /// Each resource's type and flags, from `qmgr`. Without a definition, we assume that a resource whose
    /// value is a number or a size is consumed.
    pub definitions: BTreeMap<String, Attributes>,
}

/// What one `name=value` of a resource means.
pub enum Meaning {
    /// An amount of a resource that jobs consume.
    Amount(Resource, u64),
    /// A value that jobs only match.
    Label(String),
}

impl Resources<'_> {
    /// Decides whether `name=value` is an amount or a label, and parses it. CPUs are returned in thousandths and sizes
    /// in bytes. Booleans become `True` or `False`, and a host loses its domain and its capitals, so that equal values
    /// compare equal. Fails if the value of a resource that jobs consume is not an amount.
    pub fn interpret(&self, name: &str, value: &str) -> Result<Meaning> {
        let definition = self.definitions.get(name);
        let (resource, factor) = match name {
            "ncpus" => (Resource::Cpu, CPU),
            "mem" => (Resource::Memory, 1),
            _ if name == self.names.count_resource.0 => (Resource::AnyGpu, 1),
            _ => (Resource::Other(name.to_owned()), 1),
        };
        let amount = parse_amount(value).map(|amount| amount.saturating_mul(factor));
        let is_label = BUILT_IN_LABELS.contains(&name) || name == self.names.type_resource.0;
        // CPUs, memory and GPUs are always consumed. Any other resource is if it has the flag `n` or `f`.
        let is_consumed = resource.name().is_none()
            || definition.map_or(amount.is_some() && !is_label, |definition| {
                definition.get("flag").is_some_and(|flag| flag.contains(['n', 'f']))
            });
        if is_consumed {
            return amount.map(|amount| Meaning::Amount(resource, amount)).ok_or_else(|| {
                PbsError::InvalidAmount { resource: name.to_owned(), value: value.to_owned() }.into()
            });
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

/// Parses a count, or a size such as `4gb`, which is returned in bytes. The unit `w` is a word of eight
/// bytes.
fn parse_amount(text: &str) -> Option<u64> {
    let (number, unit) = resource::split_unit(text);
    let unit = unit.to_ascii_lowercase();
    let power = ["", "k", "m", "g", "t", "p"]
        .iter()
        .position(|prefix| *prefix == unit.trim_end_matches(['b', 'w']))?;
    resource::parse_scaled(number, (if unit.ends_with('w') { 8 } else { 1 }) << (10 * power), 1)
}
