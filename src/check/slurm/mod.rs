//! Slurm's configuration files, as this node has them. The controller is not asked.

mod accounting;
mod gres;
mod plugins;
mod release;

use std::path::{Path, PathBuf};

use super::Subject;
use super::finding::{Finding, Kind, Step, advice, append, error, other, replace, unchecked};
use crate::slurm::release::Release;
use crate::slurm::site::conf::{self, ConfError};
use crate::slurm::site::existing::{self, Existing};
use crate::slurm::site::lines::{HEALTH_CHECK_SECONDS, Paths, find_stock_plugins, has_word, with_word};
use crate::text::hostlist;

const UNREADABLE: Kind = unchecked("slurm-unreadable");
const GRES_TYPES: Kind =
    error("slurm-gres-types", "Slurm loads no GPU plugin, and GPU nodes refuse every job");
const TASK_PLUGIN: Kind = error("slurm-task-plugin", "steps have no cgroup to fence, so GPU nodes drain");
const CONSTRAIN: Kind = error("slurm-constrain-devices", "steps have no device cgroup, so GPU nodes drain");
const SELECT: Kind = advice("slurm-select-type", "`--gpus` and its kin are refused");
const HEALTH: Kind =
    advice("slurm-no-health-check", "a GPU that becomes unhealthy goes on being given to jobs");
const AUDIT: Kind = advice("slurm-audit-mode", "stock Slurm is in charge, and gpufence fences nothing");

#[derive(Default)]
pub struct Options {
    /// The node's name in Slurm, if it is not this host's.
    pub node: Option<String>,
    pub slurm_conf: Option<PathBuf>,
    /// In place of the installed one.
    pub release: Option<Release>,
}

struct Site<'a> {
    subject: &'a Subject,
    existing: Existing,
    paths: Paths,
    is_audit: bool,
}

pub fn is_here() -> bool {
    existing::find().is_some()
}

pub fn findings(subject: &Subject, options: &Options) -> Vec<Finding> {
    let Some(path) = options.slurm_conf.clone().or_else(existing::find) else {
        return vec![UNREADABLE.at(
            "this host",
            "no slurm.conf was found",
            other("Name it with --slurm-conf."),
        )];
    };
    let name = options.node.clone().unwrap_or_else(hostlist::short_host_name);
    let existing = match Existing::read(&path, &name) {
        Ok(existing) => existing,
        Err(error) => return vec![unreadable(&error)],
    };
    let paths = Paths { prefix: subject.prefix.clone(), stock_plugins: find_stock_plugins() };
    let site = Site { subject, existing, paths, is_audit: subject.node.config.slurm.is_audit() };

    let mut findings = site.settings();
    findings.extend(site.constrains_devices().unwrap_or_else(|error| Some(unreadable(&error))));
    findings.extend(plugins::findings(&site));
    findings.extend(gres::findings(&site, &name));
    findings.extend(accounting::findings(&site));
    findings.extend(release::findings(&site, options.release));
    if path == Path::new(existing::CACHE) {
        let folder = path.with_file_name("").display().to_string();
        for finding in findings.iter_mut().filter(|finding| finding.place.starts_with(&folder)) {
            finding.cure.push(other("This is a configless node's copy. Change the controller's file, and run `scontrol reconfigure`."));
        }
    }
    findings
}

fn unreadable(error: &ConfError) -> Finding {
    match error {
        ConfError::Unreadable(error) => {
            UNREADABLE.at(error.path.display(), &error.cause, other("Make it readable."))
        }
        ConfError::Malformed(place, problem) => UNREADABLE.at(place, problem, other("Correct that line.")),
    }
}

impl Site<'_> {
    /// The edit of slurm.conf that gives `key` this value.
    fn set(&self, key: &str, value: &str) -> Step {
        match self.existing.line_of(key) {
            Some(line) => replace(&line.place, [line.with(key, value)]),
            None => append(&self.existing.path, [format!("{key}={value}")]),
        }
    }

    fn require_word(&self, kind: Kind, key: &str, word: &str) -> Option<Finding> {
        let list = self.existing.setting(key);
        (!has_word(list, word))
            .then(|| kind.in_file(format!("{key} lacks {word}"), self.set(key, &with_word(list, word))))
    }

    fn settings(&self) -> Vec<Finding> {
        let setting = |key| self.existing.setting(key);
        let mut findings = Vec::new();
        findings.extend(self.require_word(GRES_TYPES, "GresTypes", "gpu"));
        findings.extend(self.require_word(TASK_PLUGIN, "TaskPlugin", "task/cgroup"));
        if setting("SelectType").is_some() && !has_word(setting("SelectType"), "cons_tres") {
            findings.push(
                SELECT.in_file(
                    "SelectType is not select/cons_tres",
                    self.set("SelectType", "select/cons_tres"),
                ),
            );
        }
        if setting("HealthCheckProgram").is_none() {
            let program = self.paths.health_program().display().to_string();
            findings.push(
                HEALTH.in_file("there is no HealthCheckProgram", self.set("HealthCheckProgram", &program)),
            );
        }
        if setting("HealthCheckInterval").is_none_or(|seconds| seconds.parse() == Ok(0)) {
            findings.push(HEALTH.in_file(
                "there is no HealthCheckInterval",
                self.set("HealthCheckInterval", HEALTH_CHECK_SECONDS),
            ));
        }
        if self.is_audit {
            let cure = other("When the trial is over, remove `audit = true` and restart slurmd.");
            findings.push(AUDIT.at(crate::config::DEFAULT_PATH, "this node is in audit mode", cure));
        }
        findings
    }

    fn constrains_devices(&self) -> Result<Option<Finding>, ConfError> {
        const KEY: &str = "ConstrainDevices";
        let path = self.existing.path.with_file_name("cgroup.conf");
        let lines = conf::read(&path)?.unwrap_or_default();
        let plugin = lines.iter().rfind(|line| line.get("CgroupPlugin").is_some());
        if let Some(line) = plugin.filter(|line| has_word(line.get("CgroupPlugin"), "disabled")) {
            let cure = replace(&line.place, [line.with("CgroupPlugin", "autodetect")]);
            return Ok(Some(CONSTRAIN.in_file("CgroupPlugin is disabled", cure)));
        }
        let is_on =
            |value: &str| ["yes", "up", "true", "1"].iter().any(|word| value.eq_ignore_ascii_case(word));
        let cure = match lines.iter().rfind(|line| line.get(KEY).is_some()) {
            Some(line) if line.get(KEY).is_some_and(is_on) => return Ok(None),
            Some(line) => replace(&line.place, [line.with(KEY, "yes")]),
            None => append(&path, [format!("{KEY}=yes")]),
        };
        Ok(Some(CONSTRAIN.in_file(format!("{KEY} is off"), cure)))
    }
}
