//! Checks the server's vnodes. This host's vnodes must match its units. On every host, a vnode with GPUs must
//! have the labels, queue and partition of its natural vnode, which is the one that stands for the host.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use gpufence::config::PbsConfig;
use gpufence::pbs::{BINDINGS, SAVED_COUNT, SAVED_TYPES, groups, request};
use model::inventory::UnitRef;

use super::{Objects, UNREADABLE, qmgr_step};
use crate::check::Host;
use crate::check::finding::{Finding, Kind, advice, error, manual};
use crate::cluster::pbs::records::Attributes;
use crate::setup::pbs_conf;
use crate::text::words::some_of;

const UNPUBLISHED: Kind = error(
    "pbs-vnode-outdated",
    "a unit is given to no job, or jobs are sent to a unit that the host does not offer",
);
const LABEL: Kind = error(
    "pbs-vnode-label",
    "a job that asks for the label, perhaps by its queue's default, never gets these GPUs",
);
const BINDING: Kind = error("pbs-vnode-queue", "jobs of that queue or partition never get these GPUs");
const UNPAIRED: Kind = advice(
    "pbs-vnode-unpaired",
    "a job can get GPUs that are far from its CPUs, and the labels of these vnodes do not select GPUs",
);

/// Returns the vnode's value of `resources_available.RESOURCE`.
pub fn available<'a>(vnode: &'a Attributes, resource: &str) -> Option<&'a str> {
    vnode.get(&format!("resources_available.{resource}"))
}

/// Whether the vnode has our count resource with any value other than `0`.
fn has_gpus(vnode: &Attributes, names: &PbsConfig) -> bool {
    available(vnode, &names.count_resource.0).is_some_and(|count| count != "0")
}

/// Reports vnodes with GPUs, on any host, that lack a label, queue or partition of their natural vnode. A different
/// value is not reported, nor is a missing one that is zero or false on the natural vnode. Also reports vnodes of this
/// host that do not match its units. `resources` are the server's resource definitions.
pub fn findings(host: &Host, vnodes: &Objects, resources: &Objects) -> Vec<Finding> {
    let names = &host.machine.config.pbs;
    let by_name: HashMap<_, _> = vnodes.iter().map(|(name, vnode)| (name.as_str(), vnode)).collect();
    let inherited = attributes_to_inherit(resources, names);

    // For each attribute and value of a natural vnode, the vnodes with GPUs that lack it.
    let mut lacking = BTreeMap::<_, Vec<_>>::new();
    for (name, vnode) in vnodes.iter().filter(|(_, vnode)| has_gpus(vnode, names)) {
        let host_names = [available(vnode, "host"), vnode.get("Mom")];
        let natural = host_names.into_iter().flatten().find_map(|host_name| by_name.get(host_name));
        for attribute in inherited.iter().filter(|attribute| vnode.get(attribute).is_none()) {
            // The scheduler treats these values as if the attribute were not set.
            let is_set = |value: &&str| !["0", "0b", "0kb", "False"].contains(value);
            if let Some(value) = natural.and_then(|natural| natural.get(attribute)).filter(is_set) {
                lacking.entry((attribute, value)).or_default().push(name.as_str());
            }
        }
    }
    lacking
        .into_iter()
        .map(|((attribute, value), children)| missing_attribute_finding(attribute, value, &children))
        .chain(check_published_units(host, &by_name))
        .chain(check_pairing(host, &by_name))
        .collect()
}

/// Lists the attributes that a vnode with GPUs must share with its natural vnode: the site's labels and `vntype`, each
/// as `resources_available.NAME`, and the queue and partition. A label is any of `resources` that is not consumable on
/// vnodes (flag `n` or `f`) and is not one of our own.
fn attributes_to_inherit(resources: &Objects, names: &PbsConfig) -> Vec<String> {
    let is_label =
        |definition: &Attributes| definition.get("flag").is_none_or(|flags| !flags.contains(['n', 'f']));
    let site_labels = resources.iter().filter(|(name, definition)| {
        let ours =
            [&names.type_resource.0, &names.count_resource.0, groups::RESOURCE, SAVED_COUNT, SAVED_TYPES];
        is_label(definition) && !ours.contains(&name.as_str())
    });
    let labels = site_labels.map(|(name, _)| name.as_str()).chain(["vntype"]);
    labels.map(|name| format!("resources_available.{name}")).chain(BINDINGS.map(str::to_owned)).collect()
}

/// Makes the finding for the vnodes `children`, which lack their natural vnode's `attribute = value`. The fix
/// sets it on 32 vnodes at a time.
fn missing_attribute_finding(attribute: &str, value: &str, children: &[&str]) -> Finding {
    let set_on =
        |batch: &[&str]| qmgr_step(&format!("set node {} {attribute} = \"{value}\"", batch.join(",")));
    Finding {
        kind: if BINDINGS.contains(&attribute) { BINDING } else { LABEL },
        place: format!("vnode {}", some_of(children)),
        problem: format!(
            "the host's natural vnode has {attribute} = {value}, and these vnodes with GPUs lack it"
        ),
        fix: children.chunks(32).map(set_on).collect(),
    }
}

