//! Writes the lines that a site adds to Slurm's configuration for a node.

use std::fmt;
use std::path::{Path, PathBuf};

use gpufence::slurm::gres::{self, Agreement};
use model::inventory::Inventory;
use serde::Serialize;

use super::existing::ExistingConfig;
use super::names::CompatibilitySettings;

/// The `HealthCheckInterval` that we recommend. Slurm 26.05 logs an error unless it is longer than
/// `HealthCheckTimeout`, which is 60 by default.
pub const HEALTH_CHECK_SECONDS: &str = "90";

/// The folder with gpufence's Slurm plugin, relative to the installation prefix.
const PLUGINS_UNDER_PREFIX: &str = "lib/gpufence/slurm";
/// The file name of the `gres/gpu` plugin. Slurm's own plugin and ours both have this name.
pub const PLUGIN: &str = "gres_gpu.so";
/// The placeholder that we print in `PluginDir` when Slurm's own plugins were not found.
pub const STOCK_PLUGINS_UNKNOWN: &str = "/SLURMS/OWN/PLUGIN/FOLDER";
/// The path of the systemd drop-in that we recommend for slurmd.
pub const DROP_IN: &str = "/etc/systemd/system/slurmd.service.d/gpufence.conf";

/// The lines that `gpufence config slurm` prints for a node. The field names are the keys of its JSON output.
#[derive(Debug, Serialize)]
pub struct SiteConfig {
    /// The value of `Gres=`. It is empty on a node that offers nothing.
    pub gres: String,
    /// Lines for gpufence's own configuration, which keep the site's GPU types and its choice of GPUs.
    pub config_toml: Vec<String>,
    /// The cluster-wide settings for slurm.conf.
    pub slurm_conf: Vec<String>,
    /// The settings for slurm.conf that run our health check.
    pub health_check: Vec<String>,
    /// The node's line in slurm.conf, if it is a static node.
    pub static_node: Vec<String>,
    /// The setting for slurm.conf that leaves room for dynamic nodes.
    pub dynamic_node: Vec<String>,
    /// The arguments with which slurmd starts, if the node is dynamic.
    pub slurmd_arguments: Vec<String>,
    /// The setting for slurm.conf that makes slurmdbd track each GPU type.
    pub accounting: Vec<String>,
    pub cgroup_conf: Vec<String>,
    pub plugstack_conf: Vec<String>,
    /// The systemd drop-in for slurmd.
    pub drop_in: Vec<String>,
}

/// The folders in which gpufence and Slurm are installed.
pub struct Paths {
    /// The prefix under which gpufence is installed, such as `/usr`.
    pub prefix: PathBuf,
    /// The folder with Slurm's own plugins, if it is known.
    pub stock_plugins: Option<PathBuf>,
}

impl Paths {
    /// Returns the folder with gpufence's Slurm plugin.
    pub fn our_plugins(&self) -> PathBuf {
        self.prefix.join(PLUGINS_UNDER_PREFIX)
    }

    /// Returns the value for `PluginDir`: our folder first, and then the site's other folders. If the site lists no
    /// others, Slurm's own folder follows, or the placeholder [`STOCK_PLUGINS_UNKNOWN`] if that is not known.
    fn plugin_dir(&self, existing: &ExistingConfig) -> String {
        let ours = self.our_plugins();
        let site_folders = existing.setting("PluginDir").into_iter().flat_map(|value| value.split(':'));
        let mut folders: Vec<_> = site_folders.map(Path::new).filter(|folder| *folder != ours).collect();
        if folders.is_empty() {
            folders.push(self.stock_plugins.as_deref().unwrap_or(STOCK_PLUGINS_UNKNOWN.as_ref()));
        }
        folders
            .iter()
            .fold(ours.display().to_string(), |value, folder| format!("{value}:{}", folder.display()))
    }

    /// Returns the path of the program to set as Slurm's `HealthCheckProgram`.
    pub fn health_program(&self) -> PathBuf {
        self.our_plugins().with_file_name("slurm-health")
    }

    /// Returns the line for plugstack.conf that loads our guard. It includes files by a pattern, so that it
    /// matches nothing on a host that has only the empty plugin folder.
    pub fn guard_line(&self) -> String {
        format!("include {}/*.conf", self.our_plugins().display())
    }
}

/// Returns the `Gres=` value that the node needs: the GPUs that it offers, and the site's other GRES. It is empty if
/// there are neither. A value that is already correct is returned as the site wrote it.
pub fn required_gres(inventory: &Inventory, existing: &ExistingConfig) -> String {
    if gres::compare(&existing.gres(), inventory) == Agreement::Exact {
        return existing.gres_text().to_owned();
    }
    let gpus = gres::value(inventory);
    let others = existing.gres_text().split(',').filter(|gres| gres.split(':').next() != Some("gpu"));
    [gpus.as_str()].into_iter().chain(others).filter(|gres| !gres.is_empty()).collect::<Vec<_>>().join(",")
}

impl CompatibilitySettings {
    /// Returns these settings as lines for gpufence's config.toml: `withhold`, then the `[types]` table. Either is left
    /// out if it is empty.
    pub fn toml_lines(&self) -> Vec<String> {
        let withhold = (!self.withhold.is_empty()).then(|| format!("withhold = {:?}", self.withhold));
        let types = (!self.renames.is_empty()).then(|| "[types]".to_owned());
        let renames =
            self.renames.iter().map(|(our_type, site_type)| format!("{our_type:?} = {site_type:?}"));
        withhold.into_iter().chain(types).chain(renames).collect()
    }
}

