//! Runs the commands of docs/lsf.md for the set-up, a first job and the removal, as that page has them.

use testbed::lsf::{Lsf, START_SERVICE};
use testbed::machine::as_user;
use testbed::nodes;
use testbed::probe::Probe;

use crate::manual::blocks;
use crate::suite::{Named, Site, assert_contains, named};

pub const TESTS: &[Named<fn(&Site)>] = named![the_lsf_page_sets_up_runs_a_job_and_removes];

/// Stands for the administrator's editor: it merges the stanzas in `/tmp/stanzas` into LSF's files. volclava
/// has neither lsb.resources nor lsb.applications.
const ADD_STANZAS: &str = r#"cd "$LSF_ENVDIR"
    stanza() { sed -n "/^### $1\$/,/^\$/p" /tmp/stanzas | grep -v '^#'; }
    stanza lsf.shared | grep '^g' >/tmp/rows; sed -i '/^RESOURCENAME/r /tmp/rows' lsf.shared
    stanza lsf.cluster >>lsf.cluster.test; stanza lsf.conf >>lsf.conf
    stanza lsb.queues >/tmp/queue-lines; sed -i '/^QUEUE_NAME/r /tmp/queue-lines' lsb.queues"#;
/// Stands for the editor in the removal, and takes our lines out again.
const REMOVE_STANZAS: &str =
    "cd $LSF_ENVDIR; sed -i '/gpufence/d; /^gres_/d' lsb.queues lsf.{conf,shared,cluster.test}";

/// Returns the `N` blocks of commands under a heading of the page.
fn commands<const N: usize>(heading: &str) -> [String; N] {
    blocks("lsf.md", heading, "sh").try_into().unwrap()
}

/// The sandbox has no systemd, so this installs a `systemctl` that only starts and stops our service.
fn stand_in_for_systemd(lsf: &Lsf) {
    let script = format!(
        r#"#!/bin/bash
        set -e
        case $* in
        "enable --now gpufence-lsf") {START_SERVICE} ;;
        "disable --now gpufence-lsf") daemon.sh stop gpufence ;;
        *) [[ $* == daemon-reload ]] ;;
        esac"#
    );
    lsf.write("/tmp/bin/systemctl", script);
    lsf.ok("chmod +x /tmp/bin/systemctl; echo 'PATH=/tmp/bin:$PATH' >>/etc/sandbox-environment");
}

/// Runs LSF's `commands`, and answers their questions with `y`.
fn confirm(lsf: &Lsf, commands: &str) {
    lsf.ok(&format!("{{\n{commands}\n}} <<<$'y\\ny'"));
}

/// Returns how many GPU files a job that reserves nothing can open.
fn files_open_to_any_job(lsf: &Lsf) -> usize {
    Probe::one(&lsf.run_job("", "open-probe")).open.len()
}

fn the_lsf_page_sets_up_runs_a_job_and_removes(site: &Site) {
    let lsf = Lsf::stock(site.machine(&nodes::partitioned()));
    stand_in_for_systemd(&lsf);
    let [print_stanzas, once, on_each_host, restart_lim, show_counts, restart_mbatchd, check] =
        commands("Set-up");
    lsf.write("/tmp/stanzas", lsf.ok(&print_stanzas));
    lsf.ok(ADD_STANZAS);
    assert_eq!(lsf.ok(&format!("exec 2>&1\n{once}")), "");
    lsf.ok(&on_each_host);
    confirm(&lsf, &restart_lim);
    lsf.wait_until(&format!("({show_counts}) | grep -E '^n1 +ok +32.0$'"));
    confirm(&lsf, &restart_mbatchd);
    lsf.wait_until_open("n1");
    let findings = lsf.ok(&check);
    assert!(findings.starts_with("Checked ") && findings.ends_with(": no findings.\n"), "{findings}");

    let as_submitter =
        |commands: &str| lsf.ok(&as_user(&format!("cd /tmp/home; export HOME=$PWD\n{commands}")));
    for heading in ["Run a first job", "First checks"] {
        let printed = as_submitter(&blocks("lsf.md", heading, "sh")[0]);
        let shown = &blocks("lsf.md", heading, "text")[0];
        shown.lines().filter(|line| *line != "...").for_each(|line| assert_contains(&printed, line));
    }
    assert_eq!(files_open_to_any_job(&lsf), 0);

    let [close, print_stanzas, once, on_each_host, restart_lim, reopen] = commands("Removal");
    lsf.ok(&close);
    assert_contains(&lsf.ok(&print_stanzas), "### lsb.queues");
    lsf.ok(REMOVE_STANZAS);
    assert_eq!(lsf.ok(&format!("exec 2>&1\n{once}")), "");
    lsf.ok(&on_each_host);
    confirm(&lsf, &restart_lim);
    lsf.wait_until(
        "timeout 5 lsload -l >/tmp/loads && grep -q ' ok ' /tmp/loads && ! grep -q gres_ /tmp/loads",
    );
    confirm(&lsf, &reopen);
    assert_eq!(files_open_to_any_job(&lsf), 128);
    assert_eq!(
        lsf.run("grep -rsI gpufence $LSF_SERVERDIR /etc/pam.d /etc/profile.d /etc/bash.bashrc").stdout,
        ""
    );
}
