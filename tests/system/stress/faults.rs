//! Faults under a running job. It holds one of four units, and every other job asks for the other three,
//! so a unit that is lost keeps the next job from running, and a wrong one is the first job's.

use std::collections::BTreeSet;

use testbed::hardware::{Hardware, pci_folder};
use testbed::machine::Cgroups;
use testbed::nodes;
use testbed::probe::{Probe, names};

use super::schedulers::Scheduler;
use crate::suite::{Named, Site, is_long};

const BUSES: [u32; 2] = [0x05, 0x85];
/// Ended jobs are cleaned up first, since that would make room.
const FILL: &str = "until gpufence check --health && (($(ls jobs | wc -l) <= 1)); do sleep 0.1; done; cat /dev/zero >filler || true";
const STEPS_IN_THE_SHORT_FORM: usize = 3;

pub fn tests<S: Scheduler>() -> [Named<fn(&Site)>; 4] {
    [
        ("files_that_are_lost_or_cannot_be_written", files::<S>),
        ("restarts_and_other_filters", kernel::<S>),
        ("a_repartition_and_a_lost_gpu", hardware::<S>),
        ("a_kill_at_each_step", kills::<S>),
    ]
}

fn halves() -> Hardware {
    nodes::mi355x_at(&BUSES, "DPX", "NPS1", 2)
}

fn quarters() -> Hardware {
    nodes::mi355x_at(&BUSES, "QPX", "NPS1", 4)
}

struct Trial<S> {
    scheduler: S,
    holder: String,
    held: BTreeSet<String>,
    free: BTreeSet<String>,
}

