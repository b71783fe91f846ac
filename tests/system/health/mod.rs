//! What takes a GPU out of service, and what does not.

mod amd;
mod events;
pub mod nvidia;

use serde_json::Value;
use testbed::hardware::{Hardware, pci_folder};
use testbed::machine::{Cgroups, Output, Platform, as_user};
use testbed::nodes;
use testbed::supplies::Root;

use crate::suite::{Folder, Site, Suite, assert_contains, named, units};

pub fn register(suite: &mut Suite) {
    suite.plain("health", &[amd::TESTS, nvidia::TESTS].concat());
    let platform = Platform::for_slurm(Root::Debian13, Cgroups::for_slurm_here());
    suite.in_sandbox(
        "health",
        &platform,
        &[amd::IN_A_SANDBOX, nvidia::IN_A_SANDBOX, events::IN_A_SANDBOX].concat(),
    );
    suite.in_sandbox(
        "health",
        &platform,
        named![
            a_gpu_that_leaves_the_bus_renames_no_other,
            checks_during_a_repartition_take_no_gpu_for_damaged,
            a_sleeping_gpu_is_healthy_and_is_not_asked,
            queries_do_not_pile_up_in_a_stuck_driver,
            a_job_sees_its_own_units_and_spoils_no_snapshot,
            reads_do_not_pile_up_behind_one_that_nothing_can_end,
            root_loads_no_nvml_library_that_a_user_can_change,
        ],
    );
}

