//! Remembers damaged GPUs across reboots, until a person resumes them.
//!
//! A reboot clears the count of memory errors and often brings a lost GPU back, but repairs neither. A scheduler
//! whose own drain outlasts a reboot does not need this record, and its adapter adds nothing to it.

use std::path::PathBuf;

use kernel::files::WriteError;
use kernel::stored::Format;
use model::inventory::{Gpu, Inventory, Outlook, PciAddress};
use serde::{Deserialize, Serialize};

use super::Node;
use crate::Engine;

const FORMAT: Format<Vec<DamagedGpu>> = Format::lasting(1);

/// The record of one damaged GPU.
#[derive(Serialize, Deserialize)]
struct DamagedGpu {
    uuid: Option<String>,
    pci: PciAddress,
    reason: String,
}

impl DamagedGpu {
    /// Whether this is the record of `gpu`. It follows the UUID where both have one, so that a new card in the same
    /// slot is offered at once.
    fn describes(&self, gpu: &Gpu) -> bool {
        self.uuid.as_ref().zip(gpu.uuid.as_ref()).map_or(self.pci == gpu.pci, |(ours, its)| ours == its)
    }
}

impl Node<'_> {
    /// Renews the snapshot, and puts each GPU that shows damage on record, so that it stays out after a reboot. It
    /// returns what [`Self::renew_snapshot`] does. A failure to record is only logged.
    pub fn renew_snapshot_and_record_damage(&self) -> Inventory {
        let inventory = self.renew_snapshot();
        self.engine.record_damage(&inventory).unwrap_or_else(|error| log::error!("{error}"));
        inventory
    }
}

impl Engine {
    /// Takes `gpus` off the record of damage, and passes over those that are not on it. The snapshot is not changed:
    /// the next discovery offers them again, unless they still show damage.
    pub fn forget_damage(&self, gpus: &[&Gpu]) -> Result<(), WriteError> {
        let (forgotten, kept): (Vec<_>, Vec<_>) =
            self.damaged_gpus().into_iter().partition(|record| gpus.iter().any(|gpu| record.describes(gpu)));
        if forgotten.is_empty() { Ok(()) } else { FORMAT.save(&self.damage_path(), &kept) }
    }

    /// Adds to the record each GPU of `inventory` that shows damage now and is not yet on it, except those that are
    /// withheld or set aside. It writes only if there is one, and then replaces a record that cannot be read.
    pub(crate) fn record_damage(&self, inventory: &Inventory) -> Result<(), WriteError> {
        let mut records = self.damaged_gpus();
        let known = records.len();
        // A GPU that only awaits a resume may have got it since the inventory was made.
        for gpu in inventory.gpus.iter().filter(|gpu| gpu.is_damaged() && !gpu.awaits_resume) {
            if !records.iter().any(|record| record.describes(gpu)) {
                let reason = gpu.problem().unwrap_or_default().to_owned();
                records.push(DamagedGpu { uuid: gpu.uuid.clone(), pci: gpu.pci, reason });
            }
        }
        if records.len() == known { Ok(()) } else { FORMAT.save(&self.damage_path(), &records) }
    }

    /// Marks each GPU of `inventory` that is on record as damaged and as awaiting a resume, unless it shows its damage
    /// by itself.
    pub(crate) fn mark_recorded_damage(&self, inventory: &mut Inventory) {
        if inventory.gpus.is_empty() {
            return;
        }
        for record in self.damaged_gpus() {
            for gpu in inventory.gpus.iter_mut().filter(|gpu| record.describes(gpu) && !gpu.is_damaged()) {
                let (reason, name) = (&record.reason, &gpu.name);
                gpu.unhealthy =
                    Some(format!("it waits for `gpufence resume {name}`, after this fault: {reason}"));
                (gpu.outlook, gpu.awaits_resume) = (Outlook::Damaged, true);
            }
        }
    }

    /// Reads the record, which counts as empty if it is missing or cannot be read. The latter is logged.
    fn damaged_gpus(&self) -> Vec<DamagedGpu> {
        let loaded = FORMAT.load(&self.damage_path()).inspect_err(|error| log::error!("{error}"));
        loaded.ok().flatten().unwrap_or_default()
    }

    /// Returns the path of the record.
    fn damage_path(&self) -> PathBuf {
        self.folders.lasting.join("damaged.json")
    }
}
