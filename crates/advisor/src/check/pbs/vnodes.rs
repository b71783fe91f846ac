//! Checks the server's vnodes. This host's vnodes must match its units. On every host, a vnode with GPUs must
//! have the labels, queue and partition of its natural vnode, which is the one that stands for the host.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use gpufence::config::PbsConfig;
use gpufence::pbs::BINDINGS;
use gpufence::pbs::request;
use kernel::host_name::short_host_name;

use super::{Objects, UNREADABLE, qmgr_step};
use crate::check::Host;
use crate::check::finding::{Finding, Kind, error, manual};
use crate::cluster::pbs::records::Attributes;
use crate::setup::pbs_conf;
use crate::text::words::some_of;

const UNPUBLISHED: Kind =
    error("pbs-vnode-outdated", "jobs cannot have the unit, or are given one that is refused");
const LABEL: Kind = error(
    "pbs-vnode-label",
    "a job that asks for the label, perhaps by its queue's default, never gets these GPUs",
);
const BINDING: Kind = error("pbs-vnode-queue", "jobs of that queue or partition never get these GPUs");

/// Returns the vnode's value of `resources_available.RESOURCE`.
fn available<'a>(vnode: &'a Attributes, resource: &str) -> Option<&'a str> {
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
        .collect()
}

/// Lists the attributes that a vnode with GPUs must share with its natural vnode: the site's labels and `vntype`, each
/// as `resources_available.NAME`, and the queue and partition. A label is any of `resources` that is not consumable on
/// vnodes (flag `n` or `f`) and is not our count or type resource.
fn attributes_to_inherit(resources: &Objects, names: &PbsConfig) -> Vec<String> {
    let is_label =
        |definition: &Attributes| definition.get("flag").is_none_or(|flags| !flags.contains(['n', 'f']));
    let site_labels = resources.iter().filter(|(name, definition)| {
        is_label(definition) && ![&names.type_resource.0, &names.count_resource.0].contains(&name)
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
        problem: format!("the natural vnode has {attribute} = {value}, and its children with GPUs do not"),
        fix: children.chunks(32).map(set_on).collect(),
    }
}

/// Reports, in one finding, the offered units whose vnode is missing or has another type, and any other vnode of this
/// host that counts a GPU. If the server has no vnode with this host's name, nothing is compared, and that is reported
/// only if the host starts a MoM and has GPUs.
fn check_published_units(host: &Host, vnodes: &HashMap<&str, &Attributes>) -> Option<Finding> {
    let host_name = pbs_conf::get("PBS_MOM_NODE_NAME").unwrap_or_else(short_host_name);
    let names = &host.machine.config.pbs;
    if !vnodes.contains_key(host_name.as_str()) {
        let has_mom = pbs_conf::get("PBS_START_MOM").is_some_and(|value| value == "1");
        let fix = manual("Create the node, or give its name as PBS_MOM_NODE_NAME in /etc/pbs.conf.");
        return (has_mom && !host.inventory.is_empty())
            .then(|| UNREADABLE.at("server", format!("it has no vnode {host_name}"), fix));
    }
    let offered: BTreeMap<_, _> = host
        .inventory
        .offered()
        .iter()
        .map(|held| (request::vnode_of(&host_name, &held.unit.name), held.unit.type_name.as_str()))
        .collect();
    let type_at_server = |name: &str| available(vnodes.get(name)?, &names.type_resource.0);
    let mut wrong: BTreeSet<_> = offered
        .iter()
        .filter(|(name, own)| type_at_server(name) != Some(own))
        .map(|(name, _)| name.as_str())
        .collect();
    let own_vnodes = vnodes.iter().filter(|(name, _)| name.split('[').next() == Some(&host_name));
    let with_gpus = own_vnodes.filter(|(_, vnode)| has_gpus(vnode, names));
    wrong.extend(with_gpus.map(|(name, _)| *name).filter(|name| !offered.contains_key(*name)));
    let fix = manual(
        "Fix the other findings, and wait a minute for the hook's next round. MoM's log has its errors.",
    );
    (!wrong.is_empty()).then(|| {
        UNPUBLISHED.at(
            format!("vnode {}", some_of(&Vec::from_iter(wrong))),
            "the server's GPUs differ from this host's",
            fix,
        )
    })
}
