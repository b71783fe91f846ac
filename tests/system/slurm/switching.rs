//! Into gpufence and out again: audit mode, an old gres.conf, a Slurm upgrade, and several nodes.

use testbed::cluster::{Cluster, Configuration};
use testbed::machine::Machine;
use testbed::nodes;
use testbed::probe::{Probe, names};

use super::beside_stock::essence;
use crate::suite::{Named, Site, assert_contains, named};

pub const ONE_NODE: &[Named<fn(&Site)>] = named![
    an_old_gres_conf_keeps_its_order_and_may_go_under_running_jobs,
    the_package_can_arrive_under_a_running_slurmd,
    a_running_job_starts_steps_in_the_middle_of_the_set_up,
    an_unknown_series_takes_no_gpu_job_until_the_way_out_is_taken,
    an_unknown_series_leaves_nodes_without_gpus_alone,
];

pub const TWO_NODES: &[Named<fn(&Site)>] = named![
    one_node_of_two_is_switched_on_and_off_under_running_jobs,
    a_job_across_two_kinds_of_node_gets_the_right_units_on_each,
];

const AUDIT: &str = "[slurm]\naudit = true\n";
const K80S_OUT_OF_ORDER: &str = "Name=gpu Type=k80 File=/dev/nvidia1\nName=gpu Type=k80 File=/dev/nvidia0\nName=gpu Type=k80 File=/dev/nvidia[2-3]\n";

/// Starts a job that probes now and then waits. Returns its id and what it saw.
fn hold(cluster: &Cluster, options: &str) -> (String, Probe) {
    let job = cluster.user(&format!(
        "sbatch --parsable --output=/tmp/held-%j {options} --wrap='open-probe; exec sleep 600'"
    ));
    let job = job.trim().to_owned();
    cluster.wait_until(&format!("grep -qs uid /tmp/held-{job}"));
    let probe = Probe::one(&cluster.ok(&format!("cat /tmp/held-{job}")));
    (job, probe)
}

fn step_of(cluster: &Cluster, job: &str) -> Probe {
    Probe::one(&cluster.user(&format!("srun --jobid={job} --overlap open-probe")))
}

fn an_old_gres_conf_keeps_its_order_and_may_go_under_running_jobs(site: &Site) {
    let cluster = Cluster::start_with(site.machine(&nodes::four_k80()), |files| {
        files.gres_conf = K80S_OUT_OF_ORDER.to_owned()
    });
    if cluster.release().as_str() >= "23.11" {
        let options = "-n4 --gpus-per-task=1 --gres-flags=allow-task-sharing";
        let tasks = cluster.srun_tasks(options);
        // Slurm's first is the later on the bus.
        assert_eq!(
            tasks.iter().map(Probe::masks).collect::<Vec<_>>(),
            ["CUDA=1", "CUDA=0", "CUDA=2", "CUDA=3"]
        );
    }
    cluster.wait_for_empty_queue();
    let (first, probe) = hold(&cluster, "--gpus=1");
    probe.assert("nvidia1 card1 renderD129", "CUDA=0");
    assert_eq!(probe.variable("SLURM_JOB_GPUS"), Some("0"));

    cluster.ok("rm /etc/slurm/gres.conf");
    cluster.write("/etc/gpufence/config.toml", AUDIT);
    cluster.restart_slurmd();
    assert_contains(
        &cluster.slurmd_log(),
        &format!("audit mode is put off: job {first} holds gpu1 as GPU 0"),
    );
    step_of(&cluster, &first).assert("nvidia1 card1 renderD129", "CUDA=0");
    assert!(hold(&cluster, "--gpus=3").1.open.is_superset(&names("nvidia0 nvidia2 nvidia3")));
}

