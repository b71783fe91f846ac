//! Says whom a partition admits, and what its state and limits mean for a job.

use super::limits::Owner;
use super::reasons;
use super::record::Record;
use super::rules::{Findings, Subject};
use super::site::Site;
use super::time::{UNLIMITED, describe_minutes, parse_minutes};
use crate::cluster::policy::{Hindrance, Outlook};
use crate::cluster::resource::{CPU, MIB, Resource};
use crate::text::words::{counted, quoted};

/// The keys with which a partition admits only some users, and the value with which each admits all.
const ACCESS_KEYS: [(&str, &str); 6] = [
    ("AllowGroups", "ALL"),
    ("AllowAccounts", "ALL"),
    ("AllowQos", "ALL"),
    ("DenyAccounts", ""),
    ("DenyQos", ""),
    ("RootOnly", "NO"),
];

/// Says why the partition starts no new job at all, worded to follow its name. Returns `None` if it is up.
pub fn why_closed(partition: &Record) -> Option<String> {
    match partition.get("State")? {
        "UP" => None,
        "DRAIN" => Some("takes no new jobs".to_owned()),
        state => Some(format!("is {}", state.to_lowercase())),
    }
}

/// Whether the partition admits only some users.
pub fn is_restricted(partition: &Record) -> bool {
    ACCESS_KEYS.iter().any(|&(key, open)| partition.get(key).is_some_and(|value| value != open))
}

/// Says why the partition would refuse a new job of `owner`, worded to follow its name. Returns `None` if it would not,
/// or if we cannot tell. Slurm applies the lists of accounts and QOS only where it enforces associations.
pub fn refusal(partition: &Record, owner: Owner, site: &Site) -> Option<String> {
    let list = |key| partition.get(key).filter(|&list| list != "ALL");
    let caller = site.caller().filter(|caller| caller.id == owner.user && caller.id != 0);
    if owner.user != 0 && partition.get("RootOnly") == Some("YES") {
        return Some("is only for root".to_owned());
    }
    if let Some(groups) = list("AllowGroups") {
        if caller.and_then(|caller| caller.is_in_any(groups.split(','))) == Some(false) {
            return Some(format!("is only for the groups {groups:.80}"));
        }
    }
    if site.setting_has("AccountingStorageEnforce", "associations") != Some(true) {
        return None;
    }
    let accounts = site.accounts.names_above(owner.user, owner.account, owner.partition);
    let qos = Vec::from_iter(Some(owner.qos).filter(|name| !name.is_empty()));
    [("AllowAccounts", "DenyAccounts", "account", accounts), ("AllowQos", "DenyQos", "QOS", qos)]
        .into_iter()
        .find_map(|(allow, deny, noun, own)| {
            let has_own = |list: &str| list.split(',').any(|name| own.contains(&name));
            let is_refused = list(allow).map_or(list(deny).is_some_and(has_own), |allowed| !has_own(allowed));
            own.first().filter(|_| is_refused).map(|name| format!("does not admit the {noun} {name}"))
        })
}

/// Adds to `findings` what the state, the access and the limits of its partition mean for a job.
pub fn check(job: &Subject, site: &Site, findings: &mut Findings) {
    let name = job.owner.partition;
    let Some(partition) = site.partitions.get(name) else { return };
    if partition.get("MaxCPUsPerSocket").is_some_and(|max| max != "UNLIMITED") {
        findings.may_delay("its partition's limit on CPUs per socket (MaxCPUsPerSocket)".to_owned());
    }
    // A partition that drains still starts the jobs that it has.
    if let Some(state) =
        why_closed(partition).filter(|_| job.is_new_here || partition.get("State") != Some("DRAIN"))
    {
        let open = format!("scontrol update {} state=up", quoted(&format!("partitionname={name}")));
        let hindrance = Hindrance::new(Outlook::NeedsPerson, format!("the partition {name} {state}"));
        findings
            .hindrances
            .push(hindrance.with_fix("As an administrator, when the partition is ready", open));
    }
    if job.is_new_here || job.has_other_partitions || reasons::is_about_access(job.reason) {
        let needs_reservation =
            partition.get("ReqResv") == Some("YES") && job.record.get("Reservation").is_none();
        let refusal = refusal(partition, job.owner, site)
            .or(needs_reservation.then(|| "needs a reservation".to_owned()));
        findings.hindrances.extend(
            refusal.map(|refusal| Hindrance::new(Outlook::Never, format!("the partition {name} {refusal}"))),
        );
    }
    check_share_of_node(job, partition, findings);
    // Slurm checks the other limits before it gives either reason, so this job is exempt from them.
    if job.is_new_here || job.has_other_partitions || !["Priority", "Resources"].contains(&job.reason) {
        check_size(job, partition, site, findings);
    }
}

