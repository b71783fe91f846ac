//! What the monitor has measured of one job on this node.
//!
//! A record holds sums and no means, so that it can be added to after a restart, and so that time which was not
//! measured never counts as idle.

use model::inventory::is_default;
use serde::{Deserialize, Serialize};

use super::{Chart, Summary};
use crate::ledger::Job;

/// How much of a unit's time may go unmeasured without being called a gap, unless the measuring was interrupted: these
/// seconds, and this share of the time held. The first sample of a job or step always comes a moment after its start.
const NEGLIGIBLE_SECONDS: f64 = 2.0;
const NEGLIGIBLE_SHARE: f64 = 0.01;

/// One run of a job on this node, with all of its steps.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobRecord {
    /// The job, with the number of its run or of its first step on this node.
    pub job: Job,
    /// The id of the job's owner, who may read the record.
    pub owner: Option<u32>,
    /// How often its scheduler had requeued the job before this run, where the run's number does not tell.
    #[serde(default, skip_serializing_if = "is_default")]
    pub restarts: u32,
    /// When it first held a unit here, in seconds since 1970.
    pub began: f64,
    /// The time up to which the figures go, in seconds since 1970.
    pub updated: f64,
    /// Whether the monitor has found that the job holds nothing any more.
    pub has_ended: bool,
    /// Whether the job ended while no monitor was running, at some time after `updated`.
    pub is_end_unknown: bool,
    /// The seconds between two of the monitor's regular samples.
    pub interval_seconds: u64,
    pub units: Vec<UnitRecord>,
}

/// How a job has used one unit.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct UnitRecord {
    pub name: String,
    pub type_name: String,
    /// The size of the unit's memory.
    pub memory_bytes: Option<u64>,
    pub held_seconds: f64,
    /// How many regular samples were taken while the job held it. Without any, nothing is known of its use.
    pub samples: u64,
    /// The unit's load, as the seconds of full load that it amounts to.
    pub busy: Measured,
    /// Whether the measuring of the load was ever interrupted.
    pub was_load_interrupted: bool,
    /// The part of the time with a known load in which the unit did next to nothing.
    pub idle_seconds: f64,
    /// The most memory that any sample found in use.
    pub peak_memory_bytes: Option<u64>,
    /// How many of the samples gave the memory in use.
    pub memory_samples: u64,
    /// The unit's energy in joules.
    pub energy: Measured,
    pub was_energy_interrupted: bool,
    /// Whether the energy is a share of a whole GPU's energy, or was worked out from readings of its power.
    pub is_energy_estimate: bool,
    /// Whether another job has held the unit at the same time, so that the load and the memory are not this job's alone.
    pub is_shared: bool,
    pub chart: Chart,
}

/// An amount that builds up over time, with the time for which it was measured.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Measured {
    pub amount: f64,
    pub seconds: f64,
}

impl Measured {
    /// Adds a stretch of time in which the amount grew by `rate` each second.
    pub fn add(&mut self, rate: f64, seconds: f64) {
        self.amount += rate * seconds;
        self.seconds += seconds;
    }
}

impl JobRecord {
    /// Whether the ledger's `job` can be the run that this record is about, or a step of it. A job with a marker has
    /// one entry for each run, and a job without has one for each step.
    pub fn may_include(&self, job: &Job) -> bool {
        self.job.has_id_of(job) && (job.marker.is_none() || job.run == self.job.run)
    }

    /// Sums up all units of the job on this node.
    pub fn summary(&self) -> Summary {
        Summary { is_cut_short: self.is_end_unknown, ..self.units.iter().map(UnitRecord::summary).sum() }
    }
}

impl UnitRecord {
    /// Sums up this unit. If the job was too short for a regular sample, all but the time held is unknown.
    pub fn summary(&self) -> Summary {
        let counted = |measured| if self.samples == 0 { Measured::default() } else { measured };
        let (busy, energy) = (counted(self.busy), counted(self.energy));
        Summary {
            units: 1,
            held_seconds: self.held_seconds,
            measured_seconds: busy.seconds,
            gap_seconds: self.gap_in(busy, self.was_load_interrupted),
            busy_seconds: busy.amount,
            idle_seconds: self.idle_seconds.min(busy.seconds),
            peak_memory_bytes: self.peak_memory_bytes,
            measured_joules: (energy.amount > 0.0).then_some(energy.amount),
            energy_gap_seconds: self.gap_in(energy, self.was_energy_interrupted),
            is_energy_estimate: self.is_energy_estimate,
            is_shared: self.is_shared,
            is_cut_short: false,
        }
    }

    /// Returns the time held that `measured` does not cover, or zero if it covers all but a negligible part.
    fn gap_in(&self, measured: Measured, was_interrupted: bool) -> f64 {
        let missing = self.held_seconds - measured.seconds;
        let is_negligible = missing <= NEGLIGIBLE_SECONDS + NEGLIGIBLE_SHARE * self.held_seconds;
        if is_negligible && !was_interrupted && measured.seconds > 0.0 { 0.0 } else { missing.max(0.0) }
    }
}
