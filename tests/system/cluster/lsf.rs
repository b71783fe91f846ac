//! On a real volclava whose one host runs gpufence's elim and service.

use testbed::lsf::Lsf;
use testbed::machine::as_user;
use testbed::nodes;

use super::{counts, last_fix, why};
use crate::suite::{Named, Site, assert_contains, named};

pub const TESTS: &[Named<fn(&Site)>] =
    named![a_user_is_told_what_is_free_and_the_printed_commands_start_the_job];

/// Returns the option that reserves this many of the host's 32 units, as the esub would leave it.
fn reserving(count: u32) -> String {
    format!("-R 'rusage[gres_mi355x_qpx={count}:gres_gpu={count}]'")
}

fn a_user_is_told_what_is_free_and_the_printed_commands_start_the_job(site: &Site) {
    let lsf = Lsf::start(site.machine(&nodes::partitioned()));
    lsf.wait_for_index("gres_mi355x_qpx", "32.0");
    let holder = lsf.hold(&reserving(30));
    assert_eq!(counts(&lsf.ok(&as_user("gpufence avail")), "mi355x_qpx"), "32 2 2 30 0 0");
    assert_eq!(why(&lsf, &holder), format!("Job {holder} does not wait: it is running.\n"));
    assert_contains(&why(&lsf, &format!("-n 4 {}", reserving(2))), " fits now, on n1.\n");
    assert_contains(
        &why(&lsf, &reserving(33)),
        "can never run as asked: it asks for 33 mi355x_qpx GPUs on one node",
    );

    assert_eq!(last_fix(&why(&lsf, "-n 3 -R 'rusage[gres_gpu=4]'")), "-n 3 -R 'rusage[gres_gpu=2]'");

    let large = lsf.submit(&reserving(4), "true");
    lsf.wait_for(&large, "reserving resource");
    let explanation = why(&lsf, &large);
    assert_contains(&explanation, "must wait: no node has room; the nearest, n1, lacks 2 mi355x_qpx GPUs.\n");
    assert_contains(&explanation, &format!("held by job {holder} (30 mi355x_qpx GPUs)"));
    lsf.ok(&as_user(
        "cd /tmp/home; (lsid; bhosts -l; bqueues -l; lshosts -w; bparams -l; bjobs -UF -u all) >saved",
    ));
    assert_eq!(why(&lsf, &format!("{large} --from /tmp/home/saved")), explanation);
    lsf.ok(&as_user(last_fix(&explanation)));
    lsf.wait_for(&large, "Status <DONE>");

    // volclava shows an ended job's reservation for up to 15 seconds.
    lsf.wait_until("gpufence avail | grep -q '32  *2  *2  *30 '");
    lsf.ok("badmin hclose -C 'bad fan' n1");
    assert_contains(&lsf.ok(&as_user("gpufence avail")), "2 GPUs barred on n1: closed (bad fan)");
    let barred = lsf.submit(&reserving(1), "true");
    let explanation = why(&lsf, &barred);
    assert_contains(&explanation, "must wait: n1 is closed (bad fan).\n");
    lsf.ok(last_fix(&explanation));
    lsf.wait_for(&barred, "Status <DONE>");

    let dependent = lsf.submit(&format!("-w 'done({holder})' -J 'a[1-2]' {}", reserving(1)), "true");
    lsf.wait_for(&dependent, "dependency condition not satisfied");
    for id in [dependent.clone(), format!("'{dependent}[2]'")] {
        assert_contains(
            &why(&lsf, &id),
            "there is room on n1. LSF says: Job dependency condition not satisfied",
        );
    }
    let hot = lsf.submit("-R 'select[gpufence_temp<10]'", "true");
    lsf.wait_for(&hot, "resource requirements not satisfied");
    let explanation = why(&lsf, &hot);
    assert_contains(
        &explanation,
        "may or may not fit: there is room on n1, but it depends on `gpufence_temp",
    );
    assert_contains(&explanation, "LSF says: Job's resource requirements not satisfied");
}
