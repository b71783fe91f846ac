//! A broken node does not eat the queue.

use testbed::cluster::Cluster;
use testbed::hardware::{Hardware, pci_folder};
use testbed::nodes;
use testbed::probe::Probe;

use crate::suite::{Named, Site, assert_contains, named};

pub const TESTS: &[Named<fn(&Site)>] = named![
    fifty_jobs_outlast_a_lost_gpu,
    fifty_jobs_outlast_a_failed_fence,
    fifty_jobs_outlast_a_changed_layout,
    one_refused_task_of_an_array_leaves_the_others_running,
];

/// No health check comes in time.
fn outlast(site: &Site, node: &Hardware, extern_step: &str, sabotage: impl Fn(&Cluster), reason: &str) {
    let cluster = Cluster::start_with(site.machine(node), |files| {
        files.replace_line("PrologFlags=", extern_step);
        files.replace_line("HealthCheckInterval=", "HealthCheckInterval=3600");
        files.restart_requeued_jobs_soon();
    });
    cluster.ok("scontrol update partition=p state=down");
    cluster
        .user("for _ in {1..50}; do sbatch --gpus=1 --output=/dev/null --wrap='open-probe >>/tmp/ran'; done");
    sabotage(&cluster);
    cluster.ok("scontrol update partition=p state=up");
    cluster.wait_until_drained();
    cluster.wait_until_no_job_runs();
    assert_contains(&cluster.drain_reason(), &format!("gpufence: {reason}"));
    let ran = cluster.ok("cat /tmp/ran 2>/dev/null || true").lines().count();
    let waiting = cluster.ok("squeue --noheader --states=PENDING --format=%Q");
    assert_eq!(waiting.lines().filter(|priority| *priority != "0").count(), 50 - ran, "{waiting}");
    assert!(ran < 50);

    cluster.plug(node);
    cluster.resume_for_requeued_jobs();
    cluster.wait_for_empty_queue();
    assert_eq!(cluster.ok("squeue --noheader --states=all --format=%T"), "COMPLETED\n".repeat(50));
    let runs = Probe::all(&cluster.ok("cat /tmp/ran"));
    assert_eq!(
        runs.iter().filter(|job| job.variable("GPUFENCE_UNITS").is_some() && !job.denied.is_empty()).count(),
        50
    );
}

fn fifty_jobs_outlast_a_lost_gpu(site: &Site) {
    let lose =
        |cluster: &Cluster| cluster.write(&format!("/{}/config", pci_folder("0000:11:00.0")), [0xff; 64]);
    outlast(site, &nodes::eight_h100(), "PrologFlags=Contain", lose, "gpu1: it has fallen off the bus");
}

fn fifty_jobs_outlast_a_failed_fence(site: &Site) {
    let sabotage = |cluster: &Cluster| drop(cluster.ok("rm /dev/dri/renderD*"));
    outlast(site, &nodes::partitioned(), "", sabotage, "the fence does not hold");
}

fn fifty_jobs_outlast_a_changed_layout(site: &Site) {
    let repartition = |cluster: &Cluster| cluster.plug(&nodes::mi355x("CPX", "NPS1", 8));
    outlast(site, &nodes::partitioned(), "PrologFlags=Contain", repartition, "the GPU layout has changed");
}

/// The last task of an array has the id of the whole.
fn one_refused_task_of_an_array_leaves_the_others_running(site: &Site) {
    let cluster = Cluster::start(site.machine(&nodes::four_k80()));
    cluster.user("sbatch --array=1-2%1 --gpus=1 --output=/dev/null --wrap='touch /tmp/up; sleep 600'");
    cluster.wait_until("[[ -e /tmp/up ]]");
    cluster.ok("rm /dev/nvidia[123]; scontrol update jobid=1 arraytaskthrottle=2");
    cluster.wait_until("scontrol show job 1_2 | grep -q Restarts=1");
    cluster
        .ok("scontrol show job 1_1 | grep -q JobState=RUNNING; scontrol show job 1_1 | grep -q Restarts=0");
}
