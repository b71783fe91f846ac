//! The ways in which a job ends, and what each may do to its processes.

use gpufence_engine::admission::Place;
use gpufence_engine::ledger::{Job, Marker, RunNumber};
use gpufence_engine::{Blame, Ending, Units};
use kernel::fence::Version::{V1, V2};

use crate::fake::ROOT;
use crate::host::{Host, RESERVED, SCHEDULER, VERSIONS, blame, end_in_scheduler, job};

const ENDINGS: [Ending; 3] = [Ending::Confirmed, Ending::IfVacant, Ending::Unconditional];

#[test]
fn a_confirmed_end_kills_the_jobs_leftovers_and_no_other_process() {
    for host in VERSIONS.map(Host::new) {
        let (task, neighbour) = (host.start(&job(1), "gpu0").unwrap(), host.start(&job(2), "gpu1").unwrap());
        let child = host.machine().fork(&task);
        host.machine().exit(&task);
        let heir_of_the_id = host.spawn();
        assert_eq!(host.engine.release(&job(1), Ending::Confirmed).unwrap(), Units::Free);
        assert!(!host.is_alive(&child) && host.is_alive(&neighbour) && host.is_alive(&heir_of_the_id));
        assert!(host.entry(&job(1)).is_none());
    }
}

#[test]
fn a_job_that_lasts_until_it_is_released_keeps_its_units_between_tasks() {
    for host in VERSIONS.map(Host::new) {
        let share = Job { marker: Some(Marker::UntilReleased), ..job(1) };
        let task = host.start(&share, "gpu0").unwrap();
        host.machine().exit(&task);
        host.engine.reconcile().unwrap();
        assert_eq!(host.engine.release(&share, Ending::IfVacant).unwrap(), Units::StillHeld);
        assert_eq!(host.engine.live_entries().unwrap()[0].job, share);
        assert_eq!(host.start(&job(2), "gpu0").unwrap_err().blame, RESERVED);
        assert_eq!(host.engine.release(&share, Ending::Confirmed).unwrap(), Units::Free);
        host.assert_clean();
    }
}

#[test]
fn a_process_that_got_the_id_of_a_jobs_leader_is_not_killed() {
    let host = Host::new(V1);
    let (first, second) = (host.start(&job(1), "gpu0").unwrap(), host.start(&job(1), "gpu0").unwrap());
    host.machine().exit(&first);
    let stranger = host.spawn();
    assert_eq!(stranger.pid, first.pid);
    host.engine.release(&job(1), Ending::Confirmed).unwrap();
    assert!(host.is_alive(&stranger) && !host.is_alive(&second));
}

#[test]
fn an_unconfirmed_end_waits_for_the_last_process() {
    for host in VERSIONS.map(Host::new) {
        let task = host.start(&job(1), "gpu0").unwrap();
        assert_eq!(host.engine.release(&job(1), Ending::IfVacant).unwrap(), Units::StillHeld);
        host.assert_opens(&task, "gpu0");
        host.machine().exit(&task);
        assert_eq!(host.engine.release(&job(1), Ending::IfVacant).unwrap(), Units::Free);
        host.assert_clean();
    }
}

#[test]
fn an_unconditional_end_needs_no_lock_and_kills_nothing() {
    let mut host = Host::new(V2);
    let task = host.start(&job(1), "gpu0").unwrap();
    let _lock = host.hold_lock();
    assert_eq!(host.engine.release(&job(1), Ending::Unconditional).unwrap(), Units::Free);
    assert!(host.is_alive(&task) && host.entry(&job(1)).is_none());
}

#[test]
fn a_job_that_was_never_admitted_is_free_under_each_ending() {
    let host = Host::new(V2);
    assert_eq!(ENDINGS.map(|ending| host.engine.release(&job(1), ending).unwrap()), [Units::Free; 3]);
}

#[test]
fn the_processes_of_a_job_without_units_are_not_killed() {
    let host = Host::new(V2);
    let task = host.start(&job(1), "").unwrap();
    assert_eq!(host.engine.release(&job(1), Ending::Confirmed).unwrap(), Units::Free);
    assert!(host.is_alive(&task));
}

