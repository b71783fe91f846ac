//! Further tasks of a job that has been admitted before.

use gpufence_engine::admission::Place;
use gpufence_engine::{Blame, Refusal};
use kernel::fence::Version::V2;
use model::inventory::Outlook;

use crate::fake::{Fault, ROOT};
use crate::host::{Host, RESERVED, VERSIONS, blame, job};

/// Starts job 1 on gpu0, lets `trouble` happen, and checks that the job can still start a task.
fn assert_later_task_survives<T>(trouble: impl Fn(&mut Host) -> T) {
    for mut host in VERSIONS.map(Host::new) {
        host.start(&job(1), "gpu0").unwrap();
        let _lasts_until_dropped = trouble(&mut host);
        host.assert_opens(&host.start(&job(1), "gpu0").unwrap(), "gpu0");
        assert_eq!(host.machine().fence_count(&host.cgroup_for(&job(1))), 1);
    }
}

#[test]
fn a_later_task_does_not_need_the_lock() {
    assert_later_task_survives(Host::hold_lock);
}

#[test]
fn a_later_task_does_not_need_other_jobs_entries() {
    assert_later_task_survives(|host| host.damage_entry(&job(2)));
}

#[test]
fn a_later_task_does_not_need_a_writable_folder() {
    assert_later_task_survives(|host| {
        host.block_saving(&job(1));
        std::fs::remove_dir_all(host.path("run/starting")).unwrap();
        std::fs::write(host.path("run/starting"), "").unwrap();
    });
}

#[test]
fn a_later_task_does_not_need_a_healthy_gpu() {
    assert_later_task_survives(|host| {
        (host.node.gpus[0].unhealthy, host.node.gpus[0].outlook) = (Some("errors".into()), Outlook::Damaged);
        host.machine().fault = Some(Fault::Lost("gpu0"));
    });
}

#[test]
fn a_later_task_survives_one_probe_without_an_answer() {
    assert_later_task_survives(|host| host.machine().fault = Some(Fault::NoAnswer(1)));
}

#[test]
fn a_later_task_survives_damage_to_its_own_entry() {
    assert_later_task_survives(|host| host.damage_entry(&job(1)));
}

#[test]
fn a_later_task_gets_a_unit_that_was_taken_back_while_no_other_job_has_it() {
    assert_later_task_survives(|host| host.engine.take_back(&job(1), |_| vec!["gpu0".into()]).unwrap());
}

#[test]
fn the_refusal_of_a_later_task_leaves_the_running_one_its_units() {
    for host in VERSIONS.map(Host::new) {
        let first = host.start(&job(1), "gpu0").unwrap();
        assert_eq!(
            blame(host.with_fault(Fault::NoAnswer(2), || host.start(&job(1), "gpu0"))),
            Blame::NotYetKnown
        );
        assert!(host.entry(&job(1)).is_some());
        host.assert_opens(&first, "gpu0");
    }
}

/// Starts job 1 on gpu0 and lets its task end. After `meanwhile`, job 2 gets gpu0, and job 1 must be refused.
fn assert_unit_stays_with_its_new_holder(meanwhile: impl Fn(&Host)) {
    for version in VERSIONS {
        for has_own_cgroup in [false, true] {
            let host = Host::new(version);
            let place = || match has_own_cgroup {
                true => Place::Existing(host.scheduler_cgroup("job")),
                false => host.below_home(),
            };
            let first = host.start_in(&job(1), "gpu0", place()).unwrap();
            host.machine().exit(&first);
            meanwhile(&host);
            let new_holder = host.start(&job(2), "gpu0").unwrap();
            assert_eq!(blame(host.start_in(&job(1), "gpu0", place())), RESERVED);
            host.assert_opens(&new_holder, "gpu0");
        }
    }
}

#[test]
fn a_unit_that_was_taken_back_and_given_to_another_job_is_refused_to_a_later_task() {
    assert_unit_stays_with_its_new_holder(|host| {
        host.engine.take_back(&job(1), |_| vec!["gpu0".into()]).unwrap()
    });
}

#[test]
fn a_unit_that_went_to_another_job_between_two_tasks_is_refused_to_the_later_one() {
    assert_unit_stays_with_its_new_holder(|_| {});
}

#[test]
fn a_later_task_gets_no_unit_that_its_entry_does_not_list() {
    let host = Host::new(V2);
    host.start(&job(1), "gpu0").unwrap();
    assert!(host.start(&job(1), "gpu0,gpu1").is_err());
    let elsewhere = Place::Existing(host.scheduler_cgroup("elsewhere"));
    assert_eq!(blame(host.start_in(&job(1), "gpu1", elsewhere)), Blame::Job);
}

#[test]
fn a_new_cgroup_at_the_path_of_the_old_one_is_fenced_anew() {
    let host = Host::new(V2);
    let cgroup = host.scheduler_cgroup("job");
    let start = || host.start_in(&job(1), "gpu0", Place::Existing(cgroup.clone())).unwrap();
    let first = start();
    host.machine().exit(&first);
    host.machine().remove_cgroup(&cgroup);
    host.machine().make_cgroup(&cgroup, ROOT);
    host.assert_opens(&start(), "gpu0");
}

#[test]
fn a_refusal_can_be_noted_for_a_later_hook() {
    let host = Host::new(V2);
    host.start(&job(1), "").unwrap();
    host.engine.record_refusal(&job(1), &Refusal::blaming_job("no such type")).unwrap();
    assert_eq!(host.engine.admitted(&job(1)).unwrap().refusal.as_deref(), Some("no such type"));
}
