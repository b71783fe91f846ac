//! In slurmd: finds the node's units and tells Slurm of them, or of none.
//!
//! An error from here would stop slurmd. So whatever is wrong is logged and no GPU is reported,
//! upon which the controller drains the node for having too few.

use std::collections::BTreeMap;
use std::path::Path;

use super::abi::Internals;
use super::plan::Plan;
use super::records::{self, Agreement, Configured};
use super::slurm_data::{RecordList, SlurmdProcessors};
use super::{affinity, host};
use crate::config::{self, Config};
use crate::inventory::{Gpu, Inventory};
use crate::ledger::{self, Scheduler, admission};
use crate::node::{Caller, Node};
use crate::tree::Tree;

/// These stop slurmd if they are configured and find no GPU to share.
const SHARED_GRES: [&str; 2] = ["shard", "mps"];

/// `stock_load` has the stock plugin build its device list from the records.
pub fn load(slurm: &'static Internals, list: &RecordList, stock_load: impl FnOnce()) -> Plan {
    let configured = list.configured();
    list.remove("gpu");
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
    // Running jobs need Slurm's numbering to stay. The guard keeps new ones from an unhealthy GPU.
    if ledger::entries().flatten().any(|entry| entry.job.scheduler == Scheduler::Slurm && entry.is_live()) {
        inventory.gpus.iter_mut().for_each(Gpu::overlook_trouble);
    }
    let mut withdrawn = config_error.or_else(|| objection(slurm, &configured, &inventory));

    let is_configured = records::compare(&configured, &inventory) != Agreement::NoGpusConfigured;
    if withdrawn.is_none() && is_configured {
        append_records(slurm, list, &configured, &inventory);
    }
    let gpu_records =
        || list.configured().into_iter().filter(|record| record.name == "gpu").collect::<Vec<_>>();
    let ours = gpu_records();
    stock_load();
    if withdrawn.is_none() && gpu_records() != ours {
        withdrawn = Some(
            "Slurm's own GPU detection changed our records; remove AutoDetect from gres.conf".to_owned(),
        );
    }

    if let Some(reason) = &withdrawn {
        log::error!("this node offers no GPUs: {reason}");
        withdraw(list);
    } else if is_configured {
        log::info!("this node offers Gres={}", records::gres_value(&inventory));
    }
    Plan { inventory, naming: node.config.nvidia.visible_devices, withdrawn }
}

pub fn withdraw(list: &RecordList) {
    list.remove("gpu");
    SHARED_GRES.iter().for_each(|name| list.remove(name));
}

/// Why the units cannot be reported.
fn objection(slurm: &Internals, configured: &[Configured], inventory: &Inventory) -> Option<String> {
    let found = records::gres_value(inventory);
    let faults = inventory.all_faults();
    match records::compare(configured, inventory) {
        Agreement::Exact => {}
        Agreement::Untyped => log::warn!("requests by type will fail until slurm.conf has Gres={found}"),
        Agreement::NoGpusConfigured if found.is_empty() => return None,
        Agreement::NoGpusConfigured => {
            log::warn!("no job can have this node's GPUs until slurm.conf has Gres={found}");
            return None;
        }
        // What was found is then no line to recommend.
        Agreement::Differs(wanted) if !faults.is_empty() => {
            return Some(format!("slurm.conf has Gres={wanted}, but {}", faults.join("; ")));
        }
        Agreement::Differs(wanted) if found.is_empty() => {
            return Some(format!("slurm.conf has Gres={wanted}, but no GPU is on offer here"));
        }
        Agreement::Differs(wanted) => {
            return Some(format!("slurm.conf has Gres={wanted}, but the hardware needs Gres={found}"));
        }
    }
    if !slurm.constrains_devices() {
        return Some(super::guard::NEEDS_DEVICE_CGROUP.to_owned());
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

fn append_records(
    slurm: &'static Internals,
    list: &RecordList,
    configured: &[Configured],
    inventory: &Inventory,
) {
    let offered = inventory.offered();
    let processors = SlurmdProcessors::find(slurm);
    let sockets = processors.and_then(|processors| affinity::sockets(&Tree::live(), &processors, &offered));
    // The shard and MPS plugins know a GPU by the name of its one file.
    let is_shared =
        configured.iter().any(|record| SHARED_GRES.contains(&record.name.as_str()) && record.count > 0);
    let with_all_files = host::release().keeps_several_files_together() && !is_shared;
    records::records(&offered, sockets.as_ref(), with_all_files)
        .iter()
        .for_each(|record| list.append(record));
}
