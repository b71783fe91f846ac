//! Compares the node's `Gres=` in slurm.conf with its hardware.

use gpufence::slurm::gres::{self, Agreement, Gres};
use gpufence::slurm::hostlist;
use gpufence::slurm::registration::Registration;
use model::config::DEFAULT_PATH;
use model::inventory::Inventory;

use super::Site;
use crate::check::finding::{Finding, Kind, Step, error, manual, replace, unchecked};
use crate::check::{config_toml, running_jobs};
use crate::setup::slurm::conf::Line;
use crate::setup::slurm::existing;
use crate::setup::slurm::{lines, names};

const DIFFERS: Kind = error("slurm-gres-differs", "the node drains");
const UNTYPED: Kind = error("slurm-gres-untyped", "jobs that ask for a type fail");
const ABSENT: Kind = error("slurm-gres-absent", "no job can have this node's GPUs");
const UNKNOWN: Kind = unchecked("slurm-gres-unchecked");

/// Compares the `Gres=` of the node called `name` with the GPUs in `inventory`. It is reported as unchecked if a fault
/// hides some units.
pub fn finding(site: &Site, name: &str, inventory: &Inventory) -> Option<Finding> {
    match &site.existing.node_line {
        _ if !inventory.all_faults().is_empty() => Some(UNKNOWN.at(
            "hardware",
            "a fault hides some of the units, so Gres= was not compared with the hardware",
            manual("Fix the finding gpu-unhealthy, and check again."),
        )),
        Some(with_defaults) => {
            // A fix must edit the line as it is written, without the pairs of `NodeName=DEFAULT`.
            let line = site
                .existing
                .slurm_conf
                .iter()
                .find(|line| line.place == with_defaults.place)
                .unwrap_or(with_defaults);
            check_spelling(site, line)
                .or_else(|| check_static_node(site, name, line, inventory))
                .or_else(|| check_shared_gres(site, line, inventory))
        }
        None => check_dynamic_node(site, name, inventory),
    }
}

/// Reports an entry for GPUs in `Gres=` that we can read, but that Slurm takes differently or not at all, such as
/// `gpu:a100:no_consume:4` or `gpu::4`.
fn check_spelling(site: &Site, line: &Line) -> Option<Finding> {
    let plain = |entry: &str| {
        // Slurm, too, ignores what is in brackets, and takes a missing count for 1.
        let bare = entry.split('(').next().unwrap_or_default();
        match Gres::parse_list(bare).pop().filter(|gres| gres.name == "gpu").map(|gres| gres.to_string()) {
            Some(plain) if plain != bare && plain != format!("{bare}:1") => plain,
            _ => entry.to_owned(),
        }
    };
    let written = site.existing.gres_text();
    let odd = written.split(',').find(|entry| plain(entry) != *entry)?;
    let corrected: Vec<_> = written.split(',').map(plain).collect();
    let fix = replace(&line.place, [line.with("Gres", &corrected.join(","))]);
    Some(DIFFERS.in_file(format!("Gres= has {odd}, which Slurm does not read as {}", plain(odd)), fix))
}

/// Compares the GPUs in the `configured` GRES with those that `inventory` offers. If they differ, or are configured
/// without types, returns the kind of finding and its message. Having no GPUs on either side is no mismatch.
fn describe_mismatch(configured: &[Gres], inventory: &Inventory) -> Option<(Kind, String)> {
    let found = gres::value(inventory);
    let (kind, has) = match gres::compare(configured, inventory) {
        Agreement::Exact => return None,
        Agreement::NoGpusConfigured if found.is_empty() => return None,
        Agreement::NoGpusConfigured => (ABSENT, "no GPU".to_owned()),
        Agreement::Untyped => (UNTYPED, "no types".to_owned()),
        Agreement::Differs(wanted) => (DIFFERS, wanted),
    };
    Some((
        kind,
        format!(
            "Gres= has {has}, and the hardware has {}",
            if found.is_empty() { "no GPU on offer" } else { &found }
        ),
    ))
}

