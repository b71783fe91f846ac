//! Mistakes in Slurm's files.

use testbed::cluster::{Cluster, Configuration};
use testbed::hardware::{Hardware, pci_folder};
use testbed::machine::Machine;
use testbed::nodes;
use testbed::steps::ManySteps;

use super::{apply, expect, findings, fix_all, fix_each, ids};
use crate::suite::{Named, Site, assert_contains, named};

pub const TESTS: &[Named<fn(&Site)>] = named![
    slurms_mistakes_are_named_and_fixed,
    files_are_read_as_sites_write_them,
    the_fixes_alone_take_a_running_stock_slurm_to_fenced_jobs,
    a_dynamic_nodes_gres_is_read_from_its_slurmd,
    the_advice_for_a_failed_gpu_costs_no_running_job,
];
pub const ON_22_05: &[Named<fn(&Site)>] = named![the_known_faults_of_22_05_are_named];

fn configured(site: &Site, hardware: &Hardware) -> Machine {
    let machine = site.machine(hardware);
    Configuration::as_printed(&machine).write(&machine);
    machine.ok("echo 'edit() { sed -i -E \"$1\" /etc/slurm/slurm.conf; }; add() { printf \"%s\\n\" \"${@:2}\" >>/etc/slurm/$1.conf; }' >/etc/sandbox-environment");
    machine
}

