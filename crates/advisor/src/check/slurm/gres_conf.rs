//! Checks the lines of gres.conf. gpufence needs none, but slurmd reads the file first, and stops on some mistakes.
//!
//! The rules for those are the ones in Slurm's `src/interfaces/gres.c`.

use std::collections::HashSet;
use std::path::Path;

use gpufence::slurm::gres::{self, Gres};
use gpufence::slurm::hostlist;
use model::inventory::Inventory;

use super::gres::other_nodes;
use super::{Site, audit};
use crate::check::finding::{Finding, Kind, Step, advice, delete, error, manual, replace};
use crate::setup::slurm::conf::Line;
use crate::setup::slurm::existing::{GresLine, host_list};
use crate::setup::slurm::lines::list_contains;
use crate::text::words::respelling;

const NO_FILE: Kind = error("slurm-gres-conf-file", "slurmd does not start");
const MIXED: Kind = error("slurm-gres-conf-mixed", "slurmd does not start");
pub const REFUSED: Kind = error("slurm-gres-conf-refused", "slurmd does not start");
const MISREAD: Kind = error("slurm-gres-conf-misread", "the node drains, or its jobs get no GPU");
const STALE: Kind =
    advice("slurm-gres-conf-stale", "gpufence ignores the line, but stock Slurm and audit mode obey it");

/// The keys that gres.conf may have.
const KEYS: [&str; 13] = [
    "NodeName",
    "Name",
    "AutoDetect",
    "Type",
    "File",
    "Files",
    "MultipleFiles",
    "Count",
    "Cores",
    "CPUs",
    "Flags",
    "Link",
    "Links",
];
/// The keys with which a line of gres.conf may begin.
const FIRST_KEYS: [&str; 3] = ["NodeName", "Name", "AutoDetect"];
/// The values of `Flags=` that choose the variables which a job gets.
const VARIABLE_FLAGS: [&str; 4] = ["nvidia_gpu_env", "amd_gpu_env", "intel_gpu_env", "opencl_env"];
/// The other values of `Flags=` that must be the same on neighbouring lines of one resource.
const OTHER_FLAGS: [&str; 4] = ["no_gpu_env", "countonly", "one_sharing", "explicit"];
/// The most lines for one node that we check. Slurm allows a node 1024 devices of each resource.
const MAX_LINES: usize = 4096;

/// Checks the keys of all lines, and then the lines of the node called `name`, with at most one finding for each. If
/// any key is wrong, only the keys are reported, because the other checks would misread such a line.
pub fn findings(site: &Site, name: &str, inventory: &Inventory) -> Vec<Finding> {
    let mut findings: Vec<_> =
        site.existing.gres_conf.iter().filter_map(check_keys).take(MAX_LINES).collect();
    if !findings.is_empty() {
        return findings;
    }
    findings.extend(check_local_detection(site, name));
    let lines = &site.existing.gres_lines[..site.existing.gres_lines.len().min(MAX_LINES)];
    let mut files_seen = HashSet::new();
    for (index, listed) in lines.iter().enumerate() {
        let to_remove = |(kind, problem)| removal(site, name, listed, kind, problem);
        let finding = (check_files(listed).map(to_remove))
            .or_else(|| check_count(listed))
            .or_else(|| compare_with_earlier(site, listed, &lines[..index], &mut files_seen).map(to_remove))
            .or_else(|| check_flags(listed, &lines[..index]))
            .or_else(|| check_gpu_line(site, listed))
            .or_else(|| compare_with_hardware(site, listed, inventory).map(to_remove))
            .or_else(|| check_cores(site, listed))
            .or_else(|| check_repeated_key(&listed.line));
        findings.extend(finding);
    }
    findings
}

