//! `gpufence list`

use std::collections::BTreeMap;
use std::process::ExitCode;

use anyhow::Result;
use gpufence::config::Config;
use gpufence::fence::verify::try_unit_here;
use gpufence::inventory::{DeviceFile, Gpu, Inventory, PciAddress, Unit, UnitKind, Vendor};
use serde::Serialize;

use crate::{node, output, table};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    source: node::Source,
    /// One row per unit, with its UUID and all its files
    #[arg(short, long)]
    long: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn main(arguments: &Arguments, config: &Config) -> Result<ExitCode> {
    let fenced = arguments.source.is_this_machine().then(|| node::snapshot_if_fenced(config)).flatten();
    let is_fenced = fenced.is_some();
    let inventory = match fenced {
        Some(whole_node) => own_part(whole_node),
        None => arguments.source.discover(config)?,
    };
    if arguments.json {
        output::print_json(&Report::of(&inventory))?;
    } else {
        output::print(&match (inventory.gpus.is_empty(), is_fenced) {
            (true, true) => "This job holds no GPU.\n".to_owned(),
            (true, false) => "No AMD or NVIDIA GPU was found.\n".to_owned(),
            (false, _) => table::render(&inventory, arguments.long)?,
        })?;
        output::problems(&inventory).iter().for_each(|problem| output::complain(problem));
    }
    Ok(output::status(inventory.all_faults().is_empty()))
}

fn own_part(mut inventory: Inventory) -> Inventory {
    for gpu in &mut inventory.gpus {
        gpu.units.retain(|unit| try_unit_here(unit).is_ok());
        // The snapshot's reading is old.
        gpu.temperature_c = None;
    }
    inventory.gpus.retain(|gpu| gpu.is_offered() && !gpu.units.is_empty());
    Inventory { gpus: inventory.gpus, ..Inventory::default() }
}

/// The public form of an inventory. Fields may be added; none changes while `schema` is 1.
#[derive(Serialize)]
struct Report<'a> {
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
    withheld: bool,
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
}

impl<'a> Report<'a> {
    fn of(inventory: &'a Inventory) -> Self {
        let unit = |unit: &'a Unit| UnitReport {
            name: &unit.name,
            type_name: &unit.type_name,
            kind: unit.kind,
            memory_bytes: unit.memory_bytes,
            uuid: unit.uuid.as_deref(),
            minor: unit.files.first().map(|file| file.number().minor),
            kfd_node: unit.kfd_node,
            device_files: unit.all_files().map(DeviceFile::path).collect(),
        };
        let gpu = |gpu: &'a Gpu| GpuReport {
            name: &gpu.name,
            vendor: gpu.vendor,
            pci: gpu.pci,
            uuid: gpu.uuid.as_deref(),
            numa_node: gpu.numa_node,
            health: table::health(gpu),
            reason: gpu.fault.as_deref(),
            withheld: gpu.withheld,
            temperature_c: gpu.temperature_c,
            compute_mode: gpu.compute_mode.as_deref(),
            memory_mode: gpu.memory_mode.as_deref(),
            links: &gpu.links,
            units: gpu.units.iter().map(unit).collect(),
        };
        Self {
            schema: 1,
            counts: inventory.counts(),
            gpus: inventory.gpus.iter().map(gpu).collect(),
            warnings: output::problems(inventory),
        }
    }
}
