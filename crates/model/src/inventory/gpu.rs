//! One GPU, and whether jobs may have it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{ComputeMode, DeviceFile, MemoryMode, PciAddress, Unit, UnitRef};

/// Why a GPU that the site's configuration withholds is not offered.
pub const WITHHELD: &str = "the configuration withholds it";

/// The maker of a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Vendor {
    Nvidia,
    Amd,
    Intel,
}

impl Vendor {
    /// Returns the vendor's id on the PCI bus.
    pub fn pci_id(self) -> u16 {
        match self {
            Self::Nvidia => 0x10de,
            Self::Amd => 0x1002,
            Self::Intel => 0x8086,
        }
    }

    /// Returns the vendor with this PCI id, or `None` if gpufence does not support it.
    pub fn of_pci_id(id: u32) -> Option<Self> {
        [Self::Nvidia, Self::Amd, Self::Intel].into_iter().find(|vendor| u32::from(vendor.pci_id()) == id)
    }
}

/// One GPU on the PCI bus, with its units and its condition.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Gpu {
    /// Such as `gpu0`. GPUs are numbered in PCI order.
    pub name: String,
    pub vendor: Vendor,
    pub pci: PciAddress,
    pub uuid: Option<String>,
    pub numa_node: Option<u32>,
    pub temperature_c: Option<f64>,
    pub compute_mode: Option<ComputeMode>,
    pub memory_mode: Option<MemoryMode>,
    /// The GPU at the other end of each direct link (NVLink or XGMI), once for each link.
    pub links: Vec<PciAddress>,
    /// The file of MIG's `monitor` capability, if this GPU is divided by MIG. All such GPUs have the same one.
    #[serde(default, skip_serializing_if = "is_default")]
    pub mig_monitor: Option<DeviceFile>,
    /// Whether the site's configuration opens that file to the jobs on this GPU.
    #[serde(default, skip_serializing_if = "is_default")]
    pub opens_mig_monitor: bool,
    /// How many tiles an Intel GPU has. Tiles are not units, since one render node serves them all.
    pub tiles: Option<u32>,
    /// Why its driver does not describe it. Its units, if it has any, may be as they were last seen.
    pub fault: Option<String>,
    /// Why it is unhealthy, although its driver describes it.
    #[serde(rename = "sickness")]
    pub unhealthy: Option<String>,
    /// What it takes for `fault` or `unhealthy` to end, if either is set.
    #[serde(default, skip_serializing_if = "is_default")]
    pub outlook: Outlook,
    /// Whether it shows no damage now, and is unhealthy only because its earlier damage is on record.
    #[serde(default, skip_serializing_if = "is_default")]
    pub awaits_resume: bool,
    /// A passing problem that has been seen only once, and is therefore not yet believed.
    #[serde(default, skip_serializing_if = "is_default")]
    pub suspicion: Option<String>,
    /// What is amiss with it, although it stays in service.
    #[serde(default, skip_serializing_if = "is_default")]
    pub warnings: Vec<String>,
    /// Whether it has joined the NVLink fabric, if it needs one in order to compute.
    #[serde(default, skip_serializing_if = "is_default")]
    pub has_joined_fabric: Option<bool>,
    /// The NVLinks that have been up since the boot, by number. One that leads to another GPU has that GPU's address.
    #[serde(default, skip_serializing_if = "is_default")]
    pub links_seen_up: BTreeMap<u32, Option<PciAddress>>,
    /// Whether NVIDIA's driver shuts it down whenever no process uses it, because persistence mode is off.
    #[serde(default, skip_serializing_if = "is_default")]
    pub lacks_persistence: bool,
    /// Why it is not meant for jobs, although nothing is wrong with it.
    pub set_aside: Option<String>,
    /// Whether the site's configuration keeps it from jobs.
    pub withheld: bool,
    /// Who has drained it, when and why. This is never stored with the GPU, since a drain can end at any moment.
    #[serde(skip)]
    pub drain: Option<String>,
    pub units: Vec<Unit>,
}

