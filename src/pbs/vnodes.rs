//! Keeps the vnodes on the PBS server in step with what the host offers.
//!
//! Reading a vnode takes the server about 10 ms. So while nothing changes, each periodic round reads only the
//! site's own vnodes and one other, in turn. After a change, each round reads all vnodes, until they are all
//! correct.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use engine::node::outage::PREFIX as COMMENT_PREFIX;
use kernel::files;
use kernel::stored::Format;
use model::inventory::Inventory;
use serde::{Deserialize, Serialize};

use super::host::Listed;
use super::labels::{self, Resource};
use super::orders::{Order, Orders, VnodeChange};
use super::wanted::{Found, Wanted};
use super::{Host, SCHEDULER, groups, offline, survey};
use crate::config::PbsConfig;

const STATE_FORMAT: Format<SavedState> = Format::new(1);
/// The attributes that bind a vnode to certain jobs. A unit's vnode must have the same values as the natural
/// vnode, but a hook cannot set them.
pub const BINDINGS: [&str; 2] = ["queue", "partition"];
/// The words that follow our prefix in the comment of a pool. They tell that comment from ours about an outage.
pub const POOL_COMMENT: &str = "not offered: ";

/// A vnode's attributes, by name. An empty value means the same as a missing one.
pub type Attributes = BTreeMap<String, String>;
/// A function that asks the server for a vnode's attributes. It returns `None` if the server has no such
/// vnode or does not answer.
pub type Server<'a> = &'a dyn Fn(&str) -> Option<Attributes>;

/// Returns the vnode's value of `resources_available.RESOURCE`, unless that is missing or empty.
pub fn available<'a>(vnode: &'a Attributes, resource: &str) -> Option<&'a str> {
    vnode
        .get(&format!("resources_available.{resource}"))
        .map(String::as_str)
        .filter(|value| !value.is_empty())
}

/// What one round leaves for the next. It is stored under MoM's home, since vnodes outlive a reboot.
#[derive(Default, Serialize, Deserialize)]
pub struct SavedState {
    pub wanted: Wanted,
    /// Whether the server was seen to have everything in `wanted`.
    is_settled: bool,
    /// The number of rounds so far, which selects the vnode to check while nothing changes.
    turn: usize,
    /// The problems of the last round, kept so that each is logged only once.
    problems: Vec<String>,
}

impl SavedState {
    /// Reads the host's state. If there is none, or it cannot be read, which is logged, the state is empty.
    pub fn of(host: &Host) -> Self {
        STATE_FORMAT
            .load(&Self::path(host))
            .inspect_err(|error| log::error!("{error}"))
            .ok()
            .flatten()
            .unwrap_or_default()
    }

    /// Returns the file that holds the host's state.
    fn path(host: &Host) -> PathBuf {
        host.mom_home.join("mom_priv/gpufence.json")
    }
}

/// Adds to `orders` whatever the hook must set so that the host's vnodes match `node`, and saves the state for the next
/// round. `listed` is given at MoM's start and in a round, and `server` in a round.
///
/// If the server answers, only what differs there is set. Otherwise all resources are set, unless the server is down
/// and nothing has changed, or no round has yet seen what the site has set.
pub fn publish(
    host: &Host,
    node: &Inventory,
    listed: Option<&Listed>,
    server: Option<Server>,
    orders: &mut Orders,
) {
    let (names, before, problems) = (&host.machine.config.pbs, SavedState::of(host), node.problems());
    problems.iter().filter(|problem| !before.problems.contains(problem)).for_each(|new| log::error!("{new}"));
    let definitions = host.resource_definitions().inspect_err(|error| log::error!("{error}")).ok().flatten();
    let has_own_resources =
        host.is_set_up || definitions.as_ref().is_some_and(|text| labels::is_defined(text, groups::RESOURCE));
    if node.is_empty() && !before.wanted.has_gpus() && !has_own_resources {
        return;
    }
    let natural = server.and_then(|server| server(&host.name));
    let round = server.zip(natural.as_ref()).map(|(server, natural)| Round {
        host: &host.name,
        names,
        natural,
        server,
    });
    let mut wanted = Wanted { has_own_resources, ..before.wanted.clone() };
    match (&round, listed) {
        (Some(round), Some(listed)) => {
            round.survey(&mut wanted, listed, node, definitions.as_deref(), before.is_settled)
        }
        _ if !wanted.has_gpus() => return,
        (_, Some(listed)) if server.is_none() => {
            wanted.sharing = survey::sharing(&host.name, &wanted, listed).map(|(_, sharing)| sharing.clone());
        }
        _ => {}
    }
    follow_the_host(host, node, &mut wanted);

    let (order, mut is_settled) = (group_order(host, node), false);
    if let Some(round) = round {
        is_settled = round.reconcile(&mut wanted, &before, &order, orders);
    } else if server.is_none() || wanted != before.wanted {
        for vnode in wanted.vnodes(&host.name) {
            let resources = wanted.resources(&host.name, vnode, names, &order);
            let changes = resources.into_iter().map(|(name, resource)| VnodeChange::Resource(name, resource));
            let changes = changes.chain(sharing_change(&wanted, vnode, None));
            orders.extend(changes.map(|change| Order::Vnode(vnode.to_owned(), change)));
        }
    }
    wanted.log_changes(&before.wanted);
    let state = SavedState { wanted, is_settled, turn: before.turn.wrapping_add(1), problems };
    STATE_FORMAT.save(&SavedState::path(host), &state).unwrap_or_else(|error| log::error!("{error}"));
}

