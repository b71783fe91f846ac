//! Remembers damaged GPUs across reboots, until a person resumes them.
//!
//! A reboot clears the count of memory errors and often brings a lost GPU back, but repairs neither.

use std::path::PathBuf;

use kernel::files::WriteError;
use kernel::stored::Format;
use model::inventory::{Gpu, Inventory, Outlook};
use serde::{Deserialize, Serialize};

use super::cards::{self, Card};
use crate::Engine;

const FORMAT: Format<Vec<DamagedGpu>> = Format::lasting(1);

/// The record of one damaged GPU.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct DamagedGpu {
    #[serde(flatten)]
    card: Card,
    reason: String,
}

impl Engine {
    /// Takes the cards that `is_meant` picks off the record of damage, and returns each with its damage. The snapshot
    /// is not changed: the next discovery offers them again, unless they still show damage.
    pub(super) fn forget_damage(
        &self,
        is_meant: impl Fn(&Card) -> bool,
    ) -> Result<Vec<(Card, String)>, WriteError> {
        self.change_record(&FORMAT, &self.damage_path(), |records| {
            let (forgotten, kept): (Vec<_>, _) = records.drain(..).partition(|record| is_meant(&record.card));
            *records = kept;
            forgotten.into_iter().map(|record| (record.card, record.reason)).collect()
        })
    }

    /// Adds to the record each GPU of `inventory` that shows damage now and is not yet on it, except those that are
    /// withheld or set aside. It writes only if there is one, and then fails if the record cannot be read.
    pub fn record_damage(&self, inventory: &Inventory) -> Result<(), WriteError> {
        // A GPU that only awaits a resume may have got it since the inventory was made.
        let damaged: Vec<_> =
            inventory.gpus.iter().filter(|gpu| gpu.is_damaged() && !gpu.awaits_resume).collect();
        if damaged.is_empty() {
            return Ok(());
        }
        self.change_record(&FORMAT, &self.damage_path(), |records| {
            for gpu in damaged {
                if !records.iter().any(|record| record.card.is(gpu)) {
                    let reason = gpu.problem().unwrap_or_default().to_owned();
                    records.push(DamagedGpu { card: Card::of(gpu), reason });
                }
            }
        })
    }

    /// Marks each GPU of `inventory` that is on record as damaged and as awaiting a resume, unless it shows its damage
    /// by itself. If the record cannot be read, all GPUs count as unhealthy.
    pub fn mark_recorded_damage(&self, inventory: &mut Inventory) {
        if inventory.gpus.is_empty() {
            return;
        }
        let records = cards::load_intact(&FORMAT, &self.damage_path()).unwrap_or_else(|cause| {
            for gpu in inventory.gpus.iter_mut().filter(|gpu| gpu.problem().is_none()) {
                (gpu.unhealthy, gpu.outlook) =
                    (Some(format!("it may be on record as damaged: {cause}")), Outlook::NeedsSetUp);
            }
            Vec::new()
        });
        for DamagedGpu { card, reason } in records {
            for gpu in inventory.gpus.iter_mut().filter(|gpu| card.is(gpu) && !Gpu::is_damaged(gpu)) {
                let name = &gpu.name;
                gpu.unhealthy =
                    Some(format!("it waits for `gpufence resume {name}`, after this fault: {reason}"));
                (gpu.outlook, gpu.awaits_resume) = (Outlook::Damaged, true);
            }
        }
    }

    /// Returns the cards that are on the record.
    pub(super) fn damaged_cards(&self) -> impl Iterator<Item = Card> {
        cards::load(&FORMAT, &self.damage_path()).into_iter().map(|record| record.card)
    }

    /// Returns the path of the record.
    fn damage_path(&self) -> PathBuf {
        self.folders.lasting.join("damaged.json")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_of_format_1_opens_whole() {
        let stored = include_str!("../../../../tests/formats/damaged-1.json").trim_end().as_bytes();
        let records = FORMAT.decode(stored).unwrap();
        assert_eq!((records.len(), FORMAT.encode(&records).unwrap()), (2, stored.to_vec()));
    }
}