/// What a GPU is expected to be listed as, with a part of the text.
#[derive(Clone, Copy, PartialEq)]
pub enum Verdict {
    Fine,
    Warning(&'static str),
    Fault(&'static str),
}

/// Returns `fine`, `warning: TEXT` or `fault: TEXT` for each GPU in what `gpufence list --json` has printed.
pub fn verdicts(json: &str) -> Vec<String> {
    let report: Value = serde_json::from_str(json).unwrap();
    let verdict = |gpu: &Value| {
        let start = format!("{}: ", gpu["name"].as_str().unwrap());
        let mut warnings = report["warnings"].as_array().unwrap().iter();
        match (gpu["health"].as_str().unwrap(), warnings.find_map(|text| text.as_str()?.strip_prefix(&start)))
        {
            ("unhealthy" | "unusable", _) if gpu["offered"] == false => {
                format!("fault: {}", gpu["reason"].as_str().unwrap())
            }
            (_, Some(warning)) if gpu["offered"] == true => format!("warning: {warning}"),
            ("ok" | "unknown", None) => "fine".to_owned(),
            _ => panic!("{gpu}"),
        }
    };
    report["gpus"].as_array().unwrap().iter().map(verdict).collect()
}

/// Lists `node`, holds each GPU against what is `expected` of it, and returns the report.
#[track_caller]
pub fn assert_verdicts(node: &Hardware, expected: &[Verdict]) -> Value {
    let report =
        Folder::of(node).list(expected.iter().any(|verdict| matches!(verdict, Verdict::Fault(_))).into());
    let found = verdicts(&report.to_string());
    assert_eq!(found.len(), expected.len());
    for (gpu, (found, expected)) in found.iter().zip(expected).enumerate() {
        let (kind, text) = match *expected {
            Verdict::Fine => ("fine", ""),
            Verdict::Warning(text) => ("warning", text),
            Verdict::Fault(text) => ("fault", text),
        };
        assert!(
            found.starts_with(kind) && found.contains(text),
            "gpu{gpu} is not {kind} {text:?}, but {found}"
        );
    }
    report
}

/// Runs `gpufence list --json` on `folder` with these settings.
fn list_with(folder: &Folder, settings: &str) -> Output {
    let path = folder.join("config.toml");
    std::fs::write(&path, settings).unwrap();
    folder.run(&["list", "--json", "--config", path.to_str().unwrap()])
}

fn unit_names(json: &str) -> String {
    let report: Value = serde_json::from_str(json).unwrap();
    let offered = units(&report).into_iter().filter(|(gpu, _)| gpu["offered"] == true);
    offered.map(|(_, unit)| format!("{}={} ", unit["name"].as_str().unwrap(), unit["minor"])).collect()
}

fn a_gpu_that_leaves_the_bus_renames_no_other(site: &Site) {
    let mut node = nodes::eight_h100();
    let machine = site.machine(&node);
    machine.ok("gpufence run true");
    node.remove("0000:12:00.0");
    machine.plug(&node);
    machine.ok("sed -i /GPU-at-12/d /run/nvml/answers; gpufence run true; gpufence capture /tmp/capture");
    for command in ["gpufence list --json", "gpufence list --json --root /tmp/capture"] {
        let output = machine.run(command);
        assert_eq!(unit_names(&output.stdout), "gpu0=0 gpu1=1 gpu3=3 gpu4=4 gpu5=5 gpu6=6 gpu7=7 ");
        assert_contains(&output.stdout, "gpu2: it has fallen off the bus");
    }
}

fn checks_during_a_repartition_take_no_gpu_for_damaged(site: &Site) {
    let machine = site.machine(&nodes::partitioned());
    machine.ok("(until [[ -e /tmp/enough ]]; do gpufence check --health || true; done; touch /tmp/ended) &>/dev/null &");
    machine.wait_until("[[ -e /run/gpufence/health-check.json ]]");
    for _ in 0..5 {
        machine.plug(&nodes::mi355x("SPX", "NPS1", 1));
        machine.plug(&nodes::partitioned());
    }
    machine.ok("touch /tmp/enough");
    machine.wait_until("[[ -e /tmp/ended ]]");
    assert_eq!(verdicts(&machine.run("gpufence list --json").stdout), ["fine"; 8]);
}

fn a_sleeping_gpu_is_healthy_and_is_not_asked(site: &Site) {
    let mut node = nodes::four_k80();
    node.file(format!("{}/power/runtime_status", pci_folder("0000:13:00.0")), "suspended");
    node.nvml_answer("blocks");
    assert_eq!(unit_names(&site.machine(&node).ok("gpufence list --json")), "gpu0=0 gpu1=1 gpu2=2 gpu3=3 ");
}

fn queries_do_not_pile_up_in_a_stuck_driver(site: &Site) {
    let machine = site.machine(&nodes::both_vendors());
    machine.write("/etc/gpufence/config.toml", "[nvidia]\ntimeout_seconds = 2");
    machine.ok("cp /run/nvml/answers /run/healthy; echo stuck >/run/nvml/answers");
    assert_contains(&machine.run("gpufence list").stderr, "NVML did not answer within 2 s");
    for _ in 0..3 {
        let output = machine.run("gpufence list");
        assert_contains(&output.stderr, "an earlier query is still stuck");
        assert_contains(&output.stdout, "Offered: 2 x mi210\n");
    }
    let helpers = "$(grep -lsa 'nvml-repor[t]' /proc/[0-9]*/cmdline | cut -d/ -f3)";
    machine.wait_until(&format!("(($(echo {helpers} | wc -w) == 1))"));
    machine.ok(&format!("cp /run/healthy /run/nvml/answers; kill -9 {helpers}; gpufence list"));
}

fn reads_do_not_pile_up_behind_one_that_nothing_can_end(site: &Site) {
    let machine = site.machine(&nodes::partitioned());
    machine.ok("gpufence run true");
    machine.hang_reads(&format!("/{}/hwmon/hwmon0/temp2_input", pci_folder("0000:15:00.0")));
    // As in a driver, not even SIGKILL ends a process that cgroup v1 has frozen.
    let freeze = "top=/sys/fs/cgroup/freezer; [[ -d $top ]] || exit 0
        until reader=$(grep -ls fanotify /proc/[0-9]*/wchan); do sleep 0.02; done
        mkdir $top/stuck; echo $reader | cut -d/ -f3 >$top/stuck/cgroup.procs; echo FROZEN >$top/stuck/freezer.state";
    let first = machine.run(&format!("({freeze}) & gpufence list 2>&1 | cat; wait"));
    assert_contains(
        &first.stdout,
        "gpu1: its driver does not answer: a read of /sys/bus/pci/devices/0000:15:00.0/hwmon",
    );
    assert_contains(&first.stdout, "Offered: 28 x mi355x_qpx");
    if site.platform.cgroups == Cgroups::V1 {
        assert_contains(&machine.run("gpufence list").stdout, "Offered: 28 x mi355x_qpx");
        assert_eq!(machine.ok("grep -c opened /var/log/hang-reads.out"), "1\n");
        machine.ok("echo THAWED >/sys/fs/cgroup/freezer/stuck/freezer.state");
        machine.end_hangs();
        machine.wait_until("gpufence list");
    }
}

fn a_job_sees_its_own_units_and_spoils_no_snapshot(site: &Site) {
    let machine = site.machine(&nodes::partitioned());
    // KFD answers EPERM for a denied node's files. A link to its render node does the same here.
    let deny_kfd = "for node in /sys/class/kfd/kfd/topology/nodes/*; do
            minor=$(sed -n 's/drm_render_minor //p' $node/properties)
            [[ -z $minor || $minor == 137 ]] || ln -sf /dev/dri/renderD$minor $node/properties
        done";
    machine.write("/run/deny-kfd", deny_kfd);
    let output = machine.ok(&format!(
        "gpufence run --units gpu1p1 bash -ec '. /run/deny-kfd; cp /run/gpufence/inventory.json /run/before
            gpufence list --json >/run/with; gpufence run --units gpu1p1 true; cmp /run/before /run/gpufence/inventory.json
            rm /run/gpufence/inventory.json; gpufence run true || true; [[ ! -e /run/gpufence/inventory.json ]]
            exec \"$@\"' - {}",
        as_user("gpufence list --json")
    ));
    for json in [output, machine.ok("cat /run/with")] {
        assert_eq!(unit_names(&json), "gpu1p1=137 ");
        assert_contains(&json, "\"warnings\": []");
    }
}

fn root_loads_no_nvml_library_that_a_user_can_change(site: &Site) {
    let machine = site.machine(&nodes::four_k80());
    machine.configure_gpufence("nvidia.library = '/run/nvml/libnvidia-ml.so'");
    for (weaken, repair, cause) in [
        ("chown nobody libnvidia-ml.so.1", "chown root libnvidia-ml.so.1", ".so.1 belongs to user 65534"),
        ("chmod o+w libnvidia-ml.so.1", "chmod o-w libnvidia-ml.so.1", ".so.1 can be written by all users"),
        ("chown nobody .", "chown root .", "because /run/nvml belongs to user 65534"),
        ("chgrp 50 .; chmod g+w .", "chmod g-w .", "because /run/nvml can be written by group 50"),
        (
            "install -d -o nobody ../links; ln -s ../nvml/libnvidia-ml.so.1 ../links/it; ln -sf ../links/it libnvidia-ml.so",
            "chown root ../links",
            "links belongs to user 65534",
        ),
    ] {
        let refused = machine.run(&format!("cd /run/nvml; {weaken}; gpufence list"));
        assert_eq!(refused.status, 1, "{refused:?}");
        assert_contains(&refused.stderr, cause);
        // A user risks only their own rights.
        assert_contains(&machine.ok(&as_user("gpufence list")), "4 x k80");
        assert_contains(&machine.ok(&format!("cd /run/nvml; {repair}; gpufence list")), "4 x k80");
    }
}
