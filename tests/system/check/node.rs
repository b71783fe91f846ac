//! Mistakes that any node can have.

use testbed::machine::{Cgroups, as_user};
use testbed::nodes;

use super::{apply, expect, fix_each, ids};
use crate::suite::{Named, Site, assert_contains, named};

pub const TESTS: &[Named<fn(&Site)>] = named![
    the_nodes_faults_are_named_and_fixed,
    a_running_job_whose_fence_is_gone_is_named,
    health_is_one_line_and_fails_only_for_a_fault,
];

fn the_nodes_faults_are_named_and_fixed(site: &Site) {
    let machine = site.machine(&nodes::mig_and_whole());
    machine.ok("gpufence run true; cp /run/nvml/answers /run/healthy; mkdir /etc/gpufence");
    // The fixes that need NVIDIA's tools find commands that do nothing there.
    machine.ok("mkdir /run/bin; echo PATH=/run/bin:$PATH >/etc/sandbox-environment");
    let heal = "cp /run/healthy /run/nvml/answers";
    fix_each(
        &machine,
        "",
        &[
            (
                "echo withold=1 >/etc/gpufence/config.toml",
                "config-malformed",
                "config.toml:1: error: unknown field",
                "rm /etc/gpufence/*",
            ),
            (
                "sed -i '/GPU-at-17/a health 3 3 0 0 0 40' /run/nvml/answers",
                "gpu-unhealthy",
                "gpu0: it has had uncorrectable",
                heal,
            ),
            ("sed -i /^mig/d /run/nvml/answers", "gpu-warning", "advice: gpu1 offers nothing", heal),
            (
                "rm /dev/nvidia[03] /dev/nvidia-caps/*157",
                "device-file-missing",
                "/dev/nvidia0, /dev/nvidia3 and /dev/nvidia-caps/nvidia-cap157",
                "[[ $(stat -c %a /dev/nvidia3) == 660 ]]",
            ),
            ("echo set throttle 8 >>/run/nvml/answers", "gpu-symptom", "it throttles", heal),
            (
                "sed -i '/GPU-at-17/a set fabric_state 1' /run/nvml/answers",
                "gpu-unhealthy",
                "gpu0: it has not begun to join",
                heal,
            ),
            (
                "gpufence drain gpu1 --reason 'ticket 7'",
                "gpu-drained",
                "gpu1 is drained by ",
                "gpufence resume gpu1",
            ),
            (
                "sed -i '/GPU-at-17/a set not_persistent 1' /run/nvml/answers; ln -s /bin/true /run/bin/nvidia-smi",
                "nvidia-persistence-off",
                "advice: persistence mode is off on gpu0",
                heal,
            ),
            (
                "mkdir -p /proc/driver/nvidia-nvswitch/devices/0000:a0:00.0; ln -s /bin/true /run/bin/systemctl",
                "nvidia-fabric-manager-missing",
                "no nv-fabricmanager process",
                "rm /run/bin/systemctl; cp /bin/sleep /run/nv-fabricmanager; /run/nv-fabricmanager 1000 &>/dev/null & sleep 0.2",
            ),
            ("mv /dev/kmsg /run", "kernel-log-unreadable", "No such file", "mv /run/kmsg /dev"),
            (
                "mv /dev/nvidia-uvm /run; ln -s /bin/true /run/bin/nvidia-modprobe",
                "control-file-missing",
                "error: /dev/nvidia-uvm is missing",
                "mv /run/nvidia-uvm /dev",
            ),
            (
                "chmod 600 /dev/nvidia3",
                "device-file-closed",
                "error: only root can open /dev/nvidia3",
                "chmod 660 /dev/nvidia3",
            ),
            (
                "chgrp video /dev/nvidiactl",
                "device-file-closed",
                "advice: only root and the group video, which has no members,",
                "chmod 666 /dev/nvidiactl",
            ),
            ("truncate --size=99 /run/gpufence/inventory.json", "snapshot-stale", "it is damaged", ""),
            (
                "mkdir /proc/driver/nvidia/capabilities/gpu1/mig/gi3",
                "snapshot-stale",
                "the GPU layout has changed",
                "",
            ),
            ("echo { >/run/gpufence/jobs/pbs-9-1.json", "ledger-damaged", "pbs-9-1.json", ""),
            (
                "cp /opt/gpufence/bin/gpufence /run/copy; chown nobody /run/copy; mount --bind /run/copy /opt/gpufence/bin/gpufence",
                "command-untrusted",
                "bin/gpufence belongs to user 65534",
                "chown root /run/copy",
            ),
            (
                "mount -t tmpfs -o ro tmpfs /run/gpufence/jobs",
                "fence-fails",
                "Read-only file system",
                "umount /run/gpufence/jobs",
            ),
        ],
    );
    let without_rights = machine.run("setpriv --bounding-set -sys_admin,-net_admin,-bpf gpufence check");
    assert_contains(&without_rights.stdout, "kernel: error [fence-fails]: cannot ");
    let of_user = machine.run(&as_user("gpufence check"));
    assert!(of_user.status == 1 && of_user.stdout.contains("fence-unchecked"), "{of_user:?}");
    assert_contains(&machine.run("gpufence run gpufence check").stderr, "run this outside");
}

