//! Mistakes on a real PBS.

use testbed::machine::as_user;
use testbed::nodes;
use testbed::pbs::Complex;

use super::{apply, expect, fix_each, ids};
use crate::suite::{Named, Site, assert_contains, named};

pub const TESTS: &[Named<fn(&Site)>] =
    named![pbs_mistakes_are_named_and_fixed, the_fixes_alone_take_stock_pbs_to_fenced_jobs];

fn pbs_mistakes_are_named_and_fixed(site: &Site) {
    let pbs = Complex::start(site.machine(&nodes::four_k80()));
    let settle = "until gpufence check pbs; do ((SECONDS < 60)); sleep 0.5; done";
    let stock = "qmgr -c 'set hook pbs_cgroups enabled=true'";
    let set_label = "qmgr -c 'create resource qlist type=string_array, flag=h'; qmgr -c 'set node n1 resources_available.qlist=\"a,b\"'";
    let no_rounds = "qmgr -c 'set hook gpufence event -= exechost_periodic'; sleep 3";
    fix_each(
        &pbs,
        "pbs",
        &[
            (
                "kill -STOP $(</var/spool/pbs/mom_priv/mom.lock); qmgr -c 'delete node n1[gpu2]'",
                "pbs-vnode-outdated",
                "n1[gpu2]",
                &format!("kill -CONT $(</var/spool/pbs/mom_priv/mom.lock); {settle}"),
            ),
            ("qmgr -c 'set node n1 queue=workq'", "pbs-vnode-queue", "queue = workq", ""),
            (
                "sed -i '/^resources:/s/ngpus, //' /var/spool/pbs/sched_priv/sched_config",
                "pbs-sched-config",
                "`resources:` lacks ngpus",
                "",
            ),
            (
                "qmgr -c 'unset server restrict_res_to_release_on_suspend'",
                "pbs-suspension",
                "releases its ngpus",
                "",
            ),
            (
                "qmgr -c 'set server restrict_res_to_release_on_suspend += ngpus'",
                "pbs-suspension",
                "releases its ngpus",
                "",
            ),
            ("qmgr -c 'set hook gpufence enabled=false'", "pbs-hook-disabled", "it is disabled", ""),
            (
                "echo pass >/tmp/old.py; qmgr -c 'import hook gpufence application/x-python default /tmp/old.py'",
                "pbs-hook-outdated",
                "its script",
                "",
            ),
            (&format!("{no_rounds}; {set_label}"), "pbs-vnode-label", "n1[gpu2]", "gpufence config pbs | sh"),
            (no_rounds, "pbs-hook-outdated", "lacks the event exechost_periodic", ""),
            (
                "qmgr -c 'unset node @default resources_available.ngpus'; qmgr -c 'set resource ngpus flag=h'",
                "pbs-resource-misdefined",
                "ngpus is not consumable",
                &format!("pbs.sh stop-mom INT; pbs.sh start-mom; {settle}"),
            ),
        ],
    );

    // Taking the only entry off this list would make PBS release everything.
    pbs.ok("qmgr -c 'set server restrict_res_to_release_on_suspend = ngpus'; gpufence config pbs | sh");
    assert!(!ids(&pbs, "pbs").contains("pbs-suspension"));

    pbs.enable_stock_hook(&["devices"], false);
    apply(&pbs, &expect(&pbs, "pbs", "pbs-cgroups-devices", "devices section"));
    pbs.ok(settle);
    fix_each(
        &pbs,
        "pbs",
        &[(
            &format!("{stock}; qmgr -c 'set hook gpufence order=1'"),
            "pbs-cgroups-order",
            "does not run after",
            "",
        )],
    );

    assert_contains(&pbs.run(&as_user("gpufence check pbs")).stdout, "pbs-unreadable");
    // As on an execution host.
    pbs.wait_until("grep -q order=200 /var/spool/pbs/mom_priv/hooks/gpufence.HK");
    pbs.ok("sed -i -E '/START_(SERVER|SCHED)/s/=1/=0/' /etc/pbs.conf");
    assert_eq!(ids(&pbs, "pbs"), "pbs-sched-elsewhere");
}

fn the_fixes_alone_take_stock_pbs_to_fenced_jobs(site: &Site) {
    let pbs = Complex::stock(site.machine(&nodes::four_k80()));
    apply(&pbs, &expect(&pbs, "pbs", "pbs-resource-undefined", "ngpus is not defined"));
    expect(&pbs, "pbs", "pbs-resource-undefined", "gpu_model is not defined");
    apply(&pbs, &expect(&pbs, "pbs", "pbs-hook-disabled", "no such hook"));
    pbs.wait_until("gpufence check pbs");
    let output = pbs.run_job("-l select=1:ngpus=1:gpu_model=k80", "gpufence verify");
    assert_contains(&output, "The files and variables match the grant.");
}
