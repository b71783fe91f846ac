//! The server's vnodes: this host's against its units, and all that have GPUs against their natural vnodes.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::{Objects, UNREADABLE, qmgr};
use crate::check::Subject;
use crate::check::finding::{Finding, Kind, error, other};
use crate::cluster::pbs::records::Attributes;
use crate::pbs::vnodes::BINDINGS;
use crate::pbs::{request, settings};
use crate::text::hostlist;
use crate::text::words::some_of;

const UNPUBLISHED: Kind =
    error("pbs-vnode-outdated", "jobs cannot have the unit, or are given one that is refused");
const LABEL: Kind = error(
    "pbs-vnode-label",
    "a job that asks for the label, perhaps by its queue's default, never gets these GPUs",
);
const BINDING: Kind = error("pbs-vnode-queue", "jobs of that queue or partition never get these GPUs");

fn available<'a>(vnode: &'a Attributes, resource: &str) -> Option<&'a str> {
    vnode.get(&format!("resources_available.{resource}"))
}

pub fn findings(subject: &Subject, vnodes: &Objects, resources: &Objects) -> Vec<Finding> {
    let names = &subject.node.config.pbs;
    let by_name: HashMap<_, _> = vnodes.iter().map(|(name, vnode)| (name.as_str(), vnode)).collect();
    let has_gpus =
        |vnode: &Attributes| available(vnode, &names.count_resource.0).is_some_and(|count| count != "0");
    let is_label =
        |definition: &Attributes| definition.get("flag").is_none_or(|flags| !flags.contains(['n', 'f']));
    let custom = resources.iter().filter(|(name, definition)| {
        is_label(definition) && ![&names.type_resource.0, &names.count_resource.0].contains(&name)
    });
    let labels = custom.map(|(name, _)| name.as_str()).chain(["vntype"]);
    let shared: Vec<_> =
        labels.map(|name| format!("resources_available.{name}")).chain(BINDINGS.map(str::to_owned)).collect();

    let mut lacking = BTreeMap::<_, Vec<_>>::new();
    for (name, vnode) in vnodes.iter().filter(|(_, vnode)| has_gpus(vnode)) {
        let natural = [available(vnode, "host"), vnode.get("Mom")]
            .into_iter()
            .flatten()
            .find_map(|host| by_name.get(host));
        for attribute in shared.iter().filter(|attribute| vnode.get(attribute).is_none()) {
            // To the scheduler, these are the same as no value.
            let matters = |value: &&str| !["0", "0b", "0kb", "False"].contains(value);
            if let Some(value) = natural.and_then(|natural| natural.get(attribute)).filter(matters) {
                lacking.entry((attribute, value)).or_default().push(name.as_str());
            }
        }
    }
    let lacks = |((attribute, value), children): ((&String, &str), Vec<&str>)| {
        let kind = if BINDINGS.contains(&attribute.as_str()) { BINDING } else { LABEL };
        let problem =
            format!("the natural vnode has {attribute} = {value}, and its children with GPUs do not");
        let set = |some: &[&str]| qmgr(&format!("set node {} {attribute} = \"{value}\"", some.join(",")));
        Finding {
            kind,
            place: format!("vnode {}", some_of(&children)),
            problem,
            cure: children.chunks(32).map(set).collect(),
        }
    };
    lacking.into_iter().map(lacks).chain(unpublished(subject, &by_name)).collect()
}

fn unpublished(subject: &Subject, vnodes: &HashMap<&str, &Attributes>) -> Option<Finding> {
    let host = settings::get("PBS_MOM_NODE_NAME").unwrap_or_else(hostlist::short_host_name);
    let names = &subject.node.config.pbs;
    if !vnodes.contains_key(host.as_str()) {
        let has_mom = settings::get("PBS_START_MOM").is_some_and(|value| value == "1");
        let cure = other("Create the node, or give its name as PBS_MOM_NODE_NAME in /etc/pbs.conf.");
        return (has_mom && !subject.inventory.is_empty())
            .then(|| UNREADABLE.at("server", format!("it has no vnode {host}"), cure));
    }
    let offered: BTreeMap<_, _> = subject
        .inventory
        .offered()
        .iter()
        .map(|held| (request::vnode_of(&host, &held.unit.name), held.unit.type_name.as_str()))
        .collect();
    let type_at_server = |name: &str| available(vnodes.get(name)?, &names.type_resource.0);
    let mut wrong: BTreeSet<_> = offered
        .iter()
        .filter(|(name, own)| type_at_server(name) != Some(own))
        .map(|(name, _)| name.as_str())
        .collect();
    let of_host = vnodes.iter().filter(|(name, _)| name.split('[').next() == Some(&host));
    let counted = of_host
        .filter(|(_, vnode)| available(vnode, &names.count_resource.0).is_some_and(|count| count != "0"));
    wrong.extend(counted.map(|(name, _)| *name).filter(|name| !offered.contains_key(*name)));
    let cure = other(
        "Cure the other findings, and wait a minute for the hook's next round. MoM's log has its errors.",
    );
    (!wrong.is_empty()).then(|| {
        UNPUBLISHED.at(
            format!("vnode {}", some_of(&Vec::from_iter(wrong))),
            "the server's GPUs differ from this host's",
            cure,
        )
    })
}
