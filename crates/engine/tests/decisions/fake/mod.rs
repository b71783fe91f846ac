//! A fake kernel and a fake clock, which exist only in memory.
//!
//! The behaviour is taken from `fence/*.rs` and `process.rs` in the kernel crate, so it shares any misreading of
//! Linux that those have. Only the system tests show what a real kernel does. The fake has no threads, no zombies
//! and no second caller: nothing happens during a call but what the call does.

mod calls;
mod machine;

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use gpufence_engine::system::Clock;
use rustix::io::Errno;

pub use machine::{Machine, ROOT, USER};

/// A clock that moves only when somebody sleeps on it.
#[derive(Default)]
pub struct FakeClock(Mutex<Duration>);

impl Clock for FakeClock {
    fn since_boot(&self) -> Duration {
        *self.0.lock().unwrap()
    }

    fn unix_seconds(&self) -> u64 {
        1_800_000_000 + self.since_boot().as_secs()
    }

    fn sleep(&self, duration: Duration) {
        *self.0.lock().unwrap() += duration;
    }
}

/// The kernel calls that a test can make fail, or whose timeouts it can look at.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Call {
    CgroupOf,
    Create,
    Remove,
    ApplyFence,
    Probe,
    Deny,
    Move,
    KillAll,
    Recheck,
}

/// Something that goes wrong in the fake kernel, until the test takes it away.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// Applying a fence reports success and restricts nothing.
    SilentFence,
    /// Each call of this kind fails with this error.
    Error(Call, Errno),
    /// So many probes give no answer, and the later ones do.
    NoAnswer(u32),
    /// Each cgroup has a device filter that allows no other beside it.
    Occupied,
    /// The GPU of this name has left the bus.
    Lost(&'static str),
    /// The GPU of this name has been repartitioned.
    Repartitioned(&'static str),
    /// The caller is killed at this point. Point 0 is before its next kernel call, 1 is after that call, 2 is
    /// before the second call, and so on.
    Crash(u32),
}

/// The payload of the panic that stands for the death of the engine's caller.
struct Killed;

/// A fake of the kernel's cgroups, processes and GPUs.
pub struct FakeKernel {
    machine: Mutex<Machine>,
    clock: Arc<FakeClock>,
}

impl FakeKernel {
    /// Makes a kernel for `machine`, whose waits pass on `clock`.
    pub fn new(machine: Machine, clock: Arc<FakeClock>) -> Self {
        Self { machine: Mutex::new(machine), clock }
    }

    /// Gives a test the machine's state. The engine cannot call the kernel until the result is dropped.
    pub fn machine(&self) -> MutexGuard<'_, Machine> {
        self.machine.try_lock().expect("the machine is still borrowed")
    }

    /// Runs one kernel call, before and after which the caller may be killed.
    fn call<T>(&self, act: impl FnOnce(&mut Machine) -> T) -> T {
        self.pass_crash_point();
        let outcome = act(&mut self.machine());
        self.pass_crash_point();
        outcome
    }

    /// Kills the caller if its time has come. Unwinding drops its file locks, as its death would, and prints nothing.
    fn pass_crash_point(&self) {
        let mut machine = self.machine();
        match &mut machine.fault {
            Some(Fault::Crash(0)) => {
                machine.fault = None;
                drop(machine);
                resume_unwind(Box::new(Killed));
            }
            Some(Fault::Crash(points_left)) => *points_left -= 1,
            _ => {}
        }
    }
}

/// Runs `event`, and returns `None` if [`Fault::Crash`] killed it. Any other panic goes on.
pub fn unless_killed<T>(event: impl FnOnce() -> T) -> Option<T> {
    match catch_unwind(AssertUnwindSafe(event)) {
        Ok(outcome) => Some(outcome),
        Err(payload) if payload.is::<Killed>() => None,
        Err(payload) => resume_unwind(payload),
    }
}
