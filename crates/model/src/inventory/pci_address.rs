//! PCI addresses, which identify a node's GPUs and put them in order.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// The address of a function on the PCI bus, such as `0000:05:00.0`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct PciAddress {
    domain: u32,
    /// The rest of the address, packed as the kernel does: `bus << 8 | device << 3 | function`.
    location: u16,
}

const FUNCTION_BITS: u16 = 0b111;

/// A text that is not a PCI address.
#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not a PCI address")]
pub struct InvalidAddress(String);

impl PciAddress {
    /// Makes an address from its domain and its packed bus, device and function.
    pub fn new(domain: u32, location: u16) -> Self {
        Self { domain, location }
    }

    /// Returns the function, which is the digit after the dot.
    pub fn function(self) -> u16 {
        self.location & FUNCTION_BITS
    }

    /// Returns the address of the first function of the same device.
    pub fn with_function_zero(self) -> Self {
        Self::new(self.domain, self.location & !FUNCTION_BITS)
    }

    /// Returns the device's folder in sysfs, relative to the root of the file system.
    pub fn sysfs(self) -> String {
        format!("sys/bus/pci/devices/{self}")
    }
}

impl fmt::Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [bus, slot] = self.location.to_be_bytes();
        write!(f, "{:04x}:{bus:02x}:{:02x}.{}", self.domain, slot >> 3, self.function())
    }
}

/// Parses an address as sysfs spells it, or as NVML does, with eight upper-case digits for the domain.
impl FromStr for PciAddress {
    type Err = InvalidAddress;

    fn from_str(text: &str) -> Result<Self, InvalidAddress> {
        let parse = || {
            let (domain, rest) = text.split_once(':')?;
            let (bus, rest) = rest.split_once(':')?;
            let (device, function) = rest.split_once('.')?;
            let below = |limit, digits| u16::from_str_radix(digits, 16).ok().filter(|&value| value < limit);
            let location = (below(256, bus)? << 8) | (below(32, device)? << 3) | below(8, function)?;
            Some(Self::new(u32::from_str_radix(domain, 16).ok()?, location))
        };
        parse().ok_or_else(|| InvalidAddress(text.to_owned()))
    }
}

impl TryFrom<String> for PciAddress {
    type Error = InvalidAddress;

    fn try_from(text: String) -> Result<Self, InvalidAddress> {
        text.parse()
    }
}

impl From<PciAddress> for String {
    fn from(address: PciAddress) -> Self {
        address.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nvml_and_sysfs_spellings_are_one_address() {
        let address: PciAddress = "0000000B:9C:1F.7".parse().unwrap();
        assert_eq!(address.to_string(), "000b:9c:1f.7");
        assert_eq!(address.with_function_zero().to_string(), "000b:9c:1f.0");
        assert!("0000:9c:20.0".parse::<PciAddress>().is_err());
    }
}
