//! `gpufence lsf test` on a real volclava: it passes on a sound cluster, and names what has been broken.

use testbed::lsf::{Lsf, Options};
use testbed::machine::{Output, as_user};
use testbed::nodes;

use crate::suite::{Named, Site, assert_contains, named};

pub const TESTS: &[Named<fn(&Site)>] = named![
    all_claims_hold_on_two_hosts,
    each_fault_is_named_and_no_job_is_left,
    a_stopped_service_is_told_from_a_running_one,
];

/// volclava has no GPU support of its own, so a static resource stands for LSF's count of GPUs.
const NATIVE_RESOURCE: &str = "sed -i '/^End Resource/i ngpus_physical Numeric () N N (GPUs)' lsf.shared
    sed -i '/^End ResourceMap/i ngpus_physical (8@[default])' lsf.cluster.test";

/// Runs the test as an ordinary user, and checks that it has left no job behind.
fn test(lsf: &Lsf, options: &str) -> Output {
    let output =
        lsf.run(&as_user(&format!("cd /tmp/home; HOME=$PWD timeout 200 gpufence lsf test {options}")));
    let left = lsf.run("bjobs -u all").stdout;
    assert_eq!(left.lines().skip(1).count(), 0, "{left}{output:?}");
    output
}

/// Checks the exit status, and the verdict of each claim: `+` for held, `!` for failed and `-` for not tried.
#[track_caller]
fn assert_verdicts(output: &Output, status: i32, expected: &str) {
    let sign = |line: &str| {
        let signs = [("held ", '+'), ("failed ", '!'), ("not tried ", '-')];
        signs.into_iter().find(|(word, _)| line.starts_with(word)).map(|(_, sign)| sign)
    };
    let verdicts: String = output.stdout.lines().filter_map(sign).collect();
    assert_eq!((output.status, verdicts.as_str()), (status, expected), "{}{}", output.stdout, output.stderr);
}

fn all_claims_hold_on_two_hosts(site: &Site) {
    let hardware = nodes::partitioned();
    let options =
        Options { second_host: Some(&hardware), before_start: NATIVE_RESOURCE, ..Options::default() };
    let lsf = Lsf::start_with(site.machine(&hardware), &options);
    lsf.configure_gpufence("[lsf]\ngpu_types = [\"mi355x_qpx\"]");
    lsf.wait_until("(($(lsload -I gres_mi355x_qpx | grep -c ' 32.0$') == 2))");
    let output = test(&lsf, "--queue normal");
    assert_verdicts(&output, 0, "+++++++++-");
    assert_contains(&output.stdout, "gpu0p0 on n2");
    lsf.ok("! ls -d /tmp/home/gpufence-test-*");

    // A launcher with IBM's options, which hands the arguments to a shell. The site gives -gpu jobs no partitions.
    lsf.configure_gpufence("");
    lsf.write("/tmp/bin/blaunch", "#!/bin/sh\nhost=$2; shift 3; exec lsrun -m $host -- sh -c \"$*\"\n");
    lsf.ok("chmod +x /tmp/bin/blaunch; echo 'PATH=/tmp/bin:$PATH' >>/etc/sandbox-environment");
    let output = test(&lsf, "--host n1 --host n2");
    assert_verdicts(&output, 1, "++++++-!+-");
    assert_contains(&output.stdout, r#"got ["two", "words", "first"] in place of"#);
    assert_contains(&output.stdout, "lsf.gpu_types");
}

fn each_fault_is_named_and_no_job_is_left(site: &Site) {
    let released = r"sed -i -E '/^gres_/s/N +\(/Y (/' lsf.shared";
    let lsf = Lsf::start_with(
        site.machine(&nodes::partitioned()),
        &Options { before_start: released, ..Options::default() },
    );
    lsf.wait_for_index("gres_mi355x_qpx", "32.0");
    assert_contains(&lsf.run("gpufence lsf test").stderr, "as an ordinary user");
    assert_contains(&test(&lsf, "--host 'n9; true'").stderr, "does not list the host n9; true");
    assert_contains(&test(&lsf, "--resource gres_t4").stderr, "none of the hosts reports a unit of gres_t4");

    let output = test(&lsf, "");
    assert_verdicts(&output, 1, "+++++!----");
    assert_contains(&output.stdout, "fell from 1 to 0");
    lsf.ok("ls /tmp/home/gpufence-test-*/one-unit.out; rm -r /tmp/home/gpufence-test-*");
    let output = test(&lsf, "--queue bare");
    assert_verdicts(&output, 1, "+++!------");
    assert_contains(&output.stdout, "GPUFENCE_UNITS is not set");
    assert_contains(&test(&lsf, "--queue 'no; such'").stdout, "No such queue");

    lsf.ok("badmin hclose n1; rm -r /tmp/home/gpufence-test-*");
    let output = test(&lsf, "--timeout 2");
    assert_verdicts(&output, 1, "++-!------");
    assert_contains(&output.stdout, "still pending after 2 s");
    lsf.ok("rm -r /tmp/home/gpufence-test-*");
    let interrupted = test(&lsf, "& until bjobs | grep -q PEND; do sleep 0.1; done; kill $!; wait $!");
    assert_contains(&interrupted.stderr, "interrupted");
    lsf.ok("! ls -d /tmp/home/gpufence-test-*");
}

fn a_stopped_service_is_told_from_a_running_one(site: &Site) {
    let lsf = Lsf::start(site.machine(&nodes::partitioned()));
    lsf.wait_for_index("gres_mi355x_qpx", "32.0");
    let stopped = "--service-stopped --host n1";
    assert_verdicts(&test(&lsf, stopped), 1, "+!!!");
    lsf.ok("daemon.sh stop gpufence");
    assert_verdicts(&test(&lsf, stopped), 0, "++++");
    let output = test(&lsf, "--timeout 8");
    assert_verdicts(&output, 1, "+++!------");
    assert_contains(&output.stdout, "has not got its units within 8 s");

    lsf.ok("gpufence lsf allow");
    let output = test(&lsf, &format!("{stopped} --queue bare"));
    assert!(
        output.status == 1 && output.stdout.matches("on n1 the probe opens /dev/").count() == 2,
        "{output:?}"
    );
}
