//! The first task of a job, where the ledger keeps jobs apart.

use std::cell::Cell;

use gpufence_engine::admission::{Place, Progress, Request, Task};
use gpufence_engine::{Blame, Ending, GpuProblem, Objection, Units};
use kernel::fence::Version::{V1, V2};
use model::inventory::{ComputeMode, Gpu, Outlook};
use rustix::io::Errno;

use crate::fake::{Call, Fault, USER, unless_killed};
use crate::host::{Host, RESERVED, VERSIONS, blame, job, pin};

#[test]
fn each_task_opens_its_own_units_and_no_others() {
    for host in VERSIONS.map(Host::new) {
        let grants = ["gpu0,gpu3p1", "gpu2m0", "gpu2m1", "gpu3p0", ""];
        let tasks: Vec<_> =
            (1..).zip(grants).map(|(id, units)| host.start(&job(id), units).unwrap()).collect();
        tasks.iter().zip(grants).for_each(|(task, units)| host.assert_opens(task, units));
    }
}

#[test]
fn the_calling_process_can_be_the_task() {
    let host = Host::new(V2);
    host.admit(&job(1), "gpu1", host.below_home(), Task::ThisProcess).unwrap();
    host.assert_opens(&host.daemon, "gpu1");
}

#[test]
fn a_held_unit_is_refused_as_reserved_and_its_holder_is_named() {
    for host in VERSIONS.map(Host::new) {
        let holder = host.start(&host.job_with_file(1), "gpu1").unwrap();
        let refusal = host.start(&job(2), "gpu0,gpu1").unwrap_err();
        assert_eq!((refusal.blame, refusal.to_string().as_str()), (RESERVED, "gpu1 is still held by some:1"));
        host.assert_opens(&holder, "gpu1");
        assert!(host.entry(&job(2)).is_none());
    }
}

#[test]
fn a_held_partition_keeps_its_whole_gpu_after_a_repartition() {
    let mut host = Host::new(V2);
    host.start(&job(1), "gpu3p0").unwrap();
    host.node.gpus[3].compute_mode = Some(ComputeMode::Cpx);
    assert_eq!(blame(host.start(&job(2), "gpu3p1")), RESERVED);
}

#[test]
fn a_unit_is_held_while_its_job_is_starting_and_has_no_process() {
    let host = Host::new(V2);
    let rival = Cell::new(None);
    let members = || {
        rival.set(Some(blame(host.start(&job(2), "gpu0"))));
        Ok(Vec::new())
    };
    host.admit(&job(1), "gpu0", host.below_home(), Task::Group { leader: None, members: &members }).unwrap();
    assert_eq!(rival.get(), Some(RESERVED));
}

#[test]
fn the_further_a_job_has_got_the_fewer_problems_stop_it() {
    use GpuProblem::{Changed, Damaged, Reserved, Unhealthy};
    let refusals = |fault, change: fn(&mut Gpu)| {
        [Progress::New, Progress::CannotBeRequeued, Progress::Underway].map(|progress| {
            let mut host = Host::new(V2);
            change(&mut host.node.gpus[0]);
            host.machine().fault = fault;
            host.start(&job(2), "gpu1").expect("another GPU's problem should stop no job");
            let (node, job, grant, place) = (&host.node, &job(1), &host.grant("gpu0"), host.below_home());
            let outcome = host.engine.admit(&Request { node, job, grant, progress, place, task: Task::None });
            outcome.err().map(|refusal| refusal.blame)
        })
    };
    let [changed, damaged, reserved, unhealthy] =
        [Changed, Damaged, Reserved, Unhealthy].map(|problem| Some(Blame::Gpu(problem)));
    let heat = |gpu: &mut Gpu| (gpu.unhealthy, gpu.outlook) = (Some("hot".into()), Outlook::MayPass);
    let damage = |gpu: &mut Gpu| (gpu.unhealthy, gpu.outlook) = (Some("errors".into()), Outlook::Damaged);
    assert_eq!(refusals(None, |_| {}), [None; 3]);
    assert_eq!(refusals(None, heat), [unhealthy, None, None]);
    assert_eq!(refusals(None, |gpu| gpu.withheld = true), [reserved, reserved, None]);
    assert_eq!(refusals(None, damage), [damaged; 3]);
    assert_eq!(refusals(Some(Fault::Lost("gpu0")), |_| {}), [damaged; 3]);
    assert_eq!(refusals(Some(Fault::Repartitioned("gpu0")), |_| {}), [changed; 3]);
}