fn slurms_mistakes_are_named_and_fixed(site: &Site) {
    let machine = configured(site, &nodes::four_k80());
    // `slurmd -G` needs munged. It shows that Slurm itself refuses some of the mistakes.
    let files = Configuration::as_printed(&machine);
    let machine = Cluster::without_slurmd(machine, &files);
    let has = |text: &str| format!("grep -q '{text}' /etc/slurm/*.conf");
    fix_each(
        &machine,
        "slurm",
        &[
            (
                "edit s/k80:4/k80:2,nic:1/",
                "slurm-gres-differs",
                "Gres= has gpu:k80:2, and the hardware has gpu:k80:4",
                &has("Gres=gpu:k80:4,nic:1"),
            ),
            (
                // The packages install this file, in which every setting is commented out.
                "edit s/k80:4/tesla:4/; install -Dt /etc/gpufence -m 644 /opt/gpufence/share/gpufence/config.toml",
                "slurm-gres-differs",
                "gpu:tesla:4",
                "grep -q '^[^#]*tesla' /etc/gpufence/*; rm -r /etc/gpufence; edit s/tesla/k80/",
            ),
            ("edit s/k80:4/4/", "slurm-gres-untyped", "no types", ""),
            ("edit 's/ Gres=.*//'", "slurm-gres-absent", "no GPU", ""),
            ("edit s/^NodeName=n1/NodeName=n2/", "slurm-gres-unchecked", "no line for n1", "edit s/=n2/=n1/"),
            (
                "add gres 'NodeName=n[1-9] Name=gpu Type=k80 File=/dev/nvidia[0-7]'",
                "slurm-gres-conf-file",
                "gres.conf:1: error: /dev/nvidia4 does not exist",
                &has(r"NodeName=n\[2-9\] Name=gpu"),
            ),
            (
                "add gres 'Name=gpu Type=k80 File=/dev/nvidia0' 'Name=gpu File=/dev/nvidia1'; ! slurmd -G",
                "slurm-gres-conf-mixed",
                "gres.conf:3",
                "slurmd -G",
            ),
            (
                "add gres 'Name=gpu Type=t4 File=/dev/nvidia1'",
                "slurm-gres-conf-stale",
                "advice: gpu1 is k80, not t4",
                "",
            ),
            ("edit 's,^PluginDir=.*,&:/gone,'; ! slurmd -G", "slurm-plugin-dir-missing", "/gone", ""),
            (
                r"edit 's/^PluginDir=(.*):(.*)/PluginDir=\2:\1/'",
                "slurm-plugin-dir-order",
                "before gpufence's",
                "",
            ),
            ("edit 's/^(PluginDir=.*):.*/\\1/'", "slurm-plugin-dir-order", "Slurm's own plugins", ""),
            ("edit /^PluginDir/d", "slurm-plugin-dir-order", "lacks gpufence's folder", ""),
            (
                "mount -t tmpfs tmpfs /opt/gpufence/lib/gpufence/slurm",
                "slurm-not-installed",
                "gres_gpu.so",
                "umount /opt/gpufence/lib/gpufence/slurm",
            ),
            ("rm /etc/slurm/plugstack.conf", "slurm-guard-missing", "plugstack.conf", ""),
            (
                "echo optional gres_gpu.so >/etc/slurm/plugstack.conf",
                "slurm-guard-optional",
                "plugstack.conf:1",
                "",
            ),
            (
                "sed -i s/Devices=yes/Devices=NO/ /etc/slurm/cgroup.conf",
                "slurm-constrain-devices",
                "is off",
                "",
            ),
            ("add cgroup CgroupPlugin=disabled", "slurm-constrain-devices", "CgroupPlugin is disabled", ""),
            ("edit 's/k80:4/&,shard:t4:8/'", "slurm-gres-differs", "shard:t4:8", &has("shard:k80:8")),
            ("rm /etc/slurm/cgroup.conf", "slurm-constrain-devices", "cgroup.conf", ""),
            (
                "edit s,task/cgroup,task/affinity,",
                "slurm-task-plugin",
                "lacks task/cgroup",
                &has("=task/affinity,task/cgroup"),
            ),
            ("edit s/^GresTypes=gpu/GresTypes=nic/", "slurm-gres-types", "lacks gpu", &has("=nic,gpu")),
            (
                "edit 's/cons_tres/linear/; s/CR_Core/CR_Memory/'",
                "slurm-select-type",
                "advice",
                "edit s/CR_Memory/CR_Core/",
            ),
            (
                "edit s/cons_tres/cons_res/",
                "slurm-select-type",
                "error: Slurm has had no select/cons_res",
                "",
            ),
            (
                "add slurm GresType=gpu",
                "slurm-conf-refused",
                "unrecognized key: GresType",
                "edit /^GresType=/d",
            ),
            (
                "edit 's,proctrack/cgroup,&s,'",
                "slurm-conf-refused",
                "no such plugin",
                &has("proctrack/cgroup$"),
            ),
            (
                "edit 's/^NodeName=n1/& Sockets=4/'",
                "slurm-node-too-large",
                "128 CPUs",
                "edit 's/ Sockets=4//'",
            ),
            ("edit 's/^NodeName=n1/& State=DRAIN/'", "slurm-node-closed", "State=DRAIN", ""),
            (
                "add gres 'Name=gpu Cont=4'",
                "slurm-gres-conf-refused",
                "no key Cont",
                "rm /etc/slurm/gres.conf",
            ),
            (
                "add gres 'Name=gpu Type=K80'",
                "slurm-gres-conf-misread",
                "written k80",
                "rm /etc/slurm/gres.conf",
            ),
            ("edit /^HealthCheckProgram/d", "slurm-no-health-check", "advice", ""),
            (
                "add slurm AccountingStorageType=accounting_storage/slurmdbd AccountingStorageTRES=gres/gpu",
                "slurm-tres-untracked",
                "advice: AccountingStorageTRES lacks gres/gpu:k80",
                "",
            ),
            (
                "add slurm 'PartitionName=q TRESBillingWeights=\"CPU=1,GRES/gpu:tesla_k80=8\"'",
                "slurm-weight-unknown-type",
                "tesla_k80",
                &has("CPU=1,GRES/gpu:k80=8"),
            ),
            ("edit /^AccountingStorageTRES/d", "slurm-tres-untracked", "error", ""),
            ("add slurm PriorityWeightTRES=gres/gpu:v100=9", "slurm-weight-unknown-type", "v100", ""),
            (
                "mkdir /etc/gpufence; echo slurm.audit=true >/etc/gpufence/config.toml",
                "slurm-audit-invalid",
                "no line of gres.conf has the file of gpu0",
                "gpufence check | grep -q 'error 0, unchecked 0, advice 1'; rm -r /etc/gpufence",
            ),
            (
                "mkdir /etc/gpufence; echo slurm.audit=true >/etc/gpufence/config.toml",
                "slurm-audit-mode",
                "advice",
                "rm -r /etc/gpufence",
            ),
            (
                "add slurm 'Include gone.conf'",
                "slurm-unreadable",
                "unchecked: cannot read /etc/slurm/gone.conf",
                "touch /etc/slurm/gone.conf",
            ),
        ],
    );
    expect(&machine, "--release 26.11", "slurm-release-unsupported", "does not know Slurm 26.11");
    assert_eq!(ids(&machine, "--release 25.11.2"), "");
    machine.ok("edit /^SelectType=/d");
    assert_eq!(ids(&machine, "--release 23.11"), "");
    expect(&machine, "--release 22.05.8", "slurm-select-type", "advice: SelectType is not set");
    machine.ok("edit s/CR_Core/CR_Memory/; add slurm SelectType=select/linear");
    let fix = &expect(&machine, "", "slurm-select-type", "advice")["cure"];
    assert_contains(&fix[0].to_string(), "Slurm loses all running and pending jobs");
    assert!(!machine.ok("gpufence config slurm --diff").contains("+SelectType="));
    machine.ok("edit 's/CR_Memory/CR_Core/; s/linear/cons_tres/'");
    machine.ok("for program in slurmd slurmctld sinfo; do mount --bind /dev/null $(type -P $program); done");
    assert_eq!(ids(&machine, ""), "slurm-release-unchecked");
}

