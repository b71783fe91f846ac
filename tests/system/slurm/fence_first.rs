//! The fence is there before slurmstepd opens a file for the job, and without the guard.

use testbed::cluster::Cluster;
use testbed::nodes;
use testbed::probe::Probe;

use crate::suite::{Named, Site, assert_contains, named};

pub const TESTS: &[Named<fn(&Site)>] =
    named![slurmstepd_opens_no_other_device_for_a_job, a_step_without_the_guard_is_fenced_all_the_same];

fn slurmstepd_opens_no_other_device_for_a_job(site: &Site) {
    // With many more files, the filter with which Slurm 22.05 closes other GRES would not load on cgroup v2.
    let node = nodes::mi355x_at(&[5], "QPX", "NPS1", 4);
    let cluster = Cluster::start_with(site.machine(&node), |files| {
        files.without_extern_step();
        files.replace_line("GresTypes=", "GresTypes=gpu,nic");
        files.add_gres("nic:1");
        files.gres_conf = "Name=nic File=/dev/full\n".to_owned();
    });
    let errors_of = |command: &str| {
        cluster.ok(": >/var/log/slurmd.log");
        cluster.user_may_fail(command);
        cluster.wait_for_empty_queue();
        cluster.ok("[[ ! -e /tmp/it-ran ]]; cat /tmp/job.out /var/log/slurmd.log 2>&1 || true")
    };
    let batch = |options| {
        errors_of(&format!("sbatch --gpus=1 --output=/tmp/job.out {options} --wrap='touch /tmp/it-ran'"))
    };
    // No driver stands behind these files, so one that is allowed gives another error.
    assert_contains(&batch("--input=/dev/dri/card0"), "Operation not permitted");
    assert_contains(&batch("--error=/dev/dri/renderD135"), "Operation not permitted");
    assert_contains(
        &errors_of("srun --gpus=1 --input=/dev/dri/card%t touch /tmp/it-ran"),
        "Operation not permitted",
    );
    assert_contains(&batch("--input=/dev/dri/renderD128"), "No such device");
    batch("--input=/dev/full");
    assert!(!cluster.is_drained(), "{}", cluster.drain_reason());
}

fn a_step_without_the_guard_is_fenced_all_the_same(site: &Site) {
    let cluster = Cluster::start_with(site.machine(&nodes::both_vendors()), |files| {
        files.without_extern_step();
        files.plugstack_conf.clear();
        files.replace_line("GresTypes=", "GresTypes=gpu,shard");
        files.add_gres("shard:8");
    });
    // With shards, Slurm knows only one file of each GPU.
    let probes = Probe::all(&cluster.sbatch("--gres=gpu:t4:1", "open-probe; srun open-probe"));
    let open = |probe: &Probe| Vec::from_iter(probe.open.clone()).join(" ");
    assert_eq!(probes.iter().map(open).collect::<Vec<_>>(), ["card2 nvidia0 renderD130"; 2]);
    assert_contains(&cluster.slurmd_log(), "error: gpufence: plugstack.conf does not load the guard");
    assert_contains(&cluster.drain_reason(), "gpufence: plugstack.conf does not load the guard");

    cluster.ok("scontrol update nodename=n1 state=resume");
    let of_shard = cluster.srun("--gres=shard:1");
    assert!((2..=3).contains(&of_shard.open.len()), "{of_shard:?}");
}
