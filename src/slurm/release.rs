//! Slurm's version numbers, and what differs between its releases.

use std::fmt;
use std::str::FromStr;

/// A release of Slurm, such as 24.11.5, in Slurm's own encoding: `major << 16 | minor << 8 | micro`.
/// The first two numbers name its series.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Release(pub u32);

/// The series whose headers have been compared with `c_headers/slurm_abi.h`, by `make check-slurm-headers`.
const KNOWN_SERIES: &str = "22.05 23.02 23.11 24.05 24.11 25.05 25.11 26.05";

/// The release belongs to a series whose structures may differ from those that we declare.
#[derive(Debug, thiserror::Error)]
#[error(
    "this gpufence does not know Slurm {0}, only {KNOWN_SERIES}; upgrade gpufence, or go back to stock Slurm with `gpufence config slurm --stock` and slurm.audit = true"
)]
pub struct UnknownSeries(Release);

/// The text cannot be read as the number of a release.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("{0:?} is not a release such as 25.05 or 24.11.5")]
pub struct InvalidRelease(String);

impl Release {
    /// Returns the release `major.minor.micro`.
    pub const fn new(major: u8, minor: u8, micro: u8) -> Self {
        Self(u32::from_be_bytes([0, major, minor, micro]))
    }

    /// Fails unless this release belongs to a series that our header has been compared with.
    pub fn require_known(self) -> Result<(), UnknownSeries> {
        let [_, major, minor, _] = self.0.to_be_bytes();
        let series = format!("{major}.{minor:02}");
        if KNOWN_SERIES.split(' ').any(|known| known == series) { Ok(()) } else { Err(UnknownSeries(self)) }
    }

    /// Whether this release is older than 23.02, which added a field to `node_config_load_t` and renamed the
    /// entry points for a Prolog and an Epilog.
    pub fn is_22_05(self) -> bool {
        self < Self::new(23, 2, 0)
    }

    /// Whether this release is older than 23.11, which added a field near the start of `slurmd_conf_t`.
    pub fn is_up_to_23_02(self) -> bool {
        self < Self::new(23, 11, 0)
    }

    /// Whether a job or step counts as failed when `slurm_spank_task_post_fork` refuses it. Before 23.11 it
    /// ended with status 0.
    pub fn reports_a_refusal_as_failure(self) -> bool {
        self >= Self::new(23, 11, 0)
    }

    /// Whether Slurm's own device filter for cgroup v2 loads on a node with many device files. Before 23.02.4
    /// it failed to load with more than about 24.
    pub fn loads_a_long_filter(self) -> bool {
        self >= Self::new(23, 2, 4)
    }

    /// Whether a record with several files always stays one device. Before 23.02.7 the shard and MPS plugins
    /// split such a record, even with no shares configured, and jobs got devices of the wrong type.
    pub fn keeps_several_files_together(self) -> bool {
        self >= Self::new(23, 2, 7)
    }

    /// Whether a suspended job can be trusted to keep its GPUs from other jobs. 22.05 loses count of them when its
    /// daemons restart, and the releases between that and 24.11 have not been tried.
    pub fn can_hold_gpus(self) -> bool {
        self >= Self::new(24, 11, 0)
    }
}

impl FromStr for Release {
    type Err = InvalidRelease;

    /// Reads a release such as `24.11.5`, or a series such as `25.05`, which stands for its first release.
    fn from_str(text: &str) -> Result<Self, InvalidRelease> {
        let numbers = text.trim().split(['.', '-']).take(3).map(|number| number.parse().ok());
        match numbers.collect::<Option<Vec<_>>>().as_deref() {
            Some(&[major, minor]) => Ok(Self::new(major, minor, 0)),
            Some(&[major, minor, micro]) => Ok(Self::new(major, minor, micro)),
            _ => Err(InvalidRelease(text.to_owned())),
        }
    }
}

impl fmt::Display for Release {
    /// Writes the release as Slurm does, such as `22.05.8`.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [_, major, minor, micro] = self.0.to_be_bytes();
        write!(f, "{major}.{minor:02}.{micro}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_patch_release_of_a_compared_series_is_known() {
        assert!(Release::new(24, 11, 99).require_known().is_ok());
        assert!(Release::new(21, 8, 8).require_known().is_err());
        assert!(Release::new(26, 11, 0).require_known().is_err());
        assert_eq!(Release(0x16_05_08).to_string(), "22.05.8");
        assert_eq!(
            ("22.05.8-1".parse(), "25.05".parse()),
            (Ok(Release(0x16_05_08)), Ok(Release(0x19_05_00)))
        );
    }
}
