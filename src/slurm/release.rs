//! Slurm's version numbers, and what differs between them.

use std::fmt;
use std::str::FromStr;

/// `major << 16 | minor << 8 | micro`
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Release(pub u32);

/// The series whose structures and entry points were compared with `plugin/abi.rs`.
const KNOWN_SERIES: &str = "22.05 23.02 23.11 24.05 24.11 25.05 25.11 26.05";

impl Release {
    pub const fn new(major: u8, minor: u8, micro: u8) -> Self {
        Self(u32::from_be_bytes([0, major, minor, micro]))
    }

    pub fn require_known(self) -> Result<(), String> {
        let number = self.to_string();
        if KNOWN_SERIES.split(' ').any(|series| number.rsplit_once('.').is_some_and(|(own, _)| own == series))
        {
            return Ok(());
        }
        Err(format!(
            "this gpufence does not know Slurm {number}, only {KNOWN_SERIES}; upgrade gpufence, or see `gpufence config slurm --stock`"
        ))
    }

    /// 23.02 added a field to `node_config_load_t` and renamed the epilog entry points.
    pub fn is_22_05(self) -> bool {
        self < Self::new(23, 2, 0)
    }

    /// 23.11 added a field near the start of `slurmd_conf_t`.
    pub fn is_up_to_23_02(self) -> bool {
        self < Self::new(23, 11, 0)
    }

    /// Before, a job or step that failed in `slurm_spank_task_post_fork` ended with status 0.
    pub fn reports_a_refusal_as_failure(self) -> bool {
        self >= Self::new(23, 11, 0)
    }

    /// Before, Slurm's own device filter for cgroup v2 did not load with more than about 24 files.
    pub fn loads_a_long_filter(self) -> bool {
        self >= Self::new(23, 2, 4)
    }

    /// Before, the shard and MPS plugins split a record of several files, even when none are
    /// configured, and jobs got devices of the wrong type.
    pub fn keeps_several_files_together(self) -> bool {
        self >= Self::new(23, 2, 7)
    }
}

/// Reads `24.11.5`, or a series such as `25.05`.
impl FromStr for Release {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let numbers = text.trim().split(['.', '-']).take(3).map(|number| number.parse().ok());
        match numbers.collect::<Option<Vec<_>>>().as_deref() {
            Some(&[major, minor]) => Ok(Self::new(major, minor, 0)),
            Some(&[major, minor, micro]) => Ok(Self::new(major, minor, micro)),
            _ => Err(format!("{text:?} is not a release such as 25.05 or 24.11.5")),
        }
    }
}

impl fmt::Display for Release {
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
