//! In slurmd: finds the node's units and tells Slurm of them.
//!
//! Slurm stalls or kills a node's jobs when the count of its GPUs changes. So unhealthy GPUs are reported
//! too, and if the node no longer matches slurm.conf, the units of the slurmd before are reported again. The
//! guard keeps new jobs from them, and the health check drains the node. Only a node that has reported
//! nothing since it booted reports no GPUs, upon which the controller drains it for having too few.

use std::collections::BTreeMap;
use std::io;

use engine::Engine;
use engine::discover::may_have_gpus;
use engine::discover::tree::Tree;
use engine::node::Node;
use kernel::files::device_exists;
use model::config::DEFAULT_PATH;
use model::inventory::{Gpu, Inventory, Outlook, UnitRef};

use super::abi::Internals;
use super::host::{self, HostError};
use super::plan::Plan;
use super::slurm_data::{Devices, RecordList, SlurmdProcessors};
use super::step::NEEDS_DEVICE_CGROUP;
use crate::machine::Machine;
use crate::slurm::gres::{self, Agreement, Gres};
use crate::slurm::numbering::{self, BrokenPin, Numbering, Pin};
use crate::slurm::records::{self, Files, NoGpuToShare, Record};
use crate::slurm::registration::{Registration, Reported};
use crate::slurm::{affinity, boot};

const NOT_READY: &str = "this node is not ready for GPU jobs";

/// Why the node's units cannot be reported to Slurm.
#[derive(Debug, thiserror::Error)]
enum ReportError {
    #[error("slurm.conf has Gres={wanted}, but {}", faults.join("; "))]
    Faulty { wanted: String, faults: Vec<String> },
    #[error("slurm.conf has Gres={wanted}, but this node offers no GPU; `gpufence list` says why")]
    NoGpus { wanted: String },
    #[error(
        "slurm.conf has Gres={wanted}, but the hardware needs Gres={found}; change that only while no GPU job runs here, because Slurm would kill the job"
    )]
    OtherGpus { wanted: String, found: String },
    #[error(
        "Slurm cannot tell the types {0} and {1} apart, because their checksums are equal; rename one under [types] in {DEFAULT_PATH}"
    )]
    TypesCollide(String, String),
    #[error(transparent)]
    Renumbered(#[from] BrokenPin),
    #[error("a device file is missing, and no stand-in for it can be made under /run/gpufence: {0}")]
    NoStandIn(io::Error),
    #[error(transparent)]
    Shares(#[from] NoGpuToShare),
    #[error(
        "Slurm's own GPU detection has changed the GPUs that gpufence reported; remove AutoDetect from gres.conf"
    )]
    ChangedByAutoDetect,
}

/// The slurmd that is loading its configuration.
struct Slurmd<'a, F> {
    slurm: &'static Internals,
    list: &'a RecordList,
    /// What slurm.conf and gres.conf say of this node.
    configured: Vec<Gres>,
    /// The numbers that stock Slurm gives the GPUs by that configuration.
    stock_numbering: &'a Numbering,
    /// Has the stock plugin merge the records with what it detects, and list their devices.
    stock_load: F,
}

