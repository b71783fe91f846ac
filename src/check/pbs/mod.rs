//! The PBS server's settings, and the files that this host has of them.

mod files;
mod vnodes;

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use super::Subject;
use super::finding::{Finding, Kind, Step, error, other, run, unchecked};
use crate::cluster::input::Input;
use crate::cluster::pbs::records::{self, Attributes};
use crate::config::PbsConfig;
use crate::os::deadline;
use crate::pbs::settings;
use crate::text::words::quoted;

const UNREADABLE: Kind = unchecked("pbs-unreadable");
const UNDEFINED: Kind =
    error("pbs-resource-undefined", "no job can ask for it, and a hook that sets it defines it wrongly");
const MISDEFINED: Kind = error(
    "pbs-resource-misdefined",
    "the scheduler gives one unit to several jobs or matches no type, and the hook refuses them",
);
const SUSPENSION: Kind =
    error("pbs-suspension", "a job that is given a suspended job's unit is requeued until PBS holds it");

const PATIENCE: Duration = Duration::from_secs(60);
const KEPT_ON_SUSPENSION: &str = "restrict_res_to_release_on_suspend";

type Objects = Vec<(String, Attributes)>;

pub fn is_here() -> bool {
    settings::commands().is_some()
}

pub fn findings(subject: &Subject) -> Vec<Finding> {
    let (Some(commands), Some(home)) = (settings::commands(), settings::get("PBS_HOME").map(PathBuf::from))
    else {
        return vec![UNREADABLE.at(
            "/etc/pbs.conf",
            "PBS_EXEC and PBS_HOME were not found",
            other("Name the file in PBS_CONF_FILE."),
        )];
    };
    let ask = |program: &str, arguments: &[&str]| {
        let mut objects = Objects::new();
        let read = |output| {
            records::read_text(&mut Input::new(output), |_, name, attributes| {
                objects.push((name, attributes))
            })
        };
        let outcome = deadline::stream(Command::new(commands.join(program)).args(arguments), PATIENCE, read);
        let failure = |problem| {
            UNREADABLE.at(
                format!("{program} {}", arguments.join(" ")),
                problem,
                other("Try again when the server answers."),
            )
        };
        outcome.map_err(|error| error.to_string()).and_then(|read| read).map(|()| objects).map_err(failure)
    };
    let names = &subject.node.config.pbs;
    let of_server = || -> Result<Vec<Finding>, Finding> {
        let (server, resources) =
            (ask("qmgr", &["-c", "list server"])?, ask("qmgr", &["-c", "list resource"])?);
        let mut findings = definitions(&resources, names);
        findings.extend(server.first().and_then(|(_, server)| suspension(server, names)));
        findings.extend(
            ask("pbsnodes", &["-av"])
                .map_or_else(|failure| vec![failure], |all| vnodes::findings(subject, &all, &resources)),
        );
        Ok(findings)
    };
    let mut findings = of_server().unwrap_or_else(|failure| vec![failure]);
    findings.extend(files::findings(subject, &home));
    findings
}

fn qmgr(directive: &str) -> Step {
    run(format!("qmgr -c {}", quoted(directive)))
}

fn definitions(resources: &Objects, names: &PbsConfig) -> Vec<Finding> {
    let wanted = [(&names.count_resource.0, "long", "nh"), (&names.type_resource.0, "string_array", "h")];
    let check = |(name, kind, flags): (&String, &str, &str)| {
        let right = format!("resource {name} type={kind}, flag={flags}");
        let Some((_, found)) = resources.iter().find(|(own, _)| own.eq_ignore_ascii_case(name)) else {
            return Some(UNDEFINED.at(
                "server",
                format!("{name} is not defined"),
                qmgr(&format!("create {right}")),
            ));
        };
        let own_flags = found.get("flag").unwrap_or_default();
        let problem = match flags.chars().find(|&flag| !own_flags.contains(flag)) {
            _ if !found.is("type", kind) => format!("{name} is not of type {kind}"),
            Some('n') => format!("{name} is not consumable"),
            Some(_) => format!("{name} is not a resource of hosts"),
            None => return None,
        };
        // PBS changes no definition while a vnode has a value.
        let unset = qmgr(&format!("unset node @default resources_available.{name}"));
        Some(
            MISDEFINED
                .at(format!("resource {name}"), problem, unset)
                .then(qmgr(&format!("set {right}")))
                .then(other(
                    "The hook's next round sets the values again; any that you had set by hand are gone.",
                )),
        )
    };
    wanted.into_iter().filter_map(check).collect()
}

fn suspension(server: &Attributes, names: &PbsConfig) -> Option<Finding> {
    let count = &names.count_resource.0;
    let directive =
        match server.get(KEPT_ON_SUSPENSION).map(|list| list.split(',').map(str::trim).collect::<Vec<_>>()) {
            Some(released) if !released.contains(&count.as_str()) => return None,
            Some(released) if released.len() > 1 => format!("set server {KEPT_ON_SUSPENSION} -= {count}"),
            // Without the setting, all is released.
            _ => format!("set server {KEPT_ON_SUSPENSION} = \"ncpus,mem,vmem\""),
        };
    Some(SUSPENSION.at("server", format!("suspending a job releases its {count}"), qmgr(&directive)))
}
