//! What the PBS server should have for this host's vnodes.
//!
//! Either each unit has a vnode of its own, or the vnodes on which the site had put GPUs offer them as pools.

use std::collections::{BTreeMap, BTreeSet};

use engine::offers::Offers;
use model::inventory::{Gpu, Inventory, UnitRef};
use serde::{Deserialize, Serialize};

use super::groups;
use super::labels::{Resource, Resources};
use super::pairing::Pairing;
use super::request::{gpu_of_unit, unit_of, vnode_of};
use super::vnodes::Attributes;
use super::withdrawn::IN_ALL;
use crate::config::PbsConfig;

/// Why the vnode of a unit that no longer exists is not offered. `gpufence config pbs --prune` looks for these words.
pub const NO_SUCH_UNIT: &str = "the host has no such unit any more";

/// What one unit's vnode offers to jobs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Offer {
    pub type_name: String,
    /// Why the unit is not offered, or `None` if it is.
    pub obstacle: Option<String>,
    /// Whether the vnode keeps its count of 1 in spite of the obstacle, because a running job still holds the unit.
    #[serde(default)]
    is_still_counted: bool,
    /// The groups of its GPU and its socket.
    #[serde(default)]
    groups: Vec<String>,
    /// The site's vnode whose labels it has besides those of the natural vnode.
    #[serde(default)]
    paired_with: Option<String>,
}

/// What one of the site's vnodes offers to jobs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Pool {
    type_name: String,
    count: usize,
    /// Why some of its units are not counted, or `None` if all are.
    pub obstacle: Option<String>,
}

/// All that the server should have for this host.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Wanted {
    /// The offer of each unit's vnode. That of a vanished unit stays until the administrator deletes the vnode.
    pub offers: BTreeMap<String, Offer>,
    /// The offer of each of the site's vnodes that is a pool. While there are any, no unit's vnode is offered.
    pub pools: BTreeMap<String, Pool>,
    /// The host's vnodes that are neither the natural one nor a unit's. They hold its CPUs.
    pub others: BTreeSet<String>,
    /// Whether the server defines the resources for groups and saved values. Until it does, none of them is set, since PBS
    /// would then define it with the wrong type.
    pub has_own_resources: bool,
    pub pairing: Pairing,
    /// The natural vnode's labels. One that was removed from it stays here with an empty value, until the
    /// units' vnodes have lost it too.
    pub labels: Resources,
    /// Likewise the labels of each other vnode that is paired with units which have vnodes of their own.
    pub paired_labels: BTreeMap<String, Resources>,
    /// The natural vnode's queue and partition.
    pub bindings: Attributes,
    /// The `sharing` that the site has defined for the host, if it has.
    pub sharing: Option<String>,
    /// The groups of each vnode that is not a unit's.
    pub site_groups: BTreeMap<String, BTreeSet<String>>,
}

/// What a look at the host has found.
pub struct Found<'a> {
    /// The name of the natural vnode.
    pub host: &'a str,
    pub node: &'a Inventory,
    pub offers: Offers<'a>,
    /// Whether PBS's own cgroups hook is enabled. It tries to assign any GPU that a job gets from the site's vnodes,
    /// and rejects the job if it cannot, so those vnodes cannot be pools then.
    pub has_stock_hook: bool,
}

impl Wanted {
    /// Whether the host offers GPUs, or has done so.
    pub fn has_gpus(&self) -> bool {
        !self.offers.is_empty() || !self.pools.is_empty()
    }

    /// Brings the offers, pools and groups in line with what was found.
    pub fn follow(&mut self, found: &Found) {
        let is_pooled = !found.has_stock_hook && self.pairing.can_pool(found.node);
        let pool_vnodes = self.pairing.vnodes().into_iter().filter(|_| is_pooled);
        self.pools = pool_vnodes.map(|vnode| (vnode.to_owned(), self.pool_of(vnode, found))).collect();
        self.withdraw_offers(found);
        for unit in found.node.units().filter(|_| !is_pooled) {
            let offer = Offer {
                type_name: unit.unit.type_name.clone(),
                obstacle: found.offers.obstacle_to(unit),
                is_still_counted: !unit.gpu.is_offered() && found.offers.is_in_total(unit),
                groups: self.groups_of(unit.gpu, found),
                paired_with: self.pairing.vnode_of(unit).map(str::to_owned),
            };
            self.offers.insert(vnode_of(found.host, &unit.unit.name), offer);
        }
        let site_vnodes = self.others.iter().map(String::as_str).chain([found.host]);
        self.site_groups =
            site_vnodes.map(|vnode| (vnode.to_owned(), self.groups_of_site_vnode(vnode, found))).collect();
    }

