//! Checks the PBS server's settings, and the files under PBS's home on this host.

mod files;
mod vnodes;

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use gpufence::config::PbsConfig;
use gpufence::pbs::groups::RESOURCE as GROUPS;
use kernel::command;

use super::Host;
use super::finding::{Finding, Kind, Step, advice, error, manual, run, unchecked};
use crate::cluster::input::Input;
use crate::cluster::pbs::records::{self, Attributes};
use crate::setup::pbs_conf;
use crate::text::words::quoted;

const UNREADABLE: Kind = unchecked("pbs-unreadable");
const UNDEFINED: Kind = error(
    "pbs-resource-undefined",
    "no job can ask for the resource, and if a hook sets it, PBS defines it wrongly",
);
const MISDEFINED: Kind = error(
    "pbs-resource-misdefined",
    "the scheduler gives one unit to several jobs or matches no type, and the hook refuses those jobs",
);
const SUSPENSION: Kind = error(
    "pbs-suspension",
    "a job that is given a suspended job's unit is requeued again and again, until PBS puts it on hold",
);
const UNGROUPED: Kind = advice(
    "pbs-ungrouped",
    "a job's units can be spread over several GPUs or sockets, although they would fit on one",
);

/// How long we wait for qmgr or pbsnodes.
const PBS_COMMAND_TIMEOUT: Duration = Duration::from_secs(60);
/// The server attribute that lists the resources which a job releases when it is suspended.
const RELEASED_ON_SUSPEND: &str = "restrict_res_to_release_on_suspend";

/// The objects that a PBS command lists, such as vnodes or resources, each as its name and its attributes.
type Objects = Vec<(String, Attributes)>;

/// Whether pbs.conf or the environment says where PBS is installed.
pub fn is_configured() -> bool {
    pbs_conf::commands().is_some()
}

/// Runs all PBS checks: those that query the server, and then those that read this host's files. If `PBS_EXEC` or
/// `PBS_HOME` is not set, nothing is checked and the only finding says so.
pub fn findings(host: &Host) -> Vec<Finding> {
    let (Some(commands), Some(home)) = (pbs_conf::commands(), pbs_conf::get("PBS_HOME").map(PathBuf::from))
    else {
        return vec![UNREADABLE.at(
            "/etc/pbs.conf",
            "PBS_EXEC and PBS_HOME were not found",
            manual("Set PBS_CONF_FILE to the path of your pbs.conf, and check again."),
        )];
    };
    let mut findings = check_server(host, &commands).unwrap_or_else(|failure| vec![failure]);
    findings.extend(files::findings(host, &home));
    let fix =
        "Make sure that MoM is running, and look in its log for why the hook's periodic event does not run.";
    findings.extend(super::hardware::overdue_health_check(
        host.machine.engine.age_of_snapshot(),
        Duration::ZERO,
        fix,
    ));
    findings
}

/// Checks the server's resource definitions, its suspension setting and its vnodes. `commands` is the folder with PBS's
/// programs. If qmgr fails, the error is the finding that says so. If only pbsnodes fails, the vnodes go unchecked, and
/// that finding is returned in `Ok` with the others.
fn check_server(host: &Host, commands: &Path) -> Result<Vec<Finding>, Finding> {
    let names = &host.machine.config.pbs;
    let server = query_server(commands, "qmgr", &["-c", "list server"])?;
    let resources = query_server(commands, "qmgr", &["-c", "list resource"])?;
    let mut findings = Vec::new();
    findings.extend(check_resource(&resources, &names.count_resource.0, "long", "nh"));
    findings.extend(check_resource(&resources, &names.type_resource.0, "string_array", "h"));
    findings.extend(server.first().and_then(|(_, server)| check_suspension(server, names)));
    match query_server(commands, "pbsnodes", &["-av"]) {
        Ok(all_vnodes) => {
            findings.extend(vnodes::findings(host, &all_vnodes, &resources));
            findings.extend(check_grouping(
                &all_vnodes,
                &query_server(commands, "qmgr", &["-c", "list queue @default"])?,
                &server,
            ));
        }
        Err(failure) => findings.push(failure),
    }
    Ok(findings)
}

