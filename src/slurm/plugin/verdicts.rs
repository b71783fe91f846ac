//! How slurmstepd tells a task that it has already forked which units it was fenced with.

use std::io;
use std::sync::atomic::{AtomicU8, Ordering::SeqCst};

use crate::os::shared_memory::SharedBytes;

/// For each task a byte that says "fenced", then a byte for each of the node's units.
pub struct Verdicts {
    bytes: SharedBytes,
    unit_count: usize,
}

impl Verdicts {
    pub fn new(task_count: usize, unit_count: usize) -> io::Result<Self> {
        Ok(Self { bytes: SharedBytes::zeroed(task_count * (1 + unit_count))?, unit_count })
    }

    fn row(&self, task: usize) -> Option<(&AtomicU8, &[AtomicU8])> {
        self.bytes.chunks(1 + self.unit_count).nth(task)?.split_first()
    }

    pub fn record_fenced(&self, task: usize, held: &[bool]) {
        if let Some((fenced, units)) = self.row(task) {
            units.iter().zip(held).for_each(|(unit, &held)| unit.store(held.into(), SeqCst));
            fenced.store(1, SeqCst);
        }
    }

    /// `None` unless the task's fence was seen to hold.
    pub fn held_by(&self, task: usize) -> Option<Vec<bool>> {
        let (fenced, units) = self.row(task)?;
        (fenced.load(SeqCst) == 1).then(|| units.iter().map(|unit| unit.load(SeqCst) == 1).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_recorded_task_has_a_verdict() {
        let verdicts = Verdicts::new(3, 2).unwrap();
        verdicts.record_fenced(1, &[false, true]);
        assert_eq!(
            [0, 1, 2, 3].map(|task| verdicts.held_by(task)),
            [None, Some(vec![false, true]), None, None]
        );
    }
}
