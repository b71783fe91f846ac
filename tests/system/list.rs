//! `list` and `config` on synthetic trees, without root.

use std::fs;
use std::process::{Command, Stdio};

use serde_json::{Value, json};
use testbed::hardware::{AmdGpu, AmdModes, Hardware, NvidiaGpu};
use testbed::nodes;

use crate::suite::{Folder, Suite, assert_contains, gpufence, named, units};

pub fn register(suite: &mut Suite) {
    suite.plain(
        "list",
        named![
            the_partitioned_node_has_32_units_with_true_sizes_and_temperatures,
            every_amd_mode_has_its_type_with_or_without_the_mode_files,
            a_whole_gpu_has_its_card_node_and_no_reserved_one,
            sixty_four_units_fit_in_eight_narrow_rows,
            a_missing_partition_renames_no_other,
            mig_instances_have_their_parent_and_capability_files,
            gpus_are_numbered_in_pci_order_across_vendors,
            a_lost_gpu_keeps_its_number_and_hides_no_other,
            a_gpu_with_mig_enabled_and_no_instance_offers_nothing,
            an_unreadable_or_garbled_file_is_named,
            the_site_can_rename_types_and_withhold_gpus,
            config_prints_the_lines_for_static_and_dynamic_nodes,
            what_cannot_run_exits_with_2,
            a_closed_pipe_ends_the_command_quietly,
        ],
    );
}

fn the_partitioned_node_has_32_units_with_true_sizes_and_temperatures() {
    let report = Folder::of(&nodes::partitioned()).list(0);
    assert_eq!(
        (&report["schema"], &report["counts"], &report["warnings"]),
        (&json!(1), &json!({"mi355x_qpx": 32}), &json!([]))
    );
    for (index, (gpu, unit)) in units(&report).into_iter().enumerate() {
        let (number, partition) = (index / 4, index % 4);
        assert_eq!(unit["name"], format!("gpu{number}p{partition}"));
        assert_eq!(
            unit["device_files"],
            json!([format!("/dev/dri/renderD{}", 128 + 8 * number + partition)])
        );
        assert_eq!((&unit["memory_bytes"], &unit["uuid"]), (&json!(77_305_217_024u64), &Value::Null));
        assert_eq!(gpu["temperature_c"], f64::from(nodes::JUNCTION_C[number]));
        assert_eq!((&gpu["numa_node"], &gpu["health"]), (&json!(number / 4), &json!("ok")));
    }
}

fn every_amd_mode_has_its_type_with_or_without_the_mode_files() {
    for (device_id, dies, compute, memory, partitions, expected) in [
        (0x74a1, 8, "SPX", "NPS1", 1, "mi300x"),
        (0x75a3, 8, "DPX", "NPS2", 2, "mi355x_dpx_nps2"),
        (0x74a0, 6, "TPX", "NPS1", 3, "mi300a_tpx"),
        (0x74a1, 8, "QPX", "NPS1", 4, "mi300x_qpx"),
        (0x74a2, 4, "CPX", "NPS1", 4, "mi308x_cpx"),
        (0x74a1, 8, "CPX", "NPS4", 8, "mi300x_cpx_nps4"),
    ] {
        let mut node = Hardware::new(2);
        let modes = Some(AmdModes { compute, memory, partitions, dies });
        node.add_amd(&AmdGpu {
            bus: 5,
            device_id,
            numa_node: 1,
            memory_bytes: 192 << 30,
            junction_c: 50,
            modes,
        });
        assert_eq!(Folder::of(&node).list(0)["counts"], json!({expected: partitions}));

        node.remove("sys/bus");
        let report = Folder::of(&node).list(0);
        assert_eq!(report["counts"], json!({expected.split("_nps").next().unwrap(): partitions}));
        assert_eq!(report["gpus"][0]["numa_node"], 1);
    }
}

