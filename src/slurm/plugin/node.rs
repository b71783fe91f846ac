//! In slurmd: finds the node's units and tells Slurm of them.
//!
//! Slurm stalls or kills a node's jobs when the count of its GPUs changes. So unhealthy GPUs are reported
//! too, and if the node no longer matches slurm.conf, the units of the slurmd before are reported again. The
//! guard keeps new jobs from them, and the health check drains the node. Only a node that has reported
//! nothing since it booted reports no GPUs, upon which the controller drains it for having too few.

use std::collections::BTreeMap;

use super::abi::Internals;
use super::host;
use super::plan::Plan;
use super::refusal::NEEDS_DEVICE_CGROUP;
use super::slurm_data::{Devices, RecordList, SlurmdProcessors};
use crate::config::{self, Config};
use crate::discover;
use crate::inventory::{Gpu, Inventory, Outlook, UnitRef};
use crate::ledger::release;
use crate::node::{Caller, Node};
use crate::os::tree::Tree;
use crate::slurm::affinity;
use crate::slurm::boot::{NOT_READY, WITHDRAWN};
use crate::slurm::gres::{self, Agreement, Gres};
use crate::slurm::numbering::{self, Numbering, Pin};
use crate::slurm::records::{self, Files, Record};
use crate::slurm::registration::{Registration, Reported};

/// The slurmd that is loading its configuration.
struct Slurmd<'a, F> {
    slurm: &'static Internals,
    list: &'a RecordList,
    /// What slurm.conf and gres.conf say of this node.
    configured: Vec<Gres>,
    /// Has the stock plugin merge the records with what it detects, and list their devices.
    stock_load: F,
}

/// Finds the units, puts their records into `list`, and returns the plan for this slurmd's steps.
pub fn load(slurm: &'static Internals, list: &RecordList, stock_load: impl Fn()) -> Plan {
    let config = Config::of_site();
    if let Some(mistake) = &config.mistake {
        log::error!("{mistake}");
    }
    // Without a configuration the hardware is still described to Slurm, but every GPU is barred below.
    let mut node = Node::new(config.clone(), Caller::Scheduler);
    node.config.mistake = None;
    let (inventory, faults) = discover_all(&node);
    release::sweep().unwrap_or_else(|error| log::error!("{error}"));
    let pins = numbering::pins(&inventory);

    let slurmd = Slurmd { slurm, list, configured: list.configured(), stock_load };
    (slurmd.stock_load)();
    let of_stock = Devices::current().numbering;
    let earlier =
        Registration::load().and_then(|saved| saved.reported).filter(|earlier| slurmd.expects(earlier));
    // A driver numbers the other GPUs anew when it loses one, which must not change Slurm's numbers.
    let of_earlier =
        earlier.as_ref().filter(|_| !faults.is_empty()).map(|earlier| Numbering::of(&earlier.units()));
    let order = slurmd.order(&inventory, &faults, &pins, of_earlier.as_ref().unwrap_or(&of_stock));

    let mut registration = if config.slurm.is_audit() && can_hand_back(&of_stock, &pins) {
        log_audit(&order, &inventory, &of_stock);
        Registration { is_audit: true, ..Registration::default() }
    } else {
        slurmd.take_over(&inventory, order, earlier, !of_stock.0.is_empty())
    };
    if pins.is_empty() && registration.held_over.is_none() && !registration.is_audit {
        missing_file(&inventory).inspect(|cause| log::warn!("{NOT_READY}{cause}"));
    }
    let plan = Plan::new(&inventory, &registration, &config, slurmd.configured.iter().any(Gres::is_shared));
    if !inventory.is_empty() || registration.withdrawn.is_some() || registration.reported.is_some() {
        registration.layout = plan.inventory.layout.clone();
        registration.gres = Some(slurmd.configured.iter().map(Gres::to_string).collect::<Vec<_>>().join(","));
        register(registration);
    }
    plan
}

/// Returns the node as if each GPU whose units are known were healthy, and the faults that this hides.
fn discover_all(node: &Node) -> (Inventory, Vec<String>) {
    let mut inventory = node.renew_snapshot();
    if inventory.gpus.iter().any(|gpu| gpu.units.is_empty() && gpu.outlook == Outlook::MayPass) {
        // No answer is tried again before it is believed.
        inventory = node.renew_snapshot();
    }
    let faults = inventory.all_faults();
    inventory.warnings.iter().for_each(|warning| log::warn!("{warning}"));
    faults.iter().for_each(|fault| log::error!("{fault}"));
    inventory.gpus.iter_mut().for_each(Gpu::overlook_trouble);
    (inventory, faults)
}

