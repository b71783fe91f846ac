//! `gpufence config slurm --diff`, applied by the real `patch` to the files of a running stock Slurm.

use testbed::cluster::Cluster;
use testbed::nodes;

use super::ids;
use crate::suite::{Named, Site, assert_contains, named};

pub const TESTS: &[Named<fn(&Site)>] =
    named![the_patch_takes_stock_slurm_to_fenced_jobs_and_keeps_the_sites_own];

fn the_patch_takes_stock_slurm_to_fenced_jobs_and_keeps_the_sites_own(site: &Site) {
    // The sandbox's system has no `patch`, so it gets this machine's.
    std::fs::copy("/usr/bin/patch", site.payload().join("opt/testbed/patch")).unwrap();
    let cluster = Cluster::start_with(site.machine(&nodes::four_k80()), |files| {
        files.use_stock_slurm();
        files.replace_line("HealthCheckInterval=", "");
        files.replace_line("TaskPlugin=", "TaskPlugin=task/none   # for now");
        files.set_gres("gpu:tesla:4");
        files.gres_conf = "Name=gpu Type=tesla File=/dev/nvidia[0-3]\n".to_owned();
        files.cgroup_conf = files.cgroup_conf.replace("ConstrainDevices=yes", "ConstrainDevices=no");
    });
    cluster.ok("cd /etc/slurm; rm plugstack.conf; printf '# caf\\351' >>slurm.conf; mv slurm.conf shared.conf; ln -s shared.conf slurm.conf");
    assert_contains(
        &cluster.ok("gpufence config slurm --diff >/tmp/set-up.patch; head -n 2 /tmp/set-up.patch"),
        "mkdir -p /opt/gpufence/lib",
    );
    cluster.ok("mv /run/nvml/libnvidia-ml.so.1 /run/nvml/away");
    let (refused, findings) =
        (cluster.run("gpufence config slurm --diff"), cluster.run("gpufence check").stdout);
    assert_eq!((refused.status, refused.stdout.as_str()), (2, ""));
    assert_contains(&refused.stderr, "cannot load the NVML library");
    assert_contains(&findings, "Install libnvidia-ml.so.1");
    assert!(!findings.contains("slurm-gres-conf-stale") && !findings.contains("withhold"), "{findings}");
    cluster.ok("mv /run/nvml/away /run/nvml/libnvidia-ml.so.1; if grep 'other errors' /tmp/set-up.patch; then false; fi");

    cluster.ok("patch -p1 -d / </tmp/set-up.patch");
    cluster.ok("cd /etc/slurm; grep -qax 'TaskPlugin=task/cgroup   # for now' slurm.conf; grep -qax $'# caf\\351' slurm.conf; [[ -L slurm.conf ]]
        grep -q slurm-wait /etc/systemd/system/slurmd.service.d/gpufence.conf; grep -q logins /etc/systemd/system/ssh.service.d/gpufence.conf");
    cluster.restart_with("");
    assert_eq!(ids(&cluster, ""), "");
    cluster.srun("--gres=gpu:tesla:1").assert("card0 nvidia0 renderD128", "CUDA=0");
    assert_eq!(cluster.ok("gpufence config slurm --diff"), "");

    // A change of Gres= needs a drain before the patch, and the node is resumed only after it.
    cluster.ok("sed -i 1i'withhold = [\"gpu3\"]' /etc/gpufence/config.toml");
    let comments = cluster.ok("gpufence config slurm --diff | grep '^#'");
    let places = ["state=drain", "Apply this", "resume n1"].map(|text| comments.find(text).expect(&comments));
    assert!(places.is_sorted(), "{comments}");
}
