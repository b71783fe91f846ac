//! Jobs of an ordinary user on a real volclava.

use std::collections::BTreeSet;

use testbed::lsf::{Lsf, START_SERVICE};
use testbed::machine::as_user;
use testbed::nodes;
use testbed::probe::Probe;

use crate::suite::{Named, Site, assert_contains, named};

pub const TESTS: &[Named<fn(&Site)>] = named![
    jobs_share_32_units_and_one_more_waits,
    nothing_else_opens_a_gpu_even_with_the_service_stopped,
    a_submitter_gains_no_device_by_forgery,
    bmod_gains_no_device_and_gives_none_away,
];

fn reserving(count: &str) -> String {
    format!("-R 'rusage[gres_mi355x_qpx={count}]'")
}

fn cluster(site: &Site) -> Lsf {
    let lsf = Lsf::start(site.machine(&nodes::partitioned()));
    lsf.wait_for_index("gres_mi355x_qpx", "32.0");
    lsf
}

fn jobs_share_32_units_and_one_more_waits(site: &Site) {
    let lsf = cluster(site);
    lsf.wait_for_index("gpufence_temp", "62.0");
    let pair =
        lsf.hold("-n 2 -R 'select[gpufence_temp<70 && gpufence_unhealthy==0] rusage[gres_mi355x_qpx=2]'");
    let probe = Probe::one(&lsf.output(&pair));
    probe.assert("renderD128 renderD129", "ROCR=0,1");
    assert_eq!((probe.uid, probe.denied.len()), (65534, 126));
    assert_contains(&lsf.ok("cat /tmp/home/site-eexec"), &format!("{pair} START"));

    // Each leaves a process behind, which must not keep the unit.
    let array =
        lsf.submit(&format!("-J 'a[1-30]' {}", reserving("1")), "setsid sleep 1000 & open-probe; sleep 1000");
    lsf.wait_until(&format!("(($(cat /tmp/home/{array}.[0-9]* | wc -l) == 30))"));
    let open: Vec<_> =
        Probe::all(&lsf.output(&array)).into_iter().chain([probe]).flat_map(|job| job.open).collect();
    assert_eq!((open.len(), BTreeSet::from_iter(&open).len()), (32, 32));

    let one_more = lsf.submit(&reserving("1"), "open-probe");
    lsf.wait_for(&one_more, "reserving resource (gres_mi355x_qpx)");
    lsf.ok(&format!("bkill '{array}[7]'"));
    let freed = Probe::one(&lsf.ok(&format!("cat /tmp/home/{array}.7"))).open;
    assert_eq!(Probe::one(&lsf.wait_for_output(&one_more)).open, freed);
}

fn nothing_else_opens_a_gpu_even_with_the_service_stopped(site: &Site) {
    let lsf = cluster(site);
    let interactive = lsf.ok(&as_user(&format!(
        "cd /tmp/home; HOME=$PWD bsub -I {} 'cd / && open-probe; gpufence verify'",
        reserving("1")
    )));
    Probe::one(&interactive).assert("renderD128", "ROCR=0");
    lsf.wait_for("1", "Status <DONE>");
    // A queue without our lines gets the fence all the same.
    Probe::one(&lsf.run_job(&format!("-q bare {}", reserving("1")), "open-probe")).assert("renderD128", "");

    let assert_closed = || {
        Probe::one(&lsf.run_job("", "open-probe")).assert("", "CUDA= ROCR=");
        assert_eq!(Probe::one(&lsf.run_job("-q bare", "open-probe")).denied.len(), 128);
        assert_eq!(Probe::one(&lsf.ok(&as_user("lsrun -m n1 open-probe"))).denied.len(), 128);
    };
    assert_closed();
    lsf.ok("daemon.sh stop gpufence");
    assert_closed();
    assert_eq!(
        Probe::one(&lsf.run_job(&format!("-q bare {}", reserving("1")), "open-probe")).denied.len(),
        128
    );
    let waiting = lsf.submit(&reserving("1"), "open-probe");
    lsf.wait_for(&waiting, "pre-exec command exited with non-zero status");
    assert_eq!(lsf.output(&waiting), "");
    lsf.ok(START_SERVICE);
    Probe::one(&lsf.wait_for_output(&waiting)).assert("renderD128", "ROCR=0");
}

fn a_submitter_gains_no_device_by_forgery(site: &Site) {
    let lsf = cluster(site);
    let holder = lsf.hold(&reserving("4"));
    let usage = "rusage[gres_mi355x_qpx=4]";
    let forged = format!(
        "export LSB_JOBID={holder} LSB_EFFECTIVE_RSRCREQ='{usage}' ROCR_VISIBLE_DEVICES=0,1 GPUFENCE_UNITS=gpu1p0"
    );
    let output = lsf.ok(&as_user(&format!("cd /tmp/home; {forged}; HOME=$PWD bsub -I open-probe")));
    Probe::one(&output).assert("", "CUDA= ROCR=");
    let imitation = format!("-J $'x>\\n Effective: rusage(gres_mi355x_qpx=4)' -Jd $'\\n Effective: {usage}'");
    Probe::one(&lsf.run_job(&imitation, &format!("open-probe # Effective: {usage}")))
        .assert("", "CUDA= ROCR=");

    let output = lsf.run_job("", &format!("LSB_JOBID={holder} gpufence lsf pre-exec; open-probe"));
    assert_eq!(Probe::one(&output).open.len(), 0);
    assert_contains(&output, "only a job that is about to start can be given units");

    for (amount, reason) in [("0.5", "is a fraction"), ("1:duration=1", "cannot have a duration")] {
        let job = lsf.submit(&reserving(amount), "open-probe");
        lsf.wait_for(&job, "Status <EXIT>");
        lsf.wait_until(&format!("grep -q 'gpufence: .*{reason}' /tmp/home/{job}.lsf"));
        assert_eq!(lsf.output(&job), "");
    }
}

fn bmod_gains_no_device_and_gives_none_away(site: &Site) {
    let lsf = cluster(site);
    let job = lsf.submit(&reserving("30"), "open-probe; until [[ -e /tmp/again ]]; do sleep 0.1; done; gpufence lsf pre-exec; open-probe; sleep 1000");
    let before = Probe::one(&lsf.wait_for_output(&job)).open;
    lsf.ok(&as_user(&format!("bmod {} {job}; touch /tmp/again", reserving("32"))));
    lsf.wait_until(&format!("(($(grep -c uid /tmp/home/{job}.0) == 2))"));
    assert_eq!(Probe::all(&lsf.output(&job))[1].open, before);

    lsf.ok(&as_user(&format!("bmod {} {job}", reserving("1"))));
    let next = lsf.submit(&reserving("4"), "open-probe");
    lsf.wait_for_index("gres_mi355x_qpx", "3.0");
    assert_eq!(lsf.output(&next), "");
    assert_contains(&lsf.service_log(), &format!("job {job} holds these units beyond its reservation"));
}