    /// Returns what the site's `vnode` offers of its units. If it has none now, it keeps its earlier type.
    fn pool_of(&self, vnode: &str, found: &Found) -> Pool {
        let mut pool =
            Pool { count: 0, obstacle: None, ..self.pools.get(vnode).cloned().unwrap_or_default() };
        let (mut obstacles, mut withdrawn) = (BTreeSet::new(), 0);
        for unit in found.node.units().filter(|&unit| self.pairing.vnode_of(unit) == Some(vnode)) {
            let obstacle = found.offers.obstacle_to(unit);
            if unit.gpu.is_offered() || pool.type_name.is_empty() {
                pool.type_name.clone_from(&unit.unit.type_name);
            }
            *(if found.offers.is_in_total(unit) { &mut pool.count } else { &mut withdrawn }) += 1;
            obstacles.extend(obstacle.map(|obstacle| format!("{}: {obstacle}", unit.gpu.name)));
        }
        let unlisted = found.node.gpus.iter().filter(|gpu| gpu.units.is_empty());
        for gpu in unlisted.filter(|gpu| self.pairing.vnode_of_gpu(gpu) == Some(vnode)) {
            obstacles.extend(
                found.offers.obstacle_to_gpu(gpu).map(|obstacle| format!("{}: {obstacle}", gpu.name)),
            );
        }
        let describe =
            |obstacles: BTreeSet<_>| format!("{} ({withdrawn}{IN_ALL}", Vec::from_iter(obstacles).join("; "));
        Pool { obstacle: (!obstacles.is_empty()).then(|| describe(obstacles)), ..pool }
    }

    /// Marks every unit's vnode as not offered. The reason is the fault of its GPU if that GPU's units cannot be
    /// listed, and otherwise [`NO_SUCH_UNIT`]. Vnodes that are the site's, or are named after another host, lose their offer.
    fn withdraw_offers(&mut self, found: &Found) {
        self.offers.retain(|vnode, _| unit_of(found.host, vnode).is_some() && !self.others.contains(vnode));
        for (vnode, offer) in &mut self.offers {
            let gpu_name = unit_of(found.host, vnode).map(gpu_of_unit);
            let gpu = found
                .node
                .gpus
                .iter()
                .find(|gpu| Some(gpu.name.as_str()) == gpu_name && gpu.units.is_empty());
            let obstacle = gpu.and_then(|gpu| found.offers.obstacle_to_gpu(gpu));
            offer.obstacle = Some(obstacle.unwrap_or_else(|| NO_SUCH_UNIT.to_owned()));
            offer.is_still_counted = false;
        }
    }

    /// Returns the groups of `gpu` and of its socket. Pools need none for a GPU, and a single pool none at all, since
    /// the engine chooses within a pool.
    fn groups_of(&self, gpu: &Gpu, found: &Found) -> Vec<String> {
        let of_gpu = groups::of_gpu(found.host, gpu).filter(|_| self.pools.is_empty());
        let of_socket = groups::of_socket(found.host, gpu, found.node).filter(|_| self.pools.len() != 1);
        of_gpu.into_iter().chain(of_socket).collect()
    }

