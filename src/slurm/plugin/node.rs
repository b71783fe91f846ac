//! In slurmd: finds the node's units and tells Slurm of them, or of none.
//!
//! An error from here would stop slurmd. So whatever is wrong is logged and no GPU is reported,
//! upon which the controller drains the node for having too few.

use std::collections::BTreeMap;
use std::path::Path;

use super::abi::Internals;
use super::host;
use super::plan::Plan;
use super::refusal::NEEDS_DEVICE_CGROUP;
use super::slurm_data::{Devices, RecordList, SlurmdProcessors};
use crate::config::{self, Config};
use crate::discover;
use crate::inventory::{Inventory, UnitRef};
use crate::ledger::admission;
use crate::node::{Caller, Node};
use crate::os::tree::Tree;
use crate::slurm::affinity;
use crate::slurm::boot::WITHDRAWN;
use crate::slurm::gres::{self, Agreement, Gres};
use crate::slurm::numbering::{self, Numbering, Pin};
use crate::slurm::records::{self, Files, Record};
use crate::slurm::registration::Registration;

/// What Slurm is told in place of what it made of the configuration.
#[derive(Default)]
struct Offer<'a> {
    units: Vec<UnitRef<'a>>,
    gpus: Vec<Record>,
    shares: Vec<Record>,
}

/// `stock_load` has the stock plugin merge the records with what it detects, and list their devices.
pub fn load(slurm: &'static Internals, list: &RecordList, stock_load: impl Fn()) -> Plan {
    let (config, config_error) = match Config::load(Path::new(config::DEFAULT_PATH)) {
        Ok(config) => (config, None),
        Err(error) => (Config::default(), Some(error.to_string())),
    };
    let node = Node::new(config, Caller::Scheduler);
    let mut inventory = node.renew_snapshot();
    inventory.warnings.iter().for_each(|warning| log::warn!("{warning}"));
    inventory.all_faults().iter().for_each(|fault| log::error!("{fault}"));
    if let Err(error) = admission::sweep() {
        log::error!("{error}");
    }
    let pins = numbering::pins(&mut inventory);

    let configured = list.configured();
    stock_load();
    let of_stock = Devices::current().numbering;
    let offer = config_error.map_or_else(|| offer(slurm, &configured, &inventory, &pins, &of_stock), Err);
    let is_audit = node.config.slurm.is_audit() && can_hand_back(&of_stock, &pins);
    let withdrawn = if is_audit {
        log_audit(&offer, &inventory, &of_stock);
        None
    } else {
        take_over(list, offer, &inventory, stock_load).err()
    };
    if !inventory.is_empty() || withdrawn.is_some() {
        let is_configured = configured.iter().any(Gres::is_gpu);
        register(Registration {
            withdrawn: withdrawn.clone().filter(|_| is_configured),
            layout: inventory.layout.clone(),
            is_audit,
            gres: Some(configured.iter().map(Gres::to_string).collect::<Vec<_>>().join(",")),
        });
    }
    Plan { inventory, naming: node.config.nvidia.visible_devices, withdrawn, is_audit }
}

/// On a series that we do not know the records stay as they are, and the guard refuses the steps.
pub fn stand_back(reason: String) {
    if discover::may_have_gpus() {
        log::error!("{reason}");
        register(Registration { withdrawn: Some(reason), ..Registration::default() });
    }
}

/// `slurmd -G` only prints, and the configuration that it reads may not be the running slurmd's.
fn register(registration: Registration) {
    let mut arguments = std::env::args_os().map(|argument| argument.to_string_lossy().into_owned());
    if !arguments.any(|word| word.starts_with('-') && !word.starts_with("--") && word.contains('G')) {
        registration.save();
    }
}

fn can_hand_back(of_stock: &Numbering, pins: &[Pin]) -> bool {
    let Some(Pin { unit, index, job }) = of_stock.broken_pin(pins) else { return true };
    log::error!(
        "audit mode is put off: job {job} holds {} as GPU {index}, and stock Slurm would not number it so; restart slurmd when such jobs have ended",
        unit.name
    );
    false
}

fn log_audit(offer: &Result<Offer, String>, inventory: &Inventory, of_stock: &Numbering) {
    match offer {
        Ok(offer) if offer.units.is_empty() => {}
        Ok(_) => log::info!(
            "audit: stock Slurm is in charge; gpufence would offer Gres={}",
            gres::value(inventory)
        ),
        Err(reason) => log::warn!("audit: stock Slurm is in charge; gpufence would offer no GPUs: {reason}"),
    }
    let unknown = inventory.units().filter(|held| of_stock.index_of(held.unit).is_none());
    let unknown: Vec<_> = unknown.map(|held| held.unit.name.as_str()).collect();
    if !unknown.is_empty() {
        log::warn!(
            "audit: stock Slurm does not know {}, which every job can therefore open",
            unknown.join(", ")
        );
    }
}

