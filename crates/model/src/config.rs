//! The site's settings that concern the node itself. Each scheduler's adapter has its own beside them.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::grant::{AmdMask, MaskStyle};
use crate::health::Severities;
use crate::inventory::{Gpu, Inventory, PciAddress};

/// Where a site keeps its settings. The file is optional.
pub const DEFAULT_PATH: &str = "/etc/gpufence/config.toml";

/// Which GPUs are offered, what their types are called, how NVML is asked, and when an outage ends.
#[derive(Clone, Debug, Default)]
pub struct NodeConfig {
    /// The GPUs that no new job may have.
    pub withhold: Vec<GpuSelector>,
    /// The site's own name for each type that it has renamed.
    pub types: BTreeMap<TypeName, TypeName>,
    pub nvidia: NvidiaConfig,
    pub amd: AmdConfig,
    pub health: HealthConfig,
    /// What is wrong with the site's file, if these settings are not from it.
    pub mistake: Option<Mistake>,
}

impl NodeConfig {
    /// Returns the site's name for the type that gpufence calls `ours`, or `ours` itself if the site has not renamed
    /// it. The lookup ignores case.
    pub fn site_type<'a>(&'a self, ours: &'a str) -> &'a str {
        let renamed = self.types.iter().find(|(name, _)| name.0.eq_ignore_ascii_case(ours));
        renamed.map_or(ours, |(_, theirs)| &theirs.0)
    }

    /// Returns the site's choices for the variables that name a task's GPUs.
    pub fn mask_style(&self) -> MaskStyle {
        MaskStyle { nvidia: self.nvidia.visible_devices, amd: self.amd.visible_devices }
    }

    /// Whether the site's settings are unknown. These are then only placeholders, and no GPU job may start.
    pub fn is_unknown(&self) -> bool {
        self.mistake.as_ref().is_some_and(|mistake| mistake.fallback == Fallback::Nothing)
    }

    /// Renames the types in `inventory`, marks the GPUs that are withheld or open MIG's `monitor`, and adds any
    /// mistake in the site's file to the warnings. If the settings are unknown, it also sets every GPU aside.
    pub fn apply_to(&self, inventory: &mut Inventory) {
        inventory.warnings.extend(self.mistake.as_ref().map(Mistake::to_string));
        inventory.set_mig_monitor_open(self.nvidia.mig_monitor);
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

/// Why the site's file is not used, and what is used in its place.
#[derive(Clone, Debug)]
pub struct Mistake {
    pub description: String,
    pub fallback: Fallback,
}

/// What stands in for a file with a mistake. The defaults never do, since they would offer withheld GPUs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fallback {
    LastGoodCopy,
    Nothing,
}

impl fmt::Display for Mistake {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let effect = match self.fallback {
            Fallback::LastGoodCopy => "the last good configuration stays in use",
            Fallback::Nothing => {
                "no earlier configuration is known, so no GPU job starts until the file is corrected"
            }
        };
        write!(f, "{}; {effect}", self.description)
    }
}

/// The `[health]` section: what counts as a fault, and when gpufence puts back a node that it has taken out of service
/// for a passing fault.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct HealthConfig {
    /// Whether the node is put back without a person.
    pub auto_resume: bool,
    /// How long the fault must have stayed away.
    pub resume_after_seconds: Bounded<0, 86_400, 300>,
    /// How often the node is put back in 24 hours before it is left to a person.
    pub resumes_per_day: Bounded<1, 1000, 3>,
    pub severity: Severities,
}

impl Default for HealthConfig {
    fn default() -> Self {
        Self {
            auto_resume: true,
            resume_after_seconds: Bounded::default(),
            resumes_per_day: Bounded::default(),
            severity: Severities::default(),
        }
    }
}

/// The `[nvidia]` section.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct NvidiaConfig {
    pub visible_devices: NvidiaNaming,
    /// Whether a job that holds a MIG instance may open the `monitor` capability.
    pub mig_monitor: bool,
    library: Option<AbsolutePath>,
    timeout_seconds: Bounded<1, 600, 10>,
}

impl NvidiaConfig {
    /// Returns the NVML library to load: the site's path, or else the name that the system's loader looks up.
    pub fn library(&self) -> &Path {
        self.library.as_ref().map_or(Path::new("libnvidia-ml.so.1"), |path| &path.0)
    }

    /// Returns how long NVML may take to answer.
    pub fn timeout(&self) -> Duration {
        Duration::from_secs(self.timeout_seconds.0)
    }

    /// Lowers NVML's timeout to `seconds`, unless it is shorter already.
    pub fn shorten_timeout(&mut self, seconds: u64) {
        self.timeout_seconds.0 = self.timeout_seconds.0.min(seconds);
    }
}

/// How `CUDA_VISIBLE_DEVICES` names whole GPUs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum NvidiaNaming {
    #[default]
    Index,
    Uuid,
}

/// The `[amd]` section.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AmdConfig {
    pub visible_devices: AmdMask,
}

