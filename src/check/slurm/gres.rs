//! The node's `Gres=` and its lines in gres.conf, against its hardware.

use std::path::Path;

use super::Site;
use crate::check::finding::{Finding, Kind, Step, advice, append, delete, error, other, replace, unchecked};
use crate::check::jobs_first;
use crate::config;
use crate::inventory::Inventory;
use crate::node::{Caller, Node};
use crate::slurm::gres::{self, Agreement, Gres};
use crate::slurm::registration::Registration;
use crate::slurm::site::conf::Line;
use crate::slurm::site::existing::{self, GresLine};
use crate::slurm::site::{lines, names};
use crate::text::hostlist;

const DIFFERS: Kind = error("slurm-gres-differs", "the node drains");
const UNTYPED: Kind = error("slurm-gres-untyped", "jobs that ask for a type fail");
const ABSENT: Kind = error("slurm-gres-absent", "no job can have this node's GPUs");
const UNKNOWN: Kind = unchecked("slurm-gres-unchecked");
const NO_FILE: Kind = error("slurm-gres-conf-file", "slurmd does not start");
const MIXED: Kind = error("slurm-gres-conf-mixed", "slurmd does not start");
const STALE: Kind =
    advice("slurm-gres-conf-stale", "gpufence ignores the line, but stock Slurm and audit mode obey it");

pub fn findings(site: &Site, name: &str) -> Vec<Finding> {
    // An unhealthy GPU is a finding already, and must not shrink the line that we recommend.
    let mut inventory = site.subject.inventory.clone();
    inventory.gpus.iter_mut().for_each(|gpu| gpu.overlook_trouble());
    let name = site.existing.name.as_deref().unwrap_or(name);
    let of_line = match &site.existing.node {
        _ if !inventory.all_faults().is_empty() => Some(UNKNOWN.at(
            "hardware",
            "not all units can be listed, so Gres= was not compared",
            other("Cure gpu-unhealthy first."),
        )),
        Some(with_defaults) => {
            let line = site
                .existing
                .slurm_conf
                .iter()
                .find(|line| line.place == with_defaults.place)
                .unwrap_or(with_defaults);
            static_node(site, name, line, &inventory).or_else(|| shares(site, line, &inventory))
        }
        None => dynamic_node(site, name, &inventory),
    };
    of_line.into_iter().chain(gres_conf(site, name, &inventory)).collect()
}

