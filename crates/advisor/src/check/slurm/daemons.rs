//! Finds the mistakes in slurm.conf on which slurmctld or slurmd stops.
//!
//! Slurm's own parser is asked about keys and values. What the daemons find out only later is checked here: the
//! plugins, and the names of nodes.

use std::collections::HashSet;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use gpufence::slurm::controller::CONF_VARIABLE;
use gpufence::slurm::release::Release;
use kernel::command;

use super::{Site, UNREADABLE};
use crate::check::finding::{Finding, Kind, advice, error, manual, replace};
use crate::setup::slurm::conf::Line;
use crate::setup::slurm::existing::host_list;
use crate::setup::slurm::lines::{PLUGIN, list_contains};
use crate::text::words::respelling;

const REFUSED: Kind = error("slurm-conf-refused", "slurmctld or slurmd does not start, or no job can run");
const SELECT: Kind = advice("slurm-select-type", "`--gpus` and the related options are refused");

/// The keys of slurm.conf that name plugins, each with the kind of plugin.
const PLUGIN_KEYS: [(&str, &str); 11] = [
    ("AccountingStorageType", "accounting_storage"),
    ("AuthType", "auth"),
    ("CredType", "cred"),
    ("JobAcctGatherType", "jobacct_gather"),
    ("MpiDefault", "mpi"),
    ("PreemptType", "preempt"),
    ("PriorityType", "priority"),
    ("ProctrackType", "proctrack"),
    ("SchedulerType", "sched"),
    ("SwitchType", "switch"),
    ("TaskPlugin", "task"),
];
/// The names of plugins that Slurm accepts without a file, and that stand for no plugin.
const NO_PLUGIN: [&str; 2] = ["none", "openmpi"];
/// The first release without `select/cons_res`. From this one on, `select/cons_tres` is known to be the default.
const WITHOUT_CONS_RES: Release = Release::new(23, 11, 0);
/// The most nodes whose names we compare with each other.
const MAX_NODES: u64 = 1 << 20;
/// How long `scontrol` may take to read slurm.conf.
const PARSE_TIMEOUT: Duration = Duration::from_secs(20);

/// Reports each plugin that is not installed, the settings that only slurmctld refuses, and the first node that is
/// listed twice or that only a Slurm partition names.
pub fn findings(site: &Site) -> Vec<Finding> {
    let plugins = PLUGIN_KEYS.into_iter().filter_map(|(key, kind)| check_plugin(site, key, kind));
    plugins.chain(check_controller_settings(site)).chain(check_node_names(site)).collect()
}

/// Reports the settings that Slurm's parser accepts everywhere but in slurmctld.
fn check_controller_settings(site: &Site) -> Vec<Finding> {
    let setting = |key| site.existing.setting(key);
    let tracks_more =
        |list: &str| list.split(',').any(|tres| tres.contains('/') && !tres.eq_ignore_ascii_case("fs/disk"));
    let refusals = [
        (
            "FastSchedule",
            setting("FastSchedule").is_some_and(|value| value != "1"),
            "has been removed from Slurm",
        ),
        (
            "AccountingStorageTRES",
            !site.existing.has_database() && setting("AccountingStorageTRES").is_some_and(tracks_more),
            "needs slurmdbd",
        ),
    ];
    let findings =
        refusals.into_iter().filter(|&(_, is_refused, _)| is_refused).filter_map(|(key, _, cause)| {
            let line = site.existing.setting_line(key)?;
            Some(REFUSED.in_file(format!("{key} {cause}"), replace(&line.place, line.without(key))))
        });
    findings.collect()
}

