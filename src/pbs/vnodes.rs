//! Keeps the vnodes on the PBS server in step with the host's units. Each unit has a vnode, beside the host's
//! natural (main) vnode.
//!
//! Reading a vnode takes the server about 10 ms. So while nothing changes, each periodic round reads only the
//! natural vnode and one other, in turn. After a change, each round reads all vnodes, until they are all
//! correct.

use std::collections::{BTreeMap, BTreeSet};

use engine::node::outage::PREFIX as COMMENT_PREFIX;
use kernel::files;
use kernel::stored::Format;
use serde::{Deserialize, Serialize};

use super::Host;
use super::labels::{self, Resource, Resources};
use super::orders::Orders;
use super::request::{unit_of, vnode_of};
use crate::config::PbsConfig;

const STATE_FORMAT: Format<SavedState> = Format::new(1);
const RESOURCE_PREFIX: &str = "resources_available.";
const HOST_ATTRIBUTE: &str = "resources_available.host";
/// The attributes that bind a vnode to certain jobs. A unit's vnode must have the same values as the natural
/// vnode, but a hook cannot set them.
pub const BINDINGS: [&str; 2] = ["queue", "partition"];
const MAX_NUMA_VNODES: usize = 256;

/// A vnode's attributes, by name. An empty value means the same as a missing one.
pub type Attributes = BTreeMap<String, String>;
/// A function that asks the server for a vnode's attributes. It returns `None` if the server has no such
/// vnode or does not answer.
pub type Server<'a> = &'a dyn Fn(&str) -> Option<Attributes>;

/// What one unit's vnode offers to jobs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Offer {
    /// The unit's type. `None` if the offer stands for a whole GPU whose units cannot be listed.
    pub type_name: Option<String>,
    /// Why the unit is not offered, or `None` if it is.
    pub obstacle: Option<String>,
}

/// What the server should have for this host's vnodes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Wanted {
    /// The offer of each unit's vnode. That of a vanished unit stays until the administrator deletes the
    /// vnode.
    offers: BTreeMap<String, Offer>,
    /// The host's vnodes that are neither the natural one nor a unit's. They hold its CPUs.
    others: BTreeSet<String>,
    /// The natural vnode's labels. One that was removed from it stays here with an empty value, until the
    /// units' vnodes have lost it too.
    labels: Resources,
    /// The natural vnode's values for [`BINDINGS`].
    bindings: Attributes,
}

/// What one round leaves for the next. It is stored under MoM's home, since vnodes outlive a reboot.
#[derive(Default, Serialize, Deserialize)]
struct SavedState {
    wanted: Wanted,
    /// Whether the server was seen to have everything in `wanted`.
    is_settled: bool,
    /// The number of rounds so far, which selects the vnode to check while nothing changes.
    turn: usize,
    /// The problems of the last round, kept so that each is logged only once.
    problems: Vec<String>,
}

/// What this round has found on the host.
pub struct Found<'a> {
    pub offers: BTreeMap<String, Offer>,
    /// The vnodes that MoM listed in the hook's event.
    pub listed: &'a [String],
    pub problems: Vec<String>,
}

/// Adds to `orders` whatever the hook must set so that the host's vnodes match `found`, logs new problems and changed
/// offers, and saves the state for the next round. A failure to load or save that state is only logged. If the host has
/// no offer now and had none before, nothing is ordered or saved.
///
/// If the server can be asked, only what differs there is set. Otherwise all resources are set, unless the
/// server is down and nothing has changed.
pub fn publish(host: &Host, names: &PbsConfig, found: Found, server: Option<Server>, orders: &mut Orders) {
    let Found { offers, listed, problems } = found;
    let path = host.mom_home.join("mom_priv/gpufence.json");
    let before = STATE_FORMAT
        .load(&path)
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
            wanted.copy_labels_and_bindings(host, names, &natural, before.is_settled);
            // A job can add vnodes to a periodic event's list, so the server must confirm that they are ours.
            let is_here = |vnode: &&String| {
                server(vnode).is_some_and(|found| found.get(HOST_ATTRIBUTE) == natural.get(HOST_ATTRIBUTE))
            };
            let new = listed.filter(|vnode| !before.wanted.others.contains(*vnode)).filter(is_here).cloned();
            wanted.others.extend(new.chain(numa_vnodes(&host.name, server)));
            let round = Round { host: &host.name, names, natural: &natural, server };
            is_settled = round.reconcile(&mut wanted, &before, orders);
        }
        // The server is down, and nothing has changed since the last orders.
        Some((_, None)) if wanted == before.wanted => {}
        _ => {
            wanted.others.extend(listed.filter(|_| server.is_none()).cloned());
            for vnode in wanted.vnodes(&host.name) {
                for (name, resource) in wanted.resources(vnode, names) {
                    orders.push(&["resource", vnode, &name, &resource.kind, &resource.value]);
                }
            }
        }
    }
    wanted.log_changes(&before.wanted);
    let state = SavedState { wanted, is_settled, turn: before.turn.wrapping_add(1), problems };
    STATE_FORMAT.save(&path, &state).unwrap_or_else(|error| log::error!("{error}"));
}

