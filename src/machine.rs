//! What an adapter or a command starts from: the site's configuration and this machine's engine.

use std::time::Duration;

use engine::Engine;
use engine::node::{Caller, Node};

use crate::config::Config;
use crate::{ffi, slurm};

/// This machine during one event or one command.
#[derive(Clone)]
pub struct Machine {
    pub config: Config,
    pub engine: Engine,
    caller: Caller,
}

impl Machine {
    /// Returns this machine with the given configuration, and a new engine that has no deadline.
    pub fn new(config: Config, caller: Caller) -> Self {
        Self { config, engine: Engine::live(), caller }
    }

    /// Returns this machine with the site's configuration, read as [`Config::of_site`] does, and a new engine that has
    /// no deadline. A mistake in the file is noted in the configuration, and is no failure.
    pub fn with_site_config(caller: Caller) -> Self {
        let engine = Engine::live();
        Self { config: Config::of_site(&engine), engine, caller }
    }

    /// Returns this machine with the site's configuration, for the library inside another program. NVML is then asked
    /// through the `gpufence` command that was installed with the library.
    pub(crate) fn for_library() -> Self {
        Self::with_site_config(Caller::Library(ffi::own_command))
    }

    /// Returns this machine with one deadline, `timeout` from now, for all further waits. An earlier deadline stays.
    pub fn within(self, timeout: Duration) -> Self {
        Self { engine: self.engine.within(timeout), ..self }
    }

    /// Returns this machine with gpufence's own names for all types, whatever the site has renamed.
    pub fn without_renames(&self) -> Self {
        let mut machine = self.clone();
        machine.config.node.types.clear();
        machine
    }

    /// Returns the handle through which the machine's GPUs are read under the configuration. Nothing is read yet.
    pub fn node(&self) -> Node<'_> {
        Node { engine: &self.engine, config: &self.config.node, caller: self.caller }
    }

    /// Cleans up the ledger for a health check: deletes Slurm's damaged entries, and ends any scheduler's jobs whose
    /// end was missed, which can kill what they left running. A failure is only logged.
    pub fn tidy_ledger(&self) {
        self.engine.ledger().discard_damaged(&slurm::SCHEDULER);
        self.engine.reconcile().unwrap_or_else(|error| log::warn!("{error}"));
    }
}
