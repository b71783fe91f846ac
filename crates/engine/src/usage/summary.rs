//! The few figures that sum up a job's use of its GPUs. They can be added up over units and over nodes.

use std::iter::Sum;
use std::ops::Add;

use serde::{Deserialize, Serialize};

/// How a job has used some units. Each time is added up over the units, so two units held for a minute give 120.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Summary {
    /// How many units the job has held.
    pub units: u64,
    pub held_seconds: f64,
    /// The part of the time held for which the load is known.
    pub measured_seconds: f64,
    /// The part for which it is not known. It is zero if that part is negligible.
    pub gap_seconds: f64,
    /// The seconds of full load that the measured load amounts to.
    pub busy_seconds: f64,
    /// The part of the measured time in which a unit did next to nothing.
    pub idle_seconds: f64,
    /// The most memory that a sample found in use on any one unit.
    pub peak_memory_bytes: Option<u64>,
    /// The energy of the time for which that was measured. [`Self::joules`] gives it only if that is the whole time.
    pub measured_joules: Option<f64>,
    /// The part of the time held for which the energy is not known. It is zero if that part is negligible.
    pub energy_gap_seconds: f64,
    /// Whether any of the energy is a share of a whole GPU's, or was worked out from readings of its power.
    pub is_energy_estimate: bool,
    /// Whether another job has held one of the units at the same time.
    pub is_shared: bool,
    /// Whether the job went on for an unknown time after the monitor had stopped. No figure covers that time.
    pub is_cut_short: bool,
}

impl Summary {
    /// Returns the mean load over the time for which it was measured, or `None` if there is no such time.
    pub fn mean_busy_percent(&self) -> Option<f64> {
        (self.measured_seconds > 0.0).then(|| 100.0 * self.busy_seconds / self.measured_seconds)
    }

    /// Returns the energy of the whole time held, or `None` if some of it is not known.
    pub fn joules(&self) -> Option<f64> {
        self.measured_joules.filter(|_| self.energy_gap_seconds == 0.0 && !self.is_cut_short)
    }
}

impl Add for Summary {
    type Output = Self;

    /// Sums up the units of both. The peak is the higher of the two.
    fn add(self, other: Self) -> Self {
        Self {
            units: self.units + other.units,
            held_seconds: self.held_seconds + other.held_seconds,
            measured_seconds: self.measured_seconds + other.measured_seconds,
            gap_seconds: self.gap_seconds + other.gap_seconds,
            busy_seconds: self.busy_seconds + other.busy_seconds,
            idle_seconds: self.idle_seconds + other.idle_seconds,
            peak_memory_bytes: self.peak_memory_bytes.max(other.peak_memory_bytes),
            measured_joules: self.measured_joules.into_iter().chain(other.measured_joules).reduce(f64::add),
            energy_gap_seconds: self.energy_gap_seconds + other.energy_gap_seconds,
            is_energy_estimate: self.is_energy_estimate || other.is_energy_estimate,
            is_shared: self.is_shared || other.is_shared,
            is_cut_short: self.is_cut_short || other.is_cut_short,
        }
    }
}

impl Sum for Summary {
    fn sum<I: Iterator<Item = Self>>(summaries: I) -> Self {
        summaries.fold(Self::default(), Self::add)
    }
}

#[cfg(test)]
mod tests {
    use crate::usage::{Measured, UnitRecord};

    /// Returns a unit that was held for `held` seconds, and measured at `load` and 100 W for `measured` of them.
    fn unit(held: f64, measured: f64, load: f64) -> UnitRecord {
        UnitRecord {
            held_seconds: held,
            samples: 1,
            busy: Measured { amount: load * measured, seconds: measured },
            energy: Measured { amount: 100.0 * measured, seconds: measured },
            peak_memory_bytes: Some(held as u64),
            ..UnitRecord::default()
        }
    }

    #[test]
    fn the_mean_is_weighted_by_time_and_the_peak_is_not_added_up() {
        let both = unit(300.0, 300.0, 1.0).summary() + unit(100.0, 99.0, 0.0).summary();
        assert_eq!(both.mean_busy_percent().map(f64::round), Some(75.0));
        assert_eq!(
            (both.peak_memory_bytes, both.joules(), both.gap_seconds),
            (Some(300), Some(39900.0), 0.0)
        );
    }

    #[test]
    fn a_gap_is_not_idle_time_and_makes_the_total_energy_unknown() {
        let half = unit(200.0, 100.0, 0.8).summary();
        assert_eq!((half.mean_busy_percent(), half.gap_seconds), (Some(80.0), 100.0));
        assert_eq!((half.joules(), half.measured_joules), (None, Some(10000.0)));
    }

    #[test]
    fn a_job_that_no_regular_sample_has_met_has_only_its_time() {
        let short = UnitRecord { samples: 0, ..unit(1.0, 0.9, 0.5) }.summary();
        assert_eq!((short.mean_busy_percent(), short.joules(), short.gap_seconds), (None, None, 1.0));
    }
}
