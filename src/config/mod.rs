//! The site's optional settings.

mod last_good;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::inventory::{Gpu, Inventory, PciAddress};
use crate::os::tree::{self, ReadError};
use crate::text::hostlist::HostList;

pub use last_good::Mistake;

pub const DEFAULT_PATH: &str = "/etc/gpufence/config.toml";

#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    #[error(transparent)]
    Unreadable(#[from] ReadError),
    #[error("{}, line {line}: {problem}", path.display())]
    Malformed { path: PathBuf, line: usize, problem: String },
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    version: Bounded<1, 1, 1>,
    withhold: Vec<GpuSelector>,
    types: BTreeMap<TypeName, TypeName>,
    pub nvidia: NvidiaConfig,
    pub health: HealthConfig,
    pub slurm: SlurmConfig,
    pub pbs: PbsConfig,
    pub lsf: LsfConfig,
    /// What is wrong with the site's file, if these settings are not from it.
    #[serde(skip)]
    pub mistake: Option<Mistake>,
}

/// When a node that gpufence has taken out of service for a passing fault is put back.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct HealthConfig {
    pub auto_resume: bool,
    resume_after_seconds: Bounded<0, 86_400, 300>,
    resumes_per_day: Bounded<1, 1000, 3>,
}

impl Default for HealthConfig {
    fn default() -> Self {
        Self {
            auto_resume: true,
            resume_after_seconds: Bounded::default(),
            resumes_per_day: Bounded::default(),
        }
    }
}

impl HealthConfig {
    /// How many seconds a fault must have stayed away.
    pub fn resume_after_seconds(&self) -> u64 {
        self.resume_after_seconds.0
    }

