//! Jobs that systemd has moved out of their fences, which happens on cgroup v1.

use gpufence_engine::{Ending, Units};
use kernel::fence::Version::V1;

use crate::fake::{Fault, USER};
use crate::host::{ALL_UNITS, Host, RESERVED, blame, job};

/// Moves all processes of the job `id` up into the daemon's home, and leaves its cgroup empty.
fn lift(host: &Host, id: usize) {
    let mut machine = host.machine();
    for process in machine.processes_below(&host.cgroup_for(&job(id))) {
        machine.place(&process, &host.home);
    }
}

#[test]
fn each_lifted_job_goes_back_into_its_own_fence_even_if_its_cgroup_is_gone() {
    let host = Host::new(V1);
    let (first, second) = (host.start(&job(1), "gpu0").unwrap(), host.start(&job(2), "gpu1").unwrap());
    let child = host.machine().fork(&first);
    let later_task = host.start(&job(2), "gpu1").unwrap();
    lift(&host, 1);
    lift(&host, 2);
    host.machine().remove_cgroup(&host.cgroup_for(&job(2)));
    host.assert_opens(&child, ALL_UNITS);
    assert_eq!(host.engine.lifted_leaders(&host.entry(&job(2)).unwrap()).len(), 2);
    host.prepare().unwrap();
    for (process, units) in [(first, "gpu0"), (child, "gpu0"), (second, "gpu1"), (later_task, "gpu1")] {
        host.assert_opens(&process, units);
    }
    assert!(host.engine.lifted_leaders(&host.entry(&job(2)).unwrap()).is_empty());
}

#[test]
fn a_lifted_job_gets_its_fence_back_although_its_gpu_is_lost() {
    let host = Host::new(V1);
    let task = host.start(&job(1), "gpu0").unwrap();
    lift(&host, 1);
    host.machine().remove_cgroup(&host.cgroup_for(&job(1)));
    host.with_fault(Fault::Lost("gpu0"), || host.prepare()).unwrap();
    host.assert_opens(&task, "gpu0");
}

#[test]
fn a_lifted_job_keeps_its_units_and_is_killed_at_its_confirmed_end() {
    let host = Host::new(V1);
    let task = host.start(&job(1), "gpu0").unwrap();
    let child = host.machine().fork(&task);
    lift(&host, 1);
    assert_eq!(blame(host.start(&job(2), "gpu0")), RESERVED);
    assert_eq!(host.engine.release(&job(1), Ending::Confirmed).unwrap(), Units::Free);
    assert!(!host.is_alive(&task) && !host.is_alive(&child));
}

#[test]
fn an_orphan_of_a_lifted_job_gets_no_gpu_and_strangers_are_left_alone() {
    let host = Host::new(V1);
    let older = host.spawn();
    let task = host.start(&job(1), "gpu0").unwrap();
    let parent = host.machine().fork(&task);
    let orphan = host.machine().spawn(&parent, USER);
    let of_another_user = host.machine().spawn(&host.daemon, USER + 1);
    host.machine().exit(&parent);
    host.machine().place(&older, &host.home);
    host.machine().place(&of_another_user, &host.home);
    lift(&host, 1);
    host.prepare().unwrap();
    for (process, units) in [(task, "gpu0"), (orphan, ""), (older, ALL_UNITS), (of_another_user, ALL_UNITS)] {
        host.assert_opens(&process, units);
    }
}

#[test]
fn a_leader_in_the_denial_is_not_let_into_the_fence() {
    let host = Host::new(V1);
    let task = host.start(&job(1), "gpu0").unwrap();
    let denied = host.machine().cgroup_of(&host.daemon);
    host.machine().place(&task, &denied);
    host.prepare().unwrap();
    host.assert_opens(&task, "");
}
