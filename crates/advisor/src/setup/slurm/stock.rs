//! Writes a gres.conf with which stock Slurm offers the same units as gpufence, so that a site can stop using
//! gpufence.

use std::collections::{BTreeMap, BTreeSet};

use engine::discover::tree::Tree;
use gpufence::slurm::affinity::Socket;
use gpufence::slurm::gres::{self, Agreement, Gres};
use gpufence::slurm::hostlist::HostList;
use gpufence::slurm::records::{self, Files, Record};
use model::inventory::{Inventory, UnitKind, UnitRef, Vendor};

use super::existing::ExistingConfig;

/// Returns the text of a gres.conf with one line for each unit that the node called `node` offers. Lines for its typed
/// `shard` and `mps` shares follow, but none do if any of those has no GPU to share.
///
/// `tree` is this machine's filesystem, or `None` if the node is another machine. `Cores=` is left out unless the CPU
/// topology in `tree` gives a socket for every unit.
pub fn gres_conf(
    inventory: &Inventory,
    node: &str,
    existing: &ExistingConfig,
    tree: Option<&Tree>,
) -> String {
    let configured = existing.gres();
    let mut units = inventory.offered();
    // Slurm numbers the GPUs by the position of their type in `Gres=`, and `Links=` refers to those numbers.
    let order = match gres::compare(&configured, inventory) {
        Agreement::Exact | Agreement::Untyped => configured.clone(),
        _ => Gres::parse_list(&gres::value(inventory)),
    };
    units.sort_by_key(|found| {
        order.iter().position(|gres| gres.is_gpu() && gres.type_name.as_ref() == Some(&found.unit.type_name))
    });
    let sockets = tree.and_then(|tree| sockets_by_numa_node(tree, &units, existing));
    let gpus = records::records(&units, sockets.as_ref(), Files::ForComputing, &configured);
    let shares = records::typed_shares(&configured, &gpus).unwrap_or_default();

    let mut text = format!(
        "# For stock Slurm, with Gres={} on the node's line. It replaces the node's lines for GPUs.\n\
         # Only the files named here are then closed to other jobs.\n",
        gres::value(inventory)
    );
    if units.iter().any(|found| found.unit.kind == UnitKind::Mig) {
        text += "# With these lines a job gets a MIG instance's index, and not its UUID. For the UUID, use AutoDetect=nvml.\n";
    }
    // slurmd refuses to start if the lines for GPUs differ in their flags, so each line has those of all vendors.
    let flags = Vec::from_iter(BTreeSet::from_iter(gpus.iter().map(|gpu| flag_of(gpu.vendor)))).join(",");
    let lines = gpus
        .iter()
        .chain(&shares)
        .map(|record| format!("NodeName={node} AutoDetect=off {}\n", format_record(record, &flags)));
    text + &lines.collect::<String>()
}

/// Returns the flag with which Slurm sets a vendor's variable, such as `CUDA_VISIBLE_DEVICES`.
fn flag_of(vendor: Vendor) -> &'static str {
    match vendor {
        Vendor::Nvidia => "nvidia_gpu_env",
        Vendor::Amd => "amd_gpu_env",
        Vendor::Intel => "intel_gpu_env",
    }
}

/// Formats one GPU, or the shares of one GPU, as the `Key=value` pairs of a line in gres.conf. A GPU gets its cores,
/// links and `flags`, whereas shares get only a count.
fn format_record(record: &Record, flags: &str) -> String {
    let key = if record.files.len() > 1 { "MultipleFiles" } else { "File" };
    let start = format!("Name={} Type={} {key}={}", record.name, record.type_name, record.files.join(","));
    if record.name != "gpu" {
        return format!("{start} Count={}", record.count);
    }
    let cores = record.socket.as_ref().map(|socket| format!(" Cores={}", socket.cores));
    let links = record.links.as_ref().map(|links| format!(" Links={links}"));
    format!("{start}{}{} Flags={flags}", cores.unwrap_or_default(), links.unwrap_or_default())
}

/// Maps the NUMA node of each unit to the range of cores in that node's CPU socket, for `Cores=`. Returns `None` if the
/// topology cannot be read, any unit's NUMA node is unknown or spans sockets, or Slurm may count sockets differently
/// from the kernel. Slurm drains a node whose `Cores=` is not a whole socket.
fn sockets_by_numa_node(
    tree: &Tree,
    units: &[UnitRef],
    existing: &ExistingConfig,
) -> Option<BTreeMap<u32, Socket>> {
    let cores = cores_in(tree, "cpu/online")?;
    let packages: BTreeSet<_> = cores.iter().map(|&(package, _)| package).collect();
    let cores_per_socket = cores.len().checked_div(packages.len())?;
    let slurm_counts_same_sockets = match &existing.node_line {
        Some(line) => line.get("CoresPerSocket") == Some(&cores_per_socket.to_string()),
        None => !existing.setting("SlurmdParameters").is_some_and(|words| words.contains("as_socket")),
    };
    let socket_of = |node| {
        let numa_cores = cores_in(tree, &format!("node/node{node}/cpulist"))?;
        let package = Some(numa_cores.first()?.0)
            .filter(|&first| numa_cores.iter().all(|&(package, _)| package == first))?;
        let start = cores_per_socket * packages.range(..package).count();
        Some((
            node,
            Socket { cores: format!("{start}-{}", start + cores_per_socket - 1), cpus: String::new() },
        ))
    };
    units
        .iter()
        .map(|found| socket_of(found.gpu.numa_node?))
        .collect::<Option<_>>()
        .filter(|_| slurm_counts_same_sockets)
}

/// Reads a list of CPUs from a file below /sys/devices/system, such as `cpu/online`, and returns their folders' names.
pub fn cpus_in(tree: &Tree, list: &str) -> Option<HostList> {
    format!("cpu[{}]", tree.value::<String>(&format!("sys/devices/system/{list}"))?).parse().ok()
}

/// Returns the cores of the CPUs that [`cpus_in`] reads, as pairs of a package id and a core id.
pub fn cores_in(tree: &Tree, list: &str) -> Option<BTreeSet<(u32, u32)>> {
    let id = |cpu: &str, name| tree.value(&format!("sys/devices/system/cpu/{cpu}/topology/{name}"));
    let cpus = cpus_in(tree, list)?.names();
    cpus.iter().map(|cpu| Some((id(cpu, "physical_package_id")?, id(cpu, "core_id")?))).collect()
}
