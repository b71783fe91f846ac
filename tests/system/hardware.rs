//! Odd cards and old drivers, on synthetic trees, and what `capture` makes of them.

use std::fs;

use serde_json::{Value, json};
use testbed::hardware::{AmdGpu, Hardware, NvidiaGpu, pci_folder};
use testbed::nodes;

use crate::suite::{Folder, Suite, assert_contains, gpufence, named, units};

pub fn register(suite: &mut Suite) {
    suite.plain(
        "hardware",
        named![
            a_real_h200_is_listed_as_nvidia_smi_lists_it,
            intel_cards_and_functions_are_units_and_tiles_are_not,
            amd_models_are_named_by_table_database_or_driver,
            an_integrated_gpu_is_offered_only_if_it_is_alone,
            a_gpu_without_its_driver_is_listed_with_the_reason,
            an_old_nvidia_driver_and_gpus_that_differ_only_by_domain,
            a_capture_has_no_serial_number_and_gives_the_configuration,
            a_bad_capture_or_an_oversized_tree_is_refused_by_name,
        ],
    );
}

fn amd(bus: u32, device_id: u32) -> AmdGpu {
    AmdGpu { bus, device_id, numa_node: 0, memory_bytes: 24 << 30, junction_c: 50, modes: None }
}

/// `gpufence capture` made the file on a virtual machine with one H200, driver 580.178.04 and Linux 6.18. The
/// expected values are what `nvidia-smi` printed there.
fn a_real_h200_is_listed_as_nvidia_smi_lists_it() {
    let capture = testbed::supplies::project().join("tests/captures/h200.json");
    let listed = gpufence(&["list", "--json", "--root", capture.to_str().unwrap()]);
    let report: Value = serde_json::from_str(&listed.stdout).unwrap();
    let [(gpu, unit)] = units(&report)[..] else { panic!("{report}") };
    assert_eq!(
        json!([
            gpu["pci"],
            gpu["health"],
            gpu["temperature_c"],
            unit["type"],
            unit["uuid"],
            unit["device_files"]
        ]),
        json!([
            "0000:00:06.0",
            "ok",
            42.0,
            "h200",
            "GPU-10ea8669-fb42-f7f8-ee47-84a936a25d2d",
            ["/dev/nvidia0"]
        ])
    );
    assert_eq!((listed.status, &unit["memory_bytes"]), (0, &json!(143_771_u64 << 20)));
}

fn reasons(report: &Value) -> Value {
    report["gpus"].as_array().unwrap().iter().map(|gpu| gpu["reason"].clone()).collect()
}

fn intel_cards_and_functions_are_units_and_tiles_are_not() {
    let mut node = nodes::intel();
    let folder = Folder::of(&node);
    let report = folder.list(0);
    assert_eq!(report["counts"], json!({"flex_170_vf2": 2, "max_1550": 1}));
    let files: Vec<_> =
        units(&report)[1..].iter().map(|(_, unit)| json!([unit["name"], unit["minor"]])).collect();
    assert_eq!(json!(files), json!([["gpu1", 129], ["gpu2p0", 131], ["gpu2p1", 132]]));
    assert_contains(&folder.run(&["list"]).stdout, "max_1550 (2 tiles)");

    node.remove("3a:00.1/drm");
    assert_eq!(Folder::of(&node).list(0)["gpus"][2]["units"][0]["name"], "gpu2p1");
    node.remove("3a:00.2/drm");
    assert_eq!(Folder::of(&node).list(0)["counts"], json!({"max_1550": 1}));
}

fn amd_models_are_named_by_table_database_or_driver() {
    let mut node = Hardware::new(2);
    for (bus, device_id) in (1..).zip([0x738c, 0x7408, 0x7408, 0x744c, 0xfff1, 0xfff2, 0xfff3]) {
        node.add_amd(&amd(bus, device_id));
    }
    node.file(
        "usr/share/hwdata/pci.ids",
        "# A list\r\n1002  AMD\r\n\tfff1  Navi 99 [Radeon Pro W9900]\r\n# x\r\n10de  NVIDIA\r\n\tfff3  Other",
    );
    node.file(format!("{}/product_name", pci_folder("0000:06:00.0")), "AMD Instinct MI999X OAM");
    // A console chip, though of the same vendor.
    node.add_pci("0000:09:00.0", 0x1002, 0x515e, 0x030000, 0);
    let expected =
        json!({"mi100": 1, "mi250x": 2, "navi_31_24gb": 1, "pro_w9900": 1, "mi999x": 1, "amd_fff3": 1});
    assert_eq!(Folder::of(&node).list(0)["counts"], expected);
}