/// A value that a setting does not allow.
#[derive(Debug, thiserror::Error)]
pub enum InvalidSetting {
    #[error("this release knows only {known}, not {found}, as the version of this file")]
    UnknownVersion { found: u64, known: u64 },
    #[error("{value} is not between {min} and {max}")]
    OutOfRange { value: u64, min: u64, max: u64 },
    #[error("{0:?} is not an absolute path")]
    RelativePath(PathBuf),
    #[error("{0:?} is not a type: use up to 64 letters, digits and _.+- with at least one letter")]
    TypeName(String),
    #[error("{0:?} names no GPU: use a name (gpu0), a PCI address (0000:05:00.0) or a UUID")]
    GpuSelector(String),
    #[error("{name:?} is not a health rule: use an Xid such as xid_109, or one of {known}")]
    Rule { name: String, known: String },
    #[error("{0:?} is not a severity: use \"fault\", \"warning\" or \"off\"")]
    Severity(String),
}

/// A number that a site may set between `MIN` and `MAX`, and that is `DEFAULT` if it does not.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "u64")]
pub struct Bounded<const MIN: u64, const MAX: u64, const DEFAULT: u64>(u64);

impl<const MIN: u64, const MAX: u64, const DEFAULT: u64> Bounded<MIN, MAX, DEFAULT> {
    /// Returns the number.
    pub fn get(self) -> u64 {
        self.0
    }
}

impl<const MIN: u64, const MAX: u64, const DEFAULT: u64> Default for Bounded<MIN, MAX, DEFAULT> {
    fn default() -> Self {
        Self(DEFAULT)
    }
}

impl<const MIN: u64, const MAX: u64, const DEFAULT: u64> TryFrom<u64> for Bounded<MIN, MAX, DEFAULT> {
    type Error = InvalidSetting;

    fn try_from(value: u64) -> Result<Self, InvalidSetting> {
        match value {
            _ if (MIN..=MAX).contains(&value) => Ok(Self(value)),
            _ if MIN == MAX => Err(InvalidSetting::UnknownVersion { found: value, known: MIN }),
            _ => Err(InvalidSetting::OutOfRange { value, min: MIN, max: MAX }),
        }
    }
}

/// A path that does not depend on the working directory, as that of a library which root loads must not.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "PathBuf")]
struct AbsolutePath(PathBuf);

impl TryFrom<PathBuf> for AbsolutePath {
    type Error = InvalidSetting;

    fn try_from(path: PathBuf) -> Result<Self, InvalidSetting> {
        if path.is_absolute() { Ok(Self(path)) } else { Err(InvalidSetting::RelativePath(path)) }
    }
}

/// The name of a type of unit, in a form that every scheduler accepts.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "QuotedText")]
pub struct TypeName(String);

impl TypeName {
    /// Whether this is `type_name`, in any letter case.
    pub fn is(&self, type_name: &str) -> bool {
        self.0.eq_ignore_ascii_case(type_name)
    }
}

/// A string with a helpful error for anything else. To TOML, a bare `a100_1g.10gb` is a table with one key.
#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a type in quotes; a name with a dot needs them on the left too")]
enum QuotedText {
    Plain(String),
}

impl TryFrom<QuotedText> for TypeName {
    type Error = InvalidSetting;

    fn try_from(QuotedText::Plain(name): QuotedText) -> Result<Self, InvalidSetting> {
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || "_.+-".contains(c);
        let is_valid = name.len() <= 64 && name.chars().all(is_allowed) && name.contains(char::is_alphabetic);
        if is_valid { Ok(Self(name)) } else { Err(InvalidSetting::TypeName(name)) }
    }
}

/// One of the ways in which an administrator can name a GPU.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub enum GpuSelector {
    Name(String),
    Address(PciAddress),
    Uuid(String),
}

impl GpuSelector {
    /// Whether this selector names `gpu`.
    pub fn matches(&self, gpu: &Gpu) -> bool {
        match self {
            Self::Name(name) => gpu.name == *name,
            Self::Address(address) => gpu.pci == *address,
            Self::Uuid(uuid) => gpu.uuid.as_ref().is_some_and(|own| own.eq_ignore_ascii_case(uuid)),
        }
    }
}

impl fmt::Display for GpuSelector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(text) | Self::Uuid(text) => f.write_str(text),
            Self::Address(address) => address.fmt(f),
        }
    }
}

impl TryFrom<String> for GpuSelector {
    type Error = InvalidSetting;

    fn try_from(text: String) -> Result<Self, InvalidSetting> {
        let lower = text.trim().to_ascii_lowercase();
        let after_gpu = lower.strip_prefix("gpu").unwrap_or_default();
        let is_uuid = after_gpu.len() > 16 && after_gpu.chars().all(|c| c == '-' || c.is_ascii_hexdigit());
        if is_uuid {
            Ok(Self::Uuid(lower))
        } else if let Ok(number) = after_gpu.parse::<u32>() {
            Ok(Self::Name(format!("gpu{number}")))
        } else {
            lower.parse().map(Self::Address).map_err(|_| InvalidSetting::GpuSelector(text))
        }
    }
}
