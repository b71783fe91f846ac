//! Turns LSF's hosts into nodes, and works out what their counts of GPU units leave unsaid.
//!
//! The elim leaves a unit out of a resource's total while it is unhealthy, or held by a job that did not reserve that
//! resource. A host may therefore have more units of a type than LSF shows, and LSF cannot say of which type they are.

use std::collections::{BTreeSet, HashMap};

use gpufence::lsf::resources::{ANY_TYPE, NATIVE, TYPE_PREFIX, UNHEALTHY};

use super::hosts::{Count, Host};
use super::jobs::Running;
use super::site::Site;
use super::usage;
use crate::cluster::model::{Bar, BarKind, GpuOutage, Gpus, Node, Part, Stock};
use crate::cluster::resource::Resource;
use crate::text::words::some_of;

/// The name under which `avail` lists units whose type LSF does not show. No resource of LSF can have this name.
const UNKNOWN_TYPE: &str = "(unknown type)";
/// The amount that stands for no limit. It is so small that sums of it do not overflow.
const UNLIMITED: u64 = 1 << 56;

/// How to treat what LSF's figures leave open.
#[derive(Clone, Copy, PartialEq)]
pub enum Estimate {
    /// A host has only what the figures prove.
    Certain,
    /// A host has the most that the figures allow.
    Generous,
}

/// The hosts, with what else is needed to tell what they have.
pub struct Supply<'a> {
    pub hosts: &'a [Host],
    pub site: &'a Site,
    /// The resources that count the units of one type, such as `gres_t4`, on any host.
    types: BTreeSet<&'a str>,
    /// Whether any host has the resource for units of any type.
    pub counts_any_type: bool,
    /// For each host, how many units running jobs are known to have reserved both by type and as `gres_gpu`.
    counted_twice: HashMap<&'a str, u64>,
}

/// What one host's counts say about its units, all types taken together.
struct Totals {
    /// The sum of the counts of all types.
    typed: Count,
    /// The count of `gres_gpu`, or else the same as `typed`.
    any: Count,
    /// The units of jobs that asked for LSF's own GPUs. They are in neither of the counts above.
    native: u64,
    unhealthy: u64,
}

impl<'a> Supply<'a> {
    /// Gathers the resources that the `hosts` have, and what the `running` jobs have reserved there.
    pub fn new(hosts: &'a [Host], site: &'a Site, running: &'a [Running]) -> Self {
        let names = hosts.iter().flat_map(|host| host.counts.keys()).map(String::as_str);
        let mut types: BTreeSet<_> = names.filter(|name| name.starts_with(TYPE_PREFIX)).collect();
        let counts_any_type = types.remove(ANY_TYPE);
        let mut counted_twice = HashMap::new();
        for (host, units) in running.iter().flat_map(|job| usage::counted_twice(job, site)) {
            let sum: &mut u64 = counted_twice.entry(host).or_default();
            *sum = sum.saturating_add(units);
        }
        Self { hosts, site, types, counts_any_type, counted_twice }
    }

    /// Makes a node of each host, in the same order and without labels.
    pub fn nodes(&self, estimate: Estimate) -> Vec<Node> {
        self.hosts.iter().map(|host| Node::from_part(self.part(host, estimate))).collect()
    }

    /// Converts a host's state, slots, memory and units.
    fn part(&self, host: &Host, estimate: Estimate) -> Part {
        let mut part = Part { name: host.name.clone(), has_jobs: host.used_slots > 0, ..Part::default() };
        match host.status.as_str() {
            "ok" => {}
            "closed_Full" | "closed_Excl" => part.is_occupied = true,
            "closed_Adm" => part.bars.push(Bar::new(BarKind::Closed, host.comment.as_deref())),
            status @ ("unavail" | "unreach") => part.bars.push(Bar::new(BarKind::Down, Some(status))),
            status => part.bars.push(Bar::new(BarKind::Unavailable, Some(status))),
        }
        let slots = host.max_slots.unwrap_or(UNLIMITED);
        part.stock.insert(Resource::Slots, stock(slots, slots.saturating_sub(host.used_slots)));

        let installed = self.site.hosts.get(&host.name).and_then(|facts| facts.memory);
        let installed = installed.map_or(UNLIMITED, |size| size.most);
        let free = match (host.free_memory, estimate) {
            (Some(size), Estimate::Certain) => size.least,
            (Some(size), Estimate::Generous) => size.most,
            (None, _) => installed,
        };
        part.stock.insert(Resource::Memory, stock(installed.max(free), free));

        self.add_units(&mut part, host);
        if estimate == Estimate::Generous {
            self.add_possible_units(&mut part, host);
        }
        part
    }

    /// Adds the units that the host certainly has. Those whose type LSF does not show are listed apart, unless the
    /// cluster has only one type.
    fn add_units(&self, part: &mut Part, host: &Host) {
        let Totals { typed, any, native, unhealthy } = self.totals(host);
        let present = any.total_units().max(typed.total_units()) + native;
        part.stock.insert(Resource::AnyGpu, stock(present, any.free_units()));

        let untyped = present - typed.total_units();
        let has_one_type = self.types.len() == 1;
        let (more, more_unhealthy) = if has_one_type { (untyped, unhealthy) } else { (0, 0) };
        for name in &self.types {
            let count = host.count(name).unwrap_or_default();
            let units = stock(count.total_units() + more, count.free_units());
            add_type(part, &name[TYPE_PREFIX.len()..], units, more_unhealthy);
        }
        if !has_one_type {
            let free = any.free_units().saturating_sub(typed.free_units()).min(untyped);
            add_type(part, UNKNOWN_TYPE, stock(untyped, free), unhealthy);
        }
    }

