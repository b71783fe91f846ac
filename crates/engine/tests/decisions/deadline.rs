//! The one deadline that limits all waits of an event.

use std::time::Duration;

use gpufence_engine::Ending;
use gpufence_engine::admission::Place;
use gpufence_engine::system::Clock;
use kernel::fence::Version::V2;

use crate::fake::Call;
use crate::host::{Host, job};

const SECOND: Duration = Duration::from_secs(1);

#[test]
fn a_deadline_can_be_shortened_but_not_extended() {
    let host = Host::new(V2);
    let (engine, hour) = (host.engine.within(10 * SECOND), 3600 * SECOND);
    host.clock.sleep(4 * SECOND);
    assert_eq!(host.engine.time_for(hour), hour);
    assert_eq!(engine.time_for(SECOND), SECOND);
    assert_eq!(engine.within(hour).time_for(hour), 6 * SECOND);
    assert_eq!(engine.within(SECOND).time_for(hour), SECOND);
    host.clock.sleep(hour);
    assert_eq!(engine.within(hour).time_for(hour), Duration::ZERO);
}

#[test]
fn each_wait_that_the_kernel_is_handed_is_cut_to_the_deadline() {
    let (mut host, time_left) = (Host::unprepared(V2), Duration::from_millis(7));
    host.engine = host.engine.within(time_left);
    host.prepare().unwrap();
    host.engine.deny_tree(&host.scheduler_cgroup("jobs"), &host.node).unwrap();
    host.start(&job(1), "gpu0").unwrap();
    host.engine.release(&job(1), Ending::Confirmed).unwrap();
    let timeouts = host.machine().timeouts.clone();
    for call in [Call::Deny, Call::Recheck, Call::KillAll, Call::Remove] {
        assert!(timeouts.contains(&(call, time_left)), "{call:?} in {timeouts:?}");
    }
    assert!(timeouts.iter().all(|&(_, timeout)| timeout <= time_left), "{timeouts:?}");
}

#[test]
fn several_stuck_jobs_together_use_no_more_than_the_events_time() {
    let host = Host::new(V2);
    for (id, units) in [(1, "gpu0"), (2, "gpu1"), (3, "gpu3p0")] {
        let stuck = host.start(&job(id), units).unwrap();
        host.machine().unkillable.push(stuck);
    }
    let engine = host.engine.within(7 * SECOND);
    for id in 1..=3 {
        engine.release(&job(id), Ending::Confirmed).unwrap();
    }
    assert_eq!(host.clock.since_boot(), 7 * SECOND);
}

#[test]
fn the_cgroups_of_one_job_share_one_wait_for_its_killed_processes() {
    let host = Host::new(V2);
    for name in ["first", "second"] {
        let stuck = host.start_in(&job(1), "gpu0", Place::Existing(host.scheduler_cgroup(name))).unwrap();
        host.machine().unkillable.push(stuck);
    }
    host.engine.release(&job(1), Ending::Confirmed).unwrap();
    assert_eq!(host.clock.since_boot(), 5 * SECOND);
}