fn take_over(
    list: &RecordList,
    offer: Result<Offer, String>,
    inventory: &Inventory,
    stock_load: impl Fn(),
) -> Result<(), String> {
    let set_gpus = |records: &[Record]| {
        list.remove(|gres| gres.name == "gpu");
        records.iter().for_each(|record| list.append(record));
    };
    let outcome = offer.and_then(|Offer { units, gpus, shares }| {
        set_gpus(&records::disguised(&gpus));
        stock_load();
        let numbering = Devices::current().numbering;
        if !units.iter().zip(0..).all(|(held, index)| numbering.index_of(held.unit) == Some(index)) {
            return Err(
                "Slurm's own GPU detection changed our records; remove AutoDetect from gres.conf".to_owned()
            );
        }
        set_gpus(&gpus);
        list.remove(records::is_typed_share_without_files);
        shares.iter().for_each(|share| list.append(share));
        if !gpus.is_empty() {
            log::info!("this node offers Gres={}", gres::value(inventory));
        }
        Ok(())
    });
    outcome.inspect_err(|reason| {
        log::error!("{WITHDRAWN}{reason}");
        withdraw(list);
        stock_load();
    })
}

pub fn withdraw(list: &RecordList) {
    list.remove(|gres| gres.name == "gpu" || gres::SHARED.contains(&gres.name.as_str()));
}

fn offer<'a>(
    slurm: &'static Internals,
    configured: &[Gres],
    inventory: &'a Inventory,
    pins: &[Pin],
    of_stock: &Numbering,
) -> Result<Offer<'a>, String> {
    let (found, faults) = (gres::value(inventory), inventory.all_faults());
    match gres::compare(configured, inventory) {
        Agreement::Exact => {}
        Agreement::Untyped => log::warn!("requests by type will fail until slurm.conf has Gres={found}"),
        Agreement::NoGpusConfigured => {
            if !found.is_empty() {
                log::warn!("no job can have this node's GPUs until slurm.conf has Gres={found}");
            }
            return Ok(Offer::default());
        }
        // What was found is then no line to recommend.
        Agreement::Differs(wanted) if !faults.is_empty() => {
            return Err(format!("slurm.conf has Gres={wanted}, but {}", faults.join("; ")));
        }
        Agreement::Differs(wanted) if found.is_empty() => {
            return Err(format!("slurm.conf has Gres={wanted}, but no GPU is on offer here"));
        }
        Agreement::Differs(wanted) => {
            return Err(format!("slurm.conf has Gres={wanted}, but the hardware needs Gres={found}"));
        }
    }
    objection(slurm, inventory).map_or(Ok(()), Err)?;

    let units = numbering::arrange(inventory.offered(), pins, of_stock)?;
    let processors = SlurmdProcessors::find(slurm);
    let sockets = processors.and_then(|processors| affinity::sockets(&Tree::live(), &processors, &units));
    // The shard and MPS plugins know a GPU by the name of its one file.
    let takes_all_files =
        host::release().keeps_several_files_together() && !configured.iter().any(Gres::is_shared);
    let files = if takes_all_files { Files::All } else { Files::Own };
    let gpus = records::records(&units, sockets.as_ref(), files, configured);
    Ok(Offer { units, shares: records::typed_shares(configured, &gpus)?, gpus })
}

/// Why units that slurm.conf expects cannot be reported.
fn objection(slurm: &Internals, inventory: &Inventory) -> Option<String> {
    if !slurm.constrains_devices() {
        return Some(NEEDS_DEVICE_CGROUP.to_owned());
    }
    // Slurm would leave such a file out, and number all later devices wrongly.
    let offered = inventory.offered();
    if let Some(file) = offered.iter().flat_map(|held| &held.unit.files).find(|file| !file.exists()) {
        return Some(format!("{} is missing or has the wrong device number", file.path()));
    }
    let mut types_by_id = BTreeMap::new();
    inventory.counts().into_keys().find_map(|name| {
        let other = types_by_id.insert(slurm.id_of(name), name)?;
        Some(format!(
            "Slurm's checksums of the types {other} and {name} are equal; rename one in {}",
            config::DEFAULT_PATH
        ))
    })
}