#[test]
fn a_refused_job_has_the_right_blame_and_leaves_nothing_behind() {
    let mut cases = vec![
        (Fault::SilentFence, Blame::Node),
        (Fault::Occupied, Blame::Node),
        (Fault::NoAnswer(1), Blame::NotYetKnown),
        (Fault::Lost("gpu0"), Blame::Gpu(GpuProblem::Damaged)),
    ];
    for call in [Call::CgroupOf, Call::Create, Call::ApplyFence, Call::Probe, Call::Move] {
        cases.push((Fault::Error(call, Errno::NOMEM), Blame::Job));
        cases.push((Fault::Error(call, Errno::PERM), Blame::Node));
    }
    for host in VERSIONS.map(Host::new) {
        for &(fault, expected) in &cases {
            let task = host.spawn();
            let outcome = host.with_fault(fault, || host.admit_process(&job(1), "gpu0", &task));
            assert_eq!(blame(outcome), expected, "{fault:?}");
            host.assert_opens(&task, "");
            host.assert_clean();
        }
    }
}

#[test]
fn a_fence_that_does_not_hold_lets_no_kind_of_task_in() {
    let host = Host::new(V1);
    let process = host.spawn();
    let (pinned, members) = (pin(&process), || Ok(vec![process.clone()]));
    let group = Task::Group { leader: Some(&process), members: &members };
    host.machine().fault = Some(Fault::SilentFence);
    for task in [Task::None, Task::ThisProcess, Task::Process(&pinned), group] {
        assert_eq!(blame(host.admit(&job(1), "gpu0", host.below_home(), task)), Blame::Node);
        host.assert_opens(&process, "");
        host.assert_opens(&host.daemon, "");
    }
}

#[test]
fn a_process_that_is_in_its_cgroup_already_still_needs_the_proof() {
    let host = Host::new(V2);
    let (cgroup, task) = (host.scheduler_cgroup("job"), host.spawn());
    host.machine().place(&task, &cgroup);
    host.machine().fault = Some(Fault::SilentFence);
    assert_eq!(
        blame(host.admit(&job(1), "gpu0", Place::Existing(cgroup), Task::Process(&pin(&task)))),
        Blame::Node
    );
}

#[test]
fn a_job_that_cannot_be_recorded_does_not_start() {
    let host = Host::new(V2);
    host.block_saving(&job(1));
    assert_eq!(blame(host.start(&job(1), "gpu0")), Blame::Node);
    host.assert_clean();
}

#[test]
fn a_busy_lock_blames_nobody() {
    let mut host = Host::new(V2);
    let _lock = host.hold_lock();
    assert_eq!(blame(host.start(&job(1), "gpu0")), Blame::NotYetKnown);
    host.assert_clean();
}

#[test]
fn a_stranger_with_the_id_of_a_task_that_has_ended_is_not_let_in() {
    let host = Host::new(V1);
    let task = host.spawn();
    host.machine().exit(&task);
    let stranger = host.spawn();
    assert_eq!(stranger.pid, task.pid);
    assert_eq!(blame(host.admit_process(&job(1), "gpu0", &task)), Blame::Job);
    host.assert_opens(&stranger, "");
}

