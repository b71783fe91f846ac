//! The node's record of faults, drains and returns, which outlasts a reboot. `gpufence events` shows it.

mod changes;
mod holders;

use std::collections::BTreeMap;
use std::time::Duration;

use kernel::files::ReadError;
use kernel::history::History;
use kernel::stored::Format;
use model::inventory::{Gpu, PciAddress};
use serde::{Deserialize, Serialize};

use crate::Engine;

/// The size at which a file of events is full. It then holds about 4,000.
const FULL_BYTES: u64 = 1 << 20;
const MAX_TEXT_CHARACTERS: usize = 1000;

/// Something that has happened to a GPU or to the whole node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Event {
    /// When it was noticed, in seconds since 1970.
    pub time: u64,
    pub kind: EventKind,
    /// The GPU that it concerns, or `None` for the whole node.
    pub gpu: Option<GpuIdentity>,
    /// What was read, or who did what and why. It has no control characters.
    pub text: String,
    /// The jobs that held the GPU, or any GPU of the node, such as `slurm:12`.
    pub jobs: Vec<String>,
    /// The user id of the owner of each of those jobs, where the scheduler has named one.
    #[serde(default)]
    pub owners: BTreeMap<String, u32>,
}

/// What kind of thing has happened.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum EventKind {
    /// A fault was found.
    Fault,
    /// A GPU or the node was taken out of service.
    Drain,
    /// A fault has passed, or a GPU or the node was put back into service.
    Return,
    /// Something was seen that takes nothing out of service, such as throttling or an application's Xid.
    Warning,
}

/// The names by which a GPU is known.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GpuIdentity {
    pub name: String,
    pub pci: PciAddress,
    pub uuid: Option<String>,
}

impl EventKind {
    /// Returns the word that reports use.
    pub fn name(self) -> &'static str {
        match self {
            Self::Fault => "fault",
            Self::Drain => "drain",
            Self::Return => "return",
            Self::Warning => "warning",
        }
    }
}

impl GpuIdentity {
    /// Returns the names of `gpu`.
    fn of(gpu: &Gpu) -> Self {
        Self { name: gpu.name.clone(), pci: gpu.pci, uuid: gpu.uuid.clone() }
    }
}

impl Event {
    /// Returns the event as one line, without its time. `name_of` says what to call the user with a given id.
    pub fn describe(&self, name_of: impl Fn(u32) -> String) -> String {
        let subject = match &self.gpu {
            Some(GpuIdentity { name, pci, uuid: Some(uuid) }) => format!("{name} ({pci}, {uuid})"),
            Some(GpuIdentity { name, pci, uuid: None }) => format!("{name} ({pci})"),
            None => "node".to_owned(),
        };
        let with_owner = |job: &String| match self.owners.get(job) {
            Some(&owner) => format!("{job} of {}", name_of(owner)),
            None => job.clone(),
        };
        let jobs = Vec::from_iter(self.jobs.iter().map(with_owner)).join(", ");
        let separator = if jobs.is_empty() { "" } else { "; used by " };
        format!("{} {subject}: {}{separator}{jobs}", self.kind.name(), self.text)
    }
}

impl Engine {
    /// Adds an event to the node's record and to the system's log, with the jobs that hold `gpu` now. `None` stands for
    /// the whole node. The caller sees to it that each event is recorded once. A failure is only logged.
    pub fn record_event(&self, kind: EventKind, gpu: Option<&Gpu>, text: &str) {
        self.record_event_since(None, kind, gpu, text);
    }

    /// Does what [`Self::record_event`] does, for something that happened at some time after `since`, which counts from
    /// the boot. Jobs that have ended after that time are named too, since a fault often ends its job.
    fn record_event_since(&self, since: Option<Duration>, kind: EventKind, gpu: Option<&Gpu>, text: &str) {
        let jobs = self.jobs_that_held(gpu, since);
        let event = Event {
            time: self.clock.unix_seconds(),
            kind,
            gpu: gpu.map(GpuIdentity::of),
            text: format!("{text:.MAX_TEXT_CHARACTERS$}").replace(char::is_control, " "),
            jobs: jobs.keys().cloned().collect(),
            owners: jobs.into_iter().filter_map(|(job, owner)| Some((job, owner?))).collect(),
        };
        // The user's name is not looked up here, since a directory server could keep a daemon waiting.
        let line = event.describe(|id| format!("user {id}"));
        self.kernel.write_to_system_log(&line.replace(char::is_control, " "));
        self.history_of(kind).add(&event).unwrap_or_else(|error| log::error!("{error}"));
    }

    /// Returns all recorded events, the oldest first.
    pub fn events(&self) -> Result<Vec<Event>, ReadError> {
        let mut events = self.history_of(EventKind::Warning).read()?;
        events.extend(self.history_of(EventKind::Fault).read()?);
        events.sort_by_key(|event| event.time);
        Ok(events)
    }

    /// Returns the file for events of this kind. Any job can cause warnings without end, so they have a file of their
    /// own, where they cannot push a fault out of the record.
    fn history_of(&self, kind: EventKind) -> History<Event> {
        let (name, format) = match kind {
            EventKind::Warning => ("warnings.jsonl", Format::new(1)),
            _ => ("events.jsonl", Format::lasting(1)),
        };
        History { path: self.folders.lasting.join(name), format, full_bytes: FULL_BYTES }
    }
}
