//! The lines that a site adds to Slurm's configuration for a node.

use std::fmt;
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::existing::Existing;
use super::names::Kept;
use crate::inventory::Inventory;
use crate::slurm::gres::{self, Agreement};

/// Slurm 26.05 logs an error unless this is longer than `HealthCheckTimeout`, which is 60 by default.
pub const HEALTH_CHECK_SECONDS: &str = "90";

pub const PLUGINS_UNDER_PREFIX: &str = "lib/gpufence/slurm";
pub const PLUGIN: &str = "gres_gpu.so";
pub const STOCK_PLUGINS_UNKNOWN: &str = "/SLURMS/OWN/PLUGIN/FOLDER";
const DROP_IN: &str = "/etc/systemd/system/slurmd.service.d/gpufence.conf";

#[derive(Debug, Serialize)]
pub struct SiteConfig {
    /// The value of `Gres=`. Empty on a node that offers nothing.
    pub gres: String,
    pub config_toml: Vec<String>,
    pub slurm_conf: Vec<String>,
    pub health_check: Vec<String>,
    pub static_node: Vec<String>,
    pub dynamic_node: Vec<String>,
    pub slurmd_arguments: Vec<String>,
    pub accounting: Vec<String>,
    pub cgroup_conf: Vec<String>,
    pub plugstack_conf: Vec<String>,
    pub drop_in: Vec<String>,
}

/// Where gpufence and Slurm are installed.
pub struct Paths {
    pub prefix: PathBuf,
    pub stock_plugins: Option<PathBuf>,
}

impl Paths {
    pub fn our_plugins(&self) -> PathBuf {
        self.prefix.join(PLUGINS_UNDER_PREFIX)
    }

    /// Ours first, then those that the site has.
    pub fn plugin_dir(&self, existing: &Existing) -> String {
        let ours = self.our_plugins();
        let theirs = existing.setting("PluginDir").into_iter().flat_map(|value| value.split(':'));
        let mut folders: Vec<_> = theirs.map(Path::new).filter(|folder| *folder != ours).collect();
        if folders.is_empty() {
            folders.push(self.stock_plugins.as_deref().unwrap_or(STOCK_PLUGINS_UNKNOWN.as_ref()));
        }
        folders
            .iter()
            .fold(ours.display().to_string(), |value, folder| format!("{value}:{}", folder.display()))
    }

    pub fn health_program(&self) -> PathBuf {
        self.our_plugins().with_file_name("slurm-health")
    }

    /// It matches nothing on a host that has only the empty folder.
    pub fn guard_line(&self) -> String {
        format!("include {}/*.conf", self.our_plugins().display())
    }
}

/// The node's `Gres=` as it must be, with the site's other GRES.
pub fn gres_value(inventory: &Inventory, existing: &Existing) -> String {
    if gres::compare(&existing.gres(), inventory) == Agreement::Exact {
        return existing.gres_text().to_owned();
    }
    let gpus = gres::value(inventory);
    let others = existing.gres_text().split(',').filter(|gres| gres.split(':').next() != Some("gpu"));
    [gpus.as_str()].into_iter().chain(others).filter(|gres| !gres.is_empty()).collect::<Vec<_>>().join(",")
}

impl Kept {
    pub fn toml(&self) -> Vec<String> {
        let withhold = (!self.withhold.is_empty()).then(|| format!("withhold = {:?}", self.withhold));
        let types = (!self.renames.is_empty()).then(|| "[types]".to_owned());
        let renames = self.renames.iter().map(|(ours, theirs)| format!("{ours:?} = {theirs:?}"));
        withhold.into_iter().chain(types).chain(renames).collect()
    }
}

impl SiteConfig {
    pub fn new(inventory: &Inventory, node: &str, paths: &Paths, existing: &Existing, kept: &Kept) -> Self {
        let gres = gres_value(inventory, existing);
        let gres_setting = (!gres.is_empty()).then(|| format!("Gres={gres}"));
        let tracked: String = inventory.counts().keys().map(|name| format!(",gres/gpu:{name}")).collect();
        let with = |key: &str, word: &str| format!("{key}={}", with_word(existing.setting(key), word));
        Self {
            config_toml: kept.toml(),
            slurm_conf: vec![
                format!("PluginDir={}", paths.plugin_dir(existing)),
                with("GresTypes", "gpu"),
                "SelectType=select/cons_tres".to_owned(),
                "ProctrackType=proctrack/cgroup".to_owned(),
                with("TaskPlugin", "task/cgroup"),
                with("PrologFlags", "Contain"),
            ],
            health_check: vec![
                format!("HealthCheckProgram={}", paths.health_program().display()),
                format!("HealthCheckInterval={HEALTH_CHECK_SECONDS}"),
            ],
            static_node: gres_setting.iter().map(|gres| format!("NodeName={node} {gres}")).collect(),
            dynamic_node: vec!["MaxNodeCount=1024".to_owned()],
            slurmd_arguments: ["-Z".to_owned()]
                .into_iter()
                .chain(gres_setting.into_iter().flat_map(|gres| ["--conf".to_owned(), gres]))
                .collect(),
            accounting: vec![format!("AccountingStorageTRES=gres/gpu{tracked}")],
            cgroup_conf: vec!["ConstrainDevices=yes".to_owned()],
            plugstack_conf: vec![paths.guard_line()],
            drop_in: vec![
                "[Service]".to_owned(),
                format!(
                    "ExecStartPre=-{}/bin/gpufence slurm-wait --timeout 120 -- $SLURMD_OPTIONS",
                    paths.prefix.display()
                ),
                "TimeoutStartSec=210".to_owned(),
                "Delegate=yes".to_owned(),
            ],
            gres,
        }
    }
}

