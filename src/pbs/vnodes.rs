//! Keeps the server's vnodes in step with the host's units.
//!
//! Reading a vnode takes the server about 10 ms. So while nothing changes, a round reads the
//! natural vnode and one other, in turn; after a change it reads all, until they are right.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::Host;
use super::labels::{self, Resource, Resources};
use super::orders::Orders;
use super::request::{unit_of, vnode_of};
use crate::config::PbsConfig;
use crate::node::outage::PREFIX as COMMENT_PREFIX;
use crate::os::stored;
use crate::os::tree;

const MEMORY_FORMAT: u32 = 1;
const RESOURCE_PREFIX: &str = "resources_available.";
const HOST: &str = "resources_available.host";
/// Attributes that a child must share with the natural vnode, and that a hook cannot set.
pub const BINDINGS: [&str; 2] = ["queue", "partition"];
const MAX_NUMA_VNODES: usize = 256;

/// By name. An empty value is the same as none.
pub type Attributes = BTreeMap<String, String>;
/// Gives a vnode's attributes, or `None` if the server has no such vnode or does not answer.
pub type Server<'a> = &'a dyn Fn(&str) -> Option<Attributes>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Offer {
    pub type_name: Option<String>,
    pub obstacle: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Wanted {
    /// By vnode, with those whose unit is gone until the administrator deletes them.
    offers: BTreeMap<String, Offer>,
    /// The host's other vnodes, which have its CPUs.
    others: BTreeSet<String>,
    /// The natural vnode's, with an empty value for those that it has lost.
    labels: Resources,
    bindings: Attributes,
}

/// Kept under MoM's home, since vnodes outlive a reboot.
#[derive(Default, Serialize, Deserialize)]
struct Memory {
    wanted: Wanted,
    /// Whether the server was seen to have all of it.
    is_settled: bool,
    turn: usize,
    /// So that each is logged once.
    problems: Vec<String>,
}

pub struct Found<'a> {
    pub offers: BTreeMap<String, Offer>,
    pub listed: &'a [String],
    pub problems: Vec<String>,
}

pub fn publish(host: &Host, names: &PbsConfig, found: Found, server: Option<Server>, orders: &mut Orders) {
    let Found { offers, listed, problems } = found;
    let path = host.mom_home.join("mom_priv/gpufence.json");
    let before: Memory = stored::load(&path, MEMORY_FORMAT)
        .inspect_err(|error| log::error!("{error}"))
        .ok()
        .flatten()
        .unwrap_or_default();
    problems.iter().filter(|problem| !before.problems.contains(problem)).for_each(|new| log::error!("{new}"));
    if offers.is_empty() && before.wanted.offers.is_empty() {
        return;
    }
    let mut wanted = before.wanted.with_offers(host, offers);
    let listed = listed.iter().filter(|vnode| **vnode != host.name && unit_of(&host.name, vnode).is_none());
    let mut is_settled = false;
    match server.map(|server| (server, server(&host.name))) {
        Some((server, Some(natural))) => {
            wanted.follow(host, names, &natural, before.is_settled);
            // A job can add to the list of a periodic event.
            let is_here =
                |vnode: &&String| server(vnode).is_some_and(|found| found.get(HOST) == natural.get(HOST));
            let new = listed.filter(|vnode| !before.wanted.others.contains(*vnode)).filter(is_here).cloned();
            wanted.others.extend(new.chain(numa_vnodes(&host.name, server)));
            let round = Round { host: &host.name, names, natural: &natural, server };
            is_settled = round.reconcile(&mut wanted, &before, orders);
        }
        // The server is down, and has been told all this already.
        Some((_, None)) if wanted == before.wanted => {}
        _ => {
            wanted.others.extend(listed.filter(|_| server.is_none()).cloned());
            for vnode in wanted.vnodes(&host.name) {
                wanted
                    .resources(vnode, names)
                    .iter()
                    .for_each(|(name, set)| orders.push(&["resource", vnode, name, &set.kind, &set.value]));
            }
        }
    }
    wanted.log_changes(&before.wanted);
    let memory = Memory { wanted, is_settled, turn: before.turn.wrapping_add(1), problems };
    stored::save(&path, MEMORY_FORMAT, &memory).unwrap_or_else(|error| log::error!("{error}"));
}

