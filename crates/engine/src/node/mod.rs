//! This machine's inventory, from discovery or from the snapshot.
//!
//! The snapshot is the hardware as root last found it, before the site's configuration is applied. It serves the
//! processes that are inside a fence or must not wait for a driver.

pub mod cards;
mod console;
mod damage;
pub mod drains;
mod foreign_processes;
pub mod outage;
mod overview;
mod second_look;

use std::path::{Path, PathBuf};
use std::time::Duration;

use kernel::fence::proof::{DeviceFiles, try_unit_here};
use kernel::files::ReadError;
use kernel::stored::Format;
use kernel::watchdog::{self, WatchdogError};
use model::config::NodeConfig;
use model::inventory::layout::LayoutChange;
use model::inventory::{DRM_MAJOR, Gpu, GuardedMajor, Inventory, NVIDIA_MAJOR, Outlook};
use rustix::io::Errno;

use crate::Engine;
use crate::capture::Capture;
use crate::discover::nvml::{CommandError, Helper, NvmlSource};
use crate::discover::tree::Tree;
use crate::discover::{self, Sources, layout};
pub use overview::{Overview, Scope};

const SNAPSHOT_FORMAT: Format<Inventory> = Format::new(1);
/// An empty note, of which only the time counts.
const HEALTH_CHECK_FILE: &str = "health-check.json";
const HEALTH_CHECK_FORMAT: Format<()> = Format::new(1);
/// How long a discovery may take beyond NVML's own timeout. Each file that hangs uses up some of it.
const TIME_FOR_FILES: Duration = Duration::from_secs(15);

/// The kind of process that asks about the node, which decides how the NVML helper is started.
#[derive(Clone, Copy)]
pub enum Caller {
    /// The `gpufence` command, run by a person.
    Person,
    /// The `gpufence` command, run as a service.
    Daemon,
    /// Another program that has loaded the library. The function finds the `gpufence` command.
    Library(fn() -> Result<PathBuf, CommandError>),
}

/// This machine's GPUs under a site's configuration. Each inventory that it returns is fit for making a fence.
pub struct Node<'a> {
    pub engine: &'a Engine,
    pub config: &'a NodeConfig,
    pub caller: Caller,
}

impl Engine {
    /// Returns the path of the snapshot. None is written on a node that has never had a GPU.
    pub fn snapshot_path(&self) -> PathBuf {
        self.folders.run.join("inventory.json")
    }

    /// Reads the snapshot, without the site's configuration. Returns `None` if there is none.
    pub fn snapshot(&self) -> Result<Option<Inventory>, ReadError> {
        SNAPSHOT_FORMAT.load(&self.snapshot_path())
    }

    /// Makes the next discovery forget what the last one saw of the GPUs that `is_meant` picks: the damage of one that
    /// sleeps, and which of their NVLinks have been up. It does nothing without a snapshot, and a failure is only logged.
    fn forget_readings(&self, is_meant: impl Fn(&Gpu) -> bool) {
        let Ok(Some(mut saved)) = self.snapshot() else { return };
        for gpu in saved.gpus.iter_mut().filter(|gpu| is_meant(gpu)) {
            gpu.links_seen_up.clear();
            // The GPU stays out until the next discovery. That one does not carry over damage with this mark.
            gpu.awaits_resume = gpu.outlook == Outlook::Damaged;
        }
        SNAPSHOT_FORMAT.save(&self.snapshot_path(), &saved).unwrap_or_else(|error| log::error!("{error}"));
    }

    /// Returns how long ago the snapshot was saved, or `None` if there is none.
    pub fn age_of_snapshot(&self) -> Option<Duration> {
        kernel::files::age(&self.snapshot_path())
    }

    /// Notes that a health check has run whose caller acts on the result. A failure is ignored.
    pub fn note_health_check(&self) {
        let _ = HEALTH_CHECK_FORMAT.save(&self.folders.run.join(HEALTH_CHECK_FILE), &());
    }

    /// Returns how long ago [`Self::note_health_check`] was last called, or `None` if it has not been since the boot.
    pub fn age_of_health_check(&self) -> Option<Duration> {
        kernel::files::age(&self.folders.run.join(HEALTH_CHECK_FILE))
    }

    /// Returns the time since the boot at which the snapshot was saved, or `None` if there is none.
    fn time_of_snapshot(&self) -> Option<Duration> {
        Some(self.clock.since_boot().saturating_sub(self.age_of_snapshot()?))
    }
}