/// Discovers the node, ends the jobs whose end was missed, puts the units' records into `list` unless audit mode leaves
/// that to stock Slurm, and returns the plan for this slurmd's steps. Problems are logged, never returned. It saves the
/// registration on a node with GPUs, but under `slurmd -G` only reports whether the node is ready.
pub fn load(slurm: &'static Internals, list: &RecordList, stock_load: impl Fn()) -> Plan {
    // A slurmd that was started by hand is in its administrator's login, where cgroup v1 may close the GPUs.
    kernel::fence::denial::step_outside_of_login().unwrap_or_else(|error| log::error!("{error}"));
    let mut machine = Machine::for_library();
    let config = machine.config.clone();
    // Without a configuration the hardware is still described to Slurm, but the plan bars every GPU.
    if let Some(mistake) = machine.config.node.mistake.take() {
        log::error!("{mistake}");
    }
    let engine = &machine.engine;
    let (inventory, faults) = discover_as_if_healthy(&machine.node());
    engine.reconcile().unwrap_or_else(|error| log::error!("{error}"));
    let entries = engine.ledger().entries();
    entries.damaged.iter().for_each(|error| log::error!("{error}"));
    let pins = numbering::pins(engine, &entries.readable, &inventory);

    let configured = list.configured();
    stock_load();
    let stock_numbering = Devices::current().numbering;
    let slurmd = Slurmd { slurm, list, configured, stock_numbering: &stock_numbering, stock_load };
    let earlier =
        Registration::load(engine).and_then(|saved| saved.reported).filter(|earlier| slurmd.expects(earlier));
    // Slurm's numbers must stay as they were if a driver has lost a GPU and numbered the others anew, or if a damaged
    // entry may hide a running step.
    let must_keep_numbers = !faults.is_empty() || !entries.damaged.is_empty();
    let earlier_numbering =
        earlier.as_ref().filter(|_| must_keep_numbers).map(|earlier| Numbering::of(&earlier.units()));
    let order =
        slurmd.order(&inventory, faults, &pins, earlier_numbering.as_ref().unwrap_or(&stock_numbering));

    let mut registration = if config.slurm.is_audit() && can_hand_back(&stock_numbering, &pins) {
        log_audit(&order, &inventory, &stock_numbering);
        Registration { is_audit: true, ..Registration::default() }
    } else {
        slurmd.take_over(&inventory, order, earlier)
    };
    let is_idle_and_current = pins.is_empty() && registration.held_over.is_none() && !registration.is_audit;
    let missing = is_idle_and_current
        .then(|| missing_file(&inventory).or_else(|| missing_fabric(&inventory)))
        .flatten();
    missing.iter().for_each(|cause| log::warn!("{NOT_READY}: {cause}"));

    let plan =
        Plan::new(&inventory, &registration, &config.node, slurmd.configured.iter().any(Gres::is_shared));
    if only_prints_gres() {
        boot::report_verdict(registration.withdrawn.or(missing));
    } else if !inventory.is_empty() || registration.withdrawn.is_some() || registration.reported.is_some() {
        registration.layout = plan.inventory.layout.clone();
        registration.gres = Some(slurmd.configured.iter().map(Gres::to_string).collect::<Vec<_>>().join(","));
        registration.save(engine);
    }
    plan
}

/// Discovers the node, twice if a GPU gives no answer, and renews the snapshot. Returns the node as if each GPU that
/// can be fenced were healthy, and all faults that were found. Faults and warnings are logged.
fn discover_as_if_healthy(node: &Node) -> (Inventory, Vec<String>) {
    let mut inventory = node.renew_snapshot();
    if inventory.gpus.iter().any(|gpu| gpu.units.is_empty() && gpu.outlook == Outlook::MayPass) {
        // A GPU that gives no answer is tried again before that is believed.
        inventory = node.renew_snapshot();
    }
    let faults = inventory.all_faults();
    inventory.warnings.iter().for_each(|warning| log::warn!("{warning}"));
    faults.iter().for_each(|fault| log::error!("{fault}"));
    inventory.gpus.iter_mut().for_each(Gpu::treat_as_healthy);
    (inventory, faults)
}

/// Returns a message about the first device file that an offered unit needs and that is missing or has the wrong device
/// number, if there is one.
fn missing_file(inventory: &Inventory) -> Option<String> {
    let offered = inventory.offered();
    let file = offered.iter().flat_map(|found| found.unit.files.iter()).find(|&file| !device_exists(file))?;
    Some(format!("{} is missing or has the wrong device number", file.path()))
}

/// Returns a message about the first offered GPU that has yet to join its NVLink fabric, if there is one.
fn missing_fabric(inventory: &Inventory) -> Option<String> {
    let gpu = inventory.gpus.iter().find(|gpu| gpu.is_offered() && gpu.has_joined_fabric == Some(false))?;
    Some(format!("{} has not joined the NVLink fabric", gpu.name))
}

/// Logs why this slurmd's structures must not be touched, as in a series that we do not know, and saves that as its
/// registration, except under `slurmd -G`. Its records stay as they are, and the guard refuses its steps. It does
/// nothing on a node without GPUs.
pub fn record_unsupported_slurm(reason: &HostError) {
    if may_have_gpus() {
        log::error!("{reason}");
        if !only_prints_gres() {
            Registration { withdrawn: Some(reason.to_string()), ..Registration::default() }
                .save(&Engine::live());
        }
    }
}

/// Whether this process is `slurmd -G`, which exits at once and may have another configuration than the running one.
fn only_prints_gres() -> bool {
    std::env::args_os().any(|argument| has_option_g(&argument.to_string_lossy()))
}