fn disagreement(configured: &[Gres], inventory: &Inventory) -> Option<(Kind, String)> {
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

fn static_node(site: &Site, name: &str, line: &Line, inventory: &Inventory) -> Option<Finding> {
    let (kind, problem) = disagreement(&site.existing.gres(), inventory)?;
    if let Some(renames) = (kind.id == DIFFERS.id).then(|| renames(site)).flatten() {
        return Some(kind.at(&line.place, problem, renames));
    }
    let right = Some(lines::gres_value(inventory, &site.existing)).filter(|value| !value.is_empty());
    let corrected = line.with("Gres", right.as_deref().unwrap_or("gpu:0"));
    let mut others = existing::list(line, "NodeName").unwrap_or_default().names();
    others.retain(|other| other != name);
    let own_line =
        || other("If the line's other nodes are not like this one, give this one its own line instead.");
    // A node that withholds a GPU is most likely unlike the others, which then keep their Gres=.
    let has_lists = ["NodeAddr", "NodeHostname", "Port"].iter().any(|key| line.get(key).is_some());
    let is_split = !others.is_empty() && !has_lists && inventory.gpus.iter().any(|gpu| gpu.withheld);
    let (nodes, lines) = match is_split {
        true => {
            (name, vec![line.with("NodeName", &hostlist::fold(&others)), corrected.with("NodeName", name)])
        }
        false => (line.get("NodeName").unwrap_or(name), vec![corrected]),
    };
    let mut cure = vec![replace(&line.place, lines)];
    cure.extend((!is_split && !others.is_empty()).then(own_line));
    // Nodes that have no GPUs in slurm.conf have no GPU jobs.
    if kind.id != ABSENT.id {
        cure.insert(0, jobs_first::empty_slurm_nodes(nodes));
        cure.push(other(format!(
            "Run `scontrol reconfigure` (before 23.11, restart the daemons), and resume {nodes}."
        )));
    }
    Some(Finding { kind, place: line.place.to_string(), problem, cure })
}

/// Typed shards and MPS must follow the GPUs' types.
fn shares(site: &Site, line: &Line, inventory: &Inventory) -> Option<Finding> {
    let types = inventory.counts();
    let is_orphan = |gres: &Gres| {
        gres.is_shared() && gres.type_name.as_deref().is_some_and(|name| !types.contains_key(name))
    };
    let orphan = site.existing.gres().into_iter().find(is_orphan)?;
    let only_type = types.keys().next().filter(|_| types.len() == 1);
    let correct = |text: &str| match Gres::parse_list(text).pop().filter(is_orphan) {
        Some(gres) => only_type.map(|&name| Gres { type_name: Some(name.to_owned()), ..gres }.to_string()),
        None => Some(text.to_owned()),
    };
    let right: Vec<_> = site.existing.gres_text().split(',').filter_map(correct).collect();
    let cure = replace(&line.place, [line.with("Gres", &right.join(","))]);
    Some(DIFFERS.in_file(format!("Gres= has {orphan}, and no GPU has that type"), cure))
}

/// Limits and billing weights name the site's types, so it is better to keep them.
fn renames(site: &Site) -> Option<Step> {
    let config = &site.subject.node.config;
    let unrenamed = Node::new(config.without_renames(), Caller::Person).discover();
    let settings = names::keep(unrenamed, config, &site.existing).1.toml();
    let path = Path::new(config::DEFAULT_PATH);
    match settings.is_empty() {
        true => None,
        false if path.exists() => Some(other(format!(
            "Merge into {} the settings that `gpufence config slurm` prints for it.",
            path.display()
        ))),
        false => Some(append(path, settings)),
    }
}

/// A node that slurm.conf does not list gets its `Gres=` from `slurmd -Z --conf`.
fn dynamic_node(site: &Site, name: &str, inventory: &Inventory) -> Option<Finding> {
    let line = format!("NodeName={name} Gres={}", gres::value(inventory));
    let is_dynamic = site.existing.setting("MaxNodeCount").is_some();
    let Some(value) = Registration::load().and_then(|saved| saved.gres).filter(|_| is_dynamic) else {
        let cure = other(format!(
            "Add {line} with its CPUs and memory; or name the node with --node; or for a dynamic node, start slurmd first."
        ));
        return (!inventory.offered().is_empty())
            .then(|| UNKNOWN.at(site.existing.path.display(), format!("it has no line for {name}"), cure));
    };
    let (kind, problem) = disagreement(&Gres::parse_list(&value), inventory)?;
    let cure = format!(
        "Stop slurmd, run `scontrol delete nodename={name}`, and start it with Gres={} in --conf.",
        gres::value(inventory)
    );
    Some(kind.at("slurmd --conf", problem, jobs_first::empty_slurm_nodes(name)).then(other(cure)))
}

fn gres_conf(site: &Site, name: &str, inventory: &Inventory) -> Vec<Finding> {
    let first = site.existing.gpu_lines().next();
    let conflict = |listed: &GresLine| {
        let (line, files) = (&listed.line, listed.files.names());
        if let Some(file) = files.iter().find(|file| !Path::new(file).exists()) {
            return Some((NO_FILE, format!("{file} does not exist")));
        }
        let first = first.filter(|_| listed.name == "gpu")?;
        if line.get("Type").is_some() != first.line.get("Type").is_some()
            || files.is_empty() != first.files.names().is_empty()
        {
            return Some((
                MIXED,
                format!(
                    "it and {} must both have Type= or both lack it, and likewise File=",
                    first.line.place
                ),
            ));
        }
        let units: Vec<_> = inventory.units().filter(|held| listed.names(held.unit)).collect();
        let other_type = units
            .iter()
            .find(|held| line.get("Type").is_some_and(|own| !own.eq_ignore_ascii_case(&held.unit.type_name)));
        let problem = match other_type {
            Some(held) => format!("{} is {}, not {}", held.unit.name, held.unit.type_name, line.get("Type")?),
            None if units.is_empty() && !files.is_empty() => "it names the file of no unit".to_owned(),
            None => return None,
        };
        Some((STALE.error_if(site.is_audit), problem))
    };
    let of_gpus = site
        .existing
        .gres_lines
        .iter()
        .filter(|listed| listed.name == "gpu" || gres::SHARED.contains(&listed.name.as_str()));
    let finding =
        |listed: &GresLine| {
            let (kind, problem) = conflict(listed)?;
            let mut finding = kind.in_file(problem, without(&listed.line, name));
            if listed.line.get("NodeName").is_none() {
                finding.cure.push(other(
                    "If nodes with stock Slurm share this file, keep the line for them with NodeName=.",
                ));
            }
            finding.cure.extend(site.is_audit.then(|| {
                other("In audit mode, add what `gpufence config slurm --stock` prints in its place.")
            }));
            Some(finding)
        };
    of_gpus.filter_map(finding).collect()
}

/// gpufence needs no line, but the line's other nodes may.
fn without(line: &Line, name: &str) -> Step {
    let mut others = existing::list(line, "NodeName").unwrap_or_default().names();
    others.retain(|other| other != name);
    if others.is_empty() {
        delete(&line.place)
    } else {
        replace(&line.place, [line.with("NodeName", &hostlist::fold(&others))])
    }
}