/// The stock hook's, under `vnode_per_numa_node`.
fn numa_vnodes(host: &str, server: Server) -> Vec<String> {
    let names = (0..MAX_NUMA_VNODES).map(|number| vnode_of(host, &number.to_string()));
    names.take_while(|name| server(name).is_some()).collect()
}

impl Wanted {
    fn with_offers(&self, host: &Host, found: BTreeMap<String, Offer>) -> Self {
        let (mut offers, unlisted): (BTreeMap<_, _>, BTreeMap<_, _>) =
            found.into_iter().partition(|(_, offer)| offer.type_name.is_some());
        let earlier = self.offers.iter().filter(|(vnode, _)| unit_of(&host.name, vnode).is_some());
        for (vnode, offer) in earlier {
            let is_of = |gpu: &str| {
                vnode
                    .strip_prefix(gpu.trim_end_matches(']'))
                    .is_some_and(|rest| rest.starts_with([']', 'p', 'm']))
            };
            let of_gpu =
                unlisted.iter().find(|(gpu, _)| is_of(gpu)).and_then(|(_, gpu)| gpu.obstacle.clone());
            let obstacle = of_gpu.unwrap_or_else(|| "the host has no such unit any more".to_owned());
            offers.entry(vnode.clone()).or_insert(Offer { obstacle: Some(obstacle), ..offer.clone() });
        }
        Self { offers, ..self.clone() }
    }

    /// Takes the labels and bindings from the natural vnode.
    fn follow(&mut self, host: &Host, names: &PbsConfig, natural: &Attributes, was_settled: bool) {
        self.bindings = natural.clone();
        self.bindings.retain(|name, _| BINDINGS.contains(&name.as_str()));
        let definitions = match tree::read_text(&host.mom_home.join("mom_priv/hooks/resourcedef")) {
            Ok(Some(text)) => text,
            // The server has not sent them yet.
            Ok(None) => return,
            Err(error) => return log::error!("{error}"),
        };
        self.labels.retain(|_, label| !(was_settled && label.value.is_empty()));
        self.labels.values_mut().for_each(|label| label.value.clear());
        let ours = [&names.count_resource.0, &names.type_resource.0];
        let defined: Vec<_> = labels::definitions(&definitions)
            .filter(|(name, _)| !ours.iter().any(|own| own.eq_ignore_ascii_case(name)))
            .collect();
        // To name a resource that the site has deleted would define it again.
        self.labels.retain(|label, _| defined.iter().any(|(name, _)| name == label));
        for (name, kind) in defined {
            if let Some(value) = natural.get(&format!("{RESOURCE_PREFIX}{name}")) {
                self.labels.insert(name.to_owned(), Resource::new(kind, value));
            }
        }
    }

    fn vnodes<'a>(&'a self, host: &'a str) -> Vec<&'a str> {
        [host].into_iter().chain(self.others.iter().chain(self.offers.keys()).map(String::as_str)).collect()
    }

    fn resources(&self, vnode: &str, names: &PbsConfig) -> Resources {
        let (mut resources, count, types) = match self.offers.get(vnode) {
            Some(offer) => (
                self.labels.clone(),
                u8::from(offer.obstacle.is_none()),
                offer.type_name.clone().unwrap_or_default(),
            ),
            // Each vnode that supplies part of a chunk must match the chunk's type, those with the CPUs too.
            None => {
                let types: BTreeSet<_> =
                    self.offers.values().filter_map(|offer| offer.type_name.as_deref()).collect();
                (Resources::new(), 0, Vec::from_iter(types).join(","))
            }
        };
        resources.insert(names.count_resource.0.clone(), Resource::new("long", count));
        resources.insert(names.type_resource.0.clone(), Resource::new("string_array", types));
        resources
    }

