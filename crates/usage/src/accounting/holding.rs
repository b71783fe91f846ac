//! Adds samples to the record of one unit, for as long as one job holds it.

use engine::usage::UnitRecord;
use model::inventory::{PciAddress, UnitKind, UnitRef};

use super::track::{Timing, Track};
use crate::sampling::reading::Clients;
use crate::sampling::{GpuFigures, UnitFigures};

/// The load below which a unit counts as idle.
pub const IDLE_PERCENT: f64 = 2.0;
/// How long a job must have had a unit before a momentary value is its own. NVIDIA's load covers up to a second.
const SETTLING_SECONDS: f64 = 1.0;
/// For how many intervals one momentary value may stand. It is above one because a sample can be late.
const REACH_IN_INTERVALS: f64 = 1.5;

/// One job's unbroken holding of one unit. All times are in seconds since boot.
pub struct Holding {
    pub pci: PciAddress,
    /// The place of the unit's record in the job's.
    pub index: usize,
    /// Whether the unit is only a part of its GPU.
    is_part: bool,
    since: f64,
    /// The time up to which the holding has been added to the time held.
    held_until: f64,
    /// When the job was found to have let go.
    pub released: Option<f64>,
    pub has_been_sampled: bool,
    /// Whether the driver has ever listed a client of the unit, where it counts for each client.
    has_had_client: bool,
    load: Track,
    energy: Track,
    /// The memory in use at the last regular sample, and the time of that.
    last_memory: Option<(u64, f64)>,
}

/// What a round of samples says about a holding.
pub struct Sample<'a> {
    /// The figures of the unit's GPU, unless the node no longer has that unit.
    pub figures: Option<(&'a GpuFigures, &'a UnitFigures)>,
    pub time: f64,
    /// Whether it was taken because the interval was up, and not because a job started or ended.
    pub is_regular: bool,
    pub interval_seconds: f64,
    /// How many jobs hold the unit.
    pub jobs: usize,
}

impl Holding {
    /// Begins a holding that has lasted from `since`, and that is watched from `now` on.
    pub fn new(unit: UnitRef, index: usize, since: f64, now: f64) -> Self {
        Self {
            pci: unit.gpu.pci,
            index,
            is_part: unit.unit.kind != UnitKind::Whole,
            since,
            held_until: since,
            released: None,
            has_been_sampled: false,
            has_had_client: false,
            load: Track::new(since, now),
            energy: Track::new(since, now),
            last_memory: None,
        }
    }

    /// Adds to `record` the time since the last sample, and whatever `sample` tells of it.
    pub fn add(&mut self, sample: &Sample, record: &mut UnitRecord) {
        let until = self.released.unwrap_or(sample.time).max(self.held_until);
        record.held_seconds += until - self.held_until;
        record.is_shared |= sample.jobs > 1;
        (self.held_until, self.has_been_sampled) = (until, true);
        record.chart.add(record.held_seconds, record.held_seconds, None, None);
        match sample.figures.filter(|(gpu, _)| gpu.has_answered) {
            Some((gpu, unit)) => self.add_figures(gpu, unit, sample, record),
            None => [&mut self.load, &mut self.energy].into_iter().for_each(|track| track.skip_to(until)),
        }
        record.was_load_interrupted |= self.load.was_interrupted;
        record.was_energy_interrupted |= self.energy.was_interrupted;
    }

    /// Adds to `record`, whose time held is up to date, the figures that the driver has given in `sample`.
    fn add_figures(
        &mut self,
        gpu: &GpuFigures,
        unit: &UnitFigures,
        sample: &Sample,
        record: &mut UnitRecord,
    ) {
        // The chart runs over the time held, which leaves out any time between two holdings.
        let (until, age) = (self.held_until, record.held_seconds);
        let age_at = |time: f64| (age - (until - time)).max(0.0);
        let shows_job_at_work =
            sample.is_regular && self.released.is_none() && until - self.since >= SETTLING_SECONDS;
        let reach = REACH_IN_INTERVALS * sample.interval_seconds;
        let timing =
            Timing { from: gpu.from, to: gpu.to, since: self.since, until, shows_job_at_work, reach };
        match unit.clients {
            // Its processes come and go, so others may have worked unseen between the two samples.
            Some(Clients::None) if self.has_had_client => self.load.skip_to(until),
            // The time before its first client looked idle, and would be all that the mean is made of.
            Some(Clients::Uncounted) => (record.busy, record.idle_seconds) = Default::default(),
            _ => {}
        }
        self.has_had_client |= unit.clients.is_some_and(|clients| clients != Clients::None);
        if let Some(load) = self.load.advance(unit.busy_percent, &timing).filter(|load| load.to > load.from) {
            let seconds = load.to - load.from;
            record.busy.add(load.rate / 100.0, seconds);
            record.idle_seconds += if load.rate < IDLE_PERCENT { seconds } else { 0.0 };
            record.chart.add(age_at(load.from), age_at(load.to), Some(load.rate / 100.0), None);
        }
        if let Some(power) = self.energy.advance(gpu.watts, &timing) {
            record.energy.add(power.rate * unit.energy_share / sample.jobs as f64, power.to - power.from);
            record.is_energy_estimate |= power.is_sampled || self.is_part || sample.jobs > 1;
        }
        record.samples += u64::from(shows_job_at_work);
        if shows_job_at_work {
            self.last_memory = unit.memory_used_bytes.map(|bytes| (bytes, until));
            record.memory_samples += u64::from(self.last_memory.is_some());
            record.peak_memory_bytes = record.peak_memory_bytes.max(unit.memory_used_bytes);
        }
        // In the chart, a sample of the memory stands for the interval before it, and for the time until the job's end.
        if let Some((bytes, time)) = self.last_memory.filter(|(_, time)| until - time <= reach) {
            record.chart.add(age_at(self.since.max(time - sample.interval_seconds)), age, None, Some(bytes));
        }
    }
}
