//! Captures of real machines, against the answers published with them.
//!
//! The AMD ones are KFD trees and are read as they are. The NVIDIA ones are nvidia-smi's output,
//! which is replayed through the NVML stand-in on a synthetic `/sys` and `/proc`.

use std::fs;
use std::path::Path;
use std::process::Command;

use roxmltree::{Document, Node, ParsingOptions};
use serde_json::{Value, json};
use testbed::hardware::{Hardware, Mig, NvidiaGpu};
use testbed::{nodes, supplies};

use crate::suite::{Folder, Suite, assert_contains, named, units};

const TOPOLOGY: &str = "sys/class/kfd/kfd/topology";

pub fn register(suite: &mut Suite) {
    suite.with_captures(named![
        mi308x_is_32_cpx_partitions,
        mi210_is_eight_whole_gpus_in_two_hives,
        mi350x_is_one_whole_gpu_that_cannot_be_fenced,
        an_old_kernels_tree_with_a_copied_node_is_one_gpu,
        h200_is_five_instances_with_mig_and_one_gpu_without,
        whole_nvidia_nodes_have_their_types_and_counts,
        a100_capabilities_follow_the_minor_and_not_the_index,
        nvswitches_are_not_gpus,
        consumer_nvidia_cards_have_their_types,
        desktop_trees_are_one_gpu_each,
    ]);
}

/// `depth` is the number of folders above `nodes` in the archive.
fn kfd_tree(archive: &Path, depth: u32) -> Folder {
    let folder = Folder::empty();
    fs::create_dir_all(folder.join(TOPOLOGY)).unwrap();
    supplies::run(
        Command::new("tar")
            .arg(format!("--strip-components={depth}"))
            .arg("-xf")
            .arg(archive)
            .arg("-C")
            .arg(folder.join(TOPOLOGY)),
    );
    folder
}

fn assert_matches_table(report: &Value, table: &Path) {
    let table = fs::read_to_string(table).unwrap();
    let units = units(report);
    assert_eq!(units.len(), table.lines().count() - 1);
    for row in table.lines().skip(1) {
        let [node, pci, partition, minor, id, _, bytes, cpu_node] = row.split('\t').collect::<Vec<_>>()[..]
        else {
            panic!("{row}")
        };
        let number = |text: &str| json!(text.parse::<u64>().ok());
        let (gpu, unit) = units.iter().find(|(_, unit)| unit["kfd_node"] == number(node)).unwrap();
        let suffix = if unit["kind"] == "whole" { String::new() } else { format!("p{partition}") };
        assert_eq!(unit["name"], format!("{}{suffix}", gpu["name"].as_str().unwrap()));
        assert_eq!(
            json!([gpu["pci"], gpu["uuid"], gpu["numa_node"]]),
            json!([pci, format!("GPU-{id}"), number(cpu_node)])
        );
        assert_eq!(
            json!([unit["device_files"], unit["memory_bytes"]]),
            json!([[format!("/dev/dri/renderD{minor}")], number(bytes)])
        );
    }
}

fn mi308x_is_32_cpx_partitions(captures: &Path) {
    let capture = captures.join("amd-mi308x-8x4");
    let report = kfd_tree(&capture.join("topology-parsing-mi308.tar.gz"), 2).list(0);
    assert_eq!(report["counts"], json!({"mi308x_cpx": 32}));
    assert_eq!(report["gpus"].as_array().unwrap().len(), 8);
    assert_matches_table(&report, &capture.join("derived-expected.tsv"));
}

fn mi210_is_eight_whole_gpus_in_two_hives(captures: &Path) {
    let capture = captures.join("amd-mi210-2hives");
    let report = kfd_tree(&capture.join("topo-mi210-xgmi-pcie.tar.gz"), 1).list(0);
    assert_eq!(report["counts"], json!({"mi210": 8}));
    assert_matches_table(&report, &capture.join("derived-expected.tsv"));
    assert_eq!(report["gpus"][0]["links"], json!(["0000:26:00.0", "0000:43:00.0", "0000:63:00.0"]));
    assert_eq!(report["gpus"][7]["links"], json!(["0000:83:00.0", "0000:a3:00.0", "0000:c3:00.0"]));
}

