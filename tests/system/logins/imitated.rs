//! The quick tests, on the real kernel. Cgroups with systemd's names stand for its units, and a shell for a login.

use testbed::cluster::Cluster;
use testbed::hardware::pci_folder;
use testbed::machine::{Cgroups, Machine, as_user};
use testbed::nodes;
use testbed::probe::Probe;

use crate::check::ids;
use crate::manual::blocks;
use crate::suite::{Named, Site, assert_contains, named};

pub const ON_BOTH_VERSIONS: &[Named<fn(&Site)>] =
    named![only_root_jobs_and_the_console_get_past_closed_units];
pub const ON_ONE_VERSION: &[Named<fn(&Site)>] = named![the_line_for_pam_goes_where_it_is_safe];
pub const UNDER_SLURM: &[Named<fn(&Site)>] =
    named![the_manuals_commands_work_and_verify_knows_an_adopted_login];

const SESSION: &str = "user.slice/user-7.slice/session-1.scope";

/// Stands for systemctl. Starting our service closes the GPUs, as the unit's `ExecStartPre=` does.
const SYSTEMCTL: &str =
    "#!/bin/sh\n[ \"$*\" != 'enable --now gpufence-logins.service' ] || gpufence logins\n";

/// Returns the folder of the hierarchy that controls devices.
fn top_cgroup(machine: &Machine) -> &'static str {
    if machine.platform.cgroups == Cgroups::V1 { "/sys/fs/cgroup/devices" } else { "/sys/fs/cgroup" }
}

fn only_root_jobs_and_the_console_get_past_closed_units(site: &Site) {
    // gpu0 is integrated, and has renderD128. gpu1 has renderD129.
    let mut node = nodes::intel();
    node.file(format!("{}/boot_vga", pci_folder("0000:29:00.0")), 1);
    let machine = site.machine(&node);
    let top = top_cgroup(&machine);
    let closed = [
        SESSION,
        "system.slice/cron.service",
        "system.slice/system-sshd.slice/sshd@1.service",
        "system.slice/xrdp.service",
    ];
    let exporter = "system.slice/exporter.service";
    machine.configure_gpufence("logins.services = ['xrdp.service']");
    machine.ok(&format!("touch /etc/slurm/slurm.conf; cd {top}; mkdir -p {} {exporter}", closed.join(" ")));
    let inside =
        |unit: &str, script: &str| machine.ok(&format!("echo 0 >{top}/{unit}/cgroup.procs; {script}"));
    let render_nodes = |unit: &str, script: &str| {
        Vec::from_iter(
            Probe::one(&inside(unit, script)).open.iter().filter_map(|file| file.strip_prefix("renderD")),
        )
        .join(" ")
    };
    let (probe, all) = (&as_user("open-probe"), "128 129 130 131 132");
    assert_contains(&ids(&machine, ""), "logins-open");

    // A job that was started from a login keeps its unit, although on cgroup v1 the login then stays open for so long.
    let in_job = "gpufence run --units gpu2p1 -- sh -c 'touch /run/up; until [ -e /run/on ]; do sleep 0.02; done; open-probe'";
    inside(SESSION, &format!("{in_job} >/run/job 2>&1 & until [[ -e /run/up ]]; do sleep 0.02; done"));
    assert_eq!(
        machine.run("gpufence logins").stderr.contains("a job runs in"),
        site.platform.cgroups == Cgroups::V1
    );
    machine.wait_until("touch /run/on; [[ -s /run/job && -z $(ls /run/gpufence/jobs) ]]");
    assert!(Probe::one(&machine.ok("cat /run/job")).open.contains("renderD132"));

    machine.ok("gpufence logins; gpufence logins");
    assert!(!ids(&machine, "").contains("logins-"));
    assert_eq!(closed.map(|unit| render_nodes(unit, probe)), ["128"; 4]);
    assert_eq!(render_nodes(exporter, probe), all);
    assert_eq!(render_nodes(SESSION, "gpufence run --unfenced open-probe"), all);
    assert_eq!(render_nodes(SESSION, &format!("gpufence run --units gpu2p1 -- {probe}")), "132");
    for list in ["gpufence list", &as_user("gpufence list")] {
        assert_contains(&inside(SESSION, list), "Offered: 2 x flex_170_vf2, 1 x max_1550");
    }
    if site.platform.cgroups == Cgroups::V1 {
        // This is how systemd resets a unit's devices when it reloads.
        machine.run(&format!(
            "cd {top}; for unit in user.slice {}; do echo a >$unit/devices.allow; done",
            closed.join(" ")
        ));
        assert_eq!(closed.map(|unit| render_nodes(unit, probe)), ["128"; 4]);
    }

    // A daemon is found wherever it runs.
    inside(
        exporter,
        "cp /bin/sleep /run/crond; /run/crond 1000 &>/dev/null & until [[ $(</proc/$!/comm) == crond ]]; do sleep 0.01; done",
    );
    assert_contains(
        &machine.run("gpufence check").stdout,
        "opens GPUs in the cgroup /system.slice/exporter.service",
    );
    if site.platform.cgroups == Cgroups::V2 {
        machine.ok(&format!("echo 1 >{top}/system.slice/cron.service/cgroup.freeze"));
        assert_contains(&ids(&machine, ""), "logins-unchecked");
    }
    machine.configure_gpufence("logins.open = true");
    machine.ok("gpufence logins");
    assert!(!ids(&machine, "").contains("logins-") && render_nodes(SESSION, probe) == all);
    machine.configure_gpufence("withhold = ['gpu1']");
    machine.ok("gpufence logins");
    assert_eq!(render_nodes(SESSION, probe), "128 129");
}