/// Reports a key that Slurm does not know, or not at the start of a line. Every node's slurmd stops on it.
fn check_keys(line: &Line) -> Option<Finding> {
    let is_among = |keys: &[&str], key: &str| keys.iter().any(|known| known.eq_ignore_ascii_case(key));
    if let Some(index) = line.pairs.iter().position(|(key, _)| !is_among(&KEYS, key)) {
        let key = &line.pairs[index].0;
        let renamed = respelling(key, KEYS).filter(|intended| line.get(intended).is_none()).map(|intended| {
            let mut corrected = line.clone();
            intended.clone_into(&mut corrected.pairs[index].0);
            corrected
        });
        let fix = replace(&line.place, renamed.or_else(|| line.without(key)));
        return Some(REFUSED.in_file(format!("Slurm knows no key {key:.40} in gres.conf"), fix));
    }
    let first = FIRST_KEYS.into_iter().find(|key| line.get(key).is_some());
    let Some(first) = first else {
        let fix = manual("Join it to the line before, or begin it with Name=.");
        return Some(REFUSED.at(&line.place, "the line has no Name=", fix));
    };
    let mut corrected = line.clone();
    corrected.pairs.sort_by_key(|(key, _)| !key.eq_ignore_ascii_case(first));
    let problem = format!("the line must begin with {first}=");
    (!line.starts_with(first)).then(|| REFUSED.in_file(problem, replace(&line.place, [corrected])))
}

/// Reports a key that comes twice on a line, as when two lines have been joined. Slurm takes only the last value.
fn check_repeated_key(line: &Line) -> Option<Finding> {
    let mut keys = HashSet::new();
    let (key, _) = line.pairs.iter().find(|(key, _)| !keys.insert(key.to_ascii_lowercase()))?;
    let fix = manual("Give each resource a line of its own, with each key once.");
    Some(STALE.at(&line.place, format!("the line has {key}= twice, and only the last counts"), fix))
}

/// Whether the line's `NodeName=` has the node `name`.
pub fn names_node(line: &Line, name: &str) -> bool {
    host_list(line, "NodeName").is_ok_and(|nodes| nodes.contains(name))
}

/// Reports the first line that gives the node `name` another `AutoDetect` than an earlier line for it does.
fn check_local_detection(site: &Site, name: &str) -> Option<Finding> {
    let lines = site.existing.gres_conf.iter().filter(|line| names_node(line, name));
    let mut settings = lines.filter_map(|line| Some((line, line.get("AutoDetect")?)));
    let (first, value) = settings.next()?;
    let (line, _) = settings.find(|(_, other)| !other.eq_ignore_ascii_case(value))?;
    let problem = format!("this line and {} give the node different values of AutoDetect", first.place);
    Some(REFUSED.in_file(problem, replace(&line.place, [line.with("AutoDetect", value)])))
}

/// Returns the kind and message of a mistake in the files of one line: one does not exist, or they are under the
/// wrong keys.
fn check_files(listed: &GresLine) -> Option<(Kind, String)> {
    let has = |key| listed.line.get(key).is_some();
    if let Some(file) = listed.files.names().into_iter().find(|file| !Path::new(file).exists()) {
        Some((NO_FILE, format!("{file} does not exist")))
    } else if has("MultipleFiles") && (has("File") || has("Files")) {
        Some((REFUSED, "the line has both File= and MultipleFiles=".to_owned()))
    } else if has("MultipleFiles") && listed.files.count() < 2 {
        Some((REFUSED, "MultipleFiles= has only one file".to_owned()))
    } else {
        None
    }
}

/// Reports a `Count=` that is no number, or that is not the number of the line's devices. Shares may have any count.
fn check_count(listed: &GresLine) -> Option<Finding> {
    let (line, devices) = (&listed.line, listed.device_count());
    let written = line.get("Count")?;
    let parsed = Gres::parse_list(&format!("gres:{written}")).pop().filter(|gres| gres.type_name.is_none());
    let problem = match parsed.map(|gres| gres.count) {
        None => format!("Count={written:.40} is not a number"),
        Some(count) if devices > 0 && count != devices && !gres::SHARED.contains(&listed.name.as_str()) => {
            format!("Count= is {count}, and the number of devices in the line's files is {devices}")
        }
        Some(_) => return None,
    };
    Some(REFUSED.in_file(problem, replace(&line.place, line.without("Count"))))
}

