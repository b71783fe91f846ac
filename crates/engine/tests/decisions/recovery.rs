//! Reconciliation after missed events, and recovery from lost or damaged files.

use std::fs;
use std::time::Duration;

use gpufence_engine::ledger::{Job, SchedulerName};
use gpufence_engine::{Blame, JobState};
use kernel::fence::Version::V2;
use kernel::lock::FileLock;

use crate::fake::{Fault, USER, unless_killed};
use crate::host::{Host, RESERVED, SCHEDULER, VERSIONS, blame, end_in_scheduler, job};

#[test]
fn a_missing_job_file_shows_an_end_only_while_its_folder_is_there() {
    let host = Host::new(V2);
    let job = host.job_with_file(1);
    assert_eq!(host.engine.state_of(&job), JobState::Running);
    end_in_scheduler(&job);
    assert_eq!(host.engine.state_of(&job), JobState::Ended);
    fs::remove_dir(host.path("spool")).unwrap();
    assert_eq!(host.engine.state_of(&job), JobState::Unknown);
}

#[test]
fn the_end_of_a_first_process_proves_nothing_even_if_its_id_is_reused() {
    let host = Host::new(V2);
    let first = host.spawn();
    let job = Job::started_by(SCHEDULER, 1, first.pid, first.started);
    assert_eq!(host.engine.state_of(&job), JobState::Running);
    host.machine().exit(&first);
    assert_eq!(host.spawn().pid, first.pid);
    assert_eq!(host.engine.state_of(&job), JobState::Unknown);
}

#[test]
fn reconciliation_kills_only_for_an_end_and_drops_an_unknown_job_only_when_it_is_vacant() {
    for (state, has_process, keeps_entry) in [
        (JobState::Running, true, true),
        (JobState::Running, false, true),
        (JobState::Unknown, true, true),
        (JobState::Unknown, false, false),
        (JobState::Ended, true, false),
        (JobState::Ended, false, false),
    ] {
        let host = Host::new(V2);
        let job = if state == JobState::Unknown { job(1) } else { host.job_with_file(1) };
        let task = host.start(&job, "gpu0").unwrap();
        if !has_process {
            host.machine().exit(&task);
        }
        if state == JobState::Ended {
            end_in_scheduler(&job);
        }
        host.engine.reconcile().unwrap();
        assert_eq!(host.entry(&job).is_some(), keeps_entry, "{state:?}");
        assert_eq!(host.is_alive(&task), has_process && state != JobState::Ended, "{state:?}");
    }
}

#[test]
fn a_lost_or_damaged_entry_is_rebuilt_before_its_units_can_be_given_away() {
    for harm in [Host::lose_entry, Host::damage_entry] {
        for host in VERSIONS.map(Host::new) {
            host.start(&job(1), "gpu0,gpu2m1").unwrap();
            harm(&host, &job(1));
            assert_eq!(blame(host.start(&job(2), "gpu2m1")), RESERVED);
            assert_eq!(host.entry(&job(1)).unwrap().unit_names().collect::<Vec<_>>(), ["gpu0", "gpu2m1"]);
            host.start(&job(2), "gpu2m0").unwrap();
        }
    }
}

#[test]
fn no_unit_is_granted_while_a_lost_jobs_fence_cannot_be_probed() {
    let host = Host::new(V2);
    host.start(&job(1), "gpu0").unwrap();
    host.lose_entry(&job(1));
    assert_eq!(
        blame(host.with_fault(Fault::NoAnswer(1), || host.start(&job(2), "gpu0"))),
        Blame::NotYetKnown
    );
}

#[test]
fn the_damaged_entry_of_a_job_without_processes_is_cleared_wherever_the_first_try_dies() {
    for point in 0.. {
        let host = Host::new(V2);
        let task = host.start(&job(1), "gpu0").unwrap();
        host.machine().exit(&task);
        host.damage_entry(&job(1));
        let recover = || host.engine.recover(&host.home, &host.node);
        let first_try = host.with_fault(Fault::Crash(point), || unless_killed(recover));
        recover().unwrap_or_else(|refusal| panic!("killed at point {point}: {refusal}"));
        host.engine.reconcile().unwrap();
        host.assert_clean();
        if first_try.is_some() {
            break;
        }
    }
}

#[test]
fn an_entry_that_stays_damaged_stops_every_grant_but_no_job_without_units() {
    let host = Host::new(V2);
    host.damage_entry(&job(1));
    host.engine.reconcile().unwrap();
    assert_eq!(blame(host.engine.recover(&host.home, &host.node)), Blame::Node);
    assert_eq!(blame(host.start(&job(2), "gpu1")), Blame::Node);
    host.assert_opens(&host.start(&job(3), "").unwrap(), "");
}

#[test]
fn a_scheduler_discards_only_its_own_damaged_entries() {
    let host = Host::new(V2);
    let foreign = Job { scheduler: SchedulerName::new("other"), ..job(3) };
    host.start(&job(1), "gpu0").unwrap();
    host.damage_entry(&job(2));
    host.damage_entry(&foreign);
    host.engine.ledger().discard_damaged(&SCHEDULER);
    assert_eq!([job(1), job(2), foreign].map(|job| host.entry_path(&job).exists()), [true, false, true]);
}

#[test]
fn a_users_cgroup_with_our_name_holds_no_unit() {
    let host = Host::new(V2);
    let (imitation, process) = (host.cgroup_for(&job(1)), host.spawn());
    host.machine().make_cgroup(&imitation, USER);
    host.machine().place(&process, &imitation);
    host.start(&job(2), "gpu0").unwrap();
    assert!(host.entry(&job(1)).is_none() && host.is_alive(&process));
}

#[test]
fn a_starting_mark_is_removed_only_when_nobody_holds_it() {
    let host = Host::new(V2);
    let mark = FileLock::shared(&host.path("run/starting/some-1-1"), Duration::ZERO).unwrap();
    host.engine.reconcile().unwrap();
    assert!(host.engine.ledger().is_starting(&job(1)));
    drop(mark);
    host.engine.reconcile().unwrap();
    host.assert_clean();
}

#[test]
fn a_start_that_dies_at_any_point_costs_no_unit_and_leaves_nothing_for_good() {
    for host in VERSIONS.map(Host::new) {
        for point in 0.. {
            let task = host.spawn();
            let admit = || host.admit_process(&job(1), "gpu0", &task);
            let outcome = host.with_fault(Fault::Crash(point), || unless_killed(admit));
            let has_entered = host.machine().cgroup_of(&task) == host.cgroup_for(&job(1));
            host.assert_opens(&task, if has_entered { "gpu0" } else { "" });
            host.machine().exit(&task);
            let next = host.start(&job(2), "gpu0").unwrap();
            host.machine().exit(&next);
            host.prepare().unwrap();
            host.assert_clean();
            if outcome.is_some() {
                break;
            }
        }
    }
}
