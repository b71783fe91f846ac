//! A unit's load and memory over the life of a job, in a fixed amount of space.

use serde::{Deserialize, Serialize};

/// The most columns that a chart has. When a job outgrows them, neighbouring columns are merged.
const MAX_COLUMNS: usize = 48;
/// The most times that the length of a column is doubled, so that its seconds fit into 64 bits.
const MAX_DOUBLINGS: u8 = 63;

/// Columns of equal length in time, of which the first begins when the job does.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Chart {
    /// Each column stands for two to the power of this many seconds.
    doublings: u8,
    columns: Vec<Column>,
}

/// What was measured during one column of a chart.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "(f32, f32, Option<u32>)", into = "(f32, f32, Option<u32>)")]
pub struct Column {
    busy_seconds: f32,
    measured_seconds: f32,
    peak_memory_mib: Option<u32>,
}

impl Chart {
    /// Returns the time that each column stands for.
    pub fn column_seconds(&self) -> f64 {
        // `exp2` would make the command load the maths library, which slows each of its starts.
        (1_u64 << self.doublings.min(MAX_DOUBLINGS)) as f64
    }

    /// Returns the columns, the earliest first.
    pub fn columns(&self) -> &[Column] {
        &self.columns
    }

    /// Notes the stretch between two ages of the job, in seconds, with the load from 0 to 1 and the memory in use.
    pub fn add(&mut self, from: f64, to: f64, load: Option<f64>, memory_bytes: Option<u64>) {
        while to > self.column_seconds() * MAX_COLUMNS as f64 && self.doublings < MAX_DOUBLINGS {
            self.columns = self.columns.chunks(2).map(Column::merged).collect();
            self.doublings += 1;
        }
        let width = self.column_seconds();
        let needed = ((to / width).ceil() as usize).min(MAX_COLUMNS);
        self.columns.resize(needed.max(self.columns.len()), Column::default());
        let memory_mib = memory_bytes.and_then(|bytes| bytes.div_ceil(1 << 20).try_into().ok());
        for (index, column) in self.columns.iter_mut().enumerate().take(needed).skip((from / width) as usize)
        {
            let seconds = to.min((index + 1) as f64 * width) - from.max(index as f64 * width);
            if let Some(load) = load {
                column.busy_seconds += (load * seconds) as f32;
                column.measured_seconds += seconds as f32;
            }
            column.peak_memory_mib = column.peak_memory_mib.max(memory_mib);
        }
    }
}

impl Column {
    /// Returns the mean load, or `None` if none was measured during this column.
    pub fn busy_percent(&self) -> Option<f64> {
        (self.measured_seconds > 0.0).then(|| f64::from(100.0 * self.busy_seconds / self.measured_seconds))
    }

    /// Returns the most memory that was in use, or `None` if that was not measured during this column.
    pub fn peak_memory_bytes(&self) -> Option<u64> {
        self.peak_memory_mib.map(|mib| u64::from(mib) << 20)
    }

    /// Returns one column that stands for all of `columns`.
    fn merged(columns: &[Self]) -> Self {
        Self {
            busy_seconds: columns.iter().map(|column| column.busy_seconds).sum(),
            measured_seconds: columns.iter().map(|column| column.measured_seconds).sum(),
            peak_memory_mib: columns.iter().filter_map(|column| column.peak_memory_mib).max(),
        }
    }
}

/// A column is stored as a list, since the names of its fields would make up most of a record.
impl From<(f32, f32, Option<u32>)> for Column {
    fn from((busy_seconds, measured_seconds, peak_memory_mib): (f32, f32, Option<u32>)) -> Self {
        Self { busy_seconds, measured_seconds, peak_memory_mib }
    }
}

impl From<Column> for (f32, f32, Option<u32>) {
    fn from(column: Column) -> Self {
        (column.busy_seconds, column.measured_seconds, column.peak_memory_mib)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_absurd_age_or_stored_width_does_not_overflow() {
        for doublings in [0, u8::MAX] {
            let mut chart = Chart { doublings, columns: Vec::new() };
            chart.add(0.0, f64::MAX, Some(1.0), None);
            assert_eq!((chart.column_seconds(), chart.columns().len()), (2_f64.powi(63), MAX_COLUMNS));
        }
    }

    #[test]
    fn a_week_fits_and_keeps_its_shape_its_peak_and_its_gap() {
        let (mut chart, day) = (Chart::default(), 86400);
        for second in (0..7 * day).step_by(10) {
            let load = [Some(1.0), Some(1.0), None, None, Some(0.0), Some(0.0), Some(0.5)][second / day];
            let memory = load.map(|_| if second == day { 9 << 30 } else { 1 << 30 });
            chart.add(second as f64, second as f64 + 10.0, load, memory);
        }
        assert!((MAX_COLUMNS / 2..=MAX_COLUMNS).contains(&chart.columns().len()));
        let at = |days: f64| chart.columns()[(days * day as f64 / chart.column_seconds()) as usize];
        let loads = [0.5, 3.0, 5.0, 6.5].map(|days| at(days).busy_percent().map(f64::round));
        assert_eq!(loads, [Some(100.0), None, Some(0.0), Some(50.0)]);
        assert_eq!([1.0, 3.0].map(|days| at(days).peak_memory_bytes()), [Some(9 << 30), None]);
    }
}
