//! Takes the free ones among the wanted units, while the node is paused.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::Obstacle;
use super::choice::{self, Size};
use super::jobs::Jobs;
use super::usage::Usage;

/// How long taking may last in all. The pause lasts longer.
const TIMEOUT: Duration = Duration::from_secs(90);
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// The states in which a node starts no job, but that end by themselves.
const PASSING_STATES: [&str; 5] = ["COMPLETING", "NOT_RESPONDING", "DOWN", "UNKNOWN", "POWERING_UP"];

/// One attempt to have Slurm give us the wanted units.
pub struct Taking<'a> {
    pub jobs: &'a Jobs<'a>,
    pub wanted: &'a BTreeSet<usize>,
    /// Whether slurm.conf knows the units' types.
    pub has_types: bool,
    pub partitions: &'a [String],
    pub site_options: &'a [String],
}

/// Whether a job with this `usage` is a hold: it has some units, and all of them are `wanted`.
pub fn is_a_hold(usage: &Usage, wanted: &BTreeSet<usize>) -> bool {
    usage.is_complete()
        && usage.units().next().is_some()
        && usage.units().all(|number| wanted.contains(&number))
}

impl Taking<'_> {
    /// Starts jobs until the controller confirms that nothing of a wanted unit is free. The caller must end those
    /// of them that are no holds, even if this fails.
    pub fn run(&self) -> Result<(), Obstacle> {
        let (jobs, deadline) = (self.jobs, Instant::now() + TIMEOUT);
        let (mut size, mut unsuspended) = (Size::Several, Vec::new());
        loop {
            let node = jobs.commands.show_node()?;
            let free = jobs.usage_of(&node)?.free(jobs.units.len());
            let Some(gres) = choice::next_request(jobs.units, self.has_types, &free, self.wanted, size)
            else {
                return Ok(());
            };
            // A node that comes back from `reboot ASAP` loses its drain too.
            let is_drained = node.has_state(&["DRAIN", "FAIL"]) && !node.has_state(&["REBOOT_ISSUED"]);
            if Instant::now() >= deadline || is_drained {
                return Err(Obstacle::NotReady(node.value("State").to_owned()));
            }
            if node.has_state(&PASSING_STATES) {
                std::thread::sleep(POLL_INTERVAL);
                continue;
            }
            if !node.has_room_for_a_job() {
                // Suspending a job that is soon cancelled would delay its end, so that is done only when CPUs are short.
                jobs.suspend(unsuspended.pop().ok_or(Obstacle::NoRoom)?)?;
                continue;
            }
            let job = jobs.start(&gres, self.partitions, self.site_options)?;
            if job.usage.units().next().is_none() {
                return Err(Obstacle::NothingGiven(job.id));
            }
            if is_a_hold(&job.usage, self.wanted) {
                jobs.keep(&job)?;
            } else if job.usage.units().any(|unit| self.wanted.contains(&unit)) {
                // It has wanted and other units, so Slurm has not kept to the order that we expected.
                jobs.cancel(&[job.id])?;
                size = Size::Single;
            } else {
                // It has only units that come before the wanted ones, and keeps them until we are done.
                unsuspended.push(job.id);
            }
        }
    }
}