#[test]
fn a_fence_opens_no_unit_before_the_ledger_lists_it_wherever_the_caller_dies() {
    for point in 0.. {
        let host = Host::new(V2);
        let (tree, task) = (host.scheduler_cgroup("jobs"), host.spawn());
        let cgroup = tree.child("1");
        host.engine.deny_tree(&tree, &host.node).unwrap();
        host.machine().make_cgroup(&cgroup, USER);
        host.machine().place(&task, &cgroup);
        let admit = || host.admit(&job(1), "gpu0", Place::Existing(cgroup), Task::Process(&pin(&task)));
        if let Some(outcome) = host.with_fault(Fault::Crash(point), || unless_killed(admit)) {
            outcome.unwrap();
            return host.assert_opens(&task, "gpu0");
        }
        let opens_nothing = host.machine().open_files(&task).is_empty();
        assert!(opens_nothing || host.entry(&job(1)).is_some(), "killed at point {point}");
    }
}

#[test]
fn a_fence_inside_a_job_can_only_narrow_that_jobs_grant() {
    for host in VERSIONS.map(Host::new) {
        let outer = host.start(&job(1), "gpu0,gpu1").unwrap();
        let inside = || Place::Below(host.cgroup_for(&job(1)));
        let inner = host.start_in(&job(2), "gpu1", inside()).unwrap();
        host.assert_opens(&inner, "gpu1");
        assert!(host.start_in(&job(3), "gpu3p0", inside()).is_err());
        host.machine().exit(&inner);
        assert_eq!(host.engine.release(&job(2), Ending::IfVacant).unwrap(), Units::Free);
        host.assert_opens(&outer, "gpu0,gpu1");
        assert_eq!(blame(host.start(&job(4), "gpu1")), RESERVED);
    }
}

#[test]
fn the_children_that_a_group_forks_while_it_is_moved_are_fenced_too() {
    let host = Host::new(V2);
    let (leader, forks_left) = (host.spawn(), Cell::new(3));
    let family = || host.engine.kernel().families(std::slice::from_ref(&leader));
    let members = || {
        let listed = family();
        if forks_left.get() > 0 {
            forks_left.set(forks_left.get() - 1);
            host.machine().fork(listed.last().unwrap());
        }
        Ok(listed)
    };
    let group = Task::Group { leader: Some(&leader), members: &members };
    host.admit(&job(1), "gpu0", host.below_home(), group).unwrap();
    assert_eq!(family().len(), 4);
    family().iter().for_each(|member| host.assert_opens(member, "gpu0"));
}

#[test]
fn a_group_that_never_stops_forking_is_refused_at_its_own_cost() {
    let host = Host::new(V2);
    let members = || Ok(vec![host.spawn()]);
    let group = Task::Group { leader: None, members: &members };
    let refusal = host.admit(&job(1), "gpu0", host.below_home(), group).unwrap_err();
    assert!(matches!(refusal.cause.downcast_ref(), Some(Objection::ForksTooFast)));
    assert_eq!(refusal.blame, Blame::Job);
    assert_eq!(blame(host.start(&job(2), "gpu0")), RESERVED, "those that were moved can open the unit");
}

#[test]
fn a_member_that_has_ended_does_not_stop_its_group() {
    let host = Host::new(V2);
    let (alive, ended) = (host.spawn(), host.spawn());
    host.machine().exit(&ended);
    let members = || Ok(vec![alive.clone(), ended.clone()]);
    host.admit(&job(1), "gpu0", host.below_home(), Task::Group { leader: None, members: &members }).unwrap();
    host.assert_opens(&alive, "gpu0");
}

#[test]
fn a_member_whose_cgroup_cannot_be_read_does_not_count_as_fenced() {
    let host = Host::unprepared(V2);
    let member = host.spawn();
    let members = || Ok(vec![member.clone()]);
    host.machine().fault = Some(Fault::Error(Call::CgroupOf, Errno::NOMEM));
    let group = Task::Group { leader: None, members: &members };
    assert_eq!(blame(host.admit(&job(1), "gpu0", host.below_home(), group)), Blame::Job);
}