/// Has the installed Slurm read slurm.conf, by a command that contacts no daemon, and reports its objection.
pub fn ask_slurm(site: &Site) -> Option<Finding> {
    if !site.is_installed {
        return None;
    }
    let path = &site.existing.path;
    let mut scontrol = Command::new("scontrol");
    scontrol.args(["show", "hostnames", "n"]).env(CONF_VARIABLE, path);
    let output = match command::output(&mut scontrol, PARSE_TIMEOUT, 1 << 20) {
        Ok(output) if output.status.success() => return None,
        Ok(output) => output,
        Err(cause) => {
            let problem = format!("scontrol could not be asked whether Slurm accepts this file: {cause}");
            return Some(UNREADABLE.at(
                path.display(),
                problem,
                manual("Add scontrol's folder to PATH, and check again."),
            ));
        }
    };
    let log = String::from_utf8_lossy(&output.stderr);
    let messages =
        log.lines().map(|line| line.trim_start_matches("scontrol: ").trim_start_matches("error: "));
    let problem =
        format!("Slurm refuses the configuration: {:.400}", messages.take(2).collect::<Vec<_>>().join("; "));
    let line =
        site.existing.slurm_conf.iter().find(|line| {
            log.contains(&format!("file {} line {}:", line.place.file.display(), line.place.line))
        });
    let place = line.map_or(path.display().to_string(), |line| line.place.to_string());
    Some(REFUSED.at(place, problem, manual("Correct the setting that Slurm's message names.")))
}

/// Reports a `SelectType` other than `select/cons_tres`. That is only advice if Slurm starts with it. Also reports
/// `SelectTypeParameters` that do not say in which unit `cons_tres` is to hand out CPUs.
pub fn check_select_type(site: &Site) -> Option<Finding> {
    let fix = site.set_step("SelectType", "select/cons_tres");
    let Some(plugin) = site.existing.setting("SelectType") else {
        let problem = "SelectType is not set, so this release of Slurm may use select/linear";
        let may_be_linear = site.release.is_some_and(|release| release < WITHOUT_CONS_RES);
        return may_be_linear.then(|| with_queue_warning(SELECT.in_file(problem, fix)));
    };
    let parameters = site.existing.setting("SelectTypeParameters").map(str::to_ascii_uppercase);
    let has_cpu_unit = parameters.as_ref().map(|list| {
        let units = list.split(',').map(|word| word.trim_end_matches("_MEMORY"));
        units.into_iter().any(|unit| ["CR_CPU", "CR_CORE", "CR_SOCKET"].contains(&unit))
    });
    let problem = match plugin {
        "select/cons_tres" if has_cpu_unit != Some(false) => return None,
        "select/cons_tres" => {
            let others =
                parameters.iter().flat_map(|list| list.split(',')).filter(|word| *word != "CR_MEMORY");
            let has_memory = list_contains(parameters.as_deref(), "CR_MEMORY");
            let words: Vec<_> =
                [if has_memory { "CR_Core_Memory" } else { "CR_Core" }].into_iter().chain(others).collect();
            let fix = site.set_step("SelectTypeParameters", &words.join(","));
            return Some(
                REFUSED.in_file("SelectTypeParameters has none of CR_CPU, CR_Core and CR_Socket", fix),
            );
        }
        "select/linear" if has_cpu_unit == Some(true) => {
            "select/linear cannot be used with these SelectTypeParameters".to_owned()
        }
        "select/cons_res" if site.release.is_some_and(|release| release >= WITHOUT_CONS_RES) => {
            "Slurm has had no select/cons_res since 23.11".to_owned()
        }
        "select/linear" | "select/cons_res" | "select/cray_aries" => {
            let finding = SELECT.in_file("SelectType is not select/cons_tres", fix);
            return Some(if plugin == "select/cons_res" { finding } else { with_queue_warning(finding) });
        }
        other => format!("Slurm has no plugin {other}"),
    };
    Some(Kind { id: SELECT.id, ..REFUSED }.in_file(problem, fix))
}

/// Puts a warning before the fix of a `finding` that changes `SelectType`. According to slurm.conf's manual page, only
/// the change from `select/cons_res` to `select/cons_tres` keeps the jobs.
fn with_queue_warning(mut finding: Finding) -> Finding {
    let warning = "Slurm loses all running and pending jobs when SelectType changes from select/linear. Change it only when the cluster has no jobs.";
    finding.fix.insert(0, manual(warning));
    finding
}