/// Runs one of the programs in the folder `commands`, and parses the objects that it lists. If it fails or
/// times out, or its output cannot be parsed, the error is the finding that says so.
fn query_server(commands: &Path, program: &str, arguments: &[&str]) -> Result<Objects, Finding> {
    let failure = |problem: &dyn Display| {
        let command_line = format!("{program} {}", arguments.join(" "));
        UNREADABLE.at(
            command_line,
            problem,
            manual("Make sure that the PBS server is running and can be reached, and check again."),
        )
    };
    let mut objects = Objects::new();
    let parse = |output| {
        records::read_text(&mut Input::new(output), |_, name, attributes| objects.push((name, attributes)))
    };
    let parsed =
        command::stream(Command::new(commands.join(program)).args(arguments), PBS_COMMAND_TIMEOUT, parse)
            .map_err(|error| failure(&error))?;
    parsed.map_err(|error| failure(&error))?;
    Ok(objects)
}

/// Makes a step that runs one qmgr directive, such as `set hook gpufence enabled=true`.
fn qmgr_step(directive: &str) -> Step {
    run(format!("qmgr -c {}", quoted(directive)))
}

/// Checks that the server defines the resource `name` with the type `value_type` and at least the given
/// `flags`. The flag `n` makes a resource consumable on vnodes, and `h` makes it a resource of hosts.
fn check_resource(resources: &Objects, name: &str, value_type: &str, flags: &str) -> Option<Finding> {
    let definition = format!("resource {name} type={value_type}, flag={flags}");
    let Some((_, found)) = resources.iter().find(|(defined, _)| defined.eq_ignore_ascii_case(name)) else {
        let create = qmgr_step(&format!("create {definition}"));
        return Some(UNDEFINED.at("server", format!("{name} is not defined"), create));
    };
    let found_flags = found.get("flag").unwrap_or_default();
    let missing_flag = flags.chars().find(|&flag| !found_flags.contains(flag));
    let problem = match missing_flag {
        _ if !found.is("type", value_type) => format!("{name} is not of type {value_type}"),
        Some('n') => format!("{name} is not consumable"),
        Some(_) => format!("{name} is not a resource of hosts"),
        None => return None,
    };
    // PBS refuses to change a resource's definition while any vnode has a value for it.
    let unset = qmgr_step(&format!("unset node @default resources_available.{name}"));
    Some(
        MISDEFINED
            .at(format!("resource {name}"), problem, unset)
            .then(qmgr_step(&format!("set {definition}")))
            .then(manual(
                "The hook sets the vnodes' values again within a minute. Values that you had set by hand are lost.",
            )),
    )
}

/// Reports it if some of `vnodes` are in the group of a GPU or a socket, but neither the `server` nor any of its `queues`
/// has the scheduler use our groups.
fn check_grouping(vnodes: &Objects, queues: &Objects, server: &Objects) -> Option<Finding> {
    let has_groups =
        |vnode: &Attributes| vnodes::available(vnode, GROUPS).is_some_and(|groups| groups.contains('/'));
    let names_ours = |(_, object): &(String, Attributes)| {
        object.get("node_group_key").is_some_and(|keys| keys.split(',').any(|key| key.trim() == GROUPS))
    };
    let is_enabled = server.iter().any(|(_, server)| server.is("node_group_enable", "True"));
    let is_used = is_enabled && server.iter().chain(queues).any(names_ours);
    let fix = manual(format!(
        "Add {GROUPS} to the node_group_key of the server or of the queues for GPUs, and set node_group_enable to true."
    ));
    (!is_used && vnodes.iter().any(|(_, vnode)| has_groups(vnode)))
        .then(|| UNGROUPED.at("server", format!("the scheduler does not group vnodes by {GROUPS}"), fix))
}

/// Reports a server that releases a suspended job's GPUs, as it does if `restrict_res_to_release_on_suspend` is unset
/// or lists our count resource. The job keeps the GPUs open, so PBS must not give them to another job.
fn check_suspension(server: &Attributes, names: &PbsConfig) -> Option<Finding> {
    let count = &names.count_resource.0;
    let directive = match server
        .get(RELEASED_ON_SUSPEND)
        .map(|list| list.split(',').map(str::trim).collect::<Vec<_>>())
    {
        Some(released) if !released.contains(&count.as_str()) => return None,
        Some(released) if released.len() > 1 => format!("set server {RELEASED_ON_SUSPEND} -= {count}"),
        // Without the setting PBS releases every resource, so the list must not be left empty.
        _ => format!("set server {RELEASED_ON_SUSPEND} = \"ncpus,mem,vmem\""),
    };
    Some(SUSPENSION.at("server", format!("suspending a job releases its {count}"), qmgr_step(&directive)))
}