/// Returns the kind and message of a conflict between a line and the node's `earlier` ones for the same resource.
/// `files_seen` has the resources and files of those lines, and gets this line's.
fn compare_with_earlier<'a>(
    site: &Site,
    listed: &'a GresLine,
    earlier: &[GresLine],
    files_seen: &mut HashSet<(&'a str, String)>,
) -> Option<(Kind, String)> {
    // Slurm drops the lines of a resource that is not in `GresTypes` before it compares them.
    if listed.name != "gpu" && !list_contains(site.existing.setting("GresTypes"), &listed.name) {
        return None;
    }
    // The files of `MultipleFiles=` may belong to several devices.
    let own_files =
        if listed.line.get("MultipleFiles").is_none() { listed.files.names() } else { Vec::new() };
    let repeated = own_files.into_iter().find(|file| !files_seen.insert((&listed.name, file.clone())));
    let shape = |listed: &GresLine| (listed.line.get("Type").is_some(), listed.files.count() > 0);
    match (earlier.iter().find(|other| other.name == listed.name), repeated) {
        (Some(first), _) if shape(first) != shape(listed) => {
            let place = &first.line.place;
            Some((
                MIXED,
                format!(
                    "this line and {place} must both have Type= or both lack it, and the same goes for File="
                ),
            ))
        }
        (Some(first), _) if shape(listed) == (false, false) => Some((
            REFUSED,
            format!("this line repeats Name={} of {}, with no Type= or File=", listed.name, first.line.place),
        )),
        (_, Some(file)) => {
            // Slurm looks for repeats only after it has dropped the devices that slurm.conf does not count.
            let configured = site.existing.gres().into_iter().filter(|gres| gres.name == listed.name);
            let wanted = configured.map(|gres| gres.count).fold(0, u64::saturating_add);
            let before = earlier.iter().filter(|other| other.name == listed.name).map(GresLine::device_count);
            let is_read = before.sum::<u64>() < wanted;
            Some((if is_read { REFUSED } else { STALE }, format!("{file} is listed twice")))
        }
        _ => None,
    }
}

/// Reports `Flags=` that contradict themselves, or the line before if that is for the same resource. A line for GPUs
/// without flags has those of the line before, or else all the flags for variables.
fn check_flags(listed: &GresLine, earlier: &[GresLine]) -> Option<Finding> {
    let flags_in = |text: &str| -> Vec<_> {
        VARIABLE_FLAGS
            .into_iter()
            .chain(OTHER_FLAGS)
            .filter(|flag| text.to_ascii_lowercase().contains(flag))
            .collect()
    };
    let line = &listed.line;
    let flags = flags_in(line.get("Flags")?);
    let last_to_set =
        earlier.iter().rposition(|other| other.name == "gpu" || other.line.get("Flags").is_some());
    let before = earlier[..last_to_set.map_or(0, |index| index + 1)].iter().rev();
    let mut run = before.take_while(|other| other.name == listed.name).peekable();
    let follows_same_resource = run.peek().is_some();
    let inherited = run.find_map(|other| other.line.get("Flags")).map_or(VARIABLE_FLAGS.to_vec(), flags_in);
    let problem = if flags.contains(&"no_gpu_env") && flags.iter().any(|flag| VARIABLE_FLAGS.contains(flag)) {
        "Flags= has both no_gpu_env and a flag that sets a variable"
    } else if follows_same_resource && flags != inherited {
        "Flags= differs from the flags of the line before"
    } else {
        return None;
    };
    Some(REFUSED.in_file(problem, replace(&line.place, line.without("Flags"))))
}

/// Reports what Slurm passes on from a `gpu` line even to gpufence's plugin, and with which no GPU works: a name or a
/// type that differs from slurm.conf's only in case, or the flag that keeps any plugin from being loaded.
fn check_gpu_line(site: &Site, listed: &GresLine) -> Option<Finding> {
    let line = Some(&listed.line).filter(|_| listed.name == "gpu")?;
    let configured = site.existing.gres();
    let types: Vec<_> = gres::gpus_by_type(&configured).into_keys().flatten().collect();
    let other_type = line.get("Type").filter(|own| !types.contains(own));
    let (problem, corrected) =
        match other_type.and_then(|own| types.iter().find(|name| name.eq_ignore_ascii_case(own))) {
            Some(name) => {
                (format!("Type= must be written {name}, as in slurm.conf"), Some(line.with("Type", name)))
            }
            None if site.is_audit && line.get("Name") != Some("gpu") => {
                ("Name= must be written gpu".to_owned(), Some(line.with("Name", "gpu")))
            }
            None if line.get("Flags")?.to_ascii_lowercase().contains("countonly") => {
                ("with CountOnly, Slurm loads no plugin for GPUs".to_owned(), line.without("Flags"))
            }
            None => return None,
        };
    Some(MISREAD.in_file(problem, replace(&line.place, corrected)))
}