fn a_running_job_whose_fence_is_gone_is_named(site: &Site) {
    let machine = site.machine(&nodes::partitioned());
    let job = machine.ok("mkfifo /run/up; gpufence run --units gpu0p1 sh -c 'echo >/run/up; exec sleep 1000' &>/dev/null & read </run/up; echo -n $!");
    assert_eq!(ids(&machine, ""), "");
    let cgroup = machine.ok("find /sys/fs/cgroup -name 'gpufence-run-*' -printf %p");
    if site.platform.cgroups == Cgroups::V2 {
        machine.ok(&format!("echo 1 >{cgroup}/cgroup.freeze"));
        expect(&machine, "", "job-fence-unchecked", "is frozen");
        machine.ok(&format!(
            "echo 0 >{cgroup}/cgroup.freeze; filter-tool detach {cgroup} $(filter-tool list {cgroup})"
        ));
    } else {
        machine.ok(&format!("echo 'c 226:130 rwm' >{cgroup}/devices.allow"));
    }
    assert_eq!(machine.run("gpufence check --health").status, 1);
    apply(
        &machine,
        &expect(&machine, "", "job-fence-broken", &format!("run:{job}: error: for run:{job}, /dev/dri/")),
    );
    machine.wait_until("gpufence check");
}

fn health_is_one_line_and_fails_only_for_a_fault(site: &Site) {
    let machine = site.machine(&nodes::four_k80());
    // Neither the mistakes in this file nor a controller concern it.
    machine.ok("echo nonsense >/etc/slurm/slurm.conf");
    assert_eq!(machine.ok("gpufence check --health"), "gpufence: ok\n");
    assert_contains(&machine.ok(&as_user("gpufence check --health")), "no fault was found, but only root");
    let output =
        machine.run("sed -i '/GPU-at-13/a lost' /run/nvml/answers; rm /dev/nvidia1; gpufence check --health");
    let line =
        "gpufence: gpu3: it has fallen off the bus; missing, or with the wrong device number: /dev/nvidia1\n";
    assert_eq!((output.status, output.stdout.as_str()), (1, line));

    machine.ok("rm -r /run/gpufence /var/lib/gpufence; mkdir /etc/gpufence; echo nonsense >/etc/gpufence/config.toml");
    for node in [nodes::four_k80(), nodes::without_gpus()] {
        machine.plug(&node);
        let line = machine.ok("rm -rf /run/gpufence; gpufence check --health");
        assert_contains(&line, "no fault was found, but /etc/gpufence/config.toml, line 1");
    }
}
