//! What a scheduler that only counts units has reserved for a job on this node.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// A count that the scheduler subtracts from one of the node's resources.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reservation {
    pub resource: String,
    pub count: usize,
    /// When the scheduler stops subtracting it, if that is before the job ends.
    pub lapse: Option<Lapse>,
}

/// How a reservation ends before its job does.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lapse {
    /// The job's age at which nothing is reserved any more.
    pub seconds: u64,
    /// Whether the count falls steadily until then, and not all at once.
    pub is_gradual: bool,
}

impl Reservation {
    /// Returns how many whole units are still reserved when the job has this `age`.
    pub fn count_at(&self, age: Duration) -> usize {
        let Some(Lapse { seconds, is_gradual }) = self.lapse else { return self.count };
        match seconds.saturating_sub(age.as_secs()) {
            0 => 0,
            seconds_left if is_gradual => {
                (self.count as u128 * u128::from(seconds_left) / u128::from(seconds)) as usize
            }
            _ => self.count,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reservation_lapses_at_once_or_gradually() {
        let counts = |lapse| {
            let reservation = Reservation { resource: "units".to_owned(), count: 4, lapse };
            [0, 30, 100, 999].map(|seconds| reservation.count_at(Duration::from_secs(seconds)))
        };
        assert_eq!(counts(None), [4; 4]);
        assert_eq!(counts(Some(Lapse { seconds: 100, is_gradual: false })), [4, 4, 0, 0]);
        assert_eq!(counts(Some(Lapse { seconds: 100, is_gradual: true })), [4, 2, 0, 0]);
    }
}
