//! What takes a GPU out of service, and what does not.

use serde_json::{Value, json};
use testbed::hardware::{Hardware, pci_folder};
use testbed::machine::{Cgroups, Platform, as_user};
use testbed::nodes;
use testbed::supplies::Root;

use crate::suite::{Folder, Site, Suite, assert_contains, named, units};

pub fn register(suite: &mut Suite) {
    suite.plain("health", named![nvidia_faults_have_their_reasons, amd_faults_have_their_reasons]);
    let platform = Platform::for_slurm(Root::Debian13, Cgroups::for_slurm_here());
    suite.in_sandbox(
        "health",
        &platform,
        named![
            a_gpu_that_leaves_the_bus_renames_no_other,
            a_sleeping_gpu_is_healthy_and_is_not_asked,
            queries_do_not_pile_up_in_a_stuck_driver,
            a_job_sees_its_own_units_and_spoils_no_snapshot,
            reads_do_not_pile_up_behind_one_that_nothing_can_end,
            root_loads_no_nvml_library_that_a_user_can_change,
        ],
    );
}

/// Holds the last GPU's reason against `expected`, and that no other GPU is touched.
#[track_caller]
fn assert_last_gpu(node: &Hardware, expected: Option<&str>) -> Value {
    let mut report = Folder::of(node).list(expected.is_some().into());
    let (last, others) = report["gpus"].as_array_mut().unwrap().split_last_mut().unwrap();
    assert!(others.len() == 7 && others.iter().all(|gpu| gpu["offered"] == true));
    assert_eq!((&last["name"], &last["offered"]), (&json!("gpu7"), &json!(expected.is_none())));
    assert_contains(last["reason"].as_str().unwrap_or_default(), expected.unwrap_or_default());
    last.take()
}

fn nvidia_faults_have_their_reasons() {
    for (answer, expected) in [
        ("lost", Some("it has fallen off the bus")),
        ("blocks", Some("NVML did not answer within 3 s")),
        ("health 2 9 0 0 0 40", Some("uncorrectable memory errors since its last reset (2)")),
        ("health 0 9 1 0 0 40", Some("it needs a GPU reset")),
        ("health 0 9 0 1 0 40", Some("could not be remapped")),
        ("health 0 0 0 0 1 40", Some("its driver asks for a GPU reset")),
        ("health 0 0 0 0 2 40", Some("a reboot")),
        ("health 0 0 0 0 0 90", Some("over its temperature limit of 90 C")),
        ("health 0 9 0 0 0 89", None),
        ("health 0 0 0 0 0 1518782639", None),
    ] {
        let mut node = nodes::eight_h100();
        node.nvml_answer(answer);
        assert_last_gpu(&node, expected);
    }
}

fn amd_faults_have_their_reasons() {
    let address = "0000:f5:00.0";
    let with = |files: &[(&str, &str)]| {
        let mut node = nodes::partitioned();
        node.file(format!("{}/hwmon/hwmon0/temp2_crit", pci_folder(address)), 100_000);
        files
            .iter()
            .for_each(|(name, content)| node.file(format!("{}/{name}", pci_folder(address)), content));
        node
    };
    let (counts, pages, junction) =
        ("ras/umc_err_count", "ras/gpu_vram_bad_pages", "hwmon/hwmon0/temp2_input");
    assert_last_gpu(&with(&[(counts, "ue: 1\nce: 0")]), Some("uncorrectable memory errors"));
    assert_last_gpu(
        &with(&[(counts, "ue: 0\nce: 0"), (pages, "0x1 : 0x1000 : F")]),
        Some("could not be retired"),
    );
    assert_last_gpu(
        &with(&[(counts, "ue: 0\nce: 70"), (pages, "0x1 : 0x1000 : R"), ("ras/gfx_err_count", "ue: 4")]),
        None,
    );
    assert_eq!(
        assert_last_gpu(&with(&[(junction, "101000")]), Some("limit of 100 C"))["health"],
        "unhealthy"
    );
    for absurd in ["1518782639", "", "-273000"] {
        assert_eq!(assert_last_gpu(&with(&[(junction, absurd)]), None)["temperature_c"], Value::Null);
    }
    let mut node = with(&[]);
    node.drop_off_the_bus(address);
    assert_last_gpu(&node, Some("fallen off the bus"));
    // A sleeping GPU's configuration space reads the same.
    node.file(format!("{}/power/runtime_status", pci_folder(address)), "suspended");
    assert_eq!(assert_last_gpu(&node, None)["temperature_c"], Value::Null);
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
        assert_contains(&output.stdout, "Usable: 2 x mi210\n");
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
    assert_contains(&first.stdout, "Usable: 28 x mi355x_qpx");
    if site.platform.cgroups == Cgroups::V1 {
        assert_contains(&machine.run("gpufence list").stdout, "Usable: 28 x mi355x_qpx");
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
