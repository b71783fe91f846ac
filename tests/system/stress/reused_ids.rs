//! A job's processes are killed, and strangers get their ids before gpufence looks again.

use testbed::lsf::Lsf;
use testbed::machine::Machine;
use testbed::pbs::Complex;

use super::schedulers::Scheduler;
use super::trial::Trial;
use crate::suite::{Named, Site, assert_contains, named};

/// Slurm has no such test: slurmstepd reaps a task, and so frees its id, only after the guard has run.
pub const UNDER_PBS: &[Named<fn(&Site)>] = named![a_stranger_gets_the_id_of_a_starting_task];
pub const UNDER_LSF: &[Named<fn(&Site)>] = named![a_stranger_gets_the_id_of_a_starting_job];

/// Holds back every grant and release until the script ends.
const LOCK: &str = "exec 9>>/run/gpufence/jobs.lock; flock 9";

pub fn tests<S: Scheduler>() -> [Named<fn(&Site)>; 1] {
    [("strangers_get_the_ids_of_a_running_job", strangers_get_the_ids_of_a_running_job::<S>)]
}

#[track_caller]
fn assert_untouched(machine: &Machine, strangers: &str) {
    for id in strangers.split_whitespace() {
        assert_contains(&machine.ok(&format!("cat /proc/{id}/stat")), "(take-id) S");
        assert_eq!(machine.ok(&format!("cat /proc/{id}/cgroup")), machine.ok("cat /proc/self/cgroup"));
    }
}

/// The job's units must come back, and the strangers stay alive and where they began.
fn clean_up<S: Scheduler>(trial: Trial<S>, job: &str, mut strangers: &str) {
    trial.scheduler.ok("gpufence check --health");
    assert_untouched(&trial.scheduler, strangers);
    if S::TAKES_A_STRANGER_FOR_THE_JOB {
        trial.scheduler.ok(&format!("kill {}", std::mem::take(&mut strangers)));
    }
    trial.scheduler.cancel(job);
    trial.recovers("reused ids");
    assert_untouched(&trial.end(), strangers);
}

fn strangers_get_the_ids_of_a_running_job<S: Scheduler>(site: &Site) {
    let trial = Trial::<S>::begin(site);
    let scheduler = &trial.scheduler;
    scheduler.write("/tmp/linger", "#!/bin/sh\necho $$ >/tmp/seen/id\nexec sleep 600\n");
    let last_before = scheduler.ok("chmod +x /tmp/linger; echo -n $$");
    let job = scheduler.submit_for(3, "/tmp/linger");
    scheduler.wait_until("[[ -s /tmp/seen/id ]]");
    // The job, and those of its ancestors that were started for it.
    let strangers = scheduler.ok(&format!(
        "{LOCK}; for ((id = $(</tmp/seen/id); id > {last_before}; id = $(ps -o ppid= $id))); do ids+=\" $id\"; done
        kill -9 $ids; for id in $ids; do take-id $id; done; echo $ids"
    ));
    clean_up(trial, &job, &strangers);
}

/// `release` starts the held job, and `starter` prints the id of its process once its grant waits for the lock.
fn during_the_grant<S: Scheduler>(trial: Trial<S>, job: &str, release: &str, starter: &str, logs: &str) {
    let scheduler = &trial.scheduler;
    let stranger = scheduler.ok(&format!(
        "{LOCK}; {release} {job} >&2 9>&-
        until id=$({starter}); do ((SECONDS < 240)); sleep 0.02; done
        kill -9 $id; take-id $id; echo -n $id"
    ));
    scheduler.wait_until(&format!("grep -q 'process {stranger} has ended' {logs}"));
    clean_up(trial, job, &stranger);
}

fn a_stranger_gets_the_id_of_a_starting_task(site: &Site) {
    let trial = Trial::<Complex>::begin(site);
    let job = trial.scheduler.submit("-h -l select=1:ncpus=0:mem=1mb:ngpus=3", "true");
    // The task is a copy of MoM, and its grandchild has loaded the library.
    let starter = format!(
        "task=$(pgrep -x pbs_mom -P {}) && hook=$(pgrep -P $task) && library=$(pgrep --newest -P $hook) &&
            ls -l /proc/$library/fd | grep -q jobs.lock && echo $task",
        Complex::DAEMON
    );
    during_the_grant(trial, &job, "qrls", &starter, "/var/spool/pbs/mom_logs/*");
}

fn a_stranger_gets_the_id_of_a_starting_job(site: &Site) {
    let trial = Trial::<Lsf>::begin(site);
    let job = trial.scheduler.submit("-H -R 'rusage[gres_mi355x_dpx=3]'", "true");
    // The starter is a copy of sbatchd. The service has two threads, and one for each call.
    let starter = format!(
        "cd /proc/{}; (($(ls task | wc -l) > 2)) && ls -l fd | grep -q jobs.lock && pgrep -x sbatchd -P $(pgrep -ox sbatchd)",
        Lsf::DAEMON
    );
    during_the_grant(trial, &job, "bresume", &starter, "/var/log/gpufence.out");
}
