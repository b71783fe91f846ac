//! Device files and their numbers.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use serde::{Deserialize, Serialize};

pub const DRM_MAJOR: u32 = 226;
pub const NVIDIA_MAJOR: u32 = 195;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct DeviceNumber {
    pub major: u32,
    pub minor: u32,
}

impl DeviceNumber {
    /// The number of the character device at `path`, if there is one. A fence does not hide it.
    pub fn of(path: &Path) -> Option<Self> {
        let metadata = fs::metadata(path).ok()?;
        metadata.file_type().is_char_device().then(|| Self {
            major: rustix::fs::major(metadata.rdev()),
            minor: rustix::fs::minor(metadata.rdev()),
        })
    }
}

/// A file through which a GPU is reached. The plain numbers are minors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DeviceFile {
    Card(u32),
    Render(u32),
    Nvidia(u32),
    /// Access to a MIG instance. The driver takes this major at load time.
    Capability(DeviceNumber),
}

impl DeviceFile {
    /// Reads `card0` or `renderD128`. Connectors such as `card0-DP-1` are not device files.
    pub fn from_drm_name(name: &str) -> Option<Self> {
        let minor_after = |prefix| name.strip_prefix(prefix)?.parse().ok();
        minor_after("card").map(Self::Card).or_else(|| minor_after("renderD").map(Self::Render))
    }

    pub fn number(self) -> DeviceNumber {
        match self {
            Self::Card(minor) | Self::Render(minor) => DeviceNumber { major: DRM_MAJOR, minor },
            Self::Nvidia(minor) => DeviceNumber { major: NVIDIA_MAJOR, minor },
            Self::Capability(number) => number,
        }
    }

    pub fn path(self) -> String {
        let stem = match self {
            Self::Card(_) => "/dev/dri/card",
            Self::Render(_) => "/dev/dri/renderD",
            Self::Nvidia(_) => "/dev/nvidia",
            Self::Capability(_) => "/dev/nvidia-caps/nvidia-cap",
        };
        format!("{stem}{}", self.number().minor)
    }

    /// Whether this machine has the file, with the right number.
    pub fn exists(self) -> bool {
        DeviceNumber::of(Path::new(&self.path())) == Some(self.number())
    }
}

/// A device major that GPUs use. It is closed as a whole, so that files made later are closed too.
#[derive(Clone, Debug, PartialEq, Hash, Serialize, Deserialize)]
pub struct GuardedMajor {
    pub major: u32,
    /// Minors that stay as they were: shared control files, and devices that are not GPUs.
    pub spared: BTreeSet<u32>,
    /// The highest minor that a GPU of this node can come to have. Cgroup v1 cannot say
    /// "all but these", so it denies one by one up to here.
    pub reach: u32,
}

impl GuardedMajor {
    /// Guards a major of which no minor stays open.
    pub fn closed(major: u32) -> Self {
        Self { major, spared: BTreeSet::new(), reach: 0 }
    }
}