    fn log_changes(&self, before: &Self) {
        for (vnode, offer) in
            self.offers.iter().filter(|(vnode, offer)| before.offers.get(*vnode) != Some(offer))
        {
            match &offer.obstacle {
                Some(obstacle) => log::warn!("{vnode} is not offered: {obstacle}"),
                None => {
                    log::info!("{vnode} is offered as {}", offer.type_name.as_deref().unwrap_or_default())
                }
            }
        }
    }
}

/// A round in which the server answers.
struct Round<'a> {
    host: &'a str,
    names: &'a PbsConfig,
    natural: &'a Attributes,
    server: Server<'a>,
}

impl Round<'_> {
    /// Says whether the server had everything.
    fn reconcile(&self, wanted: &mut Wanted, before: &Memory, orders: &mut Orders) -> bool {
        if before.is_settled && *wanted == before.wanted {
            let vnodes = wanted.vnodes(self.host);
            let is_right =
                |vnode| self.corrections(wanted, vnode, &self.read(vnode).unwrap_or_default()).is_empty();
            if is_right(self.host) && is_right(vnodes[before.turn % vnodes.len()]) {
                return true;
            }
        }
        let found: BTreeMap<_, _> =
            wanted.vnodes(self.host).into_iter().map(|vnode| (vnode.to_owned(), self.read(vnode))).collect();
        // What the administrator has deleted, we do not bring back unless it can be used.
        wanted.others.retain(|vnode| found[vnode].is_some());
        wanted.offers.retain(|vnode, offer| {
            let was_withdrawn = before.wanted.offers.get(vnode).is_some_and(|offer| offer.obstacle.is_some());
            found[vnode].is_some() || offer.obstacle.is_none() || !was_withdrawn
        });
        let mut is_settled = true;
        for vnode in wanted.vnodes(self.host) {
            for correction in
                self.corrections(wanted, vnode, found[vnode].as_ref().unwrap_or(&Attributes::new()))
            {
                orders.push(&correction.iter().map(String::as_str).collect::<Vec<_>>());
                is_settled = false;
            }
        }
        is_settled
    }

    fn read(&self, vnode: &str) -> Option<Attributes> {
        if vnode == self.host { Some(self.natural.clone()) } else { (self.server)(vnode) }
    }

    fn corrections(&self, wanted: &Wanted, vnode: &str, found: &Attributes) -> Vec<Vec<String>> {
        let has = |name: &str| found.get(name).map_or("", String::as_str);
        let mut resources = wanted.resources(vnode, self.names);
        resources.retain(|name, wanted| has(&format!("{RESOURCE_PREFIX}{name}")) != wanted.value);
        let order = |(name, Resource { kind, value })| {
            vec!["resource".to_owned(), vnode.to_owned(), name, kind, value]
        };
        let mut corrections: Vec<_> = resources.into_iter().map(order).collect();

        let Some(offer) = wanted.offers.get(vnode) else { return corrections };
        let unbound = || {
            let (name, value) =
                wanted.bindings.iter().find(|(name, value)| !value.is_empty() && has(name).is_empty())?;
            Some(format!("it lacks the {name} of {}; in qmgr: set node {vnode} {name} = {value}", self.host))
        };
        let comment = offer.obstacle.clone().or_else(unbound).map(|text| format!("{COMMENT_PREFIX}{text}"));
        let comment = comment.unwrap_or_default().replace(char::is_control, " ");
        let is_ours = has("comment").is_empty() || has("comment").starts_with(COMMENT_PREFIX);
        // That comment marks the vnode as one to put back.
        let is_taken_offline =
            super::offline::passing_cause(found).is_some() && has("state").contains("offline");
        if is_ours && !is_taken_offline && has("comment") != comment.trim_end() {
            corrections.push(vec!["comment".to_owned(), vnode.to_owned(), comment]);
        }
        corrections
    }
}
