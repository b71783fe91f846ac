//! Keeps the GPUs from users' processes that no scheduler has started, and lets a login into its user's job.

use std::time::Duration;

use kernel::fence::{Cgroup, FenceError, Hierarchy, logins};
use kernel::process::Pinned;
use model::grant::Grant;
use model::inventory::Inventory;

use crate::admission::{Place, Progress, Request, Task};
use crate::ledger::Entry;
use crate::{Engine, Refusal};

/// The systemd services in which users' processes run unless pam_systemd moves them, under each distribution's names.
pub const SERVICES: [&str; 7] = ["ssh", "sshd", "cron", "crond", "atd", "getty", "serial-getty"];
/// How long another process that is changing a denial is waited for.
const LOCK_TIMEOUT: Duration = Duration::from_secs(3);

/// The systemd units of this node in which users' processes run outside any job.
pub struct Logins<'a> {
    hierarchy: Hierarchy,
    units: Vec<Cgroup>,
    nothing: Grant<'a>,
}

impl<'a> Logins<'a> {
    /// Finds `user.slice` and those of [`SERVICES`] and of the site's `more_services` that are running. `node` comes from
    /// [`Node::for_logins`](crate::node::Node::for_logins).
    pub fn find(node: &'a Inventory, more_services: &[String]) -> Result<Self, FenceError> {
        let hierarchy = Hierarchy::find()?;
        let more =
            more_services.iter().map(|name| name.trim().trim_end_matches(".service").trim_end_matches('@'));
        let units = logins::units(&hierarchy, &Vec::from_iter(SERVICES.into_iter().chain(more)));
        Ok(Self { hierarchy, units, nothing: Grant::of_nothing(node) })
    }

    /// Adds the cgroup that the process `pid` is in, unless it lies in one of the units.
    pub fn add_cgroup_of(&mut self, pid: u32) {
        let cgroup = self.hierarchy.cgroup_of(pid).ok();
        self.units.extend(cgroup.filter(|cgroup| !self.units.iter().any(|unit| unit.contains(cgroup))));
    }

    /// Closes the GPUs in each unit. Returns the units in which that has failed, by name.
    pub fn close(&self) -> Vec<(String, FenceError)> {
        self.failures_of(|unit| logins::close(&self.hierarchy, unit, &self.nothing, LOCK_TIMEOUT))
    }

    /// Opens the GPUs again in each unit. Returns the units in which that has failed, by name.
    pub fn open(&self) -> Vec<(String, FenceError)> {
        self.failures_of(|unit| logins::open(unit, &self.nothing, LOCK_TIMEOUT))
    }

    /// Tries the GPUs as an ordinary user in each unit. Returns by name those in which one opens, with `DoesNotHold`, and
    /// those that could not be tried.
    pub fn try_each(&self) -> Vec<(String, FenceError)> {
        self.failures_of(|unit| logins::require_closed(unit, &self.nothing, LOCK_TIMEOUT))
    }

    /// Calls `act` for each unit, and returns the failures. A unit that has stopped meanwhile is left out.
    fn failures_of(&self, act: impl Fn(&Cgroup) -> Result<(), FenceError>) -> Vec<(String, FenceError)> {
        let failure = |unit: &Cgroup| {
            let existed = unit.inode().is_some();
            let error = act(unit).err().filter(|_| !existed || unit.inode().is_some())?;
            Some((format!("/{}", self.hierarchy.relative(unit).display()), error))
        };
        self.units.iter().filter_map(failure).collect()
    }
}

impl Engine {
    /// Returns the entry of the job whose cgroup this process is in, or `None` if there is none or that cannot be read.
    pub fn own_job(&self) -> Option<Entry> {
        self.entry_enclosing(&self.kernel.cgroup_of(std::process::id()).ok()?).ok()?
    }

    /// Moves `login` into the fence that this process is in, after proving that. It then belongs to that job, and is
    /// killed with whatever else the job leaves running. Returns the job's entry, or `None` if this process is in no job.
    pub fn adopt_into_own_job(&self, login: &Pinned, node: &Inventory) -> Result<Option<Entry>, Refusal> {
        let Some(entry) = self.own_job().filter(|entry| !entry.is_unfenced) else { return Ok(None) };
        let (granted, place) =
            (entry.as_granted(node), Place::Existing(self.kernel.cgroup_of(std::process::id())?));
        let (job, grant) = (&entry.job, &Grant::of_all(&granted));
        self.admit(&Request {
            node,
            job,
            grant,
            progress: Progress::Underway,
            place,
            task: Task::Process(login),
        })?;
        Ok(Some(entry))
    }
}
