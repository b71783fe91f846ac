//! A running job that holds one of four units. Every other job asks for the other three, so a unit that
//! is lost keeps the next job from running, and a wrong one is the first job's.

use std::collections::BTreeSet;

use testbed::hardware::Hardware;
use testbed::nodes;
use testbed::probe::{Probe, names};

use super::schedulers::Scheduler;
use crate::suite::Site;

pub const BUSES: [u32; 2] = [0x05, 0x85];

pub fn halves() -> Hardware {
    nodes::mi355x_at(&BUSES, "DPX", "NPS1", 2)
}

pub fn quarters() -> Hardware {
    nodes::mi355x_at(&BUSES, "QPX", "NPS1", 4)
}

pub struct Trial<S> {
    pub scheduler: S,
    holder: String,
    pub held: BTreeSet<String>,
    pub free: BTreeSet<String>,
}

impl<S: Scheduler> Trial<S> {
    pub fn begin(site: &Site) -> Self {
        let machine = site.machine(&quarters());
        machine.ok("mount --mkdir -t tmpfs -o size=1m,mode=755 tmpfs /run/gpufence; mkdir -m 777 /tmp/seen /run/stale
            gpufence run --units gpu0p0,gpu1p0 sh -c 'cp /run/gpufence/inventory.json /run/gpufence/jobs/* /run/stale'; rm /run/gpufence/*.json");
        machine.plug(&halves());
        machine.write("/tmp/hold", "#!/bin/sh\ncd /tmp/seen\nuntil [ -e end ]; do [ -e holder ] || { open-probe >new; mv new holder; }; sleep 0.1; done\n");
        machine.write("/tmp/probe", "#!/bin/sh\nopen-probe /dev/full >>/tmp/seen/others\n");
        machine.ok("chmod +x /tmp/hold /tmp/probe");
        let scheduler = S::begin(machine);
        let holder = scheduler.submit_for(1, "/tmp/hold");
        let held = Self::of_holder(&scheduler);
        let free = &names("renderD128 renderD129 renderD136 renderD137") - &held;
        assert_eq!((held.len(), free.len()), (1, 3));
        Self { scheduler, holder, held, free }
    }

    fn of_holder(scheduler: &S) -> BTreeSet<String> {
        scheduler.ok("rm -f /tmp/seen/holder");
        scheduler.wait_until("[[ -e /tmp/seen/holder ]]");
        Probe::one(&scheduler.ok("cat /tmp/seen/holder")).open
    }

    /// Submits a job, and gives what it saw in each run. `or` ends the wait early.
    pub fn attempt(&self, or: &str) -> Vec<Probe> {
        let job = self.scheduler.submit_for(3, "/tmp/probe");
        self.scheduler.wait_until(&format!("{or} || {}", S::is_past(&job)));
        self.scheduler.cancel(&job);
        self.scheduler.require_daemons();
        assert_eq!(Self::of_holder(&self.scheduler), self.held);
        Probe::all(&self.scheduler.ok("touch /tmp/seen/others; cat /tmp/seen/others; rm /tmp/seen/others"))
    }

    pub fn gpu_files(probe: &Probe) -> BTreeSet<String> {
        &probe.open - &names("full")
    }

    /// Gives whether the job ran with its units. If it ran without, it opened nothing.
    #[track_caller]
    pub fn runs(&self, fault: &str, or: &str) -> bool {
        let opened: Vec<_> = self.attempt(or).iter().map(Self::gpu_files).collect();
        assert!(opened.iter().all(|files| files.is_empty() || *files == self.free), "{fault}: {opened:?}");
        opened.contains(&self.free)
    }

    #[track_caller]
    pub fn recovers(&self, fault: &str) {
        self.scheduler.ok("gpufence check --health || true");
        self.scheduler.resume();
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
        assert_eq!(Self::of_holder(&self.scheduler), self.held);
    }

    pub fn end(self) -> S {
        self.scheduler.ok("touch /tmp/seen/end");
        self.scheduler.wait_until(&S::is_past(&self.holder));
        self.scheduler.require_daemons();
        let left = "find /run/gpufence/jobs -type f; find /run/gpufence -name '*.draft*'; find /sys/fs/cgroup -name 'gpufence-[lpr]*'";
        self.scheduler.wait_until(&format!("gpufence check --health && ! ({left}) | grep ."));
        self.scheduler
    }
}
