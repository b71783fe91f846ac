//! Remembers damaged GPUs across reboots, until a person resumes them.
//!
//! A reboot clears the count of memory errors and often brings a lost GPU back, but repairs neither. Only PBS
//! and LSF record anything here. Under Slurm the node's drain does the remembering.

use serde::{Deserialize, Serialize};

use crate::inventory::{Gpu, Inventory, Outlook, PciAddress};
use crate::os::stored::{self, WriteError};

const DAMAGED: &str = "/var/lib/gpufence/damaged.json";
const FORMAT: u32 = 1;
const WAITS: &str = "it waits for";

#[derive(Serialize, Deserialize)]
struct Record {
    uuid: Option<String>,
    pci: PciAddress,
    reason: String,
}

impl Record {
    /// A record follows the card, so that a new card in the same slot is offered at once.
    fn is_of(&self, gpu: &Gpu) -> bool {
        self.uuid.as_ref().zip(gpu.uuid.as_ref()).map_or(self.pci == gpu.pci, |(ours, its)| ours == its)
    }
}

fn records() -> Vec<Record> {
    let loaded = stored::load(DAMAGED.as_ref(), FORMAT).inspect_err(|error| log::error!("{error}"));
    loaded.ok().flatten().unwrap_or_default()
}

/// Adds the damaged GPUs of `inventory` that are not yet recorded.
pub fn record(inventory: &Inventory) -> Result<(), WriteError> {
    let mut records = records();
    // A GPU that only waits may have been resumed since it was looked at.
    let shows_damage =
        |gpu: &Gpu| gpu.is_damaged() && !gpu.sickness.as_ref().is_some_and(|text| text.starts_with(WAITS));
    let is_new = |gpu: &&Gpu| shows_damage(gpu) && !records.iter().any(|record| record.is_of(gpu));
    let new: Vec<_> = inventory.gpus.iter().filter(is_new).collect();
    if new.is_empty() {
        return Ok(());
    }
    records.extend(new.into_iter().map(|gpu| Record {
        uuid: gpu.uuid.clone(),
        pci: gpu.pci,
        reason: gpu.trouble().unwrap_or_default().to_owned(),
    }));
    stored::save(DAMAGED.as_ref(), FORMAT, &records)
}

/// Marks each recorded GPU as unhealthy, unless it shows its damage by itself.
pub fn apply_to(inventory: &mut Inventory) {
    if inventory.gpus.is_empty() {
        return;
    }
    for record in records() {
        for gpu in inventory.gpus.iter_mut().filter(|gpu| record.is_of(gpu) && !gpu.is_damaged()) {
            let (reason, name) = (&record.reason, &gpu.name);
            gpu.sickness = Some(format!("{WAITS} `gpufence resume {name}`, after this fault: {reason}"));
            gpu.outlook = Outlook::Damaged;
        }
    }
}

/// Forgets the damage of `gpus`.
pub fn forget(gpus: &[&Gpu]) -> Result<(), WriteError> {
    let (forgotten, kept): (Vec<_>, Vec<_>) =
        records().into_iter().partition(|record| gpus.iter().any(|gpu| record.is_of(gpu)));
    if forgotten.is_empty() { Ok(()) } else { stored::save(DAMAGED.as_ref(), FORMAT, &kept) }
}
