//! One GPU that is drained or faulty costs that GPU. The node has 32 partitions, of which gpu2 has the numbers 8 to 11.

use serde_json::Value;
use testbed::cluster::{Cluster, Configuration};
use testbed::hardware::pci_folder;
use testbed::nodes;

use crate::suite::{Named, Site, assert_contains, named, units};

pub const BRIEF: &[Named<fn(&Site)>] = named![a_busy_gpu_is_drained_held_and_resumed];
pub const LONG: &[Named<fn(&Site)>] = named![
    no_kind_of_request_gets_a_drained_gpu,
    no_kind_of_request_gets_a_faulty_gpu,
    a_gpu_that_is_busy_with_shards_is_held_as_they_end,
    a_hold_outlasts_restarts_and_a_drain_outlasts_a_reboot,
    a_hold_that_is_removed_comes_back_or_the_node_drains,
    a_hold_neither_preempts_nor_is_preempted,
    the_node_drains_where_no_hold_can_be_made,
    an_allocation_without_a_step_and_a_stray_process_are_waited_for,
    an_exclusive_job_goes_elsewhere,
    mig_instances_of_several_types_are_held,
    a_node_whose_list_of_units_slurm_cuts_short_is_held,
];
pub const ON_22_05: &[Named<fn(&Site)>] = named![an_old_release_drains_the_node];
pub const WITH_A_DATABASE: &[Named<fn(&Site)>] = named![a_repartition_is_told_with_the_limits_that_it_lacks];

const DRAIN: &str = "SUDO_USER=ana gpufence drain gpu2 --reason 'ticket 7'";
const HOLDS: &str = "squeue --noheader --user=root --states=pending,running,suspended --format=%A";
const WITH_SHARDS: fn(&mut Configuration) = |files| {
    files.replace_line("GresTypes=", "GresTypes=gpu,shard");
    files.add_gres("shard:32");
};

fn cluster(site: &Site, edit: impl FnOnce(&mut Configuration)) -> Cluster {
    let machine = site.machine(&nodes::partitioned());
    machine.configure_gpufence("health.resume_after_seconds = 0");
    Cluster::start_with(machine, |files| {
        files.check_health_by_hand();
        files.restart_requeued_jobs_soon();
        edit(files);
    })
}

/// Makes gpu2 report `count` uncorrectable memory errors.
fn set_memory_errors(cluster: &Cluster, count: u32) {
    cluster.write(
        &format!("/{}/ras/umc_err_count", pci_folder("0000:65:00.0")),
        format!("ue: {count}\nce: 0\n"),
    );
}

/// Submits `count` jobs, each of which ends well when [`finish`] tells it to.
fn submit(cluster: &Cluster, count: u32, options: &str) {
    let script = "mkfifo /tmp/ends/$SLURM_JOB_ID; exec cat /tmp/ends/$SLURM_JOB_ID";
    cluster.user(&format!(
        "mkdir -p /tmp/ends; sbatch --array=1-{count} --output=/dev/null {options} --wrap='{script}'"
    ));
}

/// Lets the running jobs with these ids end well.
fn finish(cluster: &Cluster, jobs: &[String]) {
    for job in jobs {
        cluster.wait_until(&format!("[[ -p /tmp/ends/{job} ]] && : >/tmp/ends/{job}"));
    }
}

/// Returns the ids of the jobs that hold a unit of `gpu`, or of any GPU if that is empty, once for each unit.
fn holders(cluster: &Cluster, gpu: &str) -> Vec<String> {
    let report: Value = serde_json::from_str(&cluster.run("gpufence list --json").stdout).unwrap();
    let meant = units(&report).into_iter().filter(|(its_gpu, _)| gpu.is_empty() || its_gpu["name"] == gpu);
    meant.filter_map(|(_, unit)| Some(unit["holder"].as_str()?.replace("slurm:", ""))).collect()
}

/// Waits until jobs run on `count` units, and the node is neither drained nor paused.
#[track_caller]
fn wait_until_busy(cluster: &Cluster, count: usize) {
    cluster.wait_until(&format!(
        "(($(gpufence list --json | grep -c 'holder.*slurm:') == {count})) &&
         ! scontrol show node n1 | grep -qE 'State=.*(DRAIN|COMPLETING)' && [[ -z $(sinfo --noheader --reservation | grep gpufence) ]]"
    ));
}