/// With the lines already in the shared files, a new slurmstepd loads the library before slurmd has.
fn the_package_can_arrive_under_a_running_slurmd(site: &Site) {
    let machine = site.machine(&nodes::four_k80());
    let mut files = Configuration::as_printed(&machine);
    files.gres_conf = K80S_OUT_OF_ORDER.to_owned();
    files.replace_line("GresTypes=", "GresTypes=gpu,shard");
    files.add_gres("shard:8");
    machine.write("/etc/gpufence/config.toml", AUDIT);
    machine.ok("mount -t tmpfs -o mode=755 empty /opt/gpufence/lib/gpufence/slurm");
    let cluster = Cluster::start_from(machine, &files);
    let before = cluster.srun("--gres=shard:1");
    cluster.ok("umount /opt/gpufence/lib/gpufence/slurm");
    let after = cluster.srun("--gres=shard:1");
    assert_eq!((&before.open, before.masks()), (&after.open, after.masks()));
    assert!(after.denied.contains("nvidia0") && !cluster.slurmd_log().contains("gpufence"));
}

fn a_running_job_starts_steps_in_the_middle_of_the_set_up(site: &Site) {
    let machine = site.machine(&nodes::four_k80());
    let mut files = Configuration::as_printed(&machine);
    files.gres_conf = K80S_OUT_OF_ORDER.to_owned();
    files.without_extern_step();
    let guard = files.plugstack_conf.clone();
    files.use_stock_slurm();
    let cluster = Cluster::start_from(machine, &files);
    let (job, before) = hold(&cluster, "--gpus=1");

    // From now on each slurmstepd loads the guard, although slurmd has not been restarted.
    cluster.write("/etc/slurm/plugstack.conf", guard);
    let step = step_of(&cluster, &job);
    assert_eq!((&step.open, step.masks()), (&before.open, before.masks()));
    assert!(!cluster.is_drained());

    let new_job = cluster.user_may_fail("srun --gpus=1 touch /tmp/it-ran");
    assert_contains(&new_job.stderr, "slurmd has not loaded gpufence as gres/gpu");
    cluster.ok("[[ ! -e /tmp/it-ran ]]");
    assert_eq!(step_of(&cluster, &job).open, before.open);
}

/// Makes the installed library one from before this series of Slurm.
fn forget_this_series(machine: &Machine) {
    machine.ok(
        r#"series=$(slurmd -V | grep -o '[0-9]*\.[0-9]*' | head -1) library=/opt/gpufence/lib/libgpufence.so
        known=$(LC_ALL=C grep -aoE '22\.05 23\.02( [0-9]{2}\.[0-9]{2})+' $library | head -1)
        LC_ALL=C sed "s/$known/${known/$series/20.02}/g" $library >/run/older.so
        mount --bind /run/older.so $library"#,
    );
}

fn an_unknown_series_takes_no_gpu_job_until_the_way_out_is_taken(site: &Site) {
    let machine = site.machine(&nodes::mig_and_whole());
    let mut files = Configuration::as_printed(&machine);
    files.gres_conf = machine.ok("gpufence config slurm --stock");
    files.restart_requeued_jobs_soon();
    forget_this_series(&machine);
    let cluster = Cluster::start_from(machine, &files);
    // Even a node that is put back into service starts no job.
    cluster.ok("scontrol update nodename=n1 state=resume || true");
    cluster.user("sbatch --gres=gpu:a100_3g.20gb:1 --output=/tmp/job.out --wrap=open-probe");
    cluster.wait_until("scontrol show job 1 | grep -q Restarts=1");
    assert_contains(
        &cluster.drain_reason(),
        &format!("gpufence: this gpufence does not know Slurm {}.", &cluster.release()[..5]),
    );
    cluster.wait_until_no_job_runs();
    cluster.ok("! grep -s uid /tmp/job.out");

    cluster.write("/etc/gpufence/config.toml", AUDIT);
    cluster.resume_for_requeued_jobs();
    cluster.wait_for_empty_queue();
    let of_mig = Probe::one(&cluster.ok("cat /tmp/job.out"));
    assert!(of_mig.open.is_superset(&names("nvidia1 nvidia-cap156 nvidia-cap157")), "{of_mig:?}");
    assert!(
        of_mig.denied.is_superset(&names("nvidia0 nvidia2 nvidia3 nvidia-cap220 nvidia-cap229")),
        "{of_mig:?}"
    );

    cluster.ok(": >/etc/slurm/plugstack.conf");
    cluster.restart_with("/^PluginDir/d; /^HealthCheck/d");
    assert_eq!(cluster.node("State"), "IDLE");
    assert_contains(&cluster.node("Gres"), "gpu:a100_40gb:1(S:1),gpu:h100:2(S:0-1)");
    let whole = cluster.srun("--gres=gpu:a100_40gb:1");
    assert!(whole.open.contains("nvidia2") && whole.denied.is_superset(&names("nvidia0 nvidia1 nvidia3")));
    assert_eq!(whole.masks(), "CUDA=0");
}

