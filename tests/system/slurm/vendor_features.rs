//! What Slurm does through the vendors' libraries. Its own plugins for them are real, and the libraries stand-ins.

use testbed::cluster::Cluster;
use testbed::nodes;

use super::beside_stock::Trial;
use crate::suite::{Named, Site, assert_contains, named};

pub const CLOCKS: &[Named<fn(&Site)>] = named![clocks_are_set_and_reset_on_the_steps_own_gpu];
pub const ACCOUNTING: &[Named<fn(&Site)>] = named![limits_by_type_and_usage_accounting_go_on];

fn clocks_are_set_and_reset_on_the_steps_own_gpu(site: &Site) {
    for (node, detector, second) in
        [(nodes::for_autodetect(false), "nvml", "GPU-at-20"), (nodes::mi210(&[3, 4]), "rsmi", "renderD129")]
    {
        let machine = site.machine(&node);
        machine
            .ok("install -D /opt/testbed/librocm_smi64.so -t /run/nvml; ldconfig -X /run/nvml 2>/dev/null");
        let cluster =
            Cluster::start_with(machine, |files| files.gres_conf = format!("AutoDetect={detector}\n"));
        assert_contains(&cluster.slurmd_log(), "2 GPU system device(s) detected");
        // The job holds both GPUs, and the step its second.
        let script = "mkfifo /tmp/taken /tmp/done
            srun --exact -n1 --gpus=1 sh -c 'echo >/tmp/taken; cat /tmp/done' &
            cat /tmp/taken; : >/tmp/clocks
            srun --exact -n1 --gpus=1 --gpu-freq=high true
            until grep -q reset /tmp/clocks; do ((SECONDS < 30)); sleep 0.1; done
            cat /tmp/clocks; echo >/tmp/done; wait";
        let output = cluster.sbatch("-n4 --gpus=2", script);
        let changes: Vec<_> =
            output.lines().filter(|line| line.starts_with("set ") || line.starts_with("reset ")).collect();
        assert_eq!(changes, [format!("set {second}"), format!("reset {second}")], "{output}");
    }
}

fn limits_by_type_and_usage_accounting_go_on(site: &Site) {
    let trial = Trial::start(site.machine(&nodes::for_autodetect(false)), |files| {
        files.gres_conf = "AutoDetect=nvml\n".to_owned();
        files.set_gres("gpu:nvidia_h100:2");
        files.slurm_conf +=
            "AccountingStorageType=accounting_storage/slurmdbd\nAccountingStorageEnforce=limits,qos
            AccountingStorageTRES=gres/gpu,gres/gpu:nvidia_h100\nJobAcctGatherType=jobacct_gather/linux\n";
    });
    let cluster = &trial.cluster;
    cluster.ok("sacctmgr -i add account all; sacctmgr -i add user nobody account=all
        sacctmgr -i modify qos normal set MaxTRESPerJob=gres/gpu:nvidia_h100=1 Flags=DenyOnLimit");
    assert_contains(&trial.add_gpufence(), "[types]\n\"h100\" = \"nvidia_h100\"\n");

    let over_the_limit = cluster.user_may_fail("srun --gres=gpu:nvidia_h100:2 true");
    assert_contains(&over_the_limit.stderr, "QOSMaxGRESPerJob");
    // The process claims memory on both GPUs, and NVML can see only the one that is the job's.
    let claim = "echo $$ | tee /tmp/uses-GPU-at-10 >/tmp/uses-GPU-at-20; echo $SLURM_JOB_ID; exec sleep 2";
    let job = cluster.user(&format!("srun --acctg-freq=task=1 --gres=gpu:nvidia_h100:1 sh -c '{claim}'"));
    let usage = format!("sacct --noheader --parsable2 --format=TRESUsageInMax --jobs={}.0", job.trim());
    cluster.wait_until(&format!("{usage} | grep -q gpumem"));
    assert_contains(&cluster.ok(&usage), "gres/gpumem=1G,");
}
