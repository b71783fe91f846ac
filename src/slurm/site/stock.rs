//! A gres.conf with which stock Slurm offers what gpufence does: the way out.

use std::collections::{BTreeMap, BTreeSet};

use super::existing::Existing;
use crate::inventory::{Inventory, UnitKind, UnitRef, Vendor};
use crate::os::tree::Tree;
use crate::slurm::affinity::Socket;
use crate::slurm::gres::{self, Agreement, Gres};
use crate::slurm::records::{self, Files, Record};
use crate::text::hostlist::HostList;

/// `tree` is for the processors, if the node is this machine.
pub fn gres_conf(inventory: &Inventory, node: &str, existing: &Existing, tree: Option<&Tree>) -> String {
    let configured = existing.gres();
    let mut units = inventory.offered();
    // Slurm numbers the GPUs by their type's place in `Gres=`, and links go by those numbers.
    let order = match gres::compare(&configured, inventory) {
        Agreement::Exact | Agreement::Untyped => configured.clone(),
        _ => Gres::parse_list(&gres::value(inventory)),
    };
    units.sort_by_key(|held| {
        order.iter().position(|gres| gres.is_gpu() && gres.type_name.as_ref() == Some(&held.unit.type_name))
    });
    let sockets = tree.and_then(|tree| sockets(tree, &units, existing));
    let gpus = records::records(&units, sockets.as_ref(), Files::ForComputing, &configured);
    let shares = records::typed_shares(&configured, &gpus).unwrap_or_default();

    let mut text = format!(
        "# For stock Slurm, with Gres={} on the node's line. It replaces the node's lines for GPUs.\n\
         # Only the files named here are then closed to other jobs.\n",
        gres::value(inventory)
    );
    if units.iter().any(|held| held.unit.kind == UnitKind::Mig) {
        text += "# gres.conf cannot give a MIG instance's UUID, so jobs get an index. AutoDetect=nvml can.\n";
    }
    let lines =
        gpus.iter().chain(&shares).map(|record| format!("NodeName={node} AutoDetect=off {}\n", line(record)));
    text + &lines.collect::<String>()
}

fn line(record: &Record) -> String {
    let key = if record.files.len() > 1 { "MultipleFiles" } else { "File" };
    let start = format!("Name={} Type={} {key}={}", record.name, record.type_name, record.files.join(","));
    if record.name != "gpu" {
        return format!("{start} Count={}", record.count);
    }
    let flags = match record.vendor {
        Vendor::Nvidia => "nvidia_gpu_env",
        Vendor::Amd => "amd_gpu_env",
        Vendor::Intel => "intel_gpu_env",
    };
    let cores = record.socket.as_ref().map(|socket| format!(" Cores={}", socket.cores));
    let links = record.links.as_ref().map(|links| format!(" Links={links}"));
    format!("{start}{}{} Flags={flags}", cores.unwrap_or_default(), links.unwrap_or_default())
}

/// The cores of each NUMA node's socket. `None` if Slurm may count sockets otherwise than the kernel,
/// since cores that are not a whole socket drain the node.
fn sockets(tree: &Tree, units: &[UnitRef], existing: &Existing) -> Option<BTreeMap<u32, Socket>> {
    let places = |list: &str| -> Option<BTreeSet<(u32, u32)>> {
        let cpus: HostList =
            format!("cpu[{}]", tree.value::<String>(&format!("sys/devices/system/{list}"))?).parse().ok()?;
        let id = |cpu: &str, name| tree.value(&format!("sys/devices/system/cpu/{cpu}/topology/{name}"));
        cpus.names().iter().map(|cpu| Some((id(cpu, "physical_package_id")?, id(cpu, "core_id")?))).collect()
    };
    let cores = places("cpu/online")?;
    let packages: BTreeSet<_> = cores.iter().map(|&(package, _)| package).collect();
    let size = cores.len().checked_div(packages.len())?;
    let is_counted_alike = match &existing.node {
        Some(line) => line.get("CoresPerSocket") == Some(&size.to_string()),
        None => !existing.setting("SlurmdParameters").is_some_and(|words| words.contains("as_socket")),
    };
    let socket_of = |node| {
        let near = places(&format!("node/node{node}/cpulist"))?;
        let package =
            Some(near.first()?.0).filter(|&first| near.iter().all(|&(package, _)| package == first))?;
        let start = size * packages.range(..package).count();
        Some((node, Socket { cores: format!("{start}-{}", start + size - 1), cpus: String::new() }))
    };
    units
        .iter()
        .map(|held| socket_of(held.gpu.numa_node?))
        .collect::<Option<_>>()
        .filter(|_| is_counted_alike)
}
