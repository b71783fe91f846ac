//! Checks this node's copies of Slurm's configuration files. The controller is not contacted.

mod accounting;
mod audit;
mod daemons;
mod gres;
mod gres_conf;
mod node;
mod plugins;
mod release;

use std::path::{Path, PathBuf};
use std::time::Duration;

use gpufence::slurm::registration::Registration;
use gpufence::slurm::release::Release;
use kernel::host_name::short_host_name;

pub(crate) use plugins::FIX_ALL_FIRST;

use super::finding::{Finding, Kind, Severity, Step, advice, append, error, manual, replace, unchecked};
use super::{Host, hardware};
use crate::setup::slurm::conf::{self, ConfError};
use crate::setup::slurm::existing::{self, ExistingConfig};
use crate::setup::slurm::lines::{
    HEALTH_CHECK_SECONDS, Paths, add_to_list, find_stock_plugins, list_contains,
};

const UNREADABLE: Kind = unchecked("slurm-unreadable");
const GRES_TYPES: Kind =
    error("slurm-gres-types", "Slurm loads no GPU plugin, and GPU nodes refuse every job");
const TASK_PLUGIN: Kind = error("slurm-task-plugin", "steps have no cgroup to fence, so GPU nodes drain");
const CONSTRAIN: Kind = error("slurm-constrain-devices", "steps have no device cgroup, so GPU nodes drain");
const HEALTH: Kind =
    advice("slurm-no-health-check", "a GPU that becomes unhealthy goes on being given to jobs");
const AUDIT: Kind = advice("slurm-audit-mode", "stock Slurm is in charge, and gpufence fences nothing");

/// The command-line options of the Slurm checks.
#[derive(Default)]
pub struct Options {
    /// The node's name in Slurm, if it differs from this host's name.
    pub node: Option<String>,
    /// The slurm.conf to check, instead of the one found on this machine.
    pub slurm_conf: Option<PathBuf>,
    /// The release of Slurm to check for, instead of the installed one.
    pub release: Option<Release>,
}

/// Everything that the Slurm checks examine: this machine, and the site's Slurm configuration for it.
struct Site<'a> {
    host: &'a Host,
    existing: ExistingConfig,
    paths: Paths,
    /// Whether this node is in audit mode, in which stock Slurm hands out the GPUs and gpufence only
    /// observes.
    is_audit: bool,
    /// The release of Slurm to check for, if it is known.
    release: Option<Release>,
    /// Whether the check is for the Slurm that is installed, whose programs and plugins can then be consulted.
    is_installed: bool,
}

/// Whether this machine has a slurm.conf, or the environment names one.
pub fn is_configured() -> bool {
    existing::find_slurm_conf().is_some()
}

/// Runs all Slurm checks. If slurm.conf cannot be found, or it or gres.conf cannot be read or parsed, that is the only
/// finding. For a configless node's copy, each finding in one of its files also says to change the controller's file.
pub fn findings(host: &Host, options: &Options) -> Vec<Finding> {
    let Some(path) = options.slurm_conf.clone().or_else(existing::find_slurm_conf) else {
        return vec![UNREADABLE.at(
            "this host",
            "no slurm.conf was found",
            manual("Give its path with --slurm-conf."),
        )];
    };
    let name = options.node.clone().unwrap_or_else(short_host_name);
    let existing = match ExistingConfig::read(&path, &name) {
        Ok(existing) => existing,
        Err(error) => return vec![unreadable(&error)],
    };
    let paths = Paths { prefix: host.prefix.clone(), stock_plugins: find_stock_plugins() };
    let release = options.release.or_else(release::installed_release);
    let is_installed = release.is_some() && options.release.is_none();
    let site =
        Site { host, existing, paths, is_audit: host.machine.config.slurm.is_audit(), release, is_installed };
    let name = site.existing.node_name.as_deref().unwrap_or(&name);
    // Count unhealthy GPUs too. They are reported separately, and must not lower the `Gres=` that we recommend.
    let mut inventory = host.inventory.clone();
    inventory.gpus.iter_mut().for_each(|gpu| gpu.treat_as_healthy());

    // The fix for `Gres=` has Slurm read its files again, so it comes after all that would stop a daemon.
    let mut findings = daemons::findings(&site);
    let plugin_findings = plugins::findings(&site);
    // Slurm's commands need its plugins too, so with a mistake about those they would only repeat it.
    if findings.is_empty() && !plugin_findings.iter().any(plugins::stops_commands) {
        findings.extend(daemons::ask_slurm(&site));
    }
    findings.extend(site.check_settings());
    findings.extend(site.check_constrain_devices().unwrap_or_else(|error| Some(unreadable(&error))));
    findings.extend(plugin_findings);
    findings.extend(gres_conf::findings(&site, name, &inventory));
    findings.extend(node::findings(&site, name, &inventory));
    findings.extend(gres::finding(&site, name, &inventory));
    findings.extend(accounting::findings(&site));
    findings.extend(release::findings(&site));
    // This would only repeat another error, or prescribe lines for a wrong `Gres=`.
    if findings.iter().all(|finding| finding.kind.severity != Severity::Error) {
        findings.extend(audit::finding(&site, name, &inventory));
    }
    if path == Path::new(existing::CONFIGLESS_COPY) {
        let folder = path.with_file_name("").display().to_string();
        for finding in findings.iter_mut().filter(|finding| finding.place.starts_with(&folder)) {
            finding.fix.push(manual("This is a configless node's copy. Change the controller's file, and run `scontrol reconfigure`."));
        }
    }
    findings
}

