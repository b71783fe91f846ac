//! A running job that holds one of four units. Every other job asks for the other three, so a unit that
//! is lost keeps the next job from running, and a wrong one is the first job's.

use std::collections::BTreeSet;

use testbed::hardware::Hardware;
use testbed::machine::Machine;
use testbed::nodes;
use testbed::probe::{Probe, names};
use testbed::steps::ManySteps;

use super::schedulers::Scheduler;
use crate::suite::Site;

pub const BUSES: [u32; 2] = [0x05, 0x85];

/// Settings under which a node returns without a wait, however many faults it has had.
pub const RETURN_AT_ONCE: &str = "[health]\nresume_after_seconds = 0\nresumes_per_day = 1000\n";

pub fn halves() -> Hardware {
    nodes::mi355x_at(&BUSES, "DPX", "NPS1", 2)
}

pub fn quarters() -> Hardware {
    nodes::mi355x_at(&BUSES, "QPX", "NPS1", 4)
}

pub struct Trial<S> {
    pub scheduler: S,
    holder: String,
    steps: ManySteps,
    pub held: BTreeSet<String>,
    pub free: BTreeSet<String>,
}

impl<S: Scheduler> Trial<S> {
    pub fn begin(site: &Site) -> Self {
        Self::begin_on(site.machine(&quarters()), RETURN_AT_ONCE)
    }

    /// `machine` must have [`quarters`]. It is left with [`halves`], and with the gpufence `settings`.
    pub fn begin_on(machine: Machine, settings: &str) -> Self {
        machine.configure_gpufence(settings);
        machine.ok("mount --mkdir -t tmpfs -o size=1m,mode=755 tmpfs /run/gpufence; mkdir -m 777 /tmp/seen /run/stale
            gpufence run --units gpu0p0,gpu1p0 sh -c 'cp /run/gpufence/inventory.json /run/gpufence/jobs/* /run/stale'; rm /run/gpufence/*.json");
        machine.plug(&halves());
        let steps = ManySteps::new(&machine, "holder", S::LAUNCHER);
        machine.write("/tmp/probe", "#!/bin/sh\nopen-probe /dev/full >>/tmp/seen/others\n");
        machine.ok("chmod +x /tmp/probe");
        let scheduler = S::begin(machine);
        let holder = scheduler.submit_for(1, &steps.script());
        let held = steps.look(&scheduler).open;
        let free = &names("renderD128 renderD129 renderD136 renderD137") - &held;
        assert_eq!((held.len(), free.len()), (1, 3));
        Self { scheduler, holder, steps, held, free }
    }

    pub fn holder_opens(&self) -> BTreeSet<String> {
        self.steps.look(&self.scheduler).open
    }

    /// The running job must be able to start a new step, which must open its unit and no other.
    #[track_caller]
    pub fn holder_goes_on(&self, fault: &str) {
        assert_eq!(self.steps.step(&self.scheduler, fault).open, self.held, "{fault}");
    }

    /// The address of the GPU of which the running job holds no part.
    pub fn other_gpu(&self) -> String {
        let holds_the_first = self.held.iter().any(|file| file.starts_with("renderD12"));
        format!("0000:{:02x}:00.0", BUSES[usize::from(holds_the_first)])
    }

    /// Submits a job, and returns what it saw in each run. The shell condition `or` ends the wait early.
    pub fn attempt(&self, or: &str) -> Vec<Probe> {
        let job = self.scheduler.submit_for(3, "/tmp/probe");
        self.scheduler.wait_until(&format!("{or} || {}", S::is_past(&job)));
        self.scheduler.cancel(&job);
        self.scheduler.require_daemons();
        assert_eq!(self.holder_opens(), self.held);
        Probe::all(&self.scheduler.ok("touch /tmp/seen/others; cat /tmp/seen/others; rm /tmp/seen/others"))
    }

    pub fn gpu_files(probe: &Probe) -> BTreeSet<String> {
        &probe.open - &names("full")
    }

    /// Submits a job, and returns whether it ran with its units. If it ran without them, it must have opened no GPU.
    #[track_caller]
    pub fn runs(&self, fault: &str, or: &str) -> bool {
        let opened: Vec<_> = self.attempt(or).iter().map(Self::gpu_files).collect();
        assert!(opened.iter().all(|files| files.is_empty() || *files == self.free), "{fault}: {opened:?}");
        opened.contains(&self.free)
    }

    /// The fault has passed, and the node must take the next job with no person's help.
    #[track_caller]
    pub fn recovers(&self, fault: &str) {
        self.scheduler.ok("gpufence check --health || true");
        self.scheduler.make_round();
        self.must_run(fault);
    }

    #[track_caller]
    pub fn must_run(&self, fault: &str) {
        let job = self.scheduler.submit_for(3, "/tmp/probe");
        self.scheduler.wait_until(&format!(": 'after {fault}'; [[ -s /tmp/seen/others ]]"));
        self.scheduler.wait_until(&S::is_past(&job));
        self.scheduler.cancel(&job);
        let probe = Probe::one(&self.scheduler.ok("cat /tmp/seen/others; rm /tmp/seen/others"));
        assert_eq!(Self::gpu_files(&probe), self.free, "after {fault}");
        self.holder_goes_on(fault);
    }

    pub fn end(self) -> S {
        self.steps.finish(&self.scheduler);
        self.scheduler.wait_until(&S::is_past(&self.holder));
        self.scheduler.require_daemons();
        let left = "find /run/gpufence/jobs -type f; find /run/gpufence -name '*.draft*'; find /sys/fs/cgroup -name 'gpufence-[lpr]*'";
        self.scheduler.wait_until(&format!("gpufence check --health && ! ({left}) | grep ."));
        self.scheduler
    }
}