/// Reports, in one finding, the vnodes of this host that do not match its offered units. If the server has no vnode with
/// this host's name, nothing is compared, and that is reported only if the host starts a MoM and has GPUs.
fn check_published_units(host: &Host, vnodes: &HashMap<&str, &Attributes>) -> Option<Finding> {
    let host_name = pbs_conf::mom_name();
    let names = &host.machine.config.pbs;
    if !vnodes.contains_key(host_name.as_str()) {
        let fix = manual(
            "Create the node with qmgr. If it exists under another name, set PBS_MOM_NODE_NAME in /etc/pbs.conf.",
        );
        return (pbs_conf::starts("MOM") && !host.inventory.is_empty())
            .then(|| UNREADABLE.at("server", format!("it has no vnode {host_name} for this host"), fix));
    }
    let pools = site_vnodes_with_gpus(&host_name, vnodes);
    let is_pooled = pools.iter().any(|(name, _)| has_gpus(vnodes[name], names));
    let wrong = if is_pooled {
        wrong_pools(host, &pools, vnodes)
    } else {
        wrong_unit_vnodes(host, &host_name, vnodes)
    };
    let fix = manual(
        "Fix the other findings, and wait a minute for the hook to update the vnodes. If it does not, read MoM's log.",
    );
    (!wrong.is_empty()).then(|| {
        UNPUBLISHED.at(
            format!("vnode {}", some_of(&Vec::from_iter(wrong))),
            "the GPUs that the server has for this host are not those that the host offers",
            fix,
        )
    })
}

/// Returns the vnodes of offered units that are missing or have another type, and any other vnode that is named after
/// this host and counts a GPU.
fn wrong_unit_vnodes(host: &Host, host_name: &str, vnodes: &HashMap<&str, &Attributes>) -> BTreeSet<String> {
    let names = &host.machine.config.pbs;
    let with_type =
        |found: &UnitRef| (request::vnode_of(host_name, &found.unit.name), found.unit.type_name.clone());
    let offered: BTreeMap<_, _> = host.inventory.offered().iter().map(with_type).collect();
    let type_at_server = |name: &str| available(vnodes.get(name)?, &names.type_resource.0);
    let mistyped =
        offered.iter().filter(|(name, own)| type_at_server(name) != Some(own)).map(|(name, _)| name.as_str());
    let own_vnodes = vnodes.iter().filter(|(name, _)| name.split('[').next() == Some(host_name));
    let with_gpus = own_vnodes.filter(|(_, vnode)| has_gpus(vnode, names)).map(|(name, _)| *name);
    mistyped.chain(with_gpus.filter(|name| !offered.contains_key(*name))).map(str::to_owned).collect()
}

/// Returns all of `pools` if together they lack a type that this host offers, or count more of a type than it offers.
/// They may count fewer, since a unit that leftover processes hold is not counted.
fn wrong_pools(
    host: &Host,
    pools: &[(&str, usize)],
    vnodes: &HashMap<&str, &Attributes>,
) -> BTreeSet<String> {
    let (names, offered) = (&host.machine.config.pbs, host.inventory.counts());
    let mut counted = BTreeMap::new();
    for vnode in pools.iter().map(|(name, _)| vnodes[name]) {
        let count = available(vnode, &names.count_resource.0).and_then(|count| count.parse::<u64>().ok());
        *counted.entry(available(vnode, &names.type_resource.0).unwrap_or_default()).or_insert(0) +=
            count.unwrap_or(0);
    }
    let is_right = offered.keys().all(|type_name| counted.contains_key(type_name))
        && counted.iter().all(|(type_name, count)| count <= offered.get(type_name).unwrap_or(&0));
    pools.iter().filter(|_| !is_right).map(|(name, _)| name.to_string()).collect()
}

/// Returns the vnodes of the host `host_name` on which the site had put GPUs, in the order of their names, each with the
/// count that gpufence has saved.
fn site_vnodes_with_gpus<'a>(
    host_name: &str,
    vnodes: &HashMap<&'a str, &Attributes>,
) -> Vec<(&'a str, usize)> {
    let natural = vnodes.get(host_name).map(|natural| available(natural, "host"));
    let own_vnodes = vnodes.iter().filter(|(_, vnode)| Some(available(vnode, "host")) == natural);
    let saved =
        own_vnodes.filter_map(|(name, vnode)| Some((*name, available(vnode, SAVED_COUNT)?.parse().ok()?)));
    Vec::from_iter(saved.filter(|&(_, count)| count > 0).collect::<BTreeSet<_>>())
}

/// Reports it if the site had put GPUs on several of this host's vnodes, and their counts add up to neither the host's
/// GPUs nor its units.
fn check_pairing(host: &Host, vnodes: &HashMap<&str, &Attributes>) -> Option<Finding> {
    let (site_vnodes, counts): (Vec<_>, Vec<_>) =
        site_vnodes_with_gpus(&pbs_conf::mom_name(), vnodes).into_iter().unzip();
    let (total, gpus) = (counts.into_iter().fold(0, usize::saturating_add), host.inventory.gpus.len());
    if site_vnodes.len() < 2 || total == gpus || total == host.inventory.units().count() {
        return None;
    }
    let fix = manual(format!("Correct resources_available.{SAVED_COUNT} on these vnodes with qmgr."));
    Some(UNPAIRED.at(
        format!("vnode {}", some_of(&site_vnodes)),
        format!("before the set-up these vnodes had {total} GPUs in all, and the host has {gpus}"),
        fix,
    ))
}