impl<S: Scheduler> Trial<S> {
    fn begin(site: &Site) -> Self {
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
    fn attempt(&self, or: &str) -> Vec<Probe> {
        let job = self.scheduler.submit_for(3, "/tmp/probe");
        self.scheduler.wait_until(&format!("{or} || {}", S::is_past(&job)));
        self.scheduler.cancel(&job);
        self.scheduler.require_daemons();
        assert_eq!(Self::of_holder(&self.scheduler), self.held);
        Probe::all(&self.scheduler.ok("touch /tmp/seen/others; cat /tmp/seen/others; rm /tmp/seen/others"))
    }

    fn gpu_files(probe: &Probe) -> BTreeSet<String> {
        &probe.open - &names("full")
    }

    /// Gives whether the job ran with its units. If it ran without, it opened nothing.
    #[track_caller]
    fn runs(&self, fault: &str, or: &str) -> bool {
        let opened: Vec<_> = self.attempt(or).iter().map(Self::gpu_files).collect();
        assert!(opened.iter().all(|files| files.is_empty() || *files == self.free), "{fault}: {opened:?}");
        opened.contains(&self.free)
    }

    #[track_caller]
    fn recovers(&self, fault: &str) {
        self.scheduler.ok("gpufence check --health || true");
        self.scheduler.resume();
        self.must_run(fault);
    }

    #[track_caller]
    fn must_run(&self, fault: &str) {
        let job = self.scheduler.submit_for(3, "/tmp/probe");
        self.scheduler.wait_until(&format!(": 'after {fault}'; [[ -s /tmp/seen/others ]]"));
        self.scheduler.wait_until(&S::is_past(&job));
        self.scheduler.cancel(&job);
        let probe = Probe::one(&self.scheduler.ok("cat /tmp/seen/others; rm /tmp/seen/others"));
        assert_eq!(Self::gpu_files(&probe), self.free, "after {fault}");
        assert_eq!(Self::of_holder(&self.scheduler), self.held);
    }

    fn end(self) {
        self.scheduler.ok("touch /tmp/seen/end");
        self.scheduler.wait_until(&S::is_past(&self.holder));
        self.scheduler.require_daemons();
        let left = "find /run/gpufence/jobs -type f; find /run/gpufence -name '*.draft*'; find /sys/fs/cgroup -name 'gpufence-[lpr]*'";
        self.scheduler.wait_until(&format!("gpufence check --health && ! ({left}) | grep ."));
    }
}

fn files<S: Scheduler>(site: &Site) {
    let trial = Trial::<S>::begin(site);
    let is_arbitrated = S::NEEDS_THE_LEDGER;
    for (fault, repair, runs) in [
        ("truncate --size=90 inventory.json", "", true),
        ("cp /run/stale/inventory.json .", "", true),
        ("truncate --size=90 jobs/*", "", true),
        ("rm -f jobs/*; cp /run/stale/run-* jobs", "", true),
        ("rm -r jobs inventory.json", "", true),
        (FILL, "rm /run/gpufence/filler", !is_arbitrated),
        ("mount --bind -o ro . .", "umount --lazy /run/gpufence", !is_arbitrated),
    ] {
        trial.scheduler.ok(&format!("cd /run/gpufence; {fault}"));
        if runs {
            trial.must_run(fault);
            trial.scheduler.ok(repair);
        } else {
            assert!(!trial.runs(fault, "false"), "{fault}");
            trial.scheduler.ok(repair);
            trial.recovers(fault);
        }
    }
    trial.end();
}

fn kernel<S: Scheduler>(site: &Site) {
    let trial = Trial::<S>::begin(site);
    for signal in ["TERM", "KILL"] {
        trial.scheduler.restart(signal, "");
        trial.recovers(signal);
    }
    if site.platform.cgroups == Cgroups::V2 {
        trial.scheduler.restart("TERM", "filter-tool refuse");
        assert!(!trial.runs("bpf() refused", "false"));
        trial.scheduler.restart("TERM", "");
        trial.recovers("bpf() refused");

        for flag in ["multi", "override", "none"] {
            let id = trial.scheduler.ok(&format!("filter-tool attach /sys/fs/cgroup {flag}"));
            let runs = trial.attempt("false");
            assert_eq!(runs.is_empty(), flag == "none", "{flag}: {runs:?}");
            // Slurm's own filter overrides one that lets it.
            let is_lifted = flag == "override" && !S::NEEDS_THE_LEDGER;
            assert!(
                runs.iter().all(|run| Trial::<S>::gpu_files(run) == trial.free
                    && (is_lifted || run.denied.contains("full"))),
                "{flag}: {runs:?}"
            );
            trial.scheduler.ok(&format!("filter-tool detach /sys/fs/cgroup {id}"));
            trial.recovers(flag);
        }
    }
    trial.end();
}

fn hardware<S: Scheduler>(site: &Site) {
    let trial = Trial::<S>::begin(site);
    trial.scheduler.plug(&quarters());
    // The running job's half is now other units, so all of its GPU is out of bounds.
    let of_other_gpu = if trial.held.iter().any(|file| file.starts_with("renderD12")) {
        "renderD13[6-9]"
    } else {
        "renderD1{28,29,30,31}"
    };
    let allowed = names(&trial.scheduler.ok(&format!("cd /dev/dri; echo {of_other_gpu}")));
    let runs = trial.attempt("false");
    assert!(
        runs.iter().map(Trial::<S>::gpu_files).all(|files| files.is_subset(&allowed) && files.len() <= 3),
        "{runs:?}"
    );
    trial.scheduler.plug(&halves());
    trial.recovers("a repartition");

    for bus in BUSES {
        trial
            .scheduler
            .write(&format!("/{}/config", pci_folder(&format!("0000:{bus:02x}:00.0"))), [0xff; 64]);
    }
    assert!(!trial.runs("a lost GPU", "false"));
    trial.scheduler.plug(&halves());
    trial.recovers("a lost GPU");
    trial.end();
}

fn kills<S: Scheduler>(site: &Site) {
    let trial = Trial::<S>::begin(site);
    trial.scheduler.stop_rounds();
    let mut random = fastrand::Rng::with_seed(9);
    for victim in S::VICTIMS {
        let steps = if is_long() {
            (1..500).collect()
        } else {
            random.choose_multiple(1..12, STEPS_IN_THE_SHORT_FORM)
        };
        let mut kills = 0;
        for step in steps {
            trial.scheduler.ok(&format!(
                "kill-at {step} {} {victim} >/run/killed & echo $! >/run/killer
                until grep -q ready /run/killed; do sleep 0.01; done",
                S::DAEMON
            ));
            trial.runs(&format!("step {step}"), "grep -q killed /run/killed");
            let killed = trial.scheduler.ok("kill $(</run/killer) || true; grep killed /run/killed || true");
            trial.recovers(&format!("step {step}, {}", killed.trim()));
            if killed.is_empty() {
                break;
            }
            kills += 1;
        }
        println!(
            "{} on {}: {kills} kills ({victim})",
            std::any::type_name::<S>(),
            site.platform.cgroups.name()
        );
        assert!(kills >= if is_long() { 11 } else { STEPS_IN_THE_SHORT_FORM });
    }
    trial.end();
}
