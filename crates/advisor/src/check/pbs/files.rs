//! Checks the hooks and the scheduler's configuration by reading their files under PBS's home. Only root can
//! read those files.

use std::io::ErrorKind;
use std::path::Path;

use kernel::files::ReadError;

use super::{UNREADABLE, qmgr_step};
use crate::check::Host;
use crate::check::finding::{Finding, Kind, Step, advice, append, error, manual, replace, run};
use crate::setup::pbs::{EVENTS, HOOK, HOOK_FILE, SERVER_HOOK};
use crate::setup::pbs_conf;
use crate::text::lines::{self, Place};
use crate::text::words::quoted_path;

const IGNORED: Kind =
    error("pbs-sched-config", "the scheduler ignores the resource, and starts GPU jobs on any host");
const ELSEWHERE: Kind =
    advice("pbs-sched-elsewhere", "if the scheduler ignores the resources for GPUs, this check cannot tell");
const NO_HOOK: Kind =
    error("pbs-hook-disabled", "PBS does not learn of the units, and no job is fenced or given its GPUs");
const OUTDATED: Kind = error(
    "pbs-hook-outdated",
    "some tasks start without their GPUs, or the hook fails because it does not match the library",
);
const ORDER: Kind =
    error("pbs-cgroups-order", "pbs_cgroups moves a task to another cgroup after it has been fenced");
const CLASH: Kind = error(
    "pbs-cgroups-devices",
    "two hooks hand out the same GPUs, and jobs lose the GPUs that they were given",
);

/// The name of the cgroups hook that comes with PBS.
const STOCK_HOOK: &str = "pbs_cgroups";

/// Checks the hooks, in the server's copy if pbs.conf starts the server here and otherwise in MoM's. The hook
/// for the server itself is checked only there, and only if the others are right. Also checks
/// sched_config if pbs.conf starts the scheduler here, and otherwise advises checking it on the scheduler's host. A
/// read error replaces the other findings of its check. `home` is `PBS_HOME`.
pub fn findings(host: &Host, home: &Path) -> Vec<Finding> {
    let failure = |error: ReadError| {
        vec![UNREADABLE.at(
            error.path.display(),
            error.cause,
            manual("Run `gpufence check pbs` as root, on the server's host or an execution host."),
        )]
    };
    let has_server = pbs_conf::starts("SERVER");
    let mom_hooks = || pbs_conf::mom_home().unwrap_or(home.to_owned()).join("mom_priv/hooks");
    let folder = if has_server { home.join("server_priv/hooks") } else { mom_hooks() };
    let mut findings = check_hooks(host, &folder).unwrap_or_else(failure);
    if has_server && findings.is_empty() {
        findings.extend(check_server_hook(&folder).unwrap_or_else(failure));
    }
    if pbs_conf::starts("SCHED") {
        findings.extend(check_sched_config(host, &home.join("sched_priv")).unwrap_or_else(failure));
    } else {
        let fix = manual("Run `gpufence check pbs` on the scheduler's host too.");
        findings.push(ELSEWHERE.at(
            "sched_config",
            "it was not read, since the scheduler runs on another host",
            fix,
        ));
    }
    findings
}

/// Reports our count and type resources if no `resources:` line of sched_config in `folder` lists them, since the
/// scheduler then ignores them. Returns at most one finding, and fails if the file cannot be read.
fn check_sched_config(host: &Host, folder: &Path) -> Result<Vec<Finding>, ReadError> {
    let names = &host.machine.config.pbs;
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
    let line_with_missing = |list: &str| [format!("resources: \"{list}, {}\"", missing.join(", "))];
    let corrected = match lists.last() {
        Some((place, list)) => replace(place, line_with_missing(list)),
        None => append(&folder.join("sched_config"), line_with_missing("ncpus, mem, arch, host, vnode")),
    };
    let reload = run(format!("kill -HUP $(cat {})", quoted_path(&folder.join("sched.lock"))));
    Ok(vec![IGNORED.in_file(format!("`resources:` lacks {}", missing.join(" and ")), corrected).then(reload)])
}

/// The attributes of a hook, as the lines of its `.HK` file. PBS saves only those that differ from the
/// default.
struct Hook(Vec<(Place, String)>);

impl Hook {
    /// Reads the attributes of the hook `name`. Returns `None` if `folder` exists and has no such hook. A missing
    /// `folder` is an error, as is a file that cannot be read.
    fn read(folder: &Path, name: &str) -> Result<Option<Self>, ReadError> {
        match lines::read(&folder.join(format!("{name}.HK"))) {
            Err(error) if error.cause.kind() == ErrorKind::NotFound && folder.is_dir() => Ok(None),
            lines => Ok(Some(Self(lines?))),
        }
    }