fn missing_file(inventory: &Inventory) -> Option<String> {
    let offered = inventory.offered();
    let file = offered.iter().flat_map(|held| &held.unit.files).find(|file| !file.exists())?;
    Some(format!("{} is missing or has the wrong device number", file.path()))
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

fn log_audit(order: &Result<Vec<UnitRef>, String>, inventory: &Inventory, of_stock: &Numbering) {
    match order {
        Ok(units) if units.is_empty() => {}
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

pub fn withdraw(list: &RecordList) {
    list.remove(|gres| gres.name == "gpu" || gres::SHARED.contains(&gres.name.as_str()));
}

impl<F: Fn()> Slurmd<'_, F> {
    /// Whether slurm.conf still has the count and types that were reported before.
    fn expects(&self, earlier: &Reported) -> bool {
        matches!(gres::compare(&self.configured, &earlier.inventory), Agreement::Exact | Agreement::Untyped)
    }

    /// Returns the units to report, in the order of Slurm's numbers, or why they are not what Slurm expects.
    fn order<'a>(
        &self,
        inventory: &'a Inventory,
        faults: &[String],
        pins: &[Pin],
        preferred: &Numbering,
    ) -> Result<Vec<UnitRef<'a>>, String> {
        let found = gres::value(inventory);
        match gres::compare(&self.configured, inventory) {
            Agreement::Exact => {}
            Agreement::Untyped => log::warn!("requests by type will fail until slurm.conf has Gres={found}"),
            Agreement::NoGpusConfigured => {
                if !found.is_empty() {
                    log::warn!("no job can have this node's GPUs until slurm.conf has Gres={found}");
                }
                return Ok(Vec::new());
            }
            // What was found is then no line to recommend.
            Agreement::Differs(wanted) if !inventory.all_faults().is_empty() => {
                return Err(format!("slurm.conf has Gres={wanted}, but {}", faults.join("; ")));
            }
            Agreement::Differs(wanted) if found.is_empty() => {
                return Err(format!("slurm.conf has Gres={wanted}, but no GPU is on offer here"));
            }
            Agreement::Differs(wanted) => {
                return Err(format!(
                    "slurm.conf has Gres={wanted}, but the hardware needs Gres={found}; change that only while no GPU job runs here"
                ));
            }
        }
        self.require_distinct_types(inventory)?;
        numbering::arrange(inventory.offered(), pins, preferred)
    }

    fn require_distinct_types(&self, inventory: &Inventory) -> Result<(), String> {
        let mut types_by_id = BTreeMap::new();
        for name in inventory.counts().into_keys() {
            if let Some(other) = types_by_id.insert(self.slurm.id_of(name), name) {
                let file = config::DEFAULT_PATH;
                return Err(format!(
                    "Slurm's checksums of the types {other} and {name} are equal; rename one in {file}"
                ));
            }
        }
        Ok(())
    }

    /// Replaces Slurm's records by the best that there is, and says what came of it.
    fn take_over(
        &self,
        inventory: &Inventory,
        order: Result<Vec<UnitRef>, String>,
        earlier: Option<Reported>,
        has_stock_records: bool,
    ) -> Registration {
        let has_gpus = self.configured.iter().any(Gres::is_gpu);
        let withdrawn =
            (has_gpus && !self.slurm.constrains_devices()).then(|| NEEDS_DEVICE_CGROUP.to_owned());
        let (reported, held_over) = match (order, earlier) {
            (Ok(units), _) => {
                let order = units.iter().map(|held| held.unit.name.clone()).collect();
                (Reported { inventory: inventory.clone(), order }, None)
            }
            (Err(reason), Some(earlier)) => {
                log::error!(
                    "this node goes on reporting its earlier GPUs, for the jobs that hold them: {reason}"
                );
                (earlier, Some(reason))
            }
            // Jobs from before the installation may hold the GPUs that gres.conf describes.
            (Err(reason), None) if has_stock_records => {
                log::error!("{NOT_READY}{reason}");
                return Registration { withdrawn: Some(reason), ..Registration::default() };
            }
            (Err(reason), None) => return self.report_nothing(reason),
        };
        if let Err(reason) = self.report(&reported.units()) {
            return self.report_nothing(reason);
        }
        match &withdrawn {
            Some(reason) => log::error!("{NOT_READY}{reason}"),
            None if has_gpus && held_over.is_none() => {
                log::info!("this node offers Gres={}", gres::value(inventory))
            }
            None => {}
        }
        Registration {
            withdrawn,
            reported: has_gpus.then_some(reported),
            held_over,
            ..Registration::default()
        }
    }

    fn report(&self, units: &[UnitRef]) -> Result<(), String> {
        let processors = SlurmdProcessors::find(self.slurm);
        let sockets = processors.and_then(|processors| affinity::sockets(&Tree::live(), &processors, units));
        // The shard and MPS plugins know a GPU by the name of its one file.
        let takes_all_files =
            host::release().keeps_several_files_together() && !self.configured.iter().any(Gres::is_shared);
        let files = if takes_all_files { Files::All } else { Files::Own };
        let mut gpus = records::records(units, sockets.as_ref(), files, &self.configured);
        records::stand_in_for_missing_files(&mut gpus, units)
            .map_err(|error| format!("a device file is missing, and no stand-in can be made: {error}"))?;
        let shares = if gpus.is_empty() {
            Vec::new()
        } else {
            records::typed_shares(&self.configured, &gpus).map_err(|error| error.to_string())?
        };

        self.set_gpus(&records::disguised(&gpus));
        (self.stock_load)();
        let numbering = Devices::current().numbering;
        if !units.iter().zip(0..).all(|(held, index)| numbering.index_of(held.unit) == Some(index)) {
            return Err(
                "Slurm's own GPU detection changed our records; remove AutoDetect from gres.conf".to_owned()
            );
        }
        self.set_gpus(&gpus);
        self.list.remove(records::is_typed_share_without_files);
        shares.iter().for_each(|share| self.list.append(share));
        Ok(())
    }

    fn set_gpus(&self, records: &[Record]) {
        self.list.remove(|gres| gres.name == "gpu");
        records.iter().for_each(|record| self.list.append(record));
    }

    fn report_nothing(&self, reason: String) -> Registration {
        log::error!("{WITHDRAWN}{reason}");
        withdraw(self.list);
        (self.stock_load)();
        Registration { withdrawn: Some(reason), ..Registration::default() }
    }
}
