//! Reads the symptoms by which a GPU's health is judged, and words them for an administrator.
//!
//! Corrected errors and an application's own faults are ignored. A reading that is missing or implausible is
//! unknown, and never makes a GPU unhealthy.

mod amd;
mod nvidia;
mod nvlink;
mod pcie;
pub mod processes;
mod sensors;
pub mod xid;

use model::health::{Rule, Severity, Symptom};
use model::inventory::{Gpu, Outlook, Vendor};

use super::Sources;
use super::nvml::Report;
use super::pci::Device;
use crate::discover::tree::Tree;
pub use sensors::{chip_temperature, plausible};

/// The reason given for a GPU that no longer answers on the PCI bus.
pub const OFF_THE_BUS: &str = "it has fallen off the bus";
/// The reason given for a GPU that its driver wants to have reset.
pub const NEEDS_RESET: &str = "its driver asks for a GPU reset";
/// The warning for a GPU that does not answer on the bus because its driver is resetting it.
const BEING_RESET: &str = "its driver is resetting it";

/// All that the rules need in order to examine one GPU.
struct Subject<'a> {
    tree: &'a Tree,
    device: &'a Device,
    /// The same GPU as the last discovery found it.
    before: Option<&'a Gpu>,
}

/// Sets the temperature, health and warnings of `gpu`. `before` is the same GPU as the last discovery found it. An NVIDIA
/// GPU that `nvml` does not describe is left as it is.
pub fn examine(sources: &Sources, device: &Device, before: Option<&Gpu>, nvml: &Report, gpu: &mut Gpu) {
    let (tree, described) = (sources.tree, nvml.devices.iter().find(|found| found.pci == gpu.pci));
    if gpu.vendor == Vendor::Nvidia && described.is_none() {
        return;
    }
    let subject = Subject { tree, device, before };
    gpu.links_seen_up = before.map(|before| before.links_seen_up.clone()).unwrap_or_default();
    let symptoms = if device.is_asleep(tree) {
        // Reading its sensors could wake it.
        Vec::from_iter(subject.earlier_damage())
    } else if device.is_off_the_bus(tree) {
        Vec::from_iter(subject.silence_on_the_bus(gpu))
    } else {
        let mut symptoms = match described {
            Some(described) => nvidia::symptoms(described, nvml, gpu),
            None => sensors::symptoms(&subject, gpu),
        };
        if gpu.vendor == Vendor::Amd {
            symptoms.extend(amd::symptoms(&subject));
        }
        // Grace reaches its GPUs by a link of its own, so their PCIe link is narrow by design.
        if !described.is_some_and(|described| described.health.has_chip_to_chip_link) {
            symptoms.extend(pcie::narrowed_link(tree, device));
        }
        symptoms
    };
    symptoms.into_iter().for_each(|symptom| sources.severities.judge(gpu, symptom));
    // Nothing waits for a fabric that the site does not insist on.
    if sources.severities.chosen(Rule::Fabric).is_some_and(|severity| severity != Severity::Fault) {
        gpu.has_joined_fabric = None;
    }
}

impl Subject<'_> {
    /// Returns the damage that the last discovery saw, for a GPU whose counters cannot be read now. Heat is not carried
    /// over, since a GPU that sleeps or is reset cools down.
    fn earlier_damage(&self) -> Option<Symptom> {
        let before =
            self.before.filter(|before| before.outlook == Outlook::Damaged && !before.awaits_resume)?;
        Some(Symptom::fault(Outlook::Damaged, before.fault.as_ref().or(before.unhealthy.as_ref())?))
    }

    /// Returns the symptom of a GPU that does not answer on the bus. A reset, which an application can cause, silences it
    /// for some seconds. That gives `gpu` a warning, and is a fault only if the last discovery saw it too.
    fn silence_on_the_bus(&self, gpu: &mut Gpu) -> Option<Symptom> {
        if !self.device.is_being_reset(self.tree) {
            return Some(Symptom::fault(Outlook::Damaged, OFF_THE_BUS));
        }
        gpu.warnings.push(BEING_RESET.to_owned());
        let was_being_reset =
            self.before.is_some_and(|before| before.warnings.iter().any(|text| text == BEING_RESET));
        let endless = was_being_reset.then(|| Symptom::fault(Outlook::MayPass, "its reset has not finished"));
        self.earlier_damage().or(endless)
    }
}

/// Judges from NVML's errors what is wrong with a GPU that NVML did not describe. With no error it is not set up yet.
/// It is damaged if every error says that a GPU is off the bus or needs a reset, and otherwise it may recover.
pub fn outlook_of(errors: &[String]) -> Outlook {
    match errors {
        [] => Outlook::NeedsSetUp,
        _ if errors.iter().all(|error| [OFF_THE_BUS, NEEDS_RESET].contains(&error.as_str())) => {
            Outlook::Damaged
        }
        _ => Outlook::MayPass,
    }
}

/// Whether `gpu` has vanished from sysfs or no longer answers on the PCI bus. This is quick enough for each launch, and
/// also works from inside a fence. A GPU that sysfs lists counts as present while it sleeps or is being reset, and so
/// does one whose files cannot be read.
pub fn is_lost(tree: &Tree, gpu: &Gpu) -> bool {
    let device = Device { vendor: gpu.vendor, folder: gpu.pci.sysfs(), parent: None };
    matches!(tree.text(&format!("{}/vendor", device.folder)), Ok(None)) || device.is_lost(tree)
}
