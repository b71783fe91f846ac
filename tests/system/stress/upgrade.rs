//! A job that started under release 0.2.0 keeps its unit and its fence across an upgrade.

use testbed::supplies;

use super::schedulers::Scheduler;
use super::trial::{Trial, quarters};
use crate::suite::{Named, Site, assert_contains};

pub fn lack() -> Option<&'static str> {
    (!supplies::has_first_release()).then_some("the repository's history does not have release 0.2.0")
}

pub fn tests<S: Scheduler>() -> [Named<fn(&Site)>; 1] {
    [("a_job_from_0_2_0_outlasts_an_upgrade", a_job_from_0_2_0_outlasts_an_upgrade::<S>)]
}

fn a_job_from_0_2_0_outlasts_an_upgrade<S: Scheduler>(site: &Site) {
    supplies::add_first_release(site.payload());
    let machine = site.machine(&quarters());
    machine.ok("mount --bind /opt/testbed/0.2.0 /opt/gpufence; ! gpufence resume --help");
    let trial = Trial::<S>::begin_on(machine, "");
    let scheduler = &trial.scheduler;

    // The new files are in place, and the daemons still run the old code.
    scheduler.ok("umount --lazy /opt/gpufence; gpufence resume --help");
    trial.must_run("new files under old daemons");
    scheduler.finish_upgrade();
    trial.must_run("the upgrade");
    assert_eq!(trial.holder_opens(), trial.held);
    let all_units = scheduler.run("gpufence run --units gpu0p0,gpu0p1,gpu1p0,gpu1p1 true");
    assert_contains(&all_units.stderr, "is still held by");
    trial.end();
}