    pub fn resumes_per_day(&self) -> usize {
        self.resumes_per_day.0 as usize
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SlurmConfig {
    audit: bool,
    /// The exceptions to `audit`, so that all nodes can share one file.
    enforce_on: HostList,
}

impl SlurmConfig {
    /// Whether stock Slurm is left in charge of this node.
    pub fn is_audit(&self) -> bool {
        self.audit && !self.enforce_on.contains(&crate::os::host_name::short_host_name())
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct LsfConfig {
    /// Who asks LSF about jobs, if not the owner of lsf.conf.
    pub user: Option<String>,
}

/// The names of PBS resources.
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

#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct ResourceName(pub String);

impl TryFrom<String> for ResourceName {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || "_-".contains(c);
        if name.len() <= 64 && name.chars().all(is_allowed) && name.starts_with(char::is_alphabetic) {
            return Ok(Self(name));
        }
        Err(format!("{name:?} is not a resource name: use a letter, then up to 63 letters, digits and _-"))
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct NvidiaConfig {
    pub visible_devices: NvidiaNaming,
    library: Option<AbsolutePath>,
    timeout_seconds: Bounded<1, 600, 10>,
}

/// How `CUDA_VISIBLE_DEVICES` names whole GPUs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum NvidiaNaming {
    #[default]
    Index,
    Uuid,
}

impl Config {
    /// A missing file means the defaults.
    pub fn load(path: &Path) -> Result<Self, ConfigError> {
        Self::parse(&tree::read_text(path)?.unwrap_or_default(), path)
    }

    fn parse(text: &str, path: &Path) -> Result<Self, ConfigError> {
        toml::from_str(text).map_err(|error| {
            let offset = error.span().map_or(0, |span| span.start);
            ConfigError::Malformed {
                path: path.to_owned(),
                line: 1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count(),
                problem: error.message().to_owned(),
            }
        })
    }

    pub fn without_renames(&self) -> Self {
        Self { types: BTreeMap::new(), ..self.clone() }
    }

    pub fn site_type<'a>(&'a self, ours: &'a str) -> &'a str {
        let renamed = self.types.iter().find(|(name, _)| name.0.eq_ignore_ascii_case(ours));
        renamed.map_or(ours, |(_, theirs)| &theirs.0)
    }

    /// Whether the site's settings are unknown, so that these are only placeholders and no GPU job may start.
    pub fn is_unknown(&self) -> bool {
        self.mistake.as_ref().is_some_and(|mistake| !mistake.has_last_good)
    }

    /// Renames types and withholds GPUs.
    pub fn apply_to(&self, inventory: &mut Inventory) {
        inventory.warnings.extend(self.mistake.as_ref().map(Mistake::to_string));
        for gpu in &mut inventory.gpus {
            if self.is_unknown() {
                gpu.set_aside =
                    Some(format!("{DEFAULT_PATH} has a mistake, and no earlier configuration is known"));
            }
            gpu.withheld = self.withhold.iter().any(|selector| selector.matches(gpu));
            for unit in &mut gpu.units {
                unit.type_name = self.site_type(&unit.type_name).to_owned();
            }
        }
    }
}

impl NvidiaConfig {
    pub fn library(&self) -> &Path {
        self.library.as_ref().map_or(Path::new("libnvidia-ml.so.1"), |path| &path.0)
    }

    pub fn shorten_timeout(&mut self, seconds: u64) {
        self.timeout_seconds.0 = self.timeout_seconds.0.min(seconds);
    }

    pub fn timeout(&self) -> Duration {
        Duration::from_secs(self.timeout_seconds.0)
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "u64")]
struct Bounded<const MIN: u64, const MAX: u64, const DEFAULT: u64>(u64);

impl<const MIN: u64, const MAX: u64, const DEFAULT: u64> Default for Bounded<MIN, MAX, DEFAULT> {
    fn default() -> Self {
        Self(DEFAULT)
    }
}

impl<const MIN: u64, const MAX: u64, const DEFAULT: u64> TryFrom<u64> for Bounded<MIN, MAX, DEFAULT> {
    type Error = String;

    fn try_from(value: u64) -> Result<Self, String> {
        match value {
            _ if (MIN..=MAX).contains(&value) => Ok(Self(value)),
            _ if MIN == MAX => Err(format!("this release knows only {MIN}, not {value}")),
            _ => Err(format!("{value} is not between {MIN} and {MAX}")),
        }
    }
}

/// Root loads this library, so it must not depend on the working directory.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "PathBuf")]
struct AbsolutePath(PathBuf);

impl TryFrom<PathBuf> for AbsolutePath {
    type Error = String;

    fn try_from(path: PathBuf) -> Result<Self, String> {
        if path.is_absolute() { Ok(Self(path)) } else { Err(format!("{path:?} is not an absolute path")) }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "Text")]
struct TypeName(String);

/// To TOML, a bare `a100_1g.10gb` is a table with one key.
#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a type in quotes; a name with a dot needs them on the left too")]
enum Text {
    Plain(String),
}

impl TryFrom<Text> for TypeName {
    type Error = String;

    fn try_from(Text::Plain(name): Text) -> Result<Self, String> {
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || "_.+-".contains(c);
        if name.len() <= 64 && name.chars().all(is_allowed) && name.contains(char::is_alphabetic) {
            return Ok(Self(name));
        }
        Err(format!("{name:?} is not a type: use up to 64 letters, digits and _.+- with at least one letter"))
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub enum GpuSelector {
    Name(String),
    Address(PciAddress),
    Uuid(String),
}

impl GpuSelector {
    pub fn matches(&self, gpu: &Gpu) -> bool {
        match self {
            Self::Name(name) => gpu.name == *name,
            Self::Address(address) => gpu.pci == *address,
            Self::Uuid(uuid) => gpu.uuid.as_ref().is_some_and(|own| own.eq_ignore_ascii_case(uuid)),
        }
    }
}

impl std::fmt::Display for GpuSelector {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Name(text) | Self::Uuid(text) => f.write_str(text),
            Self::Address(address) => address.fmt(f),
        }
    }
}

impl TryFrom<String> for GpuSelector {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let lower = text.trim().to_ascii_lowercase();
        let after_gpu = lower.strip_prefix("gpu").unwrap_or_default();
        let is_uuid = after_gpu.len() > 16 && after_gpu.chars().all(|c| c == '-' || c.is_ascii_hexdigit());
        if is_uuid {
            Ok(Self::Uuid(lower))
        } else if let Ok(number) = after_gpu.parse::<u32>() {
            Ok(Self::Name(format!("gpu{number}")))
        } else if let Ok(address) = lower.parse() {
            Ok(Self::Address(address))
        } else {
            Err(format!("{text:?} names no GPU: use a name (gpu0), a PCI address (0000:05:00.0) or a UUID"))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::inventory::examples;

    fn parse(text: &str) -> Result<Config, String> {
        Config::parse(text, Path::new("c.toml")).map_err(|error| error.to_string())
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
            ("version = 2", "line 1: this release knows only 1, not 2"),
        ] {
            let error = parse(text).unwrap_err();
            assert!(error.contains(expected), "{error}");
        }
    }

    #[test]
    fn a_file_saved_on_windows_renames_and_withholds() {
        let text = "\u{feff}withhold = ['00000000:0B:00.0', 'GPU3']\r\n[types]\r\nH100 = 'Hopper'\r\n";
        let mut inventory = examples::mixed_node();
        parse(text).unwrap().apply_to(&mut inventory);
        let counts: Vec<_> = inventory.counts().into_iter().collect();
        assert_eq!(counts, [("Hopper", 1), ("a100_1g.10gb", 2)]);
    }
}