/// Turns a failure to read or parse one of Slurm's files into a finding.
fn unreadable(error: &ConfError) -> Finding {
    match error {
        ConfError::Unreadable(error) => UNREADABLE.at(
            error.path.display(),
            &error.cause,
            manual("Make sure that the file exists and that you can read it."),
        ),
        ConfError::Malformed(place, problem) => UNREADABLE.at(place, problem, manual("Correct that line.")),
    }
}

impl Site<'_> {
    /// Makes the step that sets `key` to `value` in slurm.conf. It edits the line that sets the key, or adds
    /// a line if there is none.
    fn set_step(&self, key: &str, value: &str) -> Step {
        match self.existing.setting_line(key) {
            Some(line) => replace(&line.place, [line.with(key, value)]),
            None => append(&self.existing.path, [format!("{key}={value}")]),
        }
    }

    /// Reports a finding of `kind` unless slurm.conf's comma-separated setting `key` contains `word`.
    fn check_list_contains(&self, kind: Kind, key: &str, word: &str) -> Option<Finding> {
        let list = self.existing.setting(key);
        (!list_contains(list, word)).then(|| {
            kind.in_file(format!("{key} lacks {word}"), self.set_step(key, &add_to_list(list, word)))
        })
    }

    /// Reports it if `GresTypes` lacks `gpu`. Slurm takes no other spelling, so the fix replaces any such.
    fn check_gres_types(&self) -> Option<Finding> {
        let names = self.existing.setting("GresTypes").into_iter().flat_map(|list| list.split(','));
        let (gpus, mut others): (Vec<_>, Vec<_>) = names.partition(|name| list_contains(Some(name), "gpu"));
        others.retain(|name| !name.is_empty());
        others.push("gpu");
        let fix = self.set_step("GresTypes", &others.join(","));
        (!gpus.contains(&"gpu")).then(|| GRES_TYPES.in_file("GresTypes lacks gpu", fix))
    }

    /// Reports it if a `HealthCheckProgram` is set, but ours has not run for long since slurmd started.
    fn check_health_check_runs(&self) -> Option<Finding> {
        let (engine, program) = (&self.host.machine.engine, self.existing.setting("HealthCheckProgram")?);
        let seconds =
            self.existing.setting("HealthCheckInterval")?.parse().ok().filter(|&seconds| seconds > 0)?;
        let age = engine.age_of_health_check().or_else(|| Registration::age(engine));
        let ours = self.paths.health_program().display().to_string();
        let fix = match program == ours {
            true => {
                "Make sure that slurmd is running, and that HealthCheckNodeState includes this node's state."
                    .to_owned()
            }
            false => format!("Make your health check, {program}, also run {ours}."),
        };
        hardware::overdue_health_check(age, Duration::from_secs(seconds), &fix)
    }

    /// Checks `GresTypes`, `TaskPlugin`, `SelectType` and the health check's settings in slurm.conf, and reports audit
    /// mode. Any `HealthCheckProgram` is accepted, even if it is not ours.
    fn check_settings(&self) -> Vec<Finding> {
        let setting = |key| self.existing.setting(key);
        let mut findings = Vec::new();
        findings.extend(self.check_gres_types());
        findings.extend(self.check_list_contains(TASK_PLUGIN, "TaskPlugin", "task/cgroup"));
        findings.extend(daemons::check_select_type(self));
        if setting("HealthCheckProgram").is_none() {
            let program = self.paths.health_program().display().to_string();
            findings.push(
                HEALTH
                    .in_file("there is no HealthCheckProgram", self.set_step("HealthCheckProgram", &program)),
            );
        }
        if setting("HealthCheckInterval").is_none_or(|seconds| seconds.parse() == Ok(0)) {
            findings.push(HEALTH.in_file(
                "there is no HealthCheckInterval",
                self.set_step("HealthCheckInterval", HEALTH_CHECK_SECONDS),
            ));
        }
        findings.extend(self.check_health_check_runs());
        if self.is_audit {
            let fix = manual("When the trial is over, remove `audit = true` and restart slurmd.");
            findings.push(AUDIT.at(model::config::DEFAULT_PATH, "this node is in audit mode", fix));
        }
        findings
    }

    /// Reports a cgroup.conf that gives steps no device cgroup, because it disables `CgroupPlugin` or does not turn on
    /// `ConstrainDevices`. A missing file gives that finding too; one that cannot be read or parsed is an error.
    fn check_constrain_devices(&self) -> Result<Option<Finding>, ConfError> {
        const KEY: &str = "ConstrainDevices";
        let path = self.existing.path.with_file_name("cgroup.conf");
        let lines = conf::read(&path)?.unwrap_or_default();
        let plugin = lines.iter().rfind(|line| line.get("CgroupPlugin").is_some());
        if let Some(line) = plugin.filter(|line| list_contains(line.get("CgroupPlugin"), "disabled")) {
            let fix = replace(&line.place, [line.with("CgroupPlugin", "autodetect")]);
            return Ok(Some(CONSTRAIN.in_file("CgroupPlugin is disabled", fix)));
        }
        let is_on =
            |value: &str| ["yes", "up", "true", "1"].iter().any(|word| value.eq_ignore_ascii_case(word));
        let fix = match lines.iter().rfind(|line| line.get(KEY).is_some()) {
            Some(line) if line.get(KEY).is_some_and(is_on) => return Ok(None),
            Some(line) => replace(&line.place, [line.with(KEY, "yes")]),
            None => append(&path, [format!("{KEY}=yes")]),
        };
        Ok(Some(CONSTRAIN.in_file(format!("{KEY} is off"), fix)))
    }
}