impl Node<'_> {
    /// Reads the hardware now, and applies the record of damage and the site's configuration. The snapshot is not
    /// replaced, and a problem that may pass shows at its first sighting. Failures are noted in the inventory.
    pub fn discover(&self) -> Inventory {
        self.configured(self.read_hardware(discover::discover, self.readable_snapshot().as_ref()))
    }

    /// Reads the hardware now, saves it as the snapshot, and returns it with the site's configuration applied. Only
    /// root outside a fence saves, and not on a node that has never had a GPU. Before that it puts each GPU that shows
    /// damage on record, so that it stays out until it is resumed. A failure to save is only logged.
    ///
    /// Schedulers act on the result, so heat or a missed answer is only a suspicion if the GPU was fine in the last
    /// snapshot and the layout has not changed since.
    pub fn renew_snapshot(&self) -> Inventory {
        self.renew(false)
    }

    /// Does what [`Self::renew_snapshot`] does, for a caller that looks between the scheduler's checks. What it suspects is
    /// not confirmed by a check that follows within seconds, since both could have seen the same moment.
    pub fn renew_snapshot_between_checks(&self) -> Inventory {
        self.renew(true)
    }

    /// Does the work of [`Self::renew_snapshot`].
    fn renew(&self, is_between_checks: bool) -> Inventory {
        let mut saved = self.readable_snapshot();
        if let Some(saved) = &mut saved {
            second_look::forget_fresh_suspicions(saved, self.engine.age_of_snapshot());
        }
        let mut found = self.read_hardware(discover::discover, saved.as_ref());
        if let Some(saved) =
            saved.filter(|saved| second_look::is_needed(&found) && self.has_same_layout(saved))
        {
            second_look::doubt_first_sightings(&mut found, &saved);
        }
        let path = self.engine.snapshot_path();
        if (!found.is_empty() || path.exists()) && kernel::users::is_root() && !is_inside_a_fence() {
            let configured = self.configured(found.clone());
            let is_damage_on_record =
                self.engine.record_damage(&configured).inspect_err(|error| log::error!("{error}")).is_ok();
            self.engine.record_changes(&configured, self.engine.time_of_snapshot());
            // An error in the kernel's log is read only until it is recorded, so it must be on record as damage first.
            if is_damage_on_record {
                self.engine.record_logged_errors(&configured);
            }
            found.logged_errors.clear();
            found.is_from_between_checks = is_between_checks;
            // Jobs can be fenced without a snapshot, so a failure is only logged.
            SNAPSHOT_FORMAT.save(&path, &found).unwrap_or_else(|error| log::error!("{error}"));
        }
        self.configured(found)
    }

    /// Returns the inventory from which a new job is granted: the snapshot if the layout is unchanged, or else the
    /// result of [`Self::renew_snapshot`]. For a person, a snapshot with faults is renewed too. If a fence closes any
    /// of its units to this process, the snapshot is never renewed, and a changed layout is the error.
    pub fn for_new_job(&self) -> Result<Inventory, LayoutChange> {
        let Some(saved) = self.readable_snapshot() else { return Ok(self.renew_snapshot()) };
        // Without a scheduler nothing renews the snapshot regularly, so a fault in it may be long over.
        let may_have_recovered = matches!(self.caller, Caller::Person) && !saved.all_faults().is_empty();
        match self.engine.check_layout(&saved.layout) {
            Ok(()) if !may_have_recovered => Ok(self.configured(saved)),
            checked if is_any_unit_closed(&saved) => checked.map(|()| self.configured(saved)),
            _ => Ok(self.renew_snapshot()),
        }
    }

    /// Returns the inventory for a job that has its units already: the snapshot, however old, guarding also the device
    /// numbers that have changed since. No driver is asked, so a fault of another GPU cannot delay the job. Only if no
    /// snapshot can be read is it renewed.
    pub fn for_running_job(&self) -> Inventory {
        let Some(mut saved) = self.readable_snapshot() else { return self.renew_snapshot() };
        layout::guard_against_changes(&mut saved);
        self.configured(saved)
    }

    /// Returns the snapshot if the layout is unchanged and it is younger than `max_age`, or if a fence closes any of its
    /// units to this process. Otherwise it does what [`Self::discover`] does. The snapshot is never replaced.
    pub fn discover_unless_recent(&self, max_age: Duration) -> Inventory {
        let is_recent = self.engine.age_of_snapshot().is_some_and(|age| age < max_age);
        self.configured(match self.readable_snapshot() {
            Some(saved) if (is_recent && self.has_same_layout(&saved)) || is_any_unit_closed(&saved) => saved,
            saved => self.read_hardware(discover::discover, saved.as_ref()),
        })
    }

    /// Records all that a discovery of this machine reads, so that it can be replayed elsewhere.
    pub fn capture(&self) -> Result<Capture, WatchdogError> {
        let (earlier, nvml) =
            (self.readable_snapshot().map(|saved| saved.gpus).unwrap_or_default(), self.nvml());
        watchdog::run(self.discovery_timeout(), || Capture::take(Path::new("/"), &nvml, earlier.clone()))
    }

    /// Applies the site's configuration and this machine's drains to an inventory.
    pub fn configured(&self, mut inventory: Inventory) -> Inventory {
        self.config.apply_to(&mut inventory);
        self.engine.mark_drains(&mut inventory);
        inventory
    }

    /// Returns the snapshot if there is one that can be read. A damaged one is replaced by the next discovery.
    fn readable_snapshot(&self) -> Option<Inventory> {
        self.engine.snapshot().ok().flatten()
    }

    /// Whether the machine still has the layout of `saved`. What cannot be read in time counts as unchanged.
    fn has_same_layout(&self, saved: &Inventory) -> bool {
        self.engine.check_layout(&saved.layout).is_ok()
    }

    /// Runs `discover` in a process of its own, since a driver can block any read, and marks the GPUs that are on
    /// record as damaged. `saved` lets a GPU that is lost keep its name and units. If that process gives no answer, the
    /// result is that of [`unanswered`]. The site's configuration is not applied.
    fn read_hardware(&self, discover: fn(&Sources) -> Inventory, saved: Option<&Inventory>) -> Inventory {
        let (earlier, nvml) = (saved.map_or(&[][..], |saved| &saved.gpus), self.nvml());
        let severities = &self.config.health.severity;
        let found = watchdog::run(self.discovery_timeout(), || {
            let tree = Tree::live();
            discover(&Sources { tree: &tree, nvml: &|only| nvml.report(&tree, only), earlier, severities })
        });
        let mut found = found.unwrap_or_else(|error| unanswered(saved, &error));
        self.engine.judge_foreign_processes(&mut found, severities);
        self.engine.mark_recorded_damage(&mut found);
        found
    }

    /// Returns how long a whole discovery may take.
    fn discovery_timeout(&self) -> Duration {
        self.engine.time_for(self.config.nvidia.timeout() + TIME_FOR_FILES)
    }

    /// Returns the way in which this caller asks NVML.
    fn nvml(&self) -> NvmlSource<'_> {
        let command = match self.caller {
            // This leads to the very program that is running, even if its file has been replaced since.
            Caller::Person | Caller::Daemon => Ok("/proc/self/exe".into()),
            Caller::Library(find_command) => find_command(),
        };
        let keep_environment = matches!(self.caller, Caller::Person);
        NvmlSource::Helper(Helper {
            engine: self.engine,
            command,
            config: &self.config.nvidia,
            keep_environment,
        })
    }
}

