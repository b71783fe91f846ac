//! The modes in which an AMD or Intel GPU is divided. They are stored and shown in the driver's spelling.

use std::fmt;

use serde::{Deserialize, Serialize};

/// How a GPU's compute units are divided into partitions.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub enum ComputeMode {
    /// The GPU is one device.
    Spx,
    /// It has two partitions.
    Dpx,
    /// It has three partitions.
    Tpx,
    /// It has four partitions.
    Qpx,
    /// It has one partition for each compute die.
    Cpx,
    /// It is an Intel GPU with this many SR-IOV functions.
    VirtualFunctions(usize),
    /// A mode that is newer than this release.
    Other(String),
}

impl From<String> for ComputeMode {
    fn from(name: String) -> Self {
        match name.as_str() {
            "SPX" => Self::Spx,
            "DPX" => Self::Dpx,
            "TPX" => Self::Tpx,
            "QPX" => Self::Qpx,
            "CPX" => Self::Cpx,
            _ => number_after("VF", &name).map_or(Self::Other(name), Self::VirtualFunctions),
        }
    }
}

impl fmt::Display for ComputeMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Spx => f.write_str("SPX"),
            Self::Dpx => f.write_str("DPX"),
            Self::Tpx => f.write_str("TPX"),
            Self::Qpx => f.write_str("QPX"),
            Self::Cpx => f.write_str("CPX"),
            Self::VirtualFunctions(count) => write!(f, "VF{count}"),
            Self::Other(name) => f.write_str(name),
        }
    }
}

impl From<ComputeMode> for String {
    fn from(mode: ComputeMode) -> Self {
        mode.to_string()
    }
}

/// How an AMD GPU's memory is divided.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub enum MemoryMode {
    /// The memory forms this many NUMA domains. `NPS1` is undivided.
    Nps(usize),
    /// A mode that is newer than this release.
    Other(String),
}

impl From<String> for MemoryMode {
    fn from(name: String) -> Self {
        number_after("NPS", &name).map_or(Self::Other(name), Self::Nps)
    }
}

impl fmt::Display for MemoryMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Nps(domains) => write!(f, "NPS{domains}"),
            Self::Other(name) => f.write_str(name),
        }
    }
}

impl From<MemoryMode> for String {
    fn from(mode: MemoryMode) -> Self {
        mode.to_string()
    }
}

/// Returns the number that makes up the rest of `name` after `prefix`, such as 4 for `NPS4`.
fn number_after(prefix: &str, name: &str) -> Option<usize> {
    name.strip_prefix(prefix)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mode_keeps_the_drivers_spelling_even_if_it_is_unknown() {
        for name in ["SPX", "DPX", "TPX", "QPX", "CPX", "VF7", "OPX"] {
            assert_eq!(ComputeMode::from(name.to_owned()).to_string(), name);
        }
        assert_eq!(ComputeMode::from("VF7".to_owned()), ComputeMode::VirtualFunctions(7));
        assert_eq!(MemoryMode::from("NPS4".to_owned()), MemoryMode::Nps(4));
        assert_eq!(MemoryMode::from("NPSX".to_owned()).to_string(), "NPSX");
    }
}