    /// Raises the part's totals to the most that the host could offer if it were idle and healthy. What is free now
    /// stays as it is.
    fn add_possible_units(&self, part: &mut Part, host: &Host) {
        let Totals { typed, any, native, unhealthy } = self.totals(host);
        let counted_twice = self.counted_twice.get(host.name.as_str()).copied().unwrap_or(0);
        let left_out = if self.lacks_counts(host) { UNLIMITED } else { native + unhealthy };
        // What was reserved only as `gres_gpu` is missing from its type's total, and the other way round.
        let reserved_once = |count: Count| match self.counts_any_type {
            true => count.reserved_units().saturating_sub(counted_twice),
            false => 0,
        };
        let untyped = reserved_once(any).max(any.total_units().saturating_sub(typed.total_units()));

        let mut raise = |resource: Resource, total: u64| {
            let known = part.stock_of(&resource);
            part.stock.insert(resource, stock(total.max(known.total), known.free()));
        };
        raise(Resource::AnyGpu, any.total_units() + reserved_once(typed) + left_out);
        for name in &self.types {
            let total = host.count(name).unwrap_or_default().total_units();
            raise(usage::resource_named(name), total + untyped + left_out);
        }
        // The totals now include the unhealthy units.
        part.gpus.iter_mut().for_each(|gpus| gpus.unhealthy = 0);
    }

    /// Adds up the host's counts.
    fn totals(&self, host: &Host) -> Totals {
        let mut typed = Count::default();
        for count in self.types.iter().filter_map(|name| host.count(name)) {
            typed.free += count.free_units() as f64;
            typed.reserved += count.reserved_units() as f64;
        }
        let is_ours =
            host.counts.iter().any(|(name, count)| name.starts_with(TYPE_PREFIX) && count.is_some());
        Totals {
            typed,
            any: host.count(ANY_TYPE).unwrap_or(typed),
            native: host.count(NATIVE).filter(|_| is_ours).map_or(0, Count::reserved_units),
            unhealthy: host.count(UNHEALTHY).map_or(0, Count::free_units),
        }
    }

    /// Whether we cannot tell which units the host has: it is down, it runs no elim of ours, or the elim could not read
    /// the GPUs and so gave no number of unhealthy ones.
    fn lacks_counts(&self, host: &Host) -> bool {
        let has_none = self.types.iter().chain([&ANY_TYPE]).all(|name| host.count(name).is_none());
        has_none || host.counts.get(UNHEALTHY).is_some_and(Option::is_none)
    }

    /// Words why a host may have more units than it certainly has, to follow "depends on".
    pub fn describe_possible_units(&self, host: &Host) -> String {
        let name = &host.name;
        if self.lacks_counts(host) {
            format!("the GPUs of {name}, for which LSF has no counts")
        } else if self.totals(host).unhealthy > 0 {
            format!("the unhealthy GPUs of {name}")
        } else {
            format!("the types of the GPUs that running jobs hold on {name}")
        }
    }

    /// Returns the warnings about GPUs that could not be counted, or whose counts disagree.
    pub fn caveats(&self) -> Vec<String> {
        if self.types.is_empty() && !self.counts_any_type {
            let text = "No host reports gpufence's gres_ resources. GPUs that LSF schedules by itself are not counted.";
            return vec![text.to_owned()];
        }
        let names_where = |test: &dyn Fn(&Host) -> bool| {
            let names: Vec<_> = self.hosts.iter().filter(|host| test(host)).map(|host| &host.name).collect();
            (!names.is_empty()).then(|| some_of(&names))
        };
        let disagree = |host: &Host| {
            let totals = self.totals(host);
            totals.any.free_units() < totals.typed.free_units()
        };
        let uncounted = names_where(&|host| self.lacks_counts(host))
            .map(|names| format!("LSF has no GPU counts for {names}, so any GPUs there are left out."));
        let late = names_where(&disagree).map(|names| {
            format!(
                "On {names}, {ANY_TYPE} has fewer units free than the types have. A job has just taken some, so the types' counts are too high until LSF updates them."
            )
        });
        uncounted.into_iter().chain(late).collect()
    }
}

/// Makes a stock of which `free` is not in use. `free` must not exceed `total`.
fn stock(total: u64, free: u64) -> Stock {
    Stock { total, used: total - free, permanent: 0 }
}

/// Gives the part the healthy `units` and the `unhealthy` ones of a type. It does nothing if there are none of either.
fn add_type(part: &mut Part, type_name: &str, units: Stock, unhealthy: u64) {
    if units.total > 0 || unhealthy > 0 {
        let resource = Resource::Gpu(type_name.to_owned());
        part.stock.insert(resource.clone(), units);
        let cause =
            "unhealthy or drained, according to the elim; `gpufence list` on the host says why".to_owned();
        part.outages.extend((unhealthy > 0).then(|| GpuOutage {
            resource: resource.clone(),
            count: unhealthy,
            cause,
        }));
        part.gpus.push(Gpus { type_name: type_name.to_owned(), resource, unhealthy });
    }
}