fn mi350x_is_one_whole_gpu_that_cannot_be_fenced(captures: &Path) {
    let folder = Folder::empty();
    fs::create_dir_all(folder.join(TOPOLOGY)).unwrap();
    std::os::unix::fs::symlink(captures.join("amd-mi350x-node/nodes"), folder.join(TOPOLOGY).join("nodes"))
        .unwrap();
    let report = folder.list(1);
    let [(gpu, unit)] = units(&report)[..] else { panic!("{report}") };
    assert_eq!(
        json!([gpu["pci"], gpu["compute_mode"], gpu["uuid"]]),
        json!(["0000:83:00.0", "SPX", "GPU-47d7adbab7939d69"])
    );
    assert_eq!(
        json!([unit["name"], unit["type"], unit["memory_bytes"]]),
        json!(["gpu0", "mi350x", 309_220_868_096u64])
    );
    assert_contains(gpu["reason"].as_str().unwrap(), "gives no device file for it");
    assert_eq!(report["counts"], json!({}));
}

fn an_old_kernels_tree_with_a_copied_node_is_one_gpu(captures: &Path) {
    let report = kfd_tree(&captures.join("amd-vega10-old-kernel/topology-parsing.tar.gz"), 2).list(0);
    let [(gpu, unit)] = units(&report)[..] else { panic!("{report}") };
    assert_eq!(
        json!([gpu["pci"], unit["minor"], unit["memory_bytes"]]),
        json!(["0000:19:00.0", 128, 17_163_091_968u64])
    );
    assert_contains(&report["warnings"].to_string(), "(KFD node 2) is not offered");
}

fn replay(gpus: impl IntoIterator<Item = NvidiaGpu>) -> Value {
    let mut node = Hardware::new(2);
    gpus.into_iter().for_each(|gpu| node.add_nvidia(&gpu));
    Folder::of(&node).list(0)
}

fn mib(text: &str) -> u64 {
    text.trim_end_matches(" MiB").parse().unwrap()
}

/// For each unit: its type, its size in MiB, and the last numbers of its file names.
fn summary(report: &Value) -> Value {
    let describe = |unit: &Value| {
        let files = unit["device_files"].as_array().unwrap().iter().map(|file| file.as_str().unwrap());
        let minors: Vec<u32> = files
            .filter(|file| file.contains("nvidia"))
            .map(|file| file.trim_start_matches(|c: char| !c.is_ascii_digit()).parse().unwrap())
            .collect();
        json!([unit["type"], unit["memory_bytes"].as_u64().unwrap() >> 20, minors])
    };
    units(report).into_iter().map(|(_, unit)| describe(unit)).collect()
}

/// From the output of `nvidia-smi -L` and `-q`.
fn from_text(path: &Path) -> NvidiaGpu {
    let text = fs::read_to_string(path).unwrap();
    let query = text.split("NVSMI LOG").nth(1).unwrap();
    let value = |within: &str, key: &str| {
        within
            .lines()
            .find(|line| line.trim_start().starts_with(key))
            .unwrap()
            .split_once(": ")
            .unwrap()
            .1
            .to_owned()
    };
    let listed = text.lines().filter(|line| line.starts_with("  MIG ") && line.contains("(UUID: MIG-"));
    let instances = listed.zip(query.split(" Index  ").skip(1)).map(|(line, block)| Mig {
        gpu_instance: value(block, "GPU Instance ID").parse().unwrap(),
        compute_instance: value(block, "Compute Instance ID").parse().unwrap(),
        profile: line.split_whitespace().nth(1).unwrap().to_owned(),
        uuid: line.split_whitespace().last().unwrap().trim_end_matches(')').to_owned(),
        memory_mib: mib(&value(block, "Total")),
    });
    NvidiaGpu {
        pci: value(query, "Bus Id")[4..].to_lowercase(),
        minor: value(query, "Minor Number").parse().unwrap(),
        uuid: value(query, "GPU UUID"),
        name: value(query, "Product Name"),
        memory_mib: mib(&value(query.split("\n    FB Memory Usage").nth(1).unwrap(), "Total")),
        mig: (value(query.split("MIG Mode").nth(1).unwrap(), "Current") == "Enabled")
            .then(|| instances.collect()),
        ..NvidiaGpu::default()
    }
}

