//! The lines that a site adds to Slurm's configuration for a node.

use std::fmt;
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::records::gres_value;
use crate::inventory::Inventory;

#[derive(Debug, Serialize)]
pub struct SiteConfig {
    /// The value of `Gres=`. Empty on a node that offers nothing.
    pub gres: String,
    pub slurm_conf: Vec<String>,
    pub health_check: Vec<String>,
    pub static_node: Vec<String>,
    pub dynamic_node: Vec<String>,
    pub slurmd_arguments: Vec<String>,
    pub accounting: Vec<String>,
    pub cgroup_conf: Vec<String>,
    pub plugstack_conf: Vec<String>,
}

impl SiteConfig {
    /// `our_plugins` is the folder with our `gres_gpu.so`, and `stock_plugins` the one with Slurm's.
    pub fn new(inventory: &Inventory, node: &str, our_plugins: &Path, stock_plugins: &Path) -> Self {
        let gres = gres_value(inventory);
        let gres_setting = (!gres.is_empty()).then(|| format!("Gres={gres}"));
        let tracked: String = inventory.counts().keys().map(|name| format!(",gres/gpu:{name}")).collect();
        Self {
            slurm_conf: vec![
                format!("PluginDir={}:{}", our_plugins.display(), stock_plugins.display()),
                "GresTypes=gpu".to_owned(),
                "SelectType=select/cons_tres".to_owned(),
                "ProctrackType=proctrack/cgroup".to_owned(),
                "TaskPlugin=task/cgroup".to_owned(),
                "PrologFlags=Contain".to_owned(),
            ],
            health_check: vec![
                format!("HealthCheckProgram={}", our_plugins.with_file_name("slurm-health").display()),
                "HealthCheckInterval=60".to_owned(),
            ],
            static_node: gres_setting.iter().map(|gres| format!("NodeName={node} {gres}")).collect(),
            dynamic_node: vec!["MaxNodeCount=1024".to_owned()],
            slurmd_arguments: ["-Z".to_owned()]
                .into_iter()
                .chain(gres_setting.into_iter().flat_map(|gres| ["--conf".to_owned(), gres]))
                .collect(),
            accounting: vec![format!("AccountingStorageTRES=gres/gpu{tracked}")],
            cgroup_conf: vec!["ConstrainDevices=yes".to_owned()],
            plugstack_conf: vec![format!("required {}", our_plugins.join("gres_gpu.so").display())],
            gres,
        }
    }
}

/// What only some sites want is commented out, so that each file's part can be pasted as it is.
impl fmt::Display for SiteConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lines = |prefix: &str, lines: &[String]| {
            lines.iter().map(|line| format!("{prefix}{line}\n")).collect::<String>()
        };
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
        writeln!(f, "### plugstack.conf\n# Submit hosts load this too, so install gpufence there as well.")?;
        writeln!(f, "{}", lines("", &self.plugstack_conf))?;
        writeln!(f, "### gres.conf\n# GPUs need nothing here. Remove AutoDetect= and Name=gpu lines.")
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
        .find(|folder| folder.join("gres_gpu.so").exists())
}