/// Whether one of slurmd's arguments has the option `-G`, alone or among others as in `-vG`. A `G` in an option's
/// value, as in `-NGPU01`, does not count.
fn has_option_g(argument: &str) -> bool {
    const OPTIONS_WITH_A_VALUE: &str = "dfFLnN";
    let Some(options) = argument.strip_prefix('-').filter(|rest| !rest.starts_with('-')) else {
        return false;
    };
    options.chars().take_while(|&option| !OPTIONS_WITH_A_VALUE.contains(option)).any(|option| option == 'G')
}

/// Whether stock Slurm gives each pinned unit its pinned number, and so can take charge. If not, it logs why.
fn can_hand_back(stock_numbering: &Numbering, pins: &[Pin]) -> bool {
    let Some(Pin { unit, index, job }) = stock_numbering.broken_pin(pins) else { return true };
    log::error!(
        "audit mode is put off: job {job} holds {} as GPU {index}, and stock Slurm would not number it so; restart slurmd when such jobs have ended",
        unit.name
    );
    false
}

/// Logs what gpufence would offer if it were in charge, or why it would offer nothing, and the units that stock Slurm
/// does not know. An empty `order` is not logged.
fn log_audit(order: &Result<Vec<UnitRef>, ReportError>, inventory: &Inventory, stock_numbering: &Numbering) {
    match order {
        Ok(units) if units.is_empty() => {}
        Ok(_) => log::info!(
            "audit: stock Slurm is in charge; gpufence would offer Gres={}",
            gres::value(inventory)
        ),
        Err(reason) => log::warn!("audit: stock Slurm is in charge; gpufence would offer no GPUs: {reason}"),
    }
    let unknown = inventory.units().filter(|found| stock_numbering.index_of(found.unit).is_none());
    let unknown: Vec<_> = unknown.map(|found| found.unit.name.as_str()).collect();
    if !unknown.is_empty() {
        log::warn!(
            "audit: stock Slurm does not know {}, which every job can therefore open",
            unknown.join(", ")
        );
    }
}

/// Removes the records of all GPUs from `list`, and those of the shards and MPS shares that divide them.
pub fn withdraw(list: &RecordList) {
    list.remove(|gres| gres.name == "gpu" || gres::SHARED.contains(&gres.name.as_str()));
}