/// Waits until all of gpu2 is held and a full queue has taken the rest.
#[track_caller]
fn wait_until_28_are_busy(cluster: &Cluster) {
    cluster.wait_until("scontrol show node n1 | grep -qF 'gpu2 [4 x mi355x_qpx held]'");
    wait_until_busy(cluster, 28);
    assert_eq!(holders(cluster, "gpu2"), [""; 0]);
    assert_eq!(cluster.ok("squeue --noheader --user=nobody --states=running | wc -l"), "28\n");
    assert!(!cluster.ok("squeue --noheader --user=nobody --states=pending").is_empty());
}

/// Asserts that no user's job has failed, and returns how often jobs have been requeued in all.
#[track_caller]
fn requeues(cluster: &Cluster) -> u32 {
    assert_eq!(cluster.ok("squeue --noheader --user=nobody --states=failed,node_fail,timeout"), "");
    let counts = cluster.ok("squeue --noheader --array --user=nobody --states=all --Format=RestartCnt");
    counts.split_whitespace().map(|count| count.parse::<u32>().unwrap()).sum()
}

/// Resumes gpu2, and checks that a full queue takes all units and that nothing of ours is left.
#[track_caller]
fn resume(cluster: &Cluster) {
    assert_eq!(cluster.ok("gpufence resume gpu2"), "gpu2 is offered. It has 4 x mi355x_qpx.\n");
    wait_until_busy(cluster, 32);
    assert_eq!(cluster.ok(HOLDS), "");
    assert!(!cluster.ok("scontrol show node n1; scontrol show reservation").contains("gpufence"));
    cluster.wait_until("! grep -qsa 'slurm-hol[d]' /proc/[0-9]*/cmdline");
}

fn cancel_all(cluster: &Cluster) {
    cluster.ok("scancel --user=nobody --state=pending; scancel --user=nobody");
    cluster.wait_until("[[ -z $(squeue --noheader --user=nobody) ]]");
}

fn a_busy_gpu_is_drained_held_and_resumed(site: &Site) {
    let cluster = cluster(site, |_| {});
    cluster.ok("scontrol update nodename=n1 comment='rack 4'");
    submit(&cluster, 40, "--gres=gpu:1");
    wait_until_busy(&cluster, 32);
    let on_gpu2 = holders(&cluster, "gpu2");
    cluster.ok(&format!("({DRAIN} --wait; echo status $?) &>/tmp/drain.out &"));
    cluster.wait_until(&format!("grep -q 'Waiting for.*slurm:{}' /tmp/drain.out", on_gpu2[0]));
    finish(&cluster, &on_gpu2[..1]);
    cluster.wait_until("scontrol show node n1 | grep -qF 'gpu2 [1 x mi355x_qpx held]'");
    finish(&cluster, &on_gpu2[1..]);
    wait_until_28_are_busy(&cluster);
    cluster.wait_until("grep -q status /tmp/drain.out");
    let said = cluster.ok("cat /tmp/drain.out");
    assert_contains(&said, "No job has gpu2 now.\nstatus 0");
    assert_contains(&said, "also drain gpu0 gpu1 gpu3 gpu4 gpu5 gpu6 gpu7, because");
    assert_eq!(requeues(&cluster), 0);
    for command in ["gpufence list", "gpufence check", "gpufence avail", "gpufence why --gres gpu:32"] {
        let shown = cluster.run(command).stdout;
        assert!(shown.contains("drained by ana at 2") && shown.contains("Z: ticket 7"), "{command}: {shown}");
    }

    // Damage on top of the drain needs no second hold, and one resume ends both.
    let holds = cluster.ok(HOLDS);
    set_memory_errors(&cluster, 1);
    cluster.check_health();
    assert_contains(&cluster.ok("scontrol show node n1"), "ticket 7; it has had");
    assert_eq!((cluster.ok(HOLDS), cluster.is_drained()), (holds, false));
    set_memory_errors(&cluster, 0);
    resume(&cluster);
    assert_contains(&cluster.ok("scontrol show node n1"), "Comment=rack 4\n");
    let events = cluster.ok("gpufence events | cut -d' ' -f2,3");
    assert_eq!(events, "drain gpu2\nfault gpu2\nreturn gpu2\n");
}

/// Fills the node with each kind of request in turn, while gpu2 is out.
fn fill_with_each_kind(cluster: &Cluster) {
    for request in ["--gres=gpu:mi355x_qpx:1", "--gres=gpu:1", "--gpus=1", "--gres=shard:1"] {
        cancel_all(cluster);
        submit(cluster, 40, request);
        wait_until_28_are_busy(cluster);
    }
    assert_eq!(requeues(cluster), 0);
}

