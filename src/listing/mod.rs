//! An inventory with the jobs that hold its units, as `gpufence list` and the C API show it.

#[allow(unsafe_code)]
mod entry;

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use crate::fence::verify::try_unit_here;
use crate::inventory::{DeviceFile, Gpu, Inventory, PciAddress, UnitKind, UnitRef, Vendor};
use crate::ledger::{self, Entry};
use crate::node::Node;

pub struct Listing {
    pub inventory: Inventory,
    /// Whether it shows only what the calling job can open.
    pub is_of_job: bool,
    live_jobs: Vec<Entry>,
}

impl Listing {
    pub fn of_this_machine(node: &Node) -> Self {
        let (inventory, is_of_job) = node.for_display();
        let mut inventory = if is_of_job { own_part(inventory) } else { inventory };
        let entries = ledger::entries()
            .filter_map(|entry| entry.inspect_err(|error| inventory.warnings.push(error.to_string())).ok());
        let live_jobs = entries.filter(|entry| !entry.gpus.is_empty() && entry.is_live()).collect();
        Self { inventory, is_of_job, live_jobs }
    }

    pub fn of_another_machine(inventory: Inventory) -> Self {
        Self { inventory, is_of_job: false, live_jobs: Vec::new() }
    }

    /// Such as `pbs:12.server`. Jobs that Slurm lets share a unit are separated by commas.
    pub fn holder(&self, unit: UnitRef) -> Option<String> {
        let holders = self.live_jobs.iter().filter(|entry| entry.overlap(unit).is_some());
        let names = Vec::from_iter(holders.map(|entry| entry.job.to_string()).collect::<BTreeSet<_>>());
        (!names.is_empty()).then(|| names.join(","))
    }

    pub fn report(&self) -> Report<'_> {
        Report::of(self)
    }
}

fn own_part(mut inventory: Inventory) -> Inventory {
    for gpu in &mut inventory.gpus {
        gpu.units.retain(|unit| try_unit_here(unit).is_ok());
        // The snapshot's reading is old.
        gpu.temperature_c = None;
    }
    inventory.gpus.retain(|gpu| !gpu.units.is_empty());
    Inventory { gpus: inventory.gpus, ..Inventory::default() }
}

/// The public form of an inventory. Fields may be added; none changes while `schema` is 1.
#[derive(Serialize)]
pub struct Report<'a> {
    schema: u32,
    counts: BTreeMap<&'a str, u64>,
    gpus: Vec<GpuReport<'a>>,
    warnings: Vec<String>,
}

#[derive(Serialize)]
struct GpuReport<'a> {
    name: &'a str,
    vendor: Vendor,
    pci: PciAddress,
    uuid: Option<&'a str>,
    numa_node: Option<u32>,
    health: &'static str,
    reason: Option<&'a str>,
    offered: bool,
    withheld: bool,
    tiles: Option<u32>,
    temperature_c: Option<f64>,
    compute_mode: Option<&'a str>,
    memory_mode: Option<&'a str>,
    links: &'a [PciAddress],
    units: Vec<UnitReport<'a>>,
}

#[derive(Serialize)]
struct UnitReport<'a> {
    name: &'a str,
    #[serde(rename = "type")]
    type_name: &'a str,
    kind: UnitKind,
    memory_bytes: Option<u64>,
    uuid: Option<&'a str>,
    minor: Option<u32>,
    kfd_node: Option<u32>,
    device_files: Vec<String>,
    shares_memory_with: Vec<&'a str>,
    holder: Option<String>,
}

impl<'a> Report<'a> {
    fn of(listing: &'a Listing) -> Self {
        let inventory = &listing.inventory;
        let unit = |held @ UnitRef { unit, .. }: UnitRef<'a>| UnitReport {
            name: &unit.name,
            type_name: &unit.type_name,
            kind: unit.kind,
            memory_bytes: unit.memory_bytes,
            uuid: unit.uuid.as_deref(),
            minor: unit.files.first().map(|file| file.number().minor),
            kfd_node: unit.kfd_node,
            device_files: unit.all_files().map(DeviceFile::path).collect(),
            shares_memory_with: held.sharing_memory().map(|other| other.unit.name.as_str()).collect(),
            holder: listing.holder(held),
        };
        let gpu = |gpu: &'a Gpu| GpuReport {
            name: &gpu.name,
            vendor: gpu.vendor,
            pci: gpu.pci,
            uuid: gpu.uuid.as_deref(),
            numa_node: gpu.numa_node,
            health: gpu.health(),
            reason: gpu.why_not_offered(),
            offered: gpu.is_offered(),
            tiles: gpu.tiles,
            withheld: gpu.withheld,
            temperature_c: gpu.temperature_c,
            compute_mode: gpu.compute_mode.as_deref(),
            memory_mode: gpu.memory_mode.as_deref(),
            links: &gpu.links,
            units: gpu.unit_refs().map(unit).collect(),
        };
        Self {
            schema: 1,
            counts: inventory.counts(),
            gpus: inventory.gpus.iter().map(gpu).collect(),
            warnings: inventory.problems(),
        }
    }
}
