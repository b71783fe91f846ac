//! Jobs on two hosts of a real volclava, whose remote tasks `lsrun` starts.

use testbed::lsf::{Lsf, Options};
use testbed::nodes;
use testbed::probe::Probe;

use crate::suite::{Named, Site, assert_contains, named};

pub const TESTS: &[Named<fn(&Site)>] =
    named![each_host_gives_its_share_to_the_jobs_own_tasks, counts_for_each_task_differ_between_hosts];

/// A job's script that probes its first host, and each host in a remote task. It runs until /tmp/home/end exists.
const ON_EACH_HOST: &str = r#"{
    open-probe
    for host in n1 n2; do lsrun -m $host -- sh -c 'open-probe; gpufence verify >/dev/null || echo wrong' </dev/null; done
    lsrun -m n2 printf '<%s>' 'a b;' '$x' </dev/null
} >/tmp/home/$LSB_JOBID.part 2>&1; cat /tmp/home/$LSB_JOBID.part
until [[ -e /tmp/home/end ]]; do sleep 0.2; done"#;

fn wait_for_both_hosts(lsf: &Lsf) {
    lsf.wait_until("(($(lsload -I gres_mi355x_qpx | grep -c ' 32.0$') == 2))");
}

/// Runs a job with `ON_EACH_HOST`, and returns its id and its three probes.
fn probes(lsf: &Lsf, options: &str) -> (String, Vec<Probe>) {
    let job = lsf.submit(options, ON_EACH_HOST);
    let output = lsf.wait_for_output(&job);
    assert!(
        output.ends_with("<a b;><$x>") && !output.contains("wrong") && Probe::all(&output).len() == 3,
        "{output}"
    );
    (job, Probe::all(&output))
}

fn each_host_gives_its_share_to_the_jobs_own_tasks(site: &Site) {
    let lsf = Lsf::start_with_two_hosts(site.machine(&nodes::partitioned()), &nodes::partitioned());
    wait_for_both_hosts(&lsf);
    let spread = "-n 8 -R 'span[ptile=4] rusage[gres_mi355x_qpx=4]'";
    let first_gpu = "renderD128 renderD129 renderD130 renderD131";
    let (job, first) = probes(&lsf, spread);
    first.iter().for_each(|probe| probe.assert(first_gpu, "ROCR=0,1,2,3"));

    let as_user = |user: &str, script: &str| {
        lsf.ok(&format!(
            "cd /tmp; setpriv --reuid {user} --regid nogroup --clear-groups bash -c '{script}' 2>&1"
        ))
    };
    let forged =
        format!("LSB_JOBID={job} LSF_JOB_STARTER=/opt/gpufence/lib/gpufence/lsf/task lsrun -m n2 open-probe");
    for script in ["lsrun -m n2 open-probe", &forged] {
        assert_eq!(Probe::one(&as_user("other", script)).denied.len(), 128);
    }
    assert_contains(&as_user("other", &forged), "the caller is not its owner");
    // Without the task starter, a task joins the only job that its user has on the host.
    Probe::one(&as_user("nobody", "lsrun -m n2 open-probe")).assert(first_gpu, "");

    // A second job of the same user gets other units on both hosts, and each task finds its own job.
    let (_, second) = probes(&lsf, spread);
    second
        .iter()
        .for_each(|probe| probe.assert("renderD136 renderD137 renderD138 renderD139", "ROCR=0,1,2,3"));
    assert_eq!(Probe::one(&as_user("nobody", "lsrun -m n2 open-probe")).denied.len(), 128);

    lsf.ok("touch /tmp/home/end");
    lsf.wait_until("! second-host.sh gpufence list | grep -q lsf:");
    assert_eq!(Probe::one(&as_user("nobody", &forged)).denied.len(), 128);
}

fn counts_for_each_task_differ_between_hosts(site: &Site) {
    let (hardware, parameters) = (&nodes::partitioned(), "RESOURCE_RESERVE_PER_TASK=Y");
    let options = Options { second_host: Some(hardware), parameters, ..Options::default() };
    let lsf = Lsf::start_with(site.machine(hardware), &options);
    wait_for_both_hosts(&lsf);
    let (_, probes) = probes(&lsf, "-n 4 -R 'span[ptile=3] rusage[gres_mi355x_qpx=1]'");
    let mut seen: Vec<_> = probes.iter().map(|probe| (probe.open.len(), probe.masks())).collect();
    seen.sort();
    assert_eq!(
        seen,
        [(1, "ROCR=0"), (3, "ROCR=0,1,2"), (3, "ROCR=0,1,2")].map(|(count, masks)| (count, masks.to_owned()))
    );
}
