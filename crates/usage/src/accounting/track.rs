//! Decides which stretch of a job's time a sample's rate stands for.

use crate::sampling::{Mean, Rate};

/// How long after a job's end a sample may come and still have its counters put down to that job.
const MAX_LATENESS_SECONDS: f64 = 1.0;
/// The longest time between two stretches that is no interruption.
const MAX_SEAM_SECONDS: f64 = 0.5;

/// One sample, as it relates to one job's holding of one unit. All times are in seconds since boot.
pub struct Timing {
    /// The times of the previous reading and of this one.
    pub from: f64,
    pub to: f64,
    /// When the job got the unit.
    pub since: f64,
    /// The time up to which the job has held it: that of this reading, or earlier if the job has let go.
    pub until: f64,
    /// Whether this reading's momentary values show the job at work. A sample that is taken because a job starts or
    /// ends would show what came before or after it.
    pub shows_job_at_work: bool,
    /// The longest stretch that one momentary value may stand for.
    pub reach: f64,
}

/// A stretch of time with a known rate.
#[derive(Debug, PartialEq)]
pub struct Stretch {
    pub from: f64,
    pub to: f64,
    pub rate: f64,
    /// Whether the rate is a momentary value, and not a counter's mean.
    pub is_sampled: bool,
}

/// How far one rate of one holding has been accounted for.
pub struct Track {
    /// The time before which nothing more is booked.
    until: f64,
    /// The last momentary value that showed the job at work, and its time.
    last_value: Option<(f64, f64)>,
    /// The end of the last stretch, where the next one should begin.
    booked_until: Option<f64>,
    /// Whether some time was left out after the first stretch.
    pub was_interrupted: bool,
}

impl Track {
    /// Begins the track of a holding that has lasted from `since`. Nothing before `now` is booked.
    pub fn new(since: f64, now: f64) -> Self {
        Self {
            until: now,
            last_value: None,
            booked_until: None,
            was_interrupted: now - since > MAX_LATENESS_SECONDS,
        }
    }

    /// Leaves out the time up to `until`, for which the driver has given nothing that can be believed.
    pub fn skip_to(&mut self, until: f64) {
        (self.until, self.last_value) = (self.until.max(until), None);
        self.resume_at(until);
    }

    /// Notes an interruption if `time` is not where the last stretch has ended.
    fn resume_at(&mut self, time: f64) {
        self.was_interrupted |= self.booked_until.is_some_and(|end| time - end > MAX_SEAM_SECONDS);
    }

    /// Returns the stretch for which `rate` gives the job's figure, if there is one. No two stretches overlap.
    ///
    /// A counter's mean is used if the job had the unit from one reading to the other. Otherwise a momentary value
    /// stands for the time since the one before, and the last one also for the time from it to the job's end.
    pub fn advance(&mut self, rate: Rate, timing: &Timing) -> Option<Stretch> {
        let Timing { from, to, since, until, shows_job_at_work, reach } = *timing;
        if shows_job_at_work {
            self.last_value = rate.momentary.map(|value| (value, to));
        }
        let (earliest, rate, is_sampled) = match (rate.mean, self.last_value) {
            (Mean::Known(mean), _) if from >= since && to - until <= MAX_LATENESS_SECONDS => {
                (from, mean, false)
            }
            (Mean::Broken, _) => {
                self.skip_to(until);
                return None;
            }
            (_, Some((value, time))) if until - time <= reach => (time - reach, value, true),
            _ if shows_job_at_work => {
                self.skip_to(until);
                return None;
            }
            // The next regular sample may yet stand for this time.
            _ => return None,
        };
        let stretch = Stretch { from: earliest.max(self.until), to: until, rate, is_sampled };
        self.resume_at(stretch.from);
        (self.until, self.booked_until) = (self.until.max(until), Some(until));
        (stretch.to > stretch.from).then_some(stretch)
    }
}