fn no_kind_of_request_gets_a_drained_gpu(site: &Site) {
    let cluster = cluster(site, WITH_SHARDS);
    // A person's own defaults must not change the hold.
    cluster.ok(&format!("SALLOC_EXCLUSIVE=1 SQUEUE_USERS=nobody SCANCEL_STATE=pending {DRAIN}"));
    assert_eq!(cluster.node("CPUAlloc"), "0");
    fill_with_each_kind(&cluster);
    resume(&cluster);
}

fn no_kind_of_request_gets_a_faulty_gpu(site: &Site) {
    let cluster = cluster(site, |files| {
        WITH_SHARDS(files);
        files.without_extern_step();
        files.replace_line("HealthCheckInterval=", "HealthCheckInterval=5");
    });
    set_memory_errors(&cluster, 1);
    cluster.wait_until("scontrol show node n1 | grep -q 'Comment=gpufence: gpu2 .*memory error'");
    fill_with_each_kind(&cluster);
    assert_eq!(cluster.run("gpufence resume gpu2").status, 1);
    set_memory_errors(&cluster, 0);
    cluster.check_health();
    wait_until_28_are_busy(&cluster);
    resume(&cluster);
}

fn a_gpu_that_is_busy_with_shards_is_held_as_they_end(site: &Site) {
    let cluster = cluster(site, |files| {
        files.replace_line("GresTypes=", "GresTypes=gpu,shard");
        files.add_gres("shard:96");
    });
    // Each job leaves one of a unit's three shards free.
    submit(&cluster, 40, "--gres=shard:2");
    wait_until_busy(&cluster, 32);
    cluster.ok("scancel --state=pending --user=nobody");
    let on_gpu2 = holders(&cluster, "gpu2");
    finish(&cluster, &holders(&cluster, "gpu7"));
    wait_until_busy(&cluster, 28);
    assert_contains(&cluster.ok(DRAIN), "only the node's other GPUs");
    // Only the four cores of gpu7's jobs are free.
    submit(&cluster, 12, "--gres=shard:1");
    finish(&cluster, &on_gpu2);
    cluster.wait_until("scontrol show node n1 | grep -qF 'gpu2 [4 x mi355x_qpx held]'");
    cancel_all(&cluster);
    submit(&cluster, 40, "--gres=shard:2");
    wait_until_28_are_busy(&cluster);
    assert_eq!(requeues(&cluster), 0);
    resume(&cluster);
}

fn a_hold_outlasts_restarts_and_a_drain_outlasts_a_reboot(site: &Site) {
    let cluster = cluster(site, |files| files.slurm_conf += "RebootProgram=/bin/true\n");
    cluster.ok(DRAIN);
    let holds = cluster.ok(HOLDS);
    submit(&cluster, 60, "--gres=gpu:1");
    let disturbances: [&dyn Fn(); 3] =
        [&|| drop(cluster.ok("scontrol reconfigure")), &|| cluster.restart_slurmd(), &|| {
            cluster.ok("daemon.sh stop slurmctld");
            cluster.start_controller();
        }];
    for disturb in disturbances {
        wait_until_28_are_busy(&cluster);
        disturb();
        // The jobs that start next are placed by a controller that has been through it.
        let on_gpu3 = holders(&cluster, "gpu3");
        cluster.wait_until("scontrol show node n1 | grep -qE 'State=(MIXED|ALLOCATED) '");
        finish(&cluster, &on_gpu3);
        cluster.wait_until(&format!("! gpufence list | grep -qE 'slurm:({}) '", on_gpu3.join("|")));
        wait_until_28_are_busy(&cluster);
        cluster.check_health();
        assert_eq!((cluster.ok(HOLDS), requeues(&cluster)), (holds.clone(), 0));
    }

    cancel_all(&cluster);
    cluster.ok("scontrol reboot ASAP nextstate=resume n1");
    cluster.check_health();
    cluster.wait_until("scontrol show node n1 | grep -q REBOOT_ISSUED");
    submit(&cluster, 40, "--gres=gpu:1");
    cluster.ok("daemon.sh stop slurmd; rm -r /run/gpufence; sleep 1; daemon.sh start slurmd -D -b");
    wait_until_28_are_busy(&cluster);
    assert_eq!(requeues(&cluster), 0);
    resume(&cluster);
}