fn a_whole_gpu_has_its_card_node_and_no_reserved_one() {
    let report = Folder::of(&nodes::mi355x("SPX", "NPS1", 1)).list(0);
    let unit = units(&report)[1].1;
    assert_eq!((&unit["name"], &unit["uuid"]), (&json!("gpu1"), &json!("GPU-5e00000000000015")));
    assert_eq!(unit["device_files"], json!(["/dev/dri/renderD136", "/dev/dri/card8"]));
}

fn sixty_four_units_fit_in_eight_narrow_rows() {
    let folder = Folder::of(&nodes::mi355x("CPX", "NPS2", 8));
    let table = folder.run(&["list"]).stdout;
    let rows: Vec<_> =
        table.lines().map(|row| row.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    assert_eq!(rows[8], "gpu7p0-7 8 x mi355x_cpx_nps2 36.0 GiB 0000:f5:00.0 1 54 C ok - renderD184-191");
    assert_eq!(rows[9..], ["", "Offered: 64 x mi355x_cpx_nps2"]);
    assert!(table.lines().all(|row| row.len() <= 100), "{table}");
    assert_eq!(folder.run(&["list", "--long"]).stdout.matches("/dev/dri/renderD").count(), 64);
}

fn a_missing_partition_renames_no_other() {
    let mut node = nodes::partitioned();
    node.remove("topology/nodes/3/");
    let folder = Folder::of(&node);
    let report = folder.list(0);
    assert_eq!(report["counts"], json!({"mi355x_qpx": 31}));
    assert_eq!(
        report["warnings"],
        json!(["gpu0 is short of a partition: QPX has 4, and KFD does not list gpu0p1"])
    );
    assert_contains(&folder.run(&["list"]).stdout, "gpu0p0,2-3  3 x mi355x_qpx");
}

fn mig_instances_have_their_parent_and_capability_files() {
    let report = Folder::of(&nodes::mig_and_whole()).list(0);
    assert_eq!(report["counts"], json!({"a100_1g.5gb": 2, "a100_3g.20gb": 1, "a100_40gb": 1, "h100": 2}));
    let units = units(&report);
    assert_eq!(units[0].1["device_files"], json!(["/dev/nvidia3", "/dev/dri/card4", "/dev/dri/renderD131"]));
    assert_eq!((&units[2].1["name"], &units[2].1["uuid"]), (&json!("gpu1m1"), &json!("MIG-gi9")));
    assert_eq!(
        units[2].1["device_files"],
        json!(["/dev/nvidia1", "/dev/nvidia-caps/nvidia-cap219", "/dev/nvidia-caps/nvidia-cap220"])
    );
}

fn gpus_are_numbered_in_pci_order_across_vendors() {
    let report = Folder::of(&nodes::both_vendors()).list(0);
    let found: Vec<_> = units(&report)
        .iter()
        .map(|(gpu, unit)| json!([unit["name"], gpu["vendor"], unit["type"], unit["minor"]]))
        .collect();
    let expected = json!([
        ["gpu0", "amd", "mi210", 129],
        ["gpu1", "nvidia", "l40s", 1],
        ["gpu2", "amd", "mi210", 128],
        ["gpu3", "nvidia", "t4", 0]
    ]);
    assert_eq!(json!(found), expected);
}

fn a_lost_gpu_keeps_its_number_and_hides_no_other() {
    let mut node = nodes::mig_and_whole();
    node.nvml_answer("lost");
    let report = Folder::of(&node).list(1);
    assert_eq!(report["gpus"][0]["health"], "unusable");
    assert_contains(report["gpus"][0]["reason"].as_str().unwrap(), "fallen off the bus");
    assert_eq!(
        (&report["gpus"][2]["units"][0]["name"], &report["counts"]["h100"]),
        (&json!("gpu2"), &json!(1))
    );
}

fn a_gpu_with_mig_enabled_and_no_instance_offers_nothing() {
    let mut node = Hardware::new(2);
    node.add_nvidia(&NvidiaGpu { mig: Some(Vec::new()), ..nodes::nvidia("NVIDIA H200", 1, 0, 0) });
    let report = Folder::of(&node).list(0);
    assert_eq!(report["counts"], json!({}));
    assert_contains(&report["warnings"].to_string(), "MIG is enabled and it has no instances");
}

fn an_unreadable_or_garbled_file_is_named() {
    for (path, usable) in [
        ("sys/class/kfd/kfd/topology/nodes/7/properties", 31),
        ("sys/bus/pci/devices/0000:15:00.0/current_compute_partition", 28),
        ("sys/bus/pci/devices/0000:15:00.0/current_memory_partition", 28),
        ("sys/bus/pci/devices/0000:15:00.0/vendor", 32),
    ] {
        let folder = Folder::of(&nodes::partitioned());
        let expect_named = || {
            let report = folder.list(1);
            assert_eq!(report["counts"], json!({"mi355x_qpx": usable}));
            assert_contains(&report["warnings"].to_string(), path);
        };
        for content in [&b""[..], b"\x1b[2J what", b"\xff\xfe"] {
            fs::write(folder.join(path), content).unwrap();
            expect_named();
        }
        fs::remove_file(folder.join(path)).unwrap();
        fs::create_dir(folder.join(path)).unwrap();
        expect_named();
    }
}

fn the_site_can_rename_types_and_withhold_gpus() {
    let folder = Folder::of(&nodes::mig_and_whole());
    let config = folder.join("config.toml");
    fs::write(&config, "withhold = ['gpu0', '0000:CA:00.0']\n[types]\n'a100_1g.5gb' = 'slice'\n").unwrap();
    let printed = folder.run(&["config", "slurm", "--config", config.to_str().unwrap()]).stdout;
    assert_contains(&printed, " Gres=gpu:a100_3g.20gb:1,gpu:h100:1,gpu:slice:2\n");
}

fn config_prints_the_lines_for_static_and_dynamic_nodes() {
    let folder = Folder::of(&nodes::partitioned());
    let output =
        folder.run(&["config", "slurm", "--node", "gpu[01-16]", "--slurm-plugins", "/usr/lib64/slurm"]);
    assert_eq!((output.status, output.stderr.as_str()), (0, ""));
    for line in [
        "PluginDir=/usr/local/lib/gpufence/slurm:/usr/lib64/slurm",
        "NodeName=gpu[01-16] Gres=gpu:mi355x_qpx:32",
        "#   slurmd -Z --conf Gres=gpu:mi355x_qpx:32",
        "#AccountingStorageTRES=gres/gpu,gres/gpu:mi355x_qpx",
        "include /usr/local/lib/gpufence/slurm/*.conf",
    ] {
        assert_contains(&output.stdout, &format!("\n{line}\n"));
    }
    assert_eq!(folder.run(&["config", "slurm", "--node", "n1\nProlog=/x"]).status, 2);
}

fn what_cannot_run_exits_with_2() {
    let folder = Folder::empty();
    let config = folder.join("config.toml");
    fs::write(&config, "\n[nvida]\n").unwrap();
    for (output, message) in [
        (folder.run(&["list"]), "has no sys or proc folder"),
        (
            gpufence(&["list", "--config", config.to_str().unwrap()]),
            "config.toml, line 2: unknown field `nvida`",
        ),
        (gpufence(&["list", "--config", "/no/such.toml"]), "/no/such.toml does not exist"),
        (
            gpufence(&["list", "--config", "/dev/null/x.toml"]),
            "cannot read /dev/null/x.toml: Not a directory",
        ),
    ] {
        assert_eq!((output.status, output.stdout.as_str()), (2, ""));
        assert_contains(&output.stderr, message);
    }
}

fn a_closed_pipe_ends_the_command_quietly() {
    let folder = Folder::of(&nodes::partitioned());
    let (closed, _) = std::os::unix::net::UnixStream::pair().unwrap();
    let mut list = Command::new(env!("CARGO_BIN_EXE_gpufence"));
    list.args(["list", "--config", "/dev/null", "--root"]).arg(folder.0.path());
    let output = list.stdout(Stdio::from(std::os::fd::OwnedFd::from(closed))).output().unwrap();
    assert_eq!((output.status.code(), output.stderr), (Some(0), Vec::new()));
}