fn h200_is_five_instances_with_mig_and_one_gpu_without(captures: &Path) {
    let capture = |name| {
        from_text(&captures.join(format!("nvidia-h200-mig/linux-x86_64__nvidia-{name}__590.48.01.txt")))
    };
    assert_eq!(replay([capture("h200")])["counts"], json!({"h200": 1}));
    let expected = json!([
        ["h200_1c.3g.71gb", 71424, [0, 21, 22]],
        ["h200_2c.3g.71gb", 71424, [0, 21, 23]],
        ["h200_2g.35gb", 33280, [0, 30, 31]],
        ["h200_1g.18gb", 16384, [0, 84, 85]],
        ["h200_1g.18gb", 16384, [0, 93, 94]],
    ]);
    let report = replay([capture("h200-mig")]);
    assert_eq!(summary(&report), expected);
    let sharing: Value = units(&report).iter().map(|(_, unit)| unit["shares_memory_with"].clone()).collect();
    assert_eq!(sharing, json!([["gpu0m1"], ["gpu0m0"], [], [], []]));
}

/// From the output of `nvidia-smi -q -x`, which names no MIG profile or UUID. Those are made up.
fn from_xml(path: &Path) -> Vec<NvidiaGpu> {
    let text = fs::read_to_string(path).unwrap();
    let document =
        Document::parse_with_options(&text, ParsingOptions { allow_dtd: true, ..ParsingOptions::default() })
            .unwrap();
    let value = |node: Node, path: &str| {
        let found = path
            .split('/')
            .fold(node, |node, name| node.children().find(|child| child.has_tag_name(name)).unwrap());
        found.text().unwrap().to_owned()
    };
    let instance = |node: Node| Mig {
        gpu_instance: value(node, "gpu_instance_id").parse().unwrap(),
        compute_instance: value(node, "compute_instance_id").parse().unwrap(),
        profile: "1g.20gb".to_owned(),
        uuid: format!("MIG-{}", value(node, "index")),
        memory_mib: mib(&value(node, "fb_memory_usage/total")),
    };
    let gpu = |node: Node| NvidiaGpu {
        pci: node.attribute("id").unwrap()[4..].to_lowercase(),
        // The stand-in's mark for a minor that NVML does not give.
        minor: value(node, "minor_number").parse().unwrap_or(999),
        device_id: u32::from_str_radix(&value(node, "pci/pci_device_id")[..4], 16).unwrap(),
        uuid: value(node, "uuid"),
        name: value(node, "product_name"),
        memory_mib: mib(&value(node, "fb_memory_usage/total")),
        mig: node
            .descendants()
            .any(|mode| mode.has_tag_name("current_mig") && mode.text() == Some("Enabled"))
            .then(|| {
                node.descendants().filter(|node| node.has_tag_name("mig_device")).map(instance).collect()
            }),
        ..NvidiaGpu::default()
    };
    document.root_element().children().filter(|node| node.has_tag_name("gpu")).map(gpu).collect()
}

fn whole_nvidia_nodes_have_their_types_and_counts(captures: &Path) {
    for (file, type_name, count, size) in [
        ("h100", "h100", 8, 81559),
        ("gb200", "gb200", 4, 189471),
        ("a100", "a100_40gb", 1, 40960),
        ("t4", "t4", 1, 15360),
    ] {
        let report = replay(from_xml(&captures.join(format!("nvidia-smi-xml-nodes/qx-{file}.xml"))));
        let expected: Value = (0..count).map(|minor| json!([type_name, size, [minor]])).collect();
        assert_eq!(summary(&report), expected);
    }
}

fn a100_capabilities_follow_the_minor_and_not_the_index(captures: &Path) {
    let report = replay(from_xml(&captures.join("nvidia-smi-xml-telegraf/a100-sxm4-v12.xml")));
    assert_eq!(report["gpus"][0]["uuid"], "GPU-513536b6-7d19-9063-b049-1e69664bb298");
    let expected: Value = [165, 174, 183, 192]
        .into_iter()
        .map(|first| json!(["a100_1g.20gb", 19968, [1, first, first + 1]]))
        .collect();
    assert_eq!(summary(&report), expected);
}