fn a_hold_that_is_removed_comes_back_or_the_node_drains(site: &Site) {
    let cluster = cluster(site, |_| {});
    let remove_hold = format!("scancel $({HOLDS})");
    cluster.ok(&format!("{DRAIN}; {remove_hold}"));
    // Until the hold has left the node, a health check finds nothing to take.
    cluster.wait_until("[[ -z $(squeue --noheader) ]] && ! grep -qsa 'slurm-hol[d]' /proc/[0-9]*/cmdline");
    cluster.check_health();
    submit(&cluster, 40, "--gres=gpu:1");
    wait_until_28_are_busy(&cluster);
    assert_eq!(requeues(&cluster), 0);

    // With a full queue, jobs get the GPU first. They go back, and the node waits for the next health check.
    for is_back in [true, false] {
        cluster.ok(&remove_hold);
        cluster.wait_until_drained();
        cluster.wait_until("[[ $(squeue --noheader --states=running,completing | wc -l) == 28 ]]");
        assert_contains(&cluster.drain_reason(), "gpu2 is drained by ana");
        cluster.check_health();
        if is_back {
            wait_until_28_are_busy(&cluster);
        }
    }
    assert_contains(&cluster.drain_reason(), "the hold has been taken away 3 times in a day");
    assert!((2..=8).contains(&requeues(&cluster)) && holders(&cluster, "gpu2").is_empty());
    cluster.ok(DRAIN);
    wait_until_28_are_busy(&cluster);
    resume(&cluster);
}

fn a_hold_neither_preempts_nor_is_preempted(site: &Site) {
    let cluster = cluster(site, |files| {
        files.slurm_conf += "PreemptType=preempt/partition_prio\nPreemptMode=REQUEUE\n\
                             PartitionName=high Nodes=ALL PriorityTier=9\n";
    });
    // The hold is made to want more CPUs than this job leaves.
    submit(&cluster, 1, "--cpus-per-task=32");
    cluster.wait_until("ls /tmp/ends/*");
    cluster.configure_gpufence("slurm.hold_options = ['--partition=high', '--cpus-per-task=64']");
    assert_contains(&cluster.ok(DRAIN), "The whole node is drained, since a hold would preempt a job");
    assert_eq!(
        (cluster.ok("squeue --noheader --format=%T"), requeues(&cluster)),
        ("RUNNING\n".to_owned(), 0)
    );
    cluster.configure_gpufence("");
    cluster.ok("gpufence resume gpu2");
    cancel_all(&cluster);

    // This job takes all CPUs, and leaves gpu2 free.
    submit(&cluster, 1, "--cpus-per-task=64");
    cluster.wait_until(
        "squeue --noheader --states=running | grep -q . && grep -q 'batch holds' /var/log/slurmd.log",
    );
    assert_contains(&cluster.ok(DRAIN), "The whole node is drained, since a hold needs a free CPU");
    assert_eq!(
        (cluster.ok("squeue --noheader --format=%T"), requeues(&cluster)),
        ("RUNNING\n".to_owned(), 0)
    );
    cancel_all(&cluster);
    cluster.check_health();
    submit(&cluster, 40, "--gres=gpu:1");
    wait_until_28_are_busy(&cluster);

    let holds = cluster.ok(HOLDS);
    submit(&cluster, 40, "--gres=gpu:1 --partition=high");
    cluster.wait_until(
        "[[ $(squeue --noheader --user=nobody --partition=high --states=running | wc -l) == 28 ]]",
    );
    wait_until_28_are_busy(&cluster);
    assert_eq!((cluster.ok(HOLDS), requeues(&cluster)), (holds, 28));
    resume(&cluster);
}

