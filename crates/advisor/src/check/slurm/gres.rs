//! Compares the node's `Gres=` in slurm.conf, and its lines in gres.conf, with its hardware.

use std::path::Path;

use gpufence::slurm::gres::{self, Agreement, Gres};
use gpufence::slurm::hostlist;
use gpufence::slurm::registration::Registration;
use model::config;
use model::inventory::Inventory;

use super::Site;
use crate::check::finding::{Finding, Kind, Step, advice, append, delete, error, manual, replace, unchecked};
use crate::check::running_jobs;
use crate::setup::slurm::conf::Line;
use crate::setup::slurm::existing::{self, GresLine};
use crate::setup::slurm::{lines, names};

const DIFFERS: Kind = error("slurm-gres-differs", "the node drains");
const UNTYPED: Kind = error("slurm-gres-untyped", "jobs that ask for a type fail");
const ABSENT: Kind = error("slurm-gres-absent", "no job can have this node's GPUs");
const UNKNOWN: Kind = unchecked("slurm-gres-unchecked");
const NO_FILE: Kind = error("slurm-gres-conf-file", "slurmd does not start");
const MIXED: Kind = error("slurm-gres-conf-mixed", "slurmd does not start");
const STALE: Kind =
    advice("slurm-gres-conf-stale", "gpufence ignores the line, but stock Slurm and audit mode obey it");

/// Compares the `Gres=` and the gres.conf lines of the node called `name` with this host's GPUs, counting unhealthy
/// ones as healthy. `Gres=` gives at most one finding, and is reported as unchecked if a fault hides some units.
pub fn findings(site: &Site, name: &str) -> Vec<Finding> {
    // Count unhealthy GPUs too. They are reported separately, and must not lower the `Gres=` that we
    // recommend.
    let mut inventory = site.host.inventory.clone();
    inventory.gpus.iter_mut().for_each(|gpu| gpu.treat_as_healthy());
    let name = site.existing.node_name.as_deref().unwrap_or(name);
    let node_finding = match &site.existing.node_line {
        _ if !inventory.all_faults().is_empty() => Some(UNKNOWN.at(
            "hardware",
            "not all units can be listed, so Gres= was not compared",
            manual("Fix gpu-unhealthy first."),
        )),
        Some(with_defaults) => {
            // A fix must edit the line as it is written, without the pairs of `NodeName=DEFAULT`.
            let line = site
                .existing
                .slurm_conf
                .iter()
                .find(|line| line.place == with_defaults.place)
                .unwrap_or(with_defaults);
            check_static_node(site, name, line, &inventory)
                .or_else(|| check_shared_gres(site, line, &inventory))
        }
        None => check_dynamic_node(site, name, &inventory),
    };
    node_finding.into_iter().chain(check_gres_conf(site, name, &inventory)).collect()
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
            "If the line's other nodes are not like this one, give this one its own line instead.",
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
    let path = Path::new(config::DEFAULT_PATH);
    if toml_lines.is_empty() {
        None
    } else if path.exists() {
        Some(manual(format!(
            "Merge into {} the settings that `gpufence config slurm` prints for it.",
            path.display()
        )))
    } else {
        Some(append(path, toml_lines))
    }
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
            "Add {line} with its CPUs and memory; or name the node with --node; or for a dynamic node, start slurmd first."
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

/// Checks each of the node's `gpu`, `shard` and `mps` lines in gres.conf, with at most one finding for each. The fix
/// takes the node off a wrong line, since gpufence needs none, and deletes the line if it names no other node.
fn check_gres_conf(site: &Site, name: &str, inventory: &Inventory) -> Vec<Finding> {
    let mut findings = Vec::new();
    for listed in site.existing.gres_lines.iter().filter(|listed| listed.is_for_gpus()) {
        let Some((kind, problem)) = gres_line_mistake(site, listed, inventory) else { continue };
        let mut finding = kind.in_file(problem, remove_node_step(&listed.line, name));
        if listed.line.get("NodeName").is_none() {
            finding.fix.push(manual(
                "If nodes with stock Slurm share this file, keep the line for them with NodeName=.",
            ));
        }
        if site.is_audit {
            finding
                .fix
                .push(manual("In audit mode, add what `gpufence config slurm --stock` prints in its place."));
        }
        findings.push(finding);
    }
    findings
}

/// Returns the kind and message of the first mistake in one line of gres.conf. Any line may name a file that this host
/// lacks. A `gpu` line may also differ from the node's first one in having `Type=` or `File=`, give a unit the wrong
/// type, or list only files that belong to no unit.
fn gres_line_mistake(site: &Site, listed: &GresLine, inventory: &Inventory) -> Option<(Kind, String)> {
    let (line, files) = (&listed.line, listed.files.names());
    if let Some(file) = files.iter().find(|file| !Path::new(file).exists()) {
        return Some((NO_FILE, format!("{file} does not exist")));
    }
    if listed.name != "gpu" {
        return None;
    }
    let first = site.existing.gpu_lines().next()?;
    let listed_type = line.get("Type");
    if listed_type.is_some() != first.line.get("Type").is_some()
        || files.is_empty() != first.files.names().is_empty()
    {
        let problem =
            format!("it and {} must both have Type= or both lack it, and likewise File=", first.line.place);
        return Some((MIXED, problem));
    }
    let units: Vec<_> = inventory.units().filter(|held| listed.covers(held.unit)).collect();
    let mistyped_unit = units
        .iter()
        .find(|held| listed_type.is_some_and(|name| !name.eq_ignore_ascii_case(&held.unit.type_name)));
    let problem = match mistyped_unit {
        Some(held) => format!("{} is {}, not {}", held.unit.name, held.unit.type_name, listed_type?),
        None if units.is_empty() && !files.is_empty() => "none of its files belongs to a GPU unit".to_owned(),
        None => return None,
    };
    Some((STALE.error_if(site.is_audit), problem))
}

/// Makes the step that takes the node `name` off a line of gres.conf. The line stays for the other nodes that it names.
/// It is deleted if it names none, even if it has no `NodeName=` and so applies to every node.
fn remove_node_step(line: &Line, name: &str) -> Step {
    let others = other_nodes(line, name);
    if others.is_empty() {
        delete(&line.place)
    } else {
        replace(&line.place, [line.with("NodeName", &hostlist::fold(&others))])
    }
}

/// Lists the nodes in the line's `NodeName=`, except for `name`. A missing or malformed `NodeName=` gives an empty
/// list.
fn other_nodes(line: &Line, name: &str) -> Vec<String> {
    let mut nodes = existing::host_list(line, "NodeName").unwrap_or_default().names();
    nodes.retain(|node| node != name);
    nodes
}
