//! The layout of `/etc/gpufence/config.toml`: the node's settings, and a section for each scheduler.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use engine::Engine;
use engine::config_file::{self, ConfigError};
use kernel::host_name::short_host_name;
use model::config::{
    AmdConfig, Bounded, DEFAULT_PATH, GpuSelector, HealthConfig, NodeConfig, NvidiaConfig, TypeName,
};
use serde::Deserialize;

use crate::slurm::hostlist::HostList;

/// All of a site's settings.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(from = "File")]
pub struct Config {
    pub node: NodeConfig,
    pub slurm: SlurmConfig,
    pub pbs: PbsConfig,
    pub lsf: LsfConfig,
    pub logins: LoginsConfig,
    pub usage: UsageConfig,
}

/// The keys and sections of the file. Any other key is a mistake.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct File {
    version: Bounded<1, 1, 1>,
    withhold: Vec<GpuSelector>,
    types: BTreeMap<TypeName, TypeName>,
    nvidia: NvidiaConfig,
    amd: AmdConfig,
    health: HealthConfig,
    slurm: SlurmConfig,
    pbs: PbsConfig,
    lsf: LsfConfig,
    logins: LoginsConfig,
    usage: UsageConfig,
}

impl From<File> for Config {
    fn from(
        File { version: _, withhold, types, nvidia, amd, health, slurm, pbs, lsf, logins, usage }: File,
    ) -> Self {
        Self {
            node: NodeConfig { withhold, types, nvidia, amd, health, mistake: None },
            slurm,
            pbs,
            lsf,
            logins,
            usage,
        }
    }
}

impl Config {
    /// Whether users may open the GPUs outside a job: the site has said so, or gpufence does not enforce on this node.
    pub fn leaves_logins_open(&self) -> bool {
        self.logins.open || self.slurm.is_audit()
    }

    /// Reads the file at `path`, and fails if it cannot be read or has a mistake. A missing file gives the defaults.
    pub fn load(path: &Path) -> Result<Self, ConfigError> {
        config_file::load(path)
    }

    /// Reads the site's file, and saves a copy of a good one if it may. While the file has a mistake or cannot be read,
    /// this notes that in `node.mistake` and returns the copy's settings, or placeholders if there is no copy.
    pub fn of_site(engine: &Engine) -> Self {
        let (mut config, mistake): (Self, _) = engine.load_config_or_last_good(DEFAULT_PATH.as_ref());
        config.node.mistake = mistake;
        config
    }

    /// Whether the scheduler is to be told what jobs have used. It is not while the site's settings are unknown, and in
    /// audit mode only if the site says so.
    pub fn tells_scheduler_of_usage(&self) -> bool {
        self.usage.tell_scheduler.unwrap_or_else(|| !self.slurm.is_audit()) && !self.node.is_unknown()
    }
}

/// The `[logins]` section.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct LoginsConfig {
    /// Whether the site wants the GPUs left open.
    pub open: bool,
    /// The site's other systemd services that run users' processes, such as `xrdp`.
    pub services: Vec<String>,
}

/// The `[slurm]` section.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SlurmConfig {
    audit: bool,
    /// The nodes on which `audit` does not apply, so that all nodes can share one file.
    enforce_on: HostList,
    hold_gpus: Option<bool>,
    /// What the site needs in the request for a hold, such as `--account=admin`.
    pub hold_options: Vec<String>,
}

impl SlurmConfig {
    /// Whether a GPU that is drained or unhealthy is held, so that the node's others go on. If not, the node drains.
    pub fn holds_gpus(&self) -> bool {
        self.hold_gpus.unwrap_or(true)
    }

    /// Whether the settings ask for audit mode on this node, in which stock Slurm stays in charge and gpufence only
    /// logs. They do if `audit` is set and `enforce_on` lacks the short host name.
    pub fn is_audit(&self) -> bool {
        self.audit && !self.enforce_on.contains(&short_host_name())
    }
}