fn the_node_drains_where_no_hold_can_be_made(site: &Site) {
    let cluster = cluster(site, |_| {});
    let partition = |setting| format!("scontrol update partition=p {setting}");
    let configure = |settings| format!("echo '{settings}' >/etc/gpufence/config.toml");
    for (obstacle, cause, remedy) in [
        (configure("slurm.hold_gpus = false"), "slurm.hold_gpus = false", configure("")),
        (partition("oversubscribe=exclusive"), "give out only whole nodes", partition("oversubscribe=no")),
        (
            configure("slurm.hold_options = [\"--constraint=none\"]"),
            "Invalid feature specification",
            configure(""),
        ),
    ] {
        cluster.ok(&obstacle);
        assert_contains(&cluster.ok(DRAIN), cause);
        cluster.check_health();
        assert_contains(&cluster.drain_reason(), cause);
        assert_contains(&cluster.drain_reason(), "gpu2: drained by ana");
        cluster.ok(&format!("gpufence resume gpu2; {remedy}"));
        assert!(!cluster.is_drained());
        // Without a database, Slurm 24.11.5 shows any old reason until the node's next job starts.
        cluster.user("srun true");
        assert!(!cluster.ok("scontrol show node n1; scontrol show reservation; squeue").contains("gpufence"));
    }
    let events = cluster.ok("gpufence events | cut -d' ' -f2,3 | tr -d :");
    assert_eq!(events.lines().count(), 12, "{events}");

    // An administrator's own drain is left alone, and the hold is taken after it.
    cluster.ok(&format!("scontrol update nodename=n1 state=drain reason=fan; {DRAIN}"));
    cluster.check_health();
    assert_eq!((cluster.drain_reason(), cluster.ok(HOLDS)), ("fan\n".to_owned(), String::new()));
    cluster.ok("scontrol update nodename=n1 state=resume");
    cluster.check_health();
    submit(&cluster, 40, "--gres=gpu:1");
    wait_until_28_are_busy(&cluster);

    // Two GPUs are held, and one of them comes back.
    cancel_all(&cluster);
    cluster.ok("gpufence resume gpu2; gpufence drain gpu2 gpu3 gpu6 --reason x; gpufence resume gpu3 gpu6");
    submit(&cluster, 40, "--gres=gpu:1");
    wait_until_28_are_busy(&cluster);
    assert_eq!(requeues(&cluster), 0);
}