fn the_line_for_pam_goes_where_it_is_safe(site: &Site) {
    let machine = site.machine(&nodes::four_k80());
    let set_up_on = |rules: &str| {
        machine.write("/etc/pam.d/sshd", rules);
        machine.ok(
            "gpufence config logins | sh 2>&1; gpufence config logins | sh; cut -d' ' -f1-3 /etc/pam.d/sshd",
        )
    };
    let (ours, reads) = ("session optional pam_exec.so", "session required pam_env.so");
    assert_eq!(set_up_on("@include common-session"), format!("@include common-session\n{ours}\n"));
    assert_eq!(
        set_up_on(&format!("{reads}\n{reads} user_readenv=1\n")),
        format!("{reads}\n{ours}\n{reads}\n")
    );
    let continued = format!("{reads} \\\n user_readenv=1\n");
    assert_eq!(set_up_on(&continued), format!("{ours}\n{reads}\n user_readenv=1\n"));
    machine.ok("echo 'auth required pam_env.so user_readenv=1' >>/etc/pam.d/common-auth; echo @include common-auth >>/etc/pam.d/sshd");
    assert_contains(&ids(&machine, "pbs"), "logins-adoption-unsafe");
    let refused = set_up_on(&machine.ok("cat /etc/pam.d/sshd"));
    assert!(refused.starts_with("Logins will join no job") && !refused.contains(ours), "{refused}");
}

/// Closes the GPUs to a login and opens them again, with the commands of docs/logins.md. The node must pass `check` in
/// all other respects.
fn close_and_open_as_the_manual_says(machine: &Machine) {
    let session = format!("{}/{SESSION}", top_cgroup(machine));
    machine.write("/run/stand-ins/systemctl", SYSTEMCTL);
    machine.ok(&format!("chmod +x /run/stand-ins/systemctl; mkdir -p /run/systemd/system {session}"));
    let follow = |heading| {
        machine.ok(&format!("PATH=/run/stand-ins:$PATH\n{}", blocks("logins.md", heading, "sh")[0]))
    };
    let in_login =
        || Probe::one(&machine.ok(&format!("echo 0 >{session}/cgroup.procs; {}", as_user("open-probe"))));
    let set_up_files = || {
        machine.run("ls /etc/profile.d/gpufence.sh /etc/systemd/system/ssh.service.d/gpufence.conf").stdout
    };

    assert_eq!(in_login().denied.len(), 0);
    assert_eq!(follow("Close the GPUs"), "Checked node, slurm: no findings.\n");
    assert_eq!((in_login().open.len(), set_up_files().lines().count()), (0, 2));
    follow("Open the GPUs");
    assert_eq!((in_login().denied.len(), set_up_files().as_str()), (0, ""));
    machine.ok("rmdir /run/systemd/system");
}

fn the_manuals_commands_work_and_verify_knows_an_adopted_login(site: &Site) {
    let cluster = Cluster::start_with(site.machine(&nodes::four_k80()), |files| {
        files.gres_conf = "Name=gpu Type=k80 File=/dev/nvidia[0-3]\n".to_owned();
    });
    close_and_open_as_the_manual_says(&cluster);
    cluster
        .user("salloc --no-shell --gres=gpu:2; salloc --no-shell; srun --jobid=1 true; srun --jobid=2 true");
    // This is what pam_slurm_adopt does to a login.
    let in_job = |job: u32, script: &str| {
        let procs = format!(
            "$(find /sys/fs/cgroup -path '*/job_{job}/step_extern*' -name cgroup.procs ! -path '*/freezer/*' ! -path '*/step_extern/slurm/*' | sort | tail -n 1)"
        );
        cluster.run(&format!("echo 0 >{procs}; export SLURM_JOB_ID={job}; {}", as_user(script)))
    };
    let bare = in_job(1, "gpufence verify");
    assert!(
        bare.status == 0 && bare.stdout.starts_with("Granted: gpu0") && bare.stdout.contains("Note:"),
        "{bare:?}"
    );
    let with_variables = in_job(
        1,
        "SSH_CONNECTION=1; . /opt/gpufence/lib/gpufence/logins/gpufence.sh; open-probe; gpufence verify",
    );
    assert!(
        with_variables.stdout.ends_with("The files and variables match the grant.\n"),
        "{with_variables:?}"
    );
    let probe = Probe::one(&with_variables.stdout);
    assert_eq!(
        (probe.masks().as_str(), probe.variable("NVIDIA_VISIBLE_DEVICES")),
        ("CUDA=0,1", Some("GPU-at-10,GPU-at-11"))
    );
    assert_eq!(
        [in_job(2, "gpufence verify").status, in_job(1, "CUDA_VISIBLE_DEVICES=3 gpufence verify").status],
        [0, 1]
    );
    assert_eq!(cluster.run(&as_user("gpufence verify")).status, 1);

    cluster.configure_gpufence("slurm.audit = true");
    cluster.restart_slurmd();
    for request in ["--gpus=1", ""] {
        assert_contains(
            &cluster.user(&format!("srun {request} gpufence verify")),
            "this node is in audit mode",
        );
    }
}