/// Adds `word` to a list of plugins or flags, unless it is there.
pub fn with_word(list: Option<&str>, word: &str) -> String {
    let words = list.into_iter().flat_map(|list| list.split(',')).filter(|own| !own.ends_with("none"));
    let added = (!has_word(list, word)).then_some(word);
    words.chain(added).collect::<Vec<_>>().join(",")
}

/// A plugin may be named without its kind, as `cgroup` for `task/cgroup`.
pub fn has_word(list: Option<&str>, word: &str) -> bool {
    let short = |word: &str| word.rsplit('/').next().unwrap_or_default().to_ascii_lowercase();
    list.is_some_and(|list| list.split(',').any(|own| short(own) == short(word)))
}

/// What only some sites want is commented out, so that each file's part can be pasted as it is.
impl fmt::Display for SiteConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lines = |prefix: &str, lines: &[String]| {
            lines.iter().map(|line| format!("{prefix}{line}\n")).collect::<String>()
        };
        if !self.config_toml.is_empty() {
            writeln!(f, "### {}", crate::config::DEFAULT_PATH)?;
            writeln!(
                f,
                "# This keeps the node's GPUs and types as Slurm has them now. The lines below count on it."
            )?;
            writeln!(f, "{}", lines("", &self.config_toml))?;
        }
        writeln!(f, "### slurm.conf")?;
        writeln!(
            f,
            "# Merge these with the lines you have. Both folders must exist on every host that reads the file."
        )?;
        writeln!(f, "{}", lines("", &self.slurm_conf))?;
        writeln!(
            f,
            "# This drains a node whose GPU is unhealthy. If you have such a program, call ours from it."
        )?;
        writeln!(f, "{}", lines("", &self.health_check))?;
        if self.gres.is_empty() {
            writeln!(f, "# This node offers no GPUs, so its NodeName line needs no Gres=.\n")?;
        } else {
            writeln!(f, "# A static node: put this Gres= on its line, beside its CPUs and memory.")?;
            writeln!(f, "{}", lines("", &self.static_node))?;
        }
        writeln!(
            f,
            "# A dynamic node has no such line. Leave room for it here, and start its slurmd like this."
        )?;
        writeln!(f, "{}#   slurmd {}\n", lines("#", &self.dynamic_node), self.slurmd_arguments.join(" "))?;
        writeln!(f, "# With slurmdbd, for limits and billing by type:")?;
        writeln!(f, "{}", lines("#", &self.accounting))?;
        writeln!(f, "### cgroup.conf\n{}", lines("", &self.cgroup_conf))?;
        writeln!(f, "### plugstack.conf")?;
        writeln!(f, "{}", lines("", &self.plugstack_conf))?;
        writeln!(f, "### gres.conf\n# GPUs need nothing here, and what you have may stay.\n")?;
        writeln!(f, "### {DROP_IN}\n# At boot, this holds slurmd back until the configured units exist.")?;
        write!(f, "{}", lines("", &self.drop_in))
    }
}

/// Where the Slurm on this machine keeps its plugins: under the prefix of its programs on `PATH`,
/// or where distributions put them.
pub fn find_stock_plugins() -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let with_slurm = std::env::split_paths(&path)
        .filter(|folder| ["slurmd", "sinfo"].iter().any(|name| folder.join(name).exists()));
    let prefixes = with_slurm
        .filter_map(|folder| Some(folder.parent()?.to_owned()))
        .chain(["/usr".into(), "/usr/local".into()]);
    let multiarch = format!("lib/{}-linux-gnu", std::env::consts::ARCH);
    let below = [
        format!("{multiarch}/slurm-wlm"),
        format!("{multiarch}/slurm"),
        "lib64/slurm".to_owned(),
        "lib/slurm".to_owned(),
    ];
    prefixes
        .flat_map(|prefix| below.clone().map(|below| prefix.join(below)))
        .find(|folder| folder.join(PLUGIN).exists())
}