impl SiteConfig {
    /// Works out all the lines for the node called `node`, keeping the plugins, flags and other GRES that the
    /// site already has.
    pub fn new(
        inventory: &Inventory,
        node: &str,
        paths: &Paths,
        existing: &ExistingConfig,
        settings: &CompatibilitySettings,
    ) -> Self {
        let gres = required_gres(inventory, existing);
        let gres_setting = (!gres.is_empty()).then(|| format!("Gres={gres}"));
        let tracked: String = inventory.counts().keys().map(|name| format!(",gres/gpu:{name}")).collect();
        let with = |key: &str, word: &str| format!("{key}={}", add_to_list(existing.setting(key), word));
        Self {
            config_toml: settings.toml_lines(),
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

/// Adds `word` to the end of a comma-separated list of plugins or flags, unless [`list_contains`] finds it there. In
/// either case, entries that end in `none`, such as `task/none`, are dropped.
pub fn add_to_list(list: Option<&str>, word: &str) -> String {
    let words = list.into_iter().flat_map(|list| list.split(',')).filter(|own| !own.ends_with("none"));
    let added = (!list_contains(list, word)).then_some(word);
    words.chain(added).collect::<Vec<_>>().join(",")
}

/// Whether a comma-separated list of plugins or flags contains `word`. Case is ignored, and so is a plugin's kind on
/// either side, so `cgroup` and `task/cgroup` match each other. A missing list contains nothing.
pub fn list_contains(list: Option<&str>, word: &str) -> bool {
    let without_kind = |word: &str| word.rsplit('/').next().unwrap_or_default().to_ascii_lowercase();
    list.is_some_and(|list| list.split(',').any(|own| without_kind(own) == without_kind(word)))
}

/// Whether a list of TRES, such as `cpu=1,gres/gpu:a100=2`, names the GPU type `name`. Case is ignored.
pub fn names_gpu_type(list: &str, name: &str) -> bool {
    let tres = format!("gres/gpu:{name}");
    list.split([',', '=']).any(|word| word.eq_ignore_ascii_case(&tres))
}

/// Prints the lines under a heading for each file. Lines that only some sites want are commented out, so that
/// each file's part can be pasted as it is.
impl fmt::Display for SiteConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lines = |prefix: &str, lines: &[String]| {
            lines.iter().map(|line| format!("{prefix}{line}\n")).collect::<String>()
        };
        if !self.config_toml.is_empty() {
            writeln!(f, "### {}", model::config::DEFAULT_PATH)?;
            writeln!(
                f,
                "# This keeps the node's GPUs and types as Slurm has them now. The lines below depend on it."
            )?;
            writeln!(f, "{}", lines("", &self.config_toml))?;
        }
        writeln!(f, "### slurm.conf")?;
        writeln!(
            f,
            "# Merge these with the lines you have. Each folder in PluginDir must exist on every host that reads the file."
        )?;
        writeln!(
            f,
            "# If you use select/linear, change it only when the cluster has no jobs, since Slurm loses them."
        )?;
        writeln!(f, "{}", lines("", &self.slurm_conf))?;
        writeln!(
            f,
            "# This takes an unhealthy GPU out of service. If you have a HealthCheckProgram already, have it run this one."
        )?;
        writeln!(f, "{}", lines("", &self.health_check))?;
        if self.gres.is_empty() {
            writeln!(f, "# This node offers no GPUs, so its NodeName line needs no Gres=.\n")?;
        } else {
            writeln!(
                f,
                "# If slurm.conf lists the node, put this Gres= on its line, beside its CPUs and memory."
            )?;
            writeln!(f, "{}", lines("", &self.static_node))?;
        }
        writeln!(
            f,
            "# A dynamic node has no such line. For such a node, set MaxNodeCount and start slurmd like this."
        )?;
        writeln!(f, "{}#   slurmd {}\n", lines("#", &self.dynamic_node), self.slurmd_arguments.join(" "))?;
        writeln!(f, "# If you run slurmdbd, this lets you set limits and billing by type:")?;
        writeln!(f, "{}", lines("#", &self.accounting))?;
        writeln!(f, "### cgroup.conf\n{}", lines("", &self.cgroup_conf))?;
        writeln!(f, "### plugstack.conf")?;
        writeln!(f, "{}", lines("", &self.plugstack_conf))?;
        writeln!(f, "### gres.conf\n# gpufence needs no lines here, and those that you have may stay.\n")?;
        writeln!(
            f,
            "### {DROP_IN}\n# At boot, this makes slurmd wait until the GPUs and partitions in its Gres= exist."
        )?;
        writeln!(f, "{}", lines("", &self.drop_in))?;
        writeln!(
            f,
            "### commands for each node\n# Run this as root. It closes the GPUs to logins and cron, except in audit mode."
        )?;
        writeln!(f, "{}", crate::setup::logins::COMMAND)
    }
}

/// Finds the folder with Slurm's own plugins on this machine. It tries the usual library folders under the prefix of
/// each slurmd or sinfo on `PATH`, then under /usr and /usr/local, and takes the first that has `gres_gpu.so`.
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