fn files_are_read_as_sites_write_them(site: &Site) {
    let machine = configured(site, &nodes::partitioned());
    machine.write("/etc/slurm/nodes.conf", "# GPU nodes\r\nnodename=default gres=gpu:mi355x:8\r\nNODENAME=cpu[1-9],n[1-4] \\ # ours\r\n  CPUs=64\r\n");
    machine.ok("edit '/^NodeName=n1/s/.*/INCLUDE nodes.conf/; s/^GresTypes/gresTYPES /'; mkdir /run/slurm; mv /etc/slurm /run/slurm/conf");
    let printed = machine.run("gpufence check").stdout;
    let expected = "/run/slurm/conf/nodes.conf:3: error [slurm-gres-differs]: Gres= has gpu:mi355x:8, and the hardware has gpu:mi355x_qpx:32
  Effect: the node drains.
  Slurm kills a node's GPU jobs when its Gres= changes. So first run `scontrol update nodename=cpu[1-9],n[1-4] state=drain reason=Gres`, and wait until `squeue -w cpu[1-9],n[1-4]` lists no GPU job.
  Replace lines 3 to 4 of /run/slurm/conf/nodes.conf with:
    NODENAME=cpu[1-9],n[1-4] CPUs=64 Gres=gpu:mi355x_qpx:32
  If the other nodes on that line have different GPUs, give this node a line of its own instead.
  Run `scontrol reconfigure` (before 23.11, restart the daemons), and resume cpu[1-9],n[1-4].
  This is a configless node's copy. Change the controller's file, and run `scontrol reconfigure`.

Checked node, slurm: error 1, unchecked 0, advice 0.
";
    assert_eq!(printed, expected);
    apply(&machine, &findings(&machine, "")[0]);
    assert_eq!(machine.ok("gpufence check"), "Checked node, slurm: no findings.\n");
}

fn the_fixes_alone_take_a_running_stock_slurm_to_fenced_jobs(site: &Site) {
    let cluster = Cluster::start_with(site.machine(&nodes::partitioned()), |files| {
        files.use_stock_slurm();
        ["GresTypes=", "TaskPlugin=", "HealthCheckInterval="]
            .iter()
            .for_each(|key| files.replace_line(key, ""));
        files.replace_line("NodeName=n1", "NodeName=n1");
        files.cgroup_conf = files.cgroup_conf.replace("ConstrainDevices=yes", "");
    });
    assert_eq!(cluster.srun("").denied.len(), 0);
    assert!(!cluster.run("gpufence check").stdout.contains("no job runs here"));
    fix_all(&cluster, "");
    cluster.restart_with("");
    cluster.srun("--gres=gpu:mi355x_qpx:1").assert("renderD128", "ROCR=0");

    cluster.user("sbatch --gpus=2 --output=/dev/null --wrap='srun -n2 --gpus-per-task=1 sh -c \"touch /tmp/up; sleep 99\"'");
    cluster.wait_until("[[ -e /tmp/up ]]");
    assert_eq!(ids(&cluster, ""), "");
    cluster.plug(&nodes::mi355x("CPX", "NPS1", 8));
    expect(&cluster, "", "slurmd-outdated", "restart slurmd");
    cluster.plug(&nodes::partitioned());
    cluster.restart_slurmd();
    assert_eq!(ids(&cluster, ""), "");
}