fn an_unknown_series_leaves_nodes_without_gpus_alone(site: &Site) {
    let machine = site.machine(&nodes::without_gpus());
    forget_this_series(&machine);
    let cluster = Cluster::start(machine);
    Probe::one(&cluster.sbatch("", "srun open-probe")).assert("card0", "");
    assert!(!cluster.slurmd_log().contains("gpufence"));
}

pub fn add_second_node(files: &mut Configuration, gres: &str) {
    files.slurm_conf = format!(
        "SlurmctldParameters=enable_configless\n{}",
        files
            .slurm_conf
            .replace("PartitionName", &format!("NodeName=n2 Port=6819 Gres={gres}\nPartitionName"))
    );
}

fn one_node_of_two_is_switched_on_and_off_under_running_jobs(site: &Site) {
    let machine = site.machine(&nodes::four_k80());
    machine.write("/etc/gpufence/config.toml", AUDIT);
    let cluster = Cluster::start_with(machine, |files| {
        add_second_node(files, "gpu:k80:4");
        files.gres_conf = K80S_OUT_OF_ORDER.to_owned();
    });
    cluster.add_second_node(&nodes::four_k80());
    let share_with = |more: &str| {
        cluster.write("/etc/gpufence/config.toml", format!("{AUDIT}{more}"));
        cluster.ok("second-host.sh tee /etc/gpufence/config.toml </etc/gpufence/config.toml");
    };
    let switch = |more| {
        share_with(more);
        cluster.restart_slurmd();
        cluster.ok("second-host.sh daemon.sh stop slurmd");
        cluster.start_second_slurmd();
    };
    share_with("");
    cluster.start_second_slurmd();
    let as_stock = |probe: &Probe, own: &str| {
        let gpus: Vec<_> =
            probe.open.iter().filter(|name| name.starts_with("nvidia") && name.len() == 7).collect();
        assert!(gpus == [own] && probe.open.contains("card0") && probe.open.contains("card3"), "{probe:?}");
        assert_eq!(probe.variable("GPUFENCE_UNITS"), None);
    };

    let heterogeneous = || {
        let script = "open-probe; srun --het-group=0 open-probe; srun --het-group=1 open-probe";
        let parts = "--nodelist=n2 --gpus=1 : --nodelist=n1 --gpus=2";
        cluster.user(&format!("sbatch --output=/tmp/job.out {parts} --wrap='{script}'"));
        cluster.wait_for_empty_queue();
        Probe::all(&cluster.ok("cat /tmp/job.out"))
    };
    let mut with_stock = heterogeneous();
    // A plain line of gres.conf sets every vendor's mask.
    for probe in &mut with_stock {
        probe
            .variables
            .retain(|name, _| !["ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"].contains(&name.as_str()));
    }

    let (before, probe) = hold(&cluster, "--nodelist=n2 --gpus=1");
    as_stock(&probe, "nvidia1");
    let log = cluster.ok("second-host.sh cat /var/log/slurmd.log");
    assert_contains(&log, "audit: stock Slurm is in charge; gpufence would offer Gres=gpu:k80:4");
    assert_contains(
        &log,
        &format!(
            "audit: step {before}.batch holds gpu1 (k80, GPU-at-11); /dev/nvidia-caps/nvidia-cap1 opens but"
        ),
    );
    assert_contains(
        &log,
        &format!("audit: in step {before}.batch gpufence would unset ROCR_VISIBLE_DEVICES, "),
    );
    assert_eq!(cluster.ok(&format!("wc -l </tmp/held-{before}")), "1\n");

    switch("enforce_on = 'n[2-3]'");
    let (during, probe) = hold(&cluster, "--nodelist=n2 --gpus=1");
    probe.assert("nvidia0 card0 renderD128", "CUDA=0");
    step_of(&cluster, &before).assert("nvidia1 card1 renderD129", "CUDA=0");
    as_stock(&hold(&cluster, "--nodelist=n1 --gpus=1").1, "nvidia1");

    switch("");
    as_stock(&hold(&cluster, "--nodelist=n2 --gpus=1").1, "nvidia2");
    // The job's own cgroup still has the rules that Slurm gave it from our records.
    let step = step_of(&cluster, &during);
    assert!(step.open.contains("nvidia0") && step.denied.is_superset(&names("nvidia1 nvidia2 nvidia3")));
    assert_eq!(cluster.ok("squeue --noheader --format=%T"), "RUNNING\n".repeat(4));
    assert_eq!(cluster.ok("sinfo --noheader --list-reasons"), "");

    cluster.ok("scancel --partition=p");
    cluster.wait_for_empty_queue();
    switch("enforce_on = 'n1,n2'");
    let with_us = heterogeneous();
    assert_eq!((essence(&with_us), with_us.len()), (essence(&with_stock), 3));
    with_us[2].assert("nvidia0 card0 renderD128 nvidia1 card1 renderD129", "CUDA=0,1");
}

