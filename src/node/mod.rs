//! This machine's inventory, from discovery or from the snapshot.
//!
//! The snapshot is the hardware as root last found it, before the site's configuration is applied.
//! It serves processes that are inside a fence or must not wait.

pub mod damage;
pub mod outage;
mod second_look;

use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::io::Errno;

use crate::capture::Capture;
use crate::config::Config;
use crate::discover::{self, Sources, nvml::NvmlSource};
use crate::fence::verify::{DeviceFiles, try_unit_here};
use crate::ffi;
use crate::inventory::layout::LayoutChanged;
use crate::inventory::{DRM_MAJOR, Gpu, GuardedMajor, Inventory, NVIDIA_MAJOR, Outlook};
use crate::os::stored;
use crate::os::tree::{ReadError, Tree};
use crate::os::watchdog::{self, WatchdogError};

pub const SNAPSHOT: &str = "/run/gpufence/inventory.json";
const SNAPSHOT_FORMAT: u32 = 1;
/// What a discovery may take beyond NVML's own timeout. Each file that hangs uses up some of it.
const TIME_FOR_FILES: Duration = Duration::from_secs(15);

#[derive(Clone, Copy, PartialEq)]
pub enum Caller {
    /// Runs the `gpufence` command.
    Person,
    /// Has loaded the library, and renews the snapshot regularly.
    Scheduler,
    /// The elim or the LSF service, which are the `gpufence` command.
    Daemon,
}

pub struct Node {
    pub config: Config,
    caller: Caller,
}

impl Node {
    pub fn new(config: Config, caller: Caller) -> Self {
        Self { config, caller }
    }

    pub fn for_scheduler() -> Self {
        Self::new(Config::of_site(), Caller::Scheduler)
    }

    pub fn for_daemon() -> Self {
        Self::new(Config::of_site(), Caller::Daemon)
    }

    pub fn discover(&self) -> Inventory {
        self.configured(self.found_by(discover::discover, snapshot().ok().flatten().as_ref()))
    }

    /// No fence can be made from the result. Inside a job it is the snapshot, since the drivers would show only
    /// part of the node; the second value says so.
    pub fn for_display(&self) -> (Inventory, bool) {
        let (found, is_inside) = match snapshot().ok().flatten() {
            Some(saved) if is_fenced(&saved) => (saved, true),
            saved => {
                let found = self.found_by(discover::for_display, saved.as_ref());
                let is_inside = !found.all_faults().is_empty() && is_any_file_denied();
                (found, is_inside)
            }
        };
        (self.configured(found), is_inside)
    }

    pub fn capture(&self) -> Result<Capture, WatchdogError> {
        let earlier = snapshot().ok().flatten().map(|saved| saved.gpus).unwrap_or_default();
        let nvml = self.nvml();
        watchdog::run(self.discovery_timeout(), || Capture::take(Path::new("/"), &nvml, earlier.clone()))
    }

    /// Discovers, and replaces the snapshot unless a fence hides part of the node.
    ///
    /// Schedulers act on the result, so it shows heat or a missed answer only once two looks in a row have.
    pub fn renew_snapshot(&self) -> Inventory {
        let saved = snapshot().ok().flatten();
        let mut found = self.found_by(discover::discover, saved.as_ref());
        if let Some(saved) =
            saved.filter(|saved| second_look::is_needed(&found) && saved.layout.check_live().is_ok())
        {
            second_look::doubt_first_sightings(&mut found, &saved);
        }
        let is_worth_saving = (!found.is_empty() || has_snapshot()) && !is_any_file_denied();
        // Jobs can be fenced without it.
        if let Some(Err(error)) =
            is_worth_saving.then(|| stored::save(SNAPSHOT.as_ref(), SNAPSHOT_FORMAT, &found))
        {
            log::error!("{error}");
        }
        self.configured(found)
    }

    /// As [`Self::renew_snapshot`], for a scheduler that would offer a damaged GPU again as soon as a reboot
    /// hides the fault. Such a GPU is kept out until a person resumes it.
    pub fn renew_snapshot_and_record_damage(&self) -> Inventory {
        let inventory = self.renew_snapshot();
        damage::record(&inventory).unwrap_or_else(|error| log::error!("{error}"));
        inventory
    }

    /// The node for a later task of a running job, which needs the guarded majors and no word from a driver.
    pub fn for_running_job(&self) -> Result<Inventory, LayoutChanged> {
        let Ok(Some(mut saved)) = snapshot() else { return self.for_launch() };
        saved.guard_against_changes(&Tree::live());
        Ok(self.configured(saved))
    }

