//! The events that can happen to a host, and how the next one is chosen.

use fastrand::Rng;
use rustix::io::Errno;

use super::reference::World;
use crate::fake::{Call, Fault};
use crate::host::ALL_UNITS;

/// One thing that happens. A number is a job's id, which is also its index in the reference model.
#[derive(Debug)]
pub enum Event {
    /// A new job starts. The scheduler may keep a file for it, and may make its cgroup.
    Start {
        id: usize,
        units: Vec<&'static str>,
        has_file: bool,
        has_scheduler_cgroup: bool,
    },
    LaterTask(usize),
    Fork(usize),
    /// The job's oldest process exits.
    Exit(usize),
    /// The job's oldest process becomes unkillable.
    GetStuck(usize),
    TakeBack(usize),
    ConfirmedEnd(usize),
    /// The job ends in the scheduler, and the engine is not told.
    MissedEnd(usize),
    ReleaseIfVacant(usize),
    Reconcile,
    Prepare,
    LoseEntry(usize),
    TruncateEntry(usize),
}

/// Chooses an event that can happen in `world`. Any unit may be asked for, even one that is held.
pub fn choose(rng: &mut Rng, world: &World, has_scheduler_cgroups: bool) -> Event {
    loop {
        let running = rng.choice(world.ids(|job| !job.is_over));
        let live = rng.choice(world.ids(|job| !job.processes.is_empty()));
        let event = match rng.u32(0..24) {
            0..6 => Some(choose_start(rng, world, has_scheduler_cgroups)),
            6..10 => running.map(Event::LaterTask),
            10 => live.map(Event::Fork),
            11..14 => live.map(Event::Exit),
            14 => live.map(Event::GetStuck),
            15 => running.map(Event::TakeBack),
            16 | 17 => running.map(Event::ConfirmedEnd),
            18 => running.map(Event::MissedEnd),
            19 => running.map(Event::ReleaseIfVacant),
            20 => Some(Event::Reconcile),
            21 => Some(Event::Prepare),
            _ if has_scheduler_cgroups => None,
            22 => rng.choice(world.ids(|job| world.has_entry_and_cgroup(job))).map(Event::LoseEntry),
            _ => rng.choice(world.ids(|job| world.has_entry_and_cgroup(job))).map(Event::TruncateEntry),
        };
        if let Some(event) = event {
            return event;
        }
    }
}

/// Chooses a new job with up to two units.
fn choose_start(rng: &mut Rng, world: &World, has_scheduler_cgroups: bool) -> Event {
    let mut units: Vec<_> = ALL_UNITS.split(',').collect();
    rng.shuffle(&mut units);
    units.truncate([0, 1, 1, 1, 2, 2][rng.usize(..6)]);
    let (has_file, has_scheduler_cgroup) = (rng.u32(0..4) > 0, has_scheduler_cgroups && rng.bool());
    Event::Start { id: world.ids(|_| true).len(), units, has_file, has_scheduler_cgroup }
}

/// Chooses what goes wrong during `event`. Most often nothing does.
pub fn choose_fault(rng: &mut Rng, event: &Event) -> Option<Fault> {
    use Event::{ConfirmedEnd, LaterTask, Prepare, Reconcile, ReleaseIfVacant, Start};
    if !matches!(
        event,
        Start { .. } | LaterTask(_) | ConfirmedEnd(_) | ReleaseIfVacant(_) | Reconcile | Prepare
    ) {
        return None;
    }
    let call = rng.choice([Call::CgroupOf, Call::Create, Call::ApplyFence, Call::Probe, Call::Move])?;
    match rng.u32(0..28) {
        0..3 => Some(Fault::Crash(rng.u32(0..16))),
        3..6 => Some(Fault::Crash(rng.u32(16..50))),
        6 => Some(Fault::SilentFence),
        7 => Some(Fault::NoAnswer(rng.u32(1..3))),
        8 | 9 => Some(Fault::Error(call, rng.choice([Errno::NOMEM, Errno::PERM])?)),
        10 => rng.choice([Fault::Occupied, Fault::Lost("gpu0"), Fault::Repartitioned("gpu3")]),
        _ => None,
    }
}