fn an_integrated_gpu_is_offered_only_if_it_is_alone() {
    let mut node = Hardware::new(2);
    node.add_amd(&amd(0x64, 0x15bf));
    node.edit("properties", "gfx_target_version 90500", "gfx_target_version 110003");
    assert_eq!(Folder::of(&node).list(0)["counts"], json!({"phoenix": 1}));
    node.add_nvidia(&nodes::nvidia("Tesla T4", 1, 0, 0));
    let folder = Folder::of(&node);
    assert_eq!(folder.list(0)["counts"], json!({"t4": 1}));
    assert_contains(
        &folder.run(&["list"]).stdout,
        "gpu1 is not offered: it is an integrated GPU beside discrete ones",
    );
}

fn a_gpu_without_its_driver_is_listed_with_the_reason() {
    let mut node = nodes::four_k80();
    for (address, vendor) in [("0000:20:00.0", 0x10de), ("0000:21:00.0", 0x1002), ("0000:22:00.0", 0x8086)] {
        node.add_pci(address, vendor, 0x56c0, 0x030200, 0);
        node.bind(address, "vfio-pci");
    }
    // What a GPU with vGPU support has beside it.
    node.add_function("0000:10:00.4", "0000:10:00.0", 0x10de, 0x20b0);
    let report = Folder::of(&node).list(0);
    let passed = "it is bound to vfio-pci, for virtual machines";
    assert_eq!(reasons(&report), json!([null, null, null, null, passed, passed, passed]));

    node.bind("0000:20:00.0", "nouveau");
    node.remove("21:00.0/driver");
    let report = Folder::of(&node).list(1);
    assert_eq!(
        (&reasons(&report)[4], &report["counts"]),
        (&json!("it is bound to nouveau, not to nvidia"), &json!({"k80": 4}))
    );
    assert_contains(reasons(&report)[5].as_str().unwrap(), "no driver is bound to it");

    let mut node = nodes::four_k80();
    node.remove(".0/driver");
    node.nvml_answer("lost");
    assert_eq!(reasons(&Folder::of(&node).list(1))[3], "it has fallen off the bus");
}

fn an_old_nvidia_driver_and_gpus_that_differ_only_by_domain() {
    let mut node = Hardware::new(2);
    for (minor, domain) in (0..).zip(["c0f2", "0001"]) {
        node.add_nvidia(&NvidiaGpu {
            pci: format!("{domain}:00:00.0"),
            ..nodes::nvidia("Tesla K80", minor, minor, 0)
        });
    }
    // The stand-in then gives no minor, which leaves the driver's file.
    node.edit("nvml/answers", " 1 GPU-at-01", " 999 GPU-at-01");
    let report = Folder::with_nvml_built(&node, &["-DOLD_DRIVER"]).list(0);
    let found: Vec<_> = units(&report)
        .iter()
        .map(|(gpu, unit)| json!([gpu["pci"], unit["minor"], unit["memory_bytes"]]))
        .collect();
    assert_eq!(json!(found), json!([["0001:00:00.0", 1, 40u64 << 30], ["c0f2:00:00.0", 0, 40u64 << 30]]));
}

fn a_capture_has_no_serial_number_and_gives_the_configuration() {
    let mut node = nodes::both_vendors();
    node.file(format!("{}/serial_number", pci_folder("0000:03:00.0")), "SECRET");
    node.file("proc/sys/kernel/hostname", "SECRET");
    let folder = Folder::of(&node);
    folder.list(0);
    let capture = folder.join("capture");
    assert!(!fs::read_to_string(&capture).unwrap().contains("SECRET"));
    let printed = gpufence(&["config", "slurm", "--node", "far", "--root", capture.to_str().unwrap()]).stdout;
    assert_contains(&printed, "NodeName=far Gres=gpu:l40s:1,gpu:mi210:2,gpu:t4:1\n");
}

fn a_bad_capture_or_an_oversized_tree_is_refused_by_name() {
    let folder = Folder::of(&nodes::partitioned());
    folder.list(0);
    let path = folder.join("capture");
    let whole = fs::read_to_string(&path).unwrap();
    for (content, message) in [
        (whole[..whole.len() / 2].to_owned(), "capture: it is damaged"),
        (whole.replace("\"format\":1", "\"format\":2"), "capture: it has format 2"),
        (" ".repeat(17 << 20), "capture: it is larger than the limit of 16 MiB"),
    ] {
        fs::write(&path, content).unwrap();
        let output = gpufence(&["list", "--root", path.to_str().unwrap()]);
        assert_eq!(output.status, 2);
        assert_contains(&output.stderr, message);
    }
    let nodes = folder.join("sys/class/kfd/kfd/topology/nodes");
    (100..17000).for_each(|number| fs::write(nodes.join(number.to_string()), "").unwrap());
    assert_contains(
        &folder.run(&["list"]).stderr,
        "topology/nodes: it has more than the limit of 16384 entries",
    );
}