    /// The snapshot while it is true, or else a new one.
    pub fn for_launch(&self) -> Result<Inventory, LayoutChanged> {
        let Ok(Some(saved)) = snapshot() else { return Ok(self.renew_snapshot()) };
        let may_have_recovered = self.caller == Caller::Person && !saved.all_faults().is_empty();
        match saved.layout.check_live() {
            Ok(()) if !may_have_recovered => Ok(self.configured(saved)),
            checked if is_fenced(&saved) => checked.map(|()| self.configured(saved)),
            _ => Ok(self.renew_snapshot()),
        }
    }

    /// The snapshot while it is young and true, and otherwise what can be discovered. Nothing is saved.
    pub fn no_older_than(&self, age: Duration) -> Inventory {
        let written = std::fs::metadata(SNAPSHOT).and_then(|file| file.modified());
        let is_young = written.is_ok_and(|time| time.elapsed().is_ok_and(|elapsed| elapsed < age));
        self.configured(match snapshot().ok().flatten() {
            Some(saved) if (is_young && saved.layout.check_live().is_ok()) || is_fenced(&saved) => saved,
            saved => self.found_by(discover::discover, saved.as_ref()),
        })
    }

    /// The inventory that running jobs were granted from.
    pub fn as_granted(&self) -> Result<Inventory, ReadError> {
        Ok(self.configured(snapshot()?.unwrap_or_else(|| self.found_by(discover::discover, None))))
    }

    pub fn configured(&self, mut inventory: Inventory) -> Inventory {
        self.config.apply_to(&mut inventory);
        inventory
    }

    /// Discovers in a process of its own, since a driver can block any of the reads.
    fn found_by(&self, discover: fn(&Sources) -> Inventory, saved: Option<&Inventory>) -> Inventory {
        let (earlier, nvml) = (saved.map_or(&[][..], |saved| &saved.gpus), self.nvml());
        let found = watchdog::run(self.discovery_timeout(), || {
            let tree = Tree::live();
            discover(&Sources { tree: &tree, nvml: &|only| nvml.report(&tree, only), earlier })
        });
        let mut found = found.unwrap_or_else(|error| unanswered(saved, &error));
        damage::apply_to(&mut found);
        found
    }

    fn discovery_timeout(&self) -> Duration {
        self.config.nvidia.timeout() + TIME_FOR_FILES
    }

    fn nvml(&self) -> NvmlSource<'_> {
        let keep_environment = self.caller == Caller::Person;
        NvmlSource::Helper { command: self.command(), config: &self.config.nvidia, keep_environment }
    }

    fn command(&self) -> Result<PathBuf, String> {
        match self.caller {
            // Unlike its path, this still leads to the running program after an upgrade.
            Caller::Daemon => Ok("/proc/self/exe".into()),
            Caller::Person => {
                std::env::current_exe().map_err(|error| format!("cannot find the gpufence command: {error}"))
            }
            Caller::Scheduler => ffi::own_command(),
        }
    }
}

/// A node that has never had a GPU has none.
pub fn has_snapshot() -> bool {
    Path::new(SNAPSHOT).exists()
}

pub fn snapshot() -> Result<Option<Inventory>, ReadError> {
    stored::load(SNAPSHOT.as_ref(), SNAPSHOT_FORMAT)
}

/// Stands in for a discovery that gave no answer at all. It keeps the GPUs that were known, and offers none.
fn unanswered(saved: Option<&Inventory>, error: &WatchdogError) -> Inventory {
    let Some(saved) = saved.filter(|saved| !saved.gpus.is_empty()) else {
        let guarded = [DRM_MAJOR, NVIDIA_MAJOR].map(GuardedMajor::closed).into();
        return Inventory { guarded, faults: vec![error.to_string()], ..Inventory::default() };
    };
    let silent = |gpu: &Gpu| match gpu.is_damaged() {
        true => gpu.clone(),
        false => {
            Gpu { fault: Some(error.to_string()), outlook: Outlook::MayPass, suspicion: None, ..gpu.clone() }
        }
    };
    Inventory { gpus: saved.gpus.iter().map(silent).collect(), ..saved.clone() }
}

/// Whether this process is inside a fence, by `/dev` alone.
pub fn is_any_file_denied() -> bool {
    DeviceFiles::find().is_ok_and(|files| files.is_any_denied())
}

fn is_fenced(inventory: &Inventory) -> bool {
    inventory.units().any(|held| try_unit_here(held.unit) == Err(Errno::PERM))
}