/// Brings `wanted` in line with `node` and the ledger.
///
/// If the host changes between pools and units' vnodes, the scheduler counts running jobs on vnodes that no longer
/// offer their units. Those units are then noted as taken back, so that they are not offered again until the jobs end.
fn follow_the_host(host: &Host, node: &Inventory, wanted: &mut Wanted) {
    let engine = &host.machine.engine;
    let stock_hook = files::read_text(&host.mom_home.join("mom_priv/hooks/pbs_cgroups.HK")).ok().flatten();
    let has_stock_hook = stock_hook.is_some_and(|text| !text.lines().any(|line| line == "enabled=false"));
    let found = || Found { host: &host.name, node, offers: engine.offers(SCHEDULER), has_stock_hook };
    let had_pools = !wanted.pools.is_empty();
    wanted.follow(&found());
    if had_pools == wanted.pools.is_empty() {
        for entry in
            engine.ledger().entries().readable.iter().filter(|entry| entry.job.scheduler == SCHEDULER)
        {
            let noted = engine.take_back(&entry.job, |entry| entry.unit_names().collect());
            noted.unwrap_or_else(|error| log::warn!("{error}"));
        }
        wanted.follow(&found());
    }
}

/// Returns the host's groups in the order in which the scheduler should try them now. A unit counts as free if it is
/// offered and no readable entry of the ledger has it.
pub fn group_order(host: &Host, node: &Inventory) -> Vec<String> {
    let holders = host.machine.engine.ledger().entries().readable;
    groups::in_order(&host.name, node, |unit| {
        unit.gpu.is_offered() && holders.iter().all(|holder| holder.overlap(unit).is_none())
    })
}

/// Returns the change that gives `vnode` the host's sharing, if it needs one. `current` is its sharing, if that is known.
///
/// A unit's vnode always gets the host's sharing. The site's own vnodes get it only if all vnodes must agree on it.
fn sharing_change(wanted: &Wanted, vnode: &str, current: Option<&str>) -> Option<VnodeChange> {
    let is_ours = wanted.offers.contains_key(vnode);
    let sharing = match wanted.sharing.as_deref() {
        Some(sharing) if is_ours || survey::is_whole_host(sharing) => sharing,
        None if is_ours && current.is_some_and(survey::is_whole_host) => "default_shared",
        _ => return None,
    };
    (current != Some(sharing)).then(|| VnodeChange::Sharing(sharing.to_owned()))
}

/// A periodic round in which the server answers, with the natural vnode's attributes as it gave them.
pub struct Round<'a> {
    pub host: &'a str,
    pub names: &'a PbsConfig,
    pub natural: &'a Attributes,
    server: Server<'a>,
}

