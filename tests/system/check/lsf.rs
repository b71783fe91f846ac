//! Mistakes in LSF's files and on its host.

use testbed::lsf::{Lsf, START_SERVICE};
use testbed::nodes;
use testbed::probe::Probe;

use super::{apply, cure_all, cure_each, expect, ids};
use crate::lsf::stand_in::STAND_IN;
use crate::suite::{Named, Site, named};

pub const ON_THE_STAND_IN: &[Named<fn(&Site)>] = named![lsfs_mistakes_are_named_and_cured];
pub const ON_VOLCLAVA: &[Named<fn(&Site)>] = named![volclava_is_repartitioned_as_the_manual_says];

/// Laid out as IBM documents it. A script stands for systemd.
const SITE: &str = r#"
    cd /run/lsf/etc; mkdir -p ../lsbatch/test/configdir
    printf '%s\n' LSF_CONFDIR=$PWD "LSF_SERVERDIR=\"$PWD\"" LSB_CONFDIR=/run/lsf/lsbatch >lsf.conf
    printf '%s\n' 'Begin Cluster' ClusterName test 'End Cluster' 'Begin Resource' \
        'RESOURCENAME TYPE INTERVAL INCREASING CONSUMABLE RELEASE DESCRIPTION # Keywords' 'big Boolean () () () () (Much memory)' 'End Resource' >lsf.shared
    touch lsf.cluster.test melim; echo site >eexec
    printf '%s\n' 'Begin Queue' 'QUEUE_NAME = normal' 'PRE_EXEC = /site/pre' 'End Queue' >../lsbatch/test/configdir/lsb.queues
    echo 'cd /run/lsf/etc; systemctl() { . /run/start-service; }' >/etc/sandbox-environment
"#;

fn lsfs_mistakes_are_named_and_cured(site: &Site) {
    let machine = site.machine(&nodes::partitioned());
    assert_eq!(ids(&machine, "lsf"), "lsf-unreadable");
    machine.ok(STAND_IN);
    machine.ok(SITE);
    machine.write("/run/start-service", START_SERVICE);
    apply(&machine, &expect(&machine, "", "lsf-daemon-open", "sbatchd"));
    expect(&machine, "", "lsf-link-missing", "our elim");
    expect(&machine, "", "lsf-queue-lines", "lsb.queues:3: advice: normal lacks our PRE_EXEC");
    cure_all(&machine, "");
    machine.ok("grep -q site eexec.site; grep -q 'pre-exec && /site/pre' ../lsbatch/*/*/lsb.queues");

    cure_each(
        &machine,
        "",
        &[
            (
                "sed -i /^gres_/d lsf.shared",
                "lsf-resource-undeclared",
                "the Resource section lacks gres_mi355x_qpx",
                "",
            ),
            (
                "sed -i /^gres_/d lsf.cluster.test",
                "lsf-resource-undeclared",
                "the ResourceMap section lacks",
                "",
            ),
            ("sed -i '/^gres_/s/30/()/' lsf.shared", "lsf-resource-misdeclared", "has INTERVAL ()", ""),
            (
                "sed -i '/^gres_/s/30  N  Y/15 Y N/' lsf.shared",
                "lsf-resource-misdeclared",
                "has INCREASING Y",
                "grep -q '15  N  Y' lsf.shared",
            ),
            (
                r"sed -i 's/\[default\]/([n1 n2])/' lsf.cluster.test",
                "lsf-resource-misdeclared",
                "has LOCATION ([n1 n2])",
                "",
            ),
            (
                "echo 'LSB_RESOURCE_ENFORCE=\"cpu gpu\"' >>lsf.conf",
                "lsf-native-gpu",
                "lsf.conf:4",
                "grep -q '=\"cpu\"' lsf.conf",
            ),
            ("echo LSF_GPU_AUTOCONFIG=y >>lsf.conf", "lsf-native-pool", "advice", ""),
            (
                "mkdir -p /tmp/lib/gpufence/lsf; touch /tmp/lib/gpufence/lsf/eexec; ln -sf /tmp/lib/gpufence/lsf/eexec .",
                "lsf-link-missing",
                "eexec",
                "grep -q site eexec.site",
            ),
            ("daemon.sh stop gpufence", "lsf-service-down", "Connection refused", ""),
        ],
    );
}

fn volclava_is_repartitioned_as_the_manual_says(site: &Site) {
    let lsf = Lsf::start(site.machine(&nodes::partitioned()));
    assert_eq!(ids(&lsf, "lsf"), "lsf-queue-lines lsf-queue-lines");
    // As volclava ships it, the table has no RELEASE.
    lsf.ok(r"sed -i -E 's/ RELEASE / /; s/ N +\(/ (/' $LSF_ENVDIR/lsf.shared; rm $LSF_SERVERDIR/elim");
    expect(&lsf, "lsf", "lsf-resource-misdeclared", "no column RELEASE");
    lsf.ok("badmin hclose n1");
    lsf.plug(&nodes::mi355x("CPX", "NPS1", 8));
    cure_all(&lsf, "lsf");
    lsf.ok("echo y | lsadmin reconfig");
    lsf.wait_for_index("gres_mi355x_cpx", "64.0");
    lsf.wait_for_index("gres_mi355x_qpx", "0.0");
    lsf.ok("echo y | badmin mbdrestart");
    lsf.wait_until("badmin hopen n1");
    Probe::one(&lsf.run_job("-R 'rusage[gres_mi355x_cpx=1]'", "open-probe")).assert("renderD128", "ROCR=0");
}
