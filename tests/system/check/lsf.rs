//! Mistakes in LSF's files and on its host.

use testbed::lsf::{Lsf, START_SERVICE};
use testbed::machine::Machine;
use testbed::nodes;
use testbed::probe::Probe;

use super::{apply, expect, fix_all, fix_each, ids};
use crate::lsf::stand_in::STAND_IN;
use crate::suite::{Named, Site, named};

pub const ON_THE_STAND_IN: &[Named<fn(&Site)>] = named![lsfs_mistakes_are_named_and_fixed];
pub const ON_VOLCLAVA: &[Named<fn(&Site)>] = named![volclava_is_repartitioned_as_the_manual_says];

/// Laid out as IBM documents it. A script stands for systemd.
const SITE: &str = r#"
    cd /run/lsf/etc; mkdir -p ../lsbatch/test/configdir
    printf '%s\n' LSF_CONFDIR=$PWD "LSF_SERVERDIR=\"$PWD\"" LSB_CONFDIR=/run/lsf/lsbatch >lsf.conf
    printf '%s\n' 'Begin Cluster' ClusterName test 'End Cluster' 'Begin Resource' \
        'RESOURCENAME TYPE INTERVAL INCREASING CONSUMABLE RELEASE DESCRIPTION # Keywords' 'big Boolean () () () () (Much memory)' 'End Resource' >lsf.shared
    touch lsf.cluster.test melim; echo site >eexec
    printf '%s\n' 'Begin Queue' 'QUEUE_NAME = normal' 'PRE_EXEC = /site/pre' 'End Queue' >../lsbatch/test/configdir/lsb.queues
    printf '%s\n' 'Begin Application' 'NAME = plain' 'End Application' >../lsbatch/test/configdir/lsb.applications
    echo 'cd /run/lsf/etc; systemctl() { . /run/start-service; }' >/etc/sandbox-environment
"#;

fn lsfs_mistakes_are_named_and_fixed(site: &Site) {
    let machine = site.machine(&nodes::partitioned());
    assert_eq!(ids(&machine, "lsf"), "lsf-unreadable");
    machine.ok(STAND_IN);
    machine.ok(SITE);
    // The packages install this file, in which every setting is commented out.
    machine.ok("install -Dt /etc/gpufence -m 644 /opt/gpufence/share/gpufence/config.toml");
    machine.write("/run/start-service", START_SERVICE);
    apply(&machine, &expect(&machine, "", "lsf-daemon-open", "sbatchd"));
    expect(&machine, "", "lsf-link-missing", "gpufence's elim");
    expect(&machine, "", "lsf-queue-lines", "lsb.queues:3: advice: normal lacks gpufence's PRE_EXEC");
    expect(&machine, "", "lsf-native-pool", "advice: this host has no whole GPU");
    fix_all(&machine, "");
    machine.ok("grep -q site eexec.site; grep -q 'pre-exec || exit; /site/pre' ../lsbatch/*/*/lsb.queues");

    fix_each(
        &machine,
        "",
        &[
            (
                "sed -i /^gres_mi/d lsf.shared",
                "lsf-resource-undeclared",
                "the Resource section lacks gres_mi355x_qpx",
                "",
            ),
            (
                "sed -i /^gres_mi/d lsf.cluster.test",
                "lsf-resource-undeclared",
                "the ResourceMap section lacks",
                "",
            ),
            ("sed -i '/^gres_mi/s/30/()/' lsf.shared", "lsf-resource-misdeclared", "has INTERVAL ()", ""),
            (
                "sed -i '/^gres_mi/s/30  N  Y/15 Y N/' lsf.shared",
                "lsf-resource-misdeclared",
                "has INCREASING Y",
                "grep -q '15  N  Y' lsf.shared",
            ),
            (
                r"sed -i '/^gres_gpu/s/\[default\]/([n1 n2])/' lsf.cluster.test",
                "lsf-resource-misdeclared",
                "has LOCATION ([n1 n2])",
                "",
            ),
            (
                "echo 'LSB_RESOURCE_ENFORCE=\"cpu gpu\"' >>lsf.conf",
                "lsf-native-gpu",
                "lsf.conf:5",
                "grep -q '=\"cpu\"' lsf.conf",
            ),
            ("echo LSF_GPU_AUTOCONFIG=n >>lsf.conf", "lsf-native-off", "lsf.conf:6: advice", ""),
            (
                "sed -i s/qpx/cpx/ /etc/gpufence/config.toml",
                "lsf-native-pool",
                "names none of its types",
                "sed -i s/cpx/qpx/ /etc/gpufence/config.toml",
            ),
            ("sed -i /^gres_gpu/d lsf.shared", "lsf-resource-undeclared", "error: the Resource section", ""),
            (
                "sed -i s/=gpufence/=site/ lsf.conf",
                "lsf-esub-off",
                "lsf.conf:4: advice",
                "grep -q '=\"site gpufence\"' lsf.conf",
            ),
            ("rm esub.gpufence", "lsf-link-missing", "lacks gpufence's esub", ""),
            ("chmod 700 eexec", "lsf-link-missing", "not every user may run the eexec", ""),
            (
                "sed -i s,=/opt/gpufence,=/usr, elim.gpufence",
                "lsf-link-missing",
                "does not run /opt/gpufence",
                "",
            ),
            (
                r#"sed -i '2a job_starter = csh -c "%USRCMD"' ../lsbatch/*/*/lsb.applications"#,
                "lsf-profile-starter",
                "lsb.applications:3: advice: the JOB_STARTER of plain",
                r#"grep -q 'starter.sh; csh -c "%USRCMD"$' ../lsbatch/*/*/lsb.applications"#,
            ),
            (
                "mkdir -p /tmp/lib/gpufence/lsf; touch /tmp/lib/gpufence/lsf/eexec; ln -sf /tmp/lib/gpufence/lsf/eexec .",
                "lsf-link-missing",
                "eexec",
                "grep -q site eexec.site",
            ),
            ("daemon.sh stop gpufence", "lsf-service-down", "Connection refused", ""),
        ],
    );
    counting_methods_are_compared(&machine);
    a_site_of_the_first_release_gets_only_advice(&machine);
}

