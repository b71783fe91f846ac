//! The set-up and the removal that `gpufence config lsf` prints.

use testbed::lsf::{Lsf, Options, as_other_user, on_second_host};
use testbed::machine::{Cgroups, Machine, as_user};
use testbed::nodes;
use testbed::probe::Probe;

use crate::suite::{Named, Site, assert_contains, named};

pub const WITHOUT_LSF: &[Named<fn(&Site)>] = named![the_commands_can_be_repeated_and_keep_the_sites_files];
pub const ON_VOLCLAVA: &[Named<fn(&Site)>] =
    named![a_trial_on_one_host_leaves_the_other_alone, the_removal_opens_the_gpus_without_a_restart];

/// Returns a script that runs the commands which `gpufence config lsf OPTIONS` prints under `heading`. A function
/// stands for systemd, which can only stop our service.
fn printed_commands(options: &str, heading: &str) -> String {
    format!(
        r#"systemctl() {{ [[ $1 != disable ]] || ! daemon.sh check gpufence || daemon.sh stop gpufence; }}
        eval "$(gpufence config lsf {options} | sed -n '/^### commands {heading}$/,/^$/p')""#
    )
}

/// Returns the name, kind, mode and content of each file in `LSF_SERVERDIR` and the name of each drop-in.
fn files(machine: &Machine) -> String {
    machine.ok(r#"cd "$LSF_SERVERDIR"; find . ! -type d -printf '%p %y %m %l\n' | sort; grep -rs '' . | sort
        find /etc/systemd/system -name gpufence.conf | sort"#)
}

fn the_commands_can_be_repeated_and_keep_the_sites_files(site: &Site) {
    let machine = site.machine(&nodes::partitioned());
    let (add, remove) = (printed_commands("", "to run once"), printed_commands("--remove", "to run once"));
    assert_contains(&machine.run(&add).stderr, "run this in LSF's environment");
    machine.ok(r#"mkdir '/tmp/lsf etc'; cd '/tmp/lsf etc'; touch sbatchd; echo site >elim
        printf '%s\n' '#!/bin/sh' 'echo "site $1 $(cat)"; exit 3' >real-eexec; chmod +x real-eexec; ln -s real-eexec eexec
        echo "export LSF_SERVERDIR='$PWD'" >/etc/sandbox-environment"#);
    // volclava starts only the file called elim.
    let before = files(&machine);
    assert_contains(&machine.run(&add).stderr, "elim is not gpufence's");
    assert_eq!(files(&machine), before);

    machine.ok(r#"touch "$LSF_SERVERDIR/melim""#);
    let stock = files(&machine);
    let set_up = format!("{add}\n{}", printed_commands("", "for each host"));
    machine.ok(&set_up);
    let installed = files(&machine);
    for part in ["./eexec f 755", "./elim.gpufence f 755", "./esub.gpufence f 755", "lsfd-res.service.d"] {
        assert_contains(&installed, part);
    }
    machine.ok(&set_up);
    assert_eq!(files(&machine), installed);
    // The links of release 0.2.0 become copies.
    machine.ok(r#"ln -sf /opt/gpufence/lib/gpufence/lsf/{eexec,elim.gpufence} "$LSF_SERVERDIR""#);
    machine.ok(&set_up);
    assert_eq!(files(&machine), installed);

    let without_gpufence = r#"mount -t tmpfs tmpfs /opt/gpufence; cd "$LSF_SERVERDIR"; exec 2>&1
        echo input | LS_EXEC_T=START ./eexec one; echo $?; ./esub.gpufence; echo $?
        ./elim.gpufence; echo $?; ELIM_ABORT_VALUE=42 ./elim.gpufence; echo $?"#;
    machine.write("/tmp/script", without_gpufence);
    assert_eq!(machine.ok("unshare --mount bash /tmp/script"), "site one input\n3\n0\n97\n42\n");

    for _ in 0..2 {
        machine.ok(&format!("{remove}\n{}", printed_commands("--remove", "for each host")));
        assert_eq!(files(&machine), stock);
    }
}

fn a_trial_on_one_host_leaves_the_other_alone(site: &Site) {
    let options = Options { second_host: Some(&nodes::four_k80()), ..Options::default() };
    let lsf = Lsf::start_with(site.machine(&nodes::partitioned()), &options);
    lsf.wait_for_index("gres_k80", "4.0");
    let parallel = lsf.run_job("-n 8 -R 'span[ptile=4]'", "echo $LSB_MCPU_HOSTS | xargs -n 2 | sort");
    assert_eq!(parallel, "n1 4\nn2 4\n");
    assert_eq!(Probe::one(&lsf.ok(&as_other_user("lsrun -m n2 open-probe"))).open.len(), 0);
    lsf.ok(&as_other_user("bsub -K -o /dev/null -R 'rusage[gres_k80=1]' 'gpufence verify >verified'"));
    assert_contains(&lsf.ok("cat /tmp/other/verified"), "k80");

    // The trial ends on n2, which goes on sharing LSF_SERVERDIR and the queues.
    let end_trial = printed_commands("--remove", "for each host");
    lsf.ok(&on_second_host(&format!("{end_trial}; mount -t tmpfs tmpfs /opt/gpufence")));
    let job = lsf.submit("-m n2", "open-probe");
    lsf.wait_for(&job, "Status <DONE>");
    let probe = Probe::one(&lsf.output(&job));
    assert_eq!((probe.denied.len(), probe.masks().as_str()), (0, ""));
    assert_contains(&lsf.ok("cat /tmp/home/site-eexec"), &format!("{job} START"));
    assert!(!lsf.ok(&format!("cat /tmp/home/{job}.lsf")).contains("not found"));
    lsf.wait_for_index("gres_mi355x_qpx", "32.0");
    Probe::one(&lsf.run_job("-R 'rusage[gres_mi355x_qpx=1]'", "open-probe")).assert("renderD128", "ROCR=0");
}

fn the_removal_opens_the_gpus_without_a_restart(site: &Site) {
    let lsf = Lsf::start(site.machine(&nodes::partitioned()));
    lsf.wait_for_index("gres_mi355x_qpx", "32.0");
    let holder = lsf.hold("-R 'rusage[gres_mi355x_qpx=1]'");
    let daemons = || lsf.ok("pgrep -ox sbatchd; pgrep -ox res");
    let before = daemons();
    let refusal = |script: &str| {
        let output = lsf.run(script);
        assert_eq!(output.status, 2, "{output:?}");
        output.stderr
    };
    assert_contains(&refusal(&as_user("gpufence lsf allow")), "only root");
    assert_contains(&refusal("gpufence lsf allow"), "the service is running");
    let on_each_host = printed_commands("--remove", "for each host");
    assert_contains(&refusal(&on_each_host), &format!("lsf:{holder} still holds units"));
    // On cgroup v2, IBM's LSF moves its jobs into a tree of its own.
    let in_ibms_tree = format!(
        "job=/sys/fs/cgroup/lsf/test/job.9.9.9; mkdir -p $job; echo 0 >$job/cgroup.procs; {}",
        as_user("open-probe")
    );
    let mut ways_in = vec![as_other_user("lsrun -m n1 open-probe")];
    ways_in.extend((lsf.platform.cgroups == Cgroups::V2).then_some(in_ibms_tree));
    let assert_open_files = |count| {
        ways_in
            .iter()
            .for_each(|script| assert_eq!(Probe::one(&lsf.ok(script)).open.len(), count, "{script}"));
    };
    assert_open_files(0);

    lsf.ok(&format!("badmin hclose n1; bkill {holder}"));
    lsf.wait_for(&holder, "Status <EXIT>");
    lsf.ok("cd $LSF_ENVDIR; sed -i '/gpufence/d; /^gres_/d' lsb.queues lsf.{conf,shared,cluster.test}");
    for _ in 0..2 {
        lsf.ok(&format!("{}\n{on_each_host}", printed_commands("--remove", "to run once")));
    }
    lsf.ok("lsadmin limrestart -f all");
    lsf.wait_until(
        "timeout 5 lsload -l >/tmp/loads && grep -q ' ok ' /tmp/loads && ! grep -q gres_ /tmp/loads",
    );
    lsf.ok("echo y | badmin mbdrestart");
    lsf.wait_until("badmin hopen n1");

    assert_open_files(128);
    let job = lsf.submit("", "open-probe");
    lsf.wait_for(&job, "Status <DONE>");
    let probe = Probe::one(&lsf.output(&job));
    assert_eq!((probe.open.len(), probe.masks().as_str()), (128, ""));
    assert_contains(&lsf.ok("cat /tmp/home/site-eexec"), &format!("{job} START"));
    assert_eq!(
        lsf.ok("cd $LSF_SERVERDIR; ls -A | grep -E 'eexec|elim|esub'; grep -c site-eexec eexec"),
        "eexec\n1\n"
    );
    assert_eq!(lsf.ok("find /sys/fs/cgroup -name 'gpufence-*'"), "");
    assert_eq!(daemons(), before);
}
