//! Runs the commands and settings of docs/drain.md, and of "Repartitioning" in docs/slurm.md, as those pages have them.

use testbed::cluster::Cluster;
use testbed::nodes;

use crate::manual::blocks;
use crate::suite::{Named, Site, assert_contains, named};

pub const TESTS: &[Named<fn(&Site)>] = named![a_gpu_is_drained_resumed_and_repartitioned_by_the_manual];

fn a_gpu_is_drained_resumed_and_repartitioned_by_the_manual(site: &Site) {
    let machine = site.machine(&nodes::partitioned());
    machine.configure_gpufence("health.resume_after_seconds = 0");
    let cluster = Cluster::start_with(machine, |files| files.check_health_by_hand());
    drain_and_resume(&cluster);
    repartition(&cluster);
}

/// Drains and resumes gpu2 with each of the page's settings for holds.
fn drain_and_resume(cluster: &Cluster) {
    let [drain, resume] =
        ["Draining a GPU", "Resuming a GPU"].map(|heading| blocks("drain.md", heading, "sh").remove(0));
    let [with_options, without_holds] = &blocks("drain.md", "How Slurm is kept off", "toml")[..] else {
        panic!("two blocks")
    };
    let accounts_of_holds =
        "squeue --noheader --name=gpufence-hold-n1 --states=suspended --format=%a | sort -u";
    for (settings, answer, accounts) in [
        (with_options, "Slurm gives new jobs only the node's other GPUs.", "admin\n"),
        (without_holds, "The whole node is drained", ""),
    ] {
        cluster.configure_gpufence(settings);
        let printed = cluster.ok(&drain);
        for part in ["gpu2 is drained by root at ", answer, "No job has gpu2 now."] {
            assert_contains(&printed, part);
        }
        assert_eq!(cluster.ok(accounts_of_holds), accounts);
        assert_eq!(cluster.ok(&resume), "gpu2 is offered. It has 4 x mi355x_qpx.\n");
        assert!(!cluster.is_drained());
    }
}

/// Turns gpu2's 4 partitions into 8, and gives Slurm the `Gres=` that `resume` prints.
fn repartition(cluster: &Cluster) {
    cluster.configure_gpufence("health.resume_after_seconds = 0");
    let commands = blocks("drain.md", "Repartitioning", "sh").remove(0);
    let [drain, set_mode, resume] = commands.lines().collect::<Vec<_>>()[..] else {
        panic!("three commands")
    };
    assert_contains(&cluster.ok(drain), "No job has gpu2 now.");
    // No driver is behind the synthetic /sys, so a stand-in does what amdgpu would do after that write.
    cluster.ok(&format!("{set_mode}\namd-partition.sh 0000:65:00.0 CPX 8"));
    let resumed = cluster.run(resume);
    assert_eq!((resumed.status, cluster.is_drained()), (1, true), "{resumed:?}");
    assert_contains(&resumed.stdout, "gpu2 is offered. It has 8 x mi355x_cpx.");

    let gres = resumed.stdout.lines().find_map(|line| line.strip_prefix("  Gres=")).unwrap();
    cluster.wait_for_empty_queue();
    cluster.ok(&format!("sed -i 's/Gres=gpu:mi355x_qpx:32/Gres={gres}/' /etc/slurm/slurm.conf"));
    cluster.ok(&blocks("slurm.md", "Repartitioning", "sh")[0]);
    cluster.wait_until(
        "SLURMD_NODENAME=n1 gpufence slurm-health; scontrol show node n1 | grep -q 'State=IDLE '",
    );
    assert_contains(&cluster.user("srun --gres=gpu:mi355x_cpx:1 printenv GPUFENCE_UNITS"), "gpu2p");
}