fn the_advice_for_a_failed_gpu_costs_no_running_job(site: &Site) {
    let cluster = Cluster::start_with(site.machine(&nodes::partitioned()), |files| {
        files.check_health_by_hand();
        files.replace_line("NodeName=n1", "NodeName=n[1-2] NodeAddr=127.0.0.[1-2] Gres=gpu:mi355x_qpx:32");
    });
    cluster.ok("sed -i 's/ NodeAddr=[^ ]*//' /etc/slurm/slurm.conf; echo 127.0.0.2 n2 >>/etc/hosts");
    let job = ManySteps::new(&cluster, "job", "srun");
    cluster.user(&format!("sbatch --gpus=1 --nodelist=n1 --output=/dev/null {}", job.script()));
    job.wait_until_started(&cluster);
    cluster.write(&format!("/{}/ras/umc_err_count", pci_folder("0000:f5:00.0")), "ue: 1\nce: 0\n");

    let advice = expect(&cluster, "", "gpu-unhealthy", "gpu7")["cure"].to_string();
    assert_contains(&advice, r#"`withhold = [\"GPU-5e000000000000f5\"]`"#);
    let printed = cluster.run("gpufence config slurm");
    assert_eq!(printed.status, 1);
    assert_contains(&printed.stdout, "Gres=gpu:mi355x_qpx:32");
    assert!(!printed.stderr.contains("Slurm kills"), "{}", printed.stderr);
    cluster.configure_gpufence("withhold = ['GPU-5e000000000000f5']");
    assert_contains(&cluster.run("gpufence config slurm").stderr, "wait for slurm:1 first");
    cluster.restart_slurmd();
    job.step(&cluster, "the withholding").assert("renderD128", "ROCR=0");

    let finding = expect(&cluster, "", "slurm-gres-differs", "the hardware has gpu:mi355x_qpx:28");
    let [wait, edit, _] = &finding["cure"].as_array().unwrap()[..] else { panic!("{finding}") };
    assert_contains(wait["text"].as_str().unwrap(), "nodename=n1 state=drain");
    assert_contains(wait["text"].as_str().unwrap(), "waiting for slurm:1.");
    let lines = ["NodeName=n2 Gres=gpu:mi355x_qpx:32", "NodeName=n1 Gres=gpu:mi355x_qpx:28"];
    assert_eq!(edit["lines"], serde_json::json!(lines));
    job.finish(&cluster);
    cluster.wait_for_empty_queue();
    assert_contains(&cluster.ok("scontrol show job 1"), "JobState=COMPLETED");
    apply(&cluster, &finding);
    cluster.restart_with("");
    cluster.wait_until("scontrol update nodename=n1 state=resume || ! scontrol show node n1 | grep -q DRAIN");
    assert_eq!(cluster.srun("--nodelist=n1 --gpus=28").open.len(), 28);
}

fn a_dynamic_nodes_gres_is_read_from_its_slurmd(site: &Site) {
    let cluster = Cluster::start_with(site.machine(&nodes::four_k80()), |files| {
        files.replace_line("NodeName=n1", "MaxNodeCount=9");
        files.slurmd_arguments = "-Z --conf 'Feature=a gres=gpu:4'".to_owned();
    });
    let finding = expect(&cluster, "", "slurm-gres-untyped", "slurmd --conf");
    assert_contains(&finding["cure"].to_string(), "start it with Gres=gpu:k80:4");
    cluster.ok("daemon.sh stop slurmd; scontrol delete nodename=n1");
    cluster.start_slurmd("-Z --conf Gres=gpu:k80:4");
    assert_eq!(ids(&cluster, ""), "");
}

fn the_known_faults_of_22_05_are_named(site: &Site) {
    let machine = configured(site, &nodes::partitioned());
    expect(&machine, "", "slurm-long-filter", "Slurm 22.05.8: advice");
    machine.ok("add gres 'Name=nic File=/dev/zero'");
    expect(
        &machine,
        "",
        "slurm-long-filter",
        "error: on cgroup v2 this release cannot fence more than about 24 GRES files, and this node has 33",
    );
    assert_eq!(ids(&machine, "--release 23.02.4"), "");

    let machine = configured(site, &nodes::mig_and_whole());
    fix_each(
        &machine,
        "",
        &[(
            "edit s/^GresTypes=gpu/GresTypes=gpu,shard,mps/",
            "slurm-split-records",
            "splits a MIG instance's files",
            "",
        )],
    );
    machine.ok("edit 's/^GresTypes=gpu/&,shard/; s/^NodeName=n1.*/&,shard:12/'");
    assert_contains(&expect(&machine, "", "slurm-split-records", "advice")["cure"].to_string(), "23.02.7");
    assert_eq!(ids(&machine, "--release 23.02.7"), "");
}