/// Returns the kind and message if a `gpu` line gives a unit the wrong type, or lists only files of no unit.
fn compare_with_hardware(site: &Site, listed: &GresLine, inventory: &Inventory) -> Option<(Kind, String)> {
    let listed_type = listed.line.get("Type");
    let units: Vec<_> = inventory.units().filter(|found| listed.covers(found.unit)).collect();
    let mistyped_unit = units
        .iter()
        .find(|found| listed_type.is_some_and(|name| !name.eq_ignore_ascii_case(&found.unit.type_name)));
    let is_only_the_sites = |name: &str| {
        gres::gpus_by_type(&site.existing.gres()).contains_key(&Some(name))
            && !inventory.counts().contains_key(name)
    };
    // A fault can hide the unit that the line is for, also on a GPU that is withheld.
    let may_have_hidden_units =
        !inventory.faults.is_empty() || inventory.gpus.iter().any(|gpu| gpu.fault.is_some());
    let problem = match mistyped_unit {
        _ if listed.name != "gpu" => return None,
        // If slurm.conf has that type too, the finding about `Gres=` has a rename, which this line helps to find.
        Some(_) if listed_type.is_some_and(is_only_the_sites) => return None,
        Some(found) => format!("{} is {}, not {}", found.unit.name, found.unit.type_name, listed_type?),
        None if units.is_empty() && listed.files.count() > 0 && !may_have_hidden_units => {
            "none of its files belongs to a GPU unit".to_owned()
        }
        None => return None,
    };
    Some((STALE.error_if(site.is_audit), problem))
}

/// Reports the line's `Cores=` or `CPUs=` if Slurm cannot use it. That does harm if the line is obeyed: in audit mode,
/// and for a resource other than GPUs.
fn check_cores(site: &Site, listed: &GresLine) -> Option<Finding> {
    let line = &listed.line;
    let key = ["Cores", "CPUs"].into_iter().find(|key| line.get(key).is_some())?;
    let problem = format!("{key}= {}", audit::describe_bad_cores(site, line.get(key)?)?);
    let is_obeyed = site.is_audit || !listed.is_for_gpus();
    let kind = if is_obeyed { Kind { id: STALE.id, ..audit::INVALID } } else { STALE };
    Some(kind.in_file(problem, replace(&line.place, line.without(key))))
}

/// Makes a finding whose fix takes the node `name` off a wrong line.
fn removal(site: &Site, name: &str, listed: &GresLine, kind: Kind, problem: String) -> Finding {
    let mut finding = kind.in_file(problem, remove_node_step(&listed.line, name));
    if !listed.is_for_gpus() {
        finding
            .fix
            .push(manual(format!("If this node does have that {}, add a correct line for it.", listed.name)));
    } else if listed.line.get("NodeName").is_none() {
        finding.fix.push(manual(
            "If nodes with stock Slurm share this file, keep the line for them with NodeName=.",
        ));
    }
    if site.is_audit && listed.is_for_gpus() {
        finding
            .fix
            .push(manual("Before you restart slurmd, check again to get the lines that audit mode needs."));
    }
    finding
}

/// Makes the step that takes the node `name` off a line of gres.conf. The line stays for the other nodes that it names.
/// It is deleted if it names none, even if it has no `NodeName=` and so applies to every node.
pub fn remove_node_step(line: &Line, name: &str) -> Step {
    let others = other_nodes(line, name);
    if others.is_empty() {
        delete(&line.place)
    } else {
        replace(&line.place, [line.with("NodeName", &hostlist::fold(&others))])
    }
}
