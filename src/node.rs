//! This machine's inventory, from discovery or from the snapshot.
//!
//! The snapshot is the hardware as root last found it, before the site's configuration is applied.
//! It serves processes that are inside a fence or must not wait.

use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::io::Errno;

use crate::capture::Capture;
use crate::config::{self, Config, ConfigError};
use crate::discover::{self, Sources, nvml::NvmlSource};
use crate::fence::verify::{DeviceFiles, try_unit_here};
use crate::ffi;
use crate::grant::Grant;
use crate::inventory::Inventory;
use crate::inventory::layout::LayoutChanged;
use crate::os::stored;
use crate::os::tree::{ReadError, Tree};

pub const SNAPSHOT: &str = "/run/gpufence/inventory.json";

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

    pub fn for_scheduler() -> Result<Self, ConfigError> {
        Self::with_site_config(Caller::Scheduler)
    }

    pub fn for_daemon() -> Result<Self, ConfigError> {
        Self::with_site_config(Caller::Daemon)
    }

    fn with_site_config(caller: Caller) -> Result<Self, ConfigError> {
        Ok(Self::new(Config::load(Path::new(config::DEFAULT_PATH))?, caller))
    }

    pub fn discover(&self) -> Inventory {
        self.configured(self.as_found())
    }

    /// No fence can be made from the result. Inside a job it is the snapshot, since the drivers would show only
    /// part of the node; the second value says so.
    pub fn for_display(&self) -> (Inventory, bool) {
        let (found, is_inside) = match snapshot().ok().flatten() {
            Some(saved) if is_fenced(&saved) => (saved, true),
            saved => {
                let found = self.found_by(discover::for_display, saved);
                let is_inside = !found.all_faults().is_empty() && is_any_file_denied();
                (found, is_inside)
            }
        };
        (self.configured(found), is_inside)
    }

    pub fn capture(&self) -> Capture {
        Capture::take(
            Path::new("/"),
            &self.nvml(),
            snapshot().ok().flatten().map(|saved| saved.gpus).unwrap_or_default(),
        )
    }

    /// Discovers, and replaces the snapshot unless a fence hides part of the node.
    pub fn renew_snapshot(&self) -> Inventory {
        let found = self.as_found();
        let is_worth_saving = (!found.is_empty() || has_snapshot()) && !is_any_file_denied();
        // Jobs can be fenced without it.
        if let Some(Err(error)) = is_worth_saving.then(|| stored::save(SNAPSHOT.as_ref(), &found)) {
            log::error!("{error}");
        }
        self.configured(found)
    }

    /// The snapshot while it is true, or else a new one.
    pub fn for_launch(&self) -> Result<Inventory, LayoutChanged> {
        let Ok(Some(saved)) = snapshot() else { return Ok(self.renew_snapshot()) };
        let may_have_recovered = self.caller == Caller::Person && !saved.all_faults().is_empty();
        match saved.layout.check(&Tree::live()) {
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
            Some(saved) if (is_young && saved.layout.check(&Tree::live()).is_ok()) || is_fenced(&saved) => {
                saved
            }
            saved => self.found_by(discover::discover, saved),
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

    fn as_found(&self) -> Inventory {
        self.found_by(discover::discover, snapshot().ok().flatten())
    }

    fn found_by(&self, discover: fn(&Sources) -> Inventory, saved: Option<Inventory>) -> Inventory {
        let (tree, earlier) = (Tree::live(), saved.map(|saved| saved.gpus).unwrap_or_default());
        discover(&Sources { tree: &tree, nvml: &|only| self.nvml().report(&tree, only), earlier: &earlier })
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
    stored::load(SNAPSHOT.as_ref())
}

/// What is wrong with a granted GPU: by the last health check, or because it has left the bus since.
/// Jobs fail at once on a lost GPU, so many could be given it before the next check.
pub fn trouble_with(grant: &Grant) -> Option<String> {
    let latest = (!grant.units().is_empty()).then(snapshot)?.ok().flatten().unwrap_or_default();
    grant.gpus().find_map(|gpu| {
        let known = latest.gpus.iter().find(|seen| seen.pci == gpu.pci).and_then(|seen| seen.trouble());
        let trouble =
            known.or_else(|| discover::is_lost(&Tree::live(), gpu).then_some(discover::OFF_THE_BUS))?;
        Some(format!("{}: {trouble}", gpu.name))
    })
}

/// Whether this process is inside a fence, by `/dev` alone.
pub fn is_any_file_denied() -> bool {
    DeviceFiles::find().is_ok_and(|files| files.is_any_denied())
}

fn is_fenced(inventory: &Inventory) -> bool {
    inventory.units().any(|held| try_unit_here(held.unit) == Err(Errno::PERM))
}
