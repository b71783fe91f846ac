//! Checks that the node's line in slurm.conf promises no more than the machine has, and that jobs can reach the node.

use engine::discover::tree::Tree;
use model::inventory::Inventory;

use super::Site;
use crate::check::finding::{Finding, Kind, error, manual, replace};
use crate::setup::slurm::conf::Line;
use crate::setup::slurm::existing::host_list;
use crate::setup::slurm::stock;

const TOO_LARGE: Kind = error("slurm-node-too-large", "Slurm marks the node invalid, and it drains");
const CLOSED: Kind = error("slurm-node-closed", "no job can have this node's GPUs");

/// The keys of a node's line whose product is its number of hardware threads.
const TOPOLOGY_KEYS: [&str; 5] = ["Boards", "SocketsPerBoard", "Sockets", "CoresPerSocket", "ThreadsPerCore"];

/// Checks the size and the state of the node called `name`, and its partitions, if slurm.conf lists it and it has GPUs.
pub fn findings(site: &Site, name: &str, inventory: &Inventory) -> Vec<Finding> {
    let Some(line) = site.existing.node_line.as_ref().filter(|_| !inventory.offered().is_empty()) else {
        return Vec::new();
    };
    let findings = [check_size(site, line), check_state(site, name), check_partitions(site, name)];
    findings.into_iter().flatten().collect()
}

/// Reports more CPUs or memory on the node's `line` than this machine has, unless Slurm is told to overlook that.
fn check_size(site: &Site, line: &Line) -> Option<Finding> {
    let has_parameter =
        |key, word| site.existing.setting(key).is_some_and(|list| list.to_ascii_lowercase().contains(word));
    if has_parameter("SlurmdParameters", "config_overrides") {
        return None;
    }
    let number = |key: &str| line.get(key)?.parse::<u64>().ok();
    let counts = TOPOLOGY_KEYS.iter().filter(|&&key| key != "Sockets" || number("SocketsPerBoard").is_none());
    let threads = counts.filter_map(|key| number(key)).fold(1, u64::saturating_mul);
    // Slurm resets a number of CPUs that does not go with a complete topology.
    let has_sockets = number("Sockets").or(number("SocketsPerBoard")).is_some();
    let cpus =
        if has_sockets { threads } else { threads.max(number("CPUs").or(number("Procs")).unwrap_or(1)) };
    let online = stock::cpus_in(&Tree::live(), "cpu/online").map(|list| list.count());
    let memory =
        number("RealMemory").filter(|_| !has_parameter("SlurmctldParameters", "node_reg_mem_percent"));
    let problem = match (online, memory.zip(installed_mib())) {
        (Some(online), _) if online < cpus => {
            format!("the node is given {cpus} CPUs, and the machine has {online}")
        }
        (_, Some((given, installed))) if installed < given => {
            format!("RealMemory is {given}, and the machine has {installed} MiB")
        }
        _ => return None,
    };
    Some(TOO_LARGE.at(
        &line.place,
        problem,
        manual("Run `slurmd -C`, and put the CPUs and memory that it prints on the node's line."),
    ))
}

/// Returns this machine's memory in MiB, as slurmd reports it.
fn installed_mib() -> Option<u64> {
    let text = std::fs::read_to_string("/proc/meminfo").ok()?;
    let kib: u64 = text.strip_prefix("MemTotal:")?.split_whitespace().next()?.parse().ok()?;
    Some(kib / 1024)
}

/// Reports a `State=` on the node's line, or a `DownNodes=` line, that takes the node out of service.
fn check_state(site: &Site, name: &str) -> Option<Finding> {
    // With this setting, a node that is down returns to service when its slurmd registers.
    let is_down_lifted = site.existing.setting("ReturnToService") == Some("2");
    let is_closed = |state: &str| match state.to_ascii_uppercase().as_str() {
        "DOWN" => !is_down_lifted,
        state => ["DRAIN", "FAIL", "FUTURE"].contains(&state),
    };
    let own_line = site.existing.line_with_node_setting("State");
    if let Some(line) = own_line.filter(|line| line.get("State").is_some_and(is_closed)) {
        let problem = format!("the node has State={}", line.get("State")?);
        return Some(CLOSED.in_file(problem, replace(&line.place, line.without("State"))));
    }
    let mut lines =
        site.existing.records("DownNodes").filter(|line| is_closed(line.get("State").unwrap_or("DOWN")));
    let line = lines.find(|line| host_list(line, "DownNodes").is_ok_and(|nodes| nodes.contains(name)))?;
    Some(CLOSED.at(
        &line.place,
        "DownNodes has this node",
        manual("When the node should run jobs, take it off that line."),
    ))
}

/// Reports it if no partition that is up has the node. A partition with a set of nodes is assumed to have it.
fn check_partitions(site: &Site, name: &str) -> Option<Finding> {
    let sets: Vec<_> = site.existing.records("NodeSet").map(|line| line.name()).collect();
    let mut defaults = Vec::new();
    for written in site.existing.records("PartitionName") {
        let line = Line { place: written.place.clone(), pairs: [&defaults[..], &written.pairs].concat() };
        if written.sets_defaults() {
            defaults = line.pairs;
            continue;
        }
        let nodes = host_list(&line, "Nodes").unwrap_or_default();
        let has_node = line.get("Nodes").is_some_and(|list| list.eq_ignore_ascii_case("ALL"))
            || sets.iter().chain([&name]).any(|name| nodes.contains(name));
        if has_node && line.get("State").is_none_or(|state| state.eq_ignore_ascii_case("UP")) {
            return None;
        }
    }
    let fix = manual(format!("Add {name} to the Nodes= of a Slurm partition that has State=UP."));
    Some(CLOSED.at(site.existing.path.display(), format!("{name} is in no Slurm partition that is up"), fix))
}