/// n2 is configless, and so are the commands that are run there.
fn a_job_across_two_kinds_of_node_gets_the_right_units_on_each(site: &Site) {
    let cluster = Cluster::start_with(site.machine(&nodes::mig_and_whole()), |files| {
        add_second_node(files, "gpu:mi355x_qpx:32")
    });
    cluster.add_second_node(&nodes::partitioned());
    cluster.start_second_slurmd();
    cluster.user("salloc --no-shell --nodelist=n1 --gres=gpu:h100:2,gpu:a100_40gb:1,gpu:a100_1g.5gb:2");
    cluster.user("salloc --no-shell --nodelist=n2 --gpus=31");
    // srun can mix long lines of two tasks, so each task's output is asked for by itself.
    let tasks = [0, 1].map(|task| {
        let output_of_one = format!("sh -c '[ $SLURM_PROCID != {task} ] || open-probe'");
        Probe::one(&cluster.ok(&format!("second-host.sh srun -N2 --gpus-per-node=1 {output_of_one}")))
    });
    tasks[0].assert("card0 nvidia1 nvidia-cap156 nvidia-cap157", "CUDA=MIG-gi2");
    tasks[1].assert("renderD187", "ROCR=0");
    assert_contains(
        &cluster.ok("second-host.sh gpufence config slurm"),
        "\nNodeName=n2 Gres=gpu:mi355x_qpx:32\n",
    );

    // A refusal on the second node sends the whole job back.
    cluster.ok("scancel --partition=p; second-host.sh rm /dev/dri/renderD128");
    cluster.wait_for_empty_queue();
    let job = cluster
        .user("sbatch --parsable -N2 --gpus-per-node=1 --output=/dev/null --wrap='srun sh -c \"hostname >>/tmp/ran\"'");
    cluster.wait_until(&format!("scontrol show job {} | grep -q Restarts=1", job.trim()));
    assert_contains(
        &cluster.ok("sinfo --noheader --list-reasons --format='%N %E'"),
        "n2 gpufence: the fence does not hold",
    );
    // Slurm starts the script on n1 without waiting for n2.
    cluster.ok("! grep -s n2 /tmp/ran");
}