    /// Returns the groups of a vnode that is not a unit's: the host's, and those of the units that its CPUs are close to.
    /// Those are the units paired with it, or those of its socket if PBS's own hook has made it for one, or else all.
    fn groups_of_site_vnode(&self, vnode: &str, found: &Found) -> BTreeSet<String> {
        let is_paired = self.pairing.vnodes().contains(vnode);
        let number: Option<u32> =
            vnode.strip_prefix(found.host).and_then(|rest| rest.trim_matches(['[', ']']).parse().ok());
        let is_close = |unit: &UnitRef| match number.filter(|_| found.has_stock_hook) {
            _ if is_paired => self.pairing.vnode_of(*unit) == Some(vnode),
            Some(socket) => unit.gpu.numa_node.is_none_or(|numa_node| numa_node == socket),
            None => true,
        };
        let close_units = found.node.units().filter(is_close);
        close_units
            .flat_map(|unit| self.groups_of(unit.gpu, found))
            .chain(groups::of_host(found.host))
            .collect()
    }

    /// Returns the names of all the host's vnodes, the natural one first.
    pub fn vnodes<'a>(&'a self, host: &'a str) -> Vec<&'a str> {
        let others = self.others.iter().filter(|vnode| !self.offers.contains_key(*vnode));
        [host].into_iter().chain(others.chain(self.offers.keys()).map(String::as_str)).collect()
    }

    /// Returns the types of all the host's units, as the value of a resource.
    pub fn all_types(&self) -> String {
        let of_pools = self.pools.values().map(|pool| pool.type_name.as_str());
        let types: BTreeSet<_> =
            self.offers.values().map(|offer| offer.type_name.as_str()).chain(of_pools).collect();
        Vec::from_iter(types).join(",")
    }

    /// Returns the resources that `vnode` should have, with its groups in the given `order`. On a host without GPUs
    /// those are its groups alone.
    pub fn resources(&self, host: &str, vnode: &str, names: &PbsConfig, order: &[String]) -> Resources {
        let mut resources = Resources::new();
        let (count, types, groups) = if let Some(offer) = self.offers.get(vnode) {
            resources.extend(self.labels.clone());
            let paired_labels = offer.paired_with.as_ref().and_then(|paired| self.paired_labels.get(paired));
            for (name, label) in paired_labels.into_iter().flatten() {
                if !label.value.is_empty() || !resources.contains_key(name) {
                    resources.insert(name.clone(), label.clone());
                }
            }
            let groups = [&offer.groups[..], &groups::of_host(host)].concat().join(",");
            (usize::from(offer.obstacle.is_none() || offer.is_still_counted), offer.type_name.clone(), groups)
        } else if let Some(pool) = self.pools.get(vnode) {
            (pool.count, pool.type_name.clone(), self.groups_in_order(vnode, order))
        } else {
            // Every vnode that supplies part of a chunk must match its type, even one that supplies only CPUs.
            (0, self.all_types(), self.groups_in_order(vnode, order))
        };
        if self.has_own_resources {
            resources.insert(groups::RESOURCE.to_owned(), Resource::new("string_array", groups));
        }
        if self.has_gpus() {
            resources.insert(names.count_resource.0.clone(), Resource::new("long", count));
            resources.insert(names.type_resource.0.clone(), Resource::new("string_array", types));
        }
        resources
    }

    /// Returns those of the groups in `order` to which the site's `vnode` belongs, joined by commas.
    pub fn groups_in_order(&self, vnode: &str, order: &[String]) -> String {
        let belongs =
            |group: &&String| self.site_groups.get(vnode).is_some_and(|groups| groups.contains(*group));
        order.iter().filter(belongs).cloned().collect::<Vec<_>>().join(",")
    }

    /// Logs each offer and pool that is new or differs from `before`.
    pub fn log_changes(&self, before: &Self) {
        for (vnode, offer) in
            self.offers.iter().filter(|(vnode, offer)| before.offers.get(*vnode) != Some(offer))
        {
            match &offer.obstacle {
                Some(obstacle) => log::warn!("{vnode} is not offered: {obstacle}"),
                None => log::info!("{vnode} is offered as {}", offer.type_name),
            }
        }
        for (vnode, pool) in self.pools.iter().filter(|(vnode, pool)| before.pools.get(*vnode) != Some(pool))
        {
            log::info!("{vnode} offers {} units of type {}", pool.count, pool.type_name);
            pool.obstacle
                .iter()
                .for_each(|obstacle| log::warn!("{vnode} does not offer all of its units: {obstacle}"));
        }
    }
}
