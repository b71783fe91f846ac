//! Narrows a Slurm cluster to what the caller could get, for `avail`.

use std::collections::{BTreeSet, HashMap};

use super::limits::{Limits, Measure, Owner, tres_of};
use super::site::Site;
use super::{node, partition};
use crate::cluster::access::{Caller, Route, Routes};
use crate::cluster::error::Result;
use crate::cluster::model::{Bar, BarKind, Node, Part, Quota};
use crate::cluster::resource::Resource;
use crate::text::words::some_of;

/// Bars the nodes that the caller cannot reach, frees those that are reserved for the caller, and sets the caller's
/// quotas. If a partition is `chosen`, other nodes are removed. Returns notes for the user. Fails if there is no such
/// partition.
pub fn narrow(nodes: &mut Vec<Node>, chosen: Option<&str>, site: &Site) -> Result<Vec<String>> {
    let on_nodes = nodes.iter().flat_map(|node| node.parts[0].label_values("partition"));
    let names: BTreeSet<_> = on_nodes.chain(site.partitions.keys().map(String::as_str)).collect();
    if names.is_empty() && chosen.is_none() {
        return Ok(Vec::new());
    }
    let all =
        names.iter().map(|&name| Route { name: name.to_owned(), refusal: refusal(name, site) }).collect();
    let routes = Routes { noun: "partition", all };
    let position_of = |name: &str| routes.all.binary_search_by(|route| route.name.as_str().cmp(name)).ok();
    routes.apply(nodes, chosen, |part| part.label_values("partition").filter_map(position_of).collect())?;

    let open = routes
        .all
        .iter()
        .filter(|route| route.refusal.is_none() && chosen.is_none_or(|name| name == route.name));
    let open: Vec<_> = open.map(|route| route.name.as_str()).collect();
    let Some(caller) = site.caller() else {
        let restricted: Vec<_> = open
            .into_iter()
            .filter(|&name| site.partitions.get(name).is_some_and(partition::is_restricted))
            .collect();
        let note = format!(
            "Only some users may use {}. Saved output does not say who you are, so those GPUs are counted as if you could use them.",
            some_of(&restricted)
        );
        return Ok(Vec::from_iter((!restricted.is_empty()).then_some(note)));
    };
    let mut quotas = HashMap::new();
    for part in nodes.iter_mut().map(|node| &mut node.parts[0]) {
        let owner = part
            .label_values(node::OWNER)
            .next()
            .filter(|owner| owner.ends_with(')') && !owner.ends_with(&format!("({})", caller.id)));
        let bar = owner.map(|owner| {
            Bar::new(BarKind::Unreachable, Some(&format!("only {owner} may use the node at present")))
        });
        part.bars.extend(bar);
        part.quotas = quotas_on(part, &open, site, &mut quotas);
    }
    Ok(open_own_reservations(nodes, caller, site))
}

/// Returns each way in which the caller could submit a job to a partition. Without a database there is one, with no
/// account or QOS.
fn ways_into<'a>(partition: &'a str, caller: &Caller, site: &'a Site) -> Vec<Owner<'a>> {
    let (user, qos_access) = (caller.id, &site.accounts.qos_access);
    if qos_access.is_empty() {
        return vec![Owner { user, account: "", qos: "", partition }];
    }
    let qos_access =
        qos_access.iter().filter(|access| access.partition.is_empty() || access.partition == partition);
    qos_access
        .flat_map(|access| {
            access.qos.iter().map(move |qos| Owner { user, account: &access.account, qos, partition })
        })
        .collect()
}

