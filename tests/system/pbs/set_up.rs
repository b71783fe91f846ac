//! Runs the commands of docs/pbs.md for the set-up, a first job and the removal, as that page has them.

use testbed::machine::as_user;
use testbed::nodes;
use testbed::pbs::Complex;
use testbed::probe::Probe;

use crate::manual::blocks;
use crate::suite::{Named, Site, assert_contains, named};

pub const TESTS: &[Named<fn(&Site)>] = named![the_pbs_page_sets_up_runs_a_job_and_removes];

/// The sandbox has no systemd, so this function does for MoM what `systemctl restart pbs` does.
const SYSTEMCTL: &str =
    r#"systemctl() { [[ $* == "restart pbs" ]]; pbs.sh stop-mom TERM; pbs.sh start-mom; }"#;

/// Returns the `N` blocks of commands under a heading of the page.
fn commands<const N: usize>(heading: &str) -> [String; N] {
    blocks("pbs.md", heading, "sh").try_into().unwrap()
}

/// Returns the lines that the page shows as output under a heading, with single spaces and without `...`.
fn shown_output(heading: &str) -> Vec<String> {
    let text = blocks("pbs.md", heading, "text").concat();
    text.lines().map(single_spaced).filter(|line| !["", "..."].contains(&line.as_str())).collect()
}

fn single_spaced(text: &str) -> String {
    Vec::from_iter(text.split_whitespace()).join(" ")
}

fn the_pbs_page_sets_up_runs_a_job_and_removes(site: &Site) {
    let pbs = Complex::stock(site.machine(&nodes::partitioned()));
    let [set_up, close_logins, list_vnodes, check] = commands("Set-up");
    assert_eq!(pbs.ok(&format!("exec 2>&1\n{set_up}")), "");
    // Without systemd this changes the files, and starts no service.
    pbs.ok(&close_logins);
    pbs.wait_until(&format!("({list_vnodes}) | grep -F 'n1[gpu7p3]'"));
    pbs.wait_until(&format!("({check})"));
    let printed = single_spaced(&(pbs.ok(&list_vnodes) + &pbs.ok(&check)));
    shown_output("Set-up").iter().for_each(|line| assert_contains(&printed, line));

    let [submit, read_output] = commands("Run a first job");
    let as_submitter = |commands: &str| pbs.ok(&as_user(&format!("cd /tmp/home\n{commands}")));
    pbs.wait_for_job(as_submitter(&submit).trim(), "job_state = F");
    let printed = single_spaced(&as_submitter(&read_output));
    shown_output("Run a first job").iter().for_each(|line| assert_contains(&printed, line));
    assert_eq!(Probe::one(&pbs.run_job("", "open-probe")).open.len(), 0);

    let [remove, on_each_host, list_vnodes] = commands("Removal");
    assert_eq!(pbs.ok(&format!("exec 2>&1\n{remove}")), "");
    pbs.ok(&format!("{SYSTEMCTL}\n{on_each_host}"));
    pbs.wait_until_free("n1");
    let vnodes = pbs.ok(&list_vnodes);
    assert!(vnodes.contains("n1") && !vnodes.contains("[gpu"), "{vnodes}");
    assert_eq!(Probe::one(&pbs.run_job("", "open-probe")).open.len(), 128);
    assert_eq!(pbs.run("grep -rs gpufence /etc/pam.d /etc/profile.d /etc/bash.bashrc").stdout, "");
}
