//! The notes that one review of the holds stores for the next review, and for the guard.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use engine::Engine;
use kernel::stored::Format;
use model::inventory::PciAddress;
use serde::{Deserialize, Serialize};

const FORMAT: Format<Notes> = Format::lasting(1);
/// How often holds may be taken away within [`LOSS_SECONDS`] before the node drains in their place.
pub const MAX_LOSSES: usize = 3;
const LOSS_SECONDS: u64 = 86_400;
/// How long we wait after a failure before a hold is tried again.
const RETRY_SECONDS: u64 = 300;

/// The stored notes. Times are in seconds since 1970. Slurm itself is asked what is held, so losing them does no harm.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Notes {
    /// Whether Slurm is known to have no job, comment or drain of ours for a GPU.
    pub is_clean: bool,
    /// For the address of each GPU that is out, the jobs that the node had when that was first seen.
    pub earlier_jobs: BTreeMap<String, Vec<u32>>,
    /// Our jobs that held a unit which was out.
    pub holds: BTreeSet<u32>,
    /// Whether other jobs still have units that are to be held.
    pub awaits_jobs: bool,
    /// When a hold was found to be gone, within the last day.
    pub losses: Vec<u64>,
    /// When a hold last could not be made, and why.
    pub failure: Option<(u64, String)>,
}

impl Notes {
    /// Reads the notes. Missing or damaged ones count as the default.
    pub fn load(engine: &Engine) -> Self {
        FORMAT.load(&path(engine)).ok().flatten().unwrap_or_default()
    }

    /// Saves the notes if they have changed. A failure is only logged.
    pub fn save(&self, engine: &Engine) {
        FORMAT.update(&path(engine), |stored| stored.clone_from(self));
    }

    /// Forgets the losses and the failure that are too old to count at the time `now`.
    pub fn forget_old_failures(&mut self, now: u64) {
        self.losses.retain(|&time| now.abs_diff(time) < LOSS_SECONDS);
        self.failure.take_if(|(time, _)| now.abs_diff(*time) >= RETRY_SECONDS);
    }
}

/// Whether `job` was on the node before the GPU at `gpu` was taken out, and so may have been given it rightly.
pub fn is_earlier_job(engine: &Engine, gpu: PciAddress, job: u32) -> bool {
    Notes::load(engine).earlier_jobs.get(&gpu.to_string()).is_some_and(|jobs| jobs.contains(&job))
}

/// Whether the GPU at `gpu` was out at the last review.
pub fn is_out(engine: &Engine, gpu: PciAddress) -> bool {
    Notes::load(engine).earlier_jobs.contains_key(&gpu.to_string())
}

/// Returns the path of the notes.
fn path(engine: &Engine) -> PathBuf {
    engine.folders().lasting.join("slurm-holds.json")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn notes_of_format_1_open_whole_and_their_failures_age() {
        let stored = include_str!("../../../tests/formats/slurm-holds-1.json").trim_end().as_bytes();
        let mut notes = FORMAT.decode(stored).unwrap();
        assert_eq!(FORMAT.encode(&notes).unwrap(), stored);
        let counts = [299, 300, 86_400].map(|later| {
            notes.forget_old_failures(1_800_000_000 + later);
            (notes.losses.len(), notes.failure.is_some())
        });
        assert_eq!(counts, [(1, true), (1, false), (0, false)]);
    }
}