/// Says why a partition starts no job of the caller's, or returns `None` if it does or we cannot tell.
fn refusal(name: &str, site: &Site) -> Option<String> {
    let record = site.partitions.get(name)?;
    partition::why_closed(record).or_else(|| {
        let caller = site.caller()?;
        let needs_association = site.setting_has("AccountingStorageEnforce", "associations") == Some(true);
        let ways = ways_into(name, caller, site);
        if needs_association && (ways.is_empty() || site.accounts.lacks_user(caller.id)) {
            return Some("needs an account, and you have none for it".to_owned());
        }
        let has_reservation = || {
            site.reservations()
                .any(|reservation| reservation.is_active && reservation.admits_caller(caller, site))
        };
        if record.get("ReqResv") == Some("YES") && !has_reservation() {
            return Some("needs a reservation".to_owned());
        }
        let refusals: Option<Vec<_>> =
            ways.into_iter().map(|owner| partition::refusal(record, owner, site)).collect();
        refusals?.into_iter().next()
    })
}

/// Returns the caller's quota for each type of GPU on a part, which is that of the best of the `open` partitions that
/// lead there. `known` keeps the quotas that have been worked out, by partition and type.
fn quotas_on<'a>(
    part: &Part,
    open: &[&'a str],
    site: &Site,
    known: &mut HashMap<(&'a str, Resource), Option<Quota>>,
) -> Vec<Quota> {
    let mut best_for = |resource: &Resource| {
        let partitions = open.iter().filter(|&&name| part.label_values("partition").any(|own| own == name));
        let quotas = partitions.map(|&name| {
            known.entry((name, resource.clone())).or_insert_with(|| quota_in(name, resource, site)).clone()
        });
        most_generous(quotas)
    };
    part.gpus.iter().filter_map(|gpus| best_for(&gpus.resource)).collect()
}

/// Returns how many more GPUs of a type the caller's limits allow in a partition, under the account and QOS that allow
/// the most. Returns `None` if there is no limit.
fn quota_in(name: &str, resource: &Resource, site: &Site) -> Option<Quota> {
    site.setting_has("AccountingStorageEnforce", "limits").filter(|&is_enforced| is_enforced)?;
    let (record, tres) = (site.partitions.get(name)?, tres_of(resource)?.0);
    let quota_of = |owner: Owner| {
        let limits = Limits::on(owner, site).applied.into_iter().filter(|limit| !limit.is_doubtful);
        let binding = limits.filter(|limit| match limit.measure {
            Measure::Together => limit.limit.tres == tres || limit.limit.tres == "gres/gpu",
            Measure::Jobs => limit.left() == 0,
            _ => false,
        });
        let tightest = binding.min_by_key(|limit| limit.left())?;
        Some(Quota {
            resource: resource.clone(),
            left: tightest.left(),
            cause: tightest.describe_use(owner, site),
        })
    };
    let ways = ways_into(name, site.caller()?, site).into_iter();
    most_generous(ways.filter(|&owner| partition::refusal(record, owner, site).is_none()).map(quota_of))
}

/// Returns the quota that leaves the most. `None` stands for no limit, and is also returned if there are no quotas.
fn most_generous(quotas: impl Iterator<Item = Option<Quota>>) -> Option<Quota> {
    quotas.collect::<Option<Vec<_>>>()?.into_iter().max_by_key(|quota| quota.left)
}

/// Removes the bars of the active reservations that the caller may use, and returns a note if there were any.
fn open_own_reservations(nodes: &mut [Node], caller: &Caller, site: &Site) -> Vec<String> {
    let own = site
        .reservations()
        .filter(|own| own.is_active && !own.has_any(&["MAINT"]) && own.admits_caller(caller, site));
    let own: BTreeSet<_> = own.map(|reservation| &reservation.name).collect();
    let mut used = BTreeSet::new();
    for part in nodes.iter_mut().map(|node| &mut node.parts[0]).filter(|part| !part.gpus.is_empty()) {
        part.bars.retain(|bar| {
            let name = bar.taint.as_ref().and_then(|taint| own.get(&taint.value));
            used.extend(name);
            name.is_none()
        });
    }
    used.into_iter()
        .map(|name: &String| format!("Some of the usable GPUs need --reservation={name}."))
        .collect()
}