    /// Returns the value of an attribute, or `None` if the hook's file leaves it out, which means that it has its
    /// default.
    fn get(&self, attribute: &str) -> Option<&str> {
        Some(lines::setting(&self.0, attribute)?.1)
    }

    /// Whether the hook is enabled, which is the default.
    fn is_enabled(&self) -> bool {
        self.get("enabled") != Some("false")
    }

    /// Returns the hook's position among the hooks of an event. Lower numbers run first. An order that is missing or is
    /// not a number gives PBS's default, 1.
    fn order(&self) -> i64 {
        self.get("order").and_then(|order| order.parse().ok()).unwrap_or(1)
    }
}

/// Makes the step that runs our setup script, which creates or updates the hook.
fn run_setup_step() -> Step {
    run("gpufence config pbs | sh")
}

/// Checks that our hook in `folder` is enabled, has all our events and has the installed script; a copy that cannot be
/// read counts as outdated. If `pbs_cgroups` is enabled, checks that ours runs after it and that `pbs_cgroups` does not
/// manage devices. A missing hook of ours is a finding, but any other failure to read is an error.
fn check_hooks(host: &Host, folder: &Path) -> Result<Vec<Finding>, ReadError> {
    let (place, mut findings) = (format!("hook {HOOK}"), Vec::new());
    let ours = Hook::read(folder, HOOK)?;
    match &ours {
        None => findings.push(NO_HOOK.at(&place, "the server has no such hook", run_setup_step())),
        Some(hook) if !hook.is_enabled() => findings.push(NO_HOOK.at(
            &place,
            "it is disabled",
            qmgr_step(&format!("set hook {HOOK} enabled=true")),
        )),
        Some(hook) => {
            let events: Vec<_> = hook.get("event").unwrap_or_default().split(',').collect();
            let script = lines::text(&host.prefix.join(HOOK_FILE))?;
            if let Some(event) = EVENTS.split(',').find(|event| !events.contains(event)) {
                findings.push(OUTDATED.at(&place, format!("it lacks the event {event}"), run_setup_step()));
            } else if lines::text(&folder.join(format!("{HOOK}.PY"))).ok() != Some(script) {
                findings.push(OUTDATED.at(
                    &place,
                    "its script differs from the one that gpufence has installed on this host",
                    run_setup_step(),
                ));
            }
        }
    }
    if let Some(stock) = Hook::read(folder, STOCK_HOOK)?.filter(Hook::is_enabled) {
        if ours.is_some_and(|ours| ours.order() <= stock.order()) {
            let fix =
                qmgr_step(&format!("set hook {HOOK} order={}", stock.order().saturating_add(100).min(1000)));
            findings.push(ORDER.at(&place, format!("it does not run after {STOCK_HOOK}"), fix));
        }
        findings.extend(check_stock_hook_devices(&folder.join(format!("{STOCK_HOOK}.CF")))?);
    }
    Ok(findings)
}

/// Reports it if the server's `folder` of hooks lacks our hook for the server itself, or has it disabled.
fn check_server_hook(folder: &Path) -> Result<Vec<Finding>, ReadError> {
    let is_enabled = Hook::read(folder, SERVER_HOOK)?.is_some_and(|hook| hook.is_enabled());
    let finding =
        || OUTDATED.at(format!("hook {SERVER_HOOK}"), "it is missing or disabled", run_setup_step());
    Ok(Vec::from_iter((!is_enabled).then(finding)))
}

/// Reports a `pbs_cgroups` configuration, the JSON file at `path`, whose devices section is enabled, even if only under
/// a condition. Both hooks would then hand out the same GPUs. Fails if the file is missing, unreadable or not JSON.
fn check_stock_hook_devices(path: &Path) -> Result<Option<Finding>, ReadError> {
    let malformed = |error: serde_json::Error| ReadError { path: path.to_owned(), cause: error.into() };
    let settings: serde_json::Value = serde_json::from_str(&lines::text(path)?).map_err(malformed)?;
    let enabled = &settings["cgroup"]["devices"]["enabled"];
    // A string is a condition that enables the section on some hosts, so it counts as enabled.
    Ok((*enabled == true || enabled.is_string()).then(|| {
        let edit = r#"import json, sys; c = json.load(sys.stdin); c["cgroup"]["devices"]["enabled"] = False; print(json.dumps(c, indent=4))"#;
        let export = format!("qmgr -c 'export hook {STOCK_HOOK} application/x-config default'");
        let fix = run(format!("{export} | python3 -c '{edit}' >{STOCK_HOOK}.json"));
        let import = qmgr_step(&format!("import hook {STOCK_HOOK} application/x-config default {STOCK_HOOK}.json"));
        CLASH.at(path.display(), format!("the devices section of {STOCK_HOOK} is enabled"), fix).then(import)
    }))
}