fn an_allocation_without_a_step_and_a_stray_process_are_waited_for(site: &Site) {
    let cluster = cluster(site, Configuration::without_extern_step);
    // The name imitates the end of Slurm's record of a job without GPUs.
    cluster.user(r#"salloc --no-shell --gres=gpu:32 --job-name="$(printf "x\n     Nodes=n1 GRES=\n\ny")""#);
    // No driver is behind the file, so it opens only with O_PATH.
    cluster.ok("daemon.sh start perl -e 'sysopen(F, \"/dev/dri/renderD144\", 010000000) or die; sleep 900'");
    cluster.ok(&format!("({DRAIN} --wait; echo status $?) &>/tmp/drain.out &"));
    cluster.wait_until("grep -q \"Waiting for process $(</run/started-perl) (perl)\" /tmp/drain.out");
    cluster.ok("daemon.sh stop perl");
    cluster.wait_until("grep -q 'Waiting for job slurm:1' /tmp/drain.out");
    assert_contains(&cluster.user("srun --jobid=1 --gres=gpu:32 printenv GPUFENCE_UNITS"), "gpu2p0");
    cluster.ok("! grep status /tmp/drain.out && scancel 1");
    cluster.wait_until("grep -q 'status 0' /tmp/drain.out");
    cluster.check_health();
    submit(&cluster, 40, "--gres=gpu:1");
    wait_until_28_are_busy(&cluster);
}

fn an_old_release_drains_the_node(site: &Site) {
    let cluster = cluster(site, |_| {});
    assert_contains(&cluster.ok(DRAIN), "The whole node is drained, since holds need Slurm 24.11 or later");
    assert_eq!((cluster.ok(HOLDS).as_str(), cluster.is_drained()), ("", true));
    cluster.ok("gpufence resume gpu2");
    assert!(!cluster.is_drained());
}

fn an_exclusive_job_goes_elsewhere(site: &Site) {
    let cluster = cluster(site, |files| super::switching::add_second_node(files, "gpu:mi355x_qpx:32"));
    cluster.ok(DRAIN);
    let job =
        cluster.user("sbatch --parsable --exclusive --gres=gpu:1 --output=/dev/null --wrap='sleep 900'");
    cluster.user("srun --nodelist=n1 --immediate=60 --gres=gpu:1 true");
    let why = cluster.user_may_fail(&format!("gpufence why {}", job.trim())).stdout;
    assert_contains(&why, "goes elsewhere while one is barred");
    assert_contains(&why, "gpu2: drained by ana");
    cluster.add_second_node(&nodes::partitioned());
    cluster.start_second_slurmd();
    cluster.wait_until(&format!("[[ $(squeue --noheader --format=%N --jobs={}) == n2 ]]", job.trim()));
}

fn mig_instances_of_several_types_are_held(site: &Site) {
    let cluster =
        Cluster::start_with(site.machine(&nodes::mig_and_whole()), Configuration::check_health_by_hand);
    cluster.ok("gpufence drain gpu1 gpu2 --reason x");
    assert_contains(
        &cluster.ok("scontrol show node n1"),
        "gpu1 [2 x a100_1g.5gb, 1 x a100_3g.20gb held]: drained by root",
    );
    assert_eq!(cluster.user("srun --gres=gpu:2 printenv GPUFENCE_UNITS"), "gpu0,gpu3\n");
    assert_ne!(cluster.user_may_fail("srun --immediate=1 --gres=gpu:3 true").status, 0);
}

/// Slurm shows only 63 characters of the list of a node's units that are in use.
fn a_node_whose_list_of_units_slurm_cuts_short_is_held(site: &Site) {
    let cluster = Cluster::start_with(site.machine(&nodes::mi355x("CPX", "NPS1", 8)), |files| {
        files.check_health_by_hand();
        files.without_extern_step();
    });
    // Suspended jobs need no CPU, so each unit can have one. Those of the odd units end, and the last GPU's.
    cluster.ok(
        "for job in {1..64}; do salloc --no-shell --gres=gpu:1 2>/dev/null; scontrol suspend $job; done
        for job in {1..64}; do
            unit=$(scontrol --details show job $job | grep -oP 'IDX:\\K[0-9]+')
            ((unit % 2 == 0 && unit < 56)) || scancel $job
        done",
    );
    assert!(!cluster.ok("scontrol --details show node n1").contains(",54)"));
    cluster.ok("gpufence drain gpu6 gpu7 --reason x");
    let node = cluster.ok("scontrol show node n1");
    assert!(
        node.contains("gpu6 [4 x mi355x_cpx held]") && node.contains("gpu7 [8 x mi355x_cpx held]"),
        "{node}"
    );
}

fn a_repartition_is_told_with_the_limits_that_it_lacks(site: &Site) {
    let cluster = cluster(site, |files| {
        files.slurm_conf += "AccountingStorageType=accounting_storage/slurmdbd\nAccountingStorageEnforce=limits\n\
                             AccountingStorageTRES=gres/gpu,gres/gpu:mi355x_qpx\n";
        files.replace_line(
            "PartitionName=p",
            "PartitionName=p Nodes=ALL Default=YES MaxTime=5 TRESBillingWeights=GRES/gpu:mi355x_qpx=2",
        );
    });
    cluster.ok("sacctmgr -i modify qos normal set maxtrespu=gres/gpu:mi355x_qpx=30
        sacctmgr -i add account users; sacctmgr -i add user nobody account=users");
    assert_contains(&cluster.ok(&format!("{DRAIN} --wait")), "only the node's other GPUs");
    let mut repartitioned = testbed::hardware::Hardware::new(2);
    for (index, bus) in [0x05, 0x15, 0x65, 0x75, 0x85, 0x95, 0xe5, 0xf5].into_iter().enumerate() {
        let modes = if index == 2 { ("CPX", "NPS1", 8) } else { ("QPX", "NPS1", 4) };
        nodes::add_mi355x(&mut repartitioned, bus, index as u32 / 4, 50, modes);
    }
    cluster.plug(&repartitioned);
    cluster.check_health();
    submit(&cluster, 40, "--gres=gpu:1");
    wait_until_28_are_busy(&cluster);

    let resumed = cluster.run("gpufence resume gpu2");
    assert_eq!((resumed.status, cluster.is_drained(), cluster.ok(HOLDS)), (1, true, String::new()));
    for part in [
        "It has 8 x mi355x_cpx.",
        "wait until the node is empty",
        "  Gres=gpu:mi355x_cpx:8,gpu:mi355x_qpx:28\n",
        "mi355x_cpx is missing from TRESBillingWeights at /etc/slurm/slurm.conf:",
        "AccountingStorageTRES at",
        "MaxTRESPerUser of the qos normal",
    ] {
        assert_contains(&resumed.stdout, part);
    }
    assert_eq!((holders(&cluster, "").len(), requeues(&cluster)), (28, 0));
    cancel_all(&cluster);
    cluster.ok("sed -i 's/Gres=gpu:mi355x_qpx:32/Gres=gpu:mi355x_cpx:8,gpu:mi355x_qpx:28/' /etc/slurm/slurm.conf; scontrol reconfigure");
    cluster.wait_until(
        "SLURMD_NODENAME=n1 gpufence slurm-health; scontrol show node n1 | grep -q 'State=IDLE '",
    );
    assert_contains(&cluster.user("srun --gres=gpu:mi355x_cpx:1 printenv GPUFENCE_UNITS"), "gpu2p");
}