/// Reports a `Gres=` whose GPUs do not match the hardware, for a node that slurm.conf lists on `line`. The fix changes
/// gpufence's configuration if renaming types or withholding GPUs makes them match. Otherwise it rewrites the line,
/// after a drain if the line has GPUs, and may move a node that withholds a GPU to a line of its own.
fn check_static_node(site: &Site, name: &str, line: &Line, inventory: &Inventory) -> Option<Finding> {
    let (kind, problem) = describe_mismatch(&site.existing.gres(), inventory)?;
    if let Some(rename) = (kind.id == DIFFERS.id).then(|| keep_site_types_step(site)).flatten() {
        return Some(kind.at(&line.place, problem, rename));
    }
    let required = lines::required_gres(inventory, &site.existing);
    let corrected = line.with("Gres", if required.is_empty() { "gpu:0" } else { &required });
    let others = other_nodes(line, name);
    // A node that withholds a GPU probably differs from the line's other nodes. So it gets a line of its own,
    // and they keep their `Gres=`. A line that lists a value for each node cannot be split so simply.
    let has_per_node_lists = ["NodeAddr", "NodeHostname", "Port"].iter().any(|key| line.get(key).is_some());
    let gets_own_line =
        !others.is_empty() && !has_per_node_lists && inventory.gpus.iter().any(|gpu| gpu.withheld);
    let (nodes, new_lines) = if gets_own_line {
        (name, vec![line.with("NodeName", &hostlist::fold(&others)), corrected.with("NodeName", name)])
    } else {
        (line.get("NodeName").unwrap_or(name), vec![corrected])
    };
    let mut fix = vec![replace(&line.place, new_lines)];
    if !gets_own_line && !others.is_empty() {
        fix.push(manual(
            "If the other nodes on that line have different GPUs, give this node a line of its own instead.",
        ));
    }
    // A node that has no GPUs in slurm.conf has no GPU jobs, so it need not be drained.
    if kind.id != ABSENT.id {
        fix.insert(0, running_jobs::drain_slurm_nodes_step(&site.host.machine.engine, nodes));
        fix.push(manual(format!(
            "Run `scontrol reconfigure` (before 23.11, restart the daemons), and resume {nodes}."
        )));
    }
    Some(Finding { kind, place: line.place.to_string(), problem, fix })
}

/// Reports the first `shard` or `mps` entry in `Gres=` with a type that the node does not offer. The fix corrects all
/// such entries: it gives them the node's GPU type if there is exactly one, and otherwise removes them.
fn check_shared_gres(site: &Site, line: &Line, inventory: &Inventory) -> Option<Finding> {
    let types = inventory.counts();
    let has_unknown_type = |gres: &Gres| {
        gres.is_shared() && gres.type_name.as_deref().is_some_and(|name| !types.contains_key(name))
    };
    let unknown = site.existing.gres().into_iter().find(has_unknown_type)?;
    let only_type = types.keys().next().filter(|_| types.len() == 1);
    let correct = |text: &str| match Gres::parse_list(text).pop().filter(has_unknown_type) {
        Some(gres) => only_type.map(|&name| Gres { type_name: Some(name.to_owned()), ..gres }.to_string()),
        None => Some(text.to_owned()),
    };
    let corrected_value: Vec<_> = site.existing.gres_text().split(',').filter_map(correct).collect();
    let fix = replace(&line.place, [line.with("Gres", &corrected_value.join(","))]);
    Some(DIFFERS.in_file(format!("Gres= has {unknown}, and no GPU has that type"), fix))
}

/// Discovers the node again, and makes the step that renames types or withholds GPUs in gpufence's configuration so
/// that the node matches the site's `Gres=`. Returns `None` if no such change is needed or none would help. That is
/// better than changing `Gres=`, because limits and billing weights name the site's types.
fn keep_site_types_step(site: &Site) -> Option<Step> {
    let machine = &site.host.machine;
    let unrenamed = machine.without_renames().node().discover();
    let (_, settings) = names::match_site_config(unrenamed, &machine.config.node, &site.existing);
    let toml_lines = settings.toml_lines();
    let merge =
        format!("Run `gpufence config slurm`, and merge the settings that it prints into {DEFAULT_PATH}.");
    (!toml_lines.is_empty()).then(|| config_toml::append_step(&toml_lines).unwrap_or(manual(merge)))
}

/// Checks the `Gres=` of a node that slurm.conf does not list. A dynamic node gets that value from `slurmd -Z --conf`,
/// and our plugin saves it when slurmd starts. If none is saved, or slurm.conf lacks `MaxNodeCount`, a node that offers
/// GPUs is reported as unchecked, and any other node is not reported.
fn check_dynamic_node(site: &Site, name: &str, inventory: &Inventory) -> Option<Finding> {
    let line = format!("NodeName={name} Gres={}", gres::value(inventory));
    let is_dynamic = site.existing.setting("MaxNodeCount").is_some();
    let Some(value) =
        Registration::load(&site.host.machine.engine).and_then(|saved| saved.gres).filter(|_| is_dynamic)
    else {
        let fix = manual(format!(
            "Add the line `{line}`, with the node's CPUs and memory. If Slurm knows the node by another name, give that with --node. If it is a dynamic node, start slurmd first."
        ));
        return (!inventory.offered().is_empty())
            .then(|| UNKNOWN.at(site.existing.path.display(), format!("it has no line for {name}"), fix));
    };
    let (kind, problem) = describe_mismatch(&Gres::parse_list(&value), inventory)?;
    let fix = format!(
        "Stop slurmd, run `scontrol delete nodename={name}`, and start it with Gres={} in --conf.",
        gres::value(inventory)
    );
    Some(
        kind.at(
            "slurmd --conf",
            problem,
            running_jobs::drain_slurm_nodes_step(&site.host.machine.engine, name),
        )
        .then(manual(fix)),
    )
}

/// Lists the nodes in the line's `NodeName=`, except for `name`. A missing or malformed `NodeName=` gives an empty
/// list.
pub fn other_nodes(line: &Line, name: &str) -> Vec<String> {
    let mut nodes = existing::host_list(line, "NodeName").unwrap_or_default().names();
    nodes.retain(|node| node != name);
    nodes
}