/// Reports the first plugin in the setting `key` that is in none of the installed Slurm's folders. `kind` is how the
/// names of such plugins begin. The fix has a similar name if there is one, and otherwise leaves the plugin out.
fn check_plugin(site: &Site, key: &str, kind: &str) -> Option<Finding> {
    let line = site.existing.setting_line(key).filter(|_| site.is_installed)?;
    let listed =
        site.existing.setting("PluginDir").into_iter().flat_map(|list| list.split(':')).map(Path::new);
    let folders: Vec<_> = listed.chain(site.paths.stock_plugins.as_deref()).collect();
    let files = folders.iter().filter_map(|folder| folder.read_dir().ok()).flatten().flatten();
    let files: Vec<_> = files.filter_map(|file| file.file_name().into_string().ok()).collect();
    // Without Slurm's own folder we cannot tell. Our folder has a single plugin.
    if !files.iter().any(|file| file.starts_with("gres_") && file != PLUGIN) {
        return None;
    }
    let installed: Vec<_> = files
        .iter()
        .filter_map(|file| file.strip_prefix(kind)?.strip_prefix('_')?.strip_suffix(".so"))
        .collect();
    let name_of = |word: &'_ str| {
        word.strip_prefix(kind).and_then(|rest| rest.strip_prefix('/')).unwrap_or(word).to_owned()
    };
    let words: Vec<_> = line.get(key)?.split(',').collect();
    let is_missing = |word: &str| {
        !word.is_empty()
            && !NO_PLUGIN.contains(&name_of(word).as_str())
            && !installed.contains(&name_of(word).as_str())
    };
    let missing = words.iter().copied().find(|word| is_missing(word))?;
    let prefix = if kind == "mpi" { String::new() } else { format!("{kind}/") };
    let typed_name = missing.rsplit('/').next().unwrap_or_default();
    let intended = respelling(typed_name, installed.iter().copied()).map(|name| format!("{prefix}{name}"));
    let corrected: Vec<_> = words
        .iter()
        .filter_map(|&word| if word == missing { intended.as_deref() } else { Some(word) })
        .collect();
    let new_line =
        if corrected.is_empty() { line.without(key) } else { Some(line.with(key, &corrected.join(","))) };
    Some(REFUSED.in_file(
        format!("{key} names {missing}, and Slurm has no such plugin here"),
        replace(&line.place, new_line),
    ))
}

/// Reports the first node that slurm.conf lists twice, or else the first that a partition has and no line defines.
/// Where there can be dynamic nodes, a partition may name any.
fn check_node_names(site: &Site) -> Option<Finding> {
    let mut budget = MAX_NODES;
    let mut names_in = |line: &Line, key| {
        let list = host_list(line, key).ok()?;
        budget = budget.checked_sub(list.count())?;
        Some(list.names())
    };
    let mut known = HashSet::new();
    for line in site.existing.records("NodeName").filter(|line| !line.sets_defaults()) {
        if let Some(name) = names_in(line, "NodeName")?.into_iter().find(|name| !known.insert(name.clone())) {
            return Some(REFUSED.at(
                &line.place,
                format!("the node {name} is listed twice"),
                manual("List the node on only one NodeName line."),
            ));
        }
    }
    known.extend(site.existing.records("NodeSet").map(|line| line.name().to_owned()));
    let is_unknown = |name: &String| !known.contains(name) && !name.eq_ignore_ascii_case("ALL");
    let partitions = site.existing.records("PartitionName");
    partitions.filter(|_| site.existing.setting("MaxNodeCount").is_none()).find_map(|line| {
        let name = names_in(line, "Nodes")?.into_iter().find(is_unknown)?;
        let fix = manual("Add a NodeName line for the node, or take it out of the Slurm partition.");
        Some(REFUSED.at(
            &line.place,
            format!("this Slurm partition has the node {name}, which no NodeName line defines"),
            fix,
        ))
    })
}