/// Goes on with a site that has no mistake, and leaves it so.
fn counting_methods_are_compared(machine: &Machine) {
    let in_batch_folder = |script: &str| format!("cd ../lsbatch/test/configdir; {script}");
    let per_task =
        "printf '%s\\n' 'Begin Parameters' RESOURCE_RESERVE_PER_TASK=y 'End Parameters' >lsb.params";
    machine.ok(&in_batch_folder(per_task));
    let usage = "printf '%s\\n' 'Begin ReservationUsage' 'RESOURCE METHOD' 'gres_mi355x_qpx PER_HOST' 'End ReservationUsage'";
    fix_each(
        machine,
        "",
        &[
            (
                &in_batch_folder(&format!("{usage} >lsb.resources")),
                "lsf-method-differs",
                "gres_mi355x_qpx is counted PER_HOST, and gres_gpu PER_TASK",
                &in_batch_folder("grep -qx 'gres_gpu  PER_HOST' lsb.resources"),
            ),
            // The types disagree, so the new one is changed.
            (
                "sed -i '/^gres_mi/{p;s/mi355x_qpx/t4/}' lsf.shared",
                "lsf-method-differs",
                "gres_t4 is counted PER_TASK",
                &in_batch_folder("grep -qx 'gres_t4  PER_HOST' lsb.resources"),
            ),
            (
                &in_batch_folder("echo '#INCLUDE \"more\"' >>lsb.params"),
                "lsf-unreadable",
                "configdir/more: unchecked",
                &in_batch_folder("touch more"),
            ),
            (
                "sed -i 's/^LSB_CONFDIR/#&/' lsf.conf",
                "lsf-unreadable",
                "etc/lsbatch/lsb.queues: unchecked",
                "sed -i 's/^#//' lsf.conf",
            ),
        ],
    );
}

/// Gives a site that has no mistake the links and lines of release 0.2.0, which had no esub and no `gres_gpu`.
fn a_site_of_the_first_release_gets_only_advice(machine: &Machine) {
    machine.ok("ln -sf /opt/gpufence/lib/gpufence/lsf/{eexec,elim.gpufence} .; rm esub.gpufence
        sed -i '/^gres_gpu/d; /ESUB/d' lsf.{conf,shared,cluster.test}
        sed -i 's/test ! -[xr] [^ ]* || //' ../lsbatch/*/*/lsb.queues");
    assert_eq!(ids(machine, ""), "lsf-resource-undeclared lsf-resource-undeclared");
    expect(machine, "", "lsf-resource-undeclared", "advice: the Resource section lacks gres_gpu");
}

fn volclava_is_repartitioned_as_the_manual_says(site: &Site) {
    let lsf = Lsf::start(site.machine(&nodes::partitioned()));
    assert_eq!(ids(&lsf, "lsf"), "lsf-queue-lines lsf-queue-lines");
    // As volclava ships it, the table has no RELEASE.
    lsf.ok(r"sed -i -E 's/ RELEASE / /; s/ N +\(/ (/' $LSF_ENVDIR/lsf.shared; rm $LSF_SERVERDIR/elim");
    expect(&lsf, "lsf", "lsf-resource-misdeclared", "no column RELEASE");
    lsf.ok("badmin hclose n1");
    lsf.plug(&nodes::mi355x("CPX", "NPS1", 8));
    fix_all(&lsf, "lsf");
    lsf.ok("lsadmin limrestart -f all");
    lsf.wait_for_index("gres_mi355x_cpx", "64.0");
    lsf.wait_for_index("gres_mi355x_qpx", "0.0");
    lsf.ok("echo y | badmin mbdrestart");
    lsf.wait_until("badmin hopen n1");
    Probe::one(&lsf.run_job("-R 'rusage[gres_mi355x_cpx=1]'", "open-probe")).assert("renderD128", "ROCR=0");
}