impl<F: Fn()> Slurmd<'_, F> {
    /// Whether slurm.conf still has the count and types that an earlier slurmd reported.
    fn expects(&self, earlier: &Reported) -> bool {
        matches!(gres::compare(&self.configured, &earlier.inventory), Agreement::Exact | Agreement::Untyped)
    }

    /// Returns the offered units in the order of Slurm's numbers, in which `pins` come before `preferred`. If
    /// slurm.conf has no GPUs, the list is empty and any that were found get a warning, as does a count without types.
    /// It fails if the counts or types differ from slurm.conf's, two types have one checksum, or a pin is broken.
    fn order<'a>(
        &self,
        inventory: &'a Inventory,
        faults: Vec<String>,
        pins: &[Pin],
        preferred: &Numbering,
    ) -> Result<Vec<UnitRef<'a>>, ReportError> {
        let found = gres::value(inventory);
        match gres::compare(&self.configured, inventory) {
            Agreement::Exact => {}
            Agreement::Untyped => {
                log::warn!("jobs that ask for a GPU type will fail until slurm.conf has Gres={found}")
            }
            Agreement::NoGpusConfigured => {
                if !found.is_empty() {
                    log::warn!("no job can have this node's GPUs until slurm.conf has Gres={found}");
                }
                return Ok(Vec::new());
            }
            // While a fault hides some units, what was found is no line to recommend.
            Agreement::Differs(wanted) if !inventory.all_faults().is_empty() => {
                return Err(ReportError::Faulty { wanted, faults });
            }
            Agreement::Differs(wanted) if found.is_empty() => return Err(ReportError::NoGpus { wanted }),
            Agreement::Differs(wanted) => return Err(ReportError::OtherGpus { wanted, found }),
        }
        self.require_distinct_types(inventory)?;
        Ok(numbering::arrange(inventory.offered(), pins, preferred)?)
    }

    /// Fails if two of the node's types have the same checksum, by which Slurm tells types apart.
    fn require_distinct_types(&self, inventory: &Inventory) -> Result<(), ReportError> {
        let mut types_by_id = BTreeMap::new();
        for name in inventory.counts().into_keys() {
            if let Some(other) = types_by_id.insert(self.slurm.id_of(name), name) {
                return Err(ReportError::TypesCollide(other.to_owned(), name.to_owned()));
            }
        }
        Ok(())
    }

    /// Reports the units in `order` to Slurm, and returns the outcome unsaved. If `order` is an error, it reports the
    /// `earlier` units, or else leaves gres.conf's records, or else reports no GPU, as it does if reporting fails. The
    /// result is `withdrawn` in the last two cases, and if Slurm has GPUs but no device cgroups.
    fn take_over(
        &self,
        inventory: &Inventory,
        order: Result<Vec<UnitRef>, ReportError>,
        earlier: Option<Reported>,
    ) -> Registration {
        let (reported, held_over) = match (order, earlier) {
            (Ok(units), _) => {
                let order = units.iter().map(|found| found.unit.name.clone()).collect();
                (Reported { inventory: inventory.clone(), order }, None)
            }
            (Err(reason), Some(earlier)) => {
                log::error!(
                    "this node goes on reporting its earlier GPUs, for the jobs that hold them: {reason}"
                );
                (earlier, Some(reason.to_string()))
            }
            // Jobs from before the installation may hold the GPUs that gres.conf describes.
            (Err(reason), None) if !self.stock_numbering.0.is_empty() => {
                log::error!("{NOT_READY}: {reason}");
                return Registration { withdrawn: Some(reason.to_string()), ..Registration::default() };
            }
            (Err(reason), None) => return self.report_nothing(&reason),
        };
        if let Err(reason) = self.report(&reported.units()) {
            return self.report_nothing(&reason);
        }
        let has_gpus = self.configured.iter().any(Gres::is_gpu);
        let withdrawn =
            (has_gpus && !self.slurm.constrains_devices()).then(|| NEEDS_DEVICE_CGROUP.to_owned());
        match &withdrawn {
            Some(reason) => log::error!("{NOT_READY}: {reason}"),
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

    /// Replaces Slurm's GPU records with one for each of `units`, and its typed shares with one for each GPU, making
    /// stand-ins for missing device files. It fails if a stand-in or a share cannot be made, or if the stock plugin
    /// then numbers the units in another order, which leaves made-up records in the list.
    fn report(&self, units: &[UnitRef]) -> Result<(), ReportError> {
        let processors = SlurmdProcessors::find(self.slurm);
        let sockets = processors.and_then(|processors| affinity::sockets(&Tree::live(), &processors, units));
        // The shard and MPS plugins know a GPU by the name of its one file.
        let takes_all_files =
            host::release().keeps_several_files_together() && !self.configured.iter().any(Gres::is_shared);
        let files = if takes_all_files { Files::All } else { Files::Own };
        let mut gpus = records::records(units, sockets.as_ref(), files, &self.configured);
        records::steer(&mut gpus, units, &self.configured, self.stock_numbering);
        records::stand_in_for_missing_files(&mut gpus, units).map_err(ReportError::NoStandIn)?;
        let shares =
            if gpus.is_empty() { Vec::new() } else { records::typed_shares(&self.configured, &gpus)? };

        self.set_gpus(&records::disguised(&gpus));
        (self.stock_load)();
        let numbering = Devices::current().numbering;
        if !units.iter().zip(0..).all(|(found, index)| numbering.index_of(found.unit) == Some(index)) {
            return Err(ReportError::ChangedByAutoDetect);
        }
        self.set_gpus(&gpus);
        self.list.remove(records::is_typed_share_without_files);
        shares.iter().for_each(|share| self.list.append(share));
        Ok(())
    }

    /// Replaces all GPU records in Slurm's list with `records`.
    fn set_gpus(&self, records: &[Record]) {
        self.list.remove(|gres| gres.name == "gpu");
        records.iter().for_each(|record| self.list.append(record));
    }

    /// Logs `reason`, removes all records of GPUs and their shares, and has the stock plugin load what is left. Returns
    /// an unsaved registration that is withdrawn for that reason.
    fn report_nothing(&self, reason: &ReportError) -> Registration {
        log::error!("this node offers no GPUs: {reason}");
        withdraw(self.list);
        (self.stock_load)();
        Registration { withdrawn: Some(reason.to_string()), ..Registration::default() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_g_in_the_value_of_an_option_is_not_the_option_g() {
        assert_eq!(["-G", "-vG", "-GNgpu01"].map(has_option_g), [true; 3]);
        assert_eq!(
            ["-NGPU01", "-Df/etc/GPU/slurm.conf", "--conf=Gres=gpu:1", "GPU01"].map(has_option_g),
            [false; 4]
        );
    }
}
