//! Faults of the files, the kernel and the hardware under a running job, and kills.

use testbed::cluster::Cluster;
use testbed::hardware::pci_folder;
use testbed::machine::Cgroups;
use testbed::probe::names;

use super::schedulers::Scheduler;
use super::trial::{BUSES, RETURN_AT_ONCE, Trial, halves, quarters};
use crate::suite::{Named, Site, assert_contains, is_long, named};

/// Fills the state folder. Ended jobs are cleaned up first, since cleaning them up later would make room.
const FILL: &str = "until gpufence check --health && (($(ls jobs | wc -l) <= 1)); do sleep 0.1; done; cat /dev/zero >filler || true";
const STEPS_IN_THE_SHORT_FORM: usize = 3;

/// OpenPBS and volclava make no v2 cgroup for a job.
pub const UNDER_SLURM_ON_V2: &[Named<fn(&Site)>] = named![a_filter_on_the_steps_own_cgroup];

pub fn tests<S: Scheduler>() -> [Named<fn(&Site)>; 6] {
    [
        ("files_that_are_lost_or_cannot_be_written", files::<S>),
        ("restarts_and_other_filters", kernel::<S>),
        ("a_repartition_and_a_lost_gpu", hardware::<S>),
        ("heat_a_hung_sensor_and_a_typo", passing::<S>),
        ("a_probe_that_hangs", hung_probe::<S>),
        ("a_kill_at_each_step", kills::<S>),
    ]
}

fn files<S: Scheduler>(site: &Site) {
    let trial = Trial::<S>::begin(site);
    let needs_the_ledger = S::NEEDS_THE_LEDGER;
    for (fault, repair, runs) in [
        ("truncate --size=90 inventory.json", "", true),
        ("cp /run/stale/inventory.json .", "", true),
        ("truncate --size=90 jobs/*", "", true),
        ("rm -f jobs/*; cp /run/stale/run-* jobs", "", true),
        ("rm -r jobs inventory.json", "", true),
        (FILL, "rm /run/gpufence/filler", !needs_the_ledger),
        ("mount --bind -o ro . .", "umount --lazy /run/gpufence", !needs_the_ledger),
    ] {
        trial.scheduler.ok(&format!("cd /run/gpufence; {fault}"));
        trial.holder_goes_on(fault);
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

fn a_filter_on_the_steps_own_cgroup(site: &Site) {
    let trial = Trial::<Cluster>::begin(site);
    let cluster = &trial.scheduler;
    for flag in ["multi", "override", "none"] {
        cluster.ok(&format!(
            "last=$(squeue --noheader --states=all --format=%A | sort -n | tail -n 1)
            step=$(echo /sys/fs/cgroup/system.slice/*slurmstepd.scope)/job_$((last + 1))/step_batch
            mkdir -p $step; filter-tool attach $step {flag}"
        ));
        let runs = trial.attempt("false");
        if flag == "multi" {
            assert_eq!(
                (Trial::<Cluster>::gpu_files(&runs[0]), runs[0].denied.contains("full")),
                (trial.free.clone(), true)
            );
        } else {
            assert!(runs.is_empty(), "{flag}: {runs:?}");
            assert_contains(&cluster.drain_reason(), "allows no other beside it");
        }
        trial.recovers(flag);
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
    trial.holder_goes_on("a lost GPU");
    trial.scheduler.plug(&halves());
    trial.scheduler.resume();
    trial.recovers("a lost GPU");
    trial.end();
}

/// Each of these is seen by two health checks, so that it is believed, and then passes.
fn passing<S: Scheduler>(site: &Site) {
    let trial = Trial::<S>::begin(site);
    let scheduler = &trial.scheduler;
    let sensor = format!("/{}/hwmon/hwmon0/temp2", pci_folder(&trial.other_gpu()));
    let believe = |fault: &str| {
        let line = scheduler.run("gpufence check --health; gpufence check --health").stdout;
        assert_contains(line.lines().last().unwrap(), fault);
        scheduler.make_round();
        scheduler.restart("TERM", "");
        trial.holder_goes_on(fault);
    };

    scheduler.ok(&format!("echo 100000 >{sensor}_emergency; echo 101000 >{sensor}_input"));
    believe("over its temperature limit");
    scheduler.ok(&format!("echo 50000 >{sensor}_input"));
    trial.recovers("heat");

    scheduler.hang_reads(&format!("{sensor}_input"));
    believe("temp2_input does not return");
    scheduler.end_hangs();
    trial.recovers("a hung sensor");

    scheduler.configure_gpufence("withold = []");
    believe("the last good configuration stays in use");
    trial.must_run("a typo");
    scheduler.configure_gpufence(RETURN_AT_ONCE);
    trial.end();
}

/// The job whose probe hangs may be refused. It holds up neither the ledger nor the running job.
fn hung_probe<S: Scheduler>(site: &Site) {
    let trial = Trial::<S>::begin(site);
    let scheduler = &trial.scheduler;
    scheduler.stop_rounds();
    scheduler.hold_next_probe(S::DAEMON);
    scheduler.write("/tmp/nothing", "#!/bin/sh\n");
    scheduler.ok("chmod +x /tmp/nothing");
    let job = scheduler.submit_for(3, "/tmp/nothing");
    scheduler.wait_until("grep -q holding /var/log/kill-at.out");
    scheduler.ok("flock --nonblock /run/gpufence/jobs.lock true");
    trial.holder_goes_on("a probe that hangs");
    scheduler.wait_until(&format!("{} || {}", S::is_past(&job), S::WAS_SENT_BACK));
    scheduler.release_probe();
    scheduler.cancel(&job);
    trial.recovers("a probe that hangs");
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