/// Returns the vnodes `host[0]`, `host[1]` and so on, up to the first that the server does not give. PBS's own cgroups
/// hook creates them if `vnode_per_numa_node` is set.
fn numa_vnodes(host: &str, server: Server) -> Vec<String> {
    let names = (0..MAX_NUMA_VNODES).map(|number| vnode_of(host, &number.to_string()));
    names.take_while(|name| server(name).is_some()).collect()
}

impl Wanted {
    /// Returns a copy of this state with the offers in `found`. An earlier offer whose unit was not found is kept but
    /// withdrawn, with its GPU's fault as the reason if there is one. An offer without a type only supplies that
    /// reason, and is not kept.
    fn with_offers(&self, host: &Host, found: BTreeMap<String, Offer>) -> Self {
        let (mut offers, gpus_without_units): (BTreeMap<_, _>, BTreeMap<_, _>) =
            found.into_iter().partition(|(_, offer)| offer.type_name.is_some());
        let earlier = self.offers.iter().filter(|(vnode, _)| unit_of(&host.name, vnode).is_some());
        for (vnode, offer) in earlier {
            let is_vnode_of = |gpu: &str| {
                vnode
                    .strip_prefix(gpu.trim_end_matches(']'))
                    .is_some_and(|rest| rest.starts_with([']', 'p', 'm']))
            };
            let gpu_obstacle = gpus_without_units
                .iter()
                .find(|(gpu, _)| is_vnode_of(gpu))
                .and_then(|(_, gpu)| gpu.obstacle.clone());
            let obstacle = gpu_obstacle.unwrap_or_else(|| "the host has no such unit any more".to_owned());
            offers.entry(vnode.clone()).or_insert(Offer { obstacle: Some(obstacle), ..offer.clone() });
        }
        Self { offers, ..self.clone() }
    }

    /// Copies the bindings and labels from the attributes of the natural vnode. A removed label stays with an empty
    /// value, until `was_settled` says that the server had everything in the last round. The labels are left as they
    /// are if PBS's `resourcedef` file is missing or cannot be read.
    fn copy_labels_and_bindings(
        &mut self,
        host: &Host,
        names: &PbsConfig,
        natural: &Attributes,
        was_settled: bool,
    ) {
        self.bindings = natural.clone();
        self.bindings.retain(|name, _| BINDINGS.contains(&name.as_str()));
        let definitions = match files::read_text(&host.mom_home.join("mom_priv/hooks/resourcedef")) {
            Ok(Some(text)) => text,
            // The server has not sent the resource definitions to this host yet.
            Ok(None) => return,
            Err(error) => return log::error!("{error}"),
        };
        self.labels.retain(|_, label| !(was_settled && label.value.is_empty()));
        self.labels.values_mut().for_each(|label| label.value.clear());
        let ours = [&names.count_resource.0, &names.type_resource.0];
        let defined: Vec<_> = labels::definitions(&definitions)
            .filter(|(name, _)| !ours.iter().any(|own| own.eq_ignore_ascii_case(name)))
            .collect();
        // Forget a resource that the site has deleted, since setting it would define it again.
        self.labels.retain(|label, _| defined.iter().any(|(name, _)| name == label));
        for (name, kind) in defined {
            if let Some(value) = natural.get(&format!("{RESOURCE_PREFIX}{name}")) {
                self.labels.insert(name.to_owned(), Resource::new(kind, value));
            }
        }
    }

    /// Returns the names of all the host's vnodes, the natural one first.
    fn vnodes<'a>(&'a self, host: &'a str) -> Vec<&'a str> {
        [host].into_iter().chain(self.others.iter().chain(self.offers.keys()).map(String::as_str)).collect()
    }

