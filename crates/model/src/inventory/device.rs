//! The device files through which GPUs are reached, and their numbers.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

/// The major number of all files in `/dev/dri`.
pub const DRM_MAJOR: u32 = 226;
/// The major number of `/dev/nvidiaN` and of the driver's control files.
pub const NVIDIA_MAJOR: u32 = 195;

/// The pair of numbers by which the kernel knows a character device, whatever its file is called.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct DeviceNumber {
    pub major: u32,
    pub minor: u32,
}

/// A file through which a GPU is reached. Each plain number is the file's minor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DeviceFile {
    Card(u32),
    Render(u32),
    Nvidia(u32),
    /// A file that gives access to a MIG instance. Its major is not fixed: the driver takes one when it loads.
    Capability(DeviceNumber),
}

impl DeviceFile {
    /// Parses a name such as `card0` or `renderD128`. Returns `None` for a connector such as `card0-DP-1`.
    pub fn from_drm_name(name: &str) -> Option<Self> {
        let minor_after = |prefix| name.strip_prefix(prefix)?.parse().ok();
        minor_after("card").map(Self::Card).or_else(|| minor_after("renderD").map(Self::Render))
    }

    /// Returns the file's major and minor.
    pub fn number(self) -> DeviceNumber {
        match self {
            Self::Card(minor) | Self::Render(minor) => DeviceNumber { major: DRM_MAJOR, minor },
            Self::Nvidia(minor) => DeviceNumber { major: NVIDIA_MAJOR, minor },
            Self::Capability(number) => number,
        }
    }

    /// Returns the path under `/dev` at which the driver makes the file.
    pub fn path(self) -> String {
        let stem = match self {
            Self::Card(_) => "/dev/dri/card",
            Self::Render(_) => "/dev/dri/renderD",
            Self::Nvidia(_) => "/dev/nvidia",
            Self::Capability(_) => "/dev/nvidia-caps/nvidia-cap",
        };
        format!("{stem}{}", self.number().minor)
    }
}

/// The files that a job must be able to open in order to compute on one unit.
///
/// The stored formats hold them as a list, in the order of [`Self::iter`].
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Vec<DeviceFile>", into = "Vec<DeviceFile>")]
pub enum ComputeFiles {
    /// The driver names no file, so the unit can be shown but not fenced.
    Unknown,
    /// A whole GPU or an AMD or Intel partition, which has one file to itself.
    Single(DeviceFile),
    /// A MIG compute instance, which shares the first two of its files with its neighbours.
    Mig { gpu: DeviceFile, gpu_instance: DeviceFile, compute_instance: DeviceFile },
}

impl ComputeFiles {
    /// Returns all of the files, the most widely shared first.
    pub fn iter(self) -> impl Iterator<Item = DeviceFile> {
        let files = match self {
            Self::Unknown => [None; 3],
            Self::Single(file) => [Some(file), None, None],
            Self::Mig { gpu, gpu_instance, compute_instance } => {
                [gpu, gpu_instance, compute_instance].map(Some)
            }
        };
        files.into_iter().flatten()
    }

    /// Returns the file of the MIG GPU instance, or `None` for any other kind of unit.
    pub fn gpu_instance(self) -> Option<DeviceFile> {
        if let Self::Mig { gpu_instance, .. } = self { Some(gpu_instance) } else { None }
    }
}

impl From<Option<DeviceFile>> for ComputeFiles {
    fn from(file: Option<DeviceFile>) -> Self {
        file.map_or(Self::Unknown, Self::Single)
    }
}

/// A stored list of a unit's files whose length fits no kind of unit.
#[derive(Debug, thiserror::Error)]
#[error("a unit is stored with {0} device files, but must have 0, 1 or 3")]
pub struct WrongFileCount(usize);

impl TryFrom<Vec<DeviceFile>> for ComputeFiles {
    type Error = WrongFileCount;

    fn try_from(files: Vec<DeviceFile>) -> Result<Self, WrongFileCount> {
        match files[..] {
            [] => Ok(Self::Unknown),
            [file] => Ok(Self::Single(file)),
            [gpu, gpu_instance, compute_instance] => Ok(Self::Mig { gpu, gpu_instance, compute_instance }),
            _ => Err(WrongFileCount(files.len())),
        }
    }
}

impl From<ComputeFiles> for Vec<DeviceFile> {
    fn from(files: ComputeFiles) -> Self {
        files.iter().collect()
    }
}

/// A major number that GPUs use. A fence closes all of it, so that files which appear later are closed too.
#[derive(Clone, Debug, PartialEq, Hash, Serialize, Deserialize)]
pub struct GuardedMajor {
    pub major: u32,
    /// The minors that the fence leaves alone, such as shared control files and devices that are not GPUs.
    pub spared: BTreeSet<u32>,
    /// The highest minor that a GPU of this node can come to have. Cgroup v1 has no rule for "all but these", so
    /// there each minor up to this one is denied by itself.
    pub reach: u32,
}

impl GuardedMajor {
    /// Guards a major of which no minor is spared, until a grant opens some. Its `reach` is 0.
    pub fn closed(major: u32) -> Self {
        Self { major, spared: BTreeSet::new(), reach: 0 }
    }
}