/// Makes the inventory for a discovery that gave no answer at all, in which no GPU is offered. It is `saved`, with
/// `error` as a passing fault of each GPU that is not damaged. If no GPU was saved, `error` is a fault of the node, and
/// the DRM and NVIDIA majors are closed.
fn unanswered(saved: Option<&Inventory>, error: &WatchdogError) -> Inventory {
    let Some(mut inventory) = saved.filter(|saved| !saved.gpus.is_empty()).cloned() else {
        let guarded = [DRM_MAJOR, NVIDIA_MAJOR].map(GuardedMajor::closed).into();
        return Inventory { guarded, faults: vec![error.to_string()], ..Inventory::default() };
    };
    for gpu in inventory.gpus.iter_mut().filter(|gpu| !Gpu::is_damaged(gpu)) {
        (gpu.fault, gpu.outlook, gpu.suspicion) = (Some(error.to_string()), Outlook::MayPass, None);
    }
    inventory
}

/// Whether a device cgroup keeps this process from any GPU file in `/dev`. It is false if `/dev` cannot be listed.
pub fn is_inside_a_fence() -> bool {
    DeviceFiles::find().is_ok_and(|files| files.is_any_denied())
}

/// Whether a device cgroup keeps this process from any unit of `inventory`. This is quicker than listing `/dev`.
fn is_any_unit_closed(inventory: &Inventory) -> bool {
    inventory.units().any(|found| try_unit_here(found.unit) == Err(Errno::PERM))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_snapshot_of_format_1_opens_whole() {
        let stored = include_bytes!("../../../../tests/formats/snapshot-1.json");
        let inventory = SNAPSHOT_FORMAT.decode(stored).unwrap();
        let as_json = |bytes: &[u8]| serde_json::from_slice::<serde_json::Value>(bytes).unwrap();
        assert_eq!(as_json(&SNAPSHOT_FORMAT.encode(&inventory).unwrap()), as_json(stored));
        assert_eq!(inventory.units().filter(|found| found.unit.files.gpu_instance().is_some()).count(), 1);
    }
}
