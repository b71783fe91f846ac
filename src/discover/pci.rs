//! GPUs as the PCI bus shows them, with or without a driver.

use std::collections::BTreeMap;

use crate::inventory::{PciAddress, Vendor};
use crate::os::tree::{ReadError, Tree};

const DISPLAY_CLASS: u32 = 0x03;
/// Some Instinct parts, MI300A among them, have no display function.
const ACCELERATOR_CLASS: u32 = 0x12;
/// ATI's Rage XL, Radeon 7000 and ES1000, which servers have for their console.
const CONSOLE_CHIPS: [u32; 3] = [0x4752, 0x5159, 0x515e];
/// These hold a GPU for virtual machines.
const PASSING_DRIVERS: [&str; 3] = ["vfio", "pci-stub", "gim"];

pub type Bus = BTreeMap<PciAddress, Device>;

#[derive(Clone)]
pub struct Device {
    pub vendor: Vendor,
    /// In sysfs.
    pub folder: String,
    /// The GPU of which this is an SR-IOV function.
    pub parent: Option<PciAddress>,
}

pub fn gpus(tree: &Tree, faults: &mut Vec<String>) -> Bus {
    let mut list =
        |folder| tree.names(folder).inspect_err(|error| faults.push(error.to_string())).unwrap_or_default();
    let on_bus = list("sys/bus/pci/devices").into_iter().filter_map(|name| name.parse().ok());
    let mut folders: Vec<_> = on_bus.map(|address: PciAddress| (address, address.sysfs())).collect();
    if folders.is_empty() {
        // Other tools save only `/sys/class/drm`, with its links followed.
        let cards =
            list("sys/class/drm").into_iter().filter(|name| name.starts_with("card") && !name.contains('-'));
        let devices = cards.map(|card| format!("sys/class/drm/{card}/device"));
        folders.extend(
            devices.filter_map(|folder| {
                Some((event_value(tree, &folder, "PCI_SLOT_NAME")?.parse().ok()?, folder))
            }),
        );
    }
    let mut gpus = Bus::new();
    for (address, folder) in folders {
        match gpu_vendor(tree, &folder) {
            Ok(Some(vendor)) => {
                let parent = tree
                    .link(&format!("{folder}/physfn"))
                    .and_then(|link| link.file_name()?.to_str()?.parse().ok());
                gpus.insert(address, Device { vendor, folder, parent });
            }
            Ok(None) => {}
            Err(error) => faults.push(error.to_string()),
        }
    }
    gpus
}

fn gpu_vendor(tree: &Tree, folder: &str) -> Result<Option<Vendor>, ReadError> {
    let Some(vendor) = id(tree, folder, "vendor")?.and_then(Vendor::of_pci_id) else { return Ok(None) };
    let is_gpu = match id(tree, folder, "class")?.map(|class| class >> 16) {
        Some(DISPLAY_CLASS) => {
            vendor != Vendor::Amd
                || !id(tree, folder, "device")?.is_some_and(|id| CONSOLE_CHIPS.contains(&id))
        }
        // Intel's accelerators are NPUs and FPGAs.
        Some(ACCELERATOR_CLASS) => vendor != Vendor::Intel,
        None => return Err(tree.malformed(&format!("{folder}/class"), "it does not exist")),
        _ => false,
    };
    Ok(is_gpu.then_some(vendor))
}

pub fn is_known_not_to_be_a_gpu(tree: &Tree, folder: &str) -> bool {
    matches!(id(tree, folder, "vendor"), Ok(Some(_))) && matches!(gpu_vendor(tree, folder), Ok(None))
}

/// `attribute` is `vendor`, `device` or `class`.
fn id(tree: &Tree, folder: &str, attribute: &str) -> Result<Option<u32>, ReadError> {
    let path = format!("{folder}/{attribute}");
    let from_event = || match attribute {
        "class" => event_value(tree, folder, "PCI_CLASS"),
        _ => event_value(tree, folder, "PCI_ID")?
            .split(':')
            .nth(usize::from(attribute == "device"))
            .map(str::to_owned),
    };
    let Some(text) = tree.text(&path)?.or_else(from_event) else { return Ok(None) };
    u32::from_str_radix(text.trim_start_matches("0x"), 16)
        .map(Some)
        .map_err(|_| tree.malformed(&path, "it holds no hexadecimal number"))
}

fn event_value(tree: &Tree, folder: &str, key: &str) -> Option<String> {
    let event = tree.text(&format!("{folder}/uevent")).ok()??;
    event.lines().find_map(|line| Some(line.strip_prefix(key)?.strip_prefix('=')?.to_owned()))
}

impl Device {
    pub fn device_id(&self, tree: &Tree) -> Result<u16, ReadError> {
        let id = id(tree, &self.folder, "device")?.and_then(|id| id.try_into().ok());
        id.ok_or_else(|| tree.malformed(&format!("{}/device", self.folder), "it holds no device id"))
    }

    pub fn driver(&self, tree: &Tree) -> Option<String> {
        let link = tree.link(&format!("{}/driver", self.folder));
        link.and_then(|link| Some(link.file_name()?.to_string_lossy().into_owned()))
            .or_else(|| event_value(tree, &self.folder, "DRIVER"))
    }

    /// Reading its sensors or its configuration space could wake it.
    pub fn is_asleep(&self, tree: &Tree) -> bool {
        tree.value::<String>(&format!("{}/power/runtime_status", self.folder)).as_deref() == Some("suspended")
    }

    pub fn is_lost(&self, tree: &Tree) -> bool {
        !self.is_asleep(tree) && self.is_off_the_bus(tree)
    }

    /// What does not answer on the bus reads as all ones. A virtual function's ids always do, but not what follows them.
    pub fn is_off_the_bus(&self, tree: &Tree) -> bool {
        tree.head(&format!("{}/config", self.folder), 8).as_deref() == Some("ffffffffffffffff")
    }
}

pub fn is_for_virtual_machines(driver: &str) -> bool {
    PASSING_DRIVERS.iter().any(|name| driver.contains(name))
}
