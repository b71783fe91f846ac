//! Finds the jobs that held a GPU when something happened to it, including those that have ended since.

use std::collections::BTreeMap;
use std::time::Duration;

use kernel::history::History;
use kernel::stored::Format;
use model::inventory::{Gpu, PciAddress};
use serde::{Deserialize, Serialize};

use crate::Engine;
use crate::ledger::Entry;

/// The size at which the file of ended jobs is full. It then holds about 2,000.
const FULL_BYTES: u64 = 256 << 10;

/// A job that has held GPUs of this node since the boot.
#[derive(Serialize, Deserialize)]
struct EndedJob {
    job: String,
    #[serde(default)]
    owner: Option<u32>,
    gpus: Vec<PciAddress>,
    /// When it ended, in seconds since the boot.
    ended: u64,
}

impl Engine {
    /// Notes that the job of `entry` has ended, if it held a GPU. A failure only costs a name in a later event.
    pub(crate) fn note_ended_job(&self, entry: &Entry) {
        if !entry.gpus.is_empty() {
            let gpus = entry.gpus.iter().map(|gpu| gpu.pci).collect();
            let ended = self.clock.since_boot().as_secs();
            let _ = self.ended_jobs().add(&EndedJob {
                job: entry.job.to_string(),
                owner: entry.owner,
                gpus,
                ended,
            });
        }
    }

    /// Names the jobs that hold a unit of `gpu`, or of any GPU if that is `None`, each with its owner's id if that is known.
    /// With `since`, which counts from the boot, it also names those that have ended after that time.
    pub(super) fn jobs_that_held(
        &self,
        gpu: Option<&Gpu>,
        since: Option<Duration>,
    ) -> BTreeMap<String, Option<u32>> {
        let is_meant = |address: PciAddress| gpu.is_none_or(|gpu| gpu.pci == address);
        let holds_it =
            |entry: &Entry| entry.may_use_any_unit() || entry.gpus.iter().any(|held| is_meant(held.pci));
        let running = self.ledger().entries().readable.into_iter().filter(holds_it);
        let mut jobs: BTreeMap<_, _> = running.map(|entry| (entry.job.to_string(), entry.owner)).collect();
        if let Some(since) = since {
            let held_it =
                |job: &EndedJob| job.ended >= since.as_secs() && job.gpus.iter().copied().any(is_meant);
            jobs.extend(
                self.ended_jobs()
                    .read()
                    .unwrap_or_default()
                    .into_iter()
                    .filter(held_it)
                    .map(|job| (job.job, job.owner)),
            );
        }
        jobs
    }

    /// Returns the file of the jobs that have ended lately.
    fn ended_jobs(&self) -> History<EndedJob> {
        History { path: self.folders.run.join("ended.jsonl"), format: Format::new(1), full_bytes: FULL_BYTES }
    }
}