#[test]
fn a_schedulers_own_cgroup_is_emptied_but_not_removed() {
    let host = Host::new(V2);
    let cgroup = host.scheduler_cgroup("job");
    let task = host.start_in(&job(1), "gpu0", Place::Existing(cgroup.clone())).unwrap();
    assert_eq!(host.engine.release(&job(1), Ending::IfVacant).unwrap(), Units::StillHeld);
    assert_eq!(host.engine.release(&job(1), Ending::Confirmed).unwrap(), Units::Free);
    assert!(!host.is_alive(&task) && host.machine().all_cgroups().contains(&cgroup));
}

#[test]
fn a_later_cgroup_at_the_same_path_is_left_alone() {
    let host = Host::new(V2);
    let cgroup = host.scheduler_cgroup("slot");
    let task = host.start_in(&job(1), "gpu0", Place::Existing(cgroup.clone())).unwrap();
    host.machine().exit(&task);
    host.machine().remove_cgroup(&cgroup);
    host.machine().make_cgroup(&cgroup, ROOT);
    let successor = host.start_in(&job(2), "gpu1", Place::Existing(cgroup)).unwrap();
    assert_eq!(host.engine.release(&job(1), Ending::Confirmed).unwrap(), Units::Free);
    assert!(host.is_alive(&successor));
}

#[test]
fn a_leftover_that_cannot_be_killed_keeps_its_units_until_it_is_gone() {
    for host in VERSIONS.map(Host::new) {
        let stuck = host.start(&job(1), "gpu0").unwrap();
        host.machine().unkillable.push(stuck.clone());
        assert_eq!(host.engine.release(&job(1), Ending::Confirmed).unwrap(), Units::StillHeld);
        assert_eq!(host.entry(&job(1)).unwrap().taken_back, ["gpu0"]);
        assert_eq!(blame(host.start(&job(2), "gpu0")), RESERVED);
        host.machine().exit(&stuck);
        host.assert_opens(&host.start(&job(2), "gpu0").unwrap(), "gpu0");
    }
}

#[test]
fn a_new_job_kills_the_holder_of_its_unit_only_if_that_has_ended() {
    let host = Host::new(V2);
    let (running, ended) = (host.job_with_file(1), host.job_with_file(2));
    let holders = [(&running, "gpu0"), (&ended, "gpu1"), (&job(3), "gpu3p0")];
    let tasks = holders.map(|(holder, units)| host.start(holder, units).unwrap());
    end_in_scheduler(&ended);
    let starts =
        [(4, "gpu0"), (5, "gpu1"), (6, "gpu3p0")].map(|(id, units)| host.start(&job(id), units).is_ok());
    assert_eq!(starts, [false, true, false]);
    assert_eq!(tasks.map(|task| host.is_alive(&task)), [true, false, true]);
}

#[test]
fn releasing_runs_spares_later_runs_and_jobs_with_a_similar_id() {
    let host = Host::new(V2);
    let run = |id, number| Job::new(SCHEDULER, id, RunNumber(number));
    let runs =
        [(run("7", 2), "gpu0"), (run("7", 9), "gpu1"), (run("7", 10), "gpu2m0"), (run("7-1", 1), "gpu3p0")];
    let tasks = runs.map(|(run, units)| host.start(&run, units).unwrap());
    assert_eq!(host.engine.release_runs(&job(7), RunNumber(9)).unwrap(), Units::Free);
    assert_eq!(tasks.map(|task| host.is_alive(&task)), [false, false, true, true]);
}

#[test]
fn a_run_that_is_stuck_or_damaged_counts_as_held_and_does_not_stop_the_next() {
    for is_damaged in [false, true] {
        let host = Host::new(V2);
        let first = host.start(&job(7), "gpu0").unwrap();
        let second = host.start(&Job { run: RunNumber(2), ..job(7) }, "gpu1").unwrap();
        match is_damaged {
            true => host.damage_entry(&job(7)),
            false => host.machine().unkillable.push(first.clone()),
        }
        assert_eq!(host.engine.release_runs(&job(7), RunNumber(2)).unwrap(), Units::StillHeld);
        assert!(host.is_alive(&first) && !host.is_alive(&second));
    }
}

#[test]
fn a_damaged_entry_is_not_reported_as_free() {
    let host = Host::new(V2);
    host.start(&job(1), "gpu0").unwrap();
    host.damage_entry(&job(1));
    for ending in [Ending::Confirmed, Ending::IfVacant] {
        assert_eq!(blame(host.engine.release(&job(1), ending)), Blame::Node);
    }
}
