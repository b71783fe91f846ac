//! The preparation of a host, and the jobs that were running there before gpufence was installed.

use gpufence_engine::{Blame, Ending, Units};
use kernel::fence::Version::V2;
use rustix::io::Errno;

use crate::fake::{Call, Fault, ROOT};
use crate::host::{ALL_UNITS, Host, RESERVED, VERSIONS, blame, end_in_scheduler, job};

#[test]
fn what_a_prepared_daemon_starts_opens_no_gpu_until_it_is_admitted() {
    for host in VERSIONS.map(Host::unprepared) {
        host.prepare().unwrap();
        host.prepare().unwrap();
        host.assert_clean();
        host.assert_opens(&host.spawn(), "");
        host.assert_opens(&host.start(&job(1), "gpu0").unwrap(), "gpu0");
    }
}

#[test]
fn any_failure_of_the_preparation_is_the_nodes_fault() {
    let calls = [Call::Deny, Call::Create, Call::ApplyFence, Call::Probe];
    let errors = calls.map(|call| Fault::Error(call, Errno::NOMEM));
    for fault in errors.into_iter().chain([Fault::SilentFence, Fault::Occupied]) {
        for host in [Host::unprepared(V2), Host::new(V2)] {
            assert_eq!(blame(host.with_fault(fault, || host.prepare())), Blame::Node, "{fault:?}");
            host.assert_clean();
        }
    }
}

#[test]
fn a_probe_without_an_answer_is_believed_the_second_time() {
    let host = Host::unprepared(V2);
    let tree = host.scheduler_cgroup("jobs");
    let checks: [&dyn Fn() -> _; 3] =
        [&|| host.prepare(), &|| host.engine.try_fence(&host.home, &host.node), &|| {
            host.engine.deny_tree(&tree, &host.node)
        }];
    for check in checks {
        host.with_fault(Fault::NoAnswer(1), check).unwrap();
        assert_eq!(blame(host.with_fault(Fault::NoAnswer(2), check)), Blame::Node);
    }
}

#[test]
fn a_busy_lock_is_no_fault_of_the_node() {
    let mut host = Host::unprepared(V2);
    let busy_denial = Fault::Error(Call::Deny, Errno::TIMEDOUT);
    assert_eq!(blame(host.with_fault(busy_denial, || host.prepare())), Blame::NotYetKnown);
    let _lock = host.hold_lock();
    assert_eq!(blame(host.prepare()), Blame::NotYetKnown);
    host.assert_opens(&host.spawn(), "");
}

#[test]
fn a_damaged_entry_takes_no_host_out_of_service() {
    let host = Host::unprepared(V2);
    host.damage_entry(&job(1));
    host.prepare().unwrap();
    assert!(host.engine.live_entries().is_err());
}

#[test]
fn a_job_from_before_the_installation_holds_every_unit_until_it_ends() {
    let host = Host::unprepared(V2);
    let earlier = host.spawn();
    host.prepare().unwrap();
    host.engine.record_unfenced(job(1), std::slice::from_ref(&earlier), &host.node).unwrap();
    host.engine.deny_earlier_tasks(&host.daemon).unwrap();
    host.assert_opens(&earlier, ALL_UNITS);
    assert_eq!(blame(host.start(&job(2), "gpu3p1")), RESERVED);
    host.machine().exit(&earlier);
    host.start(&job(2), "gpu3p1").unwrap();
}

#[test]
fn an_earlier_job_whose_processes_are_unknown_lasts_as_long_as_its_file() {
    let host = Host::new(V2);
    let earlier = host.job_with_file(1);
    host.engine.record_unfenced(earlier.clone(), &[], &host.node).unwrap();
    assert_eq!(blame(host.start(&job(2), "gpu0")), RESERVED);
    end_in_scheduler(&earlier);
    host.start(&job(2), "gpu0").unwrap();
}

#[test]
fn the_leftovers_of_an_earlier_job_are_not_killed_but_lose_the_gpus() {
    let host = Host::unprepared(V2);
    let (earlier, leftover) = (host.job_with_file(1), host.spawn());
    host.prepare().unwrap();
    host.engine.record_unfenced(earlier.clone(), std::slice::from_ref(&leftover), &host.node).unwrap();
    end_in_scheduler(&earlier);
    assert_eq!(blame(host.start(&job(2), "gpu0")), RESERVED);
    assert_eq!(host.engine.release(&earlier, Ending::Confirmed).unwrap(), Units::Free);
    host.engine.deny_earlier_tasks(&host.daemon).unwrap();
    host.assert_opens(&leftover, "");
}

#[test]
fn an_earlier_job_that_needs_no_gpu_is_denied_and_frees_the_units() {
    let host = Host::unprepared(V2);
    let (leader, of_another_job) = (host.spawn(), host.spawn());
    let child = host.machine().fork(&leader);
    host.prepare().unwrap();
    host.engine.record_unfenced(job(1), &[leader], &host.node).unwrap();
    host.engine.deny_unfenced(&host.entry(&job(1)).unwrap(), &host.daemon).unwrap();
    host.assert_opens(&child, "");
    host.assert_opens(&of_another_job, ALL_UNITS);
    host.assert_clean();
}

#[test]
fn denying_earlier_tasks_spares_fenced_jobs_and_root_and_waits_for_a_whole_ledger() {
    let host = Host::unprepared(V2);
    let (earlier, of_root) = (host.spawn(), host.machine().spawn(&host.daemon, ROOT));
    host.prepare().unwrap();
    let fenced = host.start(&job(1), "gpu0").unwrap();
    host.damage_entry(&job(2));
    host.engine.deny_earlier_tasks(&host.daemon).unwrap();
    host.assert_opens(&earlier, ALL_UNITS);
    host.lose_entry(&job(2));
    host.engine.deny_earlier_tasks(&host.daemon).unwrap();
    host.assert_opens(&earlier, "");
    host.assert_opens(&fenced, "gpu0");
    assert_eq!(host.machine().cgroup_of(&of_root), host.home);
}

#[test]
fn a_fenced_job_is_never_recorded_as_unfenced() {
    let host = Host::new(V2);
    host.start(&job(1), "gpu0").unwrap();
    host.engine.record_unfenced(job(1), &[], &host.node).unwrap();
    assert!(!host.entry(&job(1)).unwrap().is_unfenced);
}

#[test]
fn the_denial_ends_only_when_no_job_holds_a_unit_and_only_for_the_daemons_own() {
    for host in VERSIONS.map(Host::new) {
        let (task, holder) = (host.spawn(), host.start(&job(1), "gpu0").unwrap());
        let without_units = host.start(&job(2), "").unwrap();
        let (another_daemon, lsf_daemon) = (host.spawn(), host.machine().spawn(&host.daemon, ROOT));
        let child = host.machine().fork(&lsf_daemon);
        let end_denial = |daemon| host.engine.end_denial(std::slice::from_ref(daemon), None);
        assert_eq!(blame(end_denial(&lsf_daemon)), RESERVED);
        host.machine().exit(&holder);
        host.damage_entry(&job(3));
        assert_eq!(blame(end_denial(&lsf_daemon)), Blame::Node);
        host.lose_entry(&job(3));

        end_denial(&lsf_daemon).unwrap();
        assert_eq!(host.machine().cgroup_of(&child), host.home);
        host.assert_opens(&another_daemon, "");
        end_denial(&host.daemon).unwrap();
        host.assert_opens(&task, ALL_UNITS);
        host.assert_opens(&without_units, "");
    }
}
