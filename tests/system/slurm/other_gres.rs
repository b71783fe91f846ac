//! Shards, MPS, and GRES that are not GPUs.

use testbed::cluster::Cluster;
use testbed::nodes;
use testbed::probe::{Probe, names};

use crate::suite::{Named, Site, named};

pub const TESTS: &[Named<fn(&Site)>] = named![
    shard_jobs_keep_their_gpu,
    typed_shards_need_no_gres_conf,
    mps_jobs_keep_their_gpu,
    a_gres_that_slurm_denies_stays_denied
];

fn shard_jobs_keep_their_gpu(site: &Site) {
    let cluster = Cluster::start_with(site.machine(&nodes::mig_and_whole()), |files| {
        files.replace_line("GresTypes=", "GresTypes=gpu,shard,mps");
        files.add_gres("shard:12");
    });
    cluster.srun("--gres=shard:1").assert("card0 nvidia3 card4 renderD131", "CUDA=0");
    // With the whole GPUs taken, the next shard is one of a MIG instance.
    let probes = Probe::all(&cluster.sbatch("--gres=gpu:h100:2,gpu:a100_40gb:1", "env -i PATH=$PATH sbatch --wait --output=/tmp/inner --gres=shard:1 --wrap='open-probe; srun open-probe'; cat /tmp/inner"));
    assert_eq!(probes.len(), 2);
    probes.iter().for_each(|probe| probe.assert("card0 nvidia1 nvidia-cap156 nvidia-cap157", "CUDA=MIG-gi2"));
    // Stock 22.05 gives a whole GPU for this once shards are in GresTypes.
    cluster
        .srun("--gres=gpu:a100_1g.5gb:1")
        .assert("card0 nvidia1 nvidia-cap219 nvidia-cap220", "CUDA=MIG-gi9");
}

fn typed_shards_need_no_gres_conf(site: &Site) {
    let cluster = Cluster::start_with(site.machine(&nodes::mig_and_whole()), |files| {
        files.replace_line("GresTypes=", "GresTypes=gpu,shard");
        files.add_gres("shard:a100_3g.20gb:3,shard:a100_40gb:4,shard:h100:2,shard:a100_1g.5gb:2");
    });
    cluster.srun("--gres=shard:a100_40gb:4").assert("card0 nvidia2 card3 renderD130", "CUDA=0");
    cluster
        .srun("--gres=shard:a100_3g.20gb:1")
        .assert("card0 nvidia1 nvidia-cap156 nvidia-cap157", "CUDA=MIG-gi2");
}

fn mps_jobs_keep_their_gpu(site: &Site) {
    let cluster = Cluster::start_with(site.machine(&nodes::four_k80()), |files| {
        files.replace_line("GresTypes=", "GresTypes=gpu,mps");
        files.add_gres("mps:800");
    });
    for probe in [cluster.srun("--gres=mps:50"), Probe::one(&cluster.sbatch("--gres=mps:50", "open-probe"))] {
        probe.assert("nvidia0 card0 renderD128", "CUDA=0");
        assert_eq!(probe.variable("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"), Some("25"));
    }
}

/// On v2 a batch step has only the job's overridable filter, which ours must not lift.
fn a_gres_that_slurm_denies_stays_denied(site: &Site) {
    let mut node = nodes::four_k80();
    node.device("nic0", 123, 0);
    node.device("nic1", 123, 1);
    let machine = site.machine(&node);
    machine.write("/etc/slurm/gres.conf", "Name=nic File=/dev/nic[0-1]\n");
    let cluster = Cluster::start_with(machine, |files| {
        files.replace_line("GresTypes=", "GresTypes=gpu,nic");
        files.add_gres("nic:2");
    });
    for (gres, open) in [("gpu:1", ""), ("gpu:1,nic:1", "nic0")] {
        let probes = Probe::all(
            &cluster.sbatch(&format!("--gres={gres}"), "open-probe /dev/nic?; srun open-probe /dev/nic?"),
        );
        let seen: Vec<_> = probes.into_iter().map(|probe| probe.open).collect();
        assert_eq!(seen, vec![names(&format!("nvidia0 card0 renderD128 {open}")); 2]);
    }
}
