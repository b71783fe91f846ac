//! Each decision that gpufence makes about a job or a node, once for all schedulers.
//!
//! A scheduler's adapter turns an event into one of these calls, and the answer into the scheduler's terms:
//!
//! | Call | Decides |
//! |---|---|
//! | [`Engine::prepare_host`] | whether the node can fence jobs, after closing the GPUs to a daemon |
//! | [`Engine::offers`] | which units the scheduler may hand out |
//! | [`Engine::admit`] | whether a task may start, after recording, fencing and proving its grant |
//! | [`Engine::release`] | whether a job's units are free again |
//! | [`Engine::reconcile`] | what becomes of jobs whose end was missed |
//!
//! Whatever stops one of them is a [`Refusal`], which says who is to [`Blame`].

#![forbid(unsafe_code)]

pub mod admission;
pub mod capture;
pub mod config_file;
pub mod discover;
pub mod events;
mod host;
pub mod ledger;
mod lifted;
mod liveness;
pub mod logins;
pub mod node;
pub mod offers;
mod reconcile;
mod refusal;
mod release;
pub mod system;
pub mod usage;
pub mod usage_note;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use kernel::stored::{LASTING_FOLDER, RUN_FOLDER};

use ledger::Ledger;
pub use liveness::JobState;
pub use refusal::{Blame, GpuProblem, Objection, Refusal};
pub use release::{Ending, Units};
use system::{Clock, Kernel, Linux, SystemClock};

/// Makes the decisions. It keeps nothing in memory, so the process that runs it may be killed at any moment.
#[derive(Clone)]
pub struct Engine {
    kernel: Arc<dyn Kernel>,
    clock: Arc<dyn Clock>,
    folders: StateFolders,
    /// The time on the clock at which all waiting for the present event must end.
    deadline: Option<Duration>,
}

/// Where the engine keeps its files.
#[derive(Clone)]
pub struct StateFolders {
    /// For what ends with a reboot: the ledger and the snapshot.
    pub run: PathBuf,
    /// For what must outlast a reboot: drains, damage, events, outages and the last good configuration.
    pub lasting: PathBuf,
}

impl Engine {
    /// Makes an engine without a deadline. Tests pass a fake kernel and clock, and temporary folders.
    pub fn new(kernel: Arc<dyn Kernel>, clock: Arc<dyn Clock>, folders: StateFolders) -> Self {
        Self { kernel, clock, folders, deadline: None }
    }

    /// Makes the engine of this machine. Make one for each event, since it lists the mounts and `/dev` only once.
    pub fn live() -> Self {
        let folders = StateFolders { run: RUN_FOLDER.into(), lasting: LASTING_FOLDER.into() };
        Self::new(Arc::new(Linux::default()), Arc::new(SystemClock), folders)
    }

    /// Returns a copy of this engine with a deadline `timeout` from now, or with its own deadline if that is earlier.
    ///
    /// Each wait has a timeout of its own, but several in a row could outlast the time that a scheduler allows for an
    /// event. So each is cut short at the event's deadline, except the probe of a fence, which always gets its few
    /// seconds so that a late event is not taken for a fault of the node.
    pub fn within(&self, timeout: Duration) -> Self {
        Self { deadline: Some(self.clock.since_boot() + self.time_for(timeout)), ..self.clone() }
    }

    /// Returns how long a wait may take: `timeout`, or the time until the deadline if that is shorter. It is zero once
    /// the deadline has passed.
    pub fn time_for(&self, timeout: Duration) -> Duration {
        self.deadline
            .map_or(timeout, |deadline| timeout.min(deadline.saturating_sub(self.clock.since_boot())))
    }

    /// Returns the seconds since 1970, for times that must outlast a reboot.
    pub fn unix_seconds(&self) -> u64 {
        self.clock.unix_seconds()
    }

    /// Returns the kernel that this engine acts on.
    pub fn kernel(&self) -> &dyn Kernel {
        &*self.kernel
    }

    /// Returns the folders in which this engine keeps its files.
    pub fn folders(&self) -> &StateFolders {
        &self.folders
    }

    /// Returns the record of which job holds which units. Outside the engine it can only be read, or rid of damaged
    /// entries.
    pub fn ledger(&self) -> Ledger<'_> {
        Ledger::of(self)
    }
}