/// Compares the job's time limit and nodes with the partition's limits. A flag of its QOS can lift each of them.
fn check_size(job: &Subject, partition: &Record, site: &Site, findings: &mut Findings) {
    let (name, minutes, nodes) = (job.owner.partition, job.demand.minutes, job.demand.nodes);
    let mut add_excess = |flag: &str, cause: String| {
        let is_confirmed = job.owner.qos.is_empty() || job.reason.starts_with("Partition");
        match site.accounts.has_flag(job.owner.qos, flag) {
            Some(true) => {}
            None if !is_confirmed => findings
                .hindrances
                .push(Hindrance::new(Outlook::Unclear, format!("{cause}, unless its QOS lifts that limit"))),
            _ => findings.hindrances.push(Hindrance::new(Outlook::Never, cause)),
        }
    };
    let max_minutes =
        partition.get("MaxTime").and_then(parse_minutes).filter(|&max| max != UNLIMITED && max < minutes);
    if let Some(max) = max_minutes {
        let (asked, max) = (describe_minutes(minutes), describe_minutes(max));
        add_excess(
            "partitiontimelimit",
            format!("its time limit is {asked}, and the partition {name} allows {max}"),
        );
    }
    let number = |key| partition.number(key).ok().flatten();
    let max_nodes = number("MaxNodes").filter(|&max| max < nodes);
    if let Some(max) = max_nodes {
        add_excess(
            "partitionmaxnodes",
            format!("it asks for {}, and the partition {name} allows {max}", counted(nodes, "node")),
        );
    }
    // Slurm gives a job more nodes by itself, unless the job has set a maximum.
    if let Some(min) = number("MinNodes").filter(|&min| min > nodes) {
        if job.reason == "PartitionNodeLimit" {
            add_excess(
                "partitionminnodes",
                format!("it asks for {}, and the partition {name} needs {min}", counted(nodes, "node")),
            );
        } else {
            findings.may_delay(format!("the minimum of {min} nodes in the partition {name}"));
        }
    }
    findings.caps.lower_minutes(max_minutes);
    findings.caps.lower_nodes(max_nodes);
}

/// Compares what the job needs on each node with what the partition's jobs may have there.
fn check_share_of_node(job: &Subject, partition: &Record, findings: &mut Findings) {
    for (key, resource, unit) in
        [("MaxCPUsPerNode", Resource::Cpu, CPU), ("MaxMemPerNode", Resource::Memory, MIB)]
    {
        let Some(max) = partition.number(key).ok().flatten().filter(|&max| max > 0) else { continue };
        let (need, max) = (job.least_on_node.get(&resource).copied().unwrap_or(0), max.saturating_mul(unit));
        if need > max {
            let (need_text, max_text) = (resource.describe(need), resource.describe(max));
            let cause = format!(
                "it asks for {need_text} on a node, and the partition {} allows {max_text}",
                job.owner.partition
            );
            findings.hindrances.push(Hindrance::new(Outlook::Never, cause));
            findings.caps.lower_on_node(resource, max);
        } else if resource == Resource::Cpu {
            findings.may_delay("its partition's limit on CPUs per node (MaxCPUsPerNode)".to_owned());
        }
    }
}
