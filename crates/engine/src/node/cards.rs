//! What the records of damaged and of drained GPUs have in common: each names cards, and is changed under one lock.

use std::io::{self, ErrorKind};
use std::path::Path;
use std::time::Duration;

use kernel::files::{ReadError, WriteError};
use kernel::lock::FileLock;
use kernel::stored::Format;
use model::config::GpuSelector;
use model::inventory::{Gpu, PciAddress};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Engine;

/// How long to wait for another process that is changing a record.
const LOCK_TIMEOUT: Duration = Duration::from_secs(5);
/// What an administrator must do about a record that cannot be read.
const HOW_TO_RECOVER: &str =
    "restore that file, or delete it and drain the GPUs that should stay out (see `gpufence events`)";

/// One physical GPU, wherever it is plugged in.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Card {
    pub uuid: Option<String>,
    /// Where it was when it was put on record.
    pub pci: PciAddress,
}

impl Card {
    /// Returns the card that `gpu` is.
    pub fn of(gpu: &Gpu) -> Self {
        Self { uuid: gpu.uuid.clone(), pci: gpu.pci }
    }

    /// Whether `gpu` is this card. It follows the UUID where both have one, so that a new card in the same slot is
    /// offered at once.
    pub fn is(&self, gpu: &Gpu) -> bool {
        self.uuid.as_ref().zip(gpu.uuid.as_ref()).map_or(self.pci == gpu.pci, |(ours, its)| ours == its)
    }

    /// Whether `selector` gives this card's UUID or its address on record. A name such as `gpu2` belongs to a slot.
    pub fn is_named_by(&self, selector: &GpuSelector) -> bool {
        match selector {
            GpuSelector::Name(_) => false,
            GpuSelector::Address(address) => self.pci == *address,
            GpuSelector::Uuid(uuid) => self.uuid.as_ref().is_some_and(|own| own.eq_ignore_ascii_case(uuid)),
        }
    }
}

/// Reads the record at `path`, which counts as empty if it is missing or cannot be read. The latter is logged. Use
/// [`load_intact`] to decide whether a GPU is offered.
pub(super) fn load<T: Serialize + DeserializeOwned>(format: &Format<Vec<T>>, path: &Path) -> Vec<T> {
    format.load(path).inspect_err(|error| log::error!("{error}")).ok().flatten().unwrap_or_default()
}

/// Reads the record at `path`, which counts as empty if it is missing, and fails if it cannot be read. Any GPU could
/// then be on it, so the error is a reason to offer none, and says how to end that.
pub(super) fn load_intact<T: Serialize + DeserializeOwned>(
    format: &Format<Vec<T>>,
    path: &Path,
) -> Result<Vec<T>, String> {
    match format.load(path) {
        Ok(records) => Ok(records.unwrap_or_default()),
        // A site may close the folder to its users. They only look at the node, and nothing is wrong with the file.
        Err(error) if error.cause.kind() == ErrorKind::PermissionDenied && !kernel::users::is_root() => {
            log::error!("{error}");
            Ok(Vec::new())
        }
        Err(error) => Err(format!("{error}; {HOW_TO_RECOVER}")),
    }
}

impl Engine {
    /// Takes the lock of the records, lets `change` act on the one at `path`, and saves it if it has changed.
    ///
    /// A record that cannot be read is never replaced, since that would put the GPUs on it back into service. `change`
    /// then sees an empty record, and this fails if it adds to that.
    pub(super) fn change_record<T: Clone + PartialEq + Serialize + DeserializeOwned, R>(
        &self,
        format: &Format<Vec<T>>,
        path: &Path,
        change: impl FnOnce(&mut Vec<T>) -> R,
    ) -> Result<R, WriteError> {
        // The lock is beside the records, so that a full or read-only /run does not stop a change.
        let _lock =
            FileLock::exclusive(&self.folders.lasting.join("gpus.lock"), self.time_for(LOCK_TIMEOUT))?;
        let loaded = format.load(path).map(Option::unwrap_or_default);
        let before = loaded.as_deref().unwrap_or_default();
        let mut records = before.to_vec();
        let outcome = change(&mut records);
        if records == before {
            return Ok(outcome);
        }
        if let Err(ReadError { path, cause }) = loaded {
            let problem = format!(
                "the GPUs that it lists would be forgotten, since it cannot be read ({cause}); no GPU is offered \
                 until you {HOW_TO_RECOVER}"
            );
            return Err(WriteError { path, cause: io::Error::other(problem) });
        }
        format.save(path, &records).map(|()| outcome)
    }
}