/// The `[lsf]` section.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct LsfConfig {
    /// The user as whom the service asks LSF about jobs, if that is not the owner of lsf.conf.
    pub user: Option<String>,
    /// The types of which a job gets units when it asks for LSF's own GPUs, as with `bsub -gpu`.
    pub gpu_types: Vec<TypeName>,
    /// How long the service waits for `bjobs` to show a job that is starting.
    pub lag_seconds: Bounded<0, 310, 30>,
    /// Which of a job's messages gets its usage note.
    pub message_index: Bounded<1, 1023, 19>,
}

impl LsfConfig {
    /// Returns `lag_seconds` as a duration.
    pub fn lag(&self) -> Duration {
        Duration::from_secs(self.lag_seconds.get())
    }
}

/// The `[usage]` section, which concerns `gpufence monitor`.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct UsageConfig {
    interval_seconds: Bounded<1, 120, 10>,
    /// Whether each job's figures go into the scheduler's record of it, where other users may be able to read them.
    tell_scheduler: Option<bool>,
}

impl UsageConfig {
    /// Returns the time between two regular samples.
    pub fn interval(&self) -> Duration {
        Duration::from_secs(self.interval_seconds.get())
    }
}

/// The `[pbs]` section, which names the resources that count GPUs and give their type.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct PbsConfig {
    pub count_resource: ResourceName,
    pub type_resource: ResourceName,
}

impl Default for PbsConfig {
    fn default() -> Self {
        Self {
            count_resource: ResourceName("ngpus".to_owned()),
            type_resource: ResourceName("gpu_model".to_owned()),
        }
    }
}

/// A name that PBS accepts for a resource.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct ResourceName(pub String);

/// A text that PBS would not accept as the name of a resource.
#[derive(Debug, thiserror::Error)]
#[error(
    "{0:?} is not a resource name: use a letter, and then up to 63 letters, digits, underscores and hyphens"
)]
pub struct InvalidResourceName(String);

impl TryFrom<String> for ResourceName {
    type Error = InvalidResourceName;

    fn try_from(name: String) -> Result<Self, InvalidResourceName> {
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || "_-".contains(c);
        let is_valid =
            name.len() <= 64 && name.chars().all(is_allowed) && name.starts_with(char::is_alphabetic);
        if is_valid { Ok(Self(name)) } else { Err(InvalidResourceName(name)) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use model::examples;

    fn parse(text: &str) -> Result<Config, ConfigError> {
        config_file::parse(text, Path::new("c.toml"))
    }

    #[test]
    fn mistakes_name_their_line() {
        for (text, expected) in [
            ("# note\nwithold = []", "c.toml, line 2: unknown field `withold`"),
            ("[nvidia]\n\nlibary = '/x'", "c.toml, line 3: unknown field `libary`"),
            ("[nvidia]\nlibrary = 'x.so'", "line 2: \"x.so\" is not an absolute path"),
            ("[nvidia]\ntimeout_seconds = 0", "line 2: 0 is not between 1 and 600"),
            ("withhold = ['gpu0p1']", "line 1: \"gpu0p1\" names no GPU"),
            ("[types]\nt4 = 'a:b'", "line 2: \"a:b\" is not a type"),
            ("[types]\na100_1g.10gb = 'x'", "line 2: expected a type in quotes; a name with a dot"),
            ("[slurm]\nenforce_on = 'n[1-'", "line 2: `n[1-` is not a list"),
            ("[amd]\nvisible_devices = 'cuda'", "line 2: unknown variant `cuda`, expected `rocr` or `hip`"),
            ("version = 2", "line 1: this release knows only 1, not 2"),
        ] {
            let error = parse(text).unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }

    #[test]
    fn a_file_saved_on_windows_renames_and_withholds() {
        let text = "\u{feff}withhold = ['00000000:0B:00.0', 'GPU3']\r\n[types]\r\nH100 = 'Hopper'\r\n";
        let mut inventory = examples::mixed_node();
        parse(text).unwrap().node.apply_to(&mut inventory);
        let counts: Vec<_> = inventory.counts().into_iter().collect();
        assert_eq!(counts, [("Hopper", 1), ("a100_1g.10gb", 2)]);
    }
}