impl Round<'_> {
    /// Returns the attributes of `vnode`, or `None` if the server has no such vnode or does not answer. The server is
    /// not asked for the natural vnode again.
    pub fn read(&self, vnode: &str) -> Option<Attributes> {
        if vnode == self.host { Some(self.natural.clone()) } else { (self.server)(vnode) }
    }

    /// Compares the server's vnodes with `wanted`, adds the corrections to `orders`, and returns whether none
    /// were needed. A new `order` of the natural vnode's groups is sent too, but does not count as a correction.
    fn reconcile(
        &self,
        wanted: &mut Wanted,
        before: &SavedState,
        order: &[String],
        orders: &mut Orders,
    ) -> bool {
        let groups = wanted.groups_in_order(self.host, order);
        if wanted.has_own_resources && available(self.natural, groups::RESOURCE) != Some(&groups) {
            orders.push(groups_order(self.host, groups));
        }
        if before.is_settled && *wanted == before.wanted {
            let vnodes = wanted.vnodes(self.host);
            let is_up_to_date = |vnode| {
                self.corrections(wanted, vnode, &self.read(vnode).unwrap_or_default(), order).is_empty()
            };
            if is_up_to_date(self.host) && is_up_to_date(vnodes[before.turn % vnodes.len()]) {
                return true;
            }
        }
        let mut found: BTreeMap<_, _> =
            wanted.vnodes(self.host).into_iter().map(|vnode| (vnode.to_owned(), self.read(vnode))).collect();
        // Forget the vnodes that the administrator has deleted. A vnode is created again only if its unit is
        // offered, or was until now.
        wanted.others.retain(|vnode| found[vnode].is_some());
        wanted.offers.retain(|vnode, offer| {
            let was_withdrawn = before.wanted.offers.get(vnode).is_some_and(|offer| offer.obstacle.is_some());
            found[vnode].is_some() || offer.obstacle.is_none() || !was_withdrawn
        });
        let mut is_settled = true;
        for vnode in wanted.vnodes(self.host) {
            let mut attributes = found.remove(vnode).flatten().unwrap_or_default();
            if wanted.offers.contains_key(vnode) && !before.wanted.offers.contains_key(vnode) {
                // If the saved state was lost, MoM has started without this vnode. It is stale until it is set again.
                attributes.remove(&format!("resources_available.{}", self.names.count_resource.0));
            }
            for change in self.corrections(wanted, vnode, &attributes, order) {
                orders.push(Order::Vnode(vnode.to_owned(), change));
                is_settled = false;
            }
        }
        is_settled
    }

    /// Returns the changes that make `vnode`, whose attributes are `found`, match `wanted`. They also save the site's
    /// values on a vnode of the site's that is changed for the first time. The order of a vnode's groups is not compared.
    fn corrections(
        &self,
        wanted: &Wanted,
        vnode: &str,
        found: &Attributes,
        order: &[String],
    ) -> Vec<VnodeChange> {
        let mut resources = wanted.resources(self.host, vnode, self.names, order);
        if vnode == self.host || wanted.others.contains(vnode) {
            resources.extend(self.resources_to_save(wanted, found));
        }
        let differs = |name: &str, value: &str| {
            let current = available(found, name).unwrap_or_default();
            if name == groups::RESOURCE {
                current.split(',').collect::<BTreeSet<_>>() != value.split(',').collect()
            } else {
                current != value
            }
        };
        resources.retain(|name, resource| differs(name, &resource.value));
        let changes = resources.into_iter().map(|(name, resource)| VnodeChange::Resource(name, resource));
        // A caller that does not describe `sharing` cannot set it either.
        let sharing = found.get("sharing").map(String::as_str);
        let sharing =
            sharing_change(wanted, vnode, sharing).filter(|_| sharing.is_some() || found.is_empty());
        changes.chain(sharing).chain(self.comment_change(wanted, vnode, found)).collect()
    }

    /// Returns the change that has the comment of `vnode` say why its units cannot be used, or that clears such a
    /// comment. An administrator's comment is never replaced.
    fn comment_change(&self, wanted: &Wanted, vnode: &str, found: &Attributes) -> Option<VnodeChange> {
        let current = |name: &str| found.get(name).map_or("", String::as_str);
        let missing_binding = || {
            let (name, value) =
                wanted.bindings.iter().find(|(name, value)| !value.is_empty() && current(name).is_empty())?;
            Some(format!("it lacks the {name} of {}; in qmgr: set node {vnode} {name} = {value}", self.host))
        };
        let reason = match wanted.offers.get(vnode) {
            Some(offer) => offer.obstacle.clone().or_else(missing_binding),
            None => wanted
                .pools
                .get(vnode)
                .and_then(|pool| Some(format!("{POOL_COMMENT}{}", pool.obstacle.as_ref()?))),
        };
        let comment = reason
            .map(|text| format!("{COMMENT_PREFIX}{text}"))
            .unwrap_or_default()
            .replace(char::is_control, " ");
        let own_start =
            format!("{COMMENT_PREFIX}{}", if wanted.offers.contains_key(vnode) { "" } else { POOL_COMMENT });
        let may_set_comment = current("comment").is_empty() || current("comment").starts_with(&own_start);
        // If the hook took the vnode offline, its comment must stay: it marks the vnode as one to put back.
        let is_taken_offline = offline::passing_cause(found).is_some() && offline::is_offline(found);
        (may_set_comment && !is_taken_offline && current("comment") != comment.trim_end())
            .then_some(VnodeChange::Comment(comment))
    }
}

/// Returns the order that sets the list of `groups` of the natural vnode `host`.
pub fn groups_order(host: &str, groups: String) -> Order {
    let change = VnodeChange::Resource(groups::RESOURCE.to_owned(), Resource::new("string_array", groups));
    Order::Vnode(host.to_owned(), change)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_state_that_0_2_0_saved_opens_whole() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/formats/pbs-vnodes-1.json");
        let SavedState { wanted, is_settled, .. } = STATE_FORMAT.load(path.as_ref()).unwrap().unwrap();
        assert!(is_settled && wanted.pools.is_empty());
        assert_eq!(wanted.vnodes("n1").len(), 5);
        let resources = wanted.resources("n1", "n1[gpu0p1]", &PbsConfig::default(), &[]);
        let values: Vec<_> =
            resources.iter().map(|(name, resource)| format!("{name}={}", resource.value)).collect();
        assert_eq!(values, ["arch=linux", "gpu_model=mi355x_dpx", "ngpus=1"]);
    }
}
