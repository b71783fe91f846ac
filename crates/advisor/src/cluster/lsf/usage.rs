//! Works out what the `rusage[]` of an LSF job reserves, both for a job that waits and for those that run.

use gpufence::lsf::requirement::{self, Amount, Method};
use gpufence::lsf::resources::{ANY_TYPE, NATIVE, TYPE_PREFIX};

use super::doubts::Doubts;
use super::hosts;
use super::jobs::Running;
use super::site::Site;
use super::units::Supply;
use crate::cluster::model::{Holder, Lifetime};
use crate::cluster::resource::{self, Amounts, Resource};

/// An amount of one resource that a waiting job needs.
pub struct Need {
    pub resource: Resource,
    pub amount: u64,
    /// What the amount applies to, or `None` if we cannot tell.
    pub method: Option<Method>,
}

/// Returns the resource that LSF knows as `name`, which must be one that counts GPUs. LSF's own GPUs are units of any
/// type.
pub fn resource_named(name: &str) -> Resource {
    match name.strip_prefix(TYPE_PREFIX) {
        Some(type_name) if name != ANY_TYPE => Resource::Gpu(type_name.to_owned()),
        _ => Resource::AnyGpu,
    }
}

/// Returns the GPUs and the memory that a `requirement` reserves. `usages` are the contents of its `rusage[]` sections.
/// Whatever else it reserves is noted in `doubts`.
pub fn needs(requirement: &str, usages: &[&str], supply: &Supply, doubts: &mut Doubts) -> Vec<Need> {
    let mut needs = Vec::new();
    if usages.iter().any(|usage| usage.contains("||")) {
        doubts.may_restrict("the alternatives in its rusage[]");
        return needs;
    }
    let amounts = requirement::amounts(requirement).unwrap_or_else(|error| {
        doubts.may_restrict(format!("a requirement that gpufence refuses ({error})"));
        Vec::new()
    });
    for Amount { resource, count, method, .. } in amounts.into_iter().filter(|amount| amount.count > 0) {
        if resource == NATIVE {
            doubts.may_do_anything(format!("LSF's own scheduling of GPUs ({NATIVE})"));
        }
        if resource != NATIVE || supply.counts_any_type {
            let method = method.or(supply.site.method_of(&resource));
            needs.push(Need { resource: resource_named(&resource), amount: count as u64, method });
        }
    }
    for item in usages.iter().flat_map(|usage| usage.split([':', ','])).map(str::trim) {
        let (name, value) = item.split_once('=').unwrap_or((item, ""));
        match name.trim() {
            "" | "duration" | "decay" | NATIVE => {}
            name if name.starts_with(TYPE_PREFIX) => {}
            "mem" => match memory_need(value.trim(), supply) {
                Some(need) => needs.push(need),
                None => doubts.may_restrict("the memory that it reserves"),
            },
            name => doubts.may_restrict(format!("the {name:.60} that it reserves")),
        }
    }
    needs
}

/// Parses an amount of memory such as `4096.00`, `4G` or `512/task`. Returns `None` for any other form, if the unit is
/// unknown, or if LSF does not show how much is free on some host that is open.
fn memory_need(value: &str, supply: &Supply) -> Option<Need> {
    let (size, method) = match value.split_once('/') {
        None => (value, supply.site.method_of("mem")),
        Some((size, "host")) => (size, Some(Method::Host)),
        Some((size, "task")) => (size, Some(Method::Task)),
        Some((size, "job")) => (size, Some(Method::Job)),
        Some(_) => return None,
    };
    let (number, unit) = resource::split_unit(size);
    let unit = if unit.is_empty() { supply.site.memory_unit } else { hosts::parse_unit(unit) }?;
    let amount = resource::parse_scaled(number, unit.into(), 1)?;
    let is_shown = supply.hosts.iter().all(|host| host.status != "ok" || host.free_memory.is_some());
    is_shown.then_some(Need { resource: Resource::Memory, amount, method })
}

/// Raises the count of units of any type to the sum of the typed ones, since a typed unit is one of those too.
pub fn include_typed_units(amounts: &mut Amounts) {
    let typed = resource::typed_gpus(amounts);
    if typed > amounts.get(&Resource::AnyGpu).copied().unwrap_or(0) {
        amounts.insert(Resource::AnyGpu, typed);
    }
}

/// Returns each host of a running job with the slots and units that the job has reserved there. A count whose method we
/// do not know is taken to be for each host.
fn shares<'a>(job: &'a Running, site: &Site) -> impl Iterator<Item = (&'a str, Amounts)> + use<'a> {
    let reserved = requirement::amounts(&job.requirement).unwrap_or_default();
    let methods: Vec<_> =
        reserved.iter().map(|amount| amount.method.or(site.method_of(&amount.resource))).collect();
    job.hosts.iter().enumerate().map(move |(position, (host, tasks))| {
        let mut amounts = Amounts::from([(Resource::Slots, *tasks)]);
        for (amount, method) in reserved.iter().zip(&methods) {
            let times = match method {
                Some(Method::Task) => *tasks,
                Some(Method::Job) => u64::from(position == 0),
                Some(Method::Host) | None => 1,
            };
            resource::add(
                &mut amounts,
                resource_named(&amount.resource),
                times.saturating_mul(amount.count as u64),
            );
        }
        (host.as_str(), amounts)
    })
}

/// Returns each host of a running job with the number of units that it reserved there both by type and as `gres_gpu`.
pub fn counted_twice<'a>(job: &'a Running, site: &Site) -> impl Iterator<Item = (&'a str, u64)> {
    shares(job, site).map(|(host, amounts)| {
        (host, resource::typed_gpus(&amounts).min(amounts.get(&Resource::AnyGpu).copied().unwrap_or(0)))
    })
}

/// Returns what each of the running jobs holds on each of its hosts.
pub fn holders(running: &[Running], site: &Site) -> Vec<Holder> {
    let mut holders = Vec::new();
    for job in running {
        for (host, mut amounts) in shares(job, site) {
            include_typed_units(&mut amounts);
            holders.push(Holder {
                name: format!("job {}", job.id),
                location: host.to_owned(),
                amounts: amounts.into_iter().collect(),
                lifetime: Lifetime::Finite,
            });
        }
    }
    holders
}
