//! The hooks and the scheduler's configuration, as files under PBS's home. Only root can read them.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use super::{UNREADABLE, qmgr};
use crate::check::Subject;
use crate::check::finding::{Finding, Kind, Step, advice, append, error, other, replace, run};
use crate::os::tree::ReadError;
use crate::pbs::settings;
use crate::pbs::site_config::{EVENTS, HOOK, HOOK_FILE};
use crate::text::lines::{self, Place};
use crate::text::words::quoted;

const IGNORED: Kind =
    error("pbs-sched-config", "the scheduler ignores the resource, and starts GPU jobs on any host");
const ELSEWHERE: Kind =
    advice("pbs-sched-elsewhere", "a resource that the scheduler ignores would go unnoticed");
const NO_HOOK: Kind =
    error("pbs-hook-disabled", "no unit is published, and no job is fenced or given its GPUs");
const OUTDATED: Kind = error(
    "pbs-hook-outdated",
    "some tasks go without their GPUs, or the hook fails on what the library says",
);
const ORDER: Kind = error("pbs-cgroups-order", "pbs_cgroups moves a task after it has been fenced");
const CLASH: Kind = error("pbs-cgroups-devices", "two hooks hand out the same GPUs, and jobs lose theirs");

const STOCK_HOOK: &str = "pbs_cgroups";

pub fn findings(subject: &Subject, home: &Path) -> Vec<Finding> {
    let failure = |error: ReadError| {
        vec![UNREADABLE.at(
            error.path.display(),
            error.cause,
            other("Run this as root, on the server's host or an execution host."),
        )]
    };
    let runs = |daemon: &str| settings::get(&format!("PBS_START_{daemon}")).is_some_and(|value| value == "1");
    let of_mom =
        || settings::get("PBS_MOM_HOME").map_or(home.to_owned(), PathBuf::from).join("mom_priv/hooks");
    let folder = if runs("SERVER") { home.join("server_priv/hooks") } else { of_mom() };
    let mut findings = hooks(subject, &folder).unwrap_or_else(failure);
    if runs("SCHED") {
        findings.extend(sched_config(subject, &home.join("sched_priv")).unwrap_or_else(failure));
    } else {
        let cure = other("Run `gpufence check pbs` there too.");
        findings.push(ELSEWHERE.at(
            "sched_config",
            "it was not read, since the scheduler runs on another host",
            cure,
        ));
    }
    findings
}

fn sched_config(subject: &Subject, folder: &Path) -> Result<Vec<Finding>, ReadError> {
    let names = &subject.node.config.pbs;
    let lines = lines::read(&folder.join("sched_config"))?;
    let lists = lines.iter().filter_map(|(place, line)| {
        Some((place, line.strip_prefix("resources")?.trim_start().strip_prefix(':')?))
    });
    let lists: Vec<_> = lists.map(|(place, list)| (place, list.trim().trim_matches('"'))).collect();
    let is_listed = |name: &str| lists.iter().any(|(_, list)| list.split(',').any(|own| own.trim() == name));
    let missing: Vec<_> = [&names.count_resource.0, &names.type_resource.0]
        .into_iter()
        .map(String::as_str)
        .filter(|name| !is_listed(name))
        .collect();
    if missing.is_empty() {
        return Ok(Vec::new());
    }
    let with = |list: &str| [format!("resources: \"{list}, {}\"", missing.join(", "))];
    let corrected = match lists.last() {
        Some((place, list)) => replace(place, with(list)),
        None => append(&folder.join("sched_config"), with("ncpus, mem, arch, host, vnode")),
    };
    let reload = run(format!("kill -HUP $(cat {})", quoted(&folder.join("sched.lock").to_string_lossy())));
    Ok(vec![IGNORED.in_file(format!("`resources:` lacks {}", missing.join(" and ")), corrected).then(reload)])
}

/// A hook's attributes, of which PBS saves only those that differ from the default.
struct Hook(Vec<(Place, String)>);

impl Hook {
    fn read(folder: &Path, name: &str) -> Result<Option<Self>, ReadError> {
        match lines::read(&folder.join(format!("{name}.HK"))) {
            Err(error) if error.cause.kind() == ErrorKind::NotFound && folder.is_dir() => Ok(None),
            lines => Ok(Some(Self(lines?))),
        }
    }

    fn get(&self, attribute: &str) -> Option<&str> {
        Some(lines::setting(&self.0, attribute)?.1)
    }

    fn is_enabled(&self) -> bool {
        self.get("enabled") != Some("false")
    }

    fn order(&self) -> i64 {
        self.get("order").and_then(|order| order.parse().ok()).unwrap_or(1)
    }
}

fn set_up() -> Step {
    run("gpufence config pbs | sh")
}

fn hooks(subject: &Subject, folder: &Path) -> Result<Vec<Finding>, ReadError> {
    let (place, mut findings) = (format!("hook {HOOK}"), Vec::new());
    let ours = Hook::read(folder, HOOK)?;
    match &ours {
        None => findings.push(NO_HOOK.at(&place, "the server has no such hook", set_up())),
        Some(hook) if !hook.is_enabled() => findings.push(NO_HOOK.at(
            &place,
            "it is disabled",
            qmgr(&format!("set hook {HOOK} enabled=true")),
        )),
        Some(hook) => {
            let events: Vec<_> = hook.get("event").unwrap_or_default().split(',').collect();
            let script = lines::text(&subject.prefix.join(HOOK_FILE))?;
            if let Some(event) = EVENTS.split(',').find(|event| !events.contains(event)) {
                findings.push(OUTDATED.at(&place, format!("it lacks the event {event}"), set_up()));
            } else if lines::text(&folder.join(format!("{HOOK}.PY"))).ok() != Some(script) {
                findings.push(OUTDATED.at(
                    &place,
                    "its script is not that of this host's gpufence",
                    set_up(),
                ));
            }
        }
    }
    if let Some(stock) = Hook::read(folder, STOCK_HOOK)?.filter(Hook::is_enabled) {
        if ours.is_some_and(|ours| ours.order() <= stock.order()) {
            let cure =
                qmgr(&format!("set hook {HOOK} order={}", stock.order().saturating_add(100).min(1000)));
            findings.push(ORDER.at(&place, format!("it does not run after {STOCK_HOOK}"), cure));
        }
        findings.extend(stock_devices(&folder.join(format!("{STOCK_HOOK}.CF")))?);
    }
    Ok(findings)
}

fn stock_devices(path: &Path) -> Result<Option<Finding>, ReadError> {
    let malformed = |error: serde_json::Error| ReadError { path: path.to_owned(), cause: error.into() };
    let settings: serde_json::Value = serde_json::from_str(&lines::text(path)?).map_err(malformed)?;
    let is_on = &settings["cgroup"]["devices"]["enabled"];
    // A text is a condition, which holds on some hosts.
    Ok((*is_on == true || is_on.is_string()).then(|| {
        let edit = r#"import json, sys; c = json.load(sys.stdin); c["cgroup"]["devices"]["enabled"] = False; print(json.dumps(c, indent=4))"#;
        let export = format!("qmgr -c 'export hook {STOCK_HOOK} application/x-config default'");
        let cure = run(format!("{export} | python3 -c '{edit}' >{STOCK_HOOK}.json"));
        let import = qmgr(&format!("import hook {STOCK_HOOK} application/x-config default {STOCK_HOOK}.json"));
        CLASH.at(path.display(), format!("the devices section of {STOCK_HOOK} is enabled"), cure).then(import)
    }))
}