/// Whether a field has its default value, so that it can be left out of a stored file.
pub fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// What it takes for a GPU's problem to end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outlook {
    /// The software is not set up for it, as when its driver is missing. It is fine once that is done.
    #[default]
    NeedsSetUp,
    /// It is hot, or did not answer. That can pass by itself.
    MayPass,
    /// The hardware has failed. It waits for a person, even if a reboot hides the fault.
    Damaged,
}

/// A GPU's condition in one word, as reports show it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Health {
    Ok,
    Unhealthy,
    /// Its driver does not describe it.
    Unusable,
    /// A virtual machine has it, so the host cannot tell.
    Unknown,
}

impl Health {
    /// Returns the word that reports use.
    pub fn name(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Unhealthy => "unhealthy",
            Self::Unusable => "unusable",
            Self::Unknown => "unknown",
        }
    }
}

impl Gpu {
    /// Makes a healthy GPU with no units, for discovery to fill in.
    pub fn new(name: String, vendor: Vendor, pci: PciAddress) -> Self {
        Self {
            name,
            vendor,
            pci,
            uuid: None,
            numa_node: None,
            temperature_c: None,
            compute_mode: None,
            memory_mode: None,
            links: Vec::new(),
            mig_monitor: None,
            opens_mig_monitor: false,
            tiles: None,
            fault: None,
            unhealthy: None,
            outlook: Outlook::default(),
            awaits_resume: false,
            suspicion: None,
            warnings: Vec::new(),
            has_joined_fabric: None,
            links_seen_up: BTreeMap::new(),
            lacks_persistence: false,
            set_aside: None,
            withheld: false,
            drain: None,
            units: Vec::new(),
        }
    }

    /// Returns each of its units, paired with this GPU.
    pub fn unit_refs(&self) -> impl Iterator<Item = UnitRef<'_>> {
        self.units.iter().map(|unit| UnitRef { gpu: self, unit })
    }

    /// Whether new jobs may have its units.
    pub fn is_offered(&self) -> bool {
        self.why_not_offered().is_none()
    }

    /// Says why new jobs may not have its units, or returns `None` if they may. Of several reasons it gives the first
    /// in this order: set aside, a fault, unhealthy, withheld, drained.
    pub fn why_not_offered(&self) -> Option<&str> {
        let problem = self.fault.as_deref().or(self.unhealthy.as_deref());
        self.set_aside.as_deref().or(problem).or(self.withheld.then_some(WITHHELD)).or(self.drain.as_deref())
    }

    /// Returns its fault, or else why it is unhealthy. It is `None` for a healthy GPU, and also for one that is
    /// withheld or set aside, since no job needs that. A drain is not a problem, and does not hide one.
    pub fn problem(&self) -> Option<&str> {
        self.fault
            .as_deref()
            .or(self.unhealthy.as_deref())
            .filter(|_| !self.withheld && self.set_aside.is_none())
    }

    /// Whether its hardware has failed, now or according to the record of damage. It is false for a GPU that is
    /// withheld or set aside.
    pub fn is_damaged(&self) -> bool {
        self.problem().is_some() && self.outlook == Outlook::Damaged
    }

    /// Returns its UUID, which names the card wherever it is plugged in, or its PCI address if it has no UUID.
    pub fn uuid_or_address(&self) -> String {
        self.uuid.clone().unwrap_or_else(|| self.pci.to_string())
    }

    /// Sums up its condition, whether or not it is withheld.
    pub fn health(&self) -> Health {
        match self {
            Self { fault: Some(_), .. } => Health::Unusable,
            Self { unhealthy: Some(_), .. } => Health::Unhealthy,
            Self { set_aside: Some(_), units, .. } if units.is_empty() => Health::Unknown,
            _ => Health::Ok,
        }
    }

    /// Whether it has units and the files of each are known, so that a fence for them can be made.
    pub fn can_be_fenced(&self) -> bool {
        !self.units.is_empty() && self.units.iter().all(|unit| unit.own_file().is_some())
    }

    /// Clears its `drain`, and also its `fault` and `unhealthy` if it can be fenced. It stays withheld or set
    /// aside if it was. This is for a scheduler whose count of GPUs must never drop.
    pub fn treat_as_healthy(&mut self) {
        self.drain = None;
        if self.can_be_fenced() {
            (self.fault, self.unhealthy) = (None, None);
        }
    }
}
