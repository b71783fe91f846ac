//! A fence that systemd lifts on cgroup v1 is put back, and its units stay the job's meanwhile.

use super::schedulers::Scheduler;
use super::trial::Trial;
use crate::suite::{Named, Site};

/// Imitates what systemd 239 does to a unit without `Delegate=` at a reload: it moves the unit's processes to
/// the top, and removes the cgroups below the unit's that this has emptied.
const RELOAD: &str = "cd /sys/fs/cgroup/devices
    for pid in $(find . -mindepth 2 -name cgroup.procs -exec cat {} +); do echo $pid >cgroup.procs || true; done
    find . -depth -name 'gpufence-*' -exec rmdir {} + || true";

pub fn tests<S: Scheduler>() -> [Named<fn(&Site)>; 1] {
    [("a_lifted_fence_is_put_back", a_lifted_fence_is_put_back::<S>)]
}

fn a_lifted_fence_is_put_back<S: Scheduler>(site: &Site) {
    let trial = Trial::<S>::begin(site);
    let scheduler = &trial.scheduler;
    scheduler.stop_rounds();
    scheduler.ok(RELOAD);
    assert!(trial.holder_opens().len() > 4, "the imitation has not lifted the fence");
    if S::NEEDS_THE_LEDGER {
        assert!(
            scheduler
                .run("gpufence run --units gpu0p0,gpu0p1,gpu1p0,gpu1p1 true")
                .stderr
                .contains("is still held by")
        );
    }
    scheduler.restart("TERM", "");
    scheduler.make_round();
    assert_eq!(trial.holder_opens(), trial.held);
    trial.must_run("a lifted fence");
    trial.end();
}