    /// Returns the resources that `vnode` should have. A unit's vnode has the labels, its type and a GPU
    /// count of 1, or 0 if it is not offered. Any other vnode has a count of 0 and all of the host's types.
    fn resources(&self, vnode: &str, names: &PbsConfig) -> Resources {
        let (mut resources, count, types) = match self.offers.get(vnode) {
            Some(offer) => (
                self.labels.clone(),
                u8::from(offer.obstacle.is_none()),
                offer.type_name.clone().unwrap_or_default(),
            ),
            // Every vnode that supplies part of a chunk must match its type, even one that supplies only
            // CPUs.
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

    /// Logs each offer that is new or differs from `before`.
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

/// A periodic round in which the server answers, with the natural vnode's attributes as it gave them.
struct Round<'a> {
    host: &'a str,
    names: &'a PbsConfig,
    natural: &'a Attributes,
    server: Server<'a>,
}

impl Round<'_> {
    /// Compares the server's vnodes with `wanted`, adds the corrections to `orders`, and returns whether none were
    /// needed. Deleted vnodes are dropped from `wanted`, except a unit's that is offered or has only now been
    /// withdrawn. If the last round was settled and nothing has changed, it stops early when two vnodes are found
    /// correct.
    fn reconcile(&self, wanted: &mut Wanted, before: &SavedState, orders: &mut Orders) -> bool {
        if before.is_settled && *wanted == before.wanted {
            let vnodes = wanted.vnodes(self.host);
            let is_up_to_date =
                |vnode| self.corrections(wanted, vnode, &self.read(vnode).unwrap_or_default()).is_empty();
            if is_up_to_date(self.host) && is_up_to_date(vnodes[before.turn % vnodes.len()]) {
                return true;
            }
        }
        let found: BTreeMap<_, _> =
            wanted.vnodes(self.host).into_iter().map(|vnode| (vnode.to_owned(), self.read(vnode))).collect();
        // Forget the vnodes that the administrator has deleted. Only one whose unit is usable, or was until
        // now, is created again.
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

    /// Returns the attributes of `vnode`, or `None` if the server lacks it or does not answer. Those of the natural
    /// vnode are the ones that this round has read already.
    fn read(&self, vnode: &str) -> Option<Attributes> {
        if vnode == self.host { Some(self.natural.clone()) } else { (self.server)(vnode) }
    }

    /// Returns the orders, each a list of fields, that make `vnode`, whose attributes are `found`, match `wanted`. They
    /// set resources and, on a unit's vnode, set or clear a comment that names its obstacle or a missing binding. An
    /// administrator's comment is never replaced, nor is ours on a vnode that the hook has taken offline.
    fn corrections(&self, wanted: &Wanted, vnode: &str, found: &Attributes) -> Vec<Vec<String>> {
        let current = |name: &str| found.get(name).map_or("", String::as_str);
        let mut resources = wanted.resources(vnode, self.names);
        resources.retain(|name, wanted| current(&format!("{RESOURCE_PREFIX}{name}")) != wanted.value);
        let order = |(name, Resource { kind, value })| {
            vec!["resource".to_owned(), vnode.to_owned(), name, kind, value]
        };
        let mut corrections: Vec<_> = resources.into_iter().map(order).collect();

        let Some(offer) = wanted.offers.get(vnode) else { return corrections };
        let missing_binding = || {
            let (name, value) =
                wanted.bindings.iter().find(|(name, value)| !value.is_empty() && current(name).is_empty())?;
            Some(format!("it lacks the {name} of {}; in qmgr: set node {vnode} {name} = {value}", self.host))
        };
        let comment =
            offer.obstacle.clone().or_else(missing_binding).map(|text| format!("{COMMENT_PREFIX}{text}"));
        let comment = comment.unwrap_or_default().replace(char::is_control, " ");
        let may_set_comment = current("comment").is_empty() || current("comment").starts_with(COMMENT_PREFIX);
        // If the hook took the vnode offline, its comment must stay: it marks the vnode as one to put back.
        let is_taken_offline =
            super::offline::passing_cause(found).is_some() && current("state").contains("offline");
        if may_set_comment && !is_taken_offline && current("comment") != comment.trim_end() {
            corrections.push(vec!["comment".to_owned(), vnode.to_owned(), comment]);
        }
        corrections
    }
}
