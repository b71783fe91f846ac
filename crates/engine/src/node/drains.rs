//! Remembers the GPUs that a person has drained, across reboots, until a person resumes them.
//!
//! A drain is never part of the snapshot. It is read whenever an inventory is configured, so it stops the very next job.

use std::fmt;
use std::path::PathBuf;

use kernel::files::WriteError;
use kernel::stored::Format;
use model::inventory::{Gpu, Inventory};
use serde::{Deserialize, Serialize};

use super::cards::{self, Card};
use crate::Engine;
use crate::events::EventKind;

const FORMAT: Format<Vec<DrainedGpu>> = Format::lasting(1);
/// The start of the text that describes a drain.
const DRAINED_BY: &str = "drained by ";

/// Who took GPUs out of service, when and why.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Drain {
    /// The person's login name.
    pub by: String,
    /// The time as RFC 3339 writes it, such as `2027-01-04T16:50:00Z`.
    pub at: String,
    pub reason: String,
}

/// The record of one drained GPU.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DrainedGpu {
    #[serde(flatten)]
    pub card: Card,
    #[serde(flatten)]
    pub drain: Drain,
}

impl fmt::Display for Drain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{DRAINED_BY}{} at {}: {}", self.by, self.at, self.reason)
    }
}

impl Engine {
    /// Returns the GPUs that are drained, from one small file and without asking a driver. A record that cannot be read
    /// counts as empty, which is logged.
    pub fn drained_gpus(&self) -> Vec<DrainedGpu> {
        cards::load(&FORMAT, &self.drains_path())
    }

    /// Keeps new jobs from `gpus`, and records an event for each. A GPU that is drained already for the same reason
    /// keeps its drain, and one that is drained for another gets the new one. No scheduler is told. It fails if
    /// the record cannot be read.
    pub fn drain(&self, gpus: &[&Gpu], drain: &Drain) -> Result<(), WriteError> {
        let changed = self.change_record(&FORMAT, &self.drains_path(), |records| {
            let mut changed = Vec::new();
            for &gpu in gpus {
                if !records.iter().any(|known| known.card.is(gpu) && known.drain.reason == drain.reason) {
                    records.retain(|known| !known.card.is(gpu));
                    records.push(DrainedGpu { card: Card::of(gpu), drain: drain.clone() });
                    changed.push(gpu);
                }
            }
            changed
        })?;
        for gpu in changed {
            self.record_event(
                EventKind::Drain,
                Some(gpu),
                &format!("{DRAINED_BY}{}: {}", drain.by, drain.reason),
            );
        }
        Ok(())
    }

    /// Returns the cards that are on record as drained or damaged, whether or not the node still has them.
    pub fn cards_on_record(&self) -> Vec<Card> {
        self.drained_gpus().into_iter().map(|record| record.card).chain(self.damaged_cards()).collect()
    }

    /// Takes the cards that `is_meant` picks off the records of drains and of damage, and returns each with what it
    /// was out for. A card that was on both is returned twice. They stay out until the next discovery, and no scheduler
    /// is told. A record that cannot be read is left as it is.
    pub fn resume(&self, is_meant: impl Fn(&Card) -> bool) -> Result<Vec<(Card, String)>, WriteError> {
        self.forget_readings(|gpu| is_meant(&Card::of(gpu)));
        let mut ended = self.forget_damage(&is_meant)?;
        self.change_record(&FORMAT, &self.drains_path(), |records| {
            let drained = records.iter().filter(|record| is_meant(&record.card));
            ended.extend(drained.map(|record| (record.card.clone(), record.drain.to_string())));
            records.retain(|record| !is_meant(&record.card));
        })?;
        Ok(ended)
    }

    /// Sets the `drain` of each GPU of `inventory` to what the record says now. If the record cannot be read, all count
    /// as drained.
    pub fn mark_drains(&self, inventory: &mut Inventory) {
        if inventory.gpus.is_empty() {
            return;
        }
        let records = cards::load_intact(&FORMAT, &self.drains_path());
        for gpu in &mut inventory.gpus {
            gpu.drain = match &records {
                Ok(records) => {
                    records.iter().find(|record| record.card.is(gpu)).map(|record| record.drain.to_string())
                }
                Err(cause) => Some(format!("perhaps drained: {cause}")),
            };
        }
    }

    /// Says why the record of drains cannot be read, if that is so. All GPUs count as drained then.
    pub fn problem_with_drains(&self) -> Option<String> {
        cards::load_intact(&FORMAT, &self.drains_path()).err().map(|cause| cause.to_string())
    }

    /// Returns the path of the record.
    fn drains_path(&self) -> PathBuf {
        self.folders.lasting.join("drained.json")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_of_format_1_opens_whole() {
        let stored = include_str!("../../../../tests/formats/drained-1.json").trim_end().as_bytes();
        let records = FORMAT.decode(stored).unwrap();
        assert_eq!(FORMAT.encode(&records).unwrap(), stored);
        assert_eq!(records[0].drain.to_string(), "drained by ana at 2027-01-04T16:50:00Z: ticket 4711");
    }
}
