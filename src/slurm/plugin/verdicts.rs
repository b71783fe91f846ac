//! The shared memory through which slurmstepd tells a task, which it has already forked, that it was admitted.

use std::io;
use std::sync::atomic::{AtomicU8, Ordering::SeqCst};

use kernel::shared_memory::SharedBytes;

/// One row for each task: a byte that says whether it was admitted, and then one for each of the node's units that
/// says whether it holds that.
pub struct Verdicts {
    bytes: SharedBytes,
    unit_count: usize,
}

impl Verdicts {
    /// Makes the rows, with no task admitted. Only tasks that are forked afterwards can see them.
    pub fn new(task_count: usize, unit_count: usize) -> io::Result<Self> {
        Ok(Self { bytes: SharedBytes::zeroed(task_count * (1 + unit_count))?, unit_count })
    }

    /// Returns a task's first byte and its bytes for the units, or `None` if there is no such task.
    fn row(&self, task: usize) -> Option<(&AtomicU8, &[AtomicU8])> {
        self.bytes.chunks(1 + self.unit_count).nth(task)?.split_first()
    }

    /// Marks a task as admitted to the units that `held` marks. It does nothing if there is no such task.
    pub fn record_fenced(&self, task: usize, held: &[bool]) {
        if let Some((fenced, units)) = self.row(task) {
            units.iter().zip(held).for_each(|(unit, &held)| unit.store(held.into(), SeqCst));
            fenced.store(1, SeqCst);
        }
    }

    /// Returns which units a task holds, or `None` unless it was admitted.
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