fn nvswitches_are_not_gpus(captures: &Path) {
    let mut node = Hardware::new(2);
    for line in fs::read_to_string(captures.join("nvidia-lspci/lspci.nn.a100")).unwrap().lines() {
        let hex = |digits: &str| u32::from_str_radix(&digits[..4], 16).unwrap();
        let (class, ids) = (line.split_once('[').unwrap().1, line.rsplit_once('[').unwrap().1);
        node.add_pci(&line[..12], hex(ids), hex(&ids[5..]), hex(class) << 8, 0);
    }
    // The bus alone tells which devices are GPUs.
    let report = Folder::of(&node).list(1);
    let addresses: Vec<_> = report["gpus"]
        .as_array()
        .unwrap()
        .iter()
        .map(|gpu| gpu["pci"].as_str().unwrap().to_owned())
        .collect();
    assert_eq!(
        addresses,
        ["1", "2", "3", "4", "b", "c", "d", "e"].map(|domain| format!("000{domain}:00:00.0"))
    );

    for (minor, pci) in (0..).zip(addresses) {
        node.add_nvidia(&NvidiaGpu { pci, ..nodes::nvidia("NVIDIA A100-SXM4-80GB", minor, minor, 0) });
    }
    assert_eq!(Folder::of(&node).list(0)["counts"], json!({"a100_80gb": 8}));
}

fn consumer_nvidia_cards_have_their_types(captures: &Path) {
    let capture = |name| from_xml(&captures.join(format!("nvidia-smi-xml-telegraf/{name}.xml"))).remove(0);
    for (file, type_name) in [
        ("quadro-p400", "quadro_p400"),
        ("rtx-4000-sff-ada-v13", "rtx_4000_sff_ada"),
        ("gtx-1660-ti", "nvidia_2184"),
    ] {
        assert_eq!(replay([capture(file)])["counts"], json!({type_name: 1}));
    }
    let mut node = Hardware::new(2);
    node.add_nvidia(&capture("rtx-3080-v12"));
    node.remove("/information");
    assert_contains(
        &Folder::of(&node).list(1)["warnings"].to_string(),
        "does not say which /dev/nvidia file",
    );
}

/// They have no render nodes, so only the two with a KFD tree have a unit that could be fenced.
fn desktop_trees_are_one_gpu_each(captures: &Path) {
    let unpacked = Folder::empty();
    supplies::run(
        Command::new("tar")
            .arg("-xf")
            .arg(captures.join("lact-sysfs/snapshots.tar.gz"))
            .arg("-C")
            .arg(unpacked.0.path()),
    );
    for (machine, expected) in [
        ("intel/a380-i915", json!(["intel", "0000:0b:00.0", 55.0, "arc_a380", false])),
        ("intel/b580", json!(["intel", "0000:09:00.0", 54.0, "arc_b580", false])),
        ("intel/tigerlake", json!(["intel", "0000:00:02.0", null, "intel_9a49", false])),
        ("amd/rx6900xt", json!(["amd", "0000:0c:00.0", 59.0, "navi_21_16gb", false])),
        ("amd/rx7900xtx", json!(["amd", "0000:03:00.0", 61.0, "navi_31", false])),
        ("amd/vega56", json!(["amd", "0000:0b:00.0", 38.0, "vega_10_8gb", false])),
        ("amd/phoenix", json!(["amd", "0000:64:00.0", 25.0, "phoenix", true])),
        ("amd/vangogh", json!(["amd", "0000:04:00.0", 56.0, "vangogh", true])),
    ] {
        let folder = Folder::empty();
        fs::create_dir_all(folder.join("sys/class/kfd")).unwrap();
        // An empty database, so that this machine's has no say.
        fs::create_dir_all(folder.join("usr/share/misc")).unwrap();
        fs::write(folder.join("usr/share/misc/pci.ids"), "").unwrap();
        std::os::unix::fs::symlink(unpacked.join(machine), folder.join("sys/class/drm")).unwrap();
        std::os::unix::fs::symlink(unpacked.join(machine).join("kfd"), folder.join("sys/class/kfd/kfd"))
            .unwrap();
        let report = folder.list((expected[4] == false).into());
        let [(gpu, unit)] = units(&report)[..] else { panic!("{report}") };
        assert_eq!(
            json!([gpu["vendor"], gpu["pci"], gpu["temperature_c"], unit["type"], gpu["offered"]]),
            expected
        );
        assert_eq!((&unit["kind"], &unit["uuid"]), (&json!("whole"), &Value::Null));
    }
}
